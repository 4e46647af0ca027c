"""The shared head as kernels, which go through one row's candidates at a time, within the processor's cache.

They give what the tensor operations of `terms` and `head` do, which serve training and the export.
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
    traits: np.ndarray,
    is_ending: np.ndarray,
    levels: int,
    weights: np.ndarray,
    output_weight: np.ndarray,
    out: np.ndarray,
) -> None:
    """Into `out`, of shape (rows, members, places). `nodes` may have one row for all.

    `weights` has a row for each term, and a column for each hidden unit, for each member, and for inner labels.
    """
    members, units = output_weight.shape
    place_of = np.empty(len(parent), np.int64)
    above = np.empty(values.shape[2], np.int64)
    terms = np.empty((values.shape[2], len(weights)), np.float32)
    step = SERIAL_PRODUCTS // weights.size + 1
    sums = np.empty((step, weights.shape[1]), np.float32)

    for row in range(len(out)):
        own = nodes[row % len(nodes)]
        size = _note_places(own, place_of)
        for place in range(size):
            above[place] = place_of[parent[own[place]]]
        _fill_terms(values[row], own, above[:size], traits, is_ending, levels, terms)

        for first in range(0, size, step):
            count = min(step, size - first)
            np.dot(terms[first : first + count], weights, sums[:count])
            for done in range(count):
                weighed = sums[done]
                for member in range(members):
                    logit = weighed[members * units + member]
                    for unit in range(units):
                        hidden = weighed[np.uint64(member * units + unit)]
                        logit += output_weight[member, unit] * max(hidden, np.float32(0))
                    out[row, member, first + done] = logit if is_ending[own[first + done]] else weighed[-1]


@helper
def _note_places(nodes: np.ndarray, place_of: np.ndarray) -> int:
    """Returns the number of places that are used, which is also the place of the root."""
    size = 0
    while size < len(nodes) and nodes[size] < len(place_of) - 1:
        place_of[nodes[size]] = size
        size += 1

    place_of[-1] = size
    return size


@helper
def _fill_terms(
    values: np.ndarray,
    nodes: np.ndarray,
    above: np.ndarray,
    traits: np.ndarray,
    is_ending: np.ndarray,
    levels: int,
    terms: np.ndarray,
) -> None:
    sources = len(values) - 1
    places = len(above)
    best_child = np.empty(places + 1, np.float32)
    flattened = np.empty(places + 1, np.float32)
    flattened[places] = 0

    for source in range(sources):
        own = values[source]
        best = np.float32(own[0] * is_ending[nodes[0]])
        best_child[places] = 0
        for place in range(places):  # parents come first
            best = max(best, np.float32(own[place] * is_ending[nodes[place]]))
            best_child[place] = 0
            best_child[above[place]] = max(best_child[above[place]], own[place])
            flattened[place] = math.log(np.float32(SATURATION * own[place] + 1)) if own[place] > 0 else 0

        for place in range(places):
            ancestor = above[place]
            ancestors = flattened[ancestor]
            for _ in range(levels - 1):
                ancestor = above[ancestor] if ancestor < places else ancestor
                ancestors += flattened[ancestor]

            terms[place, source] = own[place]
            terms[place, sources + source] = flattened[place]
            terms[place, 2 * sources + source] = own[place] - best
            terms[place, 3 * sources + source] = own[place] - best_child[above[place]]
            terms[place, 4 * sources + source] = flattened[above[place]]
            terms[place, 5 * sources + source] = ancestors * traits[-1, nodes[place]]

    for place in range(places):
        terms[place, 6 * sources] = values[-1, place]
        terms[place, 6 * sources + 1] = values[-1, above[place]] if above[place] < places else 0
        terms[place, 6 * sources + 2] = values[-1, place] > 0
        for trait in range(len(traits) - 1):
            terms[place, 6 * sources + 3 + trait] = traits[trait, nodes[place]]


@kernel
def probabilities(
    outputs: np.ndarray,
    nodes: np.ndarray,
    label_of: np.ndarray,
    is_ending: np.ndarray,
    graph: Structure,
    is_exclusive: bool,
    empty_logit: float,
    inner_trust: float,
    marginals: np.ndarray,
    specific: np.ndarray,
) -> None:
    """From calibrated outputs into the `marginals` and the `specific` of the labels, which stand before the stops."""
    place_of = np.empty(len(label_of), np.int64)
    chained = np.empty(outputs.shape[1] + 1)  # the rates of the endings below a label by main edges,
    others = np.empty(outputs.shape[1])  # and by the other edges of a DAG

    for row in range(len(outputs)):
        own = nodes[row % len(nodes)]
        size = _note_places(own, place_of)
        logits = outputs[row]

        top = empty_logit
        for place in range(size):
            top = max(top, logits[place]) if is_ending[own[place]] else top

        total = 0.0
        for place in range(size):
            logit = float(logits[place]) if is_ending[own[place]] else -np.inf
            chained[place] = (
                math.exp(logit - top) if is_exclusive else logit if logit > 30 else math.log1p(math.exp(logit))
            )
            others[place] = 0
            total += chained[place]

        everything = (
            total + math.exp(empty_logit - top) if is_exclusive else math.exp(empty_logit - total) - math.expm1(-total)
        )
        factor = 1 / max(everything, 1e-30)

        for place in range(size - 1, -1, -1):
            label = label_of[own[place]]
            rate = chained[place]
            if is_ending[own[place]]:
                specific[row, place_of[label]] = factor * (rate if is_exclusive else -math.expm1(-rate))
            if label != own[place]:
                chained[place_of[label]] += rate
                continue

            chained[place_of[graph.main_parent[label]]] += rate
            for edge in range(graph.extra_start[label], graph.extra_start[label + 1]):
                others[place_of[graph.extras[edge]]] += rate

        for place in range(size):
            label = own[place]
            if label_of[label] != label:
                break

            rate = chained[place] + others[place]
            marginal = factor * (rate if is_exclusive else -math.expm1(-rate))
            if not (is_exclusive or is_ending[label]):
                logit = inner_trust * math.log(max(marginal, 1e-12) / max(1 - marginal, 1e-4)) + logits[place]
                marginal = (logit > NEVER / 2) / (1 + math.exp(-max(logit, -40.0)))

            marginal = min(marginal, 1.0)
            for edge in range(graph.parent_start[label], graph.parent_start[label + 1]):
                marginal = min(marginal, marginals[row, place_of[graph.parents[edge]]])
            marginals[row, place] = marginal
