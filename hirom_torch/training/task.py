"""The LightningModule that trains a `HierarchicalClassifier`, and scores it without making the host wait."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from lightning.pytorch.utilities import CombinedLoader
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from .._util.checks import as_tensor, checks_on_host_only
from .._util.devices import full_precision
from ..batch import inputs_of, named_batch
from ..errors import InputError
from ..heads.objective import Objective, warm_up_and_decay
from ..model import HierarchicalClassifier
from ..recipe import check_steps
from ..targets import Truth, as_dense, one_per_row, read_truth
from ..training_tools import BLIND_SHARE, LABEL_ORDER, LABEL_WEIGHTS, current_name
from . import checkpoints
from .held_out import HeldOutScores, own_rows
from .mixing import EvenTarget, mixed, mixed_losses, unless_held_out
from .optimizing import OPTION_OF, USUAL_EPS, Beginning, encoder_in, groups_of, make_optimizer, make_scheduler

LR = 3e-3
WEIGHT_DECAY = 0.01


class Task(pl.LightningModule):
    """Trains a model under Lightning: AdamW with a linear warm-up and decay, and every score logged.

    A batch is `(x, target)`, a dictionary or an `hr.Batch`, with label sets or the indices of labels as its target.
    Scores are logged as `val_*` and `test_*`, and with
    several loaders also for each, as `val_loss/dataloader_idx_0`.

    Args:
        model: What to train, perhaps from `torch.compile`.
        lr: The peak learning rate, also after a checkpoint. Default: 0.003, or that of your own optimizer.
        weight_decay: For weight matrices only. Default: 0.01, or that of your own optimizer.
        backbone_lr: A separate peak rate for a pretrained backbone.
        marginal_weight: The share of the loss that is on the marginals; 0 is the masked loss.
        embedding_eps: Adam's epsilon for a sparse backbone's embeddings. A large one keeps a rare feature from
            taking steps as long as a common one's, which would let it memorise its rows.
        brier_weight: The weight of the marginals' squared error, where their cross-entropy has 1.
        optimizer: From parameters to an optimizer, in place of AdamW and its schedule.
        lr_scheduler: From the optimizer to a scheduler, in place of the warm-up and decay.
        lr_interval: Whether that scheduler advances at each `step` or, by default, at each `epoch`.
        layer_decay: Each layer of the backbone learns at this share of the rate of the layer above it.
        dropout: On the features that the backbone hands to the head.
        mixup: Mixup's alpha, for inputs that are one tensor of floats. Every other batch of images gets CutMix.
        label_smoothing: The share of each row's target that is spread evenly over the leaves.

    >>> import lightning
    >>> loader = torch.utils.data.DataLoader([(torch.randn(8), target[0])] * 4)
    >>> task = hr.Task(hr.HierarchicalClassifier(hr.MLP(8), h), lr=0.01)
    >>> trainer = lightning.Trainer(max_epochs=1, enable_progress_bar=False, enable_model_summary=False)
    >>> trainer.fit(task, loader)
    >>> hr.Task.load_from_checkpoint(trainer.checkpoint_callback.best_model_path).lr
    0.01
    """

    def __init__(
        self,
        model: HierarchicalClassifier,
        lr: float | None = None,
        weight_decay: float | None = None,
        backbone_lr: float | None = None,
        marginal_weight: float = 0.0,
        embedding_eps: float = USUAL_EPS,
        brier_weight: float = 0.0,
        optimizer: Callable[[Iterable[Any]], Optimizer] | None = None,
        lr_scheduler: Callable[[Optimizer], Any] | None = None,
        *,
        lr_interval: str | None = None,
        layer_decay: float | None = None,
        dropout: float = 0.0,
        mixup: float = 0.0,
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__()
        check_steps(dropout, mixup, label_smoothing, layer_decay, lr_interval)
        if lr_interval and not lr_scheduler:
            raise InputError("lr_interval is for an lr_scheduler of your own, and none is given")

        least = min(weight_decay or 0, backbone_lr or 0, brier_weight)
        if not ((lr is None or lr > 0) and least >= 0 and 0 <= marginal_weight <= 1):
            raise InputError("lr must be positive, marginal_weight from 0 to 1, and other weights not negative")

        # `torch.compile` wraps only `forward`, which training does not call.
        self.model = getattr(model, "_orig_mod", model)
        compiler = getattr(model, "dynamo_ctx", torch.compile if model._compiled_call_impl else None)
        self._member_outputs = compiler(_member_outputs) if compiler else _member_outputs

        self.lr = _number(lr, None if optimizer else LR)
        self.weight_decay = _number(weight_decay, None if optimizer else WEIGHT_DECAY)
        self.backbone_lr = _number(backbone_lr)
        self.layer_decay = _number(layer_decay)
        self.embedding_eps = float(embedding_eps)
        self.make_optimizer = optimizer
        self.make_scheduler = lr_scheduler
        self.lr_interval = lr_interval
        self._beginning: Beginning | None = None
        self._earlier_beginning: str | None = None

        self.objective = Objective(model.head, model.label_counts[0], float(marginal_weight), float(brier_weight))
        self.dropout = float(dropout)
        self.mixup = float(mixup)
        self.label_smoothing = float(label_smoothing)
        self.even_target = EvenTarget(model.hierarchy) if label_smoothing else None

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: Any, *args: Any, backbone: nn.Module | None = None, **options: Any
    ) -> Self:
        """As in Lightning. The model is rebuilt; one with a backbone of your own needs `backbone=` or `model=`."""
        saved = checkpoints.read(checkpoint_path, options.get("weights_only"))
        arguments = inspect.signature(cls.__init__).parameters
        takes_any = any(argument.kind is argument.VAR_KEYWORD for argument in arguments.values())

        known = {name: value for name, value in checkpoints.options_in(saved).items() if takes_any or name in arguments}
        if options.get("optimizer"):  # which brings its own
            known = {name: value for name, value in known.items() if name not in OPTION_OF.values()}
        if "model" not in options and ("model" in arguments or takes_any):
            known["model"] = checkpoints.model_in(saved, backbone)
        return super().load_from_checkpoint(checkpoint_path, *args, **known | options)

    @property
    def _ddp_params_and_buffers_to_ignore(self) -> list[str]:
        """DDP would broadcast the calibration at every step, though training never changes it."""
        return [f"model.{name}" for name, _ in self.model.named_buffers(recurse=False)]

    @property
    def backbone(self) -> nn.Module:
        """Where `BackboneFinetuning` looks for it."""
        return self.model.backbone

    def forward(self, x: Any) -> Tensor:
        return self.model(x)

    def decode(self, probs: Tensor, *args: Any, **options: Any) -> Tensor:
        """`HierarchicalClassifier.decode`."""
        return self.model.decode(probs, *args, **options)

    def on_fit_start(self) -> None:
        if not self.model.training:  # as `hr.load` and `hr.fit` return it
            self.model.train()
        for logger in self.trainer.loggers:
            logger.log_hyperparams(self.model.settings | self._options())

    def on_train_start(self) -> None:
        if self._beginning and self._earlier_beginning and self.trainer.ckpt_path:
            scheduler: Any = next((own.scheduler for own in self.trainer.lr_scheduler_configs), None)
            self._beginning.apply_changes(self._earlier_beginning, self.trainer.optimizers[0], scheduler)

        # All this belongs to the weights as they were.
        self.model.reset_calibration()
        self.model.familiarity = None
        self.model.rehearsal = None

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        """On the host, checking a batch costs the device no time."""
        is_for_our_step = self.training and type(self).training_step is Task.training_step
        if not is_for_our_step or self.device.type == "cpu":
            return batch

        batch = named_batch(batch)
        target = as_dense(batch.target)
        labels, can_be_soft = len(self.model.hierarchy), not self.model.unknown_below
        truth = read_truth(target, labels, None, batch.weights, batch.known, can_be_soft=can_be_soft)
        if not truth.has_indices:
            self.model.head.check_target(truth.target)
        return batch._replace(target=target)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        model, head = self.model, self.model.head
        inputs, target, weights, fold, known = named_batch(batch)
        target = as_dense(target)

        if self.mixup:  # a cut would not suit a target for each pixel
            can_cut = target.ndim <= 2 and (batch_idx + self.current_epoch) % 2 == 1
            inputs, kept = mixed(inputs, self.mixup, can_cut)

        with _running_statistics(model, rows=len(target)):
            outputs = self._member_outputs(model, inputs, self.dropout)
        with checks_on_host_only():
            truth = model.truth(target, outputs.shape[1:-1], weights, known)
            fold = None if fold is None else one_per_row(fold, "fold", outputs[0].flatten(1))
        head.note_endings(truth)

        losses_of = partial(self.objective.losses, head, truth=truth)
        losses = mixed_losses(losses_of, outputs, kept, fold) if self.mixup else losses_of(outputs)
        if self.even_target:
            even = self.objective.losses(head, outputs, Truth(self.even_target(outputs)))
            losses = losses.lerp(unless_held_out(even, fold if self.mixup else None, 1), self.label_smoothing)
        loss = head.mean_loss(losses, truth.weights, fold)

        # Lightning fetches a progress bar's values at every step.
        self.log("train_loss", loss, prog_bar=loss.is_cpu, batch_size=len(target))
        return loss

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        with checks_on_host_only():
            self._score(batch, dataloader_idx)

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        with checks_on_host_only():
            self._score(batch, dataloader_idx)

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        """Label sets, for a batch with or without its target."""
        return self.decode(self(inputs_of(batch, len(self.model.hierarchy))))

    def on_validation_epoch_start(self) -> None:
        self._start_scores(self.trainer.val_dataloaders)

    def on_test_epoch_start(self) -> None:
        self._start_scores(self.trainer.test_dataloaders)

    def on_validation_epoch_end(self) -> None:
        self._end_scores("val")

    def on_test_epoch_end(self) -> None:
        self._end_scores("test")

    def configure_optimizers(self) -> Any:
        optimizer = self._optimizer()
        scheduler = self._scheduler(optimizer)
        interval = (self.lr_interval or "epoch") if self.make_scheduler else "step"
        if isinstance(scheduler, ReduceLROnPlateau) and interval == "step":
            raise InputError("ReduceLROnPlateau looks at a validation score, so its lr_interval must be epoch")

        self._beginning = Beginning(optimizer, scheduler, interval)
        if self._earlier_beginning and self.trainer.ckpt_path:
            self._beginning.check(self._earlier_beginning)

        if scheduler is None:
            return optimizer
        watching = {"monitor": getattr(scheduler, "monitor", "val_loss"), "strict": False}
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": interval, **watching}}

    def _optimizer(self) -> Optimizer:
        fused = self.device.type in ("cpu", "cuda") or None  # False would also switch off `foreach`
        make = self.make_optimizer or partial(AdamW, fused=fused)

        is_unsaid = self.make_optimizer and self.embedding_eps == USUAL_EPS
        eps = USUAL_EPS if is_unsaid else self.embedding_eps / self.model.head.members  # the loss is their mean
        rates = (self.lr, self.backbone_lr, self.layer_decay)
        groups = groups_of(self, encoder_in(self.model.backbone), *rates, self.weight_decay, eps)
        optimizer = make_optimizer(make, groups, self.lr)
        if self.trainer.gradient_clip_val:  # Lightning clips only gradients that it has unscaled itself
            vars(optimizer).pop("_step_supports_amp_scaling", None)
        return optimizer

    def _scheduler(self, optimizer: Optimizer) -> LRScheduler | None:
        if self.make_scheduler:
            return make_scheduler(self.make_scheduler, optimizer)
        if self.make_optimizer:
            return None

        steps = self.trainer.estimated_stepping_batches
        if steps < 0:
            raise InputError("the training loader has no length, so the learning rate's schedule needs max_steps")
        return warm_up_and_decay(optimizer, steps) if 0 < steps < float("inf") else None

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # Plain data: saved hyper-parameters would pickle the hierarchy and override the command line.
        checkpoint["hirom"] = self._identity() | checkpoints.described(self.model, self._options())
        checkpoint["hirom"]["beginning"] = self._beginning and self._beginning.record

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if "hirom" not in checkpoint:
            return

        saved: dict[str, Any] = {
            "rules for marginals": None,
            **checkpoint["hirom"],
        }  # the first release had only the product
        if "layers" in saved:
            saved["layers"] = {current_name(name): shape for name, shape in saved["layers"].items()}
        for part, own in self._identity().items():
            if saved.get(part, own) != own:
                raise InputError(f"the checkpoint comes from a run with other {part}")
        self._earlier_beginning = saved.get("beginning")

    def _options(self) -> dict[str, float | None]:
        return {
            "lr": self.lr,
            "weight_decay": self.weight_decay,
            "backbone_lr": self.backbone_lr,
            "marginal_weight": self.objective.marginal_weight,
            "embedding_eps": self.embedding_eps,
            "brier_weight": self.objective.brier_weight,
            **{name: getattr(self, name) for name in ("layer_decay", "dropout", "mixup", "label_smoothing")},
        }

    def _identity(self) -> dict[str, Any]:
        hierarchy = self.model.hierarchy.to_dict()
        return {
            "labels": hierarchy["names"],
            "edges": hierarchy["edges"],
            "layers": {
                name: list(own.shape)
                for name, own in self.model.state_dict().items()
                if name not in (LABEL_ORDER, BLIND_SHARE, LABEL_WEIGHTS)
            },
            "rules for marginals": hierarchy.get("conditioning"),
        }

    def _start_scores(self, loaders: Any) -> None:
        """For all loaders together, and for each if there are several."""
        listed = (loaders if isinstance(loaders, CombinedLoader) else CombinedLoader(loaders)).flattened
        self._rows_left = [own_rows(loader) for loader in listed]

        suffixes = ["", *(f"/dataloader_idx_{number}" for number in range(len(listed)) if len(listed) > 1)]
        self._scores = {suffix: HeldOutScores(self.model) for suffix in suffixes}

    def _score(self, batch: Any, loader: int) -> None:
        inputs, target, weights, fold, known = named_batch(batch)
        fold = None if fold is None else as_tensor(fold, "fold")
        outputs = self.model.calibrated(self.model.outputs(inputs, fold))
        truth = self.model.truth(target, outputs.shape[:-1], weights, known)

        own = min(len(outputs), self._rows_left[loader])
        self._rows_left[loader] -= own
        for suffix in self._scores.keys() & {"", f"/dataloader_idx_{loader}"}:
            self._scores[suffix].add(outputs[:own], truth.part(0, 0, own))

    def _end_scores(self, stage: str) -> None:
        for suffix, scores in self._scores.items():
            self.log_scores(stage, scores.compute(self.trainer.strategy), suffix)
        self.scored_rows = int(self._scores[""].count)
        del self._scores

    def log_scores(self, stage: str, scores: dict[str, float], suffix: str) -> None:
        for name, value in scores.items():
            key = f"{stage}_{name}{suffix}"
            self.log(key, value, prog_bar=name == "micro_ap", sync_dist=True, add_dataloader_idx=False)


def _number(value: float | None, default: float | None = None) -> float | None:
    """Python's own, since a checkpoint with one of NumPy's could not be loaded safely."""
    return default if value is None else float(value)


def _member_outputs(model: HierarchicalClassifier, inputs: Any, dropout: float) -> Tensor:
    features = model.features(inputs)
    features = F.dropout(features, dropout) if dropout else features
    with full_precision(model.device):
        return model.head.member_outputs(features)


@contextmanager
def _running_statistics(model: nn.Module, rows: int) -> Iterator[None]:
    """A batch of one row has no statistics of its own for BatchNorm."""
    parts = model.modules() if rows == 1 else ()
    norms = [part for part in parts if isinstance(part, nn.modules.batchnorm._BatchNorm) and part.training]
    for norm in norms:
        norm.training = False

    try:
        yield
    finally:
        for norm in norms:
            norm.training = True
