"""Rows that stop at an inner label under `unknown_below` help, and leave the model's own numbers true."""

import numpy as np
import pandas as pd
import pytest

import hirom_torch as hr

from .. import shop

pytestmark = pytest.mark.filterwarnings("ignore")

CENTRES = np.random.default_rng(0).normal(size=(20, 6)) * 0.7 + np.random.default_rng(1).normal(size=(4, 6)).repeat(
    5, 0
)
WAYS = {
    "texts": ("texts", {"encoder": "none"}),
    "the label tree": ("texts", {"backbone": "tree", "encoder": "none"}),
    "a table": ("table", {"scorers": ["forest"]}),
    "a network": ("table", {"backbone": "linear", "epochs": 10, "val_fraction": 0.25}),
}


def rows_of(kind, count, seed):
    if kind == "texts":
        return shop.offers(count, seed + 1, noise=0.4)

    rng = np.random.default_rng([seed, 7])
    leaves = rng.integers(20, size=count)
    values = pd.DataFrame(CENTRES[leaves] + rng.normal(size=(count, 6)), columns=list("abcdef"))
    return values.assign(labels=np.array(shop.LEAVES)[leaves])


def coarse(rows):
    return rows.assign(labels=rows["labels"].str.partition(" > ")[0])


@pytest.mark.parametrize("way", WAYS)
def test_confidence_and_the_closing_line_are_true_of_the_first_label(way):
    kind, options = WAYS[way]
    train = pd.concat([rows_of(kind, 800, 0), coarse(rows_of(kind, 1_600, 1))])
    model = hr.fit(train, unknown_below=True, **options)

    new = rows_of(kind, 1_500, 2)
    ranked = [row[0] for row in model.rank(new, 1)]
    accuracy = np.mean([label == true for (label, _), true in zip(ranked, new["labels"])])
    closing = model.settings["validation"]

    assert 0.25 < accuracy < 0.7 and closing["rows"] <= 800
    assert np.mean([value for _, value in ranked]) == pytest.approx(accuracy, abs=0.09)
    assert closing["precision_at_1"] == pytest.approx(accuracy, abs=0.09)
    assert closing["blind_precision_at_1"] == pytest.approx(1 / 20, abs=0.04)


def test_a_leaf_at_the_top_is_not_taken_for_more_common_than_it_is():
    """Its rows are never coarse, and they are easy."""

    def rows(count, seed):
        own = shop.offers(count, seed, noise=0.6)
        is_other = np.random.default_rng([seed, 7]).random(count) < 0.3
        return own.assign(
            text=own["text"] + np.where(is_other, " other", ""), labels=own["labels"].mask(is_other, "other")
        )

    model = hr.fit(pd.concat([rows(600, 1), coarse(rows(1_800, 2))]), unknown_below=True, encoder="none")
    scores = hr.evaluate(model, hr.make_rows(rows(1_500, 3)))
    assert shop.closing_score(model) == pytest.approx(scores["accuracy"], abs=0.07)
    assert model.settings["validation"]["blind_precision_at_1"] == pytest.approx(0.3, abs=0.05)


def test_a_few_fine_rows_among_many_coarse_ones_are_all_held_out(monkeypatch):
    monkeypatch.setattr("hirom_torch.scorers.trials.HELD_ROWS", 300)
    train = pd.concat([rows_of("texts", 200, 0), coarse(rows_of("texts", 1_000, 1))])
    model = hr.fit(train, unknown_below=True, encoder="none")
    assert model.settings["validation"]["rows"] > 100


def test_coarse_rows_alone_give_no_accuracy():
    hierarchy = hr.Hierarchy.from_paths(shop.LEAVES)
    model = hr.fit(coarse(rows_of("texts", 300, 0)), hierarchy=hierarchy, unknown_below=True, encoder="none")
    scores = model.settings["validation"]
    assert "precision_at_1" not in scores and scores["micro_ap"] > scores["blind_micro_ap"]
