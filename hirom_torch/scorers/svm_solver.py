"""Linear SVMs for many labels at once: squared hinge loss, by dual coordinate descent (Hsieh et al., 2008)."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import torch

from .._util.jit import kernel, vectorised
from .._util.progress import progress
from ..decoding.kernels.threshold import position_among
from ..inputs.bags import compacted

BLOCK = 64  # labels that are fitted together, so that one pass over a row's features serves them all
SMALLEST_STEP = 0.05
LAST_PACE = 0.2  # of heavy rows in the last pass: where two contradict each other, the later must not just win
GRAM_STEPS = 60
BIAS_FEATURE = 0.1  # squared


class Svms(NamedTuple):
    """A score is 0 at the margin of the negative rows, and 2 at that of the positive ones."""

    weights: Any  # (features, columns)
    bias: np.ndarray


class Block(NamedTuple):
    """Some columns, which one pass over some rows serves together. None stands for all rows."""

    rows: np.ndarray | None
    first: int
    last: int


class Settings(NamedTuple):
    """Weights below `smallest` are dropped, but a column keeps those above a share of its largest."""

    passes: int
    smallest: float
    share_of_largest: float


def fit_svms(
    x: scipy.sparse.csr_array,
    target: scipy.sparse.csc_array,
    unknown: scipy.sparse.csc_array,
    costs: np.ndarray,
    blocks: Sequence[Block],
    settings: Settings,
    start: Svms | None = None,
) -> Svms:
    """One against the rest of its block's rows for each column of `target`, with a C for each row.

    Weights are drawn to `start`, and by default to zero.
    """
    bias = np.zeros(target.shape[1], np.float32) if start is None else start.bias.astype(np.float32)
    start_weights = None if start is None else start.weights.tocsc()
    of_thread = threading.local()

    is_used = np.bincount(x.indices, minlength=x.shape[1]) > 0
    all_used = np.flatnonzero(is_used).astype(np.int32)
    all_features = (is_used.cumsum() - 1).astype(np.uint32)[x.indices]

    def fit_block(block: Block) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        rows = np.arange(x.shape[0]) if block.rows is None else block.rows.astype(np.int64)
        columns = slice(block.first, block.last)
        signs = _signs(rows, target.indptr[block.first : block.last + 1], target.indices)
        if unknown.nnz:
            signs[unknown[:, columns][rows].toarray()] = 0

        if 2 * len(rows) > x.shape[0]:  # not worth a copy
            begins, ends = (x.indptr[rows + shift].astype(np.int64) for shift in (0, 1))
            features, values, used = all_features, x.data, all_used
        else:
            if not hasattr(of_thread, "number"):
                of_thread.number = np.full(x.shape[1], -1, np.int32)
            starts, features, values, used = compacted(rows, x.indptr, x.indices, x.data, of_thread.number)
            begins, ends = starts[:-1], starts[1:]

        weights = np.zeros((len(used), signs.shape[1]), np.float32)
        earlier = None if start_weights is None else start_weights[:, columns].tocsr()[used].tocoo()
        if earlier is not None:
            weights[earlier.coords] = earlier.data

        visits = np.maximum(costs[rows] / costs.mean() + 0.5, 1).astype(np.int64)  # heavy rows settle slowly
        order = np.repeat(np.arange(len(rows)), visits)
        of_rows = (costs[rows], visits, order)
        _solve_duals(begins, ends, features, values, signs, weights, bias[columns], *of_rows, settings.passes)

        if earlier is not None:
            weights[earlier.coords] -= earlier.data
        return _large_entries(weights, used, block.first, settings.smallest, settings.share_of_largest)

    learned = _by_feature(_each_in_threads(fit_block, blocks), x.shape[1], len(bias))
    return Svms(learned if start is None else (learned + start.weights.tocsr()).sorted_indices(), bias)


def duals_by_gram(
    gram: torch.Tensor, signs: torch.Tensor, start_scores: torch.Tensor, costs: np.ndarray
) -> torch.Tensor:
    """The same SVMs from the rows' inner products, by accelerated projected gradient steps.

    Returns each row's signed share in each column's weights. With few rows and many features this is far quicker.
    """
    curvature = gram + BIAS_FEATURE + torch.diag(0.5 / torch.from_numpy(costs).float())
    step = 1 / curvature.abs().sum(1, keepdim=True)
    wanted = 1 + signs - start_scores

    duals = ahead = torch.zeros_like(wanted)
    for done in range(GRAM_STEPS):
        moved = torch.addcmul(ahead, step, torch.addmm(wanted, curvature, ahead, alpha=-1))
        moved = moved.mul_(signs).relu_().mul_(signs)
        ahead = torch.lerp(duals, moved, 1 + done / (done + 3))
        duals = moved
    return duals


def _each_in_threads(work: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    pool = ThreadPoolExecutor(torch.get_num_threads())
    try:
        return list(progress("Fitting SVMs", pool.map(work, items), total=len(items)))
    finally:
        pool.shutdown(cancel_futures=True)


@vectorised
def _solve_duals(
    begins: np.ndarray,
    ends: np.ndarray,
    features: np.ndarray,
    values: np.ndarray,
    signs: np.ndarray,
    weights: np.ndarray,
    bias: np.ndarray,
    costs: np.ndarray,
    visits: np.ndarray,
    active: np.ndarray,
    passes: int,
) -> None:
    """A row's sign in a column is 1, -1, or 0 where it teaches nothing.

    Weights of zero put every negative row on its margin, so most of those never need a step.
    """
    count, width = signs.shape
    duals = np.zeros((count, width), np.float32)
    scores = np.zeros(width, np.float32)
    steps = np.zeros(width, np.float32)
    size = len(active)
    draw = 1

    for done in range(passes):
        for last in range(size - 1, 0, -1):  # NumPy's own shuffle takes seconds to compile
            draw = draw * 48_271 % 2_147_483_647
            other = draw % (last + 1)
            active[last], active[other] = active[other], active[last]

        for row in active[:size]:
            ridge = 0.5 / costs[row]
            curvature = ridge + BIAS_FEATURE
            for column in range(width):
                scores[column] = bias[column]
            for entry in range(begins[row], ends[row]):
                feature, value = features[entry], values[entry]
                curvature += value * value
                for column in range(width):
                    scores[column] += value * weights[feature, column]

            pace = LAST_PACE if visits[row] > 1 and 0 < done == passes - 1 else 1.0
            largest = 0.0
            for column in range(width):
                sign = np.float32(signs[row, column])
                gradient = sign * (scores[column] - 1) - sign * sign + ridge * duals[row, column]
                change = max(-gradient / curvature, -duals[row, column])
                steps[column] = pace * sign * change
                largest = max(largest, abs(change))
            if largest < SMALLEST_STEP * min(costs[row], 1.0):
                continue

            for column in range(width):
                duals[row, column] += signs[row, column] * steps[column]
                bias[column] += BIAS_FEATURE * steps[column]
            for entry in range(begins[row], ends[row]):
                feature, value = features[entry], values[entry]
                for column in range(width):
                    weights[feature, column] += value * steps[column]

        if done:  # a row that has supported no label for two passes is unlikely to
            size = _keep_supporting(active[:size], duals)


@vectorised
def _keep_supporting(rows: np.ndarray, duals: np.ndarray) -> int:
    """Moves them to the front, and counts them."""
    size = 0
    for row in rows:
        support = 0.0
        for column in range(duals.shape[1]):
            support += duals[row, column]
        rows[size] = row
        size += support > 0
    return size


@kernel
def _signs(rows: np.ndarray, column_starts: np.ndarray, column_rows: np.ndarray) -> np.ndarray:
    signs = np.full((len(rows), len(column_starts) - 1), -1, np.int8)
    for column in range(len(column_starts) - 1):
        for row in column_rows[column_starts[column] : column_starts[column + 1]]:
            signs[position_among(rows, 0, len(rows), row), column] = 1
    return signs


@vectorised
def _large_entries(
    weights: np.ndarray, used: np.ndarray, first: int, smallest: float, share_of_largest: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Their features, columns and values."""
    height, width = weights.shape
    least = np.full(width, 1e-6, np.float32)
    for feature in range(height):
        for column in range(width):
            least[column] = max(least[column], weights[feature, column])
    for column in range(width):
        least[column] = min(smallest, share_of_largest * least[column])

    sizes = np.zeros(height, np.int32)
    total = 0
    for feature in range(height):
        large = 0
        for column in range(width):
            large += abs(weights[feature, column]) >= least[column]
        sizes[feature] = large
        total += large

    features = np.empty(total + 1, np.int32)
    columns = np.empty(total + 1, np.int32)
    values = np.empty(total + 1, np.float32)
    size = 0
    for feature in range(height):
        for column in range(width if sizes[feature] else 0):
            features[size] = used[feature]
            columns[size] = first + column
            values[size] = weights[feature, column]
            size += abs(weights[feature, column]) >= least[column]

    return features[:total], columns[:total], values[:total]


def _by_feature(entries: list[tuple[np.ndarray, ...]], features: int, columns: int) -> scipy.sparse.csr_array:
    """The blocks are freed as they are copied."""
    sizes = np.zeros(features + 1, np.int64)
    for own_features, _, _ in entries:
        np.add.at(sizes, own_features + 1, 1)

    starts = sizes.cumsum()
    all_columns = np.empty(starts[-1], np.int32)
    all_values = np.empty(starts[-1], np.float32)
    filled = starts[:-1].copy()
    entries.reverse()
    while entries:
        _place(*entries.pop(), filled, all_columns, all_values)

    return scipy.sparse.csr_array((all_values, all_columns, starts.astype(np.int32)), (features, columns))


@kernel
def _place(
    features: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    filled: np.ndarray,
    all_columns: np.ndarray,
    all_values: np.ndarray,
) -> None:
    for feature, column, value in zip(features, columns, values):
        all_columns[filled[feature]] = column
        all_values[filled[feature]] = value
        filled[feature] += 1
