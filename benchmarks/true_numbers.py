"""Whether a model's own numbers are true: with many labels, with coarse rows, and on photos.

Finished rows are kept under runs/, so this can be stopped and started again.
"""

import argparse
import warnings
from functools import partial

import torch

import hirom_torch as hr
from hirom_torch.data.targets import encode_targets

from .common import data_folder, kept, print_table, unpacked

HIERARCHIES = {"eurlex": "hierarchy.tsv.gz", "cafa": "mfo_2013.obo.gz", "grocery": "hierarchy.tsv"}
MISS_COSTS = (1, 3, 10, 30, 100, 300, 1_000)
TEST_ROWS = {"cafa": 400}


def fitted(name, parts=("train",), **options):
    """The model, and the test rows."""
    folder = unpacked(name)
    options |= {"hierarchy": data_folder() / name / HIERARCHIES[name]} if name in HIERARCHIES else {}
    model = hr.fit([folder / f"{part}.csv.gz" for part in parts], **options)
    test = hr.read_data(folder / "test.csv.gz", schema=model.schema)
    return model, test.take(slice(TEST_ROWS.get(name)))


def many_labels(name):
    """The loss under `hirom`, at each miss cost and last at the balanced one."""
    model, test = fitted(name)
    hierarchy = model.hierarchy
    target = torch.from_numpy(encode_targets(test, hierarchy, strict=False).closed.toarray())
    ours = model.marginals(model.predict_probs(test.inputs))
    blind = (model.label_counts[0] / model.training_rows).expand_as(ours)

    def row(title, score):
        return [f"{name}: {title}", *(f"{score(cost):.4f}" for cost in (*MISS_COSTS, model.miss_costs["balanced"]))]

    def loss(marginals, cost):
        return hr.hmc_loss(hr.decode_marginals(marginals, hierarchy, cost), target, hierarchy, cost)

    def risk(cost):
        return hr.risk(hr.decode_marginals(ours, hierarchy, cost), ours, hierarchy, cost)

    return [row("blind", partial(loss, blind)), row("ours", partial(loss, ours)), row("our risk", risk)]


def first_label(name, **options):
    model, test = fitted(name, **options)
    scores = hr.evaluate(model, test, include_seen=True)
    closing = model.settings["validation"]["precision_at_1"]

    title = name + " with its coarse rows" * bool(options)
    of_first = [scores["baseline"]["accuracy"], scores["accuracy"], scores["confidence"], closing]
    return [[title, *of_first, scores["baseline"]["calibration_error"], scores["calibration_error"]]]


BY_MISS_COST = {name: partial(many_labels, name) for name in ("eurlex", "cafa")}
OF_FIRST_LABEL = {name: partial(first_label, name) for name in ("csl", "aerial", "grocery")}
OF_FIRST_LABEL["csl_coarse"] = partial(first_label, "csl", parts=("train", "coarse"), unknown_below=True)
TABLES = [
    (["HMC-loss at the miss cost", *map(str, MISS_COSTS), "Balanced"], BY_MISS_COST),
    (["Data", "Blind", "Accuracy", "Confidence", "Closing line", "Blind: calibration error", "Ours"], OF_FIRST_LABEL),
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=[name for _, jobs in TABLES for name in jobs])
    wanted = parser.parse_args().jobs
    warnings.simplefilter("ignore")

    for header, jobs in TABLES:
        if rows := [row for name in jobs if name in wanted for row in kept(f"true_numbers/{name}", jobs[name])]:
            print_table(header, rows)


if __name__ == "__main__":
    main()
