"""`hr.fit`, step by step."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ._util.files import PathLike
from ._util.processes import is_first_process
from ._util.progress import log
from .data.label_tables import read_label_costs
from .data.provenance import Provenance
from .errors import InputError, some
from .familiarity import shared_words
from .fitting.arguments import is_own_data, read_arguments, read_own_data, trainer_run
from .fitting.calibration import (
    calibrate_from,
    calibrate_on,
    check_default_miss_cost,
    fit_familiarity,
    record_scores,
    split_by_twins,
)
from .fitting.end_to_end import fit_on_loaders, train_end_to_end
from .fitting.plan import Plan, UncalibratedModel, choose, fit_inputs, take_settings, without_stray_paths
from .fitting.warm_start import WarmStart
from .given_scores import from_scores
from .inputs.fit_rows import TrainingRows
from .model import HierarchicalClassifier
from .recipe import Recipe, Run
from .scorers.fit import fit_scorers
from .scorers.update import update_scorers
from .storage.folder import locked_for_fit, remove_checkpoints


def fit(
    train: Any = None,
    labels: Any = None,
    *,
    groups: Any = None,
    weights: Any = None,
    known: Any = None,
    out: PathLike | None = None,
    seed: int = 0,
    trainer: dict[str, Any] | None = None,
    **options: Any,
) -> HierarchicalClassifier:
    """What `hirom fit` does: choose a model from the rows, train it, calibrate it and choose its miss cost.

    Args:
        train: Files, a DataFrame or a `datasets` object that holds its labels; or, with `labels`, texts, images, an
            array, a sparse matrix or a DataFrame. An `IterableDataset` of dictionaries is streamed. A `DataLoader` or
            a `LightningDataModule` gives batches for the backbone. Without any, a `hierarchy` gives a model from the
            labels' names alone.
        labels: Each row's label names or paths; or beside files, a second file of ids and labels.
        groups: For each row a name. Rows that share one are never split between learning and checking.
        weights: How much each row counts, in the fit and in its scores.
        known: Of shape (rows, labels), in the order of `hierarchy`. Cells where it is False teach nothing.
        out: A folder for the model and its logs. Without it, only the feature cache is written to.
        seed: For every random choice.
        trainer: Arguments for Lightning's Trainer. It uses one device unless these ask for more. Those that
            steer training steps, such as `callbacks`, ask for a network that is trained end to end.
        options: The command's `--data.*` and `--model.*` options, as the reference lists them. `hierarchy` may be a
            `Hierarchy`, and `val` a DataFrame, a `DataLoader` or a pair of inputs and labels. `init_from` is an earlier
            model or its folder, and `label_map` may be a dictionary from its labels to today's.

    Returns:
        The calibrated model, on the CPU and ready to predict.

    >>> model = hr.fit(texts, paths)
    >>> model.predict(["a saw for wood"])
    [['Tools > Saws']]
    """
    run = trainer_run(trainer, out)
    with locked_for_fit(out):
        if is_own_data(train):
            return fit_own_data(*read_own_data(train, dict(options), labels, groups, weights, known), run, int(seed))

        rows, recipe, earlier = read_arguments(train, labels, dict(options), groups, weights, known)
        return fit_rows(replace(rows, seed=int(seed)), recipe, run, earlier)


def fit_rows(
    rows: TrainingRows, recipe: Recipe, run: Run, earlier: HierarchicalClassifier | None = None
) -> HierarchicalClassifier:
    with _seeded(rows.seed):
        if recipe.exclusive is None and recipe.head is None and (earlier is None or earlier.exclusive):
            rows = without_stray_paths(rows)

        warm_start = WarmStart(earlier, rows, recipe) if earlier else None
        rows = warm_start.rows if warm_start else rows
        if rows.train.schema.kind == "scores":
            return _saved(fit_on_given_scores(rows, recipe), run)
        return _saved(_learn(rows, recipe, run, warm_start), run)


def fit_own_data(data: Any, hierarchy: Any, recipe: Recipe, run: Run, seed: int) -> HierarchicalClassifier:
    with _seeded(seed):
        return _saved(fit_on_loaders(data, hierarchy, recipe, run, seed), run)


def _learn(rows: TrainingRows, recipe: Recipe, run: Run, warm_start: WarmStart | None) -> HierarchicalClassifier:
    """Choose, group the rows for holding out, fit, calibrate."""
    plan = choose(rows, recipe, run, warm_start)
    fitted = fit_inputs(rows, plan, warm_start)

    seen = warm_start.provenance(rows) if warm_start else Provenance(rows.seed, salt=rows.salt)
    rows = rows.grouped(fitted.parts.simplified(), seen if plan.is_update else None)

    if plan.is_end_to_end:
        learned = train_end_to_end(rows, plan, fitted, run, warm_start)
    elif warm_start and plan.is_update:
        learned = update_scorers(rows, plan, fitted, warm_start)
    else:
        learned = fit_scorers(rows, plan, fitted, run)

    model = learned.model
    if any(scorer.keeps_rows for scorer in getattr(model.backbone, "scorers", {}).values()):
        log.info("The model holds its training rows, to compare new ones with. Share it only as you would share those.")
    _calibrate(learned, rows, plan, warm_start)

    model.provenance = rows.seen_by(seen)
    return model.cpu().eval()


def _saved(model: HierarchicalClassifier, run: Run) -> HierarchicalClassifier:
    if run.out and is_first_process():
        model.save(run.out)
        remove_checkpoints(run.out)
    return model


def _calibrate(learned: UncalibratedModel, rows: TrainingRows, plan: Plan, warm_start: WarmStart | None) -> None:
    """An earlier model may have learned from any training row that is held out now, so only new rows correct it."""
    model = learned.model
    earlier = warm_start if plan.is_update else None
    alone, with_twin = split_by_twins(learned.held_out, rows.val_has_twin if rows.val else learned.has_twin)

    scored = None
    if earlier and not rows.val:
        earlier.copy_calibration(model)
    elif alone:
        scored = calibrate_on(model, alone, plan.recipe.calibrate)
    record_scores(model, rows.target, plan.recipe, scored, with_twin)

    if alone:
        model.familiarity = fit_familiarity(model, alone, learned.points, learned.point_rows, rows, learned.familiarity)
    elif earlier and (familiarity := earlier.model.familiarity):
        points = learned.points if len(familiarity.centres) else None
        model.familiarity = familiarity.including(rows.train, shared_words(rows.train, rows.groups)[0], points)
    if earlier and not earlier.has_all_rows and earlier.model.rule == "hirom" and not model.exclusive:
        model.rule = "hirom"  # the earlier rows could be empty


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """The caller's random numbers stay as they were, and CUDA is not started."""
    states = random.getstate(), np.random.get_state()  # noqa: NPY002
    with torch.random.fork_rng(devices=range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
        torch.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])  # noqa: NPY002


def fit_on_given_scores(rows: TrainingRows, recipe: Recipe) -> HierarchicalClassifier:
    check_default_miss_cost(recipe.miss_cost, rows.hierarchy)
    learning = [name for name in ("backbone", "encoder", "scorers", "head") if getattr(recipe, name)]
    if options := learning + recipe.network_options():
        raise InputError(f"another classifier's scores are only calibrated, so they take no {some(options)}")

    schema = rows.train.schema
    model = from_scores(rows.hierarchy, list(schema.columns), schema.options.score_kind, exclusive=recipe.exclusive)
    model.schema = schema
    model.provenance = Provenance(rows.seed, salt=rows.salt)
    take_settings(model, recipe, read_label_costs(recipe.label_costs, rows.hierarchy), rows.seed)

    if len(rows.train):
        record_scores(model, rows.target, recipe, calibrate_from(model, rows.val or rows.train, recipe.calibrate))
    return model
