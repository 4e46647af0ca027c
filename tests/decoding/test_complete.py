"""The rule `complete`, against enumeration of every truth and every choice of terminals."""

import itertools

import numpy as np
import pytest
import torch

import hirom_torch as hr

from .. import oracles

pytestmark = pytest.mark.filterwarnings("ignore:every answer is empty")
both_kinds = pytest.mark.parametrize("dag", [False, True])


def most_specific(sets, h):
    children = oracles.graph(h).successors
    return sets & ~np.stack([sets[:, list(children(label))].any(1) for label in range(len(h))], 1)


def with_terminals(rng, h, can_be_empty=True):
    is_terminal = h.leaves.numpy() | (rng.random(len(h)) < 0.3)
    return h.replace(row_terminals=[*np.array(h.names)[is_terminal].tolist(), *[""] * can_be_empty]), is_terminal


def choices(q, h, is_terminal, miss_cost):
    """Each choice of terminals with its ancestors, and its expected loss against the truth as it would be written."""
    truths, chance = oracles.distribution(q, h)
    written = most_specific(truths, h)[None]
    chosen = np.array(list(itertools.product(*([False, True] if own else [False] for own in is_terminal))))

    cells = (written & ~chosen[:, None]) * miss_cost + (chosen[:, None] & ~written)
    losses = cells @ (2 * oracles.costs(h) / (1 + miss_cost)) @ chance
    return chosen @ oracles.lineages(h)[:-1], losses


def loss_of(pred, answers, losses):
    return losses[(answers == pred.cpu().numpy()).all(1)].min(initial=np.inf)


def problems(count, dag):
    """On a DAG the model gives the chance that a row ends at an inner label only roughly, so there leaves end rows."""
    for rng, h in oracles.cases(count, dag, most=8):
        h, is_terminal = (h, h.leaves.numpy()) if dag else with_terminals(rng, h)
        yield rng, h, is_terminal, rng.random(len(h)) ** 0.5


@both_kinds
@pytest.mark.parametrize("max_labels", [None, 2, 4])
def test_it_has_the_least_loss_on_the_labels_as_written(dag, max_labels, backend):
    for rng, h, is_terminal, q in problems(40, dag):
        miss_cost = rng.uniform(1, 9, len(h)) if rng.random() < 0.5 else 4.0
        answers, losses = choices(q, h, is_terminal, miss_cost)

        pred = hr.decode(torch.tensor(q, device=backend), h, miss_cost, max_labels, rule="complete")
        fits = answers.sum(1) <= (max_labels or len(h))
        assert loss_of(pred, answers[fits], losses[fits]) == pytest.approx(losses[fits].min())


@both_kinds
def test_the_confusions_of_an_ancestor_are_charged_once(dag, backend):
    for rng, h, is_terminal, q in problems(40, dag):
        matrix = rng.exponential(0.3, (len(h),) * 2) * (rng.random((len(h),) * 2) < 0.3) * ~oracles.lineages(h)[:-1]
        named = {(h.names[true], h.names[said]): matrix[true, said] for true, said in np.argwhere(matrix)}
        truths, chance = oracles.distribution(q, h)
        answers, losses = choices(q, h, is_terminal, 6.0)
        losses += answers @ (chance @ truths @ matrix)

        pred = hr.decode(torch.tensor(q, device=backend), h, 6, rule="complete", confusion_costs=named)
        assert loss_of(pred, answers, losses) == pytest.approx(losses.min())


@both_kinds
@pytest.mark.parametrize("max_labels", [None, 2])
def test_where_rows_always_have_a_label_the_likeliest_terminal_stands_in(dag, max_labels, backend):
    for _, h, is_terminal, q in problems(40, dag):
        h = h.replace(row_terminals=[name for name in h.row_terminals if name])
        truths, chance = oracles.distribution(q, h)
        lineages = oracles.lineages(h)
        fits = is_terminal & (lineages[:-1].sum(1) <= (max_labels or len(h)))
        likeliest = (chance @ most_specific(truths, h) * fits).argmax() if fits.any() else -1

        pred = hr.decode(torch.tensor(q, device=backend), h, 1e-9, max_labels, rule="complete")
        assert pred.tolist() == lineages[likeliest].tolist()


@both_kinds
def test_an_exclusive_model_gets_its_one_best_terminal(dag, backend):
    for rng, h in oracles.cases(40, dag):
        h, is_terminal = with_terminals(rng, h.replace(exclusive=True))
        lineages = oracles.lineages(h)
        chance = oracles.softmax_over_terminals(rng.normal(size=len(h)), np.append(is_terminal, True), h)
        marginals = np.append(chance @ lineages, 1)
        given = {child: parent for parent, child in h.edges} | (h.conditioning or {})
        q = marginals[:-1] / marginals[[h.index(given[name]) if name in given else -1 for name in h.names]]
        gains = np.append(oracles.costs(h) * (5 * chance[:-1] - (1 - chance[:-1])), 0)

        pred = hr.decode(torch.tensor(q.clip(max=1), device=backend), h, 5, rule="complete")
        assert pred.tolist() == lineages[gains.argmax()].tolist()


def test_sure_ancestors_do_not_pay_for_an_unlikely_leaf():
    h = hr.Hierarchy.from_paths(["a > x", "b > y"])
    assert h.names_of(hr.decode(torch.tensor([0.99, 0.99, 0.9, 0.1]), h, rule="complete")) == ["a", "a > x"]


def test_a_budget_keeps_whole_paths():
    h = hr.Hierarchy.from_paths(["a > x", "b > y"])
    pred = hr.decode(torch.tensor([0.99, 0.99, 0.9, 0.9]), h, max_labels=2, rule="complete")
    assert h.names_of(pred) in (["a", "a > x"], ["b", "b > y"])

    with pytest.warns(hr.InputWarning, match="at least 2"):
        assert not hr.decode(torch.ones(4), h, max_labels=1, rule="complete").any()


@pytest.mark.parametrize("can_be_empty", [False, True])
def test_the_rule_of_earlier_models_is_the_least_risk_among_sets_that_end_at_terminals(can_be_empty, backend):
    for rng, h in oracles.cases(60, dag=False):
        h, is_terminal = with_terminals(rng, h, can_be_empty)
        q = rng.random(len(h))
        sets, losses = oracles.expected_losses(q, h, 2)

        is_allowed = ~(most_specific(sets, h) & ~is_terminal).any(1) & (sets.any(1) | can_be_empty)
        pred = hr.decode(torch.tensor(q, device=backend), h, 2, rule="complete_by_risk")
        assert loss_of(pred, sets[is_allowed], losses[is_allowed]) == pytest.approx(losses[is_allowed].min())
