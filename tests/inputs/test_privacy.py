"""What a model and its cache keep of the training rows, and what they lose of long or rare values."""

import itertools
import logging
import os
import signal
import stat
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import torch
from sklearn.tree import DecisionTreeClassifier

import hirom_torch as hr
from hirom_torch._util.files import replacing
from hirom_torch.inputs import TablePreprocessor, encoding
from hirom_torch.inputs.hashing import hash_ngrams

from .. import samples, shop


def test_no_cell_can_be_read_from_a_model_or_its_export(tmp_path):
    senders = [f"Name{i} <person{i}@example.org>" for i in range(4)]
    frame = pd.DataFrame({"sender": senders * 10, "n": np.arange(40) % 3, "labels": list("abab") * 10})
    model = hr.fit(frame, scorers=["forest"], out=tmp_path)
    hr.export(model, tmp_path / "model.pt2")

    assert model.predict([{"sender": senders[1].upper(), "n": 0}]) == [["b"]]
    assert not any(b"example.org" in file.read_bytes().lower() for file in tmp_path.iterdir())


def tensors_in(folder):
    return safetensors.numpy.load_file(next(Path(folder).glob("weights-*")))


def patients(rows):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(rows, 12)), columns=list("abcdefghijkl"))
    return frame.assign(labels=np.where(frame["a"] > 0, "ill", "well"), patient=rng.permutation(10**5)[:rows] + 10**5)


@pytest.mark.parametrize("kind", ["table", "text", "many_labels", "image"])
def test_a_default_model_keeps_four_bytes_a_row_and_nothing_else(kind, tmp_path):
    """Such records would make a tensor with the rows along an axis, or a sparse one with a start for each."""
    rows = 211
    if kind == "image":
        inputs = np.random.default_rng(0).integers(0, 256, (rows, 8, 8, 3), dtype=np.uint8)
        options = {"backbone": "timm/test_resnet", "pretrained": False, "image_size": 32, "freeze": True}
        hr.fit(inputs, (["a", "b"] * rows)[:rows], out=tmp_path, **options)
    elif kind == "table":
        hr.fit(patients(rows), group_column="patient", out=tmp_path)
    else:
        hr.fit(shop.offers(rows, 0), out=tmp_path, scorers=["label_tree", "centroids"] if kind != "text" else None)

    by_row = {name: array for name, array in tensors_in(tmp_path).items() if {rows, rows + 1} & set(array.shape)}
    by_row.pop("familiarity.reference", None)  # sorted sums
    assert list(by_row) == ["provenance.learned"] and by_row["provenance.learned"].nbytes == 4 * rows


def test_group_names_leave_no_trace(tmp_path):
    rows = patients(60)
    for name, numbers in [("one", rows["patient"]), ("other", rows["patient"] + 1)]:
        hr.fit(rows.assign(patient=numbers), group_column="patient", scorers=["forest"], out=tmp_path / name)
    assert (tmp_path / "one/model.json").read_bytes() == (tmp_path / "other/model.json").read_bytes()


def test_a_row_that_is_nearly_right_confirms_nothing():
    """A projection of the row would lead a search towards it."""
    rows = patients(200).drop(columns="patient")
    model = hr.fit(rows, scorers=["forest"])
    assert hr.evaluate(model, hr.make_rows(rows.assign(l=rows["l"] + 1e-4)))["seen_rows"] == 0


def test_the_words_of_one_text_cannot_be_chained_from_the_familiarity():
    rows = shop.offers(300, 0)
    rows.loc[0, "text"] = "refund wilhelmina okonkwo account 48151623"
    known = hr.fit(rows).familiarity.words

    for pair in itertools.pairwise(rows["text"][0].split()):
        assert not np.isin(hash_ngrams([" ".join(pair)], (10, 10))[0], known).any()


def test_neighbours_come_only_on_request_and_fit_says_what_they_hold(caplog):
    """Each label is a pair of words, which no linear model can learn."""
    rng = np.random.default_rng(0)
    words = np.array(samples.made_up_words(rng, 12))
    first, second = rng.integers(6, size=(2, 900))
    texts = [f"{a} {noise} {b}" for a, noise, b in zip(words[first], rng.integers(10**6, size=900), words[6 + second])]
    labels = ((first + second) % 2).astype(str)

    with caplog.at_level(logging.INFO, "hirom_torch"):
        assert "neighbours" not in hr.fit(texts, labels).backbone.scorers
        assert "holds its training rows" not in caplog.text
        assert "neighbours" in hr.fit(texts, labels, scorers=["linear", "neighbours"]).backbone.scorers
        assert "holds its training rows" in caplog.text


def test_saving_a_model_of_format_3_again_drops_its_signatures(tmp_path):
    released = Path(__file__).parents[1] / "released_models/007e403/table"
    hr.load(released).save(tmp_path)
    assert tensors_in(released)["provenance.learned"].size and not tensors_in(tmp_path)["provenance.learned"].size


def test_an_export_holds_no_example_row(tmp_path):
    row = torch.full((1, 4), 1234.5678)
    hr.export(hr.HierarchicalClassifier(torch.nn.Linear(4, 4), hr.Hierarchy(["a"])), tmp_path / "m.pt2", example=row)

    with zipfile.ZipFile(tmp_path / "m.pt2") as archive:
        assert not any(row.numpy().tobytes() in archive.read(name) for name in archive.namelist())
    assert torch.export.load(tmp_path / "m.pt2").module()(row)[0].shape == (1, 1)


@pytest.mark.slow
def test_a_killed_stream_leaves_no_rows_behind(tmp_path):
    shop.offers(100, 0).to_csv(tmp_path / "rows.csv", index=False)
    (tmp_path / "scratch").mkdir()
    program = (
        "import os, signal; from hirom_torch.inputs.reading.training_rows import read_training_rows as read;"
        "rows = read('rows.csv', stream=True); os.kill(os.getpid(), signal.SIGKILL)"
    )
    run = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=os.environ | {"TMPDIR": "scratch"})
    assert run.returncode == -signal.SIGKILL and not [
        path for path in (tmp_path / "scratch").rglob("*") if path.is_file()
    ]


def test_thousands_of_categories_can_be_told_apart():
    frame = pd.DataFrame({"shop": [f"s{shop}" for shop in range(1_500)], "labels": "a"})
    rows = hr.make_rows(pd.concat([frame] * 2))
    features = TablePreprocessor.fit(rows.inputs, rows.schema)(frame)

    labels = np.random.default_rng(0).integers(2, size=1_500)
    assert DecisionTreeClassifier().fit(features, labels).score(features, labels) == 1


def test_a_number_has_one_reading_everywhere():
    frame = pd.DataFrame(
        {"price": ["1,5", "2,5", "1.200,5", "1.300,5"] * 10, "labels": ["low", "low", "high", "high"] * 10}
    )
    model = hr.fit(frame, scorers=["forest"])
    forms = [{"price": "1.200"}, pd.DataFrame({"price": ["1.200"]}), [["1.200"]]]
    assert [model.predict(form) for form in forms] == [[["high"]]] * 3


def test_the_cache_is_private_and_bounded_and_forgets(tmp_path, monkeypatch):
    monkeypatch.setenv("HIROM_FEATURES", str(tmp_path / "cache"))
    monkeypatch.setattr(encoding, "MOST_BYTES", 100_000)
    model = hr.fit(
        samples.texts(20), backbone=str(samples.write_transformer(tmp_path / "bert")), scorers=["regression"]
    )

    cache = encoding.FeatureCache(model.backbone.encoder, model.preprocessor, "cpu")
    for number in range(500):
        cache.write({b"%d" % number: np.ones(1_000, np.float32)})
    assert cache.store.volume() < 200_000 and stat.S_IMODE(cache.path.stat().st_mode) == 0o700

    cache.write({b"last": np.full(8, 1234.5678, np.float32)})
    cache.close()
    users_file = tmp_path / "cache" / f"{'0' * 32}.sqlite"
    users_file.touch()
    monkeypatch.setattr(time, "time", lambda now=time.time(): now + encoding.KEPT_SECONDS + 1)  # noqa: B008
    encoding.FeatureCache(model.backbone.encoder, model.preprocessor, "cpu").close()

    vector = np.full(8, 1234.5678, np.float32).tobytes()
    assert users_file.exists() and not any(vector in file.read_bytes() for file in cache.path.iterdir())


def test_a_long_column_leaves_room_for_the_next_and_what_is_cut_is_counted(tmp_path):
    bert = samples.write_transformer(tmp_path / "bert")
    frame = pd.DataFrame({"body": "new big red " * 40, "title": ["kitchen", "oolong"] * 10, "labels": ["a", "b"] * 10})
    frame.to_csv(tmp_path / "a.csv", index=False)

    options = ["--data.text_columns", "[body, title]", "--model.backbone", bert, "--model.scorers", "[regression]"]
    fit = samples.hirom("fit", "--data.train", tmp_path / "a.csv", *options, "--out", tmp_path / "m")
    predict = samples.hirom("predict", tmp_path / "m", tmp_path / "a.csv", "--out", tmp_path / "out.csv")

    assert "20 of 20 rows are longer" in fit.err and "20 of 20 rows are longer" in predict.err
    assert pd.read_csv(tmp_path / "out.csv")["labels"].equals(frame["labels"])


def test_a_failed_write_names_its_file(tmp_path):
    with pytest.raises(OSError, match="File too large.*out.csv"), replacing(tmp_path / "out.csv"):
        raise OSError(27, "File too large")
