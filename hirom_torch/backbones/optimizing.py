"""AdamW's groups of weights and its schedule, for every network that the package trains."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

WARM_UP = 0.1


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


def warm_up_and_decay(optimizer: torch.optim.Optimizer, steps: float) -> torch.optim.lr_scheduler.LambdaLR:
    def share_of_peak(step: int) -> float:
        rising = (step + 1) / (WARM_UP * steps)
        falling = (1 - step / steps) / (1 - WARM_UP)
        return max(0, min(1, rising, falling))

    return torch.optim.lr_scheduler.LambdaLR(optimizer, share_of_peak)
