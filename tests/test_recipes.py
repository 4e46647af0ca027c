"""The manual's recipes, each in a process of its own and without a network."""

import hashlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import hirom_torch as hr

from . import shop

pytestmark = pytest.mark.slow

PAGE = (Path(__file__).parents[1] / "docs/recipes.md").read_text("utf-8")
QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "MLFLOW_DISABLE_TELEMETRY": "true", "HF_HUB_OFFLINE": "1"}
NEW = shop.offers(3_000, 2)


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shop.offers(400, 0).to_csv("train.csv", index=False)
    shop.offers(200, 1).to_csv("val.csv", index=False)
    return hr.fit("train.csv", out="model")


def last_line_of(library, before="", after="print()", **variables):
    [recipe] = [block for block in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL) if library in block]
    Path("recipe.py").write_text("\n".join([before, recipe, after]))

    done = subprocess.run(
        [sys.executable, "recipe.py"], env=os.environ | QUIET | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3_000:]
    return done.stdout.splitlines()[-1]


def test_ray_answers_every_row_as_predict_does(model):
    NEW[["text"]].assign(sku=range(len(NEW))).to_parquet("products.parquet")
    last_line_of("ray", before="import ray; ray.init('local', num_cpus=3, include_dashboard=False)")

    tagged = pd.read_parquet("tagged").sort_values("sku")
    assert tagged["labels"].tolist() == ["|".join(labels) for labels in model.predict(NEW["text"].tolist())]


def test_optuna_finds_a_model_that_beats_the_baseline(model):
    blind = hr.evaluate(model, hr.read_data("val.csv"))["baseline"]["balanced_hmc_loss"]
    seeded = "import optuna; study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0))"
    seeded += "; optuna.create_study = lambda direction: study"
    assert float(last_line_of("optuna", seeded, "print(study.best_value)")) < blind


def test_mlflow_gives_the_model_back(model):
    texts = NEW["text"][:20].tolist()
    after = f"print(loaded.predict({texts}), 'accuracy' in mlflow.get_run(run.info.run_id).data.metrics)"
    assert last_line_of("mlflow", after=after) == f"{model.predict(texts)} True"


def test_a_hubs_snapshot_of_links_opens(model, tmp_path):
    repository = tmp_path / "cache/models--my-team--products"
    commit = "1" * 40
    for folder in ("blobs", "refs", f"snapshots/{commit}"):
        (repository / folder).mkdir(parents=True)

    (repository / "refs/main").write_text(commit)
    for file in filter(Path.is_file, list(Path("model").iterdir())):
        blob = file.rename(repository / "blobs" / hashlib.sha256(file.read_bytes()).hexdigest())
        (repository / "snapshots" / commit / file.name).symlink_to(blob)

    texts = NEW["text"][:20].tolist()
    found = last_line_of(
        "huggingface_hub", after=f"print(model.predict({texts}))", HF_HUB_CACHE=str(tmp_path / "cache")
    )
    assert found == str(model.predict(texts))
