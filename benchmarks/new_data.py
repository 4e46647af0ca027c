"""`hirom fit` with no options but its files, beside the simple tool that a user would try first.

Each fit runs in its own process, and its time is that process's CPU time. Finished rows are kept under runs/.
"""

import argparse
import json
import warnings
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.multiclass import OneVsRestClassifier
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import MultiLabelBinarizer
from sklearn.svm import LinearSVC

import hirom_torch as hr
from hirom_torch.data.targets import encode_targets, hierarchy_of
from hirom_torch.inputs import ImageKind

from . import images, simple
from .common import ROOT, RUNS, data_folder, hirom, kept, print_table, python, unpacked

RANKED = 100
NEIGHBOURS = 10


class Case(NamedTuple):
    folder: str
    score: str
    tool: str
    hierarchy: str | None = None
    reading: dict = {}
    ending: str = "csv.gz"


CASES = {
    "codiesp": Case("codiesp", "MAP", "Ridge regression", "hierarchy.tsv.gz"),
    "enzymes": Case("enzymes", "MAP", "Nearest neighbours", "hierarchy.tsv"),
    "cafa": Case("cafa", "Fmax", "Nearest neighbours", "mfo_2013.obo.gz"),
    "rrna16s": Case("rrna16s", "Accuracy", "The nearest row"),
    "persuasion": Case("persuasion", "Average precision", "An SVM a label", "hierarchy.tsv", ending="json"),
    "clinc150": Case("clinc150", "Accuracy", "The pipeline"),
    "anuran": Case("anuran", "Accuracy", "Extra trees", reading={"group_column": "RecordID"}),
    "mwpd_names": Case("mwpd", "Accuracy", "The pipeline", "hierarchy.tsv", {"text_columns": ["name"]}),
    "eurlex": Case("eurlex", "MAP", "Ridge regression", "hierarchy.tsv.gz"),
    "csl": Case("csl", "Accuracy", "A character SVM", reading={"text_columns": ["title", "abstract"]}),
    "aerial": Case("aerial", "Average precision", "Logistic regression"),
}


def file_of(case, part):
    return unpacked(case.folder) / f"{part}.{case.ending}"


def read(case):
    """The training rows, the test rows and the hierarchy. Of CAFA's proteins, those of which nothing was known."""
    train = hr.read_data(file_of(case, "train"), hr.ReadOptions(**case.reading))
    test = hr.read_data(file_of(case, "test"), schema=train.schema)
    if case.folder == "cafa":
        test = test.take(np.flatnonzero(pd.read_csv(file_of(case, "test"))["knowledge"] == "NK"))

    hierarchy = (
        hr.read_hierarchy(data_folder() / case.folder / case.hierarchy) if case.hierarchy else hierarchy_of(train)
    )
    return train, test, hierarchy


def as_written(rows, hierarchy):
    """A label that training lacks is None, which no answer matches."""
    return [{hierarchy.find(label) for label in labels} for labels in rows.labels]


def ranking_score(case, ranked, truths):
    """From each row's labels, best first."""
    if case.score == "Accuracy":
        return float(np.mean([labels[0] in truth for labels, truth in zip(ranked, truths)]))

    precisions = []
    for labels, truth in zip(ranked, truths):
        hits = np.array([label in truth for label in labels[:RANKED]])
        precisions.append((hits * hits.cumsum() / np.arange(1, len(hits) + 1)).sum() / max(1, len(truth)))
    return float(np.mean(precisions))


def closed_score(case, scores, test, hierarchy):
    """From a score for every label."""
    target = torch.tensor(encode_targets(test, hierarchy, strict=False).closed.toarray())
    scores = torch.as_tensor(scores).float()
    return float(
        hr.fmax(scores, target, hierarchy) if case.score == "Fmax" else hr.micro_average_precision(scores, target)
    )


def simple_scores(case, train, test, target):
    """For each test row and column of `target`."""
    if case.tool == "Nearest neighbours":
        kmers = TfidfVectorizer(analyzer="char", ngram_range=(4 + (case.score == "MAP"), 5), sublinear_tf=True)
        search = NearestNeighbors(n_neighbors=NEIGHBOURS, metric="cosine").fit(kmers.fit_transform(train.inputs))
        graph = search.kneighbors_graph(kmers.transform(test.inputs), mode="distance")
        graph.data = (1 - graph.data) ** (3 if case.score == "MAP" else 1)
        return (np.asarray(graph @ target.astype(float)) / np.asarray(graph.sum(1)).clip(min=1e-12)).clip(max=1)

    if case.tool == "The nearest row":
        kmers = TfidfVectorizer(analyzer="char", ngram_range=(8, 8), sublinear_tf=True)
        known = kmers.fit_transform(train.inputs)
        return target[(kmers.transform(test.inputs) @ known.T).toarray().argmax(1)]

    if case.tool == "Ridge regression":
        words = TfidfVectorizer(sublinear_tf=True)
        return (
            Ridge(solver="cholesky", fit_intercept=False)
            .fit(words.fit_transform(train.inputs), target)
            .predict(words.transform(test.inputs))
        )
    if case.tool == "Extra trees":
        return (
            ExtraTreesClassifier(300, n_jobs=-1, random_state=0)
            .fit(train.inputs, target.argmax(1))
            .predict_proba(test.inputs)
        )
    if case.tool == "A character SVM":
        characters = TfidfVectorizer(analyzer="char", ngram_range=(1, 2), sublinear_tf=True)
        known, new = ([" ".join(cells) for cells in simple.as_columns(rows.inputs)] for rows in (train, test))
        svm = LinearSVC().fit(characters.fit_transform(known), target.argmax(1))
        return svm.decision_function(characters.transform(new))
    if case.tool == "Logistic regression":  # on the features of our default encoder
        known, new = (images.features_of(ImageKind.default_backbone, rows) for rows in (train, test))
        return OneVsRestClassifier(LogisticRegression(max_iter=1_000)).fit(known, target).predict_proba(new)
    if case.tool == "The pipeline":
        return simple.one_category(train.inputs, target.argmax(1)).decision_function(simple.as_columns(test.inputs))
    return simple.label_scores(train, target, test)


def measure_simple(case):
    """With the score of giving every row the training rows' label frequencies."""
    train, test, hierarchy = read(case)
    if case.score in ("Fmax", "Average precision"):
        target = encode_targets(train, hierarchy, strict=True).closed.toarray()
        found = simple_scores(case, train, test, target), np.tile(target.mean(0), (len(test), 1))
        return dict(zip(("score", "blind"), (closed_score(case, scores, test, hierarchy) for scores in found)))

    binarizer = MultiLabelBinarizer()
    target = binarizer.fit_transform(as_written(train, hierarchy))
    scores = simple_scores(case, train, test, target)
    truths = as_written(test, hierarchy)

    ranked = binarizer.classes_[np.argsort(-scores, axis=1, kind="stable")[:, :RANKED]]
    commonest = binarizer.classes_[np.argsort(-target.sum(0), kind="stable")]
    return {"score": ranking_score(case, ranked, truths), "blind": ranking_score(case, [commonest] * len(test), truths)}


def simple_in_own_process(name):
    run = python("-m", "benchmarks.new_data", name, "--simple")
    return json.loads(run.output.splitlines()[-1]) | {"seconds": run.cpu_seconds, "gigabytes": run.gigabytes}


def measure_ours(name):
    case = CASES[name]
    out = RUNS / f"models/{name}"
    given = [
        part for option, value in case.reading.items() for part in (f"--data.{option}", json.dumps(value).strip('"'))
    ]
    given += ["--data.hierarchy", data_folder() / case.folder / case.hierarchy] if case.hierarchy else []
    run = hirom("fit", "--data.train", file_of(case, "train"), "--out", out, *given)

    model = hr.load(out)
    train, test, _ = read(case)
    hierarchy = model.hierarchy
    truths = as_written(test, hierarchy)
    ranked = [[(hierarchy.index(label), value) for label, value in row] for row in model.rank(test.inputs, RANKED)]

    result = hr.evaluate(model, test, include_seen=True) | {"seconds": run.cpu_seconds, "gigabytes": run.gigabytes}
    result |= {"scorers": model.settings["scorers"], "held_out": model.settings["validation"]}
    if case.score in ("Fmax", "Average precision"):
        return result | {
            "score": closed_score(case, model.marginals(model.predict_probs(test.inputs)), test, hierarchy)
        }

    result["score"] = ranking_score(case, [[label for label, _ in row] for row in ranked], truths)
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", default=list(CASES))
    parser.add_argument("--simple", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if options.simple:
        print(json.dumps(measure_simple(CASES[options.sets[0]])))
        return

    scores = []
    costs = []
    for name in options.sets:
        case = CASES[name]
        ours = kept(f"new_data/{name}", partial(measure_ours, name))
        theirs = kept(f"new_data/{name}-simple", partial(simple_in_own_process, name), [ROOT / "benchmarks/simple.py"])

        scores.append([name, case.score, theirs["blind"], case.tool, theirs["score"], ours["score"]])

        honesty = [own[key] for own in (ours["held_out"], ours) for key in ("precision_at_1", "confidence")]
        spent = [
            f"{own[key]:.{digits}f}" for key, digits in [("seconds", 0), ("gigabytes", 1)] for own in (theirs, ours)
        ]
        costs.append([name, ", ".join(ours["scorers"]), *honesty, *spent])

    print_table(["Set", "Score", "Blind", "Simple tool", "Its score", "Ours"], scores)
    honest = [f"{rows}: {what}" for rows in ("Held out", "Test") for what in ("first label right", "confidence")]
    print_table(["Set", "Scorers kept", *honest, "Simple, s", "Ours, s", "Simple, GB", "Ours, GB"], costs)


if __name__ == "__main__":
    main()
