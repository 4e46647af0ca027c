"""The set of best expected F1: exact on a tree, estimated from seeded samples on a DAG."""

from torch import Tensor

from .. import limits
from ..graph import graph_of
from ..hierarchy import Hierarchy
from . import kernels

SAMPLES = 2_000


def best_expected_f1(probs: Tensor, hierarchy: Hierarchy, most: int, samples: int, seed: int) -> Tensor:
    limits.check("for rule='f1', the number of labels", len(hierarchy), limits.F1_LABELS)
    if len(probs) and most > limits.F1_EXPECTED_SIZE:
        expected = float(graph_of(hierarchy, probs.device).marginals(probs).sum(1).max())
        limits.check("for rule='f1', a row's expected number of labels", expected, limits.F1_EXPECTED_SIZE)
    return kernels.run(kernels.f1_rows, probs.cpu().double(), hierarchy, most, samples, seed).to(probs.device)
