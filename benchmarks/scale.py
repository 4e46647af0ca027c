"""Time and peak memory of whole commands, at a tenth of the size and at full size, on generated rows."""

import argparse

import numpy as np
import pandas as pd

import hirom_torch as hr

from .common import RUNS, data_folder, hirom, kept, print_table

FOLDER = RUNS / "scale"


def titles(hierarchy, rows, path):
    """Product titles: two words of the category's path, and eight of 20,000 others."""
    rng = np.random.default_rng(rows)
    filler = np.array(
        ["".join(letters) for letters in np.random.default_rng(0).choice(list("abdeiklmnoprstu"), (20_000, 6))]
    )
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


def fit(make, file, rows, out):
    """One epoch: further ones take the same time each, and no more memory."""
    path = data_folder() / "hierarchies" / file
    train = make(hr.read_hierarchy(path), rows, FOLDER / "train.csv")
    return hirom("fit", "--data.train", train, "--data.hierarchy", path, "--out", FOLDER / out, "--model.epochs", 1)


def fit_texts(rows):
    return fit(titles, "google_product_with_ids.txt", rows, "texts")


def fit_go(rows):
    return fit(genes, "go.obo.gz", rows, "go")


def evaluate(rows):
    file = titles(hr.load(FOLDER / "texts").hierarchy, rows, FOLDER / "test.csv")
    return hirom("evaluate", FOLDER / "texts", file)


def predict(rows):
    file = titles(hr.load(FOLDER / "texts").hierarchy, rows, FOLDER / "test.csv")
    return hirom("predict", FOLDER / "texts", file, "--out", FOLDER / "out.parquet")


JOBS = {
    fit_texts: ("`fit`, one epoch: texts under Google's 5,595 categories", 500_000),
    fit_go: ("`fit`, one epoch: a table under all 37,841 GO terms", 50_000),
    evaluate: ("`evaluate`: texts by 5,595 labels", 200_000),
    predict: ("`predict`: texts by 5,595 labels, to Parquet", 1_000_000),
}


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    FOLDER.mkdir(parents=True, exist_ok=True)
    table = []
    for job, (title, rows) in JOBS.items():
        runs = [kept(f"scale/{job.__name__}-{n}", lambda job=job, n=n: job(n)) for n in (rows // 10, rows)]
        table.append([title, f"{rows:,}", *(f"{seconds:.0f} s, {gigabytes:.1f} GB" for seconds, gigabytes, _ in runs)])
    print_table(["Job", "Rows", "A tenth of them", "All of them"], table)


if __name__ == "__main__":
    main()
