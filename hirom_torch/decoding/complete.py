"""Answers that end only at leaves, or where training rows end."""

import torch
from torch import Tensor

from ..hierarchy import Hierarchy
from ..hierarchy.passes import LabelGraph, by_label


def can_end_at(hierarchy: Hierarchy) -> Tensor:
    mask = hierarchy.leaves
    mask[[hierarchy.index(name) for name in hierarchy.row_terminals if name]] = True
    return mask


def best_complete(gains: Tensor, graph: LabelGraph, can_end: Tensor, can_be_empty: bool) -> Tensor:
    """Exact on a tree, and for one path a row. Otherwise each terminal goes by its own gain, with its ancestors."""
    if graph.is_exclusive:
        pred = torch.zeros_like(gains, dtype=torch.bool)
    else:
        pred = _best_subtree(gains, graph, can_end) if graph.is_tree else graph.fill((gains > 0) & can_end)

    # Where nothing gains and an answer is needed, the path of least loss stands in.
    best_gain, best_terminal = graph.accumulate(gains, torch.add).masked_fill(~can_end, -torch.inf).max(1, keepdim=True)
    takes_path = ~pred.any(1, keepdim=True) & ((best_gain > 0) | (not can_be_empty))
    return pred | graph.fill(torch.zeros_like(pred).scatter_(1, best_terminal, takes_path))


def _best_subtree(gains: Tensor, graph: LabelGraph, can_end: Tensor) -> Tensor:
    """From the leaves up. A label that cannot end must take its best child, even at a loss."""
    worth = by_label(gains).clone()
    is_taken = torch.zeros_like(worth, dtype=torch.bool)

    for level in graph.levels[:0:-1]:
        parents = graph.main_parent[level]
        is_taken[level] = (worth[level] > 0) | (_is_best_child(worth[level], parents) & ~can_end[parents, None])
        worth.index_add_(0, parents, worth[level] * is_taken[level])

    is_taken[graph.levels[0]] = worth[graph.levels[0]] > 0
    return graph.prune(is_taken.T)


def _is_best_child(worth: Tensor, parents: Tensor) -> Tensor:
    """Of shape (children, rows). The first among equals is."""
    families = parents[:, None].expand_as(worth)
    numbers = torch.arange(len(worth), device=worth.device)[:, None].expand_as(worth)

    def of_family(values: Tensor, how: str) -> Tensor:
        by_parent = values.new_zeros(int(parents.max()) + 1, values.shape[1])
        return by_parent.scatter_reduce_(0, families, values, how, include_self=False)[parents]

    return numbers == of_family(numbers.where(worth == of_family(worth, "amax"), len(worth)), "amin")
