"""The Trainer's arguments for a fit, and how it is run."""

import inspect
import logging
import math
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.loggers import CSVLogger

from .._util.processes import launch
from ..errors import Terminated
from ..recipe import Run
from .callbacks import LastCheckpoint

CHECKS = 10  # of the held-out rows in a whole run, so that `patience` is a share of it
TRAINER_OPTIONS = list(inspect.signature(pl.Trainer).parameters)
ADVICE = (
    "many workers",
    "logging interval",
    "in eval mode",
    "args parameter",
    "have no logger",
    "treespec",
    "DistributedSampler",
    "AccumulateGrad",
    "overridden `on_before_batch_transfer`",
)


def placement(is_fine_tuning: bool, given: dict[str, Any]) -> dict[str, Any]:
    """The Trainer's `devices` and `num_nodes`."""
    if started := launch():
        if "SLURM_STEP_ID" in os.environ:  # under srun. Lightning refuses a job that was asked for by --ntasks alone
            os.environ.setdefault("SLURM_NTASKS_PER_NODE", str(started.per_node))
        return {"devices": given.get("devices", started.per_node), "num_nodes": started.nodes}

    # Lightning would take every GPU, and a small network only gets slower for it.
    usual = "auto" if is_fine_tuning else 1
    return {"devices": given.get("devices", usual), "num_nodes": given.get("num_nodes", 1)}


def duration(run: Run, epochs: int, is_asked_for: bool, steps_per_epoch: int) -> dict[str, Any]:
    """How long to train and when to validate. The recipe's `epochs` give way to the Trainer's own limits."""
    given = run.trainer
    steps_per_epoch = math.ceil(steps_per_epoch / given.get("accumulate_grad_batches", 1))
    least = max(given.get("min_epochs", 0), math.ceil(given.get("min_steps", 0) / steps_per_epoch))
    max_epochs = given.get("max_epochs", -1 if "max_steps" in given and not is_asked_for else max(epochs, least))

    planned = math.ceil(given.get("max_steps", 0) / steps_per_epoch) if max_epochs < 0 else max_epochs
    between_checks = 1 if _is_watched(run) or "val_check_interval" in given else max(1, planned // CHECKS)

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
        "enable_checkpointing": out is not None,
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
