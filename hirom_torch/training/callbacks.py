"""Early stopping, seeding and checkpoints."""

import os
import time
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import Callback, Checkpoint, EarlyStopping
from torch import Tensor

from .._util.progress import log
from ..storage.folder import BESIDE_LAST, LAST, MARK, is_ours, scratch_for
from .batches import mix

PROGRESS = "val_progress"


class StopAtBest(EarlyStopping):
    """It also goes back to the best weights. They wait in memory, since a fit without a folder writes nothing."""

    def __init__(self, patience: int) -> None:
        super().__init__(PROGRESS, patience=patience, mode="max", check_on_train_epoch_end=False)
        self.weights: dict[str, Tensor] = {}

    def on_fit_start(self, trainer: pl.Trainer, task: pl.LightningModule) -> None:
        trainer.should_stop = self.wait_count >= self.patience  # a resumed fit may have stopped already

    def on_validation_end(self, trainer: pl.Trainer, task: pl.LightningModule) -> None:
        super().on_validation_end(trainer, task)
        if not self.wait_count:
            self.weights = {name: tensor.to("cpu", copy=True) for name, tensor in _changing(task).items()}

    def on_fit_end(self, trainer: pl.Trainer, task: pl.LightningModule) -> None:
        if self.wait_count >= self.patience and trainer.global_step < trainer.estimated_stepping_batches:
            log.info("Stopped early: %d checks in a row brought no gain. --model.patience allows more.", self.patience)
        if self.wait_count:
            task.load_state_dict(self.weights, strict=False)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"weights": self.weights}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict | {"patience": self.patience})
        self.weights = state_dict["weights"]


class SeedEachEpoch(Callback):
    """Makes an epoch's random numbers independent of what came before, so a resumed run repeats them."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def on_train_epoch_start(self, trainer: pl.Trainer, task: pl.LightningModule) -> None:
        torch.manual_seed(mix(self.seed, trainer.current_epoch, trainer.global_rank))


class LastCheckpoint(Checkpoint):
    """Replaces one checkpoint at the end of an epoch, if the last is at least `seconds` old.

    `ModelCheckpoint` goes by time only within an epoch, from where a resumed fit would not repeat the same steps.
    """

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


def _changing(task: pl.LightningModule) -> dict[str, Tensor]:
    frozen = {name for name, parameter in task.named_parameters() if not parameter.requires_grad}
    state = task.state_dict().items()
    return {name: tensor for name, tensor in state if isinstance(tensor, Tensor) and name not in frozen}
