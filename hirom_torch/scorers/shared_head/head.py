"""One small network, shared by all labels, that learns how far to trust each scorer.

It gives every ending a logit. With one path a row those make a softmax. Otherwise each ending is on or off by
itself, and the outcome that none is on has a weight of its own. As the logits fall, the second form turns into the
first, so a few rows with a second label change little.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._util.checks import is_capturing
from ..._util.jit import kernel
from ...batch import Batch
from ...decoding import kernels
from ...decoding.predictions import UNRANKED, DensePredictions, ListedPredictions, Predictions
from ...heads.base import Head, HeldOut
from ...heads.softmax import check_one_path
from ...hierarchy import Hierarchy
from ..nodes import Nodes, Scores
from .terms import compiled_outputs, node_traits, term_count, terms_of

HIDDEN = 16  # units for each member
NEVER = -1e4  # a logit whose probability is 0, and with which arithmetic stays finite
CALIBRATED_ENDINGS = 128  # of each row
LOG_SLOPES = (-2.0, 2.0)
SHIFTS = (-3.0, 3.0)


class SharedHead(Head):
    """Its outputs are one for each node: an ending's logit, or a correction to an inner label's log-odds.

    Args:
        members: Each was fitted without a share of the held-out rows, which can so judge it.
        sources: The number of scores that a node has.
        lists_labels: Whether only each row's candidates have a probability above 0.

    Attributes:
        empty_logit: The logarithm of the weight of the outcome that no ending is on.
        inner_weight: For an inner label, the weights of its terms.
        inner_trust: For an inner label, the weight of the log-odds that any ending below it is on.
    """

    traits: Tensor

    def __init__(self, hierarchy: Hierarchy, width: int, members: int, sources: int, lists_labels: bool) -> None:
        super().__init__(hierarchy, width, members)
        self.config = {"sources": sources, "lists_labels": lists_labels}
        self.lists_labels = lists_labels
        self.nodes = Nodes(self.hierarchy)
        self.out_features = len(self.nodes)
        self.register_buffer("traits", node_traits(self.nodes), persistent=False)

        terms = term_count(sources)
        self.linear_weight = nn.Parameter(torch.zeros(members, terms))
        self.hidden_weight = nn.Parameter(torch.zeros(members * HIDDEN, terms))
        self.output_weight = nn.Parameter(torch.zeros(members, HIDDEN))
        self.inner_weight = nn.Parameter(torch.zeros(terms))
        self.inner_trust = nn.Parameter(torch.ones(()))
        self.empty_logit = nn.Parameter(torch.tensor(NEVER))

    def checked_features(self, features: Scores) -> Scores:
        return features

    def member_outputs(self, features: Any) -> Tensor:
        weights = torch.cat([self.hidden_weight, self.linear_weight, self.inner_weight[None]]).float()
        if is_capturing() or torch.is_grad_enabled() or not kernels.preferred_for(features.values):
            outputs = self._outputs(features, weights)
        else:
            outputs = compiled_outputs(features, self.nodes, self.traits, weights, self.output_weight)

        if features.is_listed is not None:
            outputs = outputs.masked_fill(~features.is_listed[:, None], NEVER)
        return outputs.transpose(0, 1)

    def probs(self, outputs: Tensor) -> Tensor:
        return self._conditional(self._probabilities(outputs, None)[0])

    def logits(self, outputs: Tensor) -> Tensor:
        return self.probs(outputs).logit(eps=1e-7)

    def predictions(self, features: Any, fold: Tensor | None, slope: Tensor, shift: Tensor) -> Predictions:
        """Under the model's calibration. They rank the endings by more than `probs` show."""
        nodes = features.nodes
        if nodes is not None:
            slope, shift = (values[nodes.clamp(max=len(values) - 1)] for values in (slope, shift))
        marginals, endings = self._probabilities(torch.addcmul(shift, self(features, fold), slope), nodes)

        if nodes is not None:
            return self._as_listed(features, marginals, endings)
        return DensePredictions(
            self.hierarchy, self._conditional(marginals), endings.index_select(-1, self.nodes.ending)
        )

    def held_out(self, batch: Batch, unknown_below: bool) -> HeldOut:
        """Of each row's likeliest endings."""
        features = batch.inputs.features
        node_target = self.nodes.target(batch.target)
        logits = self(features, batch.fold).masked_fill(~features.at_nodes(self.nodes.is_ending), NEVER)
        logits = F.pad(logits, (0, max(0, CALIBRATED_ENDINGS - logits.shape[1])), value=NEVER)
        logits, places = logits.topk(CALIBRATED_ENDINGS)

        def at_places(sets: Any) -> Tensor:
            return F.pad(features.sets_in_places(sets), (0, CALIBRATED_ENDINGS)).gather(1, places) & (logits > NEVER)

        known = ~at_places(self.nodes.below_stops(node_target)) if unknown_below else None
        if batch.known is not None:
            logits = logits.masked_fill(at_places(self.nodes.of_labels(~batch.known)), NEVER)
            logits, order = logits.sort(descending=True)
            places = places.gather(1, order)
            known = None if known is None else known.gather(1, order)
        return HeldOut(logits, at_places(node_target), known, batch.weights)  # type: ignore[arg-type]

    def fit_calibration(self, held_out: Sequence[HeldOut]) -> tuple[Tensor, Tensor]:
        slope, shift = match_confidence(held_out, lambda logits: self.ending_probabilities(logits)[0])
        is_ending = self.nodes.is_ending[:-1]
        return torch.where(is_ending, slope, 1.0), torch.where(is_ending, shift, 0.0)

    def ending_probabilities(self, logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """With the endings' rates, which add up, and the factor that a row's own chance to be empty brings."""
        rates = torch.where(logits < -15, logits.clamp(max=0).exp(), F.softplus(logits))
        total = rates.sum(-1, keepdim=True)

        factor = 1 / (_at_least_one(total) + (self.empty_logit - total).exp()).clamp(min=1e-30)
        return _at_least_one(rates) * factor, rates, factor

    def from_endings(self, outputs: Tensor, nodes: Tensor | None) -> tuple[Tensor, Tensor]:
        """The probability that any ending at or below each node is on, and that of each ending."""
        endings, rates, factor = self.ending_probabilities(outputs.masked_fill(~self._is_ending(nodes), NEVER))
        return _at_least_one(self._sum_below(rates, nodes)) * factor, endings

    def _outputs(self, scores: Scores, weights: Tensor) -> Tensor:
        terms = terms_of(scores, self.nodes, self.traits)
        hidden, linear, inner = (weights @ terms).split([len(self.hidden_weight), self.members, 1], dim=1)

        by_member = hidden.relu().unflatten(1, (self.members, HIDDEN))
        logits = linear + (self.output_weight.float()[:, None] @ by_member)[:, :, 0]

        return torch.where(scores.at_nodes(self.nodes.is_ending)[:, None], logits, inner)

    def _probabilities(self, outputs: Tensor, nodes: Tensor | None) -> tuple[Tensor, Tensor]:
        """The marginals and the endings. Endings go together, so an inner label's own scores correct their sum."""
        any_below, endings = self.from_endings(outputs, nodes)
        inner = _sigmoid(self.inner_trust * log_odds(any_below) + outputs)
        return torch.where(self._is_ending(nodes), endings, inner), endings

    def _conditional(self, marginals: Tensor) -> Tensor:
        labels = len(self.hierarchy)
        capped = self.graph.accumulate(marginals[..., :labels].clamp(max=1), torch.minimum)
        parents = F.pad(capped, (0, 1), value=1.0).index_select(-1, self.nodes.parent[:labels].clamp(max=labels))
        return (capped / parents.clamp(min=1e-30)).clamp(max=1)

    def _as_listed(self, scores: Scores, marginals: Tensor, endings: Tensor) -> ListedPredictions:
        assert scores.nodes is not None and scores.above is not None
        is_label = scores.nodes < len(self.hierarchy)
        capped = self._along_lineages(marginals.clamp(max=1), scores.nodes, upwards=False)

        from_stops = F.pad(torch.zeros_like(endings), (0, 1)).scatter_add_(1, scores.above, endings * ~is_label)
        specific = (endings + from_stops[:, :-1]).masked_fill(~is_label, UNRANKED)

        needs_path = torch.full((len(capped),), self.is_exclusive and float(self.empty_logit) <= NEVER)
        return ListedPredictions(
            self.hierarchy, torch.where(is_label, scores.nodes, -1), capped * is_label, specific, needs_path
        )

    def _is_ending(self, nodes: Tensor | None) -> Tensor:
        return self.nodes.is_ending[:-1] if nodes is None else self.nodes.is_ending[nodes]

    def _sum_below(self, values: Tensor, nodes: Tensor | None) -> Tensor:
        if nodes is not None:
            return self._along_lineages(values, nodes, upwards=True)

        of_labels = self.graph.sum_below(values.index_select(-1, self.nodes.ending))
        return torch.cat([of_labels, values[..., len(self.hierarchy) :]], dim=-1)

    def _along_lineages(self, values: Tensor, nodes: Tensor, upwards: bool) -> Tensor:
        lineages = self.nodes.lineages
        return torch.from_numpy(
            _along_lineages(values.numpy(), nodes.numpy(), lineages.indptr, lineages.indices, upwards)
        )


class ExclusiveSharedHead(SharedHead):
    """For one path a row, where an inner label's marginal is exactly the sum of the endings below it."""

    is_exclusive = True

    def ending_probabilities(self, logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        empty = self.empty_logit.to(logits.dtype).expand(*logits.shape[:-1], 1)
        endings = torch.cat([logits, empty], dim=-1).softmax(-1)[..., :-1]
        return endings, endings, torch.ones_like(empty)

    def check_target(self, target: Tensor) -> None:
        check_one_path(target, self.graph_for(target), self.hierarchy)

    def _probabilities(self, outputs: Tensor, nodes: Tensor | None) -> tuple[Tensor, Tensor]:
        endings, *_ = self.ending_probabilities(outputs.masked_fill(~self._is_ending(nodes), NEVER))
        return self._sum_below(endings, nodes), endings


HEADS: dict[str, type[Head]] = {"shared": SharedHead, "exclusive_shared": ExclusiveSharedHead}


def log_odds(probabilities: Tensor) -> Tensor:
    return probabilities.clamp(min=1e-12).log() - (1 - probabilities).clamp(min=1e-4).log()


def _sigmoid(logits: Tensor) -> Tensor:
    """ONNX Runtime's own gives 0 below -18, and then no probability below that label can be found."""
    return 1 / (1 + (-logits.clamp(min=-40)).exp()) * (logits > NEVER / 2)


def _at_least_one(rates: Tensor) -> Tensor:
    """1 - exp(-rates), in a form that keeps small values in runtimes that have no expm1."""
    half = torch.tanh(rates / 2)
    return 2 * half / (1 + half)


@kernel
def _along_lineages(
    values: np.ndarray, nodes: np.ndarray, starts: np.ndarray, lineages: np.ndarray, upwards: bool
) -> np.ndarray:
    """Add each listed node's value to its ancestors'; or, downwards, cap it at the least of theirs."""
    out = np.zeros_like(values) if upwards else values.copy()
    for row in range(len(nodes)):
        for place, node in enumerate(nodes[row]):
            if node == len(starts) - 1:
                break

            for ancestor in lineages[starts[node] : starts[node + 1]]:
                above = np.searchsorted(nodes[row], ancestor)
                if upwards:
                    out[row, above] += values[row, place]
                else:
                    out[row, place] = min(out[row, place], values[row, above])

    return out


def match_confidence(held_out: Sequence[HeldOut], probabilities: Callable[[Tensor], Tensor]) -> tuple[float, float]:
    """The slope makes the first ending as sure as it is often right, and the shift keeps the number of endings true.

    The slope of least loss would be too sure wherever some rows are far off. Each row's endings come best first.
    """
    logits = torch.cat([part.outputs for part in held_out])
    target = torch.cat([part.target for part in held_out])
    known = torch.cat([torch.ones_like(part.target) if part.known is None else part.known for part in held_out])
    weights = torch.cat([part.weights for part in held_out])
    rows = float(weights.sum())

    def count(slope: float, shift: float) -> float:
        return float((probabilities(slope * logits + shift) * known).sum(1) @ weights)

    expected = count(1, 0)
    wanted_count = expected + _beyond_chance(float(target.float().sum(1) @ weights) - expected, variance=expected)
    middle = float(logits[:, 0].median())

    def shift_for(slope: float) -> float:
        pivot = (1 - slope) * middle
        return pivot + _solve(lambda shift: count(slope, pivot + shift) / wanted_count - 1, SHIFTS)

    def confidence(log_slope: float) -> float:
        slope = math.exp(log_slope)
        return float(probabilities(slope * logits + shift_for(slope))[:, 0] @ weights) / rows

    sure = confidence(0)
    right = (float((target | ~known)[:, 0].float() @ weights) + sure) / (rows + 1)
    wanted = sure + _beyond_chance(right - sure, variance=sure * (1 - sure) / rows)

    slope = math.exp(_solve(lambda log_slope: confidence(log_slope) - wanted, LOG_SLOPES))
    return slope, shift_for(slope)


def _beyond_chance(gap: float, variance: float) -> float:
    """The gap, shrunk by how much of it the few rows alone would explain."""
    return gap * max(0, 1 - variance / max(gap**2, 1e-12))


def _solve(rising: Callable[[float], float], bounds: tuple[float, float]) -> float:
    """Its root, or the bound that comes nearest. 0 if that is good enough, or if nothing helps."""
    from scipy.optimize import brentq

    at_zero = rising(0)
    if abs(at_zero) < 1e-3:
        return 0

    bound = bounds[0] if at_zero > 0 else bounds[1]
    at_bound = rising(bound)
    if at_zero * at_bound < 0:
        return brentq(rising, 0, bound, xtol=0.005)
    return bound if abs(at_bound) < abs(at_zero) / 2 else 0
