"""How often each label is true in some rows, and how often it could have been."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from ..errors import InputError
from .core import Hierarchy
from .passes import graph_of

CHUNK_ENTRIES = 1 << 21
CHUNK_ROWS = 10_000


class LabelCounts(NamedTuple):
    """Per label, the rows that have it, those that its head learns from, and those in which it is known."""

    positives: Tensor
    eligible: Tensor
    known: Tensor


def count_labels(target: scipy.sparse.csr_array, hierarchy: Hierarchy, unknown_below: bool = False) -> LabelCounts:
    rows, labels = target.shape
    positives = torch.from_numpy(np.bincount(target.indices, minlength=labels))
    if not unknown_below:
        return LabelCounts(positives, _count_eligible(target, hierarchy, positives), torch.full((labels,), rows))

    graph = graph_of(hierarchy, torch.device("cpu"))
    eligible = torch.zeros_like(positives)
    known = torch.zeros_like(positives)
    for chunk in _chunks(target, max(1, CHUNK_ENTRIES // labels)):
        dense = torch.from_numpy(chunk.toarray())
        is_known = graph.known(dense)
        eligible += (graph.eligible(dense) & is_known).sum(0)
        known += is_known.sum(0)

    return LabelCounts(positives, eligible, known)


def most_specific(target: scipy.sparse.csr_array, hierarchy: Hierarchy) -> scipy.sparse.csr_array:
    """The labels that are on and have no child on."""
    return scipy.sparse.csr_array(target > parents_of(target, hierarchy))


def labels_by_row(sets: scipy.sparse.csr_array) -> list[list[int]]:
    """Each row's columns, in rising order."""
    return [sorted(labels.tolist()) for labels in np.split(sets.indices, sets.indptr[1:-1])]


def terminals_of(
    target: scipy.sparse.csr_array,
    hierarchy: Hierarchy,
    unknown_below: bool,
    unknown: scipy.sparse.csr_array | None = None,
) -> list[str]:
    """As `Hierarchy.row_terminals`. A row ends only where all the labels just below are known to be off."""
    ends = most_specific(target, hierarchy)
    is_empty = np.diff(target.indptr) == 0
    if unknown is not None:
        ends = ends > parents_of(unknown, hierarchy)
        is_empty &= ~(unknown @ (np.diff(hierarchy.structure.parent_start) == 0))

    last_labels = np.unique(ends.indices)
    inner = [hierarchy.names[label] for label in last_labels[~hierarchy.leaves.numpy()[last_labels]]]
    return inner * (not unknown_below) + [""] * bool(is_empty.any())


def check_sparse_closed(target: scipy.sparse.csr_array, hierarchy: Hierarchy) -> None:
    rows, _ = (parents_of(target, hierarchy) > target).nonzero()
    if len(rows):
        raise InputError(f"target has a label without its parents in row {rows[0]}; hierarchy.encode adds them")


def parents_of(sets: scipy.sparse.csr_array, hierarchy: Hierarchy) -> scipy.sparse.csr_array:
    structure = hierarchy.structure
    edges = (np.ones(len(structure.parents), bool), structure.parents, structure.parent_start)
    return sets @ scipy.sparse.csr_array(edges, (len(hierarchy),) * 2)


def _count_eligible(target: scipy.sparse.csr_array, hierarchy: Hierarchy, positives: Tensor) -> Tensor:
    start, parents = hierarchy.structure.given()
    needed = np.diff(start)
    given = scipy.sparse.csr_array((np.ones(len(parents), np.int32), parents, start), (len(hierarchy),) * 2)
    eligible = np.where(needed == 0, target.shape[0], (given @ positives.numpy()) * (needed == 1))

    joins = np.flatnonzero(needed > 1)
    for chunk in _chunks(target, CHUNK_ROWS) if len(joins) else ():
        parents_on = chunk @ given[joins].T
        is_complete = parents_on.data == needed[joins][parents_on.indices]
        eligible[joins] += np.bincount(parents_on.indices[is_complete], minlength=len(joins))

    return torch.from_numpy(eligible)


def _chunks(target: scipy.sparse.csr_array, rows: int) -> Iterator[scipy.sparse.csr_array]:
    return (target[start : start + rows] for start in range(0, target.shape[0], rows))
