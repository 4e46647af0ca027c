"""What could be read in two ways is refused, and the option that settles it gives the right result."""

import json

import numpy as np
import openpyxl
import pandas as pd
import pytest
from PIL import Image

import hirom_torch as hr
from hirom_torch.data.targets import encode_targets, hierarchy_of

from ..samples import hirom, made_up_words

pytestmark = pytest.mark.filterwarnings("error::hirom_torch.InputWarning")

SHOP = {("Home", "Knives"), ("Home", "Pans"), ("Knives", "Bread")}
SKOS = "@prefix s: <http://www.w3.org/2004/02/skos/core#> . @prefix x: <http://www.w3.org/2008/05/skos-xl#> .\n"


def written(tmp_path, text, name="a.csv"):
    (tmp_path / name).write_text(text, "utf-8")
    return tmp_path / name


def edges_by_title(h):
    title = {name: title.rpartition(" > ")[2] for name, title in zip(h.names, h.titles)}
    return {(title[parent], title[child]) for parent, child in h.edges}


def labels_in(path, **options):
    rows = hr.read_data(path, hr.ReadOptions(**options))
    h = hierarchy_of(rows)
    return h.names_of(encode_targets(rows, h, strict=True).closed.toarray(), most_specific=True)


@pytest.mark.parametrize(
    "file, labels, edges",
    [
        ("UAT_list.json", 25, 26),
        ("UAT.json", 7, 6),
        ("nace21.csv", 1_047, 1_025),
        ("EDAM.csv", 29, 34),
        ("atc.csv.gz", 6_996, 6_982),
    ],
)
def test_published_hierarchies(real_data, file, labels, edges):
    h = hr.read_hierarchy(real_data / "formats" / file)
    assert (len(h), len(h.edges)) == (labels, edges)
    assert file != "nace21.csv" or h.titles[h.index("01.12")] == "Growing of rice"


def test_a_banner_is_refused_and_the_rest_is_read(real_data, tmp_path):
    source = real_data / "formats/enzclass.txt"
    with pytest.raises(hr.InputError, match="line 1: .* has no code.*start them with '# '"):
        hr.read_hierarchy(source)

    lines = [line if line[:1].isdigit() else f"# {line}" for line in source.read_text().splitlines()]
    h = hr.read_hierarchy(written(tmp_path, "\n".join(lines), "a.txt"))
    assert (len(h), len(h.edges), h.parents("1.10.-.-")) == (300, 294, ["1.-.-.-"])


def test_drug_classes_have_their_five_levels(real_data):
    h = hr.read_hierarchy(real_data / "formats/atc.csv.gz")
    by_length = np.unique([len(name) for name in h.names], return_counts=True)[1]

    assert np.diff(h.structure.level_start).tolist() == by_length.tolist() == [14, 94, 271, 939, 5_678]
    assert all(child.startswith(parent) for parent, child in h.edges)


@pytest.mark.parametrize(
    "file, options, labels, depth",
    [
        ("formats/nodes.dmp", {"id_column": 1, "parent_column": 3}, 600, 5),
        ("formats/ebird.csv", {"level_columns": ["order", "familyComName", "sciName"]}, 413, 3),
        ("formats/cpv.csv", {"format": "flat"}, 799, 1),
        ("formats/cpv_en.json", {"id_column": "cpv"}, 324, 6),
        ("formats/cwe_1000.csv", {"format": "flat"}, 42, 1),
        ("formats/rcv1.taxonomy", {"format": "children"}, 103, 4),
        ("hierarchies/wos.taxonomy", {"format": "children"}, 141, 2),
        ("hierarchies/imagenet_isa.txt", {"format": "edges"}, 1_372, 16),
        ("hwv/hwv.taxonomy", {"format": "children"}, 1_186, 6),
    ],
)
def test_published_hierarchies_that_need_an_option(real_data, file, options, labels, depth):
    with pytest.raises(hr.InputError, match=next(iter(options))):
        hr.read_hierarchy(real_data / file)

    h = hr.read_hierarchy(real_data / file, **options)
    assert (len(h), h.depth) == (labels, depth) and not any(h.synonyms)


def test_two_levels_whose_ids_are_counted_alike(tmp_path):
    rows = [f"item {chr(97 + number)},{number},group {'xyz'[number % 3]},{number % 3}" for number in range(12)]
    with pytest.raises(hr.InputError, match="level_columns"):
        hr.read_hierarchy(written(tmp_path, "\n".join(["item,item_id,group,group_id", *rows])))

    h = hr.read_hierarchy(tmp_path / "a.csv", level_columns=["group", "item"])
    assert (len(h), h.depth, h.parents("item e")) == (15, 2, ["group y"])


@pytest.mark.parametrize(
    "codes, edges",
    [
        (["IAB1", "IAB1-1", "IAB1-10", "IAB10", "IAB10-1"], {"IAB1 IAB1-1", "IAB1 IAB1-10", "IAB10 IAB10-1"}),
        ([f"c{number}" for number in range(1, 30) if number != 17], set()),
        (["D1", "D9", "D10", "D11", "D91"], {"D1 D10", "D1 D11", "D9 D91"}),
    ],
)
def test_a_count_is_not_cut_in_two(tmp_path, codes, edges):
    path = written(tmp_path, "code,name\n" + "".join(f"{code},about {code}\n" for code in codes))
    assert set(map(" ".join, hr.read_hierarchy(path).edges)) == edges


@pytest.mark.parametrize(
    "name, text",
    [
        ("a.csv", "id,name,path\n1,Home,1\n2,Knives,1/2\n3,Bread,1/2/3\n4,Pans,1/4"),
        ("a.csv", "name,family,genus\nApis mellifera,Apidae,Apis\nBombus lucorum,Apidae,Bombus"),
        ("a.csv", "code,name\nA,Farming\n01,Crops\n011,Grain\nB,Mining\n05,Coal\n051,Hard coal"),
        ("a.txt", "0001 A00 Cholera\n0002 A000 Classic\n0003 A001 Eltor"),
        ("a.json", '{"0": {"name": "Home", "sub": {"5": {"name": "Pans"}}}, "1": {"name": "Tea"}}'),
    ],
)
def test_a_structure_is_not_passed_over(tmp_path, name, text):
    with pytest.raises(hr.InputError):
        hr.read_hierarchy(written(tmp_path, text, name))


def test_lines_of_an_id_and_its_names(tmp_path):
    h = hr.read_hierarchy(written(tmp_path, "k0147 green tea, sencha\nk0212 rice\nk0983 salt, sea salt, sel", "a.txt"))
    assert (h.names, h.titles[0]) == (("k0147", "k0212", "k0983"), "green tea, sencha")


def test_cross_references_are_no_children(tmp_path):
    def record(name, *children):
        return {"name": name, "see": [{"name": "Home", "text": "Things for indoors."}], "parts": list(children)}

    content = [record("Home", record("Knives", record("Bread")), record("Pans"))]
    assert edges_by_title(hr.read_hierarchy(written(tmp_path, json.dumps(content), "a.json"))) == SHOP


def test_ids_that_a_spreadsheet_wrote_as_floats_match(tmp_path):
    h = hr.read_hierarchy(written(tmp_path, "id,name,parent\n1.0,Home,\n11.0,Knives,1.0"))
    whole = hr.read_hierarchy(written(tmp_path, "id,name,parent\n1,Home,\n11,Knives,1"))
    assert h.index("11") == h.index("11.0") == whole.index("11.0") == 1
    assert h.edges == whole.edges == (("1", "11"),)


def test_retired_and_repeated_records_are_counted(tmp_path, caplog):
    text = "id,name,parent,status\n1,Home,,\n2,Knives,1,\n2,Knives,1,\n5,Old,1,Retired"
    with caplog.at_level("INFO", "hirom_torch"):
        hr.read_hierarchy(written(tmp_path, text))
    assert "1 more records repeat one" in caplog.text and "1 records are retired" in caplog.text


@pytest.mark.parametrize(
    "file, column, label",
    [("woo_products.csv", "Categories", "Clothing"), ("shopify_jewelery.csv", "Type", "Necklace")],
)
def test_a_shops_export_is_data(real_data, file, column, label):
    result = hirom("inspect", real_data / "formats" / file, "--json")
    assert repr(column) in result.err and label in result.json()["top_labels"]


def test_label_studio(real_data):
    assert hr.read_data(real_data / "formats/label_studio_taxonomy.json").labels == [["Archaea"]]


def test_prose_is_text_without_options(real_data):
    schema = hr.read_data(real_data / "mwpd/train.csv.gz").schema
    assert (schema.kind, list(schema.columns)) == ("text", ["name", "description", "category_text"])


@pytest.mark.parametrize(
    "text, options",
    [
        ("Ober,Unter\nHome,Knives\nHome,Pans\nKnives,Bread", {"parent_column": "Ober", "id_column": "Unter"}),
        ("Home Knives\nHome Pans\nKnives Bread", {"format": "edges"}),
        ("Home -> Knives\nHome -> Pans\nKnives -> Bread", {"format": "edges"}),
        ("Knives,Home\nPans,Home\nBread,Knives", {"format": "child_first"}),
        ("Root\tHome\nHome\tKnives\tPans\nKnives\tBread", {"format": "children"}),
        ("Home\nHome/Knives\nHome/Pans\nHome/Knives/Bread", {"separator": "/"}),
        (
            "id,name,group\n1,Knives,Home\n2,Pans,Home\n3,Bread,Knives\n4,Home,",
            {"id_column": "name", "parent_column": "group"},
        ),
        (
            "ID;Name;Obergruppe\n1;Home;\n2;Knives;1\n3;Bread;2\n4;Pans;1",
            {"id_column": "ID", "parent_column": "Obergruppe"},
        ),
        (
            "id,label,subTypeOf\nx/h,Home,\nx/k,Knives,x/h\nx/b,Bread,x/k\nx/p,Pans,x/h",
            {"id_column": "id", "parent_column": "subTypeOf"},
        ),
        ("Abteilung,Gang,Regal\nHome,Knives,Bread\nHome,Pans,", {"level_columns": ["Abteilung", "Gang", "Regal"]}),
        ("Pfad,Anzahl\nHome > Knives > Bread,3\nHome > Pans,3", {"level_columns": ["Pfad"]}),
        (
            "1\tHome\t0\n2\tKnives\t1\n3\tBread\t2\n4\tPans\t1",
            {"id_column": 1, "parent_column": 3, "name_column": 2},
        ),
        ("Code,Description_EN\n1,Home\n11,Knives\n12,Pans\n111,Bread", {}),
        (",code,name\n0,1,Home\n1,11,Knives\n2,12,Pans\n3,111,Bread", {}),
        ("A. Home\nA.1 Knives\nA.1.1 Bread\nA.2 Pans", {}),
        ("05-XX Home\n05Axx Knives\n05A10 Bread\n05-01 Pans", {}),
        ("id,name,parent,status\n1,Home,,\n2,Knives,1,\n3,Bread,2|5,\n4,Pans,1,\n5,Old,1,Retired", {}),
    ],
)
def test_a_hierarchy_is_read_rightly_or_with_an_option_that_the_refusal_names(tmp_path, text, options):
    path = written(tmp_path, text, "a.txt")
    if options:
        with pytest.raises(hr.InputError) as refusal:
            hr.read_hierarchy(path)
        assert all(name in str(refusal.value) for name in [*options, options.get("format", "")])
    assert edges_by_title(hr.read_hierarchy(path, **options)) == SHOP


@pytest.mark.parametrize(
    "text, format, labels",
    [
        ("Green Tea\nGreen Beans\nRed Wine", "flat", 3),
        ("Tea,Green\nHome,Knives\nHome,Pans\nKnives,Bread", "edges", 6),
        ("id,name,group\n1,Knives,Home\n2,Pans,Home", "flat", 2),
    ],
)
def test_the_format_settles_a_doubt(tmp_path, text, format, labels):
    with pytest.raises(hr.InputError, match=f"format.* to {format}"):
        hr.read_hierarchy(written(tmp_path, text, "a.txt"))
    assert len(hr.read_hierarchy(tmp_path / "a.txt", format)) == labels


def test_lines_without_a_code_are_not_passed_over(tmp_path):
    with pytest.raises(hr.InputError, match="line 3: 'see also Tea' has no code"):
        hr.read_hierarchy(written(tmp_path, "A. Home\nA.1 Knives\nsee also Tea\nA.1.1 Bread\nA.2 Pans", "a.txt"))


def test_several_parents_in_a_cell(tmp_path):
    text = "id,parents\n1,\n2,\n3,1 & 2"
    assert hr.read_hierarchy(written(tmp_path, text), parent_separator="&").parents("3") == ["1", "2"]
    assert hr.read_hierarchy(written(tmp_path, text.replace(" & ", ";"))).parents("3") == ["1", "2"]


def test_numbers_beside_names_are_no_labels(tmp_path):
    assert hr.read_hierarchy(written(tmp_path, '{"cat": 0, "dog": 1}', "a.json")).names == ("cat", "dog")
    with pytest.raises(hr.InputError, match="'11' could be a label below 'Windows'.*format to json or yaml"):
        hr.read_hierarchy(written(tmp_path, "Windows: 11\nLinux: [Debian]", "a.yaml"))


def test_records_that_name_only_their_parents(tmp_path):
    records = [{"name": child, "broader": [{"name": parent}]} for parent, child in sorted(SHOP)] + [{"name": "Home"}]
    assert edges_by_title(hr.read_hierarchy(written(tmp_path, json.dumps(records), "a.json"))) == SHOP


def test_skos_with_other_relations_and_labels(tmp_path, caplog):
    names = "".join(f'<{name[0]}|> a s:Concept; x:prefLabel [x:literalForm "{name}"] .\n' for name in sum(SHOP, ()))
    relations = "<K|> s:broaderTransitive <H|> . <B|> s:broaderTransitive <K|>, <H|> ."
    relations += "<P|> <http://purl.org/iso25964/skos-thes#broaderGeneric> <H|> ."

    assert edges_by_title(hr.read_hierarchy(written(tmp_path, SKOS + names + relations, "a.ttl"))) == SHOP
    assert len(caplog.records) <= 1


def test_a_second_column_of_labels(tmp_path):
    path = written(tmp_path, "text,label,label2\nx,a,b\ny,c,")
    with pytest.raises(hr.InputError, match=r"label_column to '\[label, label2\]'"):
        hr.read_data(path)

    assert labels_in(path, label_column=["label", "label2"]) == [["a", "b"], ["c"]]
    assert labels_in(path, level_columns=["label", "label2"]) == [["a > b"], ["c"]]
    assert labels_in(path, ignore_columns="label2") == [["a"], ["c"]]


def test_a_common_end_of_a_path_may_be_a_name(tmp_path):
    path = written(tmp_path, "text,labels\n" + "".join(f"a{i},Region > NA\nb{i},Region > EU\n" for i in range(5)))
    with pytest.raises(hr.InputError, match="5 rows have 'Region > NA'"):
        labels_in(path)
    assert labels_in(path, literal_labels=True)[0] == ["Region > NA"]
    with pytest.warns(hr.InputWarning, match="passed over"):
        assert labels_in(path, literal_labels=False)[0] == ["Region"]


def test_a_slash_is_a_separator_only_where_there_is_no_other(tmp_path):
    path = written(tmp_path, "text,labels\na,Home/Kitchen/Knives\nb,Home/Kitchen/Pans\nc,Sport/Balls")
    with pytest.raises(hr.InputError, match="path_separator to '/'"):
        labels_in(path)
    assert labels_in(path, path_separator="/")[0] == ["Home > Kitchen > Knives"]

    path = written(tmp_path, "text,labels\na,Arts/Crafts > Yarn\nb,Arts/Crafts > Glue\nc,Home/Garden > Pots")
    assert labels_in(path)[0] == ["Arts/Crafts > Yarn"]


def test_a_file_of_labels_that_lacks_rows(tmp_path):
    path = written(tmp_path, "id,text\n" + "".join(f"{i:03},row {i}\n" for i in range(1, 121)))
    labels = written(tmp_path, "id,labels\n" + "".join(f"{i},a\n" for i in range(1, 121)), "labels.csv")
    assert len(labels_in(path, labels=str(labels))) == 120

    labels.write_text("id,labels\n001,a\n002,b")
    with pytest.raises(hr.InputError, match="lacks 118 of 120 rows.*unlisted_rows"):
        labels_in(path, labels=str(labels))
    assert labels_in(path, labels=str(labels), unlisted_rows="none")[1:3] == [["b"], []]
    with pytest.warns(hr.InputWarning, match="118 rows are left out"):
        assert labels_in(path, labels=str(labels), unlisted_rows="unlabelled") == [["a"], ["b"]]


def test_records_without_the_field_of_labels_are_no_negatives(tmp_path):
    path = written(tmp_path, '{"text": "x", "labels": ["a"]}\n{"text": "y"}\n{"text": "z", "labels": []}', "a.jsonl")
    with pytest.warns(hr.InputWarning, match="1 records lack"):
        rows = hr.read_data(path)
    assert (rows.ids, rows.labels) == (["1", "3"], [["a"], []])


def test_a_row_for_each_label_needs_no_ids(tmp_path):
    assert labels_in(written(tmp_path, "text,label\nx,a\nx,b\ny,a")) == [["a", "b"], ["a"]]
    assert len(labels_in(written(tmp_path, "text,label\nx,a\nx,b\ny,a\ny,a"))) == 4


def test_each_column_is_used_as_what_it_is(tmp_path):
    words = made_up_words(np.random.default_rng(0), 60)
    frame = pd.DataFrame({"n": np.arange(30) % 7, "title": [f"{a} {b}" for a, b in zip(words, words[30:])]})
    frame = frame.assign(sku=words[:30], day=[f"2024-01-{i + 1:02}" for i in range(30)], doors=["2", "4", "5more"] * 10)
    schema = hr.make_rows(frame, ["a"] * 30).schema
    assert (schema.columns, list(schema.left_out)) == (
        {"title": "text", "n": "number", "doors": "category"},
        ["sku", "day"],
    )

    frame["n"] = [*map(str, range(20)), *["unknown"] * 10]
    with pytest.raises(hr.InputError, match="'n' holds numbers, and also 'unknown'"):
        hr.make_rows(frame, ["a"] * 30)
    assert hr.make_rows(frame, ["a"] * 30, options=hr.ReadOptions(categorical="n")).schema.columns["n"] == "category"


def test_hidden_sheets_are_skipped_and_a_tie_is_refused(tmp_path):
    book = openpyxl.Workbook()
    for name in ("Old", "Jan", "Feb"):
        sheet = book.active if name == "Old" else book.create_sheet(name)
        sheet.append(["text", "labels"])
        sheet.append([name, "Tea_x000D_"])
    book.active.sheet_state = "hidden"
    book.active = 1
    book.save(tmp_path / "a.xlsx")

    with pytest.raises(hr.InputError, match="'Jan', 'Feb'; set sheet"):
        hr.read_data(tmp_path / "a.xlsx")
    assert hr.read_data(tmp_path / "a.xlsx", hr.ReadOptions(sheet="Feb")).labels == [["Tea"]]

    del book["Feb"]
    book.save(tmp_path / "a.xlsx")
    assert list(hr.read_data(tmp_path / "a.xlsx").inputs) == ["Jan"]


@pytest.mark.parametrize(
    "text, expected",
    [
        ("text,n\ngreen tea,1\n,\nwood saw,2\n\n", ["Tea", "", "Saws"]),
        ("text\n\ngreen tea\nwood saw", ["", "Tea", "Saws"]),
        ("text\n\ngreen tea\n\nwood saw\n\n", ["Tea", "Saws"]),
    ],
)
def test_every_row_keeps_its_place(tmp_path, text, expected):
    model = hr.fit(["green tea", "wood saw"], ["Tea", "Saws"])
    hr.predict_file(model, written(tmp_path, text), tmp_path / "out.csv")

    found = pd.read_csv(tmp_path / "out.csv", keep_default_na=False)
    assert (found["id"].tolist(), found["labels"].tolist()) == (list(range(1, len(expected) + 1)), expected)


def test_deep_images_share_one_scale(tmp_path):
    for label, value in [("dim", 1_000), ("bright", 4_000), ("brighter", 4_200)]:
        (tmp_path / label).mkdir()
        Image.fromarray(np.full((4, 4), value, np.uint16)).save(tmp_path / label / "1.png")

    model = hr.fit(tmp_path, backbone="timm/test_resnet", pretrained=False, freeze=True, image_size=32)
    dim, bright, brighter = (
        model.preprocessor(tmp_path / label / "1.png").mean() for label in ("dim", "bright", "brighter")
    )
    assert float((brighter - bright) / (bright - dim)) == pytest.approx(200 / 3_000, abs=0.02)
