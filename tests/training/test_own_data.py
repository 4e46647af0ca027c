"""The Lightning CLI and `hr.fit` on a user's DataModule, backbone and callbacks."""

import random
import shlex

import lightning
import lightning.pytorch as pl
import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import hirom_torch as hr

from .. import samples
from ..own_code import HIERARCHY, Network, Points, points
from ..samples import hirom

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


def placed(device):
    return {"accelerator": "gpu" if device.type == "cuda" else "cpu", "devices": 1}


def test_a_data_module_goes_from_a_config_to_a_model_folder(tmp_path, device):
    checkpoint = {"dirpath": str(tmp_path), "filename": "best", "monitor": "val_hmc_loss"}
    callbacks = [
        {"class_path": "EarlyStopping", "init_args": {"monitor": "val_loss", "patience": 2, "min_delta": 0.05}},
        {"class_path": "ModelCheckpoint", "init_args": checkpoint},
    ]
    config = {
        "out": str(tmp_path / "model"),
        "data": {"class_path": "tests.own_code.Points", "init_args": {"rows": 150}},
        "model": {"backbone": {"class_path": "tests.own_code.Network", "init_args": {"width": 12}}, "lr": 0.05},
        "trainer": {"max_epochs": 40, "callbacks": callbacks, **placed(device)},
    }
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    given = ["--config", tmp_path / "config.yaml"]

    printed = hirom("fit", *given).out
    model = hr.load(tmp_path / "model", Network(12))
    assert "Accuracy on 150 held-out rows: 0.9" in printed or "rows: 1.0" in printed
    assert model.familiarity and (model.slope != 1).any()
    assert pd.read_csv(next(tmp_path.rglob("metrics.csv")))["epoch"].max() < 20

    x, target = points(150, seed=2)
    truth = ["|".join(names) for names in HIERARCHY.names_of(target, most_specific=True)]
    next_command = shlex.split(next(line for line in printed.splitlines() if line.startswith("Next:")))[2:]
    assert next_command[:2] == ["predict", "--config"]
    hirom(*next_command[:-1], tmp_path / "next.csv")
    assert (pd.read_csv(tmp_path / "next.csv")["labels"] == truth).mean() > 0.9

    pd.DataFrame(x.numpy(), columns=list("abcd")).to_csv(tmp_path / "new.csv", index=False)
    own = ["--backbone", yaml.safe_dump(config["model"]["backbone"], default_flow_style=True)]
    hirom("predict", tmp_path / "model", tmp_path / "new.csv", "--out", tmp_path / "next.csv", *own)
    assert (pd.read_csv(tmp_path / "next.csv")["labels"] == truth).mean() > 0.9

    from_checkpoint = [*given, "--ckpt_path", tmp_path / "best.ckpt"]
    assert "val_hmc_loss" in hirom("validate", *given).out
    tested = hirom("test", *from_checkpoint)
    assert "test_hmc_loss" in tested.out and "its scores differ" in tested.err
    hirom("predict", *from_checkpoint, "--predictions", tmp_path / "out.csv")
    assert (pd.read_csv(tmp_path / "out.csv")["labels"] == truth).mean() > 0.9


def test_predict_takes_a_config_of_files(tmp_path):
    samples.table(60).to_csv(tmp_path / "rows.csv", index=False)
    data = {"train": str(tmp_path / "rows.csv"), "predict": str(tmp_path / "rows.csv")}
    config = {"out": str(tmp_path / "model"), "data": data, "model": {"backbone": "linear", "epochs": 2}}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))

    hirom("fit", "--config", tmp_path / "config.yaml")
    hirom("predict", "--config", tmp_path / "config.yaml")
    hirom("predict", tmp_path / "model", tmp_path / "rows.csv", "--out", tmp_path / "out.csv")
    assert (tmp_path / "model/logs/predictions.csv").read_text() == (tmp_path / "out.csv").read_text()


@pytest.mark.parametrize("options", [[], ["--miss_cost", 7, "--max_labels", 2, "--ignore_labels", "[Tea]"]])
@pytest.mark.parametrize("kind", ["table", "text"])
def test_test_and_evaluate_are_the_same(fitted, kind, options):
    folder, rows = fitted(kind)
    evaluated = hirom("evaluate", folder, rows, *options, "--json").json()
    assert hirom("test", "--out", folder, "--data.test", rows, *options, "--json").json() == evaluated


def test_fit_takes_loaders(device):
    train, val = (DataLoader(TensorDataset(*points(100, seed)), 20) for seed in range(2))
    trainer = {"barebones": True, **placed(device)}
    model = hr.fit(train, val=val, hierarchy=HIERARCHY, exclusive=True, epochs=5, lr=0.02, trainer=trainer)
    assert hr.evaluate(model, [points(100, 2)])["precision_at_1"] > 0.9

    with pytest.raises(hr.InputError, match="val="):
        hr.fit(train, hierarchy=HIERARCHY)
    with pytest.raises(hr.InputError, match="hierarchy"):
        hr.fit(train, val=val)
    with pytest.raises(hr.InputError, match="text_columns, which needs rows from files"):
        hr.fit(Points(), text_columns="title")
    with pytest.raises(hr.InputError, match="must be a model"):
        hr.diagnose(*points(50, 0))


@pytest.mark.parametrize("kind", ["text", "image"])
def test_a_backbone_of_ones_own_takes_texts_and_images(kind, tmp_path):
    if kind == "text":
        import transformers

        backbone = transformers.AutoModel.from_pretrained(samples.write_transformer(tmp_path / "bert"))
        model = hr.fit(samples.texts(), backbone=backbone, epochs=15, backbone_lr=5e-3)
        assert model.rank(["oolong"], 1)[0][0][0] == "Tea"
    else:
        layers = [torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(3, 8)]
        folder = samples.write_images(tmp_path / "images")
        model = hr.fit(str(folder), backbone=torch.nn.Sequential(*layers), image_size=8, epochs=20, lr=0.1)
        assert model.predict(folder / "blue/0.png") == [["blue"]]


def test_a_loader_without_a_length_needs_max_steps():
    class Endless(IterableDataset):
        def __iter__(self):
            return zip(*points(40, 0))

    task = hr.Task(hr.HierarchicalClassifier(Network(), HIERARCHY))
    with pytest.raises(hr.InputError, match="max_steps"):
        lightning.Trainer(max_epochs=1, **QUIET).fit(task, DataLoader(Endless(), 10))

    trainer = lightning.Trainer(max_steps=6, **QUIET)
    trainer.fit(task, DataLoader(Endless(), 10))
    assert trainer.lr_scheduler_configs and trainer.global_step == 6


def test_a_task_trains_through_the_compiled_model():
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    model = hr.HierarchicalClassifier(Network(), HIERARCHY)
    task = hr.Task(torch.compile(model, backend=backend))
    lightning.Trainer(max_epochs=1, **QUIET).fit(task, DataLoader(TensorDataset(*points(20, 0)), 10))
    assert graphs and task.state_dict().keys() == hr.Task(model).state_dict().keys()

    probs = torch.rand(5, len(HIERARCHY))
    assert torch.compile(model.decode, fullgraph=True, backend="eager")(probs).equal(model.decode(probs))


def test_slurm_tasks_that_srun_did_not_start_are_refused(tmp_path, monkeypatch):
    for name, value in {"NTASKS": "2", "PROCID": "0", "LOCALID": "0", "NODEID": "0", "JOB_NAME": "fit"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)

    with pytest.raises(hr.InputError, match="ntasks-per-node"):
        hr.fit(samples.table(60), backbone="linear", epochs=1)


class SplitByChance(pl.LightningDataModule):
    hierarchy = hr.Hierarchy(["a", "b"])
    orders = []

    def setup(self, stage):
        order = torch.randperm(90)[np.random.permutation(90)][random.sample(range(90), 90)]  # noqa: NPY002
        self.orders.append(order.tolist())
        x = torch.linspace(-1, 1, 90)[order, None]
        self.parts = [DataLoader(TensorDataset(own, torch.cat([own > 0, own < 0], 1)), 10) for own in x.split(30)]

    def train_dataloader(self):
        return self.parts[0]

    def val_dataloader(self):
        return self.parts[1]

    def test_dataloader(self):
        return self.parts[2]


def test_a_split_by_chance_is_the_same_in_training_and_in_a_later_test(tmp_path):
    options = ["--data", f"{__name__}.SplitByChance", "--out", tmp_path, "--trainer.accelerator", "cpu"]
    hirom("fit", *options, "--model.epochs", 1, "--seed_everything", 3)
    hirom("test", *options)
    first, *later = SplitByChance.orders
    assert later == [first, first]

    hirom("fit", *options, "--model.epochs", 1, "--seed_everything", 4)
    assert SplitByChance.orders[-1] != first
