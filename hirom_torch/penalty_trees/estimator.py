"""The cost-sensitive tree as a scikit-learn estimator."""

import hashlib
import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any, Self

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d, validate_data

from ..errors import InputError, some
from ..pages.figures import purity
from .growing import Grower
from .nodes import Node
from .plots import dendrograms
from .problems import TreeRows, encode
from .splits import LEFT, RIGHT


class CostSensitiveTree(ClassifierMixin, BaseEstimator):
    """A two-class tree in which one kind of mistake costs more, with the behaviour of R's rpart.

    A node predicts presence when its share of presences is above Elkan's threshold,
    cost_fp / (cost_fp + cost_fn). Categories are split by subsets, and missing values follow surrogates.

    Args:
        penalty: The cost of the penalised mistake; the other costs 1.
        penalised: `fn` for calling a presence absent, or `fp` for the reverse.
        cost_matrix: `[[true negative, false positive], [false negative, true positive]]`, in their place.
        criterion: `information` or `gini`.
        minsplit: The fewest rows in a node that is split.
        minbucket: The fewest rows in a leaf.
        cp: The share of the root's cost that a split must save.
        maxdepth: At most 30.
        maxsurrogate: Surrogates kept per split.
        categorical: Columns of numbers that are categories. Columns of text always are.
        positive: The target's value that means presence. Default: 1, true or yes, or else the later one.

    >>> tree = CostSensitiveTree(penalty=5).fit(pd.DataFrame({"rain": range(40)}), [0] * 25 + [1] * 15)
    >>> print(tree)
    1) all rows: 25 absent, 15 present -> 1
      2) rain < 24.5: 25 absent, 0 present -> 0 *
      3) rain >= 24.5: 0 absent, 15 present -> 1 *
    """

    def __init__(
        self,
        penalty: float = 1.0,
        penalised: str = "fn",
        *,
        cost_matrix: Sequence[Sequence[float]] | None = None,
        criterion: str = "information",
        minsplit: int = 20,
        minbucket: int = 7,
        cp: float = 0.01,
        maxdepth: int = 30,
        maxsurrogate: int = 5,
        categorical: Sequence[str] | None = None,
        positive: Any = None,
    ) -> None:
        self.penalty, self.penalised, self.cost_matrix, self.criterion = penalty, penalised, cost_matrix, criterion
        self.minsplit, self.minbucket, self.cp, self.maxdepth = minsplit, minbucket, cp, maxdepth
        self.maxsurrogate, self.categorical, self.positive = maxsurrogate, categorical, positive

    def fit(self, X: Any, y: Any) -> Self:
        values = pd.Series(np.asarray(y).ravel()).dropna().unique()
        if len(values) > 2:  # in the words that scikit-learn's tools look for
            kind = "continuous values" if values.dtype.kind == "f" and (values % 1).any() else "classes"
            raise InputError(
                "Only binary classification is supported. The target must have exactly two values; "
                f"found {len(values)} {kind}: {some(values.tolist())}"
            )
        return self.fit_problem(self.problem(X, y))

    def problem(self, X: Any, y: Any) -> TreeRows:
        """The data in the form that `fit_problem` takes, so that several trees can share the work."""
        frame, categorical = self._frame(X, reset=True), self.categorical
        names = [categorical] if isinstance(categorical, str) else categorical or []
        names = [frame.columns[name] if isinstance(name, Integral) else name for name in names]
        if y is None:
            raise InputError("a tree requires y to be passed, but the target y is None")
        target = y.to_numpy() if isinstance(y, pd.Series) else column_or_1d(y, warn=True)
        return TreeRows.of(frame, target, names, self.positive)

    def fit_problem(self, problem: TreeRows, rows: np.ndarray | None = None) -> Self:
        """`rows` is a mask of those to learn from."""
        self.cost_fp_, self.cost_fn_ = self._costs()
        self._check_settings()
        order = problem.order if rows is None else problem.order[rows[problem.order]].reshape(len(problem.order), -1)
        levels = np.array([len(predictor.levels or ()) for predictor in problem.predictors])
        sizes = self.minsplit, self.minbucket, self.cp, self.maxdepth, self.maxsurrogate
        grower = Grower(problem.x, problem.y, levels, self.cost_fp_, self.cost_fn_, self.criterion == "gini", *sizes)
        self.root_, self.row_nodes_ = grower.grow(order)
        self.predictors_, self.n_features_in_ = problem.predictors, len(problem.predictors)
        self.absence_and_presence_, self.classes_ = problem.classes, np.sort(problem.classes)
        self.threshold_ = self.cost_fp_ / (self.cost_fp_ + self.cost_fn_)
        return self

    def predict(self, X: Any) -> np.ndarray:
        predicted = [node.predicted for node in self._ends(X)]
        return self.absence_and_presence_[np.array(predicted, dtype=int)]

    def predict_proba(self, X: Any) -> np.ndarray:
        """The shares of `classes_` among the training rows of each row's leaf, whatever the costs."""
        counts = np.array([[node.n0, node.n1] for node in self._ends(X)]).reshape(-1, 2)
        return (counts / counts.sum(1, keepdims=True))[:, np.argsort(self.absence_and_presence_)]

    def apply(self, X: Any) -> np.ndarray:
        """The number of the node at which each row ends."""
        return np.array([node.number for node in self._ends(X)])

    def measures(self, presence: bool) -> dict[str, Any]:
        """The purity measures for one class, on the training rows."""
        leaves = [(leaf.n0, leaf.n1) for leaf in self.root_.leaves() if leaf.predicted == presence]
        n0, n1 = np.array(leaves, dtype=int).reshape(-1, 2).T
        return purity(n1, n0, self.root_.n1) if presence else purity(n0, n1, self.root_.n0)

    def rules(self) -> str:
        """One line a node. A star marks a leaf."""
        check_is_fitted(self)
        conditions, lines = {1: "all rows"}, []
        for node in self.root_.walk():
            for child, side in zip(node.children, (LEFT, RIGHT)):
                conditions[child.number] = node.rules[0].condition(self.predictors_, side)
            lines.append(
                f"{'  ' * node.depth}{node.number}) {conditions[node.number]}: {node.n0} absent, {node.n1} present"
                f" -> {self.absence_and_presence_[node.predicted]}{'' if node.children else ' *'}"
            )
        return "\n".join(lines)

    def to_dict(self) -> dict[str, Any]:
        """Plain data: costs, measures and nodes. `row_node_md5` is a digest of where each training row ends."""
        check_is_fitted(self)
        leaves = [leaf.number for leaf in self.root_.leaves()]
        ends = ",".join(map(str, self.row_nodes_.tolist())).encode()
        return {
            "penalty": self.penalty if self.cost_matrix is None else None,
            "cost_fp": self.cost_fp_,
            "cost_fn": self.cost_fn_,
            "tau": self.threshold_,
            "n_leaves": len(leaves),
            "rows_stopped_inside": int((~np.isin(self.row_nodes_, [0, *leaves])).sum()),
            "row_node_md5": hashlib.md5(ends, usedforsecurity=False).hexdigest(),
            "measures": {"absence": self.measures(False), "presence": self.measures(True)},
            "nodes": [node.to_dict(self.predictors_) for node in self.root_.walk()],
        }

    def plot(self) -> Figure:
        """The tree as a dendrogram."""
        check_is_fitted(self)
        return dendrograms(
            [(self.root_, f"A miss costs {self.cost_fn_:g}, a false alarm {self.cost_fp_:g}")], self.predictors_
        )

    def __str__(self) -> str:
        return self.rules() if hasattr(self, "root_") else repr(self)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        tags.input_tags.allow_nan = tags.input_tags.categorical = tags.input_tags.string = True
        return tags

    def _frame(self, X: Any, reset: bool) -> pd.DataFrame:
        if isinstance(X, pd.DataFrame):
            if reset:
                validate_data(self, X, skip_check_array=True)
            if (
                reset
                or all(name in X.columns.map(str) for name, _ in self.predictors_)
                or hasattr(self, "feature_names_in_")
            ):
                return X.rename(columns=str)
        array = check_array(X, dtype=None, ensure_all_finite=False)
        if not reset and array.shape[1] != self.n_features_in_:
            raise InputError(
                f"X has {array.shape[1]} features, but {type(self).__name__} "
                f"is expecting {self.n_features_in_} features as input"
            )
        names = [f"x{i}" for i in range(array.shape[1])] if reset else [name for name, _ in self.predictors_]
        return pd.DataFrame(array, columns=names)

    def _ends(self, X: Any) -> list[Node]:
        check_is_fitted(self)
        x = encode(self._frame(X, reset=False), self.predictors_)
        ends = np.empty(x.shape[1], dtype=object)
        for node, rows in self.root_.route(x, np.arange(len(ends))):
            ends[rows] = node
        return ends.tolist()

    def _costs(self) -> tuple[float, float]:
        if self.cost_matrix is not None:
            matrix = np.asarray(self.cost_matrix, dtype=float)
            if matrix.shape != (2, 2) or not np.isfinite(matrix).all() or (matrix[:, ::-1] <= matrix).diagonal().any():
                raise InputError("cost_matrix must be 2 x 2, and each mistake must cost more than the right answer")
            return float(matrix[0, 1] - matrix[0, 0]), float(matrix[1, 0] - matrix[1, 1])
        if not 0 < self.penalty < math.inf:
            raise InputError(f"a penalty must be positive and finite; found {self.penalty:g}")
        if self.penalised not in ("fn", "fp"):
            raise InputError(f"penalised must be 'fn' or 'fp'; found {self.penalised!r}")
        return (1.0, float(self.penalty)) if self.penalised == "fn" else (float(self.penalty), 1.0)

    def _check_settings(self) -> None:
        if self.criterion not in ("information", "gini"):
            raise InputError(f"criterion must be 'information' or 'gini'; found {self.criterion!r}")
        if not (self.minsplit >= 1 and self.minbucket >= 1 and self.cp >= 0 and self.maxsurrogate >= 0):
            raise InputError("minsplit and minbucket must be 1 or more, and cp and maxsurrogate not negative")
        if not 0 <= self.maxdepth <= 30:
            raise InputError(f"maxdepth must be from 0 to 30; found {self.maxdepth}")
