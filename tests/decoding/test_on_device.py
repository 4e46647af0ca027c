"""Each rule stays within its count of operations on a device, never waits, and compiles and exports whole."""

import subprocess
import sys
from functools import cache

import numpy as np
import pytest
import torch

import hirom_torch as hr
from hirom_torch.decoding import RULES
from hirom_torch.hierarchy import paths
from hirom_torch.hierarchy.passes import graph_of

from .. import oracles, pretend_device

MOST_OPERATIONS = {"hirom": 40, "non_empty": 40, "one_path": 80, "leaf": 80, "path": 80, "top_down": 80, "complete": 80}


@cache
def ontology(shape):
    """As large and as deep as FunCat's tree and the Gene Ontology's DAG, or a chain."""
    if shape == "chain":
        return hr.Hierarchy.from_edges((i, i + 1) for i in range(499))

    rng = np.random.default_rng(0)
    size, depth = (499, 6) if shape == "tree" else (4_125, 14)
    levels = np.array_split(np.arange(size), depth)
    edges = [(None, label) for label in levels[0]]
    for above, level in zip(levels, levels[1:]):
        edges += [(rng.choice(above), label) for label in level]
        edges += [(rng.choice(level[0]), label) for label in level if shape != "tree" and rng.random() < 0.3]

    h = hr.Hierarchy.from_edges(edges)
    h = h.replace(row_terminals=h.names[::7])
    return oracles.randomly_conditioned(rng, h) if shape == "dag" else h


def random_probs(h, rows=16):
    return torch.rand(rows, len(h), generator=torch.Generator().manual_seed(0)) ** (1 / max(h.depth, 3))


def counted(decode, probs, device):
    """The second call, since the first sends the hierarchy and the prices."""
    there = probs.to(device)
    decode(there)
    with pretend_device.counting() as counts:
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("error")
        try:
            pred = decode(there)
        finally:
            if device.type == "cuda":
                torch.cuda.set_sync_debug_mode("default")

    assert torch.equal(pred.cpu(), decode(probs)) and pred.cpu().any()
    assert counts.waits == counts.uploads == []
    assert counts.operations or device.type != pretend_device.NAME
    return len(counts.operations)


@pytest.mark.parametrize("shape", ["tree", "dag", "chain"])
@pytest.mark.parametrize("rule", MOST_OPERATIONS)
def test_a_rule_keeps_to_its_count_whatever_the_depth(rule, shape, device):
    h = ontology(shape)
    assert counted(lambda probs: hr.decode(probs, h, 5, rule=rule), random_probs(h), device) <= MOST_OPERATIONS[rule]


def test_cssa_within_a_budget_keeps_to_its_count(device):
    h = ontology("tree")
    assert counted(lambda probs: hr.decode(probs, h, 5, 10, "cssa"), random_probs(h), device) <= 200


@pytest.mark.parametrize("rule", ["non_empty", "one_path", "complete"])
def test_prices_by_label_are_sent_once(rule, device):
    h = ontology("tree")
    first, second, third = h.names[:3]
    priced = h.replace(confusion_costs={(first, second): 3})
    prices = {"miss_cost": {first: 9}, "costs": {third: 2}, "confusion_costs": {(second, third): 1}}

    counted(lambda probs: hr.decode(probs, priced, rule=rule), random_probs(h), device)
    counted(lambda probs: hr.decode(probs, priced, rule=rule, **prices), random_probs(h), device)


def test_the_pretend_device_counts_operations_and_blocking_uploads(device):
    if device.type != pretend_device.NAME:
        pytest.skip("needs --device pretend")

    values = torch.ones(4, device=device)
    with pretend_device.counting() as counts:
        (values[1:] + 1).view(3, 1).sum()
    assert [len(own) for own in counts] == [2, 0, 0]

    with pretend_device.counting() as counts:
        torch.ones(4).to(device, non_blocking=True)
        torch.ones(4).to(device)
        values.copy_(torch.ones(4))
        values[torch.tensor([1, 2])]
    assert len(counts.uploads) == 3


@pytest.mark.parametrize("shape", ["tree", "dag", "product"])
@pytest.mark.parametrize("rule", MOST_OPERATIONS)
def test_a_rule_runs_where_there_are_no_values(rule, shape):
    h = ontology(shape)
    assert hr.decode(torch.empty(3, len(h), device="meta"), h, 5, rule=rule).shape == (3, len(h))


@pytest.mark.parametrize("dag", [False, True])
def test_jumps_agree_with_the_definitions_and_so_do_their_gradients(dag, monkeypatch):
    monkeypatch.setattr(paths, "prefers_jumps", lambda values: True)
    for rng, h in oracles.cases(30, dag, most=40):
        graph = graph_of(h, torch.device("cpu"))
        lineages = torch.from_numpy(oracles.lineages(h)[:-1])
        values = torch.tensor(rng.normal(size=(2, 3, len(h))), requires_grad=True)
        each = values[..., None, :]

        for found, expected in [
            (graph.accumulate(values, torch.add), each.where(lineages, 0).sum(-1)),
            (graph.accumulate(values, torch.mul), each.where(lineages, 1).prod(-1)),
            (graph.accumulate(values, torch.minimum), each.where(lineages, 9).amin(-1)),
            (graph.sum_below(values), each.where(lineages.T, 0).sum(-1)),
            (graph.max_below(values), each.where(lineages.T, -9).amax(-1)),
        ]:
            torch.testing.assert_close(found, expected)
            torch.testing.assert_close(*(torch.autograd.grad(own.square().sum(), values) for own in (found, expected)))


def test_rounding_never_lifts_a_marginal_above_its_parents(backend):
    h = ontology("chain")
    probs = 1 - torch.rand(8, len(h)) * 0.01 * (torch.rand(8, len(h)) < 0.5)
    assert (hr.marginals(probs.to(backend), h).diff() <= 0).all()


def test_a_device_goes_by_layers_where_the_jumps_would_not_fit(backend, monkeypatch):
    monkeypatch.setattr(paths, "MOST_JUMPS", 10)
    h = hr.Hierarchy.from_edges((i, i + 1) for i in range(20))
    probs = random_probs(h)

    assert not hasattr(graph_of(h, backend).lineages, "jumps")
    torch.testing.assert_close(hr.marginals(probs.to(backend), h).cpu(), probs.cumprod(1))


@pytest.mark.filterwarnings("ignore::hirom_torch.InputWarning")
@pytest.mark.parametrize("rule", RULES)
def test_every_rule_compiles_as_one_graph(rule):
    rng = np.random.default_rng(3)
    tree, dag = (oracles.random_hierarchy(rng, 12, dag) for dag in (False, True))
    tree = tree.replace(row_terminals=tree.names[:2])
    dag = oracles.randomly_conditioned(rng, dag).replace(confusion_costs={dag.names[:2]: 0.5})

    def decode(probs):
        by_label = torch.linspace(1, 9, 12)
        found = [hr.decode(probs, tree, 3, rule=rule), hr.decode(probs, tree, by_label, 4, rule)]
        return found if rule == "h_loss" else [*found, hr.decode(probs, dag, 3, rule=rule)]

    torch.compiler.reset()
    probs = random_probs(tree)
    compiled = torch.compile(decode, fullgraph=True, backend="aot_eager")
    with pytest.raises(RuntimeError, match=r"probs must lie in \[0, 1\]"):
        compiled(probs * torch.nan)
    assert all(map(torch.equal, compiled(probs), decode(probs)))


class Deciding(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model.decode(self.model(x))


@pytest.mark.parametrize("dag, exclusive, rule", [(0, 1, "one_path"), (1, 1, "one_path"), (1, 0, "complete")])
@pytest.mark.parametrize("is_priced", [False, True])
def test_a_models_decode_exports_and_compiles_for_any_number_of_rows(dag, exclusive, rule, is_priced):
    h = oracles.random_hierarchy(np.random.default_rng(3), 12, dag)
    model = hr.HierarchicalClassifier(torch.nn.Linear(4, 8), h, exclusive=exclusive, miss_cost=3).eval()
    model.rule = rule
    if is_priced:
        model.miss_cost = {h.names[-1]: 30}

    torch.compiler.reset()
    whole, x = Deciding(model), 9 * torch.randn(20, 4)
    exported = torch.export.export(whole, (x[:3],), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}]).module()
    compiled = torch.compile(whole, fullgraph=True, backend="eager")
    assert torch.equal(exported(x), whole(x)) and torch.equal(compiled(x), whole(x))


def test_a_search_is_refused_by_export_with_the_way_out():
    h = hr.Hierarchy.from_edges(oracles.PETS)
    with pytest.raises(hr.InputError, match="no max_labels"):
        torch.export.export(hr.Decoder(h, max_labels=2), (torch.rand(3, len(h)),))


@pytest.mark.parametrize("shape", ["tree", "dag", "product"])
def test_the_default_rule_replays_in_a_cuda_graph(shape, device):
    if device.type != "cuda":
        pytest.skip("needs --device cuda")

    h = ontology(shape)
    probs = random_probs(h, rows=600)
    held = torch.zeros_like(probs, device=device)
    hr.decode(held, h, 5)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        pred = hr.decode(held, h, 5)

    held.copy_(probs)
    graph.replay()
    assert torch.equal(pred.cpu(), hr.decode(probs, h, 5))


@pytest.mark.parametrize("rule", ["hirom", "leaf"])
def test_a_gpu_asserts_that_probabilities_are_in_range(rule, device):
    """In another process, since a failed assertion ends all work on the device."""
    if device.type != "cuda":
        pytest.skip("needs --device cuda")

    probs = "torch.tensor([0.5, torch.nan], device='cuda')"
    script = f"import torch, hirom_torch as hr; hr.decode({probs}, hr.Hierarchy(['a', 'b']), rule={rule!r}).cpu()"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode and "probs must lie in [0, 1]" in done.stderr
