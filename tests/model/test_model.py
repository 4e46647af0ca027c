import copy

import lightning.pytorch as pl
import numpy as np
import pytest
import scipy.sparse
import torch
from scipy.special import expit
from sklearn import metrics as sk
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import hirom_torch as hr
from hirom_torch import training
from hirom_torch.fitting.presets import for_dense, for_sparse
from hirom_torch.heads.objective import Objective
from hirom_torch.heads.sigmoid import Examples, fit_platt
from hirom_torch.hierarchy.counts import count_labels
from hirom_torch.recipe import Recipe
from hirom_torch.scorers.network.sampled import SampledObjective

from .. import oracles, pretend_device

H = hr.Hierarchy.from_edges(oracles.PETS)
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


def pets(rows=200):
    torch.manual_seed(0)
    kinds = torch.randint(4, (rows,))
    target = H.encode([[["beagle"], ["bird"], ["pet"], []][kind] for kind in kinds])
    return nn.functional.one_hot(kinds, 6) + 0.1 * torch.randn(rows, 6), target


@pytest.mark.parametrize(
    "backbone",
    [lambda: hr.Linear(6), lambda: hr.MLP(6, [16], members=3), lambda: nn.Sequential(nn.Linear(6, 9), nn.Tanh())],
)
def test_your_own_loop_learns(backbone, device):
    x, target = (tensor.to(device) for tensor in pets())
    model = hr.HierarchicalClassifier(backbone(), H).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    for _ in range(80):
        optimizer.zero_grad()
        model.loss(x, target).backward()
        optimizer.step()
    assert model.predict(x) == H.names_of(target, most_specific=True) and model.training
    probs = model.eval()(x)
    assert torch.equal(model.decode(probs), target) and model.decode(probs, max_labels=1).sum(1).max() == 1
    torch.testing.assert_close(model(x.reshape(4, 50, 6)), probs.reshape(4, 50, 5))
    assert torch.equal(copy.deepcopy(model).bfloat16().decode(probs), target)


def test_heads_without_eligible_rows_get_no_gradient():
    model = hr.HierarchicalClassifier(hr.Linear(6), H)
    model.loss(torch.randn(3, 6), H.encode([[]] * 3)).backward()
    assert model.head.weight.grad[..., :2].all() and not model.head.weight.grad[..., 2:].any()
    model.zero_grad()
    loss = model.loss(torch.randn(0, 6), H.encode([]))
    loss.backward()
    assert loss == 0 and not model.head.weight.grad.any()


def objective(model, marginal_weight, x, target, brier_weight=16):
    loss = Objective(model.head, model.label_counts[0], marginal_weight, brier_weight)
    return loss(model.head, model.head.member_outputs(model.features(x)), target, model.known(target)).mean()


@pytest.mark.parametrize("marginal_weight", [0, 0.5])
def test_unknown_below_masks_the_children_of_the_last_label(marginal_weight):
    model = hr.HierarchicalClassifier(hr.Linear(6), H, unknown_below=True)
    objective(model, marginal_weight, torch.randn(1, 6), H.encode([["dog"]])).backward()
    assert (model.head.bias.grad.flatten() != 0).tolist() == [True, True, True, True, False]


@pytest.mark.parametrize("marginal_weight", [0, 0.5])
def test_scoring_only_what_the_loss_looks_at_changes_no_gradient(marginal_weight, monkeypatch):
    monkeypatch.setattr("hirom_torch.heads.objective.MARGINAL_LABELS", 2)
    model = hr.HierarchicalClassifier(hr.MLP(6, [8], dropout=0, members=3), H)
    x, target = pets()

    loss = SampledObjective(model.head, model.label_counts[0], marginal_weight, 16)
    sampled = loss.sampled(model.head, model.features(x), model.head.weight.mT.contiguous(), target, None).mean()

    found = [
        [own, *torch.autograd.grad(own, list(model.parameters()))]
        for own in (sampled, objective(model, marginal_weight, x, target))
    ]
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("brier_weight", [0, 16])
def test_the_marginal_loss_is_cross_entropy_and_squared_error(brier_weight):
    model, (x, target) = hr.HierarchicalClassifier(hr.Linear(6), H), pets()
    pair = hr.marginals(model(x), H), target.float()
    expected = nn.functional.binary_cross_entropy(*pair) + brier_weight * nn.functional.mse_loss(*pair)
    torch.testing.assert_close(objective(model, 1, x, target, brier_weight), expected * len(H))
    torch.testing.assert_close(objective(model, 0, x, target, brier_weight), model.loss(x, target))


def test_a_short_fit_under_a_huge_hierarchy_does_not_fill_memory_with_members():
    x = np.random.default_rng(0).normal(size=(50, 3)).astype(np.float32)
    for labels, members in [(100, (10, 5)), (38_000, (2, 2))]:
        target, short = scipy.sparse.eye_array(50, labels, dtype=bool, format="csr"), Recipe(epochs=1)
        assert (for_dense(short, x, target, 32).members, for_sparse(short, 50, 99, labels, 32).members) == members


@pytest.mark.filterwarnings("ignore")
def test_a_data_module_prepares_its_rows_for_the_model_in_use(fitted):
    folder, file = fitted("table")
    data, model = training.DataModule(str(file.with_name("train.csv")), test=str(file)), hr.load(folder)
    trainer = pl.Trainer(accelerator="cpu", **QUIET)
    with pytest.raises(hr.InputError, match="give the DataModule to a Trainer"):
        data.val_dataloader()

    [scores] = trainer.test(hr.Task(model), data, verbose=False)
    assert scores["test_micro_ap"] == pytest.approx(hr.evaluate(model, hr.read_data(file))["micro_ap"], abs=1e-5)


def test_widths_are_checked():
    with pytest.raises(hr.InputError, match="pass width"):
        hr.HierarchicalClassifier(nn.Identity(), H)
    with pytest.raises(hr.InputError, match=r"must return \(rows, 3\); found \(2, 6\)"):
        hr.HierarchicalClassifier(nn.Identity(), H, width=3)(torch.zeros(2, 6))


@pytest.mark.filterwarnings("ignore")
def test_task_trains_and_logs_every_metric(device, tmp_path):
    x, target = pets(101)
    loader, task = (
        DataLoader(TensorDataset(x, target), 16),
        hr.Task(hr.HierarchicalClassifier(hr.MLP(6, [8]), H, miss_cost=3)),
    )
    trainer = pl.Trainer(max_epochs=4, **pretend_device.trainer_options(device), **QUIET)
    trainer.fit(task, loader, loader)
    probs = task.eval()(x).detach()
    pred, marginals = task.decode(probs), hr.marginals(probs, H)
    expected = {
        "hmc_loss": hr.hmc_loss(pred, target, H, 3),
        "false_negative_cost": hr.hmc_loss_parts(pred, target, H, 3).false_negative,
        "risk": hr.risk(pred, marginals, H, 3),
        "micro_ap": sk.average_precision_score(target, marginals, average="micro"),
        "micro_f1": sk.f1_score(target, pred, average="micro"),
        "macro_f1": sk.f1_score(target, pred, average="macro", zero_division=0),
        "precision": sk.precision_score(target, pred, average="micro"),
        "recall": sk.recall_score(target, pred, average="micro"),
    }
    logged = {**trainer.callback_metrics, **trainer.test(task, loader, verbose=False)[0]}
    for name, value in expected.items():
        assert [float(logged[f"{stage}_{name}"]) for stage in ("val", "test")] == pytest.approx(
            [float(value)] * 2, abs=1e-5
        )
    assert torch.equal(torch.cat(trainer.predict(task, loader)), pred)
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    other = hr.Task(hr.HierarchicalClassifier(hr.MLP(6, [8]), hr.Hierarchy(H.names)))
    with pytest.raises(hr.InputError, match="other edges"):
        trainer.test(other, loader, ckpt_path=tmp_path / "a.ckpt", weights_only=True)


def test_average_precision_is_not_a_mean_over_batches(monkeypatch):
    metric = training.MicroAP(hr.Hierarchy(["a", "b"]))
    for scores in ([0.9, 0.8], [0.3, 0.2]):
        metric.update(torch.tensor([scores]), torch.tensor([[1, 0]]))
    assert float(metric.compute()) == pytest.approx(0.8333, abs=1e-4)
    monkeypatch.setattr("hirom_torch.metrics.classes.EXACT_ENTRIES", 500)
    metric.reset()
    scores = torch.rand(2000, 2, generator=torch.Generator().manual_seed(0))
    target = scores + 0.3 * scores.flip(0) > 0.8
    for part in zip(scores.split(100), target.split(100)):
        metric.update(*part)
    assert float(metric.compute()) == pytest.approx(
        sk.average_precision_score(target, scores, average="micro"), abs=1e-4
    )


def test_label_counts():
    for rng, h in oracles.cases(20, dag=True, most=15):
        target = h.close([rng.choice(len(h), 2) for _ in range(30)])
        counts = torch.stack(count_labels(target, h)[:2])
        assert counts.tolist() == [target.sum(0).tolist(), oracles.eligible(target.toarray(), h).sum(0).tolist()]


def test_calibration_undoes_a_distortion_and_shares_it_with_rare_labels():
    rng = np.random.default_rng(0)
    label, truth = np.append(rng.integers(0, 20, 40_000), 20), rng.normal(-1, 2, 40_001)
    offsets = np.append(rng.normal(0, 0.4, 20), [0, 0])
    cells = Examples(
        label, 2 * (truth + 1 - offsets[label]), rng.random(len(label)) < expit(truth), np.ones(len(label))
    )
    slope, shift = fit_platt(cells, np.ones(22, int))
    np.testing.assert_allclose(slope, 0.5, atol=0.03)
    np.testing.assert_allclose(shift, offsets - 1, atol=0.25)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_torch_compile(device):
    if device.type == pretend_device.NAME:
        pytest.skip("the compiler does not know this device")

    model, (x, target) = (
        hr.HierarchicalClassifier(hr.MLP(6, [8]), H).to(device).eval(),
        (t.to(device) for t in pets()),
    )

    def work(x):
        probs = model(x)
        return probs, model.loss(x, target), model.decode(probs, 3), model.decode(probs, 3, max_labels=2)

    torch.testing.assert_close(torch.compile(work, backend="aot_eager")(x), work(x))
    torch.testing.assert_close(torch.compile(model, fullgraph=True)(x), model(x))
    traced = torch.jit.trace(lambda probs: hr.decode(probs, H), torch.zeros(200, 5, device=device))
    assert torch.equal(traced(target.float()), target)


@pytest.mark.parametrize("changes", ["input", "output"])
def test_every_answer_of_a_subclass_comes_from_its_forward(changes):
    class Own(hr.HierarchicalClassifier):
        def forward(self, x):
            return super().forward(-x) if changes == "input" else 1 - super().forward(x)

    torch.manual_seed(0)
    hierarchy = hr.Hierarchy(["a", "b", "c"])
    model = Own(hr.Linear(3), hierarchy)
    model.head.weight.data[0] = 4 * torch.eye(3)
    x = torch.randn(60, 3)
    hr.calibrate(model, [(x, x < 0 if changes == "input" else x > 0)])

    expected = hierarchy.names_of(model.decode(model(x)))
    assert model.familiarity and (model.decode(model(x)) == (x < 0)).float().mean() > 0.8
    assert model.predict(x) == expected == [sorted(answer["labels"]) for answer in hr.answer(model, x)]
