"""The model's mathematics as stateless functions: marginals, the masked loss, HMC-loss and risk."""

from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ._util.checks import check_floats, check_probabilities, check_same_shape, check_sets, is_capturing
from ._util.devices import to_device
from .costs import ConfusionCosts, Confusions, PerLabel, confusions_of, prices
from .errors import InputError
from .hierarchy import Hierarchy
from .hierarchy.passes import graph_of
from .targets import check_closed, read_truth

Reduction = Literal["mean", "sum", "none"]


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


def masked_loss(
    logits: Tensor, target: Tensor, hierarchy: Hierarchy, reduction: Reduction | Literal["labels"] = "mean"
) -> Tensor:
    """The negative log-likelihood of each row's label set.

    This is binary cross-entropy over the cells whose parents are all on in `target`, or whose conditioning
    parent is, if the hierarchy has those. The other cells give no loss and no gradient.

    Args:
        logits: The log-odds of each label given its parents, of shape (..., labels).
        target: True label sets, hard or soft, of shape (..., labels); or indices, of shape (...).
        hierarchy: The labels.
        reduction: Over rows: `mean`, `sum` or `none`. Or `labels`, for each label's term in each row.

    Returns:
        One number; with the reduction `none`, shape (...); and with `labels`, shape (..., labels).

    >>> hr.masked_loss(probs.logit(), target, h)
    tensor(3.1419)
    >>> terms = hr.masked_loss(probs.logit(), target, h, reduction="labels")
    >>> focal_loss = ((1 - torch.exp(-terms)) ** 2 * terms).sum(-1).mean()
    """
    logits = check_floats(logits, "logits", len(hierarchy))
    target, counts = true_sets(target, logits, hierarchy, can_be_soft=True)
    graph = graph_of(hierarchy, logits.device)
    check_closed(target, graph)

    eligible = graph.eligible(target) if counts is None else graph.eligible(target) & counts[..., None]
    if reduction == "labels":
        return masked_terms(logits, target, eligible)
    return reduce_rows(masked_cross_entropy(logits, target, eligible), reduction, counts)


def masked_terms(logits: Tensor, target: Tensor, mask: Tensor) -> Tensor:
    """Per cell. `logits` may have a leading dimension that `target` lacks. A soft target has a soft mask."""
    # Cells are selected, never only multiplied by the mask: an infinite loss times zero is NaN.
    if not target.is_floating_point():
        return F.softplus(torch.where(mask, torch.where(target, -logits, logits), -torch.inf))

    off = mask.to(target.dtype) - target
    return target * F.softplus(-logits.where(target > 0, 0)) + off * F.softplus(logits.where(off > 0, 0))


def masked_cross_entropy(logits: Tensor, target: Tensor, mask: Tensor) -> Tensor:
    """Each row's sum of `masked_terms`."""
    if target.is_floating_point() or is_capturing() or not logits.is_cpu:
        return masked_terms(logits, target, mask).sum(-1)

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
        target: True label sets, of shape (..., labels); or indices, of shape (...).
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
    pred, target, counts = check_pair(pred, target, hierarchy)
    miss, false_alarm = prices(hierarchy, pred.device, miss_cost, costs, alpha, beta)
    return LossParts(
        reduce_rows(_charge(target & ~pred, miss), reduction, counts),
        reduce_rows(_charge(pred & ~target, false_alarm), reduction, counts),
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
        target: True label sets, of shape (..., labels); or indices, of shape (...).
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
    pred, target, counts = check_pair(pred, target, hierarchy)
    miss, false_alarm = prices(hierarchy, pred.device, miss_cost, costs, alpha, beta)
    of_mistakes = _charge(target & ~pred, miss) + _charge(pred & ~target, false_alarm)
    return reduce_rows(of_mistakes + _of_confusions(pred, target, hierarchy, confusion_costs), reduction, counts)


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
        target: True label sets, of shape (..., labels); or indices, of shape (...).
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
    pred, target, counts = check_pair(pred, target, hierarchy)
    charged = graph_of(hierarchy, pred.device).eligible(pred & target)

    miss, false_alarm = prices(hierarchy, pred.device, miss_cost, costs, alpha, beta)
    losses = _charge(charged & target & ~pred, miss) + _charge(charged & pred & ~target, false_alarm)
    return reduce_rows(losses, reduction, counts)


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


def balanced_miss_cost(target: Tensor, hierarchy: Hierarchy | None = None) -> float:
    """The miss cost at which all true labels together weigh as much as all false ones (Bi and Kwok, 2012).

    Args:
        target: True label sets, of shape (..., labels); or indices, of shape (...).
        hierarchy: Needed for indices.

    Returns:
        Negatives over positives, counted over all rows and labels.

    >>> hr.balanced_miss_cost(h.encode([["plant"]]))
    3.0
    """
    if hierarchy is not None and (truth := read_truth(target, len(hierarchy), None)).has_indices:
        target = truth.sets(hierarchy)[... if truth.weights is None else truth.weights > 0]
    elif not target.is_floating_point():
        check_sets(target, "without a hierarchy, target", target.shape[-1])
    return balance(int(target.count_nonzero()), target.numel())


def balance(positives: int, cells: int) -> float:
    return max(cells - positives, 1) / max(positives, 1)


def true_sets(
    target: Tensor, like: Tensor, hierarchy: Hierarchy | None, can_be_soft: bool = False
) -> tuple[Tensor, Tensor | None]:
    """Label sets of the shape and device of `like`; and if indices may be ignored, the rows that count.

    The sets of the other rows are empty.
    """
    truth = to_device(read_truth(target, like.shape[-1], like.shape[:-1], can_be_soft=can_be_soft), like.device)
    if not truth.has_indices:
        return truth.target, None
    if hierarchy is None:
        raise InputError("a target of indices needs the hierarchy, which gives each label's ancestors")

    sets = truth.sets(hierarchy)
    counts = None if truth.weights is None else truth.weights > 0
    return sets if counts is None else sets & counts[..., None], counts


def check_pair(pred: Tensor, target: Tensor, hierarchy: Hierarchy) -> tuple[Tensor, Tensor, Tensor | None]:
    """Two label sets, which are both empty in an ignored row; and the rows that count, or None for all."""
    pred = check_sets(pred, "pred", len(hierarchy))
    target, counts = true_sets(target, pred, hierarchy)
    return pred if counts is None else pred & counts[..., None], target, counts


def require_tree(hierarchy: Hierarchy) -> None:
    if not hierarchy.is_tree:
        name = next(name for name in hierarchy.names if len(hierarchy.parents(name)) > 1)
        raise InputError(f"H-loss is defined on trees only, and {name!r} has several parents")


def reduce_rows(values: Tensor, reduction: Reduction, weights: Tensor | None = None) -> Tensor:
    """The mean of no rows is 0."""
    if weights is not None:
        values = values.masked_fill(weights == 0, 0) * weights
    if check_reduction(reduction) != "mean":
        return values if reduction == "none" else values.sum()
    if weights is None:
        return values.sum() / max(values.numel(), 1)
    return values.sum() / weights.expand_as(values).sum(dtype=values.dtype).clamp(min=torch.finfo(values.dtype).tiny)


def check_reduction(reduction: Reduction) -> Reduction:
    if reduction not in ("mean", "sum", "none"):
        raise InputError(f"reduction must be 'mean', 'sum' or 'none'; found {reduction!r}")
    return reduction


def _of_confusions(pred: Tensor, truth: Tensor, hierarchy: Hierarchy, given: ConfusionCosts | None) -> Tensor:
    confusions = confusions_of(hierarchy, pred.device, given)
    return torch.zeros(pred.shape[:-1], device=pred.device) if confusions is None else confusions.charged(pred, truth)


def _charge(cells: Tensor, price: Tensor) -> Tensor:
    return (cells * price).sum(-1)
