"""End-to-end training with Lightning."""

from ..metrics.classes import (
    HierarchicalF1,
    HierarchicalPrecision,
    HierarchicalRecall,
    HLoss,
    HMCLoss,
    MacroF1,
    MicroAP,
    Risk,
)
from .data import DataModule
from .task import Task

__all__ = [
    "DataModule",
    "HLoss",
    "HMCLoss",
    "HierarchicalF1",
    "HierarchicalPrecision",
    "HierarchicalRecall",
    "MacroF1",
    "MicroAP",
    "Risk",
    "Task",
]
