"""Hugging Face encoders of texts and sequences.

sentence-transformers reads its own models, and their parts become a `TextEncoder`, which a model folder can name.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from ..errors import InputError, require
from . import hub
from .batching import by_tokens, can_regroup
from .options import Options

POOLING_NAMES = {"lasttoken": "last", "mean_sqrt_len_tokens": "mean_sqrt_len"}


class Normalize(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.normalize(x, dim=1)


LAYERS = {kind.__name__: kind for kind in (nn.Linear, nn.LayerNorm, nn.Tanh, nn.ReLU, nn.GELU, nn.Identity, Normalize)}


class TextEncoder(nn.Module):
    """One vector from a transformer's token vectors. The input is (token ids, attention mask), or a tokenizer's
    dictionary.

    Args:
        architecture: Its Hugging Face config.
        network: The pretrained network. Without it the weights are fresh.
        pooling: One of `hub.POOLINGS`, or several with + between them, side by side.
        window: If given, a longer input is read in pieces of this many tokens, which are pooled together.
        layers: What follows the pooling, each as a name in `LAYERS` and its arguments.
        may_round: Whether it has a `quick_form` while it is frozen. Before format 5 it did not.
    """

    def __init__(
        self,
        architecture: dict[str, Any],
        network: Any = None,
        pooling: str = "mean",
        window: int | None = None,
        layers: Sequence[Sequence[Any]] = (),
        may_round: bool = True,
    ) -> None:
        super().__init__()
        if not set(pooling.split("+")) <= set(hub.POOLINGS):
            raise InputError(f"pooling must be one of {', '.join(hub.POOLINGS)}; found {pooling!r}")
        self.config: dict[str, Any] = {"architecture": hub.safe_architecture(architecture)}
        self.config |= {"pooling": pooling, "window": window, "layers": list(layers), "may_round": may_round}
        self.layers = nn.Sequential(*(LAYERS[name](*arguments) for name, *arguments in layers))

        network = hub.fresh_network(self.config["architecture"]) if network is None else network
        if network.config.is_encoder_decoder or {"encoder", "decoder"} <= dict(network.named_children()).keys():
            network = network.get_encoder()
        self.network = getattr(network, "text_model", network)
        if getattr(self.network, "pooler", None) is not None:
            self.network.pooler = None

        with torch.no_grad():
            self.out_features = self.eval()([torch.ones(1, 4, dtype=torch.int64)] * 2).shape[1]
        self.train()

    def forward(self, x: Any, may_pad: bool = True) -> Tensor:
        if not isinstance(x, Mapping) and isinstance(x[0], str):
            raise InputError("a text encoder takes tokens: in your loader, pass the texts through its tokenizer")

        if isinstance(x, Mapping):
            x = [x[name] for name in ("input_ids", "attention_mask", "token_type_ids") if x.get(name) is not None]
        return by_tokens(self._vectors, x, may_pad) if can_regroup(self, x[1]) else self._vectors(*x)

    def _vectors(self, ids: Tensor, mask: Tensor, types: Tensor | None = None) -> Tensor:
        if window := self.config["window"]:
            pieces = zip(ids.split(window, 1), mask.split(window, 1))
            tokens = torch.cat([self._window_tokens(*piece) for piece in pieces], dim=1)
        else:
            tokens = self._tokens(ids, mask, types)

        pooled = [hub.pooled(tokens, mask, pooling) for pooling in self.config["pooling"].split("+")]
        return self.layers(torch.cat(pooled, dim=1))

    def for_training(self) -> Self:
        """A head learns slowly from vectors of length 1, so it stops normalizing them."""
        if len(self.layers) and isinstance(self.layers[-1], Normalize):
            del self.layers[-1], self.config["layers"][-1]
        return self

    def _window_tokens(self, ids: Tensor, mask: Tensor) -> Tensor:
        """A row that has ended is skipped. On a device, where that would make the host wait, it attends to padding."""
        if not ids.is_cpu:
            return self._tokens(ids, torch.cat([torch.ones_like(mask[:, :1]), mask[:, 1:]], dim=1))

        rows = mask[:, 0].nonzero()[:, 0]
        tokens = self._tokens(ids[rows], mask[rows])
        return tokens.new_zeros(len(ids), *tokens.shape[1:]).index_copy(0, rows, tokens)

    def _tokens(self, ids: Tensor, mask: Tensor, types: Tensor | None = None) -> Tensor:
        output = self.network(
            input_ids=ids, attention_mask=mask, **({} if types is None else {"token_type_ids": types})
        )
        if "last_hidden_state" not in output:
            raise InputError(f"a {type(self.network).__name__} gives no token vectors, so it cannot be a backbone")
        return output["last_hidden_state"].to(next(self.network.parameters()).dtype)


class Pretrained(NamedTuple):
    """An encoder with what it was trained to read."""

    encoder: TextEncoder
    tokenizer: Any
    max_tokens: int | None = None
    prefix: str = ""


def is_sentence_model(name: str) -> bool:
    return hub.has_file(name, "modules.json")


def load_sentence_model(name: str, pooling: str | None, is_frozen: bool, changes: Options | None = None) -> Pretrained:
    """With another `pooling`, the layers after its own no longer fit, and are left off."""
    library = require("sentence_transformers", "text")
    if changes:
        hub.load_config(name, changes)  # which refuses what is no entry of the config

    arguments = {"model_kwargs": dict(hub.AS_SAVED), "config_kwargs": dict(changes or {})}
    with hub.quietly():
        model = library.SentenceTransformer(name, device="cpu", trust_remote_code=False, **arguments)
    transformer, *others = model.children()
    if [type(module).__name__ for module in (transformer, *others[:1])] != ["Transformer", "Pooling"]:
        raise InputError(f"{name!r} is not a transformer followed by a pooling, so it cannot be a backbone")

    layers = [] if pooling else [layer for module in others[1:] for layer in _layers_of(module, name)]
    architecture = json.loads(transformer.auto_model.config.to_json_string(use_diff=False))
    described = [[type(layer).__name__, *_arguments(layer)] for layer in layers]
    encoder = TextEncoder(architecture, transformer.auto_model, pooling or _pooling_of(others[0]), layers=described)
    encoder.layers.load_state_dict(nn.Sequential(*layers).state_dict())

    prefix = model.prompts.get(model.default_prompt_name) or ""
    if prefix and not others[0].include_prompt:
        raise InputError(f"{name!r} leaves its prompt out of its pooling, which a backbone cannot")
    return Pretrained(encoder if is_frozen else encoder.for_training(), model.tokenizer, model.max_seq_length, prefix)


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
