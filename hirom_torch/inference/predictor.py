"""From raw inputs to a batch's predictions."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from .._util import limits
from .._util.checks import check_count
from .._util.devices import evaluating, to_device
from ..backbones import TextEncoder
from ..backbones.batching import SORTED_ROWS
from ..costs import PerLabel
from ..data.hugging_face import as_frame_if_table
from ..data.rows import MAIN, Rows, take
from ..decoding.predictions import Branches, Labels, Predictions, goes_by_threshold
from ..errors import InputError
from ..inputs import kind_of
from ..inputs.base import Preprocessor, require_input
from ..inputs.loading import GPU_BATCHES, loaded
from ..inputs.own import FunctionPreprocessor, Prepared, is_prepared
from ..inputs.pretrained import find_preparation
from ..model import HierarchicalClassifier

BATCH_ENTRIES = 1 << 21
BATCH_CHARACTERS = 2_000_000


class Predictor:
    """Gives what one way of decoding needs. A model with many labels lists only those that can matter to it.

    Args:
        miss_cost: With `rule` and `options`, as in `model.decode`.
        k: How many ranked labels are needed.
        only: With `exclude`, the branches to answer from.
        needs_all: Whether every label's probability is needed.

    Attributes:
        decoding: For `Predictions.decode`, with the model's own choices filled in.
        batch_size: Rows that the model can take in one pass.
    """

    def __init__(
        self,
        model: HierarchicalClassifier,
        miss_cost: PerLabel | str | None = None,
        rule: str | None = None,
        *,
        k: int = 0,
        only: Labels = None,
        exclude: Labels = None,
        batch_size: int | None = None,
        needs_all: bool = False,
        **options: Any,
    ) -> None:
        self.model = model
        self.k = min(check_count(k, "k"), len(model.hierarchy))
        self.branches = Branches(model.hierarchy, only, exclude) if only or exclude else None
        rule = rule or model.rule
        self.decoding: dict[str, Any] = {"miss_cost": model.resolve_miss_cost(miss_cost, rule), "rule": rule}
        self.decoding |= options

        is_plain = not (self.branches or needs_all) and goes_by_threshold(model.hierarchy, **self.decoding)
        self.has_candidates = is_plain and model.has_candidates
        self.batch_size = batch_size or self._fitting(self._usual_batch_size())

        sorts_rows = isinstance(getattr(model.backbone, "encoder", model.backbone), TextEncoder)
        self._most_rows = self._fitting(SORTED_ROWS) if sorts_rows and not batch_size else self.batch_size

    def __call__(self, x: Any, fold: Tensor | None = None, inputs: Any = None) -> Predictions:
        """For what the backbone takes.

        Args:
            fold: For each row, the member that did not learn from it, and alone predicts it.
            inputs: The same rows as a reader returns them, if their familiarity is needed.
        """
        model = self.model
        fold = model.head.checked_fold(fold)
        familiarity = None if inputs is None else model.familiarity

        with evaluating(model):
            features = model.prediction_features(x) if familiarity else None
            found = model.predictions(x, features, fold, self.k, self.branches)
            found = found.down_to(1 / (1 + self.decoding["miss_cost"])) if self.has_candidates else found.dense()
            found = found.within(self.branches) if self.branches else found
            if familiarity:
                found.familiarity = familiarity(model, features, inputs)
        return found

    def in_batches(self, inputs: Any, with_familiarity: bool = False) -> Iterator[Predictions]:
        """For inputs as a reader returns them."""
        return (self(x, inputs=part if with_familiarity else None) for part, x in self.input_batches(inputs))

    def input_batches(self, inputs: Any) -> Iterator[tuple[Any, Any]]:
        """Some of the inputs at a time, and what the backbone takes for them."""
        preprocessor = self.model.preprocessor
        slices = list(self.slices(inputs))
        parts = (take(inputs, rows) for rows in slices)
        if isinstance(inputs, Prepared) or preprocessor is None:
            return ((part, Prepared.of(part, self.model.slope.dtype).x) for part in parts)

        def batch_of(own: Preprocessor, rows: slice) -> Any:
            return own.of_inputs(take(inputs, rows))

        batches = loaded(preprocessor, batch_of, slices, inputs.shape[0], self.model.device)
        return zip(parts, batches, strict=True)

    def slices(self, inputs: Any) -> Iterator[slice]:
        """Of `batch_size` rows, or of more for an encoder that makes its own passes; fewer where texts are long."""
        count = inputs.shape[0]
        cells = inputs.get(MAIN, ()) if isinstance(inputs, pd.DataFrame) else inputs
        has_texts = count > 1 and isinstance(cells, np.ndarray | pd.Series) and cells.dtype == object
        ends = np.cumsum([0, *(len(cell) if isinstance(cell, str) else 0 for cell in cells)]) if has_texts else None

        start = 0
        while start < count:
            fitting = count if ends is None else int(ends.searchsorted(ends[start] + BATCH_CHARACTERS, "right")) - 1
            stop = min(start + self._most_rows, max(start + 1, fitting))
            yield slice(start, stop)
            start = stop

    def names(self, raw: Any, most_specific: bool) -> list[list[str]]:
        batches = self.in_batches(accept(self.model, raw))
        rows = (row for found in batches for row in found.chosen(found.decode(**self.decoding), most_specific))
        return [[self.model.hierarchy.names[label] for label, _ in row] for row in rows]

    def ranking(self, raw: Any) -> list[list[tuple[str, float]]]:
        rows = (row for found in self.in_batches(accept(self.model, raw)) for row in found.ranked(self.k))
        return [[(self.model.hierarchy.names[label], probability) for label, probability in row] for row in rows]

    def probs(self, raw: Any) -> Tensor:
        """Of all labels, on the model's device."""
        model = self.model
        inputs = accept(model, raw)
        limits.check_dense(inputs.shape[0], len(model.hierarchy))

        with evaluating(model):
            batches = [model(to_device(x, model.device)) for _, x in self.input_batches(inputs)]
        return torch.cat([model.slope.new_zeros(0, len(model.hierarchy)), *batches])

    def _usual_batch_size(self) -> int:
        most = self.model.preprocessor.batch_size if self.model.preprocessor else 256
        reads_files = getattr(self.model.preprocessor, "reads_files", False)
        return most * GPU_BATCHES if reads_files and self.model.device.type != "cpu" else most

    def _fitting(self, most: int) -> int:
        listed = self.k + int(min(len(self.model.hierarchy), self.decoding["miss_cost"])) if self.has_candidates else 0
        return max(1, min(most, BATCH_ENTRIES // self.model.entries_a_row(listed, not self.has_candidates)))


def accept(model: HierarchicalClassifier, raw: Any) -> Any:
    """Check what `predict` is given, and give it the form that readers return."""
    if is_prepared(raw):
        return Prepared.of(raw, model.slope.dtype)

    find_preparation(model)
    schema = model.schema
    raw = as_frame_if_table(raw, schema.columns if schema else ())
    records = [raw] if isinstance(raw, dict) else raw
    if schema and isinstance(records, list) and records and isinstance(records[0], dict):
        raw = kind_of(schema).select_records(records, schema)
    elif schema and isinstance(raw, pd.DataFrame):
        raw = kind_of(schema).select(raw, schema)

    if model.preprocessor is None:
        return Prepared.of(raw, model.slope.dtype)
    inputs = model.preprocessor.accept(raw)
    if schema and model.preprocessor.reads_files:
        require_input(kind_of(schema).lacks_input(inputs, schema))
    return inputs


def prepare(model: HierarchicalClassifier, raw: Any, augment: bool) -> Any:
    if isinstance(model.preprocessor, FunctionPreprocessor) and model.schema is None:
        model.schema = model.preprocessor.learn_from(raw)

    inputs = accept(model, raw)
    if isinstance(inputs, Prepared):
        return inputs.x
    assert model.preprocessor is not None
    return model.preprocessor.batch(model.preprocessor.prepare(inputs), augment)


def adopt_schema(model: HierarchicalClassifier, rows: Rows) -> None:
    """A model that was built in Python takes the columns of the first rows that it meets."""
    find_preparation(model)
    if model.schema is not None:
        return

    if isinstance(model.preprocessor, FunctionPreprocessor):
        model.preprocessor.takes_images = rows.schema.kind == "image"
    check_fits(model, take(rows.inputs, slice(1)))
    model.schema = rows.schema


def check_fits(model: HierarchicalClassifier, raw: Any) -> None:
    """Only running a backbone of the user's own can show whether it takes these inputs."""
    try:
        model.predict_probs(raw)
    except (RuntimeError, TypeError, KeyError, AttributeError) as error:
        raise InputError(f"the model's backbone cannot take these inputs: {error}") from error
