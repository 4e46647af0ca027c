"""Running Lightning's Trainer on the network that a fit has built."""

import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from .. import storage
from .._util.devices import device_numbers
from .._util.progress import log
from ..errors import InputError
from ..model import HierarchicalClassifier
from ..recipe import Recipe, Run
from .callbacks import SeedEachEpoch, StopAtBest
from .data import DataModule
from .splits import Splits
from .task import Task
from .trainer import CHECKS, duration, honest_exits, own_callbacks, placement, quiet_lightning, trainer_options

__all__ = ["Splits", "run_trainer", "train"]

SMALLEST_SHARE = 16  # rows of a batch for one process; with fewer, BatchNorm suffers and a GPU idles
LOSS_WEIGHT = 0.01  # of its logarithm, beside average precision
TASK_OPTIONS = ("lr", "weight_decay", "backbone_lr", "marginal_weight", "brier_weight", "embedding_eps")


class FitTask(Task):
    """Its checkpoints also say which rows they come from."""

    def __init__(self, model: HierarchicalClassifier, fingerprints: Sequence[str], run: Run, **options: Any) -> None:
        super().__init__(model, optimizer=run.optimizer, lr_scheduler=run.lr_scheduler, **options)
        self.seed = model.provenance.seed
        self.out = run.out

        training, *validation = fingerprints
        self.rows_identity = {"training rows": training, "validation rows": validation[0] if validation else "held out"}

    def log_scores(self, stage: str, scores: dict[str, float], suffix: str) -> None:
        """A few rows are soon ranked perfectly. While the loss still falls, training is still helping."""
        progress = scores["micro_ap"] - LOSS_WEIGHT * math.log(scores["loss"] + 1e-12)
        super().log_scores(stage, scores | {"progress": progress}, suffix)

    def on_fit_end(self) -> None:
        if self.out and not self.trainer.global_step and (self.out / storage.MANIFEST).exists():
            raise InputError(f"the trainer made no step, so the model in {self.out} is left as it was")

    def _identity(self) -> dict[str, Any]:
        return super()._identity() | self.rows_identity | {"seeds": self.seed}


def train(model: HierarchicalClassifier, splits: Splits, recipe: Recipe, asked_for: Recipe, run: Run) -> None:
    """`recipe` is filled in, and `asked_for` has only what the user gave."""
    place = placement(_is_fine_tuning(recipe), run.trainer)
    processes = place["num_nodes"] * len(device_numbers(place["devices"], splits.device))
    recipe, splits.batch_size = shared_among(
        processes, recipe, asked_for, splits.batch_size, bool(splits.rows.batch_size)
    )

    log.info("Training on %s rows (%s more held out).", f"{splits.training_rows:,}", f"{len(splits.val):,}")
    model.settings["batch_size"] = splits.batch_size

    steps_per_epoch = math.ceil(splits.training_rows / (splits.batch_size * processes))
    data = DataModule(_splits=splits)
    run_trainer(model, data, recipe, asked_for, run, splits.device, steps_per_epoch, splits.rows.identities)


def run_trainer(
    model: HierarchicalClassifier,
    data: pl.LightningDataModule,
    recipe: Recipe,
    asked_for: Recipe,
    run: Run,
    device: torch.device,
    steps_per_epoch: int = sys.maxsize,
    fingerprints: Sequence[str] = ("the user's loader",),
) -> None:
    length = duration(run, recipe.epochs or 1, asked_for.epochs is not None, steps_per_epoch)
    given = length | run.trainer | placement(_is_fine_tuning(recipe), run.trainer)
    model.settings |= {"epochs": given["max_epochs"], "lr": recipe.lr}

    callbacks: list[pl.Callback] = [SeedEachEpoch(model.provenance.seed or 0)]
    if not given.get("barebones"):  # which logs no scores
        callbacks.append(StopAtBest(_patience(recipe, run, given)))
    options = trainer_options(given, run, callbacks, _is_fine_tuning(recipe), device)

    chosen = {name: getattr(recipe, name) for name in TASK_OPTIONS}
    task = FitTask(model, fingerprints, run, **{name: value for name, value in chosen.items() if value is not None})

    with quiet_lightning():
        try:
            trainer = pl.Trainer(**options)
        except (MisconfigurationException, ValueError, RuntimeError) as error:
            raise InputError(str(error)) from None

        if run.on_trainer:
            run.on_trainer(trainer)
        try:
            with honest_exits(trainer):
                trainer.fit(task, data, ckpt_path=run.checkpoint, weights_only=True)
        except MisconfigurationException as error:
            raise InputError(str(error)) from None


def _is_fine_tuning(recipe: Recipe) -> bool:
    return recipe.freeze is False and recipe.backbone_lr is not None


def _patience(recipe: Recipe, run: Run, given: dict[str, Any]) -> int:
    """Unless it was asked for, it gives way to the user's own rule for stopping."""
    has_own_rule = "max_steps" in given or any(isinstance(callback, EarlyStopping) for callback in own_callbacks(run))
    if has_own_rule and recipe.patience == Recipe.patience:
        return sys.maxsize

    checks = given["max_epochs"] / (given["check_val_every_n_epoch"] or 1)
    return round(recipe.patience * max(1, checks / CHECKS))


def shared_among(
    processes: int, recipe: Recipe, asked_for: Recipe, batch_size: int, is_batch_size_given: bool
) -> tuple[Recipe, int]:
    """The recipe and each process's batch size.

    Several processes divide the batch, and so take the steps that one would. Where the batch must grow instead,
    the rates and the epochs each make up for the square root of that, unless they were asked for.
    """
    least = batch_size if is_batch_size_given else min(batch_size, SMALLEST_SHARE)
    own_size = max(least, batch_size // processes)
    factor = max(1.0, own_size * processes / batch_size) ** 0.5

    chosen = {name: getattr(recipe, name) for name in ("lr", "backbone_lr", "epochs")}
    scaled = {name: factor * value for name, value in chosen.items() if value and getattr(asked_for, name) is None}
    if "epochs" in scaled:
        scaled["epochs"] = round(scaled["epochs"])
    return replace(recipe, **scaled), own_size
