"""A hierarchy as integer arrays. Labels are numbered level by level, so parents come first."""

from collections.abc import Collection, Iterable, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

import numpy as np
import scipy.sparse

from .._util import limits
from ..errors import InputError


class Structure(NamedTuple):
    """Lists per label are packed: label i owns `parents[parent_start[i]:parent_start[i + 1]]`.

    Each label has a *main* parent in the level just above it (-1 at the top), and these edges form a
    spanning forest. Its *extras* are the ancestors that are neither its main parent nor above that parent.

    `conditioning_parent` has one parent for each label (-1 at the top). It is empty under the product over all
    ancestors, where a marginal is the main parent's, times the label's probability, times those of its extras.
    """

    parent_start: np.ndarray
    parents: np.ndarray
    child_start: np.ndarray
    children: np.ndarray
    level_start: np.ndarray
    main_parent: np.ndarray
    extra_start: np.ndarray
    extras: np.ndarray
    conditioning_parent: np.ndarray = np.zeros(0, np.int32)

    @property
    def is_conditioned(self) -> bool:
        return len(self.conditioning_parent) > 0

    @property
    def chain_parent(self) -> np.ndarray:
        """One parent for each label (-1 at the top): the conditioning parent, if the labels have those."""
        return self.conditioning_parent if self.is_conditioned else self.main_parent

    @property
    def joins(self) -> list[int]:
        """The labels that have several parents."""
        return np.flatnonzero(np.diff(self.parent_start) > 1).tolist()

    def parents_of(self, label: int) -> list[int]:
        return self.parents[self.parent_start[label] : self.parent_start[label + 1]].tolist()

    def children_of(self, label: int) -> list[int]:
        return self.children[self.child_start[label] : self.child_start[label + 1]].tolist()

    def lineage(self, labels: Iterable[int]) -> list[int]:
        """Those labels and their ancestors, in rising order."""
        found = set(labels)
        stack = list(found)
        while stack:
            fresh = set(self.parents_of(stack.pop())) - found
            found |= fresh
            stack += fresh
        return sorted(found)

    def given(self) -> tuple[np.ndarray, np.ndarray]:
        """The parents that each label's probability is conditional on, packed."""
        if not self.is_conditioned:
            return self.parent_start, self.parents

        below_top = np.flatnonzero(self.conditioning_parent >= 0)
        return pack(below_top, self.conditioning_parent[below_top], len(self.conditioning_parent))


def pack(owners: np.ndarray, values: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Group `values` by owner, as (start of each owner's run, values)."""
    start = np.concatenate([[0], np.cumsum(np.bincount(owners, minlength=count))])
    return start.astype(np.int32), values[np.lexsort((values, owners))].astype(np.int32)


def sparse_rows(rows: Sequence[Collection[int]], width: int) -> scipy.sparse.csr_array:
    """Bool rows from the columns that are on in each."""
    start = np.cumsum([0, *map(len, rows)], dtype=np.int32)
    columns = np.fromiter((column for row in rows for column in row), np.int32, start[-1])
    return scipy.sparse.csr_array((np.ones(len(columns), bool), columns, start), shape=(len(rows), width))


def find_depths(names: Sequence[str], edges: np.ndarray) -> np.ndarray:
    """The longest way down to each label, counting the top level as 1. Refuses a cycle."""
    start, children = pack(edges[:, 0], edges[:, 1], len(names))
    waiting = np.bincount(edges[:, 1], minlength=len(names))
    depths = np.zeros(len(names), dtype=np.int32)
    level = np.flatnonzero(waiting == 0)
    depth = 0
    while len(level):
        depth += 1
        limits.check("the depth of the hierarchy", depth, limits.DEPTH)
        depths[level] = depth
        sizes = start[level + 1] - start[level]
        below = children[np.repeat(start[level] - np.cumsum(sizes) + sizes, sizes) + np.arange(sizes.sum())]
        reached, times = np.unique(below, return_counts=True)
        waiting[reached] -= times
        level = reached[waiting[reached] == 0]

    try:  # the labels that were never reached lie on a cycle, or below one
        left = sorted(edges[(depths[edges] == 0).all(axis=1), ::-1].tolist())
        TopologicalSorter({names[child]: [names[parent]] for child, parent in left}).prepare()
    except CycleError as error:
        raise InputError("the hierarchy has a cycle: " + " -> ".join(error.args[1])) from None
    return depths


def build_structure(edges: np.ndarray, depths: np.ndarray) -> Structure:
    """Index (parent, child) pairs of labels that are already sorted by depth."""
    count = len(depths)
    parent_start, parents = pack(edges[:, 1], edges[:, 0], count)
    child_start, children = pack(edges[:, 0], edges[:, 1], count)
    level_start = np.searchsorted(depths, np.arange(1, depths[-1] + 2)).astype(np.int32)
    main_parent = np.full(count, -1, dtype=np.int32)
    main_parent[level_start[1] :] = parents[parent_start[level_start[1] + 1 :] - 1]
    extra_start, extras = _find_extras(parent_start, parents)
    return Structure(parent_start, parents, child_start, children, level_start, main_parent, extra_start, extras)


def _find_extras(parent_start: np.ndarray, parents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    count = len(parent_start) - 1
    sizes = np.zeros(count + 1, dtype=np.int32)
    found = [np.zeros(0, dtype=np.int32)]
    lineages: list[np.ndarray] = []
    last_needed_by = np.full(count, -1, dtype=np.int32)
    pairs = 0
    joins = np.flatnonzero(np.diff(parent_start) > 1)
    for label in range(joins[-1] + 1 if len(joins) else 0):
        above = [lineages[parent] for parent in parents[parent_start[label] : parent_start[label + 1]]]
        if len(above) > 1:
            last_needed_by[above[-1]] = label
            others = np.concatenate(above[:-1])
            found.append(np.unique(others[last_needed_by[others] != label]))
            sizes[label + 1] = len(found[-1])
            above = [above[-1], found[-1]]
        lineages.append(np.concatenate([*above, np.array([label], dtype=np.int32)]))
        pairs += len(lineages[-1]) - 1
        limits.check("the number of ancestor pairs so far", pairs, limits.ANCESTOR_PAIRS)
    return np.cumsum(sizes, dtype=np.int32), np.concatenate(found)


def share_costs(structure: Structure) -> np.ndarray:
    """The root costs 1, each node shares its cost among its children, and a child adds up its shares."""
    start = structure.parent_start
    levels = structure.level_start
    child_counts = np.diff(structure.child_start)
    costs = np.full(len(child_counts), 1 / levels[1])
    for first, last in zip(levels[1:-1], levels[2:]):
        parents = structure.parents[start[first] : start[last]]
        shares = costs[parents] / child_counts[parents]
        costs[first:last] = np.add.reduceat(shares, start[first:last] - start[first])
    return costs
