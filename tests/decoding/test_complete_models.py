"""A fitted model under the rule `complete`: its own miss cost, and one answer by every way."""

import copy

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from fastapi.testclient import TestClient

import hirom_torch as hr
from hirom_torch.serving import make_app

from ..samples import hirom

PATHS = np.array([*(f"{top} > {leaf}" for top in "abc" for leaf in range(8)), "a"])


def rows(count, seed):
    """The top labels are sure and the leaves are not, so that the two kinds of F1 want different miss costs."""
    rng = np.random.default_rng([seed, 1])
    picks = rng.integers(len(PATHS), size=(count, 2))
    tops = np.eye(3)[picks // 8 % 3].max(1)
    x = np.hstack([4 * tops, np.eye(len(PATHS))[picks].max(1)]) + rng.normal(0, 0.7, (count, 3 + len(PATHS)))
    return pd.DataFrame(x.round(3)).add_prefix("x").assign(labels=["|".join(PATHS[own]) for own in picks])


@pytest.fixture(scope="module")
def fitted_once():
    return hr.fit(rows(2_000, 0), backbone="linear", epochs=10, val_fraction=0.4)


@pytest.fixture
def model(fitted_once):
    return copy.deepcopy(fitted_once)


def test_its_own_miss_cost_is_near_the_best_for_the_labels_as_written(model):
    new = hr.make_rows(rows(1_500, 1), schema=model.schema)
    scores = hr.evaluate(model, new, rule="complete")
    others = [hr.evaluate(model, new, cost, rule="complete")["written_f1"] for cost in (1, 2, 4, 8, 16)]

    assert scores["miss_cost"] == model.miss_costs["complete"] > model.miss_cost
    assert scores["written_f1"] > max(others) - 0.02 > others[0]
    assert hr.compare(model, model, new, rule="complete").attrs["miss_cost"] == scores["miss_cost"]


def test_the_default_follows_the_rule_until_a_miss_cost_is_given(model, tmp_path):
    usual, own = model.miss_cost, model.miss_costs["complete"]
    model.rule = "complete"
    model.save(tmp_path)
    model = hr.load(tmp_path)
    assert model.miss_cost == own

    model.rule = "hirom"
    assert model.miss_cost == usual
    model.miss_cost = 7
    model.rule = "complete"
    assert model.miss_cost == 7

    hr.calibrate(model, hr.make_rows(rows(300, 2), schema=model.schema), miss_cost="best_f1")
    assert model.miss_cost == model.miss_costs["complete"] != model.miss_costs["best_f1"]


def test_an_update_keeps_the_rule_and_its_own_miss_cost(model):
    model.rule = "complete"
    updated = hr.fit(rows(300, 2), init_from=model, epochs=1)
    assert updated.rule == "complete"
    assert updated.miss_cost == updated.miss_costs["complete"] != updated.miss_costs["best_f1"]


def test_every_way_gives_the_same_complete_answers(model, tmp_path):
    new = rows(60, 3).drop(columns="labels")
    model.confusion_costs = {("b", "a"): 0.05}
    pred = model.decode(model.predict_probs(new), rule="complete")
    expected = model.hierarchy.names_of(pred, most_specific=True)
    assert {label for row in expected for label in row} <= set(PATHS) and all(expected)
    assert model.predict(new, rule="complete") == expected != model.predict(new)

    model.save(tmp_path / "model")
    new.to_csv(tmp_path / "new.csv", index=False)
    hirom("predict", tmp_path / "model", tmp_path / "new.csv", "--rule", "complete", "--out", tmp_path / "out.jsonl")
    assert torch.equal(model.hierarchy.encode(pd.read_json(tmp_path / "out.jsonl", lines=True)["labels"]), pred)

    model.rule = "complete"
    with TestClient(make_app(model)) as client:
        served = client.post("/predict", json={"rows": new.to_dict("records")}).json()["rows"]
    assert torch.equal(model.hierarchy.encode(row["labels"] for row in served), pred)

    hr.export(model, tmp_path / "model.onnx")
    [exported] = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(
        ["labels"], {"x": model.prepare(new).numpy()}
    )
    assert (exported == pred.numpy()).all()


def test_excluding_a_leaf_leaves_empty_answers_empty():
    h = hr.Hierarchy.from_paths(["a > x", "a > y", "b"])
    model = hr.from_scores(h, ["a > x", "a > y", "b"], kind="sigmoid")
    scores = [[0.1, 0.1, 0.2], [0.9, 0.1, 0.2]]
    for limits in ({}, {"exclude": ["a > y"]}, {"only": ["a"]}):
        assert model.predict(scores, rule="complete", **limits) == [[], ["a > x"]]
