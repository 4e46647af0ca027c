"""Small sets of texts with and without an encoder, photos beside a flat softmax, and frog calls beside extra trees.

It runs on a CPU. Finished rows are kept under runs/, so this can be stopped and started again.
"""

import argparse
import os
import time
import warnings
from functools import partial

import pandas as pd

import hirom_torch as hr
from hirom_torch.inputs import ImageKind

from . import images, new_data, simple
from .common import ROOT, RUNS, data_folder, kept, print_table

TEXTS = ("clinc150", "mwpd", "trec")
ALL_SCORERS = ["fine_tuned", "linear", "regression", "names", "embedded_names", "coverage"]
WAYS = {"N-grams alone": {"encoder": "none"}, "By default": {}, "With fine_tuned": {"scorers": ALL_SCORERS}}


def small_set(name):
    """The training rows, the test rows, and the options that name the hierarchy."""
    train, test = (
        pd.read_csv(data_folder() / name / f"{part}.csv.gz", dtype=str, keep_default_na=False)
        .rename(columns={"name": "text"})
        .filter(["text", "labels"])
        for part in ("train", "test")
    )
    train = (
        train.groupby("labels").sample(5, random_state=0) if name == "clinc150" else train.sample(2_000, random_state=0)
    )
    options = {"hierarchy": data_folder() / "mwpd/hierarchy.tsv"} if name == "mwpd" else {}
    return train, test.sample(min(1_500, len(test)), random_state=0), options


def measure_ours(name, way):
    train, test, options = small_set(name)
    started = time.perf_counter()
    model = hr.fit(train, trainer={"accelerator": "cpu"}, **options, **WAYS[way])
    seconds = time.perf_counter() - started

    scores = hr.evaluate(model, hr.make_rows(test, schema=model.schema), include_seen=True)
    found = {"accuracy": scores["accuracy"], "blind": scores["baseline"]["accuracy"], "seconds": seconds}
    return found | {name: model.settings[name] for name in ("scorers", "scorer_accuracy")}


def measure_pipeline(name):
    train, test, _ = small_set(name)
    return simple.one_category(train["text"], train["labels"]).score(simple.as_columns(test["text"]), test["labels"])


def text_rows(name):
    pipeline = kept(f"encoders/{name}-pipeline", partial(measure_pipeline, name), [ROOT / "benchmarks/simple.py"])
    for way in WAYS:
        ours = kept(f"encoders/{name}-{way}", partial(measure_ours, name, way))
        yield [
            name,
            way,
            ours["blind"],
            pipeline,
            ours["accuracy"],
            f"{ours['seconds']:.0f}",
            ", ".join(ours["scorers"]),
        ]


def other_row(name):
    if name == "anuran":
        theirs = new_data.measure_simple(new_data.CASES[name])
        return [name, theirs["blind"], "Extra trees", theirs["score"], new_data.measure_ours(name)["score"]]

    os.environ["HIROM_FEATURES"] = str(RUNS / "features")
    *_, blind, flat, ours, _, _ = images.measure_model(name, ImageKind.default_backbone, None)
    return [name, blind, "Flat softmax", flat, ours]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", default=[*TEXTS, "anuran", "grocery", "caltech101"])
    sets = parser.parse_args().sets
    warnings.simplefilter("ignore")

    rows = (row for name in sets if name in TEXTS for row in text_rows(name))
    print_table(["Set", "Fit", "Blind", "The pipeline", "Ours", "Fit, s", "Scorers kept"], rows)
    rows = (kept(f"encoders/{name}", partial(other_row, name)) for name in sets if name not in TEXTS)
    print_table(["Set", "Blind", "Simple tool", "Its accuracy", "Ours"], rows)


if __name__ == "__main__":
    main()
