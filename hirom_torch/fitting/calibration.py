"""What is fitted on held-out rows once training is over: calibration, named miss costs, the rule and familiarity."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from .._util.devices import evaluating, map_tensors, to_device
from .._util.progress import progress
from ..batch import Batch, Precomputed, evidence_of, weights_of
from ..costs import check_miss_cost
from ..data.provenance import NO_ROWS
from ..data.rows import Rows, take
from ..errors import InputError
from ..evaluation.scores import scores_of
from ..evaluation.scoring import Labelled, LabelledBatches, PredictedRows, check_row_counts, without_seen
from ..evaluation.truth import Sets
from ..familiarity import FEWEST_GROUPS, WORDS_WEIGHT, Familiarity, as_table, shared_words
from ..functional import balance
from ..hierarchy import Hierarchy
from ..hierarchy.counts import LabelCounts, count_labels, terminals_of
from ..inference.predictor import Predictor, adopt_schema
from ..inputs.fit_rows import TrainingRows, are_guessable, digests_of
from ..metrics.cafa import go_roots
from ..metrics.miss_costs import best_f1_miss_cost
from ..model import HierarchicalClassifier, require_model
from ..recipe import Recipe
from .best_f1 import adopt_miss_cost
from .blind_share import fit_blind_share
from .ensembles import calibrate_for_the_mean
from .fine_rows import weights_of_fine_rows

MOST_ENTRIES = 1 << 26  # past this, a random sample of the rows is used
NAMED_MISS_COSTS = ("balanced", "best_f1")
WHOLE_PATH_MISS_COST = 1_000.0
RECORDED = ("precision_at_1", "confidence", "micro_ap", "micro_f1", "hmc_loss", "exact_match")
FEWEST_ROWS = 10


def calibrate(
    model: HierarchicalClassifier, batches: Labelled, *, miss_cost: float | str | None = None
) -> HierarchicalClassifier:
    """Do what `fit` does after training: calibrate the probabilities, and store the named miss costs.

    A model that was not told its training rows' label counts takes those of these rows, for `balanced`
    and for the feature-blind baseline.

    Args:
        model: A trained model, which is changed in place.
        batches: Rows that it did not learn from: any iterable of `(inputs, target)` or `hr.Batch`, which is
            read once; or what `read_data` returns, unless that is the training file. Rows count by their weights.
        miss_cost: The model's default from now on, such as `best_f1`, which `fit` takes. None leaves it.

    Returns:
        The model.

    >>> own = hr.HierarchicalClassifier(hr.MLP(4), h)
    >>> batches = [(torch.randn(2, 4), h.encode([["animal > dog"], ["plant"]]))]
    >>> sorted(hr.calibrate(own, batches, miss_cost="best_f1").miss_costs)
    ['balanced', 'best_f1', 'complete']
    """
    require_model(model)
    if miss_cost is not None:
        check_default_miss_cost(miss_cost, model.hierarchy)

    scored = calibrate_from(model, batches)
    if miss_cost is not None:
        adopt_miss_cost(model, miss_cost, scored)
    return model


def calibrate_from(model: HierarchicalClassifier, batches: Labelled, corrects: bool = True) -> PredictedRows:
    if isinstance(batches, Rows):
        adopt_schema(model, batches)

    batches, _ = without_seen(model, batches, counts_calibration=False)
    labelled = LabelledBatches(Predictor(model, 1.0, "hirom"), batches)
    held_out = precomputed(model, labelled)
    if not model.training_rows:
        count_from(model, labelled)

    scored = calibrate_on(model, held_out, corrects)
    model.familiarity = model.familiarity or familiarity_among(model, held_out)

    digests = digests_of(batches, model.provenance.salt) if isinstance(batches, Rows) else NO_ROWS
    is_short = isinstance(batches, Rows) and are_guessable(batches)
    model.provenance = model.provenance.including([labelled.fingerprint()], NO_ROWS, digests, is_short)
    return scored


def take_counts(model: HierarchicalClassifier, counts: LabelCounts, target: Sets, weights: np.ndarray | None) -> None:
    """`target` and `weights` are those of the counted rows, or of rows like them."""
    model.label_counts.copy_(torch.stack([counts.positives, counts.eligible]))
    model.miss_costs["balanced"] = balance(int(counts.positives.sum()), int(counts.known.sum()))
    if weights is not None and len(set(weights)) > 1:
        rows = target.sum(0)
        model.label_weights = torch.tensor(np.where(rows, weights @ target / weights.mean() / rows.clip(min=1), 1))


def count_from(model: HierarchicalClassifier, rows: LabelledBatches) -> None:
    """These rows stand in for the training rows of a model that was not told of them."""
    take_counts(model, count_labels(rows.target, model.hierarchy, model.unknown_below), rows.target, rows.truth.weights)
    model.change_hierarchy(
        row_terminals=terminals_of(rows.target, model.hierarchy, model.unknown_below, rows.truth.unknown)
    )


def check_default_miss_cost(miss_cost: float | str, hierarchy: Hierarchy) -> None:
    if not isinstance(miss_cost, str):
        check_miss_cost(miss_cost, hierarchy)
    elif miss_cost not in NAMED_MISS_COSTS:
        raise InputError(f"miss_cost must be a number, balanced or best_f1; found {miss_cost!r}")


def precomputed(model: HierarchicalClassifier, batches: Iterable[Batch]) -> list[Batch]:
    """With the backbone's output in place of their inputs, so that the backbone runs once. Targets are CSR arrays."""
    rng = np.random.default_rng(0)
    kept: list[Batch] = []
    share = 1.0
    entries = 0
    rows = 0

    for batch in progress("Calibrating", batches):
        with evaluating(model):
            features = model.prediction_features(batch.inputs)
        values = features if isinstance(features, Tensor) else features.values
        check_row_counts(len(values), batch)

        inputs = Precomputed(features, torch.arange(rows, rows + len(values)))
        rows += len(values)
        kept.append(_some_rows(batch._replace(inputs=inputs), share, rng))
        per_row = max(values[:1].numel(), model.head.out_features * isinstance(features, Tensor))
        entries += per_row * kept[-1].target.shape[0]
        if entries > MOST_ENTRIES:
            share /= 2
            entries //= 2
            kept = [_some_rows(part, 0.5, rng) for part in kept]

    return [batch for batch in kept if batch.target.shape[0]]


@torch.no_grad()
def calibrate_on(model: HierarchicalClassifier, batches: list[Batch], corrects: bool = True) -> PredictedRows:
    """From `precomputed` batches. Without `corrects`, only the miss costs are found."""
    model.reset_calibration()
    batches = _fine_rows(batches, model.hierarchy) if model.unknown_below else batches
    with evaluating(model):
        held_out = [_held_out(model, batch, weights) for batch, weights in zip(batches, evidence_of(batches))]
        if corrects:
            slope, shift = model.head.fit_calibration(held_out)
            model.slope.copy_(slope)
            model.shift.copy_(shift)
            calibrate_for_the_mean(model, batches, held_out)

    del held_out
    if corrects:
        model.finish_calibration(batches)
    if corrects and not model.has_candidates:  # the labels outside those have a tail of their own
        fit_blind_share(model, batches)

    scored = PredictedRows(model, batches)
    if corrects and not model.hierarchy.has_exact_chain_rule:
        # No calibration can lift a label above the product of its parents, so the shortfall is kept for `risk`.
        for marginals, target in scored.marginals:
            model.excess += (target.sum(0) - marginals.sum(0)).to(model.device) / len(scored)

    all_entries = model.training_rows * len(model.hierarchy)
    model.miss_costs.setdefault("balanced", balance(int(model.label_counts[0].sum()), all_entries))
    model.miss_costs["best_f1"] = best_f1_miss_cost(scored.precision_curve())
    return scored


def split_by_twins(batches: list[Batch], has_twin: np.ndarray | None) -> tuple[list[Batch], list[Batch]]:
    """The held-out rows that have no near copy in training, and those that have one."""
    if has_twin is None or not has_twin.any():
        return batches, []

    alone, with_twin = (
        [_take(batch, picks) for batch in batches if len(picks := np.flatnonzero(is_wanted[batch.inputs.row.numpy()]))]
        for is_wanted in (~has_twin, has_twin)
    )
    return (alone, with_twin) if alone else (batches, [])


def record_scores(
    model: HierarchicalClassifier,
    target: Any,
    recipe: Recipe,
    scored: PredictedRows | None,
    with_twin: Sequence[Batch] = (),
    rule: str | None = None,
) -> None:
    """The last choices of a fit, its miss cost and its rule, and its scores on the held-out rows.

    `target` is that of the training rows, or of rows like them. Rows `with_twin` get a score of their own.
    A `rule` takes the place of the one that the rows suggest.
    """
    if not target.shape[0]:  # as if every row had one path
        depths = model.hierarchy.depths[model.hierarchy.leaves]
        model.miss_costs["balanced"] = balance(int(depths.sum()), len(depths) * len(model.hierarchy))

    miss_cost = recipe.miss_cost
    if miss_cost == "best_f1" and "best_f1" not in model.miss_costs:  # which only held-out rows can show
        miss_cost = WHOLE_PATH_MISS_COST if model.exclusive else 1.0
    adopt_miss_cost(model, miss_cost, scored)

    has_empty_rows = (np.diff(target.indptr) == 0).any()
    is_never_empty = not has_empty_rows or (
        scored and _empty_answers_are_mostly_wrong(scored, model.miss_cost_under("hirom"))
    )
    suggested = "non_empty" if is_never_empty and not model.exclusive else model.rule
    model.rule = rule or suggested
    model.warn_of_idle_costs()
    if not scored:
        return

    decoding = {"miss_cost": model.resolve_miss_cost(None), "rule": model.rule}
    scores = scores_of(scored, decoding, go_roots(model.hierarchy))
    recorded = {"rows": scores["ranked_rows"] or scores["rows"]} | {name: scores[name] for name in RECORDED}
    recorded |= {f"blind_{name}": scores["baseline"][name] for name in ("precision_at_1", "micro_ap")}
    if with_twin:
        scores = scores_of(PredictedRows(model, with_twin), decoding, [])
        recorded |= {f"twin_{name}": scores[name] for name in ("precision_at_1", "confidence")}
        recorded["twin_rows"] = scores["ranked_rows"]

    # Where all of the rows are coarse, none shows whether its first label is right.
    model.settings["validation"] = {name: value for name, value in recorded.items() if value is not None}


def _fine_rows(batches: list[Batch], hierarchy: Hierarchy) -> list[Batch]:
    factors = weights_of_fine_rows(scipy.sparse.vstack([batch.target for batch in batches], "csr"), hierarchy)
    if factors is None:
        return batches

    found = []
    for batch, own in zip(batches, torch.tensor(factors).float().split([own.target.shape[0] for own in batches])):
        found += [_take(batch._replace(weights=own * weights_of(batch)), np.flatnonzero(own))] if own.any() else []
    return found


def _some_rows(batch: Batch, share: float, rng: np.random.Generator) -> Batch:
    return batch if share == 1 else _take(batch, np.flatnonzero(rng.random(batch.target.shape[0]) < share))


def _take(batch: Batch, picks: np.ndarray) -> Batch:
    return map_tensors(lambda values: values[picks], batch)._replace(target=batch.target[picks])


def _held_out(model: HierarchicalClassifier, batch: Batch, weights: Tensor) -> Any:
    fold, known, weights = to_device((model.head.checked_fold(batch.fold), batch.known, weights), model.device)
    held_out = model.head.held_out(batch._replace(fold=fold, known=known, weights=weights), model.unknown_below)
    if not held_out.outputs.isfinite().all():
        raise InputError("training diverged: the model's output is not finite. Try a lower lr")
    return held_out


def _empty_answers_are_mostly_wrong(scored: PredictedRows, miss_cost: float) -> bool:
    """Whether their likeliest label is true more often than the row is empty."""
    lead = 0
    for marginals, target in scored.marginals:
        best, indices = marginals.max(1, keepdim=True)
        is_left_empty = best[:, 0] <= 1 / (1 + miss_cost)
        lead += int((is_left_empty & target.gather(1, indices)[:, 0]).sum() - (is_left_empty & ~target.any(1)).sum())
    return lead > 0


@torch.no_grad()
def fit_familiarity(
    model: HierarchicalClassifier,
    held_out: list[Batch],
    points: torch.Tensor | None,
    point_rows: Any,
    rows: TrainingRows,
    blank: Familiarity,
) -> Familiarity | None:
    """No held-out row may count towards what it is compared with. So without validation rows, the centres come from
    half the groups and the reference from the other half, and a known word needs one group more."""
    is_halved = points is not None and not rows.val
    is_reference = np.unique(rows.groups, return_inverse=True)[1] % 2 == 1
    if points is not None and is_halved:
        points = points[~is_reference[point_rows]]
    words, groups_with = shared_words(rows.train, rows.groups)
    familiarity = blank.including(rows.train, words, points)
    known_words = as_table(words[groups_with > FEWEST_GROUPS]) if len(words) and not rows.val else None

    source = rows.val or rows.train
    numbers = np.concatenate([batch.inputs.row.numpy() for batch in held_out])
    signals = np.concatenate(
        [
            familiarity.signals(
                model, batch.inputs.features, take(source.inputs, batch.inputs.row.numpy()), known_words
            )
            for batch in held_out
        ]
    )

    counts = is_reference[numbers] if is_halved else np.ones(len(numbers), bool)
    if counts.sum() < FEWEST_ROWS:
        return None

    return _with_reference(familiarity, signals[counts], take(source.inputs, numbers[counts]))


@torch.no_grad()
def familiarity_among(model: HierarchicalClassifier, held_out: list[Batch]) -> Familiarity | None:
    """Without the training rows at hand, half of the held-out ones stand in for them."""
    features = [batch.inputs.features for batch in held_out]
    if not isinstance(features[0], torch.Tensor) or sum(map(len, features)) < 2 * FEWEST_ROWS:
        return None

    points = torch.cat(features)
    order = torch.randperm(len(points), generator=torch.Generator().manual_seed(0))
    known, others = points[order[::2]], points[order[1::2]]

    familiarity = Familiarity([], is_angular=True, ranges={}).with_centres(known)
    signals = np.concatenate([familiarity.signals(model, part, part) for part in others.split(256)])
    return _with_reference(familiarity, signals, others)


def _with_reference(familiarity: Familiarity, signals: np.ndarray, inputs: Any) -> Familiarity:
    weights = 1 / signals.std(0).clip(min=0.02)
    if len(familiarity.words):
        weights[-1] *= WORDS_WEIGHT

    familiarity = replace(familiarity, scaling=np.stack([signals.mean(0), weights]))
    return replace(familiarity, reference=np.sort(familiarity.sums(signals, inputs)))
