"""Where some rows are mislabelled, a calibrated network must not rule labels out more firmly than they bear."""

import copy

import numpy as np
import pytest
import torch

import hirom_torch as hr

HIERARCHY = hr.Hierarchy.from_paths(f"{top} > {leaf}" for top in "abc" for leaf in range(4))


def calibrated(exclusive, mislabelled):
    """A network that is sure of the leaf that its input shows. Returns it with new rows."""
    rng = np.random.default_rng(1)
    shown = rng.integers(12, size=6_000)
    leaves = np.where(rng.random(len(shown)) < mislabelled, rng.integers(12, size=len(shown)), shown)
    x, target = (HIERARCHY.encode([[HIERARCHY.names[3 + leaf]] for leaf in own]) for own in (shown, leaves))
    x = x * torch.tensor(rng.uniform(0.2, 3, (len(x), 1)), dtype=torch.float32)

    model = hr.HierarchicalClassifier(torch.nn.Identity(), HIERARCHY, len(HIERARCHY), exclusive=exclusive)
    model.head.weight.data[0] = 8 * torch.eye(len(HIERARCHY)) - 4 * (not exclusive) * (1 - torch.eye(len(HIERARCHY)))
    model.head.bias.data.zero_()
    return hr.calibrate(model.eval(), [(x[:3_000], target[:3_000])]), [(x[3_000:], target[3_000:])]


def test_an_exclusive_network_keeps_up_with_the_baseline_and_stays_as_sure_as_it_is_right(tmp_path):
    model, new = calibrated(exclusive=True, mislabelled=0.15)
    model.save(tmp_path)
    scores = hr.evaluate(hr.load(tmp_path, torch.nn.Identity()), new, 1_000, rule="hirom")

    assert scores["hmc_loss"] <= 1.05 * scores["baseline"]["hmc_loss"]
    assert scores["confidence"] == pytest.approx(scores["accuracy"], abs=0.04)
    torch.testing.assert_close(model(new[0][0])[:, :3].sum(1), torch.ones(3_000))

    model.blind_share = 0.0
    assert hr.evaluate(model, new, 1_000, rule="hirom")["hmc_loss"] > 2 * scores["hmc_loss"]


@pytest.mark.parametrize("exclusive", [False, True])
def test_a_network_that_is_never_far_off_keeps_none(exclusive):
    assert calibrated(exclusive, mislabelled=0)[0].blind_share == 0


def test_a_state_dict_and_a_folder_carry_the_blind_share(tmp_path):
    model, other = (hr.HierarchicalClassifier(hr.Linear(3), hr.Hierarchy(["a", "b"])) for _ in range(2))
    plain = copy.deepcopy(model.state_dict())
    model.blind_share = 0.05
    model.save(tmp_path)

    other.load_state_dict(model.state_dict())
    assert other.blind_share == hr.load(tmp_path).blind_share == 0.05
    other.load_state_dict(plain)
    assert other.blind_share == 0
