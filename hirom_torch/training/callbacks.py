"""Early stopping, seeding and checkpoints."""

import os
import time
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import Callback, Checkpoint, EarlyStopping, ModelCheckpoint
from torch import Tensor, nn

from .._util.progress import log
from ..errors import InputError
from ..storage.folder import BESIDE_LAST, LAST, MARK, is_ours, scratch_for
from .batches import mix

PROGRESS = "val_progress"
FEWEST_ROWS = 50  # with fewer held out, the best check is a matter of luck
BETTER = {
    "min": ("loss", "hmc_loss", "false_negative_cost", "false_positive_cost", "risk"),
    "max": ("progress", "micro_ap", "precision", "recall", "micro_f1", "macro_f1", "exact_match"),
}


def watched_score(monitor: str | None, own: list[Callback]) -> tuple[str, str] | None:
    """The score that the user wants the best weights by, and `min` or `max`. Their ModelCheckpoint says so too."""
    if monitor is None:
        savers = (callback for callback in own if isinstance(callback, ModelCheckpoint))
        return next(((str(one.monitor), one.mode) for one in savers if str(one.monitor).startswith("val")), None)

    modes = {f"val_{name}": mode for mode, names in BETTER.items() for name in names}
    watchers = [callback for callback in own if isinstance(callback, ModelCheckpoint | EarlyStopping)]
    if mode := modes.get(monitor.partition("/")[0]) or {one.monitor: one.mode for one in watchers}.get(monitor):
        return monitor, mode
    raise InputError(f"monitor must be one of {', '.join(modes)}; found {monitor!r}")


class StopAtBest(EarlyStopping):
    """It also goes back to the best weights. They wait in memory, since a fit without a folder writes nothing.

    Args:
        watched: From `watched_score`. Without it, the weights after the last step are kept unless a check was worse.
        fewest_rows: With fewer held out, training runs to its end, and keeps the last weights.
    """

    def __init__(self, patience: int, watched: tuple[str, str] | None = None, fewest_rows: int = 0) -> None:
        monitor, mode = watched or (PROGRESS, "max")
        super().__init__(monitor, patience=patience, mode=mode, check_on_train_epoch_end=False)
        self.is_asked_for = watched is not None
        self.fewest_rows = fewest_rows
        self.weights: dict[str, Tensor] = {}
        self.epoch = 0  # that of the weights, from 0 as in Lightning's logs

    def on_fit_start(self, trainer: pl.Trainer, task: pl.LightningModule) -> None:
        trainer.should_stop = self.wait_count >= self.patience  # a resumed fit may have stopped already

    def on_validation_end(self, trainer: pl.Trainer, task: pl.LightningModule) -> None:
        if trainer.sanity_checking or getattr(task, "scored_rows", 0) < self.fewest_rows:
            return
        if self.monitor not in trainer.callback_metrics:
            raise InputError(
                f"monitor names {self.monitor}, and the logged scores are {', '.join(trainer.callback_metrics)}"
            )

        super().on_validation_end(trainer, task)
        if not self.wait_count:
            self.weights = changing_weights(task)
            self.epoch = trainer.current_epoch

    def on_fit_end(self, trainer: pl.Trainer, task: Any) -> None:
        if self.wait_count >= self.patience and trainer.global_step < trainer.estimated_stepping_batches:
            log.info("Stopped early: %d checks in a row brought no gain. --model.patience allows more.", self.patience)

        epoch, reason = trainer.current_epoch - 1, "the last"
        if self.weights and (self.wait_count or self.is_asked_for):
            task.load_state_dict(self.weights, strict=False)
            epoch, reason = self.epoch, f"which had the best {self.monitor}, {float(self.best_score):.4g}"
        if trainer.global_step:
            log.info("The model has the weights of epoch %d (counted from 0), %s.", epoch, reason)
            task.model.settings["saved_epoch"] = epoch

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"weights": self.weights, "epoch": self.epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict | {"patience": self.patience})
        self.weights, self.epoch = state_dict["weights"], state_dict.get("epoch", 0)


class SeedEachEpoch(Callback):
    """Makes an epoch's random numbers independent of what came before, so a resumed run repeats them."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def on_train_epoch_start(self, trainer: pl.Trainer, task: pl.LightningModule) -> None:
        torch.manual_seed(mix(self.seed, trainer.current_epoch, trainer.global_rank))

        # Resumed under max_steps, Lightning counts the last epoch twice, and tells samplers the next one.
        if set_epoch := getattr(getattr(trainer.train_dataloader, "sampler", None), "set_epoch", None):
            set_epoch(trainer.current_epoch)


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


def changing_weights(module: nn.Module) -> dict[str, Tensor]:
    """A copy, on the CPU, of all that training may change."""
    frozen = {name for name, parameter in module.named_parameters() if not parameter.requires_grad}
    state = {name: tensor for name, tensor in module.state_dict().items() if isinstance(tensor, Tensor)}
    return {name: tensor.to("cpu", copy=True) for name, tensor in state.items() if name not in frozen}
