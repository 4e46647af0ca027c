"""Run by test_processes under torchrun: every process reports what it measured and what it ended up with."""

import json
import os
import sys
from pathlib import Path

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader, TensorDataset

import hirom_torch as hr


def measure(devices):
    """Metrics on an odd number of rows, and on two rows whose average precision is 5/6."""
    trainer = pl.Trainer(accelerator="cpu", devices=devices, logger=False, enable_progress_bar=False)
    model = hr.HierarchicalClassifier(hr.Linear(2), hr.Hierarchy(["a", "b"]))
    model.head.weight.data = torch.eye(2)[None]
    generator = torch.Generator().manual_seed(0)
    odd = torch.randn(7, 2, generator=generator), torch.rand(7, 2, generator=generator) < 0.5
    two = torch.tensor([[0.9, 0.8], [0.3, 0.2]]).logit(), torch.tensor([[1, 0], [1, 0]]).bool()
    return [trainer.test(hr.Task(model), DataLoader(TensorDataset(*rows)), verbose=False)[0] for rows in (odd, two)]


def fit(folder, kind, **options):
    options |= {"epochs": 3, "out": folder / kind, "trainer": {"accelerator": "cpu", "enable_progress_bar": False}}
    if kind == "image":
        return hr.fit(folder / "images", backbone="timm/test_resnet", pretrained=False, image_size=32, **options)
    if kind == "transformer":
        return hr.fit(folder / "text.csv", backbone=str(folder / "bert"), freeze=False, **options)
    options["backbone"] = "mlp" if kind == "table" else "ngram"
    return hr.fit(folder / f"{kind}.csv", val=folder / f"{kind}_val.csv", hidden=[8], **options)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    report = {"metrics": measure(2)}
    for kind in ("table", "text", "image", "transformer"):
        model = fit(folder, kind)
        state = sum(float(tensor.double().sum()) for name, tensor in model.named_parameters())
        report[kind] = [state, model.slope.tolist(), model.shift.tolist(), model.miss_costs]
    report["score"] = fit(folder, "table", calibrate=False).settings["validation"]["micro_ap"]
    (folder / f"rank{os.environ['RANK']}.json").write_text(json.dumps(report))
