"""Slow and obvious answers, written from the definitions. They read only a hierarchy's names and edges."""

import itertools

import networkx as nx
import numpy as np
import scipy.sparse
from scipy.optimize import LinearConstraint, milp

import hirom_torch as hr

PETS = [("animal", "bird"), ("animal", "dog"), ("pet", "dog"), ("dog", "beagle")]


def random_hierarchy(rng, size, dag):
    edges = [(None, f"n{i}") for i in rng.permutation(size)]
    for child in range(1, size):
        count = rng.choice([0, 1, 2, 3], p=[0.15, 0.35, 0.35, 0.15]) if dag else int(rng.random() > 0.15)
        edges += [(f"n{p}", f"n{child}") for p in rng.choice(child, min(count, child), replace=False)]
    return hr.Hierarchy.from_edges(edges)


def cases(count, dag, most=9):
    for seed in range(count):
        rng = np.random.default_rng(seed)
        yield rng, random_hierarchy(rng, int(rng.integers(1, most + 1)), dag)


def graph(h):
    column = {name: i for i, name in enumerate(h.names)}
    result = nx.DiGraph((column[parent], column[child]) for parent, child in h.edges)
    result.add_nodes_from(range(len(h)))
    return result


def is_closed(sets, h):
    edges = np.array(graph(h).edges, dtype=int).reshape(-1, 2)
    sets = np.asarray(sets)
    return not (sets[..., edges[:, 1]] & ~sets[..., edges[:, 0]]).any()


def closed_sets(h):
    sets = np.array(list(itertools.product([False, True], repeat=len(h))))
    for parent, child in graph(h).edges:
        sets = sets[sets[:, parent] | ~sets[:, child]]
    return sets


def eligible(sets, h):
    g = graph(h)
    return np.stack([sets[..., list(g.predecessors(i))].all(-1) for i in range(len(h))], -1)


def distribution(q, h):
    """Every closed set, and its probability."""
    sets = closed_sets(h)
    return sets, np.where(eligible(sets, h), np.where(sets, q, 1 - q), 1).prod(1)


def costs(h):
    g = graph(h)
    g.add_edges_from([("root", i) for i in g if not g.in_degree(i)])
    cost = {"root": 1.0}
    for node in list(nx.topological_sort(g))[1:]:
        cost[node] = sum(cost[parent] / g.out_degree(parent) for parent in g.predecessors(node))
    return np.array([cost[i] for i in range(len(h))])


def expected_losses(q, h, miss_cost, label_costs=None, first_mistakes_only=False):
    """Every closed set, and its mean loss over all the truths that could occur."""
    sets, chance = distribution(q, h)
    pred, truth = sets[:, None], sets[None]
    cells = (truth & ~pred) * (2 * miss_cost / (1 + miss_cost)) + (pred & ~truth) * (2 / (1 + miss_cost))
    if first_mistakes_only:
        cells = cells * eligible(pred & truth, h)
    return sets, cells @ (costs(h) if label_costs is None else label_costs) @ chance


def expected_f1(q, h):
    sets, chance = distribution(q, h)
    sizes = sets.sum(1)[:, None] + sets.sum(1)
    return sets, np.where(sizes == 0, 1, 2 * (sets * 1 @ sets.T) / np.maximum(sizes, 1)) @ chance


def value_of(pred, sets, values):
    return values[(sets == np.asarray(pred)).all(1)].item()


def cssa_order(scores, h):
    g, groups, order = graph(h), [frozenset([i]) for i in range(len(h))], []

    def mean(group):
        return np.mean(scores[list(group)])

    while groups:
        best = max(groups, key=mean)
        quotient = nx.quotient_graph(g.subgraph(frozenset().union(*groups)), groups)
        parents = list(quotient.predecessors(best))
        if parents:
            quotient.add_edge(best, min(parents, key=mean))
            groups = [frozenset().union(*part) for part in nx.strongly_connected_components(quotient)]
        else:
            groups.remove(best)
            order += sorted(best)
    return order


def integer_program(gains, h, budget=None):
    edges = np.array(graph(h).edges)
    rows = np.repeat(np.arange(len(edges)), 2)
    closure = scipy.sparse.csr_array((np.tile([-1, 1], len(edges)), (rows, edges.ravel())), (len(edges), len(h)))
    constraints = [LinearConstraint(closure, ub=0), LinearConstraint(np.ones(len(h)), ub=budget or len(h))]
    result = milp(-gains * 1e6, constraints=constraints, integrality=1, bounds=(0, 1), options={"mip_rel_gap": 0})
    return result.x > 0.5


def randomly_conditioned(rng, h):
    choices = {name: h.parents(name) for name in h.names if len(h.parents(name)) > 1}
    return hr.Hierarchy(h.names, h.edges, conditioning={name: str(rng.choice(of)) for name, of in choices.items()})


def chain_distribution(q, h):
    """Every set that holds its labels' conditioning parents, and its probability."""
    column = {name: i for i, name in enumerate(h.names)}
    given = {child: parent for parent, child in h.edges} | (h.conditioning or {})
    sets = np.array(list(itertools.product([False, True], repeat=len(h))))

    chance = np.ones(len(sets))
    for name, i in column.items():
        rate = q[i] * (sets[:, column[given[name]]] if name in given else 1)
        chance *= np.where(sets[:, i], rate, 1 - rate)
    return sets, chance


def capped(values, h):
    g = graph(h)
    return np.array([min(values[a] for a in {i, *nx.ancestors(g, i)}) for i in range(len(h))])


def conditioned_marginals(q, h):
    sets, chance = chain_distribution(q, h)
    return capped(chance @ sets, h)


def lineages(h):
    """The set of each label with its ancestors, and last the empty set."""
    g = graph(h)
    sets = np.zeros((len(h) + 1, len(h)), bool)
    for i in range(len(h)):
        sets[i, [i, *nx.ancestors(g, i)]] = True
    return sets


def softmax_over_terminals(scores, can_end, h):
    """The probability of each of `lineages`: its labels' scores added up, among those at which a path can end."""
    weights = np.exp(lineages(h) @ scores) * can_end
    return weights / weights.sum()
