"""Rows with several columns: texts kept apart, and numbers and categories beside texts or images."""

import pickle

import numpy as np
import pandas as pd
import polars
import pyarrow
import pytest

import hirom_torch as hr

from .. import samples
from ..inference.test_export import run_exported
from ..samples import hirom

NETWORK = ["--model.epochs", 30, "--model.hidden", "[32]", "--model.members", 2]


def records(seed, rows=240):
    """The name tells the department, and only the price and the brand tell the rest."""
    rng = np.random.default_rng(seed)
    is_tea, is_dear, is_acme = rng.random((3, rows)) < 0.5
    frame = pd.DataFrame(
        {
            "text": np.where(is_tea, "oolong", "kitchen"),
            "price": np.where(is_dear, 50, 5) + rng.normal(size=rows).round(2),
            "brand": np.where(is_acme, "acme", "other"),
        }
    )
    return frame.assign(
        labels=np.where(is_tea, np.where(is_dear, "1 > 1", "1 > 2"), np.where(is_acme, "2 > 1", "2 > 2"))
    )


@pytest.mark.parametrize("learner", ["svm", "network", "encoder", "frozen", "fine-tuned"])
@pytest.mark.slow
def test_numbers_and_categories_beside_text(learner, tmp_path):
    for seed in (0, 1):
        records(seed).to_csv(tmp_path / f"{seed}.csv", index=False)
    bert = samples.write_transformer(tmp_path / "bert")
    options = {
        "svm": [],
        "network": NETWORK,
        "encoder": ["--model.encoder", bert, "--model.exclusive", False, *NETWORK],
        "frozen": ["--model.backbone", bert, "--model.freeze", True],
        "fine-tuned": [
            "--model.backbone",
            bert,
            "--model.freeze",
            False,
            "--model.lr",
            0.1,
            "--model.backbone_lr",
            3e-3,
        ],
    }[learner]

    hirom(
        "fit",
        "--data.train",
        tmp_path / "0.csv",
        "--data.feature_columns",
        "[Brand, price]",
        "--out",
        tmp_path / "m",
        *options,
    )
    assert hirom("evaluate", tmp_path / "m", tmp_path / "1.csv", "--json").json()["accuracy"] > 0.97

    model = hr.load(tmp_path / "m")
    assert model.predict({"brand": "other", "price": 50, "text": "oolong"}) == [["1 > 1"]]
    with pytest.raises(hr.InputError, match="no column 'price'"):
        model.predict(records(1).drop(columns="price"))


def test_svms_export(tmp_path):
    model = hr.fit(records(0), feature_columns=["price", "brand"])
    hr.export(model, tmp_path / "m.pt2")

    rows = records(1, 7)
    probs, _, labels = run_exported(
        tmp_path / "m.pt2", model.preprocessor(hr.make_rows(rows, schema=model.schema).inputs)
    )
    np.testing.assert_allclose(probs, model.predict_probs(rows), atol=1e-4)
    assert model.hierarchy.names_of(labels, most_specific=True) == model.predict(rows)


def test_other_columns_are_used_only_when_named(tmp_path):
    records(0).to_csv(tmp_path / "a.csv", index=False)
    result = hirom("fit", "--data.train", tmp_path / "a.csv", "--out", tmp_path / "m")
    assert "Left out (not named in text_columns or feature_columns): 'price', 'brand'" in result.err
    assert hr.load(tmp_path / "m").predict(["oolong"], miss_cost=0.2) == [["1"]]

    with pytest.raises(hr.InputError, match="no column 'prize'; the nearest is 'price'"):
        hr.fit(tmp_path / "a.csv", feature_columns=["prize"])


def test_features_beside_images(tmp_path):
    files = sorted(samples.write_images(tmp_path, each=12).rglob("*.png"))
    is_dear = np.arange(len(files)) % 2
    frame = pd.DataFrame({"image": [str(file.relative_to(tmp_path)) for file in files], "price": 5 + 45 * is_dear})
    frame["labels"] = [f"{file.parent.name} > {dear}" for file, dear in zip(files, is_dear)]
    frame.to_csv(tmp_path / "a.csv", index=False)

    options = [*samples.TINY_CNN, "--model.freeze", True, "--model.epochs", 100, "--model.members", 2]
    hirom(
        "fit", "--data.train", tmp_path / "a.csv", "--data.feature_columns", "price", "--out", tmp_path / "m", *options
    )
    assert hirom("evaluate", tmp_path / "m", tmp_path / "a.csv", "--json", "--include_seen").json()["accuracy"] > 0.9


def test_text_columns_are_kept_apart():
    """The same two words, whose places alone tell the label, and a description that is much longer than either."""
    rng = np.random.default_rng(0)
    swapped = rng.random(200) < 0.5
    frame = pd.DataFrame(
        {
            "name": np.where(swapped, "case", "phone"),
            "shelf": np.where(swapped, "phone", "case"),
            "description": [" ".join(f"w{word}" for word in rng.integers(300, size=150)) for _ in swapped],
            "labels": np.where(swapped, "1", "2"),
        }
    )
    model = pickle.loads(pickle.dumps(hr.fit(frame[:150], text_columns=["name", "shelf", "description"])))
    assert model.predict(frame[150:]) == frame[["labels"]][150:].to_numpy().tolist()
    assert len(model.predict(["one text for all columns"])[0]) == 1


def test_columns_of_any_library_get_an_answer_for_each_row():
    rows = samples.texts(60).assign(brand=["acme", "bolt"] * 30)
    model = hr.fit(pyarrow.Table.from_pandas(rows), feature_columns="brand")
    new = rows[["text", "brand"]][:5]

    as_arrays = {name: column.to_numpy() for name, column in new.items()}
    for table in (new.to_dict("list"), as_arrays, pyarrow.Table.from_pandas(new), polars.from_pandas(new)):
        assert model.predict(table) == model.predict(new) and len(hr.answer(model, table)) == 5

    assert model.predict({"text": ["oolong", "tea"], "brand": "acme"}) == [["Tea"]]
    with pytest.raises(hr.InputError, match="columns have 1, 2 rows"):
        model.predict({"text": ["oolong", "tea"], "brand": ["acme"]})


def test_one_rows_embedding_is_no_column():
    vectors = np.random.default_rng(0).normal(size=(40, 3))
    model = hr.fit({"vector": vectors, "labels": ["a", "b"] * 20}, scorers=["forest"])
    assert len(model.predict({"vector": vectors[0].tolist()})) == 1 and len(model.predict({"vector": vectors[:3]})) == 3


def test_a_few_words_count_for_more_than_their_share_of_a_row_and_less_than_a_long_text():
    random = np.random.default_rng(0)
    texts = [" ".join(map("".join, random.choice(list("abcdefghijklmnop"), (words, 6)))) for words in [2, 26] * 40]
    rows = pd.DataFrame({"title": texts[::2], "abstract": texts[1::2], "labels": ["a", "b"] * 20})
    model = hr.fit(rows, text_columns=["title", "abstract"], scorers=["linear"])

    def vector(row):
        indices, _, values = model.prepare([row])
        return np.bincount(indices, values, model.preprocessor.width)

    whole = rows.iloc[0].to_dict()
    shares = [(vector(whole) @ vector(whole | {other: ""})) ** 2 for other in ("abstract", "title")]
    assert 1.5 * 2 / 28 < shares[0] < shares[1] / 2
