"""End-to-end training with Lightning."""

from typing import TYPE_CHECKING, Any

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
from .task import Task

if TYPE_CHECKING:
    from .data import DataModule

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


def __getattr__(name: str) -> Any:
    """The DataModule brings every file reader with it, which a `Task` does not need."""
    if name != "DataModule":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .data import DataModule

    return DataModule
