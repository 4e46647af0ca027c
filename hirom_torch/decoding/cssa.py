"""CSSA and CSSAG (Bi and Kwok, 2011): an order of the labels in which every prefix is closed.

On a tree it also runs in tensor operations, for a whole batch on its own device. CSSA's groups are the blocks of the
isotonic regression of the scores (parent >= child). From the leaves up, all labels of a level at once, each label
takes in as many of the best groups below it as raise its mean.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .._util.checks import as_tensor, check_count, check_scores
from .._util.devices import widest_float
from ..errors import InputError
from ..hierarchy import Hierarchy
from ..hierarchy.passes import LabelGraph, graph_of
from . import kernels
from .batching import eager, in_chunks

MOST_LEVELS = 32  # each takes two sorts, so a deeper tree is done sooner by the kernel


@eager
def cssa(scores: Tensor, hierarchy: Hierarchy, size: int | Tensor | Sequence[int] | None = None) -> Tensor:
    """The first `size` labels of `cssa_order` (Bi and Kwok, 2011).

    At a fixed size the set is closed and good, but not always the best: `best_set` is exact.

    Args:
        scores: Any real numbers, of shape (..., labels).
        hierarchy: The labels.
        size: One number, one per row, or None for the prefix with the largest sum of scores.

    Returns:
        Closed label sets: `bool` of shape (..., labels), on the input's device.

    >>> h.names_of(hr.cssa(torch.tensor([0.1, 0.4, 0.9, 0.0]), h, size=2))
    ['animal', 'animal > dog']
    """
    scores = check_scores(scores, "scores", len(hierarchy))
    sizes = _sizes(len(hierarchy) if size is None else size, scores)

    def select(chunk: Tensor, rows: slice) -> Tensor:
        return select_prefix(chunk, hierarchy, sizes if isinstance(sizes, int) else sizes[rows], size is None)

    return in_chunks(select, scores)


@eager
def cssa_order(scores: Tensor, hierarchy: Hierarchy) -> Tensor:
    """The columns of each row, in the order in which CSSA selects them.

    Groups of labels are taken by highest mean score. One that still lacks a parent merges with it, so a
    strong label pulls its ancestors forward. Within a group, parents come first.

    Args:
        scores: Any real numbers, of shape (..., labels).
        hierarchy: The labels.

    Returns:
        Column numbers of shape (..., labels). Every prefix of a row is a closed set.

    >>> hr.cssa_order(torch.tensor([0.1, 0.4, 0.9, 0.0]), h)
    tensor([0, 2, 1, 3])
    """

    def order(chunk: Tensor, _: slice) -> Tensor:
        if _in_tensor_operations(chunk, hierarchy):
            return isotonic_order(chunk, graph_of(hierarchy, chunk.device))[0]
        return kernels.run(kernels.cssa_order_rows, chunk.cpu().double(), hierarchy, dtype=np.int64)

    scores = check_scores(scores, "scores", len(hierarchy))
    return in_chunks(order, scores).to(scores.device)


def select_prefix(scores: Tensor, hierarchy: Hierarchy, sizes: Tensor | int, best_prefix: bool) -> Tensor:
    """Each row's first `sizes` labels, or with `best_prefix` the best prefix of those."""
    if not _in_tensor_operations(scores, hierarchy):
        per_row = torch.as_tensor(sizes).cpu().clamp(max=len(hierarchy)).expand(len(scores)).contiguous().numpy()
        pred = kernels.run(kernels.cssa_rows, scores.cpu().double(), hierarchy, best_prefix, per_row=per_row)
        return pred.to(scores.device)

    order, values = isotonic_order(scores, graph_of(hierarchy, scores.device))
    indices = torch.arange(len(hierarchy), device=scores.device)
    sizes = sizes if isinstance(sizes, int) else sizes.to(scores.device)[:, None]
    if best_prefix:
        # Groups of positive value are worth having whole. Only a budget can make a cut one the best.
        whole = (values > 0).sum(1, keepdim=True)
        sums = (scores.gather(1, order).to(values.dtype) * (indices < sizes)).cumsum(1)
        best = torch.nn.functional.pad(sums, (1, 0)).argmax(1, keepdim=True)
        sizes = torch.where(whole <= sizes, whole, best.clamp(max=sizes))
    return torch.zeros_like(order, dtype=torch.bool).scatter(1, order, (indices < sizes).expand_as(order))


def has_tensor_form(graph: LabelGraph) -> bool:
    return graph.is_tree and len(graph.levels) <= MOST_LEVELS


def _in_tensor_operations(scores: Tensor, hierarchy: Hierarchy) -> bool:
    return not kernels.preferred_for(scores) and has_tensor_form(graph_of(hierarchy, scores.device))


def _sizes(size: int | Tensor | Sequence[int], scores: Tensor) -> Tensor | int:
    sizes = as_tensor(size, "size")
    if sizes.ndim == 0:
        return check_count(sizes.item(), "size")
    if sizes.shape != scores.shape[:-1]:
        raise InputError(
            f"size must be one number, or one per row with shape {tuple(scores.shape[:-1])}; found {tuple(sizes.shape)}"
        )

    if sizes.numel():
        check_count(sizes.min().item(), "size")
    return sizes.reshape(-1).long()


def isotonic_order(scores: Tensor, graph: LabelGraph) -> tuple[Tensor, Tensor]:
    """The labels of each row in CSSA's order, and the value of each label's group."""
    scores = scores.to(widest_float(scores.device))
    labels = torch.arange(scores.shape[1], device=scores.device)
    values = scores.clone()
    tops = labels.expand_as(scores).clone()  # the first label of each group

    owners = labels.clone()  # the ancestor of each label in the level at hand
    for level in graph.levels[-2::-1]:
        own, below = slice(level.start, None), slice(level.stop, None)
        owners[below] = graph.main_parent[owners[below]]
        means = _best_means(scores[:, own], values[:, own], owners[own] - level.start, level.stop - level.start)

        ceilings = means.index_select(1, owners[below] - level.start)
        tops[:, below] = torch.where(values[:, below] > ceilings, owners[below], tops[:, below])
        values[:, own] = torch.cat([means, values[:, below].minimum(ceilings)], 1)

    by_group = tops.argsort(dim=1, stable=True)
    return by_group.gather(1, values.gather(1, by_group).argsort(dim=1, descending=True, stable=True)), values


def _best_means(scores: Tensor, values: Tensor, owners: Tensor, count: int) -> Tensor:
    """For each of the first `count` labels, the best mean of its score and those of the best groups that it owns."""
    order = torch.nn.functional.pad(values[:, count:], (count, 0), value=torch.inf).argsort(
        dim=1, descending=True, stable=True
    )
    in_order, by_owner = owners[order].sort(dim=1, stable=True)
    order = order.gather(1, by_owner)

    # Each owner now leads a run of its labels, which has the same place in every row.
    runs = owners.sort().values
    starts = torch.searchsorted(runs, runs)
    sums = torch.nn.functional.pad(scores.gather(1, order).cumsum(1), (1, 0))
    sizes = torch.arange(1, len(runs) + 1, device=runs.device) - starts

    # Rounding must not lift a mean above the last group that raised it.
    means = ((sums[:, 1:] - sums.index_select(1, starts)) / sizes).minimum(values.gather(1, order))
    return scores[:, :count].scatter_reduce(1, in_order, means, "amax")
