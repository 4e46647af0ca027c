"""The default rules: marginals above a threshold, with the range check folded in, and a tree's one best path."""

import numpy as np

from ..._util.jit import inlined, kernel
from ...hierarchy import Structure

COPIED = 8  # children are listed this many at a time, since a loop of unknown length stalls the processor
TIE = 4 * np.finfo(np.float64).eps


@kernel
def threshold_rows(probs: np.ndarray, out: np.ndarray, invalid: np.ndarray, graph: Structure, threshold: float) -> None:
    """Visits only the children of labels that are on, a level at a time. Flags the rows with a value outside [0, 1]."""
    labels = probs.shape[1]
    tops = graph.level_start[1]
    is_tree = len(graph.parents) == labels - tops

    # Unsigned indices spare numba a test for negative ones on every access.
    child_start, children = _main_children(graph)
    parents = graph.conditioning_parent if len(graph.conditioning_parent) else graph.main_parent
    given = np.where(parents < 0, labels, parents).astype(np.uint32)

    candidates = np.empty(labels + COPIED, np.uint32)
    passed = np.empty(labels + 1, np.uint32)
    product = np.ones(labels + 1)

    for row in range(len(probs)):
        q = probs[row]
        on = out[row]
        if not _clear(q, on):
            invalid[row] = 1
            continue

        count = np.uint64(tops)
        for top in range(tops):
            candidates[top] = top

        while count:
            kept = np.uint64(0)
            for index in range(count):
                label = candidates[index]
                product[label] = product[given[label]] * q[label]
                passed[kept] = label
                kept += np.uint64(product[label] > threshold)

            count = np.uint64(0)
            for index in range(kept):
                label = passed[index]
                if is_tree or not _extras_rule_out(label, q, on, product, graph, threshold):
                    on[label] = True
                    count = _append(children, child_start[label], child_start[label + np.uint64(1)], candidates, count)


@inlined
def _clear(q: np.ndarray, on: np.ndarray) -> bool:
    """Whether all values lie in [0, 1]."""
    zero = q.dtype.type(0)
    one = q.dtype.type(1)

    is_valid = True
    for label in range(len(q)):
        is_valid &= (q[label] >= zero) & (q[label] <= one)
        on[label] = False
    return is_valid


@inlined
def _append(source: np.ndarray, first: int, last: int, target: np.ndarray, size: np.uint64) -> np.uint64:
    count = np.uint64(last - first)
    for index in range(np.uint64(COPIED)):
        target[size + index] = source[first + index]
    for index in range(np.uint64(COPIED), count):
        target[size + index] = source[first + index]
    return size + count


@inlined
def _extras_rule_out(
    label: int, q: np.ndarray, on: np.ndarray, product: np.ndarray, graph: Structure, threshold: float
) -> bool:
    """Every further ancestor must be on. Under the product over all ancestors, each is also a factor."""
    for index in range(graph.extra_start[label], graph.extra_start[label + np.uint64(1)]):
        extra = np.uint32(graph.extras[np.uint32(index)])
        if not on[extra]:
            return True
        if not len(graph.conditioning_parent):
            product[label] *= q[extra]

    return not product[label] > threshold


@kernel
def _main_children(graph: Structure) -> tuple[np.ndarray, np.ndarray]:
    """Children along main edges only. Breadth-first search then decides a label after all its ancestors."""
    start = np.zeros(len(graph.child_start), np.uint32)
    children = np.zeros(len(graph.children) + COPIED, np.uint32)
    size = 0
    for label in range(len(graph.main_parent)):
        for edge in range(graph.child_start[label], graph.child_start[label + 1]):
            children[size] = graph.children[edge]
            size += graph.main_parent[graph.children[edge]] == label
        start[label + 1] = size

    return start, children


@kernel
def one_path_rows(
    probs: np.ndarray,
    out: np.ndarray,
    needs_path: np.ndarray,
    graph: Structure,
    miss: np.ndarray,
    false_alarm: np.ndarray,
) -> None:
    """Rows with `needs_path` get one even where no path gains anything."""
    labels = probs.shape[1]
    marginals = np.ones(labels + 1)  # the last entries are the root's, which parent -1 reaches
    path_gains = np.zeros(labels + 1)

    for row in range(len(probs)):
        best = -1
        best_gain = -np.inf if needs_path[row] else 0.0
        for label in range(labels):
            parent = graph.main_parent[label]
            marginals[label] = marginals[parent] * probs[row, label]
            gain = marginals[label] * (miss[label] + false_alarm[label]) - false_alarm[label]
            path_gains[label] = path_gains[parent] + (gain if abs(gain) > TIE * false_alarm[label] else 0.0)

            if path_gains[label] > best_gain:
                best = label
                best_gain = path_gains[label]

        out[row] = False
        while best >= 0:
            out[row, best] = True
            best = graph.main_parent[best]


@kernel
def keep_one_path(
    pred: np.ndarray,
    columns: np.ndarray,
    marginals: np.ndarray,
    parents: np.ndarray,
    costs: np.ndarray,
    threshold: float,
    rounding: float,
) -> None:
    """The same among the labels above the threshold, which `pred` marks. `columns` may have one row for all."""
    indices = np.empty(pred.shape[1], np.int64)
    labels = np.empty(pred.shape[1], np.int64)
    above = np.empty(pred.shape[1], np.int64)
    path_gains = np.empty(pred.shape[1] + 1)
    path_gains[-1] = 0

    for row in range(len(pred)):
        size = likeliest = 0
        best = -1
        chance_of_empty = 1.0
        for index, label in enumerate(columns[row % len(columns)]):
            if label >= 0 and parents[label] < 0:
                chance_of_empty -= marginals[row, index]
                likeliest = index if marginals[row, index] > marginals[row, likeliest] else likeliest
            if not pred[row, index]:
                continue

            pred[row, index] = False
            indices[size] = index
            labels[size] = label
            above[size] = position_among(labels, 0, size, parents[label]) if parents[label] >= 0 else -1
            path_gains[size] = path_gains[above[size]] + costs[label] * (marginals[row, index] - threshold)
            best = size if best < 0 or path_gains[size] > path_gains[best] else best
            size += 1

        pred[row, likeliest] = not size and chance_of_empty <= rounding
        while best >= 0:
            pred[row, indices[best]] = True
            best = above[best]


@kernel
def position_among(labels: np.ndarray, first: int, last: int, label: int) -> int:
    """Within a run of rising labels that has it. NumPy's own search takes seconds to compile."""
    while last - first > 1:
        middle = (first + last) // 2
        first, last = (middle, last) if labels[middle] <= label else (first, middle)
    return first
