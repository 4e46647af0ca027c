"""Familiarity is uniform on rows from the same source and low on others, and an unfamiliar row is never accepted."""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.stats

import hirom_torch as hr

from . import samples, shop
from .samples import hirom


def familiarity(model, rows):
    return np.array([record["familiarity"] for record in hr.answer(model, rows)])


def uneven_offers(rows, seed):
    """As in real texts, some have more rare words than others."""
    rng = np.random.default_rng(seed)
    offers = shop.offers(rows, seed)
    return offers.assign(
        text=[" ".join([text, *samples.made_up_words(rng, rng.integers(5))]) for text in offers["text"]]
    )


def strange_texts():
    return [
        "",
        "qwxz jjjy",
        *(" ".join(samples.made_up_words(np.random.default_rng(seed), 8)) for seed in range(1_000, 1_030)),
    ]


@pytest.mark.parametrize(
    "make, options",
    [
        (uneven_offers, {}),
        (uneven_offers, {"backbone": "tree"}),
        (uneven_offers, {"backbone": "ngram", "members": 1, "hidden": [32], "val_fraction": 0.3}),
        (samples.table, {"scorers": ["forest"]}),
        (samples.table, {"backbone": "mlp", "members": 3, "epochs": 10}),
    ],
    ids=["scorers", "tree", "text network", "forest", "table network"],
)
def test_it_is_uniform_on_new_rows_and_low_on_strange_ones(make, options):
    model = hr.fit(make(2_000, 0), **options)
    new = make(1_000, 1)
    found = familiarity(model, new)

    assert scipy.stats.kstest(found, "uniform").statistic < 0.17
    assert 0.01 < (found < 0.05).mean() < 0.1

    strange = strange_texts() if make is uneven_offers else new[:30].assign(kitchen=1_000 * (new["kitchen"] + 1))
    assert (familiarity(model, strange) < 0.05).all()


def test_an_unfamiliar_row_is_not_accepted_and_can_be_left_without_a_label(tmp_path):
    rows = shop.offers(400, 0)
    model = hr.fit(pd.concat([rows, shop.edited(rows, 1), rows]))
    model.acceptance = hr.diagnose(model, hr.make_rows(shop.offers(600, 1)), precision=0.6).acceptance
    model.save(tmp_path / "m")

    records = hr.answer(model, strange_texts())
    assert not any(record["accepted"] or record["safe_label"] for record in records)
    assert max(ranked[0][1] for ranked in model.rank(strange_texts())) < 0.9

    pd.DataFrame({"text": [*shop.offers(50, 2)["text"], *strange_texts()[1:]]}).to_csv(
        tmp_path / "new.csv", index=False
    )
    result = hirom(
        "predict", tmp_path / "m", tmp_path / "new.csv", "--out", tmp_path / "o.csv", "--min_familiarity", 0.05
    )
    written = pd.read_csv(tmp_path / "o.csv")
    assert written["labels"].isna().equals(written["familiarity"] < 0.05) and written["labels"][50:].isna().all()
    assert "unfamiliar" in result.err and written["accepted"][:50].mean() > 0.8


def test_a_column_in_other_units_is_named_and_it_is_in_every_format(fitted, tmp_path):
    folder, test = fitted("table")
    for suffix, read in [
        ("csv", pd.read_csv),
        ("parquet", pd.read_parquet),
        ("xlsx", partial(pd.read_excel, engine="openpyxl")),
        ("npz", np.load),
    ]:
        assert "unfamiliar" not in hirom("predict", folder, test, "--out", tmp_path / f"o.{suffix}").err
        assert read(tmp_path / f"o.{suffix}")["familiarity"].mean() == pytest.approx(0.5, abs=0.15)

    pd.read_csv(test).assign(oolong=lambda own: 1_000 * own["oolong"]).to_csv(tmp_path / "grams.csv", index=False)
    said = hirom("predict", folder, tmp_path / "grams.csv", "--out", tmp_path / "o.csv").err
    assert "unfamiliar" in said and "'oolong'" in said and "kitchen" not in said


@pytest.mark.parametrize("kind", ["frozen_cnn", "cnn"])
def test_a_white_or_noisy_image_is_unfamiliar(kind, tmp_path):
    options = {"backbone": "timm/test_resnet", "pretrained": False, "image_size": 32, "freeze": kind != "cnn"}
    model = hr.fit(
        samples.write_images(tmp_path, each=30), epochs=10, val_fraction=0.4 if kind == "cnn" else None, **options
    )

    noise = np.random.default_rng(0).integers(0, 256, (24, 24, 3), np.uint8)
    assert (familiarity(model, [np.full_like(noise, 255), noise]) < 0.05).all()


def test_an_earlier_model_says_how_to_get_it():
    model = hr.load(Path(__file__).parent / "released_models/0547e6e/svm")
    assert "familiarity" not in hr.answer(model, ["oolong"])[0]
    with pytest.raises(hr.InputError, match="fit the model again"):
        hr.answer(model, ["oolong"], min_familiarity=0.05)


def test_the_accepted_precision_holds_on_grouped_rows():
    """Each held-out row comes five times in a named group, and so is worth one row and not five."""
    model = hr.fit(shop.offers(600, 0))
    population = shop.offers(2_000, 1)

    def five_times(rows):
        return hr.make_rows(
            pd.concat([rows.assign(group=rows.index)] * 5), options=hr.ReadOptions(group_column="group")
        )

    failures = 0
    for seed in range(20):
        held = shop.offers(150, 100 + seed)
        model.acceptance = None
        model.acceptance = hr.diagnose(model, five_times(held), precision=0.79).acceptance

        records = hr.answer(model, population)
        right = [
            record["labels"] == [true] for record, true in zip(records, population["labels"]) if record["accepted"]
        ]
        failures += bool(right) and np.mean(right) < 0.79

    assert failures <= 4

    model.acceptance = hr.diagnose(model, five_times(shop.offers(500, 99)), precision=0.6).acceptance
    assert np.mean([record["accepted"] for record in hr.answer(model, population)]) > 0.8, (
        "accepting nothing would pass too"
    )
