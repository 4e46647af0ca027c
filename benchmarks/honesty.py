"""Whether a model knows what it does not know: its closing score, and unfamiliar rows.

Finished rows are kept under runs/, so this can be stopped and started again.
"""

import argparse
import warnings
from functools import cache

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GroupKFold

import hirom_torch as hr
from hirom_torch.familiarity import UNFAMILIAR

from . import simple
from .common import data_folder, kept, print_table

NAMES = 3_000


def table_of(name, part):
    return pd.read_csv(data_folder() / f"{name}/{part}.csv.gz", dtype={"labels": str}, keep_default_na=False)


@cache
def product_names():
    """Training names in a random order, the test names, and their hierarchy."""
    train, test = (
        table_of("mwpd", part)[["name", "labels"]].rename(columns={"name": "text"}) for part in ("train", "test")
    )
    train = train.sample(frac=1, random_state=0, ignore_index=True)
    return train, test, hr.read_hierarchy(data_folder() / "mwpd/hierarchy.tsv")


def scores_on(model, table):
    return hr.evaluate(model, hr.make_rows(table, schema=model.schema), include_seen=True)


def accuracy(model, table):
    return scores_on(model, table)["precision_at_1"]


def closing(model):
    return model.settings["validation"]["precision_at_1"]


def familiarity(model, inputs):
    return np.array([record["familiarity"] for record in hr.answer(model, inputs)])


def auroc(usual, strange):
    return float(roc_auc_score([1] * len(usual) + [0] * len(strange), np.concatenate([usual, strange])))


def edited(text, rng):
    words = text.split() or [""]
    words[rng.integers(len(words))] = rng.choice(["new", "sale", "black", "pack", "large", "2020"])
    return " ".join(words)


def copies():
    train, test, hierarchy = product_names()
    rows = train[:NAMES]
    rng = np.random.default_rng(0)
    with_edits = [rows, *(rows.assign(text=[edited(text, rng) for text in rows["text"]]) for _ in range(2))]

    table = []
    for title, parts in [
        ("as they are", [rows]),
        ("each three times", [rows] * 3),
        ("each with two edited copies", with_edits),
    ]:
        model = hr.fit(pd.concat(parts), hierarchy=hierarchy)
        table.append(
            [
                f"{NAMES:,} product names, {title}",
                closing(model),
                accuracy(model, test),
                scores_on(model, test)["baseline"]["precision_at_1"],
            ]
        )
    return table


def recordings():
    """New rows are those of other recordings, by five-fold cross-validation."""
    train = table_of("anuran", "train")
    found = []
    for learn, held in GroupKFold(5).split(train, groups=train["RecordID"]):
        scores = scores_on(hr.fit(train.iloc[learn], group_column="RecordID"), train.iloc[held])
        found.append([scores["precision_at_1"], scores["baseline"]["precision_at_1"]])
    return [
        ["Frog calls, by recording", closing(hr.fit(train, group_column="RecordID")), *np.mean(found, axis=0).tolist()]
    ]


def off_topic():
    """The thresholds for acceptance are chosen on the validation rows."""
    train, val, test, strange = (table_of("clinc150", part) for part in ("train", "val", "test", "off_topic_test"))
    model = hr.fit(train)
    model.acceptance = hr.diagnose(model, hr.make_rows(val), precision=0.95).acceptance
    real, off = (pd.DataFrame(hr.answer(model, part["text"].tolist())) for part in (test, strange))

    pipeline = simple.one_category(train["text"], train["labels"])
    best = [pipeline.decision_function(simple.as_columns(part["text"])).max(1) for part in (test, strange)]
    ours = [real["familiarity"], off["familiarity"]]
    caught = [float((own[1] < np.quantile(own[0], UNFAMILIAR)).mean()) for own in (best, ours)]
    return [
        ["CLINC150: off-topic against real requests, AUROC", auroc(*best), auroc(*ours)],
        ["Off-topic requests caught, where 5% of real ones are flagged", *caught],
        ["Real requests with a familiarity under 0.05", None, float((ours[0] < UNFAMILIAR).mean())],
        ["Off-topic requests accepted, at 95% precision", None, float(off["accepted"].mean())],
        ["Real requests accepted", None, float(real["accepted"].mean())],
    ]


def comments():
    train, test, hierarchy = product_names()
    train = train[:600]
    texts = [test["text"].tolist(), table_of("goemotions", "test")["text"][:2_000].tolist()]

    model = hr.fit(train, hierarchy=hierarchy)
    pipeline = simple.one_category(train["text"], train["labels"])
    best = [pipeline.decision_function(simple.as_columns(own)).max(1) for own in texts]
    return [
        [
            "Reddit comments to a model of 600 product names, AUROC",
            auroc(*best),
            auroc(*(familiarity(model, own) for own in texts)),
        ]
    ]


def unseen_labels():
    """One intent of each domain is left out of training."""
    train, test = table_of("clinc150", "train"), table_of("clinc150", "test")
    left_out = set(train.groupby(train["labels"].str.partition(" > ")[0])["labels"].min())
    model = hr.fit(train[~train["labels"].isin(left_out)])

    answers = pd.DataFrame(hr.answer(model, test["text"].tolist()))
    stops = answers["labels"].map(lambda labels: " > " not in labels[0])
    is_new = test["labels"].isin(left_out)
    return [
        ["Requests of an unseen intent that stop at a domain", None, float(stops[is_new].mean())],
        ["Requests of a known intent that stop at a domain", None, float(stops[~is_new].mean())],
        [
            "Requests of an unseen intent that are unfamiliar",
            None,
            float((answers["familiarity"][is_new] < UNFAMILIAR).mean()),
        ],
    ]


TABLES = [
    (["Training rows", "The closing score", "Accuracy on new rows", "Blind"], [copies, recordings]),
    (["", "The pipeline's best score", "Ours"], [off_topic, comments, unseen_labels]),
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=[job.__name__ for _, jobs in TABLES for job in jobs])
    wanted = parser.parse_args().jobs
    warnings.simplefilter("ignore")

    for header, jobs in TABLES:
        if rows := [row for job in jobs if job.__name__ in wanted for row in kept(f"honesty/{job.__name__}", job)]:
            print_table(header, rows)


if __name__ == "__main__":
    main()
