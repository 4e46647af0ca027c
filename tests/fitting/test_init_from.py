"""A taxonomy that changes."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import hirom_torch as hr

from .. import samples
from ..samples import hirom

BEFORE = {"oolong": "Food > Tea", "arabica": "Food > Coffee", "santoku": "Home > Knives", "fax": "Office"}
AFTER = {"oolong": "Drinks > Tea", "arabica": "Drinks > Coffee", "santoku": "Home > Knives", "skillet": "Home > Pans"}
NETWORK = {"backbone": "ngram", "epochs": 20, "members": 2}


def offers(labels, seed):
    rng = np.random.default_rng(seed)
    words = rng.choice(list(labels), 200)
    return pd.DataFrame(
        {
            "title": [" ".join([word, *samples.made_up_words(rng, 2)]) for word in words],
            "labels": map(labels.get, words),
        }
    )


@pytest.fixture
def files(tmp_path):
    offers(BEFORE, 0).to_csv(tmp_path / "before.csv", index=False)
    offers(AFTER, 1).to_csv(tmp_path / "after.csv", index=False)
    (tmp_path / "map.csv").write_text("Old;New\nFood;Drinks\nOffice;\n")
    return tmp_path


def refit(files, *options, fails=False):
    given = ["--data.train", files / "after.csv", "--init_from", files / "old", "--out", files / "new"]
    return hirom("fit", *given, *options, fails=fails)


@pytest.mark.parametrize(
    "options",
    [{}, {"backbone": "tree"}, NETWORK, NETWORK | {"exclusive": False}],
    ids=["scorers", "tree", "softmax", "sigmoid"],
)
def test_labels_are_kept_renamed_added_and_dropped(files, options):
    hr.fit(files / "before.csv", text_columns="title", out=files / "old", **options)
    result = refit(files, "--data.label_map", files / "map.csv", "--model.exclusive", options.get("exclusive", True))

    assert (
        "5 labels kept" in result.err and "Added 1: 'Home > Pans'" in result.err and "Dropped 1: 'Office'" in result.err
    )
    assert (
        hr.evaluate(
            hr.load(files / "new"), hr.make_rows(offers(AFTER, 2), options=hr.ReadOptions(text_columns="title"))
        )["accuracy"]
        == 1
    )


def test_weights_follow_their_labels():
    table = samples.table()
    old = hr.fit(table, backbone="mlp", epochs=10, members=2, hidden=[8])
    before = old.predict_probs(table)

    renamed = table.assign(labels=table["labels"].str.replace("Tea", "Zinnia"))
    new = hr.fit(renamed, init_from=old, label_map={"Tea": "Zinnia"}, epochs=1, lr=1e-9)
    columns = [new.hierarchy.index(name.replace("Tea", "Zinnia")) for name in old.hierarchy.names]
    torch.testing.assert_close(new.predict_probs(table)[:, columns], before)
    assert torch.equal(old.predict_probs(table), before)


@pytest.mark.parametrize("name", ["ngram", "transformer", "frozen_transformer"])
def test_a_released_model_can_be_started_from(name):
    folder = Path(__file__).parents[1] / "released_models/f1b67ae" / name
    texts = samples.texts(60)
    new = hr.fit(texts, init_from=folder, epochs=1, lr=1e-9, backbone_lr=0.0 if name == "transformer" else None)
    torch.testing.assert_close(new.predict_probs(texts), hr.load(folder).predict_probs(texts), atol=1e-5, rtol=0)


def test_a_model_from_names_can_be_started_from(files):
    hr.fit(hierarchy=hr.Hierarchy.from_paths(AFTER.values()), text_columns="title", out=files / "old")
    refit(files)
    assert hr.load(files / "new").predict(["skillet"]) == [["Home > Pans"]]


def test_mistakes_get_one_message(files):
    hr.fit(files / "before.csv", text_columns="title", out=files / "old")
    for text, message in [
        ("Fod,Drinks", "old labels: the label 'Fod'"),
        ("Food,Drink", "new labels: the label 'Drink'"),
    ]:
        (files / "map.csv").write_text(f"old,new\n{text}\n")
        assert message in refit(files, "--data.label_map", files / "map.csv", fails=True).err.splitlines()[-1]

    hr.fit(samples.table(40), epochs=1, members=1, out=files / "old")
    assert "takes table data, and this is text data" in refit(files, "--data.text_columns", "title", fails=True).err
    with pytest.raises(hr.InputError, match="reads the columns"):
        hr.fit(samples.table(40).drop(columns="jack"), init_from=files / "old")
    assert not (files / "new").exists()
