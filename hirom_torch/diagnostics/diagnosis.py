"""How a fitted model behaves at each miss cost, found without training again."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import pandas as pd
from matplotlib.figure import Figure

from .._util.files import PathLike
from ..costs import check_miss_cost
from ..data.rows import Rows
from ..decoding.acceptance import CONFIDENCE, Acceptance, Answers, choose_acceptance, least_rows
from ..errors import InputError, InputWarning
from ..evaluation.scoring import Labelled, PredictedRows, without_seen
from ..hierarchy import Hierarchy
from ..metrics.miss_costs import OutOfReach
from ..model import HierarchicalClassifier, require_model
from ..pages.page import Picture
from . import curves, goals, mistakes, plots, report
from .examples import label_tables, pictures_of, telling_rows

MISS_COSTS = (0.1, 0.2, 0.5, 1, 2, 3, 5, 10, 20, 50, 100)
HIGHEST_LISTED = 1e5
USUAL_PRECISION = 0.95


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
        rows: The rows behind the tables, `all_rows` those behind the recommendation, and `guarantee_rows` those behind
            a guarantee: the rows whose labels are all known, and of each group only one.
        label_miss_costs: The labels that keep a miss cost of their own throughout.
        rule: The rule that it holds for. `model.rule = diagnosis.rule` adopts it.
        acceptance: Which rows can be left to the machine. `model.acceptance = diagnosis.acceptance` adopts it.
        coverage: How often the surest rows are wholly right, by their share.
        written: A mean row's most specific labels: the `true`, the `given`, the `right` ones, and those that are
            `too_broad`, since no row ends there.
        suggestions: How many of the true ones are `found` among the `top_k` ranked labels.
        branches: The weakest branches.
        worst_labels: If rows have several labels, those that are missed or wrongly given most often.
        confusions: The labels that are most often taken for each other, with examples.
        needing_rows: The labels with few training rows that are missed most.
        familiarity: How familiar and unfamiliar rows fare, and `least_familiar` the strangest of them.
        seen_rows: How many rows were left out, because the model saw them.
        pictures: For images, thumbnails with their captions, by the name of their table.
    """

    hierarchy: Hierarchy
    miss_cost: float
    goal: tuple[str, float | None]
    rules: pd.DataFrame
    purity: pd.DataFrame
    leaves: pd.DataFrame
    reliability: pd.DataFrame
    levels: pd.DataFrame
    labels: pd.DataFrame
    examples: dict[str, pd.DataFrame]
    rows: int
    all_rows: int
    guarantee_rows: int
    unknown_labels: int
    rule: str
    label_miss_costs: dict[str, float]
    acceptance: Acceptance
    coverage: pd.DataFrame
    has_several_labels: bool
    written: dict[str, float]
    suggestions: pd.DataFrame
    branches: pd.DataFrame
    worst_labels: pd.DataFrame
    confusions: pd.DataFrame
    needing_rows: pd.DataFrame
    familiarity: pd.DataFrame
    least_familiar: pd.DataFrame
    seen_rows: int
    pictures: dict[str, list[Picture]]

    def write_report(self, path: PathLike, title: str = "Diagnosis of a model") -> None:
        """Write the self-contained HTML page of `hirom diagnose`."""
        report.write_report(self, path, title)

    def plot_coverage(self) -> Figure:
        return plots.precision_by_share(self.coverage, self.acceptance.precision, self.acceptance.share)

    def plot_suggestions(self) -> Figure:
        return plots.ranked_suggestions(self.suggestions, self.written["true"])

    def plot_costs(self) -> Figure:
        titles = {"false_negative_cost": "Cost of misses", "false_positive_cost": "Cost of false alarms"}
        return plots.against_miss_cost(self.rules, {**titles, "hmc_loss": "HMC-loss"}, self.miss_cost, self.rule)

    def plot_sets(self) -> Figure:
        titles = {"recall": "True labels found (recall)", "precision": "Predicted labels right (precision)"}
        return plots.against_miss_cost(
            self.rules, {**titles, "labels_per_row": "Labels per row"}, self.miss_cost, self.rule
        )

    def plot_purity(self) -> Figure:
        commonest = self.labels["label"][(self.labels["hits"] + self.labels["misses"]).nlargest(plots.DOTS).index]
        leaves = self.leaves[self.leaves["node"].isin(map(self.hierarchy.index, commonest))]
        return plots.trust_in_absence(self.purity, leaves.dropna(), self.miss_cost)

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
    Learn then Test (Angelopoulos et al., 2021 and 2022), and need rows that `fit` never saw and whose labels
    are all known. They hold for the model with its own costs, or are refused.

    Args:
        model: A fitted model.
        rows: What `read_data` or `make_rows` returns, or any iterable of `(inputs, target)` batches, whose
            rows are numbered from 1. Scores count rows by their weights, and a guarantee holds with or without those.
        mean_labels: Choose the miss cost to give this many labels a row, ancestors included.
        miss_rate: Choose it to guarantee that a row is expected to lose at most this share of its labels.
        precision: Keep the miss cost, and find the rows that are wholly right this often. Default: shown for 0.95.
        confidence: With which that precision holds.
        miss_costs: Those to try, besides the recommended one.
        examples: The ids of rows to draw. Default: a good, a typical and a bad one.
        batch_size: Rows to predict at a time, unless they come in batches.

    Returns:
        The recommendation, with tables and plots. Its `write_report("report.html")` puts them all on one page.

    >>> diagnosis = hr.diagnose(model, hr.make_rows(new_texts, new_paths), precision=0.9)
    >>> model.acceptance = diagnosis.acceptance
    >>> sorted(hr.answer(model, [new_texts[0]])[0].keys() & {"accepted", "safe_label"})
    ['accepted', 'safe_label']
    """
    require_model(model)
    hierarchy = model.hierarchy
    if sum(goal is not None for goal in (mean_labels, miss_rate, precision)) > 1:
        raise InputError("give one goal: mean_labels, miss_rate or precision")
    for cost in miss_costs:
        check_miss_cost(cost, hierarchy)
    needed = least_rows(USUAL_PRECISION if precision is None else precision, confidence)
    rows, seen_rows = without_seen(model, rows)

    def predicted_up_to(miss_cost: float) -> PredictedRows:
        decoding = goals.decoding_at(model, miss_cost, model.rule)
        return PredictedRows(model, rows, with_familiarity=True, batch_size=batch_size, **decoding)

    highest = float(max([*miss_costs, model.miss_cost]))
    scored = predicted_up_to(highest)
    picks = goals.rows_for_guarantee(scored)
    if precision is not None and len(picks) < needed:
        which = goals.which_rows(scored) or " that the model has not seen" * bool(seen_rows)
        raise InputError(
            f"to guarantee a precision of {precision:g} with confidence {confidence:g} takes at least {needed:,} rows "
            f"that are all right, and in practice ten times as many; found {len(picks):,}{which}"
        )

    asked_for = [_row_with_id(str(row_id), scored) for row_id in examples or []]
    if model.provenance.fitted_on and model.provenance.has_seen(scored.labelled.fingerprint()):
        raise InputError("the model saw these rows, so they would flatter it; give rows that fit never saw")
    if not scored.target.nnz:
        raise InputError("no row has a label that the model knows, so no miss cost can be chosen")

    # With many labels only those are listed that `highest` can choose, and a goal may need more.
    while scored.predictor.has_candidates and isinstance(rows, Rows) and highest < HIGHEST_LISTED:
        with suppress(OutOfReach):
            if goals.choose(scored, picks, mean_labels, miss_rate, precision).miss_cost <= highest:
                break
        highest *= 10
        scored = predicted_up_to(highest)

    goal, chosen, rule = goals.choose(scored, picks, mean_labels, miss_rate, precision)
    if rule != model.rule:
        message = f"this goal also needs the rule {rule}, in place of {model.rule}; --save keeps both"
        warnings.warn(message, InputWarning, stacklevel=2)

    decoding = goals.decoding_at(model, chosen, rule)
    judged = mistakes.judge(scored, **decoding)
    verdicts = Answers(*(part[picks] for part in judged.answers)), judged.is_right[picks], judged.is_true[picks]
    weights = None if scored.weights is None else scored.weights[picks]
    acceptance = choose_acceptance(*verdicts, precision or USUAL_PRECISION, confidence, chosen, rule, weights)

    grid = sorted({chosen, *(float(cost) for cost in miss_costs if abs(cost / chosen - 1) > 0.05)})
    sample = curves.Sample(scored)
    outcomes = curves.count_by_rule(sample, grid, rule)
    measures, leaves = zip(*(curves.label_leaves(outcomes[rule, cost].counts, cost, sample) for cost in grid))
    drawn = asked_for or sample.rows[telling_rows(sample.batches, decoding, chosen)].tolist()

    pictures = {"examples": [own for row in drawn for own in pictures_of(scored, f"Row {scored.ids[row]}", [row])]}
    worst_labels, pictures["worst_labels"] = mistakes.worst_labels(scored, judged)
    confusions, pictures["confusions"] = mistakes.confusions(scored, judged)
    least_familiar, pictures["least_familiar"] = mistakes.least_familiar(scored, judged)

    return Diagnosis(
        hierarchy=hierarchy,
        miss_cost=chosen,
        goal=goal,
        rules=curves.by_rule(outcomes, sample),
        purity=pd.DataFrame([{"miss_cost": cost, **row} for cost, row in zip(grid, measures)]),
        leaves=pd.concat(leaves, ignore_index=True),
        reliability=curves.reliability(sample),
        levels=curves.by_level(outcomes[rule, chosen].counts, chosen, sample),
        labels=curves.by_label(outcomes[rule, chosen].counts, chosen, sample),
        examples=label_tables(scored, drawn, decoding),
        rows=len(sample.rows),
        all_rows=int((scored.row_weights > 0).sum()),
        guarantee_rows=len(picks),
        unknown_labels=len(scored.labelled.unknown),
        rule=rule,
        label_miss_costs=dict(model.label_miss_costs),
        acceptance=acceptance,
        coverage=mistakes.coverage(judged, scored.row_weights),
        has_several_labels=mistakes.has_several_labels(scored),
        written=mistakes.as_written(scored, judged),
        suggestions=mistakes.suggestions(judged),
        branches=mistakes.weakest_branches(scored, judged),
        worst_labels=worst_labels,
        confusions=confusions,
        needing_rows=mistakes.needing_rows(scored, judged),
        familiarity=mistakes.by_familiarity(scored, judged),
        least_familiar=least_familiar,
        seen_rows=seen_rows,
        pictures={name: own for name, own in pictures.items() if own},
    )


def _row_with_id(row_id: str, scored: PredictedRows) -> int:
    if row_id not in scored.ids:
        raise InputError(f"no row has the id {row_id!r}")
    return scored.ids.index(row_id)
