"""The F1 of the labels as written, under a model's own rule and under `complete`.

Ridge regression and the feature-blind baseline answer with as many labels as a training row usually has.
"""

import warnings
from functools import partial

import numpy as np
from sklearn.preprocessing import MultiLabelBinarizer

import hirom_torch as hr

from .common import data_folder, kept, print_table
from .new_data import Case, as_written, file_of, read, simple_scores


def f1_of_first(scores, count, classes, truths):
    answers = classes[np.argsort(-scores, axis=1, kind="stable")[:, :count]]
    hits = sum(len(truth.intersection(answer)) for answer, truth in zip(answers, truths))
    return 2 * hits / (answers.size + sum(map(len, truths)))


def measure(name):
    case = Case(name, "F1", "Ridge regression", "hierarchy.tsv.gz")
    train, test, hierarchy = read(case)
    binarizer = MultiLabelBinarizer()
    target = binarizer.fit_transform(as_written(train, hierarchy))

    count, truths = int(np.median(target.sum(1))), as_written(test, hierarchy)
    scores = np.tile(target.sum(0), (len(test), 1)), simple_scores(case, train, test, target)
    simple = [f1_of_first(own, count, binarizer.classes_, truths) for own in scores]

    model = hr.fit(file_of(case, "train"), hierarchy=data_folder() / name / case.hierarchy)
    own, complete = (hr.evaluate(model, test, rule=rule, include_seen=True) for rule in (None, "complete"))
    return [*simple, own["written_f1"], complete["written_f1"], complete["miss_cost"]]


def main():
    warnings.simplefilter("ignore")
    rows = [[name, *kept(f"complete/{name}", partial(measure, name))] for name in ("eurlex", "codiesp")]
    print_table(["Data", "Blind", "Ridge regression", "The model's rule", "`complete`", "Its miss cost"], rows)


if __name__ == "__main__":
    main()
