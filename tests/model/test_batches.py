"""The named batch, and what a user's own loop gets from plain batches."""

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from sklearn import metrics as sk
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MetricCollection

import hirom_torch as hr
from hirom_torch import training
from hirom_torch.hierarchy.counts import count_labels
from hirom_torch.inference import predictor

from .. import samples
from ..model.test_model import QUIET, H, pets

pytestmark = pytest.mark.filterwarnings("ignore:.*(workers|treespec|eval mode|logger|val_dataloader)")


def trained(loader, validation=None):
    torch.manual_seed(0)
    model = hr.HierarchicalClassifier(hr.MLP(6, [8], dropout=0, members=2), H)
    trainer = pl.Trainer(max_epochs=2, accelerator="cpu", **QUIET)
    trainer.fit(hr.Task(model), loader, validation)
    return model.state_dict(), {name: float(value) for name, value in trainer.callback_metrics.items()}


def test_a_third_item_is_a_weight_or_is_refused():
    weights = torch.rand(40)
    named = DataLoader([hr.Batch(*row) for row in zip(*pets(40), weights)], 16)
    third = DataLoader(TensorDataset(*pets(40), weights), 16)
    torch.testing.assert_close(trained(third, third), trained(named, named))

    with pytest.raises(hr.InputError, match="hr.Batch"):
        trained(DataLoader(TensorDataset(*pets(40), torch.arange(40)), 16))


def test_a_weight_counts_like_repeated_rows():
    x, target = pets(6)
    weights = torch.tensor([2, 0, 1, 3, 1, 1])
    repeated = x.repeat_interleave(weights, 0), target.repeat_interleave(weights, 0)

    model = hr.HierarchicalClassifier(hr.MLP(6, [8], members=2), H).eval()
    torch.testing.assert_close(model.loss(x, target, weights=weights), model.loss(*repeated))
    torch.testing.assert_close(model.loss(x, target.to_sparse()), model.loss(x, target))
    assert model.loss(x, target, weights=0 * weights) == 0

    rows = [{"inputs": a, "target": b, "weights": c} for a, b, c in zip(x, target, weights)]
    expected, _ = trained(DataLoader(TensorDataset(*repeated), 8))
    torch.testing.assert_close(trained(DataLoader(rows, 8))[0], expected)

    for bad, message in [(-weights, "not negative"), (weights[:2], "one per row")]:
        with pytest.raises(hr.InputError, match=message):
            model.loss(x, target, weights=bad)


def test_a_member_learns_nothing_from_its_fold():
    x, target = pets(8)
    task = hr.Task(hr.HierarchicalClassifier(hr.MLP(6, [8], members=2), H))
    with pytest.warns(UserWarning, match="trainer"):
        task.training_step(hr.Batch(x, target, fold=torch.zeros(8, dtype=torch.int64)), 0).backward()

    assert [bool(gradient.any()) for gradient in task.model.head.weight.grad] == [False, True]
    with pytest.raises(hr.InputError, match="must name a member"):
        task.model.outputs(x, fold=torch.arange(8))


def overconfident(rows, seed):
    """A model whose logits are three times the true ones, and batches for it."""
    generator = torch.Generator().manual_seed(seed)
    h = hr.Hierarchy(["a", "b", "c"])
    model = hr.HierarchicalClassifier(hr.Linear(3), h)
    model.head.weight.data = 3 * torch.eye(3)[None]

    x = torch.randn(rows, 3, generator=generator) - 1
    return model, x, torch.rand(rows, 3, generator=generator) < x.sigmoid()


@pytest.mark.parametrize("most_entries", [1 << 26, 9_000])
def test_calibrate_from_a_generator(most_entries, monkeypatch):
    monkeypatch.setattr("hirom_torch.fitting.calibration.MOST_ENTRIES", most_entries)
    model, x, target = overconfident(6_000, 0)
    hr.calibrate(model, zip(x.split(500), target.split(500)), miss_cost="best_f1")

    assert model.slope.tolist() == pytest.approx([1 / 3] * 3, abs=0.04) and model.training
    assert model.miss_costs["balanced"] == pytest.approx(hr.balanced_miss_cost(target))
    best = max(sk.f1_score(target, model.decode(model(x), cost), average="micro") for cost in (1, 1.5, 2, 3, 5))
    assert sk.f1_score(target, model.decode(model(x)), average="micro") > best - 0.005

    with pytest.raises(hr.InputError, match="saw these"):
        hr.diagnose(model, zip(x.split(70), target.split(70)), miss_rate=0.1)
    with pytest.raises(hr.InputError, match="no rows"):
        hr.calibrate(model, iter([]))


@pytest.mark.parametrize("kept_cells", [1 << 26, 10])
def test_batches_score_like_rows(kept_cells, monkeypatch):
    monkeypatch.setattr("hirom_torch.evaluation.scoring.KEPT_ENTRIES", kept_cells)
    model, x, target = overconfident(300, 0)
    hr.calibrate(model, [overconfident(100, 1)[1:]])

    rows = hr.make_rows(x.numpy(), model.hierarchy.names_of(target))
    expected = hr.evaluate(model, rows)
    found = hr.evaluate(model, DataLoader(TensorDataset(x, target), 32, shuffle=True))
    for scores in (found, expected):
        scores |= {f"blind {name}": value for name, value in scores.pop("baseline").items()}
    for name in ("by_level", "blind by_level"):
        assert found.pop(name) == expected.pop(name)
    assert found.pop("ignored_in_micro_ap") == expected.pop("ignored_in_micro_ap")
    assert found == pytest.approx(expected, abs=1e-6)

    by_rows = hr.diagnose(model, rows, examples=["7"])
    by_batches = hr.diagnose(model, zip(x.split(64), target.split(64)), examples=["7"])
    np.testing.assert_allclose(by_batches.rules["hmc_loss"], by_rows.rules["hmc_loss"], atol=1e-6)
    assert by_batches.examples["7"]["outcome"].equals(by_rows.examples["7"]["outcome"])


@pytest.mark.parametrize("backbone", [None, "mlp"])
def test_unknown_labels_count_in_no_rate_or_score(backbone):
    """Half the dogs stop at `dog`. Of those that say more, every one is a beagle."""
    h = hr.Hierarchy.from_paths(["dog > beagle", "cat"])
    labels = ["dog", "dog > beagle", "cat", "cat"] * 50
    x = np.array([[1.0], [1.0], [0.0], [0.0]] * 50)
    model = hr.fit(x, labels, hierarchy=h, unknown_below=True, val=(x, labels), backbone=backbone, epochs=10, members=1)

    counts = count_labels(h.close([[h.index(label)] for label in labels]), h, unknown_below=True)
    assert torch.stack(counts).tolist() == [[100, 100, 50], [200, 200, 50], [200, 200, 150]]
    assert model.label_counts[:, 2].tolist() == [50, 50]
    assert model.miss_costs["balanced"] == pytest.approx(300 / 250)
    assert model.settings["validation"]["micro_ap"] == 1
    assert model.predict([[1.0]]) == [["dog > beagle"]]

    scores = hr.evaluate(model, hr.make_rows(x, labels))
    assert (scores["micro_f1"], scores["micro_ap"], scores["hmc_loss"], scores["exact_match"]) == (1, 1, 0, 1)


def test_metrics_in_a_collection_keep_their_own_values():
    target = H.encode([["dog"], ["bird"]])
    pred = H.encode([["pet"], ["beagle"]])
    collection = MetricCollection({str(cost): training.HMCLoss(H, cost) for cost in (1, 9)})
    collection.update(target, target)
    collection.update(pred, target)

    expected = {str(cost): float(hr.hmc_loss(pred, target, H, cost)) / 2 for cost in (1, 9)}
    assert {name: float(value) for name, value in collection.compute().items()} == pytest.approx(expected)


def test_the_head_runs_in_float32_under_autocast(device):
    model = hr.HierarchicalClassifier(hr.Linear(6), H).to(device)
    x, target = (tensor.to(device) for tensor in pets())
    expected = model(x), model.loss(x, target)
    with torch.autocast(device.type, torch.bfloat16):
        found = model(x), model.loss(x, target)
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


def test_a_backbones_own_members_attribute_means_nothing():
    backbone = torch.nn.Linear(6, 4)
    backbone.members = ["Ada", "Grace"]
    assert hr.HierarchicalClassifier(backbone, H)(torch.ones(2, 6)).shape == (2, 5)


def test_evaluate_scores_what_a_subclass_predicts():
    class Echo(hr.HierarchicalClassifier):
        def forward(self, x):
            return x

    _, target = pets(20)
    assert hr.evaluate(Echo(hr.Linear(5), H), [(target.float(), target)])["exact_match"] == 1


def test_a_batch_of_long_texts_has_fewer_rows_and_the_same_answers(monkeypatch):
    rows = samples.texts(60)
    model = hr.fit(rows)
    texts = [f"{text} " * (1 + 40 * (row % 3)) for row, text in enumerate(rows["text"])]
    expected = model.predict(texts)

    monkeypatch.setattr(predictor, "BATCH_CHARACTERS", 1_000)
    batches = [part for part, _ in predictor.Predictor(model).input_batches(np.array(texts, object))]

    assert all(len(batch) == 1 or sum(map(len, batch)) <= 1_000 for batch in batches)
    assert [text for batch in batches for text in batch] == texts and model.predict(texts) == expected
