"""The accuracy tables: `hirom fit` with no options, beside scikit-learn and the blind baseline.

Finished rows are kept under runs/, so this can be stopped and started again.
"""

import argparse
import json
import warnings
from functools import partial
from pathlib import Path

import numpy as np

import hirom_torch as hr
from hirom_torch.data.targets import encode_targets, hierarchy_of
from hirom_torch.evaluation.scores import go_roots

from . import simple
from .common import RUNS, hirom, kept, print_table
from .sets import OTHERS, PUBLISHED, TABULAR, files_of, paper_labels

FINE_TUNED = {"goemotions_minilm": "goemotions", "images_finetune": "caltech101"}
ONE_PATH = ("caltech101", "hwv")


def measure(name, seed):
    files = files_of(FINE_TUNED.get(name, name))
    out = RUNS / f"models/{name}-{seed}"
    given = {
        "--config": f"configs/{name}.yaml" if name in FINE_TUNED else None,
        "--out": out,  # after the config, which has its own
        "--data.train": json.dumps(files.train),
        "--data.val": files.val,
        "--data.hierarchy": files.hierarchy,
        "--seed_everything": seed,
    }
    run = hirom("fit", *(part for option in given.items() if option[1] for part in option))

    model = hr.load(out)
    test = hr.read_data(files.test, schema=model.schema)
    rule = "leaf" if FINE_TUNED.get(name, name) in ONE_PATH else "hirom"
    result = hr.evaluate(model, test, "balanced", rule=rule, include_seen=True)
    result |= {"seconds": run.cpu_seconds, "gigabytes": run.gigabytes, "settings": model.settings}

    probs = model.predict_probs(test.inputs)
    target = encode_targets(test, model.hierarchy, strict=False).closed
    result["expected_over_true"] = float(model.marginals(probs).sum()) / target.nnz
    if name.endswith("_GO"):
        result["paper_terms"] = on_paper_terms(name, model, probs, model.hierarchy.encode(test.labels))
    return result


def on_paper_terms(name, model, probs, target):
    part = paper_labels(name, model.hierarchy)
    columns = [model.hierarchy.index(label) for label in part.names]
    probs = probs[:, columns]
    target = target[:, columns]

    frequencies = model.label_counts[0, columns].double() / model.training_rows
    miss_cost = float(1 / frequencies.mean() - 1)
    pred = hr.decode(probs, part, miss_cost)
    blind = hr.decode_marginals(frequencies, part, miss_cost).expand_as(pred)

    return {
        "labels": len(part),
        "hmc_loss": float(hr.hmc_loss(pred, target, part, miss_cost)),
        "risk": float(hr.risk(pred, hr.marginals(probs, part), part, miss_cost)),
        "baseline": {"hmc_loss": float(hr.hmc_loss(blind, target, part, miss_cost))},
    }


def measure_others(name):
    """scikit-learn."""
    files = files_of(name)
    train = hr.read_data(files.train)
    test = hr.read_data(files.test, schema=train.schema)
    hierarchy = hr.read_hierarchy(files.hierarchy) if files.hierarchy else hierarchy_of(train)
    known, target = (encode_targets(rows, hierarchy, strict=False).closed.toarray() for rows in (train, test))

    scores = simple.label_scores(train, known, test)
    return float(hr.micro_average_precision(scores, target, hierarchy, ignore=go_roots(hierarchy)))


def loss_rows(name, run):
    _, paper = PUBLISHED.get(name, (None, []))
    parts = [(name, run, paper)]
    if "paper_terms" in run:
        parts = [(name, run, None), (f"{name}, paper's terms", run["paper_terms"], paper)]

    for title, found, theirs in parts:
        losses = [f"{value:.4f}" for value in (found["baseline"]["hmc_loss"], found["hmc_loss"], found["risk"])]
        calibration = found.get("expected_over_true"), found.get("calibration_error")
        yield [title, str(theirs[0]) if theirs else None, *losses, *calibration]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", default=TABULAR, help=f"also {[*OTHERS, 'caltech101', *FINE_TUNED]}")
    parser.add_argument("--skip", choices=["others", "ours"], help="leave some models for a later run")
    options = parser.parse_args()
    warnings.simplefilter("ignore")

    precision = []
    losses = []
    margins = []
    for name in options.sets:
        others = None
        if name in [*TABULAR, *OTHERS] and options.skip != "others":
            others = kept(f"accuracy/{name}-others", partial(measure_others, name), [Path(simple.__file__)])
        if options.skip == "ours":
            continue

        first = kept(f"accuracy/{name}-0", partial(measure, name, 0))
        ours = first["micro_ap"]
        published, _ = PUBLISHED.get(name, (None, []))

        cost = f"{first['seconds']:.0f}", f"{first['gigabytes']:.1f}"
        precision.append([name, first["baseline"]["micro_ap"], others, published, ours, *cost])
        margins += [ours - published] if published else []

        if first["rule"] == "leaf":
            blind = first["baseline"]["exact_match"]
            print(f"{name}: rule leaf is right in {first['exact_match']:.3f} (blind {blind:.3f})\n")
        else:
            losses += loss_rows(name, first)

    print_table(["Set", "Blind", "scikit-learn", "C-HMCNN", "Ours", "Fit, s", "Fit, GB"], precision)
    print_table(["Set", "Paper's HIROM", "Blind", "Ours", "Our risk", "Expected / true", "Calibration error"], losses)
    if margins:
        print(f"Against C-HMCNN on {len(margins)} sets: mean {np.mean(margins):+.4f}, least {min(margins):+.4f}")


if __name__ == "__main__":
    main()
