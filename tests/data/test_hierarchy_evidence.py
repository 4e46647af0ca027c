"""Hierarchy files as people publish them are read rightly, or refused with the cause. None is misread in silence."""

import json

import pytest

import hirom_torch as hr

from .layouts import by_titles
from .test_hierarchy_files import read

pytestmark = pytest.mark.filterwarnings("error::hirom_torch.InputWarning")

SHOP = {("Home", "Knives"), ("Knives", "Bread"), (None, "Home"), (None, "Tea")}
SKOS = """@prefix skos: <http://www.w3.org/2004/02/skos/core#> . @prefix x: <http://x/> .
x:1 a skos:Concept; skos:prefLabel "Home"@en, "Heim"@de; skos:narrower x:2; skos:notation "H" .
x:2 a skos:Concept; skos:prefLabel "Knives"@en-GB, "Messer"@de; skos:altLabel "Blades"@en; skos:scopeNote "Sharp"@en .
x:3 a skos:Concept; skos:prefLabel "Bread"@en; skos:broader x:2 .
x:4 a skos:Concept; skos:prefLabel "Tea"@en, "Tee"@de .
x:5 <http://www.w3.org/2002/07/owl#deprecated> true; <http://purl.org/dc/terms/isReplacedBy> x:4 .
"""
OBO = r"""format-version: 1.4
[Term]
id: X:1
name: Home
[Term]
id: X:2 ! knives
name: Knives {source="me"}
relationship: BFO:0000050 X:1 ! Home
[Term]
id: X:3
name: Br\ead
is_a: X:2 {source="me"} ! Knives
is_a: X:4 {gci_relation="part_of", gci_filler="NCBITaxon:9606"}
[Term]
id: X:4
name: Tea
def: "A \"brew\"! Hot" []
[Term]
id: X:5
is_obsolete: true
replaced_by: X:4
"""
RECORDS = [(1, "Home", None), (2, "Knives", 1), (3, "Bread", 2), (4, "Tea", None)]
PATHS = ["Home", "Home > Knives", "Home > Knives > Bread", "Tea"]
MANY = [f"{first}{second}" for first in "ABCDE" for second in "aeiou"]
OBOGRAPH = {
    "nodes": [{"id": f"http://purl.obolibrary.org/obo/X_{code}", "lbl": name} for code, name, _ in RECORDS],
    "edges": [
        {"sub": f"http://purl.obolibrary.org/obo/X_{code}", "pred": "is_a", "obj": f"X:{parent}"}
        for code, _, parent in RECORDS
        if parent
    ],
}
SAME_SHOP = {
    "skos.ttl": SKOS,
    "skos.txt": SKOS,
    "shop.obo": OBO,
    "obograph.json": json.dumps({"graphs": [OBOGRAPH]}),
    "naics.csv": "code,title\n11,Home\n111,Knives\n1111,Bread\n21,Tea",
    "ranges.csv": "Seq. No.,2022 NAICS US Code,2022 NAICS US Title\n1,31-33,Home\n2,321,Knives\n3,3211,Bread\n4,42,Tea",
    "mesh.txt": "Home;A01.1\nKnives;A01.1.5\nBread;A01.1.5.2\nTea;A02.1",
    "numbered.txt": "1. Home\n  1.1 Knives\n    1.1.1 Bread\n2. Tea",
    "spaces.txt": "Home\n  Knives\n    Bread\nTea",
    "tabs.txt": "Home\n\tKnives\n\t\tBread\nTea",
    "dashes.md": "# Our shop\n\n- Home\n  - Knives\n    - Bread\n- Tea",
    "shopify.txt": "# v2\ngid://x/ho   : Home\ngid://x/ho-1 : Home > Knives\ngid://x/ho-1-1 : Home > Knives > Bread\n"
    "gid://x/te : Tea",
    "category.csv": "Category,Parent Category\nHome,\nKnives,Home\nBread,Knives\nTea,",
    "label.csv": "label,parent_label\nKnives,Home\nBread,Knives\nTea,",
    "hs.csv": "section,hscode,description,parent\nI,01,Home,\nI,0101,Knives,01\nI,010121,Bread,0101\nII,09,Tea,",
    "source.csv": "source,target\nHome,Knives\nKnives,Bread\n,Tea",
    "blank-levels.csv": "Level 1,Level 2,Level 3\nHome,,\n,Knives,\n,,Bread\nTea,,",
    "ranks.tsv": "Department\tCategory\tSubcategory\nHome\tKnives\tBread\nTea\tNA\tNA",
    "wrapped.json": json.dumps({"categories": [{"id": i, "name": n, "parent_id": p} for i, n, p in RECORDS]}),
    "floats.csv": "id,name,parent_id\n1,Home,\n2,Knives,1.0\n3,Bread,2.0\n4,Tea,",
    # Further layouts that publishers use.
    "coco.json": json.dumps(
        {
            "images": [{"id": 1, "file_name": "a.jpg"}],
            "categories": [
                {"id": 1, "name": "Knives", "supercategory": "Home"},
                {"id": 2, "name": "Bread", "supercategory": "Knives"},
                {"id": 3, "name": "Tea", "supercategory": "none"},
            ],
        }
    ),
    "keyed.json": json.dumps({i: {"name": n, "parent": p} for i, n, p in RECORDS}),
    "wordpress.csv": "term_id,name,slug,parent\n1,Home,home,0\n2,Knives,knives,1\n3,Bread,bread,2\n4,Tea,tea,0",
    "tree-command.txt": "├── Home\n│   └── Knives\n│       └── Bread\n└── Tea",
    "headings.md": "# Home\n## Knives\n- Bread\n# Tea",
    "staircase.csv": "Home,,\n,Knives,\n,,Bread\nTea,,",
    "nodes.json": '[{"name": "Home", "nodes": [{"name": "Knives", "nodes": [{"name": "Bread"}]}]}, {"name": "Tea"}]',
    "path-lists.json": '[["Home", "Knives", "Bread"], ["Tea"]]',
    "renumbered.md": "1. Home\n   1. Knives\n      1. Bread\n10. Tea",
    # A column of paths, whatever stands above and beside it.
    "one-column.csv": "Categories\n" + "\n".join(PATHS),
    "empty-columns.csv": "".join(f"{path};;\n" for path in PATHS),
    "id-category.csv": "id,category\n" + "".join(f"{i},{path}\n" for i, path in enumerate(PATHS)),
    "category-path.csv": "Category,Path\n" + "".join(f"{path.split()[-1]},{path}\n" for path in PATHS),
    "counts.csv": "Category,Products\n" + "".join(f"{path},{len(path)}\n" for path in PATHS),
    "bars.txt": "".join(f"{i}|{path}\n" for i, path in enumerate(PATHS)),
    "id2label.json": json.dumps(dict(enumerate(PATHS))),
}


@pytest.mark.parametrize("name", SAME_SHOP)
def test_every_layout_gives_the_same_shop(tmp_path, name):
    assert by_titles(read(tmp_path, name, SAME_SHOP[name])) == SHOP


@pytest.mark.parametrize(
    "text, titles",
    [
        ("<http://x/1>\tTea\n<http://x/2>\tRice", ("Tea", "Rice")),
        ("Green tea\nBlack tea\nCoffee", ("Green tea", "Black tea", "Coffee")),
        ("Green tea\nGreen beans\nRed wine", ("Green tea", "Green beans", "Red wine")),
        ("Tea, loose\nCoffee, ground\nRice", ("Tea, loose", "Coffee, ground", "Rice")),
        ("".join(f"{i},name{'s' * i}\n" for i in range(1, 30)), tuple(f"name{'s' * i}" for i in range(1, 30))),
    ],
)
def test_a_plain_list_is_flat(tmp_path, text, titles):
    h = read(tmp_path, "list.txt", text)
    assert (h.titles, h.depth) == (titles, 1)


def test_keys_with_fields_below_them_are_records(tmp_path):
    h = read(tmp_path, "a.json", '{"Home": {"description": "indoors"}, "Tea": {"description": "hot"}}')
    assert (h.titles, h.descriptions) == (("Home", "Tea"), ("indoors", "hot"))


def test_a_models_list_of_classes_gives_ids_and_names(tmp_path):
    h = read(tmp_path, "id2label.json", '{"0": "tench", "1": "goldfish"}')
    assert (h.names, h.titles, h.depth) == (("0", "1"), ("tench", "goldfish"), 1)

    h = read(tmp_path, "imagenet.json", '{"0": ["n0144", "tench"], "1": ["n0145", "goldfish"]}')
    assert (h.names, h.titles, h.depth) == (("n0144", "n0145"), ("tench", "goldfish"), 1)


def test_ids_beside_paths_are_other_names_for_them(tmp_path):
    h = read(tmp_path, "a.csv", SAME_SHOP["id-category.csv"])
    assert h.names[h.index("2")] == "Home > Knives > Bread"


def test_a_comma_within_every_path_is_no_column(tmp_path):
    h = read(tmp_path, "a.txt", "".join(f"Food, Drink > {name}\n" for name in ("Tea", "Rice", "Salt")))
    assert len(h.children("Food, Drink")) == 3


def test_the_tenth_of_an_outline_is_not_below_the_first(tmp_path):
    h = read(tmp_path, "a.csv", "1,top\n" + "".join(f"1.{i},part {'x' * i}\n" for i in range(1, 12)))
    assert h.parents("1.10") == h.parents("1.11") == ["1"]
    assert read(tmp_path, "nace.csv", "01,a\n01.1,b\n01.11,c\n01.12,d\n").parents("01.11") == ["01.1"]


@pytest.mark.parametrize(
    "name, text, message",
    [
        ("a.csv", "id,name,parent\n1,Tea,\n1,Rice,", r"'Tea' \(line 2\) and 'Rice' \(line 3\)"),
        ("a.csv", "Knives,Home\nPans,Home\nGreen,Tea\nBlack,Tea", "to child_first"),
        ("a.json", '{"Knives": "Home", "Pans": "Home", "Green": "Tea", "Black": "Tea"}', "to child_first"),
        ("a.xml", '<?xml version="1.0"?>\n<labels><label name="a"/></labels>', "XML"),
        ("a.nwk", "((a:1,b:2)c:1,d);", "Newick"),
        ("a.txt", ">p1 a protein\nMKV\n>p2\nMAA", "FASTA"),
        ("a.txt", "!gaf-version: 2.2\nDB\tp1\tp1\t\tGO:0000012", "GAF"),
        ("a.json", '{"directed": true, "nodes": [{"id": "a"}], "links": []}', "nodes and links"),
        ("a.csv", "text,labels\nbread knife,Home > Knives", "rows of data"),
        ("a.csv", "size,weight,labels\n1,2,Tea", "rows of data"),
        ("a.json", '[{"text": "knife", "labels": ["Home"]}]', "rows of data"),
        ("a.csv", "title,category\n" + "".join(f"{name},Home > Knives\n" for name in MANY), "one label"),
        ("a.csv", "".join(f"{name},Home > {name}\n" for name in MANY), "several columns"),
        ("a.csv", "".join(f"Home > {name},7\n" for name in MANY), "several columns"),
        ("a.tsv", "".join(f"{i}\tHome > {name}\t7\n" for i, name in enumerate(MANY)), "several columns"),
        ("a.tsv", "".join(f"{name}\tHome\tAbout {name}\n" for name in MANY), "no header says"),
        ("a.tsv", "".join(f"{name}\tAll about {name}\n" for name in MANY), "no header says"),
        ("a.txt", "Home\nHome/Knives\nTea", "separator to '/'"),
        ("unspsc.csv", "code,name\n10000000,Home\n10100000,Knives\n10101500,Bread", "trailing zeros"),
        ("a.dot", "digraph G {\n a -> b;\n}", "Graphviz"),
        ("a.md", "| parent | child |\n|---|---|\n| a | b |", "Markdown table"),
        (
            "a.owl",
            '<?xml version="1.0"?><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#"/>',
            "only SKOS",
        ),
        ("a.rdf", '<!DOCTYPE a [<!ENTITY a "x"><!ENTITY b "&a;&a;">]><rdf:RDF/>', "entities"),
        (
            "a.yaml",
            "a: &n0 [x]\n" + "".join(f"a{i}: &n{i + 1} [*n{i}, *n{i}]\n" for i in range(40)) + "*n40 : b",
            "key",
        ),
        ("a.yaml", "a: &n0 [x]\n" + "".join(f"a{i}: &n{i + 1} [*n{i}, *n{i}]\n" for i in range(22)), "limit"),
        ("a.txt", " > ".join(map(str, range(3_000))), "limit"),
    ],
    ids=lambda value: value[:20],
)
def test_what_is_not_evident_is_refused(tmp_path, name, text, message):
    with pytest.raises(hr.InputError, match=f"{name}.*{message}"):
        read(tmp_path, name, text)


@pytest.mark.parametrize(
    "name, text, edge",
    [
        ("a.json", '{"Windows": [11]}', ("Windows", "11")),
        ("a.json", '{"name": "Home", "products": 7, "children": [{"name": "Pans", "products": 2}]}', ("Home", "Pans")),
    ],
)
def test_numbers_that_are_evidently_labels_or_fields_get_no_warning(tmp_path, name, text, edge):
    assert read(tmp_path, name, text).edges == (edge,)


def test_the_named_format_settles_it(tmp_path):
    assert read(tmp_path, "a.csv", "b,a\nc,a\nd,a\ne,a", format="child_first").children("a") == list("bcde")
    assert len(read(tmp_path, "a.tsv", "".join(f"{name}\t{name}s\n" for name in MANY), format="edges").edges) == 25
    assert len(read(tmp_path, "a.txt", "".join(f"R;D > {name}\n" for name in MANY), format="paths").edges) == 25
    assert read(tmp_path, "a.txt", "Green Tea\nGreen Beans", format="flat").depth == 1
    assert read(tmp_path, "a.txt", "Home\nHome/Knives", separator="/").edges == (("Home", "Home > Knives"),)


def test_skos_has_languages_meanings_and_both_syntaxes(tmp_path):
    rdflib = pytest.importorskip("rdflib")
    h = read(tmp_path, "a.ttl", SKOS)
    assert (h.synonyms[h.index("2")], h.descriptions[h.index("2")], h.index("H")) == (("Blades",), "Sharp", 0)
    assert read(tmp_path, "a.ttl", SKOS, language="de").titles == ("Heim", "Tee", "Messer", "Bread")

    for name, syntax in [("a.rdf", "xml"), ("a.xml", "pretty-xml"), ("a.nt", "nt")]:
        assert read(tmp_path, name, rdflib.Graph().parse(data=SKOS).serialize(format=syntax)) == h
    with pytest.raises(hr.InputError, match="'de', 'en'.*set language"):
        read(tmp_path, "a.ttl", SKOS, language="fr")


@pytest.mark.parametrize("name, old, new", [("shop.obo", "X:5", "X:4"), ("skos.ttl", "http://x/5", "http://x/4")])
def test_an_obsolete_term_says_what_replaces_it(tmp_path, name, old, new):
    with pytest.raises(hr.InputError, match=f"obsolete; use '{new}'"):
        hr.fit(["a", "b"], [old, new], hierarchy=read(tmp_path, name, SAME_SHOP[name]))


@pytest.mark.parametrize(
    "file, labels, depth",
    [
        ("formats/harmonized_system.csv.gz", 6_940, 4),
        ("formats/isco_groups.csv.gz", 619, 4),
        ("formats/mesh_trees.txt.gz", 59_248, 13),
        ("formats/annif_subjects.tsv", 125, 1),
        ("formats/obographs_nucleus.json", 10, 8),
        ("hierarchies/stw.ttl.gz", 6_243, 13),
        ("tib_sid/gnd_subjects.tsv.gz", 41_218, 1),
    ],
)
@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_real_files(real_data, file, labels, depth):
    h = hr.read_hierarchy(real_data / file)
    assert (len(h), h.depth) == (labels, depth) and h.titles != h.names


@pytest.mark.parametrize(
    "file", ["mulan_labels.xml", "tree.nwk", "annotations.gaf", "cooking_fasttext.txt.gz", "annif_documents.tsv"]
)
def test_real_files_that_are_no_hierarchy_of_ours(real_data, file):
    with pytest.raises(hr.InputError, match="it (is|holds)"):
        hr.read_hierarchy(real_data / "formats" / file)


def test_codes_that_were_saved_as_floats_keep_their_hierarchy(tmp_path):
    (tmp_path / "a.csv").write_text("code,title\n11.0,Farming\n111.0,Crops\n1111.0,Grain\n21.0,Mining\n211.0,Oil\n")
    assert hr.read_hierarchy(tmp_path / "a.csv").ancestors("Grain") == ["11", "111"]


@pytest.mark.parametrize("slip", ["HOME", "Home.", "Ｈｏｍｅ"])
def test_a_parent_that_is_nearly_another_label_is_refused(slip, tmp_path):
    (tmp_path / "a.csv").write_text(f"Category,Parent Category\nHome,\nKnives,{slip}\nPans,Home\n", "utf-8")
    with pytest.raises(hr.InputError, match="differ only"):
        hr.read_hierarchy(tmp_path / "a.csv")
