"""What both estimators do once they have conditional probabilities, and the default recipe as one of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from ..data.cells import cell_text
from ..data.hierarchies import read_hierarchy
from ..data.labels import label_lists
from ..data.rows import Rows, Schema, object_array
from ..data.targets import encode_targets
from ..decoding import decode, default_rule
from ..errors import InputError
from ..fit_sequence import fit
from ..functional import hmc_loss, marginals
from ..hierarchy import Hierarchy
from ..hierarchy.passes import graph_of
from ..metrics.functions import hierarchical_f1


class HierarchicalEstimator(BaseEstimator, ABC):
    """Not marked as a classifier: scikit-learn would try to stratify folds by lists of labels.

    Attributes:
        hierarchy_: The labels.
        classes_: Their names, in column order. Where `y` was one number a row, those numbers, in rising order.
        miss_cost_: The miss cost as a number.
    """

    hierarchy: Any
    miss_cost: float | str
    max_labels: int | None
    rule: str | None
    hierarchy_: Hierarchy
    classes_: np.ndarray
    miss_costs_: dict[str, float]

    @abstractmethod
    def predict_probs(self, X: Any) -> Tensor:
        """P(label | its parents are all on)."""

    @property
    def miss_cost_(self) -> float:
        return self.resolve_miss_cost(self.miss_cost)

    def resolve_miss_cost(self, miss_cost: float | str) -> float:
        if isinstance(miss_cost, str) and miss_cost not in self.miss_costs_:
            raise InputError(f"miss_cost must be a number or {' or '.join(self.miss_costs_)}; found {miss_cost!r}")
        return self.miss_costs_[miss_cost] if isinstance(miss_cost, str) else miss_cost

    def predict_proba(self, X: Any) -> np.ndarray:
        """The marginal probability of each of `classes_`."""
        return marginals(self.predict_probs(X), self.hierarchy_).numpy()[:, self._columns]

    def predict_sets(self, X: Any) -> Tensor:
        """Closed label sets, as bool rows."""
        return self._decoded(self.predict_probs(X))

    def predict(self, X: Any) -> np.ndarray:
        """For each row, the list of its most specific labels. Where `y` was one number a row, so is the answer."""
        probs = self.predict_probs(X)
        pred = self._decoded(probs)
        if self.classes_.dtype == object:
            return object_array(self.hierarchy_.names_of(pred, most_specific=True))

        # The rule's answer; and the likeliest, if that is not one of the classes.
        graph = graph_of(self.hierarchy_, probs.device)
        scores = graph.most_specific(pred) + graph.specific(graph.marginals(probs))
        return self.classes_[scores.numpy()[:, self._columns].argmax(1)]

    def score(self, X: Any, y: Any) -> float:
        """Hierarchical F1."""
        return float(hierarchical_f1(self.predict_sets(X), self.encode(y)))

    def encode(self, y: Any) -> Tensor:
        """Closed targets. A label that fitting never saw counts by its known ancestors."""
        return torch.from_numpy(encode_targets(labels_only(y), self.hierarchy_, strict=False).closed.toarray())

    def _note_labels(self, hierarchy: Hierarchy, y: Any) -> None:
        self.hierarchy_ = hierarchy
        self.classes_, self._columns = np.array(hierarchy.names, dtype=object), np.arange(len(hierarchy))
        if y is not None and all(isinstance(cell, Real | np.bool_) and cell == cell for cell in y):
            self.classes_ = np.unique(list(y))
            self._columns = np.array([hierarchy.index(cell_text(value)) for value in self.classes_])

    def _decoded(self, probs: Tensor) -> Tensor:
        return decode(probs, self.hierarchy_, self.miss_cost_, self.max_labels, self.rule or self._default_rule())

    def _default_rule(self) -> str:
        return default_rule(self.hierarchy_)

    def _given_hierarchy(self) -> Hierarchy | None:
        return self.hierarchy if isinstance(self.hierarchy, Hierarchy | None) else read_hierarchy(self.hierarchy)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = tags.input_tags.sparse = True
        return tags


def labels_only(y: Any) -> Rows:
    labels = label_lists(y)
    locations = [f"row {row}" for row in range(len(labels))]
    return Rows(Schema("table"), None, list(labels), locations, locations)


def hmc_scorer(miss_cost: float | str = 1.0, **options: Any) -> Callable[[Any, Any, Any], float]:
    """A `scoring` argument for scikit-learn: minus the HMC-loss, so that higher is better.

    Args:
        miss_cost: Prices the mistakes, whatever the estimator decodes at: a number, or `balanced`.
        options: `alpha`, `beta` or `costs`, as in `hmc_loss`.

    Returns:
        A function of (estimator, X, y).

    >>> estimator = hr.HiromClassifier().fit(texts, paths)
    >>> hr.hmc_scorer(miss_cost=3)(estimator, texts, paths) == 0
    True
    """
    return partial(_negative_loss, miss_cost=miss_cost, **options)


def _negative_loss(estimator: Any, X: Any, y: Any, miss_cost: float | str, **options: Any) -> float:
    while not isinstance(estimator, HierarchicalEstimator):
        if isinstance(estimator, Pipeline):
            X = estimator[:-1].transform(X) if len(estimator) > 1 else X
            estimator = estimator[-1]
        elif hasattr(estimator, "best_estimator_"):
            estimator = estimator.best_estimator_
        else:
            raise InputError(f"hmc_scorer scores this package's estimators; found {type(estimator).__name__}")

    cost = estimator.resolve_miss_cost(miss_cost)
    return -float(hmc_loss(estimator.predict_sets(X), estimator.encode(y), estimator.hierarchy_, cost, **options))


class HiromClassifier(HierarchicalEstimator):
    """`hr.fit` as a scikit-learn estimator. Settings that are None are chosen from the rows; the result is `model_`.

    Args:
        hierarchy: A `Hierarchy` or its file. Default: the tree of the paths in `y`.
        miss_cost: A number, `balanced` or `best_f1`.
        max_labels: The most labels in a row, ancestors included.
        rule: Default: the fitted model's own.
        backbone: As in `fit`.
        epochs: As in `fit`.
        dropout: As in `fit`.
        lr: As in `fit`.
        random_state: The seed.
        options: Any further arguments of `hr.fit`.
        exclusive: Whether each row has one path. Default: if no row of `y` has two.

    >>> hr.HiromClassifier().fit(texts, paths).predict(["green tea"]).tolist()
    [['Drinks > Tea']]
    """

    def __init__(
        self,
        hierarchy: Any = None,
        *,
        miss_cost: float | str = "best_f1",
        max_labels: int | None = None,
        rule: str | None = None,
        backbone: str | None = None,
        epochs: int | None = None,
        dropout: float | None = None,
        lr: float | None = None,
        random_state: int | None = 0,
        options: dict[str, Any] | None = None,
        exclusive: bool | None = None,
    ) -> None:
        self.hierarchy = hierarchy
        self.miss_cost = miss_cost
        self.max_labels = max_labels
        self.rule = rule
        self.backbone = backbone
        self.epochs = epochs
        self.dropout = dropout
        self.lr = lr
        self.random_state = random_state
        self.options = options
        self.exclusive = exclusive

    def fit(self, X: Any, y: Any) -> Self:
        settings = {
            name: getattr(self, name) for name in ("miss_cost", "backbone", "epochs", "dropout", "lr", "exclusive")
        }
        options = {"trainer": {"enable_progress_bar": False}, **settings, **(self.options or {})}
        self.model_ = fit(X, y, hierarchy=self._given_hierarchy(), seed=self.random_state or 0, **options)
        self._note_labels(self.model_.hierarchy, y)
        self.miss_costs_ = self.model_.miss_costs
        return self

    def predict_probs(self, X: Any) -> Tensor:
        check_is_fitted(self, "model_")
        return self.model_.predict_probs(X).cpu()

    def _default_rule(self) -> str:
        return self.model_.rule
