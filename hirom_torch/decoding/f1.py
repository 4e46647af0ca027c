"""The set of best expected F1: exact on a tree, estimated from seeded samples on a DAG.

Conditioning parents fix the marginals and say nothing of how a label's other parents go together. The truth is
then taken to follow the tree of those parents, and a label's worth is capped like its marginal.
"""

import torch
from torch import Tensor

from .._util import limits
from ..hierarchy import Hierarchy
from ..hierarchy.passes import graph_of
from . import kernels
from .kernels.f1 import TIE
from .single_path import chance_of_empty

SAMPLES = 2_000


def best_expected_f1(probs: Tensor, hierarchy: Hierarchy, most: int, samples: int, seed: int) -> Tensor:
    if hierarchy.is_exclusive:
        return _for_one_path(probs.cpu().double(), hierarchy, most).to(probs.device)

    limits.check("for rule='f1', the number of labels", len(hierarchy), limits.F1_LABELS)
    if len(probs) and most > limits.F1_EXPECTED_SIZE:
        expected = float(graph_of(hierarchy, probs.device).marginals(probs).sum(1).max())
        limits.check("for rule='f1', a row's expected number of labels", expected, limits.F1_EXPECTED_SIZE)
    return kernels.run(kernels.f1_rows, probs.cpu().double(), hierarchy, most, samples, seed).to(probs.device)


def _for_one_path(probs: Tensor, hierarchy: Hierarchy, most: int) -> Tensor:
    """The truth is one of as many sets as there are labels, so the expectation is a sum over those."""
    graph = graph_of(hierarchy, probs.device)
    marginals = graph.marginals(probs)
    terminals = graph.terminals(marginals).clamp(min=0)
    true_sizes = graph.accumulate(probs.new_ones(len(hierarchy)), torch.add)
    mean_size = marginals.sum(1, keepdim=True)

    best = chance_of_empty(probs, graph)
    pred = torch.zeros_like(probs, dtype=torch.bool)
    for size in range(1, most + 1):
        if (2 * mean_size / (mean_size + size) <= best).all():  # bounds this size and all larger ones
            break

        # No label is worth more than its parents, and a stable sort puts them first among equals.
        worth = graph.accumulate(graph.sum_below(2 * terminals / (true_sizes + size)), torch.minimum)
        ranked, order = worth.sort(dim=1, descending=True, stable=True)
        score = ranked[:, :size].sum(1, keepdim=True)

        is_better = score > best + TIE
        pred = torch.where(is_better, torch.zeros_like(pred).scatter_(1, order[:, :size], True), pred)
        best = torch.where(is_better, score, best)

    return pred
