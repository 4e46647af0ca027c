"""Does the hierarchy help? Each head on the same backbone, with three seeds and the loss that `fit` gives it.

`train.py` trains them from `configs/heads_*.yaml`. For the long tail, one layer on a frozen encoder starts from the
labels' names, as it does when `fit` fine-tunes. Each head's learning rate is chosen on the first seed's held-out rows.
Models are kept under runs/heads, so this can be stopped and started again. Delete them to train anew.
"""

import argparse
import os
import sys
import warnings
from contextlib import redirect_stdout
from functools import cache

import lightning
import numpy as np
import scipy.sparse
import torch
from torch.utils.data import DataLoader, TensorDataset

import hirom_torch as hr
import train
from hirom_torch.backbones import Views
from hirom_torch.data.datasets import locate
from hirom_torch.heads.name_start import start_from_names
from hirom_torch.hierarchy.counts import count_labels
from hirom_torch.inputs import CombinedPreprocessor, ImageKind
from hirom_torch.inputs.encoding import encode_once
from hirom_torch.inputs.label_text import LabelText, texts_of
from hirom_torch.inputs.pretrained import pretrained_input

from . import images, sets
from .common import ROOT, RUNS, data_folder, print_table

SEEDS = (0, 1, 2)
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
FOR_MANY_PATHS = ("flat", "max_constraint", "sigmoid")
FOR_ONE_PATH = (*FOR_MANY_PATHS, "flat_softmax", "softmax")
WITHOUT = "flat_softmax_without"  # the names, or the coarse rows: as plain cross-entropy is used
SETS = {
    "yeast_tree": (FOR_MANY_PATHS, (0.001, 0.003, 0.01)),
    "yeast_dag": (FOR_MANY_PATHS, (0.001, 0.003, 0.01)),
    "texts": (FOR_ONE_PATH, (0.01, 0.03, 0.1)),
    "images": (FOR_ONE_PATH, (0.001, 0.003, 0.01)),
    "long_tail": ((WITHOUT, *FOR_ONE_PATH), (0.001, 0.003, 0.01)),
    "coarse_texts": ((WITHOUT, *FOR_ONE_PATH), (0.01, 0.03, 0.1)),
}


def files_of(name, head=None):
    """The options that name the training rows, and the test file."""
    if name == "texts":
        folder = data_folder() / "mwpd"
        hierarchy = ["--data.hierarchy", folder / "hierarchy.tsv", "--data.text_columns", "name"]
        return ["--data.train", folder / "train.csv.gz", *hierarchy], folder / "test.csv.gz"
    if name == "coarse_texts":
        folder = data_folder() / "csl"
        files = [str(folder / f"{part}.csv.gz") for part in (["train"] if head == WITHOUT else ["train", "coarse"])]
        return ["--data.train", files, "--data.text_columns", "title"], folder / "test.csv.gz"
    if name == "images":
        images.rows_of("grocery", "test")
        images.rows_of("grocery", "train")
        return ["--data.train", RUNS / "grocery/train.csv"], RUNS / "grocery/test.csv"
    return [], locate("eisen_FUN" if name == "yeast_tree" else "eisen_GO").test


@cache
def long_tail():
    """The hierarchy, the embeddings of its names, and embeddings with targets to learn from and to test on."""
    files = sets.files_of("hwv")
    h = hr.read_hierarchy(files.hierarchy)
    _, (tokens, encoder) = pretrained_input(ENCODER, max_tokens=128)
    names = LabelText(texts_of(h), CombinedPreprocessor.of(tokens, True), encoder, images.CPU).embeddings[0]

    parts = [hr.read_data(file) for file in (files.train, files.test)]
    features = [torch.from_numpy(encode_once(encoder, tokens, rows.inputs, images.CPU)) for rows in parts]
    return h, torch.from_numpy(names), *((x, h.encode(rows.labels)) for x, rows in zip(features, parts))


def train_on_long_tail(head, lr, seed, out):
    h, names, (x, target), _ = long_tail()
    torch.manual_seed(seed)
    held_out, learned = torch.randperm(len(x)).tensor_split([len(x) // 5])

    model = hr.HierarchicalClassifier(hr.Linear(x.shape[1]), h, head=head.removesuffix("_without"))
    counts = count_labels(scipy.sparse.csr_array(target[learned].numpy()), h)
    model.label_counts.copy_(torch.stack([counts.positives, counts.eligible]))
    model.head.start(counts.positives, counts.eligible)

    scale = (x - x.mean(0)).std()  # `fit` standardises an embedding by one number too
    x = (x - x.mean(0)) / scale
    if head != WITHOUT:
        start_from_names(model.head, names, x[learned])

    task = hr.Task(model, lr, marginal_weight=0.5 * (head == "sigmoid"))
    loader = DataLoader(TensorDataset(x[learned], target[learned]), 128, shuffle=True)
    lightning.Trainer(accelerator="cpu", max_epochs=20, barebones=True).fit(task, loader)

    batches = [(x[held_out], target[held_out])]
    model.settings["validation"] = {"micro_ap": hr.evaluate(hr.calibrate(model, batches), batches)["micro_ap"]}
    model.save(out)


def trained(name, head, lr, seed):
    out = RUNS / f"heads/{name}-{head}-{lr}-{seed}"
    if (out / "model.json").exists():
        return hr.load(out)

    with redirect_stdout(sys.stderr):
        if name == "long_tail":
            train_on_long_tail(head, lr, seed, out)
        else:
            options = ["--model.head", head.removesuffix("_without"), "--model.lr", lr, "--seed_everything", seed]
            options += ["--out", out, *files_of(name, head)[0]]
            config = ROOT / f"configs/heads_{name}.yaml"  # first, since later options win
            assert not train.main(list(map(str, ["fit", "--config", config, *options])))
    return hr.load(out)


def seeds_of(name, head):
    score = "precision_at_1" if name == "coarse_texts" else "micro_ap"  # which there would see only the top level
    lr = max(SETS[name][1], key=lambda lr: trained(name, head, lr, SEEDS[0]).settings["validation"][score])
    return lr, [trained(name, head, lr, seed) for seed in SEEDS]


def rows_to_score(name, model):
    """All heads of a set have the same frozen encoder, so the test rows go through it once."""
    if name == "long_tail":
        _, _, (known, _), (x, target) = long_tail()
        return [((x - known.mean(0)) / (known - known.mean(0)).std(), target)]

    rows = hr.read_data(files_of(name)[1], schema=model.schema)
    if name != "images":
        return rows
    features = images.features_of(ImageKind.default_backbone, rows)
    return [(Views(None, torch.from_numpy(features), None), model.hierarchy.encode(rows.labels))]


def table_rows(name):
    """Each head is compared with the flat one that scores best on the test rows, which favours the flat side."""
    fitted = {head: seeds_of(name, head) for head in SETS[name][0]}
    first = fitted["flat"][1][0]
    rows = rows_to_score(name, first)
    ranking = "micro_ap" if name.startswith("yeast") else "accuracy"
    miss_cost = first.miss_costs["balanced"]

    blind = hr.evaluate(first, rows, miss_cost, rule="hirom", include_seen=True)["baseline"]
    yield [name, "Blind", None, blind[ranking], None, f"{blind['hmc_loss']:.4f}", None, None]

    top_down = {
        head: [hr.evaluate(model, rows, miss_cost, rule="top_down", include_seen=True) for model in models]
        for head, (_, models) in fitted.items()
    }
    flat_heads = [head for head in fitted if head.startswith("flat")]
    best_flat = max(flat_heads, key=lambda head: sum(scores[ranking] for scores in top_down[head]))

    for head, (lr, models) in fitted.items():
        table = hr.compare(fitted[best_flat][1], models, rows, miss_cost, rule="hirom")
        cells = []
        for score, digits in [(ranking, 3), ("hmc_loss", 4)]:
            _, value, _, low, high = table.loc[score]
            cells += [f"{value:.{digits}f}", None if head == best_flat else f"{low:+.{digits}f} to {high:+.{digits}f}"]
        yield [name, head, str(lr), *cells, f"{np.mean([scores['hmc_loss'] for scores in top_down[head]]):.4f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", default=list(SETS))
    names = parser.parse_args().sets
    warnings.simplefilter("ignore")
    os.environ["HIROM_FEATURES"] = str(RUNS / "features")

    less = "Less the best flat's"
    header = ["Set", "Head", "lr", "AP or accuracy", less, "HIROM's loss", less, "Top-down's loss"]
    print_table(header, (row for name in names for row in table_rows(name)))


if __name__ == "__main__":
    main()
