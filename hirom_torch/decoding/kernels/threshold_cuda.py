"""`threshold_rows` once more, in Triton. Tensor operations pass over a batch some thirty times, and this does once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...hierarchy.passes import LabelGraph

BLOCK = 256  # labels at a time


def threshold_on_gpu(probs: Tensor, graph: LabelGraph, threshold: float) -> Tensor:
    """For contiguous (rows, labels). The device asserts that all values lie in [0, 1]."""
    on = torch.empty_like(probs, dtype=torch.bool)
    products = torch.empty_like(probs, dtype=torch.float64)  # written only where a label is on
    is_valid = torch.ones((), dtype=torch.bool, device=probs.device)

    is_product = graph.chains is None
    tables = (graph.level_start, graph.chain_parent, graph.needed_start, graph.needed)
    _rows[(len(probs),)](
        probs, on, products, is_valid, *tables, threshold, len(graph.levels), probs.shape[1], is_product, BLOCK
    )
    torch._assert_async(is_valid, "probs must lie in [0, 1]")
    return on


@triton.jit
def _rows(
    probs: tl.tensor,
    on: tl.tensor,
    products: tl.tensor,
    is_valid: tl.tensor,
    level_start: tl.tensor,
    chain_parent: tl.tensor,
    needed_start: tl.tensor,
    needed: tl.tensor,
    threshold: tl.float64,
    levels: tl.int32,
    labels: tl.int32,
    is_product: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """One program decides a row, level by level."""
    row = tl.program_id(0).to(tl.int64) * labels
    probs, on, products = probs + row, on + row, products + row
    is_bad = tl.zeros((block,), tl.int1)

    for level in range(levels):
        last = tl.load(level_start + level + 1).to(tl.int32)
        for first in range(tl.load(level_start + level).to(tl.int32), last, block):
            label = first + tl.arange(0, block)
            is_inside = label < last
            q = tl.load(probs + label, is_inside, 0.0)
            is_bad |= ~((q >= 0) & (q <= 1))

            parent = tl.load(chain_parent + label, is_inside, 0)
            has_parent = is_inside & (parent < labels)
            is_on = is_inside & (tl.load(on + parent, has_parent, 1) != 0)
            product = q.to(tl.float64) * tl.load(products + parent, is_on & has_parent, 1.0)
            is_on &= product > threshold

            start = tl.load(needed_start + label, is_on, 0)
            count = (tl.load(needed_start + label + 1, is_on, 0) - start).to(tl.int32)
            for step in range(tl.max(count)):
                has_other = is_on & (step < count)
                other = tl.load(needed + start + step, has_other, 0)
                is_on &= tl.load(on + other, has_other, 1) != 0
                if is_product:
                    product *= tl.load(probs + other, has_other, 1.0).to(tl.float64)

            is_on &= product > threshold
            tl.store(on + label, is_on, is_inside)
            tl.store(products + label, product, is_on)
        tl.debug_barrier()  # the next level reads what other threads have written

    tl.store(is_valid, 0, tl.max(is_bad.to(tl.int32)) > 0)
