"""The default recipe as an estimator."""

from typing import Any, Self

from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from ..fitting import fit
from .base import HierarchicalEstimator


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
        self.hierarchy_ = self.model_.hierarchy
        self.miss_costs_ = self.model_.miss_costs
        return self

    def predict_probs(self, X: Any) -> Tensor:
        check_is_fitted(self, "model_")
        return self.model_.predict_probs(X).cpu()

    def _default_rule(self) -> str:
        return self.model_.rule
