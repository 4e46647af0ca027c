"""What a model and its cache keep of the training rows, and what they lose of long or rare values."""

import stat

import numpy as np
import pandas as pd
import pytest
from sklearn.tree import DecisionTreeClassifier

import hirom_torch as hr
from hirom_torch._util.files import replacing
from hirom_torch.inputs import TablePreprocessor, feature_cache

from .. import samples


def test_no_cell_can_be_read_from_a_model_or_its_export(tmp_path):
    senders = [f"Name{i} <person{i}@example.org>" for i in range(4)]
    frame = pd.DataFrame({"sender": senders * 10, "n": np.arange(40) % 3, "labels": list("abab") * 10})
    model = hr.fit(frame, scorers=["forest"], out=tmp_path)
    hr.export(model, tmp_path / "model.pt2")

    assert model.predict([{"sender": senders[1].upper(), "n": 0}]) == [["b"]]
    assert not any(b"example.org" in file.read_bytes().lower() for file in tmp_path.iterdir())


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


def test_the_cache_is_private_and_bounded(tmp_path, monkeypatch):
    monkeypatch.setenv("HIROM_FEATURES", str(tmp_path / "cache"))
    monkeypatch.setattr(feature_cache, "MOST_BYTES", 100_000)
    model = hr.fit(
        samples.texts(20), backbone=str(samples.write_transformer(tmp_path / "bert")), scorers=["regression"]
    )

    cache = feature_cache.FeatureCache(model.backbone.encoder, model.preprocessor, "cpu")
    for number in range(500):
        cache.write({b"%d" % number: np.ones(1_000, np.float32)})
    assert cache.store.volume() < 200_000 and stat.S_IMODE(cache.path.stat().st_mode) == 0o700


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
