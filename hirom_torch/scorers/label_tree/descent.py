"""Best-first descent of a label tree. Marginals never rise downwards, so it is exact.

Nodes are labels and hidden groups, numbered so that siblings stand together. Node -1 is the root, whose entry is
the last of each array that has one for it.
"""

import heapq
from typing import NamedTuple

import numpy as np

from ..._util.jit import inlined, kernel
from ...hierarchy import Structure
from ..nodes import SATURATION

SHORT_LIST = 1_024  # a feature with fewer weights adds them all at once, which is quicker than searching them


class Weights(NamedTuple):
    """The nodes' linear scores: for each feature, its nodes in rising order and their weights."""

    starts: np.ndarray
    nodes: np.ndarray
    values: np.ndarray
    bias: np.ndarray


class Tree(NamedTuple):
    """`TreeHead` explains the fields. The children of a node start at `child_start[node + 1]`."""

    parent: np.ndarray
    child_start: np.ndarray
    label_of_node: np.ndarray
    node_of_label: np.ndarray
    level: np.ndarray
    traits: np.ndarray
    weight: np.ndarray


class _Row(NamedTuple):
    """One row's state. A node's `chain` is the product of the probabilities down to it, once its parent is open."""

    number: int
    features: np.ndarray
    values: np.ndarray
    scores: np.ndarray
    chain: np.ndarray
    opened_in: np.ndarray
    stack: np.ndarray


@kernel
def descend_rows(
    bounds: np.ndarray,
    features: np.ndarray,
    values: np.ndarray,
    weights: Weights,
    tree: Tree,
    graph: Structure,
    k: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Lists at least the `k` likeliest most specific labels.

    Returns how many each row has, and a line (label, marginal, specific) for each.
    """
    nodes = len(tree.parent)
    scores = np.zeros(nodes, np.float32)
    chain = np.empty(nodes + 1)
    chain[-1] = 1
    opened_in = np.zeros(nodes + 1, np.int32)
    stack = np.empty(tree.level[-1] + 2, np.int64)

    sizes = np.zeros(len(bounds) - 1, np.int64)
    lines = [(0.0, 0.0, 0.0)][:0]
    for number in range(len(sizes)):
        own = slice(bounds[number], bounds[number + 1])
        long_features, long_values = _add_short_lists(features[own], values[own], weights, scores)
        row = _Row(number + 1, long_features, long_values, scores, chain, opened_in, stack)

        listed = _descend(row, weights, tree, graph, k)
        listed.sort()
        lines.extend(listed)
        sizes[number] = len(listed)
        _clear(features[own], weights, scores)

    table = np.empty((len(lines), 3), np.float32)  # exact for every label's number, which is below 2 ** 24
    for place, line in enumerate(lines):
        table[place] = line
    return sizes, table


@kernel
def score_families(
    bounds: np.ndarray,
    features: np.ndarray,
    values: np.ndarray,
    weights: Weights,
    family_rows: np.ndarray,
    first_children: np.ndarray,
    family_starts: np.ndarray,
) -> np.ndarray:
    """The scores of some families of siblings, each in one row, one after another."""
    scores = np.zeros(family_starts[-1], np.float32)
    for family, row in enumerate(family_rows):
        own = slice(bounds[row], bounds[row + 1])
        siblings = scores[family_starts[family] : family_starts[family + 1]]
        _add_scores(features[own], values[own], weights, first_children[family], siblings)
    return scores


@kernel
def _descend(row: _Row, weights: Weights, tree: Tree, graph: Structure, k: int) -> list[tuple[float, float, float]]:
    listed = [(0.0, 0.0, 0.0)][:0]
    waiting = [(-1.0, -1)]
    is_dag = len(graph.conditioning_parent) > 0
    best = [-1.0] * k + [np.inf]  # a heap of the k highest probabilities so far
    while waiting and -waiting[0][0] > best[0]:
        _, node = heapq.heappop(waiting)
        label = tree.label_of_node[node]
        if label >= 0:
            marginal = _marginal(label, row, weights, tree, graph) if is_dag else row.chain[node]
            specific = _specific(label, marginal, row, weights, tree, graph)
            listed.append((float(label), marginal, specific))
            heapq.heappushpop(best, specific)

        if tree.child_start[node + 1] < tree.child_start[node + 2]:
            _open(node, row, weights, tree)
        for child in range(tree.child_start[node + 1], tree.child_start[node + 2]):
            if row.chain[child] > best[0]:
                heapq.heappush(waiting, (-row.chain[child], child))

    return listed


@inlined
def _specific(label: int, marginal: float, row: _Row, weights: Weights, tree: Tree, graph: Structure) -> float:
    """As `LabelGraph.specific`."""
    specific = marginal
    for edge in range(graph.child_start[label], graph.child_start[label + 1]):
        child = graph.children[edge]
        node = tree.node_of_label[child]
        is_ready = row.opened_in[tree.parent[node]] == row.number and not len(graph.conditioning_parent)
        child_marginal = row.chain[node] if is_ready else _marginal(child, row, weights, tree, graph)
        specific -= child_marginal * specific / max(marginal, 1e-300)

    return max(specific, 0.0)


@kernel
def _marginal(label: int, row: _Row, weights: Weights, tree: Tree, graph: Structure) -> float:
    """On a DAG, no label is likelier than any of its ancestors."""
    marginal = _chain(tree.node_of_label[label], row, weights, tree)
    above = np.int64(label) if len(graph.conditioning_parent) else -1
    while above >= 0:
        marginal = min(marginal, _chain(tree.node_of_label[above], row, weights, tree))
        for place in range(graph.extra_start[above], graph.extra_start[above + 1]):
            marginal = min(marginal, _chain(tree.node_of_label[graph.extras[place]], row, weights, tree))
        above = graph.main_parent[above]

    return marginal


@inlined
def _chain(node: int, row: _Row, weights: Weights, tree: Tree) -> float:
    """Opens whatever above the node is still closed."""
    closed = 0
    above = tree.parent[node]
    while row.opened_in[above] != row.number:
        row.stack[closed] = above
        closed += 1
        above = tree.parent[above]

    for place in range(closed - 1, -1, -1):
        _open(row.stack[place], row, weights, tree)
    return row.chain[node]


@kernel
def _open(node: int, row: _Row, weights: Weights, tree: Tree) -> None:
    """Score the node's children. Their logits are as in `TreeHead`."""
    if row.opened_in[node] == row.number:
        return
    row.opened_in[node] = row.number

    first = tree.child_start[node + 1]
    last = tree.child_start[node + 2]
    scores = row.scores[first:last].copy()
    _add_scores(row.features, row.values, weights, first, scores)

    weight = tree.weight[tree.level[first]]
    for place, score in enumerate(scores):
        child = first + place
        saturated = np.log(1 + SATURATION * score) if score > 0 else 0.0
        logit = 0.0
        for trait in range(tree.traits.shape[1]):
            logit += tree.traits[child, trait] * (
                weight[0, trait] + weight[1, trait] * score + weight[2, trait] * saturated
            )
        row.chain[child] = row.chain[node] / (1 + np.exp(-logit))


@kernel
def _add_scores(features: np.ndarray, values: np.ndarray, weights: Weights, first: int, scores: np.ndarray) -> None:
    """To the nodes from `first` on."""
    scores += weights.bias[first : first + len(scores)]
    for feature, value in zip(features, values):
        end = np.uint32(weights.starts[feature + 1])
        entry = np.uint32(weights.starts[feature])
        left = np.uint32(end - entry)
        while left > 0:  # a binary search, without a branch that the processor could not foresee
            half = np.uint32(left >> 1)
            is_before = np.uint32(weights.nodes[np.uint32(entry + half)] < first)
            entry = np.uint32(entry + is_before * (left - half))
            left = half

        while entry < end and 0 <= weights.nodes[entry] - first < len(scores):
            scores[np.uint32(weights.nodes[entry] - first)] += value * weights.values[entry]
            entry = np.uint32(entry + 1)


@kernel
def _add_short_lists(
    features: np.ndarray, values: np.ndarray, weights: Weights, scores: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the other features and their values."""
    is_long = weights.starts[features + 1] - weights.starts[features] > SHORT_LIST
    for feature, value in zip(features[~is_long], values[~is_long]):
        for entry in range(np.uint32(weights.starts[feature]), np.uint32(weights.starts[feature + 1])):
            scores[np.uint32(weights.nodes[entry])] += value * weights.values[entry]

    return features[is_long], values[is_long]


@kernel
def _clear(features: np.ndarray, weights: Weights, scores: np.ndarray) -> None:
    sizes = weights.starts[features + 1] - weights.starts[features]
    if 16 * sizes[sizes <= SHORT_LIST].sum() > len(scores):
        scores[:] = 0
        return

    for feature in features[sizes <= SHORT_LIST]:
        for entry in range(np.uint32(weights.starts[feature]), np.uint32(weights.starts[feature + 1])):
            scores[np.uint32(weights.nodes[entry])] = 0
