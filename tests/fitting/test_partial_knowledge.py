"""Unknown cells, row weights, and costs that a model keeps."""

import lightning
import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader

import hirom_torch as hr

from .. import samples
from ..own_code import HIERARCHY, Network, points
from ..samples import hirom

WAYS = [{"scorers": ["forest"]}, {"scorers": ["network"], "epochs": 30}, {"backbone": "linear", "epochs": 100}]


def test_an_unknown_cell_changes_neither_the_loss_nor_a_score(device):
    model = hr.HierarchicalClassifier(Network(), HIERARCHY).to(device)
    x, target = points(40, 0)
    cat = HIERARCHY.index("animal > cat")
    known = torch.ones_like(target).index_fill(1, torch.tensor(cat), False)
    other = target & known

    assert model.loss(x, target, known=known) == model.loss(x, other, known=known) != model.loss(x, target)
    one, two = (hr.evaluate(model, [hr.Batch(x, own, known=known)], 2.0) for own in (target, other))
    assert (one["hmc_loss"], one["micro_ap"]) == (two["hmc_loss"], two["micro_ap"])


def test_a_weight_counts_as_so_many_copies_in_every_score(device):
    model = hr.HierarchicalClassifier(Network(), HIERARCHY, miss_cost=2).to(device)
    x, target = points(30, 0)
    weights = torch.arange(30) % 3
    copies = x.repeat_interleave(weights, 0), target.repeat_interleave(weights, 0)
    batches = [(x, target, weights.float()), {"x": x, "y": target, "sample_weight": weights}, copies]

    scores = [hr.evaluate(model, [batch]) for batch in batches]
    for name in ("hmc_loss", "micro_ap", "micro_f1", "exact_match", "precision_at_1"):
        assert [found[name] for found in scores] == pytest.approx([scores[-1][name]] * 3, abs=1e-5)

    trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    logged = [trainer.validate(hr.Task(model.cpu()), DataLoader([one], None), verbose=False)[0] for one in batches]
    assert logged[0] == pytest.approx(logged[2], abs=1e-5) == logged[1]


@pytest.mark.parametrize("way", WAYS)
def test_heavy_rows_win_in_a_fit(way):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(400, 2))
    is_right = rng.random(400) < 0.35
    labels = np.where((x[:, 0] > 0) == is_right, "a", "b")

    model = hr.fit(x, labels, weights=np.where(is_right, 10, 1), **way)
    assert [row[0][0] for row in model.rank([[1.5, 0], [-1.5, 0]], 1)] == ["a", "b"]


@pytest.mark.parametrize("way", WAYS)
def test_cells_that_nobody_checked_are_no_negatives(way):
    rng = np.random.default_rng(0)
    hierarchy = hr.Hierarchy(["a", "b"])
    x = rng.normal(size=(400, 2))
    known = np.column_stack([rng.random(400) < 0.3, np.ones(400, bool)])
    labels = hierarchy.names_of((x > 0) & known)

    model = hr.fit(x, labels, hierarchy=hierarchy, known=known, **way)
    assert model.predict_probs([[1.5, 1], [1.5, -1]])[:, 0].min() > 0.7


def test_a_model_keeps_its_label_costs_for_the_commands_and_the_export(tmp_path):
    samples.table().to_csv(tmp_path / "rows.csv", index=False)
    pd.DataFrame({"label": ["Tea"], "miss_cost": [1e9], "cost": [0.5]}).to_csv(tmp_path / "costs.csv", index=False)
    options = ["--model.label_costs", tmp_path / "costs.csv", "--model.backbone", "linear", "--model.epochs", 3]
    hirom("fit", "--data.train", tmp_path / "rows.csv", *options, "--out", tmp_path / "model")

    model = hr.load(tmp_path / "model")
    new = samples.table(20, seed=1)
    assert model.costs[model.hierarchy.index("Tea")] == 0.5
    assert all("Tea" in record["labels"] for record in hr.answer(model, new))
    assert hr.fit(samples.table(), init_from=model).label_miss_costs == {"Tea": 1e9}

    hr.export(model, tmp_path / "model.onnx")
    session = pytest.importorskip("onnxruntime").InferenceSession(tmp_path / "model.onnx")
    outputs = session.run(None, {"x": model.prepare(new).numpy()})
    [pred] = [output for output in outputs if output.dtype == bool]
    assert (pred == model.decode(model.predict_probs(new)).numpy()).all()
