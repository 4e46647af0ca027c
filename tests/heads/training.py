"""A small problem for each head and backbone, and the loop that the manual shows.

Run under torchrun, it trains each of them on two processes and saves their weights.
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import hirom_torch as hr
from hirom_torch.heads import HEADS

from .. import samples

PATHS = ["Home > Knives", "Home > Tea", "Sport > Knives", "Cables"]
HIERARCHY = hr.Hierarchy.from_paths(PATHS)
ROWS = 16
CASES = [(head, kind) for head in HEADS for kind in ("text", "image")]


def built(head, kind, bert, hierarchy=HIERARCHY, **options):
    """Without dropout or batch statistics, so that steps can be compared."""
    torch.manual_seed(0)
    name = str(bert) if kind == "text" else "timm/test_convnext"
    options |= {} if kind == "text" else {"pretrained": False, "image_size": 32}
    model = hr.HierarchicalClassifier.from_pretrained(name, hierarchy, head=head, **options)

    for part in model.modules():
        if isinstance(part, torch.nn.Dropout):
            part.p = 0.0
    return model


def batch(model, kind):
    classes = torch.arange(ROWS) % len(PATHS)
    target = HIERARCHY.encode(PATHS)[classes]
    if kind == "text":
        ids, mask = model.prepare([f"{samples.WORDS[number]} new" for number in classes])
        return {"input_ids": ids, "attention_mask": mask}, target

    colours = torch.tensor([[2.0, 0, 0], [0, 2, 0], [0, 0, 2], [-1, -1, 1]])[classes, :, None, None]
    return colours + 0.1 * torch.randn(ROWS, 3, 32, 32, generator=torch.Generator().manual_seed(0)), target


def some_rows(x, rows):
    return {name: tensor[rows] for name, tensor in x.items()} if isinstance(x, dict) else x[rows]


def train(model, x, target, steps, optimizer=torch.optim.Adam, lr=0.01):
    optimizer = optimizer([weight for weight in model.parameters() if weight.requires_grad], lr)
    for _ in range(steps):
        optimizer.zero_grad()
        model(x, target)["loss"].backward()
        optimizer.step()


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    dist.init_process_group("gloo")
    own = slice(dist.get_rank() * ROWS // 2, (dist.get_rank() + 1) * ROWS // 2 - 1)
    found = {}

    for head, kind in CASES:
        model = DistributedDataParallel(built(head, kind, folder / "bert"))
        x, target = batch(model.module, kind)
        train(model, some_rows(x, own), target[own], 3, torch.optim.SGD)
        found[head, kind] = model.module.state_dict()

    try:
        model.module.loss(x, target)
    except hr.InputError as error:
        found["refusal"] = str(error)

    torch.save(found, folder / f"{dist.get_rank()}.pt")
    dist.destroy_process_group()
