"""Each weight's learning rate, in our optimizer or the user's, and in a run that goes on from a checkpoint."""

import copy
import inspect
import json
import re
import warnings
from collections.abc import Callable, Iterable
from itertools import groupby
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ..backbones import Composite, ImageEncoder, TextEncoder
from ..errors import InputError
from ..heads.objective import parameter_groups

Group = dict[str, Any]
USUAL_EPS = 1e-8
OPTION_OF = {"lr": "lr", "weight_decay": "weight_decay", "eps": "embedding_eps"}  # by a group's key
_OF_THE_DEVICE = ("params", "fused", "foreach")
_NUMBERED_BLOCK = re.compile(r"(.*?[._])?\d+\.")


def encoder_in(backbone: nn.Module) -> nn.Module:
    """The part that `backbone_lr` and `layer_decay` are about."""
    return backbone.encoder if isinstance(backbone, Composite) and backbone.encoder else backbone


def depths_in(encoder: nn.Module) -> dict[nn.Parameter, int]:
    """How many layers lie above each weight: by timm's own grouping, or else by the numbered blocks in its name."""
    network = encoder.network if isinstance(encoder, ImageEncoder | TextEncoder) else encoder
    weights = dict(network.named_parameters())
    if matcher := getattr(network, "group_matcher", None):
        from timm.models import group_parameters

        layers = group_parameters(network, matcher(coarse=False), reverse=True)
    else:
        blocks = groupby(weights, lambda name: (found := _NUMBERED_BLOCK.match(name)) and found[0])
        layers = {name: layer for layer, (_, names) in enumerate(blocks) for name in names}

    top = max(layers.values(), default=0)
    depths = {weight: top - layers[name] for name, weight in weights.items()}
    if len({depth for weight, depth in depths.items() if weight.requires_grad}) < 2:
        raise InputError("layer_decay needs a backbone with several layers that learn; this one is frozen, or has one")
    return depths


def groups_of(
    task: nn.Module,
    encoder: nn.Module,
    lr: float | None,
    backbone_lr: float | None,
    layer_decay: float | None,
    weight_decay: float | None,
    embedding_eps: float,
) -> list[Group]:
    """The encoder's groups, and then the others. What is None is left to the optimizer. See `make_optimizer`."""
    depths = dict.fromkeys(encoder.parameters(), 0) if backbone_lr is not None else {}
    depths |= depths_in(encoder) if layer_decay else {}

    by_depth: dict[int, list[tuple[str, nn.Parameter]]] = {}
    for name, weight in task.named_parameters():
        by_depth.setdefault(depths.get(weight, -1), []).append((name, weight))

    groups = []
    for depth in sorted(by_depth, reverse=True):
        rate = lr if depth < 0 or backbone_lr is None else backbone_lr
        for group in parameter_groups(by_depth[depth], rate, weight_decay or 0.0, embedding_eps):
            is_unsaid = {"lr": rate is None, "weight_decay": weight_decay is None, "eps": group["eps"] == USUAL_EPS}
            said = {key: value for key, value in group.items() if not is_unsaid.get(key)}
            groups.append(said | {"share": (layer_decay or 1) ** max(depth, 0)})
    return groups


def make_optimizer(make: Callable[[Iterable[Any]], Optimizer], groups: list[Group], lr: float | None) -> Optimizer:
    """Each group learns at its `share` of its rate. A setting that the optimizer lacks or contradicts is refused."""
    shares = [group.pop("share") for group in groups]
    said = {key: max(group.get(key, 0) for group in groups) for key in OPTION_OF if any(key in own for own in groups)}
    optimizer = make(groups if said or len(groups) > 1 else groups[0]["params"])

    kind = type(optimizer)
    usual = {name: parameter.default for name, parameter in inspect.signature(kind).parameters.items()}
    for key, value in said.items():
        if key not in optimizer.defaults:
            raise InputError(f"{kind.__name__} has no {key}, so it cannot apply {OPTION_OF[key]}")

        ours, theirs = lr if key == "lr" else value, optimizer.defaults[key]
        if key != "eps" and ours is not None and theirs not in (ours, usual.get(key, theirs)):
            raise InputError(f"{key} is given twice, as {ours:g} and to the optimizer as {theirs:g}; give one of them")

    for group, share in zip(optimizer.param_groups, shares):
        group["lr"] = group["lr"] * share
    return optimizer


def make_scheduler(make: Callable[[Optimizer], LRScheduler], optimizer: Optimizer) -> LRScheduler:
    """One that sets a rate of its own, as OneCycleLR does, sets the head's. The other groups keep their share of it."""
    groups = optimizer.param_groups
    rates = [group["lr"] for group in groups]
    scheduler = make(optimizer)
    if len({group.get("initial_lr", group["lr"]) for group in groups}) > 1 or len(set(rates)) == 1:
        return scheduler

    shares = [rate / rates[-1] for rate in rates]
    for group, share in zip(groups, shares):
        group.update({key: share * group[key] for key in ("lr", "initial_lr", "max_lr", "min_lr") if key in group})
    for name in vars(scheduler).keys() & {"base_lrs", "max_lrs", "_last_lr"}:
        setattr(scheduler, name, [share * rate for share, rate in zip(shares, getattr(scheduler, name))])
    return scheduler


class Beginning:
    """An optimizer and its schedule as a run's options make them, before a checkpoint puts its own settings there."""

    def __init__(self, optimizer: Optimizer, scheduler: LRScheduler | None, interval: str) -> None:
        groups = optimizer.param_groups
        self.groups = [{key: value for key, value in own.items() if key not in _OF_THE_DEVICE} for own in groups]
        self.schedule = copy.deepcopy(scheduler.state_dict()) if scheduler else {}
        layout = {
            "optimizer": type(optimizer).__name__,
            "lr_scheduler": type(scheduler).__name__,
            "lr_interval": interval,
            "grouping of weights (by backbone_lr, layer_decay or weight_decay)": [len(own["params"]) for own in groups],
        }
        self.record = json.dumps({"layout": layout, "groups": self.groups, "schedule": self.schedule}, default=repr)

    def check(self, earlier: str) -> None:
        """`earlier` is the `record` of the run that wrote the checkpoint."""
        then, now = (json.loads(record)["layout"] for record in (earlier, self.record))
        for part in now:
            if then.get(part) != now[part]:
                raise InputError(f"the checkpoint comes from a run with another {part}")

    def apply_changes(self, earlier: str, optimizer: Optimizer, scheduler: LRScheduler | None) -> None:
        """Go on at the rates that this run's options give for this step."""
        if earlier == self.record:
            return

        then, now = json.loads(earlier), json.loads(self.record)
        has_history = isinstance(scheduler, ReduceLROnPlateau)  # which only the past scores could replay
        for group, fresh, old, new in zip(optimizer.param_groups, self.groups, then["groups"], now["groups"]):
            share = group["lr"] / old["lr"] if has_history and old["lr"] else 1
            group.update({key: fresh[key] for key in _changed(old, new)}, lr=share * fresh["lr"])

        if scheduler and has_history:
            vars(scheduler).update({key: self.schedule[key] for key in _changed(then["schedule"], now["schedule"])})
        elif scheduler:
            state = scheduler.state_dict()
            taken = (state if "last_epoch" in state else state["_schedulers"][0])["last_epoch"]  # of a chain
            scheduler.load_state_dict(copy.deepcopy(self.schedule))
            with warnings.catch_warnings(action="ignore"):  # about steps that the optimizer has not taken
                for _ in range(taken):
                    scheduler.step()


def _changed(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    return [key for key in new if old.get(key) != new[key]]
