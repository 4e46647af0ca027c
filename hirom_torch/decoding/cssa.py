"""CSSA and CSSAG (Bi and Kwok, 2011): an order of the labels in which every prefix is closed.

On a tree it also runs in tensor operations, for a whole batch on its own device. CSSA's groups are the blocks of the
isotonic regression of the scores (parent >= child). They are found from the other end: start from whole trees and,
in every block at once, cut off the parts that lie below the block's mean. About log(labels) rounds are usual.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .._util.checks import as_tensor, check_count, check_scores
from .._util.devices import widest_float
from ..errors import InputError
from ..hierarchy import Hierarchy
from ..hierarchy.passes import LabelGraph, by_label, graph_of
from . import kernels
from .batching import eager, in_chunks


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
    sizes = _sizes(len(hierarchy) if size is None else size, scores).clamp(max=len(hierarchy))
    return in_chunks(lambda chunk, rows: select_prefix(chunk, hierarchy, sizes[rows], size is None), scores)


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


def select_prefix(scores: Tensor, hierarchy: Hierarchy, sizes: Tensor, best_prefix: bool) -> Tensor:
    """Each row's first `sizes` labels, or with `best_prefix` the best prefix of those."""
    if not _in_tensor_operations(scores, hierarchy):
        per_row = sizes.cpu().contiguous().numpy()
        pred = kernels.run(kernels.cssa_rows, scores.cpu().double(), hierarchy, best_prefix, per_row=per_row)
        return pred.to(scores.device)

    order, values = isotonic_order(scores, graph_of(hierarchy, scores.device))
    indices = torch.arange(len(hierarchy), device=scores.device)
    sizes = sizes.to(scores.device)[:, None]
    if best_prefix:
        # Groups of positive value are worth having whole. Only a budget can make a cut one the best.
        whole = (values > 0).sum(1, keepdim=True)
        sums = (scores.gather(1, order).to(values.dtype) * (indices < sizes)).cumsum(1)
        best = torch.nn.functional.pad(sums, (1, 0)).argmax(1, keepdim=True)
        sizes = torch.where(whole <= sizes, whole, best.minimum(sizes))
    return torch.zeros_like(order, dtype=torch.bool).scatter_(1, order, indices < sizes)


def _in_tensor_operations(scores: Tensor, hierarchy: Hierarchy) -> bool:
    return hierarchy.is_tree and not kernels.preferred_for(scores)


def _sizes(size: int | Tensor | Sequence[int], scores: Tensor) -> Tensor:
    sizes = as_tensor(size, "size")
    if sizes.ndim == 0:
        return sizes.new_full((scores.shape[:-1].numel(),), check_count(sizes.item(), "size"))
    if sizes.shape != scores.shape[:-1]:
        raise InputError(
            f"size must be one number, or one per row with shape {tuple(scores.shape[:-1])}; found {tuple(sizes.shape)}"
        )

    if sizes.numel():
        check_count(sizes.min().item(), "size")
    return sizes.reshape(-1).long()


def isotonic_order(scores: Tensor, graph: LabelGraph) -> tuple[Tensor, Tensor]:
    """The labels of each row in CSSA's order, and the value of each label's group."""
    values = by_label(scores).to(widest_float(scores.device))
    labels = torch.arange(len(values), device=values.device)[:, None].expand_as(values)
    starts_block = (graph.main_parent < 0)[:, None].expand_as(values).clone()
    while True:
        top = graph.accumulate(torch.where(starts_block, labels, 0).T, torch.maximum).T
        totals = torch.zeros_like(values).scatter_add_(0, top, values).gather(0, top)
        sizes = torch.zeros_like(values).scatter_add_(0, top, torch.ones_like(values)).gather(0, top)
        cuts = _cuts(values * sizes - totals, starts_block, graph)
        if not cuts.any():
            break
        starts_block |= cuts

    means = graph.accumulate((totals / sizes).T, torch.minimum)  # so that rounding cannot invert a pair
    by_group = top.T.argsort(dim=1, stable=True)
    return by_group.gather(1, means.gather(1, by_group).argsort(dim=1, descending=True, stable=True)), means


def _cuts(excess: Tensor, starts_block: Tensor, graph: LabelGraph) -> Tensor:
    """Where the best upper part of each block ends, given each score's excess over the block's mean."""
    inside = ~starts_block
    for level in graph.levels[:0:-1]:
        excess.index_add_(0, graph.main_parent[level], excess[level].clamp(min=0) * inside[level])
    upper = starts_block | (excess >= 0)
    for level in graph.levels[1:]:
        upper[level] &= starts_block[level] | upper[graph.main_parent[level]]
    return inside & (excess <= 0) & upper[graph.main_parent]
