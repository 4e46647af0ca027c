"""The forms that a target takes, and their one reading: label sets, hard or soft, or the indices of labels."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from ._util.checks import as_tensor, can_look_at, check_range, check_same_shape, check_sets, check_width
from ._util.devices import map_tensors
from .errors import InputError
from .hierarchy import Hierarchy
from .hierarchy.passes import LabelGraph, graph_of

IGNORED = -100  # the index of a row that does not count, as in `cross_entropy`
SOFT_ROUNDING = 1e-4  # by which a soft target may pass its parent's, or 1


class Truth(NamedTuple):
    """A checked target, with all that says how it counts.

    Attributes:
        target: Label sets of shape (..., labels), `bool` or soft; or `int64` indices of shape (...), each of which
            stands for a label and its ancestors. The index after the last label stands for the empty set.
        weights: Of shape (...), and 0 where an index was ignored.
        known: Of shape (..., labels).
        unknown_below: Whether a row that stops at an inner label says nothing about its children.
    """

    target: Tensor
    weights: Tensor | None = None
    known: Tensor | None = None
    unknown_below: bool = False

    @property
    def has_indices(self) -> bool:
        return self.target.dtype == torch.int64

    @property
    def rows(self) -> torch.Size:
        return self.target.shape if self.has_indices else self.target.shape[:-1]

    def sets(self, hierarchy: Hierarchy) -> Tensor:
        if not self.has_indices:
            return self.target
        return spread(self.target, len(hierarchy), graph_of(hierarchy, self.target.device).fill)

    def sets_and_known(self, hierarchy: Hierarchy) -> tuple[Tensor, Tensor | None]:
        """The label sets, and where they are known by the mask and by `unknown_below`; None for everywhere."""
        sets = self.sets(hierarchy)
        if not self.unknown_below:
            return sets, self.known

        graph = graph_of(hierarchy, sets.device)
        above = graph.known(sets)
        if hierarchy.is_exclusive and not hierarchy.is_tree:  # the path may end below, and bring its other parents
            above = sets | ~graph.fill(~above)
        return sets, both_known(above, self.known)

    def part(self, axis: int, start: int, length: int) -> "Truth":
        return map_tensors(lambda rows: rows.narrow(axis, start, length), self)


def read_truth(
    target: Any,
    labels: int,
    rows: Sequence[int] | None,
    weights: Any = None,
    known: Any = None,
    *,
    can_be_soft: bool = False,
    ignore_index: int = IGNORED,
) -> Truth:
    """Check a target in any form. Whether label sets are closed is left to `check_closed`.

    Args:
        rows: The shape of the predictions without their labels, which tells indices from label sets. None if it
            is not known yet.
    """
    target = as_dense(target)
    if not are_indices(target, labels, rows):
        if rows is not None and target.shape != (*rows, labels):
            raise InputError(
                f"target must be label sets of shape {(*rows, labels)}, one column per label, or whole-number "
                f"indices of shape {tuple(rows)}; found {target.dtype} of shape {tuple(target.shape)}"
            )
        target = check_target(target, labels, can_be_soft and known is None)
        like_sets, counts = target, None
    else:
        target, counts = _checked_indices(target.long(), labels, ignore_index)
        like_sets = target[..., None].expand(*target.shape, labels)

    weights = None if weights is None else check_weights(weights, like_sets)
    if counts is not None:
        weights = counts.float() if weights is None else weights * counts
    return Truth(target, weights, None if known is None else check_known(known, like_sets))


def as_dense(target: Any) -> Tensor:
    return as_tensor(target.toarray() if scipy.sparse.issparse(target) else target, "target").to_dense()


def sparse_rows(sets: Tensor) -> scipy.sparse.csr_array:
    """Ten times as fast as SciPy's own conversion."""
    labels = sets.shape[-1]
    cells = np.flatnonzero(sets.cpu().numpy())
    starts = np.searchsorted(cells, np.arange(sets.shape[:-1].numel() + 1) * labels)
    return scipy.sparse.csr_array((np.ones(len(cells), bool), cells % labels, starts), (len(starts) - 1, labels))


def are_indices(target: Tensor, labels: int, rows: Sequence[int] | None) -> bool:
    if target.dtype == torch.bool or target.is_floating_point():
        return False
    if rows is not None:
        return target.shape == tuple(rows)

    # Only where a sequence or a map happens to be as wide as the labels are many must the values tell.
    return target.ndim < 2 or target.shape[-1] != labels or (can_look_at(target) and not _is_binary(target))


def _is_binary(values: Tensor) -> bool:
    return bool((values == values.bool()).all())


def _checked_indices(indices: Tensor, labels: int, ignore_index: int) -> tuple[Tensor, Tensor | None]:
    """With the last label, which is a leaf, in the ignored rows; and which rows count, unless all are seen to."""
    counts = indices != ignore_index
    indices = indices.where(counts, labels - 1)
    if not can_look_at(indices):  # an index out of range must then fail in the lookup, and not be the empty set
        return indices + (indices == labels), counts

    must = f"be columns of the hierarchy, from 0 to {labels - 1}, or {ignore_index} to be ignored"
    return check_range(indices, "a target's indices", 0, labels - 1, must), None if counts.all() else counts


def spread(indices: Tensor, labels: int, along: Callable[[Tensor], Tensor]) -> Tensor:
    """For each index the set of its label alone, after a pass `along` the hierarchy."""
    if indices.numel() > labels + 1:  # each label is then passed only once
        table = along(torch.eye(labels + 1, labels, dtype=torch.bool, device=indices.device)).contiguous()
        return table.index_select(0, indices.flatten()).reshape(*indices.shape, labels)

    alone = torch.zeros(*indices.shape, labels + 1, dtype=torch.bool, device=indices.device)
    return along(alone.scatter_(-1, indices[..., None], True)[..., :-1])


def check_target(target: Any, labels: int, can_be_soft: bool = False) -> Tensor:
    """Label sets are bool. A soft target is a weighted mean of them, and stays floats."""
    target = check_width(as_dense(target), "target", labels)
    is_soft = target.is_floating_point() and not (can_look_at(target) and _is_binary(target))
    if is_soft and can_be_soft:
        wide = target.to(torch.promote_types(target.dtype, torch.float32))
        return check_range(wide, "target", 0, 1 + SOFT_ROUNDING, "lie in [0, 1]")
    if is_soft and can_look_at(target):
        raise InputError(
            f"target must be label sets (bool, or 0 and 1); found {float(target[target != target.bool()][0]):.6g}. "
            "A soft target serves only a loss without known or unknown_below; with those, blend two targets' losses"
        )
    return check_sets(target, "target", labels)


def check_closed(target: Tensor, graph: LabelGraph) -> None:
    """It looks only at the labels that some row has, which in a large hierarchy are few."""
    if not can_look_at(target):
        return

    rows = target.reshape(-1, target.shape[-1])
    edges = rows.any(0).index_select(0, graph.edge_child).nonzero()[:, 0]
    children = graph.edge_child[edges]
    parents = rows[:, graph.edge_parent[edges]]
    is_orphan = rows[:, children] > (parents + SOFT_ROUNDING if rows.is_floating_point() else parents)
    if is_orphan.any():
        row, edge = is_orphan.nonzero()[0].tolist()
        index = [row, int(children[edge])]
        raise InputError(f"target has a label without its parents at {index}; hierarchy.encode adds them")


def check_known(known: Any, target: Tensor) -> Tensor:
    known = check_sets(known, "known", target.shape[-1])
    check_same_shape(target=target, known=known)
    return known.to(target.device)


def both_known(one: Tensor | None, other: Tensor | None) -> Tensor | None:
    """None stands for everywhere."""
    return other if one is None else one if other is None else one & other


def check_weights(weights: Any, target: Tensor) -> Tensor:
    weights = one_per_row(weights, "weights", target).float()
    return check_range(weights, "weights", 0, torch.finfo(weights.dtype).max, "be finite and not negative")


def one_per_row(values: Any, name: str, target: Tensor) -> Tensor:
    """One value for a whole map or sequence stands for each of its positions."""
    tensor = as_tensor(values, name)
    rows = target.shape[:-1]
    if tensor.shape != rows and tensor.shape != rows[:1]:
        raise InputError(f"{name} must have shape {tuple(rows)}, one per row; found {tuple(tensor.shape)}")
    return tensor.to(target.device).reshape((*tensor.shape, *[1] * (len(rows) - tensor.ndim))).expand(rows)
