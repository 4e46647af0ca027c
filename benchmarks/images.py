"""Image encoders: which is the default, and what models from few photos or none reach.

Features are cached under runs/, so each image goes through each encoder once.
"""

import argparse
import os
import warnings
import zipfile
from functools import cache, partial

import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, cross_val_score
from sklearn.preprocessing import normalize

import hirom_torch as hr
from hirom_torch.backbones import Views
from hirom_torch.backbones.image import load_image_encoder
from hirom_torch.data.copies import join_bursts
from hirom_torch.data.targets import encode_targets, hierarchy_of
from hirom_torch.hierarchy.counts import most_specific
from hirom_torch.inputs import ImageKind, ImagePreprocessor
from hirom_torch.inputs.encoding import encode_once

from .common import RUNS, data_folder, kept, median_seconds, print_table
from .sets import files_of

SIGLIP = "google/siglip-base-patch16-224"
RESNET = "timm/resnet50.a1_in1k"
SIZES = {
    RESNET: 160,
    "timm/convnext_tiny.fb_in22k": 160,
    "timm/tf_efficientnetv2_s.in21k": 192,
    "timm/vit_small_patch14_dinov2.lvd142m": 168,
    SIGLIP: 224,
}
CPU = torch.device("cpu")


@cache
def rows_of(name, part):
    if name == "caltech101":
        return hr.read_data(getattr(files_of(name), part))

    folder = RUNS / "grocery"
    if not (folder / f"{part}.csv").exists():
        zipfile.ZipFile(data_folder() / "grocery/images.zip").extractall(folder)
        pd.read_csv(data_folder() / f"grocery/{part}.csv.gz").to_csv(folder / f"{part}.csv", index=False)
    return hr.read_data(folder / f"{part}.csv")


@cache
def encoder_of(backbone):
    encoder = load_image_encoder(backbone, SIZES[backbone], pretrained=True).eval()
    return encoder, ImagePreprocessor(SIZES[backbone], **encoder.normalization)


def features_of(backbone, rows):
    return encode_once(*encoder_of(backbone), rows.inputs, CPU)


def centred(features):
    return normalize(features - features.mean(0))


def validation_accuracy(backbone, name):
    """Of logistic regression, with every encoder on the same folds, in which photos of one burst stay together."""
    rows = rows_of(name, "train")
    rows = rows.take(slice(None, None, 3)) if name == "caltech101" else rows
    hierarchy = hierarchy_of(rows)
    terminals = most_specific(encode_targets(rows, hierarchy, strict=True).closed, hierarchy)
    groups = join_bursts(np.arange(len(rows)), centred(features_of(RESNET, rows)), terminals)

    simple = LogisticRegression(C=100, tol=1e-3)
    features = centred(features_of(backbone, rows))
    return cross_val_score(simple, features, terminals.indices, groups=groups, cv=GroupKFold(4)).mean()


def measure_encoder(backbone):
    encoder, preprocessor = encoder_of(backbone)
    pixels = preprocessor(rows_of("grocery", "train").inputs[:8])
    with torch.no_grad():
        milliseconds = 1_000 * median_seconds(lambda: encoder(pixels)) / len(pixels)

    names = ["grocery"] if backbone == SIGLIP else ["grocery", "caltech101"]
    accuracies = [float(validation_accuracy(backbone, name)) for name in names]
    return [backbone, SIZES[backbone], *[*accuracies, None][:2], f"{milliseconds:.0f}"]


def measure_model(name, backbone, each):
    """From `each` photos a class, or from all if it is None."""
    train, test = (rows_of(name, part) for part in ("train", "test"))
    table = pd.DataFrame({"image": train.inputs, "labels": [labels[0] for labels in train.labels]})
    table = table if each is None else table.sample(frac=1, random_state=0).groupby("labels").head(each)

    options = {"backbone": backbone} if backbone != ImageKind.default_backbone else {}
    options |= {"hierarchy": data_folder() / "grocery/hierarchy.tsv"} if name == "grocery" else {}
    options |= {"image_size": SIZES[backbone], "image_column": "image"}
    model = hr.fit(table if len(table) else None, **options)

    features = features_of(backbone, test)
    truth = np.array([model.hierarchy.index(labels[0]) for labels in test.labels])
    with torch.no_grad():
        marginals = model.marginals(model(Views(None, torch.from_numpy(features), None)))
    confidence, answers = (marginals * model.hierarchy.leaves).max(1)

    simple = None
    if len(table):
        known = features_of(backbone, train)[table.index]
        classes = [model.hierarchy.index(label) for label in table["labels"]]
        flat = LogisticRegression(C=100).fit(centred(known), classes)
        simple = float(flat.score(normalize(features - known.mean(0)), truth))

    blind = float(np.mean(truth == model.hierarchy.index(table["labels"].mode()[0]))) if len(table) else None
    closing = model.settings.get("validation", {}).get("precision_at_1")
    ours = float(np.mean(answers.numpy() == truth))
    return [name, backbone, f"{len(table):,}", blind, simple, ours, float(confidence.mean()), closing]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=["encoders", "default", "siglip"])
    jobs = parser.parse_args().jobs
    warnings.simplefilter("ignore")
    os.environ["HIROM_FEATURES"] = str(RUNS / "features")

    if "encoders" in jobs:
        rows = [kept(f"images/{name.rpartition('/')[2]}", partial(measure_encoder, name)) for name in SIZES]
        print_table(["Encoder", "Pixels", "Grocery", "Caltech101", "Milliseconds an image"], rows)

    cases = [(name, ImageKind.default_backbone, None) for name in ("grocery", "caltech101") if "default" in jobs]
    cases += [("grocery", SIGLIP, each) for each in (0, 5, None) if "siglip" in jobs]
    rows = [
        kept(f"images/{case[0]}-{case[1].rpartition('/')[2]}-{case[2]}", partial(measure_model, *case))
        for case in cases
    ]
    print_table(["Set", "Encoder", "Photos", "Blind", "Flat softmax", "Ours", "Confidence", "Closing score"], rows)


if __name__ == "__main__":
    main()
