"""Confusion costs and the paper's baseline, against enumeration."""

import warnings

import numpy as np
import pandas as pd
import pytest
import torch

import hirom_torch as hr
from hirom_torch.training import HMCLoss

from .. import oracles, samples
from ..samples import hirom

BROWN = "brown kalomin"


def random_confusions(rng, h):
    """By name, and as a matrix of (true, answered)."""
    lineages = oracles.lineages(h)[:-1].astype(bool)
    matrix = rng.exponential(1, lineages.shape) * (rng.random(lineages.shape) < 0.3) * ~lineages
    return {
        (h.names[true], h.names[answered]): matrix[true, answered] for true, answered in np.argwhere(matrix)
    }, matrix


def risks(q, h, miss_cost, matrix):
    sets, losses = oracles.expected_losses(q, h, miss_cost)
    return sets, losses + oracles.distribution(q, h)[1] @ (sets @ matrix @ sets.T)


@pytest.mark.parametrize("dag", [False, True])
def test_confusion_costs_give_the_set_of_least_risk(dag, backend):
    for rng, h in oracles.cases(40, dag):
        q = rng.random(len(h))
        named, matrix = random_confusions(rng, h)
        sets, values = risks(q, h, 4, matrix)
        probs = torch.tensor(q, device=backend)

        pred = hr.decode(probs, h, 4, confusion_costs=named)
        within = hr.decode(probs, h.replace(confusion_costs=named), 4, max_labels=2)
        assert oracles.value_of(pred.cpu(), sets, values) == pytest.approx(values.min())
        assert oracles.value_of(within.cpu(), sets, values) == pytest.approx(values[sets.sum(1) <= 2].min())
        risk = hr.risk(pred, hr.marginals(probs, h), h, 4, confusion_costs=named)
        assert float(risk) == pytest.approx(values.min())


def test_a_full_matrix_between_leaves_gives_the_classical_rule():
    rng = np.random.default_rng(0)
    h = hr.Hierarchy(list("abcd"), exclusive=True)
    matrix = rng.random((4, 4)) * ~np.eye(4, dtype=bool)
    named = {(h.names[true], h.names[answered]): matrix[true, answered] for true, answered in np.argwhere(matrix)}
    probs = rng.dirichlet(np.ones(4), 50)

    pred = hr.decode(torch.tensor(probs), h, rule="one_path", costs=0, confusion_costs=named)
    assert pred.long().argmax(1).tolist() == (probs @ matrix).argmin(1).tolist()


def test_the_papers_baseline_takes_as_many_labels_as_hirom_in_cssas_order():
    for rng, h in oracles.cases(30, dag=False):
        q = rng.random(len(h))
        size = int(hr.decode(torch.tensor(q), h, 6).sum())
        pred = hr.decode(torch.tensor(q), h, 6, rule="cssa_baseline")
        assert pred.nonzero()[:, 0].tolist() == sorted(oracles.cssa_order(q, h)[:size])


@pytest.fixture(scope="module")
def mushrooms(tmp_path_factory):
    """A fifth of the brown ones are toxic."""
    folder = tmp_path_factory.mktemp("mushrooms")
    for seed in (0, 1):
        words = samples.made_up_words(np.random.default_rng(seed), 200)
        looks = ["white"] * 50 + ["spotted"] * 50 + ["brown"] * 100
        labels = ["safe"] * 50 + ["toxic"] * 70 + ["safe"] * 80
        texts = [f"{look} {word}" for look, word in zip(looks, words)]
        pd.DataFrame({"text": texts, "labels": labels}).to_csv(folder / f"{seed}.csv", index=False)

    (folder / "costs.csv").write_text("True;Answered;Cost\ntoxic;safe;10\n")
    hirom("fit", "--data.train", folder / "0.csv", "--out", folder / "plain")
    hirom(
        "fit", "--data.train", folder / "0.csv", "--out", folder / "wary", "--model.label_costs", folder / "costs.csv"
    )
    return folder


def test_a_files_confusion_costs_reach_the_model_the_server_the_export_and_an_update(mushrooms, tmp_path):
    plain, wary = (hr.load(mushrooms / name) for name in ("plain", "wary"))
    assert plain.predict([BROWN, "white"]) == [["safe"], ["safe"]]
    assert wary.predict([BROWN, "white"]) == [["toxic"], ["safe"]]
    assert plain.predict([BROWN], confusion_costs={("toxic", "safe"): 10}) == [["toxic"]]

    reply = samples.client(wary).post("/predict", json={"rows": [{"text": BROWN}]})
    assert reply.json()["rows"][0]["labels"] == ["toxic"]

    hr.export(wary, tmp_path / "model.onnx")
    session = pytest.importorskip("onnxruntime").InferenceSession(tmp_path / "model.onnx")
    inputs = dict(zip(wary.preprocessor.example(), wary.prepare([BROWN, "white"])))
    [labels] = session.run(["labels"], {own.name: inputs[own.name].numpy() for own in session.get_inputs()})
    assert wary.hierarchy.names_of(labels) == [["toxic"], ["safe"]]

    assert hr.fit(mushrooms / "1.csv", init_from=wary).confusion_costs == {("toxic", "safe"): 10}


def test_scores_charge_each_confusion(mushrooms):
    model = hr.load(mushrooms / "plain")
    rows = hr.read_data(mushrooms / "1.csv")
    options = ["evaluate", mushrooms / "plain", mushrooms / "1.csv", "--json", "--rule", "leaf"]
    before = hirom(*options).json()
    after = hirom(*options, "--label_costs", mushrooms / "costs.csv").json()

    pred = model.decode(model.predict_probs(rows.inputs), rule="leaf")
    poisoned = sum(pair == (["toxic"], ["safe"]) for pair in zip(rows.labels, model.hierarchy.names_of(pred)))
    assert after["confusion_cost"] == pytest.approx(10 * poisoned / 200) and poisoned
    assert after["hmc_loss"] == pytest.approx(before["hmc_loss"] + after["confusion_cost"])
    assert after["baseline"]["confusion_cost"] == pytest.approx(10 * 70 / 200)

    model.confusion_costs = {("toxic", "safe"): 10}
    given = (pred, model.hierarchy.encode(rows.labels))
    assert float(hr.hmc_loss(*given, model.hierarchy, model.miss_cost)) == pytest.approx(after["hmc_loss"])
    assert float(HMCLoss(model.hierarchy, model.miss_cost)(*given)) == pytest.approx(after["hmc_loss"])


@pytest.mark.parametrize(
    "text, message",
    [
        ("true,answered,cost\ntoxic,sfae,5", "line 2.*nearest is 'safe'"),
        ("true,answered,cost\ntoxic,safe,-1", "not negative"),
        ("true,answered,cost\ntoxic,toxic,5", "no confusion"),
        ("true,answered,cost\ntoxic,,5", "true and answered"),
        ("true,answered,miss_cost\ntoxic,safe,5", "true and answered"),
        ("true,answered,cost\ntoxic,safe,5\ntoxic,safe,6", "another cost"),
        ("true,cost\ntoxic,5", "answered"),
    ],
)
def test_a_bad_file_of_confusions_is_refused(text, message, mushrooms, tmp_path):
    (tmp_path / "costs.csv").write_text(text)
    with pytest.raises(hr.InputError, match=message):
        hr.fit(mushrooms / "0.csv", label_costs=str(tmp_path / "costs.csv"))


def test_a_cost_that_can_change_no_answer_is_named_with_one_that_can():
    h = hr.Hierarchy.from_paths(["a > b", "c"])
    probs = torch.rand(200, 3, generator=torch.Generator().manual_seed(0))

    with pytest.warns(hr.InputWarning, match="no answer.*miss_cost.*confusion_costs"):
        assert torch.equal(hr.decode(probs, h, costs={"c": 50}), hr.decode(probs, h))
    with pytest.warns(hr.InputWarning, match="no answer.*miss_cost"):
        hr.HierarchicalClassifier(hr.Linear(2), h).costs = {"c": 50}
    with pytest.warns(hr.InputWarning, match="leaf.*confusion_costs.*hirom"):
        hr.decode(probs, h, rule="leaf", confusion_costs={("a", "c"): 5})

    with warnings.catch_warnings(action="error"):
        assert not torch.equal(hr.decode(probs, h, max_labels=1, costs={"c": 50}), hr.decode(probs, h, max_labels=1))
