"""A fit gives the right model or a clear error, and never costs the user earlier work."""

import os
import shutil
import signal
import threading

import lightning.pytorch as pl
import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.model_selection import GridSearchCV

import hirom_torch as hr
from benchmarks import common

from .. import samples
from ..samples import hirom
from ..storage.test_storage import fresh

SMALL = {"backbone": "mlp", "hidden": [8], "members": 2, "epochs": 3}
FLAGS = [
    "--model.backbone",
    "mlp",
    "--model.hidden",
    "[8]",
    "--model.members",
    2,
    "--model.epochs",
    3,
    "--trainer.accelerator",
    "cpu",
]


class Signal(pl.Callback):
    """Sends this process a signal in the second epoch."""

    def __init__(self, number: int):
        self.number = number

    def on_train_batch_end(self, trainer, *_):
        if trainer.current_epoch == 1:
            os.kill(os.getpid(), self.number)


@pytest.fixture(autouse=True)
def interruptible():
    """A shell ignores Ctrl-C in the commands that it runs in the background."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def signalled(number):
    return ["--trainer.callbacks", f"{__name__}.Signal", "--trainer.callbacks.number", int(number)]


@pytest.fixture
def fit(tmp_path):
    samples.table(60).to_csv(tmp_path / "a.csv", index=False)
    given = ["--data.train", tmp_path / "a.csv", "--out", tmp_path / "m", *FLAGS]
    return lambda *options, fails=False: hirom("fit", *given, *options, fails=fails)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("column", ["labels", "Label", "category"])
def test_the_label_column_of_a_frame_is_no_feature(column):
    frame = samples.table(60).rename(columns={"labels": column})
    models = [
        hr.fit(frame, frame[column], **SMALL),
        hr.fit(frame, frame[column].str.split("|").tolist(), **SMALL),
        hr.fit(frame, label_column=column, **SMALL),
    ]
    expected = hr.fit(frame.drop(columns=column), frame[column], **SMALL)
    for model in models:
        torch.testing.assert_close(model.state_dict(), expected.state_dict())


def test_mistaken_calls_get_a_message():
    frame = samples.table(60)
    for options, message in [({"epoch": 3}, "nearest is 'epochs'"), ({"trainer": {"max_epoch": 3}}, "'max_epochs'")]:
        with pytest.raises(hr.InputError, match=message):
            hr.fit(frame, **options)
    with pytest.raises(hr.InputError, match="labels too"):
        hr.fit(np.ones((4, 2)))


@pytest.mark.parametrize("number, status", [(signal.SIGTERM, 143), (signal.SIGINT, 130)])
def test_a_stopped_fit_says_so_and_resumes(fit, tmp_path, number, status):
    before = signal.getsignal(number)
    result = fit(*signalled(number), fails=True)
    assert result.status == status and "--resume" in result.err and signal.getsignal(number) == before
    assert not (tmp_path / "m/model.json").exists()

    assert "Resuming" in fit("--resume").err
    assert sorted(path.name[:7] for path in (tmp_path / "m").iterdir()) == ["logs", "model.j", "weights"]


def test_sigterm_in_python_is_no_success():
    with pytest.raises(SystemExit) as stop:
        hr.fit(samples.table(60), trainer={"callbacks": [Signal(signal.SIGTERM)]}, **SMALL)
    assert stop.value.code == 143


def test_other_features_under_the_same_labels_are_other_rows(fit, tmp_path):
    fit()
    model = (tmp_path / "m/model.json").read_bytes()
    fit(*signalled(signal.SIGINT), fails=True)

    samples.table(60).assign(oolong=lambda frame: -frame["oolong"]).to_csv(tmp_path / "a.csv", index=False)
    assert "other training rows" in fit("--resume", fails=True).err
    assert (tmp_path / "m/model.json").read_bytes() == model
    assert hr.diagnose(hr.load(tmp_path / "m"), hr.read_data(tmp_path / "a.csv"), miss_rate=0.2).miss_cost > 0


def test_images_are_recognised_by_their_content(fitted, tmp_path):
    folder, new_images = fitted("frozen_cnn")
    model = hr.load(folder)
    assert hr.diagnose(model, hr.read_data(new_images), miss_rate=0.2).miss_cost > 0

    moved = shutil.copytree(new_images.with_name("0"), tmp_path / "moved")
    with pytest.raises(hr.InputError, match="never saw"):
        hr.diagnose(model, hr.read_data(moved), miss_rate=0.2)


def test_a_trial_run_leaves_the_model_alone(fit, tmp_path):
    fit("--trainer.fast_dev_run", True)
    assert not (tmp_path / "m").exists()

    fit()
    before = contents(tmp_path / "m")
    assert "nothing was written" in fit("--trainer.fast_dev_run", True).err
    assert contents(tmp_path / "m") == before

    assert "left as it was" in fit("--trainer.max_epochs", 0, fails=True).err
    assert before.items() <= contents(tmp_path / "m").items()


def test_the_users_own_checkpoint_is_kept(fit, tmp_path):
    (own := tmp_path / "m/checkpoints/last.ckpt").parent.mkdir(parents=True)
    torch.save({"state_dict": {}, "mine": 1}, own)
    before = contents(own.parent)

    fit(*signalled(signal.SIGINT), fails=True)
    assert "Resuming" in fit("--resume").err
    assert contents(own.parent) == before


def test_a_second_fit_into_the_folder_is_refused(fit, tmp_path):
    results = []

    class Intruder(pl.Callback):
        def on_train_start(self, *_):
            results.append(fit(fails=True))

    hr.fit(tmp_path / "a.csv", out=tmp_path / "m", trainer={"callbacks": [Intruder()]}, **SMALL)
    assert "another fit is writing" in results[0].err
    assert fit().status == 0


def test_loading_during_saves_gives_one_model_or_the_other(tmp_path):
    models = [fresh(0), fresh(1)]
    models[0].save(tmp_path)
    savers = [threading.Thread(target=lambda one=one: [one.save(tmp_path) for _ in range(60)]) for one in models]
    for saver in savers:
        saver.start()

    x = torch.ones(1, 3)
    while any(saver.is_alive() for saver in savers):
        loaded = hr.load(tmp_path)
        assert torch.equal(loaded(x), models[int(loaded.miss_cost) - 1](x))
    assert len(list(tmp_path.iterdir())) == 2


def test_a_save_between_the_two_reads_of_a_load(tmp_path, monkeypatch):
    fresh(0).save(tmp_path)
    read_manifest = hr.storage.folder._read_manifest

    def overtaken(folder):
        monkeypatch.undo()
        manifest = read_manifest(folder)
        fresh(1).save(tmp_path)
        return manifest

    monkeypatch.setattr(hr.storage.folder, "_read_manifest", overtaken)
    assert hr.load(tmp_path).miss_cost == 2


@pytest.mark.parametrize("epochs", [4, 19, 20, 100, 101])
def test_checks_are_spread_over_any_number_of_epochs(epochs):
    checked = []

    class Note(pl.Callback):
        def on_validation_end(self, trainer, task):
            checked.append(trainer.current_epoch + 1)

    hr.fit(samples.table(20), **SMALL | {"epochs": epochs}, patience=10, trainer={"callbacks": [Note()]})
    assert min(epochs, 10) <= len(checked) < 20 and checked[-1] > 0.9 * epochs
    assert np.ptp(np.diff([0, *checked])) == 0


def test_ids_are_unique_across_files(fitted, tmp_path):
    folder, test = fitted("text")
    hirom("predict", folder, test, test.with_name("train.csv"), "--out", tmp_path / "out.csv")
    assert pd.read_csv(tmp_path / "out.csv")["id"].tolist() == list(range(1, 401))

    folders = [samples.write_images(tmp_path / name, each=1) for name in "ab"]
    assert len(set(hr.read_data(folders).ids)) == 6


def test_numpy_numbers_are_options_like_any_other(tmp_path):
    frame = samples.table(60)
    options = {
        "backbone": "mlp",
        "hidden": np.array([8]),
        "members": np.int64(2),
        "epochs": np.int64(3),
        "lr": np.float32(0.25),
    }
    model = hr.fit(frame, out=tmp_path, seed=np.int64(1), batch_size=np.int32(16), **options)
    expected = hr.fit(frame, seed=1, batch_size=16, lr=0.25, **SMALL)
    torch.testing.assert_close(hr.load(tmp_path).state_dict(), expected.state_dict())

    hr.HierarchicalClassifier(hr.MLP(np.int64(3), [np.int64(4)]), model.hierarchy).save(tmp_path)
    grid = {"epochs": np.arange(1, 3), "dropout": np.linspace(0.1, 0.2, 1, dtype=np.float32)}
    search = GridSearchCV(hr.HiromClassifier(backbone="mlp", options={"members": 1}), grid, cv=2, error_score="raise")
    search.fit(frame.drop(columns="labels"), frame["labels"]).best_estimator_.model_.save(tmp_path)
    assert hr.load(tmp_path).settings["epochs"] in (1, 2)


def test_benchmarks_keep_results_only_for_the_same_code(tmp_path, monkeypatch):
    monkeypatch.setattr(common, "RUNS", tmp_path)
    monkeypatch.setattr(common, "ROOT", tmp_path)
    (tmp_path / "hirom_torch").mkdir()

    found = []
    for code, result in [("old", 1), ("old", 2), ("new", 3)]:
        (tmp_path / "hirom_torch/model.py").write_text(code)
        common.code_digest.cache_clear()
        found.append(common.kept("figure", lambda result=result: result))
    assert found == [1, 1, 3]
