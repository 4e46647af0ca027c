"""A small change to the rows makes a small change to the model."""

import numpy as np
import pandas as pd
import pytest

import hirom_torch as hr

from .. import samples, shop

pytestmark = pytest.mark.filterwarnings("ignore")

H = hr.Hierarchy.from_paths(shop.LEAVES)
TEST = shop.offers(1_000, 1)


def second_label(rows, row):
    other = next(leaf for leaf in shop.LEAVES if leaf != rows.loc[row, "labels"])
    rows.loc[row, "labels"] += f"|{other}"
    return {}


def second_parent(rows, row):
    rows.loc[row, "labels"] = "both"
    return {"hierarchy": hr.Hierarchy.from_edges([*H.edges, ("00", "both"), ("11", "both")])}


def no_label(rows, row):
    rows.loc[row, "labels"] = ""
    return {}


def stops_early(rows, row):
    rows.loc[row, "labels"] = "00"
    return {"unknown_below": True}


def network_option(rows, row):
    return {"epochs": 10}


@pytest.fixture(scope="module")
def unchanged():
    rows = shop.offers(600, 0)
    return rows, hr.evaluate(hr.fit(rows), hr.make_rows(TEST))


@pytest.mark.parametrize("change", [second_label, second_parent, no_label, stops_early, network_option])
def test_one_row_or_option_changes_the_score_by_little(change, unchanged):
    rows, before = unchanged
    rows = rows.copy()
    options = change(rows, len(rows["text"][0]))
    model = hr.fit(rows, **options)
    after = hr.evaluate(model, hr.make_rows(TEST))

    assert before["exact_match"] > 0.65  # of at most 0.76
    assert after["precision_at_1"] == pytest.approx(before["precision_at_1"], abs=0.01)
    assert after["exact_match"] == pytest.approx(before["exact_match"], abs=0.01 if change is second_label else 0.03)
    assert after["confidence"] == pytest.approx(before["confidence"], abs=0.04)
    assert change is no_label or all(model.predict([*TEST["text"], "", "nothing that it knows"]))


def test_the_label_tree_finds_labels_of_one_row():
    rng = np.random.default_rng(0)
    keywords = np.array(samples.made_up_words(rng, 240))
    labels = np.concatenate([np.arange(225), rng.integers(225, 240, 700)])

    def texts(labels):
        return [" ".join([keywords[label], *rng.choice(shop.VOCABULARY[:30], 3)]) for label in labels]

    model = hr.fit(texts(labels), [f"{label:04}" for label in labels], backbone="tree")
    assert [ranked[0][0] for ranked in model.rank(texts(range(225)), 1)] == [f"{label:04}" for label in range(225)]


@pytest.mark.parametrize(
    "things, kinds, around, asked",
    [
        ("茶鞋椅", "绿红黑花", ["新款{}包邮", "{}特价"], "便宜的白{}"),
        (["ชา", "นม", "งา"], ["ดำ", "สด", "ป่า", "แท้"], ["ขาย{}ส่งฟรี", "{}ใหม่"], "มี{}ถูก"),
    ],
    ids=["Chinese", "Thai"],
)
def test_a_word_of_a_script_without_spaces_is_found(things, kinds, around, asked):
    rows = [
        (frame.format(kind + thing), str(label))
        for label, thing in enumerate(things)
        for kind in kinds
        for frame in around
    ]
    model = hr.fit(pd.DataFrame(rows, columns=["text", "labels"]))
    assert model.predict([asked.format(thing) for thing in things], rule="leaf") == [["0"], ["1"], ["2"]]


@pytest.mark.parametrize("has_rows", [True, False], ids=["one row a label", "names alone"])
def test_without_held_out_rows_a_clear_match_is_still_sure(has_rows):
    topics = [" ".join(pair) for pair in shop.VOCABULARY[:200].reshape(100, 2)]
    if has_rows:
        model = hr.fit([f"how do I change my {topic}" for topic in topics], [f"{label:03}" for label in range(100)])
    else:
        model = hr.fit(hierarchy=hr.Hierarchy(topics))

    labels, probabilities = zip(*(ranked[0] for ranked in model.rank([f"where is the {topic}" for topic in topics], 1)))
    assert labels == model.hierarchy.names and np.mean(probabilities) > 0.85


@pytest.mark.parametrize("rows", [2, 3, 7])
def test_too_few_rows_for_folds_give_a_working_model(rows):
    labels = ["A > x", "B", "A > y"][: min(rows, 3)] * 3
    x = np.array([{"A > x": 0.0, "B": 5.0, "A > y": 10.0}[label] for label in labels[:rows]])[:, None]
    for inputs in (
        x + np.arange(rows)[:, None] / 100,
        [f"{shop.VOCABULARY[int(value)]} {row}" for row, value in enumerate(x[:, 0])],
    ):
        assert hr.fit(inputs, labels[:rows]).predict(inputs, rule="leaf") == [[label] for label in labels[:rows]]


def test_many_empty_cells_need_a_meaning():
    rows = shop.offers(500, 0)
    rows.loc[200:, "labels"] = ""
    with pytest.raises(hr.InputError, match="empty_labels unlabelled.*empty_labels none"):
        hr.fit(rows)

    assert [hr.fit(rows, empty_labels=meaning).training_rows for meaning in ("unlabelled", "none")] == [200, 500]


def test_one_row_a_label_is_learned_also_where_other_labels_have_only_a_name():
    names = samples.made_up_words(np.random.default_rng(0), 60)
    texts = [" ".join(own) for own in shop.VOCABULARY[:120].reshape(40, 3)]

    model = hr.fit(texts, names[:40], hierarchy=hr.Hierarchy(names))
    assert model.predict([text.partition(" ")[2] for text in texts]) == [[name] for name in names[:40]]


def test_the_final_model_expects_as_many_labels_as_new_rows_have():
    def noisy(rows, seed):
        rng = np.random.default_rng(seed)
        target = rng.random((rows, 60)) < np.geomspace(0.3, 0.01, 60)
        return rng.normal(size=(rows, 5)), [[f"l{label}" for label in np.flatnonzero(row)] for row in target]

    model = hr.fit(*noisy(600, 0), scorers=["forest"])
    x, labels = noisy(2_000, 1)
    assert float(model.marginals(model.predict_probs(x)).sum()) == pytest.approx(sum(map(len, labels)), rel=0.05)


@pytest.mark.parametrize(
    "constant, other_side",
    [
        ("scorers.plan.MOST_WORK", 1),
        ("scorers.trials.ALL_NODES", (5, 5)),
        ("scorers.trials.HELD_ROWS", 240),
        ("scorers.base.SPARE_WORK", 1),
        ("scorers.base.TrainingSet.has_few_long_rows", True),
    ],
)
def test_both_sides_of_a_threshold_score_alike(constant, other_side, unchanged, monkeypatch):
    rows, before = unchanged
    monkeypatch.setattr(f"hirom_torch.{constant}", other_side)
    after = hr.evaluate(hr.fit(rows), hr.make_rows(TEST))

    assert after["accuracy"] == pytest.approx(before["accuracy"], abs=0.015)
    assert after["confidence"] == pytest.approx(before["confidence"], abs=0.1)  # one fold has only 120 rows
