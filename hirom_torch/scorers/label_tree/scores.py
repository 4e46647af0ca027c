"""The linear score of each node of a label tree."""

from typing import Any

import numpy as np
from torch import Tensor

from ..._util import limits
from ..._util.checks import is_capturing
from ...backbones import SparseWeights
from .descent import Weights


class TreeScores(SparseWeights):
    """A descent reads its weights without running it."""

    def __init__(self, matrix: Any = None, bias: np.ndarray | None = None, **config: Any) -> None:
        super().__init__(matrix, bias)
        self.config = config

    def forward(self, bags: Any) -> Tensor:
        if not is_capturing():
            limits.check_dense(len(bags[1]), len(self.bias))
        return self.product(bags)

    def as_arrays(self) -> Weights:
        return Weights(self.starts.numpy(), self.entry_columns.numpy(), self.entry_weights.numpy(), self.bias.numpy())
