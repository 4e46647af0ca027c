"""A model as JSON values and tensors, and back."""

from collections.abc import Callable
from dataclasses import asdict, fields, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._util.devices import choose_device
from .._util.files import PathLike
from ..backbones import without_peft
from ..backbones.hub import with_lora_merged
from ..data.provenance import Provenance
from ..data.rows import Schema
from ..decoding.acceptance import Acceptance
from ..familiarity import Familiarity
from ..heads import HeadChoice
from ..hierarchy import Hierarchy
from ..inputs import FunctionPreprocessor, describe_preprocessor, rebuild_preprocessor
from ..inputs.pretrained import find_preparation
from ..model import HierarchicalClassifier
from .folder import opening, read, write
from .migrations import Description
from .parts import describe_backbone, describe_head, head_maker, model_class, rebuild_backbone

PREPROCESSOR = "preprocessor."
REHEARSAL = "rehearsal."


def save(model: HierarchicalClassifier, folder: PathLike) -> None:
    find_preparation(model)
    write(folder, *describe(with_lora_merged(model)))


def describe(model: HierarchicalClassifier) -> tuple[Description, dict[str, Tensor]]:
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
        "miss_cost": model.miss_cost_under("hirom"),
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
        "head": describe_head(model.head),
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
        model = model_class(saved["backbone"])(
            rebuild_backbone(saved["backbone"], hierarchy) if backbone is None or is_merged else backbone,
            hierarchy,
            saved["width"],
            miss_cost=saved["miss_cost"],
            preprocessor=saved["preprocessor"] and rebuild_preprocessor(saved["preprocessor"], arrays),
            unknown_below=saved["unknown_below"],
            head=head_maker(saved["head"], head),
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
