"""What ten times the rows, columns, labels, labels a row, depth or text length cost; and what a first command does.

Each generated problem runs in its own process.
"""

import argparse
import json
import os
import tempfile
import time
import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd

from .common import RUNS, data_folder, hirom, median_seconds, print_table, python


class Size(NamedTuple):
    rows: int = 3_000
    labels: int = 1_000
    labels_a_row: int = 1
    depth: int = 2
    words: int = 10
    columns: int = 0  # of a table, in place of texts


TABLE = Size(rows=2_000, labels=12, columns=30)
PROBLEMS = {
    "Texts": Size(),
    "Ten times the rows": Size(rows=30_000),
    "Ten times the labels": Size(labels=10_000),
    "Ten times the labels a row": Size(labels_a_row=10),
    "Ten times the depth": Size(depth=20),
    "Ten times the words": Size(words=100),
    "A table": TABLE,
    "Ten times its rows": TABLE._replace(rows=20_000),
    "Ten times its columns": TABLE._replace(columns=300),
}


def generated(size, seed):
    """The hierarchy has `size.labels` labels in all, in levels that widen evenly."""
    rng = np.random.default_rng(seed)
    widths = np.maximum(2, size.labels * 2 * np.arange(1, size.depth + 1) // (size.depth * (size.depth + 1)))
    paths = [
        " > ".join(f"n{level}x{leaf * width // widths[-1]}" for level, width in enumerate(widths))
        for leaf in range(widths[-1])
    ]
    picks = rng.integers(len(paths), size=(size.rows, size.labels_a_row))
    labels = [[paths[leaf] for leaf in row] for row in picks]
    if size.columns:
        centres = np.random.default_rng(0).normal(size=(len(paths), size.columns))
        return centres[picks].sum(1) + 2 * rng.normal(size=(size.rows, size.columns)), labels, paths

    letters = np.random.default_rng(0).choice(list("abdeiklmnoprstu"), (3 * len(paths) + 5_000, 6))
    words = np.array(["".join(word) for word in letters], dtype=object)
    telling = 3 * picks.repeat(2, 1) + rng.integers(3, size=(size.rows, 2 * size.labels_a_row))
    others = len(words) - 1 - (rng.random((size.rows, size.words - 2)) ** 3 * 5_000).astype(int)
    return list(map(" ".join, words[np.hstack([telling, others])])), labels, paths


def measure(size):
    import hirom_torch as hr

    inputs, labels, paths = generated(size, seed=1)
    started = time.perf_counter()
    model = hr.fit(inputs, labels, hierarchy=hr.Hierarchy.from_paths(paths), encoder="none")
    seconds = time.perf_counter() - started

    new, *_ = generated(size._replace(rows=2_000), seed=2)
    return {"fit": seconds, "rate": len(new) / median_seconds(lambda: model.predict(new))}


def growth_rows():
    for name in PROBLEMS:
        run = python("-m", "benchmarks.growth", "--measure", name)
        found = json.loads(run.output.splitlines()[-1])
        yield [name, f"{found['fit']:.0f}", f"{found['rate']:,.0f}", f"{run.gigabytes:.1f}"]


def first_command_rows():
    """With an empty cache of kernels, and then again."""
    RUNS.mkdir(parents=True, exist_ok=True)
    file = RUNS / "first.csv"
    pd.read_csv(data_folder() / "mwpd/train.csv.gz").sample(600, random_state=0).to_csv(file, index=False)

    fit = ["fit", "--data.train", file, "--data.text_columns", "[name, description]", "--out", RUNS / "first"]
    commands = {
        "`fit`, 600 texts": fit,
        "The same on n-grams alone": [*fit, "--model.encoder", "none"],
        "`predict` with that model": ["predict", RUNS / "first", file, "--out", RUNS / "first.jsonl"],
    }
    for name, arguments in commands.items():
        with tempfile.TemporaryDirectory() as os.environ["NUMBA_CACHE_DIR"]:
            first, second = (hirom(*arguments).seconds for _ in range(2))
        yield [name, f"{first:.0f}", f"{second:.0f}", f"{first / second:.1f}"]
    del os.environ["NUMBA_CACHE_DIR"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=["growth", "first"])
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if options.measure:
        print(json.dumps(measure(PROBLEMS[options.measure])))
        return

    if "growth" in options.jobs:
        print_table(["Problem", "Fit, s", "Rows a second", "Peak GB"], growth_rows())
    if "first" in options.jobs:
        print_table(["Command", "First, s", "Second, s", "Ratio"], first_command_rows())


if __name__ == "__main__":
    main()
