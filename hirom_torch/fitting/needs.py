"""What each option needs in order to apply. A fit refuses an option whose need its route does not meet."""

from collections.abc import Collection, Iterable
from dataclasses import fields
from enum import Enum
from typing import Any

from ..data.options import SAVED_AS, ReadOptions
from ..errors import InputError
from ..recipe import CHECKPOINT_SECONDS, Run


class Need(Enum):
    """Each value completes the sentence "This option needs"."""

    ROWS = "rows from files or from memory; a loader reads and batches its own"
    FILES = "a file to read"
    HIERARCHY_FILE = "a hierarchy file"
    EARLIER = "an earlier model, named with --init_from"
    GIVEN_SCORES = "another classifier's scores, named with --data.score_columns"
    LEARNING = "a model that learns, and another classifier's scores are only calibrated"
    CONDITIONALS = "one network with masked sigmoids, since every other model gives its marginals itself"
    SCORERS = "a fit of scorers on all rows, which neither one network nor an update from new rows is"
    NGRAMS = "texts that are read as n-grams"
    ONE_NETWORK = "one network that is trained end to end, such as --model.backbone mlp or ngram"
    HELD_SHARE = "one network that is trained end to end, and no val"
    NETWORK = "a network to train, such as --model.backbone mlp or ngram, or the scorer network"
    LIGHTNING = "a network that Lightning trains, such as --model.backbone mlp or ngram, or --model.freeze false"
    WORKERS = "images to read, or a network that Lightning trains"
    MARGINALS = "a marginal_weight above 0"
    LAYERS = "a network with our own hidden layers, such as --model.backbone mlp or ngram"
    DENSE_LAYERS = "our own hidden layers on a table or on a frozen encoder's features"
    SPARSE_LAYERS = "a network on n-grams or on sparse features"
    PRETRAINED = "a pretrained encoder, by its name"
    FREEZABLE = "a pretrained encoder, or a module of your own"
    BACKBONE_LEARNS = "an encoder that is fine-tuned, as --model.freeze false asks, or a module of your own"
    TUNED_ALONE = "a pretrained backbone by its name that is fine-tuned, as --model.backbone NAME"
    IMAGES = "images"
    CHANGING_IMAGES = "images that the fit reads for a backbone that learns, as --model.freeze false asks"
    TOKENS = "a transformer that reads texts or sequences"
    TEXT_ENCODER = "a transformer for texts or sequences, by its name"
    OWN_MODULE = "a module of your own as the backbone"
    OWN_ON_TEXTS = "a module of your own that reads texts from files or from memory"


OF_ARGUMENTS = frozenset({Need.ROWS, Need.FILES, Need.HIERARCHY_FILE, Need.EARLIER})
"""These show before any row is read."""

_OPTIONS: dict[Need, Iterable[str]] = {
    Need.ROWS: (
        *(field.name for field in fields(ReadOptions)),
        *("dataset", "test", "predict", "empty_labels", "stream", "val_fraction", "batch_size", "workers"),
    ),
    Need.FILES: set(SAVED_AS) - {"decimal", "labels"},  # those two also serve a DataFrame
    Need.HIERARCHY_FILE: ("hierarchy_options",),
    Need.EARLIER: ("label_map",),
    Need.GIVEN_SCORES: ("score_kind",),
    Need.LEARNING: ("backbone",),
    Need.CONDITIONALS: ("marginals",),
    Need.SCORERS: ("scorers",),
    Need.NGRAMS: ("encoder",),
    Need.ONE_NETWORK: ("head", "stream"),
    Need.HELD_SHARE: ("val_fraction",),
    Need.NETWORK: ("epochs", "lr", "weight_decay", "dropout", "marginal_weight", "brier_weight", "batch_size"),
    Need.LIGHTNING: (
        *("patience", "monitor", "mixup", "label_smoothing", "layer_decay", "lr_interval"),
        *("optimizer", "lr_scheduler", "ckpt_path", "checkpoint_seconds"),
    ),
    Need.WORKERS: ("workers",),
    Need.MARGINALS: ("brier_weight",),
    Need.LAYERS: ("hidden", "members", "input_dropout"),
    Need.DENSE_LAYERS: ("input_noise",),
    Need.SPARSE_LAYERS: ("embedding_eps",),
    Need.PRETRAINED: ("pretrained", "backbone_options"),
    Need.FREEZABLE: ("freeze",),
    Need.BACKBONE_LEARNS: ("backbone_lr",),
    Need.TUNED_ALONE: ("lora_rank",),
    Need.IMAGES: ("image_size",),
    Need.CHANGING_IMAGES: ("augment",),
    Need.TOKENS: ("max_tokens", "prefix"),
    Need.TEXT_ENCODER: ("pooling",),
    Need.OWN_MODULE: ("width",),
    Need.OWN_ON_TEXTS: ("tokenizer",),
}

# Every route can keep to these: they say where a fit runs, set it a limit, or name what gets its results.
WITHOUT_LIGHTNING = (
    *("accelerator", "devices", "num_nodes", "strategy", "max_epochs", "deterministic", "fast_dev_run"),
    *("logger", "enable_progress_bar"),
)
IN_AN_UPDATE = " An update from new rows alone trains only the head, unless you give epochs to a network."


def unmet_need(option: str, met: Collection[Need]) -> Need | None:
    if option.startswith("trainer."):
        return None if Need.LIGHTNING in met else Need.LIGHTNING
    return next((need for need, options in _OPTIONS.items() if option in options and need not in met), None)


def refuse_unmet(options: Iterable[str], met: Collection[Need], only_head_learns: bool = False) -> None:
    for option in options:
        if need := unmet_need(option, met):
            why = IN_AN_UPDATE if only_head_learns and Need.LIGHTNING not in met else ""
            raise InputError(f"this fit cannot apply {option}, which needs {need.value}.{why}")


def applied(values: dict[str, Any], met: Collection[Need]) -> dict[str, Any]:
    """Without the options that the route has no use for, such as the presets for layers that it lacks."""
    return {name: value for name, value in values.items() if unmet_need(name, met) is None}


def options_of(run: Run) -> list[str]:
    """Those that were given and that only Lightning can apply. To switch something off needs no Lightning."""
    steering = {"optimizer": run.optimizer, "lr_scheduler": run.lr_scheduler, "ckpt_path": run.checkpoint}
    steering["checkpoint_seconds"] = run.checkpoint_seconds != CHECKPOINT_SECONDS
    steering |= {f"trainer.{name}": value for name, value in run.trainer.items() if name not in WITHOUT_LIGHTNING}
    return [name for name, value in steering.items() if value]
