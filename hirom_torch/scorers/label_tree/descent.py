"""Best-first descent of a label tree. Marginals never rise downwards, so it is exact.

Nodes are labels and hidden groups, numbered so that siblings stand together. Node -1 is the root, whose entry is
the last of each array that has one for it.
"""

import heapq
import math
from typing import Any, NamedTuple

import numpy as np

from ..._util.jit import helper, kernel
from ...hierarchy import Structure
from ...inputs.weighting import Packed
from ..nodes import SATURATION
from ..sparse_weights import Weights

SHORT_LIST = 1_024  # a feature with fewer weights adds them all at once, which is quicker than searching them


class Tree(NamedTuple):
    """`TreeHead` explains the fields. The children of a node start at `child_start[node + 1]`."""

    parent: np.ndarray
    child_start: np.ndarray
    label_of_node: np.ndarray
    node_of_label: np.ndarray
    level: np.ndarray
    traits: np.ndarray
    weight: np.ndarray
    can_end: np.ndarray  # the labels that count among the likeliest


class _Row(NamedTuple):
    """One row's state. A node's `chain` is the product of the probabilities down to it, once its parent is open.

    `resting` keeps for all rows the probability of a node whose score is its bias alone, as most nodes' is.
    """

    number: int
    features: np.ndarray
    values: np.ndarray
    scores: np.ndarray
    resting: np.ndarray
    chain: np.ndarray
    opened_in: np.ndarray
    stack: np.ndarray


@kernel
def descend_rows(bags: Packed, weights: Weights, tree: Tree, graph: Structure, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Lists at least the `k` likeliest most specific labels.

    Returns how many each row has, and a line (label, marginal, specific) for each.
    """
    nodes = len(tree.parent)
    scores = np.zeros(nodes, np.float32)
    resting = np.zeros(nodes, np.float32)
    chain = np.empty(nodes + 1)
    chain[-1] = 1
    opened_in = np.zeros(nodes + 1, np.int32)
    stack = np.empty(tree.level[-1] + 2, np.int64)

    sizes = np.zeros(len(bags.starts) - 1, np.int64)
    lines = [(0.0, 0.0, 0.0)][:0]
    for number in range(len(sizes)):
        own = slice(bags.starts[number], bags.starts[number + 1])
        row = _Row(number + 1, bags.features[own], bags.values[own], scores, resting, chain, opened_in, stack)
        touched = _add_short_lists(row, weights, np.float32(1))

        before = len(lines)
        _descend(row, weights, tree, graph, k, lines)
        sizes[number] = len(lines) - before

        if 16 * touched > nodes:
            scores.fill(0)
        else:
            _add_short_lists(row, weights, np.float32(0))

    table = np.empty((len(lines), 3), np.float32)  # exact for every label's number, which is below 2 ** 24
    for index in range(len(lines)):
        table[index, 0], table[index, 1], table[index, 2] = lines[index]
    return sizes, table


@kernel
def score_families(
    bags: Packed, weights: Weights, rows: np.ndarray, firsts: np.ndarray, sizes: np.ndarray
) -> np.ndarray:
    """The scores of some families of siblings, each in one row, one after another."""
    scores = np.zeros(sizes.sum(), np.float32)
    done = 0
    for row, first, size in zip(rows, firsts, sizes):
        own = slice(bags.starts[row], bags.starts[row + 1])
        _add_scores(bags.features[own], bags.values[own], weights, 0, first, scores[done : done + size])
        done += size
    return scores


@helper
def _descend(row: _Row, weights: Weights, tree: Tree, graph: Structure, k: int, candidates: list[Any]) -> None:
    waiting = [(-1.0, -1)]
    is_dag = len(graph.conditioning_parent) > 0
    best = [-1.0] * k + [np.inf]  # a heap of the k highest probabilities so far
    while waiting and -waiting[0][0] > best[0]:
        _, node = heapq.heappop(waiting)
        label = tree.label_of_node[node]
        if label >= 0:
            marginal = _marginal(label, row, weights, tree, graph) if is_dag else row.chain[node]
            specific = _specific(label, marginal, row, weights, tree, graph)
            candidates.append((float(label), marginal, specific))
            heapq.heappushpop(best, specific if tree.can_end[label] else -1.0)

        if tree.child_start[node + 1] < tree.child_start[node + 2]:
            _open(node, row, weights, tree)
        for child in range(tree.child_start[node + 1], tree.child_start[node + 2]):
            marginal = row.chain[child]
            if marginal <= best[0]:
                continue

            if is_dag or tree.child_start[child + 1] < tree.child_start[child + 2]:
                heapq.heappush(waiting, (-marginal, child))
            elif tree.label_of_node[child] >= 0:  # a leaf need not wait, and raises the bar for all that follow
                candidates.append((float(tree.label_of_node[child]), marginal, marginal))
                heapq.heappushpop(best, marginal)


@helper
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


@helper
def _marginal(label: int, row: _Row, weights: Weights, tree: Tree, graph: Structure) -> float:
    """On a DAG, no label is likelier than any of its ancestors."""
    marginal = _chain(tree.node_of_label[label], row, weights, tree)
    above = np.int64(label) if len(graph.conditioning_parent) else -1
    while above >= 0:
        marginal = min(marginal, _chain(tree.node_of_label[above], row, weights, tree))
        for index in range(graph.extra_start[above], graph.extra_start[above + 1]):
            marginal = min(marginal, _chain(tree.node_of_label[graph.extras[index]], row, weights, tree))
        above = graph.main_parent[above]

    return marginal


@helper
def _chain(node: int, row: _Row, weights: Weights, tree: Tree) -> float:
    """Opens whatever above the node is still closed."""
    closed = 0
    above = tree.parent[node]
    while row.opened_in[above] != row.number:
        row.stack[closed] = above
        closed += 1
        above = tree.parent[above]

    for index in range(closed - 1, -1, -1):
        _open(row.stack[index], row, weights, tree)
    return row.chain[node]


@helper
def _open(node: int, row: _Row, weights: Weights, tree: Tree) -> None:
    """Score the node's children. Their logits are as in `TreeHead`."""
    if row.opened_in[node] == row.number:
        return
    row.opened_in[node] = row.number

    first = tree.child_start[node + 1]
    last = tree.child_start[node + 2]
    scores = np.empty(last - first, np.float32)
    for index in range(last - first):
        scores[index] = row.scores[first + index]
    _add_scores(row.features, row.values, weights, SHORT_LIST, first, scores)

    weight = tree.weight[tree.level[first]]
    for index, score in enumerate(scores):
        child = first + index
        is_resting = score == weights.bias[child]
        probability = row.resting[child] * is_resting
        if not probability:
            saturated = math.log(1 + SATURATION * score) if score > 0 else 0.0
            logit = 0.0
            for trait in range(tree.traits.shape[1]):
                of_score = weight[0, trait] + weight[1, trait] * score + weight[2, trait] * saturated
                logit += tree.traits[child, trait] * of_score
            probability = np.float32(1 / (1 + math.exp(-logit)))

        row.resting[child] = probability if is_resting else row.resting[child]
        row.chain[child] = row.chain[node] * probability


@helper
def _add_scores(
    features: np.ndarray, values: np.ndarray, weights: Weights, short: int, first: int, scores: np.ndarray
) -> None:
    """To the nodes from `first` on, from the features whose lists of weights are longer than `short`."""
    for index in range(len(scores)):
        scores[index] += weights.bias[first + index]

    for feature, value in zip(features, values):
        end = np.uint32(weights.starts[feature + 1])
        entry = np.uint32(weights.starts[feature])
        left = np.uint32(end - entry)
        if left <= short:
            continue

        while left > 0:  # a binary search, without a branch that the processor could not foresee
            half = np.uint32(left >> 1)
            is_before = np.uint32(weights.columns[np.uint32(entry + half)] < first)
            entry = np.uint32(entry + is_before * (left - half))
            left = half

        while entry < end and 0 <= weights.columns[entry] - first < len(scores):
            scores[np.uint32(weights.columns[entry] - first)] += value * weights.values[entry]
            entry = np.uint32(entry + 1)


@helper
def _add_short_lists(row: _Row, weights: Weights, factor: float) -> int:
    """To the row's scores, which a `factor` of 0 clears instead. Returns the number of those weights."""
    (starts, nodes, values, _), scores, touched = weights, row.scores, 0
    for feature, value in zip(row.features, row.values):
        first, last = np.uint32(starts[feature]), np.uint32(starts[feature + 1])
        for entry in range(first, last if last - first <= SHORT_LIST else first):
            scores[np.uint32(nodes[entry])] = factor * (scores[np.uint32(nodes[entry])] + value * values[entry])
            touched += 1
    return touched
