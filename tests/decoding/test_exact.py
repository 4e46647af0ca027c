"""Each rule gives the answer that it claims, by enumeration or an integer program."""

import importlib

import numpy as np
import pytest
import torch

import hirom_torch as hr

from .. import oracles

both_kinds = pytest.mark.parametrize("dag", [False, True], ids=["tree", "dag"])


def run(function, values, h, device, *args, **options):
    return function(torch.tensor(values, device=device), h, *args, **options).cpu().numpy()


@both_kinds
def test_closed_form_cssa_and_enumeration_agree(dag, backend):
    for rng, h in oracles.cases(80, dag):
        q, miss_cost = rng.random(len(h)) ** 0.5, float(np.exp(rng.normal(1, 1.5)))
        sets, losses = oracles.expected_losses(q, h, miss_cost)
        for options in [{}, {"rule": "cssa"}, {"max_labels": len(h)}]:
            assert (run(hr.decode, q, h, backend, miss_cost, **options) == sets[losses.argmin()]).all()


@both_kinds
def test_budgets_and_costs_per_label(dag, backend):
    for rng, h in oracles.cases(60, dag):
        q, miss_cost, costs = rng.random(len(h)) ** 0.3, np.exp(rng.normal(1, 2, len(h))), rng.random(len(h))
        sets, losses = oracles.expected_losses(q, h, miss_cost, costs)
        for budget in range(len(h) + 1):
            pred = run(hr.decode, q, h, backend, miss_cost, budget, costs=costs)
            assert (pred == sets[np.where(sets.sum(1) <= budget, losses, np.inf).argmin()]).all()


@both_kinds
def test_best_set_is_the_smallest_of_the_best(dag, backend):
    for rng, h in oracles.cases(120, dag, most=12):
        gains, sets = rng.integers(-3, 5, (12, len(h))).astype(float), oracles.closed_sets(h)
        for budget in [None, *range(len(h))]:
            pred = run(hr.best_set, gains, h, backend, budget)
            allowed = sets[sets.sum(1) <= (len(h) if budget is None else budget)]
            assert oracles.is_closed(pred, h)
            np.testing.assert_allclose((pred * (gains - 0.01)).sum(1), ((gains - 0.01) @ allowed.T).max(1))


@pytest.mark.parametrize("search_work", [0, 20_000_000], ids=["solver", "search"])
def test_larger_dags_match_an_integer_program(monkeypatch, search_work, device):
    monkeypatch.setattr(importlib.import_module("hirom_torch.decoding.best_set"), "SEARCH_WORK", search_work)
    for seed in range(12):
        rng = np.random.default_rng(seed)
        h, gains = oracles.random_hierarchy(rng, 120, dag=True), rng.normal(size=120)
        for budget in (None, 7, 30):
            assert (run(hr.best_set, gains, h, device, budget) == oracles.integer_program(gains, h, budget)).all()


def test_the_caller_is_told_of_rows_that_ran_out_of_time():
    rng = np.random.default_rng(0)
    h = oracles.random_hierarchy(rng, 400, dag=True)
    gains = torch.tensor(np.stack([-np.ones(400), rng.random(400) * h.depths.numpy() ** 3]))
    with pytest.warns(hr.TimeLimitWarning, match="best set found") as caught:
        pred = hr.best_set(gains, h, 60, time_limit=0)
    assert caught[0].message.rows == [1] and oracles.is_closed(pred, h) and 0 < pred[1].sum() <= 60


@both_kinds
def test_cssa_follows_its_definition(dag, backend):
    for rng, h in oracles.cases(60, dag, most=18):
        scores = rng.normal(size=(2, len(h))) + h.depths.numpy() * [[0], [0.5]]
        order = np.array([oracles.cssa_order(row, h) for row in scores])
        assert (run(hr.cssa_order, scores, h, backend) == order).all()
        sizes, ranks = rng.integers(0, len(h) + 2, 2), order.argsort(1)
        assert (run(hr.cssa, scores, h, backend, sizes) == (ranks < sizes[:, None])).all()
        sums = np.pad(np.take_along_axis(scores, order, 1).cumsum(1), [(0, 0), (1, 0)])
        assert (run(hr.cssa, scores, h, backend) == (ranks < sums.argmax(1)[:, None])).all()


def test_both_forms_of_cssa_settle_ties_alike(monkeypatch):
    cases = [(rng.integers(-2, 3, (8, len(h))), h) for rng, h in oracles.cases(40, False, most=40)]

    def results():
        return [
            (hr.cssa_order(s, h).tolist(), hr.decode((s + 2) / 4, h, 3, 4, "cssa", costs=1).tolist()) for s, h in cases
        ]

    compiled = results()
    monkeypatch.setattr("hirom_torch.decoding.kernels.preferred_for", lambda values: False)
    assert results() == compiled


def test_least_h_loss(device):
    for rng, h in oracles.cases(80, dag=False):
        q = rng.random(len(h)) ** 0.5
        sets, losses = oracles.expected_losses(q, h, 2.5, first_mistakes_only=True)
        assert (run(hr.decode, q, h, device, 2.5, rule="h_loss") == sets[losses.argmin()]).all()


@both_kinds
def test_top_down_and_single_paths(dag, device):
    for rng, h in oracles.cases(60, dag):
        q, graph = rng.random(len(h)), oracles.graph(h)
        sets, losses = oracles.expected_losses(q, h, 2.0)
        confident = sets[~(sets & (q < 0.5)).any(1)]
        assert (run(hr.decode, q, h, device, rule="top_down") == confident.any(0)).all()
        leaves = [label for label in graph if not graph.out_degree(label)]
        paths = [sets[sets[:, leaf]].all(0) for leaf in leaves]
        least_risk = min(paths, key=lambda path: oracles.value_of(path, sets, losses))
        assert (run(hr.decode, q, h, device, 2.0, rule="path") == least_risk).all()
        assert (run(hr.decode, q, h, device, rule="leaf") == max(paths, key=lambda path: q[path].prod())).all()


@both_kinds
@pytest.mark.parametrize("budget", [None, 2])
def test_best_expected_f1(dag, budget, device):
    for rng, h in oracles.cases(80, dag):
        q = rng.random(len(h)) ** rng.choice([0.3, 1, 3])
        sets, scores = oracles.expected_f1(q, h)
        pred = run(hr.decode, q, h, device, rule="f1", max_labels=budget, samples=20_000)
        best = scores[sets.sum(1) <= (budget or len(h))].max()
        assert oracles.value_of(pred, sets, scores) >= best - (1e-10 if h.is_tree else 0.005)


@pytest.mark.parametrize("rule", ["hirom", "cssa", "h_loss"])
@pytest.mark.parametrize("miss_cost", [1, 3, 7, 15])
def test_a_tie_goes_to_the_smaller_set(rule, miss_cost, backend):
    h = hr.Hierarchy(["a", "b", "c"])
    for budget in (None, 2):
        assert not run(hr.decode, np.full(3, 1 / (1 + miss_cost)), h, backend, miss_cost, budget, rule).any()


def test_prediction_may_stop_early_or_be_empty():
    h = hr.Hierarchy.from_paths(["A > x", "A > y"])
    assert h.names_of(hr.Decoder(h)(torch.tensor([[0.95, 0.05, 0.05], [0.02, 0.05, 0.05]]))) == [["A"], []]


def test_chunks_and_threads_keep_rows_in_order(backend):
    h = oracles.random_hierarchy(np.random.default_rng(0), 300, dag=True)
    probs = torch.rand(4_000, 300, generator=torch.Generator().manual_seed(0)).to(backend)
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        expected = hr.marginals(probs.double(), h) > 0.1
        assert torch.equal(hr.decode(probs, h, 9), expected)
        assert torch.equal(hr.decode(probs, h, 9, rule="cssa"), expected)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("name", ["cellcycle_FUN", "cellcycle_GO"])
def test_real_hierarchies_match_an_integer_program(name, real_data, device):
    h = hr.read_hierarchy(real_data / f"clus/{name}.train.arff.gz")
    rng = np.random.default_rng(0)
    model_gains = hr.gains(hr.marginals(torch.tensor(rng.random((2, len(h)))), h), h, 50).numpy()
    for gains in [*model_gains, rng.normal(size=len(h)) * h.costs.numpy()]:
        for budget in (None, 10):
            pred = run(hr.best_set, gains, h, device, budget)
            assert oracles.is_closed(pred, h) and pred.sum() <= (budget or len(h))
            assert gains @ pred == pytest.approx(gains @ oracles.integer_program(gains, h, budget), abs=1e-9)
