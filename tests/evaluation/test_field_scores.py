"""The scores that papers report, against scikit-learn and networkx."""

import networkx as nx
import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score, f1_score

import hirom_torch as hr

from .. import oracles


def problem(head, paths, dag=False):
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    h = oracles.random_hierarchy(rng, 40, dag)
    model = hr.HierarchicalClassifier(hr.Linear(6), h, head=head)
    model.head.weight.data.normal_()

    names = np.array(h.names)[h.leaves.numpy()] if paths == 1 else h.names
    target = h.encode([rng.choice(names, paths) for _ in range(120)])
    x = torch.randn(120, 6)
    hr.calibrate(model, [(x.roll(1, 0), target)]).reset_calibration()
    return model, x, target


@pytest.mark.parametrize("dag", [False, True])
def test_scores_by_level_and_of_the_labels_as_written(dag):
    model, x, target = problem("sigmoid", 3, dag)
    h = model.hierarchy
    scores = hr.evaluate(model, [(x[:50], target[:50]), (x[50:], target[50:])], 3)
    marginals, pred = model.marginals(model(x)).detach(), model.decode(model(x), 3)

    for level, blind in zip(scores["by_level"], scores["baseline"]["by_level"]):
        own = h.depths == level["level"]
        truth = target[:, own].numpy()
        each_f1 = [f1_score(*pair, zero_division=0) for pair in zip(truth.T, pred[:, own].T.numpy())]
        frequencies = np.tile(truth.mean(0), len(truth))

        assert level["macro_f1"] == pytest.approx(np.mean(each_f1))
        assert level["micro_ap"] == pytest.approx(average_precision_score(truth.ravel(), marginals[:, own].flatten()))
        assert blind["micro_ap"] == pytest.approx(average_precision_score(truth.ravel(), frequencies))

    answered, written = (h.names_of(sets, most_specific=True) for sets in (pred, target))
    hits = sum(len({*one} & {*other}) for one, other in zip(answered, written))
    assert scores["written_f1"] == pytest.approx(2 * hits / sum(map(len, answered + written)))
    assert scores["mistake_severity"] is None

    balanced = hr.evaluate(model, [(x, target)], "balanced")
    assert scores["balanced_hmc_loss"] == pytest.approx(balanced["hmc_loss"])
    assert scores["baseline"]["balanced_hmc_loss"] == pytest.approx(balanced["baseline"]["hmc_loss"])


def test_mistake_severity_and_distance_at_k_are_heights_of_common_ancestors():
    model, x, target = problem("softmax", 1)
    h = model.hierarchy
    tree = oracles.graph(h)
    tree.add_edges_from([("root", label) for label in list(tree) if not tree.in_degree(label)])

    def distance(one, other):
        lowest = nx.lowest_common_ancestor(tree, one, other)
        return max(nx.shortest_path_length(tree, lowest).values())

    ranked = (model.marginals(model(x)) * h.leaves).topk(5).indices.tolist()
    truths = (target & h.leaves).nonzero()[:, 1].tolist()
    distances = np.array([[distance(label, truth) for label in own] for own, truth in zip(ranked, truths)])

    scores = hr.evaluate(model, [(x, target)])
    assert scores["mistake_severity"] == pytest.approx(distances[distances[:, 0] > 0, 0].mean())
    assert scores["distance_at_1"] == pytest.approx(distances[:, 0].mean())
    assert scores["distance_at_5"] == pytest.approx(distances.mean())


@pytest.mark.parametrize("dag", [False, True])
def test_the_baseline_heads_follow_their_papers(dag):
    for head in ("flat", "max_constraint"):
        model, x, target = problem(head, 2, dag)
        at_or_below = torch.tensor(oracles.lineages(model.hierarchy)[:-1].T, dtype=torch.float32)
        own = (x @ model.head.weight[0] + model.head.bias[0]).sigmoid().double()

        if head == "flat":
            marginals, learned = (
                torch.tensor(np.array([oracles.capped(row, model.hierarchy) for row in own.detach().numpy()])),
                own,
            )
        else:
            marginals = (own[:, None] * at_or_below).amax(2)
            learned = torch.where(target, ((own * target)[:, None] * at_or_below).amax(2), marginals)

        expected = torch.nn.functional.binary_cross_entropy(learned, target.double(), reduction="sum") / len(x)
        assert float(model.loss(x, target).detach()) == pytest.approx(float(expected.detach()), rel=1e-3)
        torch.testing.assert_close(model.marginals(model(x)).double(), marginals, atol=1e-5, rtol=0)

    model, x, target = problem("flat_softmax", 1)
    leaves = model.hierarchy.leaves
    logits = (x @ model.head.weight[0] + model.head.bias[0])[:, leaves]
    torch.testing.assert_close(
        model.loss(x, target), torch.nn.functional.cross_entropy(logits, target[:, leaves].float())
    )
