"""Backbones and heads as JSON values, and back.

The tables are closed, so that opening a model never imports or calls something that the folder names.
"""

import pkgutil
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from .. import backbones
from ..backbones import hub
from ..errors import InputError
from ..given_scores import HEADS as OF_GIVEN_SCORES
from ..heads import HEADS, Head, HeadChoice
from ..hierarchy import Hierarchy
from ..model import HierarchicalClassifier
from .migrations import Description

BACKBONES: dict[str, Callable[..., nn.Module]] = {
    "linear": backbones.Linear,
    "mlp": backbones.MLP,
    "sparse": backbones.SparseMLP,
    "image": backbones.ImageEncoder,
    "transformer": backbones.TextEncoder,
    "auto_model": hub.fresh_auto_model,
    "composite": backbones.Composite,
}

# The parts of the automatic learner, which is imported only for a model that has one of them.
BACKBONES_ON_USE = {
    "scorers": "hirom_torch.scorers.backbone:Scorers",
    "scores": "hirom_torch.scorers.format_2:LabelScores",
    "composite_with_scores": "hirom_torch.scorers.format_2:CompositeWithScores",
    "tree": "hirom_torch.scorers.label_tree.head:TreeScores",
}
HEADS_ON_USE = {
    "shared": "hirom_torch.scorers.shared_head.head:SharedHead",
    "exclusive_shared": "hirom_torch.scorers.shared_head.head:ExclusiveSharedHead",
    "sigmoid_with_scores": "hirom_torch.scorers.format_2:SigmoidsWithScores",
    "softmax_with_scores": "hirom_torch.scorers.format_2:SoftmaxWithScores",
    "tree": "hirom_torch.scorers.label_tree.head:TreeHead",
    "exclusive_tree": "hirom_torch.scorers.format_2:ExclusiveTreeHead",
}
MODELS_ON_USE = {"scorers": "hirom_torch.scorers.model:ScorerModel"}


def model_class(backbone: Description) -> type[HierarchicalClassifier]:
    return _kind_named(backbone["type"], {}, MODELS_ON_USE) or HierarchicalClassifier


def describe_head(head: Head) -> Description:
    name = _name_of(head, OF_GIVEN_SCORES | HEADS, HEADS_ON_USE)
    return {"type": name or type(head).__qualname__, "config": head.config}


def head_maker(saved: Description, given: HeadChoice | None) -> HeadChoice:
    if isinstance(given, Head | str):
        return given

    kind = given or _kind_named(saved["type"], OF_GIVEN_SCORES | HEADS, HEADS_ON_USE)
    if kind is None:
        raise InputError(f"its head is your own {saved['type']}: call hr.load(folder, head=...) with its class")
    return partial(kind, **saved["config"])


def describe_backbone(backbone: Any) -> Description:
    name = _name_of(backbone, BACKBONES, BACKBONES_ON_USE)
    if name is None:
        config = hub.describe_auto_model(backbone)
        own = {"type": "custom", "class": type(backbone).__qualname__}
        return {"type": "auto_model", "config": config} if config else own

    described = {"type": name, "config": backbone.config}
    if isinstance(backbone, backbones.MultiView):
        parts = {role: getattr(backbone, role, None) for role in ("encoder", "network")}
        described["parts"] = {role: describe_backbone(part) for role, part in parts.items() if part}
    if name == "scorers":
        described["scorers"] = {key: scorer.config for key, scorer in backbone.scorers.items()}
    if name == "composite_with_scores":
        described["scores"] = [describe_backbone(part) for part in backbone.scores]
    return described


def rebuild_backbone(saved: Description, hierarchy: Hierarchy) -> nn.Module:
    """With fresh weights. Nothing is downloaded."""
    if saved["type"] == "custom":
        raise InputError(
            f"its backbone is your own {saved['class']}: name a function that builds one, as --backbone "
            "my_package.make_model, or call hr.load(folder, backbone=...)"
        )
    kind = _kind_named(saved["type"], BACKBONES, BACKBONES_ON_USE)
    if kind is None:
        raise InputError(f"its backbone is of the unknown type {saved['type']!r}")

    config = saved["config"] | {role: rebuild_backbone(own, hierarchy) for role, own in saved.get("parts", {}).items()}
    if saved["type"] == "scorers":
        return kind.of_saved(hierarchy, saved["scorers"], **config)
    if saved["type"] == "composite_with_scores":
        return kind([rebuild_backbone(part, hierarchy) for part in saved["scores"]], **config)

    config.pop("pretrained", None)  # which an edited folder could set, to have weights downloaded
    lora_rank = config.pop("lora_rank", None)
    backbone = kind(**config)
    if lora_rank:
        hub.add_lora(backbone, lora_rank)
    return backbone


def _kind_named(name: str, table: dict[str, Any], on_use: dict[str, str]) -> Any:
    return table.get(name) or (pkgutil.resolve_name(on_use[name]) if name in on_use else None)


def _name_of(part: nn.Module, table: dict[str, Any], on_use: dict[str, str]) -> str | None:
    kind = type(part)
    names = {own: name for name, own in (*on_use.items(), *table.items())}
    return names.get(kind) or names.get(f"{kind.__module__}:{kind.__qualname__}")
