"""One linear layer with its loss, forward and backward, as a multiple of PyTorch's own loss in time and in memory.

A softmax is set beside `cross_entropy` on the leaves, and masked sigmoids beside `binary_cross_entropy_with_logits`.
"""

import argparse
import time

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import hirom_torch as hr

from .common import print_table, wait_for

# The shape of the rows, the width of the features, and the number of children at each level.
SIZES = {
    "pixels": ((4, 128, 128), 64, (5, 5, 6)),
    "images": ((256,), 512, (10, 10, 10)),
    "products": ((64,), 256, (10, 10, 10, 10, 10)),
}
SECONDS = 3


def contests(rows, width, children, head, device):
    """For each way to call ours: its name, the two steps to compare, and the modules that they train."""
    h = hr.Hierarchy.from_paths([list(map(str, path)) for path in np.ndindex(*children)])
    leaves = h.leaves.nonzero()[:, 0]
    classes = torch.randint(len(leaves), rows)
    indices = leaves[classes]
    sets = torch.from_numpy(h.close(indices.reshape(-1, 1).tolist()).toarray()).reshape(*rows, -1)
    classes, indices, sets = (own.to(device) for own in (classes, indices, sets))

    x = torch.randn(*rows, width, requires_grad=True, device=device)
    flat, layer = nn.Linear(width, len(leaves) if head == "softmax" else len(h)), nn.Linear(width, len(h))
    floats = sets.float()
    model = hr.HierarchicalClassifier(nn.Identity(), h, width, head=head)
    criterion = hr.HierarchicalLoss(h, head).to(device)

    def plain():
        if head == "softmax":
            return F.cross_entropy(flat(x).flatten(0, -2), classes.flatten())
        return F.binary_cross_entropy_with_logits(flat(x), floats)

    leaves_of_graph = [x, *nn.ModuleList([flat, layer, model]).to(device).parameters()]
    yield "`HierarchicalLoss`, indices", plain, lambda: criterion(layer(x), indices), leaves_of_graph
    yield "`HierarchicalLoss`, label sets", plain, lambda: criterion(layer(x), sets), leaves_of_graph
    yield "`model(x, indices)`", plain, lambda: model(x, indices)["loss"], leaves_of_graph
    yield "`model(x, label sets)`", plain, lambda: model(x, sets)["loss"], leaves_of_graph
    if head == "softmax" and len(rows) == 3:
        yield from map_contests(h, width, classes, indices)


def map_contests(h, width, classes, indices):
    """Channels first, with a tenth of the pixels void; and with a further quarter labelled only at the top."""
    x = torch.randn(len(classes), width, *classes.shape[1:], requires_grad=True, device=classes.device)
    flat, layer = nn.Conv2d(width, int(h.leaves.sum()), 1), nn.Conv2d(width, len(h), 1)
    criterion = hr.HierarchicalLoss(h, "softmax", dim=1, ignore_index=255, unknown_below=True).to(x.device)
    leaves_of_graph = [x, *nn.ModuleList([flat, layer]).to(x.device).parameters()]

    draws = torch.rand(classes.shape, device=x.device)
    classes, indices = (own.masked_fill(draws < 0.1, 255) for own in (classes, indices))
    coarse = indices.masked_fill(draws > 0.75, 0)

    def plain():
        return F.cross_entropy(flat(x), classes, ignore_index=255)

    yield "`HierarchicalLoss(dim=1)`", plain, lambda: criterion(layer(x), indices), leaves_of_graph
    yield "The same, a quarter coarse", plain, lambda: criterion(layer(x), coarse), leaves_of_graph


def seconds(steps, tensors, budget=SECONDS):
    """The median of each step's time. They take turns, so that a busy machine slows both."""
    device = tensors[0].device
    clock = time.process_time if device.type == "cpu" else time.perf_counter
    times = []
    deadline = clock() + budget
    while len(times) < 5 or clock() < deadline:
        times.append([])
        for step in steps:
            start = clock()
            torch.autograd.grad(step(), tensors, allow_unused=True)
            wait_for(device)
            times[-1].append(clock() - start)
    return np.median(times[1:], axis=0)


def peak_bytes(step, tensors):
    """The most that the step's own tensors take at one time."""
    with torch.profiler.profile(profile_memory=True) as profile:
        torch.autograd.grad(step(), tensors, allow_unused=True)

    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return np.cumsum([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]).max()


def table_rows(size, head):
    for name, *steps, tensors in contests(*SIZES[size], head, torch.device("cpu")):
        plain, ours = seconds(steps, tensors)
        plain_peak, our_peak = (peak_bytes(step, tensors) for step in steps)
        cells = [f"{1e3 * plain:.1f}", f"{ours / plain:.2f}", f"{plain_peak / 1e6:.0f}", f"{our_peak / plain_peak:.2f}"]
        yield [size, head, name, *cells]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=list(SIZES))
    parser.add_argument("--heads", nargs="*", default=["softmax", "sigmoid"])
    options = parser.parse_args()

    torch.manual_seed(0)
    rows = (row for head in options.heads for size in options.sizes for row in table_rows(size, head))
    print_table(["Size", "Head", "Through", "PyTorch's ms", "Our time", "PyTorch's MB", "Our memory"], rows)


if __name__ == "__main__":
    main()
