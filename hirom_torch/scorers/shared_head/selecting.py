"""Which scorers stay. Linear heads are fitted on the held-out rows, each without one scorer."""

from typing import NamedTuple

import torch
from torch import Tensor

from .. import Scorers, TrainingSet
from .features import source_of_features
from .stacking import Sample, fit_weights, prior_weights, row_losses

LEAST_GAIN = 0.004  # of the loss
CHANCE_GAIN = 3.0  # what the weights of one score gain on any rows, in log-likelihood


class Selection(NamedTuple):
    """The scorers that gain something.

    Attributes:
        accuracies: How often each scorer alone gets a row's first label right.
        losses: Those of each held-out row under the scorers that are kept, times the `row_weights`.
        accuracy: Of the scorers that are kept.
    """

    kept: list[str]
    accuracies: dict[str, float]
    losses: Tensor
    row_weights: Tensor
    accuracy: float


def select_scorers(backbone: Scorers, sample: Sample, training: TrainingSet) -> Selection:
    all_rows = float(sample.row_weights.sum())
    kept = list(backbone.scorers)

    judged: dict[tuple[str, ...], tuple[Tensor, Tensor]] = {}
    alone = [(name,) for name in kept]
    chance_gain = CHANCE_GAIN * len(sample.group) / sample.groups

    while True:
        optional = [name for name in kept if len(kept) > 1 and not _is_needed(backbone, name, training)]
        without = [tuple(other for other in kept if other != name) for name in optional]
        if new := [names for names in dict.fromkeys([*alone, tuple(kept), *without]) if names not in judged]:
            judged |= dict(zip(new, zip(*_judge(backbone, new, sample, training))))

        whole = float(judged[tuple(kept)][0].sum())
        gains = [float(judged[names][0].sum()) - whole for names in without]
        needed = [max(LEAST_GAIN * whole, chance_gain * len(backbone.scorers[name].priors)) for name in optional]
        idle = [index for index, gain in enumerate(gains) if gain < needed[index]]
        if not idle:
            break

        # Of those that gain about as little as the least, the last in the table goes first.
        least = min(gains[index] for index in idle)
        kept = list(without[max(index for index in idle if gains[index] < least + chance_gain)])

    accuracies = {name: float(judged[name,][1]) / all_rows for name in backbone.scorers}
    losses, right = judged[tuple(kept)]
    return Selection(kept, accuracies, losses, sample.row_weights, float(right) / all_rows)


def _is_needed(backbone: Scorers, name: str, training: TrainingSet) -> bool:
    """Only names can find a label that has no rows, whatever the held-out rows show. An encoder that was
    fine-tuned stands or falls with its own head."""
    scorer = backbone.scorers[name]
    if name == "fine_tuned":
        return True

    leaves = training.nodes.hierarchy.leaves.numpy()
    has_unseen = (training.row_counts[: len(leaves)][leaves] == 0).any()
    return bool(has_unseen) and not (scorer.needs_rows or scorer.reads_words or training.is_large)


def _judge(
    backbone: Scorers, choices: list[tuple[str, ...]], sample: Sample, training: TrainingSet
) -> tuple[Tensor, Tensor]:
    """For each choice of scorers, each row's loss, and the weight of those whose first terminal is true."""
    owners = [name for name, scorer in backbone.scorers.items() for _ in scorer.priors]
    sources = source_of_features(len(owners))
    is_used = torch.stack([torch.tensor([*(owner in names for owner in owners), True])[sources] for names in choices])

    priors = torch.zeros(is_used.shape)
    for prior, used, names in zip(priors, is_used, choices):
        prior[used] = prior_weights([own for name, own in backbone.scorers.items() if name in names], training)

    is_exclusive = training.nodes.hierarchy.is_exclusive
    weights = fit_weights(sample, priors, is_used, torch.ones(len(choices), len(sample.group)), is_exclusive)

    logits = weights.logits(sample.features)
    first = logits.masked_fill(sample.weights == 0, -torch.inf).argmax(2)
    is_judged = ~sample.unknown.any(1)  # nothing tells whether a coarse row's first terminal is true
    judged = sample.row_weights * is_judged
    right = sample.truth.gather(1, first.T).T.float() @ judged * sample.row_weights.sum() / judged.sum().clamp(min=1e-9)
    return row_losses(logits, sample, weights.empty_logit, is_exclusive), right
