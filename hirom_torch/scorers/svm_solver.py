"""Linear SVMs for many labels at once: squared hinge loss, by dual coordinate descent (Hsieh et al., 2008)."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import torch

from .._util.jit import vectorised
from .._util.progress import progress

BLOCK = 64  # labels that are fitted together, so that one pass over a row's features serves them all
PASSES = 5  # more changed no validation score
SMALLEST_STEP = 0.05
SMALLEST_WEIGHT = 0.01  # dropping those below leaves a sixth of the weights, and the same validation scores
SHARE_OF_LARGEST = 0.15  # an SVM whose weights are all small keeps those above this share of its largest
GRAM_STEPS = 60
BIAS_FEATURE = 0.1  # squared


class Svms(NamedTuple):
    """A score is 0 at the margin of the negative rows, and 2 at that of the positive ones."""

    weights: Any  # (features, columns)
    bias: np.ndarray


def fit_svms(
    x: scipy.sparse.csr_array,
    target: scipy.sparse.csc_array,
    costs: np.ndarray,
    start: Svms,
    passes: int = PASSES,
    unknown: scipy.sparse.csc_array | None = None,
) -> Svms:
    """One against the rest for each column of `target`, with a C for each row. Weights are drawn to `start`."""
    if not target.shape[1]:
        return Svms(scipy.sparse.csr_array((x.shape[1], 0), dtype=np.float32), np.zeros(0, np.float32))

    used = np.flatnonzero(np.bincount(x.indices, minlength=x.shape[1]) + np.diff(start.weights.tocsr().indptr))
    renumbered = np.zeros(x.shape[1], np.uint32)
    renumbered[used] = np.arange(len(used))
    starts = x.indptr.astype(np.int64)
    rows = (starts[:-1], starts[1:], renumbered[x.indices], x.data.astype(np.float32, copy=False))
    start_weights = start.weights.tocsc()

    def fit_block(columns: slice) -> tuple[scipy.sparse.csr_array, np.ndarray]:
        signs = np.ascontiguousarray(2 * target[:, columns].toarray().astype(np.int8) - 1)
        if unknown is not None:
            signs[unknown[:, columns].toarray()] = 0

        weights = np.zeros((len(used), signs.shape[1]), np.float32)
        bias = start.bias[columns].astype(np.float32)
        entries = start_weights[:, columns].tocoo()
        weights[renumbered[entries.row], entries.col] = entries.data

        solve_duals(*rows, signs, weights, bias, costs, passes)
        return scipy.sparse.csr_array(_large_weights(weights), weights.shape), bias

    size = min(BLOCK, -(-target.shape[1] // torch.get_num_threads()))
    blocks = [slice(first, first + size) for first in range(0, target.shape[1], size)]
    fitted = each_in_threads("Fitting SVMs", fit_block, blocks)

    compact = scipy.sparse.hstack([weights for weights, _ in fitted], format="csr")
    sizes = np.zeros(x.shape[1] + 1, np.int64)
    sizes[used + 1] = np.diff(compact.indptr)
    weights = scipy.sparse.csr_array((compact.data, compact.indices, sizes.cumsum()), (x.shape[1], target.shape[1]))
    return Svms(weights, np.concatenate([bias for _, bias in fitted]))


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


def each_in_threads(what: str, work: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    pool = ThreadPoolExecutor(torch.get_num_threads())
    try:
        return list(progress(what, pool.map(work, items), total=len(items)))
    finally:
        pool.shutdown(cancel_futures=True)


@vectorised
def solve_duals(
    begins: np.ndarray,
    ends: np.ndarray,
    features: np.ndarray,
    values: np.ndarray,
    signs: np.ndarray,
    weights: np.ndarray,
    bias: np.ndarray,
    costs: np.ndarray,
    passes: int,
) -> None:
    """A row's sign in a column is 1, -1, or 0 where it teaches nothing.

    Weights of zero put every negative row on its margin, so most of those never need a step.
    """
    count, width = signs.shape
    duals = np.zeros((count, width), np.float32)
    scores = np.zeros(width, np.float32)
    steps = np.zeros(width, np.float32)
    visits = np.maximum(costs * count / costs.sum() + 0.5, 1).astype(np.int64)  # heavy rows settle slowly
    active = np.repeat(np.arange(count), visits)
    np.random.seed(0)  # noqa: NPY002

    for done in range(passes):
        np.random.shuffle(active)  # noqa: NPY002
        for row in active:
            own = slice(begins[row], ends[row])
            scores[:] = bias
            ridge = 0.5 / costs[row]
            curvature = ridge + BIAS_FEATURE
            for feature, value in zip(features[own], values[own]):
                curvature += value * value
                for column in range(width):
                    scores[column] += value * weights[feature, column]

            largest = 0.0
            for column in range(width):
                sign = np.float32(signs[row, column])
                gradient = sign * (scores[column] - 1) - sign * sign + ridge * duals[row, column]
                change = max(-gradient / curvature, -duals[row, column])
                steps[column] = sign * change
                largest = max(largest, abs(change))
            if largest < SMALLEST_STEP * min(costs[row], 1.0):
                continue

            for column in range(width):
                duals[row, column] += signs[row, column] * steps[column]
                bias[column] += BIAS_FEATURE * steps[column]
            for feature, value in zip(features[own], values[own]):
                for column in range(width):
                    weights[feature, column] += value * steps[column]

        if done:  # a row that has supported no label for two passes is unlikely to
            active = active[duals.sum(1)[active] > 0]


@vectorised
def least_weights(weights: np.ndarray, smallest: float, share_of_largest: float) -> np.ndarray:
    """For each column, the least weight to keep."""
    largest = np.full(weights.shape[1], 1e-6, np.float32)
    for feature in range(len(weights)):
        for column in range(weights.shape[1]):
            largest[column] = max(largest[column], weights[feature, column])
    return np.minimum(np.float32(smallest), np.float32(share_of_largest) * largest)


@vectorised
def _large_weights(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """As CSR arrays."""
    least = least_weights(weights, SMALLEST_WEIGHT, SHARE_OF_LARGEST)
    starts = np.zeros(len(weights) + 1, np.int32)
    for feature in range(len(weights)):
        large = 0
        for column in range(weights.shape[1]):
            large += abs(weights[feature, column]) >= least[column]
        starts[feature + 1] = starts[feature] + large

    values = np.empty(starts[-1] + 1, np.float32)
    columns = np.empty(starts[-1] + 1, np.int32)
    for feature in range(len(weights)):
        size = starts[feature]
        if size == starts[feature + 1]:
            continue
        for column in range(weights.shape[1]):
            values[size] = weights[feature, column]
            columns[size] = column
            size += abs(weights[feature, column]) >= least[column]

    return values[:-1], columns[:-1], starts
