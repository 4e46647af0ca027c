"""Fitting the shared head on out-of-fold scores: first the terminals' logits, and then the inner labels'."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...batch import Batch, evidence_of
from ...model import HierarchicalClassifier
from .. import Scorer, TrainingSet
from ..logistic import fit_logistic
from ..nodes import Scores
from .features import feature_count, feature_index, features_of
from .head import HIDDEN, NEVER, SharedHead, log_odds

SAMPLED_ENTRIES = 400_000
SAMPLED_NODES = (64, 768)  # the fewest and the most that a row's sample has
INNER_ENTRIES = 150_000
BATCH_ENTRIES = 6_000
STEPS = 250  # for one terminal a row. Rows with many terminals take more, and linear heads and few rows fewer.
LINEAR_LR = 0.05
HIDDEN_LR = 0.05
PRIOR_STD = 3.0  # of a linear weight around its starting value
HIDDEN_STD = 0.7
NO_STOP_NODES = -30.0
UNMATCHED_LOGIT = -3.0
ONE_ROW_SLOPE = 2.0  # with one text for each label and no names, even the right label matches only weakly
CONSTANT = feature_index("constant", 0) - feature_count(0)  # counted from the end


class Sample(NamedTuple):
    """Some terminals of each held-out row: the true ones, each score's best, and others that stand for the rest.

    Attributes:
        features: Of shape (rows, slots, features).
        weights: How many terminals each slot stands for.
        unknown: Slots of which at least one is true, under `unknown_below`.
        group: For each row, a number that rows share which were held out together.
        is_empty: The rows that have no label at all, if training rows can have none.
        row_weights: How much each row counts, by `as_evidence`.
    """

    features: Tensor
    weights: Tensor
    truth: Tensor
    unknown: Tensor
    group: Tensor
    is_empty: Tensor
    row_weights: Tensor

    def take(self, rows: Any) -> "Sample":
        return Sample(*(part[rows] for part in self))

    @property
    def groups(self) -> int:
        """Rows of one group are worth about one row."""
        return len(self.group.unique())

    @property
    def has_truth(self) -> Tensor:
        return (self.truth | self.unknown).any(1)


class _Piece(NamedTuple):
    """A few held-out rows, with sets in the slots of their `scores`. Slots that are `marked` count for nothing."""

    scores: Scores
    truth: Tensor
    unknown: Tensor
    marked: Tensor
    group: Tensor
    is_empty: Tensor
    row_weights: Tensor


class Weights(NamedTuple):
    """Of several heads side by side."""

    linear: Tensor
    hidden: Tensor
    output: Tensor
    empty_logit: Tensor

    def logits(self, features: Tensor) -> Tensor:
        """Of shape (heads, rows, slots)."""
        flat = features.flatten(0, 1).T
        logits = self.linear @ flat
        if self.output.numel():
            hidden = (self.hidden @ flat).relu().unflatten(0, self.output.shape)
            logits = logits + (self.output[:, None] @ hidden)[:, 0]
        return logits.unflatten(1, features.shape[:2])


def fit_head(model: HierarchicalClassifier, batches: Sequence[Batch], training: TrainingSet) -> None:
    head = model.head
    assert isinstance(head, SharedHead)
    scorers: list[Scorer] = list(model.backbone.scorers.values())  # type: ignore[union-attr, operator]
    prior = prior_weights(scorers, training)

    head.linear_weight.data.copy_(prior)
    head.empty_logit.data.fill_(0.0 if _has_empty_rows(training) else NEVER)
    sample = sample_terminals(model, batches, training) if batches else None
    if sample is None:
        if training.bags is not None and all(scorer.needs_rows for scorer in scorers):
            head.linear_weight.data.mul_(ONE_ROW_SLOPE)
        return

    learns = sample.group % head.members != torch.arange(head.members)[:, None]
    every_feature = torch.ones(head.members, len(prior), dtype=torch.bool)
    weights = fit_weights(sample, prior.expand_as(every_feature), every_feature, learns, head.is_exclusive, HIDDEN)

    head.linear_weight.data.copy_(weights.linear)
    head.hidden_weight.data.copy_(weights.hidden)
    head.output_weight.data.copy_(weights.output)
    head.empty_logit.data.copy_(weights.empty_logit)
    if not head.is_exclusive:
        _fit_inner_labels(head, batches, model.unknown_below)


def prior_weights(scorers: list[Scorer], training: TrainingSet) -> Tensor:
    """Scorers that learn from the same rows share one vote. Stops start at their share of the rows."""
    learners = sum(scorer.needs_rows for scorer in scorers)
    priors = torch.tensor(
        [
            [weight / (learners if scorer.needs_rows else 1) for weight in prior]
            for scorer in scorers
            for prior in scorer.priors
        ]
    )
    sources = len(priors)

    weights = torch.zeros(feature_count(sources))
    for name, column in zip(("own", "saturated", "ancestors"), priors.T):
        weights[feature_index(name, sources) :][:sources] = column

    stop_nodes = 0 if training.unknown_below else training.row_counts[len(training.nodes.hierarchy) :].sum()
    weights[feature_index("is_stop_node", sources)] = (
        math.log(stop_nodes / training.terminals.nnz) if stop_nodes else NO_STOP_NODES
    )
    weights[feature_index("constant", sources)] = UNMATCHED_LOGIT - 0.5 * float(priors[:, 0].sum())
    return weights


@torch.no_grad()
def sample_terminals(model: HierarchicalClassifier, batches: Sequence[Batch], training: TrainingSet) -> Sample:
    head = model.head
    assert isinstance(head, SharedHead)
    rows = sum(batch.target.shape[0] for batch in batches)
    most_terminals = max(int(batch.inputs.features.at_nodes(head.nodes.is_terminal).sum(1).max()) for batch in batches)
    slots = min(most_terminals, int(np.clip(SAMPLED_ENTRIES // rows, *SAMPLED_NODES)))

    generator = torch.Generator().manual_seed(0)
    parts = [_sample(head, piece, slots, generator) for piece in _pieces(head, batches, model.unknown_below)]
    sample = Sample(*map(torch.cat, zip(*parts)))
    return sample._replace(is_empty=sample.is_empty & _has_empty_rows(training))


@torch.enable_grad()
def fit_weights(
    sample: Sample, prior: Tensor, is_used: Tensor, learns: Tensor, is_exclusive: bool, hidden: int = 0
) -> Weights:
    """The most probable weights of several heads, by Adam on features of equal spread.

    Args:
        prior: Of shape (heads, features). Linear weights start there, and are drawn back to it.
        is_used: Which features each head sees.
        learns: Of shape (heads, rows): which rows each head learns from.
    """
    heads, width = prior.shape
    rows, slots = sample.truth.shape
    scaling = _scaling(sample)
    generator = torch.Generator().manual_seed(0)

    moved = torch.zeros(heads, width, requires_grad=True)
    first = (torch.randn(heads * hidden, width, generator=generator) / width**0.5).requires_grad_()
    output = torch.zeros(heads, hidden, requires_grad=True)
    empty_logit = torch.zeros((), requires_grad=True)
    groups_of_rows = sample.groups
    can_be_empty = sample.is_empty.any() if is_exclusive else not sample.has_truth.all()

    def weights() -> Weights:
        linear = prior + (moved * is_used) @ scaling
        return Weights(linear * is_used, first @ scaling, output, empty_logit if can_be_empty else torch.tensor(NEVER))

    batch_rows = min(rows, max(16, BATCH_ENTRIES // slots))
    steps = _steps(sample, has_hidden=bool(hidden))
    groups = [
        {"params": [moved, empty_logit], "lr": LINEAR_LR * (1 if hidden else 3)},
        {"params": [first, output], "lr": HIDDEN_LR},
    ]
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)

    order = torch.cat([torch.randperm(rows, generator=generator) for _ in range(-(-steps * batch_rows // rows))])
    is_free = torch.arange(width) == width + CONSTANT
    for picks in order.split(batch_rows)[:steps]:
        own = sample.take(picks)
        now = weights()
        fit = (row_losses(now.logits(own.features), own, now.empty_logit, is_exclusive) * learns[:, picks]).sum()

        penalty = ((now.linear - prior) * is_used * ~is_free).square().sum() / PRIOR_STD**2
        penalty = penalty + (first.square().sum() + output.square().sum()) / HIDDEN_STD**2
        optimizer.zero_grad()
        (fit / len(picks) + penalty / 2 / groups_of_rows).backward()
        optimizer.step()
        schedule.step()

    return Weights(*(part.detach() for part in weights()))


def row_losses(logits: Tensor, sample: Sample, empty_logit: Tensor, is_exclusive: bool) -> Tensor:
    """The weighted negative log-likelihood of each row's terminals, for logits of shape (heads, rows, slots)."""
    has_truth = sample.has_truth
    if is_exclusive:
        weighted = logits + sample.weights.log().clamp(min=NEVER)
        true = weighted.masked_fill(~(sample.truth | sample.unknown), NEVER).logsumexp(2)
        # Where the true terminal is no candidate, or is new, all that can be learned is that the first is wrong.
        first = logits.masked_fill(sample.weights == 0, NEVER).argmax(2, keepdim=True)
        but_first = weighted.scatter(2, first, NEVER).logsumexp(2)
        true = torch.where(has_truth, true, torch.where(sample.is_empty, empty_logit, but_first))

        everything = torch.logaddexp(weighted.logsumexp(2), empty_logit)
        return (everything - true) * sample.row_weights * (true > NEVER / 2)

    rates = F.softplus(logits.clamp(min=-60)) * sample.weights
    true = (logits * sample.truth).sum(2) + torch.where(has_truth, 0, empty_logit)
    if sample.unknown.any():
        true = true + torch.where(sample.unknown.any(1), _log_expm1((rates * sample.unknown).sum(2)), 0)
    return (torch.logaddexp(_log_expm1(rates.sum(2)), empty_logit) - true) * sample.row_weights


def _steps(sample: Sample, has_hidden: bool) -> int:
    size = min(1, max(0.25, (len(sample.truth) / 400) ** 0.5))
    terminals = float(sample.truth.sum(1).float().mean().clamp(1, 12))
    return round(STEPS * size * (terminals**0.5 if has_hidden else 0.5))


def _log_expm1(values: Tensor) -> Tensor:
    return values + (-torch.expm1(-values.clamp(min=1e-30))).log()


def _has_empty_rows(training: TrainingSet) -> bool:
    return bool((np.diff(training.target.indptr) == 0).any())


def _scaling(sample: Sample) -> Tensor:
    """From weights on centred features of equal spread to weights on the features as they are."""
    features = sample.features[:: len(sample.features) // 500 + 1][
        sample.weights[:: len(sample.features) // 500 + 1] > 0
    ]
    std, mean = torch.std_mean(features, dim=0, correction=0)

    std = std.clamp(min=0.1)
    scaling = torch.diag(1 / std)
    scaling[:, CONSTANT] = -mean / std
    scaling[CONSTANT, CONSTANT] = 1
    return scaling


def _pieces(head: SharedHead, batches: Sequence[Batch], unknown_below: bool) -> Iterator[_Piece]:
    for batch, row_weights in zip(batches, evidence_of(batches)):
        scores = batch.inputs.features
        target = head.nodes.target(batch.target)
        truth = scores.sets_at_candidates(target)
        unknown = (
            scores.sets_at_candidates(head.nodes.below_stop_nodes(target)) if unknown_below else torch.zeros_like(truth)
        )
        if unknown_below:
            truth &= scores.at_nodes(torch.arange(len(head.nodes) + 1) < len(head.hierarchy))

        is_empty = torch.from_numpy(np.diff(target.indptr) == 0)
        is_marked = torch.zeros_like(truth)
        if batch.known is not None:
            is_marked = scores.sets_at_candidates(head.nodes.of_labels(~batch.known))
            is_empty &= batch.known.all(1)

        size = max(1, (1 << 16) // truth.shape[1])
        for start in range(0, len(truth), size):
            rows = slice(start, start + size)
            by_row = (truth, unknown, is_marked, batch.inputs.group, is_empty, row_weights)
            yield _Piece(scores.take(rows), *(values[rows] for values in by_row))


def _counted(scores: Scores, of_nodes: Tensor) -> Tensor:
    mask = scores.at_nodes(of_nodes).expand(len(scores.values), -1)
    return mask if scores.is_candidate is None else mask & scores.is_candidate


def _sample(head: SharedHead, piece: _Piece, slots: int, generator: torch.Generator) -> Sample:
    scores, truth, unknown, is_marked, *of_rows = piece
    is_terminal = _counted(scores, head.nodes.is_terminal) & ~is_marked
    own = scores.values.masked_fill(~is_terminal[:, None], -torch.inf)
    each = max(1, min(slots // own.shape[1], own.shape[2]))

    is_best = torch.zeros_like(truth).scatter_(1, own.topk(each).indices.flatten(1), True)
    is_best |= unknown & torch.zeros_like(truth).scatter_(
        1, own[:, 0].masked_fill(~unknown, -torch.inf).topk(each).indices, True
    )
    is_certain = is_terminal & (truth | is_best)

    keys = is_terminal * (1 + torch.rand(truth.shape, generator=generator) + is_certain + truth)
    keys, picks = F.pad(keys, (0, max(0, slots - keys.shape[1]))).topk(slots)
    picks = picks.clamp(max=truth.shape[1] - 1)

    is_drawn = (keys > 0) & ~is_certain.gather(1, picks)
    stands_for = (is_terminal & ~is_certain).sum(1, keepdim=True) / is_drawn.sum(1, keepdim=True).clamp(min=1)
    weights = torch.where(is_drawn, stands_for, 1.0) * (keys > 0)

    features = features_of(scores, head.nodes, head.node_features)
    features = features.gather(2, picks[:, None].expand(-1, features.shape[1], -1)).mT
    truth, unknown = (sets.gather(1, picks) & (keys > 0) for sets in (truth, unknown))
    return Sample(features, weights, truth, unknown, *of_rows)


def _fit_inner_labels(head: SharedHead, batches: Sequence[Batch], unknown_below: bool) -> None:
    """A logistic regression that starts at trusting the terminals' sum. Unlikely labels are sampled, and weigh more."""
    features, odds, truth, weights = _inner_entries(head, batches, unknown_below)
    is_trust = F.pad(torch.zeros(features.shape[1]), (0, 1), value=1.0)
    found = fit_logistic(torch.cat([features, odds[:, None]], dim=1), truth, weights, is_trust, 1 + 9 * is_trust)
    head.inner_weight.data.copy_(found[:-1])
    head.inner_trust.data.copy_(found[-1])


@torch.no_grad()
def _inner_entries(head: SharedHead, batches: Sequence[Batch], unknown_below: bool) -> list[Tensor]:
    is_inner = ~head.nodes.is_terminal & (head.nodes.label >= 0)
    per_row = INNER_ENTRIES / sum(batch.target.shape[0] for batch in batches)
    generator = torch.Generator().manual_seed(0)

    found = []
    for scores, truth, unknown, is_marked, group, _, row_weights in _pieces(head, batches, unknown_below):
        any_below = head.any_below(scores, group % head.members)
        interest = (torch.maximum(any_below, truth.float()).sqrt() + 0.01) * (
            _counted(scores, is_inner) & ~unknown & ~is_marked
        )
        chances = (per_row * interest / interest.sum(1, keepdim=True).clamp(min=1e-9)).clamp(max=1)

        kept = torch.rand(chances.shape, generator=generator) < chances
        features = features_of(scores, head.nodes, head.node_features).mT[kept]
        found.append((features, log_odds(any_below[kept]), truth[kept], (row_weights[:, None] / chances)[kept]))

    return [torch.cat(parts) for parts in zip(*found)]
