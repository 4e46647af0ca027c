"""The Trainer's arguments for a fit, and running it on the network that the fit has built."""

import gc
import inspect
import logging
import math
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping, ProgressBar
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.environments import SLURMEnvironment, TorchElasticEnvironment
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch import nn

from .. import storage
from .._util.devices import device_numbers
from .._util.processes import Launch, launch
from .._util.progress import log
from ..backbones import MLP, SparseMLP
from ..errors import InputError, Terminated
from ..inputs import ImagePreprocessor
from ..model import HierarchicalClassifier
from ..recipe import OF_THE_OPTIMIZER, Recipe, Run
from .callbacks import FEWEST_ROWS, LastCheckpoint, SeedEachEpoch, StopAtBest, changing_weights, watched_score
from .data import DataModule, Splits
from .task import Task

__all__ = ["Splits", "run_trainer", "train"]

SMALLEST_SHARE = 16  # rows of a batch for one process; with fewer, BatchNorm suffers and a GPU idles
LOSS_WEIGHT = 0.01  # of its logarithm, beside average precision
OF_THE_LOSS = ("marginal_weight", "brier_weight", "mixup", "label_smoothing")
TASK_OPTIONS = (*OF_THE_OPTIMIZER, *OF_THE_LOSS, "layer_decay", "lr_interval")
CHECKS = 10  # of the held-out rows in a whole run, so that `patience` is a share of it
TRAINER_OPTIONS = list(inspect.signature(pl.Trainer).parameters)
OUT_OF_MEMORY = (
    "the device ran out of memory with a batch of {}. Less is needed with a lower batch_size, max_tokens or "
    "image_size, with lora_rank, or with freeze"
)
ADVICE = (
    "many workers",
    "logging interval",
    "in eval mode",
    "args parameter",
    "have no logger",
    "treespec",
    "DistributedSampler",
    "AccumulateGrad",
    "Grad strides",
    "overridden `on_before_batch_transfer`",
)


class DeviceMemoryError(InputError):
    """A fit that has other candidates can go on without this network."""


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

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        """Our own rows were checked when they were read."""
        is_ours = isinstance(self.trainer.datamodule, DataModule)  # type: ignore[attr-defined]
        return batch if is_ours else super().on_before_batch_transfer(batch, dataloader_idx)

    def on_fit_end(self) -> None:
        if self.make_optimizer:  # by name, since a model folder holds no code
            self.model.settings["optimizer"] = type(self.trainer.optimizers[0]).__name__
        if self.make_scheduler:
            self.model.settings["lr_scheduler"] = type(self.trainer.lr_scheduler_configs[0].scheduler).__name__
        if self.out and not self.trainer.global_step and (self.out / storage.MANIFEST).exists():
            raise InputError(f"the trainer made no step, so the model in {self.out} is left as it was")

    def _identity(self) -> dict[str, Any]:
        return super()._identity() | self.rows_identity | {"seeds": self.seed}


def train(model: HierarchicalClassifier, splits: Splits, recipe: Recipe, asked_for: Recipe, run: Run) -> None:
    """`recipe` is filled in, and `asked_for` has only what the user gave."""
    processes = count_processes(recipe, run, splits.device)
    recipe, splits.batch_size = shared_among(
        processes, recipe, asked_for, splits.batch_size, bool(splits.rows.batch_size)
    )

    how = "more held out" if splits.train.folds is None else "of them held out by one member each"
    log.info("Training on %s rows (%s %s).", f"{splits.training_rows:,}", f"{len(splits.val):,}", how)

    # One process can start again by itself. Among several, the others would wait for it.
    can_retry = _is_fine_tuning(recipe) and processes == 1
    start = changing_weights(model) if can_retry else {}
    while True:
        model.settings["batch_size"] = splits.batch_size
        steps_per_epoch = math.ceil(splits.training_rows / (splits.batch_size * processes))
        data = DataModule(_splits=splits)
        try:
            return run_trainer(
                model, data, recipe, asked_for, run, splits.device, steps_per_epoch, splits.rows.identities
            )
        except torch.OutOfMemoryError:
            if not can_retry or splits.batch_size == 1:
                raise DeviceMemoryError(OUT_OF_MEMORY.format(splits.batch_size)) from None

        run = _with_smaller_batches(splits, run)
        model.zero_grad()
        model.load_state_dict(start, strict=False)


def _with_smaller_batches(splits: Splits, run: Run) -> Run:
    """Twice as many add up to a step."""
    gc.collect()  # the failed Trainer's cycles hold its tensors
    splits.batch_size, splits.is_short_of_memory = math.ceil(splits.batch_size / 2), True
    batches = 2 * run.trainer.get("accumulate_grad_batches", 1)
    log.info("Out of memory. Training starts again, with %d batches of %d rows a step.", batches, splits.batch_size)
    return replace(run, trainer=run.trainer | {"accumulate_grad_batches": batches})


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
    watched = watched_score(recipe.monitor, own_callbacks(run))
    length = duration(run, recipe.epochs or 1, asked_for.epochs is not None, steps_per_epoch, bool(watched))
    given = (
        length | run.trainer | {"max_epochs": length["max_epochs"]} | placement(_is_fine_tuning(recipe), run.trainer)
    )
    is_fine_tuning = _is_fine_tuning(recipe)

    recipe = replace(_as_applied(recipe, asked_for, model, run), epochs=max(given["max_epochs"], 0) or None)
    kept = {name: value for name, value in model.settings.items() if getattr(recipe, name, value) is not None}
    model.settings = kept | recipe.as_settings()
    _set_augmentation(model, data, recipe)

    callbacks: list[pl.Callback] = [SeedEachEpoch(model.provenance.seed or 0)]
    if not given.get("barebones"):  # which logs no scores
        is_left_to_us = not watched and recipe.patience == Recipe.patience
        callbacks.append(StopAtBest(_patience(recipe, run, given), watched, FEWEST_ROWS * is_left_to_us))
    elif recipe.monitor:
        raise InputError("monitor needs the validation scores, which barebones does not log")
    options = trainer_options(given, run, callbacks, is_fine_tuning, device)

    chosen = {name: getattr(recipe, name) for name in TASK_OPTIONS}
    chosen["dropout"] = None if _has_dropout_inside(model, asked_for) else recipe.dropout
    task = FitTask(model, fingerprints, run, **{name: value for name, value in chosen.items() if value is not None})

    with quiet_lightning():
        try:
            trainer = pl.Trainer(**options)
        except (MisconfigurationException, ValueError, RuntimeError) as error:
            raise InputError(str(error)) from None

        if run.on_trainer:
            run.on_trainer(trainer, recipe)
        try:
            with honest_exits(trainer):
                trainer.fit(task, data, ckpt_path=run.checkpoint, weights_only=True)
        except MisconfigurationException as error:
            raise InputError(str(error)) from None


def _as_applied(recipe: Recipe, asked_for: Recipe, model: HierarchicalClassifier, run: Run) -> Recipe:
    """What was chosen for our optimizer, or for our layers, does not hold for others."""
    names = [*OF_THE_OPTIMIZER] if run.optimizer else []
    names += [] if _has_dropout_inside(model, asked_for) else ["dropout"]
    return replace(recipe, **{name: getattr(asked_for, name) for name in names})


def _has_dropout_inside(model: HierarchicalClassifier, asked_for: Recipe) -> bool:
    has_our_layers = any(isinstance(part, MLP | SparseMLP) for part in model.backbone.modules())
    return has_our_layers and not isinstance(asked_for.backbone, nn.Module)


def _set_augmentation(model: HierarchicalClassifier, data: pl.LightningDataModule, recipe: Recipe) -> None:
    """The preprocessor may be an earlier model's, whose folder holds no transform."""
    images = getattr(model.preprocessor, "encoded", model.preprocessor)
    if isinstance(images, ImagePreprocessor) and isinstance(data, DataModule) and not recipe.freeze:
        images.augment_by(recipe.augment)
    elif callable(recipe.augment) and not isinstance(data, DataModule):
        raise InputError("augment changes images as they are read, and your loader reads its own: put it there")
    elif callable(recipe.augment):
        raise InputError("a transform as augment needs images, and an encoder that is fine-tuned: set freeze to false")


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


def count_processes(recipe: Recipe, run: Run, device: torch.device) -> int:
    placed = placement(_is_fine_tuning(recipe), run.trainer)
    return placed["num_nodes"] * len(device_numbers(placed["devices"], device))


def placement(is_fine_tuning: bool, given: dict[str, Any]) -> dict[str, Any]:
    """The Trainer's `devices` and `num_nodes`."""
    if started := launch():
        _complete_for_slurm(started)
        return {"devices": given.get("devices", started.per_node), "num_nodes": started.nodes}

    # Lightning would take every GPU, and a small network only gets slower for it.
    usual = "auto" if is_fine_tuning else 1
    return {"devices": given.get("devices", usual), "num_nodes": given.get("num_nodes", 1)}


def meeting_point(started: Launch) -> str:
    _complete_for_slurm(started)
    cluster = TorchElasticEnvironment() if "LOCAL_WORLD_SIZE" in os.environ else SLURMEnvironment()
    return f"tcp://{cluster.main_address}:{cluster.main_port}"


def _complete_for_slurm(started: Launch) -> None:
    if "SLURM_STEP_ID" in os.environ:  # under srun. Lightning refuses a job that was asked for by --ntasks alone
        os.environ.setdefault("SLURM_NTASKS_PER_NODE", str(started.per_node))


def duration(run: Run, epochs: int, is_asked_for: bool, steps_per_epoch: int, has_monitor: bool) -> dict[str, Any]:
    """How long to train and when to validate. The Trainer's limit also stands in for `epochs` not asked for."""
    given = run.trainer
    steps_per_epoch = math.ceil(steps_per_epoch / given.get("accumulate_grad_batches", 1))
    least = max(given.get("min_epochs", 0), math.ceil(given.get("min_steps", 0) / steps_per_epoch))
    max_epochs = given.get("max_epochs", -1 if "max_steps" in given and not is_asked_for else max(epochs, least))
    if is_asked_for and "max_epochs" in given:
        max_epochs = epochs if max_epochs < 0 else min(epochs, max_epochs)

    planned = math.ceil(given.get("max_steps", 0) / steps_per_epoch) if max_epochs < 0 else max_epochs
    checks_often = has_monitor or _is_watched(run) or "val_check_interval" in given
    between_checks = 1 if checks_often else max(1, planned // CHECKS)

    interval = given.get("val_check_interval")
    goes_by_steps = isinstance(interval, int) and interval > 1  # across epochs, so that it may be longer than one
    return {"max_epochs": max_epochs, "check_val_every_n_epoch": None if goes_by_steps else between_checks}


def own_callbacks(run: Run) -> list[pl.Callback]:
    own = run.trainer.get("callbacks", [])
    return own if isinstance(own, list) else [own]


def _is_watched(run: Run) -> bool:
    """Whether a callback or a scheduler of the user's may look for a validation score after every epoch."""
    return bool(run.lr_scheduler) or any(getattr(callback, "monitor", None) for callback in own_callbacks(run))


def trainer_options(
    given: dict[str, Any], run: Run, callbacks: list[pl.Callback], is_fine_tuning: bool, device: torch.device
) -> dict[str, Any]:
    """Those `given`, and ours for those that were left out."""
    out = run.out
    defaults: dict[str, Any] = {
        "num_sanity_val_steps": 0,
        "log_every_n_steps": 20,
        "enable_model_summary": False,
        "enable_checkpointing": out is not None or any(isinstance(own, Checkpoint) for own in own_callbacks(run)),
        "default_root_dir": out,
        "logger": out is not None and CSVLogger(out, name="logs"),
        "enable_progress_bar": sys.stdout.isatty() or any(isinstance(own, ProgressBar) for own in own_callbacks(run)),
        "gradient_clip_val": 1.0 if is_fine_tuning else None,
    }
    if is_fine_tuning and device.type == "cuda":
        has_bfloat16 = not run.forks and torch.cuda.is_bf16_supported(False)  # asking starts CUDA
        defaults["precision"] = "bf16-mixed" if has_bfloat16 else "16-mixed"
    options = ({} if given.get("barebones") else defaults) | given

    callbacks = [*own_callbacks(run), *callbacks]
    if out and options.get("enable_checkpointing"):
        callbacks.append(LastCheckpoint(out, run.checkpoint_seconds))
    return options | {"callbacks": callbacks}


@contextmanager
def honest_exits(trainer: pl.Trainer) -> Iterator[None]:
    """Lightning ends the process with status 0 on SIGTERM, and with status 1 on Ctrl-C, which it then ignores."""
    on_interrupt = signal.getsignal(signal.SIGINT)
    try:
        yield
    except SystemExit as error:
        if trainer.received_sigterm:
            raise Terminated from None
        if not isinstance(error.__context__, KeyboardInterrupt):
            raise

        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, on_interrupt)
        raise KeyboardInterrupt from None


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Hide Lightning's advice, which is about choices that the recipe has made on purpose."""
    loggers = [logging.getLogger(name) for name in ("lightning.pytorch", "lightning.fabric")]
    levels = [logger.level for logger in loggers]

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", f"(?s).*({'|'.join(ADVICE)})")
        for logger in loggers:
            logger.setLevel(logging.WARNING)

        try:
            yield
        finally:
            for logger, level in zip(loggers, levels):
                logger.setLevel(level)
