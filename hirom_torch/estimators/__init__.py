"""scikit-learn estimators that take label names or paths."""

from .base import hmc_scorer
from .per_label import PerLabelClassifier
from .recipe import HiromClassifier

__all__ = ["HiromClassifier", "PerLabelClassifier", "hmc_scorer"]
