"""Accepting and auditing on MWPD, beside the scikit-learn pipeline; and auditing rows with several labels."""

import argparse
import shutil
import time
import warnings
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import hirom_torch as hr
from hirom_torch.decoding.acceptance import Answers, choose_acceptance
from hirom_torch.diagnostics.mistakes import Mistakes
from hirom_torch.evaluation.scoring import PredictedRows

from . import simple
from .common import RUNS, code_digest, data_folder, kept, print_table

COLUMNS = ["name", "category_text", "description"]
PRECISION = 0.95
SPLITS = 200
PLANTED = 500
FOLDS = 5


def rows_of(part):
    return hr.read_data(data_folder() / f"mwpd/{part}.csv.gz", hr.ReadOptions(text_columns=COLUMNS))


@cache
def hierarchy():
    return hr.read_hierarchy(data_folder() / "mwpd/hierarchy.tsv")


def first_labels(rows):
    return np.array([labels[0] for labels in rows.labels])


def model_folder():
    folder = RUNS / f"models/workflow-{code_digest()}"
    if not folder.exists():
        hr.fit(data_folder() / "mwpd/train.csv.gz", hierarchy=hierarchy(), text_columns=COLUMNS, out=folder)
    return folder


def over_splits(answers, is_right, is_true):
    """Thresholds are chosen on a random half of the rows, and judged on the other."""
    results = []
    for seed in range(SPLITS):
        choose, rest = torch.from_numpy(np.random.default_rng(seed).permutation(len(is_right))).chunk(2)
        own = Answers(*(part[choose] for part in answers))
        acceptance = choose_acceptance(own, is_right[choose], is_true[choose], PRECISION, 0.9, 1.0, "hirom")

        accepted = torch.tensor(acceptance.apply(Answers(*(part[rest] for part in answers)))[0])
        precision = float(is_right[rest][accepted].double().mean()) if accepted.any() else 1.0
        results.append((float(accepted.double().mean()), precision, precision >= PRECISION))

    return np.mean(results, axis=0).tolist()


def accept_ours():
    model = hr.load(model_folder())
    judged = Mistakes(PredictedRows(model, rows_of("test"), with_familiarity=True), model.miss_cost, model.rule)
    return over_splits(judged.answers, judged.is_right, judged.is_true)


def accept_simple():
    """Its confidence is the margin between its two best classes."""
    train, test = rows_of("train"), rows_of("test")
    pipeline = simple.one_category(train.inputs, first_labels(train))
    scores = torch.from_numpy(pipeline.decision_function(simple.as_columns(test.inputs)))

    best, second = scores.topk(2).values.T
    is_right = torch.from_numpy(pipeline.classes_[scores.argmax(1)] == first_labels(test))
    nothing = torch.zeros(len(test), 1)
    return over_splits(Answers((4 * (best - second)).sigmoid(), nothing.long() - 1, nothing), is_right, nothing.bool())


def planted():
    """Half of the wrong labels are those of a random row, and half those of a row in the same top category."""
    rows = rows_of("train")
    labels = first_labels(rows)
    tops = np.array([hierarchy().ancestors(label)[0] for label in labels])
    rng = np.random.default_rng(0)

    noisy = labels.copy()
    for number, row in enumerate(rng.choice(len(labels), PLANTED, replace=False)):
        near = labels[(labels != labels[row]) & (tops == tops[row])]
        noisy[row] = rng.choice(near if number % 2 and len(near) else labels[labels != labels[row]])
    return rows, noisy, noisy != labels


def audit_ours():
    rows, noisy, is_planted = planted()
    table = pd.DataFrame(simple.as_columns(rows.inputs), columns=COLUMNS)
    suspects = hr.audit(table, [[label] for label in noisy], hierarchy=hierarchy(), text_columns=COLUMNS, folds=FOLDS)
    return float(is_planted[suspects["id"].astype(int)[:PLANTED] - 1].mean())


def audit_simple():
    """By how far the given class's score lies below the best other, out of fold."""
    rows, noisy, is_planted = planted()
    fold_of = np.random.default_rng(0).permutation(len(rows)) % FOLDS

    margins = np.zeros(len(rows))
    for fold in range(FOLDS):
        held = fold_of == fold
        pipeline = simple.one_category(rows.inputs[~held], noisy[~held])
        scores = pipeline.decision_function(simple.as_columns(rows.inputs[held]))
        is_given = pipeline.classes_ == noisy[held, None]
        margins[held] = np.where(is_given, scores, scores.min()).max(1) - np.where(is_given, -np.inf, scores).max(1)

    return float(is_planted[np.argsort(margins)[:PLANTED]].mean())


def planted_among_several(name):
    """A tenth of the rows lose a label, gain that of a random row, or both. `changes` has those two by id."""
    folder = data_folder() / name
    options = {"hierarchy": folder / "hierarchy.tsv.gz"} if name == "eurlex" else {}
    if name == "aerial":
        shutil.unpack_archive(folder / "images.zip", RUNS / name)
        folder = shutil.copyfile(folder / "train.csv.gz", RUNS / name / "train.csv.gz").parent

    rows = hr.read_data(folder / "train.csv.gz")
    labels = [list(own) for own in rows.labels]
    every_use = [label for own in labels for label in own]
    rng = np.random.default_rng(0)

    changes = {}
    several = [row for row, own in enumerate(labels) if len(own) > 1]
    for number, row in enumerate(rng.choice(several, len(labels) // 10, replace=False)):
        gained = str(rng.choice([label for label in every_use if label not in labels[row]])) if number % 3 else None
        lost = labels[row].pop(rng.integers(len(labels[row]))) if number % 3 != 1 else None
        labels[row] += [gained] if gained else []
        changes[str(row + 1)] = lost, gained
    return list(rows.inputs), labels, options, changes


def audit_several(name):
    inputs, labels, options, changes = planted_among_several(name)
    hr.fit(inputs, labels, **options)  # which also fills the cache of features
    start = time.process_time()
    hr.fit(inputs, labels, **options)
    middle = time.process_time()
    table = hr.audit(inputs, labels, **options)
    times_a_fit = (time.process_time() - middle) / (middle - start)

    suspects = table[table["score"] > 0.5]
    found = suspects[suspects["id"].isin(changes)]
    named = [changes[row.id][0] in row.add or changes[row.id][1] in row.remove for row in found.itertuples()]
    first = float(table["id"][: len(changes)].isin(changes).mean())
    return [len(table), len(changes), first, len(suspects), len(found), sum(named), times_a_fit]


def several():
    table = [[name, *kept(f"workflow/{name}", partial(audit_several, name))] for name in ("aerial", "eurlex")]
    header = ["Rows", "Planted", "Planted, of as many first rows", "Suspects", "Planted ones", "Named rightly"]
    print_table(["", *header, "Time, in fits"], table)


def accept():
    peer = [Path(simple.__file__)]
    table = [["Ours", *kept("workflow/accept", accept_ours)], ["Pipeline", *kept("workflow/svm", accept_simple, peer)]]
    print_table(["", "Rows accepted", "Their precision", "Splits in which it holds"], table)


def audit():
    found = [kept("workflow/audit", audit_ours), kept("workflow/svm-audit", audit_simple, [Path(simple.__file__)])]
    print_table(["Ours", "Pipeline", "At random"], [[*found, PLANTED / len(rows_of("train"))]])


def main():
    jobs = {job.__name__: job for job in (accept, audit, several)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(jobs))
    warnings.simplefilter("ignore")
    for name in parser.parse_args().jobs:
        jobs[name]()


if __name__ == "__main__":
    main()
