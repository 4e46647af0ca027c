"""`decode`: one entrance to every rule."""

from typing import Any, TypedDict, Unpack

import torch
from torch import Tensor, nn

from .._util.checks import check_count, check_floats, check_probabilities, check_range
from .._util.devices import widest_float
from ..costs import ConfusionCosts, PerLabel, check_miss_cost, confusions_of, prices, warn_of_idle_costs
from ..errors import InputError
from ..functional import gains as gains_of
from ..functional import gains_at, require_tree
from ..functional import marginals as marginals_of
from ..hierarchy import Hierarchy
from ..hierarchy.passes import LabelGraph, graph_of
from . import kernels
from .batching import eager, in_chunks
from .best_set import TIME_LIMIT, best_set_of
from .complete import best_complete, can_end_at
from .cssa import select_prefix
from .f1 import SAMPLES, best_expected_f1
from .h_loss import least_h_loss
from .single_path import best_one_path, best_path, compiled_one_path, most_probable_leaf, never_empty
from .threshold import above_threshold

ROUNDING = 1e-4  # by which a sum of probabilities may pass 1
RULES = (
    "hirom",
    "cssa",
    "top_down",
    "h_loss",
    "path",
    "leaf",
    "f1",
    "one_path",
    "non_empty",
    "complete",
    "cssa_baseline",
)


def check_rule_name(rule: str) -> str:
    if rule not in RULES:
        raise InputError(f"rule must be one of {', '.join(RULES)}; found {rule!r}")
    return rule


def default_rule(hierarchy: Hierarchy) -> str:
    """What a model with this hierarchy decodes by, unless told otherwise."""
    return "one_path" if hierarchy.is_exclusive else "hirom"


class RuleOptions(TypedDict, total=False):
    """The keyword arguments of `decode`, for the functions that pass them on."""

    costs: PerLabel | None
    confusion_costs: ConfusionCosts | None
    time_limit: float
    samples: int
    seed: int


class _DecoderOptions(RuleOptions, total=False):
    miss_cost: PerLabel
    max_labels: int | None
    rule: str


def decode(
    probs: Tensor,
    hierarchy: Hierarchy,
    miss_cost: PerLabel = 1.0,
    max_labels: int | None = None,
    rule: str = "hirom",
    *,
    costs: PerLabel | None = None,
    confusion_costs: ConfusionCosts | None = None,
    time_limit: float = TIME_LIMIT,
    samples: int = SAMPLES,
    seed: int = 0,
) -> Tensor:
    """Closed label sets from conditional probabilities; by default those of least risk (HIROM, Bi and Kwok, 2012).

    Args:
        probs: Conditional probabilities, of shape (..., labels).
        hierarchy: The labels.
        miss_cost: How many times worse a miss is than a false alarm: one number, or one per label.
        max_labels: The most labels in a row, ancestors included. `hirom`, `cssa` and `f1` choose within it; the other
            rules keep the most probable labels of their answer.
        rule: `hirom`, `cssa`, `top_down`, `h_loss`, `path`, `leaf`, `f1`, `one_path`, `non_empty`, `complete`
            or `cssa_baseline`.
        costs: Label costs to use in place of `hierarchy.costs`.
        confusion_costs: What answering one label costs where another is true, as `{(true, answered): cost}`.
        time_limit: Seconds a row, for `max_labels` on a DAG; see `best_set`.
        samples: The draws a row from which `f1` is estimated under the product over all ancestors.
        seed: For those draws.

    Returns:
        Closed label sets: `bool` of shape (..., labels), on the input's device.

    >>> h.names_of(hr.decode(probs, h)), h.names_of(hr.decode(probs, h, miss_cost=3))
    ([['animal', 'animal > dog']], [['animal', 'animal > dog', 'animal > cat']])
    """
    check_rule_name(rule)
    probs = check_floats(probs, "probs", len(hierarchy))
    miss_cost = check_miss_cost(miss_cost, hierarchy)

    has_own_prices = costs is not None or confusion_costs is not None or hierarchy.confusion_costs
    is_plain = isinstance(miss_cost, float) and max_labels is None and not has_own_prices

    # At one miss cost the labels of positive gain are closed, so CSSA would only find them again, on a DAG on the host.
    if is_plain and (rule in ("hirom", "non_empty") or (rule == "cssa" and not probs.is_cpu)):
        pred = above_threshold(probs, hierarchy, float(miss_cost))
    elif is_plain and rule == "one_path" and torch.compiler.is_compiling() and not torch.compiler.is_exporting():
        graph = graph_of(hierarchy, probs.device)
        marginals = graph.marginals(probs.to(widest_float(probs.device)))
        pred = best_one_path(graph.costs * (marginals - 1 / (1 + miss_cost)), probs, graph)
    else:
        options = (costs, confusion_costs, time_limit, samples, seed)
        pred = _apply_rule(probs, hierarchy, miss_cost, max_labels, rule, *options)

    if rule != "non_empty" or max_labels == 0:
        return pred
    return never_empty(
        pred, _appeal(probs, hierarchy, miss_cost, costs, confusion_costs), int(hierarchy.structure.level_start[1])
    )


@eager
def _apply_rule(
    probs: Tensor,
    hierarchy: Hierarchy,
    miss_cost: float | Tensor,
    max_labels: int | None,
    rule: str,
    costs: PerLabel | None,
    confusion_costs: ConfusionCosts | None,
    time_limit: float,
    samples: int,
    seed: int,
) -> Tensor:
    check_probabilities(probs, "probs", len(hierarchy))
    most = len(hierarchy) if max_labels is None else min(check_count(max_labels, "max_labels"), len(hierarchy))
    graph = graph_of(hierarchy, probs.device)
    miss, false_alarm = prices(hierarchy, probs.device, miss_cost, costs)
    confusions = confusions_of(hierarchy, probs.device, confusion_costs)

    own_costs = None if costs is None else miss + false_alarm
    warn_of_idle_costs(rule, miss_cost, own_costs, bool(confusions), max_labels is not None, hierarchy.is_exclusive)
    if rule == "h_loss":
        require_tree(hierarchy)
    if check_count(samples, "samples") == 0:
        raise InputError("samples must be 1 or more")

    def gains(chunk: Tensor) -> Tensor:
        return gains_at(graph.marginals(chunk.to(miss.dtype)), miss, false_alarm, confusions)

    def apply(chunk: Tensor, _: slice) -> Tensor:
        if rule == "cssa":
            return select_prefix(gains(chunk), hierarchy, torch.full((len(chunk),), most), best_prefix=True)
        if rule == "cssa_baseline":
            sizes = best_set_of(gains, chunk, hierarchy, most, time_limit).sum(1)
            return select_prefix(chunk, hierarchy, sizes, best_prefix=False)
        if rule == "complete":
            can_end = can_end_at(hierarchy).to(chunk.device)
            pred = best_complete(gains(chunk), graph, can_end, "" in hierarchy.row_terminals)
            return (
                pred if most == len(hierarchy) else graph.fill(_keep_most_probable(pred, chunk, graph, most) & can_end)
            )
        if rule == "f1":
            return best_expected_f1(chunk, hierarchy, most, samples, check_count(seed, "seed"))

        if rule == "top_down":
            pred = graph.prune(chunk >= 0.5)
        elif rule == "h_loss":
            pred = least_h_loss(chunk, graph, miss, false_alarm)
        elif rule == "path":
            pred = best_path(gains(chunk), graph, hierarchy.leaves)
        elif rule == "one_path" and hierarchy.is_tree and kernels.preferred_for(chunk) and not confusions:
            pred = compiled_one_path(chunk, hierarchy, miss, false_alarm)
        elif rule == "one_path":
            pred = best_one_path(gains(chunk), chunk, graph)
        else:
            pred = most_probable_leaf(chunk, graph, hierarchy.leaves)
        return pred if most == len(hierarchy) else _keep_most_probable(pred, chunk, graph, most)

    if rule in ("hirom", "non_empty"):
        return best_set_of(gains, probs, hierarchy, most, time_limit)
    return in_chunks(apply, probs)


def _appeal(probs: Tensor, hierarchy: Hierarchy, miss_cost: PerLabel, costs: Any, confusion_costs: Any) -> Tensor:
    """An empty answer is filled by probability; but by gain where a confusion can make the likeliest label dear."""
    if confusion_costs is None and not hierarchy.confusion_costs:
        return probs
    return gains_of(marginals_of(probs, hierarchy), hierarchy, miss_cost, costs=costs, confusion_costs=confusion_costs)


def _keep_most_probable(pred: Tensor, probs: Tensor, graph: LabelGraph, most: int) -> Tensor:
    order = graph.marginals(probs).masked_fill(~pred, -1).argsort(dim=1, descending=True, stable=True)
    return graph.prune(pred & torch.zeros_like(pred).scatter_(1, order[:, :most], True))


@eager
def decode_marginals(
    marginals: Tensor,
    hierarchy: Hierarchy,
    miss_cost: PerLabel = 1.0,
    max_labels: int | None = None,
    *,
    costs: PerLabel | None = None,
    confusion_costs: ConfusionCosts | None = None,
    time_limit: float = TIME_LIMIT,
) -> Tensor:
    """The closed set of least risk under a flat model's probabilities, which may ignore the hierarchy.

    Args:
        marginals: Each label's probability, of shape (..., labels).
        hierarchy: The labels.
        miss_cost: How many times worse a miss is than a false alarm: one number, or one per label.
        max_labels: The most labels in a row, ancestors included.
        costs: Label costs to use in place of `hierarchy.costs`.
        confusion_costs: As in `decode`.
        time_limit: Seconds a row, for `max_labels` on a DAG; see `best_set`.

    Returns:
        Closed label sets: `bool` of shape (..., labels), on the input's device.

    >>> h.names_of(hr.decode_marginals(torch.tensor([0.4, 0.1, 0.9, 0.1]), h))
    ['animal', 'animal > dog']
    """
    marginals = check_floats(marginals, "marginals", len(hierarchy))
    marginals = check_range(marginals, "marginals", -ROUNDING, 1 + ROUNDING, "lie in [0, 1]").clamp(0, 1)
    _refuse_leaves_alone(marginals, hierarchy)

    price = prices(hierarchy, marginals.device, miss_cost, costs)
    confusions = confusions_of(hierarchy, marginals.device, confusion_costs)
    return best_set_of(lambda chunk: gains_at(chunk, *price, confusions), marginals, hierarchy, max_labels, time_limit)


def _refuse_leaves_alone(marginals: Tensor, hierarchy: Hierarchy) -> None:
    rows = marginals.reshape(-1, len(hierarchy))
    is_inner = ~hierarchy.leaves.to(rows.device)
    if hierarchy.depth > 1 and len(rows) and not rows[:, is_inner].any() and ((rows.sum(1) - 1).abs() < 0.01).all():
        raise InputError(
            "marginals are zero at every inner label, so these are a softmax over the leaves; "
            "hr.from_scores adds those up, and decodes them"
        )


class Decoder(nn.Module):
    """`decode` as a layer with fixed options. It has no parameters and passes no gradient.

    Args:
        hierarchy: The labels.
        options: Those of `decode`, by name.

    >>> hr.Decoder(h, miss_cost=3)(probs)
    tensor([[ True, False,  True,  True]])
    """

    def __init__(self, hierarchy: Hierarchy, **options: Unpack[_DecoderOptions]) -> None:
        super().__init__()
        self.hierarchy = hierarchy
        self.options = options

    def forward(self, probs: Tensor) -> Tensor:
        return decode(probs, self.hierarchy, **self.options)

    def extra_repr(self) -> str:
        return ", ".join([repr(self.hierarchy), *(f"{key}={value!r}" for key, value in self.options.items())])
