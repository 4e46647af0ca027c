"""The model of the automatic learner. It predicts by compiled kernels, and only for each row's candidates."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._util.devices import full_precision
from ..batch import Batch, Precomputed, evidence_of
from ..decoding.predictions import SAMPLED_ENTRIES, Branches, Predictions
from ..evaluation.scoring import PredictedRows
from ..model import HierarchicalClassifier
from .backbone import Scorers
from .nodes import Scores
from .shared_head.head import SharedHead
from .shared_head.tail import Tail, doubt_of

USUAL_CANDIDATES = 1_000  # more than a row's candidates and their ancestors
INNER_SHIFT = 0.15
FIRST_STRENGTH = 0.3
MOST_STRENGTH = 3.0
PRIOR_LABELS = 0.5  # added to the true and to the expected labels outside the candidates, since both can be none


class ScorerModel(HierarchicalClassifier):
    """`forward` gives the same probabilities in tensor operations, for all labels and for an export."""

    backbone: Scorers
    head: SharedHead
    relearns_held_out_rows = True

    @property
    def has_candidates(self) -> bool:  # type: ignore[override]
        return bool(self.backbone.config["candidates"])

    def prediction_features(self, x: Any) -> Scores:
        if isinstance(x, Precomputed):
            return x.features
        with full_precision(torch.device("cpu")):
            return self.backbone.score_candidates(x)

    def predictions(
        self, x: Any, features: Any = None, fold: Tensor | None = None, k: int = 0, branches: Branches | None = None
    ) -> Predictions:
        scores = self.prediction_features(x) if features is None else features
        found = self.head.predictions(scores, fold, self.slope, self.shift)
        if scores.nodes is None:
            return self._with_blind_share(found) if self.blind_share else found
        if isinstance(x, Precomputed):
            return found

        # More labels may be asked for than a row has candidates, or those of a branch in which it has none.
        is_candidate = (found.specific > 0) & found.at_candidates(self.head.nodes.can_end) if k or branches else None
        if is_candidate is None or (not branches and int(is_candidate.sum(1).min()) >= k):
            return found

        # Below every candidate, so that the ranking is the same for any k and any branches.
        probabilities, labels = self.backbone.likeliest(x, len(found.hierarchy) if branches else k)
        probabilities = probabilities * found.specific.masked_fill(~is_candidate, 1).amin(1, keepdim=True)
        if branches:
            return found.with_all_ranked(torch.zeros_like(probabilities).scatter_(1, labels, probabilities))
        return found.with_ranked(probabilities, labels)

    def entries_a_row(self, k: int, needs_all: bool) -> int:
        return len(self.hierarchy) if needs_all or self.backbone.scores_every_label else USUAL_CANDIDATES + k

    def familiarity_signals(self, features: Scores, sources: Sequence[int]) -> tuple[list[Tensor], Tensor | None]:
        is_terminal = features.at_nodes(self.head.nodes.is_terminal)
        is_terminal = is_terminal if features.is_candidate is None else is_terminal & features.is_candidate
        return [(features.values[:, source] * is_terminal).amax(1) for source in sources], features.points

    def use_tail(self, config: dict[str, float] | None) -> None:
        """For the labels outside the candidates, which without one have probability 0."""
        self.head.use_tail(
            Tail.of(self.head.nodes, self.label_counts, self.unknown_below, **config) if config else None
        )

    def finish_calibration(self, held_out: list[Batch]) -> None:
        if not self.exclusive and self.hierarchy.depth > 1:
            self.use_tail(None)
            self._shift_inner_labels(held_out)
        if self.has_candidates:
            self._fit_tail(held_out)
        if self.has_candidates and self.exclusive:  # the tail takes from the first answer too
            weights = evidence_of(held_out)
            parts = [
                self.head.held_out(own._replace(weights=each), self.unknown_below)
                for own, each in zip(held_out, weights)
            ]
            for values, fitted in zip((self.slope, self.shift), self.head.fit_calibration(parts)):
                values.copy_(fitted)

    @cached_property
    def _blind(self) -> tuple[Tensor, Tensor]:
        """The marginals of the training rows, and for one path a row where it ends."""
        marginals = self.blind_marginals().cpu()
        return marginals, self.head.nodes.graph.specific(marginals)

    def _with_blind_share(self, found: Predictions) -> Predictions:
        """As in `forward`."""
        share, (blind, ending) = self.blind_share, self._blind
        if self.exclusive:
            marginals, specific = found.marginals.lerp(blind, share), found.specific.lerp(ending, share)
            return Predictions(self.hierarchy, marginals=marginals, specific=specific)
        return Predictions(self.hierarchy, marginals=found.marginals.maximum(share * blind), specific=found.specific)

    def _shift_inner_labels(self, held_out: list[Batch]) -> None:
        """So that the marginals add up to the true labels. Calibrated terminals, and each parent's cap, lose some."""
        is_inner = ~self.head.nodes.is_terminal[:-1].to(self.device)

        def shortfall() -> float:
            scored = PredictedRows(self, held_out)
            gaps = torch.cat(
                [((target & (marginals > 0)).float() - marginals).sum(1) for marginals, target in scored.marginals]
            )
            return float(np.average(gaps, weights=scored.weights))

        # It is nearly linear in so small a shift.
        before = shortfall()
        self.shift += INNER_SHIFT * is_inner
        share = before / max(before - shortfall(), 1e-6)
        self.shift += (float(np.clip(share, -2, 2)) - 1) * INNER_SHIFT * is_inner

    def _fit_tail(self, held_out: list[Batch]) -> None:
        """So that the labels outside the candidates are expected to be true as often as they are.

        Each counts by the root of its cost, so that neither the many leaves nor the few costly labels decide alone.
        """
        from scipy.optimize import nnls

        weights = evidence_of(held_out)
        if self.unknown_below and any(self.head.nodes.are_fine(batch.target).any() for batch in held_out):
            weights = [own * self.head.nodes.are_fine(batch.target) for own, batch in zip(weights, held_out)]

        self.use_tail(None)
        plain = [self.predictions(batch.inputs, fold=batch.fold) for batch in held_out]
        costs = (
            (self.hierarchy.replace(costs=None) if self.hierarchy.own_costs else self.hierarchy).costs.float().sqrt()
        )
        costs = costs / np.median(costs[np.concatenate([[0], *(batch.target.indices for batch in held_out)])])
        missed = [batch.target > found.as_sets(found.marginals > 0) for batch, found in zip(held_out, plain)]
        outside = np.concatenate([own @ costs.numpy() for own in missed])
        row_weights = torch.cat(list(weights)).numpy()
        true = PRIOR_LABELS + float(outside @ row_weights)

        def matched(config: dict[str, float]) -> dict[str, float]:
            """The expected number is nearly proportional to its values."""
            self.use_tail(config)
            expected = torch.stack(list(map(self._expected_outside, held_out, plain, weights))).sum(0) @ costs
            factor = true / (PRIOR_LABELS + max(0, float(expected)))
            return {name: min(MOST_STRENGTH, factor * value) for name, value in config.items()}

        if self.exclusive:
            doubt = torch.cat([doubt_of(found.specific.clamp(min=0)) for found in plain]).numpy()
            terms = np.hstack([doubt, np.ones_like(doubt)]) * row_weights[:, None] ** 0.5
            strength, of_blind = nnls(terms, (outside > 0) * row_weights**0.5)[0].tolist()
            config = {"strength": strength + 1e-3, "of_blind": of_blind}
        else:  # each part starts where it would alone account for them all
            parts = ("strength", "of_blind")
            config = {name: matched(dict.fromkeys(parts, 0.0) | {name: FIRST_STRENGTH})[name] for name in parts}
        self.use_tail(matched(config))

    def _expected_outside(self, batch: Batch, plain: Predictions, weights: Tensor) -> Tensor:
        """For each label, from a sample of the rows."""
        rows = slice(None, None, max(1, len(weights) * len(self.hierarchy) // SAMPLED_ENTRIES))
        fold = None if batch.fold is None else batch.fold[rows]
        marginals = self.predictions(Precomputed(batch.inputs.features.take(rows)), fold=fold).dense().marginals

        # A candidate that the tail raises counts too, less the times that it is true.
        before = plain.take(rows).dense().marginals
        is_counted = (before == 0) if self.exclusive else (marginals > 1.001 * before)
        marginals = marginals - torch.from_numpy(batch.target[rows].toarray()) * (before > 0).float()
        is_counted &= True if batch.known is None else batch.known[rows].cpu()
        return (marginals * is_counted).mean(0) * weights.sum()
