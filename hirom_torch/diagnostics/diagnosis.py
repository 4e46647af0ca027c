"""How a fitted model behaves at each miss cost, found without training again."""

import warnings
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pandas as pd

from .._util.files import PathLike
from ..costs import check_miss_cost
from ..data.rows import Rows
from ..decoding.acceptance import CONFIDENCE, Answers, choose_acceptance, least_rows
from ..errors import InputError, InputWarning
from ..evaluation.scoring import Labelled, PredictedRows, without_seen
from ..metrics.miss_costs import OutOfReach
from ..model import HierarchicalClassifier, require_model
from . import goals, plots, report
from .curves import Sample
from .examples import label_tables, pictures_of, telling_rows
from .mistakes import Mistakes

MISS_COSTS = (0.1, 0.2, 0.5, 1, 2, 3, 5, 10, 20, 50, 100)
HIGHEST_LISTED = 1e5
USUAL_PRECISION = 0.95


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

    def __init__(
        self,
        scored: PredictedRows,
        choice: goals.Choice,
        picks: np.ndarray,
        confidence: float,
        miss_costs: Sequence[float],
        drawn: list[int],
        seen_rows: int,
    ) -> None:
        self.goal, self.miss_cost, self.rule = goal, chosen, rule = choice
        self.hierarchy, self.label_miss_costs = scored.model.hierarchy, dict(scored.model.label_miss_costs)
        self.all_rows, self.guarantee_rows = int((scored.weights > 0).sum()), len(picks)
        self.unknown_labels, self.seen_rows = len(scored.labelled.unknown), seen_rows

        decoding = goals.decoding_at(scored.model, chosen, rule)
        found = Mistakes(scored, **decoding)
        verdicts = Answers(*(part[picks] for part in found.answers)), found.is_right[picks], found.is_true[picks]
        precision = goal[1] if goal[0] == "precision" and goal[1] else USUAL_PRECISION
        self.acceptance = choose_acceptance(*verdicts, precision, confidence, chosen, rule, scored.weights[picks])

        grid = sorted({chosen, *(float(cost) for cost in miss_costs if abs(cost / chosen - 1) > 0.05)})
        sample = Sample(scored, grid, rule)
        measures, leaves = zip(*map(sample.label_leaves, grid))
        self.purity, self.leaves = pd.DataFrame(measures), pd.concat(leaves, ignore_index=True)
        self.rows = len(sample.rows)
        self.rules = sample.by_rule()
        self.reliability = sample.reliability()
        self.levels = sample.by_level(chosen)
        self.labels = sample.by_label(chosen)

        drawn = drawn or sample.rows[telling_rows(sample.batches, decoding, chosen)].tolist()
        self.examples = label_tables(scored, drawn, decoding)
        pictures = {"examples": [own for row in drawn for own in pictures_of(scored, f"Row {scored.ids[row]}", [row])]}

        self.has_several_labels = found.has_several_labels
        self.coverage = found.coverage()
        self.written = found.as_written()
        self.suggestions = found.suggestions()
        self.branches = found.weakest_branches()
        self.needing_rows = found.needing_rows()
        self.familiarity = found.by_familiarity()
        self.worst_labels, pictures["worst_labels"] = found.worst_labels()
        self.confusions, pictures["confusions"] = found.confusions()
        self.least_familiar, pictures["least_familiar"] = found.least_familiar()
        self.pictures = {name: own for name, own in pictures.items() if own}

    def write_report(self, path: PathLike, title: str = "Diagnosis of a model") -> None:
        """Write the self-contained HTML page of `hirom diagnose`."""
        report.write_report(self, path, title)

    plot_coverage = plots.precision_by_share
    plot_suggestions = plots.ranked_suggestions
    plot_costs = plots.costs_by_rule
    plot_sets = plots.sets_by_rule
    plot_purity = plots.trust_in_absence
    plot_reliability = plots.reliability_diagram
    plot_levels = plots.results_by_level
    plot_labels = plots.costliest_labels
    plot_row = plots.row_on_hierarchy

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
    if sum(goal is not None for goal in (mean_labels, miss_rate, precision)) > 1:
        raise InputError("give one goal: mean_labels, miss_rate or precision")
    for cost in miss_costs:
        check_miss_cost(cost, model.hierarchy)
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

    if absent := [str(row_id) for row_id in examples or [] if str(row_id) not in scored.ids]:
        raise InputError(f"no row has the id {absent[0]!r}")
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

    choice = goals.choose(scored, picks, mean_labels, miss_rate, precision)
    if choice.rule != model.rule:
        message = f"this goal also needs the rule {choice.rule}, in place of {model.rule}; --save keeps both"
        warnings.warn(message, InputWarning, stacklevel=2)

    drawn = [scored.ids.index(str(row_id)) for row_id in examples or []]
    return Diagnosis(scored, choice, picks, confidence, miss_costs, drawn, seen_rows)
