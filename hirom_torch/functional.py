"""The model's mathematics as stateless functions: marginals, the masked loss, HMC-loss and risk."""

from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ._util.checks import can_look_at, check_floats, check_probabilities, check_same_shape, check_sets, is_capturing
from .costs import ConfusionCosts, Confusions, PerLabel, confusions_of, prices
from .errors import InputError
from .hierarchy import Hierarchy
from .hierarchy.passes import LabelGraph, graph_of

Reduction = Literal["mean", "sum", "none"]
SOFT_ROUNDING = 1e-4  # by which a soft target may pass its parent's, or 1


class LossParts(NamedTuple):
    """The two terms whose sum is HMC-loss, but for any confusion costs."""

    false_negative: Tensor
    false_positive: Tensor


def marginals(probs: Tensor, hierarchy: Hierarchy) -> Tensor:
    """The probability of each label: its conditional probability times those of all its ancestors.

    If the hierarchy has conditioning parents, as that of a model from `fit` does, the product runs along that
    one chain, and each label is then capped at the least of its parents.

    Args:
        probs: Conditional probabilities, of shape (..., labels).
        hierarchy: The labels, with their rule for marginals. For a model's `probs`, `model.hierarchy`.

    Returns:
        Marginals of shape (..., labels), which never rise from a parent to its child.

    >>> hr.marginals(probs, h)
    tensor([[0.9000, 0.2000, 0.7200, 0.2700]])
    """
    probs = check_probabilities(probs, "probs", len(hierarchy))
    return graph_of(hierarchy, probs.device).marginals(probs)


def masked_loss(logits: Tensor, target: Tensor, hierarchy: Hierarchy, reduction: Reduction = "mean") -> Tensor:
    """The negative log-likelihood of each row's label set.

    This is binary cross-entropy over the cells whose parents are all on in `target`, or whose conditioning
    parent is, if the hierarchy has those. The other cells give no loss and no gradient.

    Args:
        logits: The log-odds of each label given its parents, of shape (..., labels).
        target: True label sets, of shape (..., labels).
        hierarchy: The labels.
        reduction: Over rows: `mean`, `sum` or `none`.

    Returns:
        One number; or with the reduction `none`, shape (...).

    >>> hr.masked_loss(probs.logit(), target, h)
    tensor(3.1419)
    """
    logits = check_floats(logits, "logits", len(hierarchy))
    target = check_sets(target, "target", len(hierarchy))
    check_same_shape(logits=logits, target=target)
    check_closed(target, graph_of(hierarchy, target.device))

    target = target.to(logits.device)
    eligible = graph_of(hierarchy, target.device).eligible(target)
    return reduce_rows(masked_cross_entropy(logits, target, eligible), reduction)


def check_closed(target: Tensor, graph: LabelGraph) -> None:
    """It looks only at the labels that some row has, which in a large hierarchy are few."""
    if not can_look_at(target):
        return

    rows = target.reshape(-1, target.shape[-1])
    edges = rows.any(0).index_select(0, graph.edge_child).nonzero()[:, 0]
    children = graph.edge_child[edges]
    is_orphan = rows[:, children] > rows[:, graph.edge_parent[edges]] + SOFT_ROUNDING
    if is_orphan.any():
        row, edge = is_orphan.nonzero()[0].tolist()
        index = [row, int(children[edge])]
        raise InputError(f"target has a label without its parents at {index}; hierarchy.encode adds them")


def masked_cross_entropy(logits: Tensor, target: Tensor, mask: Tensor) -> Tensor:
    """Per row. `logits` may have a leading dimension that `target` lacks. A soft target has a soft mask."""
    # Cells are selected, never only multiplied by the mask: an infinite loss times zero is NaN.
    if target.is_floating_point():
        shares = [(target, -logits), (mask.to(target.dtype) - target, logits)]
        return torch.stack([share * F.softplus(own.where(share > 0, 0)) for share, own in shares]).sum((0, -1))
    if is_capturing() or not logits.is_cpu:
        return F.softplus(torch.where(mask, torch.where(target, -logits, logits), -torch.inf)).sum(-1)

    cells = mask.flatten().nonzero()[:, 0]  # in a large hierarchy these are few
    leading = logits.shape[: logits.ndim - target.ndim]
    picked = logits.reshape(*leading, target.numel()).index_select(-1, cells)

    losses = F.softplus(picked * (1 - 2 * target.flatten()[cells].to(picked.dtype)))
    totals = losses.new_zeros(*leading, target.shape[:-1].numel()).index_add(-1, cells // target.shape[-1], losses)
    return totals.reshape(logits.shape[:-1])


def hmc_loss_parts(
    pred: Tensor,
    target: Tensor,
    hierarchy: Hierarchy,
    miss_cost: PerLabel = 1.0,
    *,
    alpha: PerLabel | None = None,
    beta: PerLabel | None = None,
    costs: PerLabel | None = None,
    reduction: Reduction = "mean",
) -> LossParts:
    """HMC-loss apart: what the misses cost, and what the false alarms cost.

    Args:
        pred: Predicted label sets, of shape (..., labels).
        target: True label sets, of shape (..., labels).
        hierarchy: The labels.
        miss_cost: How many times worse a miss is than a false alarm: one number, or one per label.
        alpha: The weight of misses. With `beta`, in place of `miss_cost`, which is `alpha / beta` at a sum of 2.
        beta: The weight of false alarms.
        costs: Label costs to use in place of `hierarchy.costs`.
        reduction: Over rows: `mean`, `sum` or `none`.

    Returns:
        `false_negative` and `false_positive`, each shaped as in `hmc_loss`.

    >>> parts = hr.hmc_loss_parts(hr.decode(probs, h), target, h, miss_cost=3)
    >>> float(parts.false_negative), float(parts.false_positive)
    (0.375, 0.125)
    """
    pred, target = check_pair(pred, target, hierarchy)
    miss, false_alarm = prices(hierarchy, pred.device, miss_cost, costs, alpha, beta)
    return LossParts(
        reduce_rows(_charge(target & ~pred, miss), reduction),
        reduce_rows(_charge(pred & ~target, false_alarm), reduction),
    )


def hmc_loss(
    pred: Tensor,
    target: Tensor,
    hierarchy: Hierarchy,
    miss_cost: PerLabel = 1.0,
    *,
    alpha: PerLabel | None = None,
    beta: PerLabel | None = None,
    costs: PerLabel | None = None,
    confusion_costs: ConfusionCosts | None = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """The cost of all missed labels and all false alarms, which is highest near the top (Bi and Kwok, 2012).

    Args:
        pred: Predicted label sets, of shape (..., labels).
        target: True label sets, of shape (..., labels).
        hierarchy: The labels.
        miss_cost: How many times worse a miss is than a false alarm: one number, or one per label.
        alpha: The weight of misses. With `beta`, in place of `miss_cost`, which is `alpha / beta` at a sum of 2.
        beta: The weight of false alarms.
        costs: Label costs to use in place of `hierarchy.costs`.
        confusion_costs: As in `decode`. The hierarchy's own count too.
        reduction: Over rows: `mean`, `sum` or `none`.

    Returns:
        One number; or with the reduction `none`, shape (...).

    >>> float(hr.hmc_loss(hr.decode(probs, h), target, h, miss_cost=3))
    0.5
    """
    parts = hmc_loss_parts(pred, target, hierarchy, miss_cost, alpha=alpha, beta=beta, costs=costs, reduction=reduction)
    of_confusions = _of_confusions(*check_pair(pred, target, hierarchy), hierarchy, confusion_costs)
    return parts.false_negative + parts.false_positive + reduce_rows(of_confusions, reduction)


def h_loss(
    pred: Tensor,
    target: Tensor,
    hierarchy: Hierarchy,
    miss_cost: PerLabel = 1.0,
    *,
    alpha: PerLabel | None = None,
    beta: PerLabel | None = None,
    costs: PerLabel | None = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """Like `hmc_loss`, but charging only the first mistake on each path down a tree (Cesa-Bianchi et al., 2006).

    Args:
        pred: Predicted label sets, of shape (..., labels).
        target: True label sets, of shape (..., labels).
        hierarchy: The labels, which must be a tree.
        miss_cost: How many times worse a miss is than a false alarm: one number, or one per label.
        alpha: The weight of misses. With `beta`, in place of `miss_cost`, which is `alpha / beta` at a sum of 2.
        beta: The weight of false alarms.
        costs: Label costs to use in place of `hierarchy.costs`.
        reduction: Over rows: `mean`, `sum` or `none`.

    Returns:
        One number; or with the reduction `none`, shape (...).

    >>> float(hr.h_loss(h.encode([[]]), target, h))
    0.5
    """
    require_tree(hierarchy)
    pred, target = check_pair(pred, target, hierarchy)
    charged = graph_of(hierarchy, pred.device).eligible(pred & target)

    pred = pred & charged
    target = target & charged
    parts = hmc_loss_parts(pred, target, hierarchy, miss_cost, alpha=alpha, beta=beta, costs=costs, reduction=reduction)
    return parts.false_negative + parts.false_positive


def risk(
    pred: Tensor,
    marginals: Tensor,
    hierarchy: Hierarchy,
    miss_cost: PerLabel = 1.0,
    *,
    alpha: PerLabel | None = None,
    beta: PerLabel | None = None,
    costs: PerLabel | None = None,
    confusion_costs: ConfusionCosts | None = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """The HMC-loss that `pred` is expected to get if `marginals` are right (Bi and Kwok, 2012).

    Args:
        pred: Predicted label sets, of shape (..., labels).
        marginals: Each label's probability, of shape (..., labels).
        hierarchy: The labels.
        miss_cost: How many times worse a miss is than a false alarm: one number, or one per label.
        alpha: The weight of misses. With `beta`, in place of `miss_cost`, which is `alpha / beta` at a sum of 2.
        beta: The weight of false alarms.
        costs: Label costs to use in place of `hierarchy.costs`.
        confusion_costs: As in `decode`. The hierarchy's own count too.
        reduction: Over rows: `mean`, `sum` or `none`.

    Returns:
        One number; or with the reduction `none`, shape (...).

    >>> round(float(hr.risk(hr.decode(probs, h), hr.marginals(probs, h), h)), 4)
    0.2875
    """
    pred = check_sets(pred, "pred", len(hierarchy))
    marginals = check_probabilities(marginals, "marginals", len(hierarchy))
    check_same_shape(pred=pred, marginals=marginals)
    miss, false_alarm = prices(hierarchy, pred.device, miss_cost, costs, alpha, beta)
    marginals = marginals.to(miss.dtype)
    of_mistakes = _charge(marginals * ~pred, miss) + _charge((1 - marginals) * pred, false_alarm)
    return reduce_rows(of_mistakes + _of_confusions(pred, marginals, hierarchy, confusion_costs), reduction)


def gains(
    marginals: Tensor,
    hierarchy: Hierarchy,
    miss_cost: PerLabel = 1.0,
    *,
    costs: PerLabel | None = None,
    confusion_costs: ConfusionCosts | None = None,
) -> Tensor:
    """How much predicting each label lowers the risk. The best answer is the closed set of largest total gain.

    Args:
        marginals: Each label's probability, of shape (..., labels).
        hierarchy: The labels.
        miss_cost: How many times worse a miss is than a false alarm: one number, or one per label.
        costs: Label costs to use in place of `hierarchy.costs`.
        confusion_costs: As in `decode`. The hierarchy's own count too.

    Returns:
        Gains of shape (..., labels), in float64 where the device has it.

    >>> hr.gains(hr.marginals(probs, h), h).float()
    tensor([[ 0.4000, -0.3000,  0.1100, -0.1150]])
    """
    marginals = check_probabilities(marginals, "marginals", len(hierarchy))
    confusions = confusions_of(hierarchy, marginals.device, confusion_costs)
    return gains_at(marginals, *prices(hierarchy, marginals.device, miss_cost, costs), confusions)


def gains_at(marginals: Tensor, miss: Tensor, false_alarm: Tensor, confusions: Confusions | None = None) -> Tensor:
    total = miss + false_alarm
    gains = torch.addcmul(-false_alarm, marginals.to(total.dtype), total)
    gains = gains if confusions is None else gains - confusions.of_answering(marginals)

    # A tie must come out as exactly zero, or rounding would decide whether the label is predicted.
    return gains.masked_fill_(gains.abs() <= 4 * torch.finfo(total.dtype).eps * false_alarm, 0)


def balanced_miss_cost(target: Tensor) -> float:
    """The miss cost at which all true labels together weigh as much as all false ones (Bi and Kwok, 2012).

    Args:
        target: True label sets, of shape (..., labels).

    Returns:
        Negatives over positives, counted over all rows and labels.

    >>> hr.balanced_miss_cost(h.encode([["plant"]]))
    3.0
    """
    return balance(int(target.count_nonzero()), target.numel())


def balance(positives: int, cells: int) -> float:
    return max(cells - positives, 1) / max(positives, 1)


def check_pair(pred: Tensor, target: Tensor, hierarchy: Hierarchy) -> tuple[Tensor, Tensor]:
    pred = check_sets(pred, "pred", len(hierarchy))
    target = check_sets(target, "target", len(hierarchy))
    check_same_shape(pred=pred, target=target)
    return pred, target.to(pred.device)


def require_tree(hierarchy: Hierarchy) -> None:
    if not hierarchy.is_tree:
        name = next(name for name in hierarchy.names if len(hierarchy.parents(name)) > 1)
        raise InputError(f"H-loss is defined on trees only, and {name!r} has several parents")


def reduce_rows(values: Tensor, reduction: Reduction) -> Tensor:
    if reduction not in ("mean", "sum", "none"):
        raise InputError(f"reduction must be 'mean', 'sum' or 'none'; found {reduction!r}")
    if reduction == "none":
        return values
    return values.sum() / (max(values.numel(), 1) if reduction == "mean" else 1)


def _of_confusions(pred: Tensor, truth: Tensor, hierarchy: Hierarchy, given: ConfusionCosts | None) -> Tensor:
    confusions = confusions_of(hierarchy, pred.device, given)
    return torch.zeros(pred.shape[:-1], device=pred.device) if confusions is None else confusions.charged(pred, truth)


def _charge(cells: Tensor, price: Tensor) -> Tensor:
    return (cells * price).sum(-1)
