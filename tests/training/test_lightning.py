"""Batches, loaders, checkpoints, optimizers and trainer flags behave as Lightning's docs say."""

import lightning.pytorch as pl
import pytest
import torch
from torch.utils.data import DataLoader

import hirom_torch as hr
from hirom_torch.recipe import Recipe
from hirom_torch.training.batches import Split
from hirom_torch.training.running import shared_among

from .. import samples
from ..samples import hirom

pytestmark = pytest.mark.filterwarnings("ignore")

H = hr.Hierarchy.from_paths(["a > x", "a > y", "b"])
X = torch.randn(9, 4, generator=torch.Generator().manual_seed(0))
TARGET = H.encode([["a > x"], ["a > y"], ["b"]] * 3)
PAIRS = list(zip(X, TARGET))


def quiet(**options):
    options = {"max_epochs": 1, "accelerator": "cpu", **options}
    return pl.Trainer(logger=False, enable_checkpointing=False, enable_progress_bar=False, **options)


def task_on(backbone=None, **options):
    return hr.Task(hr.HierarchicalClassifier(backbone or hr.MLP(4, [8]), H), **options)


def saved_checkpoint(task, path):
    trainer = quiet()
    trainer.fit(task, DataLoader(PAIRS, 4))
    trainer.save_checkpoint(path)
    return task.eval()


def test_a_checkpoint_restores_the_model_and_the_options(tmp_path):
    task = saved_checkpoint(task_on(lr=0.02, weight_decay=0.3), tmp_path / "a.ckpt")
    restored = hr.Task.load_from_checkpoint(tmp_path / "a.ckpt", map_location="cpu").eval()

    assert (restored.lr, restored.weight_decay) == (0.02, 0.3)
    assert torch.equal(restored(X), task(X))
    assert hr.Task.load_from_checkpoint(tmp_path / "a.ckpt", lr=0.5).lr == 0.5


def test_a_checkpoint_of_your_own_backbone_says_what_to_pass(tmp_path):
    path = tmp_path / "a.ckpt"
    task = saved_checkpoint(task_on(torch.nn.Linear(4, 8), lr=0.02), path)
    with pytest.raises(hr.InputError, match="model=.*backbone="):
        hr.Task.load_from_checkpoint(path)

    for given in ({"backbone": torch.nn.Linear(4, 8)}, {"model": task_on(torch.nn.Linear(4, 8)).model}):
        restored = hr.Task.load_from_checkpoint(path, map_location="cpu", **given)
        assert restored.lr == 0.02 and torch.equal(restored(X), task(X))


@pytest.mark.parametrize("keys", [("inputs", "target"), ("image", "labels"), ("x", "y"), None])
def test_every_form_of_batch_trains_and_predicts(keys):
    rows = [dict(zip(keys, pair)) | {"id": "row"} for pair in PAIRS] if keys else PAIRS
    task = task_on()
    quiet().fit(task, DataLoader(rows, 4), DataLoader(rows, 4))
    expected = task.decode(task.eval()(X))

    for loader in (DataLoader(rows, 4), DataLoader(X, 4), DataLoader([(X, TARGET)], None, collate_fn=tuple)):
        assert torch.equal(torch.cat(quiet().predict(task, loader)), expected)


def test_each_of_two_loaders_has_its_own_scores():
    task = task_on()
    loaders = [DataLoader(PAIRS[:2], 4), DataLoader(PAIRS[2:], 4)]
    alone = [quiet().validate(task, loader, verbose=False)[0]["val_loss"] for loader in [*loaders, DataLoader(PAIRS)]]

    trainer = quiet()
    trainer.validate(task, loaders, verbose=False)

    keys = ["val_loss/dataloader_idx_0", "val_loss/dataloader_idx_1", "val_loss"]
    assert [float(trainer.callback_metrics[key]) for key in keys] == pytest.approx(alone)


def test_a_loaded_model_trains_with_dropout(tmp_path):
    task_on().model.save(tmp_path)
    task = hr.Task(hr.load(tmp_path))
    modes = []
    task.model.backbone.register_forward_hook(lambda module, *_: modes.append(module.training))

    quiet().fit(task, DataLoader(PAIRS, 4))
    assert modes == [True] * 3


def test_batch_norm_takes_a_last_batch_of_one_row():
    task = task_on(torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8)))
    trainer = quiet(max_epochs=2)
    trainer.fit(task, DataLoader(PAIRS, 4))

    assert trainer.global_step == 6 and task.model.backbone[1].num_batches_tracked == 4


class Note(pl.Callback):
    seen = {}

    def on_train_start(self, trainer, task):
        Note.seen = {"optimizer": type(trainer.optimizers[0]), "checks": []}

    def on_validation_end(self, trainer, task):
        Note.seen["checks"].append(trainer.global_step)

    def on_train_end(self, trainer, task):
        Note.seen |= {"steps": trainer.global_step, "lr": trainer.optimizers[0].param_groups[0]["lr"]}


SGD = "--optimizer torch.optim.SGD --optimizer.lr 0.8"
HALVING = "--lr_scheduler torch.optim.lr_scheduler.ExponentialLR --lr_scheduler.gamma 0.5"


@pytest.mark.parametrize(
    "flags, expected",
    [
        ("--trainer.max_steps 230", {"steps": 230}),
        ("--model.epochs 2 --trainer.min_epochs 4", {"steps": 8}),
        ("--model.epochs 4 --trainer.val_check_interval 3", {"checks": [3, 6]}),
        ("--model.epochs 2 --trainer.val_check_interval 0.5", {"checks": [1, 2, 3, 4]}),
        (f"--model.epochs 3 {SGD} {HALVING}", {"optimizer": torch.optim.SGD, "lr": 0.1}),
    ],
)
def test_trainer_flags(flags, expected, tmp_path):
    samples.table(40).to_csv(tmp_path / "train.csv", index=False)
    small = ["--model.members", 1, "--model.hidden", "[4]", "--trainer.callbacks", "tests.training.test_lightning.Note"]
    hirom("fit", "--data.train", tmp_path / "train.csv", "--out", tmp_path / "m", *small, *flags.split())

    assert {name: Note.seen[name] for name in expected} == expected


@pytest.mark.parametrize("processes, batch_size, epochs", [(1, 32, 10), (2, 16, 10), (8, 16, 20)])
def test_the_plan_allows_for_the_number_of_processes(processes, batch_size, epochs):
    recipe, own_size = shared_among(processes, Recipe(epochs=10, lr=0.01), Recipe(), 32, False)
    assert (own_size, recipe.epochs, recipe.lr) == (batch_size, epochs, pytest.approx(epochs / 1000))


def test_a_loader_for_cuda_pins_its_batches_and_keeps_its_workers():
    split = Split(X.numpy(), lambda x, _: x, H.close([[0]] * 9), torch.arange(9).numpy())
    loader = split.loader(4, workers=2, device=torch.device("cuda"))
    assert loader.pin_memory and loader.persistent_workers


def test_a_model_in_bfloat16_predicts_images(fitted):
    folder, images = fitted("cnn")
    files = sorted(images.rglob("*.png"))
    expected = hr.load(folder).predict_probs(files)
    torch.testing.assert_close(hr.load(folder).bfloat16().predict_probs(files), expected, atol=0.1, rtol=0)


def test_a_head_made_by_hand_expects_one_label_among_siblings():
    h = hr.Hierarchy.from_paths([f"{top} > {leaf}" for top in "abcde" for leaf in range(20)])
    model = hr.HierarchicalClassifier(hr.Linear(4), h)
    assert float(model.marginals(model(torch.zeros(4)))[h.leaves].sum()) == pytest.approx(1)
