"""`HierarchicalClassifier`: from raw inputs to decisions, through a `ProbabilityModel` and the decoder."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Unpack

import numpy as np
import pandas as pd
from torch import Tensor, nn

from .. import storage
from .._util import limits
from .._util.checks import check_count
from .._util.devices import choose_device
from .._util.files import PathLike
from ..backbones.lora import add_lora, with_lora_merged
from ..costs import PerLabel, check_miss_cost, per_label
from ..data.hugging_face import as_frame_if_table
from ..data.provenance import Provenance
from ..data.rows import Rows, Schema, take
from ..decoding import decode, default_rule
from ..decoding.acceptance import Acceptance
from ..decoding.branches import Branches, Labels
from ..decoding.rules import RuleOptions
from ..errors import InputError
from ..familiarity import Familiarity
from ..heads import Head, HeadChoice
from ..hierarchy import Hierarchy
from ..inputs import Preprocessor, kind_of
from ..inputs.base import require_input
from ..inputs.own import FunctionPreprocessor, Prepared, is_prepared
from ..inputs.pretrained import PRETRAINED_OPTIONS, input_of_module, pretrained_input
from .predictor import Predictor
from .probabilities import ProbabilityModel


class HierarchicalClassifier(ProbabilityModel):
    """Maps inputs to each label's probability given its parents, and those to label sets.

    Args:
        backbone: Any module that returns (rows, width) features.
        hierarchy: The labels, and the rule for their marginals.
        width: The backbone's output width, if neither its `out_features` nor its last layer shows it.
        miss_cost: What `decode` uses unless told otherwise.
        preprocessor: Turns what `predict` is given into what the backbone takes.
        unknown_below: Whether a target that stops at an inner label says nothing about its children.
        head: A name in `hirom_torch.heads.HEADS`, a `Head`, or its class. Default: masked sigmoids.
        exclusive: Whether each row has one path, for which the default head is a softmax.
        members: How many members' features the backbone returns side by side. Default: 1, or that of an `MLP`.
        prepare: In place of `preprocessor`, a function from a list of texts, images or records to what the backbone
            takes. Default: the backbone's own `prepare`, or the tokenizer or processor of a Hugging Face model.

    Attributes:
        miss_cost: The default. Set it to a dictionary or a vector to give labels their own, as `label_miss_costs`.
        costs: What each label's mistakes weigh. Set it to a dictionary or a vector to change them.
        miss_costs: Named miss costs. `fit` and `calibrate` store `balanced` and `best_f1`.
        excess: Under the product over all ancestors of a DAG, how much more often each label was true on
            held-out rows than its marginal said. Otherwise zero.
        label_counts: Per label, the training rows that have it and those that its head learned from.
        rule: What `decode` uses unless told otherwise: `hirom`, or `one_path` for an exclusive model. `fit` takes
            `non_empty` where rows always have a label.
        acceptance: The thresholds behind `accepted` and `safe_label`, from `diagnose` with a precision.
        familiarity: What gives each answer its `familiarity`. `fit` and `calibrate` make it.
        settings: How it was fitted, for people to read.

    >>> own = hr.HierarchicalClassifier(torch.nn.Linear(8, 16), h)
    >>> x = torch.randn(1, 8)
    >>> own.loss(x, target).backward()
    >>> own.decode(own(x), miss_cost=5).shape
    torch.Size([1, 4])
    """

    def __init__(
        self,
        backbone: nn.Module,
        hierarchy: Hierarchy,
        width: int | None = None,
        *,
        miss_cost: float = 1.0,
        preprocessor: Preprocessor | None = None,
        unknown_below: bool = False,
        head: HeadChoice | None = None,
        exclusive: bool = False,
        members: int | None = None,
        prepare: Callable[[list[Any]], Any] | None = None,
    ) -> None:
        super().__init__(backbone, hierarchy, width, unknown_below, head, exclusive, members)
        prepare = prepare or (None if preprocessor else getattr(backbone, "prepare", None))
        self.preprocessor = FunctionPreprocessor(prepare) if prepare else preprocessor
        self.label_miss_costs: dict[str, float] = {}
        self.schema: Schema | None = None
        self.miss_costs: dict[str, float] = {}
        self.miss_cost = miss_cost
        self.rule = default_rule(self.hierarchy)
        self.acceptance: Acceptance | None = None
        self.familiarity: Familiarity | None = None
        self.provenance = Provenance()
        self.rehearsal: np.ndarray | None = None  # for `heads.rehearsing`
        self.settings: dict[str, Any] = {}

    @classmethod
    def from_pretrained(
        cls, name: str, hierarchy: Hierarchy, *, lora_rank: int | None = None, **options: Any
    ) -> "HierarchicalClassifier":
        """A pretrained encoder under a new head, with the encoder's own preparation of texts or images.

        Args:
            name: Any name of a pretrained backbone that `fit` takes.
            hierarchy: The labels.
            lora_rank: Train only LoRA's adapters of this rank, and the head. `save` merges them in.
            options: `pretrained`, `image_size`, `augment`, `max_tokens`, `pooling` and `prefix`, as in `fit`; `kind`,
                if a model for both images and texts is to read `text`; and the arguments of the constructor.

        Returns:
            The model, in training mode.
        """
        choices = {key: options.pop(key) for key in PRETRAINED_OPTIONS if key in options}
        schema, (preprocessor, encoder) = pretrained_input(name, **choices)
        if lora_rank:
            add_lora(encoder, lora_rank)

        model = cls(encoder, hierarchy, preprocessor=preprocessor, **options)
        model.schema = schema
        return model.train()

    @property
    def miss_cost(self) -> float:
        return self._miss_cost

    @miss_cost.setter
    def miss_cost(self, value: PerLabel | str) -> None:
        found = self.resolve_miss_cost(value)
        if isinstance(found, float):
            self._miss_cost = found
            return

        self.label_miss_costs = _differing(found, self._miss_cost, self.hierarchy)
        self.acceptance = None

    @property
    def costs(self) -> Tensor:
        return self.hierarchy.costs

    @costs.setter
    def costs(self, value: PerLabel | None) -> None:
        shares = self.hierarchy.replace(costs=None).costs
        found = shares if value is None else per_label(value, "costs", self.hierarchy, shares)
        self.hierarchy = self.head.hierarchy = self.hierarchy.replace(costs=_differing(found, shares, self.hierarchy))
        self.acceptance = None

    def reset_calibration(self) -> None:
        super().reset_calibration()
        self.acceptance = None

    def decode(
        self,
        probs: Tensor,
        miss_cost: PerLabel | str | None = None,
        max_labels: int | None = None,
        rule: str | None = None,
        **options: Unpack[RuleOptions],
    ) -> Tensor:
        """`hr.decode` with the model's own miss cost and rule.

        Args:
            probs: Conditional probabilities, of shape (..., labels).
            miss_cost: A number, one per label, or a name in `miss_costs`. Default: the model's own.
            max_labels: The most labels in a row, ancestors included.
            rule: As in `hr.decode`. Default: the model's own.
            options: Further arguments of `hr.decode`.

        Returns:
            Closed label sets: `bool` of shape (..., labels).
        """
        miss_cost = self.resolve_miss_cost(miss_cost)
        return decode(probs, self.hierarchy, miss_cost, max_labels, rule or self.rule, **options)

    def resolve_miss_cost(self, miss_cost: PerLabel | str | None) -> float | Tensor:
        if miss_cost is None and not self.label_miss_costs:
            return self._miss_cost

        miss_cost = self.label_miss_costs if miss_cost is None else miss_cost

        if isinstance(miss_cost, str):
            if miss_cost not in self.miss_costs:
                names = " or ".join(["a number", *self.miss_costs])
                raise InputError(f"for this model miss_cost must be {names}; found {miss_cost!r}")
            return self.miss_costs[miss_cost]

        for_other_labels = self._miss_cost if isinstance(miss_cost, Mapping) else 1
        return check_miss_cost(miss_cost, self.hierarchy, for_other_labels)

    def predict(
        self,
        raw: Any,
        *,
        most_specific: bool = True,
        only: Labels = None,
        exclude: Labels = None,
        miss_cost: PerLabel | str | None = None,
        max_labels: int | None = None,
        rule: str | None = None,
        **options: Unpack[RuleOptions],
    ) -> list[list[str]]:
        """From raw inputs to label names.

        Args:
            raw: Texts, sequences, images, an array, a sparse matrix, a table or dictionaries, as in training.
            most_specific: Whether to leave out the ancestors of other answers.
            only: Branches to answer from.
            exclude: Branches never to answer from.
            miss_cost: A number, one per label, or a name in `miss_costs`. Default: the model's own.
            max_labels: The most labels in a row, ancestors included.
            rule: As in `hr.decode`. Default: the model's own.
            options: Further arguments of `hr.decode`.

        Returns:
            For each row, its labels in the hierarchy's order.

        >>> model.predict(["green tea"])
        [['Drinks > Tea']]
        """
        branches = Branches.of(self.hierarchy, only, exclude)
        predictor = Predictor(self, miss_cost, rule, branches=branches, max_labels=max_labels, **options)
        names = self.hierarchy.names
        return [
            [names[label] for label, _ in row]
            for predictions in predictor.in_batches(self.accept(raw))
            for row in predictions.chosen(predictions.decode(**predictor.decoding), most_specific)
        ]

    def rank(
        self, raw: Any, k: int = 5, *, only: Labels = None, exclude: Labels = None
    ) -> list[list[tuple[str, float]]]:
        """Order labels by the probability that each is one of a row's most specific.

        Args:
            raw: Texts, sequences, images, an array, a sparse matrix, a table or dictionaries, as in training.
            k: How many labels a row.
            only: Branches to answer from.
            exclude: Branches never to answer from.

        Returns:
            For each row, pairs of a label and that probability, best first.

        >>> model.rank(["green tea"], k=2)[0][0][0]
        'Drinks > Tea'
        """
        k = min(check_count(k, "k"), len(self.hierarchy))
        predictor = Predictor(self, 1.0, "hirom", k=k, branches=Branches.of(self.hierarchy, only, exclude))
        names = self.hierarchy.names
        return [
            [(names[label], probability) for label, probability in row]
            for predictions in predictor.in_batches(self.accept(raw))
            for row in predictions.ranked(k)
        ]

    def predict_probs(self, raw: Any) -> Tensor:
        """From raw inputs to conditional probabilities. A request that memory cannot hold is refused.

        Args:
            raw: Texts, sequences, images, an array, a sparse matrix, a table or dictionaries, as in training.

        Returns:
            `probs` of shape (rows, labels), on the model's device.
        """
        inputs = self.accept(raw)
        limits.check_dense(inputs.shape[0], len(self.hierarchy))
        return Predictor(self, needs_all=True).probs(inputs)

    def prepare(self, raw: Any, augment: bool = False) -> Any:
        """From raw inputs to the batch that the model takes.

        Args:
            raw: Texts, images or records.
            augment: Whether images are cropped, mirrored and tinted at random, as for training.

        Returns:
            A tensor or several, on the CPU. The model moves them to its device.
        """
        if isinstance(self.preprocessor, FunctionPreprocessor) and self.schema is None:
            self.schema = self.preprocessor.learn_from(raw)

        inputs = self.accept(raw)
        if isinstance(inputs, Prepared):
            return inputs.x
        assert self.preprocessor is not None
        return self.preprocessor.batch(self.preprocessor.prepare(inputs), augment)

    def save(self, folder: PathLike) -> None:
        """Write a model folder that `hr.load` opens. An earlier model there is replaced in one step."""
        self._find_preparation()
        storage.write(folder, *storage.describe(with_lora_merged(self)))

    def extra_repr(self) -> str:
        return f"{self.hierarchy!r}, miss_cost={self.miss_cost:.4g}"

    def accept(self, raw: Any) -> Any:
        """Check what `predict` is given, and give it the form that readers return."""
        if is_prepared(raw):
            return Prepared.of(raw, self.slope.dtype)

        self._find_preparation()
        raw = as_frame_if_table(raw, self.schema.columns if self.schema else ())
        if self.schema and _is_records(raw):
            raw = kind_of(self.schema).select_records([raw] if isinstance(raw, dict) else raw, self.schema)
        elif self.schema and isinstance(raw, pd.DataFrame):
            raw = kind_of(self.schema).select(raw, self.schema)

        if self.preprocessor is None:
            return Prepared.of(raw, self.slope.dtype)
        inputs = self.preprocessor.accept(raw)
        if self.schema and self.preprocessor.reads_files:
            require_input(kind_of(self.schema).lacks_input(inputs, self.schema))
        return inputs

    def adopt_schema(self, rows: Rows) -> None:
        """A model that was built in Python takes the columns of the first rows that it meets."""
        if self.schema is None:
            self._find_preparation()
        if self.schema is not None:
            return

        if isinstance(self.preprocessor, FunctionPreprocessor):
            self.preprocessor.takes_images = rows.schema.kind == "image"
        self.check_fits(take(rows.inputs, slice(1)))
        self.schema = rows.schema

    def check_fits(self, raw: Any) -> None:
        """Only running a backbone of the user's own can show whether it takes these inputs."""
        try:
            Predictor(self, needs_all=True).probs(self.accept(raw))
        except (RuntimeError, TypeError, KeyError, AttributeError) as error:
            raise InputError(f"the model's backbone cannot take these inputs: {error}") from error

    def _find_preparation(self) -> None:
        """Only when it is needed, since that may take a download."""
        if self.preprocessor is None and (found := input_of_module(self.backbone)):
            self.schema, self.preprocessor = found


def require_model(model: Any) -> None:
    if not isinstance(getattr(model, "head", None), Head):
        raise InputError(
            f"the first argument must be a model; found {type(model).__name__}. "
            "For another classifier's scores, hr.from_scores makes one"
        )


def _differing(values: Tensor, usual: Tensor | float, hierarchy: Hierarchy) -> dict[str, float]:
    return {hierarchy.names[label]: float(values[label]) for label in (values != usual).nonzero()[:, 0].tolist()}


def _is_records(raw: Any) -> bool:
    return isinstance(raw, dict) or (isinstance(raw, list) and bool(raw) and isinstance(raw[0], dict))


def load(
    folder: PathLike,
    backbone: nn.Module | None = None,
    device: str = "cpu",
    *,
    head: HeadChoice | None = None,
    prepare: Callable[[list[Any]], Any] | None = None,
) -> HierarchicalClassifier:
    """Open a model folder. No code from it is run, and nothing is downloaded.

    Args:
        folder: What `model.save` or `hirom fit` wrote, in this release or an earlier one.
        backbone: For a model with a backbone of your own, a fresh instance of it.
        device: Such as `cpu`, `cuda` or `auto`.
        head: For a head that is not in `hirom_torch.heads.HEADS`, its class.
        prepare: For a model that had a function of your own to prepare its inputs, that function.

    Returns:
        The model, ready to predict.

    >>> model.save("shop")
    >>> hr.load("shop").predict(["wood saw"])
    [['Tools > Saws']]
    """
    model = storage.rebuild(folder, HierarchicalClassifier, backbone, head)
    if isinstance(model.preprocessor, FunctionPreprocessor) or prepare:
        own = model.preprocessor if isinstance(model.preprocessor, FunctionPreprocessor) else FunctionPreprocessor()
        model.preprocessor = replace(own, function=prepare or getattr(backbone, "prepare", None))
    return model.to(choose_device(device)).eval()
