"""The LightningModule that trains a `HierarchicalClassifier`, and scores it without making the host wait."""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import lightning.pytorch as pl
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer
from torch.utils.data import DistributedSampler

from .._util.checks import checks_on_host_only
from .._util.devices import full_precision
from ..backbones import Composite
from ..batch import Batch, as_batch, inputs_of
from ..costs import confusions_of, prices
from ..decoding.threshold import GraphDecoder, can_decode_on_graph
from ..errors import InputError
from ..functional import check_closed
from ..heads.objective import Objective, parameter_groups, warm_up_and_decay
from ..metrics.accumulator import ScoreAccumulator, where_known
from ..metrics.cafa import go_roots
from ..metrics.classes import MicroAP
from ..metrics.functions import weighted
from ..model import HierarchicalClassifier
from ..training_tools import LABEL_ORDER, current_name
from . import checkpoints


class Task(pl.LightningModule):
    """Trains a model under Lightning: AdamW with a linear warm-up and decay, and every score logged.

    A batch is `(x, target)`, a dictionary or an `hr.Batch`. Scores are logged as `val_*` and `test_*`, and with
    several loaders also for each, as `val_loss/dataloader_idx_0`.

    Args:
        model: What to train, perhaps from `torch.compile`.
        lr: The peak learning rate.
        weight_decay: For weight matrices only.
        backbone_lr: A separate peak rate for a pretrained backbone.
        marginal_weight: The share of the loss that is on the marginals; 0 is the masked loss.
        embedding_eps: Adam's epsilon for a sparse backbone's embeddings. A large one keeps a rare feature from
            taking steps as long as a common one's, which would let it memorise its rows.
        brier_weight: The weight of the marginals' squared error, where their cross-entropy has 1.
        optimizer: From parameters to an optimizer, in place of AdamW and its schedule.
        lr_scheduler: From the optimizer to a scheduler, which takes a step each epoch.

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
        lr: float = 3e-3,
        weight_decay: float = 0.01,
        backbone_lr: float | None = None,
        marginal_weight: float = 0.0,
        embedding_eps: float = 1e-8,
        brier_weight: float = 0.0,
        optimizer: Callable[[Iterable[Any]], Optimizer] | None = None,
        lr_scheduler: Callable[[Optimizer], Any] | None = None,
    ) -> None:
        super().__init__()
        if not (lr > 0 and min(weight_decay, backbone_lr or 0, brier_weight) >= 0 and 0 <= marginal_weight <= 1):
            raise InputError("lr must be positive, marginal_weight from 0 to 1, and other weights not negative")

        # `torch.compile` wraps only `forward`, which training does not call.
        self.model = getattr(model, "_orig_mod", model)
        compiler = getattr(model, "dynamo_ctx", torch.compile if model._compiled_call_impl else None)
        self._member_outputs = compiler(_member_outputs) if compiler else _member_outputs

        self.lr = float(lr)
        self.weight_decay = float(weight_decay)
        self.backbone_lr = None if backbone_lr is None else float(backbone_lr)
        self.embedding_eps = float(embedding_eps) / model.head.members  # the loss is a mean over members
        self.objective = Objective(model.head, model.label_counts[0], float(marginal_weight), float(brier_weight))
        self.make_optimizer = optimizer
        self.make_scheduler = lr_scheduler

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: Any, *args: Any, backbone: nn.Module | None = None, **options: Any
    ) -> Self:
        """As in Lightning. The model is rebuilt; one with a backbone of your own needs `backbone=` or `model=`."""
        saved = checkpoints.read(checkpoint_path, options.get("weights_only"))
        arguments = inspect.signature(cls.__init__).parameters
        takes_any = any(argument.kind is argument.VAR_KEYWORD for argument in arguments.values())

        known = {name: value for name, value in checkpoints.options_in(saved).items() if takes_any or name in arguments}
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
        """All this belongs to the weights as they were."""
        self.model.reset_calibration()
        self.model.familiarity = None
        self.model.rehearsal = None

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        """On the host, checking a batch costs the device no time."""
        is_for_our_step = self.training and type(self).training_step is Task.training_step
        if is_for_our_step and self.device.type != "cpu":
            batch = self._checked(batch)
        return batch

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        model = self.model
        with checks_on_host_only():
            inputs, target, weights, fold, known = self._checked(batch)

        with _running_statistics(model, rows=len(target)):
            outputs = self._member_outputs(model, inputs)
        losses = self.objective(model.head, outputs, target, model.known(target, known))
        loss = model.head.mean_loss(losses, weights, fold)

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
        if self.make_optimizer:
            optimizer = self.make_optimizer([weight for weight in self.parameters() if weight.requires_grad])
        else:
            # Under mixed precision Lightning cannot clip the gradients of a fused optimizer.
            can_fuse = not (self.trainer.gradient_clip_val and "mixed" in str(self.trainer.precision))
            fused = self.device.type in ("cpu", "cuda") and can_fuse
            optimizer = AdamW(self._parameter_groups(), fused=fused or None)  # False would also switch off `foreach`

        if self.make_scheduler:
            scheduler = self.make_scheduler(optimizer)
            watching = {"monitor": getattr(scheduler, "monitor", "val_loss"), "strict": False}
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, **watching}}

        steps = self.trainer.estimated_stepping_batches
        if not self.make_optimizer and steps < 0:
            raise InputError("the training loader has no length, so the learning rate's schedule needs max_steps")
        if self.make_optimizer or not 0 < steps < float("inf"):
            return optimizer
        scheduler = warm_up_and_decay(optimizer, steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def _checked(self, batch: Any) -> Batch:
        batch = as_batch(batch, len(self.model.hierarchy), can_be_soft=not self.model.unknown_below)
        self.model.head.checked(batch.target, can_be_soft=True)
        return batch

    def _parameter_groups(self) -> list[dict[str, Any]]:
        backbone = self.model.backbone
        encoder = backbone.encoder if isinstance(backbone, Composite) and backbone.encoder else backbone
        pretrained = set(encoder.parameters()) if self.backbone_lr is not None else set()
        named = list(self.model.named_parameters())

        of_encoder = [(name, weight) for name, weight in named if weight in pretrained]
        others = [(name, weight) for name, weight in named if weight not in pretrained]
        groups = parameter_groups(of_encoder, self.backbone_lr, self.weight_decay, self.embedding_eps)
        return groups + parameter_groups(others, self.lr, self.weight_decay, self.embedding_eps)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # Plain data: saved hyper-parameters would pickle the hierarchy and override the command line.
        checkpoint["hirom"] = self._identity() | checkpoints.described(self.model, self._options())

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if "hirom" not in checkpoint:
            return

        saved = {"rules for marginals": None, **checkpoint["hirom"]}  # the first release had only the product
        if "layers" in saved:
            saved["layers"] = {current_name(name): shape for name, shape in saved["layers"].items()}
        for part, own in self._identity().items():
            if saved.get(part, own) != own:
                raise InputError(f"the checkpoint comes from a run with other {part}")

    def _options(self) -> dict[str, float | None]:
        return {
            "lr": self.lr,
            "weight_decay": self.weight_decay,
            "backbone_lr": self.backbone_lr,
            "marginal_weight": self.objective.marginal_weight,
            "embedding_eps": self.embedding_eps * self.model.head.members,
            "brier_weight": self.objective.brier_weight,
        }

    def _identity(self) -> dict[str, Any]:
        hierarchy = self.model.hierarchy.to_dict()
        return {
            "labels": hierarchy["names"],
            "edges": hierarchy["edges"],
            "layers": {name: list(own.shape) for name, own in self.model.state_dict().items() if name != LABEL_ORDER},
            "rules for marginals": hierarchy.get("conditioning"),
        }

    def _start_scores(self, loaders: Any) -> None:
        """For all loaders together, and for each if there are several."""
        listed = (loaders if isinstance(loaders, CombinedLoader) else CombinedLoader(loaders)).flattened
        self._rows_left = [own_rows(loader) for loader in listed]

        suffixes = ["", *(f"/dataloader_idx_{number}" for number in range(len(listed)) if len(listed) > 1)]
        self._scores = {suffix: HeldOutScores(self.model) for suffix in suffixes}

    def _score(self, batch: Any, loader: int) -> None:
        inputs, target, weights, fold, known = as_batch(batch, len(self.model.hierarchy))
        outputs = self.model.calibrated(self.model.outputs(inputs, fold))

        own = slice(self._rows_left[loader])
        self._rows_left[loader] -= len(target[own])
        labelled = [None if values is None else values[own] for values in (target, weights, known)]
        for suffix in self._scores.keys() & {"", f"/dataloader_idx_{loader}"}:
            self._scores[suffix].add(outputs[own], *labelled)

    def _end_scores(self, stage: str) -> None:
        for suffix, scores in self._scores.items():
            self.log_scores(stage, scores.compute(self.trainer.strategy), suffix)
        del self._scores

    def log_scores(self, stage: str, scores: dict[str, float], suffix: str) -> None:
        for name, value in scores.items():
            key = f"{stage}_{name}{suffix}"
            self.log(key, value, prog_bar=name == "micro_ap", sync_dist=True, add_dataloader_idx=False)


def _member_outputs(model: HierarchicalClassifier, inputs: Any) -> Tensor:
    features = model.features(inputs)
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


class HeldOutScores:
    def __init__(self, model: HierarchicalClassifier) -> None:
        hierarchy = model.hierarchy
        miss_cost = model.resolve_miss_cost(None)
        self.model = model
        self.prices = prices(hierarchy, torch.device("cpu"), miss_cost)
        self.sums = ScoreAccumulator(len(hierarchy), model.device, confusions_of(hierarchy, model.device))
        self.micro_ap = MicroAP(hierarchy, go_roots(hierarchy)).to(model.device)
        self.loss = torch.zeros((), device=model.device)

        self.decoder = None
        if model.device.type != "cpu" and can_decode_on_graph(hierarchy, miss_cost, model.rule):
            self.decoder = GraphDecoder(hierarchy, miss_cost, model.rule, model.device)

    def add(self, outputs: Tensor, target: Any, weights: Tensor | None, mask: Tensor | None) -> None:
        model = self.model
        graph = model.head.graph
        check_closed(target, graph)
        known = model.known(target, mask)

        losses = weighted(model.head.loss(outputs, target, known)[:, None], weights)
        self.loss += losses.sum().masked_fill(outputs.isnan().any(), torch.nan)

        probs = model.head.probs(outputs.nan_to_num())
        pred = where_known(self.decoder(probs, graph) if self.decoder else model.decode(probs), known)
        marginals = where_known(graph.marginals(probs), known)
        target = where_known(target, known)

        self.sums.add(marginals, pred, target, None, weights)
        self.micro_ap.update(marginals, target, weights)

    def compute(self, strategy: pl.strategies.Strategy) -> dict[str, float]:
        for total in (self.loss, *self.sums.totals):
            total.copy_(strategy.reduce(total, reduce_op="sum"))
        if self.loss.isnan():
            raise InputError("training diverged: the model's output is NaN. Try a lower lr")

        loss = float(self.loss) / (float(self.sums.rows) or 1)
        return {"loss": loss, "micro_ap": float(self.micro_ap.compute()), **self.sums.scores(*self.prices)}


def own_rows(loader: Any) -> int:
    """A distributed sampler repeats rows at the end so that all processes get as many. Those must not count."""
    sampler = getattr(loader, "sampler", None)
    if not isinstance(sampler, DistributedSampler) or sampler.drop_last:
        return sys.maxsize
    return len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))  # type: ignore[arg-type]
