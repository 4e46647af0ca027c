"""Several processes, and processes that die."""

import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import pytest
import torch

import hirom_torch as hr
from hirom_torch.inputs.reading.training_rows import read_training_rows

from .. import distributed_run, samples
from ..samples import hirom

ROOT = Path(__file__).parents[2]


def python(*arguments, status=0, **variables):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)} | variables
    result = subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=ROOT, env=environment, capture_output=True, text=True, timeout=300
    )
    assert result.returncode == status, result.stderr[-3000:]
    return result.stdout


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def torchrun(*arguments):
    port = free_port()
    return python(
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
        *arguments,
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_two_processes_agree_with_each_other_and_with_one(tmp_path):
    for kind, make in [("table", samples.table), ("text", samples.texts)]:
        make(101).to_csv(tmp_path / f"{kind}.csv", index=False)
        make(33, seed=1).to_csv(tmp_path / f"{kind}_val.csv", index=False)
    samples.write_images(tmp_path / "images", each=11)
    samples.write_transformer(tmp_path / "bert")
    torchrun("-m", "tests.distributed_run", tmp_path)
    first, second = (json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in (0, 1))
    assert first == second
    for shared, single in zip(first["metrics"], distributed_run.measure(1)):
        assert shared == pytest.approx(single, abs=1e-6)
    assert first["metrics"][1]["test_micro_ap"] == pytest.approx(5 / 6)
    assert hr.load(tmp_path / "image").miss_costs == first["image"][-1]

    model = hr.load(tmp_path / "table")
    rows = read_training_rows(str(tmp_path / "table.csv"), str(tmp_path / "table_val.csv")).grouped(model.preprocessor)
    alone = hr.evaluate(model, rows.val.take(np.flatnonzero(~rows.val_has_twin)), include_seen=True)
    assert first["score"] == pytest.approx(alone["micro_ap"], abs=1e-5)


@pytest.mark.slow
def test_fit_starts_its_own_processes(tmp_path):
    samples.table(101).to_csv(tmp_path / "train.csv", index=False)
    options = [
        "--trainer.devices",
        2,
        "--trainer.accelerator",
        "cpu",
        "--model.epochs",
        30,
        "--model.backbone",
        "mlp",
        "--model.hidden",
        "[32]",
    ]
    assert (
        python("train.py", "fit", "--data.train", tmp_path / "train.csv", "--out", tmp_path / "m", *options).count(
            "Saved"
        )
        == 1
    )
    assert hr.evaluate(hr.load(tmp_path / "m"), hr.make_rows(samples.table(seed=1)))["micro_ap"] > 0.9


def torchrun_node(rank, port, *arguments):
    node = ["--nnodes=2", f"--node-rank={rank}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    return python("-m", "torch.distributed.run", *node, *arguments)


def slurm_task(rank, port, *arguments):
    job = {"NTASKS": 2, "NNODES": 1, "NODEID": 0, "PROCID": rank, "LOCALID": rank, "JOB_ID": 7, "JOB_NAME": "fit"}
    variables = {f"SLURM_{name}": str(value) for name, value in (job | {"STEP_ID": 0}).items()}
    return python(*arguments, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), **variables)


@pytest.mark.parametrize("start", [torchrun_node, slurm_task])
@pytest.mark.slow
def test_two_nodes_or_tasks_make_one_model_with_the_scores_of_one_process(start, tmp_path):
    samples.table(128).to_csv(tmp_path / "train.csv", index=False)
    samples.table(33, seed=1).to_csv(tmp_path / "val.csv", index=False)
    command = ["fit", "--data.train", tmp_path / "train.csv", "--data.val", tmp_path / "val.csv"]
    command += ["--trainer.accelerator", "cpu", "--model.epochs", 5, "--model.backbone", "linear"]

    port = free_port()
    with ThreadPoolExecutor(2) as pool:
        said = pool.map(
            lambda rank: start(rank, port, "-m", "hirom_torch", *command, "--out", tmp_path / "two"), (0, 1)
        )
    hirom(*command, "--out", tmp_path / "one")

    assert [output.count("Saved") for output in said] == [1, 0]
    one, two = hr.load(tmp_path / "one"), hr.load(tmp_path / "two")
    assert two.settings["batch_size"] == one.settings["batch_size"] // 2
    torch.testing.assert_close(two.state_dict(), one.state_dict(), atol=1e-3, rtol=1e-3)


@pytest.mark.slow
def test_sharded_prediction_comes_back_in_order(fitted, tmp_path):
    folder, test = fitted("table")
    torchrun("-m", "hirom_torch", "predict", folder, test, "--out", tmp_path / "two.npz", "--batch_size", 9)
    hirom("predict", folder, test, "--out", tmp_path / "one.npz")
    one, two = np.load(tmp_path / "one.npz"), np.load(tmp_path / "two.npz")
    assert (one["ids"] == two["ids"]).all()
    np.testing.assert_allclose(one["marginals"], two["marginals"], atol=1e-5)


class Kill(pl.Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 11:
            os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize(
    "kind, length",
    [("table", "--model.epochs=6"), pytest.param("image", "--trainer.max_steps=18", marks=pytest.mark.slow)],
)
def test_a_killed_fit_resumes_to_the_same_model(tmp_path, kind, length):
    if kind == "table":
        samples.table(90).to_csv(tmp_path / "train.csv", index=False)
        options = ["--data.train", tmp_path / "train.csv", "--model.backbone", "mlp"]
    else:
        options = ["--data.train", samples.write_images(tmp_path / "images"), "--data.batch_size", 9, *samples.TINY_CNN]
    command = ["fit", *options, length, "--checkpoint_seconds", 0, "--trainer.accelerator", "cpu"]
    killer = ["--trainer.callbacks", "tests.training.test_processes.Kill"]
    python("train.py", *command, "--out", tmp_path / "killed", *killer, status=-signal.SIGKILL)
    assert not (tmp_path / "killed/model.json").exists()
    assert "Resuming" in hirom(*command, "--out", tmp_path / "killed", "--resume").err
    hirom(*command, "--out", tmp_path / "whole")
    hirom(*command, "--out", tmp_path / "whole", "--ckpt_path", "last")
    killed, whole = (hr.load(tmp_path / name) for name in ("killed", "whole"))
    torch.testing.assert_close(killed.state_dict(), whole.state_dict(), atol=1e-4, rtol=1e-3)
    assert killed.miss_costs == pytest.approx(whole.miss_costs, rel=1e-3)


@pytest.mark.slow
def test_a_forked_fit_returns_the_model_that_it_saved(tmp_path):
    samples.table(101).to_csv(tmp_path / "train.csv", index=False)
    script = """
import sys, torch, hirom_torch as hr
trainer = {"strategy": "ddp_fork", "devices": 2, "accelerator": "cpu"}
model = hr.fit(sys.argv[1], out=sys.argv[2], backbone="mlp", epochs=3, hidden=[8], trainer=trainer)
saved = hr.load(sys.argv[2])
assert model.miss_cost == saved.miss_cost != 1 and not model.training
assert (model.miss_costs, model.settings) == (saved.miss_costs, saved.settings)
torch.testing.assert_close(model.state_dict(), saved.state_dict())
"""
    python("-c", script, tmp_path / "train.csv", tmp_path / "m")
