"""One path a row: the softmax head, its decoding rules and its scores, against enumeration and scikit-learn."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics as sk

import hirom_torch as hr
from hirom_torch.heads import SoftmaxHead

from .. import oracles, samples
from ..inference.test_export import run_exported
from ..samples import hirom


def cases(dag):
    """A model whose input is each label's score, such an input, and the probability of each possible truth."""
    for rng, h in oracles.cases(30, dag):
        model = hr.HierarchicalClassifier(hr.Linear(len(h)), h, head=SoftmaxHead).double()
        model.head.weight.data = torch.eye(len(h))[None].double()
        model.head.can_end += torch.tensor(rng.random(len(h) + 1) < 0.4)

        scores = rng.normal(0, 1.5, len(h))
        yield (
            model,
            torch.tensor(scores),
            oracles.lineages(h),
            oracles.softmax_over_terminals(scores, model.head.can_end.bool().numpy(), h),
        )


@pytest.mark.parametrize("dag", [False, True])
@torch.no_grad()
def test_marginals_loss_and_ranking_match_enumeration(dag):
    for model, x, truths, chance in cases(dag):
        np.testing.assert_allclose(hr.marginals(model(x), model.hierarchy), chance @ truths, atol=1e-9)
        for truth, probability in zip(truths[chance > 0], chance[chance > 0]):
            assert float(model.loss(x, torch.tensor(truth))) == pytest.approx(-np.log(probability), abs=1e-7)

        ranked = dict(model.rank(x, k=99)[0])
        np.testing.assert_allclose([ranked[name] for name in model.hierarchy.names], chance[:-1], atol=1e-5)


@pytest.mark.parametrize("dag", [False, True])
@torch.no_grad()
def test_every_rule_is_best_at_what_it_promises(dag, backend):
    for model, x, truths, chance in cases(dag):
        h = model.hierarchy
        sets = oracles.closed_sets(h)
        pred, truth = sets[:, None], truths[None]
        mistakes = 3 * (truth & ~pred) + (pred & ~truth)
        sizes = sets.sum(1)[:, None] + truths.sum(1)

        risk = mistakes @ oracles.costs(h) @ chance
        f1 = np.where(sizes == 0, 1, 2 * (pred & truth).sum(-1) / np.maximum(sizes, 1)) @ chance
        is_path = (pred == truth[:, : len(h) + (chance[-1] > 0)]).all(-1).any(1)
        is_whole = (pred == truth[:, :-1][:, h.leaves.numpy()]).all(-1).any(1)

        goals = {
            None: np.where(is_path, risk, np.inf),
            "hirom": risk,
            "cssa": risk,
            "path": np.where(is_whole, risk, np.inf),
            "leaf": np.where(is_whole, -((pred == truth).all(-1) @ chance), np.inf),
            "f1": -f1,
        }
        if h.is_tree:
            goals["h_loss"] = (mistakes * oracles.eligible(pred & truth, h)) @ oracles.costs(h) @ chance

        for rule, values in goals.items():
            found = model.decode(model(x).to(backend), 3, rule=rule).cpu()
            assert oracles.value_of(found, sets, values) == pytest.approx(values.min(), abs=1e-9), rule


def test_a_model_made_by_hand_learns_where_its_rows_stop(device):
    h = hr.Hierarchy.from_paths(["a > x", "a > y", "b > z"])
    target = h.encode([["a > x"], ["a"], ["b > z"], []]).to(device)
    x = torch.eye(4, device=device)
    model = hr.HierarchicalClassifier(hr.Linear(4), h, exclusive=True).to(device)
    assert model.decode(model(x), miss_cost=0.01).any(1).all() and not h.is_exclusive

    optimizer = torch.optim.Adam(model.parameters(), 0.2)
    for _ in range(60):
        optimizer.zero_grad()
        model.loss(x, target).backward()
        optimizer.step()

    assert torch.equal(model.decode(model(x)), target)
    with pytest.raises(hr.InputError, match=r"row 0 of target has two paths \('a > x', 'a > y'\)"):
        model.loss(x[:1], h.encode([["a > x", "a > y"]]))


def test_an_unknown_terminal_is_any_leaf_below():
    h = hr.Hierarchy.from_paths(["a > x", "a > y", "b"])
    model = hr.HierarchicalClassifier(hr.Linear(2), h, exclusive=True, unknown_below=True)
    x = torch.randn(1, 2)
    torch.testing.assert_close(model.loss(x, h.encode([["a"]])), -model(x)[0, 0].log())
    assert not model.head.can_end[0]


def noisy(rows, seed):
    """Four leaves, of which the features tell one with a known probability."""
    rng = np.random.default_rng(seed)
    kind = rng.integers(4, size=rows)
    frame = pd.DataFrame(1.5 * np.eye(4)[kind] + rng.normal(size=(rows, 4))).add_prefix("x")
    return frame.assign(labels=np.array(["a > x", "a > y", "b > z", "c"])[kind])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exclusive")
    for name, seed in [("train", 0), ("test", 1)]:
        noisy(1500, seed).to_csv(folder / f"{name}.csv", index=False)

    options = ["--model.epochs", 8, "--model.members", 3, "--model.hidden", "[16]"]
    result = hirom("fit", "--data.train", folder / "train.csv", "--out", folder / "model", *options)
    assert "Each row will get one path" in result.err
    return folder


def test_scores_match_scikit_learn_and_confidence_matches_accuracy(folder):
    model = hr.load(folder / "model")
    test = noisy(1500, 1)
    scores = hirom("evaluate", folder / "model", folder / "test.csv", "--json", "--include_seen").json()

    leaves = model.hierarchy.leaves
    marginals = model.marginals(model.predict_probs(test))[:, leaves].numpy()
    names = np.array(model.hierarchy.names_of(leaves))
    first = pd.Series(names[marginals.argmax(1)])
    is_deep = test["labels"] != "c"

    assert scores["rule"] == "one_path"
    assert scores["accuracy"] == scores["precision_at_1"] == sk.accuracy_score(test["labels"], first)
    assert scores["mrr"] == pytest.approx(
        sk.label_ranking_average_precision_score(test[["labels"]].to_numpy() == names, marginals)
    )
    assert [level["accuracy"] for level in scores["by_level"]] == [
        sk.accuracy_score(test["labels"].str[0], first.str[0]),
        sk.accuracy_score(test["labels"][is_deep], first[is_deep]),
    ]
    assert abs(scores["confidence"] - scores["accuracy"]) < 0.06  # chance alone gives about 0.02
    assert scores["baseline"]["accuracy"] == (test["labels"] == noisy(1500, 0)["labels"].mode()[0]).mean()
    assert "at level 2" in hirom("evaluate", folder / "model", folder / "test.csv").out


def test_every_row_gets_one_path_at_any_miss_cost(folder):
    model = hr.load(folder / "model")
    for miss_cost in (0.01, 1, 1000):
        assert {len(labels) for labels in model.predict(noisy(200, 1), miss_cost=miss_cost)} == {1}
    assert max(map(len, model.predict(noisy(200, 1), miss_cost=1000, rule="hirom"))) > 1


@pytest.mark.slow
def test_a_guarantee_is_saved_with_the_rule_that_keeps_it(folder, tmp_path):
    hr.load(folder / "model").save(tmp_path / "m")
    arguments = [tmp_path / "m", folder / "test.csv", "--out", tmp_path / "r.html"]
    assert "one path" in hirom("diagnose", *arguments).out
    assert "rule hirom" in hirom("diagnose", *arguments, "--miss_rate", 0.05, "--save").err

    scores = hirom("evaluate", tmp_path / "m", folder / "test.csv", "--json", "--include_seen").json()
    assert scores["rule"] == "hirom" and scores["recall"] > 0.94


@pytest.mark.slow
def test_export(folder, tmp_path):
    model = hr.load(folder / "model")
    hr.export(model, tmp_path / "m.onnx", miss_cost=0.3)

    x = model.preprocessor(noisy(50, 1))
    probs = model(x).detach()
    for found, expected in zip(
        run_exported(tmp_path / "m.onnx", [x]), [probs, model.marginals(probs), model.decode(probs, 0.3)]
    ):
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_the_choice_of_head(tmp_path):
    small = {"epochs": 1, "members": 1}
    one_path = noisy(40, 0)
    assert not hr.fit(one_path, exclusive=False, **small).exclusive
    assert not hr.fit(samples.table(40), **small).exclusive

    estimator = hr.HiromClassifier(epochs=1).fit(one_path.drop(columns="labels"), one_path["labels"])
    np.testing.assert_allclose(estimator.predict_proba(one_path)[:, :3].sum(1), 1, atol=1e-5)
    assert {len(labels) for labels in estimator.predict(one_path)} == {1}

    (tmp_path / "a.csv").write_text("x,labels\n1,A > x\n2,B|A > x\n3,B\n")
    result = hirom(
        "fit", "--data.train", tmp_path / "a.csv", "--out", tmp_path / "m", "--model.exclusive", True, fails=True
    )
    assert "line 3 has two paths ('B', 'A > x')" in result.error
