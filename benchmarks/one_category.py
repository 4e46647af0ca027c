"""One category a row: `hirom fit` with no options but its columns, beside what a user would try first.

Finished rows are kept under runs/, so this can be stopped and started again.
"""

import argparse
import json
import time
import warnings
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from sklearn.metrics import f1_score

import hirom_torch as hr
from hirom_torch.data.targets import encode_targets

from . import simple
from .common import RUNS, hirom, kept, print_table
from .sets import one_category_set

MINILM = "sentence-transformers/all-MiniLM-L6-v2"

# Each row's data set, whether it has training rows, and further options.
CASES = {
    "mwpd": ("mwpd", True, []),
    "hwv": ("hwv", True, []),
    "hwv_minilm": ("hwv", True, ["--model.encoder", MINILM]),
    "esco": ("esco", True, []),
    "esco_names": ("esco", False, []),
    "esco_names_minilm": ("esco", False, ["--model.encoder", MINILM]),
    "german_titles": ("german_titles", True, []),
}


def read(files):
    options = hr.ReadOptions(text_columns=files.text_columns)
    return hr.read_data(files.train, options), hr.read_data(files.test, options)


def level_f1(pred, target, hierarchy):
    """The mean over levels of scikit-learn's weighted F1, as the MWPD challenge scored it."""
    levels = [hierarchy.depths == depth for depth in range(1, hierarchy.depth + 1)]
    codes = [
        [(sets[:, level] * torch.arange(1, level.sum() + 1)).amax(1) for sets in (target, pred)] for level in levels
    ]
    return float(np.mean([f1_score(*pair, average="weighted") for pair in codes]))


def measure_ours(case):
    name, has_rows, options = CASES[case]
    files = one_category_set(name)
    out = RUNS / f"models/{case}"
    given = {
        "--data.train": has_rows and json.dumps(files.train),
        "--data.hierarchy": files.hierarchy,
        "--data.text_columns": files.text_columns and json.dumps(files.text_columns),
    }
    run = hirom("fit", "--out", out, *options, *(part for option in given.items() if option[1] for part in option))

    model = hr.load(out)
    test = hr.read_data(files.test, schema=model.schema)
    target = encode_targets(test, model.hierarchy, strict=True).closed

    result = hr.evaluate(model, test, include_seen=True) | run._asdict()
    if name == "mwpd":
        probs = model.predict_probs(test.inputs)
        result["rows_with_a_path"] = float(model.decode(probs).any(1).double().mean())
        result["level_f1"] = level_f1(model.decode(probs, rule="leaf"), torch.tensor(target.toarray()), model.hierarchy)
    return result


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
    ranked = classes[np.argsort(-scores, axis=1, kind="stable")]
    _, places = np.nonzero(ranked == truth[:, None])

    pred, target = (torch.tensor(hierarchy.close(labels[:, None]).toarray()) for labels in (ranked[:, 0], truth))
    return {
        "accuracy": float((ranked[:, 0] == truth).mean()),
        "mrr": float((1 / (places + 1)).sum() / len(truth)),
        "level_f1": level_f1(pred, target, hierarchy),
        "seconds": time.perf_counter() - started,
    }


def measure_change():
    """A tenth of MWPD's leaves are new, and a further twentieth have other ids. Times are within one process."""
    files = one_category_set("mwpd")
    hierarchy = hr.read_hierarchy(files.hierarchy)
    train, test = read(files)

    leaves = np.random.default_rng(0).permutation(hierarchy.names_of(hierarchy.leaves)).tolist()
    added = set(leaves[: len(leaves) // 10])
    old_id = {name: f"old-{name}" for name in leaves[-len(leaves) // 20 :]}

    kept_part = hierarchy.subset(name for name in leaves if name not in added)
    old_hierarchy = hr.Hierarchy(
        [old_id.get(name, name) for name in kept_part.names],
        [(parent, old_id.get(child, child)) for parent, child in kept_part.edges],
        {old_id.get(name, name): title for name, title in zip(kept_part.names, kept_part.titles)},
    )
    old_rows = train.take([row for row, (label,) in enumerate(train.labels) if label not in added])
    old_rows = replace(old_rows, labels=[[old_id.get(label, label)] for (label,) in old_rows.labels])
    earlier = hr.fit(old_rows, hierarchy=old_hierarchy)

    results = []
    for options in [{}, {"init_from": earlier, "label_map": {old: new for new, old in old_id.items()}}]:
        started = time.perf_counter()
        model = hr.fit(files.train, hierarchy=hierarchy, text_columns=files.text_columns, **options)
        seconds = time.perf_counter() - started
        scores = hr.evaluate(model, test, include_seen=True)
        results.append([scores["accuracy"], scores["confidence"], f"{seconds:.1f}"])

    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=[*CASES, "change"])
    cases = parser.parse_args().cases
    warnings.simplefilter("ignore")

    table = []
    for case in filter(CASES.get, cases):
        name, has_rows, _ = CASES[case]
        ours = kept(f"one_category/{case}", partial(measure_ours, case))
        theirs = kept(f"one_category/{name}-{has_rows}", partial(measure_simple, name, has_rows))
        blind = ours["baseline"] or {}

        scores = [found.get(key) for key in ("accuracy", "mrr") for found in (blind, theirs, ours)]
        table.append([case, *scores, ours["confidence"], f"{theirs['seconds']:.0f}", f"{ours['seconds']:.0f}"])
        if "level_f1" in ours:
            print(f"{case}: weighted F1 over the levels {ours['level_f1']:.3f} (scikit-learn {theirs['level_f1']:.3f})")
            print(f"{case}: rows that get a path {ours['rows_with_a_path']:.3f}\n")

    scores = [
        f"{score}: {who}" for score in ("Accuracy", "Reciprocal rank") for who in ("blind", "scikit-learn", "ours")
    ]
    print_table(["Case", *scores, "Our confidence", "Fit, s: scikit-learn", "Fit, s: ours"], table)

    if "change" in cases:
        fresh, continued = kept("one_category/change", measure_change)
        print_table(["", "Accuracy", "Confidence", "Fit, s"], [["Fresh", *fresh], ["init_from", *continued]])


if __name__ == "__main__":
    main()
