"""Answers that are judged as people write and read them: by their most specific labels alone.

Those can only be *terminals*: the leaves, and the inner labels at which training rows end. An ancestor is worth
nothing by itself, so it never pays for an unlikely leaf.
"""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from ..costs import Confusions
from ..errors import InputWarning
from ..functional import gains_at
from ..hierarchy.passes import LabelGraph
from .single_path import only


def best_complete(
    probs: Tensor,
    graph: LabelGraph,
    miss: Tensor,
    false_alarm: Tensor,
    confusions: Confusions | None,
    best_set: Callable[[Tensor], Tensor],
    max_labels: int | None = None,
) -> Tensor:
    """The terminals whose own gain is positive, with their ancestors. An exclusive hierarchy gets the best of them.

    Args:
        probs: Of shape (rows, labels).
        best_set: The closed sets of largest total gain within `max_labels`. It is needed only where terminals are
            tied to each other, by a budget or by the confusions of an ancestor that they share.
    """
    marginals = graph.marginals(probs.to(miss.dtype))
    chances = graph.specific(marginals) if graph.has_inner_terminals else marginals

    can_end = graph.is_terminal
    if max_labels is not None:
        can_end = can_end & (_path_sizes(graph) <= max_labels)

    gains = gains_at(chances, miss, false_alarm) * can_end
    charges = None if confusions is None else confusions.of_answering(marginals)
    if charges is not None:
        along_paths = graph.accumulate(charges, torch.add)
        chances = chances - along_paths / (miss + false_alarm).clamp(min=1e-20)

    if graph.is_exclusive:
        best_gain, best = (gains if charges is None else gains - along_paths).max(1, keepdim=True)
        taken = only(best, graph) & (best_gain > 0)
    elif charges is not None or max_labels is not None:
        taken = best_set(gains.clamp(min=0) - (0 if charges is None else charges))
    else:
        taken = gains > 0

    # Where an answer is needed, the one of least risk would be the cheapest terminal, however unlikely.
    if not graph.can_be_empty:
        likeliest = chances.masked_fill(~can_end, -torch.inf).argmax(1, keepdim=True)
        taken = taken | (only(likeliest, graph) & can_end & ~taken.any(1, keepdim=True))
    return graph.fill(taken)


def warn_if_nothing_fits(graph: LabelGraph, max_labels: int) -> None:
    least = int(_path_sizes(graph)[graph.is_terminal].min())
    if least > max_labels:
        message = f"every answer is empty: max_labels counts ancestors too, and a complete answer has at least {least}"
        warnings.warn(message, InputWarning, stacklevel=3)


def _path_sizes(graph: LabelGraph) -> Tensor:
    return graph.accumulate(torch.ones_like(graph.costs), torch.add)
