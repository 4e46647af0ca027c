"""Among several processes, each piece of a fit's work is done once."""

import json
import os
import sys
import time
from collections import Counter
from datetime import timedelta
from pathlib import Path

import lightning.pytorch as pl
import pandas as pd
import pytest
import timm
import torch
from lightning.pytorch.strategies import DDPStrategy
from timm.models._hub import save_for_hf
from torch.utils.data import DataLoader, TensorDataset, random_split

import hirom_torch as hr
from hirom_torch import fit_sequence
from hirom_torch.backbones import ImageEncoder
from hirom_torch.data import images

from .. import samples
from .test_processes import python, torchrun

TIMEOUT = 30  # seconds, of the process group


class Halves(pl.LightningDataModule):
    """It splits by chance, each time that it is set up."""

    hierarchy = hr.Hierarchy(["a", "b"])

    def setup(self, stage):
        x = torch.linspace(-1, 1, 200)[:, None]
        self.parts = random_split(TensorDataset(x, torch.cat([x > 0, x < 0], 1)), [0.5, 0.5])

    def train_dataloader(self):
        return DataLoader(self.parts[0], 20)

    def val_dataloader(self):
        return DataLoader(self.parts[1], 20)


def counting(owner, name, counts, amount=lambda *_: 1):
    function = getattr(owner, name)

    def counted(*arguments, **options):
        counts[name] += amount(*arguments)
        return function(*arguments, **options)

    setattr(owner, name, counted)


def two_processes():
    return {"accelerator": "cpu", "devices": 2, "strategy": DDPStrategy(timeout=timedelta(seconds=TIMEOUT))}


def script(folder):
    """Each process writes what it did in each fit, and the sum of the weights that it got."""
    counts, report = Counter(), {}
    if os.environ.get("LOCAL_RANK") == "1" and "RANK" not in os.environ:  # as if the script began with long work
        time.sleep(TIMEOUT + 2)
    counting(fit_sequence, "read_arguments", counts)
    counting(images, "load_image", counts)
    counting(ImageEncoder, "forward", counts, lambda encoder, x: len(x) * (not encoder.training))
    counting(hr.Task, "training_step", counts, lambda task, batch, _: len(batch[1]))

    def fit(name, *arguments, **options):
        counts.clear()
        model = hr.fit(*arguments, trainer=two_processes() if "epochs" in options else {}, **options)
        report[name] = {"weights": sum(float(own.double().sum()) for own in model.parameters()), **counts}

    photos = {"backbone": f"local-dir:{folder / 'encoder'}", "image_size": 32}
    fit("tuned", folder / "photos", scorers=["fine_tuned", "regression"], epochs=2, augment=False, **photos)
    fit("frozen", folder / "photos", scorers=["regression"], **photos)
    fit("stream", folder / "table.csv", stream=True, backbone="linear", epochs=1)

    counts.clear()
    audit = hr.audit(
        folder / "table.csv", folds=2, backbone="linear", epochs=1, trainer=two_processes() | {"strategy": "ddp"}
    )
    report["audit"] = {"weights": float(audit["score"].sum()), **counts}

    counting(fit_sequence, "plan_fit", counts, lambda *_: time.sleep((TIMEOUT + 2) * ("RANK" in os.environ)) or 1)
    fit("loaders", data := Halves(), backbone="linear", epochs=1)
    report["split"] = data.parts[0].indices

    rank = int(os.environ["LOCAL_RANK"])
    with pytest.raises(hr.InputError, match=["missing.csv", "first process has stopped.*missing.csv"][rank]):
        hr.fit(folder / "missing.csv")
    with pytest.raises(hr.InputError, match=f"^[^:]*of_rank_{rank}.csv"):  # so each has made its own call
        hr.fit(folder / f"of_rank_{rank}.csv")
    (folder / f"rank{rank}.json").write_text(json.dumps(report))


@pytest.mark.slow
@pytest.mark.parametrize("start", [torchrun, python], ids=["torchrun", "started_by_lightning"])
def test_only_training_is_shared_and_nobody_times_out(start, tmp_path, monkeypatch):
    monkeypatch.setenv("HIROM_FEATURES", "off")
    photos = len([*samples.write_images(tmp_path / "photos", each=14).rglob("*.png")])
    save_for_hf(timm.create_model("test_resnet"), tmp_path / "encoder", safe_serialization=True)
    numbers = torch.randn(200, 8, generator=torch.Generator().manual_seed(0)).numpy()
    pd.DataFrame(numbers).add_prefix("x").assign(labels=["a", "b"] * 100).to_csv(tmp_path / "table.csv", index=False)

    start("-m", __name__, tmp_path)
    first, second = (json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in (0, 1))

    assert first.pop("split") == second.pop("split")
    for name in first:
        assert first[name]["weights"] == second[name]["weights"]
        assert first[name]["read_arguments"] == 1 and not {"read_arguments", "plan_fit"} & second[name].keys()
        assert name == "frozen" or first[name]["training_step"] == second[name]["training_step"] > 0

    assert first["frozen"]["load_image"] == first["tuned"]["load_image"] == photos <= first["frozen"]["forward"]
    assert first["frozen"]["forward"] < 1.2 * photos and second["frozen"].keys() == {"weights"}
    assert second["tuned"]["load_image"] == second["tuned"]["training_step"] + second["tuned"]["forward"] <= photos + 2


def test_a_batch_script_without_srun_waits_for_nobody(monkeypatch):
    with pytest.raises(hr.InputError, match="nonsense"):  # which must leave nothing behind
        hr.fit(
            samples.table(60), backbone="linear", trainer={"accelerator": "cpu", "devices": 2, "strategy": "nonsense"}
        )

    monkeypatch.setenv("SLURM_NTASKS", "4")
    monkeypatch.setattr(time, "sleep", pytest.fail)
    assert hr.fit(samples.texts(60), scorers=["linear"], encoder="none").predict(["oolong"]) == [["Tea"]]


if __name__ == "__main__":
    script(Path(sys.argv[1]))
