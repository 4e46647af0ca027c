"""The model of the automatic learner. It predicts by compiled kernels, and only for each row's candidates."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._util.devices import full_precision
from ..batch import Batch, Precomputed
from ..decoding.predictions import Branches, Predictions
from ..evaluation.scoring import PredictedRows
from ..model import HierarchicalClassifier
from .backbone import Scorers
from .nodes import Scores
from .shared_head.head import SharedHead

USUAL_CANDIDATES = 1_000  # more than a row's candidates and their ancestors
INNER_SHIFT = 0.15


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
        if scores.nodes is None or isinstance(x, Precomputed):
            return found

        # More labels may be asked for than a row has candidates, or those of a branch in which it has none.
        if branches:
            return found.dense().with_tail(*self.backbone.likeliest(x, len(found.hierarchy)))
        return self._with_at_least(k, found, x) if k else found

    def entries_a_row(self, k: int, needs_all: bool) -> int:
        return len(self.hierarchy) if needs_all or self.backbone.scores_every_label else USUAL_CANDIDATES + k

    def familiarity_signals(self, features: Scores, sources: Sequence[int]) -> tuple[list[Tensor], Tensor | None]:
        is_terminal = features.at_nodes(self.head.nodes.is_terminal)
        is_terminal = is_terminal if features.is_candidate is None else is_terminal & features.is_candidate
        return [(features.values[:, source] * is_terminal).amax(1) for source in sources], features.points

    def finish_calibration(self, held_out: list[Batch]) -> None:
        """So that the marginals add up to the true labels. Calibrated terminals, and each parent's cap, lose some."""
        if self.exclusive or self.hierarchy.depth == 1:
            return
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

    def _with_at_least(self, k: int, found: Predictions, x: Any) -> Predictions:
        is_candidate = (found.specific > 0) & found.at_candidates(found.hierarchy.leaves)
        if int(is_candidate.sum(1).min()) >= k:
            return found

        # Below every candidate, so that the ranking starts the same for any k.
        probabilities, labels = self.backbone.likeliest(x, k)
        least = found.specific.masked_fill(~is_candidate, 1).amin(1, keepdim=True)
        return found.with_tail(probabilities * least, labels)
