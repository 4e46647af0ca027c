"""Weights, unknown cells, repeats and odd rows leave every number true."""

import numpy as np
import pandas as pd
import pytest
import torch

import hirom_torch as hr

from .. import samples, shop

pytestmark = pytest.mark.filterwarnings("ignore")

ON_TEXTS = {
    "default": {},
    "tree": {"backbone": "tree"},
    "neighbours": {"scorers": ["neighbours"]},
    "network": {"scorers": ["network"], "hidden": [32]},
    "ngram": {"backbone": "ngram", "hidden": [32]},
}
ON_TABLES = {"default": {}, "forest": {"scorers": ["forest"]}, "mlp": {"backbone": "mlp"}}


def with_recurring(rows, seed):
    """Two rows in five are one of 40 short texts, whose labels are right three times in five."""
    rng = np.random.default_rng(seed)
    recurring = [" ".join(samples.made_up_words(np.random.default_rng(number), 2)) for number in range(40)]
    picks = rng.integers(40, size=rows)
    noisy = np.array(shop.LEAVES)[np.where(rng.random(rows) < 0.6, picks, rng.integers(40, size=rows)) % 20]

    clean = shop.offers(rows, seed, noise=0.02)
    is_recurring = rng.random(rows) < 0.4
    clean.loc[is_recurring, "text"] = np.array(recurring)[picks][is_recurring]
    clean.loc[is_recurring, "labels"] = noisy[is_recurring]
    return clean


def test_the_guarantee_holds_where_texts_recur():
    model = hr.fit(with_recurring(1_500, 0))
    diagnosis = hr.diagnose(model, hr.make_rows(with_recurring(2_000, 1)), precision=0.9)
    model.acceptance = diagnosis.acceptance

    new = with_recurring(4_000, 2)
    answers = pd.DataFrame(hr.answer(model, new))
    is_right = answers["labels"].str[0] == new["labels"]
    assert diagnosis.all_rows == 2_000
    assert answers["accepted"].mean() > 0.1 and is_right[answers["accepted"]].mean() > 0.9 - 0.01 > is_right.mean()

    scores = hr.evaluate(model, hr.make_rows(new))
    firsts = [row[0][0] for row in model.rank(new, 1)]
    assert (scores["rows"], scores["accuracy"]) == (4_000, pytest.approx((firsts == new["labels"]).mean()))

    with pytest.raises(hr.InputError, match="too few are left"):
        hr.evaluate(model, hr.make_rows(with_recurring(1_500, 0).sample(frac=0.99, random_state=0)))


def test_fresh_rows_of_a_few_values_are_all_scored_by_any_model():
    def rows(count, seed):
        frame = pd.DataFrame(np.random.default_rng(seed).choice(list("pqr"), (count, 4)), columns=list("abcd"))
        return frame.assign(labels=frame["a"] + frame["b"])

    for count in (150, 600):
        model = hr.fit(rows(count, 0), scorers=["forest"])
        assert hr.evaluate(model, hr.make_rows(rows(300, 1)))["rows"] == 300
        with pytest.raises(hr.InputError, match="too few are left"):
            hr.evaluate(model, hr.make_rows(rows(count, 0)[::-1]))


def test_confidence_is_right_with_a_twin_in_training_and_without():
    rows = shop.offers(800, 0)
    model = hr.fit(pd.concat([rows, shop.edited(rows, 1), shop.edited(rows, 2)]))

    fresh, twins = (hr.evaluate(model, hr.make_rows(new)) for new in (shop.offers(1_500, 1), shop.edited(rows, 3)))
    assert fresh["accuracy"] < 0.8 and twins["accuracy"] > 0.95
    for scores in (fresh, twins):
        assert scores["confidence"] == pytest.approx(scores["accuracy"], abs=0.1)
    assert model.settings["validation"]["twin_precision_at_1"] == pytest.approx(twins["accuracy"], abs=0.03)


def test_rows_with_a_label_of_their_own_count_in_the_closing_line():
    def rows(seed):
        common = shop.offers(80, seed, 4, noise=0)
        words = np.reshape(samples.made_up_words(np.random.default_rng(seed + 50), 320 * 3), (320, 3))
        return pd.concat([common, pd.DataFrame({"text": map(" ".join, words), "labels": words[:, 0]})])

    model = hr.fit(rows(0))
    scores = hr.evaluate(model, hr.make_rows(rows(1)))
    assert shop.closing_score(model) == pytest.approx(0.2, abs=0.03) == scores["accuracy"]
    assert scores["confidence"] == pytest.approx(0.2, abs=0.07)


def test_accuracy_means_that_the_first_label_is_right():
    model = hr.fit(samples.texts())
    new = samples.texts(100, 1)
    firsts = [row[0][0] for row in model.rank(new, 1)]

    right = np.mean([first in labels.split("|") for first, labels in zip(firsts, new["labels"])])
    assert hr.evaluate(model, hr.make_rows(new))["accuracy"] == pytest.approx(right) and right > 0.9


def test_the_blind_baseline_names_a_label_at_which_rows_end():
    paths = [f"{'round' if digit < 5 else 'sharp'} > {digit}" for digit in range(10)] * 20
    hierarchy = hr.Hierarchy.from_paths(paths)
    batches = [(torch.zeros(200, 4), hierarchy.encode(paths))]

    model = hr.calibrate(hr.HierarchicalClassifier(hr.Linear(4), hierarchy), batches)
    assert hr.evaluate(model, batches)["baseline"]["accuracy"] == pytest.approx(0.1)


def share_of_big(model, raw):
    return float(model.marginals(model.predict_probs(raw))[0, model.hierarchy.index("big")])


@pytest.mark.parametrize("way", ON_TEXTS)
def test_weights_set_the_odds_of_a_text(way):
    words = samples.made_up_words(np.random.default_rng(0), 600)
    rows = pd.DataFrame(
        {"text": [f"parcel{row // 2 % 3} {word}" for row, word in enumerate(words)], "labels": ["big", "small"] * 300}
    )
    model = hr.fit(rows, weights=[1_000, 30] * 300, **ON_TEXTS[way])

    assert share_of_big(model, ["parcel1"]) == pytest.approx(1_000 / 1_030, abs=0.025)
    assert model.settings["validation"]["rows"] <= 600


@pytest.mark.parametrize("way", ON_TABLES)
def test_weights_set_the_odds_of_a_tables_row(way):
    rows = pd.DataFrame({"size": np.random.default_rng(0).integers(3, size=600), "labels": ["big", "small"] * 300})
    model = hr.fit(rows, weights=[1_000, 30] * 300, **ON_TABLES[way])
    assert share_of_big(model, [{"size": 1}]) == pytest.approx(1_000 / 1_030, abs=0.025)


@pytest.mark.parametrize("way", ["default", "tree"])
def test_two_heavy_rows_decide_their_input_and_spoil_no_other(way):
    ordinary = shop.offers(600, 0, noise=0)
    rows = pd.concat([ordinary, pd.DataFrame({"text": "one parcel", "labels": ["big", "small"]})])
    plain, weighted = hr.fit(ordinary, **ON_TEXTS[way]), hr.fit(rows, weights=[1] * 600 + [1_000, 30], **ON_TEXTS[way])

    assert share_of_big(weighted, ["one parcel"]) > 0.75  # without the weights it is 0.5
    new = shop.offers(1_000, 1, noise=0)
    assert shop.first_is_right(weighted, new) > shop.first_is_right(plain, new) - 0.03


def test_calibration_counts_rows_by_their_weights():
    model = hr.from_scores(hr.Hierarchy(["big", "small"]), ["big", "small"])
    rows = hr.make_rows([[0.6, 0.4]] * 400, ["big", "small"] * 200, model.schema)
    rows.weights = np.array([1_000.0, 30] * 200)
    assert share_of_big(hr.calibrate(model, rows), [[0.6, 0.4]]) == pytest.approx(1_000 / 1_030, abs=0.01)


@pytest.mark.parametrize("way", ["default", "tree", "neighbours", "network", "regression"])
def test_unknown_cells_teach_nothing(way, tmp_path):
    options = ON_TEXTS.get(way) or {}
    if way == "regression":
        options = {"backbone": str(samples.write_transformer(tmp_path)), "scorers": ["regression"]}

    def rows(count, seed):
        rng = np.random.default_rng(seed)
        is_on = rng.random((count, 4)) < 0.4
        is_on[:, 3] |= ~is_on[:, 1:].any(1)
        texts = [" ".join([*np.array(samples.WORDS[:4])[own], "new", *samples.made_up_words(rng, 1)]) for own in is_on]
        return texts, is_on

    hierarchy = hr.Hierarchy(list("abcd"))
    texts, is_on = rows(600, 0)
    known = np.ones_like(is_on)
    known[:, 0] = np.random.default_rng(1).random(600) < 0.35
    model = hr.fit(texts, hierarchy.names_of(is_on & known), hierarchy=hierarchy, known=known, **options)

    new, truth = rows(400, 2)
    found = np.array(["a" in labels for labels in model.predict(new)])
    assert found[truth[:, 0]].mean() > 0.93 and found[~truth[:, 0]].mean() < 0.15


def test_a_few_ambiguous_letters_do_not_make_a_gene_a_protein():
    rng = np.random.default_rng(0)
    genera = rng.choice(list("ACGT"), (30, 600))

    def genes(each):
        letters = genera.repeat(each, axis=0)
        letters = np.where(rng.random(letters.shape) < 0.08, rng.choice(list("ACGT"), letters.shape), letters)
        letters[:, 5] = rng.choice(list("RYWSKM"), len(letters))
        return pd.DataFrame({"sequence": map("".join, letters), "labels": np.arange(30).repeat(each).astype(str)})

    model = hr.fit(genes(4))
    scores = hr.evaluate(model, hr.make_rows(genes(3)))
    assert tuple(model.preprocessor.runs) == (8, 9) and scores["accuracy"] == 1 and scores["confidence"] > 0.9
