"""The shared head as kernels, which go through one row's candidates at a time, within the processor's cache.

They give what the tensor operations of `features` and `head` do, which serve training and the export.
"""

import math

import numpy as np

from ..._util.jit import helper, kernel, vectorised
from ...hierarchy import Structure
from ..nodes import SATURATION

NEVER = -1e4  # a logit whose probability is 0, and with which arithmetic stays finite
NO_CANDIDATE = NEVER / 20  # calibration leaves its output below this
MOST_SHARE = 0.9  # of one path, that the tail takes
SLOTS_AT_ONCE = 448  # whose features stay in the first cache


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
    room: np.ndarray,
    out: np.ndarray,
) -> None:
    """Into `out`, of shape (rows, members, slots). `nodes` may have one row for all.

    `weights` has a column for each feature, and a row for each hidden unit, for each member, and for inner labels.
    `room` has lines longer than the slots. The work is twice as fast if they start where the processor's cache's do.
    """
    members, width = len(output_weight), weights.shape[1]
    features, logits, pair = room[:width], room[width : width + members + 1], room[-2:]
    index_of = np.empty(len(parent), np.int64)
    above = np.empty(values.shape[2], np.uint32)
    ends, shares = np.empty(values.shape[2], np.float32), np.empty(values.shape[2], np.float32)

    for row in range(len(out)):
        if row < len(nodes):
            size = _note_indices(nodes[row], index_of)
            for index, node in enumerate(nodes[row, :size]):
                above[index], ends[index] = index_of[parent[node]], is_terminal[node]
                shares[index] = node_features[-1, node]
                for feature in range(1, len(node_features)):
                    features[width - feature, index] = node_features[-1 - feature, node]
            top = 0  # the labels before the first terminal need no hidden units
            while top < size and not ends[top]:
                top += 1
            top -= top % 16

        _fill_features(values[row], above[:size], ends, shares, levels, features)
        first = 0
        while first < size:
            last = top if first < top else min(first + SLOTS_AT_ONCE, size + -size % 16)
            lowest = (len(weights) - 2) * (first < top)
            _network(weights, lowest, output_weight, features, np.uint64(first), np.uint64(last), pair, logits)
            first = last

        for member in range(members):
            own, inner = logits[member], logits[members]
            for index in range(size):
                out[row, member, index] = own[index] if ends[index] else inner[index]


@helper
def _network(
    weights: np.ndarray,
    lowest: int,
    output_weight: np.ndarray,
    features: np.ndarray,
    first: int,
    last: int,
    pair: np.ndarray,
    logits: np.ndarray,
) -> None:
    """Two units by six features at a time, which for matrices this small is twice as fast as OpenBLAS."""
    zero, hidden = np.float32(0), output_weight.size
    for unit in range(len(weights) - 1, lowest, -2):
        for index in range(first, last):
            pair[0, index] = weights[unit, 0] * features[0, index]
            pair[1, index] = weights[unit - 1, 0] * features[0, index]
        for start in range(1, len(features), 6):
            ones, others = _six(weights[unit], start), _six(weights[unit - 1], start)
            for index in range(first, last):
                one, other = pair[0, index], pair[1, index]
                for step in range(6):
                    one += ones[step] * features[np.uint64(start + step), index]
                    other += others[step] * features[np.uint64(start + step), index]
                pair[0, index], pair[1, index] = one, other

        if unit >= hidden:
            for index in range(first, last):
                logits[unit - hidden, index], logits[unit - hidden - 1, index] = pair[0, index], pair[1, index]
        else:
            member, place = divmod(unit, output_weight.shape[1])
            one, other = output_weight[member, place], output_weight[member, place - 1]
            for index in range(first, last):
                logits[member, index] += one * max(pair[0, index], zero) + other * max(pair[1, index], zero)


@helper
def _six(values: np.ndarray, at: int) -> tuple[float, ...]:
    return values[at], values[at + 1], values[at + 2], values[at + 3], values[at + 4], values[at + 5]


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
    values: np.ndarray, above: np.ndarray, ends: np.ndarray, shares: np.ndarray, levels: int, features: np.ndarray
) -> None:
    sources, size, zero = len(values) - 1, len(above), np.float32(0)
    best_child, nearer = np.empty(size + 1, np.float32), np.empty(size + 1, np.float32)

    for source in range(sources):
        own = values[source]
        plain, flattened = features[source], features[sources + source]
        behind_best, behind_siblings = features[2 * sources + source], features[3 * sources + source]
        parent, ancestors = features[4 * sources + source], features[5 * sources + source]
        best = own[0] * ends[0]
        best_child[size] = flattened[size] = nearer[size] = 0
        for index in range(size):  # parents come first
            best = max(best, own[index] * ends[index])
            best_child[index] = 0
            best_child[above[index]] = max(best_child[above[index]], own[index])
            flattened[index] = math.log(np.float32(SATURATION) * own[index] + np.float32(1)) if own[index] > 0 else zero

        for index in range(size):
            behind_siblings[index] = own[index] - best_child[above[index]]
            parent[index] = ancestors[index] = flattened[above[index]]
        for _ in range(levels - 1):
            for index in range(size):
                nearer[index] = ancestors[index]
            for index in range(size):
                ancestors[index] = parent[index] + nearer[above[index]]
        for index in range(size):
            plain[index], behind_best[index] = own[index], own[index] - best
            ancestors[index] *= shares[index]

    rows = features[6 * sources]
    rows[size] = 0
    for index in range(size):
        rows[index], features[6 * sources + 2, index] = values[-1, index], values[-1, index] > 0
        features[6 * sources + 1, index] = rows[above[index]]


@kernel
def one_path(
    outputs: np.ndarray,
    nodes: np.ndarray,
    label_of: np.ndarray,
    is_terminal: np.ndarray,
    graph: Structure,
    empty_logit: float,
    tail: tuple[float, float, np.ndarray, np.ndarray],
    marginals: np.ndarray,
    specific: np.ndarray,
) -> np.ndarray:
    """A softmax, from calibrated outputs into the `marginals` and the `specific` of the labels.

    `tail` is as in `Tail.shared_out`: its two shares, and the rates of the rows that end at and below each label.
    Returns for each row the tail's share, and what it multiplies those rates by.
    """
    strength, of_blind, rates, rates_below = tail
    index_of = np.empty(len(label_of), np.int64)
    terminal = np.empty(outputs.shape[1], np.int64)
    ending, listed = np.empty(outputs.shape[1] + 1), np.empty(outputs.shape[1] + 1)
    shares = np.empty((2, len(outputs)), np.float32)

    for row in range(len(outputs)):
        own, logits = nodes[row % len(nodes)], outputs[row]
        if row < len(nodes):
            size = _note_indices(own, index_of)
            labels = _note_terminals(own[:size], label_of, is_terminal, index_of, terminal)

        top = empty_logit
        for index in range(labels):
            top = max(top, logits[terminal[index]]) if terminal[index] >= 0 else top

        total, outside = math.exp(empty_logit - top), 1.0
        for index in range(labels):
            logit = logits[terminal[index]] if terminal[index] >= 0 else NEVER
            ending[index] = math.exp(logit - top) if terminal[index] >= 0 and logit - top > -100 else 0
            listed[index] = rates[own[index]] if len(rates) and logit >= NO_CANDIDATE else 0
            total += ending[index]
            outside -= listed[index]

        outside = max(outside, 1e-12)
        share = min(of_blind + strength * (1 - 1 / total), MOST_SHARE) * min(1e4 * outside, 1)
        shares[0, row], shares[1, row] = share, share / outside
        for index in range(labels):
            specific[row, index] = ending[index] = ending[index] * ((1 - share) / total)

        _sum_below(ending, own[:labels], index_of, graph)
        _sum_below(listed, own[: labels if share else 0], index_of, graph)
        for index in range(labels):
            unlisted = share / outside * max(rates_below[own[index]] - listed[index], 0) if share else 0
            marginals[row, index] = min(ending[index] + unlisted, 1)
    return shares


@kernel
def several_paths(
    outputs: np.ndarray,
    nodes: np.ndarray,
    label_of: np.ndarray,
    is_terminal: np.ndarray,
    graph: Structure,
    empty_logit: float,
    inner_trust: float,
    lifts: bool,
    marginals: np.ndarray,
    specific: np.ndarray,
) -> None:
    """Likewise where each terminal is on or off by itself."""
    parent_start, parents = graph.parent_start, graph.parents
    index_of = np.empty(len(label_of), np.int64)
    terminal = np.empty(outputs.shape[1], np.int64)
    rates = np.empty(outputs.shape[1] + 1)
    largest = np.empty(outputs.shape[1])  # the probability of the likeliest terminal below a label

    for row in range(len(outputs)):
        own, logits = nodes[row % len(nodes)], outputs[row]
        labels = _note_terminals(own[: _note_indices(own, index_of)], label_of, is_terminal, index_of, terminal)

        total = 0.0
        for index in range(labels):
            logit = float(logits[terminal[index]]) if terminal[index] >= 0 else -np.inf
            rates[index] = logit if logit > 30 else math.log1p(math.exp(logit))
            total += rates[index]

        factor = 1 / max(math.exp(empty_logit - total) - math.expm1(-total), 1e-30)
        for index in range(labels):
            specific[row, index] = largest[index] = -factor * math.expm1(-rates[index])
        for index in range(labels - 1, -1, -1):
            for edge in range(parent_start[own[index]], parent_start[own[index] + 1]):
                largest[index_of[parents[edge]]] = max(largest[index_of[parents[edge]]], largest[index])

        _sum_below(rates, own[:labels], index_of, graph)
        for index, label in enumerate(own[:labels]):
            marginal = largest[index]
            if not is_terminal[label]:
                marginal = -factor * math.expm1(-rates[index])
                logit = inner_trust * math.log(max(marginal, 1e-12) / max(1 - marginal, 1e-4)) + logits[index]
                marginal = max((logit > NEVER / 2) / (1 + math.exp(-max(logit, -40.0))), largest[index] * lifts)

            for edge in range(parent_start[label], parent_start[label + 1]):
                marginal = min(marginal, marginals[row, index_of[parents[edge]]])
            marginals[row, index] = min(marginal, 1.0)


@helper
def _note_terminals(
    nodes: np.ndarray, label_of: np.ndarray, is_terminal: np.ndarray, index_of: np.ndarray, terminal: np.ndarray
) -> int:
    """The slot of each label's terminal, or -1. Returns the number of labels, which stand before the stops."""
    labels = 0
    for index, node in enumerate(nodes):
        terminal[index_of[label_of[node]]] = index if is_terminal[node] else -1
        labels += label_of[node] == node
    return labels


@helper
def _sum_below(values: np.ndarray, labels: np.ndarray, index_of: np.ndarray, graph: Structure) -> None:
    """In place. What a DAG's other edges bring must not be passed on by the main ones."""
    main_parent, extra_start, extras = graph.main_parent, graph.extra_start, graph.extras
    for index in range(len(labels) - 1, -1, -1):
        values[index_of[main_parent[labels[index]]]] += values[index]
    for index in range(len(labels) if len(extras) else 0):
        for edge in range(extra_start[labels[index]], extra_start[labels[index] + 1]):
            values[index_of[extras[edge]]] += values[index]
