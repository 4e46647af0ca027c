"""Backbones that a model folder can name. Each has `out_features`, and a `config` that rebuilds it."""

from numbers import Integral
from typing import Any

from torch import nn

from ..errors import InputError
from .composite import Composite, MultiView, Views
from .hub import bare_features, is_from_transformers, without_peft
from .image import ImageEncoder
from .mlp import MLP, Linear, SparseMLP, members_of
from .text import TextEncoder

__all__ = [
    "MLP",
    "Composite",
    "ImageEncoder",
    "Linear",
    "MultiView",
    "SparseMLP",
    "TextEncoder",
    "Views",
    "bare_features",
    "is_from_transformers",
    "members_of",
    "output_width",
]


def output_width(backbone: nn.Module) -> int:
    inner = without_peft(backbone)
    if is_from_transformers(inner) and inner.base_model is inner:
        config: Any = inner.config
        return getattr(config, "hidden_size", None) or config.hidden_sizes[-1]

    for module in [backbone, *reversed(list(backbone.modules()))]:
        for name in ("out_features", "output_dim", "out_channels", "embedding_dim"):
            if isinstance(width := getattr(module, name, None), Integral):
                return int(width)

    raise InputError(f"cannot tell the output width of {type(backbone).__name__}: pass width=...")
