"""One tree per penalty, and the rule that recommends one of them."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from sklearn.base import clone

from .._util.progress import progress
from ..errors import InputError
from ..pages.figures import MEASURES, purity, purity_plot, share
from . import plots
from .estimator import CostSensitiveTree
from .problems import TreeRows

PENALTIES = (1, 2, 3, 5, 10, 20, 30, 40, 50, 80, 100, 120, 150, 200)


@dataclass(repr=False)
class PenaltySweep:
    """What `penalty_sweep` returns.

    Attributes:
        trees: By penalty.
        table: A row per penalty. Columns that start with `cv_` are measured on held-out rows: the four
            measures; `cv_stay_pure`, the share of pure leaves that stay pure; and `cv_leak`, the share of the
            other class's rows that fall into those leaves.
        sizes: For each penalty, the relative error of the tree pruned to each size.
        chosen: The recommended penalty, or None if none is eligible.
        presence: Whether the measures are about presence leaves (false alarms penalised) or absence leaves.
    """

    trees: dict[float, CostSensitiveTree]
    table: pd.DataFrame
    sizes: pd.DataFrame
    chosen: float | None
    presence: bool
    max_error: float
    coverage: float

    @property
    def leaves(self) -> pd.DataFrame:
        """A row per leaf of every tree, with its height and the change from its parent's."""
        fields = ("n0", "n1", "predicted", "height", "delta_height")
        return pd.DataFrame(
            {"penalty": penalty, "node": leaf.number, **{name: getattr(leaf, name) for name in fields}}
            for penalty, tree in self.trees.items()
            for leaf in tree.root_.leaves()
        ).astype({"delta_height": float})

    def plot(self) -> Figure:
        """The diagnostic plot: the four measures and every leaf's height, against the penalty."""
        mistake = "false alarm" if self.presence else "miss"
        return purity_plot(self.table, self.leaves, "penalty", f"Penalty on a {mistake}", self.chosen, "Training rows")

    def plot_trees(self, *penalties: float) -> Figure:
        """Trees side by side; by default the lowest penalty's and the recommended one."""
        shown = self.compared(penalties)
        titled = [(self.trees[p].root_, f"Penalty {p:g}{' (recommended)' * (p == self.chosen)}") for p in shown]
        return plots.dendrograms(titled, self.trees[shown[0]].predictors_)

    def plot_sizes(self, *penalties: float) -> Figure:
        """Relative error against the number of leaves."""
        return plots.error_by_size(self.sizes, self.compared(penalties))

    def compared(self, penalties: Sequence[float] = ()) -> list[float]:
        if missing := [penalty for penalty in penalties if penalty not in self.trees]:
            raise InputError(f"the penalty {missing[0]:g} is not in the sweep, so its tree cannot be drawn")
        lowest, highest = min(self.trees), max(self.trees)
        other = highest if self.chosen in (None, lowest) else self.chosen
        return list(dict.fromkeys(penalties or [lowest, other or highest]))

    def to_dict(self) -> dict[str, Any]:
        held_out = self.table.filter(like="cv_").rename(columns=lambda name: name.removeprefix("cv_"))
        records = held_out.astype(object).where(held_out.notna(), None).to_dict("records") or [None] * len(self.trees)
        trees = [tree.to_dict() | {"cross_validated": cv} for tree, cv in zip(self.trees.values(), records)]
        return {"trees": trees, "chosen": self.chosen}

    def __repr__(self) -> str:
        return f"PenaltySweep({len(self.trees)} penalties, chosen={self.chosen})"


def penalty_sweep(
    X: Any,
    y: Any,
    penalties: Sequence[float] = PENALTIES,
    *,
    folds: int = 10,
    max_error: float = 0.01,
    coverage: float = 0.95,
    seed: int = 0,
    **tree_options: Any,
) -> PenaltySweep:
    """Fit a `CostSensitiveTree` at each penalty, and recommend one. The measures are Vasco and Low-Choy's.

    A penalty is eligible if its tree has a pure leaf of the protected class, and at most `max_error` of the rows that
    it calls so are wrong (iPrCMT). Of those, it recommends the smallest whose share of that class in pure leaves
    (iLCPT) reaches `coverage` of the best.

    Args:
        X: Predictors of shape (rows, columns): an array or a DataFrame.
        y: A target with two values, of shape (rows,).
        penalties: How many times worse the penalised mistake is.
        folds: For cross-validation, since purity on training rows overstates safety; 0 for none.
        max_error: The largest iPrCMT of an eligible penalty.
        coverage: The share of the best iLCPT that is enough.
        seed: For the folds.
        tree_options: Arguments of `CostSensitiveTree`.

    Returns:
        The `chosen` penalty or None, a `table` of measures, the `trees` by penalty, and `plot` methods.

    >>> X = [[depth] for depth in range(60)]
    >>> hr.penalty_sweep(X, [depth > 40 for [depth] in X], [1, 5], folds=0).chosen
    1
    """
    if not len(penalties) or "cost_matrix" in tree_options or "penalty" in tree_options:
        raise InputError("a sweep takes one or more penalties, and no penalty or cost_matrix of the tree's")
    if not (0 <= max_error <= 1 and 0 <= coverage <= 1):
        raise InputError("max_error and coverage are shares, from 0 to 1")
    template = CostSensitiveTree(**tree_options)
    problem, presence = template.problem(X, y), template.penalised == "fp"
    if folds and not 2 <= folds <= len(problem.y):
        raise InputError(f"folds must be 0, or from 2 to the number of rows ({len(problem.y)}); found {folds}")
    by_class = np.lexsort((np.random.default_rng(seed).random(len(problem.y)), problem.y))
    fold_of = np.argsort(by_class) % max(folds, 1)
    trees, table, sizes = {}, [], []
    for penalty in progress("Fitting trees", sorted(set(penalties))):
        tree = trees[penalty] = copy(template).set_params(penalty=penalty).fit_problem(problem)
        others = [(clone(tree).fit_problem(problem, fold_of != k), np.flatnonzero(fold_of == k)) for k in range(folds)]
        row = {"penalty": penalty, "n_leaves": len(tree.root_.leaves()), **tree.measures(presence)}
        table.append(row | (_held_out_measures(others, problem, presence) if folds else {}))
        sizes += [{"penalty": penalty, **size} for size in _errors_by_size(tree, others, problem)]
    frame = pd.DataFrame(table)
    frame = frame.astype({name: float for name in frame if name in MEASURES or name.startswith("cv_")})
    frame["eligible"] = (frame["pure_leaves"] > 0) & (frame["iPrCMT"] <= max_error)
    enough = frame["eligible"] & (frame["iLCPT"] >= coverage * frame["iLCPT"][frame["eligible"]].max())
    chosen = next((penalty for penalty, is_enough in zip(trees, enough) if is_enough), None)
    return PenaltySweep(trees, frame, pd.DataFrame(sizes), chosen, presence, max_error, coverage)


Folds = list[tuple[CostSensitiveTree, np.ndarray]]


def _held_out_measures(folds: Folds, problem: TreeRows, presence: bool) -> dict[str, float | None]:
    ends = (end for tree, held_out in folds for end in tree.root_.route(problem.x, held_out))
    called = [(node, problem.y[rows] == presence) for node, rows in ends if node.predicted == presence and len(rows)]
    found = [(is_right.sum(), (~is_right).sum(), node.is_pure) for node, is_right in called]
    right, wrong, was_pure = np.array(found, dtype=int).reshape(-1, 3).T
    measures = purity(right, wrong, int((problem.y == presence).sum()))
    return {f"cv_{name}": measures[name] for name in MEASURES} | {
        "cv_stay_pure": share((was_pure * (wrong == 0)).sum(), was_pure.sum()),
        "cv_leak": share((was_pure * wrong).sum(), (problem.y != presence).sum()),
    }


def _errors_by_size(tree: CostSensitiveTree, folds: Folds, problem: TreeRows) -> list[dict[str, float]]:
    """Each size holds over a range of cp; the folds' trees are pruned at its geometric middle, as in rpart."""
    root, price = tree.root_, np.array([tree.cost_fp_, tree.cost_fn_])
    steps = sorted({node.complexity for node in root.walk() if node.children}, reverse=True)
    rows = []
    for upper, cp in zip([np.inf, *steps], [*steps, tree.cp]):
        leaves = root.leaves(cp)
        rows.append({"cp": cp, "n_leaves": len(leaves), "error": sum(leaf.dev for leaf in leaves) / root.dev})
        if folds:
            middle = np.inf if upper == np.inf else np.sqrt(upper * cp)
            ends = (end for other, held_out in folds for end in other.root_.route(problem.x, held_out, middle))
            losses = np.concatenate([price[problem.y[at]] * (problem.y[at] != node.predicted) for node, at in ends])
            rows[-1] |= {"cv_error": losses.sum() / root.dev, "cv_se": losses.std() * len(losses) ** 0.5 / root.dev}
    return rows
