"""A model as JSON values and tensors, and back. Every part is rebuilt from a closed table of names."""

from collections.abc import Callable
from dataclasses import asdict, fields, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .. import backbones
from .._util.devices import choose_device
from .._util.files import PathLike
from ..backbones import hub, without_peft
from ..backbones.hub import add_lora, with_lora_merged
from ..data.provenance import Provenance
from ..data.rows import Schema
from ..decoding.acceptance import Acceptance
from ..errors import InputError
from ..familiarity import Familiarity
from ..given_scores import HEADS as OF_GIVEN_SCORES
from ..heads import HEADS, Head, HeadChoice
from ..hierarchy import Hierarchy
from ..inputs import FunctionPreprocessor, describe_preprocessor, rebuild_preprocessor
from ..inputs.pretrained import find_preparation
from ..model import HierarchicalClassifier
from ..scorers import SCORERS, Scorers, format_2
from ..scorers.shared_head.head import HEADS as OF_SCORERS
from .folder import opening, read, write
from .migrations import Description

PREPROCESSOR = "preprocessor."
REHEARSAL = "rehearsal."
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


def save(model: HierarchicalClassifier, folder: PathLike) -> None:
    find_preparation(model)
    write(folder, *describe(with_lora_merged(model)))


def describe(model: Any) -> tuple[Description, dict[str, Tensor]]:
    tensors = dict(model.state_dict())
    preprocessor = None
    if model.preprocessor:
        preprocessor, arrays = describe_preprocessor(model.preprocessor)
        tensors |= {PREPROCESSOR + name: torch.tensor(array) for name, array in arrays.items()}

    if model.rehearsal is not None:
        tensors[f"{REHEARSAL}centres"] = torch.from_numpy(model.rehearsal)
    provenance = _split_arrays("provenance", model.provenance, tensors)
    familiarity = model.familiarity and _split_arrays("familiarity", model.familiarity, tensors)

    description = {
        "miss_cost": model.miss_cost,
        "miss_costs": model.miss_costs,
        "label_miss_costs": model.label_miss_costs,
        "rule": model.rule,
        "acceptance": model.acceptance and asdict(model.acceptance),
        "unknown_below": model.unknown_below,
        "width": model.width,
        "members": model.head.members,
        "settings": model.settings,
        "provenance": provenance,
        "familiarity": familiarity,
        "backbone": describe_backbone(model.backbone),
        "head": _describe_head(model.head),
        "schema": model.schema and asdict(model.schema),
        "preprocessor": preprocessor,
        "hierarchy": model.hierarchy.to_dict(),
    }
    return description, tensors


def load(
    folder: PathLike,
    backbone: nn.Module | None = None,
    device: str = "cpu",
    *,
    head: HeadChoice | None = None,
    prepare: Callable[[list[Any]], Any] | None = None,
) -> HierarchicalClassifier:
    """Open a model folder. No code from it is run, and nothing is downloaded.

    Args:
        folder: What `model.save` or `hirom fit` wrote, in this release or an earlier one.
        backbone: For a model with a backbone of your own, a fresh instance of it.
        device: Such as `cpu`, `cuda` or `auto`.
        head: For a head that is not in `hirom_torch.heads.HEADS`, its class.
        prepare: For a model that had a function of your own to prepare its inputs, that function.

    Returns:
        The model, ready to predict.

    >>> model.save("shop")
    >>> hr.load("shop").predict(["wood saw"])
    [['Tools > Saws']]
    """
    saved, tensors = read(folder)
    with opening(folder):
        model = build(saved, tensors, backbone, head)

    if isinstance(model.preprocessor, FunctionPreprocessor) or prepare:
        own = model.preprocessor if isinstance(model.preprocessor, FunctionPreprocessor) else FunctionPreprocessor()
        model.preprocessor = replace(own, function=prepare or getattr(backbone, "prepare", None))
    return model.to(choose_device(device)).eval()


def build(
    saved: Description,
    tensors: dict[str, Tensor],
    backbone: nn.Module | None,
    head: HeadChoice | None,
) -> HierarchicalClassifier:
    # Fresh weights are drawn before the saved ones replace them, which must not move the caller's seed.
    with torch.random.fork_rng(devices=[]):
        arrays = _take_arrays(PREPROCESSOR, tensors)
        provenance = saved["provenance"] | _take_arrays("provenance.", tensors)
        familiarity = saved.get("familiarity") and saved["familiarity"] | _take_arrays("familiarity.", tensors)
        rehearsal = _take_arrays(REHEARSAL, tensors)

        hierarchy = Hierarchy(**saved["hierarchy"])
        is_merged = saved["backbone"]["type"] == "auto_model" and without_peft(backbone) is not backbone
        model = HierarchicalClassifier(
            rebuild_backbone(saved["backbone"], hierarchy) if backbone is None or is_merged else backbone,
            hierarchy,
            saved["width"],
            miss_cost=saved["miss_cost"],
            preprocessor=saved["preprocessor"] and rebuild_preprocessor(saved["preprocessor"], arrays),
            unknown_below=saved["unknown_below"],
            head=_head_maker(saved["head"], head),
            members=saved["members"],
        )
        model.load_state_dict(tensors)

        model.miss_costs = saved["miss_costs"]
        model.label_miss_costs = saved.get("label_miss_costs", {})
        model.rule = saved["rule"]
        model.acceptance = saved.get("acceptance") and Acceptance(**saved["acceptance"])
        model.settings = saved["settings"]
        model.provenance = Provenance(**provenance | {"fitted_on": tuple(provenance["fitted_on"])})
        model.familiarity = familiarity and Familiarity(**familiarity)
        model.rehearsal = rehearsal.get("centres")
        model.schema = Schema.from_dict(saved["schema"])

    return model


def _split_arrays(name: str, values: Any, tensors: dict[str, Tensor]) -> dict[str, Any]:
    """A dataclass's JSON values. Its arrays join the tensors."""
    found = {field.name: getattr(values, field.name) for field in fields(values)}
    arrays = {key: value for key, value in found.items() if isinstance(value, np.ndarray)}
    tensors |= {f"{name}.{key}": torch.tensor(array) for key, array in arrays.items()}
    return {key: value for key, value in found.items() if key not in arrays}


def _take_arrays(prefix: str, tensors: dict[str, Tensor]) -> dict[str, np.ndarray]:
    names = [name for name in tensors if name.startswith(prefix)]
    return {name.removeprefix(prefix): tensors.pop(name).numpy() for name in names}


def _heads() -> dict[str, type[Head]]:
    """Also those that come with their own backbone, and so are no choice for users."""
    return OF_SCORERS | OF_GIVEN_SCORES | format_2.HEADS | HEADS


def _describe_head(head: Head) -> dict[str, Any]:
    names = {kind: name for name, kind in _heads().items()}
    return {"type": names.get(type(head), type(head).__qualname__), "config": head.config}


def _head_maker(saved: dict[str, Any], given: HeadChoice | None) -> HeadChoice:
    if isinstance(given, Head | str):
        return given
    if given is None and saved["type"] not in _heads():
        raise InputError(f"its head is your own {saved['type']}: call hr.load(folder, head=...) with its class")

    return partial(given or _heads()[saved["type"]], **saved["config"])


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
