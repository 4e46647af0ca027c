"""Tables as people save them give the same rows as a clean file, or a message that names the cause."""

import gzip
import json

import numpy as np
import pandas as pd
import pytest

import hirom_torch as hr
from hirom_torch._util import limits
from hirom_torch.data.targets import encode_targets, hierarchy_of
from hirom_torch.inputs import TablePreprocessor

CLEAN = "id,size,shop,labels\n01,1.5,north,A > p|B\n1,,south,\nx,1200.25,,B\n"
SAVED = {
    "bom-crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old-mac": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": CLEAN.replace(",", ";").replace(".", ",").replace("1200", "1.200"),
    "sep-line": "sep=;\n" + CLEAN.replace(",", ";"),
    "titles": "Labels\nExported, in March,,\n\n" + CLEAN,
    "blank-rows": CLEAN.replace("\n", "\n,,,\n\n"),
    "header-case": CLEAN.replace("id,size,shop,labels", " ID , Size,SHOP ,Labels"),
    "spaces": CLEAN.replace(",", " , "),
    "empty-columns": CLEAN.replace("\n", ",,\n"),
    "total-row": CLEAN + "Total,1201.75,,\n",
    "header-again": CLEAN.replace("x,", "id,size,shop,labels\nx,"),
    "spelled-out": CLEAN.replace("1200.25", '"$1,200.25"').replace("1,,", "1,N/A,"),
    "python-lists": CLEAN.replace("A > p|B", "\"['A > p', 'B']\"").replace("south,", "south,[]"),
}


def read(tmp_path, text, name="data.csv", **options):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return hr.read_data(tmp_path / name, hr.ReadOptions(**options))


def assert_clean(rows):
    assert rows.ids == ["01", "1", "x"] and rows.labels == [["A > p", "B"], [], ["B"]]
    assert list(rows.schema.columns.values()) == ["number", "category"]
    np.testing.assert_array_equal(rows.inputs.iloc[:, 0], [1.5, np.nan, 1200.25])
    assert rows.inputs.iloc[:, 1].tolist() == ["north", "south", None]


@pytest.mark.parametrize("form", SAVED)
def test_delimited_text(tmp_path, form):
    assert_clean(read(tmp_path, SAVED[form]))


@pytest.mark.parametrize("text", ['a,b,labels\n0.5,"12,000",A\n', "a;b;labels\n0,5;12.000;A\n"])
def test_other_columns_settle_an_ambiguous_number(tmp_path, text):
    assert read(tmp_path, text).inputs.to_numpy().tolist() == [[0.5, 12_000]]


def test_categories_ignore_letter_case_except_in_short_codes(tmp_path):
    rows = read(tmp_path, "shop,gene,labels\nnorth,Aa,A\nNORTH,AA,A\nnorth,aa,A\nsouth,aa,A\n")
    preprocessor = TablePreprocessor.fit(rows.inputs, rows.schema)
    assert [len(levels) for levels in preprocessor.levels.values()] == [2, 3]

    spellings = preprocessor([{"shop": shop, "gene": "Aa"} for shop in ("north", "ｎｏｒｔｈ", "North ", "south")])
    assert len(spellings.unique(dim=0)) == 2


def test_other_formats(tmp_path):
    records = [
        {"id": "01", "size": 1.5, "shop": "north", "labels": ["A > p", "B"]},
        {"id": "1", "size": None, "shop": "south", "labels": []},
        {"labels": ["B"], "id": "x", "size": 1200.25},
    ]
    assert_clean(read(tmp_path, gzip.compress(CLEAN.encode()), "DATA.CSV.gz"))
    assert_clean(read(tmp_path, CLEAN.encode("utf-16"), encoding="utf-16"))
    assert_clean(read(tmp_path, json.dumps(records), "data.json"))
    assert_clean(read(tmp_path, "\n\n".join(map(json.dumps, records)), "data.jsonl"))
    frame = pd.DataFrame(records)
    frame.set_axis([7, 3, 5]).to_parquet(tmp_path / "data.parquet")
    assert_clean(hr.read_data(tmp_path / "data.parquet"))
    with pd.ExcelWriter(tmp_path / "data.xlsx") as book:
        pd.DataFrame({"Notes": ["see the next sheet"]}).to_excel(book, sheet_name="About", index=False)
        frame.assign(labels=frame["labels"].str.join("|")).to_excel(book, startrow=3, startcol=1, index=False)
    assert_clean(hr.read_data(tmp_path / "data.xlsx"))


def test_options_name_columns_and_separators(tmp_path):
    text = "sku,title,note,top,sub,tags\n7,Big knife,sharp,Home,Knives,a/b;c\n8,Tea,,Tea,,\n"
    rows = read(tmp_path, text, id_column="sku", text_columns=["title", "note"], level_columns=["top", "sub"])
    assert (rows.ids, list(rows.inputs)) == (["7", "8"], ["Big knife\nsharp", "Tea"])
    assert rows.labels == [["Home > Knives"], ["Tea"]]
    rows = read(tmp_path, text, text_columns="title", label_column="tags", label_separator=";", path_separator="/")
    assert rows.labels == [["a > b", "c"], []]


def test_a_lone_column_of_prose_is_text(tmp_path):
    assert read(tmp_path, "title,label\nBig knife,A\nGreen tea,B\n").schema.kind == "text"
    assert list(read(tmp_path, 'text\tlabels\n"so\tA\n', quotes=False).inputs) == ['"so']


@pytest.mark.parametrize(
    "name, text, message",
    [
        ("a.csv", "", "is empty"),
        ("a.csv", "text,labels\n", "has no rows"),
        ("a.csv", "text,lables\nx,A\n", "no column 'labels'.*label_column to 'lables'"),
        ("a.csv", "text,labels\nx,A\ny,z,B\n", "line 3: expected 2 cells"),
        ("a.csv", 'text,labels\nx,A\n"y,B\nz,C\n', "line 3: a quotation mark"),
        ("a.csv", "a,a,labels\n1,2,A\n", "two columns called 'a'"),
        ("a.csv", "a,labels\n" + "1,A\n" * 9 + "1o,A\n", "line 11: '1o' in the column 'a' is not a number"),
        ("a.csv", 'a,labels\n"1,234",A\n', "line 2: '1,234'.*could be 1234 or 1.234"),
        ("a.csv", "text,labels\ncafé,A\n".encode("cp1252"), "not utf-8 text"),
        ("a.csv.gz", gzip.compress(CLEAN.encode(), mtime=0)[:-12], "damaged gzip"),
        ("a.jsonl", '{"text": "x", "labels": []}\n{"text"\n', "line 2: not valid JSON"),
        ("a.json", "[1]", "record 1: expected an object"),
        ("a.xlsx", "text", "not a readable .xlsx"),
        ("a.parquet", "text", "not a readable Parquet"),
        ("a.doc", "text", "cannot tell how to read"),
    ],
)
def test_mistakes_are_named(tmp_path, name, text, message):
    with pytest.raises(hr.InputError, match=message):
        read(tmp_path, text, name)


def test_rows_become_closed_targets(tmp_path):
    with pytest.warns(hr.InputWarning, match="spellings"):
        rows = read(tmp_path, "text,labels\nx,A > p\ny,B > q\nz,a>P | B > q\nw,A > p\n")
        h = hierarchy_of(rows)
    assert h.names == ("A", "B", "A > p", "B > q")
    assert encode_targets(rows, h, strict=True).closed.toarray()[2].all()
    new = read(tmp_path, "text,labels\nx,A > p\ny,B > r > s\n", "new.csv")
    target, unknown = encode_targets(new, h, strict=False)
    assert h.names_of(target.toarray())[1] == ["B"] and unknown == {"B > r > s": 1}
    assert not encode_targets(read(tmp_path, "text,labels\nx,p > new\n"), h, strict=False).closed.nnz
    with pytest.raises(hr.InputError, match=r"new.csv, line 3: the label 'B > r > s'.*nearest is 'B > q'"):
        encode_targets(new, h, strict=True)


def test_too_many_columns_are_refused_before_they_are_read(tmp_path):
    width = limits.COLUMNS + 1
    with pytest.raises(hr.InputError, match="columns, above the limit of 65,000"):
        hr.fit(np.zeros((4, width)), ["a", "b"] * 2)

    header = ",".join(["labels", *(f"x{number}" for number in range(width))])
    (tmp_path / "wide.csv").write_text(f"{header}\na{',1' * width}\nb{',2' * width}\n")
    with pytest.raises(hr.InputError, match="columns, above the limit of 65,000"):
        hr.read_data(tmp_path / "wide.csv")
