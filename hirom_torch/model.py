"""The module: a backbone, a head, ancestor products and a decoder.

Saving, files and raw inputs are built on top of it, so the methods that offer them import them when they are called.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from os import PathLike
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack

import torch
from torch import Tensor, nn

from . import backbones
from ._util.checks import check_probabilities, is_capturing
from ._util.devices import full_precision, map_tensors, to_device
from .batch import Batch, Precomputed
from .costs import PerLabel
from .decoding import decode, default_rule
from .decoding.predictions import Branches, Labels, Predictions
from .decoding.rules import RuleOptions
from .errors import InputError
from .heads import Head, HeadChoice, make_head
from .hierarchy import Hierarchy
from .pricing import Priced
from .targets import Truth
from .training_tools import LazyOutput, TrainableModule

if TYPE_CHECKING:
    import numpy as np

    from .data.provenance import Provenance
    from .data.rows import Schema
    from .familiarity import Familiarity
    from .inputs import Preprocessor


class _Scored(NamedTuple):
    """In place of the input, so that the loss and `probs` share one pass through the backbone and the head."""

    features: Any
    member_outputs: Tensor


class HierarchicalClassifier(TrainableModule, Priced):
    """Maps inputs to each label's probability given its parents, and those to label sets.

    Args:
        backbone: Any module that returns (rows, width) features; or (rows, ..., width), for an answer at each position.
        hierarchy: The labels, and the rule for their marginals.
        width: The backbone's output width, if neither its `out_features` nor its last layer shows it.
        miss_cost: What `decode` uses unless told otherwise.
        preprocessor: Turns what `predict` is given into what the backbone takes.
        unknown_below: Whether a target that stops at an inner label says nothing about its children.
        head: A name in `hirom_torch.heads.HEADS`, a `Head`, or its class. Default: masked sigmoids.
        exclusive: Whether each row has one path, for which the default head is a softmax.
        members: How many members' features the backbone returns side by side. Default: 1, or that of an `MLP`.
        prepare: In place of `preprocessor`, a function from a list of texts, images or records to what the backbone
            takes, or a Hugging Face tokenizer. Default: the backbone's own `prepare`, or what its checkpoint has.

    Attributes:
        miss_cost: The default. Set it to a dictionary or a vector to give labels their own, as `label_miss_costs`.
        costs: What each label's mistakes weigh. Set it to a dictionary or a vector to change them.
        confusion_costs: Set it to `{(true, answered): cost}` to make particular mistakes dearer.
        miss_costs: Named miss costs. `fit` and `calibrate` store `balanced` and `best_f1`. While the default is
            `best_f1`, the rule `complete` has its own, under its name.
        blind_share: The share of its training rows' label frequencies that a calibrated network keeps in every row.
        excess: Under the product over all ancestors of a DAG, how much more often each label was true on
            held-out rows than its marginal said. Otherwise zero.
        label_counts: Per label, the training rows that have it and those that its head learned from.
        label_weights: If those rows had weights, the mean weight of each label's rows over that of all rows.
        rule: What `decode` uses unless told otherwise: `hirom`, or `one_path` for an exclusive model. `fit` takes
            `non_empty` where rows always have a label.
        acceptance: The thresholds behind `accepted` and `safe_label`, from `diagnose` with a precision.
        familiarity: What gives each answer its `familiarity`. `fit` and `calibrate` make it.
        settings: How it was fitted, for people to read.

    >>> own = hr.HierarchicalClassifier(torch.nn.Linear(8, 16), h)
    >>> x = torch.randn(1, 8)
    >>> own(x, target)["loss"].backward()
    >>> own.decode(own(x), miss_cost=5).shape
    torch.Size([1, 4])
    """

    slope: Tensor
    shift: Tensor
    excess: Tensor
    label_counts: Tensor
    has_candidates = False  # whether `predictions` can leave out the labels that cannot matter to a row
    relearns_held_out_rows = False  # whether its fit went on to learn from the rows that it had held out

    def __init__(
        self,
        backbone: nn.Module,
        hierarchy: Hierarchy,
        width: int | None = None,
        *,
        miss_cost: float = 1.0,
        preprocessor: "Preprocessor | None" = None,
        unknown_below: bool = False,
        head: HeadChoice | None = None,
        exclusive: bool = False,
        members: int | None = None,
        prepare: Callable[[list[Any]], Any] | None = None,
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self._note_backbone_tables()
        self.width = int(width or backbones.output_width(backbone))
        self.unknown_below = bool(unknown_below)

        head = ("softmax" if exclusive else "sigmoid") if head is None else head
        self.head = make_head(head, hierarchy, self.width, int(members or backbones.members_of(backbone)))
        self.hierarchy = self.head.hierarchy
        if exclusive and not self.exclusive:
            raise InputError(f"exclusive needs a head that gives each row one path; found {type(self.head).__name__}")

        self.register_buffer("slope", torch.ones(self.head.out_features))
        self.register_buffer("shift", torch.zeros(self.head.out_features))
        self.register_buffer("excess", torch.zeros(len(hierarchy)))
        self.keep(label_counts=torch.zeros(2, len(hierarchy), dtype=torch.int64))

        self.label_miss_costs = {}
        self.miss_costs = {}
        self.miss_cost = miss_cost
        self.rule = default_rule(self.hierarchy)

        self.preprocessor = preprocessor
        if prepare := prepare or (None if preprocessor else getattr(backbone, "prepare", None)):
            from .inputs import FunctionPreprocessor

            self.preprocessor = FunctionPreprocessor(prepare)

        self.schema: Schema | None = None
        self.acceptance = None
        self.familiarity: Familiarity | None = None
        self.rehearsal: np.ndarray | None = None  # centres of the training rows' features, for updates
        self.settings: dict[str, Any] = {}

    def forward(
        self,
        x: Any = None,
        labels: Tensor | None = None,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        pixel_values: Tensor | None = None,
        *,
        weights: Tensor | None = None,
        known: Tensor | None = None,
    ) -> Any:
        """Each label's probability given its parents; and with a target, the loss.

        Args:
            x: What the backbone takes.
            labels: The target, as in `loss`. It has the name that the `Trainer` of transformers passes it by.
            input_ids: With `attention_mask` and `token_type_ids`, a tokenizer's tensors in place of `x`.
            pixel_values: An image processor's tensor in place of `x`.
            weights: As in `loss`.
            known: As in `loss`.

        Returns:
            Calibrated `probs` of shape (..., labels), in float32 or wider. With `labels`, or with a tokenizer's or a
            processor's tensors, a dictionary of the `loss`, if there is one, and `probs`.
        """
        if x is not None and labels is None:
            return self._probs(x)

        tokens = {"input_ids": input_ids, "attention_mask": attention_mask, "token_type_ids": token_type_ids}
        tokens = {name: tensor for name, tensor in tokens.items() if tensor is not None}
        features = self.features(next((own for own in (x, pixel_values) if own is not None), tokens))
        if labels is None:
            return {"probs": self._probs(Precomputed(features))}

        scored = _Scored(features, self._member_outputs(Precomputed(features)))
        loss = self.loss(scored, labels, weights, known)
        if is_capturing() or not torch.is_grad_enabled():
            return {"loss": loss, "probs": self._probs(scored)}
        return LazyOutput(loss=loss, probs=partial(self._probs, scored))  # they take as long as the loss

    def loss(self, x: Any, target: Tensor, weights: Tensor | None = None, known: Tensor | None = None) -> Tensor:
        """The negative log-likelihood of the rows' label sets, averaged over rows and ensemble members.

        DDP and `torch.compile` see only `forward`, so in a training loop call `model(x, target)["loss"]`.

        Args:
            x: What the backbone takes.
            target: Closed label sets of shape (rows, labels), or weighted means of them, as Mixup and smoothing make.
                Or indices of shape (rows,), as for `cross_entropy`: each stands for that label and its ancestors,
                and -100 is ignored. If the backbone returns a map or a sequence, each position is a row.
                On a device only the first batch is checked, since each check makes the host wait.
            weights: Of shape (rows,).
            known: Of shape (rows, labels). Cells where it is False teach nothing.

        Returns:
            One number, to call `backward` on.
        """
        self._refuse_bypassing_ddp()
        outputs = self._member_outputs(x)
        truth = self.truth(target, outputs.shape[1:-1], weights, known)
        self.head.note_endings(truth)

        is_uncalibrated = outputs.is_cpu and not (is_capturing() or self.shift.any() or (self.slope != 1).any())
        losses = self.head.chunked_losses(outputs, truth, None if is_uncalibrated else self.calibrated)
        return self.head.mean_loss(losses, truth.weights)

    def truth(self, target: Any, rows: Sequence[int] | None, weights: Any = None, known: Any = None) -> Truth:
        """The arguments of `loss`, checked. `rows` is the shape of `probs` without the labels, if that is known."""
        return self.head.truth(target, rows, weights, known, self.unknown_below)

    def marginals(self, probs: Tensor) -> Tensor:
        """`hr.marginals` under the model's own rule.

        Args:
            probs: Conditional probabilities, of shape (..., labels).

        Returns:
            Each label's probability outright, of shape (..., labels).
        """
        return self.head.graph.marginals(check_probabilities(probs, "probs", len(self.hierarchy)))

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
        miss_cost = self.resolve_miss_cost(miss_cost, rule)
        return decode(probs, self.hierarchy, miss_cost, max_labels, rule or self.rule, **options)

    def logits(self, x: Any) -> Tensor:
        """The log-odds of what `forward` returns."""
        return self._probs(x).logit(1e-7) if self.blind_share else self.head.logits(self.calibrated(self.outputs(x)))

    def outputs(self, x: Any, fold: Tensor | None = None) -> Tensor:
        """The head's uncalibrated outputs; with `fold`, from the members that did not learn from these rows."""
        if isinstance(x, _Scored):
            return x.member_outputs.mean(0)

        features = self.features(x)
        with full_precision(self.device):
            return self.head(features, self.head.checked_fold(fold))

    def _member_outputs(self, x: Any) -> Tensor:
        if isinstance(x, _Scored):
            return x.member_outputs

        features = self.features(x)
        with full_precision(self.device):
            return self.head.member_outputs(features)

    def _probs(self, x: Any, fold: Tensor | None = None) -> Tensor:
        probs = self.head.probs(self.calibrated(self.outputs(x, fold)))
        if not self.blind_share:
            return probs

        # One path a row must still add up to 1. Otherwise a floor leaves the likely labels as they are.
        own, least = self.head.graph.marginals(probs), self.blind_share * self.blind_marginals()
        marginals = (1 - self.blind_share) * own + least if self.exclusive else own.maximum(least)
        return self.head.graph.conditionals(marginals)

    def blind_marginals(self) -> Tensor:
        """Each label's frequency in the training rows."""
        positives, eligible = self.label_counts
        return self.head.graph.marginals(positives / eligible.clamp(min=1))

    def features(self, x: Any) -> Any:
        """What the backbone hands to the head, in float32 or wider."""
        if isinstance(x, (Precomputed, _Scored)):
            return x.features

        x = x if self.slope.is_cpu else to_device(x, self.device)
        if self.slope.dtype != torch.float32:  # as after `model.bfloat16()`
            x = map_tensors(lambda part: part.to(self.slope.dtype) if part.is_floating_point() else part, x)

        self._restore_backbone_tables()
        is_bare = backbones.is_from_transformers(self.backbone)
        features = backbones.bare_features(self.backbone, x) if is_bare else self.backbone(x)
        self._refuse_channels_first(x, features)
        return self.head.checked_features(features)

    # Every answer and every score comes from `predictions`. A model of scorers overrides these five methods.

    def prediction_features(self, x: Any) -> Any:
        """What reaches the head, for calibration and familiarity."""
        if isinstance(x, Precomputed) or not self._has_own_forward:
            return self.features(x)

        reached: list[Any] = []  # a subclass may change the input on its way
        with self.head.register_forward_pre_hook(lambda _, arguments: reached.append(arguments[0])):
            self(x)
        return reached[0] if reached else self.features(x)

    def predictions(
        self, x: Any, features: Any = None, fold: Tensor | None = None, k: int = 0, branches: Branches | None = None
    ) -> Predictions:
        """A batch's probabilities, which are those of `forward`.

        Args:
            x: What the backbone takes.
            features: Its `prediction_features`, if they are at hand.
            fold: For each row, the member that did not learn from it, and alone predicts it.
            k: How many ranked labels are needed.
            branches: Those that the answers will be limited to.
        """
        features = x.features if isinstance(x, Precomputed) else None if self._has_own_forward else features
        if features is None and fold is None:
            probs = self(to_device(x, self.device))
        else:
            x = x if features is None else Precomputed(features.to(self.device))
            probs = self._probs(x, to_device(fold, self.device))

        if probs.ndim > 2:
            raise InputError(
                f"the model answers at each position, in the shape {tuple(probs.shape)}. To predict, call "
                "model.decode(model(x)); to score it, give a target for each position"
            )
        return Predictions(self.hierarchy, probs=probs)

    def entries_a_row(self, k: int, needs_all: bool) -> int:
        """About how many labels a row's `predictions` score, which bounds the size of a batch."""
        return len(self.hierarchy)

    def familiarity_signals(self, features: Any, sources: Sequence[int]) -> tuple[list[Tensor], Tensor | None]:
        """The best raw scores of each row, and its place among the training rows."""
        # A held-out row has only one member of an ensemble to judge it, whose outputs are not like those of them all.
        return [self.head(features).detach().amax(1)] if self.head.members == 1 else [], features

    def finish_calibration(self, held_out: list[Batch]) -> None:
        """A last correction on the `Precomputed` held-out rows, once `slope` and `shift` are fitted."""

    @property
    def _has_own_forward(self) -> bool:
        return type(self).forward is not HierarchicalClassifier.forward

    def calibrated(self, logits: Tensor) -> Tensor:
        return torch.addcmul(self.shift, logits, self.slope)

    def reset_parameters(self) -> None:
        """Its calibration, its counts and its head, as after `to_empty`. The backbone's modules reset themselves."""
        self.reset_calibration()
        self.label_counts.zero_()
        self.head.reset_parameters()

    def reset_calibration(self) -> None:
        self.slope.fill_(1)
        self.shift.fill_(0)
        self.excess.fill_(0)
        self.blind_share = 0.0
        self.acceptance = None

    def known(self, target: Tensor, mask: Tensor | None = None) -> Tensor | None:
        """Where a target's truth is known, by `unknown_below` and by a batch's own mask; None for everywhere."""
        return Truth(target, None, mask, self.unknown_below).sets_and_known(self.hierarchy)[1]

    @property
    def device(self) -> torch.device:
        return self.slope.device

    @property
    def training_rows(self) -> int:
        """0 for a model that was not told its label counts."""
        return int(self.label_counts[1, 0])

    def extra_repr(self) -> str:
        return f"{self.hierarchy!r}, miss_cost={self.miss_cost:.4g}"

    @classmethod
    def from_pretrained(
        cls, name: str, hierarchy: Hierarchy, *, lora_rank: int | None = None, **options: Any
    ) -> "HierarchicalClassifier":
        """A pretrained encoder under a new head, with the encoder's own preparation of texts or images.

        Where the encoder can embed the labels' names, the head starts from them.

        Args:
            name: Any name of a pretrained backbone that `fit` takes.
            hierarchy: The labels.
            lora_rank: Train only LoRA's adapters of this rank, and the head. `save` merges them in.
            options: `pretrained`, `image_size`, `augment`, `max_tokens`, `pooling`, `prefix` and `backbone_options`,
                as in `fit`; `kind`, if a model for both images and texts is to read `text`; and the arguments of the
                constructor.

        Returns:
            The model, in training mode.
        """
        from .inputs.pretrained import pretrained_model

        return pretrained_model(cls, name, hierarchy, lora_rank, options)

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
        from .inference.predictor import Predictor

        predictor = Predictor(self, miss_cost, rule, only=only, exclude=exclude, max_labels=max_labels, **options)
        return predictor.names(raw, most_specific)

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
        from .inference.predictor import Predictor

        return Predictor(self, 1.0, "hirom", k=k, only=only, exclude=exclude).ranking(raw)

    def predict_probs(self, raw: Any) -> Tensor:
        """From raw inputs to conditional probabilities. A request that memory cannot hold is refused.

        Args:
            raw: Texts, sequences, images, an array, a sparse matrix, a table or dictionaries, as in training.

        Returns:
            `probs` of shape (rows, labels), on the model's device.
        """
        from .inference.predictor import Predictor

        return Predictor(self, needs_all=True).probs(raw)

    def prepare(self, raw: Any, augment: bool = False) -> Any:
        """From raw inputs to the batch that the model takes.

        Args:
            raw: Texts, images or records.
            augment: Whether images are cropped and tinted at random, as for training.

        Returns:
            A tensor or several, on the CPU. The model moves them to its device.
        """
        from .inference.predictor import prepare

        return prepare(self, raw, augment)

    def save(self, folder: str | PathLike) -> None:
        """Write a model folder that `hr.load` opens. An earlier model there is replaced in one step."""
        from .storage import save

        self._refuse_shards()
        save(self, folder)

    @cached_property
    def provenance(self) -> "Provenance":
        """Which rows it was fitted on."""
        from .data.provenance import Provenance

        return Provenance()


def require_model(model: Any) -> None:
    if not isinstance(getattr(model, "head", None), Head):
        raise InputError(
            f"the first argument must be a model; found {type(model).__name__}. "
            "For another classifier's scores, hr.from_scores makes one"
        )
