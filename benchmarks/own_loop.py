"""A user's own fine-tuning loop on Caltech101: our heads beside a flat softmax, with nothing else changed."""

import argparse
from functools import cache, partial

import numpy as np
import timm
import torch
import torch.nn.functional as F

import hirom_torch as hr
from hirom_torch.data.targets import hierarchy_of
from hirom_torch.inputs import ImagePreprocessor

from .common import kept, print_table
from .sets import one_category_set

SIZE = 64
EPOCHS = 4
SEEDS = 3
HEADS = {"flat": "A flat softmax", "sigmoid": "Ours, as it comes", "exclusive": "Ours, `exclusive=True`"}


@cache
def images(validate):
    """The hierarchy, and pixels and targets to learn from and to score."""
    files = one_category_set("caltech101")
    train = hr.read_data(files.train)
    hierarchy = hr.read_hierarchy(files.hierarchy) if files.hierarchy else hierarchy_of(train)

    numbers = np.arange(len(train))
    held = numbers % 4 == 0
    parts = [train.take(numbers[~held]), train.take(numbers[held])] if validate else [train, hr.read_data(files.test)]

    pixels = ImagePreprocessor(SIZE, timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)
    return hierarchy, *((pixels(rows.inputs), hierarchy.encode(rows.labels)) for rows in parts)


def measure(head, seed, validate):
    hierarchy, (x, target), (new_x, new_target) = images(validate)
    leaves = hierarchy.leaves.nonzero()[:, 0]
    torch.manual_seed(seed)

    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=len(leaves) * (head == "flat"))
    if head != "flat":
        model = hr.HierarchicalClassifier(model, hierarchy, 512, exclusive=head == "exclusive")

    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, EPOCHS * -(-len(x) // 64))
    order = torch.Generator().manual_seed(seed)
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(x), generator=order).split(64):
            if head == "flat":
                loss = F.cross_entropy(model(x[rows]), target[rows][:, leaves].float())
            else:
                loss = model(x[rows], target[rows])["loss"]

            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()

    with torch.no_grad():
        outputs = torch.cat([model.eval()(part) for part in new_x.split(128)])
    scores = outputs if head == "flat" else model.marginals(outputs)[:, leaves]
    return judged(leaves[scores.argmax(1)], new_target, hierarchy)


def judged(answers, target, hierarchy):
    """Accuracy, and the mean height of the lowest common ancestor: the true labels that the answer does not share."""
    heights = (target & ~hierarchy.encode([[hierarchy.names[label]] for label in answers])).sum(1).double()
    return [float((heights == 0).double().mean()), float(heights.mean())]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("heads", nargs="*", default=list(HEADS))
    parser.add_argument("--seeds", type=int, default=SEEDS)
    parser.add_argument("--validate", action="store_true", help="score a quarter of the training rows")
    options = parser.parse_args()

    hierarchy, (_, target), (_, new_target) = images(options.validate)
    commonest = (target.sum(0) * hierarchy.leaves).argmax()
    table = [["Ignoring the pixels", *judged([commonest] * len(new_target), new_target, hierarchy), None]]
    for head in options.heads:
        runs = [
            kept(f"own_loop/{head}-{seed}-{options.validate}", partial(measure, head, seed, options.validate))
            for seed in range(options.seeds)
        ]
        table.append([HEADS[head], *np.mean(runs, axis=0).tolist(), ", ".join(f"{run[0]:.3f}" for run in runs)])

    print_table(["Head", "Accuracy", "Height of the common ancestor", "Accuracy by seed"], table)


if __name__ == "__main__":
    main()
