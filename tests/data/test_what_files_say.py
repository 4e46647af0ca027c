"""What a format says of itself is honoured, and data that could be read in two ways is refused with the cause."""

import itertools
import json
import struct
import zlib

import numpy as np
import pandas as pd
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

import hirom_torch as hr
from hirom_torch.data.images import deep_range_of, load_image, splits_of
from hirom_torch.data.label_tables import continued_hierarchy
from hirom_torch.data.targets import encode_targets, encode_unknown

from ..samples import hirom
from .test_data_evidence import labels_of
from .test_refusals import labels_in, written

pytestmark = pytest.mark.filterwarnings("error::hirom_torch.InputWarning")

CLASSES = {"names": ["tea", "coffee", "saw"], "_type": "ClassLabel"}
TEXTS = ["green tea", "dark coffee", "wood saw"]


def parquet(path, features, **columns):
    metadata = {"huggingface": json.dumps({"info": {"features": features}})} if features else {}
    pyarrow.parquet.write_table(pyarrow.table(columns).replace_schema_metadata(metadata), path)
    return path


def test_parquets_class_names_decide_under_a_hierarchy_with_other_ids(tmp_path):
    path = parquet(tmp_path / "a.parquet", {"label": CLASSES}, text=TEXTS * 4, label=[0, 1, 2] * 4)
    h = hr.read_hierarchy(written(tmp_path, "id,name,parent\n0,coffee,\n1,tea,\n2,saw,"))
    assert hr.fit(path, hierarchy=h).predict(TEXTS) == [["1"], ["0"], ["2"]]


@pytest.mark.parametrize("feature", [[CLASSES], {"feature": CLASSES, "_type": "List"}])
def test_lists_of_classes(tmp_path, feature):
    path = parquet(tmp_path / "a.parquet", {"labels": feature}, text=TEXTS, labels=[[0, 2], [], [-1]])
    with pytest.warns(hr.InputWarning, match="1 records have the class -1"):
        assert hr.read_data(path).labels == [["tea", "saw"], []]


def test_a_class_of_minus_one_is_not_labelled(tmp_path):
    datasets = pytest.importorskip("datasets")
    table = datasets.Dataset.from_dict({"text": [*TEXTS, *TEXTS], "label": [0, 1, 2, -1, -1, None]})
    table = table.cast_column("label", datasets.ClassLabel(names=CLASSES["names"]))
    table.to_parquet(tmp_path / "a.parquet")

    model = hr.fit(TEXTS, CLASSES["names"])
    has_columns = not isinstance(table["label"], list)  # before datasets 4, a column knows nothing of its classes
    for read in (
        lambda: hr.make_rows(table),
        *[lambda: hr.make_rows(TEXTS * 2, table["label"])] * has_columns,
        lambda: hr.read_data(tmp_path / "a.parquet"),
    ):
        with pytest.warns(hr.InputWarning, match="3 records have the class -1"):
            scores = hr.evaluate(model, read(), include_seen=True)
        assert (scores["rows"], scores["accuracy"]) == (3, 1)
    assert len(hr.read_data(tmp_path / "a.parquet", labelled=False)) == 6
    with pytest.raises(hr.InputError, match="no row is labelled"):
        hr.make_rows(table.select([3, 4]))


def test_a_model_that_learned_the_numbers_still_matches_them(tmp_path):
    columns = {"shop": [0, 1, 2] * 10, "label": [0, 1, 2] * 10}
    model = hr.fit(parquet(tmp_path / "bare.parquet", None, **columns))
    named = parquet(tmp_path / "named.parquet", {"label": CLASSES, "shop": CLASSES}, **columns)

    rows = (hr.read_data(path, schema=model.schema) for path in (named, tmp_path / "bare.parquet"))
    scores, expected = (hr.evaluate(model, own, include_seen=True) for own in rows)
    assert scores["accuracy"] == expected["accuracy"] > 0.6
    assert continued_hierarchy(model.hierarchy, hr.read_data(named), []) == model.hierarchy
    assert hr.read_data(named).inputs["shop"][:3].tolist() == CLASSES["names"]


def test_a_class_without_a_name(tmp_path):
    with pytest.raises(hr.InputError, match="a.parquet.*the class 3, and names for only 3"):
        hr.read_data(parquet(tmp_path / "a.parquet", {"label": CLASSES}, text=TEXTS, label=[0, 1, 3]))


def folders(top, *paths):
    for path in paths:
        (top / path).mkdir(parents=True)
        Image.new("RGB", (4, 4)).save(top / path / "1.png")
    return top


@pytest.mark.parametrize(
    "splits",
    [
        {"train": "training", "val": "validation", "test": "evaluation"},
        {"train": "train", "val": "eval", "test": "test"},
        {"train": "trainval", "test": "unseen"},
        {"train": "pets/train", "test": "pets/test"},
        {"train": "seg_train/seg_train", "test": "seg_test/seg_test"},
        {"train": "Training Set", "test": "TestData", "val": "val2017"},
    ],
)
def test_folders_that_are_splits(tmp_path, splits):
    folders(tmp_path, *(f"{split}/{label}" for split in splits.values() for label in ("cat", "dog")))
    assert splits_of(tmp_path) == {role: tmp_path / name for role, name in splits.items()}
    assert hirom("inspect", tmp_path, "--json").json()["top_labels"] == ["cat", "dog"]
    with pytest.raises(hr.InputError, match="holds the splits"):
        hr.read_data(tmp_path)


@pytest.mark.parametrize(
    "paths",
    [
        ["val/cat", "test/cat"],
        ["fold1/cat", "fold2/cat"],
        ["train/cat", "test/cat", "extra/cat"],
        ["train/cat", "val/cat", "valid/cat"],
        ["cat/train", "cat/test", "dog/train", "dog/test"],
        ["a/train/cat", "a/test/cat", "b/train/cat", "b/test/cat"],
    ],
)
def test_folders_that_may_be_splits_are_refused(tmp_path, paths):
    assert not splits_of(folders(tmp_path, *paths))
    with pytest.raises(hr.InputError, match="holds the splits.*literal_labels"):
        hr.read_data(tmp_path)
    assert len(hr.read_data(tmp_path, hr.ReadOptions(literal_labels=True))) == len(
        hr.read_data(tmp_path, labelled=False)
    )


@pytest.mark.parametrize(
    "paths",
    [
        ["car", "train"],
        ["car/red", "train/red"],
        ["freight_train/old", "test_tube/glass"],
        ["rail/train/steam"],
        ["evaluation/form", "training/slides"],
    ],
)
def test_a_train_is_still_a_label(tmp_path, paths):
    assert not splits_of(folders(tmp_path, *paths))
    assert hr.read_data(tmp_path).labels == [[path.replace("/", " > ")] for path in paths]


@pytest.mark.parametrize("mark", [" ", "+", ";"])
def test_labels_that_are_combinations_of_a_few_words(mark):
    words = ["haze", "primary", "water", "road", "farm", "mine"]
    cells = [mark.join(own) for size in (2, 3, 4) for own in itertools.combinations(words, size)]
    with pytest.raises(hr.InputError, match=f"label_separator to '\\{mark}', or literal_labels"):
        labels_of(cells)
    assert set(labels_of(cells, label_separator=mark)[0]) == {"haze", "primary"}
    assert labels_of(cells, literal_labels=True)[0] == cells[:1]


def test_names_that_share_some_words_are_labels():
    cells = [
        f"{colour} {thing}"
        for colour in ("red", "green", "black", "white")
        for thing in ("tea", "pepper", "beans", "rice", "salt", "wine")
    ]
    assert labels_of(cells) == [[cell] for cell in cells]


@pytest.mark.parametrize(
    "name, no, yes", [("confidence", 0, 1), ("is_correct", False, True), ("Verified", "0.0", "1.0")]
)
def test_a_verdict_beside_the_labels(tmp_path, name, no, yes):
    path = written(tmp_path, f"id,text,label,{name}\n1,a,cat,{yes}\n2,b,cat,{no}\n3,b,dog,{yes}")
    for read in (
        lambda: hr.read_data(path),
        lambda: hr.make_rows(pd.read_csv(path)),
        lambda: labels_in(written(tmp_path, "id,text\n1,a\n2,b\n3,c", "rows.csv"), labels=str(path)),
    ):
        with pytest.raises(hr.InputError, match=f"'{name}' holds '0', '1'"):
            read()

    assert len(hr.read_data(path, hr.ReadOptions(ignore_columns=name))) == 3
    assert name in hr.read_data(path, hr.ReadOptions(feature_columns=name)).schema.columns


def test_columns_that_are_no_verdicts(tmp_path):
    assert len(labels_in(written(tmp_path, "age,present,labels\n3,1,cat\n4,0,dog"))) == 2
    assert len(labels_in(written(tmp_path, "text,label,confidence,is_new\na,cat,1,0\nb,dog,0.7,1\nc,cat,0,1"))) == 3
    assert len(labels_in(written(tmp_path, "text,label,confidence\na,cat,1\nb,dog,1"))) == 2


@pytest.mark.parametrize(
    "text, label",
    [
        ('x1, 30.000, 40.000, "/m/1,/m/2"\nx2, 50.000, 60.000, "/m/1"\nx3, 30.000, 40.000, "/m/3"', "/m/1,/m/2"),
        ("5.1,3.5,4.4,rose\n4.9,3.0,1.4,iris\n4.7,3.2,1.3,iris", "rose"),
        ("ham\tsee you at the station\nspam\twin a prize\nham\tall right", "ham"),
    ],
)
def test_a_missing_header(tmp_path, text, label):
    for options in ({}, {"label_column": label}):
        with pytest.raises(hr.InputError, match="a header is missing"):
            labels_in(written(tmp_path, text), **options)


@pytest.mark.parametrize(
    "text",
    [
        "0,1,2,kind\n0,1,1,a\n1,0,2,b",
        "400.5,401,402.5,kind\n1,2,3,a\n2,3,1,b",
        "message,kind\nhello you,kind\ngo away,rude",
    ],
)
def test_a_header_may_look_a_little_like_data(tmp_path, text):
    assert len(labels_in(written(tmp_path, text), label_column="kind")) == 2


@pytest.mark.parametrize("name", ["a.txt", "a.dat"])
@pytest.mark.parametrize("start", ["", "2 9 3\n"])
def test_libsvm_under_another_name(tmp_path, name, start):
    path = written(tmp_path, start + "0,2 1:0.5 7:-2e-3\n1 2:1 3:1\n", name)
    assert "format libsvm" in hirom("inspect", path, fails=True).err
    assert labels_in(path, format="libsvm") == [["0", "2"], ["1"]]


def test_published_files(real_data):
    for file, options, message in [
        ("planet_tags.csv", {"label_column": "tags"}, "label_separator to ' ', or literal_labels"),
        ("audioset_segments.csv", {}, "a header is missing"),
        ("yeast_test.txt", {}, "format libsvm"),
    ]:
        with pytest.raises(hr.InputError, match=message):
            labels_in(real_data / "formats" / file, **options)

    tags = labels_in(real_data / "formats/planet_tags.csv", label_column="tags", label_separator=" ")
    assert set(tags[0]) == {"haze", "primary"} and len(set().union(*tags)) <= 17


def tiff(path, pixels, photometric, order="<", is_packed=False, is_planar=False):
    """One row of 16-bit samples."""
    pixels = np.array(pixels, f"{order}u2").reshape(len(pixels), -1)
    strips = [own.tobytes() for own in pixels.T] if is_planar else [pixels.tobytes()]
    strips = [zlib.compress(strip) for strip in strips] if is_packed else strips
    starts = list(itertools.accumulate(map(len, strips[:-1]), initial=8))

    tags = {256: [len(pixels)], 257: [1], 258: [16] * pixels.shape[1], 259: [8 if is_packed else 1], 262: [photometric]}
    tags |= {273: starts, 277: [pixels.shape[1]], 278: [1], 279: list(map(len, strips)), 284: [1 + is_planar]}
    body, directory = b"".join(strips), struct.pack(f"{order}H", len(tags))
    for tag, values in tags.items():
        packed = struct.pack(f"{order}{len(values)}H", *values)
        inline = packed.ljust(4, b"\0") if len(packed) <= 4 else struct.pack(f"{order}I", 8 + len(body))
        directory += struct.pack(f"{order}HHI", tag, 3, len(values)) + inline
        body += packed

    path.write_bytes(
        (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(body)) + body + directory + bytes(4)
    )
    return path


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("is_packed", [False, True])
def test_twelve_bits_in_a_colour_tiff(tmp_path, order, is_packed):
    path = tiff(tmp_path / "a.tif", [[4_095, 2_048, 0], [0, 1_024, 4_095]], 2, order, is_packed)
    assert np.asarray(load_image(path, 2, deep_range_of([path]))).tolist() == [[[255, 127, 0], [0, 63, 255]]]


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("most", [4_095, 65_535])
def test_a_tiff_in_which_white_is_zero(tmp_path, most, is_packed):
    for photometric, expected in [(0, [255, 0]), (1, [0, 255])]:
        path = tiff(tmp_path / "a.tif", [0, most], photometric, is_packed=is_packed)
        assert np.asarray(load_image(path, 2, deep_range_of([path])))[0, :, 0].tolist() == expected


@pytest.mark.parametrize("pixels, photometric, is_planar", [([[9, 9, 9]] * 2, 2, True), ([[9, 9, 9, 9]] * 2, 5, False)])
def test_a_deep_tiff_that_cannot_be_read_whole_is_refused(tmp_path, pixels, photometric, is_planar):
    path = tiff(tmp_path / "a.tif", pixels, photometric, is_planar=is_planar)
    with pytest.raises(hr.InputError, match="a.tif.*16 bits"):
        hr.read_data(path, labelled=False)


def test_label_studios_truth_then_its_majority(tmp_path):
    def task(*answers):
        results = ([{"value": {"choices": answer.strip("!?").split()}}] for answer in answers)
        marks = ({"ground_truth": "!" in answer, "was_cancelled": "?" in answer} for answer in answers)
        return {
            "data": {"text": str(answers)},
            "annotations": [{"result": own} | mark for own, mark in zip(results, marks)],
        }

    tasks = [
        task("tea", "tea", "saw"),
        task("tea", "saw!", "tea"),
        task("tea", "saw"),
        task("tea saw", "saw tea", "saw"),
    ]
    tasks += [task("tea", "saw?", "saw?"), task("tea!", "saw!", "saw"), task()]
    with pytest.warns(hr.InputWarning) as caught:
        rows = hr.read_data(written(tmp_path, json.dumps(tasks), "a.json"))

    assert rows.labels == [["tea"], ["saw"], ["tea", "saw"], ["tea"]]
    assert "2 records have annotations that tie" in str(caught[0].message) and "1 records" in str(caught[1].message)


def test_indexes_that_disagree():
    frame = pd.DataFrame({"text": TEXTS * 3, "y": CLASSES["names"] * 3})
    shuffled = frame.sample(frac=1, random_state=0)
    for inputs, labels in [(shuffled, frame.y), (frame.text, shuffled.y), (frame[1:5], frame.y[2:6])]:
        with pytest.raises(hr.InputError, match="different indexes"):
            hr.fit(inputs, labels)

    part = shuffled[:5]
    for inputs, labels in [(part, part.y), (part.reset_index(drop=True), part.y), (part, part.y.to_numpy())]:
        assert hr.make_rows(inputs, labels).labels == [[label] for label in part.y]


def test_a_zero_is_known_beside_a_question_mark(tmp_path):
    h = hr.Hierarchy.from_paths(["top > a > x", "top > a > y"])
    path = written(tmp_path, "text,a,x,y\none,0,?,0\ntwo,1,?,0\nthree,?,?,0\nfour,?,1,?")
    rows = hr.read_data(path, hr.ReadOptions(label_columns=["a", "x", "y"]))
    unknown = encode_unknown(rows, h, encode_targets(rows, h, strict=True).closed).toarray()

    # The top has no column of its own.
    assert unknown.astype(int).tolist() == [[1, 0, 0, 0], [0, 0, 1, 0], [1, 1, 1, 0], [0, 0, 0, 1]]
