"""A fit end to end on the user's own DataModule or loaders, whose batches are already what the backbone takes."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from .. import backbones
from ..backbones.lora import add_lora, merge_lora
from ..batch import as_batch
from ..data.label_costs import read_label_costs
from ..data.provenance import Provenance
from ..errors import InputError
from ..hierarchy import Hierarchy
from ..inputs.pretrained import PRETRAINED_OPTIONS
from ..inputs.reading.training_rows import hierarchy_from
from ..model import HierarchicalClassifier
from ..recipe import Recipe, Run
from ..scorers.network import presets
from .calibration import calibrate_from, check_default_miss_cost, record_scores
from .choosing import device_of
from .new_model import take_settings

EPOCHS = 10  # the number of rows is not known beforehand


def fit_on_loaders(data: Any, hierarchy: Any, recipe: Recipe, run: Run, seed: int) -> HierarchicalClassifier:
    from ..training.own_data import OwnData  # Lightning is slow to import
    from ..training.running import run_trainer

    own = OwnData(data)
    own.require("val_dataloader", "to calibrate the model")
    labels = hierarchy_from(hierarchy or own.hierarchy, {})
    check_default_miss_cost(recipe.miss_cost, labels)

    model = _model_for(own, labels, recipe)
    take_settings(model, recipe, read_label_costs(recipe.label_costs, labels), seed)
    model.provenance = Provenance(seed)

    device = device_of(run)
    if recipe.lora_rank:
        add_lora(model.backbone, recipe.lora_rank)
    run_trainer(model, data, _filled(recipe, model.backbone), recipe, run, device)
    if recipe.lora_rank:
        merge_lora(model.backbone)

    scored = calibrate_from(model.to(device).eval(), own.batches("val"), recipe.calibrate)
    record_scores(model, scored.target, recipe, scored)
    return model.cpu()


def _model_for(own: Any, hierarchy: Hierarchy, recipe: Recipe) -> HierarchicalClassifier:
    options: dict[str, Any] = {"head": recipe.head, "exclusive": bool(recipe.exclusive), "width": recipe.width}
    backbone = recipe.backbone or "mlp"
    if recipe.lora_rank and (not isinstance(backbone, str) or backbone in ("mlp", "linear")):
        raise InputError("lora_rank needs a pretrained backbone by its name, as --model.backbone NAME")

    if isinstance(backbone, nn.Module):
        model = HierarchicalClassifier(backbone, hierarchy, **options)
    elif backbone in ("mlp", "linear"):
        model = HierarchicalClassifier(_small_network(own, hierarchy, recipe), hierarchy, **options)
    else:
        options |= {name: getattr(recipe, name) for name in PRETRAINED_OPTIONS if hasattr(recipe, name)}
        model = HierarchicalClassifier.from_pretrained(backbone, hierarchy, **options)

    if recipe.freeze:
        model.backbone.requires_grad_(False)
    return model


def _small_network(own: Any, hierarchy: Hierarchy, recipe: Recipe) -> nn.Module:
    x = as_batch(next(iter(own.batches("val"))), len(hierarchy)).inputs
    if not (isinstance(x, Tensor) and x.ndim == 2 and torch.is_floating_point(x)):
        raise InputError("these batches hold no plain features: name a backbone, or give a module of your own")
    if recipe.backbone == "linear":
        return backbones.Linear(x.shape[1])

    given = {name: getattr(recipe, name) for name in ("hidden", "members", "dropout", "input_dropout")}
    return backbones.MLP(x.shape[1], **{name: value for name, value in given.items() if value is not None})


def _filled(recipe: Recipe, backbone: nn.Module) -> Recipe:
    if isinstance(backbone, backbones.TextEncoder | backbones.ImageEncoder):
        return presets.for_fine_tuning(recipe.filled(epochs=EPOCHS, freeze=False), 1, 1)
    return presets.for_own_module(replace(recipe.filled(epochs=EPOCHS), backbone=backbone), 1, 1)
