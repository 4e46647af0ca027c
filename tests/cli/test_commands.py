"""The command line, from files to files."""

import csv
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics as sk

import hirom_torch as hr

from .. import oracles, samples
from ..samples import hirom

KINDS = ["table", "text", "sparse", "cnn", "frozen_cnn", "transformer", "frozen_transformer"]
SMALL = ["--model.backbone", "mlp", "--model.epochs", 2, "--model.hidden", "[8]"]


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_input_is_learned(kind, fitted, tmp_path):
    folder, test = fitted(kind)
    scores = hirom("evaluate", folder, test, "--json").json()
    assert scores["micro_ap"] > 0.85 and scores["hmc_loss"] < scores["baseline"]["hmc_loss"]
    outputs = []
    for batch_size in (4, 1000):
        hirom("predict", folder, test, "--out", tmp_path / "out.npz", "--batch_size", batch_size)
        outputs.append(dict(np.load(tmp_path / "out.npz")))
    np.testing.assert_allclose(outputs[0]["marginals"], outputs[1]["marginals"], atol=1e-5)
    model = hr.load(folder)
    raw = hr.read_data(test, schema=model.schema).inputs
    assert model.predict(raw) == model.hierarchy.names_of(outputs[1]["labels"], most_specific=True)
    assert model.predict(raw[:0]) == []
    alone, backwards = model.predict_probs(raw[:1]), model.predict_probs(raw[::-1])
    torch.testing.assert_close(alone, backwards[-1:], atol=1e-5, rtol=0)


@pytest.mark.parametrize("miss_cost", [0.01, 40, "balanced"])
def test_evaluate_matches_scikit_learn(fitted, tmp_path, miss_cost, monkeypatch):
    monkeypatch.setattr("hirom_torch.evaluation.scoring.KEPT_ENTRIES", 0)
    folder, test = fitted("table")
    hirom("predict", folder, test, "--out", tmp_path / "out.npz", "--miss_cost", miss_cost)
    scores = hirom(
        "evaluate", folder, test, "--json", "--miss_cost", miss_cost, "--ignore_labels", "[01]", "--batch_size", 7
    ).json()
    out, h = np.load(tmp_path / "out.npz"), hr.load(folder).hierarchy
    train, target = (h.encode(samples.table(seed=seed)["labels"].str.split("|")).numpy() for seed in (0, 1))
    cost, kept = (~train).sum() / train.sum() if miss_cost == "balanced" else miss_cost, out["names"] != "01"
    blind = np.broadcast_to(train.mean(0), target.shape)
    never_empty = (blind > 1 / (1 + cost)) | (np.arange(len(h)) == blind[0].argmax())
    for found, marginals, pred in [
        (scores, out["marginals"], out["labels"]),
        (scores["baseline"], blind, never_empty),
    ]:
        expected = {
            "micro_ap": sk.average_precision_score(target[:, kept], marginals[:, kept], average="micro"),
            "micro_f1": sk.f1_score(target, pred, average="micro"),
            "exact_match": sk.accuracy_score(target, pred),
            "hmc_loss": ((cost * (target & ~pred) + (pred & ~target)) @ oracles.costs(h)).mean() * 2 / (1 + cost),
            "risk": (np.where(pred, 1 - marginals, cost * marginals) @ oracles.costs(h)).mean() * 2 / (1 + cost),
        }
        assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-6)


def test_output_formats_agree_and_columns_are_matched_by_name(fitted, tmp_path):
    folder, _ = fitted("table")
    frame = samples.table(5, seed=1).assign(id=["=1+1", "<b>x</b>", "007", "-5", "@a"])
    frame.drop(columns="labels").iloc[:, ::-1].rename(columns=str.upper).to_csv(tmp_path / "in.csv", index=False)
    for suffix in ("csv", "jsonl", "parquet"):
        hirom("predict", folder, tmp_path / "in.csv", "--out", tmp_path / f"out.{suffix}", "--batch_size", 4)
    lines = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text("utf-8").splitlines()]
    assert [line["id"] for line in lines] == frame["id"].tolist()
    assert [set(line["labels"]) for line in lines] == list(map(set, hr.load(folder).predict(frame)))
    assert pd.read_parquet(tmp_path / "out.parquet")["probabilities"].map(list).tolist() == [
        x["probabilities"] for x in lines
    ]
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text("utf-8").splitlines()))
    assert [row["id"] for row in rows] == ["'=1+1", "<b>x</b>", "007", "-5", "'@a"]
    assert [row["labels"] for row in rows] == ["|".join(line["labels"]) for line in lines]


@pytest.mark.parametrize("rule", ["hirom", "cssa", "top_down", "h_loss", "path", "leaf", "f1"])
def test_rules_budgets_and_label_costs_are_reachable(fitted, tmp_path, rule):
    folder, test = fitted("table")
    (tmp_path / "costs.csv").write_text("Label;Miss cost;Cost\ntea;900;\n01;;0,5\n")
    options = ["--rule", rule, "--max_labels", 2, "--miss_cost", 3, "--label_costs", tmp_path / "costs.csv"]
    hirom("predict", folder, test, "--out", tmp_path / "out.npz", *options)
    model = hr.load(folder)
    miss_costs = [900 if name == "Tea" else 3 for name in model.hierarchy.names]
    expected = model.decode(model.predict_probs(pd.read_csv(test)), miss_costs, 2, rule, costs={"01": 0.5})
    assert (np.load(tmp_path / "out.npz")["labels"] == expected.numpy()).all()


def test_a_failed_prediction_leaves_the_earlier_output(fitted, tmp_path, monkeypatch):
    monkeypatch.setattr("hirom_torch.data.rows.CHUNK_ROWS", 50)
    folder, test = fitted("table")
    (tmp_path / "in.csv").write_bytes(test.read_bytes() + b"1,2\n")
    for suffix in ("csv", "jsonl", "parquet", "npz"):
        (out := tmp_path / f"out.{suffix}").write_text("earlier")
        assert "line 202" in hirom("predict", folder, tmp_path / "in.csv", "--out", out, fails=True).err
        assert out.read_text() == "earlier"
    assert len(list(tmp_path.iterdir())) == 5
    assert "is the input file" in hirom("predict", folder, test, "--out", test, fails=True).err


def test_prediction_needs_no_lightning_and_no_utf8_locale(fitted, tmp_path):
    folder, _ = fitted("text")
    (tmp_path / "in.csv").write_text("text\ninsulin\njack\nfirst\nsecond\noolong\n")
    script = (
        "import sys; from hirom_torch.cli import main, parser; parser.build_parser().format_help();"
        "assert 'torch' not in sys.modules; assert main(sys.argv[1:]) == 0;"
        "assert not {'lightning', 'torchmetrics'} & set(sys.modules)"
    )
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    arguments = ["predict", folder, tmp_path / "in.csv", "--out", tmp_path / "out.csv"]
    subprocess.run([sys.executable, "-c", script, *arguments], env=environment, check=True)
    expected = ["β-cell café", "Audio > 3.5mm Cables", "01", "1", "Tea"]
    assert pd.read_csv(tmp_path / "out.csv", dtype=str)["labels"].tolist() == expected


def test_unseen_and_unknown_labels(tmp_path):
    (tmp_path / "h.txt").write_text("A > always\nA > never\nB > never\n")
    (tmp_path / "train.csv").write_text("x,labels\n" + "1,A > always\n0,\n" * 20)
    (tmp_path / "test.csv").write_text("x,labels\n1,A > new\n")
    result = hirom(
        "fit",
        "--data.train",
        tmp_path / "train.csv",
        "--data.hierarchy",
        tmp_path / "h.txt",
        "--out",
        tmp_path / "m",
        "--data.empty_labels",
        "none",
    )
    assert result.err.count("3 of 5 labels have no training row") == 1
    assert hr.load(tmp_path / "m").predict([[1], [0]]) == [["A > always"], []]
    scores = hirom("evaluate", tmp_path / "m", tmp_path / "test.csv", "--json").json()
    assert (scores["unknown_labels"], scores["recall"]) == (1, 1)
    assert "unknown to the model: 1" in hirom("evaluate", tmp_path / "m", tmp_path / "test.csv").out
    for arguments in [(tmp_path / "m",), (tmp_path / "h.txt", tmp_path / "train.csv")]:
        facts = hirom("inspect", *arguments, "--rare", 21, "--json").json()
        assert (facts["labels"], facts["kind"], facts["depth"]) == (5, "tree", 2)
        assert facts["unseen_labels"] == ["B", "A > never", "B > never"] and facts["rare_labels"] == ["A", "A > always"]
    assert (
        "rows" in hirom("inspect", tmp_path / "train.csv").out and "miss cost" in hirom("inspect", tmp_path / "m").out
    )


def test_the_seed_decides_the_model_and_test_rows_do_not(tmp_path):
    for seed in range(3):
        samples.table(60, seed).to_csv(tmp_path / f"{seed}.csv", index=False)
    names = []
    for seed, test in [(0, 1), (0, 2), (1, 1)]:
        data = [
            "--data.train",
            tmp_path / "0.csv",
            "--data.test",
            tmp_path / f"{test}.csv",
            "--data.label_separator",
            "|",
        ]
        hirom("fit", *data, "--out", tmp_path / "m", "--seed_everything", seed, *SMALL)
        names.append(json.loads((tmp_path / "m/model.json").read_text())["checksum"])
    assert names[0] == names[1] != names[2]


def test_validate_and_test(tmp_path):
    for seed in range(3):
        samples.table(60, seed).to_csv(tmp_path / f"{seed}.csv", index=False)
    config = {
        "data": {"train": [str(tmp_path / "0.csv")], "val": str(tmp_path / "1.csv"), "test": str(tmp_path / "2.csv")}
    }
    (tmp_path / "c.yaml").write_text(json.dumps(config | {"out": str(tmp_path / "m")}))
    hirom("fit", "--config", tmp_path / "c.yaml", *SMALL)
    for command, key, file in [("validate", "val_micro_ap", "1.csv"), ("test", "test_micro_ap", "2.csv")]:
        expected = hirom(
            "evaluate", tmp_path / "m", tmp_path / file, "--json", *["--include_seen"] * (command == "validate")
        ).json()["micro_ap"]
        printed = hirom(command, "--config", tmp_path / "c.yaml").out
        assert float(re.search(rf"{key}\D+([\d.]+)", printed)[1]) == pytest.approx(expected, abs=1e-4)
    assert "test_risk" in hirom("test", "--config", tmp_path / "c.yaml", "--ckpt_path", "last", *SMALL).out
    hirom("fit", "--config", tmp_path / "m/logs/version_0/config.yaml")


@pytest.mark.parametrize("options", [SMALL, SMALL[2:]], ids=["network", "scorers"])
def test_validate_scores_the_rows_that_fit_held_out(options, tmp_path):
    samples.table(100).to_csv(tmp_path / "a.csv", index=False)
    given = ["--data.train", tmp_path / "a.csv", "--out", tmp_path / "m"]
    hirom("fit", *given, *options, "--model.members", 3, "--seed_everything", 7, "--model.calibrate", False)
    printed = float(re.search(r"val_micro_ap\D+([\d.]+)", hirom("validate", *given).out)[1])
    assert printed == pytest.approx(hr.load(tmp_path / "m").settings["validation"]["micro_ap"], abs=1e-4)


def test_a_refused_fit_leaves_no_folder(tmp_path):
    (tmp_path / "a.csv").write_text("x,y\n1,2\n")
    hirom("fit", "--data.train", tmp_path / "a.csv", "--out", tmp_path / "new/m", fails=True)
    assert not (tmp_path / "new").exists()


def test_training_stops_early_and_keeps_the_best_weights(tmp_path):
    samples.table(60).to_csv(tmp_path / "train.csv", index=False)
    samples.table(60, 1).assign(labels=samples.table(60, 2)["labels"]).to_csv(tmp_path / "val.csv", index=False)
    options = {"backbone": "mlp", "epochs": 100, "patience": 2, "members": 1, "calibrate": False}
    model = hr.fit(tmp_path / "train.csv", val=tmp_path / "val.csv", out=tmp_path / "m", **options)
    checks = pd.read_csv(tmp_path / "m/logs/version_0/metrics.csv")["val_micro_ap"].dropna()
    assert len(checks) < 10
    assert hr.evaluate(model, hr.read_data(tmp_path / "val.csv"), include_seen=True)["micro_ap"] == pytest.approx(
        checks.iloc[-3], abs=1e-5
    )


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("fit --out {out}", "--data.train"),
        ("fit --out {out} --data.train nowhere.csv", "nowhere.csv does not exist"),
        ("fit --out {out} --data.train {test} --model.backbone resnet18", "must be mlp or linear"),
        ("fit --out {out} --data.train {test} --model.dropuot 1", "dropuot"),
        ("fit --out {out} --data.train {test} --model.miss_cost -1", "must be positive"),
        ("fit --out {out} --data.train {test} --trainer.devices 0", "devices"),
        ("fit --out {out} --data.train {test} --ckpt_path last", "missing or damaged"),
        ("fit --out {test} --data.train {test}", "needs a folder"),
        ("evaluate {model} {test} --miss_cost high", "a number or balanced or best_f1"),
        ("evaluate {model} {test} --label_column tags", "no column 'tags'"),
        ("predict {model} {test} --out {out}.doc", "must end in"),
        ("predict {model} {test} --out {out}.csv --rule best", "rule must be"),
        ("predict {model} {test} --out {out}.csv --device gpu9", "cannot use the device"),
        ("predict {model} {model} --out {out}.csv", "takes table data"),
        ("diagnose {model} {test} --out {out}.html --miss_rate 0.001", "at least 999"),
        ("diagnose {model} {test} --out {out}.html --mean_labels 99", "at most 10"),
        ("tree {test} --target labels --out {out}.html", "exactly two values"),
        ("tree {test} --target shop --positive north --penalties [1,-2] --json", "must be positive"),
        ("download eisen_FUM", "nearest is 'eisen_FUN'"),
        ("train", "invalid choice"),
    ],
)
def test_a_mistake_gives_one_message(fitted, tmp_path, arguments, message):
    folder, test = fitted("table")
    result = hirom(*arguments.format(model=folder, test=test, out=tmp_path / "out").split(), fails=True)
    assert message in result.error and not result.out


def test_a_missing_extra_gives_the_install_command(fitted, monkeypatch):
    folder, test = fitted("transformer")
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert 'pip install ".[text]"' in hirom("evaluate", folder, test, fails=True).err


@pytest.mark.slow
def test_demo(tmp_path):
    assert "miss_cost 10" in hirom("demo", "--out", tmp_path).out and (tmp_path / "demo.png").exists()
    few, many = (hirom("evaluate", tmp_path, tmp_path / "test.csv", "--json", "--miss_cost", c).json() for c in (1, 10))
    assert few["labels_per_row"] < many["labels_per_row"] and few["micro_ap"] > few["baseline"]["micro_ap"] + 0.2


@pytest.mark.parametrize("config", sorted(Path(__file__).parents[2].glob("configs/*.yaml")), ids=lambda path: path.stem)
@pytest.mark.slow
def test_every_config_runs(config, monkeypatch, tmp_path, request):
    text, options = config.read_text(), ["--trainer.max_steps", 2, "--trainer.max_epochs", 1]
    if "image" in config.stem:
        options += [
            "--data.train",
            samples.write_images(tmp_path / "photos"),
            "--model.pretrained",
            False,
            "--model.image_size",
            56,
        ]
    elif "class_path" in text:
        options = ["--trainer.max_epochs", 1]
        monkeypatch.syspath_prepend(config.parents[1])
        monkeypatch.chdir(tmp_path)
    elif "text" in config.stem or "goemotions" in config.stem:
        samples.texts().to_csv(tmp_path / "texts.csv", index=False)
        options += ["--data.train", tmp_path / "texts.csv", "--data.dataset", "null"]
        options += ["--model.backbone", samples.write_transformer(tmp_path / "bert")] * ("MiniLM" in text)
    else:
        request.getfixturevalue("real_data")
        options += ["--model.members", 1]
    hirom("fit", "--config", config, "--out", tmp_path / "model", *options)
    assert json.loads((tmp_path / "model/model.json").read_text())["miss_costs"]["balanced"] > 0


def test_a_torchvision_model_on_a_flat_folder_with_a_hierarchy_file(tmp_path):
    photos = samples.write_images(tmp_path / "photos", each=4) / "warm"
    (tmp_path / "h.csv").write_text("parent,child\nwarm,red\nwarm,yellow\n")
    options = {"backbone": "torchvision/mobilenet_v3_small", "pretrained": False, "image_size": 32, "epochs": 1}
    model = hr.fit(photos, hierarchy=tmp_path / "h.csv", out=tmp_path / "m", **options)
    assert model.hierarchy.names == ("warm", "red", "yellow")
    image = photos / "red/0.png"
    torch.testing.assert_close(hr.load(tmp_path / "m").predict_probs(image), model.predict_probs([image]))
