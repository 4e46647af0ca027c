"""One SVM for each node, on the rows that have its parent. Time and memory follow the cells of the masked loss."""

import threading

import numpy as np
import scipy.sparse

from ..._util.jit import kernel, vectorised
from ..svm_solver import BLOCK, Svms, each_in_threads, least_weights, solve_duals
from .nodes import compacted

COST = 0.5
PASSES = 3
SHARE_OF_LARGEST = 0.4


def fit_families(
    x: scipy.sparse.csr_array,
    node_target: scipy.sparse.csr_array,
    child_start: np.ndarray,
    smallest_weight: float,
    row_weights: np.ndarray,
    node_unknown: scipy.sparse.csr_array,
    unknown_below: bool = False,
    start: Svms | None = None,
) -> Svms:
    """The children of a node start at `child_start[node + 1]`, and the root is node -1.

    Weights are drawn to `start`, and not to zero.
    """
    rows_of = node_target.tocsc()
    unknown_rows_of = node_unknown.tocsc()
    smallest = smallest_weight * (x.shape[0] / x.nnz) ** 0.5
    bias = np.zeros(node_target.shape[1], np.float32) if start is None else start.bias.copy()
    start_weights = None if start is None else start.weights.tocsc()
    of_thread = threading.local()

    def fit_block(parent: int, first: int, last: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        rows = np.arange(x.shape[0]) if parent < 0 else rows_of.indices[slice(*rows_of.indptr[parent : parent + 2])]
        if unknown_below and parent >= 0:  # only the rows that go on below the parent
            rows = np.unique(rows_of.indices[slice(*rows_of.indptr[child_start[parent + 1 : parent + 3]])])
        signs = _signs(rows.astype(np.int64), rows_of.indptr[first : last + 1], rows_of.indices)
        if unknown_rows_of.nnz:
            signs[unknown_rows_of[:, first:last][rows].toarray()] = 0

        if 2 * len(rows) > x.shape[0]:  # not worth a copy
            used = np.arange(x.shape[1], dtype=np.int32)
            begins, ends = (x.indptr[rows + shift].astype(np.int64) for shift in (0, 1))
            features = x.indices.view(np.uint32)
            values = x.data
        else:
            if not hasattr(of_thread, "number"):
                of_thread.number = np.full(x.shape[1], -1, np.int32)
            starts, features, values, used = compacted(
                rows.astype(np.int64), x.indptr, x.indices, x.data, of_thread.number
            )
            begins = starts[:-1]
            ends = starts[1:]

        weights = np.zeros((len(used), last - first), np.float32)
        earlier = 0 if start_weights is None else start_weights[:, first:last].tocsr()[used].toarray()
        weights += earlier

        solve_duals(begins, ends, features, values, signs, weights, bias[first:last], COST * row_weights[rows], PASSES)
        weights -= earlier
        return _large_entries(weights, used, first, smallest)

    blocks = list(_blocks(child_start))
    entries = each_in_threads("Fitting SVMs", lambda block: fit_block(*block), blocks)
    learned = _by_feature(entries, x.shape[1], len(bias))
    return Svms(learned if start is None else (learned + start.weights).sorted_indices(), bias)


def _blocks(child_start: np.ndarray) -> list[tuple[int, int, int]]:
    """A parent, and some of its children, which one pass over its rows serves together."""
    blocks = []
    for parent in (np.flatnonzero(np.diff(child_start)) - 1).tolist():
        first, last = child_start[parent + 1 : parent + 3].tolist()
        size = last - first if last - first <= 2 * BLOCK and parent >= 0 else -(-(last - first) // 2)
        blocks += [(parent, start, min(start + size, last)) for start in range(first, last, size)]
    return blocks


def _by_feature(entries: list[tuple[np.ndarray, ...]], features: int, nodes: int) -> scipy.sparse.csr_array:
    """The blocks are freed as they are copied."""
    sizes = np.zeros(features + 1, np.int64)
    for own_features, _, _ in entries:
        np.add.at(sizes, own_features + 1, 1)

    starts = sizes.cumsum()
    all_nodes = np.empty(starts[-1], np.int32)
    all_values = np.empty(starts[-1], np.float32)
    filled = starts[:-1].copy()
    entries.reverse()
    while entries:
        _place(*entries.pop(), filled, all_nodes, all_values)

    return scipy.sparse.csr_array((all_values, all_nodes, starts.astype(np.int32)), (features, nodes))


@kernel
def _place(
    features: np.ndarray,
    nodes: np.ndarray,
    values: np.ndarray,
    filled: np.ndarray,
    all_nodes: np.ndarray,
    all_values: np.ndarray,
) -> None:
    for feature, node, value in zip(features, nodes, values):
        all_nodes[filled[feature]] = node
        all_values[filled[feature]] = value
        filled[feature] += 1


@kernel
def _signs(rows: np.ndarray, child_starts: np.ndarray, child_rows: np.ndarray) -> np.ndarray:
    signs = np.full((len(rows), len(child_starts) - 1), -1, np.int8)
    for child in range(len(child_starts) - 1):
        for row in child_rows[child_starts[child] : child_starts[child + 1]]:
            signs[np.searchsorted(rows, row), child] = 1
    return signs


@vectorised
def _large_entries(
    weights: np.ndarray, used: np.ndarray, first: int, smallest: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Their features, nodes and values. A node whose weights are all small still keeps its largest."""
    flat = weights.ravel()
    least = least_weights(weights, smallest, SHARE_OF_LARGEST)
    places = np.flatnonzero((np.abs(weights) >= least).ravel())
    return used[places // weights.shape[1]], (first + places % weights.shape[1]).astype(np.int32), flat[places]
