"""Each rule beside a plain tensor operation on the same probabilities.

The hierarchies are the yeast data's under `HIROM_DATA`, and otherwise generated ones of their size and depth.
"""

import argparse
import os
from functools import partial

import numpy as np
import torch

import hirom_torch as hr
from hirom_torch._util.devices import choose_device
from hirom_torch.heads.sigmoid import base_logits
from hirom_torch.hierarchy.passes import LabelGraph

from .common import median_seconds, print_table, wait_for

ROWS = 4096
ROWS_FOR_F1 = 128
MISS_COST = 50
TREE, DAG = "a tree of 499 labels", "a DAG of 4,125 labels"
TREE_LEVELS = [18, 80, 178, 142, 77, 4]
DAG_LEVELS = [3, 33, 155, 394, 597, 929, 779, 631, 335, 171, 63, 21, 9, 5]


def problem(h, target, rows):
    """Each logit is the label's conditional base rate, plus standard normal noise."""
    base = base_logits(target.sum(0), LabelGraph(h).eligible(target).sum(0))
    noise = torch.randn(rows, len(base), generator=torch.Generator().manual_seed(0))
    return h.conditioned_on(target), (base + noise).sigmoid()  # as `fit` does


def real(rows):
    from .sets import files_of

    read = {TREE: hr.read_data(files_of("cellcycle_FUN").train), DAG: hr.read_data(files_of("cellcycle_GO").train)}
    return {shape: problem(own.hierarchy, own.hierarchy.encode(own.labels), rows) for shape, own in read.items()}


def generated(rows):
    """Two labels in five of the DAG have a second parent. A training row has four labels, the first ones most often."""
    rng = np.random.default_rng(0)
    found = {}
    for shape, sizes in [(TREE, TREE_LEVELS), (DAG, DAG_LEVELS)]:
        levels = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
        edges = [(None, label) for label in levels[0]]
        for above, level in zip(levels, levels[1:]):
            edges += [(rng.choice(above), label) for label in level]
            edges += [(rng.choice(level[0]), label) for label in level if shape == DAG and rng.random() < 0.4]

        h = hr.Hierarchy.from_edges(edges)
        chances = rng.permutation(1 / np.arange(1, len(h) + 1))
        drawn = rng.choice(len(h), (1_600, 4), p=chances / chances.sum())
        found[shape] = problem(h, torch.from_numpy(h.close(drawn.tolist()).toarray()), rows)
    return found


def timings(h, probs, titles=None):
    """For each rule: its title and seconds, and those of its reference."""

    def seconds(work):
        return median_seconds(lambda: (work(), wait_for(probs.device)), 0.7 if len(probs) == ROWS else 0)

    decode = partial(hr.decode, probs, h, MISS_COST)
    gains = hr.gains(hr.marginals(probs, h), h, MISS_COST).float()
    rules = ["cssa", "top_down", "one_path", "path", "leaf", "complete", *["h_loss"] * h.is_tree]
    cases = {
        "default rule": decode,
        "`max_labels=10`": partial(decode, 10),
        "`best_set`": partial(hr.best_set, gains, h),
        **{f"`{rule}`": partial(decode, rule=rule) for rule in rules},
        "`f1`": partial(hr.decode, probs[:ROWS_FOR_F1], h, rule="f1"),
    }
    references = {"probs > 0.5": seconds(lambda: probs > 0.5), "sort": seconds(probs.sort)}
    for title in titles or cases:
        reference = "probs > 0.5" if title == "default rule" else "sort"
        scale = len(probs) / ROWS_FOR_F1 if title == "`f1`" else 1
        yield title, scale * seconds(cases[title]), reference, references[reference]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto", type=choose_device)
    device = parser.parse_args().device

    rows = [
        [shape, title, f"{1e3 * ours:,.2f}", f"`{name}`", f"{ours / plain:.2f}"]
        for shape, (h, probs) in (real if "HIROM_DATA" in os.environ else generated)(ROWS).items()
        for title, ours, name, plain in timings(h, probs.to(device))
    ]
    print(f"{device}, {torch.get_num_threads()} threads\n")
    print_table(["Hierarchy", "Rule", "ms", "Compared with", "Ratio"], rows)


if __name__ == "__main__":
    main()
