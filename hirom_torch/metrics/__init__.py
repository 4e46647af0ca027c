"""Scores as functions. `classes` has the torchmetrics classes over them, and is slow to import."""

from .cafa import fmax, smin
from .functions import (
    calibration_error,
    hierarchical_f1,
    hierarchical_precision,
    hierarchical_recall,
    macro_f1,
    micro_average_precision,
)

__all__ = [
    "calibration_error",
    "fmax",
    "hierarchical_f1",
    "hierarchical_precision",
    "hierarchical_recall",
    "macro_f1",
    "micro_average_precision",
    "smin",
]
