"""A trial: scorers learn from fixed features, and the shared head learns from their out-of-fold scores."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse
import torch

from .._util.progress import progress
from ..batch import Batch, Precomputed
from ..data.copies import half_dissolved, hold_out, join_bursts
from ..data.rows import relative_weights
from ..errors import InputError, some
from ..fitting.building import UncalibratedModel, new_model
from ..hierarchy.counts import LabelCounts, count_labels
from ..inputs import CombinedPreprocessor, WordPreprocessor, kind_of
from ..inputs.combined import FittedParts, Parts
from ..inputs.encoding import dense_views, prepare_views
from ..inputs.fit_rows import TrainingRows
from ..model import HierarchicalClassifier
from . import SCORERS, Scorer, Scorers, TrainingSet
from .base import Fold
from .model import ScorerModel
from .names import are_worth_comparing
from .nodes import Scores
from .plan import ScorerPlan
from .shared_head.head import ExclusiveSharedHead, SharedHead
from .shared_head.selecting import Selection, select_scorers
from .shared_head.stacking import fit_head, sample_terminals

FOLDS = 5
MORE_FOLDS = 2.5  # times as many, where most rows are coarse
HELD_ROWS = 4_000  # enough for the head,
HELD_ENTRIES = 12_000_000  # and a bound on their memory
ENOUGH_VAL_ROWS = 2_000  # with fewer, the head also learns from folds of the training rows
ALL_NODES = (1_000, 10_000)  # up to which the head sees every node of every row: at least, and at most
NODES_PER_LABEL = 250  # of a row. With many labels a row, the unlikely ones hold much of the probability.
CANDIDATES = 100
CANDIDATES_WHEN_LARGE = 20
BATCH_ENTRIES = 1 << 21
LEAST_IN_COMPANY = 0.05
COMMON_ROWS = 5


@dataclass
class Trial:
    """Scorers beside one encoder, or beside none.

    Attributes:
        by_fold: For each scorer that was tried, one for each fold.
        held_out: For each fold, the batches of their scores.
        selection: None until the scorers are tried, and if there are none to try or no rows to judge them on.
    """

    backbone: Scorers
    training: TrainingSet
    folds: list[Fold]
    by_fold: dict[str, list[Scorer]] = field(default_factory=dict)
    held_out: list[list[Batch]] = field(default_factory=list)
    selection: Selection | None = None


def first_trial(rows: TrainingRows, plan: ScorerPlan, fitted: FittedParts) -> tuple[TrainingRows, Trial]:
    """It decides which rows are held out together, so the rows come back with their final groups."""
    parts = _parts(rows, plan, fitted)
    backbone = Scorers(plan.hierarchy, fitted.encoder, **_layout(rows, plan, fitted, parts))
    training = training_set(rows, plan, parts, backbone, fits_scales=True)

    schema = rows.train.schema
    if kind_of(schema).main_kind(schema).comes_in_bursts and training.dense.embedding is not None:
        rows = replace(rows, groups=join_bursts(rows.groups, training.dense.embedding.numpy(), training.terminals))
    rows.report_groups()
    units = half_dissolved(rows.groups, rows.train.groups, training.weights, rows.seed)
    training = replace(training, positions=hold_out(rows.groups if rows.audit_folds else units, rows.seed))
    if not rows.audit_folds:
        training = replace(training, positions=_fine_rows_first(training, _most_held(backbone)))

    trial = Trial(backbone, training, _folds(rows, training, backbone))
    _try_scorers(trial, rows, plan, _suitable(training, plan))
    return rows, trial


def further_trial(
    earlier: Trial, rows: TrainingRows, plan: ScorerPlan, fitted: FittedParts, tuned_head: Any = None
) -> Trial:
    """With another encoder, on the same folds. One that was fine-tuned has learned from all but the first."""
    parts = replace(earlier.training.parts, encoded=fitted.parts.encoded)
    backbone = Scorers(plan.hierarchy, fitted.encoder, **earlier.backbone.config)
    training = training_set(rows, plan, parts, backbone, fits_scales=True)
    training = replace(training, positions=earlier.training.positions, tuned_head=tuned_head)

    folds = _folds(rows, training, backbone)[: 1 if tuned_head else None]
    kept = earlier.selection.kept if earlier.selection else []
    unchanged = {name: earlier.by_fold[name][: len(folds)] for name in kept if not SCORERS[name].reads_embedding}
    names = [name for name in _suitable(training, plan) if name in unchanged or SCORERS[name].reads_embedding]

    trial = Trial(backbone, training, folds, unchanged)
    _try_scorers(trial, rows, plan, names)
    return trial


def finished(trial: Trial, rows: TrainingRows, plan: ScorerPlan) -> UncalibratedModel:
    """The scorers that were kept learn from all rows, and the head from their out-of-fold scores."""
    backbone, training, folds, held_out = trial.backbone, trial.training, trial.folds, trial.held_out
    if trial.selection is None:
        scorers = {name: SCORERS[name].fitted(training) for name in _required(training, plan)}
    else:
        by_fold = {name: trial.by_fold[name] for name in trial.selection.kept}
        by_fold |= {name: SCORERS[name].cross_fit(training, folds) for name, own in by_fold.items() if own[0].is_trial}
        if by_fold != trial.by_fold:
            held_out = _out_of_fold(backbone, training, folds, by_fold)
        scorers = {name: own[0] if rows.audit_folds else own[0].refit(training) for name, own in by_fold.items()}

    backbone.use(scorers, training.row_counts)
    model = scorer_model(rows, plan, backbone, training.parts, _counts(rows, plan))
    model.settings["scorers"] = list(scorers)

    fit_head(model, sum(held_out, []), training)
    judged = held_out[0] if rows.val and held_out else sum(held_out, [])
    familiarity = backbone.blank_familiarity
    points = training.dense.standardized
    return UncalibratedModel(model, judged, points, training.row_numbers, _with_twin(rows, folds), familiarity)


def _try_scorers(trial: Trial, rows: TrainingRows, plan: ScorerPlan, names: list[str]) -> None:
    backbone, training, folds = trial.backbone, trial.training, trial.folds
    if not (folds and names):
        return

    cheaply = replace(training, is_trial=len(names) > 1)
    trial.by_fold = {name: trial.by_fold.get(name) or SCORERS[name].cross_fit(cheaply, folds) for name in names}
    trial.held_out = _out_of_fold(backbone, training, folds, trial.by_fold)

    model = scorer_model(rows, plan, backbone, training.parts, _counts(rows, plan))
    sample = sample_terminals(model, sum(trial.held_out, []), training)
    trial.selection = select_scorers(backbone, sample, training)


def _with_twin(rows: TrainingRows, folds: list[Fold]) -> np.ndarray:
    has_twin = np.zeros(len(rows.train), bool)
    for learn, held in [] if rows.val else folds:
        has_twin[held.row_numbers] = np.isin(rows.groups[held.row_numbers], rows.groups[learn])
    return has_twin


def training_set(
    rows: TrainingRows, plan: ScorerPlan, parts: CombinedPreprocessor, backbone: Scorers, fits_scales: bool
) -> TrainingSet:
    prepared = _prepare(parts, backbone, rows.train.inputs, plan.device)
    if fits_scales:
        backbone.fit_scales(*dense_views(prepared)[1:3])

    schema = rows.train.schema
    return TrainingSet(
        nodes=backbone.nodes,
        target=backbone.nodes.target(rows.target),
        prepared=prepared,
        positions=hold_out(rows.groups, rows.seed),
        row_numbers=np.arange(len(rows.train)),
        weights=relative_weights(rows.train),
        all_rows=len(rows.train),
        parts=parts,
        as_features=backbone.features,
        label_text=plan.label_text(parts, backbone.encoder),
        recipe=plan.recipe,
        is_large=plan.is_large,
        keeps_whole_rows=kind_of(schema).main_kind(schema).keeps_whole_rows,
        unknown_below=rows.unknown_below,
        batch_size=rows.batch_size,
        most_epochs=plan.most_epochs,
        seed=rows.seed,
        device=plan.device,
        marked_unknown=rows.unknown,
    )


def scorer_model(
    rows: TrainingRows, plan: ScorerPlan, backbone: Scorers, parts: CombinedPreprocessor, counts: LabelCounts
) -> HierarchicalClassifier:
    """Around the backbone's present scorers, with a head that has yet to be fitted."""
    backbone.config["has_words"] = any(scorer.reads_words for scorer in backbone.scorers.values())
    preprocessor = (parts if backbone.config["has_words"] else replace(parts, words=None)).simplified()

    kind = ExclusiveSharedHead if plan.hierarchy.is_exclusive else SharedHead
    head = partial(kind, sources=backbone.sources, lifts=True)
    return new_model(rows, plan, backbone, preprocessor, head, counts, ScorerModel).eval()


def validation_fold(rows: TrainingRows, training: TrainingSet, backbone: Scorers, most: int) -> Fold:
    assert rows.val is not None
    picks = np.sort(np.random.default_rng(rows.seed).permutation(len(rows.val))[:most])
    prepared = _prepare(training.parts, backbone, rows.val.take(picks).inputs, training.device)

    held = replace(training, target=backbone.nodes.target(rows.val_target[picks]), prepared=prepared)
    held = replace(held, weights=relative_weights(rows.val)[picks])
    held = replace(held, marked_unknown=None if rows.val_unknown is None else rows.val_unknown[picks])
    return Fold(np.arange(len(training)), replace(held, positions=np.linspace(2, 3, len(picks)), row_numbers=picks))


def held_out_batches(backbone: Scorers, held: TrainingSet, is_possible: np.ndarray | None = None) -> Iterator[Batch]:
    """The scores of the backbone's present scorers. Each row names the head's member that will not learn from it."""
    first_group = int(held.positions.min(initial=1) * 1e9)
    size = 500 if not backbone.scores_every_label else max(1, min(500, BATCH_ENTRIES // len(held.nodes)))
    groups = torch.from_numpy(np.unique(held.positions, return_inverse=True)[1]) + first_group

    for start in range(0, len(held), size):
        rows = slice(start, start + size)
        features = held.features(rows)
        if held.positions.max() <= 1:
            features = features._replace(positions=torch.from_numpy(held.positions[rows]))

        with torch.no_grad():
            scores = backbone.of_candidates(features)
        if is_possible is not None:
            scores = _only(scores, is_possible)

        target = held.target[rows][:, : len(held.nodes.hierarchy)]
        inputs = Precomputed(scores, torch.from_numpy(held.row_numbers[rows]), groups[rows])
        known = None if held.marked_unknown is None else torch.from_numpy(~held.marked_unknown[rows].toarray())
        yield Batch(
            inputs,
            target,
            torch.from_numpy(held.weights[rows]).float(),
            fold=groups[rows] % backbone.members,
            known=known,
        )


def _parts(rows: TrainingRows, plan: ScorerPlan, fitted: FittedParts) -> CombinedPreprocessor:
    parts = fitted.parts
    if parts.table and not (parts.bags or parts.encoded):
        return replace(parts, table=parts.table.with_views(rows.train.inputs, keeps_plain=True))

    has_words = kind_of(rows.train.schema).reads_text(rows.train.schema)
    if has_words and plan.label_texts and (not plan.is_large or are_worth_comparing(rows.count, len(plan.hierarchy))):
        words = WordPreprocessor.fit([name for names in plan.label_texts[0] for name in names])
        return replace(parts, words=words if words.vocabulary else None)
    return parts


def _layout(rows: TrainingRows, plan: ScorerPlan, fitted: FittedParts, parts: CombinedPreprocessor) -> dict[str, Any]:
    nodes = 2 * len(plan.hierarchy) - int(plan.hierarchy.leaves.sum())
    labels_a_row = rows.target.nnz // max(1, len(rows.train))
    candidates = CANDIDATES_WHEN_LARGE if plan.is_large else max(CANDIDATES, 2 * labels_a_row)

    # Without rows, nothing could calibrate away the probability that the others would lose.
    most_nodes = np.clip(NODES_PER_LABEL * labels_a_row, *ALL_NODES) if len(rows.train) else ALL_NODES[1]

    plain_width = fitted.parts.table_width
    return {
        "candidates": candidates if plan.is_large or nodes > most_nodes else None,
        "table_views": parts.table_width // max(1, plain_width) - bool(plain_width),
        "has_bags": parts.bags is not None,
        "table_width": parts.table_width,
    }


def _prepare(parts: CombinedPreprocessor, backbone: Scorers, inputs: Any, device: torch.device) -> Parts:
    prepared = prepare_views(parts, backbone.encoder, inputs, device)
    if parts.bags and not scipy.sparse.issparse(
        prepared.bags
    ):  # too many to keep by default, but scorers need them all
        return replace(prepared, bags=parts.bags.matrix(prepared.bags))  # type: ignore[attr-defined]
    return prepared


def _counts(rows: TrainingRows, plan: ScorerPlan) -> LabelCounts:
    return count_labels(rows.target, plan.hierarchy, rows.unknown_below)


def _suitable(training: TrainingSet, plan: ScorerPlan) -> list[str]:
    """A scorer that would hold the training rows must be asked for, unless comparing with them is the method."""
    usual = [name for name, kind in SCORERS.items() if training.keeps_whole_rows or not kind.keeps_rows]
    names = [name for name in SCORERS if name in (plan.recipe.scorers or usual)]
    return [name for name in names if (len(training) or not SCORERS[name].needs_rows) and SCORERS[name].suits(training)]


def _required(training: TrainingSet, plan: ScorerPlan) -> list[str]:
    suitable = _suitable(training, plan)
    if not suitable and not len(training):
        raise InputError(
            f"{plan.recipe.backbone} has no text side, so it cannot compare images with the labels' names; give "
            "--model.backbone google/siglip-base-patch16-224, or labelled images with --data.train"
        )
    if not suitable:
        names = some(plan.recipe.scorers or SCORERS)
        raise InputError(f"none of the scorers {names} can learn from these rows; leave scorers and backbone out")
    return suitable


def _folds(rows: TrainingRows, training: TrainingSet, backbone: Scorers) -> list[Fold]:
    """Only as many as give the head enough rows, and fewer as each takes longer."""
    if not len(training):
        return []

    most = _most_held(backbone)
    folds = [validation_fold(rows, training, backbone, most)] if rows.val else []
    has_enough = rows.val and len(rows.val) >= min(most, ENOUGH_VAL_ROWS)
    if not rows.audit_folds and (has_enough or _has_one_row_a_label(training)):
        return folds

    count, reach = _held_share(training, most)
    bounds = np.linspace(0, reach, count + 1)
    bounds = np.linspace(0, 1, rows.audit_folds + 1) if rows.audit_folds else bounds
    for low, high in zip(bounds, bounds[1:]):
        is_held = (training.positions >= low) & (training.positions < high)
        if is_held.any() and training.target[~is_held].nnz:
            folds.append(training.fold(is_held))
    return folds


def _most_held(backbone: Scorers) -> int:
    return HELD_ROWS if backbone.config["candidates"] else min(HELD_ROWS, HELD_ENTRIES // len(backbone.nodes))


def _held_share(training: TrainingSet, most: int) -> tuple[int, float]:
    """The number of folds, and the position up to which they hold rows out."""
    share = min(1, most / len(training))
    wanted = min(1, most / max(1, training.is_fine.sum()), MORE_FOLDS * max(share, 1 / FOLDS))
    count = max(1, round(min(wanted * FOLDS, training.affordable_fits)))
    return count, min(share, count / FOLDS)


def _fine_rows_first(training: TrainingSet, most: int) -> np.ndarray:
    """Positions at which coarse rows do not crowd out the others, which alone can show if a first answer is right."""
    if training.is_fine.all():
        return training.positions

    count, reach = _held_share(training, most)
    has_fine = np.isin(training.positions, training.positions[training.is_fine])
    return (
        np.where(has_fine, reach / min(count / FOLDS, most / max(1, has_fine.sum())), 1).clip(max=1)
        * training.positions
    )


def _out_of_fold(
    backbone: Scorers, training: TrainingSet, folds: list[Fold], by_fold: dict[str, list[Scorer]]
) -> list[list[Batch]]:
    """For each fold, its batches."""
    found = []
    for number, fold in enumerate(progress("Scoring held-out rows", folds)):
        row_counts = np.bincount(training.target[fold.learn].indices, minlength=len(training.nodes))
        backbone.use({name: scorers[number] for name, scorers in by_fold.items()}, _shown(training, fold, row_counts))

        is_possible = _possible_nodes(training, row_counts)
        found.append(list(held_out_batches(backbone, fold.held, None if is_possible.all() else is_possible)))
    return found


def _shown(training: TrainingSet, fold: Fold, row_counts: np.ndarray) -> np.ndarray:
    """The row counts that the head sees. The fold's own would give away which labels the held-out rows have, since
    it lacks those rows. Those of all rows give it away where a label has very few."""
    is_common = (training.row_counts >= COMMON_ROWS) & (row_counts > 0)
    return np.where(is_common, training.row_counts, row_counts * len(training) / len(fold.learn))


def _possible_nodes(training: TrainingSet, row_counts: np.ndarray) -> np.ndarray:
    """A label whose only rows are held out stands for one that has none. If the hierarchy has few of those, most
    such rows stand for labels that it lacks, and the head must not learn that a label without rows is a good guess."""
    is_terminal = training.nodes.is_terminal[:-1].numpy()
    is_leaf = is_terminal & (np.arange(len(is_terminal)) < len(training.nodes.hierarchy))
    without_rows = (is_leaf & (training.row_counts == 0)).sum()

    lost = np.flatnonzero(is_terminal & (row_counts == 0) & (training.row_counts > 0))
    is_possible = np.ones(len(is_terminal), bool)
    is_possible[np.random.default_rng(0).permutation(lost)[without_rows:]] = False
    return is_possible


def _has_one_row_a_label(training: TrainingSet) -> bool:
    """Such rows were written one for each label, and a held-out one says nothing of new rows."""
    has_company = (training.terminals @ (training.row_counts > 1)) | (np.diff(training.terminals.indptr) == 0)
    return bool(has_company.mean() < LEAST_IN_COMPANY)


def _only(scores: Scores, is_possible: np.ndarray) -> Scores:
    mask = scores.at_nodes(torch.from_numpy(np.append(is_possible, False))).expand(len(scores.values), -1)
    return scores._replace(is_candidate=mask)
