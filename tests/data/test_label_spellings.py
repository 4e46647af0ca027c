"""Labels in data are taken as they are meant, or refused with an option that gives that meaning."""

import json
import struct
import zlib

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import hirom_torch as hr
from hirom_torch.data.images import deep_range_of, load_image

from ..samples import hirom
from .test_data_evidence import labels_of
from .test_refusals import labels_in, written

pytestmark = pytest.mark.filterwarnings("error::hirom_torch.InputWarning")


@pytest.mark.parametrize(
    "cells, separator, first",
    [
        (["Food--Tea--Green", "Food--Tea--Black", "Tools--Saws"], "--", "Food > Tea > Green"),
        (["1.1.1", "1.1.2", "2.1.1", "1.2.1"], ".", "1 > 1 > 1"),
        (["k__A; p__B; g__", "k__A; p__B; g__C", "k__A; p__D"], ";", "k__A > p__B"),
    ],
)
def test_paths_with_another_separator(cells, separator, first):
    with pytest.raises(hr.InputError, match=f"path_separator to '{separator}', or literal_labels"):
        labels_of(cells)

    assert labels_of(cells, path_separator=separator)[0] == [first]
    assert labels_of(cells, literal_labels=True)[0] == cells[:1]


def test_qiime(real_data):
    path = real_data / "formats/qiime_taxonomy.tsv"
    with pytest.raises(hr.InputError, match="path_separator to ';'"):
        labels_in(path, label_column="Taxon")

    labels = labels_in(path, label_column="Taxon", path_separator=";")
    assert labels[2][0].endswith("g__Peptococcus") and not any(own.endswith("__") for (own,) in labels)


@pytest.mark.parametrize("separator", ["--", "->"])
def test_a_separator_may_look_like_an_option(tmp_path, separator):
    path = written(tmp_path, f"text,labels\ngreen tea,Tea{separator}Green\nwood saw,Tools{separator}Saws")
    assert hirom("inspect", path, "--path_separator", separator, "--json").json()["depth"] == 2

    hirom("fit", "--data.train", path, f"--data.path_separator={separator}", "--out", tmp_path / "model")
    assert "Tea > Green" in hr.load(tmp_path / "model").hierarchy.names


def test_levels_whose_names_repeat():
    y = np.array([["Men", "Shoes"], ["Women", "Shoes"], ["Men", "Hats"], ["Women", "Hats"]])
    with pytest.raises(hr.InputError, match="lists_are_paths.*literal_labels"):
        labels_of(y)

    assert labels_of(y, lists_are_paths=True)[1] == ["Women > Shoes"]
    assert set(labels_of(y, literal_labels=True)[1]) == {"Women", "Shoes"}


def test_classes_that_differ_in_letter_case():
    cells = list("AaBb") * 20
    with pytest.raises(hr.InputError, match="literal_labels"):
        labels_of(cells)
    assert labels_of(cells, literal_labels=True) == [[cell] for cell in cells]


def test_a_rare_spelling_is_merged():
    with pytest.warns(hr.InputWarning, match="Tea / tea"):
        assert labels_of(["Tea"] * 20 + ["Rice"] * 20 + ["tea"])[-1] == ["Tea"]


def test_none_is_a_class():
    assert labels_of(["none", "mild", "severe"] * 3)[:3] == [["none"], ["mild"], ["severe"]]


def test_an_invisible_mark_makes_no_second_label():
    assert labels_of(["Tea", "Tea\u200e", "Rice"]) == [["Tea"], ["Tea"], ["Rice"]]


def test_spacys_categories(tmp_path):
    records = [{"text": "fix the manual", "cats": {"DOCS": 1.0, "BUG": 0.0}}, {"text": "x", "cats": {"BUG": 1}}]
    path = written(tmp_path, "\n".join(map(json.dumps, records)), "a.jsonl")
    assert labels_in(path, label_column="cats") == [["DOCS"], ["BUG"]]


def test_predict_answers_every_row(tmp_path):
    model = hr.fit(["green tea", "wood saw"], ["Tea", "Saws"])
    path = written(tmp_path, "text,price\ngreen tea,1.20\ntext,price\nwood saw,53.00\nTOTAL,54.20")
    hr.predict_file(model, path, tmp_path / "out.csv")

    found = pd.read_csv(tmp_path / "out.csv")
    assert found["id"].tolist() == [1, 2, 3, 4] and found["labels"][2] == "Saws"


def test_a_column_without_a_header_is_named_by_its_place(tmp_path):
    with pytest.raises(hr.InputError, match="a.csv.*column 2"):
        hr.read_data(written(tmp_path, "text,,labels\ngreen tea,loose,Tea\nwood saw,sharp,Saws"))


def test_an_empty_score_is_named_by_its_place(tmp_path):
    path = written(tmp_path, "a,b,labels\n0.9,0.1,a\n0.2,,b")
    with pytest.raises(hr.InputError, match="a.csv, line 3.*'b'"):
        hr.read_data(path, hr.ReadOptions(score_columns=["a", "b"]))


def test_a_label_map_without_rows(tmp_path):
    model = hr.fit(["green tea", "wood saw"], ["Tea", "Saws"])
    with pytest.raises(hr.InputError, match="a.csv"):
        hr.fit(["green tea", "wood saw"], ["Tea", "Saws"], init_from=model, label_map=written(tmp_path, "old,new\n"))


def test_inspect_says_of_label_columns_what_fit_says(tmp_path):
    path = written(tmp_path, "text,a,b\n" + "".join(f"row number {i},{i % 2},{i % 3 // 2}\n" for i in range(9)))
    with pytest.raises(hr.InputError, match="label_columns") as refusal:
        hr.read_data(path)
    assert str(refusal.value) in hirom("inspect", path, fails=True).err


def test_a_white_icon_on_transparency_stays_visible(tmp_path):
    pixels = np.full((8, 8, 4), 255, np.uint8)
    pixels[:4, :, 3] = 0
    Image.fromarray(pixels).save(tmp_path / "icon.png")
    assert np.ptp(np.asarray(load_image(tmp_path / "icon.png", 8))) > 100


def test_photos_without_an_extension_are_read(tmp_path):
    for label in ("cats", "dogs"):
        (tmp_path / label).mkdir()
        Image.new("RGB", (4, 4)).save(tmp_path / label / "1.png")
        Image.new("RGB", (4, 4)).save(tmp_path / label / "2", "JPEG")
    assert len(hr.read_data(tmp_path)) == 4


def test_twelve_bits_in_a_colour_png(tmp_path):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    line = b"\0" + np.array([[4_000, 2_000, 0]] * 4, ">u2").tobytes()
    parts = chunk(b"IHDR", struct.pack(">IIBBBBB", 4, 4, 16, 2, 0, 0, 0)), chunk(b"IDAT", zlib.compress(line * 4))
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(parts) + chunk(b"IEND", b""))

    red, green, blue = np.asarray(load_image(tmp_path / "a.png", 4, deep_range_of([tmp_path / "a.png"])))[0, 0]
    assert red > 240 and 115 < green < 135 and blue == 0
