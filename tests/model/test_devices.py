"""Tensors stay where they are, and a step never makes the host wait."""

from contextlib import ExitStack, contextmanager

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader

import hirom_torch as hr

from .. import oracles, pretend_device, samples

pytestmark = pytest.mark.filterwarnings("ignore")


@contextmanager
def no_waiting(device):
    """Neither for a result, nor for a copy to the device."""
    if device.type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        with pretend_device.counting() as counts:
            yield counts
    finally:
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("default")
    assert counts.waits == counts.uploads == []


def trainer_on(device, **options):
    place = pretend_device.trainer_options(device)
    return pl.Trainer(**place, logger=False, enable_checkpointing=False, enable_progress_bar=False, **options)


def problem(exclusive, dag=False, rows=24):
    h = oracles.random_hierarchy(np.random.default_rng(0), 12, dag=dag)
    target = h.encode([[h.names[row % len(h)]] for row in range(rows)])
    model = hr.HierarchicalClassifier(hr.MLP(4, [8], members=2), h.conditioned_on(target), exclusive=exclusive)
    return model, torch.randn(rows, 4), target


class WatchSteps(pl.Callback):
    """But for the first of each kind, which may put constants on the device."""

    def __init__(self):
        self.watching = ExitStack()
        self.watched = []

    def on_train_batch_start(self, trainer, task, batch, number, *_):
        if number:
            self.watched.append(self.watching.enter_context(no_waiting(task.device)))

    def on_train_batch_end(self, *_):
        self.watching.close()

    on_validation_batch_start = on_train_batch_start
    on_validation_batch_end = on_train_batch_end


@pytest.mark.parametrize("exclusive, dag, most", [(False, False, 140), (False, True, 185), (True, False, 150)])
def test_training_and_validation_steps_keep_to_their_count_and_never_wait(exclusive, dag, most, device):
    model, x, target = problem(exclusive, dag)
    loader = DataLoader([hr.Batch(*row, torch.tensor(1.0), torch.tensor(0)) for row in zip(x, target)], batch_size=8)
    watch = WatchSteps()
    trainer = trainer_on(device, max_epochs=1, callbacks=[watch], num_sanity_val_steps=0)

    trainer.fit(hr.Task(model, marginal_weight=0.5 * (not exclusive)), loader, loader)

    assert len(watch.watched) == 4 and max(len(step.operations) for step in watch.watched) <= most
    on_host = hr.evaluate(model.cpu(), loader)
    for score in ("hmc_loss", "micro_ap", "risk"):
        assert float(trainer.callback_metrics[f"val_{score}"]) == pytest.approx(on_host[score], abs=1e-4)


@pytest.mark.parametrize("kind", ["table", "texts"])
def test_the_network_scorer_keeps_to_its_count_and_never_waits(kind, device, monkeypatch):
    watching, steps = ExitStack(), []

    def step(schedule, step=LambdaLR.step):
        step(schedule)
        watching.close()
        if 1 <= schedule.last_epoch < 4:
            steps.append(watching.enter_context(no_waiting(device)))

    monkeypatch.setattr(LambdaLR, "step", step)
    monkeypatch.setattr("hirom_torch.fitting.plan.device_of", lambda run: device)
    with watching:
        hr.fit(getattr(samples, kind)(60), scorers=["network"], epochs=3, batch_size=16, hidden=[8])

    assert len(steps) >= 3 and len(steps[0].operations) in range(device.type == pretend_device.NAME, 140)


def test_the_pretend_device_notices_waiting_and_mixing(device):
    if device.type != pretend_device.NAME:
        pytest.skip("needs --device pretend")

    with pytest.raises(AssertionError), no_waiting(device):
        float(torch.ones(2, device=device).sum())
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device=device) + torch.ones(2)


@pytest.mark.parametrize("exclusive", [False, True])
def test_a_loss_takes_its_target_from_either_side_and_does_not_wait(exclusive, device):
    model, x, target = problem(exclusive)
    expected = model.eval().loss(x, target)
    model.to(device)
    x, on_device = x.to(device), target.to(device)

    first = [model.loss(x, own) for own in (target, on_device)]
    with no_waiting(device):
        later = model.loss(x, on_device)

    for loss in [*first, later]:
        torch.testing.assert_close(loss.cpu(), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("rule, dag", [("hirom", False), ("hirom", True), ("cssa", False), ("cssa", True)])
def test_the_default_rule_and_cssa_copy_no_batch_to_the_host(rule, dag, device, monkeypatch):
    h = oracles.random_hierarchy(np.random.default_rng(1), 40, dag=dag)
    probs = torch.rand(50, len(h), generator=torch.Generator().manual_seed(0))
    expected = hr.decode(probs, h, 5, rule=rule)

    def cpu(tensor):
        assert tensor.is_cpu or tensor.numel() < probs.numel()
        return tensor.to("cpu")

    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "cpu", cpu)
        pred = hr.decode(probs.to(device), h, 5, rule=rule)

    assert pred.device.type == device.type and torch.equal(pred.cpu(), expected)


@pytest.mark.parametrize("exclusive, backbone", [(False, None), (True, None), (False, "tree"), (False, "linear")])
def test_a_fitted_model_predicts_calibrates_and_scores_there_as_on_the_host(exclusive, backbone, device, tmp_path):
    table = samples.texts(60)
    labels = table["labels"].str.split("|").str[0] if exclusive else table["labels"]
    texts = table["text"].tolist()
    model = hr.fit(texts, labels, trainer={"accelerator": "cpu"}, backbone=backbone)
    new = samples.texts(30, seed=1)
    rows = hr.make_rows(new["text"].tolist(), new["labels"].str.split("|").str[0])
    expected = model.predict(texts), hr.evaluate(model, rows)["hmc_loss"]

    model.to(device)

    assert (model.predict(texts), hr.evaluate(model, rows)["hmc_loss"]) == (
        expected[0],
        pytest.approx(expected[1], abs=1e-5),
    )
    model.load_state_dict(model.state_dict())
    assert model(model.prepare(texts)).device.type == device.type
    hr.calibrate(model, rows).save(tmp_path)
    assert hr.load(tmp_path).predict(texts) == model.predict(texts)


def test_an_encoder_is_fine_tuned_there_among_scorers_that_stay_on_the_host(device, tmp_path, monkeypatch):
    options = {"encoder": str(samples.write_transformer(tmp_path)), "scorers": ["fine_tuned", "linear"], "epochs": 2}
    trainer = pretend_device.trainer_options(device)
    monkeypatch.setattr("hirom_torch.fitting.plan.device_of", lambda run: device)
    monkeypatch.setattr("hirom_torch.scorers.fit._is_better", lambda *_: True)

    rows = samples.texts(60)
    model = hr.fit(rows, trainer=trainer, **options)
    expected = model.predict_probs(rows)
    model.to(device)

    assert {weight.device.type for weight in model.backbone.encoder.parameters()} == {device.type}
    assert all(tensor.is_cpu for tensor in model.backbone.scorers.state_dict().values())
    torch.testing.assert_close(model.predict_probs(rows).cpu(), expected, atol=1e-3, rtol=0)

    pretend_device.waits.clear()
    model.predict(rows)
    assert len(pretend_device.waits) < 20
