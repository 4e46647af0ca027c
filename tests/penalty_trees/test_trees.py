import json
import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.tree import DecisionTreeClassifier

import hirom_torch as hr
from hirom_torch.penalty_trees import label_problem
from hirom_torch.penalty_trees.nodes import Node, set_heights

REFERENCES = [
    f"{case}_{criterion}_{side}"
    for case in ("frogs", "swiss16", "spam", "anguilla", "anguilla_holes", "anguilla_num")
    for criterion in ("information", "gini")
    for side in (("fn", "fp") if case in ("frogs", "spam", "anguilla") else ("fn",))
]
CHOSEN = {
    "frogs_information_fn": 5,
    "anguilla_information_fn": 20,
    "anguilla_num_information_fn": 20,
    "anguilla_holes_information_fn": 20,
    "spam_information_fn": 40,
    "swiss16_information_fn": 120,
    "frogs_information_fp": 30,
    "anguilla_information_fp": 40,
    "spam_information_fp": 40,
}


def assert_close(ours, theirs, where=""):
    if isinstance(theirs, dict):
        for key, value in theirs.items():
            is_about_rpart = key.startswith(("rpart_", "tie_rule"))
            if not is_about_rpart and not (key == "complexity" and theirs["leaf"]):
                assert_close(ours[key], value, f"{where}/{theirs.get('node', '')}{key}")
    elif isinstance(theirs, list):
        assert len(ours) == len(theirs), where
        for pair in zip(ours, theirs):
            assert_close(*pair, where)
    else:
        assert ours == (
            pytest.approx(theirs, rel=1e-9, abs=1e-9) if type(theirs) is float or type(theirs) is int else theirs
        ), where


@pytest.mark.parametrize("name", REFERENCES)
def test_reference_trees_from_rpart(name, real_data):
    reference = json.loads((real_data / f"presence/golden/{name}.json").read_text())
    table = pd.read_csv(real_data / "presence" / reference["csv"])
    options = {key: reference[key] for key in ("criterion", "penalised")}
    sweep = hr.penalty_sweep(table[reference["predictors"]], table[reference["response"]], folds=0, **options)
    for theirs in reference["trees"]:
        tree = sweep.trees[theirs["penalty"]]
        if theirs["tie_rule_reproduces"]:
            assert_close(tree.to_dict(), theirs, f"penalty {theirs['penalty']}")
        nodes = {n["node"]: Node(n["node"], n["n0"], n["n1"], n["predicted"], n["dev"]) for n in theirs["nodes"]}
        for number, node in nodes.items():
            node.children = [nodes[child] for child in (2 * number, 2 * number + 1) if child in nodes]
        set_heights(nodes[1])
        tree.root_ = nodes[1]
        assert_close([node.height for node in nodes.values()], [node["height"] for node in theirs["nodes"]])
        assert_close({"absence": tree.measures(False), "presence": tree.measures(True)}, theirs["measures"])
    assert name not in CHOSEN or sweep.chosen == CHOSEN[name]


def test_purity_on_training_rows_overstates_safety(real_data):
    table = pd.read_csv(real_data / "presence/anguilla.csv")
    row = hr.penalty_sweep(table.drop(columns="presence"), table["presence"], [20]).table.iloc[0]
    assert row["iPrCMT"] == 0 and 0.55 < row["cv_stay_pure"] < 0.9 and 0.08 < row["cv_leak"] < 0.25


@pytest.fixture
def sites():
    rng = np.random.default_rng(0)
    rain = rng.random(300)
    X = pd.DataFrame({"rain": rain, "cloud": rain + rng.normal(0, 0.02, 300), "soil": rng.choice(list("abc"), 300)})
    return X, np.where((rain > 0.5) & (rng.random(300) < np.where(X["soil"] == "b", 0.2, 0.9)), "yes", "no")


@pytest.mark.parametrize("criterion, theirs", [("information", "entropy"), ("gini", "gini")])
def test_the_first_split_matches_scikit_learn(criterion, theirs):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        X = rng.random((200, 4)).astype(np.float32)
        y = (X @ rng.normal(size=4) + rng.normal(0, 0.2, 200)).argsort().argsort() > 150
        split = hr.CostSensitiveTree(3, criterion=criterion, cp=0).fit(X, y).root_.rules[0]
        other = DecisionTreeClassifier(criterion=theirs, max_depth=1, min_samples_leaf=7).fit(X, y, 1 + 2 * y).tree_
        assert (split.column, split.threshold) == (other.feature[0], pytest.approx(other.threshold[0]))


def test_new_rows_follow_surrogates_and_unknown_levels_count_as_missing(sites):
    tree = hr.CostSensitiveTree().fit(*sites)
    new = pd.DataFrame({"soil": ["a", "a", "b", "new", None], "cloud": [0.9, 0.1, 0.9, 0.9, 0.9], "rain": np.inf})
    assert tree.predict(new).tolist() == ["yes", "no", "no", "yes", "yes"]
    assert (tree.apply(sites[0]) == tree.row_nodes_).all() and "soil in {b}" in str(tree)
    assert np.allclose(tree.predict_proba(new).sum(1), 1)


def test_a_cost_matrix_gives_elkans_threshold(sites):
    tree = hr.CostSensitiveTree(cost_matrix=[[1, 3], [9, -1]]).fit(*sites)
    assert tree.threshold_ == pytest.approx(2 / 12) and tree.rules() == hr.CostSensitiveTree(5).fit(*sites).rules()
    assert hr.CostSensitiveTree(3).fit(np.zeros((4, 1)), [0, 0, 0, 1]).predict([[0]]) == [0]  # equality gives 0


def test_it_works_in_scikit_learn(sites):
    search = GridSearchCV(hr.CostSensitiveTree(), {"penalty": [1, 100]}, scoring="accuracy", cv=3).fit(*sites)
    assert search.best_params_ == {"penalty": 1}
    tree = pickle.loads(pickle.dumps(search.best_estimator_))
    assert tree.rules() == clone(tree).fit(*sites).rules()


def test_cross_validated_error_matches_refitting(sites):
    X, y = sites[0][:60], sites[1][:60]
    sweep = hr.penalty_sweep(X, y, [4], folds=60)
    pred = np.array(
        [hr.CostSensitiveTree(4).fit(X.drop(i), np.delete(y, i)).predict(X[i : i + 1])[0] for i in range(60)]
    )
    assert sweep.table["cv_iPrCMT"][0] == pytest.approx((y[pred == "no"] == "yes").mean())
    assert sweep.sizes["error"].iloc[0] == 1 and sweep.sizes["error"].is_monotonic_decreasing


@pytest.mark.parametrize(
    "options, y, message",
    [
        ({}, [0, 1, 2] * 10, "exactly two values; found 3"),
        ({}, [1] * 30, "exactly two values; found 1"),
        ({"penalty": 0}, [0, 1] * 15, "penalty must be positive"),
        ({"cost_matrix": [[1, 0], [1, 0]]}, [0, 1] * 15, "cost more than the right answer"),
        ({"positive": "x"}, [0, 1] * 15, "positive must be one of"),
    ],
)
def test_mistakes_are_named(options, y, message):
    with pytest.raises(hr.InputError, match=message):
        hr.CostSensitiveTree(**options).fit(np.arange(30)[:, None], y)


def test_a_tree_for_one_label_uses_the_rows_that_have_its_parents():
    rows = hr.make_rows(np.arange(5.0)[:, None], [["a"], ["a", "b"], ["c"], [], ["b"]])
    X, y = label_problem(rows, "c", hr.Hierarchy.from_edges([("a", "c"), ("b", "c")]))
    assert X.to_numpy().ravel().tolist() == [1, 2] and y.tolist() == [0, 1]
