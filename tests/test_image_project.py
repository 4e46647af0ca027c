"""The manual's image project, step by step, with a tiny untrained backbone and two processes on the CPU."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import lightning
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import yaml
from PIL import Image

from examples import exported_input

from .samples import hirom

ROOT = Path(__file__).parents[1]
STEPS = (ROOT / "docs/image-project.md").read_text("utf-8").partition("## Other ways")[0]
COLOURS = {"Fruit/Apple": (220, 30, 30), "Fruit/Lemon": (230, 220, 30), "Milk": (30, 30, 220)}


def blocks(language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", STEPS)


class Stop(lightning.Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 10:
            os.kill(os.getpid(), signal.SIGKILL)


def write_project():
    rng = np.random.default_rng(0)
    for part, each in {"train": 40, "tune": 10, "test": 10}.items():
        for label, colour in COLOURS.items():
            Path("photos", part, label).mkdir(parents=True)
            for number in range(each):
                pixels = rng.normal(colour, 25, (24, 24, 3)).clip(0, 255).astype(np.uint8)
                Image.fromarray(pixels).save(Path("photos", part, label, f"{number}.jpg"))

    shop, recipe = blocks("yaml")
    small = yaml.safe_load(recipe.replace("112", "32").replace("400", "60"))
    small["model"] |= {"backbone": "timm/test_resnet", "pretrained": False}
    small["data"]["batch_size"] = 8
    small["trainer"]["accelerator"] = "cpu"
    Path("recipe.yaml").write_text(yaml.safe_dump(small | {"checkpoint_seconds": 0}))
    Path("shop.yaml").write_text(shop)


def in_two_processes(*arguments):
    """Lightning starts the second process by running the same script again."""
    command = [Path(sys.executable).with_name("hirom"), *arguments, "--trainer.devices", "2"]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)


def test_the_pages_recipe_is_the_one_in_configs():
    config = yaml.safe_load((ROOT / "configs/images_recipe.yaml").read_text("utf-8"))
    assert yaml.safe_load(blocks("yaml")[1]) | {"out": config["out"]} == config


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_from_folders_of_photos_to_an_exported_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_project()
    commands = [shlex.split(line)[1:] for line in "".join(blocks("sh")).splitlines()]
    inspect, fit, resume, report, choose, evaluate, predict, export = commands

    assert "Fruit > " in hirom(*inspect).out

    stopped = in_two_processes(*fit, "--trainer.callbacks", f"{__name__}.Stop")
    assert stopped.returncode and not Path("runs/shop/model.json").exists()
    resumed = in_two_processes(*resume)
    assert resumed.returncode == 0 and "Resuming from" in resumed.stderr, resumed.stderr[-3_000:]
    assert resumed.stdout.count("Saved the model") == 1

    assert "Use a miss cost of" in hirom(*report).out and "data:image" in Path("report.html").read_text("utf-8")
    assert "at most 10% of their labels" in hirom(*choose).out
    scores = hirom(*evaluate, "--json").json()
    assert scores["rule"] == "hirom" and scores["accuracy"] > scores["baseline"]["accuracy"] + 0.3

    hirom(*predict)
    answers = pd.read_csv("labelled.csv", keep_default_na=False)
    truth = [" > ".join(Path(photo).parts[:-1]) for photo in answers["id"]]
    assert (answers["labels"] == truth).mean() == pytest.approx(scores["exact_match"])

    names = {}
    exec(*blocks("python"), names)
    hirom(*export)
    photos = [{"image": Image.open(path)} for path in sorted(Path("photos/test").rglob("*.jpg"))[:8]]
    inputs = exported_input.build(json.loads(Path("shop.onnx.json").read_text("utf-8")), photos)
    probs, _, labels = onnxruntime.InferenceSession("shop.onnx").run(None, inputs)
    np.testing.assert_allclose(probs, names["probs"], atol=1e-3)
    assert (labels == names["saved"].numpy()).all()
