"""CAFA's scores for protein function, as cafaeval computes them (Piovesan et al., 2024)."""

from collections.abc import Iterable

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from .._util.checks import check_probabilities
from ..costs import PerLabel, per_label
from ..hierarchy import Hierarchy
from ..hierarchy.passes import graph_of
from .functions import counted_rows

GO_ROOTS = tuple(f"GO{colon}{number}" for colon in ("", ":") for number in ("0003674", "0005575", "0008150"))
THRESHOLDS = np.arange(1, 100) / 100 - 1e-7  # so that a float32 0.29 reaches 0.29


def fmax(marginals: Tensor, target: Tensor, hierarchy: Hierarchy, *, roots: Iterable[str] | None = None) -> Tensor:
    """The best F over the thresholds 0.01 to 0.99, with precision and recall averaged over rows (Jiang et al., 2016).

    Precision counts the rows that have a prediction, and recall all that have a true term. Each namespace is scored
    alone, without its root.

    Args:
        marginals: Scores from 0 to 1, of shape (rows, labels). A term's score also counts for its ancestors.
        target: The true terms, of shape (rows, labels); or indices, of shape (rows,).
        hierarchy: The ontology.
        roots: The top term of each namespace. Default: the Gene Ontology's, or a sole top label, or none.

    Returns:
        One number, the mean over namespaces. Higher is better.

    >>> hr.fmax(hr.marginals(probs, h), target, h)
    tensor(0.8000, dtype=torch.float64)
    """
    return torch.tensor(_accumulated(marginals, target, hierarchy, 1.0, roots).fmax(), dtype=torch.float64)


def smin(
    marginals: Tensor,
    target: Tensor,
    hierarchy: Hierarchy,
    information: PerLabel,
    *,
    roots: Iterable[str] | None = None,
) -> Tensor:
    """The least distance from zero of the mean missed and wrongly predicted information (Clark and Radivojac, 2013).

    Args:
        marginals: As in `fmax`, of shape (rows, labels).
        target: As in `fmax`, of shape (rows, labels).
        hierarchy: The ontology.
        information: Each term's information given its parents: of shape (labels,), or by name with 0 for the rest.
        roots: As in `fmax`.

    Returns:
        One number, the mean over namespaces. Lower is better.

    >>> hr.smin(hr.marginals(probs, h), target, h, {"animal": 1.0, "animal > dog": 2.0, "animal > cat": 3.0})
    tensor(2., dtype=torch.float64)
    """
    return torch.tensor(_accumulated(marginals, target, hierarchy, information, roots).smin(), dtype=torch.float64)


def go_roots(hierarchy: Hierarchy) -> list[str]:
    """Nearly every gene has these, so by convention they count in no ranking score."""
    return [name for name in hierarchy.names if name in GO_ROOTS]


class CafaAccumulator:
    """Sums over rows at each threshold, for each namespace, in which each term has a weight."""

    def __init__(self, hierarchy: Hierarchy, information: PerLabel = 1.0, roots: Iterable[str] | None = None) -> None:
        self.weights = per_label(information, "information", hierarchy, 0.0).numpy()
        self.namespaces = _namespaces(hierarchy, roots)
        self.rows = np.zeros(len(self.namespaces))
        self.sums = np.zeros((len(self.namespaces), 5, len(THRESHOLDS)))

    def add(
        self, marginals: Tensor, target: Tensor, columns: Tensor | None = None, times: Tensor | None = None
    ) -> None:
        """For all labels, or for each row's `columns`. `times` are the rows' weights."""
        of_rows = np.ones(len(target)) if times is None else times.numpy()
        rows, indices = np.nonzero(((marginals >= THRESHOLDS[0]) | target).numpy())
        labels = indices if columns is None else columns.numpy()[rows, indices]
        scores = marginals.numpy()[rows, indices]
        is_true = target.numpy()[rows, indices]

        for number, inside in enumerate(self.namespaces):
            own = inside[labels]
            weights = self.weights[labels] * own
            true = _reaching(rows, scores, weights * is_true, len(target))
            counts = np.bincount(rows, own & is_true, len(target)) > 0
            self._add(number, true[counts], _reaching(rows, scores, weights, len(target))[counts], of_rows[counts])

    def add_same_for_all(self, marginals: Tensor, target: scipy.sparse.csr_array, times: np.ndarray) -> None:
        rows, labels = target.nonzero()
        scores = marginals.numpy()
        for number, inside in enumerate(self.namespaces):
            weights = self.weights * inside
            true = _reaching(rows, scores[labels], weights[labels], target.shape[0])[target @ inside]
            predicted = _reaching(np.zeros(len(scores), int), scores, weights, 1)
            self._add(number, true, np.broadcast_to(predicted, true.shape), times[target @ inside])

    def fmax(self) -> float:
        with_prediction, precision, recall, _, _ = self._means()
        precision = _share(precision, with_prediction)
        return _mean(_share(2 * precision * recall, precision + recall).max(1))

    def smin(self) -> float:
        *_, missed, wrong = self._means()
        return _mean(np.hypot(missed, wrong).min(1))

    def _add(self, namespace: int, true: np.ndarray, predicted: np.ndarray, times: np.ndarray) -> None:
        hits = true[:, 1:]
        all_true = true[:, :1]
        predicted = predicted[:, 1:]

        parts = [predicted > 0, _share(hits, predicted), _share(hits, all_true), all_true - hits, predicted - hits]
        self.sums[namespace] += [times @ part for part in parts]
        self.rows[namespace] += times.sum()

    def _means(self) -> np.ndarray:
        has_rows = self.rows > 0
        return (self.sums[has_rows] / self.rows[has_rows, None, None]).swapaxes(0, 1)


def _accumulated(
    marginals: Tensor, target: Tensor, hierarchy: Hierarchy, information: PerLabel, roots: Iterable[str] | None
) -> CafaAccumulator:
    marginals = check_probabilities(marginals, "marginals", len(hierarchy)).detach().cpu()
    marginals, target = counted_rows(marginals, target, hierarchy)

    graph = graph_of(hierarchy, marginals.device)
    sums = CafaAccumulator(hierarchy, information, roots)
    sums.add(graph.max_below(marginals).reshape(-1, len(hierarchy)), graph.fill(target).reshape(-1, len(hierarchy)))
    return sums


def _namespaces(hierarchy: Hierarchy, roots: Iterable[str] | None) -> np.ndarray:
    """A mask of the labels below each root."""
    if roots is None:
        has_one_top = int((hierarchy.depths == 1).sum()) == 1 and len(hierarchy) > 1
        roots = go_roots(hierarchy) or hierarchy.names[: int(has_one_top)]

    columns = torch.tensor([hierarchy.index(root) for root in ([roots] if isinstance(roots, str) else roots)])
    if not len(columns):
        return np.ones((1, len(hierarchy)), bool)

    is_root = torch.arange(len(hierarchy)) == columns[:, None]
    return (graph_of(hierarchy, is_root.device).accumulate(is_root, torch.logical_or) & ~is_root).numpy()


def _reaching(rows: np.ndarray, scores: np.ndarray, weights: np.ndarray, count: int) -> np.ndarray:
    """For each row its whole weight, and then the weight that reaches each threshold."""
    width = len(THRESHOLDS) + 1
    binned = np.bincount(rows * width + THRESHOLDS.searchsorted(scores, side="right"), weights, count * width)
    return binned.reshape(count, width)[:, ::-1].cumsum(1)[:, ::-1]


def _share(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return part / np.where(whole > 0, whole, 1)


def _mean(values: np.ndarray) -> float:
    return float(values.sum() / max(len(values), 1))
