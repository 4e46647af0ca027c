"""Indices, maps and sequences as targets of a model, its scores and its calibration."""

import copy
import pickle

import pytest
import torch
from torch import nn

import hirom_torch as hr
from hirom_torch.metrics import classes as metrics

from .. import oracles

H = hr.Hierarchy.from_paths(["a > x", "a > y", "b > z", "c"])
SETS = torch.from_numpy(oracles.lineages(H))
SHAPES = [(40,), (len(H),), (8, 7), (8, len(H)), (3, 4, len(H))]  # some are as wide as the labels are many


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def labelled(shape, ignores=True):
    """Features that tell the label a little, their indices, and which of those count."""
    indices = torch.randint(len(H), shape)
    counts = torch.rand(shape) < (0.8 if ignores else 1)
    return SETS[indices] + torch.randn(*shape, len(H)), indices.where(counts, -100), counts


def model_of(**options):
    model = hr.HierarchicalClassifier(nn.Identity(), H, len(H), **options)
    model.head.weight.data = torch.eye(len(H))[None]
    return model


def numbers_in(scores):
    return {name: value for name, value in scores.items() if isinstance(value, int | float)}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("options", [{}, {"exclusive": True, "unknown_below": True}])
def test_calibrate_and_evaluate_take_each_position_for_a_row(shape, options, monkeypatch):
    monkeypatch.setattr("hirom_torch.batch.ENTRIES_OF_POSITIONS", 25 * len(H))
    (x, indices, counts), (x2, indices2, _) = labelled(shape), labelled(shape, ignores=False)
    weights = torch.rand(len(x)) + 0.5
    of_rows = weights.reshape(-1, *[1] * (len(shape) - 1)).expand(shape)

    rows = [(x[counts], SETS[indices[counts]], of_rows[counts]), (x2.flatten(0, -2), SETS[indices2.flatten()])]
    expected = hr.calibrate(model_of(**options), rows)
    scores = numbers_in(hr.evaluate(expected, rows))

    for second in (indices2, SETS[indices2], SETS[indices2].long()):
        batches = [(x, indices, weights), (x2, second), (x, torch.full_like(indices, -100))]
        found = hr.calibrate(model_of(**options), batches)
        torch.testing.assert_close(found.state_dict(), expected.state_dict(), atol=1e-3, rtol=1e-3)
        assert numbers_in(hr.evaluate(expected, batches)) == pytest.approx(scores, abs=1e-5)


def test_a_mask_of_a_map_counts_in_its_scores():
    x, indices, _ = labelled((3, 4, 5), ignores=False)
    known = torch.rand(x.shape) < 0.8
    flat = hr.Batch(x.flatten(0, -2), SETS[indices.flatten()], known=known.flatten(0, -2))
    found, expected = (hr.evaluate(model_of(), [batch]) for batch in (hr.Batch(x, indices, known=known), flat))
    assert numbers_in(found) == pytest.approx(numbers_in(expected))


@pytest.mark.parametrize("shape", SHAPES)
def test_every_score_takes_indices(shape, device):
    x, indices, counts = labelled(shape)
    probs = x.sigmoid()
    pred, marginals, sets = hr.decode(probs, H), hr.marginals(probs, H), SETS[indices[counts]]

    of_sets = [
        hr.hmc_loss,
        hr.h_loss,
        hr.hierarchical_f1,
        hr.hierarchical_precision,
        hr.hierarchical_recall,
        hr.macro_f1,
    ]
    for scores, values in [(of_sets, pred), ([hr.micro_average_precision, hr.calibration_error, hr.fmax], marginals)]:
        for score in scores:
            found = score(values.to(device), indices.to(device), H)
            assert float(found) == pytest.approx(float(score(values[counts], sets, H))), score

    weights = torch.rand(shape)
    of_sets = [metrics.HMCLoss, metrics.HLoss, metrics.HierarchicalF1, metrics.MacroF1]
    for kind, values in [*((kind, pred) for kind in of_sets), (metrics.MicroAP, marginals)]:
        found = kind(H).to(device)(values.to(device), indices.to(device), weights.to(device))
        assert float(found) == pytest.approx(float(kind(H)(values[counts], sets, weights[counts])), abs=1e-6), kind

    assert hr.balanced_miss_cost(indices, H) == hr.balanced_miss_cost(sets)
    by_row = hr.hmc_loss(pred, indices, H, reduction="none")
    assert by_row.shape == shape and not by_row[~counts].any()


def test_bad_indices_are_refused_everywhere():
    model, x = model_of(), torch.randn(2, 3, len(H))
    void = torch.full((2, 3), 255, dtype=torch.uint8)
    for use in [
        lambda target: model(x, target),
        lambda target: hr.evaluate(model, [(x, target)]),
        lambda target: hr.calibrate(model, [(x, target)]),
        lambda target: hr.hmc_loss(x > 0, target, H),
    ]:
        with pytest.raises(hr.InputError, match=r"from 0 to 5, or -100 to be ignored; found 255 at \[0, 0\]"):
            use(void)
        with pytest.raises(hr.InputError, match=r"indices of shape \(2, 3\); found torch.int64 of shape \(2, 4\)"):
            use(torch.zeros(2, 4, dtype=torch.int64))

    with pytest.raises(hr.InputError, match="needs the hierarchy"):
        hr.hierarchical_f1(x > 0, void * 0)
    with pytest.raises(hr.InputError, match="without a hierarchy"):
        hr.balanced_miss_cost(torch.arange(4))
    for use in (lambda: model.predict(x), lambda: hr.evaluate(model, [(x, SETS[:2])])):
        with pytest.raises(hr.InputError, match="at each position"):
            use()


class LastChannels(nn.Conv2d):
    def forward(self, x):
        return super().forward(x).movedim(1, -1).contiguous()


@pytest.mark.parametrize("side", [8, 5])
@pytest.mark.parametrize("width", [None, 8])
def test_channels_first_are_refused_with_the_way_to_do_it(side, width):
    x = torch.randn(2, 3, side, side)
    model = hr.HierarchicalClassifier(nn.Sequential(nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8), nn.ReLU()), H, width)
    for _ in range(2):
        with pytest.raises(hr.InputError, match=r"HierarchicalLoss\(hierarchy, dim=1\)"):
            model(x)

    assert hr.HierarchicalClassifier(LastChannels(3, 8, 1), H, width)(x).shape == (2, side, side, len(H))
    assert hr.HierarchicalClassifier(nn.Linear(side, 8), H)(torch.randn(2, 8, side)).shape == (2, 8, len(H))


def test_forward_runs_its_layer_once_and_its_output_is_a_plain_dictionary_to_all(monkeypatch):
    model = model_of(exclusive=True, unknown_below=True)
    x, indices, _ = labelled((4, 5))
    expected = model(x)

    calls = []
    layer = model.head.member_outputs
    monkeypatch.setattr(model.head, "member_outputs", lambda features: calls.append(1) or layer(features))
    monkeypatch.setattr(model.head, "forward", None)

    readings = [dict, copy.copy, lambda own: {**own}, lambda own: own | {}, lambda own: dict(own.items())]
    readings += [lambda own: {"probs": own.get("probs")}, lambda own: {"probs": own.pop("probs")}]
    readings += [lambda own: type(own)(own), lambda own: pickle.loads(pickle.dumps(own))]
    for read in readings:
        found = model(x, indices)
        assert isinstance(found, dict) and list(found) == ["loss", "probs"]
        torch.testing.assert_close(read(found)["probs"], expected)
    assert len(calls) == len(readings)

    # They are those of the weights before the step, and have their gradient.
    found = model(x, indices)
    model.head.weight.data += 1
    torch.testing.assert_close(found["probs"], expected)
    assert torch.autograd.grad(found["probs"][..., 0].sum(), model.head.weight)[0].any()
