"""Time and peak memory of a fit under a million labels, on generated rows."""

import argparse
import time
from functools import partial

import numpy as np
import pandas as pd

import hirom_torch as hr

from .common import RUNS, hirom, kept, print_table

FOLDER = RUNS / "scale"


def made_up_words(count, length):
    letters = np.random.default_rng(0).choice(list("abdeiklmnoprstu"), (count, length))
    return np.array(["".join(word) for word in letters], dtype=object)


def subjects(labels, rows, path):
    """A text has three of its label's four words, three of the eight that 100 labels share, and four others."""
    rng = np.random.default_rng(rows)
    words = made_up_words(200_000, 7)
    own_words = np.random.default_rng(1).integers(len(words), size=(labels, 4))
    topic_words = np.random.default_rng(2).integers(len(words), size=(labels // 100, 8))

    label = rng.permutation(max(rows, labels))[:rows] % labels
    picks = [
        rng.permuted(own_words[label], axis=1)[:, :3],
        rng.permuted(topic_words[label // 100], axis=1)[:, :3],
        (rng.random((rows, 4)) ** 3 * len(words)).astype(int),
    ]
    texts = list(map(" ".join, words[rng.permuted(np.hstack(picks), axis=1)].tolist()))
    pd.DataFrame({"text": texts, "labels": label}).to_csv(path, index=False)
    return path


def fit_subjects(rows):
    """Also ranks and scores new rows, to show that the model learned."""
    run = hirom("fit", "--data.train", subjects(rows // 2, rows, FOLDER / "train.csv"), "--out", FOLDER / "subjects")
    model = hr.load(FOLDER / "subjects")
    test = pd.read_csv(subjects(rows // 2, 5_000, FOLDER / "test.csv"), dtype=str)

    model.rank(test[:2])
    started = time.perf_counter()
    first = [label for (label, _), *_ in model.rank(test)]
    rate = len(test) / (time.perf_counter() - started)
    return run._replace(output=f"accuracy {(test['labels'] == first).mean():.3f}; ranks {rate:,.0f} rows a second")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--labels", type=int, default=1_000_000, help="each has two rows")
    labels = parser.parse_args().labels
    FOLDER.mkdir(parents=True, exist_ok=True)

    seconds, gigabytes, output = kept(f"scale/{labels}", partial(fit_subjects, 2 * labels))
    print_table(
        ["Labels", "Fit, s", "GB", "On new rows"], [[f"{labels:,}", f"{seconds:.0f}", f"{gigabytes:.1f}", output]]
    )


if __name__ == "__main__":
    main()
