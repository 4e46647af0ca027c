"""`hr.fit`: settings, rows or batches, describe the labels, build the model, learn, calibrate, save.

It is the same for files, arrays, loaders and DataModules. The automatic learner is imported only if it is chosen.
"""

import os
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from ._util.files import PathLike
from ._util.processes import is_first_process
from ._util.workers import using_workers
from .backbones import ImageEncoder
from .data.label_tables import read_label_costs
from .data.provenance import Provenance
from .errors import InputError
from .familiarity import shared_words
from .fitting.arguments import read_arguments, trainer_run
from .fitting.building import UncalibratedModel, new_model
from .fitting.calibration import (
    calibrate_from,
    calibrate_on,
    check_default_miss_cost,
    familiarity_among,
    fit_familiarity,
    record_scores,
    split_by_twins,
)
from .fitting.end_to_end import train_end_to_end
from .fitting.feeds import loader_inputs
from .fitting.joining import TrainingJob, digest_of_call
from .fitting.labels import Source, without_stray_paths
from .fitting.needs import OF_ARGUMENTS, Need, applied, options_of, refuse_unmet
from .fitting.plan import NetworkPlan, Plan, fit_inputs, is_one_network, plan_network, with_backbone
from .fitting.ranks import Result, done_once
from .fitting.settings import ARCHITECTURE, Settings, architecture_of, report_changes
from .fitting.warm_start import WarmStart, has_network
from .given_scores import from_scores
from .inputs.combined import FittedParts
from .inputs.fit_rows import TrainingRows
from .inputs.kept_pixels import keeping_pixels
from .model import HierarchicalClassifier
from .recipe import Run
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
        per_row = {"groups": groups, "weights": weights, "known": known}
        return once_among_processes(fit_rows, train, labels, options, run, seed, **per_row)


def once_among_processes(
    work: Callable[[Source, Settings, Run], Result],
    train: Any,
    labels: Any,
    options: dict[str, Any],
    run: Run,
    seed: int,
    **per_row: Any,
) -> Result:
    """The first process reads the rows and does the `work`. Any others help to train, and return its result."""

    def lead() -> Result:
        return work(*read_arguments(train, labels, options, run, seed, **per_row), run)

    def join(job: TrainingJob) -> None:
        with _reproducible(seed, run):
            job.join(train, options.get("val"), run)

    return done_once(lead, join, partial(digest_of_call, train, options | per_row | {"seed": seed}, labels))


def fit_rows(rows: Source, settings: Settings, run: Run) -> HierarchicalClassifier:
    model = learn(rows, settings, run).model
    if run.out and is_first_process():
        model.save(run.out)
        remove_checkpoints(run.out)
    return model


def learn(rows: Source, settings: Settings, run: Run) -> UncalibratedModel:
    """All but saving. The model is calibrated by then, on the held-out rows that come with it."""
    check_default_miss_cost(settings.recipe.miss_cost, rows.hierarchy)
    with _reproducible(settings.seed, run), using_workers(getattr(rows, "workers", None)), keeping_pixels():
        if isinstance(rows, TrainingRows) and rows.train.schema.kind == "scores":
            return _calibrate_given_scores(rows, settings, run)

        rows, plan, warm_start = plan_fit(rows, settings, run)
        if isinstance(rows, TrainingRows):
            fitted = fit_inputs(rows, plan, warm_start)
        else:
            fitted = loader_inputs(rows, plan, warm_start)
            plan = plan.with_names(isinstance(fitted.encoder, ImageEncoder)) if fitted.encoder else plan

        met = plan.needs_met(rows, fitted)
        refuse_unmet([*settings.changes, *options_of(run)], met, plan.only_head_learns)
        if on_trainer := run.on_trainer:
            run = replace(run, on_trainer=lambda trainer, used: on_trainer(trainer, applied(used.as_settings(), met)))

        if isinstance(rows, TrainingRows):
            seen = warm_start.provenance(rows) if warm_start else Provenance(rows.seed, salt=rows.salt)
            rows = rows.grouped(fitted.parts.simplified(), seen if plan.is_update else None)

        judged: Source
        earlier = warm_start if plan.is_update else None
        if earlier and isinstance(rows, TrainingRows) and not rows.val and len(held := earlier.rows_to_judge_by(rows)):
            judged = rows.holding_out(held)
            learned = _train(judged, plan, fitted, run, earlier.without(held))
            if learned.model.relearns_held_out_rows:
                on_all_rows = _train(rows, plan, fitted, run, earlier)
                on_all_rows.model.head.load_state_dict(dict(learned.model.head.named_parameters()), strict=False)
                learned = on_all_rows._replace(held_out=learned.held_out)
        else:
            judged, learned = rows, _train(rows, plan, fitted, run, warm_start)
        _calibrate(learned, judged, plan, settings, earlier)

        if isinstance(rows, TrainingRows):
            learned.model.provenance = rows.seen_by(seen)
        _record(learned.model.cpu().eval(), settings, met, run)
        return learned


def plan_fit(rows: Source, settings: Settings, run: Run) -> tuple[Source, Plan, WarmStart | None]:
    """One network or scorers. The rows come back without those that the fit will not learn."""
    asked, earlier = settings.recipe, settings.earlier
    if asked.exclusive is None and asked.head is None and (earlier is None or earlier.exclusive):
        rows = without_stray_paths(rows)

    recipe = asked if earlier else with_backbone(asked, rows, run)
    if has_network(earlier) if earlier else is_one_network(asked, recipe, rows, run):
        warm_start = WarmStart(earlier, rows) if earlier else None
        rows, recipe = (warm_start.rows, warm_start.continued(recipe)) if warm_start else (rows, recipe)
        has_length = "epochs" in settings.given or run.has_length
        return rows, plan_network(rows, recipe, run, warm_start, has_length), warm_start

    if not isinstance(rows, TrainingRows):
        raise InputError("init_from names a model of scorers, which learns from files or arrays and not from loaders")
    from .scorers.plan import plan_scorers

    return plan_scorers(rows, asked, recipe, run, earlier)


def _train(rows: Any, plan: Any, fitted: FittedParts, run: Run, warm_start: Any) -> UncalibratedModel:
    if isinstance(plan, NetworkPlan):
        return train_end_to_end(rows, plan, fitted, run, warm_start)
    from .scorers.fit import learn_scorers

    return learn_scorers(rows, plan, fitted, run, warm_start)


def _calibrate(
    learned: UncalibratedModel, rows: Source, plan: Plan, settings: Settings, earlier: WarmStart | None
) -> None:
    """An `earlier` model may have learned from any training row that is held out now, so only `val` corrects it."""
    model = learned.model
    has_twin = rows.val_has_twin if isinstance(rows, TrainingRows) and rows.val else learned.has_twin
    alone, with_twin = split_by_twins(learned.held_out, has_twin)

    scored = None
    if earlier and not (rows.val and (earlier.has_all_rows or earlier.can_be_judged_by(rows.val_target))):
        earlier.copy_calibration(model)
    elif alone:
        scored = calibrate_on(model, alone, plan.recipe.calibrate)

    # The earlier rows, which are not here, could be empty.
    could_be_empty = earlier and not earlier.has_all_rows and earlier.model.rule == "hirom" and not model.exclusive
    record_scores(
        model, rows.target, plan.recipe, scored, with_twin, settings.rule or ("hirom" if could_be_empty else None)
    )

    familiarity = earlier.model.familiarity if earlier else None
    if not isinstance(rows, TrainingRows):
        kept = familiarity.with_centres(learned.points) if familiarity and plan.only_head_learns else None
        model.familiarity = kept or familiarity_among(model, alone)
    elif familiarity and (plan.only_head_learns or not alone):
        points = learned.points if len(familiarity.centres) else None
        model.familiarity = familiarity.including(rows.train, shared_words(rows.train, rows.groups)[0], points)
    elif alone:
        model.familiarity = fit_familiarity(model, alone, learned.points, learned.point_rows, rows, learned.familiarity)


def _calibrate_given_scores(rows: TrainingRows, settings: Settings, run: Run) -> UncalibratedModel:
    """Another classifier has done the learning."""
    recipe, schema = settings.recipe, rows.train.schema
    met = {*OF_ARGUMENTS, Need.GIVEN_SCORES}
    refuse_unmet([*settings.changes, *options_of(run)], met)
    if settings.earlier:
        raise InputError("another classifier's scores are only calibrated, so they take no init_from")

    given = from_scores(rows.hierarchy, list(schema.columns), schema.options.score_kind, exclusive=recipe.exclusive)
    if recipe.exclusive not in (None, given.exclusive):
        raise InputError(f"exclusive={recipe.exclusive} does not go with {schema.options.score_kind} scores")

    costs = read_label_costs(recipe.label_costs, rows.hierarchy)
    plan = Plan(recipe=recipe, hierarchy=given.hierarchy, device=given.device, label_costs=costs)
    model = new_model(rows, plan, given.backbone, given.preprocessor, given.head, None).eval()
    model.rule = given.rule
    if len(rows.train):
        record_scores(model, rows.target, recipe, calibrate_from(model, rows.val or rows.train, recipe.calibrate))
    _record(model, settings, met, run)
    return UncalibratedModel(model, [], None)


def _record(model: HierarchicalClassifier, settings: Settings, met: set[Need], run: Run) -> None:
    """The model's settings hold what was used, and what a later update inherits."""
    found = {name: value for name, value in model.settings.items() if name == "scorers"} | applied(model.settings, met)
    if earlier := settings.earlier:
        found = {name: value for name, value in found.items() if name not in ARCHITECTURE} | architecture_of(earlier)

    # Whichever other rule the model is later found with, the user has chosen.
    model.settings = found | {"told": settings.told(run), "fitted_rule": None if settings.rule else model.rule}
    if earlier:
        report_changes(earlier, model)
    if Need.LIGHTNING not in met:
        run.log({f"val_{name}": value for name, value in model.settings.get("validation", {}).items()})


@contextmanager
def _reproducible(seed: int, run: Run) -> Iterator[None]:
    """The caller's random numbers and choice of algorithms stay as they were, and CUDA is not started."""
    states = random.getstate(), np.random.get_state()  # noqa: NPY002
    was_strict, only_warned = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    chose_kernels = torch.backends.cudnn.benchmark

    with torch.random.fork_rng(devices=range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
        torch.manual_seed(seed)
        try:
            if deterministic := run.trainer.get("deterministic"):
                os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # without which cuBLAS refuses
                torch.use_deterministic_algorithms(True, warn_only=deterministic == "warn")
                torch.backends.cudnn.benchmark = False
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])  # noqa: NPY002
            torch.backends.cudnn.benchmark = chose_kernels
            if torch.are_deterministic_algorithms_enabled() or was_strict:  # asking for no change would load Inductor
                torch.use_deterministic_algorithms(was_strict, warn_only=only_warned)
