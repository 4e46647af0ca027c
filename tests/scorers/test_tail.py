"""Labels outside a row's candidates: their probabilities, and that every way to predict has the same."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch

import hirom_torch as hr
from hirom_torch.inference.predictor import Predictor, accept

from .. import samples

pytestmark = pytest.mark.filterwarnings("ignore")

LEAVES = 400
WORDS = np.array(samples.made_up_words(np.random.default_rng(0), LEAVES + 400))
RATES = 1 / (np.arange(LEAVES) + 20)
EDGES = [(f"t{middle % 12}", f"m{middle}") for middle in range(60)]
EDGES += [(f"m{leaf % 60}", f"l{leaf}") for leaf in range(LEAVES + 20)]
TREE = hr.Hierarchy.from_edges(EDGES)
DAG = hr.Hierarchy.from_edges(EDGES + [(f"m{(leaf + 7) % 60}", f"l{leaf}") for leaf in range(0, LEAVES, 3)])
SHAPES = {"several paths": (DAG, 3), "one path": (TREE, 1)}
MISS_COSTS = (1.0, 4.0, 30.0, 200.0, 1_000.0)


def texts(count, seed, labels_a_row):
    """A third of the labels leave no trace in their row's words, so no scorer can propose them."""
    rng = np.random.default_rng([seed, 7])
    leaves = [rng.choice(LEAVES, labels_a_row, replace=False, p=RATES / RATES.sum()) for _ in range(count)]
    shown = [own[rng.random(len(own)) < 2 / 3] for own in leaves]
    words = [[*WORDS[own], *WORDS[LEAVES + own % 60], *rng.choice(WORDS[LEAVES + 60 :], 2)] for own in shown]
    return pd.DataFrame(
        {"text": map(" ".join, words), "labels": ["|".join(f"l{leaf}" for leaf in own) for own in leaves]}
    )


@pytest.fixture(scope="module", params=SHAPES)
def shape(request):
    return SHAPES[request.param]


@pytest.fixture(scope="module")
def model(shape):
    return hr.fit(texts(1_500, 0, shape[1]), hierarchy=shape[0], backbone="tree", encoder="none")


@pytest.fixture(scope="module")
def new(shape):
    return texts(600, 1, shape[1])


def true_and_expected_outside(model, new):
    found = Predictor(model, 1.0, "hirom")(model.prepare(new))
    is_outside = found.take(slice(None)).dense().marginals == 0
    target = model.hierarchy.encode([own.split("|") for own in new["labels"]])
    return float((target & is_outside).sum()), float(model.marginals(model.predict_probs(new))[is_outside].sum())


def test_they_are_expected_as_often_as_they_are_true(model, new):
    true, expected = true_and_expected_outside(model, new)
    assert true > 100 and expected == pytest.approx(true, rel=0.4)
    assert model.marginals(model.predict_probs(new)).min() > 0


@pytest.mark.parametrize("miss_cost", MISS_COSTS)
def test_the_loss_is_the_risk_and_not_above_the_blind_baselines(model, new, miss_cost):
    scores = hr.evaluate(model, hr.make_rows(new), miss_cost, rule="hirom")
    assert scores["hmc_loss"] < 1.05 * scores["baseline"]["hmc_loss"]
    assert scores["risk"] == pytest.approx(scores["hmc_loss"], rel=0.25)

    probs = model.predict_probs(new)
    pred = model.decode(probs, miss_cost, rule="hirom")
    assert scores["risk"] == pytest.approx(
        float(hr.risk(pred, model.marginals(probs), model.hierarchy, miss_cost)), rel=0.02
    )


@pytest.mark.parametrize("miss_cost", MISS_COSTS)
def test_the_descent_finds_what_decoding_all_labels_does(model, new, miss_cost):
    probs = model.predict_probs(new[:100])
    for rule in {"hirom", model.rule}:
        expected = model.hierarchy.names_of(model.decode(probs, miss_cost, rule=rule), most_specific=True)
        assert model.predict(new[:100], miss_cost=miss_cost, rule=rule) == expected

    marginals = model.marginals(probs)
    for row, record in enumerate(hr.answer(model, new[:20], miss_cost=miss_cost, rule="hirom", top_k=60)):
        own = marginals[row, [model.hierarchy.index(label) for label in record["labels"]]]
        np.testing.assert_allclose(record["probabilities"], own, rtol=2e-3)


def test_a_usual_miss_cost_lists_only_the_candidates(model, new):
    usual, high = (Predictor(model, cost, "hirom")(model.prepare(new[:50])).columns for cost in (1.0, 1_000.0))
    assert (usual >= 0).sum() < (high >= 0).sum() / 2


def test_one_path_still_adds_up_to_one(model, new):
    marginals = model.marginals(model.predict_probs(new[:50]))
    if model.exclusive:
        for level in (1, 2, 3):
            torch.testing.assert_close(marginals[:, model.hierarchy.depths == level].sum(1), torch.ones(50))

    scores = hr.evaluate(model, hr.make_rows(new))
    assert scores["confidence"] == pytest.approx(scores["accuracy"], abs=0.06)


def test_a_ranked_probability_is_at_most_the_marginal(model, new):
    marginals = model.marginals(model.predict_probs(new[:50]))
    for only in [None] if model.exclusive else [None, "t3"]:
        for row, ranked in enumerate(model.rank(new[:50], 20, only=only)):
            assert all(value <= marginals[row, model.hierarchy.index(label)] + 1e-5 for label, value in ranked)


def test_excluding_a_label_without_rows_leaves_the_others_alone(model, new):
    without = f"l{LEAVES + 1}"
    for plain, limited in zip(model.rank(new[:50], 31), model.rank(new[:50], 30, exclude=without)):
        plain = [pair for pair in plain if pair[0] != without][:30]
        assert without not in dict(limited)
        above_ties = {label: value for label, value in plain if value > 1.01 * plain[-1][1]}
        assert {label: dict(limited)[label] for label in above_ties} == pytest.approx(above_ties, rel=0.01)
        np.testing.assert_allclose([value for _, value in limited], [value for _, value in plain], rtol=0.01, atol=1e-7)


def test_a_branch_without_candidates_is_still_answered_from(model, new):
    for branch in ("m7", "t5"):
        for labels in model.predict(new[:50], only=branch, most_specific=False):
            assert branch in labels


def test_a_saved_and_an_updated_model_keep_them(model, new, shape, tmp_path):
    model.save(tmp_path)
    assert torch.equal(hr.load(tmp_path).predict_probs(new[:20]), model.predict_probs(new[:20]))

    more = pd.concat([texts(30, 2, shape[1]), pd.DataFrame({"text": ["quite another thing"] * 3, "labels": "novel"})])
    grown = hr.Hierarchy.from_edges([*shape[0].edges, ("m0", "novel")])
    updated = hr.fit(more, hierarchy=grown, init_from=tmp_path)
    assert true_and_expected_outside(updated, new) == pytest.approx(true_and_expected_outside(model, new), rel=0.15)


@pytest.mark.slow
def test_the_export_has_them(model, new, tmp_path):
    hr.export(model, tmp_path / "model.onnx", miss_cost=200.0)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    inputs = dict(zip(model.preprocessor.example(), model.preprocessor(accept(model, new[:20]))))
    marginals, labels = session.run(
        ["marginals", "labels"], {own.name: inputs[own.name].numpy() for own in session.get_inputs()}
    )

    probs = model.predict_probs(new[:20])
    np.testing.assert_allclose(marginals, model.marginals(probs), rtol=0.01, atol=1e-7)
    assert np.array_equal(labels, model.decode(probs, 200.0))
