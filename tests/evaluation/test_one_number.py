"""A score has one value, whichever command gives it and whatever the rows leave open."""

import numpy as np
import pandas as pd
import pytest
import torch

import hirom_torch as hr

pytestmark = pytest.mark.filterwarnings("ignore")

EDGES = [("A", "a1"), ("A", "a2"), ("B", "b1"), ("B", "b2"), ("C", "c1")]
LEAVES = ["a1", "a2", "b1", "b2", "c1"]


def model_of(edges=EDGES, leaves=LEAVES, **attributes):
    """Its input is each leaf's probability."""
    model = hr.from_scores(hr.Hierarchy.from_edges(edges), leaves, "softmax")
    for name, value in attributes.items():
        setattr(model, name, value)
    return model


def drawn(rows, leaves=LEAVES, seed=0):
    rng = np.random.default_rng(seed)
    scores = rng.dirichlet(np.full(len(leaves), 0.3), rows)
    return pd.DataFrame(scores, columns=leaves), [leaves[rng.choice(len(leaves), p=own)] for own in scores]


def test_a_row_with_a_label_that_the_model_lacks_is_never_exactly_right():
    scores = pd.DataFrame(np.eye(5)[[0] * 10], columns=LEAVES)
    rows = hr.make_rows(scores, [["a1"]] * 6 + [["a1", "other"]] * 3 + [["b1"]])
    model = model_of()

    assert hr.evaluate(model, rows)["exact_match"] == pytest.approx(0.6)
    assert hr.compare(model, model, rows).loc["exact_match", "old"] == pytest.approx(0.6)
    assert hr.diagnose(model, rows).coverage["precision"].iloc[-1] == pytest.approx(0.6)


@pytest.mark.parametrize("rule", ["one_path", "leaf", "top_down", "complete"])
def test_the_balanced_loss_is_under_hirom_whatever_the_rule(rule):
    scores, labels = drawn(300)
    model = model_of(rule=rule)
    found = hr.evaluate(model, hr.make_rows(scores, labels))

    h, cost = model.hierarchy, found["balanced_miss_cost"]
    pred = model.marginals(model.predict_probs(scores)) > 1 / (1 + cost)
    loss = hr.hmc_loss(pred, h.encode([[label] for label in labels]), h, cost)
    assert found["balanced_hmc_loss"] == pytest.approx(float(loss))


def test_coarse_rows_count_at_their_levels_and_not_in_the_first_label():
    scores, labels = drawn(400)
    coarse = labels[:100] + [label[0].upper() for label in labels[100:]]
    model = model_of(unknown_below=True)
    hr.calibrate(model, hr.make_rows(drawn(400, seed=1)[0], drawn(400, seed=1)[1][:100] + coarse[100:]))

    found, fine = (hr.evaluate(model, hr.make_rows(scores[:count], coarse[:count])) for count in (400, 100))
    for name in ("accuracy", "confidence", "mrr", "ndcg_at_5", "written_f1", "mistake_severity"):
        assert found[name] == pytest.approx(fine[name]), name
    assert found["baseline"]["accuracy"] == pytest.approx(fine["baseline"]["accuracy"])
    assert found["baseline"]["accuracy"] > 0.1
    assert (found["ranked_rows"], found["coarse_rows"]) == (100, 300)

    first = [row[0][0] for row in model.rank(scores, k=1)]
    assert found["by_level"][0]["accuracy"] == pytest.approx(np.mean([a[0] == b[0] for a, b in zip(first, labels)]))

    only_coarse = hr.make_rows(scores[100:], coarse[100:])
    assert hr.evaluate(model, only_coarse)["accuracy"] is None
    assert "accuracy" not in hr.compare(model, model, only_coarse).index


def test_a_coarse_row_is_coarse_for_both_models():
    scores, labels = drawn(200)
    rows = hr.make_rows(scores, labels[:100] + [label[0].upper() for label in labels[100:]])
    table = hr.compare(model_of(), model_of(unknown_below=True), rows)
    assert table["difference"].abs().max() < 1e-6


@pytest.mark.parametrize("change", ["added", "moved", "moved up", "new level"])
def test_equal_models_stay_equal_when_the_hierarchy_changes(change, tmp_path):
    edges = {
        "added": [*EDGES, ("C", "c2"), ("C", "c3")],
        "moved": [*EDGES[:1], ("B", "a2"), *EDGES[2:]],
        "moved up": [*EDGES[:1], (None, "a2"), *EDGES[2:]],
        "new level": [("A", "M"), ("M", "a1"), ("M", "a2"), *EDGES[2:]],
    }[change]
    scores, labels = drawn(300)
    old, new = model_of(rule="leaf"), model_of(edges, rule="leaf")
    if change == "added":  # neither model knows more about these rows than that they belong under C
        labels = [label.replace("c1", "c2") for label in labels]

    for first, second in [(old, new), (new, old)]:
        table = hr.compare(first, second, hr.make_rows(scores, labels))
        assert table["difference"].abs().max() < 1e-4
        assert table.attrs["verdict"].startswith("Neither is clearly better: 0 rows fixed, 0 broken")
        assert table.loc["recall", "old"] > 0.5


def test_one_target_cannot_serve_two_orders_of_labels():
    old, new = model_of(), model_of(EDGES[::-1])
    with pytest.raises(hr.InputError, match="one target cannot serve both"):
        hr.compare(old, new, [(torch.full((2, 5), 0.2), old.hierarchy.encode([["a1"], ["b1"]]))])


@pytest.mark.parametrize("unchecked_share", [0.4, 1.0])
def test_unknown_cells_do_not_lower_the_accuracy(unchecked_share):
    scores, labels = drawn(3_000)
    model = model_of()
    h = model.hierarchy
    x, target = model.prepare(scores), h.encode([[label] for label in labels])
    known = torch.ones_like(target)
    known[: int(3_000 * unchecked_share), [h.index("a1"), h.index("b1")]] = False

    truth, found = (hr.evaluate(model, [hr.Batch(x, target, known=own)]) for own in (None, known))
    assert found["accuracy"] > truth["accuracy"] - 0.02 and 1_000 < found["ranked_rows"] < 3_000
    if unchecked_share < 1:
        assert found["accuracy"] == pytest.approx(truth["accuracy"], abs=0.02)
        assert found["confidence"] == pytest.approx(found["accuracy"], abs=0.03)


def test_a_verdict_says_when_the_loss_and_the_labels_as_written_disagree():
    h = hr.Hierarchy.from_edges(EDGES)
    truth = np.random.default_rng(0).choice(["a1", "a2"], 300, p=[0.35, 0.65])
    scores = pd.DataFrame(0.01, range(300), h.names).assign(A=0.99, a1=0.45, a2=0.1)
    old, new = (hr.from_scores(h, h.names, "sigmoid") for _ in range(2))
    old.rule = "path"

    rows = hr.make_rows(scores, [[label, "b1"] for label in truth])
    fell, rose = (truth == "a2").sum(), (truth == "a1").sum()
    assert (
        hr.compare(old, new, rows)
        .attrs["verdict"]
        .startswith(
            "NEW has the lower HMC-loss, but OLD the better F1 of the labels as written: "
            f"NEW's loss is lower in {fell} rows, and higher in {rose}."
        )
    )


@pytest.mark.parametrize("spelling", [0, 1])
def test_a_moved_path_favours_neither_model_however_the_file_spells_it(spelling):
    paths = [[f"{parent} > {leaf}" for parent, leaf in EDGES] for _ in range(2)]
    paths[1][1] = "B > a2"
    old, new = (hr.from_scores(hr.Hierarchy.from_paths(own), own, "softmax") for own in paths)
    scores, labels = drawn(300)

    scores = scores.set_axis(paths[0], axis=1).assign(**{"B > a2": scores["a2"]})
    rows = hr.make_rows(scores, [paths[spelling][LEAVES.index(own)] for own in labels])
    table = hr.compare(old, new, rows, rule="leaf")
    assert table.loc[["hmc_loss", "micro_f1", "micro_ap"], "difference"].abs().max() < 1e-4


def test_the_balanced_loss_leaves_out_the_models_own_costs():
    rows = hr.make_rows(*drawn(300))
    priced = model_of(confusion_costs={("a1", "B"): 5}, costs={"c1": 3}, miss_cost={"b1": 9})
    ours, plain = (hr.evaluate(model, rows)["balanced_hmc_loss"] for model in (priced, model_of()))
    assert ours == pytest.approx(plain)


@pytest.mark.parametrize("source", ["arrays", "network", "loaders", "calibrate"])
def test_the_blind_baseline_counts_training_rows_by_their_weights(source, tmp_path):
    h = hr.Hierarchy.from_edges(EDGES)
    labels, weights = ["a1", "a1", "a1", "b1"] * 50, torch.tensor([1.0, 1, 1, 12] * 50)
    x = torch.randn(200, 3, generator=torch.Generator().manual_seed(0))
    batches = torch.utils.data.DataLoader(list(zip(x, h.encode(labels), weights)), batch_size=50)
    rows, network = hr.make_rows(x.numpy() + 1, ["b1"] * 200), {"backbone": "linear", "epochs": 1}

    if source == "calibrate":
        model = hr.calibrate(hr.HierarchicalClassifier(hr.Linear(3), h), batches)
    elif source == "loaders":
        model = hr.fit(batches, val=batches, hierarchy=h, **network)
    else:
        options = network if source == "network" else {"scorers": ["forest"]}
        model = hr.fit(x.numpy(), labels, weights=weights.numpy(), hierarchy=h, **options)

    model.save(tmp_path)
    blind = hr.evaluate(hr.load(tmp_path), rows, miss_cost=1)["baseline"]
    assert blind["accuracy"] == blind["exact_match"] == 1
    assert blind["calibration_error"] == pytest.approx(0.4, abs=0.1)  # b1 has 0.8 of the weight, and a1 the rest
