"""Any scikit-learn classifier for each label, fitted on the rows that have the label's parents."""

from typing import Any, NamedTuple, Self

import numpy as np
import scipy.sparse
import torch
from scipy.special import expit, logit
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold
from sklearn.utils import _safe_indexing, indexable
from sklearn.utils.parallel import Parallel, delayed
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from ..data.targets import encode_targets, hierarchy_of, warn_of_unseen
from ..errors import InputError
from ..functional import balance
from .base import HierarchicalEstimator, labels_only


class LabelModel(NamedTuple):
    """One label's classifier. With `platt`, its scores go through a sigmoid with that slope and shift."""

    estimator: Any
    platt: tuple[float, float] | None

    def probs(self, X: Any, rows: int) -> np.ndarray:
        if self.platt is None:
            return self.estimator.predict_proba(X)[:, 1]
        scores = np.zeros(rows) if self.estimator is None else _scores(self.estimator, X)
        return expit(self.platt[0] * scores + self.platt[1])


class PerLabelClassifier(HierarchicalEstimator):
    """One clone of `estimator` per label. With `LinearSVC()` this is the model of Bi and Kwok (2012).

    Args:
        estimator: A two-class classifier. Default: logistic regression.
        hierarchy: A `Hierarchy` or its file. Default: the tree of the paths in `y`.
        miss_cost: A number or `balanced`.
        max_labels: As in `decode`.
        rule: As in `decode`.
        platt: Whether to fit a sigmoid to cross-validated scores. Default: if there is no `predict_proba`.
        cv: The folds for that.
        n_jobs: Labels fitted at once.

    >>> X, y = [[0.0], [0.1], [5.0], [5.1]] * 5, ["A > x", "A > x", "B", "B"] * 5
    >>> PerLabelClassifier().fit(X, y).predict([[0.0], [5.0]]).tolist()
    [['A > x'], ['B']]
    """

    def __init__(
        self,
        estimator: Any = None,
        hierarchy: Any = None,
        *,
        miss_cost: float | str = 1.0,
        max_labels: int | None = None,
        rule: str = "hirom",
        platt: bool | None = None,
        cv: int = 3,
        n_jobs: int | None = None,
    ) -> None:
        self.estimator = estimator
        self.hierarchy = hierarchy
        self.miss_cost = miss_cost
        self.max_labels = max_labels
        self.rule = rule
        self.platt = platt
        self.cv = cv
        self.n_jobs = n_jobs

    def fit(self, X: Any, y: Any) -> Self:
        rows = labels_only(y)
        (X,) = indexable(X)
        if _count(X) != len(rows):
            raise InputError(f"there are {_count(X)} rows of input and {len(rows)} of labels")
        hierarchy = self._given_hierarchy() or hierarchy_of(rows)
        if hierarchy.is_exclusive:  # separate classifiers do not add up to one
            hierarchy = hierarchy.replace(exclusive=False)
        target = encode_targets(rows, hierarchy, strict=True).closed
        warn_of_unseen(target, hierarchy)
        self.miss_costs_ = {"balanced": balance(target.nnz, len(rows) * len(hierarchy))}
        self.resolve_miss_cost(self.miss_cost)
        base = LogisticRegression(max_iter=1000) if self.estimator is None else self.estimator
        folds = self.cv if self.platt or (self.platt is None and not hasattr(base, "predict_proba")) else 0

        columns = target.tocsc()
        start, parents = hierarchy.structure.given()
        given = np.split(parents, start[1:-1])
        self.heads_ = Parallel(self.n_jobs)(
            delayed(_fit_label)(base, X, *_eligible(columns, given[label].tolist(), label), folds)
            for label in range(len(hierarchy))
        )
        self._note_labels(hierarchy, y)
        return self

    def predict_probs(self, X: Any) -> Tensor:
        check_is_fitted(self, "heads_")
        return torch.from_numpy(np.stack([model.probs(X, _count(X)) for model in self.heads_], axis=1))


def _eligible(columns: scipy.sparse.csc_array, given: list[int], label: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows that have the given parents, and whether each has the label."""
    on = columns[:, [*given, label]].toarray()
    rows = np.flatnonzero(on[:, :-1].all(1))
    return rows, on[rows, -1].astype(int)


def _fit_label(base: Any, X: Any, rows: np.ndarray, y: np.ndarray, folds: int) -> LabelModel:
    fewest = min(y.sum(), len(y) - y.sum())
    if fewest < (2 if folds else 1):  # nothing to learn or to calibrate on, so predict the smoothed rate
        return LabelModel(None, (0.0, float(np.log((y.sum() + 0.2) / (len(y) - y.sum() + 0.8)))))

    X = _safe_indexing(X, rows)
    if not folds:
        return LabelModel(clone(base).fit(X, y), None)

    scores = np.empty(len(y))
    for train, test in StratifiedKFold(min(folds, fewest), shuffle=True, random_state=0).split(y, y):
        scores[test] = _scores(clone(base).fit(_safe_indexing(X, train), y[train]), _safe_indexing(X, test))
    return LabelModel(clone(base).fit(X, y), _platt(scores, y))


def _platt(scores: np.ndarray, y: np.ndarray) -> tuple[float, float]:
    """Platt's sigmoid, with his softened targets. The slope is kept from going negative by chance."""
    positives = y.sum()
    negatives = len(y) - positives
    soft = np.where(y, (positives + 1) / (positives + 2), 1 / (negatives + 2))

    # Each row counts once as a positive and once as a negative, in the proportions of its soft target.
    centre = scores.mean()
    spread = scores.std() + 1e-12
    twice = np.tile((scores - centre) / spread, 2)[:, None]
    sigmoid = LogisticRegression(C=1e8, tol=1e-7).fit(
        twice, np.repeat([1, 0], len(y)), np.concatenate([soft, 1 - soft])
    )

    slope = sigmoid.coef_.item() / spread
    if slope <= 0:
        return 0.0, logit(soft.mean())
    return slope, sigmoid.intercept_.item() - slope * centre


def _scores(estimator: Any, X: Any) -> np.ndarray:
    return (
        estimator.decision_function(X) if hasattr(estimator, "decision_function") else estimator.predict_proba(X)[:, 1]
    )


def _count(X: Any) -> int:
    return X.shape[0] if hasattr(X, "shape") else len(X)
