"""LoRA (Hu et al., 2021) through peft: an encoder learns only a low-rank change to each of its layers."""

import copy
from typing import Any

from torch import nn

from ..errors import require


def add_lora(encoder: Any, rank: int) -> None:
    """Its `config` says so, by which a checkpoint rebuilds it."""
    peft = require("peft", "text")
    parts = list(encoder.network.named_modules())
    linear = [name for name, part in parts if type(part) is nn.Linear or type(part).__name__ == "Conv1D"]
    convolutions = [name for name, part in parts if type(part) is nn.Conv2d and part.groups == 1]

    settings = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=linear or convolutions)
    peft.inject_adapter_in_model(settings, encoder.network)
    encoder.config["lora_rank"] = rank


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
