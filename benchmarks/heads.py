"""Does the hierarchy help? Each head on the same backbone, with three seeds, trained by `train.py` from a config.

Each head's learning rate is chosen on the first seed's held-out rows. Models are kept under runs/heads, so this can be
stopped and started again. Delete them to train anew.
"""

import argparse
import os
import sys
import warnings
from contextlib import redirect_stdout

import numpy as np
import torch

import hirom_torch as hr
import train
from hirom_torch.backbones import Views
from hirom_torch.data.datasets import locate
from hirom_torch.inputs import ImageKind

from . import images
from .common import ROOT, RUNS, data_folder, print_table

SEEDS = (0, 1, 2)
FOR_MANY_PATHS = ("flat", "max_constraint", "sigmoid")
FOR_ONE_PATH = (*FOR_MANY_PATHS, "flat_softmax", "softmax")
SETS = {
    "yeast_tree": (FOR_MANY_PATHS, (0.001, 0.003, 0.01)),
    "yeast_dag": (FOR_MANY_PATHS, (0.001, 0.003, 0.01)),
    "texts": (FOR_ONE_PATH, (0.01, 0.03, 0.1)),
    "images": (FOR_ONE_PATH, (0.001, 0.003, 0.01)),
}


def files_of(name):
    """The options that name the training rows, and the test file."""
    if name == "texts":
        folder = data_folder() / "mwpd"
        hierarchy = ["--data.hierarchy", folder / "hierarchy.tsv", "--data.text_columns", "name"]
        return ["--data.train", folder / "train.csv.gz", *hierarchy], folder / "test.csv.gz"
    if name == "images":
        images.rows_of("grocery", "test")
        images.rows_of("grocery", "train")
        return ["--data.train", RUNS / "grocery/train.csv"], RUNS / "grocery/test.csv"
    return [], locate("eisen_FUN" if name == "yeast_tree" else "eisen_GO").test


def trained(name, head, lr, seed):
    out = RUNS / f"heads/{name}-{head}-{lr}-{seed}"
    options = ["--model.head", head, "--model.lr", lr, "--seed_everything", seed, "--out", out, *files_of(name)[0]]
    if not (out / "model.json").exists():
        with redirect_stdout(sys.stderr):
            assert not train.main(list(map(str, ["fit", "--config", ROOT / f"configs/heads_{name}.yaml", *options])))
    return hr.load(out)


def seeds_of(name, head):
    lr = max(SETS[name][1], key=lambda lr: trained(name, head, lr, SEEDS[0]).settings["validation"]["micro_ap"])
    return lr, [trained(name, head, lr, seed) for seed in SEEDS]


def as_batches(model, rows):
    """All heads of a set have the same frozen encoder, so the test photos go through it once."""
    features = images.features_of(ImageKind.default_backbone, rows)
    return [(Views(None, torch.from_numpy(features), None), model.hierarchy.encode(rows.labels))]


def table_rows(name):
    _, flat = seeds_of(name, "flat")
    rows = hr.read_data(files_of(name)[1], schema=flat[0].schema)
    rows = as_batches(flat[0], rows) if name == "images" else rows
    ranking = "micro_ap" if name.startswith("yeast") else "accuracy"

    blind = hr.evaluate(flat[0], rows, "balanced", rule="hirom", include_seen=True)["baseline"]
    yield [name, "Blind", None, blind[ranking], None, f"{blind['hmc_loss']:.4f}", None, None]

    for head in SETS[name][0]:
        lr, models = seeds_of(name, head)
        table = hr.compare(flat, models, rows, "balanced", rule="hirom")
        miss_cost = table.attrs["miss_cost"]
        top_down = [hr.evaluate(own, rows, miss_cost, rule="top_down", include_seen=True)["hmc_loss"] for own in models]

        cells = []
        for score, digits in [(ranking, 3), ("hmc_loss", 4)]:
            _, value, _, low, high = table.loc[score]
            cells += [f"{value:.{digits}f}", None if head == "flat" else f"{low:+.{digits}f} to {high:+.{digits}f}"]
        yield [name, head, str(lr), *cells, f"{np.mean(top_down):.4f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", default=list(SETS))
    sets = parser.parse_args().sets
    warnings.simplefilter("ignore")
    os.environ["HIROM_FEATURES"] = str(RUNS / "features")

    header = ["Set", "Head", "lr", "AP or accuracy", "Less flat's", "HIROM's loss", "Less flat's", "Top-down's loss"]
    print_table(header, (row for name in sets for row in table_rows(name)))


if __name__ == "__main__":
    main()
