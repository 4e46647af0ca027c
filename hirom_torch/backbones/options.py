"""`backbone_options`. A model folder keeps them, so they are plain values that name no code and no file."""

import inspect
import json
from collections.abc import Mapping
from typing import Any

from torch import nn

from ..errors import InputError, suggest

Options = dict[str, Any]

# In a Hugging Face config, these could make transformers import or fetch code.
RISKY = ("auto_map", "implementation", "custom_", "quantization", "name_or_path", "kernel_config")
OF_LOADING = ("pretrained", "checkpoint", "cache", "weights", "trust_remote_code", "transformers_", "gguf")
SET_BY_US = ("num_classes", "features_only", "model_type", "architectures", "dtype")


def checked(options: Options | None) -> Options:
    """As they will come back from a model folder."""
    try:
        plain = json.loads(json.dumps({**(options or {})}, allow_nan=False))
    except (TypeError, ValueError):
        raise InputError(f"backbone_options must map names to numbers, texts and lists; found {options!r}") from None

    for key, value in plain.items():
        if key.startswith(OF_LOADING) or any(word in key for word in RISKY):
            raise InputError(f"backbone_options cannot have {key}: a model folder must not name code or files to load")
        if key in SET_BY_US:
            raise InputError(f"backbone_options cannot have {key}, which follows from the backbone and the labels")
        if isinstance(value, dict):
            checked(value)
    return plain


def check_taken(network: nn.Module, options: Options) -> None:
    """Some of timm's and torchvision's networks accept any argument, and pass over those that they do not know."""
    if inspect.getfullargspec(type(network).__init__).varkw:
        known = {name for kind in type(network).__mro__ for name in inspect.signature(kind.__init__).parameters}  # type: ignore[misc]
        _require_known(options, known - {"self", "args", "kwargs"}, type(network).__name__)


def change_config(config: Any, options: Options) -> None:
    """Of a Hugging Face model. A dictionary changes a part, such as `vision_config`."""
    _require_known(options, {*config.to_dict(), *config.attribute_map}, type(config).__name__)
    for key, value in options.items():
        if isinstance(value, Mapping) and hasattr(part := getattr(config, key), "to_dict"):
            change_config(part, dict(value))
        else:
            setattr(config, key, value)


def _require_known(options: Options, known: set[str], owner: str) -> None:
    for key in options.keys() - known:
        raise InputError(f"backbone_options has {key}, which {owner} does not take{suggest(key, known)}")
