"""The steps that every preprocessor has."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar


@dataclass(eq=False, repr=False)
class Preprocessor(ABC):
    """Fields hold NumPy arrays or JSON values, and are all that is saved."""

    batch_size: ClassVar[int] = 1024  # for prediction

    @abstractmethod
    def accept(self, raw: Any) -> Any:
        """Check what a user hands to `predict`, and give it the form that readers return."""

    def prepare(self, inputs: Any) -> Any:
        """The work worth doing once for rows that are used many times. The result is indexed by row."""
        return inputs

    @abstractmethod
    def batch(self, prepared: Any, training: bool = False) -> Any:
        """What the backbone takes, for some prepared rows."""

    def __call__(self, raw: Any) -> Any:
        return self.batch(self.prepare(self.accept(raw)))
