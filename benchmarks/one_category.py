"""One category a row: `hirom fit` with no options but its columns, beside what a user would try first.

Finished rows are kept under runs/, so this can be stopped and started again.
"""

import argparse
import json
import time
import warnings
from functools import partial

import numpy as np

import hirom_torch as hr

from . import simple
from .common import RUNS, hirom, kept, print_table
from .sets import one_category_set

# Each row's data set, and whether it has training rows.
CASES = {
    "mwpd": ("mwpd", True),
    "hwv": ("hwv", True),
    "esco": ("esco", True),
    "esco_names": ("esco", False),
    "german_titles": ("german_titles", True),
}


def read(files):
    options = hr.ReadOptions(text_columns=files.text_columns)
    return hr.read_data(files.train, options), hr.read_data(files.test, options)


def measure_ours(case):
    name, has_rows = CASES[case]
    files = one_category_set(name)
    out = RUNS / f"models/{case}"
    given = {
        "--data.train": has_rows and json.dumps(files.train),
        "--data.hierarchy": files.hierarchy,
        "--data.text_columns": files.text_columns and json.dumps(files.text_columns),
    }
    run = hirom("fit", "--out", out, *(part for option in given.items() if option[1] for part in option))

    model = hr.load(out)
    test = hr.read_data(files.test, schema=model.schema)
    return hr.evaluate(model, test, include_seen=True) | run._asdict() | {"scorers": model.settings["scorers"]}


def measure_simple(name, has_rows):
    files = one_category_set(name)
    hierarchy = hr.read_hierarchy(files.hierarchy)
    train, test = read(files)

    started = time.perf_counter()
    if not has_rows:
        leaves = hierarchy.leaves.nonzero()[:, 0].numpy()
        scores = simple.name_similarity([hierarchy.titles[leaf] for leaf in leaves], test.inputs)
        return ranking_scores(scores, leaves, test, hierarchy, started)

    pipeline = simple.one_category(train.inputs, last_labels(train, hierarchy))
    fit_seconds = time.perf_counter() - started
    scores = pipeline.decision_function(simple.as_columns(test.inputs))
    return ranking_scores(scores, pipeline.classes_, test, hierarchy, started) | {"seconds": fit_seconds}


def last_labels(rows, hierarchy):
    return np.array([max(map(hierarchy.index, labels)) for labels in rows.labels])


def ranking_scores(scores, classes, test, hierarchy, started):
    truth = last_labels(test, hierarchy)
    return {"accuracy": float((classes[scores.argmax(1)] == truth).mean()), "seconds": time.perf_counter() - started}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    cases = parser.parse_args().cases
    warnings.simplefilter("ignore")

    table = []
    for case in cases:
        name, has_rows = CASES[case]
        ours = kept(f"one_category/{case}", partial(measure_ours, case))
        theirs = kept(f"one_category/{name}-{has_rows}", partial(measure_simple, name, has_rows))
        blind = ours["baseline"] or {}

        scores = [found.get("accuracy") for found in (blind, theirs, ours)]
        times = [f"{found['seconds']:.0f}" for found in (theirs, ours)]
        table.append([case, *scores, ours["confidence"], *times, ", ".join(ours["scorers"])])

    print_table(["Case", "Blind", "scikit-learn", "Ours", "Our confidence", "Its fit, s", "Ours, s", "Scorers"], table)


if __name__ == "__main__":
    main()
