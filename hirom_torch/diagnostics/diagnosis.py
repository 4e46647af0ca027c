"""How a fitted model behaves at each miss cost, found without training again."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure

from ..costs import check_miss_cost
from ..decoding import default_rule
from ..decoding.acceptance import CONFIDENCE, Acceptance, Answers, choose_acceptance, least_rows
from ..errors import InputError, InputWarning
from ..evaluation.baseline import blind_prediction
from ..evaluation.scoring import Labelled, PredictedBatch, PredictedRows, one_of_each_group, without_seen
from ..hierarchy import Hierarchy
from ..hierarchy.counts import count_labels
from ..metrics import miss_costs as from_goal
from ..metrics.functions import constant_outcomes
from ..model import HierarchicalClassifier, require_model
from ..pages.figures import purity_plot
from ..pages.page import Picture
from . import curves, mistakes, plots

MISS_COSTS = (0.1, 0.2, 0.5, 1, 2, 3, 5, 10, 20, 50, 100)
SAMPLED_ENTRIES = 1 << 25  # goals use every row; the tables use a random sample of this many cells
LISTED_ROWS = 20_000
DRAWN_LEAVES = 120
USUAL_PRECISION = 0.95

Goal = tuple[str, float | None]


@dataclass(repr=False)
class Diagnosis:
    """What `diagnose` returns. Tables that do not vary the miss cost are at the recommended one.

    Attributes:
        miss_cost: The recommendation. `model.miss_cost = diagnosis.miss_cost` adopts it.
        goal: What it was chosen for: ("best_f1", None), ("mean_labels", 3), ("miss_rate", 0.1) or
            ("precision", 0.95), for which the model keeps its own.
        rules: Costs, precision, recall and set size by rule and miss cost. The rule `blind` ignores the features.
        purity: The four purity measures by miss cost, where each label's predicted absences are one leaf.
        leaves: Those leaves, whose `node` is the label's column.
        examples: For some rows, a table of the labels that are true or predicted.
        rows: The rows behind the tables, and `all_rows` those behind the recommendation.
        rule: The rule that it holds for. `model.rule = diagnosis.rule` adopts it.
        acceptance: Which rows can be left to the machine. `model.acceptance = diagnosis.acceptance` adopts it.
        coverage: How often the surest rows are wholly right, by their share.
        branches: The weakest branches.
        confusions: The labels that are most often taken for each other, with examples.
        needing_rows: The labels with few training rows that are missed most.
        familiarity: How familiar and unfamiliar rows fare, and `least_familiar` the strangest of them.
        seen_rows: How many rows were left out, because the model saw them.
        pictures: For images, thumbnails with their captions, of the `confusions` and of the `least_familiar`.
    """

    hierarchy: Hierarchy
    miss_cost: float
    goal: Goal
    rules: pd.DataFrame
    purity: pd.DataFrame
    leaves: pd.DataFrame
    reliability: pd.DataFrame
    levels: pd.DataFrame
    labels: pd.DataFrame
    examples: dict[str, pd.DataFrame]
    rows: int
    all_rows: int
    unknown_labels: int
    rule: str = "hirom"
    acceptance: Acceptance | None = None
    coverage: pd.DataFrame = field(default_factory=pd.DataFrame)
    branches: pd.DataFrame = field(default_factory=pd.DataFrame)
    confusions: pd.DataFrame = field(default_factory=pd.DataFrame)
    needing_rows: pd.DataFrame = field(default_factory=pd.DataFrame)
    familiarity: pd.DataFrame = field(default_factory=pd.DataFrame)
    least_familiar: pd.DataFrame = field(default_factory=pd.DataFrame)
    seen_rows: int = 0
    pictures: dict[str, list[Picture]] = field(default_factory=dict)

    def plot_coverage(self) -> Figure:
        assert self.acceptance is not None
        return plots.precision_by_share(self.coverage, self.acceptance.precision, self.acceptance.share)

    def plot_costs(self) -> Figure:
        titles = {"false_negative_cost": "Cost of misses", "false_positive_cost": "Cost of false alarms"}
        return plots.against_miss_cost(
            self.rules, {**titles, "hmc_loss": "Their sum: HMC-loss"}, self.miss_cost, self.rule
        )

    def plot_sets(self) -> Figure:
        titles = {"recall": "True labels found (recall)", "precision": "Predicted labels right (precision)"}
        return plots.against_miss_cost(
            self.rules, {**titles, "labels_per_row": "Labels per row"}, self.miss_cost, self.rule
        )

    def plot_purity(self) -> Figure:
        """Points are drawn for the commonest labels only, and stop at a height of 1.2."""
        order = (self.labels["hits"] + self.labels["misses"]).nlargest(DRAWN_LEAVES).index
        drawn = self.leaves[self.leaves["node"].isin([self.hierarchy.index(n) for n in self.labels["label"][order]])]
        drawn = drawn.dropna().assign(height=lambda table: table["height"].clip(upper=1.2))
        return purity_plot(self.purity, drawn, "miss_cost", "Miss cost", self.miss_cost, "One leaf a label")

    def plot_reliability(self) -> Figure:
        return plots.reliability_diagram(self.reliability)

    def plot_levels(self) -> Figure:
        return plots.results_by_level(self.levels)

    def plot_labels(self, count: int = 15) -> Figure:
        return plots.costliest_labels(self.labels.head(count))

    def plot_row(self, row_id: str) -> Figure:
        return plots.row_on_hierarchy(self.examples[row_id], self.hierarchy, self.examples[row_id].attrs["caption"])

    def __repr__(self) -> str:
        return f"Diagnosis({self.all_rows:,} rows, goal={self.goal[0]}, miss_cost={self.miss_cost:.4g})"


def diagnose(
    model: HierarchicalClassifier,
    rows: Labelled,
    *,
    mean_labels: float | None = None,
    miss_rate: float | None = None,
    precision: float | None = None,
    confidence: float = CONFIDENCE,
    miss_costs: Sequence[float] = MISS_COSTS,
    examples: Sequence[str] | None = None,
    batch_size: int | None = None,
) -> Diagnosis:
    """Find on held-out rows what can be left to the machine, where the model errs, and which miss cost to use.

    The miss cost is by default that of best micro-F1. The guarantees come from conformal risk control and from
    Learn then Test (Angelopoulos et al., 2021 and 2022), and need rows that `fit` never saw.

    Args:
        model: A fitted model.
        rows: What `read_data` or `make_rows` returns, or any iterable of `(inputs, target)` batches, whose
            rows are numbered from 1. Every row counts once, whatever its weight.
        mean_labels: Choose the miss cost to give this many labels a row, ancestors included.
        miss_rate: Choose it to guarantee that a row is expected to lose at most this share of its labels.
        precision: Keep the miss cost, and find the rows that are wholly right this often. Default: shown for 0.95.
        confidence: With which that precision holds.
        miss_costs: Those to try, besides the recommended one.
        examples: The ids of rows to draw. Default: a good, a typical and a bad one.
        batch_size: Rows to predict at a time, unless they come in batches.

    Returns:
        The recommendation, with tables and plots.

    >>> diagnosis = hr.diagnose(model, hr.make_rows(new_texts, new_paths), precision=0.9)
    >>> model.acceptance = diagnosis.acceptance
    >>> sorted(hr.answer(model, [new_texts[0]])[0].keys() & {"accepted", "safe_label"})
    ['accepted', 'safe_label']
    """
    require_model(model)
    hierarchy = model.hierarchy
    if sum(goal is not None for goal in (mean_labels, miss_rate, precision)) > 1:
        raise InputError("give one goal: mean_labels, miss_rate or precision")
    if hierarchy.confusion_costs and (miss_rate or mean_labels):
        raise InputError("mean_labels and miss_rate go by one threshold, which a model with confusion_costs does not")
    for cost in miss_costs:
        check_miss_cost(cost, hierarchy)
    needed = least_rows(USUAL_PRECISION if precision is None else precision, confidence)

    highest = float(max([*miss_costs, 1 if precision is None else model.miss_cost]))
    rows, seen_rows = without_seen(model, rows)
    is_by_label = bool(model.label_miss_costs) and precision is not None  # the guarantee is for the model's own answers
    scored = PredictedRows(
        model,
        rows,
        with_familiarity=True,
        miss_cost=None if is_by_label else highest,
        rule="hirom",
        batch_size=batch_size,
    )
    independent = one_of_each_group(rows, len(scored))
    if precision is not None and len(independent) < needed:
        raise InputError(
            f"to guarantee a precision of {precision:g} with confidence {confidence:g} takes at least {needed:,} rows "
            f"that are all right, and in practice ten times as many; found {len(independent):,}"
            + " that the model has not seen"
            * bool(seen_rows)
        )

    asked_for = [_row_with_id(str(row_id), scored) for row_id in examples or []]
    if model.provenance.fitted_on and model.provenance.has_seen(scored.labelled.fingerprint()):
        raise InputError("the model saw these rows, so they would flatter it; give rows that fit never saw")

    goal, chosen, rule = _recommend(scored, independent, mean_labels, miss_rate, precision)
    if rule != model.rule:
        message = f"this goal also needs the rule {rule}, in place of {model.rule}; --save keeps both"
        warnings.warn(message, InputWarning, stacklevel=2)

    judged = mistakes.judge(scored, model.resolve_miss_cost(None) if is_by_label else chosen, rule)
    answers = Answers(*(part[independent] for part in judged.answers))
    verdicts = answers, judged.is_right[independent], judged.is_true[independent]
    acceptance = choose_acceptance(*verdicts, precision or USUAL_PRECISION, confidence, chosen, rule)

    grid = sorted({chosen, *(float(cost) for cost in miss_costs if abs(cost / chosen - 1) > 0.05)})

    most_rows = LISTED_ROWS if scored.predictor.has_candidates else max(1, SAMPLED_ENTRIES // len(hierarchy))
    picks = np.sort(np.random.default_rng(0).permutation(len(scored))[:most_rows])
    sample = scored.take(picks)
    counts = count_labels(scored.target[picks], hierarchy, model.unknown_below)

    outcomes = curves.count_by_rule(sample, hierarchy, grid, rule)
    for cost in grid if model.training_rows else []:
        _, blind = blind_prediction(model, rule, miss_cost=cost)
        outcomes["blind", cost] = constant_outcomes(blind, counts.positives, counts.known)

    rules = [
        {"rule": name, "miss_cost": cost, **curves.scores_of(found, hierarchy.costs, cost, len(picks))}
        for (name, cost), found in outcomes.items()
    ]
    measures, leaves = zip(*(curves.label_leaves(outcomes[rule, cost], cost, counts.known.numpy()) for cost in grid))
    drawn = asked_for or picks[_telling_rows(model, sample, chosen, rule)].tolist()

    return Diagnosis(
        hierarchy=hierarchy,
        miss_cost=chosen,
        goal=goal,
        rules=pd.DataFrame(rules),
        purity=pd.DataFrame([{"miss_cost": cost, **row} for cost, row in zip(grid, measures)]),
        leaves=pd.concat(leaves, ignore_index=True),
        reliability=curves.reliability(sample),
        levels=curves.by_level(outcomes[rule, chosen], hierarchy, chosen, len(picks)),
        labels=curves.by_label(outcomes[rule, chosen], hierarchy, chosen, len(picks)),
        examples=_examples(scored, drawn, chosen, rule),
        rows=len(picks),
        all_rows=len(scored),
        unknown_labels=len(scored.labelled.unknown),
        rule=rule,
        acceptance=acceptance,
        coverage=mistakes.coverage(judged),
        branches=mistakes.weakest_branches(scored, judged),
        confusions=mistakes.confusions(scored, judged),
        needing_rows=mistakes.needing_rows(scored, judged),
        familiarity=mistakes.by_familiarity(scored, judged),
        least_familiar=mistakes.least_familiar(scored, judged),
        seen_rows=seen_rows,
        pictures=mistakes.pictures(scored, judged),
    )


def _row_with_id(row_id: str, scored: PredictedRows) -> int:
    if row_id not in scored.ids:
        raise InputError(f"no row has the id {row_id!r}")
    return scored.ids.index(row_id)


def _recommend(
    scored: PredictedRows,
    independent: np.ndarray,
    mean_labels: float | None,
    miss_rate: float | None,
    precision: float | None,
) -> tuple[Goal, float, str]:
    """The goal, its miss cost and its rule."""
    model = scored.model
    usual_rule = "non_empty" if model.rule == "non_empty" else default_rule(model.hierarchy)

    if precision is not None:  # a miss cost chosen on the same rows would void the guarantee
        return ("precision", precision), model.miss_cost, "hirom" if model.rule == "hirom" else usual_rule
    if miss_rate is not None:
        return (
            ("miss_rate", miss_rate),
            from_goal.miss_cost_for_miss_rate(scored.marginals_of(independent), miss_rate),
            "hirom",
        )
    if mean_labels is not None:
        return ("mean_labels", mean_labels), from_goal.miss_cost_for_size(scored.marginals, mean_labels), "hirom"
    return ("best_f1", None), from_goal.miss_cost_for_f1(scored.marginals), usual_rule


def _telling_rows(
    model: HierarchicalClassifier, sample: list[PredictedBatch], miss_cost: float, rule: str
) -> list[int]:
    """The indices in the sample of a good, a typical and a bad row."""
    losses = []
    for batch in sample:
        pred = batch.decode(miss_cost=miss_cost, rule=rule)
        mistakes = miss_cost * (batch.target & ~pred) + (pred & ~batch.target)
        losses.append((mistakes * batch.predictions.at_candidates(model.hierarchy.costs)).sum(1))

    order = torch.cat(losses).argsort(stable=True)
    has_labels = torch.cat([batch.target.any(1) for batch in sample])
    if has_labels.any():
        order = order[has_labels[order]]
    return list(dict.fromkeys(int(order[int(share * len(order))]) for share in (0.1, 0.5, 0.95)))


def _examples(scored: PredictedRows, rows: list[int], miss_cost: float, rule: str) -> dict[str, pd.DataFrame]:
    in_order = np.unique(rows)
    batches = scored.take(in_order)
    tables = dict(
        zip(in_order, (table for batch in batches for table in _row_tables(scored.model, batch, miss_cost, rule)))
    )
    for row, table in tables.items():
        table.attrs["caption"] = mistakes.row_captions(scored, [row])
    return {scored.ids[row]: tables[row] for row in rows}


def _row_tables(
    model: HierarchicalClassifier, batch: PredictedBatch, miss_cost: float, rule: str
) -> Iterator[pd.DataFrame]:
    preds = batch.decode(miss_cost=miss_cost, rule=rule)
    labels = batch.predictions.at_candidates(torch.arange(len(model.hierarchy))).expand_as(preds)
    for own_labels, marginals, pred, truth in zip(labels, batch.marginals, preds, batch.target):
        shown = sorted((pred | truth).nonzero()[:, 0].tolist(), key=own_labels.tolist().__getitem__)
        outcomes = ["hit" if pred[i] and truth[i] else "miss" if truth[i] else "false alarm" for i in shown]
        names = [model.hierarchy.names[label] for label in own_labels[shown].tolist()]
        yield pd.DataFrame({"label": names, "marginal": marginals[shown].numpy(), "outcome": outcomes})
