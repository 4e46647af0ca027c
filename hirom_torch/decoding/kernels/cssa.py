"""Condense, sort and select, for trees (CSSA) and DAGs (CSSAG). A group is named by one of its labels."""

import numpy as np

from ..._util.jit import inlined, kernel
from ...hierarchy import Structure


@kernel
def cssa_order_rows(scores: np.ndarray, out: np.ndarray, unused: np.ndarray, graph: Structure) -> None:
    for row in range(len(scores)):
        _select(scores[row], out[row], graph, scores.shape[1], False)


@kernel
def cssa_rows(scores: np.ndarray, out: np.ndarray, sizes: np.ndarray, graph: Structure, best_prefix: bool) -> None:
    """The first `sizes[row]` labels, or with `best_prefix` their shortest prefix of largest sum."""
    order = np.empty(scores.shape[1], np.int64)
    for row in range(len(scores)):
        size = _select(scores[row], order, graph, sizes[row], best_prefix)
        if best_prefix:
            # Summing only since the last best prefix keeps tiny gains from vanishing beside large ones.
            since_best, best = 0.0, 0
            for index in range(size):
                since_best += scores[row, order[index]]
                if since_best > 0:
                    since_best, best = 0.0, index + 1
            size = best
        out[row] = False
        for index in range(size):
            out[row, order[index]] = True


@inlined
def _find(group_of: np.ndarray, label: int) -> int:
    while group_of[label] != label:
        group_of[label] = group_of[group_of[label]]
        label = group_of[label]
    return label


@inlined
def _ahead(value: float, group: int, other_value: float, other_group: int) -> bool:
    return (value > other_value) | ((value == other_value) & (group < other_group))


@inlined
def _sift_down(values: np.ndarray, groups: np.ndarray, size: int, index: int) -> None:
    value, group = values[index], groups[index]
    child = 2 * index + 1
    while child < size:
        right = min(child + 1, size - 1)
        child += _ahead(values[right], groups[right], values[child], groups[child])
        if not _ahead(values[child], groups[child], value, group):
            break
        values[index], groups[index] = values[child], groups[child]
        index, child = child, 2 * child + 1
    values[index], groups[index] = value, group


@inlined
def _push(values: np.ndarray, groups: np.ndarray, index: int, value: float, group: int) -> None:
    while index > 0:
        parent = (index - 1) >> 1
        if not _ahead(value, group, values[parent], groups[parent]):
            break
        values[index], groups[index] = values[parent], groups[parent]
        index = parent
    values[index], groups[index] = value, group


@kernel
def _select(scores: np.ndarray, order: np.ndarray, graph: Structure, wanted: int, gainful: bool) -> int:
    """Write up to `wanted` labels to `order`; if `gainful`, stop once no positive score is left."""
    count, parents = len(scores), graph.parents
    totals, sizes = np.empty(count), np.ones(count, np.int32)
    group_of, next_member = np.empty(count, np.int32), np.empty(count, np.int32)
    selected, mark = np.zeros(count, np.bool_), np.zeros(count, np.int64)
    # Each group's edges to parents form a linked list, tidied whenever it is read.
    first_edge, last_edge = np.empty(count, np.int32), np.empty(count, np.int32)
    next_edge = np.arange(1, len(parents) + 1).astype(np.int32)
    values, groups = np.empty(count + 1), np.empty(count + 1, np.int32)
    merging, stack, cursor = np.empty(count, np.int32), np.empty(count, np.int32), np.empty(count, np.int32)
    positives = 0
    for label in range(count):
        totals[label] = values[label] = scores[label]
        group_of[label] = next_member[label] = groups[label] = label
        first_edge[label], last_edge[label] = graph.parent_start[label], graph.parent_start[label + 1] - 1
        if last_edge[label] < first_edge[label]:
            first_edge[label] = -1
        else:
            next_edge[last_edge[label]] = -1
        positives += scores[label] > 0
    for index in range(count // 2 - 1, -1, -1):
        _sift_down(values, groups, count, index)

    queued, done, stamp = count, 0, 0
    while done < wanted and queued and (positives or not gainful):
        value, group = values[0], groups[0]
        queued -= 1
        values[0], groups[0] = values[queued], groups[queued]
        _sift_down(values, groups, queued, 0)
        if group_of[group] != group or selected[group] or value != totals[group] / sizes[group]:
            continue  # an entry from before a merge

        stamp += 2
        mark[group] = stamp
        lowest, lowest_value, open_parents = -1, np.inf, 0
        edge, first_edge[group] = first_edge[group], -1
        while edge >= 0:
            parent, following = _find(group_of, parents[edge]), next_edge[edge]
            if not selected[parent] and mark[parent] != stamp:
                mark[parent] = stamp
                if open_parents == 0:
                    last_edge[group] = edge
                next_edge[edge], first_edge[group] = first_edge[group], edge
                open_parents += 1
                if _ahead(lowest_value, lowest, totals[parent] / sizes[parent], parent):
                    lowest, lowest_value = parent, totals[parent] / sizes[parent]
            edge = following

        if open_parents == 0:
            selected[group] = True
            member = group
            for index in range(done, done + sizes[group]):
                order[index], member = member, next_member[member]
                positives -= scores[order[index]] > 0
            if sizes[group] > 1:
                _sort(order[done : done + sizes[group]])
            done += sizes[group]
            continue

        merging[0], merges = group, 1
        if open_parents > 1:
            # Groups on a way up from this one to `lowest` would form a cycle, so they merge too.
            # A depth-first search marks a group `stamp` when seen, and `stamp + 1` if it leads there.
            stamp += 2
            mark[group], mark[lowest] = stamp, stamp + 1
            stack[0], cursor[0], top, merges = group, first_edge[group], 0, 0
            while top >= 0:
                current, edge = stack[top], cursor[top]
                if edge < 0:
                    top -= 1
                    if mark[current] == stamp + 1:
                        merging[merges] = current
                        merges += 1
                    continue
                parent = _find(group_of, parents[edge])
                if mark[parent] < stamp and not selected[parent]:
                    top += 1
                    mark[parent], stack[top], cursor[top] = stamp, parent, first_edge[parent]
                    continue
                if mark[parent] == stamp + 1:
                    mark[current] = stamp + 1
                cursor[top] = next_edge[edge]
                if (parent == current or selected[parent]) and edge == first_edge[current]:
                    first_edge[current] = next_edge[edge]

        for index in range(merges):
            other = merging[index]
            group_of[other] = lowest
            totals[lowest] += totals[other]
            sizes[lowest] += sizes[other]
            next_member[lowest], next_member[other] = next_member[other], next_member[lowest]
            if open_parents > 1:  # otherwise its only edge now lies inside the group
                if first_edge[lowest] < 0:
                    last_edge[lowest] = last_edge[other]
                next_edge[last_edge[other]], first_edge[lowest] = first_edge[lowest], first_edge[other]
        _push(values, groups, queued, totals[lowest] / sizes[lowest], lowest)
        queued += 1
    return min(done, wanted)


@kernel
def _sort(labels: np.ndarray) -> None:
    """Shell sort: groups are mostly tiny, and numba's own sort allocates on every call."""
    gap = len(labels)
    while gap > 1:
        gap = max(gap * 5 // 11, 1)
        for end in range(gap, len(labels)):
            label, index = labels[end], end
            while index >= gap and labels[index - gap] > label:
                labels[index] = labels[index - gap]
                index -= gap
            labels[index] = label
