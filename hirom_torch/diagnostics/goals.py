"""From a goal to a miss cost and a rule, for the model as it will be saved: with its costs by label and confusions."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from .._util.progress import log
from ..costs import per_label
from ..errors import InputError, some
from ..evaluation.scoring import PredictedRows
from ..fitting.best_f1 import best_written_miss_cost
from ..metrics import functions as metrics
from ..metrics import miss_costs as by_threshold
from ..model import HierarchicalClassifier

SEARCHED = (1e-4, 1e9)  # miss costs, where no single threshold gives the answers
SEARCH_RATIO = 1.002
TRIED_FOR_F1 = np.geomspace(1, 64, 19).tolist()


class Choice(NamedTuple):
    goal: tuple[str, float | None]
    miss_cost: float
    rule: str


def decoding_at(model: HierarchicalClassifier, miss_cost: float, rule: str) -> dict[str, Any]:
    """How the model decodes once this is its miss cost. A label that has its own keeps it."""
    own = model.label_miss_costs
    return {"miss_cost": per_label(own, "miss_cost", model.hierarchy, miss_cost) if own else miss_cost, "rule": rule}


def rows_for_guarantee(scored: PredictedRows) -> np.ndarray:
    """Those whose labels are all known, and a random one of each group.

    Elsewhere a wrong answer can look right, and rows of one group are right or wrong together.
    """
    order = np.random.default_rng(0).permutation(len(scored))
    order = order[(scored.truth.is_whole & (scored.weights > 0))[order]]
    groups = scored.labelled.groups
    picks = np.sort(order[np.unique(groups[order], return_index=True)[1]])

    if len(picks) < len(order):
        log.info(f"These {len(order):,} rows lie in {len(picks):,} groups, and a guarantee counts each once.")
    return picks


def choose(
    scored: PredictedRows,
    picks: np.ndarray,
    mean_labels: float | None,
    miss_rate: float | None,
    precision: float | None,
) -> Choice:
    """`picks` are the `rows_for_guarantee`."""
    model = scored.model
    if precision is not None:  # a miss cost chosen on the same rows would void the guarantee
        return Choice(("precision", precision), model.miss_cost, model.rule)
    if miss_rate is not None:  # `non_empty` only adds to what `hirom` gives
        rule = "non_empty" if model.rule == "non_empty" else "hirom"
        return Choice(("miss_rate", miss_rate), _for_miss_rate(scored, picks, miss_rate), rule)
    if mean_labels is not None:
        return Choice(("mean_labels", mean_labels), _for_size(scored, mean_labels), "hirom")
    return Choice(("best_f1", None), _for_f1(scored), model.rule)


def _goes_by_threshold(model: HierarchicalClassifier) -> bool:
    return not (model.label_miss_costs or model.hierarchy.confusion_costs)


def _for_miss_rate(scored: PredictedRows, picks: np.ndarray, miss_rate: float) -> float:
    """The guarantee holds whether rows count once or by their weights."""
    by_threshold.check_miss_rate(miss_rate, len(picks), which_rows(scored))
    if not scored.target[picks].nnz:
        raise InputError(f"no row{which_rows(scored)} has a label that the model knows, so no miss cost can be chosen")

    is_picked = np.bincount(picks, minlength=len(scored))
    weightings = [is_picked, *([is_picked * scored.weights] if np.ptp(scored.weights) else [])]
    allowances = [by_threshold.allowed_loss(miss_rate, weights) for weights in weightings]
    if _goes_by_threshold(scored.model):
        return max(by_threshold.miss_cost_for_miss_rate(scored.marginals, miss_rate, weights) for weights in weightings)

    def lost(miss_cost: float) -> np.ndarray:
        shares = [(true & ~pred).sum(1) / true.sum(1).clamp(min=1) for pred, true in _answers(scored, miss_cost)]
        return torch.cat(shares).double().numpy()

    def is_met(miss_cost: float) -> bool:
        shares = lost(miss_cost)
        return all(weights @ shares <= allowed for weights, allowed in zip(weightings, allowances))

    if not is_met(SEARCHED[1]):
        raise InputError(
            f"no miss cost guarantees a miss rate of {miss_rate:g}: at any, these rows lose "
            f"{lost(SEARCHED[1])[picks].mean():.1%} of their labels or more, because {_fixed_costs(scored.model)}"
        )
    return _least(is_met)


def _for_size(scored: PredictedRows, mean_labels: float) -> float:
    if not 0 < mean_labels <= (count := len(scored.model.hierarchy)):
        raise InputError(f"mean_labels must be above 0 and at most {count:,} labels; found {mean_labels:g}")
    if _goes_by_threshold(scored.model) and not np.ptp(scored.weights) and scored.truth.is_whole.all():
        return by_threshold.miss_cost_for_size(scored.marginals, mean_labels, len(scored))

    def size(miss_cost: float) -> float:
        sizes = torch.cat([pred.sum(1) for pred, _ in _answers(scored, miss_cost)])
        return float(np.average(sizes, weights=scored.weights))

    least, most = map(size, SEARCHED)
    if not least <= mean_labels <= most:
        raise by_threshold.OutOfReach(
            f"no miss cost gives {mean_labels:g} labels a row: this model gives {least:.3g} to {most:.3g}"
        )
    return _least(lambda miss_cost: size(miss_cost) >= mean_labels)


def _for_f1(scored: PredictedRows) -> float:
    model = scored.model
    if model.rule == "complete":
        return best_written_miss_cost(scored)
    if _goes_by_threshold(model):
        return by_threshold.best_f1_miss_cost(scored.precision_curve())

    def f1(miss_cost: float) -> float:
        decoding = decoding_at(model, miss_cost, model.rule)
        counts = (metrics.count_outcomes(own.decode(**decoding), own.target, weights=own.weights) for own in scored)
        return float(metrics.f1_of(torch.stack([own.sum(1) for own in counts]).sum(0)))

    return max(TRIED_FOR_F1, key=f1)


def which_rows(scored: PredictedRows) -> str:
    """For a message about too few rows."""
    is_grouped = len(np.unique(scored.labelled.groups)) < len(scored)
    has_gaps = not scored.truth.is_whole.all()
    return " whose labels are all known" * has_gaps + " (one of each group or map)" * is_grouped


def _answers(scored: PredictedRows, miss_cost: float) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Each batch's by the rule `hirom`, also where the truth is not known; and its target."""
    decoding = decoding_at(scored.model, miss_cost, "hirom")
    return ((batch.predictions.decode(**decoding), batch.target) for batch in scored)


def _least(is_met: Callable[[float], bool]) -> float:
    """Every gain grows with the miss cost, so the best sets are nested, and halving finds the least that serves."""
    low, high = SEARCHED
    while high > low * SEARCH_RATIO:
        middle = math.sqrt(low * high)
        low, high = (low, middle) if is_met(middle) else (middle, high)
    return high


def _fixed_costs(model: HierarchicalClassifier) -> str:
    reasons = [f"{some(model.label_miss_costs)} keep a miss cost of their own"] * bool(model.label_miss_costs)
    reasons += ["the confusion_costs hold labels back"] * bool(model.confusion_costs)
    return f"{' and '.join(reasons)}. Change those costs, or allow more misses"
