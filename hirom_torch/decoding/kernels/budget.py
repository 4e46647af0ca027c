"""The best closed set within a label budget: a knapsack on a tree, branch and bound on a DAG.

The answer lies inside the best set without a budget, since cutting a closed set down to that one never
loses gain. So only those labels are looked at, renumbered from 0 in their own order.
"""

import numpy as np

from ..._util.jit import kernel
from ...hierarchy import Structure
from .closure import best_set

SOLVED, UNPROVED, TOO_LARGE = 0, 1, 2
FREE, TAKEN, BARRED = 0, 1, 2


@kernel
def budget_rows(
    gains: np.ndarray,
    out: np.ndarray,
    status: np.ndarray,
    graph: Structure,
    budget: int,
    most_entries: int,
    most_work: int,
) -> None:
    index = np.empty(gains.shape[1], np.int32)
    for row in range(len(gains)):
        on = out[row]
        best_set(gains[row], on, graph)
        labels = np.flatnonzero(on)
        if len(labels) <= budget:
            continue
        if len(labels) * budget > most_entries:
            status[row] = TOO_LARGE
            continue
        start = np.zeros(len(labels) + 1, np.int32)
        for i, label in enumerate(labels):
            index[label] = i
            start[i + 1] = start[i] + graph.parent_start[label + 1] - graph.parent_start[label]
        parents, values = np.empty(start[-1], np.int32), np.empty(len(labels))
        for i, label in enumerate(labels):
            values[i] = gains[row, label]
            for k in range(start[i + 1] - start[i]):
                parents[start[i] + k] = index[graph.parents[graph.parent_start[label] + k]]
        chosen, status[row] = _branch_and_bound(values, start, parents, budget, most_work)
        for i, label in enumerate(labels):
            on[label] = chosen[i]


@kernel
def _branch_and_bound(
    gains: np.ndarray, start: np.ndarray, parents: np.ndarray, budget: int, most_work: int
) -> tuple[np.ndarray, int]:
    """Bound by letting each label need only one parent, and branch on a parent that this leaves out.

    On a tree nothing is ever left out, so the first bound is the answer.
    """
    count = len(gains)
    best, best_gain, best_size = np.zeros(count, np.bool_), 0.0, 0
    pending, work = [np.zeros(count, np.int8)], 0
    while len(pending):
        if work > most_work:
            return best, UNPROVED
        state = pending.pop()
        work += count * (budget + 20)
        on = _relaxed_best(gains, start, parents, state, budget)
        gain, size = _total(gains, on)
        if size > budget or gain < best_gain or (gain == best_gain and size >= best_size):
            continue
        missing = -1
        for label in range(count):
            for edge in range(start[label], start[label + 1]):
                if on[label] and not on[parents[edge]]:
                    on[label] = False
                    missing = parents[edge] if missing < 0 else missing
        gain, size = _total(gains, on)
        if gain > best_gain or (gain == best_gain and size < best_size):
            best, best_gain, best_size = on, gain, size
        if missing >= 0:
            taken = state.copy()
            state[missing], taken[missing] = BARRED, TAKEN
            for label in range(missing, -1, -1):
                if taken[label] == TAKEN:
                    for edge in range(start[label], start[label + 1]):
                        taken[parents[edge]] = TAKEN
            pending.append(state)
            pending.append(taken)
    return best, SOLVED


@kernel
def _total(gains: np.ndarray, on: np.ndarray) -> tuple[float, int]:
    gain, size = 0.0, 0
    for label in range(len(gains)):
        gain += gains[label] * on[label]
        size += on[label]
    return gain, size


@kernel
def _relaxed_best(
    gains: np.ndarray, start: np.ndarray, parents: np.ndarray, state: np.ndarray, budget: int
) -> np.ndarray:
    """The taken labels, and the best free ones if each needed only its deepest free parent."""
    count = len(gains)
    on = state == TAKEN
    room = budget - on.sum()
    if room <= 0:
        return on
    above = np.full(count, count, np.int32)  # `count` stands for the root
    need = np.zeros(count + 1, np.int32)  # at least this many free labels come with each one
    for label in range(count):
        if state[label] == BARRED:
            need[label] = room + 1
        elif state[label] == FREE:
            free_parents = 0
            for edge in range(start[label], start[label + 1]):
                parent = parents[edge]
                free_parents += not on[parent]
                if not on[parent] and need[parent] >= need[above[label]]:
                    above[label] = parent
            need[label] = min(max(need[above[label]], free_parents), room) + 1
    span = np.zeros(count + 1, np.int32)
    for label in range(count - 1, -1, -1):
        if 0 < need[label] <= room:
            span[label] += 1
            span[above[label]] += span[label]
    preorder, next_index = np.empty(span[count], np.int32), np.zeros(count + 1, np.int32)
    for label in range(count):
        if span[label]:
            index = next_index[above[label]]
            preorder[index], next_index[label] = label, index + 1
            next_index[above[label]] += span[label]
    _knapsack(gains, preorder, span, room, on)
    return on


@kernel
def _knapsack(gains: np.ndarray, preorder: np.ndarray, span: np.ndarray, room: int, on: np.ndarray) -> None:
    """Walk a forest in preorder: take a label and step into it, or skip its whole subtree."""
    best = np.zeros((len(preorder) + 1, room + 1))
    for index in range(len(preorder) - 1, -1, -1):
        gain, after = gains[preorder[index]], index + span[preorder[index]]
        for k in range(room):
            best[index, k + 1] = max(best[after, k + 1], gain + best[index + 1, k])
    while room > 0 and best[0, room - 1] == best[0, room]:
        room -= 1
    index = 0
    while room > 0 and index < len(preorder):
        label = preorder[index]
        if gains[label] + best[index + 1, room - 1] >= best[index + span[label], room]:
            on[label] = True
            index, room = index + 1, room - 1
        else:
            index += span[label]
