"""The shared head as kernels, which go through one row's candidates at a time, within the processor's cache.

They give what the tensor operations of `features` and `head` do, which serve training and the export.
"""

import math

import numpy as np

from ..._util.jit import helper, kernel, vectorised
from ...hierarchy import Structure
from ..nodes import SATURATION

NEVER = -1e4  # a logit whose probability is 0, and with which arithmetic stays finite
SERIAL_PRODUCTS = 1 << 18  # for a larger matrix product, OpenBLAS would start threads of its own


@vectorised
def member_outputs(
    values: np.ndarray,
    nodes: np.ndarray,
    parent: np.ndarray,
    node_features: np.ndarray,
    is_terminal: np.ndarray,
    levels: int,
    weights: np.ndarray,
    output_weight: np.ndarray,
    out: np.ndarray,
) -> None:
    """Into `out`, of shape (rows, members, slots). `nodes` may have one row for all.

    `weights` has a row for each feature, and a column for each hidden unit, for each member, and for inner labels.
    """
    members, units = output_weight.shape
    index_of = np.empty(len(parent), np.int64)
    above = np.empty(values.shape[2], np.int64)
    features = np.empty((values.shape[2], len(weights)), np.float32)
    step = SERIAL_PRODUCTS // weights.size + 1
    sums = np.empty((step, weights.shape[1]), np.float32)

    for row in range(len(out)):
        own = nodes[row % len(nodes)]
        size = _note_indices(own, index_of)
        for index in range(size):
            above[index] = index_of[parent[own[index]]]
        _fill_features(values[row], own, above[:size], node_features, is_terminal, levels, features)

        for first in range(0, size, step):
            count = min(step, size - first)
            np.dot(features[first : first + count], weights, sums[:count])
            for done in range(count):
                weighed = sums[done]
                for member in range(members):
                    logit = weighed[members * units + member]
                    for unit in range(units):
                        hidden = weighed[np.uint64(member * units + unit)]
                        logit += output_weight[member, unit] * max(hidden, np.float32(0))
                    out[row, member, first + done] = logit if is_terminal[own[first + done]] else weighed[-1]


@helper
def _note_indices(nodes: np.ndarray, index_of: np.ndarray) -> int:
    """Returns the number of slots that are used, which is also the slot of the root."""
    size = 0
    while size < len(nodes) and nodes[size] < len(index_of) - 1:
        index_of[nodes[size]] = size
        size += 1

    index_of[-1] = size
    return size


@helper
def _fill_features(
    values: np.ndarray,
    nodes: np.ndarray,
    above: np.ndarray,
    node_features: np.ndarray,
    is_terminal: np.ndarray,
    levels: int,
    features: np.ndarray,
) -> None:
    sources = len(values) - 1
    size = len(above)
    best_child = np.empty(size + 1, np.float32)
    flattened = np.empty(size + 1, np.float32)
    flattened[size] = 0

    for source in range(sources):
        own = values[source]
        best = np.float32(own[0] * is_terminal[nodes[0]])
        best_child[size] = 0
        for index in range(size):  # parents come first
            best = max(best, np.float32(own[index] * is_terminal[nodes[index]]))
            best_child[index] = 0
            best_child[above[index]] = max(best_child[above[index]], own[index])
            flattened[index] = math.log(np.float32(SATURATION * own[index] + 1)) if own[index] > 0 else 0

        for index in range(size):
            ancestor = above[index]
            ancestors = flattened[ancestor]
            for _ in range(levels - 1):
                ancestor = above[ancestor] if ancestor < size else ancestor
                ancestors += flattened[ancestor]

            features[index, source] = own[index]
            features[index, sources + source] = flattened[index]
            features[index, 2 * sources + source] = own[index] - best
            features[index, 3 * sources + source] = own[index] - best_child[above[index]]
            features[index, 4 * sources + source] = flattened[above[index]]
            features[index, 5 * sources + source] = ancestors * node_features[-1, nodes[index]]

    for index in range(size):
        features[index, 6 * sources] = values[-1, index]
        features[index, 6 * sources + 1] = values[-1, above[index]] if above[index] < size else 0
        features[index, 6 * sources + 2] = values[-1, index] > 0
        for feature in range(len(node_features) - 1):
            features[index, 6 * sources + 3 + feature] = node_features[feature, nodes[index]]


@kernel
def probabilities(
    outputs: np.ndarray,
    nodes: np.ndarray,
    label_of: np.ndarray,
    is_terminal: np.ndarray,
    graph: Structure,
    is_exclusive: bool,
    empty_logit: float,
    inner_trust: float,
    lifts: bool,
    marginals: np.ndarray,
    specific: np.ndarray,
) -> None:
    """From calibrated outputs into the `marginals` and the `specific` of the labels, which stand before the stops."""
    index_of = np.empty(len(label_of), np.int64)
    chained = np.empty(outputs.shape[1] + 1)  # the rates of the terminals below a label by main edges,
    others = np.empty(outputs.shape[1])  # and by the other edges of a DAG
    largest = np.empty(outputs.shape[1])  # the probability of the likeliest terminal below it

    for row in range(len(outputs)):
        own = nodes[row % len(nodes)]
        size = _note_indices(own, index_of)
        logits = outputs[row]

        top = empty_logit
        for index in range(size):
            top = max(top, logits[index]) if is_terminal[own[index]] else top

        total = 0.0
        for index in range(size):
            logit = float(logits[index]) if is_terminal[own[index]] else -np.inf
            chained[index] = (
                math.exp(logit - top) if is_exclusive else logit if logit > 30 else math.log1p(math.exp(logit))
            )
            others[index] = largest[index] = 0
            total += chained[index]

        everything = (
            total + math.exp(empty_logit - top) if is_exclusive else math.exp(empty_logit - total) - math.expm1(-total)
        )
        factor = 1 / max(everything, 1e-30)

        for index in range(size - 1, -1, -1):
            label = label_of[own[index]]
            rate = chained[index]
            if is_terminal[own[index]]:
                specific[row, index_of[label]] = factor * (rate if is_exclusive else -math.expm1(-rate))
                largest[index_of[label]] = specific[row, index_of[label]]  # a stop comes before all below its label
            if label != own[index]:
                chained[index_of[label]] += rate
                continue

            chained[index_of[graph.main_parent[label]]] += rate
            for edge in range(graph.extra_start[label], graph.extra_start[label + 1]):
                others[index_of[graph.extras[edge]]] += rate
            for edge in range(graph.parent_start[label], graph.parent_start[label + 1]):
                parent = index_of[graph.parents[edge]]
                largest[parent] = max(largest[parent], largest[index])

        for index in range(size):
            label = own[index]
            if label_of[label] != label:
                break

            rate = chained[index] + others[index]
            marginal = factor * (rate if is_exclusive else -math.expm1(-rate))
            if not (is_exclusive or is_terminal[label]):
                logit = inner_trust * math.log(max(marginal, 1e-12) / max(1 - marginal, 1e-4)) + logits[index]
                marginal = (logit > NEVER / 2) / (1 + math.exp(-max(logit, -40.0)))

            marginal = min(max(marginal, largest[index]) if lifts else marginal, 1.0)
            for edge in range(graph.parent_start[label], graph.parent_start[label + 1]):
                marginal = min(marginal, marginals[row, index_of[graph.parents[edge]]])
            marginals[row, index] = marginal
