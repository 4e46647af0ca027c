"""What a fitted model can be left to do, where it errs, and which miss cost to choose."""

from ..metrics.miss_costs import miss_cost_for_f1, miss_cost_for_miss_rate, miss_cost_for_size
from ..penalty_trees import CostSensitiveTree, penalty_sweep
from .diagnosis import Diagnosis, diagnose

__all__ = [
    "CostSensitiveTree",
    "Diagnosis",
    "diagnose",
    "miss_cost_for_f1",
    "miss_cost_for_miss_rate",
    "miss_cost_for_size",
    "penalty_sweep",
]
