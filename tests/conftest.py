import os
import re
import shutil
from contextlib import nullcontext
from functools import cache
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings
from torch.utils.data import BatchSampler, DataLoader

from hirom_torch.decoding import kernels
from hirom_torch.hierarchy import paths

from . import pretend_device, samples

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_ignore_collect(collection_path, config):
    """With a device, only the files whose tests take one. The others may import what that machine lacks."""
    if config.getoption("--device") and collection_path.suffix == ".py":
        return not re.search(r"def test\w*\([^)]*\b(device|backend)\b", collection_path.read_text("utf-8")) or None
    return None


def pytest_collection_modifyitems(config, items):
    if config.getoption("--device"):
        items[:] = [item for item in items if "device" in getattr(item, "fixturenames", ())]
    if config.getoption("--device") == pretend_device.NAME:
        pretend_device.install()


@pytest.fixture(autouse=True)
def loaders_stay_as_they_are():
    """Lightning patches these while it asks for a loader, and leaves them so if the asking raises."""
    before = {kind: dict(vars(kind)) for kind in (DataLoader, BatchSampler)}
    yield
    for kind, own in before.items():
        for name in [name for name in vars(kind) if name.endswith(("init__", "setattr__", "delattr__"))]:
            if name in own:
                setattr(kind, name, own[name])
            else:
                delattr(kind, name)


@pytest.fixture
def device(request):
    name = request.config.getoption("--device") or "cpu"
    with pretend_device.in_use() if name == pretend_device.NAME else nullcontext(torch.device(name)) as chosen:
        yield chosen


@pytest.fixture(params=["kernels", "tensors"])
def backend(request, monkeypatch, device):
    """The device, once as it is and once with the tensor operations that a GPU runs."""
    if request.param == "tensors":
        monkeypatch.setattr(kernels, "preferred_for", lambda values: False)
        monkeypatch.setattr(paths, "prefers_jumps", lambda values: True)
    return device


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("HIROM_DATA"):
        pytest.skip("HIROM_DATA is not set")
    return Path(os.environ["HIROM_DATA"]).resolve()


@pytest.fixture(scope="session")
def fitted(tmp_path_factory):
    """`fitted(kind)` gives a model folder that `hirom fit` wrote, and a file of new rows for it."""

    @cache
    def fit(kind):
        folder, options = tmp_path_factory.mktemp(kind), []
        if kind == "sparse":
            train, test = (samples.write_libsvm(folder, seed=seed) for seed in (0, 1))
        elif kind in ("cnn", "frozen_cnn"):
            train, test = (samples.write_images(folder / str(seed), seed=seed) for seed in (0, 1))
            options = [*samples.TINY_CNN, "--model.freeze", kind != "cnn", "--model.backbone_lr", 3e-3]
        else:
            train, test = folder / "train.csv", folder / "test.csv"
            for seed, path in enumerate([train, test]):
                (samples.table if kind == "table" else samples.texts)(seed=seed).to_csv(path, index=False)
        if "transformer" in kind:
            source = samples.write_transformer(folder / "bert")
            options = ["--model.backbone", source, "--model.freeze", kind != "transformer", "--model.backbone_lr", 5e-3]
        if kind not in ("cnn", "transformer"):
            options = [*options[:-2], "--model.hidden", "[32]", "--model.members", 5]
        samples.hirom("fit", "--data.train", train, "--out", folder / "model", "--model.epochs", 30, *options)
        if "transformer" in kind:
            shutil.rmtree(source)
        return folder / "model", test

    return fit
