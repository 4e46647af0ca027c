"""The accuracy tables: `hirom fit` with no options, beside a flat model and the feature-blind baseline.

Finished rows are kept under runs/, so this can be stopped and started again.
"""

import argparse
import json
from dataclasses import replace

import numpy as np

import hirom_torch as hr
from hirom_torch.data.targets import encode_targets, hierarchy_of
from hirom_torch.evaluation import default_ignored

from .common import RUNS, hirom, kept, print_table
from .sets import OTHERS, PUBLISHED, TABULAR, files_of, paper_labels

FINE_TUNED = {"goemotions_minilm": "goemotions", "images_finetune": "caltech101"}


def measure(name, seed):
    files, out = files_of(FINE_TUNED.get(name, name)), RUNS / f"models/{name}-{seed}"
    given = {"--data.val": files.val, "--data.hierarchy": files.hierarchy, "--seed_everything": seed or None}
    options = ["--config", f"configs/{name}.yaml"] * (name in FINE_TUNED)
    options += [part for option in given.items() if option[1] for part in option]
    run = hirom("fit", *options, "--data.train", json.dumps(files.train), "--out", out)
    model = hr.load(out)
    test = hr.read_data(files.test, schema=model.schema)
    has_one_path = FINE_TUNED.get(name, name) in ("caltech101", "hwv")
    result = hr.evaluate(model, test, "balanced", rule="leaf" if has_one_path else "hirom")
    result |= {"seconds": run.seconds, "gigabytes": run.gigabytes, "settings": model.settings}
    if name.endswith("_GO"):
        result["paper_terms"] = on_paper_terms(name, model, test)
    return result


def on_paper_terms(name, model, test):
    part = paper_labels(name, model.hierarchy)
    columns = [model.hierarchy.index(label) for label in part.names]
    frequencies = model.label_counts[0, columns].double() / model.training_rows
    miss_cost = float(1 / frequencies.mean() - 1)
    probs, target = (model.predict_probs(test.inputs)[:, columns], model.hierarchy.encode(test.labels)[:, columns])
    pred, blind = hr.decode(probs, part, miss_cost), hr.decode_marginals(frequencies, part, miss_cost)
    return {
        "labels": len(part),
        "hmc_loss": float(hr.hmc_loss(pred, target, part, miss_cost)),
        "risk": float(hr.risk(pred, hr.marginals(probs, part), part, miss_cost)),
        "baseline": {"hmc_loss": float(hr.hmc_loss(blind.expand_as(pred), target, part, miss_cost))},
    }


def measure_flat(name):
    """One network of the recipe's, as flat sigmoids that know nothing of the hierarchy, and with our heads."""
    files = files_of(name)
    train, test = hr.read_data(files.train), hr.read_data(files.test)
    hierarchy = hierarchy_of(train)
    closed = hierarchy.names_of(encode_targets(train, hierarchy, strict=True).closed.toarray())
    flat = hr.fit(replace(train, labels=closed), hierarchy=hr.Hierarchy(hierarchy.names), members=1, marginal_weight=0)
    target, ignored = hierarchy.encode(test.labels), default_ignored(hierarchy)
    score = hr.micro_average_precision(flat.predict_probs(test.inputs), target, hierarchy, ignore=ignored)
    return float(score), hr.evaluate(hr.fit(train, members=1), test)["micro_ap"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", default=TABULAR, help=f"also {[*OTHERS, 'caltech101', *FINE_TUNED]}")
    parser.add_argument("--skip", choices=["flat", "ours"], help="leave one model for a later run")
    options = parser.parse_args()
    precision, losses, margins = [], [], []
    for name in options.sets:
        flat = None, None
        if name in TABULAR and options.skip != "flat":
            flat = kept(f"accuracy/{name}-flat", lambda name=name: measure_flat(name))
        if options.skip == "ours":
            continue
        seeds = range(3 if name == "eisen_FUN" else 1)
        runs = [kept(f"accuracy/{name}-{seed}", lambda n=name, s=seed: measure(n, s)) for seed in seeds]
        run, ours = runs[0], float(np.mean([run["micro_ap"] for run in runs]))
        published, paper = PUBLISHED.get(name, (None, []))
        cost = f"{max(run['seconds'] for run in runs):.0f}", f"{max(run['gigabytes'] for run in runs):.1f}"
        precision.append([name, run["baseline"]["micro_ap"], *flat, published, ours, *cost])
        margins += [ours - published] if published else []
        if run["rule"] == "leaf":
            print(
                f"{name}: rule leaf is right in {run['exact_match']:.3f} (blind {run['baseline']['exact_match']:.3f})\n"
            )
            continue
        parts = (
            [(name, run, None), (f"{name}, paper's terms", run["paper_terms"], paper)]
            if "paper_terms" in run
            else [(name, run, paper)]
        )
        for title, found, theirs in parts:
            figures = [f"{value:.4f}" for value in (found["baseline"]["hmc_loss"], found["hmc_loss"], found["risk"])]
            losses.append([title, str(theirs[0]) if theirs else None, *figures, found.get("calibration_error")])
    print_table(
        ["Set", "Blind", "One network, flat", "One network, our heads", "C-HMCNN", "Ours", "Fit, s", "Fit, GB"],
        precision,
    )
    print_table(["Set", "Paper's HIROM", "Blind", "Ours", "Our risk", "Calibration error"], losses)
    if margins:
        print(f"Against C-HMCNN on {len(margins)} sets: mean {np.mean(margins):+.4f}, least {min(margins):+.4f}")


if __name__ == "__main__":
    main()
