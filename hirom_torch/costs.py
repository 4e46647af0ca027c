"""From `miss_cost` and label costs to the price of each kind of mistake."""

import math
import sys
import warnings
from collections.abc import Mapping, Sequence
from functools import lru_cache
from numbers import Real
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ._util.checks import as_tensor, check_range, is_capturing
from ._util.devices import run_while_compiling, widest_float
from .errors import InputError, InputWarning, at
from .hierarchy import Hierarchy
from .hierarchy.core import BY_IDENTITY
from .hierarchy.passes import confusion_tensors, graph_of

PerLabel = float | Tensor | np.ndarray | Sequence[float] | Mapping[str, float]
"""One number for all labels, one per label in column order, or a mapping from some labels' names."""

ConfusionCosts = Mapping[tuple[str, str], float]
"""For some pairs of a true label and an answered one, what that answer costs besides its own mistakes."""

BLIND_RULES = ("top_down", "leaf", "f1")


class Confusions(NamedTuple):
    """A sparse matrix of `ConfusionCosts`, by the labels' columns."""

    true: Tensor
    answered: Tensor
    costs: Tensor

    def of_answering(self, truth: Tensor) -> Tensor:
        """What answering each label costs, given true label sets or their marginals."""
        charges = truth.index_select(-1, self.true) * self.costs
        return charges.new_zeros(truth.shape).index_add(-1, self.answered, charges)

    def charged(self, pred: Tensor, truth: Tensor) -> Tensor:
        """For each row."""
        return (truth.index_select(-1, self.true) * pred.index_select(-1, self.answered) * self.costs).sum(-1)


def per_label(value: PerLabel, name: str, hierarchy: Hierarchy, default: Tensor | float) -> Tensor:
    """A float64 vector over the labels. Labels that a mapping leaves out get `default`."""
    if isinstance(value, Mapping):
        vector = torch.as_tensor(default, dtype=torch.float64).expand(len(hierarchy)).clone()
        given = [*value.values()]
        numbers = torch.tensor(given, dtype=torch.float64) if is_capturing() else as_tensor(given, name).double()
        vector[list(_columns(id(hierarchy), name, tuple(value)))] = numbers
    else:
        vector = as_tensor(value, name).detach().cpu().double()
        if vector.shape not in [(), (len(hierarchy),)]:
            raise InputError(
                f"{name} must be one number or one per label ({len(hierarchy)}); found shape {tuple(vector.shape)}"
            )
    return check_range(vector, name, 0, sys.float_info.max, "be finite and not negative").expand(len(hierarchy))


@run_while_compiling
def _columns(hierarchy_id: int, argument: str, labels: tuple[str, ...]) -> tuple[int, ...]:
    with at(argument):
        return tuple(map(BY_IDENTITY[hierarchy_id].index, labels))


def check_miss_cost(miss_cost: PerLabel | str, hierarchy: Hierarchy, default: float = 1.0) -> float | Tensor:
    if isinstance(miss_cost, str):
        raise InputError(
            f"miss_cost must be a number here; found {miss_cost!r}. "
            "Named miss costs belong to a fitted model: use model.decode, or hr.balanced_miss_cost(target)"
        )
    if isinstance(miss_cost, Real):
        if not 0 < float(miss_cost) < math.inf:
            raise InputError(f"miss_cost must be positive and finite; found {miss_cost}")
        return float(miss_cost)

    vector = per_label(miss_cost, "miss_cost", hierarchy, default)
    return check_range(vector, "miss_cost", sys.float_info.min, math.inf, "be positive")


def prices(
    hierarchy: Hierarchy,
    device: torch.device,
    miss_cost: PerLabel = 1.0,
    costs: PerLabel | None = None,
    alpha: PerLabel | None = None,
    beta: PerLabel | None = None,
) -> tuple[Tensor, Tensor]:
    """What missing each label costs, and what wrongly predicting it costs."""
    ratio = check_miss_cost(miss_cost, hierarchy)
    weights: list[Tensor | float] = [2 * ratio / (1 + ratio), 2 / (1 + ratio)]
    if alpha is not None or beta is not None:
        if alpha is None or beta is None or isinstance(ratio, Tensor) or ratio != 1:
            raise InputError("give either miss_cost, or both alpha and beta")
        weights = [per_label(alpha, "alpha", hierarchy, 1.0), per_label(beta, "beta", hierarchy, 1.0)]

    if costs is None:
        label_costs = graph_of(hierarchy, device).costs.to(widest_float(device))
    else:
        usual = graph_of(hierarchy, torch.device("cpu")).costs
        label_costs = _sent_once(per_label(costs, "costs", hierarchy, usual), device)

    miss, false_alarm = (label_costs * (_sent_once(own, device) if isinstance(own, Tensor) else own) for own in weights)
    return miss, false_alarm


def _sent_once(vector: Tensor, device: torch.device) -> Tensor:
    """Every copy to a device makes the host wait, and a program asks for the same few prices again and again."""
    vector = vector.to(widest_float(device)) if vector.is_floating_point() else vector
    if device.type == "cpu" or is_capturing():
        return vector.to(device)
    return _on_device(vector.numpy().tobytes(), vector.dtype, device)


@lru_cache(maxsize=32)
def _on_device(data: bytes, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # or it could not serve a backward pass
        return torch.frombuffer(bytearray(data), dtype=dtype).to(device)


def checked_confusion_costs(given: ConfusionCosts, hierarchy: Hierarchy) -> dict[tuple[str, str], float]:
    """By the labels' own names."""
    if not isinstance(given, Mapping) or not all(isinstance(pair, tuple) and len(pair) == 2 for pair in given):
        raise InputError('confusion_costs maps a true label and an answered one to a cost, as {("toxic", "safe"): 50}')

    found: dict[tuple[str, str], float] = {}
    for pair, cost in given.items():
        with at("confusion_costs"):
            true, answered = (hierarchy.names[hierarchy.index(label)] for label in pair)
        if not (isinstance(cost, Real) and 0 <= float(cost) < math.inf):
            raise InputError(f"confusion_costs must be finite and not negative; found {cost!r} for {pair}")
        if cost and answered in (true, *hierarchy.ancestors(true)):
            raise InputError(f"confusion_costs: {answered!r} is right where {true!r} is true, so it is no confusion")
        found[true, answered] = float(cost)
    return found


def confusions_of(hierarchy: Hierarchy, device: torch.device, given: ConfusionCosts | None = None) -> Confusions | None:
    """The hierarchy's own, with those that are `given` in their place. None if nothing is charged."""
    if given is None:
        parts = graph_of(hierarchy, device).confusions
    else:
        on_host = confusion_tensors(hierarchy, checked_confusion_costs(given, hierarchy), torch.float64)
        parts = tuple(_sent_once(part, device) for part in on_host)
    return Confusions(parts[0], parts[1], parts[2].to(widest_float(device))) if parts else None


def warn_of_idle_costs(
    rule: str,
    miss_cost: float | Tensor,
    costs: Tensor | None,
    has_confusions: bool,
    has_budget: bool = False,
    is_exclusive: bool = False,
) -> None:
    """`costs` are the labels' costs if the user has changed them."""
    given = {"costs": costs is not None, "miss costs by label": isinstance(miss_cost, Tensor)}
    if rule in BLIND_RULES and (
        names := [name for name in given if given[name]] + ["confusion_costs"] * has_confusions
    ):
        message = f"the rule {rule} looks at no costs, so {' and '.join(names)} change no answer; the rule hirom does"
    elif rule == "h_loss" and has_confusions:
        message = "confusion_costs change no answer of the rule h_loss; the rule hirom looks at them"
    elif costs is None or not costs.all() or has_confusions or has_budget or isinstance(miss_cost, Tensor):
        return
    elif rule in ("hirom", "non_empty", "cssa", *["complete"] * (not is_exclusive)) or (
        rule in ("one_path", "complete") and is_exclusive and miss_cost <= 1
    ):
        message = (
            f"under the rule {rule} a label's cost changes the HMC-loss and no answer, since it scales the label's "
            "miss and false alarm alike. To change answers, give the label a miss_cost, or give confusion_costs"
        )
    else:
        return
    warnings.warn(message, InputWarning, stacklevel=4)
