"""Classification trees under asymmetric penalties, grown and pruned as R's rpart does it."""

from .estimator import CostSensitiveTree
from .problems import label_problem
from .sweep import PenaltySweep, penalty_sweep

__all__ = ["CostSensitiveTree", "PenaltySweep", "label_problem", "penalty_sweep"]
