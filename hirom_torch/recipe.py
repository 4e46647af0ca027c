"""The options of a fit: what to fit, and how to run it."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ._util.devices import device_numbers
from .errors import InputError

MARGINAL_RULES = ("conditioning_parent", "product")
CHECKPOINT_SECONDS = 30.0
OF_THE_OPTIMIZER = ("lr", "weight_decay", "backbone_lr", "embedding_eps")
NETWORK_OPTIONS = (
    "hidden",
    "members",
    "dropout",
    "input_dropout",
    "input_noise",
    "epochs",
    "lr",
    "weight_decay",
    "embedding_eps",
    "marginal_weight",
    "brier_weight",
)


@dataclass(frozen=True)
class Recipe:
    """How to train. Whatever is left out is chosen from the training rows.

    Args:
        backbone: A network to train end to end: mlp, linear, ngram, or your own module. Or one scorer: svm
            or tree. Or a pretrained encoder: a Hugging Face name or folder, timm/NAME, torchvision/NAME, hf-hub:NAME
            or local-dir:FOLDER. Default: the scorers that gain on held-out rows.
        pretrained: Whether a named text or image backbone starts from its published weights. Default: true.
        freeze: False fine-tunes a pretrained backbone as one network, and true never changes it. Default: held-out
            rows choose, wherever fine_tuned is among the scorers.
        hidden: The width of each hidden layer.
        members: The number of networks in the ensemble.
        dropout: After each hidden layer; or on the features of a backbone that is pretrained, linear or your own.
        input_dropout: On the features.
        input_noise: The standard deviation of noise added to dense features, as a share of their own.
        epochs: Passes over the training rows.
        patience: End to end, the validation checks with no record in `monitor` before training stops.
            Default: 5.
        lr: The peak learning rate.
        backbone_lr: The peak learning rate of a backbone that is fine-tuned.
        weight_decay: For AdamW.
        embedding_eps: Adam's epsilon for the embeddings of sparse features; larger is more cautious with rare ones.
        marginal_weight: The share of the loss that is on the marginals; 0 is the plain masked loss.
        calibrate: Whether to calibrate the probabilities on held-out rows. Default: true.
        miss_cost: The saved model's default: a number, balanced or best_f1. Default: best_f1.
        image_size: The side in pixels that images are resized to.
        augment: Whether images are cropped and tinted at random while fine-tuning; or a torchvision transform to
            apply in place of that. The model resizes and normalises what it returns.
        max_tokens: How much of each text a transformer reads. Default: the encoder's own length, up to 512, or 256.
        brier_weight: The weight of the marginals' squared error, where their cross-entropy has 1.
        marginals: On a DAG, conditioning_parent, which is the default, or the product over all ancestors.
        head: A name in hirom_torch.heads.HEADS, to train end to end under that head.
        exclusive: Whether each row has one path. Default: if at most one training row in 100 has two.
        encoder: A Hugging Face encoder to add to the n-grams of texts, or none. Default: a small sentence encoder,
            if it clearly gains on held-out rows.
        pooling: How a transformer's tokens become one vector: mean, cls, last or max. Default: the encoder's own.
        prefix: What a transformer reads before each text, such as query: for E5. Default: the encoder's own.
        scorers: The names in hirom_torch.scorers.SCORERS to choose among. Default: all that suit the rows,
            but fine_tuned only with CUDA.
        lora_rank: Fine-tune a pretrained backbone by LoRA, at this rank. The saved model has the changes merged in.
        tokenizer: For a backbone of your own on texts, a Hugging Face tokenizer. Default: that of an AutoModel.
        width: The output width of a backbone of your own, if its last layer does not show it.
        label_costs: A table with the column label, and cost or miss_cost or both; or with true, answered and cost.
            The model keeps them.
        mixup: Mixup's alpha, such as 0.2, for images and dense features. Every other batch of images gets CutMix.
        label_smoothing: The share of each row's target that is spread evenly over the leaves.
        layer_decay: Each layer of the backbone learns at this share of the rate of the layer above it.
        backbone_options: Changes to a named backbone, such as drop_path_rate: arguments of a timm or torchvision
            model, or entries of a Hugging Face config.
        monitor: The validation score that stops training and picks the saved weights, such as val_hmc_loss.
            Default: that of your ModelCheckpoint, or val_progress.
        lr_interval: Whether your lr_scheduler advances at each step or, by default, at each epoch.
    """

    backbone: str | nn.Module | None = None
    pretrained: bool = True
    freeze: bool | None = None
    hidden: list[int] | None = None
    members: int | None = None
    dropout: float | None = None
    input_dropout: float | None = None
    input_noise: float | None = None
    epochs: int | None = None
    patience: int = 5
    lr: float | None = None
    backbone_lr: float | None = None
    weight_decay: float | None = None
    embedding_eps: float | None = None
    marginal_weight: float | None = None
    calibrate: bool = True
    miss_cost: float | str = "best_f1"
    image_size: int | None = None
    augment: bool | Callable = True
    max_tokens: int | None = None
    brier_weight: float | None = None
    marginals: str = "conditioning_parent"
    head: str | None = None
    exclusive: bool | None = None
    encoder: str | None = None
    pooling: str | None = None
    prefix: str | None = None
    scorers: list[str] | None = None
    lora_rank: int | None = None
    tokenizer: str | None = None
    width: int | None = None
    label_costs: str | None = None
    mixup: float | None = None
    label_smoothing: float | None = None
    layer_decay: float | None = None
    backbone_options: dict[str, Any] | None = None
    monitor: str | None = None
    lr_interval: str | None = None

    def __post_init__(self) -> None:
        if any(
            count is not None and count < 1 for count in (self.epochs, self.patience, self.max_tokens, self.lora_rank)
        ):
            raise InputError("epochs, patience, max_tokens and lora_rank must be 1 or more")
        if self.marginals not in MARGINAL_RULES:
            raise InputError(f"marginals must be {' or '.join(MARGINAL_RULES)}; found {self.marginals!r}")
        if not (isinstance(self.augment, bool) or callable(self.augment)):
            raise InputError(f"augment must be true, false or a torchvision transform; found {self.augment!r}")
        check_steps(self.dropout, self.mixup, self.label_smoothing, self.layer_decay, self.lr_interval)

    def filled(self, **defaults: Any) -> "Recipe":
        return replace(self, **{name: value for name, value in defaults.items() if getattr(self, name) is None})

    def network_options(self) -> list[str]:
        """Those that were given and that only a network takes."""
        return [name for name in NETWORK_OPTIONS if getattr(self, name) is not None]

    def as_settings(self) -> dict[str, Any]:
        values = {own.name: getattr(self, own.name) for own in fields(self)}
        del values["label_costs"]  # a path is the user's own business
        if callable(self.augment):  # in words, since a model folder holds no code
            values |= {"augment": True, "augmentation": " ".join(repr(self.augment).split())}
        plain = str | int | float | list | tuple | dict
        return {name: value for name, value in values.items() if isinstance(value, plain)}


def check_steps(
    dropout: float | None,
    mixup: float | None,
    label_smoothing: float | None,
    layer_decay: float | None,
    lr_interval: str | None,
) -> None:
    """The options that `hr.Task` shares with a recipe."""
    for name, share in (("dropout", dropout), ("label_smoothing", label_smoothing)):
        if not 0 <= (share or 0) < 1:
            raise InputError(f"{name} must be at least 0 and under 1; found {share}")
    if not 0 <= (mixup or 0) < float("inf"):
        raise InputError(f"mixup must be 0 or more, such as 0.2; found {mixup}")
    if layer_decay is not None and not 0 < layer_decay <= 1:
        raise InputError(f"layer_decay must be above 0 and at most 1; found {layer_decay}")
    if lr_interval not in (None, "step", "epoch"):
        raise InputError(f"lr_interval must be step or epoch; found {lr_interval!r}")


@dataclass(frozen=True)
class Run:
    """Where a fit runs, and what it writes. All but `out` are for Lightning.

    Attributes:
        trainer: The Trainer's arguments that were given.
        checkpoint: To resume from.
        on_trainer: Is called with the Trainer and the settings that it will use, before it starts.
    """

    out: Path | None = None
    trainer: dict[str, Any] = field(default_factory=dict)
    optimizer: Any = None
    lr_scheduler: Any = None
    checkpoint: Path | None = None
    checkpoint_seconds: float = CHECKPOINT_SECONDS
    on_trainer: Any = None

    def log(self, scores: dict[str, float]) -> None:
        """To the loggers that were named for the Trainer, where none runs."""
        loggers: Any = self.trainer.get("logger")
        for logger in loggers if isinstance(loggers, list) else [loggers]:
            if hasattr(logger, "log_metrics"):
                logger.log_metrics(scores)
                logger.finalize("success")

    @property
    def has_length(self) -> bool:
        return not {"max_epochs", "max_steps"}.isdisjoint(self.trainer)

    @property
    def forks(self) -> bool:
        """Whether Lightning will fork, before which CUDA must stay untouched."""
        strategy = str(self.trainer.get("strategy", "auto"))
        if strategy == "auto" and (hasattr(sys, "ps1") or sys.flags.interactive):  # as Lightning knows a notebook
            devices = self.trainer.get("devices", "auto")  # of which it then takes one
            return devices != "auto" and len(device_numbers(devices, torch.device("cuda"))) > 1
        return "fork" in strategy or "notebook" in strategy
