"""A model whose input is another classifier's logits. Its head learns nothing, and only calibration changes it."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .backbones import Linear
from .data.options import ReadOptions
from .data.rows import Schema
from .errors import InputError
from .heads.base import Head, HeldOut, MarginalHead
from .heads.sigmoid import platt_scaling
from .heads.softmax import SoftmaxHead
from .hierarchy import Hierarchy
from .inputs.scores import SCORE_KINDS, ScoresPreprocessor, labels_of_columns
from .model import HierarchicalClassifier

NO_SCORE = -30.0


class GivenSoftmax(SoftmaxHead):
    """Each column is a terminal, and an inner label's marginal is the sum of those below it.

    Args:
        labels: Of each column.
    """

    column: Tensor

    def __init__(self, hierarchy: Hierarchy, width: int, members: int, labels: Sequence[int]) -> None:
        super().__init__(hierarchy, 0)
        del self.weight, self.bias
        self.width = width
        self.config = {"labels": list(labels)}
        self.keep(False, column=_score_columns(hierarchy, labels))
        self.can_end.copy_(F.pad(self.column < width, (0, 1)))

    def member_outputs(self, features: Tensor) -> Tensor:
        return self(features)[None]

    def forward(self, features: Tensor, fold: Tensor | None = None) -> Tensor:
        return _by_label(features.log_softmax(-1), self.column)

    def fit_calibration(self, held_out: Sequence[HeldOut]) -> tuple[Tensor, Tensor]:
        """The temperature of least loss. A row whose label has no column is wrong at any, and is left out."""
        parts = []
        for part in held_out:
            has_column = (self._true_terminals(part.target, part.known) & self.can_end.bool()).any(1)
            parts.append(part._replace(weights=part.weights * has_column))

        if not any(part.weights.any() for part in parts):
            raise InputError("no row's label has a column among the scores")
        return Head.fit_calibration(self, parts)


class GivenSigmoids(MarginalHead):
    """Each column is a label's marginal. An inner label without one is on if any of its children is.

    Where a label scores above its parent, the two meet half way.
    """

    column: Tensor

    def __init__(self, hierarchy: Hierarchy, width: int, members: int, labels: Sequence[int]) -> None:
        super().__init__(hierarchy, width)
        self.config = {"labels": list(labels)}
        self.keep(False, column=_score_columns(hierarchy, labels))

    def member_outputs(self, features: Tensor) -> Tensor:
        return _by_label(features, self.column)[None]

    def marginals(self, outputs: Tensor) -> Tensor:
        own = outputs.sigmoid()
        any_below = 1 - self.graph.sum_below(F.logsigmoid(-outputs)).exp()
        filled = torch.where(self.column < self.width, own, any_below)

        highest_below = self.graph.max_below(filled)
        lowest_above = self.graph.accumulate(torch.where(self.column < self.width, own, highest_below), torch.minimum)
        return (highest_below + lowest_above) / 2

    def fit_calibration(self, held_out: Sequence[HeldOut]) -> tuple[Tensor, Tensor]:
        slope, shift = platt_scaling(held_out, self._scored_cells, self.hierarchy)
        has_column = self.column.cpu() < self.width
        return torch.where(has_column, slope, 1.0), shift * has_column

    def _scored_cells(self, target: Tensor, known: Tensor | None) -> Tensor:
        return (self.column < self.width) & (torch.ones_like(target) if known is None else known)


HEADS: dict[str, type[Head]] = {"given_softmax": GivenSoftmax, "given_sigmoids": GivenSigmoids}


def _score_columns(hierarchy: Hierarchy, labels: Sequence[int]) -> Tensor:
    """Each label's column, or the number of columns."""
    indices = torch.full((len(hierarchy),), len(labels))
    indices[list(labels)] = torch.arange(len(labels))
    return indices


def _by_label(logits: Tensor, indices: Tensor) -> Tensor:
    return F.pad(logits, (0, 1), value=NO_SCORE).index_select(-1, indices)


def from_scores(
    hierarchy: Hierarchy,
    columns: Sequence[str] | Mapping[Any, str],
    kind: str = "softmax",
    *,
    exclusive: bool | None = None,
    miss_cost: float = 1.0,
) -> HierarchicalClassifier:
    """Turn any classifier's outputs into consistent answers of least expected cost.

    With labelled rows, `hr.calibrate` corrects its probabilities. It saves, serves and exports like any other model.

    Args:
        hierarchy: The labels.
        columns: The label of each of the classifier's outputs, in their order, such as its `classes_`. They may share
            a prefix, such as `p_`. Or a dictionary to each label from its column's name, or from its output's
            number, as a model's `id2label` is.
        kind: `softmax` for probabilities that add up to 1, `sigmoid` for a probability for each label, or `logits`.
        exclusive: For `logits`, whether they go under a softmax. Default: true.
        miss_cost: What `decode` uses unless told otherwise.

    Returns:
        A model that predicts from an array, a tensor, a DataFrame or a file of those scores.

    >>> flat = hr.from_scores(h, ["animal > dog", "animal > cat", "plant"])
    >>> flat.predict([[0.3, 0.3, 0.4], [0.8, 0.1, 0.1]])
    [['animal'], ['animal > dog']]
    """
    if kind not in SCORE_KINDS:
        raise InputError(f"the scores' kind must be {', '.join(SCORE_KINDS)}; found {kind!r}")
    if isinstance(columns, str) or not len(columns):
        raise InputError("columns must name the label of each score")

    if isinstance(columns, Mapping) and all(str(key).isdecimal() for key in columns):
        columns = {key: columns[key] for key in sorted(columns, key=int)}

    is_softmax = kind == "softmax" or (kind == "logits" and exclusive is not False)
    names = list(map(str, columns))
    head = partial(GivenSoftmax if is_softmax else GivenSigmoids, labels=labels_of_columns(columns, hierarchy))
    preprocessor = ScoresPreprocessor(names, kind)

    model = HierarchicalClassifier(
        Linear(len(names)), hierarchy, preprocessor=preprocessor, head=head, miss_cost=miss_cost
    )
    model.schema = Schema("scores", dict.fromkeys(names, "number"), ReadOptions(score_kind=kind))
    model.rule = "hirom"
    return model.eval()
