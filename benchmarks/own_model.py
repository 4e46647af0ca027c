"""Another classifier's scores, LoRA, and the memory of a streamed fit. Finished rows are kept under runs/."""

import argparse
import warnings

import numpy as np
import pandas as pd
import torch
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import hirom_torch as hr

from .common import RUNS, data_folder, hirom, kept, print_table
from .honesty import product_names
from .sets import files_of

LEARNED = 600
STREAMED = (50_000, 500_000)
SHARD_ROWS = 25_000


def scores():
    """A flat softmax learns from 600 product names, and is calibrated on 600 others."""
    train, test, hierarchy = product_names()
    learn, held = train[:LEARNED], train[LEARNED : 2 * LEARNED]
    grams = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 4), sublinear_tf=True)
    flat = make_pipeline(grams, LogisticRegression(C=10, max_iter=300)).fit(learn["text"], learn["labels"])
    of_held, of_test = (flat.predict_proba(part["text"]) for part in (held, test))

    classes = flat.classes_.tolist()
    plain, calibrated = (hr.from_scores(hierarchy, classes) for _ in range(2))
    hr.calibrate(calibrated, hr.make_rows(of_held, held["labels"], calibrated.schema))

    target = hierarchy.encode([[label] for label in test["labels"]])
    paths = hierarchy.encode([[label] for label in classes])

    def judged(pred, leaves):
        is_right = flat.classes_[leaves.argmax(1)] == test["labels"].to_numpy()
        error = hr.calibration_error(torch.tensor(leaves.max(1))[:, None], torch.tensor(is_right)[:, None])
        return [f"{float(hr.hmc_loss(pred, target, hierarchy)):.4f}", float(is_right.mean()), float(error)]

    def ours(model, **options):
        probs = model.predict_probs(of_test)
        leaves = model.marginals(probs)[:, [hierarchy.index(label) for label in classes]]
        return judged(model.decode(probs, **options), leaves.double().numpy())

    commonest = paths[classes.index(learn["labels"].mode()[0])].expand_as(target)
    blind = float((test["labels"] == learn["labels"].mode()[0]).mean())
    tempered = softmax(np.log(of_test) * best_slope(of_held, held["labels"], classes), axis=1)
    return [
        ["Blind: the commonest class", f"{float(hr.hmc_loss(commonest, target, hierarchy)):.4f}", blind, None],
        ["The classifier's own best class", *judged(paths[of_test.argmax(1)], of_test)],
        ["With one temperature", *judged(paths[tempered.argmax(1)], tempered)],
        ["`from_scores`", *ours(plain)],
        ["`from_scores` and `calibrate`", *ours(calibrated)],
        ["The same, always one path", *ours(calibrated, rule="one_path")],
    ]


def best_slope(probabilities, labels, classes):
    rows = np.flatnonzero(labels.isin(classes))
    truth = rows, [classes.index(label) for label in labels.iloc[rows]]
    return minimize_scalar(lambda slope: -log_softmax(np.log(probabilities) * slope, 1)[truth].sum(), (0.5, 2)).x


def lora():
    files = files_of("goemotions")
    out = RUNS / "models/lora"
    given = ["--data.train", *np.atleast_1d(files.train), "--data.val", files.val, "--out", out]
    given += ["--data.hierarchy", files.hierarchy] if files.hierarchy else []
    run = hirom("fit", "--config", "configs/goemotions_lora.yaml", *given)

    model = hr.load(out)
    found = hr.evaluate(model, hr.read_data(files.test, schema=model.schema), include_seen=True)
    return [["GoEmotions, LoRA", found["baseline"]["micro_ap"], found["micro_ap"], f"{run.seconds:.0f}"]]


def streaming():
    """Generated texts of 40 words, of which three belong to the label."""
    words = np.array(pd.read_csv(data_folder() / "goemotions/train.csv.gz")["text"].str.cat(sep=" ").split())
    table = []
    for rows in STREAMED:
        folder = RUNS / f"shards-{rows}"
        folder.mkdir(parents=True, exist_ok=True)
        for shard in range(rows // SHARD_ROWS):
            rng = np.random.default_rng(shard)
            classes = rng.integers(100, size=SHARD_ROWS)
            texts = [" ".join([*rng.choice(words, 37), *[f"topic{own}"] * 3]) for own in classes]
            labels = [f"group {own // 10} > topic {own}" for own in classes]
            pd.DataFrame({"text": texts, "labels": labels}).to_parquet(folder / f"{shard}.parquet")

        options = ["--data.stream", "true", "--model.epochs", 1, "--model.members", 1, "--data.batch_size", 512]
        run = hirom("fit", "--data.train", folder, *options, "--out", RUNS / "models/streamed")
        table.append([f"{rows:,}", f"{run.seconds:.0f}", f"{run.gigabytes:.2f}"])
    return table


TABLES = {
    scores: ["", "HMC-loss", "Accuracy", "Calibration error of the best class"],
    lora: ["", "Blind", "Average precision", "Fit, s"],
    streaming: ["Rows", "Fit, s", "Peak GB"],
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=[job.__name__ for job in TABLES])
    wanted = parser.parse_args().jobs
    warnings.simplefilter("ignore")

    for job, header in TABLES.items():
        if job.__name__ in wanted:
            print_table(header, kept(f"own_model/{job.__name__}", job))


if __name__ == "__main__":
    main()
