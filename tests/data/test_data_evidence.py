"""Labelled data as people publish it is read rightly, or with a message that names the cause."""

import gzip
import io
import json
import os

import numpy as np
import openpyxl
import pandas as pd
import pytest
from PIL import Image

import hirom_torch as hr
from hirom_torch._util import limits
from hirom_torch.data.images import load_image
from hirom_torch.data.targets import encode_targets, hierarchy_of
from hirom_torch.data.writers import write_records
from hirom_torch.training import DataModule

from .. import samples
from ..inputs.test_tables import read
from ..samples import hirom

pytestmark = pytest.mark.filterwarnings("error::hirom_torch.InputWarning")


def labels_of(cells, **options):
    """Each row's most specific labels, as a fit would take them."""
    rows = hr.make_rows(["text"] * len(cells), cells, options=hr.ReadOptions(**options))
    h = hierarchy_of(rows)
    return h.names_of(encode_targets(rows, h, strict=True).closed.toarray(), most_specific=True)


@pytest.mark.parametrize(
    "cell, labels",
    [
        ("[3, 7]", ["3", "7"]),
        ("[01 1.10]", ["01", "1.10"]),
        ("('a', 'b')", ["a", "b"]),
        ("{a,b}", ["a", "b"]),
        ("[1.5 V Cells, 2 Way Radios]", ["1.5 V Cells", "2 Way Radios"]),
        ('{"a, b",c}', ["a, b", "c"]),
        ("""["Men's" 'Shoes']""", ["Men's", "Shoes"]),
        ('["caf\\u00e9"]', ["café"]),
        ("[['a', 'b']]", ["a > b"]),
        ("<http://x/1> <http://x/2>", ["http://x/1", "http://x/2"]),
        ("Age > >65", ["Age > >65"]),
        ("[deleted]", ["[deleted]"]),
        ("(other, or none)", ["(other, or none)"]),
    ],
)
def test_a_cell_gives_its_labels(cell, labels):
    assert labels_of([cell, "x > y"])[0] == labels


@pytest.mark.parametrize(
    "cells, message",
    [
        ([[1, 0, 0], [0, 1, 0]], "lists of 0 and 1"),
        (["[1,0]", "[0,1]"], "lists of 0 and 1"),
        (["1 0 0", "0 1 1"], "lists of 0 and 1"),
        ([[True, False], [False, False]], "lists of 0 and 1"),
        ([[1, -1], [-1, 1]], "lists of 0 and 1"),
        ([[0.9, 0.1], [0.25, 0.0]], "or of scores"),
        ([[["Tea", 0.9]], [["Tea", 0.8]], [["Rice", 0.7]]], "end in a score"),
        (["Tea:0.9|Rice:0.2", "Tea:0.8"], "end in a score"),
        (['c("Tea", "Gifts")', "Tea"], "a printed list"),
        (["array(['Tea', 'Gifts'], dtype=object)", "Tea"], "a printed list"),
        (["'Tea', 'Gifts'", "Tea"], "a printed list"),
        (["<python><pandas>", "<c>"], "a printed list"),
        (["b'Home > Knives'", "Tea"], "within quotation marks"),
        (["#REF!", "Tea"], "a spreadsheet's error"),
        (["Home > Pans, Gifts > Big", "Gifts > Small, Home"], "several paths; set label_separator to ','"),
        (["Home > Pans;Gifts > Big", "Gifts > Small;Home"], "several paths; set label_separator to ';'"),
        (["Home &gt; Knives", "Home"], "path_separator to '&gt;'"),
        (['{"a": 1}', "b"], "as a list of labels"),
        ([[{"label": "a"}], "b"], "found an object"),
        (["Tea, Gifts", "Tea", "Gifts"], "label_separator to ','"),
        (["Tea#Gifts", "Tea", "Gifts"], "label_separator to '#'"),
        (["Home/Knives", "Home"], "path_separator to '/'"),
        (["Home::Knives", "Home"], "path_separator to '::'"),
        (["Home -> Knives", "Tea"], "path_separator to '->'"),
        (["[a, b]", "[a]"], "seems to be a list"),
        ([" > ".join(map(str, range(3_000))), "a"], "limit"),
    ],
    ids=lambda value: str(value)[:25],
)
def test_labels_that_would_be_misread_are_refused(cells, message):
    with pytest.raises(hr.InputError, match=message):
        labels_of(cells)


@pytest.mark.parametrize(
    "cells, advice",
    [
        ([[[0, 5, "PER"]], [[3, 9, "ORG"]]], "a span's start, end and label"),
        (["00101", "10000", "00101"], "name those in label_columns"),
        (["#tea #green", "#pans #iron"], "label_separator to '#'"),
    ],
)
def test_labels_of_a_doubtful_form_are_refused_unless_literal(cells, advice):
    with pytest.raises(hr.InputError, match=advice):
        labels_of(cells)
    assert all(len(labels) == 1 for labels in labels_of(cells, literal_labels=True))


def test_a_few_labels_of_a_doubtful_form_are_taken_as_written():
    assert labels_of(["100", "101", "102", "205"]) == [["100"], ["101"], ["102"], ["205"]]


def test_the_options_that_the_messages_name_work():
    assert labels_of(["#tea #green", "#tea #black"], label_separator="#") == [["green", "tea"], ["black", "tea"]]
    assert labels_of(["Tea, Gifts", "Tea", "Gifts"], label_separator=",")[0] == ["Gifts", "Tea"]
    assert labels_of(["Home > Pans, Gifts > Big", "Gifts"], label_separator=",")[0] == ["Gifts > Big", "Home > Pans"]
    assert labels_of(["#REF!", "Tea"], literal_labels=True)[0] == ["#REF!"]
    assert labels_of(["Home -> Knives", "Home"], path_separator="->")[0] == ["Home > Knives"]
    assert labels_of(["Home/Garden", "Home", "None"], literal_labels=True) == [["Home/Garden"], ["Home"], ["None"]]


def test_missing_values_are_no_labels_unless_the_hierarchy_has_them():
    with pytest.warns(hr.InputWarning, match="4 labels or levels are passed over as missing"):
        assert labels_of(["NA", "None", "-", "Tea > #N/A"]) == [[], [], [], ["Tea"]]
    assert labels_of(["NA > USA", "NA"]) == [["NA > USA"], ["NA"]]


def test_a_column_a_level_as_y():
    y = np.array([["Home", "Knives"], ["Home", "Pans"], ["Tea", "Green"], ["Tea", ""]])
    expected = [["Home > Knives"], ["Home > Pans"], ["Tea > Green"], ["Tea"]]
    assert labels_of(y, lists_are_paths=True) == labels_of(pd.DataFrame(y), lists_are_paths=True) == expected
    with pytest.raises(hr.InputError, match="lists_are_paths.*literal_labels"):
        labels_of(y)


TWO_ROWS = {
    "fasttext.txt": ("__label__a __label__b green tea\n__label__b knife", {}),
    "cooking.train": ("green tea __label__a __label__b\n\n__label__b , knife", {}),
    "long.csv": ("id,text,label\n1,green tea,a\n2,knife,b\n1,green tea,b", {}),
    "indicators.csv": ("text,a,b\ngreen tea,1,1\nknife,0,1", {"label_columns": ["a", "b"]}),
    "pattern.csv": ("text,a,b\ngreen tea,x,TRUE\nknife,,yes", {"label_columns": "?"}),
    "prodigy.jsonl": (
        '{"text": "green tea", "accept": ["a", "b"], "answer": "accept"}\n'
        '{"text": "knife", "accept": ["b"], "answer": "accept"}',
        {"label_column": "accept"},
    ),
    "parts.jsonl": (
        '{"text": ["green", "", "tea"], "labels": ["a", "b"]}\n{"text": {"en": "knife"}, "labels": ["b"]}',
        {},
    ),
    "doccano.jsonl": (
        '{"id": 1, "text": "green tea", "label": ["a", "b"]}\n{"id": 2, "text": "knife", "label": ["b"]}',
        {},
    ),
}


@pytest.mark.parametrize("name", TWO_ROWS)
def test_every_layout_gives_the_same_rows(tmp_path, name):
    text, options = TWO_ROWS[name]
    rows = read(tmp_path, text, name, **options)
    assert (list(rows.inputs), rows.labels) == (["green tea", "knife"], [["a", "b"], ["b"]])


def test_annif_corpora(tmp_path):
    short = read(tmp_path, "green tea\t<http://x/1> <http://x/2>\nknife\t<http://x/2>\n", "a.tsv")
    (folder := tmp_path / "corpus").mkdir()
    for name, text, subjects in [
        ("1", "green tea", "<http://x/1>\tTea\n<http://x/2>\tGifts"),
        ("2", "knife", "<http://x/2>"),
    ]:
        (folder / f"{name}.txt").write_text(text)
        (folder / f"{name}.tsv").write_text(subjects)

    for rows in (short, hr.read_data(folder)):
        assert (list(rows.inputs), rows.labels) == (
            ["green tea", "knife"],
            [["http://x/1", "http://x/2"], ["http://x/2"]],
        )


def gaf_line(protein, term, qualifier="enables"):
    return "\t".join(["DB", protein, protein, qualifier, term, "REF", "IDA", "", "F", *[""] * 8]) + "\n"


@pytest.mark.parametrize(
    "name, text",
    [
        (
            "a.gaf",
            "!gaf-version: 2.2\n"
            + gaf_line("P1", "a")
            + gaf_line("P1", "b")
            + gaf_line("P2", "b")
            + gaf_line("P2", "a", "NOT|enables"),
        ),
        ("cafa.tsv", "EntryID\tterm\taspect\nP1\ta\tMFO\nP1\tb\tMFO\nP2\tb\tMFO"),
        ("bare.tsv", "P1\ta\nP1\tb\nP2\tb"),
        ("cells.csv", "id,labels\nP2,b\nP1,a|b\nP9,c"),
    ],
)
def test_fasta_with_labels_in_a_second_file(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.warns(hr.InputWarning, match="1 rows are left out.*P3"):
        rows = read(tmp_path, ">sp|P1|ONE_HUMAN x\nMKV\nLA\n>P2\nMAA\n>P3\nM", "a.fasta", labels=str(tmp_path / name))
    assert (rows.ids, list(rows.inputs), rows.labels) == (["P1", "P2"], ["MKVLA", "MAA"], [["a", "b"], ["b"]])


@pytest.mark.parametrize(
    "name, text, options, message",
    [
        ("a.jsonl", '{"text": "x", "label": "a", "answer": "reject"}', {}, "Keep the rejected records"),
        ("a.tsv", 'text\tlabels\n"big\ta\nsmall\tb\n12"\tc\nx\td', {}, "line 2: a quotation mark joins"),
        ("a.csv", "n;labels\n1.200;a\n2.500;b", {}, "could be 1.2 or 1200"),
        ("a.csv", "text,labels\nx,a", {"encoding": "ansi"}, "no text encoding 'ansi'.*cp1252"),
        ("a.csv", "text,labels\nx,a".encode("utf-16"), {}, "set encoding.*utf-16"),
        ("a.csv", "text,a,b\nx,1,2", {"label_columns": ["a", "b"]}, "must hold 0 or 1"),
        ("a.csv", "text,top\nx,Age >65", {"level_columns": ["top"]}, "cut in two"),
        ("a.csv", ",".join([*map(str, range(20_000)), "7", "labels"]) + "\n", {}, "two columns called '7'"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_mistakes_are_named(tmp_path, name, text, options, message):
    with pytest.raises(hr.InputError, match=message):
        read(tmp_path, text, name, **options)


@pytest.mark.parametrize("name", ["a.csv.gz", "a.jsonl.gz", "a.json.gz", "a.svm.gz", "a.arff.gz", "a.fasta.gz"])
def test_an_endless_line_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr(limits, "LINE", 10_000)
    monkeypatch.setattr(limits, "WHOLE_FILE", 10_000)
    with pytest.raises(hr.InputError, match="limit of 10,000"):
        read(tmp_path, gzip.compress(b"a" * 50_000), name)


def test_a_huge_cell_is_refused(tmp_path):
    for name, text in [("a.csv", "text,labels\n{},a"), ("a.jsonl", '{{"text": "{}", "labels": "a"}}')]:
        with pytest.raises(hr.InputError, match="limit"):
            read(tmp_path, text.format("a" * (limits.CELL + 1)), name)


def workbook(path, rows, formats=(), merged=()):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for cell, number_format in formats:
        book.active[cell].number_format = number_format
    for cells in merged:
        book.active.merge_cells(cells)
    book.save(path)
    return path


def test_worksheets_are_read_as_shown(tmp_path):
    rows = [["n", "labels"], [1.2, 117], [2, 1.1], [3, "Tea"], [4.567, None]]
    formats = [("A2", "0.000"), ("A5", "0.0"), ("B2", "0000"), ("B3", "0.00")]
    found = hr.read_data(workbook(tmp_path / "a.xlsx", rows, formats, ["B4:B5"]))
    assert (found.inputs["n"].tolist(), found.labels) == ([1.2, 2, 3, 4.567], [["0117"], ["1.10"], ["Tea"], ["Tea"]])

    with pytest.raises(hr.InputError, match="formula in B2 has no saved value"):
        hr.read_data(workbook(tmp_path / "b.xlsx", [["text", "labels"], ["x", "=A2"]]))


def test_the_extreme_classification_header_is_no_row(tmp_path):
    assert read(tmp_path, "2 4 3\n0,2 0:1 3:1\n1 2:1\n", "a.svm").labels == [["0", "2"], ["1"]]


@pytest.mark.parametrize(
    "declared, data, labels, edges",
    [
        ("a,a/b", "{1 5, 3 a/b}", ["a/b"], {("a", "a/b")}),
        ("a,a/b", "{0 5, 2 a/b}", ["a/b"], {("a", "a/b")}),
        ("a/c,b/c", "5,0,c", ["c"], {("a", "c"), ("b", "c")}),
        ("a/b,b/a", "5,0,a/b", ["a/b"], {("a", "a/b"), ("b", "b/a")}),
        ("1.1,1.2", "5,0,1.2", ["1.2"], {("1", "1.1"), ("1", "1.2")}),
        ("a,a/b", "5,0,n", [], {("a", "a/b")}),
    ],
)
def test_arff_as_clus_writes_it(tmp_path, declared, data, labels, edges):
    rows = read(
        tmp_path, f"@attribute x real\n@attribute y real\n@attribute c hierarchical {declared}\n@data\n{data}", "a.arff"
    )
    assert (rows.inputs.to_numpy().tolist(), rows.labels, set(rows.hierarchy.edges)) == ([[5, 0]], [labels], edges)


def test_an_image_folder_with_splits(tmp_path):
    for seed, split in enumerate(["train", "val", "test"]):
        samples.write_images(tmp_path / split, each=1 + seed)

    data = DataModule(str(tmp_path))
    assert (len(data.rows.train), len(data.rows.val), data.hierarchy.names[0]) == (3, 6, "blue")
    with pytest.raises(hr.InputError, match="splits"):
        hr.read_data(tmp_path)


def test_no_class_goes_unnoticed(tmp_path):
    folder = samples.write_images(tmp_path / "photos", each=1)
    (folder / "scans").mkdir()
    (folder / "scans/1.dcm").touch()
    with pytest.raises(hr.InputError, match="scans has no image.*skip_unreadable"):
        hr.read_data(folder)
    with pytest.warns(hr.InputWarning, match="scans.*is left out"):
        assert len(hr.read_data(folder, hr.ReadOptions(skip_unreadable=True))) == 3


def test_features_are_used_as_what_they_are(tmp_path):
    rows = read(tmp_path, 'a,b,labels\n₹512.30,"$1,200",x\n₹3,$4,y')
    assert rows.inputs.to_numpy().tolist() == [[512.3, 1200], [3, 4]]
    assert read(tmp_path, "title,labels\n緑茶の葉,a\nパン切り包丁,b").schema.kind == "text"
    assert read(tmp_path, f"protein,labels\n{'MKVLAAGW' * 5},a\n{'MSTNPKPQ' * 5},b").schema.kind == "sequence"

    leaky = "Unnamed: 0,product_id,n,labels\n0,100,5,a\n1,101,5,a\n2,102,6,b"
    assert list(read(tmp_path, leaky).schema.left_out) == ["Unnamed: 0", "product_id"]
    assert list(read(tmp_path, leaky, feature_columns=["product_id"]).inputs) == ["product_id"]


def test_embeddings_parquet_folders_and_image_columns(tmp_path):
    frame = pd.DataFrame({"e": [[0.5, 1.0], [2.0, -3.0]], "labels": ["a", "b"]})
    (tmp_path / "parts").mkdir()
    for row in (0, 1):
        frame[row : row + 1].to_parquet(tmp_path / f"parts/part-{row}.parquet")
    frame.to_json(tmp_path / "a.json", orient="records")
    frame.to_csv(tmp_path / "a.csv", index=False)

    for name in ("parts", "a.json", "a.csv"):
        assert hr.read_data(tmp_path / name).inputs.to_numpy().tolist() == frame["e"].tolist()
    model = hr.fit(pd.concat([frame] * 10), backbone="linear", epochs=30, lr=0.1)
    assert model.predict(frame) == [["a"], ["b"]]

    Image.new("RGB", (2, 2), "red").save(content := io.BytesIO(), "png")
    pd.DataFrame({"image": [{"bytes": content.getvalue(), "path": None}], "label": [3]}).to_parquet(
        tmp_path / "i.parquet"
    )
    assert load_image(hr.read_data(tmp_path / "i.parquet").inputs[0], 32).getpixel((0, 0)) == (255, 0, 0)


@pytest.mark.parametrize("seen, value", [("0.5", 1.2), ("0,5", 1200)])
def test_a_number_is_read_as_in_training(tmp_path, seen, value):
    schema = read(tmp_path, f"n;m;labels\n{seen};1;a").schema
    (tmp_path / "new.csv").write_text("n;m\n1.200;1")
    assert hr.read_data(tmp_path / "new.csv", schema=schema, labelled=False).inputs["n"].tolist() == [value]


def test_predictions_read_back_as_the_same_labels(tmp_path):
    labels = [["-ve"], ["a|b", "c"], ["[x, y]"], ["=1+1", "@a"], ["'-x"]]
    records = [
        {"id": f"-x{row}", "n": str(row), "labels": own, "probabilities": [0.5]} for row, own in enumerate(labels)
    ]
    write_records(tmp_path / "a.csv", records, dict.fromkeys(records[0], str), "|")

    rows = hr.read_data(tmp_path / "a.csv")
    assert (rows.labels, rows.ids[0], list(rows.inputs)) == (labels, "-x0", ["n"])


@pytest.mark.filterwarnings("default::hirom_torch.InputWarning")
def test_predict_keeps_every_row_and_the_users_files(fitted, tmp_path):
    model, _ = fitted("text")
    (new := tmp_path / "new.csv").write_text('text\ngreen tea\n""\nbread knife')
    (private := tmp_path / "private.csv").touch(0o600)
    (link := tmp_path / "link.csv").symlink_to(private)

    hirom("predict", model, new, "--out", link)
    assert link.is_symlink() and os.stat(private).st_mode & 0o777 == 0o600 and len(pd.read_csv(private)) == 3

    (costs := tmp_path / "costs.csv").write_text("label,cost\nTea,2")
    assert "would lose" in hirom("predict", model, new, "--label_costs", costs, "--out", costs, fails=True).err
    assert "no column 'skuu'" in hirom("predict", model, new, "--id_column", "skuu", "--out", link, fails=True).err


def test_inspect_shows_what_was_understood_or_the_readers_error(tmp_path):
    (path := tmp_path / "a.csv").write_text("id,text,brand,labels\n1,knife,acme,Home > Knives")
    facts = hirom("inspect", path, "--json").json()
    assert facts["example"] == "Home > Knives" and json.dumps(facts["columns"]).count("brand") == 1

    path.write_text("text,labels\nknife,Home\ntea,Tea,Gifts")
    assert "line 3: expected 2 cells" in hirom("inspect", path, fails=True).err


def test_real_files(real_data):
    cooking = hr.read_data(real_data / "formats/cooking_fasttext.txt.gz")
    assert cooking.labels[0] == ["equipment", "cast-iron"] and len(hierarchy_of(cooking)) > 500

    documents = hr.read_data(real_data / "formats/annif_documents.tsv")
    subjects = hr.read_hierarchy(real_data / "formats/annif_subjects.tsv")
    assert encode_targets(documents, subjects, strict=False).closed.sum(1).min() > 0


def test_a_pattern_finds_label_columns_in_any_letter_case(tmp_path):
    (tmp_path / "a.csv").write_text("TEXT,TAG_TEA,TAG_HOME\ngreen tea,1,0\ntea pot,1,1\n")
    rows = hr.read_data(tmp_path / "a.csv", hr.ReadOptions(label_columns="tag_*"))
    assert rows.labels == [["TAG_TEA"], ["TAG_TEA", "TAG_HOME"]]
