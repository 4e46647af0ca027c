"""What learns from fixed features. Each scorer gives every label a score, and the shared head weighs them.

A new scorer is a subclass of `Scorer`, and a line in `SCORERS`.
"""

from .backbone import Scorers
from .base import Features, Prior, Scorer, TrainingSet
from .table import SCORERS

__all__ = ["SCORERS", "Features", "Prior", "TrainingSet", "Scorer", "Scorers"]
