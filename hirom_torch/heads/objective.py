"""How every network of the package learns: the masked loss with some loss on the marginals, and AdamW's schedule."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._util.fixed import Fixed
from ..functional import masked_cross_entropy
from ..hierarchy.passes import graph_of
from ..targets import Truth
from .base import Head

MARGINAL_LABELS = 700
WARM_UP = 0.1


class Objective(Fixed):
    """The masked loss never shows a label the rows that lack its parents; the marginals' loss does.

    That term touches every row, so only the commonest labels get it. The others keep the masked loss.

    It is cross-entropy plus `brier_weight` times the squared error. Both are least at the true marginals. Where a
    model cannot reach those, cross-entropy bends the common labels to suit the rare ones, and squared error does not.
    """

    columns: Tensor
    is_common: Tensor

    def __init__(self, head: Head, positives: Tensor, marginal_weight: float, brier_weight: float = 0.0) -> None:
        """`positives` counts the training rows of each label."""
        super().__init__()
        self.marginal_weight = marginal_weight
        self.brier_weight = brier_weight

        # No label is commoner than its parents, and they come first among equals, so this set is closed.
        hierarchy = head.hierarchy
        commonest = positives.cpu().argsort(descending=True, stable=True)
        columns = commonest[: MARGINAL_LABELS if marginal_weight else 0].sort().values

        self.keep(False, columns=columns, is_common=torch.isin(torch.arange(len(hierarchy)), columns))
        if marginal_weight:
            self.common = hierarchy.subset(hierarchy.names[column] for column in columns.tolist())

    def losses(self, head: Head, outputs: Tensor, truth: Truth) -> Tensor:
        """For a target in any form."""
        if not self.marginal_weight:
            return head.chunked_losses(outputs, truth)
        return self(head, outputs, *truth.sets_and_known(head.hierarchy))

    def forward(self, head: Head, outputs: Tensor, target: Tensor, known: Tensor | None) -> Tensor:
        """The loss of each member on each row."""
        if not self.marginal_weight:
            return head.loss(outputs, target, known)

        logits = head.logits(outputs)
        learned = head.learned(target, known)
        if len(self.columns) == target.shape[-1]:
            return self.of_common(logits, target, learned, known)

        of_others = masked_cross_entropy(logits, target * ~self.is_common, learned * ~self.is_common)
        return of_others + self.of_common(logits.index_select(-1, self.columns), target, learned, known)

    def of_common(self, logits: Tensor, target: Tensor, learned: Tensor, known: Tensor | None) -> Tensor:
        """From the logits of the `columns`."""
        on = target[..., self.columns].to(logits.dtype)
        off = 1 - on
        if known is not None:
            on, off = (entries * known[..., self.columns] for entries in (on, off))
        log_probs = F.logsigmoid(logits)
        counted = learned[..., self.columns].to(logits.dtype)
        masked = counted * (logits - log_probs) - torch.minimum(on, counted) * logits

        log_marginals = graph_of(self.common, logits.device).log_marginals(log_probs)
        of_marginals = -torch.addcmul(on * log_marginals, off, torch.log(1e-7 - torch.expm1(log_marginals)))
        if self.brier_weight:
            of_marginals = of_marginals + self.brier_weight * (on + off) * (log_marginals.exp() - on).square()

        return torch.lerp(masked.sum(-1), of_marginals.sum(-1), self.marginal_weight)


def parameter_groups(
    named: Iterable[tuple[str, nn.Parameter]], lr: Any, weight_decay: Any, embedding_eps: float
) -> list[dict[str, Any]]:
    """Only matrices decay, and the embeddings of sparse features have their own epsilon."""
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for name, parameter in named:
        if parameter.requires_grad:
            decay = weight_decay if parameter.ndim > 1 and not name.endswith("bias") else 0.0
            eps = embedding_eps if name.rpartition(".")[2] == "embeddings" else 1e-8
            groups.setdefault((decay, eps), []).append(parameter)

    return [{"params": own, "lr": lr, "weight_decay": decay, "eps": eps} for (decay, eps), own in groups.items()]


class _ForAllGroups(torch.optim.lr_scheduler.LambdaLR):
    """A callback that thaws a backbone adds its weights to the optimizer as a new group, and sets their rate."""

    def get_lr(self) -> list[Any]:
        share = self.lr_lambdas[0](self.last_epoch)
        added = self.optimizer.param_groups[len(self.base_lrs) :]
        return [*(share * peak for peak in self.base_lrs), *(group["lr"] for group in added)]


def warm_up_and_decay(optimizer: torch.optim.Optimizer, steps: float) -> torch.optim.lr_scheduler.LambdaLR:
    def share_of_peak(step: int) -> float:
        rising = (step + 1) / (WARM_UP * steps)
        falling = (1 - step / steps) / (1 - WARM_UP)
        return max(0, min(1, rising, falling))

    return _ForAllGroups(optimizer, share_of_peak)
