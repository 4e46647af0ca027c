import pytest

import hirom_torch as hr
from hirom_torch._util import limits

from .. import oracles

EDGES = "animal,bird\nanimal,dog\npet,dog\ndog,beagle\n"
PETS = {
    "comma.csv": EDGES,
    "tab.tsv": "# a title\n\n" + EDGES.replace(",", "\t"),
    "semicolon.txt": "\ufeff" + EDGES.replace(",", " ; ").replace("\n", ";\r\n"),
    "space.txt": EDGES.replace(",", "  "),
    "arrows.txt": EDGES.replace(",", " -> "),
    "tops.csv": ",animal\npet,pet\n" + EDGES,
    "header.csv": "Our labels\n\n Child ,PARENT\nbird,animal\ndog,animal\ndog,pet\nbeagle,dog\nanimal,\n",
    "ids.tsv": "id\tparent_id\nanimal\t0\npet\t\nbird\tanimal\ndog\tanimal|pet\nbeagle\tdog\n",
    "children.taxonomy": "Root\tanimal\tpet\nanimal\tbird\tdog\npet\tdog\ndog\tbeagle\n",
    "nested.json": '{"animal": {"bird": null, "dog": ["beagle"]}, "pet": ["dog"]}',
    "named.json": '{"name": "root", "children": [{"name": "pet", "children": [{"name": "dog"}]}, '
    '{"name": "animal", "children": ["bird", {"name": "dog", "size": 3, "children": ["beagle"]}]}]}',
    "nested.yaml": "animal:\n  - bird\n  - dog: [beagle]\npet:\n  dog:\n",
    "records.yml": "- {id: animal, child_ids: [bird, dog]}\n- {id: pet, child_ids: [dog]}\n"
    "- {id: dog, child_ids: [beagle]}\n- {id: bird}\n- {id: beagle}\n",
}
FORMATS = dict.fromkeys(list(PETS)[:6], "edges") | {"children.taxonomy": "children"}
OBO = """format-version: 1.2
ontology: test

[Term]
id: X:1
name: top
namespace: a
relationship: has_part X:2

[Term]
id: X:2
name: part
namespace: a
alt_id: X:9
relationship: part_of X:1 ! top

[Term]
id: X:3
name: elsewhere
namespace: b
relationship: part_of X:1

[Term]
id: X:4
name: kind
namespace: a
is_a: X:9

[Term]
id: X:9
name: old
is_obsolete: true
"""


def read(tmp_path, name, text, **options):
    (tmp_path / name).write_bytes(text.encode())
    return hr.read_hierarchy(tmp_path / name, **options)


@pytest.mark.parametrize("name", PETS)
def test_every_form_gives_the_same_dag(tmp_path, name):
    h = read(tmp_path, name, PETS[name], format=FORMATS.get(name))
    assert set(h.edges) == set(oracles.PETS) and len(h) == 5


@pytest.mark.parametrize(
    "text",
    [
        "Home, Garden\nHome, Garden>Knives\n",
        "Version 3\n1 - Home, Garden\n22 - Home, Garden > Knives\n",
        'id,path\n22,"Home, Garden > Knives"\n',
        'Level 1;Level 2\n"Home, Garden";Knives\n',
    ],
)
def test_paths(tmp_path, text):
    h = read(tmp_path, "paths.txt", text)
    assert h.names == ("Home, Garden", "Home, Garden > Knives") and ("22" not in text or h.index("22") == 1)


def test_ids_stay_text_and_names_are_shown(tmp_path):
    assert read(tmp_path, "a.yaml", "01: [01.10, no, 1]").names == ("01", "01.10", "no", "1")
    h = read(tmp_path, "a.csv", "ID,Name,Parent\n01,Cars,\n1,Vans,01\n")
    assert (h.names, h.titles, h.index("vans")) == (("01", "1"), ("Cars", "Vans"), 1)


def test_names_that_look_alike_are_pointed_out(tmp_path):
    text = "parent,child\nanimal,caf\u00e9\nANIMAL,cafe\u0301\n"
    with pytest.raises(hr.InputError, match="'animal' and 'ANIMAL' differ only"):
        read(tmp_path, "a.csv", text)
    assert len(read(tmp_path, "a.csv", text, format="edges")) == 3


def test_path_names(tmp_path):
    text = '{"joy": {"joy": []}, "other": ["joy"]}'
    assert read(tmp_path, "a.json", text, path_names=True).names == ("joy", "other", "joy > joy", "other > joy")
    with pytest.raises(hr.InputError, match="path_names to true"):
        read(tmp_path, "a.json", text)


def test_obo(tmp_path):
    h = read(tmp_path, "a.obo", OBO)
    assert set(h.edges) == {("X:1", "X:2"), ("X:2", "X:4")} and len(h) == 4
    assert h.index("X:9") == h.index("part") == h.index("X:2")
    assert read(tmp_path, "a.obo", OBO, namespace="b").names == ("X:3",)
    assert read(tmp_path, "a.obo", OBO, subtree="part").titles == ("part", "kind")


@pytest.mark.parametrize(
    "name, text, message",
    [
        ("a.csv", "id,parent\n1,\n2,11\n", "no row of its own.*line 3 \\('11'\\)"),
        ("a.csv", "\n", "empty"),
        ("a.json", '{"a": ["b"], "a": ["c"]}', "stands twice"),
        ("a.json", '{"a"', "not valid JSON"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.yaml", "a: &n0 [x]\n" + "".join(f"a{i}: &n{i + 1} [*n{i}, *n{i}]\n" for i in range(40)), "limit"),
    ],
    ids=lambda value: value[:20],
)
def test_mistakes_are_named(tmp_path, name, text, message):
    with pytest.raises(hr.InputError, match=f"{name}.*{message}"):
        read(tmp_path, name, text)


@pytest.mark.parametrize(
    "text, message",
    [
        ("a,b\nb,c\nc,a\n", "cycle: a -> b -> c -> a"),
        ("a,b\na,b,c\n", "line 2: expected a parent and a child"),
        ("a\tb\tis_a\na\tc\tis_a\n", "line 1: expected a parent and a child"),
        ("Animals\n" + EDGES, "could be a title or a label"),
        ("a,x\nb,x\nc,y\nd,y", "upside down.*child_first"),
    ],
)
def test_mistakes_among_edges_are_named(tmp_path, text, message):
    with pytest.raises(hr.InputError, match=message):
        read(tmp_path, "a.csv", text, format="edges")


@pytest.mark.parametrize(
    "file, labels, is_tree",
    [
        ("hierarchies/go.obo.gz", 37_841, False),
        ("hierarchies/audioset.json", 632, False),
        ("hierarchies/google_product_with_ids.txt", 5_595, True),
        ("hierarchies/iab_content.tsv", 704, True),
        ("hierarchies/open_images.json", 612, False),
        ("hierarchies/so.obo", 1_951, False),
        ("persuasion/hierarchy.tsv", 29, False),
        ("rcv1/hierarchy.tsv", 101, True),
    ],
)
def test_real_files(real_data, file, labels, is_tree):
    h = hr.read_hierarchy(real_data / file)
    assert (len(h), h.is_tree) == (labels, is_tree)


@pytest.mark.parametrize(
    "name, head, line, foot",
    [
        ("a.csv", "parent,child\n", "top,n{}\n", ""),
        ("a.tsv", "parent\tchild\n", "top\tn{}\n", ""),
        ("a.txt", "", "top > same > n{}\n", ""),
        ("a.csv", "id,name,parent\ntop,,\n", "{0},name {0},top\n", ""),
        ("a.csv", "Level 1,Level 2\n", "top,n{}\n", ""),
        ("a.json", '{"top": [', '"n{}",', '"last"]}'),
    ],
)
def test_too_many_labels_are_refused_while_counting(tmp_path, monkeypatch, name, head, line, foot):
    text = head + "".join(line.format(number) for number in range(500)) + foot
    monkeypatch.setattr(limits, "LABELS", len(read(tmp_path, name, text)))
    assert len(read(tmp_path, name, text)) == limits.LABELS
    monkeypatch.setattr(limits, "LABELS", 300)
    with pytest.raises(hr.InputError, match="labels so far is 50., above the limit of 300"):
        read(tmp_path, name, text)
