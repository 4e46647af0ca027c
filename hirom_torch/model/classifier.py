"""`HierarchicalClassifier`: from raw inputs to decisions, through a `ProbabilityModel` and the decoder."""

from collections.abc import Mapping
from typing import Any, Unpack

import numpy as np
import pandas as pd
from torch import Tensor, nn

from .. import storage
from .._util import limits
from .._util.checks import as_tensor, check_count
from .._util.devices import choose_device
from .._util.files import PathLike
from ..costs import PerLabel, check_miss_cost
from ..data.provenance import Provenance
from ..data.rows import Schema
from ..decoding import decode, default_rule
from ..decoding.acceptance import Acceptance
from ..decoding.branches import Branches, Labels
from ..decoding.rules import RuleOptions
from ..errors import InputError
from ..familiarity import Familiarity
from ..heads import HeadChoice
from ..hierarchy import Hierarchy
from ..inputs import Preprocessor, kind_of
from ..inputs.base import require_input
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

    Attributes:
        miss_costs: Named miss costs. `fit` and `calibrate` store `balanced` and `best_f1`.
        excess: Under the product over all ancestors of a DAG, how much more often each label was true on
            held-out rows than its marginal said. Otherwise zero.
        label_counts: Per label, the training rows that have it and those that its head learned from.
        rule: What `decode` uses unless told otherwise: `hirom`, or `one_path` for an exclusive model. `fit` takes
            `non_empty` where rows always have a label.
        acceptance: The thresholds behind `accepted` and `safe_label`, from `diagnose` with a precision.
        familiarity: What gives each answer its `familiarity`. Only `fit` makes it.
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
    ) -> None:
        super().__init__(backbone, hierarchy, width, unknown_below, head, exclusive, members)
        self.preprocessor = preprocessor
        self.schema: Schema | None = None
        self.miss_costs: dict[str, float] = {}
        self.miss_cost = miss_cost
        self.rule = default_rule(self.hierarchy)
        self.acceptance: Acceptance | None = None
        self.familiarity: Familiarity | None = None
        self.provenance = Provenance()
        self.rehearsal: np.ndarray | None = None  # for `heads.rehearsing`
        self.settings: dict[str, Any] = {}

    @property
    def miss_cost(self) -> float:
        return self._miss_cost

    @miss_cost.setter
    def miss_cost(self, value: float | str) -> None:
        number = self.resolve_miss_cost(value)
        if not isinstance(number, float):
            raise InputError("a model keeps one miss_cost; give one per label to decode")
        self._miss_cost = number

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
        if miss_cost is None:
            return self._miss_cost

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
            raw: Texts, sequences, images, an array, a sparse matrix, a DataFrame or dictionaries, as in training.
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
            raw: Texts, sequences, images, an array, a sparse matrix, a DataFrame or dictionaries, as in training.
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
            raw: Texts, sequences, images, an array, a sparse matrix, a DataFrame or dictionaries, as in training.

        Returns:
            `probs` of shape (rows, labels), on the model's device.
        """
        inputs = self.accept(raw)
        limits.check_dense(inputs.shape[0], len(self.hierarchy))
        return Predictor(self, needs_all=True).probs(inputs)

    def save(self, folder: PathLike) -> None:
        """Write a model folder that `hr.load` opens. An earlier model there is replaced in one step."""
        storage.write(folder, *storage.describe(self))

    def extra_repr(self) -> str:
        return f"{self.hierarchy!r}, miss_cost={self.miss_cost:.4g}"

    def accept(self, raw: Any) -> Any:
        """Check what `predict` is given, and give it the form that readers return."""
        if self.schema and _is_records(raw):
            raw = kind_of(self.schema).select_records([raw] if isinstance(raw, dict) else raw, self.schema)
        elif self.schema and isinstance(raw, pd.DataFrame):
            raw = kind_of(self.schema).select(raw, self.schema)
        if self.preprocessor:
            inputs = self.preprocessor.accept(raw)
            if self.schema and self.preprocessor.reads_files:
                require_input(kind_of(self.schema).lacks_input(inputs, self.schema))
            return inputs

        x = as_tensor(raw, "the input")
        if x.is_floating_point():
            x = x.to(self.slope.dtype)
        return x[None] if x.ndim == 1 else x


def _is_records(raw: Any) -> bool:
    return isinstance(raw, dict) or (isinstance(raw, list) and bool(raw) and isinstance(raw[0], dict))


def load(
    folder: PathLike, backbone: nn.Module | None = None, device: str = "cpu", *, head: HeadChoice | None = None
) -> HierarchicalClassifier:
    """Open a model folder. No code from it is run, and nothing is downloaded.

    Args:
        folder: What `model.save` or `hirom fit` wrote, in this release or an earlier one.
        backbone: For a model with a backbone of your own, a fresh instance of it.
        device: Such as `cpu`, `cuda` or `auto`.
        head: For a head that is not in `hirom_torch.heads.HEADS`, its class.

    Returns:
        The model, ready to predict.

    >>> model.save("shop")
    >>> hr.load("shop").predict(["wood saw"])
    [['Tools > Saws']]
    """
    model = storage.rebuild(folder, HierarchicalClassifier, backbone, head)
    return model.to(choose_device(device)).eval()
