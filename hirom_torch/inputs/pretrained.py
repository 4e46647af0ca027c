"""The kind of input that a pretrained model reads, and its preparation, where there are no rows to show them."""

import math
import warnings
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import nn

from .._util.fetching import fetched
from ..backbones import TextEncoder, hub
from ..backbones.hub import add_lora
from ..backbones.image import TIMM_SOURCES
from ..data.rows import Schema, object_array
from ..errors import InputError, InputWarning
from ..heads import LinearHead
from ..heads.name_start import start_from_names
from ..hierarchy import Hierarchy
from ..hierarchy.label_text import has_meaningful_names
from ..model import HierarchicalClassifier
from ..recipe import Recipe
from . import KINDS
from .base import BackboneChoice, Fitted, Preprocessor
from .combined import CombinedPreprocessor
from .encoding import encode_once
from .label_text import LabelText, texts_of
from .tokens import TokenPreprocessor, tokens_for

PRETRAINED_OPTIONS = (
    "kind",
    "pretrained",
    "image_size",
    "augment",
    "max_tokens",
    "pooling",
    "prefix",
    "tokenizer",
    "backbone_options",
)
OTHER_TOKENS = (
    "tokens were added to the backbone, so its published tokenizer is not used. To predict from texts and to save "
    "yours, set model.preprocessor = tokenizer, or give it as prepare=tokenizer"
)


def pretrained_input(backbone: str | nn.Module, kind: str | None = None, **options: Any) -> tuple[Schema, Any]:
    """The schema and the `Fitted`."""
    kind = kind or input_kind(backbone)
    if kind not in ("text", "sequence", "image"):
        raise InputError(f"kind must be text, sequence or image; found {kind!r}")

    choice = BackboneChoice(backbone, Recipe(freeze=False, **options), torch.device("meta"))
    schema = Schema(kind, {} if kind == "image" else {kind: kind})
    fitted: Fitted = KINDS[kind].fit(object_array([]), schema, choice)
    return schema, fitted


def pretrained_model(kind: Any, name: str, hierarchy: Hierarchy, lora_rank: int | None, options: dict[str, Any]) -> Any:
    choices = {key: options.pop(key) for key in PRETRAINED_OPTIONS if key in options}
    schema, (preprocessor, encoder) = pretrained_input(name, **choices)
    model = kind(encoder, hierarchy, preprocessor=preprocessor, **options)
    model.schema = schema
    if choices.get("pretrained", True) and schema.kind != "sequence" and has_meaningful_names(hierarchy):
        _start_from_names(model, preprocessor, name, is_image=schema.kind == "image")

    if lora_rank:
        add_lora(encoder, lora_rank)
    return model.train()


def _start_from_names(model: HierarchicalClassifier, preprocessor: Preprocessor, source: str, is_image: bool) -> None:
    """As `fit` does. With no rows yet to set the scale, the names stand in for texts, and a gradient for photos."""
    head, encoder, cpu = model.head, model.backbone, torch.device("cpu")
    texts = texts_of(model.hierarchy, as_captions=is_image)[:1]
    label_text = LabelText(texts, CombinedPreprocessor(encoded=preprocessor), encoder, cpu, source)
    if not (label_text.has_embeddings and isinstance(head, LinearHead) and head.members == 1):
        return

    stand_ins = [Image.linear_gradient("L")] if is_image else [own[0] for own in texts[0][:: len(texts[0]) // 128 + 1]]
    embeddings = torch.from_numpy(encode_once(encoder, preprocessor, object_array(stand_ins), cpu))
    if is_image:  # it shows a photo's length, and nothing of their mean
        embeddings = torch.cat([embeddings, -embeddings])

    # Names may lie much closer together than the rows will.
    start_from_names(head, torch.from_numpy(label_text.embeddings[0]), embeddings, least_spread=1.0)


def find_preparation(model: HierarchicalClassifier) -> None:
    """For a Hugging Face model that was loaded by its name. Only when it is needed, since it may take a download."""
    module = model.backbone
    if hasattr(tokenizer := getattr(model.preprocessor, "function", model.preprocessor), "backend_tokenizer"):
        model.preprocessor = tokens_for(module, tokenizer)
        model.schema = model.schema or Schema("text", {"text": "text"})
    if isinstance(module, TextEncoder):
        _follow_vocabulary(model, module)

    name = getattr(module, "name_or_path", "") if hub.is_from_transformers(module) and not model.preprocessor else ""
    files = ("tokenizer_config.json", "tokenizer.json", "preprocessor_config.json", "processor_config.json")
    if not name or (Path(name).is_absolute() and not Path(name).is_dir()):
        return
    if not any(hub.has_file(name, file) for file in files):
        return

    kind = "image" if module.main_input_name == "pixel_values" else "text"
    published = hub.load_config(name)
    if kind == "text" and _tokens_in(module) > getattr(published, "vocab_size", math.inf):
        warnings.warn(OTHER_TOKENS, InputWarning, stacklevel=3)
    else:
        model.schema, (model.preprocessor, _) = pretrained_input(module, kind)


def _follow_vocabulary(model: HierarchicalClassifier, encoder: TextEncoder) -> None:
    """After `resize_token_embeddings`, the model must be saved with its new size, and never with its old tokenizer."""
    architecture = encoder.config["architecture"]
    before = architecture.get("vocab_size", math.inf)
    if _tokens_in(encoder.network) <= before:
        return

    architecture["vocab_size"] = _tokens_in(encoder.network)
    tokens = model.preprocessor
    if isinstance(tokens, TokenPreprocessor) and tokens.tokenizer.get_vocab_size() > before:
        tokens.tokenizer_json = tokens.tokenizer.to_str()
    elif isinstance(tokens, TokenPreprocessor):
        warnings.warn(OTHER_TOKENS, InputWarning, stacklevel=4)
        model.preprocessor = None


def _tokens_in(network: Any) -> int:
    return getattr(network.config, "vocab_size", 0)


def input_kind(name: Any) -> str:
    library = name.replace(":", "/").rpartition("/")[0]
    if library in ("timm", "torchvision") or name.partition(":")[0] in TIMM_SOURCES:
        return "image"

    import timm

    if timm.is_model(name) and not Path(name).is_dir():
        return "image"

    with hub.setting_up(repr(name)):
        config = hub.load_config(fetched(name))
    if hasattr(config, "vision_config") or hasattr(config, "num_channels"):
        return "image"
    return "sequence" if config.model_type.startswith("esm") else "text"
