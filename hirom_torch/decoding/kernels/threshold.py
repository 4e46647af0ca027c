"""Marginals above a threshold, with the range check of the input folded in."""

import numpy as np

from ...compiled import kernel
from ...hierarchy import Structure


@kernel
def threshold_rows(probs: np.ndarray, out: np.ndarray, invalid: np.ndarray, graph: Structure, threshold: float) -> None:
    """Visits only the children of labels that are on. Flags the rows with a value outside [0, 1]."""
    labels, tops = probs.shape[1], graph.level_start[1]
    # Unsigned indices spare numba a test for negative ones on every access.
    child_start, children = graph.child_start.view(np.uint32), graph.children.view(np.uint32)
    queue, reach = np.empty(labels + 1, np.uint32), np.empty(labels + 1)
    zero, one, step = probs.dtype.type(0), probs.dtype.type(1), np.uint64(1)
    is_tree = len(graph.parents) == labels - tops
    if not is_tree:
        child_start, children = _main_children(graph)
    for row in range(len(probs)):
        q, on = probs[row], out[row]
        valid = True
        for i in range(labels):
            valid &= (q[i] >= zero) & (q[i] <= one)
            on[i] = False
        if not valid:
            invalid[row] = 1
            continue
        head = tail = np.uint64(0)
        for i in range(tops):
            queue[tail], reach[tail] = i, q[i]
            tail += np.uint64(q[i] > threshold)
        while head < tail:
            label, p = queue[head], reach[head]
            head += step
            if not is_tree and graph.extra_start[label] < graph.extra_start[label + step]:
                for k in range(graph.extra_start[label], graph.extra_start[label + step]):
                    extra = np.uint32(graph.extras[np.uint32(k)])
                    p *= q[extra] * on[extra]
                if not p > threshold:
                    continue
            on[label] = True
            for edge in range(child_start[label], child_start[label + step]):
                child = children[edge]
                below = p * q[child]
                queue[tail], reach[tail] = child, below
                tail += np.uint64(below > threshold)


@kernel
def _main_children(graph: Structure) -> tuple[np.ndarray, np.ndarray]:
    """Children along main edges only. Breadth-first search then decides a label after all its ancestors."""
    start, children = np.zeros(len(graph.child_start), np.uint32), np.empty(len(graph.children), np.uint32)
    size = 0
    for label in range(len(graph.main_parent)):
        for edge in range(graph.child_start[label], graph.child_start[label + 1]):
            children[size] = graph.children[edge]
            size += graph.main_parent[graph.children[edge]] == label
        start[label + 1] = size
    return start, children
