"""One leaf and its ancestors: the most probable, or the one whose path has the least risk."""

import numpy as np

from ..._util.jit import inlined, kernel
from ...hierarchy import Structure
from .one_path import TIE

LANES = 16  # rows that go through the labels together, so that each step serves them all


@kernel
def leaf_rows(
    probs: np.ndarray,
    out: np.ndarray,
    underflows: np.ndarray,
    graph: Structure,
    miss: np.ndarray,
    false_alarm: np.ndarray,
) -> None:
    """By probability if the prices are empty. It then flags the rows in which every leaf's is too small to tell."""
    labels = probs.shape[1]
    q = np.zeros((labels, LANES), probs.dtype)
    scores = np.empty((labels + 1, LANES))  # the last row is the root's, which parent -1 reaches
    gains = np.empty((labels if len(miss) else 0, LANES))
    best = np.empty(LANES)
    winners = np.zeros(LANES, np.int64)

    for start in range(0, len(probs), LANES):
        rows = min(LANES, len(probs) - start)
        for label in range(labels):
            for lane in range(rows):
                q[label, lane] = probs[start + lane, label]

        _marginals(q, graph, scores)
        if len(miss):
            _path_gains(scores, graph, miss, false_alarm, gains)

        best[:] = -np.inf
        for label in range(labels):
            if graph.child_start[label] == graph.child_start[label + 1]:
                for lane in range(LANES):
                    winners[lane] = label if scores[label, lane] > best[lane] else winners[lane]
                    best[lane] = max(best[lane], scores[label, lane])

        for lane in range(rows):
            underflows[start + lane] = not len(miss) and best[lane] < 1e-290
            _mark_lineage(winners[lane], graph, out[start + lane])


@inlined
def _marginals(q: np.ndarray, graph: Structure, out: np.ndarray) -> None:
    is_conditioned = len(graph.conditioning_parent) > 0
    out[-1] = 1
    for label in range(len(q)):
        given = graph.conditioning_parent[label] if is_conditioned else graph.main_parent[label]
        for lane in range(LANES):
            out[label, lane] = out[given, lane] * q[label, lane]

        for place in range(graph.extra_start[label], 0 if is_conditioned else graph.extra_start[label + 1]):
            extra = graph.extras[place]
            for lane in range(LANES):
                out[label, lane] *= q[extra, lane]

    for label in range(len(q) if is_conditioned else 0):
        for edge in range(graph.parent_start[label], graph.parent_start[label + 1]):
            parent = graph.parents[edge]
            for lane in range(LANES):
                out[label, lane] = min(out[label, lane], out[parent, lane])


@inlined
def _path_gains(
    scores: np.ndarray, graph: Structure, miss: np.ndarray, false_alarm: np.ndarray, gains: np.ndarray
) -> None:
    """In place of the marginals, the sum of the gains of each label and its ancestors."""
    scores[-1] = 0
    for label in range(len(gains)):
        parent = graph.main_parent[label]
        both, alarm = miss[label] + false_alarm[label], false_alarm[label]
        for lane in range(LANES):
            gain = scores[label, lane] * both - alarm
            gains[label, lane] = gain if abs(gain) > TIE * alarm else 0.0
        for lane in range(LANES):
            scores[label, lane] = scores[parent, lane] + gains[label, lane]

        for place in range(graph.extra_start[label], graph.extra_start[label + 1]):
            extra = graph.extras[place]
            for lane in range(LANES):
                scores[label, lane] += gains[extra, lane]


@inlined
def _mark_lineage(label: int, graph: Structure, on: np.ndarray) -> None:
    on[:] = False
    while label >= 0:
        on[label] = True
        for place in range(graph.extra_start[label], graph.extra_start[label + 1]):
            on[graph.extras[place]] = True
        label = graph.main_parent[label]
