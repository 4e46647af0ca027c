"""The closed set of largest total gain, for any gains, with or without a label budget."""

import math
import warnings
from collections.abc import Callable

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from .._util import limits
from .._util.checks import check_count, check_scores
from .._util.devices import widest_float
from ..errors import InputError, TimeLimitWarning, some
from ..hierarchy import Hierarchy
from ..hierarchy.passes import graph_of
from . import kernels
from .batching import eager, in_chunks
from .threshold import with_best_below

TIME_LIMIT = 10.0
SEARCH_WORK = 20_000_000  # table cells, or some tens of milliseconds, before the solver takes over a row
SCALE = 1e9  # the solver's tolerances are absolute, and gains can be a billionth of the largest


@eager
def best_set(
    gains: Tensor, hierarchy: Hierarchy, max_labels: int | None = None, *, time_limit: float = TIME_LIMIT
) -> Tensor:
    """The closed label set with the largest sum of `gains`; among equals, the smallest.

    A tree takes O(labels) a row, or O(labels * max_labels); a DAG takes a minimum cut. A budget on a DAG
    is NP-hard: a row that is not settled in `time_limit` seconds gets the best set found, and a
    `TimeLimitWarning` lists such rows.

    Args:
        gains: Any real numbers, of shape (..., labels).
        hierarchy: The labels.
        max_labels: The most labels in a row, ancestors included.
        time_limit: Seconds a row, for `max_labels` on a DAG.

    Returns:
        Closed label sets: `bool` of shape (..., labels), on the input's device.

    >>> gains = torch.tensor([-1.0, 0.5, 3.0, -1.0])
    >>> h.names_of(hr.best_set(gains, h)), h.names_of(hr.best_set(gains, h, max_labels=1))
    (['animal', 'plant', 'animal > dog'], ['plant'])
    """
    gains = check_scores(gains, "gains", len(hierarchy))
    return best_set_of(lambda chunk: chunk, gains, hierarchy, max_labels, time_limit)


def best_set_of(
    to_gains: Callable[[Tensor], Tensor],
    values: Tensor,
    hierarchy: Hierarchy,
    max_labels: int | None,
    time_limit: float,
) -> Tensor:
    """`best_set(to_gains(values))`, without ever holding the gains of the whole batch."""
    budget = len(hierarchy) if max_labels is None else check_count(max_labels, "max_labels")
    if not 0 <= time_limit <= math.inf:
        raise InputError(f"time_limit must be a number of seconds, 0 or more; found {time_limit}")
    late: list[int] = []

    def solve(chunk: Tensor, rows: slice) -> Tensor:
        gains = to_gains(chunk).to(widest_float(chunk.device))
        graph = graph_of(hierarchy, gains.device)
        if budget >= len(hierarchy) and graph.is_tree and not kernels.preferred_for(gains):
            return graph.prune(with_best_below(gains, graph) > 0)
        if budget >= len(hierarchy):
            return kernels.run(kernels.best_set_rows, gains.cpu().double(), hierarchy).to(gains.device)
        pred, unproved = _within_budget(gains.cpu().double(), hierarchy, budget, time_limit)
        late.extend(rows.start + row for row in unproved)
        return pred.to(gains.device)

    pred = in_chunks(solve, values)
    if late:
        message = f"rows {some(late)} passed the time limit of {time_limit:g} s and got the best set found"
        warnings.warn(TimeLimitWarning(message, late), stacklevel=4)
    return pred


def _within_budget(gains: Tensor, hierarchy: Hierarchy, budget: int, time_limit: float) -> tuple[Tensor, list[int]]:
    status = np.zeros(len(gains), np.int64)
    work = int(min(SEARCH_WORK, time_limit * 5e8))
    pred = kernels.run(kernels.budget_rows, gains, hierarchy, budget, limits.KNAPSACK_ENTRIES, work, per_row=status)
    if (status == kernels.TOO_LARGE).any():
        raise InputError(
            f"max_labels ({budget:,}) times the number of labels worth predicting in one row "
            f"is above the limit of {limits.KNAPSACK_ENTRIES:,}; rule='cssa' has no such limit"
        )

    unproved = []
    for row in np.flatnonzero(status == kernels.UNPROVED).tolist():
        helpful = kernels.run(kernels.best_set_rows, gains[row, None], hierarchy)[0]
        found, proved = solve_budget(gains[row], helpful, hierarchy, budget, time_limit)
        if gains[row, found].sum() > gains[row, pred[row]].sum():
            # The solver is indifferent to labels that gain nothing, so drop them.
            pred[row] = kernels.run(kernels.best_set_rows, gains[row, None].where(found, -1.0), hierarchy)[0]
        if not proved:
            unproved.append(row)
    return pred, unproved


def solve_budget(
    gains: Tensor, candidates: Tensor, hierarchy: Hierarchy, budget: int, time_limit: float
) -> tuple[Tensor, bool]:
    """The best closed subset of the closed set `candidates`, and whether it was proved best."""
    from scipy.optimize import LinearConstraint, milp  # half a second that most programs never need

    keep = candidates.numpy()
    structure = hierarchy.structure
    children = np.repeat(np.arange(len(keep)), np.diff(structure.parent_start))
    used = keep[children]
    number = np.cumsum(keep) - 1
    identity = scipy.sparse.eye_array(int(keep.sum()), format="csr")
    child_minus_parent = identity[number[children[used]]] - identity[number[structure.parents[used]]]
    values = gains.numpy()[keep]
    result = milp(
        -values / np.abs(values).max() * SCALE,
        constraints=[
            LinearConstraint(child_minus_parent, ub=0),
            LinearConstraint(np.ones((1, len(values))), ub=budget),
        ],
        integrality=np.ones(len(values)),
        bounds=(0, 1),
        options={"time_limit": time_limit, "mip_rel_gap": 0},
    )
    found = np.zeros(len(keep), bool)
    if result.x is not None:
        found[keep] = result.x > 0.5
    return torch.from_numpy(found), result.status == 0
