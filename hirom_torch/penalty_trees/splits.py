"""Compiled searches over one node.

`x` is (predictors, all rows), with NaN where missing and level numbers for categories. `order` is
(predictors, the node's rows), each line sorted by its predictor, with missing values last.
"""

import numpy as np

from .._util.jit import inlined, kernel

LEFT, NOWHERE, RIGHT = -1, 0, 1


@inlined
def _impurity(a: float, b: float, gini: bool) -> float:
    if a == 0 or b == 0:
        return 0.0
    return 2 * a * b / (a + b) if gini else -a * np.log(a / (a + b)) - b * np.log(b / (a + b))


@kernel
def level_counts(values: np.ndarray, y: np.ndarray, rows: np.ndarray, levels: int) -> tuple[np.ndarray, np.ndarray]:
    """Absences and presences per level, and the levels that occur by rising share of absences."""
    counts = np.zeros((levels, 2), np.int64)
    for row in rows:
        if not np.isnan(values[row]):
            counts[int(values[row]), y[row]] += 1
    sizes = counts[:, 0] + counts[:, 1]
    seen = np.flatnonzero(sizes)
    return counts, seen[np.argsort(counts[seen, 0] / sizes[seen], kind="mergesort")]


@kernel
def split_gains(
    x: np.ndarray, y: np.ndarray, order: np.ndarray, levels: np.ndarray, costs: np.ndarray, minbucket: int, gini: bool
) -> np.ndarray:
    """The gain of cutting after each row of `order`, or after each level of `level_counts`."""
    gains = np.zeros(order.shape)
    steps = np.zeros((order.shape[1], 3), np.int64)  # absences and presences so far, and the place
    for predictor in range(len(order)):
        values, rows = x[predictor], order[predictor]
        count = absent = present = 0
        if levels[predictor]:
            counts, ranked = level_counts(values, y, rows, levels[predictor])
            for level in ranked:
                absent, present = absent + counts[level, 0], present + counts[level, 1]
                steps[count, 0], steps[count, 1], steps[count, 2] = absent, present, count
                count += 1
        else:
            for index in range(len(rows)):
                if np.isnan(values[rows[index]]):
                    break
                absent, present = absent + 1 - y[rows[index]], present + y[rows[index]]
                steps[count, 0], steps[count, 1], steps[count, 2] = absent, present, index
                count += index + 1 < len(rows) and values[rows[index + 1]] > values[rows[index]]
        whole = _impurity(absent * costs[0], present * costs[1], gini)
        for step in range(count):
            a, b = steps[step, 0], steps[step, 1]
            if minbucket <= a + b <= absent + present - minbucket:
                first = _impurity(a * costs[0], b * costs[1], gini)
                second = _impurity((absent - a) * costs[0], (present - b) * costs[1], gini)
                gains[predictor, steps[step, 2]] = whole - first - second
    return gains


@kernel
def numeric_surrogate(values: np.ndarray, rows: np.ndarray, sides: np.ndarray) -> tuple[int, int, bool]:
    """The cut that best imitates `sides`: its score, its place in `rows`, and whether low values go left."""
    known = left = right = 0
    for row in rows:
        if np.isnan(values[row]):
            break
        known, left, right = known + 1, left + (sides[row] == LEFT), right + (sides[row] == RIGHT)
    best, best_index, low_goes_left = 0, 0, True
    left_below = right_below = 0
    for index in range(known - 1):
        left_below += sides[rows[index]] == LEFT
        right_below += sides[rows[index]] == RIGHT
        if values[rows[index + 1]] > values[rows[index]] and 2 <= left_below + right_below <= left + right - 2:
            straight, crossed = left_below + right - right_below, right_below + left - left_below
            if max(straight, crossed) > best:
                best, best_index, low_goes_left = max(straight, crossed), index, straight >= crossed
    return best, best_index, low_goes_left


@kernel
def rows_on_side(order: np.ndarray, sides: np.ndarray, side: int, count: int) -> np.ndarray:
    kept = np.empty((len(order), count), order.dtype)
    for predictor in range(len(order)):
        size = 0
        for row in order[predictor]:
            if size < count:
                kept[predictor, size] = row
                size += sides[row] == side
    return kept
