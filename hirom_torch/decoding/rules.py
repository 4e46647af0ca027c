"""`decode`: one entrance to every rule."""

from typing import TypedDict, Unpack

import torch
from torch import Tensor, nn

from .._util.checks import assert_probabilities, check_count, check_floats, check_range, is_capturing
from ..costs import ConfusionCosts, PerLabel, check_miss_cost, confusions_of, per_label, prices, warn_of_idle_costs
from ..errors import InputError
from ..functional import gains_at, require_tree
from ..hierarchy import Hierarchy
from ..hierarchy.passes import graph_of
from . import kernels
from .batching import eager
from .best_set import TIME_LIMIT, best_set_of
from .complete import warn_if_nothing_fits
from .decision import Decision
from .f1 import SAMPLES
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
    "complete_by_risk",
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
        max_labels: The most labels in a row, ancestors included. `hirom`, `cssa`, `complete` and `f1` choose within
            it; the other rules keep the most probable labels of their answer.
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

    graph = graph_of(hierarchy, probs.device)
    has_own_prices = costs is not None or confusion_costs is not None or len(graph.confusions) > 0
    is_plain = isinstance(miss_cost, float) and max_labels is None and not has_own_prices

    # At one miss cost the labels of positive gain are closed, so CSSA would only find them again, on a DAG on the host.
    if is_plain and (rule in ("hirom", "non_empty") or (rule == "cssa" and not kernels.preferred_for(probs))):
        pred = above_threshold(probs, hierarchy, float(miss_cost))
        if rule == "non_empty":  # if any label passes the threshold, the likeliest top label does
            pred.scatter_(-1, probs[..., graph.levels[0]].argmax(-1, keepdim=True), True)
        return pred

    assert_probabilities(probs)
    most = len(hierarchy) if max_labels is None else min(check_count(max_labels, "max_labels"), len(hierarchy))
    miss, false_alarm = prices(hierarchy, probs.device, miss_cost, costs)
    confusions = confusions_of(hierarchy, probs.device, confusion_costs)
    if rule == "h_loss" and not graph.is_tree:
        require_tree(hierarchy)
    if check_count(samples, "samples") == 0:
        raise InputError("samples must be 1 or more")

    if not is_capturing():
        own_costs = None if costs is None else per_label(costs, "costs", hierarchy, hierarchy.costs)
        warn_of_idle_costs(
            rule, miss_cost, own_costs, confusions is not None, max_labels is not None, graph.is_exclusive
        )
        if rule == "complete" and 0 < most < len(hierarchy):
            warn_if_nothing_fits(graph_of(hierarchy, torch.device("cpu")), most)

    search = time_limit, samples, check_count(seed, "seed")
    return Decision(hierarchy, graph, rule, most, miss, false_alarm, confusions, *search)(probs)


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
