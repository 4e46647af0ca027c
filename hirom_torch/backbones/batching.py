"""Running a text encoder on rows of like length, so that it computes little or no padding."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from .._util.checks import can_look_at

SORTED_ROWS = 2_048  # that a caller should hand over at a time
TOKENS_A_THREAD = 1_024  # in one pass on a CPU, where more would be no faster
DEVICE_TOKENS = 16_384
LEAST_FILLED = 0.75  # of a pass's length, by each of its rows


def can_regroup(network: nn.Module, mask: Tensor) -> bool:
    """Not in training, nor in a recorded graph, nor under FSDP, where all processes must make the same passes."""
    if network.training or torch.is_grad_enabled() or not can_look_at(mask):
        return False
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return not (is_distributed and any(type(weight) is not nn.Parameter for weight in network.parameters()))


def by_tokens(encode: Callable[..., Tensor], tensors: Sequence[Tensor], may_pad: bool = True) -> Tensor:
    """`encode(*tensors)` in several passes. They have the shape (rows, tokens), and the second is the mask."""
    mask = tensors[1]
    most = TOKENS_A_THREAD * torch.get_num_threads() if mask.is_cpu else DEVICE_TOKENS
    if mask.numel() <= most and (may_pad or mask.all()):  # so a device is not waited for
        return encode(*tensors)

    lengths, order = (mask.shape[1] - (mask.flip(1) != 0).byte().argmax(1)).sort(descending=True, stable=True)
    passes = _passes(lengths.tolist(), most, LEAST_FILLED if may_pad else 1)
    found = [encode(*(tensor[order[rows], :length] for tensor in tensors)) for rows, length in passes]
    return torch.cat(found)[order.argsort()]


def _passes(lengths: list[int], most_tokens: int, least_filled: float) -> Iterator[tuple[slice, int]]:
    """The rows of each and their longest, for lengths that fall."""
    start = 0
    while start < len(lengths):
        longest = lengths[start]
        fitting = lengths[start : start + max(1, most_tokens // longest)]
        stop = start + sum(length >= least_filled * longest for length in fitting)
        yield slice(start, stop), longest
        start = stop
