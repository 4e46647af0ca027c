"""One network, which Lightning trains on our rows or on the user's own loaders."""

from dataclasses import replace
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from .. import backbones
from .._util.progress import log
from ..backbones import SparseMLP
from ..backbones.hub import adapted
from ..batch import Batch, weights_of
from ..heads import Head, LinearHead
from ..heads.name_start import start_from_names
from ..hierarchy.counts import LabelCounts, count_labels
from ..inputs.combined import FittedParts
from ..inputs.fit_rows import TrainingRows, divide
from ..model import HierarchicalClassifier
from ..recipe import Recipe, Run
from .building import UncalibratedModel, new_model
from .feeds import Feed, LoaderFeed, RowFeed
from .joining import TrainingJob
from .labels import Source
from .networks import Network, build_network
from .plan import Plan
from .rehearsing import copy_weights, refit_head, rehearsal_of, with_new_rows
from .warm_start import WarmStart

SAMPLED_ROWS = 3_000


def train_end_to_end(
    rows: Source, plan: Plan, fitted: FittedParts, run: Run, warm_start: WarmStart | None
) -> UncalibratedModel:
    if isinstance(rows, TrainingRows):
        rows.report_groups()
        if fitted.encoder is not None and plan.recipe.freeze:
            log.info("The encoder is frozen, and its features are computed once.")

    feed, recipe = _untrained(rows, plan, fitted, run, warm_start)
    model = feed.model
    if warm_start and plan.only_head_learns:
        log.info("The earlier model's rows are not among these, so only its head learns, and it keeps what it knew.")
        learned = feed.training_batches()
        _fit_head_alone(model, learned, warm_start)
        return UncalibratedModel(model, feed.held_out() if rows.val else [], *_features(learned))

    if warm_start:
        copy_weights(warm_start.model.head, model.head, warm_start.old_label)
    _train(feed, recipe, plan, fitted, run, is_fresh=not warm_start)

    points, point_rows = _features(feed.training_batches(SAMPLED_ROWS))
    model.rehearsal = rehearsal_of(points, rows.count or len(points))
    return UncalibratedModel(model, feed.held_out(), points, point_rows)


def fine_tune(rows: TrainingRows, plan: Plan, fitted: FittedParts, run: Run) -> Head:
    """Train the encoder in place, alone under a plain head, which is returned."""
    head = "softmax" if plan.hierarchy.is_exclusive else "sigmoid"
    plan = replace(plan, recipe=replace(plan.recipe, freeze=False, head=head, members=None))

    feed, recipe = _untrained(rows, plan, fitted, run, None)
    _train(feed, recipe, plan, fitted, run, is_fresh=True)
    return feed.model.cpu().head


def _untrained(
    rows: Source, plan: Plan, fitted: FittedParts, run: Run, warm_start: WarmStart | None
) -> tuple[Feed, Recipe]:
    """The model with its batches, and the recipe that was filled in for it."""
    plan = plan.before_fork(run) if plan.recipe.freeze else plan
    network = build_network(rows, plan, fitted, warm_start)
    counts = warm_start.label_counts(plan.hierarchy) if warm_start else _count_labels(rows, network, plan)

    filled = replace(plan, recipe=network.recipe)
    model = new_model(rows, filled, network.backbone, network.preprocessor, plan.recipe.head, counts)
    if counts is not None:
        model.head.start(counts.positives, counts.eligible)

    if isinstance(rows, TrainingRows):
        return RowFeed(rows, model, plan.device, network), network.recipe
    return LoaderFeed(rows, model, plan.device, plan.recipe, is_update=plan.is_update), network.recipe


def _train(feed: Feed, recipe: Recipe, plan: Plan, fitted: FittedParts, run: Run, is_fresh: bool) -> None:
    if is_fresh and recipe.freeze is False and recipe.pretrained and fitted.encoder is not None:
        _start_from_names(feed, plan.before_fork(run), fitted)
    with adapted(fitted.encoder, recipe.lora_rank):
        TrainingJob(feed, recipe, plan.recipe).lead(run)


def _start_from_names(feed: Feed, plan: Plan, fitted: FittedParts) -> None:
    head = feed.model.head
    label_text = plan.label_text(fitted.parts, fitted.encoder)
    sees_embedding = not isinstance(getattr(feed.model.backbone, "network", None), SparseMLP)
    if label_text.has_embeddings and isinstance(head, LinearHead) and sees_embedding and feed.rows.count:
        start_from_names(head, torch.from_numpy(label_text.embeddings[0]), feed.embeddings(fitted, plan.device))


def _count_labels(rows: Source, network: Network, plan: Plan) -> LabelCounts | None:
    """Of the rows that the network learns from."""
    targets = rows.training_targets()
    if isinstance(rows, TrainingRows) and not rows.stream:
        targets = iter([rows.target[divide(rows, backbones.members_of(network.backbone))[0]]])

    parts = (torch.stack(list(count_labels(target, plan.hierarchy, rows.unknown_below))) for target in targets)
    return LabelCounts(*reduce(torch.add, parts)) if rows.count else None


def _fit_head_alone(model: HierarchicalClassifier, batches: list[Batch], warm_start: WarmStart) -> None:
    earlier = warm_start.model
    assert earlier.rehearsal is not None

    features, _ = _features(batches)
    targets = [torch.from_numpy(batch.target.toarray()) for batch in batches]
    weights = torch.cat(list(map(weights_of, batches)))
    mask = torch.cat([_or_ones(batch.known, own) for batch, own in zip(batches, targets)])
    target = torch.cat(targets)

    known = model.known(target, None if mask.all() else mask)
    old = (earlier.head, model.cpu().head, warm_start.old_label, earlier.rehearsal)
    refit_head(*old, features, target, known, weights / weights.mean())
    model.rehearsal = with_new_rows(earlier.rehearsal, features)


def _or_ones(values: Tensor | None, like: Tensor) -> Tensor:
    return torch.ones_like(like) if values is None else values.cpu()


def _features(batches: list[Batch]) -> tuple[Tensor, np.ndarray]:
    """Of `Precomputed` batches, with the numbers of their rows."""
    features, numbers = (torch.cat([batch.inputs[part] for batch in batches]).cpu() for part in (0, 1))
    return features, numbers.numpy()
