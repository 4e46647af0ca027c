"""Which weight learns at which rate, also after a checkpoint; and which epoch's weights a fit keeps."""

from functools import partial

import lightning.pytorch as pl
import pandas as pd
import pytest
import timm
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from timm.optim import param_groups_layer_decay
from torch.optim import SGD, AdamW, lr_scheduler
from torch.utils.data import DataLoader

import hirom_torch as hr
from hirom_torch.recipe import Run

from .. import samples
from ..own_code import HIERARCHY, Network, Points, points
from ..samples import hirom

pytestmark = pytest.mark.filterwarnings("ignore")

PAIRS = list(zip(*points(12, seed=0)))


class Rates(pl.Callback):
    """The rate of each weight at the start, and of each group at each step."""

    last = None

    def on_train_start(self, trainer, task):
        Rates.last, self.steps = self, []

    def on_train_batch_start(self, trainer, task, *_):
        groups = trainer.optimizers[0].param_groups
        self.steps.append([group["lr"] for group in groups])
        if len(self.steps) == 1:
            of_weight = {weight: dict(group) for group in groups for weight in group["params"]}
            self.groups = {name: of_weight[own] for name, own in task.model.named_parameters() if own in of_weight}
            self.of = {name: group["lr"] for name, group in self.groups.items()}
            self.of_head = next(rate for name, rate in self.of.items() if name.startswith("head"))


def run(model=None, rows=PAIRS, epochs=1, checkpoint=None, callbacks=(), **options):
    task = hr.Task(model or hr.HierarchicalClassifier(Network(), HIERARCHY), **options)
    saves = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
    quiet = {"logger": False, "enable_checkpointing": saves, "enable_progress_bar": False, "accelerator": "cpu"}
    trainer = pl.Trainer(max_epochs=epochs, callbacks=[Rates(), *callbacks], enable_model_summary=False, **quiet)
    trainer.fit(task, DataLoader(rows, 4), DataLoader(rows, 4), ckpt_path=checkpoint)
    return Rates.last


OWN = [
    "--data",
    "tests.own_code.Points",
    "--model.backbone",
    "{class_path: tests.own_code.Network}",
    "--trainer.accelerator",
    "cpu",
]
WATCHED = [*OWN, "--trainer.callbacks", f"{__name__}.Rates"]


@pytest.mark.parametrize(
    "flags, head, backbone",
    [
        ("--model.lr 0.02 --model.backbone_lr 0.0003", 0.02, 0.0003),
        ("--optimizer.lr 0.05 --model.backbone_lr 0.0003", 0.05, 0.0003),
        ("--optimizer.lr 0.05", 0.05, 0.05),
    ],
)
def test_an_optimizer_of_your_own_takes_both_rates(flags, head, backbone, tmp_path):
    hirom("fit", *WATCHED, "--out", tmp_path, "--model.epochs", 1, "--optimizer", "AdamW", *flags.split())
    assert (Rates.last.of_head, Rates.last.of["backbone.0.weight"]) == (head, backbone)
    assert hr.load(tmp_path, Network()).settings.get("lr") == (0.02 if "model.lr" in flags else None)


def test_an_update_names_the_code_that_it_cannot_inherit(tmp_path):
    flags = ["--optimizer", "SGD", "--lr_scheduler", "CosineAnnealingLR", "--lr_scheduler.T_max", 3]
    given = ["--data.train", samples.write_images(tmp_path / "photos", each=4), "--model.epochs", 1]
    transform = ["--model.augment", "torchvision.transforms.v2.RandAugment"]
    hirom("fit", *given, "--out", tmp_path / "m", *flags, *transform, *samples.TINY_CNN)

    said = hirom("fit", *given, "--out", tmp_path / "new", "--init_from", tmp_path / "m", "--model.augment", False).err
    assert "augment from RandAugment(" in said and "lr_scheduler from CosineAnnealingLR to the default" in said
    assert "the earlier optimizer and lr_scheduler, give that again" in said


def test_rates_are_not_inherited_from_one_optimizer_to_another(tmp_path):
    def rate_of(out, *flags):
        hirom("fit", "--data", "tests.own_code.Points", *WATCHED[-2:], "--model.epochs", 1, "--out", out, *flags)
        return max(map(max, Rates.last.steps))

    assert rate_of(tmp_path / "sgd", "--optimizer", "SGD", "--model.lr", 0.3) == 0.3
    assert rate_of(tmp_path / "ours", "--init_from", tmp_path / "sgd") < 0.02
    rate_of(tmp_path / "ours", "--model.lr", 0.02)
    assert rate_of(tmp_path / "last", "--init_from", tmp_path / "ours", "--optimizer=SGD", "--optimizer.lr=0.1") == 0.1


def test_an_optimizer_of_your_own_decays_as_it_is_told():
    groups = run(optimizer=partial(SGD, lr=0.1), weight_decay=0.2).groups
    assert [groups[f"backbone.0.{name}"]["weight_decay"] for name in ("weight", "bias")] == [0.2, 0]
    assert run(optimizer=partial(AdamW, weight_decay=0.3, eps=0.1)).groups["backbone.0.weight"]["weight_decay"] == 0.3
    assert Rates.last.groups["backbone.0.weight"]["eps"] == 0.1


@pytest.mark.parametrize(
    "options, message",
    [
        ({"optimizer": partial(SGD, lr=0.1), "lr": 0.2}, "lr is given twice"),
        ({"optimizer": torch.optim.Rprop, "weight_decay": 0.2}, "cannot apply weight_decay"),
        ({"lr_interval": "step"}, "lr_interval is for an lr_scheduler"),
        ({"lr_interval": "step", "lr_scheduler": lr_scheduler.ReduceLROnPlateau}, "lr_interval must be epoch"),
        ({"lr_interval": "batch"}, "step or epoch"),
        ({"layer_decay": 0}, "layer_decay must be"),
        ({"layer_decay": 0.5, "model": hr.HierarchicalClassifier(torch.nn.Linear(4, 4), HIERARCHY)}, "several layers"),
    ],
)
def test_what_cannot_be_applied_is_refused(options, message):
    with pytest.raises(hr.InputError, match=message):
        run(**options)


@pytest.mark.parametrize("interval, halvings", [("step", range(6)), ("epoch", [0, 0, 0, 1, 1, 1])])
def test_a_scheduler_goes_by_steps_or_epochs(interval, halvings):
    rates = run(epochs=2, lr=1, lr_scheduler=partial(lr_scheduler.ExponentialLR, gamma=0.5), lr_interval=interval)
    assert [step[0] for step in rates.steps] == [0.5**times for times in halvings]


@pytest.mark.parametrize(
    "scheduler",
    [
        partial(lr_scheduler.OneCycleLR, max_lr=0.05, total_steps=10),
        partial(lr_scheduler.CyclicLR, base_lr=0.01, max_lr=0.05, step_size_up=2),
    ],
)
def test_a_scheduler_with_its_own_rate_keeps_the_ratios(scheduler):
    rates = run(epochs=2, lr=0.02, backbone_lr=0.002, layer_decay=0.5, lr_scheduler=scheduler, lr_interval="step")
    assert max(step[-1] for step in rates.steps) == pytest.approx(0.05)
    for step in rates.steps:
        assert [rate / step[-1] for rate in step[::2]] == pytest.approx([0.05, 0.1, 1])


IMAGES = [(torch.randn(3, 32, 32), target) for _, target in PAIRS[:4]]


@pytest.mark.parametrize("name", ["test_vit", "test_resnet"])
def test_layer_decay_gives_the_shares_of_timm(name):
    model = hr.HierarchicalClassifier.from_pretrained(f"timm/{name}", HIERARCHY, pretrained=False, image_size=32)
    rates = run(model, IMAGES, optimizer=SGD, lr=0.1, backbone_lr=0.01, layer_decay=0.5)

    theirs = timm.create_model(name, num_classes=0)
    shares = {
        own: group["lr_scale"] for group in param_groups_layer_decay(theirs, layer_decay=0.5) for own in group["params"]
    }
    expected = {f"backbone.network.{name}": 0.01 * shares[own] for name, own in theirs.named_parameters()}
    assert {name: rates.of[name] for name in expected} == expected and rates.of_head == 0.1


@pytest.mark.parametrize("lora_rank", [None, 2])
def test_layer_decay_follows_the_blocks_of_a_transformer(lora_rank, tmp_path):
    source = str(samples.write_transformer(tmp_path))
    options = {"pretrained": False, "lora_rank": lora_rank, "backbone_options": {"num_hidden_layers": 3}}
    model = hr.HierarchicalClassifier.from_pretrained(source, HIERARCHY, **options)
    rows = [((torch.ones(5, dtype=torch.int64),) * 2, target) for _, target in PAIRS[:4]]
    rates = run(model, rows, optimizer=partial(SGD, lr=1), layer_decay=0.5).of

    expected = {".embeddings.": set() if lora_rank else {0.125}, "layer.0.": {0.25}, "layer.1.": {0.5}, "layer.2.": {1}}
    assert {part: {rate for name, rate in rates.items() if part in name} for part in expected} == expected


FALLS_ONCE = partial(lr_scheduler.ReduceLROnPlateau, patience=0, threshold=1, cooldown=9)


def cosine(steps):
    return {"lr_scheduler": partial(lr_scheduler.CosineAnnealingLR, T_max=steps), "lr_interval": "step"}


def chain(optimizer):
    parts = [lr_scheduler.ExponentialLR(optimizer, 0.9), lr_scheduler.StepLR(optimizer, 1)]
    return lr_scheduler.ChainedScheduler(parts)


@pytest.mark.parametrize(
    "before, after",
    [
        ({"lr": 0.01, "backbone_lr": 0.1}, {"lr": 0.05, "weight_decay": 0.4}),
        ({"lr": 0.01, "layer_decay": 0.5}, {"layer_decay": 0.9}),
        ({"optimizer": partial(SGD, lr=0.1)}, {"optimizer": partial(SGD, lr=0.3, momentum=0.5)}),
        ({"lr": 0.01, **cosine(12)}, {"lr": 0.02, **cosine(20)}),
        ({"lr": 0.01, "lr_scheduler": chain}, {"lr": 0.02}),
        ({"lr": 0.01, "lr_scheduler": FALLS_ONCE}, {"lr": 0.02}),
    ],
)
def test_after_a_checkpoint_the_rates_are_those_of_the_new_options(before, after, tmp_path):
    run(epochs=4, callbacks=[ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)], **before)
    resumed = run(epochs=4, checkpoint=tmp_path / "epoch=1.ckpt", **before | after)
    whole = run(epochs=4, **before | after)

    torch.testing.assert_close(resumed.steps, whole.steps[6:], rtol=1e-6, atol=0)
    for key in ("weight_decay", "momentum"):
        assert resumed.groups["backbone.0.weight"].get(key) == whole.groups["backbone.0.weight"].get(key)


@pytest.mark.parametrize("after", [{"optimizer": SGD}, {"layer_decay": 0.5}, cosine(5)])
def test_a_checkpoint_of_another_optimizer_is_refused(after, tmp_path):
    run(callbacks=[ModelCheckpoint(tmp_path, "a")])
    with pytest.raises(hr.InputError, match=f"with another .*{next(iter(after))}"):
        run(epochs=2, checkpoint=tmp_path / "a.ckpt", **after)


def test_the_command_resumes_at_the_new_rate(tmp_path):
    saving = ["--trainer.callbacks+=ModelCheckpoint", "--trainer.callbacks.dirpath", tmp_path]
    given = [*WATCHED, *saving, "--out", tmp_path / "m", "--optimizer", "SGD"]
    hirom("fit", *given, "--model.epochs", 1, "--model.lr", 0.01)
    hirom("fit", *given, "--model.epochs", 2, "--model.lr", 0.07, "--ckpt_path", next(tmp_path.glob("*.ckpt")))
    assert Rates.last.steps == [[0.07]] * 8 and hr.load(tmp_path / "m", Network()).settings["lr"] == 0.07


class Scripted(pl.Callback):
    """Makes each score best at an epoch of its own, and keeps each epoch's weights."""

    def on_fit_start(self, trainer, task):
        self.weights = []

        def log_scores(stage, scores, suffix):
            self.weights.append(task.model.head.weight.detach().clone())
            off = [abs(trainer.current_epoch - best) + 1.0 for best in (1, 2, 3)]
            task.log_dict({"val_hmc_loss": off[0], "val_progress": -off[1], "val_macro_f1": -off[2]})

        task.log_scores = log_scores


@pytest.mark.parametrize(
    "rows, options, saver, saved, epochs",
    [
        (60, {}, None, 2, 8),
        (60, {"monitor": "val_macro_f1"}, None, 3, 9),
        (60, {}, "val_hmc_loss", 1, 7),
        (60, {"monitor": "val_macro_f1", "patience": 2}, "val_hmc_loss", 3, 6),
        (10, {}, None, 9, 10),
        (10, {"monitor": "val_hmc_loss"}, None, 1, 7),
        (10, {"patience": 1}, None, 2, 4),
    ],
)
def test_the_monitor_stops_training_and_picks_the_weights(rows, options, saver, saved, epochs, tmp_path):
    script = Scripted()
    callbacks = [script, *([ModelCheckpoint(tmp_path / "own", monitor=saver)] if saver else [])]
    trainer = {"callbacks": callbacks, "accelerator": "cpu"}
    model = hr.fit(Points(rows), backbone=Network(), epochs=10, out=tmp_path / "m", trainer=trainer, **options)

    assert (model.settings["saved_epoch"], len(script.weights)) == (saved, epochs)
    assert torch.equal(model.head.weight, script.weights[saved])


def test_the_command_names_the_epoch_of_the_least_logged_score(tmp_path):
    said = hirom("fit", *OWN, "--out", tmp_path, "--model.epochs", 6, "--model.lr", 0.5, "--model.monitor", "val_loss")
    logged = pd.read_csv(next(tmp_path.rglob("metrics.csv")))
    assert f"weights of epoch {int(logged['epoch'][logged['val_loss'].idxmin()])} " in said.err


@pytest.mark.parametrize("monitor", ["val_acc", "val_labels_per_row", "val_loss/dataloader_idx_3"])
def test_a_monitor_that_is_no_score_is_refused(monitor):
    with pytest.raises(hr.InputError, match="monitor .*val_hmc_loss"):
        hr.fit(Points(), epochs=1, monitor=monitor, trainer={"accelerator": "cpu"})


@pytest.mark.parametrize(
    "trainer, forks",
    [({"devices": 2}, True), ({"devices": [1]}, False), ({}, False), ({"devices": 2, "strategy": "ddp"}, False)],
)
def test_in_a_notebook_several_devices_mean_a_fork(trainer, forks, monkeypatch):
    assert not Run(trainer=trainer).forks
    monkeypatch.setattr("sys.ps1", ">>> ", raising=False)
    assert Run(trainer=trainer).forks == forks


def test_ones_own_checkpoints_need_no_model_folder(tmp_path):
    saver = pl.callbacks.ModelCheckpoint(tmp_path)
    hr.fit(samples.table(60), backbone="linear", epochs=2, trainer={"accelerator": "cpu", "callbacks": [saver]})
    assert [file.suffix for file in tmp_path.iterdir()] == [".ckpt"]
