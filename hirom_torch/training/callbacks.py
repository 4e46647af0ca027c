"""Early stopping, seeding, checkpoints and progress."""

import math
import os
import time
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import Callback, Checkpoint, ProgressBar
from torch import Tensor

from .._util.progress import Forecast, log, progress
from ..storage.claiming import BESIDE_LAST, LAST, MARK, is_ours, scratch_for
from .batches import mix

CHECKS = 10


class KeepBest(Callback):
    """Remembers the last weights that set a record in held-out average precision or loss, and stops early."""

    def __init__(self, patience: int) -> None:
        self.patience = patience
        self.state: dict[str, Any] = {
            "best_score": -1.0,
            "best_loss": 1e300,
            "waited": 0,
            "checked_step": -1,
            "weights": {},
        }

    def on_fit_start(self, trainer: pl.Trainer, task: pl.LightningModule) -> None:
        trainer.should_stop = self.state["waited"] >= self.patience

    def on_validation_end(self, trainer: pl.Trainer, task: pl.LightningModule) -> None:
        if trainer.sanity_checking or trainer.state.fn != "fit":
            return

        score = float(trainer.callback_metrics["val_micro_ap"])
        loss = float(trainer.callback_metrics["val_loss"])
        self.state["checked_step"] = trainer.global_step

        # A few rows are soon ranked perfectly. While the loss still falls, training is still helping.
        if score > self.state["best_score"] or loss < self.state["best_loss"]:
            weights = {name: t.to("cpu", copy=True) for name, t in _changing(task).items()}
            self.state |= {"waited": 0, "weights": weights}
            self.state["best_score"] = max(score, self.state["best_score"])
            self.state["best_loss"] = min(loss, self.state["best_loss"])
        else:
            self.state["waited"] += 1

        trainer.should_stop |= trainer.strategy.broadcast(self.state["waited"] >= self.patience)

    def on_train_end(self, trainer: pl.Trainer, task: pl.LightningModule) -> None:
        if self.state["waited"] >= self.patience and trainer.global_step < trainer.estimated_stepping_batches:
            log.info("Stopped early: %d checks in a row brought no gain. --model.patience allows more.", self.patience)

    def on_fit_end(self, trainer: pl.Trainer, task: pl.LightningModule) -> None:
        """Weights from after the last check are not known to be worse, so they stay."""
        if self.state["checked_step"] == trainer.global_step:
            task.load_state_dict(self.state["weights"], strict=False)

    def state_dict(self) -> dict[str, Any]:
        return self.state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.state = state_dict


class SeedEachEpoch(Callback):
    """Makes an epoch's random numbers independent of what came before, so a resumed run repeats them."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def on_train_epoch_start(self, trainer: pl.Trainer, task: pl.LightningModule) -> None:
        torch.manual_seed(mix(self.seed, trainer.current_epoch, trainer.global_rank))


class LastCheckpoint(Checkpoint):
    """Replaces one checkpoint at the end of an epoch, if the last is at least `seconds` old."""

    def __init__(self, folder: Path, seconds: float) -> None:
        self.folder = folder
        self.seconds = seconds
        self.saved_at = -float("inf")
        self.is_saving = False

    def on_train_epoch_end(self, trainer: pl.Trainer, task: pl.LightningModule) -> None:
        if not trainer.strategy.broadcast(time.monotonic() - self.saved_at >= self.seconds):
            return

        self.is_saving = True
        trainer.save_checkpoint(scratch_for(self.folder / LAST), weights_only=False)
        self.is_saving = False

        if trainer.is_global_zero:
            os.replace(scratch_for(self.folder / LAST), self._free_path(trainer))
        self.saved_at = time.monotonic()

    def on_save_checkpoint(self, trainer: pl.Trainer, task: pl.LightningModule, checkpoint: dict[str, Any]) -> None:
        if self.is_saving:
            checkpoint[MARK] = True

    def _free_path(self, trainer: pl.Trainer) -> Path:
        last = self.folder / LAST
        is_wanted = any(getattr(callback, "save_last", False) for callback in trainer.checkpoint_callbacks)
        is_taken = is_wanted or (self.folder / BESIDE_LAST).exists() or (last.exists() and not is_ours(last))
        return self.folder / BESIDE_LAST if is_taken else last


class SpreadChecks(Callback):
    """Scores the held-out rows after each tenth of the epochs, so that `patience` is a share of the run."""

    def on_train_epoch_start(self, trainer: pl.Trainer, task: pl.LightningModule) -> None:
        epochs = max(trainer.max_epochs or 1, 1)
        if trainer.max_steps > 0:
            batches = trainer.estimated_stepping_batches * trainer.accumulate_grad_batches
            epochs = math.ceil(batches / trainer.num_training_batches)

        done = trainer.current_epoch + 1
        ends_a_tenth = done * CHECKS // epochs > (done - 1) * CHECKS // epochs

        # Lightning validates after the epochs whose number is a multiple of this.
        trainer.check_val_every_n_epoch = 1 if ends_a_tenth else done + 1


class StepBar(ProgressBar):
    """One bar for the whole run, on standard error."""

    def __init__(self) -> None:
        super().__init__()
        self.enabled = True

    def disable(self) -> None:
        self.enabled = False

    def enable(self) -> None:
        self.enabled = True

    def on_train_start(self, trainer: pl.Trainer, task: pl.LightningModule) -> None:
        total = trainer.estimated_stepping_batches
        self.bar = progress("Training", total=total, initial=trainer.global_step, disable=not self.enabled)
        self.forecast = Forecast("Training", total - trainer.global_step)

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any, **__: Any) -> None:
        self.bar.set_postfix(epoch=trainer.current_epoch + 1, refresh=False, **trainer.progress_bar_metrics)
        self.bar.update(trainer.global_step - self.bar.n)
        self.forecast.advance(1 / trainer.accumulate_grad_batches)

    def on_train_end(self, trainer: pl.Trainer, task: pl.LightningModule) -> None:
        self.bar.close()


def _changing(task: pl.LightningModule) -> dict[str, Tensor]:
    frozen = {name for name, parameter in task.named_parameters() if not parameter.requires_grad}
    state = task.state_dict().items()
    return {name: tensor for name, tensor in state if isinstance(tensor, Tensor) and name not in frozen}
