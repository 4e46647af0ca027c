"""Scores of predicted label sets and of marginals. An empty denominator gives 0, never NaN."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from .._util.checks import as_tensor, check_probabilities, check_scores, check_sets
from ..functional import true_sets
from ..hierarchy import Hierarchy
from .curves import PrecisionCurve

LabelSets = Tensor | np.ndarray | Sequence[Sequence[str]]
"""Closed bool rows, or each row's label names."""

CALIBRATION_BINS = 15


def hierarchical_precision(pred: LabelSets, target: LabelSets, hierarchy: Hierarchy | None = None) -> Tensor:
    """The share of predicted labels, ancestors included, that are true (Kiritchenko et al., 2006).

    Args:
        pred: Closed label sets of shape (..., labels), or each row's label names.
        target: The true ones, in either form, or indices of shape (...).
        hierarchy: Needed for indices, and for names that are not paths.

    Returns:
        One number from 0 to 1.

    >>> float(hr.hierarchical_precision([["A"]], [["A > x"]]))
    1.0
    """
    return precision_of(_counts(pred, target, hierarchy))


def hierarchical_recall(pred: LabelSets, target: LabelSets, hierarchy: Hierarchy | None = None) -> Tensor:
    """The share of true labels, ancestors included, that are predicted (Kiritchenko et al., 2006).

    Args:
        pred: Closed label sets of shape (..., labels), or each row's label names.
        target: The true ones, in either form, or indices of shape (...).
        hierarchy: Needed for indices, and for names that are not paths.

    Returns:
        One number from 0 to 1.

    >>> float(hr.hierarchical_recall([["A"]], [["A > x"]]))
    0.5
    """
    return recall_of(_counts(pred, target, hierarchy))


def hierarchical_f1(pred: LabelSets, target: LabelSets, hierarchy: Hierarchy | None = None) -> Tensor:
    """The harmonic mean of hierarchical precision and recall, which is micro-F1 over closed sets.

    Args:
        pred: Closed label sets of shape (..., labels), or each row's label names.
        target: The true ones, in either form, or indices of shape (...).
        hierarchy: Needed for indices, and for names that are not paths.

    Returns:
        One number from 0 to 1.

    >>> float(hr.hierarchical_f1([["A > y"]], [["A > x"]]))
    0.5
    """
    return f1_of(_counts(pred, target, hierarchy).sum(-1))


def macro_f1(pred: LabelSets, target: LabelSets, hierarchy: Hierarchy | None = None) -> Tensor:
    """The mean F1 of all labels. One that is neither true nor predicted anywhere scores 0.

    Args:
        pred: Closed label sets of shape (..., labels), or each row's label names.
        target: The true ones, in either form, or indices of shape (...).
        hierarchy: Needed for indices, and for names that are not paths.

    Returns:
        One number from 0 to 1.

    >>> float(hr.macro_f1(hr.decode(probs, h), target, h))
    0.25
    """
    return f1_of(_counts(pred, target, hierarchy)).mean()


def micro_average_precision(
    marginals: Tensor, target: Tensor, hierarchy: Hierarchy | None = None, *, ignore: Iterable[str] = ()
) -> Tensor:
    """The exact area under the precision-recall steps of all rows and labels together (Vens et al., 2008).

    Args:
        marginals: Any scores, of shape (..., labels).
        target: True label sets, of shape (..., labels); or indices, of shape (...).
        hierarchy: Needed for indices, and for `ignore`.
        ignore: Labels to leave out.

    Returns:
        One number from 0 to 1.

    >>> round(float(hr.micro_average_precision(hr.marginals(probs, h), target)), 3)
    0.833
    """
    width = _width(marginals, hierarchy)
    marginals, target = counted_rows(check_scores(marginals, "marginals", width), target, hierarchy)
    kept = kept_labels(hierarchy, ignore) if ignore else slice(None)
    scores = marginals.detach().cpu()[..., kept].numpy()
    truth = target.cpu()[..., kept].numpy()
    curve = PrecisionCurve(scores[truth])
    curve.count(scores)
    return torch.tensor(curve.average_precision(), dtype=torch.float64)


def calibration_error(marginals: Tensor, target: Tensor, hierarchy: Hierarchy | None = None) -> Tensor:
    """How far marginals are from the observed rates, as a share of the true labels.

    Cells go into 15 equal bins. The gaps between each bin's expected and actual number of true labels are
    added up and divided by the number of true labels. Dividing by the number of cells, as is usual for
    one label, would give nearly 0 for any model of a large hierarchy.

    Args:
        marginals: Each label's probability, of shape (..., labels).
        target: True label sets, of shape (..., labels); or indices, of shape (...).
        hierarchy: Needed for indices.

    Returns:
        One number, which is 0 at best.

    >>> float(hr.calibration_error(torch.full((2, 1), 0.25), torch.tensor([[True], [False]])))
    0.5
    """
    marginals = check_probabilities(marginals, "marginals", _width(marginals, hierarchy))
    return calibration_error_of(reliability_bins(*counted_rows(marginals, target, hierarchy)))


def count_outcomes(
    pred: Tensor, target: Tensor, columns: Tensor | None = None, labels: int = 0, weights: Tensor | None = None
) -> Tensor:
    """Hits, false alarms and misses per label, as (3, labels)."""
    hits, predicted, true = (
        label_sums(weighted(sets, weights), columns, labels) for sets in (pred & target, pred, target)
    )
    return torch.stack([hits, predicted - hits, true - hits])


def weighted(values: Tensor, row_weights: Tensor | None) -> Tensor:
    return values if row_weights is None else values * row_weights[..., None]


def label_sums(values: Tensor, columns: Tensor | None, labels: int) -> Tensor:
    """Over rows that have a value for every label, or for their own `columns`."""
    if columns is None:
        return values.reshape(-1, values.shape[-1]).sum(0)

    is_used = values != 0
    used = values[is_used] + 0
    return used.new_zeros(labels).index_add_(0, columns[is_used], used)


def constant_outcomes(pred: Tensor, positives: Tensor, rows: Tensor) -> Tensor:
    """`count_outcomes` if every row gets the same set, from the number of rows that have each label."""
    return torch.stack([positives * pred, (rows - positives) * pred, positives * ~pred])


def precision_of(counts: Tensor) -> Tensor:
    return _ratio(counts[0].sum(), counts[0].sum() + counts[1].sum())


def recall_of(counts: Tensor) -> Tensor:
    return _ratio(counts[0].sum(), counts[0].sum() + counts[2].sum())


def f1_of(counts: Tensor) -> Tensor:
    return _ratio(2 * counts[0], 2 * counts[0] + counts[1] + counts[2])


def reliability_bins(marginals: Tensor, target: Tensor, weights: Tensor | None = None) -> Tensor:
    """The expected and the actual true labels per bin, as (2, bins)."""
    cells = [own.detach().cpu().double() for own in (marginals, target)]
    bins = (cells[0] * CALIBRATION_BINS).long().clamp_(max=CALIBRATION_BINS - 1).flatten()
    return torch.stack([torch.bincount(bins, weighted(own, weights).flatten(), CALIBRATION_BINS) for own in cells])


def calibration_error_of(bins: Tensor) -> Tensor:
    return (bins[0] - bins[1]).abs().sum() / bins[1].sum().clamp(min=1).double()


def kept_labels(hierarchy: Hierarchy | None, ignore: Iterable[str]) -> Tensor:
    """A mask that is False at the labels named in `ignore`."""
    if hierarchy is None:
        raise TypeError("ignoring labels by name needs the hierarchy")
    kept = torch.ones(len(hierarchy), dtype=torch.bool)
    kept[[hierarchy.index(name) for name in ([ignore] if isinstance(ignore, str) else ignore)]] = False
    return kept


def _ratio(part: Tensor, whole: Tensor) -> Tensor:
    return part.cpu().double() / whole.cpu().double().clamp(min=1e-12)


def _width(values: Tensor | np.ndarray, hierarchy: Hierarchy | None) -> int:
    return (1, *as_tensor(values, "the first argument").shape)[-1] if hierarchy is None else len(hierarchy)


def _counts(pred: LabelSets, target: LabelSets, hierarchy: Hierarchy | None) -> Tensor:
    if hierarchy is None and isinstance(pred, Sequence) and isinstance(target, Sequence):
        paths = [name for row in [*pred, *target] for name in ([row] if isinstance(row, str) else row)]
        hierarchy = Hierarchy.from_paths(paths or ["none"])

    found, truth = (
        hierarchy.encode(sets) if hierarchy and isinstance(sets, Sequence) else as_tensor(sets, name)
        for name, sets in [("pred", pred), ("target", target)]
    )
    return count_outcomes(*counted_rows(check_sets(found, "pred", _width(found, hierarchy)), truth, hierarchy))


def counted_rows(values: Tensor, target: Tensor, hierarchy: Hierarchy | None) -> tuple[Tensor, Tensor]:
    """The values and the true label sets, less the rows that are ignored."""
    target, counts = true_sets(target, values, hierarchy)
    return (values, target) if counts is None else (values[counts], target[counts])
