"""What a checkpoint holds to rebuild its task: plain data, from which no code can run.

Storage knows every kind of input, and so is imported only when a checkpoint is written or opened.
"""

import json
from contextlib import suppress
from typing import Any

import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO
from torch import nn

from ..errors import InputError
from ..model import HierarchicalClassifier


def described(model: HierarchicalClassifier, options: dict[str, Any]) -> dict[str, Any]:
    from ..storage import FORMAT_VERSION, describe

    block: dict[str, Any] = {"options": options}
    with suppress(InputError, TypeError):  # it has parts that no description can hold
        description, tensors = describe(model)
        weights = model.state_dict()
        block["model"] = json.dumps({"format": FORMAT_VERSION, **description})
        block["arrays"] = {name: tensor for name, tensor in tensors.items() if name not in weights}
    return block


def read(source: Any, weights_only: bool | None) -> dict[str, Any]:
    if not hasattr(source, "seek"):
        return TorchCheckpointIO().load_checkpoint(source, weights_only=weights_only is not False)

    start = source.tell()
    checkpoint = torch.load(source, map_location="cpu", weights_only=weights_only is not False)
    source.seek(start)
    return checkpoint


def options_in(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """But for those that a subclass has saved in Lightning's way."""
    options = checkpoint.get("hirom", {}).get("options", {})
    return {name: value for name, value in options.items() if name not in checkpoint.get("hyper_parameters", {})}


def model_in(checkpoint: dict[str, Any], backbone: nn.Module | None) -> HierarchicalClassifier:
    from ..storage.description import build
    from ..storage.migrations import FORMAT_VERSION, migrate

    block = checkpoint.get("hirom", {})
    description = json.loads(block.get("model", "{}"))
    remedy = "build it again, and call load_from_checkpoint(path, model=...)"
    if description.get("format") not in range(2, FORMAT_VERSION + 1):
        raise InputError(f"this checkpoint does not describe its model: {remedy}")

    state = checkpoint["state_dict"].items()
    weights = {name.removeprefix("model."): tensor for name, tensor in state if name.startswith("model.")}
    tensors = weights | block["arrays"]
    description = migrate(description | {"format_version": description["format"]}, tensors)
    try:
        return build(description, tensors, backbone, None)
    except InputError:
        raise InputError(f"the model has a backbone or a head of your own: {remedy}, or give backbone=...") from None
