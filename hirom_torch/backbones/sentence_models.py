"""Models of sentence-transformers. Its own loader reads them, and their parts become a `TextEncoder`, which a model
folder can rebuild without that library."""

import json
from typing import Any, NamedTuple

from torch import nn

from ..errors import InputError, require
from . import hub
from .text import LAYERS, Normalize, TextEncoder

POOLING_NAMES = {"lasttoken": "last", "mean_sqrt_len_tokens": "mean_sqrt_len"}


class Pretrained(NamedTuple):
    """An encoder with what it was trained to read."""

    encoder: TextEncoder
    tokenizer: Any
    max_tokens: int | None = None
    prefix: str = ""


def is_sentence_model(name: str) -> bool:
    return hub.has_file(name, "modules.json")


def load_sentence_model(name: str, pooling: str | None, is_frozen: bool) -> Pretrained:
    """With another `pooling`, the layers after its own no longer fit, and are left off."""
    library = require("sentence_transformers", "text")
    model = library.SentenceTransformer(name, device="cpu", trust_remote_code=False, model_kwargs={"dtype": "float32"})
    transformer, *others = model.children()
    if [type(module).__name__ for module in (transformer, *others[:1])] != ["Transformer", "Pooling"]:
        raise InputError(f"{name!r} is not a transformer followed by a pooling, so it cannot be a backbone")

    layers = [] if pooling else [layer for module in others[1:] for layer in _layers_of(module, name)]
    if not is_frozen and layers and isinstance(layers[-1], Normalize):  # a head learns slowly from vectors of length 1
        layers.pop()

    architecture = json.loads(transformer.auto_model.config.to_json_string(use_diff=False))
    described = [[type(layer).__name__, *_arguments(layer)] for layer in layers]
    encoder = TextEncoder(architecture, transformer.auto_model, pooling or _pooling_of(others[0]), layers=described)
    encoder.layers.load_state_dict(nn.Sequential(*layers).state_dict())

    prefix = model.prompts.get(model.default_prompt_name) or ""
    if prefix and not others[0].include_prompt:
        raise InputError(f"{name!r} leaves its prompt out of its pooling, which a backbone cannot")
    return Pretrained(encoder, model.tokenizer, model.max_seq_length, prefix)


def _pooling_of(module: Any) -> str:
    modes = [module.pooling_mode] if isinstance(module.pooling_mode, str) else module.pooling_mode
    return "+".join(POOLING_NAMES.get(mode, mode) for mode in modes)


def _layers_of(module: Any, name: str) -> list[nn.Module]:
    kind = type(module).__name__
    if kind == "Dense" and type(module.activation_function).__name__ in LAYERS and not vars(module).get("use_residual"):
        return [module.linear, module.activation_function]
    if kind == "LayerNorm":
        return [module.norm]
    if kind == "Normalize":
        return [Normalize()]
    if kind == "Dropout":
        return []
    raise InputError(f"{name!r} has a {kind} module that a model folder cannot hold")


def _arguments(layer: nn.Module) -> list[Any]:
    if isinstance(layer, nn.Linear):
        return [layer.in_features, layer.out_features, layer.bias is not None]
    return [layer.normalized_shape[0]] if isinstance(layer, nn.LayerNorm) else []
