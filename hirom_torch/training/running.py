"""Running Lightning's Trainer on the network that a fit has built."""

import math
import sys
from dataclasses import replace
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from .. import storage
from .._util.devices import device_numbers
from .._util.progress import log
from ..data.provenance import same_rows
from ..errors import InputError
from ..model import HierarchicalClassifier
from ..recipe import Recipe, Run
from .callbacks import KeepBest, SeedEachEpoch
from .data import DataModule
from .splits import Splits, divide
from .task import Task
from .trainer import duration, honest_exits, placement, quiet_lightning, trainer_options

__all__ = ["Splits", "divide", "train"]

SMALLEST_SHARE = 16  # rows of a batch for one process; with fewer, BatchNorm suffers and a GPU idles
TASK_OPTIONS = ("lr", "weight_decay", "backbone_lr", "marginal_weight", "brier_weight", "embedding_eps")


class FitTask(Task):
    """Its checkpoints also say which rows they come from."""

    def __init__(self, splits: Splits, run: Run, **options: Any) -> None:
        super().__init__(splits.model, optimizer=run.optimizer, lr_scheduler=run.lr_scheduler, **options)
        self.seed = splits.rows.seed
        self.out = run.out

        training, *validation = splits.rows.fingerprints
        self.rows_identity = {"training rows": training, "validation rows": validation[0] if validation else "held out"}

    def on_fit_end(self) -> None:
        if self.out and not self.trainer.global_step and (self.out / storage.MANIFEST).exists():
            raise InputError(f"the trainer made no step, so the model in {self.out} is left as it was")

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved = checkpoint.get("hirom", {})
        for part, own in self.rows_identity.items():
            if part in saved and same_rows(saved[part], own):
                saved[part] = own
        super().on_load_checkpoint(checkpoint)

    def _identity(self) -> dict[str, Any]:
        return super()._identity() | self.rows_identity | {"seeds": self.seed}


def train(model: HierarchicalClassifier, splits: Splits, recipe: Recipe, asked_for: Recipe, run: Run) -> None:
    """`recipe` is filled in, and `asked_for` has only what the user gave."""
    is_fine_tuning = recipe.freeze is False and recipe.backbone_lr is not None
    place = placement(is_fine_tuning, run.trainer)
    processes = place["num_nodes"] * len(device_numbers(place["devices"], splits.device))
    recipe, splits.batch_size = shared_among(
        processes, recipe, asked_for, splits.batch_size, bool(splits.rows.batch_size)
    )

    steps_per_epoch = math.ceil(len(splits.train) / (splits.batch_size * processes))
    length = duration(run.trainer, recipe.epochs or 1, asked_for.epochs is not None, steps_per_epoch)
    given = length | run.trainer | place
    model.settings |= {"epochs": given["max_epochs"], "batch_size": splits.batch_size, "lr": recipe.lr}

    takes_every_step = "max_steps" in given and asked_for.patience == Recipe.patience
    callbacks = [SeedEachEpoch(splits.rows.seed), KeepBest(sys.maxsize if takes_every_step else recipe.patience)]
    options = trainer_options(given, run, callbacks, is_fine_tuning, splits.device)

    chosen = {name: getattr(recipe, name) for name in TASK_OPTIONS}
    task = FitTask(splits, run, **{name: value for name, value in chosen.items() if value is not None})
    how = "more held out" if splits.train.folds is None else "of them held out by one member each"
    log.info("Training on %s rows (%s %s).", f"{len(splits.train):,}", f"{len(splits.val):,}", how)

    with quiet_lightning():
        trainer = make_trainer(options)
        if run.on_trainer:
            run.on_trainer(trainer)
        try:
            with honest_exits(trainer):
                trainer.fit(task, DataModule(_splits=splits), ckpt_path=run.checkpoint, weights_only=True)
        except MisconfigurationException as error:
            raise InputError(str(error)) from None


def make_trainer(options: dict[str, Any]) -> pl.Trainer:
    try:
        return pl.Trainer(**options)
    except (MisconfigurationException, ValueError) as error:
        raise InputError(str(error)) from None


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
