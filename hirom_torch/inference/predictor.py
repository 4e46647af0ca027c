"""From raw inputs to a batch's predictions."""

from collections.abc import Iterator
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from .._util import limits
from .._util.checks import check_count
from .._util.devices import evaluating, full_precision, to_device
from ..batch import Precomputed
from ..costs import PerLabel
from ..data.hugging_face import as_frame_if_table
from ..data.rows import Rows, take
from ..decoding.predictions import Branches, DensePredictions, Labels, Predictions
from ..errors import InputError
from ..inputs import kind_of
from ..inputs.base import require_input
from ..inputs.own import FunctionPreprocessor, Prepared, is_prepared
from ..inputs.pretrained import find_preparation
from ..model import HierarchicalClassifier
from ..scorers.shared_head.head import SharedHead

BATCH_CELLS = 1 << 21
MOST_LISTED_MISS_COST = 1e6


class Predictor:
    """Gives what one way of decoding needs. A model with many labels lists only those that can matter to it.

    Args:
        miss_cost: With `rule` and `options`, as in `model.decode`.
        k: How many ranked labels are needed.
        min_marginal: Labels above it are needed, whatever the decoding.
        only: With `exclude`, the branches to answer from.
        needs_all: Whether every label's probability is needed.

    Attributes:
        decoding: For `Predictions.decode`, with the model's own choices filled in.
        batch_size: Rows to predict at a time.
    """

    def __init__(
        self,
        model: HierarchicalClassifier,
        miss_cost: PerLabel | str | None = None,
        rule: str | None = None,
        *,
        k: int = 0,
        min_marginal: float = 1.0,
        only: Labels = None,
        exclude: Labels = None,
        batch_size: int | None = None,
        needs_all: bool = False,
        **options: Any,
    ) -> None:
        self.model = model
        self.k = min(check_count(k, "k"), len(model.hierarchy))
        self.branches = Branches(model.hierarchy, only, exclude) if only or exclude else None
        self.decoding: dict[str, Any] = {"miss_cost": model.resolve_miss_cost(miss_cost), "rule": rule or model.rule}

        has_options = any(options[name] is not None for name in options.keys() - {"time_limit"})
        is_plain = not (self.branches or needs_all or has_options)
        self.lists_labels = is_plain and _can_list(model) and self._goes_by_threshold()
        self.min_marginal = min(min_marginal, 1 / (1 + self.decoding["miss_cost"])) if self.lists_labels else 0.0

        self.decoding |= options
        self.batch_size = batch_size or self._usual_batch_size()

    def __call__(self, x: Any, fold: Tensor | None = None, inputs: Any = None) -> Predictions:
        """For what the backbone takes.

        Args:
            fold: For each row, the member that did not learn from it, and alone predicts it.
            inputs: The same rows as a reader returns them, if their familiarity is needed.
        """
        model = self.model
        head = model.head
        x, fold = to_device((x, head.checked_fold(fold)), model.device)
        familiarity = None if inputs is None else model.familiarity
        is_plain = fold is None and not isinstance(x, Precomputed) and not familiarity

        found: Any
        with evaluating(model):
            if isinstance(head, SharedHead):
                features = self.features(x)
                with full_precision(model.device):
                    found = head.predictions(features, fold, model.slope, model.shift)
                if head.lists_labels and not isinstance(x, Precomputed):
                    found = self._past_candidates(found, x)
            elif is_plain:  # through `forward`, which a subclass may have changed
                found = DensePredictions(model.hierarchy, model(x))
            else:
                features = self.features(x)
                outputs = model.calibrated(model.outputs(Precomputed(features), fold))
                found = DensePredictions(model.hierarchy, head.probs(outputs))

            found = found.within(self.branches) if self.branches else found
            if familiarity:
                found.familiarity = familiarity(head, features, inputs)
        return found

    def features(self, x: Any) -> Any:
        """The backbone's output, for the labels that it lists if it can."""
        backbone: Any = self.model.backbone
        with evaluating(self.model):
            if self.lists_labels and not isinstance(x, Precomputed):
                return backbone.listed(x)
            return self.model.features(to_device(x, self.model.device))

    def in_batches(self, inputs: Any, with_familiarity: bool = False) -> Iterator[Predictions]:
        """For inputs as a reader returns them."""
        return (self(x, inputs=part if with_familiarity else None) for part, x in self.input_batches(inputs))

    def input_batches(self, inputs: Any) -> Iterator[tuple[Any, Any]]:
        """Some of the inputs at a time, and what the backbone takes for them."""
        preprocessor = self.model.preprocessor
        for start in range(0, inputs.shape[0], self.batch_size):
            part = take(inputs, slice(start, start + self.batch_size))
            if isinstance(part, Prepared) or preprocessor is None:
                yield part, Prepared.of(part, self.model.slope.dtype).x
            else:
                yield part, preprocessor.of_inputs(part)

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

    def _past_candidates(self, found: Predictions, x: Any) -> Predictions:
        """More labels may be asked for than a row has candidates, or those of a branch in which it has none."""
        backbone: Any = self.model.backbone
        if self.branches:
            return found.with_tail(*to_device(backbone.likeliest(x, len(found.hierarchy)), torch.device("cpu")))

        is_candidate = (found.specific > 0) & found.in_places(found.hierarchy.leaves)
        if int(is_candidate.sum(1).min()) >= self.k:
            return found

        # Below every candidate, so that the ranking starts the same for any k.
        probabilities, labels = to_device(backbone.likeliest(x, self.k), torch.device("cpu"))
        least = found.specific.masked_fill(~is_candidate, 1).amin(1, keepdim=True)
        return found.with_tail(probabilities * least, labels)

    def _goes_by_threshold(self) -> bool:
        hierarchy = self.model.hierarchy
        rules = ["hirom", "non_empty", *["one_path"] * (hierarchy.is_exclusive and hierarchy.is_tree)]
        miss_cost = self.decoding["miss_cost"]
        return self.decoding["rule"] in rules and isinstance(miss_cost, float) and miss_cost < MOST_LISTED_MISS_COST

    def _usual_batch_size(self) -> int:
        """A row lists at most a few labels for each time that `min_marginal` goes into 1."""
        model = self.model
        most = model.preprocessor.batch_size if model.preprocessor else 256
        is_sparse = self.lists_labels and not model.backbone.scores_every_label

        cells = 1 / self.min_marginal + self.k if is_sparse else len(model.hierarchy)
        return max(1, min(most, int(BATCH_CELLS / cells)))


def _can_list(model: HierarchicalClassifier) -> bool:
    is_on_kernels = model.device.type == "cpu" and model.slope.dtype == torch.float32
    return isinstance(model.head, SharedHead) and model.head.lists_labels and is_on_kernels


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
