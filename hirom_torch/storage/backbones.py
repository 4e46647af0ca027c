"""A backbone as JSON values, and back."""

from collections.abc import Callable
from typing import Any

from torch import nn

from .. import backbones
from ..backbones import hub
from ..backbones.lora import add_lora
from ..errors import InputError
from ..hierarchy import Hierarchy
from ..scorers import SCORERS, Scorers
from . import format_2

# A closed table, so that opening a model never imports or calls something that the folder names.
BACKBONES: dict[str, Callable[..., nn.Module]] = {
    "linear": backbones.Linear,
    "mlp": backbones.MLP,
    "sparse": backbones.SparseMLP,
    "image": backbones.ImageEncoder,
    "transformer": backbones.TextEncoder,
    "auto_model": hub.fresh_auto_model,
    **format_2.BACKBONES,
}


def describe_backbone(backbone: Any) -> dict[str, Any]:
    parts = {name: getattr(backbone, name, None) for name in ("encoder", "network")}
    if type(backbone) is Scorers:
        encoder = backbone.encoder and describe_backbone(backbone.encoder)
        scorers = {name: scorer.config for name, scorer in backbone.scorers.items()}
        return {"type": "scorers", "config": backbone.config, "encoder": encoder, "scorers": scorers}

    if type(backbone) in (backbones.Composite, format_2.CompositeWithScores):
        described = {name: describe_backbone(part) for name, part in parts.items() if part}
        scores = [describe_backbone(part) for part in getattr(backbone, "scores", ())]
        return {"type": "composite", "config": backbone.config, "parts": described, "scores": scores}

    for name, kind in BACKBONES.items():
        if type(backbone) is kind:
            return {"type": name, "config": backbone.config}
    if config := hub.describe_auto_model(backbone):
        return {"type": "auto_model", "config": config}
    return {"type": "custom", "class": type(backbone).__qualname__}


def rebuild_backbone(saved: dict[str, Any], hierarchy: Hierarchy) -> nn.Module:
    """With fresh weights. Nothing is downloaded."""
    if saved["type"] == "scorers":
        return _rebuild_scorers(saved, hierarchy)
    if saved["type"] == "composite":
        parts: dict[str, Any] = {name: rebuild_backbone(part, hierarchy) for name, part in saved["parts"].items()}
        if scores := [rebuild_backbone(part, hierarchy) for part in saved["scores"]]:
            return format_2.CompositeWithScores(scores, **parts, **saved["config"])
        return backbones.Composite(**parts, **saved["config"])

    if saved["type"] == "custom":
        raise InputError(
            f"its backbone is your own {saved['class']}: name a function that builds one, as --backbone "
            "my_package.make_model, or call hr.load(folder, backbone=...)"
        )
    if saved["type"] not in BACKBONES:
        raise InputError(f"its backbone is of the unknown type {saved['type']!r}")

    config = dict(saved["config"])
    lora_rank = config.pop("lora_rank", None)
    backbone = BACKBONES[saved["type"]](**config)
    if lora_rank:
        add_lora(backbone, lora_rank)
    return backbone


def _rebuild_scorers(saved: dict[str, Any], hierarchy: Hierarchy) -> Scorers:
    encoder = saved["encoder"] and rebuild_backbone(saved["encoder"], hierarchy)
    backbone = Scorers(hierarchy, encoder, **saved["config"])

    for name, config in saved["scorers"].items():
        if name not in SCORERS:
            raise InputError(f"it has your own scorer {name!r}: add that to hirom_torch.scorers.SCORERS")
        backbone.scorers[name] = SCORERS[name](backbone.nodes, **config)
    return backbone
