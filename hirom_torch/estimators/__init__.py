"""scikit-learn estimators that take label names or paths."""

from .base import HiromClassifier, hmc_scorer
from .per_label import PerLabelClassifier

__all__ = ["HiromClassifier", "PerLabelClassifier", "hmc_scorer"]
