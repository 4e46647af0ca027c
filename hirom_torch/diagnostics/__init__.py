"""Which miss cost to choose: for a readable classification tree, and for a hierarchical model."""

from ..metrics.miss_costs import miss_cost_for_f1, miss_cost_for_miss_rate, miss_cost_for_size
from .diagnosis import Diagnosis, diagnose
from .trees.estimator import CostSensitiveTree
from .trees.problems import label_problem
from .trees.sweep import PenaltySweep, penalty_sweep

__all__ = [
    "CostSensitiveTree",
    "Diagnosis",
    "PenaltySweep",
    "diagnose",
    "label_problem",
    "miss_cost_for_f1",
    "miss_cost_for_miss_rate",
    "miss_cost_for_size",
    "penalty_sweep",
]
