"""Ours beside Omikuji, napkinXC, fastText, scikit-learn and sentence-transformers, each in its own process.

`--earlier FOLDER` adds another checkout. Finished rows are kept under runs/, so this can be stopped and started again.
"""

import argparse
import json
import sys
import time
import warnings
from collections import Counter
from functools import partial

import numpy as np
import pandas as pd

from .common import ROOT, THREADS, data_folder, kept, print_table, python
from .peers import ENCODER, PEERS

TEST_ROWS = 5_000  # the peers would take minutes for all of them
K = 20
clock = time.process_time if THREADS == 1 else time.perf_counter  # other work on the machine then counts less
FOR_MANY = ["Omikuji", "napkinXC", "fastText", "scikit-learn, neighbours"]
FOR_FEW = ["fastText", "scikit-learn, SVM"]
WITH_ENCODER = [*FOR_FEW, "SentenceTransformer", "Ours, with the encoder"]
TRAINING_ROWS = {"gnd_10k": 10_000, "mwpd_2k": 2_000, "mwpd_described_2k": 2_000}

# The folder, the text columns, the label column, the hierarchy and the peers.
SETS = {
    "gnd": ("tib_sid", ["title", "abstract"], "gnd", "gnd_subjects.tsv.gz", FOR_MANY),
    "gnd_10k": ("tib_sid", ["title", "abstract"], "gnd", "gnd_subjects.tsv.gz", ["Omikuji", "fastText"]),
    "bk": ("tib_sid", ["title", "abstract"], "bk", "bk_hierarchy.tsv.gz", FOR_MANY),
    "mwpd_names": ("mwpd", ["name"], "labels", "hierarchy.tsv", FOR_FEW),
    "mwpd_2k": ("mwpd", ["name"], "labels", "hierarchy.tsv", WITH_ENCODER),
    "mwpd_described_2k": ("mwpd", ["name", "description"], "labels", "hierarchy.tsv", WITH_ENCODER),
    "clinc150": ("clinc150", ["text"], "labels", None, FOR_FEW),
}


class Record(str):
    """One text for the peers, which still knows its `columns`."""


class Blind:
    def fit(self, texts, labels):
        self.commonest = [label for label, _ in Counter(label for row in labels for label in row).most_common(K)]

    def rank(self, texts, k):
        return [self.commonest[:k] for _ in texts]


class Ours:
    """By default on n-grams alone, as most peers are."""

    def __init__(self, name, earlier=None, encoder="none"):
        sys.path[:0] = [earlier] if earlier else []
        import torch

        import hirom_torch as hr

        torch.set_num_threads(THREADS)
        folder, self.columns, _, file, _ = SETS[name]
        self.fit_on = partial(hr.fit, hierarchy=file and data_folder() / folder / file, text_columns=self.columns)
        self.options = {"encoder": encoder}

    def fit(self, texts, labels):
        self.model = self.fit_on(
            pd.DataFrame([text.columns for text in texts], columns=self.columns), labels, **self.options
        )

    def rank(self, texts, k):
        return [[label for label, _ in row] for row in self.model.rank(self.records(texts), k)]

    def answer(self, texts):
        return self.model.predict(self.records(texts))

    def records(self, texts):
        return [dict(zip(self.columns, text.columns)) for text in texts]


def read(name, part):
    folder, columns, label_column, _, _ = SETS[name]
    table = pd.read_csv(data_folder() / folder / f"{part}.csv.gz", dtype=str, keep_default_na=False)
    table = table[table[label_column] != ""]
    if part == "train" and name in TRAINING_ROWS:
        table = table.sample(TRAINING_ROWS[name], random_state=0)
    if part == "test":
        table = table.sample(min(TEST_ROWS, TRAINING_ROWS.get(name, TEST_ROWS), len(table)), random_state=0)

    texts = [Record(" ".join(cells)) for cells in table[columns].to_numpy()]
    for text, cells in zip(texts, table[columns].to_numpy()):
        text.columns = tuple(cells)
    return texts, [cell.split("|") for cell in table[label_column]]


def ndcg(ranked, truth):
    discounts = 1 / np.log2(np.arange(K) + 2)
    gain = sum(discount for discount, label in zip(discounts, ranked) if label in truth)
    return gain / discounts[: len(set(truth))].sum()


def seconds(work, *arguments):
    started = clock()
    work(*arguments)
    return clock() - started


def measure(name, tool_name, earlier):
    encoder = ENCODER if SETS[name][-1] is WITH_ENCODER else "none"
    ours = {"Ours": partial(Ours, name), "Earlier": partial(Ours, name, earlier, encoder)}
    ours["Ours, with the encoder"] = partial(Ours, name, encoder=encoder)
    tool = {**PEERS, **ours, "Blind": Blind}[tool_name]()
    answer = getattr(tool, "answer", partial(tool.rank, k=1))
    train = read(name, "train")
    texts, labels = read(name, "test")

    fit_seconds = seconds(tool.fit, *train)
    ranked = tool.rank(texts, K)
    answer(texts[:2])
    rate = len(texts) / seconds(answer, texts)

    return {
        "precision_at_1": float(np.mean([bool(row) and row[0] in truth for row, truth in zip(ranked, labels)])),
        "ndcg": float(np.mean([ndcg(row, truth) for row, truth in zip(ranked, labels)])),
        "fit_seconds": fit_seconds,
        "rate": rate,
        "latency": float(np.median([seconds(answer, [text]) for text in texts[:200]])),
    }


def in_own_process(name, tool, earlier):
    run = python("-m", "benchmarks.many_labels", name, "--measure", tool, "--earlier", earlier)
    return json.loads(run.output.splitlines()[-1]) | {"gigabytes": run.gigabytes}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", default=list(SETS))
    parser.add_argument("--tools", nargs="*", help="leave the others for a later run")
    parser.add_argument("--earlier", default="", help="a checkout of another commit")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if options.measure:
        print(json.dumps(measure(options.sets[0], options.measure, options.earlier)))
        return

    table = []
    for name in options.sets:
        for tool in ["Blind", *SETS[name][-1], *["Earlier"] * bool(options.earlier), "Ours"]:
            if options.tools and tool not in options.tools:
                continue

            code = None if tool.startswith("Ours") else [ROOT / "benchmarks/peers.py"]
            run = kept(f"many_labels/{name}-{tool}", partial(in_own_process, name, tool, options.earlier), code)
            costs = [f"{run['fit_seconds']:.0f}", f"{run['rate']:,.0f}", f"{1000 * run['latency']:.2f}"]
            costs.append(f"{run['gigabytes']:.1f}")
            table.append([name, tool, run["precision_at_1"], run["ndcg"], *([None] * 4 if tool == "Blind" else costs)])

    print_table(["Set", "Tool", "Precision at 1", "nDCG at 20", "Fit, s", "Rows a second", "One row, ms", "GB"], table)


if __name__ == "__main__":
    main()
