"""Time and peak memory of whole commands, on generated rows."""

import argparse
import json
import time
from functools import partial

import numpy as np
import pandas as pd

import hirom_torch as hr

from .common import RUNS, data_folder, hirom, kept, print_table

FOLDER = RUNS / "scale"


def made_up_words(count, length):
    letters = np.random.default_rng(0).choice(list("abdeiklmnoprstu"), (count, length))
    return np.array(["".join(word) for word in letters], dtype=object)


def titles(hierarchy, rows, path):
    """Product titles: two words of the category's path, and eight of 20,000 others."""
    rng = np.random.default_rng(rows)
    filler = made_up_words(20_000, 6)
    labels = rng.choice(np.array(hierarchy.names, dtype=object), rows)
    others = filler[(rng.random((rows, 8)) ** 3 * len(filler)).astype(int)].tolist()
    texts = [" ".join([*label.replace(">", "").split()[-2:], *words]) for label, words in zip(labels, others)]
    pd.DataFrame({"text": texts, "labels": labels}).to_csv(path, index=False)
    return path


def genes(hierarchy, rows, path):
    """Three terms a row, and 50 noisy features that depend on them."""
    rng = np.random.default_rng(rows)
    terms = rng.integers(len(hierarchy), size=(rows, 3))
    features = np.random.default_rng(0).normal(size=(len(hierarchy), 50))[terms].sum(1) + rng.normal(size=(rows, 50))
    labels = ["|".join(hierarchy.names[term] for term in row) for row in terms.tolist()]
    pd.DataFrame(features.round(2)).add_prefix("x").assign(labels=labels).to_csv(path, index=False)
    return path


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


def fit(make, file, rows, out, *options):
    path = data_folder() / "hierarchies" / file
    train = make(hr.read_hierarchy(path), rows, FOLDER / "train.csv")
    return hirom("fit", "--data.train", train, "--data.hierarchy", path, "--out", FOLDER / out, *options)


def fit_texts(rows):
    return fit(titles, "google_product_with_ids.txt", rows, "texts")


def fit_go(rows):
    return fit(genes, "go.obo.gz", rows, "go", "--model.epochs", 1)


def evaluate(rows):
    file = titles(hr.load(FOLDER / "texts").hierarchy, rows, FOLDER / "test.csv")
    return scored(hirom("evaluate", FOLDER / "texts", file, "--json", "--include_seen"))


def predict(rows):
    file = titles(hr.load(FOLDER / "texts").hierarchy, rows, FOLDER / "test.csv")
    return hirom("predict", FOLDER / "texts", file, "--out", FOLDER / "out.parquet")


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


def scored(run):
    scores = json.loads(run.output)
    return run._replace(output=f"accuracy {scores['accuracy']:.3f} (blind {scores['baseline']['accuracy']:.3f})")


JOBS = {
    fit_texts: ("`fit`: texts under Google's 5,595 categories", 500_000),
    evaluate: ("`evaluate`: texts by 5,595 labels", 200_000),
    predict: ("`predict`: texts by 5,595 labels, to Parquet", 1_000_000),
    fit_subjects: ("`fit`: texts under a flat list of half as many labels", 2_000_000),
    fit_go: ("`fit`, one epoch: a table under all 37,841 GO terms", 50_000),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=[job.__name__ for job in JOBS])
    parser.add_argument("--share", type=float, default=1.0, help="of the rows")
    options = parser.parse_args()
    FOLDER.mkdir(parents=True, exist_ok=True)

    table = []
    for job, (title, all_rows) in JOBS.items():
        if job.__name__ in options.jobs:
            rows = int(options.share * all_rows)
            seconds, gigabytes, output = kept(f"scale/{job.__name__}-{rows}", partial(job, rows))
            table.append([title, f"{rows:,}", f"{seconds:.0f}", f"{gigabytes:.1f}", output * ("accuracy" in output)])

    print_table(["Job", "Rows", "Seconds", "GB", "On new rows"], table)


if __name__ == "__main__":
    main()
