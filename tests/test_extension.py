"""A scorer, a head and a kind of input, each added from outside the package with one line in a table."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hirom_torch as hr
from hirom_torch import heads, inputs, scorers

from . import samples
from .samples import hirom


class NearestMean(scorers.Scorer):
    def fit(self, problem):
        sums = torch.from_numpy(problem.target.T @ problem.dense.dense.numpy())
        self.keep(directions=F.normalize(sums, dim=1).T)

    def forward(self, features):
        return (F.normalize(features.dense, dim=1) @ self.directions)[:, None]


def test_a_new_scorer_is_judged_fitted_saved_and_exported(tmp_path, monkeypatch):
    new = samples.table(50, seed=1)
    with monkeypatch.context() as patch:
        patch.setitem(scorers.SCORERS, "nearest_mean", NearestMean)
        assert hr.fit(samples.table(), epochs=1).settings["scorer_accuracy"]["nearest_mean"] > 0.9

        hr.fit(samples.table(), scorers=["nearest_mean"], out=tmp_path / "m")
        assert hr.evaluate(hr.load(tmp_path / "m"), hr.make_rows(new))["micro_ap"] > 0.9
        hirom("export", tmp_path / "m", "--out", tmp_path / "m.pt2")

    with pytest.raises(hr.InputError, match="nearest_mean.*SCORERS"):
        hr.load(tmp_path / "m")


class CosineHead(heads.Head):
    def __init__(self, hierarchy, width, members=1, scale=10.0):
        super().__init__(hierarchy, width, members)
        self.config = {"scale": scale}
        self.prototypes = nn.Parameter(torch.randn(members, width // members, len(hierarchy)))

    def member_outputs(self, features):
        by_member = F.normalize(features.unflatten(1, (self.members, -1)).transpose(0, 1), dim=-1)
        return self.config["scale"] * by_member @ F.normalize(self.prototypes, dim=1)


@dataclass(eq=False, repr=False)
class ColourPreprocessor(inputs.Preprocessor):
    mean: np.ndarray
    width = 3

    def accept(self, raw):
        return np.array(raw, dtype=object)

    def prepare(self, codes):
        return np.array([list(bytes.fromhex(code[1:])) for code in codes], np.float32) / 255 - self.mean


class ColourKind(inputs.InputKind):
    preprocessors = {"colour": ColourPreprocessor}

    def fit(self, codes, schema, choice):
        return inputs.Fitted(ColourPreprocessor(ColourPreprocessor(np.float32(0)).prepare(codes).mean(0)))

    def claim_table(self, frame, options, source):
        return inputs.Schema("colour", {"hex": "colour"}, options) if "hex" in frame else None

    def from_table(self, chunk, schema, options, source):
        return chunk.frame["hex"].to_numpy(object)

    def claim_values(self, values, options):
        return inputs.Schema("colour", {"hex": "colour"}, options) if str(values[0]).startswith("#") else None


def colours(seed):
    channels = np.random.default_rng(seed).integers(0, 90, (120, 3))
    strongest = np.arange(120) % 3
    channels[np.arange(120), strongest] += 160
    codes = ["#" + bytes(row).hex() for row in channels.tolist()]
    return pd.DataFrame({"hex": codes, "labels": np.array(["warm > red", "cool > green", "cool > blue"])[strongest]})


def test_a_new_head_and_a_new_kind_train_save_load_and_predict(tmp_path, monkeypatch):
    for seed in (0, 1):
        colours(seed).to_csv(tmp_path / f"{seed}.csv", index=False)

    with monkeypatch.context() as patch:
        patch.setitem(heads.HEADS, "cosine", CosineHead)
        patch.setitem(inputs.KINDS, "colour", ColourKind())
        options = ["--model.head", "cosine", "--model.members", 3, "--model.hidden", "[16]", "--model.epochs", 30]
        hirom("fit", "--data.train", tmp_path / "0.csv", "--out", tmp_path / "m", *options)

        model = hr.load(tmp_path / "m")
        assert (type(model.head), type(model.preprocessor)) == (CosineHead, ColourPreprocessor)
        assert model.predict(["#ff0000", "#0000ff"]) == [["warm > red"], ["cool > blue"]]
        assert hirom("evaluate", tmp_path / "m", tmp_path / "1.csv", "--json").json()["exact_match"] > 0.95

        hirom("predict", tmp_path / "m", tmp_path / "1.csv", "--out", tmp_path / "out.csv")
        assert (pd.read_csv(tmp_path / "out.csv")["labels"] == colours(1)["labels"]).mean() > 0.95
        hirom("export", tmp_path / "m", "--out", tmp_path / "m.pt2")

        in_memory = hr.fit(colours(0)["hex"].tolist(), colours(0)["labels"], epochs=1, members=1)
        assert in_memory.schema.kind == "colour"

    with pytest.raises(hr.InputError, match="your own 'colour'.*KINDS"):
        hr.load(tmp_path / "m")


def test_a_head_that_is_in_no_table_is_handed_to_load(tmp_path):
    h = hr.Hierarchy(["a", "b"])
    model = hr.HierarchicalClassifier(hr.Linear(3), h, head=CosineHead(h, 3, scale=2.0))
    model.save(tmp_path)

    with pytest.raises(hr.InputError, match="your own CosineHead.*head="):
        hr.load(tmp_path)
    assert torch.equal(hr.load(tmp_path, head=CosineHead)(torch.ones(1, 3)), model(torch.ones(1, 3)))
    with pytest.raises(hr.InputError, match="nearest is 'sigmoid'"):
        hr.HierarchicalClassifier(hr.Linear(3), h, head="sigmod")


def test_every_prediction_goes_through_the_heads_forward():
    model = hr.HierarchicalClassifier(hr.Linear(3), hr.Hierarchy(["a"]))
    model.head.register_forward_hook(lambda head, given, outputs: torch.full_like(outputs, 9))
    assert model.logits(torch.ones(1, 3)).item() == 9 and model(torch.ones(1, 3)).item() > 0.999
