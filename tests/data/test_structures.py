"""A hierarchy keeps its whole structure or is refused. A refusal shows the columns, and the user chooses."""

import json
import random
import re
from pathlib import Path

import openpyxl
import pandas as pd
import pytest

import hirom_torch as hr

from ..samples import hirom
from .layouts import by_titles
from .test_hierarchy_files import read

pytestmark = pytest.mark.filterwarnings("error::hirom_torch.InputWarning")

SHOP = {(None, "Home"), ("Home", "Knives"), ("Home", "Pans"), (None, "Tea")}
LEVELS = ["Major Group", "Minor Group", "Broad Group", "Detailed Occupation"]
SUBJECTS = [code for top in (11, 12, 13) for code in [f"{top}-XX", f"{top}-01", f"{top}Axx", f"{top}Exx"]]
SUBJECTS += [f"{top}{letter}{number:02}" for top in (11, 12, 13) for letter in "AE" for number in (0, 5, 10, 15)]


def refusal(tmp_path, name, text, **options):
    with pytest.raises(hr.InputError) as raised:
        read(tmp_path, name, text, **options)
    return str(raised.value)


def with_names(codes):
    return "code,name\n" + "".join(f"{code},subject {'x' * number}\n" for number, code in enumerate(codes))


def test_a_refusal_shows_the_columns_and_always_the_same_examples(tmp_path):
    messages = [
        refusal(tmp_path, "a.csv", "id,name,group\n1,Knives,Home\n2,Pans,Home"),
        refusal(tmp_path, "b.tsv", "Our shop\n\nHaus\tGang\nHome\tKnives\nHome\tPans"),
        refusal(tmp_path, "c.json", '[{"section": "a", "parts": [{"part": "b"}]}, {"section": "c", "parts": []}]'),
    ]
    assert "name: 'Knives', 'Pans'\n" in messages[0] and "2: 'Gang', 'Knives', 'Pans'\n" in messages[1]
    assert "section: 'a', 'c'\n" in messages[2]

    [examples] = {message[message.index("Name the columns") :] for message in messages}
    assert len(re.findall(r"\{.*\}", examples)) == 3 and "DataFrame" in examples


@pytest.mark.parametrize(
    "columns, options",
    [
        ({"id": [1, 2, 3, 4], "name": ["Home", "Knives", "Pans", "Tea"], "parent": [None, 1, 1, None]}, {}),
        ({"name": ["Home", "Knives", "Pans", "Tea"], "parents": [[], ["Home"], ("Home",), None]}, {}),
        ({"code": ["01", "011", "012", "02"], "title": ["Home", "Knives", "Pans", "Tea"]}, {}),
        ({0: ["Home", "Home", "Tea"], 1: ["Knives", "Pans", pd.NA]}, {"level_columns": [0, 1]}),
        ({"Weg": ["Home/Knives", "Home/Pans", "Tea", None]}, {"level_columns": "Weg", "separator": "/"}),
        ({"up": ["Home", "Home", None], "down": ["Knives", "Pans", "Tea"]}, {"parent_column": "up"}),
        ({0: ["Home", "Home", None], 1: ["Knives", "Pans", "Tea"]}, {"format": "edges"}),
    ],
)
def test_a_dataframe_is_a_table(columns, options):
    frame = pd.DataFrame(columns)
    assert by_titles(hr.read_hierarchy(frame, **options)) == SHOP
    assert by_titles(hr.read_hierarchy(frame.rename(columns=str).set_index(str(frame.columns[0])), **options)) == SHOP
    assert frame.equals(pd.DataFrame(columns))


def test_a_dataframe_is_refused_as_a_file_is():
    frame = pd.DataFrame({"Haus": ["Home", "Home"], "Gang": ["Knives", "Pans"]})
    with pytest.raises(hr.InputError, match="(?s)the DataFrame.*Gang: 'Knives', 'Pans'"):
        hr.read_hierarchy(frame)
    with pytest.raises(hr.InputError, match="the formats 'table'"):
        hr.read_hierarchy(frame, "outline")
    with pytest.raises(hr.InputError, match="no labels"):
        hr.read_hierarchy(frame[:0])


def test_fit_takes_a_dataframe_for_its_hierarchy():
    frame = pd.DataFrame({"parent": ["Home", "Home"], "child": ["Knives", "Pans"]})
    assert hr.fit(["knife", "pan"], ["Knives", "Pans"], hierarchy=frame).hierarchy.children("Home") == [
        "Knives",
        "Pans",
    ]


def test_the_manuals_lines_read_nested_records(real_data):
    manual = (Path(__file__).parents[2] / "docs/files.md").read_text("utf-8")
    [lines] = [block for block in re.findall(r"(?s)```python\n(.*?)```", manual) if "read_hierarchy" in block]
    space = {}
    exec(lines, space)

    sections = json.loads((real_data / "formats/isic4.json").read_text())["sections"]
    h = hr.read_hierarchy(pd.DataFrame(space["rows"](sections), columns=["id", "name", "parent"]))
    assert len(h) == json.dumps(sections).count('"description"')
    assert (h.ancestors("0893"), h.titles[h.index("0893")]) == (["b", "08", "089"], "Extraction of salt")


def test_levels_in_a_staircase_below_titles(tmp_path):
    book = openpyxl.Workbook()
    for row in [["Our office"], [], LEVELS[:2], ["11-0000", None, "Managers"], [None, "11-1000", "Chiefs"]]:
        book.active.append(row)
    book.active.append([None, "11-2000", "Buyers"])
    book.save(tmp_path / "a.xlsx")

    for options in ({}, {"name_column": 3}):
        h = hr.read_hierarchy(tmp_path / "a.xlsx", level_columns=LEVELS[:2], **options)
        assert (h.titles, len(h.children("11-0000"))) == (("Managers", "Chiefs", "Buyers"), 2)
        assert h.names[1] == ("11-1000" if options else "11-0000 > 11-1000")
    with pytest.raises(hr.InputError, match="'Our office' seems to be a title or a header"):
        hr.read_hierarchy(tmp_path / "a.xlsx", level_columns=[1, 2])


def test_a_title_is_no_label_where_columns_go_by_numbers(tmp_path):
    text = "Our shop\nHome,Knives\nHome,Pans\nTea,Green"
    assert "'Our shop' seems" in refusal(tmp_path, "a.csv", text, level_columns=[1, 2])
    assert len(read(tmp_path, "a.csv", f"# {text}", level_columns=[1, 2])) == 5


def test_a_lacking_parent_is_named_under_any_headers(tmp_path):
    options = {"id_column": "Nr", "name_column": "Titel", "parent_column": "Oben"}
    assert "line 3 ('7')" in refusal(tmp_path, "a.csv", "Nr,Titel,Oben\n1,Home,\n2,Pans,7", **options)


def test_a_header_is_no_label_where_columns_go_by_numbers(tmp_path):
    assert "'Haus' seems" in refusal(tmp_path, "a.csv", "Haus,Gang\nHome,Pans\nHome,Knives", level_columns=[1, 2])
    assert "'Category' seems" in refusal(tmp_path, "a.csv", "Category,Subcategory\nHome,Pans", level_columns=[1, 2])


@pytest.mark.parametrize("mark", ["*", "†", "+", "!"])
def test_a_mark_is_no_part_of_a_code(tmp_path, mark):
    h = read(tmp_path, "a.csv", with_names(["D62", f"D63.-{mark}", f"D63.0{mark}", "D63.8", "D64.-", f"D64.0{mark}"]))
    assert set(h.edges) == {(f"D63.-{mark}", f"D63.0{mark}"), (f"D63.-{mark}", "D63.8"), ("D64.-", f"D64.0{mark}")}


def test_codes_with_placeholders_are_a_tree(tmp_path):
    h = read(tmp_path, "a.csv", with_names(SUBJECTS))
    assert (len(h.edges), h.ancestors("12E05"), h.parents("12-01")) == (len(h) - 3, ["12-XX", "12Exx"], ["12-XX"])


@pytest.mark.parametrize("format", [None, "codes"])
@pytest.mark.parametrize(
    "code, damaged",
    [("12E00", "12"), ("12E05", "1200000"), ("12E05", "1.20E+06"), ("12-01", "Dec-01"), ("12-01", "1-Dec")],
)
def test_a_code_that_a_spreadsheet_damaged_is_named(tmp_path, code, damaged, format):
    text = with_names(damaged if own == code else own for own in SUBJECTS)
    for content in (text, text.partition("\n")[2].replace(",", " ")):
        assert f"but {damaged!r} would have no place" in refusal(tmp_path, "a.txt", content, format=format)


@pytest.mark.parametrize("tops", [2, 5, 9])
def test_codes_that_nest_in_part_are_never_a_flat_list(tmp_path, tops):
    codes = [f"K{top}0" for top in range(tops)] + [f"K{top}0.{own}" for top in range(10) for own in (2, 4, 7)]
    assert "nest only in part" in refusal(tmp_path, "a.csv", with_names(codes))
    assert read(tmp_path, "a.csv", with_names(codes), format="flat").depth == 1


@pytest.mark.parametrize("count, most", [(30, 200), (100, 400), (300, 5_000), (3_000, 10**6)])
def test_ids_that_start_with_others_by_chance_are_a_flat_list(tmp_path, count, most):
    ids = random.Random(0).sample(range(10, most), count)
    assert read(tmp_path, "a.csv", "id,name\n" + "".join(f"{own},name {own}\n" for own in ids)).depth == 1


def test_one_code_without_a_parent_among_many(tmp_path):
    codes = [f"K{top}0{end}" for top in range(9) for end in ("", ".2", ".4", ".7")]
    assert "'Z99.1' would have no place" in refusal(tmp_path, "a.csv", with_names([*codes, "Z99.1"]))


@pytest.mark.parametrize(
    "codes, edges",
    [
        ("11 111 1111 31-33 311 3111 321", "11>111 111>1111 31-33>311 311>3111 31-33>321"),
        ("A00-B99 A00-A09 A00 A00.0 A15-A19 A15", "A00-B99>A00-A09 A00-A09>A00 A00>A00.0 A00-B99>A15-A19 A15-A19>A15"),
    ],
)
def test_a_range_stands_above_the_codes_in_it(tmp_path, codes, edges):
    assert set(map(">".join, read(tmp_path, "a.csv", with_names(codes.split())).edges)) == set(edges.split())


@pytest.mark.parametrize(
    "codes, message",
    [
        ("11-0000 11-1000 11-1010 11-1011 11-2000 13-0000 13-1000", "trailing zeros"),
        ("1 101 10121 2 201 10 1001 100111 20 2001", "lost a leading zero"),
    ],
)
def test_codes_whose_zeros_hide_their_levels(tmp_path, codes, message):
    assert message in refusal(tmp_path, "a.csv", with_names(codes.split()))


def test_a_level_in_two_notations_is_one(tmp_path):
    assert len(read(tmp_path, "a.csv", "Level 1,Level 2\n10,101\n10.0,102").children("10")) == 2


def test_codes_of_letters_are_not_flattened(tmp_path):
    text = with_names(["Q", "QA", "QB", "QAB", "R", "RA"])
    assert "set format to codes" in refusal(tmp_path, "a.csv", text)
    assert read(tmp_path, "a.csv", text, format="codes").ancestors("QAB") == ["Q", "QA"]


def test_repeated_paths_are_counted_and_keep_their_ids(tmp_path, caplog):
    text = "category_id,category\n7,Home\n8,Home > Knives\n9,Home > Pans\n10,Tea\n11,Home > Pans"
    with caplog.at_level("INFO", "hirom_torch"):
        h = read(tmp_path, "a.csv", text)
    assert by_titles(h) == SHOP and h.index("9") == h.index("11") and "1 more records repeat one" in caplog.text


def test_rows_with_an_accepted_name_are_its_synonyms(tmp_path):
    text = (
        "taxonID,acceptedNameUsageID,parentNameUsageID,scientificName\n"
        "1,1,,Home\n2,,1,Knives\n5,2,1,Blades\n6,1,,House\n3,3,6,Pans\n4,,,Tea\n"
    )
    h = read(tmp_path, "a.csv", text)
    assert by_titles(h) == SHOP and h.synonyms[h.index("2")] == ("Blades",)
    assert read(tmp_path, "a.csv", text.lower()).edges == h.edges
    assert read(tmp_path, "a.csv", re.sub(r"\b(?=[a-z]+[A-Z])", "dwc:", text) + "7,5,,Edges").edges == h.edges
    assert h.index("5") == h.index("Blades") == h.index("Knives")
    assert "line 8: it is a synonym of '9'" in refusal(tmp_path, "a.csv", text + "7,9,,Cups")


@pytest.mark.parametrize("qualifier", ['all_only="true"', 'source="x", all_only="true"', 'cardinality="0"'])
def test_a_restriction_is_no_edge(tmp_path, qualifier):
    terms = [("A", f"part_of A {{{qualifier}}}"), ("B", f"part_of C {{{qualifier}}}"), ("C", 'part_of A {source="x"}')]
    text = "".join(f"[Term]\nid: {name}\nrelationship: {relation}\n" for name, relation in terms)
    assert read(tmp_path, "a.obo", text).edges == (("A", "C"),)


@pytest.mark.parametrize(
    "text",
    [
        "id,name,parent\n1,Home,\n2,Knives,1\n3,Bread,77\n4,Pans,1\n5,Woks,88",
        "name,parent\nHome,\nKnives,Home\nBread,77\nPans,Home\nWoks,88\nSmall,Pans\nLong,Knives",
    ],
)
def test_rows_whose_parent_is_lacking_are_named(tmp_path, text):
    message = refusal(tmp_path, "a.csv", text)
    assert "line 4 ('77'), line 6 ('88')" in message and "flat" not in message


@pytest.mark.parametrize("ten", ["10.0", "1.0E+01", "1e+01", '"1,0E+01"', "010", "10.00"])
def test_a_parent_is_found_however_its_number_is_written(tmp_path, ten):
    assert by_titles(read(tmp_path, "a.csv", f"id,name,parent\n10,Home,\n2,Knives,{ten}\n3,Pans,10\n4,Tea,")) == SHOP
    assert by_titles(read(tmp_path, "a.csv", f"id,name,parent\n{ten},Home,\n2,Knives,10\n3,Pans,10\n4,Tea,")) == SHOP


def test_a_fraction_is_not_taken_for_another_code(tmp_path):
    assert "'1.10'" in refusal(tmp_path, "a.csv", "id,name,parent\n1,Home,\n1.1,Knives,1\n1.10.1,Pans,1.10")


def test_sodium_is_a_level(tmp_path):
    h = read(tmp_path, "a.csv", "Level 1,Level 2\nMetal,Na\nMetal,K\nGas,NA")
    assert h.names == ("Metal", "Gas", "Metal > Na", "Metal > K")


def test_inspect_shows_the_columns_and_changes_nothing(tmp_path):
    (tmp_path / "a.csv").write_text("Haus,Gang\nHome,Knives\nHome,Pans")
    assert "2: 'Gang', 'Knives', 'Pans'" in hirom("inspect", tmp_path / "a.csv", fails=True).err
    assert [file.name for file in tmp_path.iterdir()] == ["a.csv"]


@pytest.mark.parametrize(
    "file, options, labels, edges",
    [
        ("soc_structure_2018.xlsx", {"level_columns": LEVELS}, 1_447, 1_424),
        ("icd10_who_codes.txt", {"id_column": 6, "name_column": 9}, 24, 19),
        ("facebook_categories.csv", {}, 212, 211),
        ("darwin_core_taxon.txt", {}, 12, 10),
        ("cell_ontology_slim.obo", {}, 25, 6),
    ],
)
def test_published_files(real_data, file, options, labels, edges):
    h = hr.read_hierarchy(real_data / "formats" / file, **options)
    assert (len(h), len(h.edges)) == (labels, edges)
