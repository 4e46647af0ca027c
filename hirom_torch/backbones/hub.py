"""Hugging Face networks: loading and rebuilding one, pooling what it returns, and LoRA's adapters."""

import copy
import json
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError, require, some
from .options import RISKY, Options, change_config, checked

POOLINGS = ("mean", "cls", "last", "max", "weightedmean", "mean_sqrt_len")

# On a GPU, transformers would fetch kernels from the hub, which are code, and which a saved model goes without.
AS_SAVED = {"dtype": "float32", "use_kernels": False}
_UNUSED = ("pooler", "decoder", "contact_head", "mask_token")


@contextmanager
def setting_up(name: str) -> Iterator[None]:
    """The hub's client, the network and the model each raise their own kinds of error."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"cannot load the backbone {name}: {error}".strip().splitlines()[0]) from None


def load_config(name: str, changes: Options | None = None) -> Any:
    with quietly():
        config = require("transformers", "text").AutoConfig.from_pretrained(name, trust_remote_code=False)
    change_config(config, checked(changes))
    return config


def load_network(
    name: str, pretrained: bool, changes: Options | None = None
) -> tuple[dict[str, Any], nn.Module | None]:
    """Its architecture, and with `pretrained` the network itself."""
    transformers = require("transformers", "text")
    with quietly():
        config = load_config(name, changes)
        architecture = json.loads(config.to_json_string(use_diff=False))
        if not pretrained:
            return architecture, None

        options = {"config": config, "trust_remote_code": False, "output_loading_info": True, **AS_SAVED}
        network, report = transformers.AutoModel.from_pretrained(name, **options)

    if missing := sorted(key for key in report["missing_keys"] if not any(part in key for part in _UNUSED)):
        raise InputError(f"{name!r} lacks weights of a {type(network).__name__}, such as {some(missing, most=1)}")
    return architecture, network


@contextmanager
def quietly() -> Iterator[None]:
    """transformers would list the heads that we leave off on purpose, object to settings that only generation uses,
    and draw a bar for reading a file. The bar of a download stays."""
    from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

    logging = require("transformers", "text").logging
    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    restore_downloads = disable_progress_bars if are_progress_bars_disabled() else enable_progress_bars

    def show_bars(are_shown: bool) -> None:
        with warnings.catch_warnings(action="ignore"):  # that the environment has a say in the hub's
            (logging.enable_progress_bar if are_shown else logging.disable_progress_bar)()
            restore_downloads()

    logging.set_verbosity_error()
    show_bars(False)
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        show_bars(has_bars)


def has_file(name: str, file: str) -> bool:
    """Of a model's folder or repository. Offline, a file that the cache knows nothing of is an error."""
    if Path(name).is_dir():
        return Path(name, file).exists()

    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    if (cached := try_to_load_from_cache(name, file)) is not None:
        return isinstance(cached, str)
    try:
        return bool(hf_hub_download(name, file))
    except errors.RemoteEntryNotFoundError:
        return False
    except errors.LocalEntryNotFoundError as error:
        if getattr(getattr(error.__cause__, "response", None), "status_code", None) == 404:  # as a mirror may answer
            return False
        raise InputError(f"the cache lacks {file} of {name!r}, and the hub cannot be reached; go online once") from None


def safe_architecture(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    if config.get("backbone") or str(config.get("model_type")).startswith("timm"):
        raise InputError("it is built around another model, which it would fetch; name that one, as timm/NAME")
    return {key: safe_architecture(value) for key, value in config.items() if not any(word in key for word in RISKY)}


def fresh_network(architecture: dict[str, Any]) -> nn.Module:
    transformers = require("transformers", "text")
    with quietly():
        config = transformers.AutoConfig.for_model(**architecture)
        return transformers.AutoModel.from_config(config, trust_remote_code=False, dtype=torch.float32)


def without_peft(module: Any) -> Any:
    return module.get_base_model() if hasattr(type(module), "get_base_model") else module


def is_from_transformers(module: nn.Module) -> bool:
    return hasattr(type(without_peft(module)), "main_input_name")


def describe_auto_model(network: Any) -> dict[str, Any] | None:
    """What `fresh_auto_model` takes, if that would give this very class."""
    if not is_from_transformers(network) or network is not without_peft(network):
        return None

    mapping = require("transformers", "text").MODEL_MAPPING
    if type(network.config) not in mapping or mapping[type(network.config)] is not type(network):
        return None

    architecture = safe_architecture(json.loads(network.config.to_json_string(use_diff=False)))
    return {"architecture": architecture, "lacks_pooler": getattr(network, "pooler", True) is None}


def fresh_auto_model(architecture: dict[str, Any], lacks_pooler: bool) -> nn.Module:
    network: Any = fresh_network(safe_architecture(architecture))
    if lacks_pooler:
        network.pooler = None
    return network


def bare_features(network: nn.Module, x: Any) -> Tensor:
    """From an `AutoModel` that a user hands over as it is, for a tensor, a tuple or its tokenizer's dictionary."""
    if isinstance(x, tuple | list):
        x = dict(zip(("input_ids", "attention_mask"), x))

    output = network(**x) if isinstance(x, Mapping) else network(**{str(network.main_input_name): x})
    if "last_hidden_state" not in output:
        return output[0]

    states = output["last_hidden_state"]
    if states.ndim == 4:
        return states.mean((2, 3))
    mask = x.get("attention_mask") if isinstance(x, Mapping) else None
    return states.mean(1) if mask is None else pooled(states, mask, "mean")


def pooled(tokens: Tensor, mask: Tensor, pooling: str) -> Tensor:
    """One vector a row, from (rows, tokens, width) and a mask that is 1 at the tokens that are no padding."""
    if pooling == "cls":
        return tokens[:, 0]
    if pooling == "max":
        return tokens.masked_fill(mask[..., None] == 0, -torch.inf).amax(1)

    weights = mask
    if pooling == "last":
        weights = mask * (mask.cumsum(1) == mask.sum(1, keepdim=True))
    elif pooling == "weightedmean":
        weights = mask * mask.cumsum(1)

    total = weights.sum(1, keepdim=True)
    return (tokens * weights[..., None]).sum(1) / (total.sqrt() if pooling == "mean_sqrt_len" else total)


def add_lora(encoder: Any, rank: int) -> None:
    """Its `config` says so, by which a checkpoint rebuilds it."""
    peft = require("peft", "text")
    from .adapters import IN_PLACE_OF

    parts = list(encoder.network.named_modules())
    linear = [name for name, part in parts if type(part) is nn.Linear or type(part).__name__ == "Conv1D"]
    convolutions = [name for name, part in parts if type(part) is nn.Conv2d and part.groups == 1]
    unused = {name for name, part in parts if not any(weight.requires_grad for weight in part.parameters())}

    settings = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=linear or convolutions)
    peft.inject_adapter_in_model(settings, encoder.network)
    encoder.config["lora_rank"] = rank

    for name in linear or convolutions:
        layer = encoder.network.get_submodule(name)
        layer.__class__ = IN_PLACE_OF.get(type(layer), type(layer))
        if name in unused and "" not in unused:  # no input reaches it, and DDP would wait for its gradient
            layer.requires_grad_(False)


@contextmanager
def adapted(encoder: Any, lora_rank: int | None) -> Iterator[None]:
    """With LoRA's adapters for a while, if there is a rank."""
    if lora_rank:
        add_lora(encoder, lora_rank)
    yield
    if lora_rank:
        merge_lora(encoder)


def with_lora_merged(model: Any) -> Any:
    """A copy that needs no peft, if the model has adapters: ours, or those of a PeftModel as its backbone."""
    is_peft = hasattr(type(model.backbone), "get_base_model")
    if not (is_peft or _adapted(model)):
        return model

    merged = copy.deepcopy(model)
    if is_peft:
        merged.backbone = merged.backbone.merge_and_unload()
    for encoder in _adapted(merged):
        merge_lora(encoder)
    return merged


def _adapted(model: nn.Module) -> list[nn.Module]:
    return [
        part
        for part in model.modules()
        if isinstance(config := vars(part).get("config"), dict) and "lora_rank" in config
    ]


def merge_lora(encoder: Any) -> None:
    """Add the changes to the weights, which leaves a plain encoder."""
    for name, part in list(encoder.network.named_modules()):
        if hasattr(part, "lora_A"):
            part.merge()
            encoder.network.set_submodule(name, part.get_base_layer())

    del encoder.config["lora_rank"]
    encoder.requires_grad_(True)
