"""One small network, shared by all labels, that learns how far to trust each scorer.

It gives every terminal a logit. With one path a row those make a softmax. Otherwise each terminal is on or off by
itself, and the outcome that none is on has a weight of its own. As the logits fall, the second form turns into the
first, so a few rows with a second label change little.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._util.checks import is_capturing
from ..._util.jit import in_threads
from ...batch import Batch
from ...decoding.predictions import UNRANKED, Predictions
from ...heads.base import HeldOut, MarginalHead
from ...hierarchy import Hierarchy
from ..nodes import Nodes, Scores
from . import compiled
from .compiled import NEVER, NO_CANDIDATE
from .confidence import match_confidence
from .features import ANCESTORS, feature_count, features_of, fixed_node_features
from .tail import HIGHEST, RowsTail, Tail

HIDDEN = 16  # units for each member
ENTRIES_PER_THREAD = 4_000
CALIBRATED_TERMINALS = 128  # of each row
NO_RATES = np.zeros(0, np.float32)
NO_TAIL = (0.0, 0.0, NO_RATES, NO_RATES)


class SharedHead(MarginalHead):
    """Its outputs are one for each node: a terminal's logit, or a correction to an inner label's log-odds.

    It computes on the host, where the scores are, and only its results go to the model's device.

    Args:
        members: Each was fitted without a share of the held-out rows, which can so judge it.
        sources: The number of scores that a node has.
        lifts: Whether an inner label is at least as likely as any terminal below it. Otherwise, as up to format 4,
            an unsure one holds those terminals down.
        tail: The configuration of its `Tail`, if it has one.

    Attributes:
        empty_logit: The logarithm of the weight of the outcome that no terminal is on.
        inner_weight: For an inner label, the weights of its features.
        inner_trust: For an inner label, the weight of the log-odds that any terminal below it is on.
    """

    def __init__(
        self,
        hierarchy: Hierarchy,
        width: int,
        members: int,
        sources: int,
        lifts: bool = False,
        tail: dict[str, float] | None = None,
    ) -> None:
        super().__init__(hierarchy, width, members)
        if members % 2 == 0:  # the kernel takes them and the inner labels' output in pairs
            raise ValueError("a shared head has an odd number of members")
        self.config = {"sources": sources, "lifts": lifts}
        self.nodes = Nodes(self.hierarchy)
        self.use_tail(Tail(self.nodes, **tail) if tail else None)
        self.out_features = len(self.nodes)
        self.node_features = fixed_node_features(self.nodes)

        features = feature_count(sources)
        self.linear_weight = nn.Parameter(torch.zeros(members, features))
        self.hidden_weight = nn.Parameter(torch.zeros(members * HIDDEN, features))
        self.output_weight = nn.Parameter(torch.zeros(members, HIDDEN))
        self.inner_weight = nn.Parameter(torch.zeros(features))
        self.inner_trust = nn.Parameter(torch.ones(()))
        self.empty_logit = nn.Parameter(torch.tensor(NEVER))

    def use_tail(self, tail: Tail | None) -> None:
        self.tail = tail
        self.config["tail"] = tail and tail.config

    def checked_features(self, features: Scores) -> Scores:
        return features

    def member_outputs(self, features: Any) -> Tensor:
        if is_capturing() or torch.is_grad_enabled():
            outputs = self._traced_outputs(features)
        else:
            outputs = torch.from_numpy(self._compiled_outputs(features))
        return outputs.transpose(0, 1).to(self.anchor.device)

    def marginals(self, outputs: Tensor) -> Tensor:
        """Terminals go together, so an inner label's own scores correct their sum."""
        graph = self.nodes.graph
        own = outputs.cpu()
        terminals, rates, factor = self.terminal_probabilities(own.masked_fill(~self.nodes.is_terminal[:-1], NEVER))
        rates = rates.index_select(-1, self.nodes.terminal)
        if self.is_exclusive and self.tail:
            rates = self.tail.shared_out(rates, own.index_select(-1, self.nodes.terminal) < NO_CANDIDATE)

        below = graph.sum_below(rates)
        if self.is_exclusive:
            return below.to(outputs.device)

        labels = len(self.hierarchy)
        inner = _sigmoid(self.inner_trust.cpu() * log_odds(_at_least_one(below) * factor) + own[..., :labels])
        marginals = torch.where(self.nodes.is_terminal[:labels], terminals[..., :labels], inner)
        if self.config["lifts"]:
            marginals = torch.maximum(marginals, graph.max_below(terminals.index_select(-1, self.nodes.terminal)))
        marginals = graph.accumulate(marginals.clamp(max=1), torch.minimum)
        return (self.tail.raised(marginals) if self.tail else marginals).to(outputs.device)

    def predictions(self, scores: Scores, fold: Tensor | None, slope: Tensor, shift: Tensor) -> Predictions:
        """Under the model's calibration. They rank the terminals by more than `probs` show."""
        by_member = self._compiled_outputs(scores)
        outputs = (
            by_member.sum(1) / self.members if fold is None else by_member[np.arange(len(fold)), fold.cpu().numpy()]
        )

        nodes = self._nodes_of(scores)
        calibrated = outputs * _array(slope).take(nodes, mode="clip") + _array(shift).take(nodes, mode="clip")
        return self._predictions(calibrated, scores, float(self.inner_trust))

    def any_below(self, scores: Scores, fold: Tensor) -> Tensor:
        """The probability that any terminal at or below each label is on, before the label's own scores correct it."""
        outputs = self(scores, fold).cpu() * scores.at_nodes(self.nodes.is_terminal)
        marginals = self._predictions(outputs.numpy(), scores, inner_trust=1.0).marginals
        return F.pad(marginals, (0, outputs.shape[1] - marginals.shape[1]))

    def held_out(self, batch: Batch, unknown_below: bool) -> HeldOut:
        """Of each row's likeliest terminals. A coarse row cannot show if its first is right, and has no weight."""
        features = batch.inputs.features
        node_target = self.nodes.target(batch.target)
        logits = self(features, batch.fold).cpu().masked_fill(~features.at_nodes(self.nodes.is_terminal), NEVER)
        logits = F.pad(logits, (0, max(0, CALIBRATED_TERMINALS - logits.shape[1])), value=NEVER)
        logits, indices = logits.topk(CALIBRATED_TERMINALS)

        def at_indices(sets: Any) -> Tensor:
            return F.pad(features.sets_at_candidates(sets), (0, CALIBRATED_TERMINALS)).gather(1, indices) & (
                logits > NEVER
            )

        if batch.known is not None:
            logits = logits.masked_fill(at_indices(self.nodes.of_labels(~batch.known)), NEVER)
            logits, order = logits.sort(descending=True)
            indices = indices.gather(1, order)

        weights = batch.weights.cpu()  # type: ignore[union-attr]
        weights = weights * self.nodes.are_fine(batch.target) if unknown_below else weights
        return HeldOut(logits, at_indices(node_target), None, weights)

    def fit_calibration(self, held_out: Sequence[HeldOut]) -> tuple[Tensor, Tensor]:
        def probabilities(logits: Tensor) -> Tensor:
            terminals = self.terminal_probabilities(logits)[0]
            return terminals * (1 - self.tail.share(terminals)) if self.is_exclusive and self.tail else terminals

        slope, shift = match_confidence(held_out, probabilities)
        is_terminal = self.nodes.is_terminal[:-1]
        return torch.where(is_terminal, slope, 1.0), torch.where(is_terminal, shift, 0.0)

    def terminal_probabilities(self, logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """With the terminals' rates, which add up, and the factor that a row's own chance to be empty brings."""
        rates = torch.where(logits < -15, logits.clamp(max=0).exp(), F.softplus(logits))
        total = rates.sum(-1, keepdim=True)

        factor = 1 / (_at_least_one(total) + (self.empty_logit.cpu() - total).exp()).clamp(min=1e-30)
        return _at_least_one(rates) * factor, rates, factor

    def _weights(self) -> Tensor:
        return torch.cat([self.hidden_weight, self.linear_weight, self.inner_weight[None]]).cpu().float()

    def _traced_outputs(self, scores: Scores) -> Tensor:
        features = features_of(scores, self.nodes, self.node_features)
        hidden, linear, inner = (self._weights() @ features).split([len(self.hidden_weight), self.members, 1], dim=1)

        by_member = hidden.relu().unflatten(1, (self.members, HIDDEN))
        logits = linear + (self.output_weight.cpu().float()[:, None] @ by_member)[:, :, 0]

        outputs = torch.where(scores.at_nodes(self.nodes.is_terminal)[:, None], logits, inner)
        return outputs if scores.is_candidate is None else outputs.masked_fill(~scores.is_candidate[:, None], NEVER)

    def _compiled_outputs(self, scores: Scores) -> np.ndarray:
        is_candidate = None if scores.is_candidate is None else scores.is_candidate.numpy()[:, None]
        values = np.ascontiguousarray(
            _array(scores.values) if is_candidate is None else _array(scores.values) * is_candidate
        )
        nodes = self._nodes_of(scores)

        tables = (self.nodes.parent.numpy(), self.node_features.numpy(), self.nodes.is_terminal.numpy())
        weights = (_array(self._weights()), _array(self.output_weight))
        shared = (*tables, min(ANCESTORS, self.hierarchy.depth), *weights)
        out = np.empty((len(values), self.members, values.shape[2]), np.float32)

        def work(rows: slice) -> None:
            room = torch.zeros(weights[0].shape[1] + self.members + 3, values.shape[2] // 32 * 32 + 48).numpy()
            compiled.member_outputs(values[rows], nodes if len(nodes) == 1 else nodes[rows], *shared, room, out[rows])

        in_threads(work, len(out), min(torch.get_num_threads(), out[:, 0].size // ENTRIES_PER_THREAD))
        return out if is_candidate is None else np.where(is_candidate, out, np.float32(NEVER))

    def _predictions(self, outputs: np.ndarray, scores: Scores, inner_trust: float) -> Predictions:
        nodes = self._nodes_of(scores)
        labels = len(self.hierarchy)
        width = labels if scores.nodes is None else nodes.shape[1]
        marginals, specific = np.zeros((2, len(outputs), width), np.float32)

        tail = None if scores.nodes is None else self.tail
        given = (outputs, nodes, self.nodes.label.numpy(), self.nodes.is_terminal.numpy(), self.hierarchy.structure)
        scale, highest = NO_RATES, HIGHEST
        if self.is_exclusive:
            rates = (tail.strength, tail.of_blind, tail.rates.numpy(), tail.tables.rates) if tail else NO_TAIL
            share, scale = compiled.one_path(*given, float(self.empty_logit), rates, marginals, specific)
            highest = np.minimum(share, scale * tail.highest_rate) if tail else 0
        else:
            settings = (float(self.empty_logit), inner_trust, bool(self.config["lifts"]))
            compiled.several_paths(*given, *settings, marginals, specific)

        arrays = {"marginals": marginals, "specific": specific}
        if scores.nodes is not None:
            specific[nodes >= labels] = UNRANKED
            arrays["columns"] = np.where(nodes < labels, nodes, -1)

        found = Predictions(self.hierarchy, **{name: torch.from_numpy(array) for name, array in arrays.items()})
        found.outside = tail and RowsTail(tail, Predictions(self.hierarchy, **found.tensors), scale, highest)
        return found

    def _nodes_of(self, scores: Scores) -> np.ndarray:
        """All nodes are one case of candidates."""
        return np.arange(len(self.nodes))[None] if scores.nodes is None else scores.nodes.numpy()


class ExclusiveSharedHead(SharedHead):
    """For one path a row, where an inner label's marginal is exactly the sum of the terminals below it."""

    is_exclusive = True

    def terminal_probabilities(self, logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        empty = self.empty_logit.to(logits).expand(*logits.shape[:-1], 1)
        terminals = torch.cat([logits, empty], dim=-1).softmax(-1)[..., :-1]
        return terminals, terminals, torch.ones_like(empty)


def log_odds(probabilities: Tensor) -> Tensor:
    return probabilities.clamp(min=1e-12).log() - (1 - probabilities).clamp(min=1e-4).log()


def _sigmoid(logits: Tensor) -> Tensor:
    """ONNX Runtime's own gives 0 below -18, and then no probability below that label can be found."""
    return 1 / (1 + (-logits.clamp(min=-40)).exp()) * (logits > NEVER / 2)


def _at_least_one(rates: Tensor) -> Tensor:
    """1 - exp(-rates), in a form that keeps small values in runtimes that have no expm1."""
    half = torch.tanh(rates / 2)
    return 2 * half / (1 + half)


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().float().numpy()
