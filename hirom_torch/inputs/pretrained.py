"""The kind of input that a pretrained model reads, and its preparation, where there are no rows to show them."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..backbones import hub
from ..backbones.hub import add_lora
from ..backbones.image import TIMM_SOURCES
from ..data.rows import Schema, object_array
from ..errors import InputError, require
from ..hierarchy import Hierarchy
from ..model import HierarchicalClassifier
from ..recipe import Recipe
from . import KINDS
from .base import BackboneChoice, Fitted

PRETRAINED_OPTIONS = ("kind", "pretrained", "image_size", "augment", "max_tokens", "pooling", "prefix", "tokenizer")


def pretrained_input(backbone: str | nn.Module, kind: str | None = None, **options: Any) -> tuple[Schema, Any]:
    """The schema and the `Fitted`."""
    kind = kind or _kind_of(backbone)
    if kind not in ("text", "sequence", "image"):
        raise InputError(f"kind must be text, sequence or image; found {kind!r}")

    choice = BackboneChoice(backbone, Recipe(freeze=False, **options), torch.device("meta"))
    schema = Schema(kind, {} if kind == "image" else {kind: kind})
    fitted: Fitted = KINDS[kind].fit(object_array([]), schema, choice)
    return schema, fitted


def pretrained_model(kind: Any, name: str, hierarchy: Hierarchy, lora_rank: int | None, options: dict[str, Any]) -> Any:
    choices = {key: options.pop(key) for key in PRETRAINED_OPTIONS if key in options}
    schema, (preprocessor, encoder) = pretrained_input(name, **choices)
    if lora_rank:
        add_lora(encoder, lora_rank)

    model = kind(encoder, hierarchy, preprocessor=preprocessor, **options)
    model.schema = schema
    return model.train()


def find_preparation(model: HierarchicalClassifier) -> None:
    """For a Hugging Face model that was loaded by its name. Only when it is needed, since it may take a download."""
    module = model.backbone
    name = getattr(module, "name_or_path", "") if hub.is_from_transformers(module) and not model.preprocessor else ""
    files = ("tokenizer_config.json", "tokenizer.json", "preprocessor_config.json", "processor_config.json")
    if not name or (Path(name).is_absolute() and not Path(name).is_dir()):
        return
    if not any(hub.has_file(name, file) for file in files):
        return

    kind = "image" if module.main_input_name == "pixel_values" else "text"
    model.schema, (model.preprocessor, _) = pretrained_input(module, kind)


def _kind_of(name: Any) -> str:
    library = name.replace(":", "/").rpartition("/")[0]
    if library in ("timm", "torchvision") or name.partition(":")[0] in TIMM_SOURCES:
        return "image"

    import timm

    if timm.is_model(name) and not Path(name).is_dir():
        return "image"

    with hub.setting_up(repr(name)):
        config = require("transformers", "text").AutoConfig.from_pretrained(name, trust_remote_code=False)
    if hasattr(config, "vision_config") or hasattr(config, "num_channels"):
        return "image"
    return "sequence" if config.model_type.startswith("esm") else "text"
