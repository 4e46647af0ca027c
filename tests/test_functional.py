import numpy as np
import pytest
import torch
from sklearn import metrics

import hirom_torch as hr

from . import oracles


@pytest.mark.parametrize("dag", [False, True])
def test_marginals_loss_and_risk_match_enumeration(dag, device):
    for rng, h in oracles.cases(40, dag):
        q = rng.uniform(0.05, 0.95, len(h))
        probs = torch.tensor(q, device=device)
        sets, chance = oracles.distribution(q, h)
        all_sets = torch.tensor(sets, device=device)
        marginals = hr.marginals(probs, h)
        np.testing.assert_allclose(marginals.cpu(), chance @ sets)
        loss = hr.masked_loss(probs.logit().expand(sets.shape), all_sets, h, reduction="none")
        np.testing.assert_allclose(loss.cpu(), -np.log(chance))
        expected = oracles.expected_losses(q, h, 3.0)[1]
        risk = hr.risk(all_sets, marginals.expand(sets.shape), h, 3.0, reduction="none")
        np.testing.assert_allclose(risk.cpu(), expected)
        last = all_sets[-1].expand(sets.shape)
        assert hr.hmc_loss(last, all_sets, h, 3.0, reduction="none").cpu().numpy() @ chance == pytest.approx(
            expected[-1]
        )
        if h.is_tree:
            pick = len(sets) // 2
            losses = hr.h_loss(all_sets[pick].expand(sets.shape), all_sets, h, 3.0, reduction="none")
            first_mistakes = oracles.expected_losses(q, h, 3.0, first_mistakes_only=True)[1]
            assert losses.cpu().numpy() @ chance == pytest.approx(first_mistakes[pick])


def test_worked_example():
    h = hr.Hierarchy.from_edges(oracles.PETS)
    probs = torch.tensor([0.9, 0.5, 0.3, 0.8, 0.5])
    marginals = hr.marginals(probs, h)
    np.testing.assert_allclose(hr.gains(marginals, h, 3), [0.65, 0.25, 0.01, 0.165, -0.105], atol=1e-6)
    for miss_cost, names, risk in [(1, ["animal"], 0.7725), (3, ["animal", "pet", "bird", "dog"], 0.68375)]:
        pred = hr.decode(probs, h, miss_cost)
        assert h.names_of(pred) == names
        assert float(hr.risk(pred, marginals, h, miss_cost)) == pytest.approx(risk)


def test_special_cases_of_hmc_loss():
    h = hr.Hierarchy.from_paths(["a > b > c", "a > d"])
    pred, target = h.encode([["a > b > c"]]), h.encode([["a > d"]])
    assert hr.hmc_loss(pred, target, h, costs=1) == 3  # Hamming loss, and edges between the two
    assert hr.hmc_loss(pred, target, h, costs=1, alpha=0, beta=1) == 2  # height of the common ancestor
    assert hr.hmc_loss_parts(pred, target, h, 3, costs={"a > d": 10}) == (15, 0.5)
    with pytest.raises(hr.InputError, match="either miss_cost, or both"):
        hr.hmc_loss(pred, target, h, 2, alpha=1, beta=1)
    with pytest.raises(hr.InputError, match="pred must be label sets.*0.5"):
        hr.hmc_loss(pred * 0.5, target, h)


def test_masked_cells_give_no_loss_and_no_gradient():
    h = hr.Hierarchy.from_edges(oracles.PETS)
    logits = torch.tensor([[0.0, 0.0, torch.inf, torch.nan, -torch.inf]], requires_grad=True)
    loss = hr.masked_loss(logits, h.encode([[]]), h)
    loss.backward()
    assert loss.item() == pytest.approx(2 * np.log(2)) and logits.grad.tolist() == [[0.5, 0.5, 0, 0, 0]]
    with pytest.raises(hr.InputError, match="without its parents"):
        hr.masked_loss(logits, torch.tensor([[0, 0, 1, 0, 0]]), h)


def test_marginals_have_gradients_at_zero_and_after_inference_mode():
    h = hr.Hierarchy.from_edges([*oracles.PETS, ("pet", "cat")])
    with torch.inference_mode():
        hr.marginals(torch.zeros(6), h)
    probs = torch.tensor([0.0, 0.5, 0.3, 0.8, 0.5, 0.2], dtype=torch.float64, requires_grad=True)
    hr.marginals(probs, h).sum().backward()
    assert probs.grad[0].item() == pytest.approx(1 + 0.3 + 0.4 + 0.4 * 0.2)


def test_metrics_match_scikit_learn(device):
    rng = np.random.default_rng(0)
    target, scores = rng.random((60, 9)) < 0.3, rng.random((60, 9)).round(1)
    target[:, 0], scores[:, 0] = False, 0
    pred = scores > 0.5
    on_device = [torch.tensor(array, device=device) for array in (pred, target, scores)]
    for ours, theirs, average in [
        (hr.hierarchical_precision, metrics.precision_score, "micro"),
        (hr.hierarchical_recall, metrics.recall_score, "micro"),
        (hr.hierarchical_f1, metrics.f1_score, "micro"),
        (hr.macro_f1, metrics.f1_score, "macro"),
    ]:
        assert float(ours(*on_device[:2])) == pytest.approx(theirs(target, pred, average=average, zero_division=0))
    h = hr.Hierarchy(list("abcdefghi"))
    assert float(hr.micro_average_precision(on_device[2], on_device[1], h, ignore=["i"])) == pytest.approx(
        metrics.average_precision_score(target[:, :8], scores[:, :8], average="micro")
    )


@pytest.mark.parametrize("metric", [hr.hierarchical_precision, hr.hierarchical_recall, hr.hierarchical_f1])
def test_metrics_from_names(metric):
    assert metric([["A > y"]], [["A > x"]]) == 0.5
    assert metric([["Sport > Knives"]], [["Home > Knives"]]) == 0
    assert metric([[]], [["A"]]) == 0 and metric([[]], [[]]) == 0


def test_scores_of_marginals():
    assert hr.micro_average_precision(torch.rand(3, 2), torch.zeros(3, 2)) == 0
    target = torch.tensor([[1, 0, 0, 0]])
    assert hr.calibration_error(torch.full((1, 4), 0.25), target) == 0
    assert hr.calibration_error(torch.full((1, 4), 0.5), target) == 1
    assert hr.balanced_miss_cost(target) == 3
