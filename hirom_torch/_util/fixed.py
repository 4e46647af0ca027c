"""A module's tensors that are never trained."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


class Fixed(nn.Module):
    """Its kept tensors are saved and moved as buffers are, but `buffers()` does not list them.

    Weight averaging would round a buffer of whole numbers down, and DDP would broadcast it at every step.
    """

    def __init__(self) -> None:
        super().__init__()
        self._kept: set[str] = set()

    def keep(self, is_saved: bool = True, /, **values: Tensor | np.ndarray) -> None:
        """Make these attributes that move with the model, and by default are saved with it."""
        vars(self).update({name: torch.as_tensor(value).contiguous() for name, value in values.items()})
        self._kept.update(values)
        self._non_persistent_buffers_set.update(() if is_saved else values)

    def kept(self) -> dict[str, Tensor]:
        return {name: vars(self)[name] for name in sorted(self._kept)}

    def _apply(self, *args: Any, **options: Any) -> Any:
        return self._as_buffers(super()._apply, *args, **options)

    def _save_to_state_dict(self, *args: Any) -> None:
        self._as_buffers(super()._save_to_state_dict, *args)

    def _load_from_state_dict(self, *args: Any) -> None:
        self._as_buffers(super()._load_from_state_dict, *args)

    def _as_buffers(self, work: Callable[..., Any], *args: Any, **options: Any) -> Any:
        self._buffers.update(self.kept())
        try:
            return work(*args, **options)
        finally:
            vars(self).update({name: self._buffers.pop(name) for name in self._kept})
