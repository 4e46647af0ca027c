"""The three experiments of Bi and Kwok (2012), with their model: a linear SVM per label, and Platt scaling.

Finished sets are kept under runs/, so this can be stopped and started again.
"""

import argparse
import itertools
import warnings

import numpy as np
import pandas as pd
import torch
from sklearn.svm import LinearSVC

import hirom_torch as hr
from hirom_torch.backbones import ImageEncoder
from hirom_torch.costs import prices
from hirom_torch.data.targets import encode_targets, hierarchy_of
from hirom_torch.diagnostics import plots
from hirom_torch.inputs import ImagePreprocessor, TablePreprocessor
from hirom_torch.inputs.encoding import encode_once
from hirom_torch.metrics.accumulator import outcome_scores
from hirom_torch.metrics.functions import count_outcomes
from hirom_torch.pages import figures

from .common import RUNS, kept, print_table
from .sets import PUBLISHED, files_of, paper_labels

POWERS = (-10, -6, -2, 2)  # of two, for C; the paper tries every one from -10 to 10
MISS_COSTS = [*(1 / n for n in range(10, 1, -1)), *range(1, 11)]
RULES = ["hirom", "cssa_baseline", "top_down", "h_loss"]


def features(train, test):
    if train.schema.kind == "table":
        step = TablePreprocessor.fit(train.inputs, train.schema)
        return [step.prepare(rows.inputs).astype(float) for rows in (train, test)]
    if train.schema.kind == "sparse":
        test.inputs.resize((len(test), train.inputs.shape[1]))
        return train.inputs, test.inputs
    encoder = ImageEncoder("timm/resnet18.a1_in1k", 128, pretrained=True)
    step = ImagePreprocessor(128, **encoder.normalization)
    return [encode_once(encoder, step, rows.inputs, torch.device("cpu")) for rows in (train, test)]


def measure(name, jobs):
    files = files_of(name)
    train = hr.read_data(files.train)
    test = hr.read_data(files.test, schema=train.schema)
    whole = hr.read_hierarchy(files.hierarchy) if files.hierarchy else hierarchy_of(train)
    h = paper_labels(name, whole)
    columns = [whole.index(label) for label in h.names]
    y, target = (torch.tensor(encode_targets(r, whole, False).closed[:, columns].toarray()) for r in (train, test))
    (X, X_test), balanced = features(train, test), hr.balanced_miss_cost(y)

    def probs_of(power, rows, new):
        model = hr.PerLabelClassifier(LinearSVC(C=2.0**power, tol=1e-2, random_state=0), h, n_jobs=jobs)
        return model.fit(X[rows], h.names_of(y[rows])).predict_probs(new)

    held, rest = np.split(np.random.default_rng(0).permutation(len(y)), [len(y) // 3])
    power = min(
        POWERS, key=lambda p: hr.hmc_loss(hr.decode(probs_of(p, rest, X[held]), h, balanced), y[held], h, balanced)
    )
    probs = probs_of(power, np.arange(len(y)), X_test)
    table = []
    for rule, cost in itertools.product(RULES if h.is_tree else RULES[:-1], [*MISS_COSTS, balanced]):
        outcomes = count_outcomes(hr.decode(probs, h, cost, rule=rule), target)
        price = prices(h, target.device, cost)
        table.append({"rule": rule, "miss_cost": cost, **outcome_scores(outcomes, len(target), *price)})

    blind = hr.decode_marginals(y.double().mean(0), h, balanced).expand_as(target)
    result = {"labels": len(h), "power": power, "balanced": balanced, "table": table}
    result["blind"] = float(hr.hmc_loss(blind, target, h, balanced))
    if h.is_tree:
        pred = hr.decode(probs, h, balanced)
        result["rows"] = [
            loss(pred, target, h, balanced, reduction="none").tolist() for loss in (hr.hmc_loss, hr.h_loss)
        ]
    return result


def draw(name, result):
    table = pd.DataFrame(result["table"])
    titles = {"false_positive_cost": "False-positive cost", "false_negative_cost": "False-negative cost"}
    figure = plots.against_miss_cost(table[table["miss_cost"].isin(MISS_COSTS)], {**titles, "hmc_loss": "HMC-loss"})
    figure.suptitle(name)
    figure.savefig(RUNS / f"paper/{name}-costs.png", dpi=90)
    if "rows" in result:
        figure, panels = figures.new_figure(2, (9, 3), sharey=True)
        for axes, values, title in zip(panels, result["rows"], ["HMC-loss", "H-loss"]):
            axes.hist(values, np.linspace(0, np.quantile(result["rows"][0], 0.99) + 1e-9, 50), color=figures.BLUE)
            axes.set(xlabel=f"{title} of a row", ylabel="Test rows")
        figure.suptitle(f"{name}: the same predictions under both losses")
        figure.savefig(RUNS / f"paper/{name}-losses.png", dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", default=list(PUBLISHED))
    parser.add_argument("--jobs", type=int, default=-1, help="labels fitted at once")
    options, rows = parser.parse_args(), []
    warnings.simplefilter("ignore")
    for name in options.sets:
        result = kept(f"paper/{name}", lambda name=name: measure(name, options.jobs))
        ours = {row["rule"]: row["hmc_loss"] for row in result["table"] if row["miss_cost"] == result["balanced"]}
        theirs = dict(zip(RULES, PUBLISHED[name][1]))
        cells = [f"{theirs.get(rule, '–')} / {ours[rule]:.3f}" if rule in ours else "" for rule in RULES]
        rows.append([name, result["labels"], f"2^{result['power']}", result["blind"], *cells])
        draw(name, result)
    print("Test HMC-loss at the balanced miss cost, as paper / ours\n")
    print_table(["Set", "Labels", "C", "Blind", "HIROM", "CSSA", "Top-down", "Least H-loss"], rows)
    print(f"The plots are in {RUNS / 'paper'}")


if __name__ == "__main__":
    main()
