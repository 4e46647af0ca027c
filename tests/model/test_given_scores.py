"""Another classifier's scores as a model's input."""

import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit, softmax

import hirom_torch as hr

from ..own_code import CLASSES, HIERARCHY
from ..samples import client, hirom


def overconfident(rows, seed):
    """The truth is drawn from the scores at a temperature of 3."""
    rng = np.random.default_rng(seed)
    logits = rng.normal(0, 5, (rows, 4))
    truth = (logits / 3 + rng.gumbel(size=logits.shape)).argmax(1)
    frame = pd.DataFrame(softmax(logits, 1), columns=[f"p_{name}" for name in CLASSES])
    return frame.assign(labels=np.array(CLASSES)[truth])


@pytest.mark.parametrize("miss_cost", [0.5, 1, 4])
def test_answers_have_the_least_expected_loss_in_any_order_of_columns(miss_cost, device):
    scores = np.random.default_rng(0).dirichlet(np.ones(4), 30)
    truths = HIERARCHY.encode([[name] for name in CLASSES])
    subsets = (itertools.combinations(HIERARCHY.names, size) for size in range(5))
    paths = HIERARCHY.encode(list(itertools.chain(*subsets))).unique(dim=0)
    losses = [[float(hr.hmc_loss(path, truth, HIERARCHY, miss_cost)) for truth in truths] for path in paths]
    best = paths[(scores @ np.array(losses).T).argmin(1)]

    for order in itertools.islice(itertools.permutations(range(4)), 0, None, 7):
        model = hr.from_scores(HIERARCHY, [CLASSES[column] for column in order]).to(device)
        assert model.decode(model.predict_probs(scores[:, order]), miss_cost).cpu().equal(best)


def test_sigmoids_keep_their_values_where_they_are_consistent(device):
    model = hr.from_scores(HIERARCHY, HIERARCHY.names, kind="sigmoid").to(device)
    consistent = hr.marginals(torch.rand(20, len(HIERARCHY)) * 0.9 + 0.05, HIERARCHY)
    assert torch.allclose(model.marginals(model.predict_probs(consistent)).cpu(), consistent, atol=1e-5)

    pred = model.decode(model.predict_probs(torch.rand(50, len(HIERARCHY)))).cpu()
    assert HIERARCHY.encode(HIERARCHY.names_of(pred)).equal(pred)


def test_calibrated_sigmoids_come_closer_to_the_truth():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 5, (1_000, 4))
    truth = rng.random(logits.shape) < expit(logits / 3)
    labels = [list(np.array(CLASSES)[row]) for row in truth]

    model = hr.from_scores(HIERARCHY, CLASSES, kind="logits", exclusive=False)
    hr.calibrate(model, hr.make_rows(logits, labels, model.schema))
    marginals = model.marginals(model.predict_probs(logits))[:, [HIERARCHY.index(name) for name in CLASSES]]
    assert np.abs(marginals.numpy() - expit(logits / 3)).mean() < 0.04


def test_score_columns_are_calibrated_diagnosed_and_served(tmp_path):
    for seed, name in enumerate(["train", "new"]):
        overconfident(1_000, seed).to_csv(tmp_path / f"{name}.csv", index=False)
    hirom("fit", "--data.train", tmp_path / "train.csv", "--data.score_columns", "p_*", "--out", tmp_path / "model")
    files = [tmp_path / "model", tmp_path / "new.csv"]

    scores = hirom("evaluate", *files, "--json").json()
    assert scores["confidence"] == pytest.approx(scores["precision_at_1"], abs=0.04)
    hirom("diagnose", *files, "--precision", 0.8, "--save", "--out", tmp_path / "report.html")

    model = hr.load(tmp_path / "model")
    rows = overconfident(3, 2).to_dict("records")
    served = client(model).post("/predict", json={"rows": rows}).json()["rows"]
    assert [row["labels"] for row in served] == model.predict(rows) and "accepted" in served[0]


def test_scores_without_labels_need_only_a_hierarchy(tmp_path):
    overconfident(5, 0).drop(columns="labels").to_csv(tmp_path / "scores.csv", index=False)
    model = hr.fit(str(tmp_path / "scores.csv"), hierarchy=HIERARCHY, score_columns="p_*")
    assert model.predict([[0.0, 0.9, 0.1, 0.0]]) == [["animal > dog"]]


def test_bad_scores_name_their_cause():
    with pytest.raises(hr.InputError, match="score column 'p_cow'"):
        hr.from_scores(HIERARCHY, ["p_animal > cat", "p_cow"])
    with pytest.raises(hr.InputError, match="no softmax"):
        hr.from_scores(HIERARCHY, CLASSES).predict([[0.9] * 4])
    with pytest.raises(hr.InputError, match="from_scores"):
        hr.decode_marginals(torch.tensor([[0.0, 0.6, 0.4, 0.0, 0.0, 0.0]] * 2)[:, _order()], HIERARCHY)
    assert hr.decode_marginals(HIERARCHY.encode([["animal > cat"]]) * 1.0000001, HIERARCHY).sum() == 2


def _order():
    usual = ["animal", "animal > cat", "animal > dog", "plant", "plant > fern", "plant > oak"]
    return [usual.index(name) for name in HIERARCHY.names]


def test_scores_that_add_up_to_little_are_no_softmax():
    model = hr.from_scores(HIERARCHY, CLASSES)
    assert model.predict([[0.33, 0.33, 0.33, 0]])
    with pytest.raises(hr.InputError, match="add up to 0.022.*sigmoid"):
        model.predict([[0.02, 0.001, 0.001, 0]])


@pytest.mark.parametrize("key", [str, int])
def test_the_keys_of_id2label_name_the_outputs(key):
    names = [f"class {letter}" for letter in "abcdefghijkl"]
    id2label = {key(number): names[number] for number in sorted(range(12), key=str)}
    assert hr.from_scores(hr.Hierarchy(names), id2label).predict(np.eye(12)) == [[name] for name in names]
