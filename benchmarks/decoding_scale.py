"""Time and memory of the near-linear rules at ten times the labels, and at ten times the rows. Needs Linux."""

import ctypes
import re
import time
from functools import partial
from pathlib import Path

import torch

import hirom_torch as hr

from .common import data_folder, print_table

RULES = {
    "default": {},
    "budget of 10": {"max_labels": 10},
    "own costs": {"costs": 1.0},
    **{rule: {"rule": rule} for rule in ("cssa", "top_down", "h_loss", "path", "leaf")},
}


def megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1e3


def measure(h, rows, options):
    """The best of three times, and the most memory taken beyond the input."""
    probs = torch.randn(rows, len(h), generator=torch.Generator().manual_seed(0)).sub_(1.5).sigmoid_()
    work = partial(hr.decode, hierarchy=h, miss_cost=50, **options)
    work(probs[:2])
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
    before, times = megabytes("VmRSS"), []
    for _ in range(3):
        start = time.perf_counter()
        work(probs)
        times.append(time.perf_counter() - start)
    return min(times), megabytes("VmHWM") - before


def tree(labels):
    return hr.Hierarchy.from_edges(((child - 1) // 8, child) for child in range(1, labels))


def main():
    go, small = hr.read_hierarchy(data_folder() / "hierarchies/go.obo.gz"), tree(100_000)
    pairs = {
        "Tree, 100,000 to 1,000,000 labels, 20 rows": [(small, 20), (tree(1_000_000), 20)],
        f"GO, {len(go) // 10:,} to {len(go):,} labels, 500 rows": [
            (go.subset(go.names[: len(go) // 10]), 500),
            (go, 500),
        ],
        "All of GO, 100 to 1,000 rows": [(go, 100), (go, 1_000)],
    }

    def cell(pair, options):
        if not pair[0][0].is_tree and options in (RULES["h_loss"], RULES["budget of 10"]):
            return None
        (seconds, memory), (more_seconds, more_memory) = (measure(*case, options) for case in pair)
        return f"{more_seconds * 1e3:,.0f} ms ({more_seconds / seconds:.0f}x), {memory:.0f} to {more_memory:.0f} MB"

    factors = [len(h) + len(h.structure.extras) for h in (go.subset(go.names[: len(go) // 10]), go)]
    print(f"Factors in all marginals: {factors[0]:,} for the top tenth of GO, and {factors[1]:,} for all of it\n")
    print_table(["Rule", *pairs], ([name, *(cell(pair, RULES[name]) for pair in pairs.values())] for name in RULES))


if __name__ == "__main__":
    main()
