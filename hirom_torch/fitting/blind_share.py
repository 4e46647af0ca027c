"""How much of the feature-blind probabilities a network keeps in its own.

A network rules most labels out far more firmly than new rows bear out, since some rows are mislabelled or unlike any
before. No slope or shift can mend that without spoiling the likely labels, and at a high miss cost those rare rows
decide the loss.
"""

import math

import numpy as np
import torch

from ..batch import Batch
from ..evaluation.scoring import PredictedRows
from ..metrics.accumulator import where_known
from ..model import HierarchicalClassifier

SHARES = 0.2 / 2.0 ** np.arange(8)
MOST_OF_ONE_PATH = 0.05  # there the share bounds every row's confidence, even that of rows surer than any held out
LEAST_GAIN = 3.0  # of the log-likelihood, so that one or two rows do not decide
MOST_LOG_FACTOR = 1.0  # by which the slope may rise


def fit_blind_share(model: HierarchicalClassifier, batches: list[Batch]) -> None:
    """From `precomputed` held-out rows, once `slope` and `shift` are fitted."""
    if not (model.training_rows and model.hierarchy.has_exact_chain_rule):
        return

    scored = PredictedRows(model, batches)
    gains = _gains_of_floors(scored) * ((MOST_OF_ONE_PATH if model.exclusive else 1) >= SHARES)
    if gains.max() < LEAST_GAIN:
        return

    confidence = _confidence(scored)
    for share in [*SHARES[gains.argmax() :].tolist(), 0.0]:
        model.blind_share = share
        if not (model.exclusive and share) or _restores_confidence(model, batches, confidence):
            return


def _gains_of_floors(scored: PredictedRows) -> np.ndarray:
    """The Poisson log-likelihood that is gained if no marginal is less than each of `SHARES` of the blind one."""
    blind = scored.model.blind_marginals().cpu()
    gains = np.zeros(len(SHARES))
    for _, marginals, target, known, of_all, _ in scored:
        own = torch.from_numpy(scored.weights[of_all]).float()
        rows, labels = target.nonzero().T
        given = marginals[rows, labels].clamp(min=1e-9)

        for index, share in enumerate(SHARES):
            added = (share * blind - marginals).clamp(min=0)
            found = (share * blind[labels] / given).clamp(min=1).log() @ own[rows]
            gains[index] += float(found - where_known(added, known).sum(1) @ own)

    return gains


def _confidence(scored: PredictedRows) -> float:
    firsts = torch.cat([batch.predictions.specific.amax(1) for batch in scored])
    return float(np.average(firsts.numpy(), weights=scored.weights))


def _restores_confidence(model: HierarchicalClassifier, batches: list[Batch], wanted: float) -> bool:
    """With one path a row, the blind share comes out of the first answer, which was as sure as it is often right.

    A steeper slope gives that back. If none can, the share is too large, and the slope stays.
    """
    from scipy.optimize import brentq

    slope = model.slope.clone()

    def excess(log_factor: float) -> float:
        model.slope.copy_(slope * math.exp(log_factor))
        return _confidence(PredictedRows(model, batches)) - wanted

    is_in_reach = excess(MOST_LOG_FACTOR) > 0
    if excess(0) < 0 and is_in_reach:
        excess(brentq(excess, 0, MOST_LOG_FACTOR, xtol=0.01))
    return is_in_reach
