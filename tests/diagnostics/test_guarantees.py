"""What `diagnose` promises holds on new rows for the model as saved, and its scores are those of `evaluate`."""

import numpy as np
import pandas as pd
import pytest
import torch

import hirom_torch as hr
from hirom_torch.decoding.acceptance import Answers, choose_acceptance

from ..samples import hirom, made_up_words

pytestmark = pytest.mark.filterwarnings("ignore")

LEAVES = [f"{top} > {top}{number}" for top in "abc" for number in range(3)]
H = hr.Hierarchy.from_paths(LEAVES)
COSTS = {
    "plain": {},
    "by label": {"miss_cost": dict.fromkeys(LEAVES[:2], 3.0)},
    "confusions": {"confusion_costs": {(LEAVES[0], LEAVES[1]): 0.3, ("a", "b"): 0.5}},
    "both": {"miss_cost": {LEAVES[5]: 40.0}, "confusion_costs": {(LEAVES[0], LEAVES[1]): 0.3}},
}


def model_with(**attributes):
    """Its input is each leaf's true probability; in a batch, the logarithm."""
    model = hr.from_scores(H, LEAVES, "softmax")
    for name, value in attributes.items():
        setattr(model, name, value)
    return model


def drawn(rows, seed, spread=0.1):
    rng = np.random.default_rng(seed)
    scores = rng.dirichlet(np.full(len(LEAVES), spread), rows)
    leaves = (scores.cumsum(1) < rng.random((rows, 1))).sum(1).clip(max=len(LEAVES) - 1)
    return torch.tensor(scores).clamp(min=1e-9).log().float(), H.encode([[LEAVES[leaf]] for leaf in leaves])


def lost_by(model, x, target):
    return ((target & ~model.decode(model(x))).sum(1) / target.sum(1)).numpy()


def adopt(model, diagnosis):
    model.miss_cost, model.rule = diagnosis.miss_cost, diagnosis.rule


def write(path, x, target):
    labels = [own[0] for own in H.names_of(target, most_specific=True)]
    pd.DataFrame(x.exp().numpy(), columns=LEAVES).assign(labels=labels).to_csv(path, index=False)
    return path


@pytest.mark.parametrize("costs", COSTS)
def test_a_miss_rate_holds_for_the_saved_model_and_is_not_loose(costs, tmp_path):
    model_with(**COSTS[costs]).save(tmp_path / "m")
    held = write(tmp_path / "held.csv", *drawn(3_000, 0))
    hirom(
        "diagnose", tmp_path / "m", held, "--miss_rate", 0.08, "--miss_costs", 1, "--save", "--out", tmp_path / "r.html"
    )

    saved = hr.load(tmp_path / "m")
    assert saved.label_miss_costs == COSTS[costs].get("miss_cost", {})
    assert saved.settings["goal"] == {"miss_rate": 0.08}
    assert 0.078 < lost_by(saved, *drawn(3_000, 0)).mean() <= 0.08
    assert lost_by(saved, *drawn(20_000, 1)).mean() == pytest.approx(0.08, abs=0.012)


def test_a_miss_rate_that_the_labels_own_costs_forbid_is_refused():
    model = model_with(miss_cost=dict.fromkeys(LEAVES[:8], 3.0))
    with pytest.raises(hr.InputError, match="keep a miss cost of their own"):
        hr.diagnose(model, [drawn(1_000, 0)], miss_rate=0.05)


@pytest.mark.parametrize("costs", ["plain", "by label"])
@pytest.mark.parametrize("heavy", ["sure", "unsure"])
def test_a_miss_rate_holds_with_and_without_the_weights(costs, heavy):
    def weights_of(x):
        return 1 + 9.0 * ((x.amax(1).exp() < 0.6) == (heavy == "unsure"))

    model = model_with(**COSTS[costs])
    x, target = drawn(4_000, 0)
    adopt(model, hr.diagnose(model, [(x, target, weights_of(x))], miss_rate=0.1, miss_costs=[1]))

    x, target = drawn(20_000, 1)
    lost = lost_by(model, x, target)
    assert max(lost.mean(), np.average(lost, weights=weights_of(x))) == pytest.approx(0.1, abs=0.012)


@pytest.mark.parametrize("hidden", ["coarse", "cells"])
def test_rows_with_hidden_labels_do_not_loosen_a_guarantee(hidden):
    x, target = drawn(6_000, 0)
    known = torch.ones_like(target)
    known[2_000:, H.leaves] = False
    batch = hr.Batch(x, target & known, known=known if hidden == "cells" else None)
    model = model_with(unknown_below=hidden == "coarse")
    new_x, new_target = drawn(20_000, 1)

    acceptance = hr.diagnose(model, [batch], precision=0.8, miss_costs=[1]).acceptance
    assert acceptance == hr.diagnose(model, [(x[:2_000], target[:2_000])], precision=0.8, miss_costs=[1]).acceptance
    assert acceptance.threshold

    adopt(model, hr.diagnose(model, [batch], miss_rate=0.1, miss_costs=[1]))
    assert lost_by(model, new_x, new_target).mean() == pytest.approx(0.1, abs=0.015)

    only_hidden = hr.Batch(*(None if part is None else part[2_000:] for part in batch))
    assert hr.diagnose(model, [only_hidden], miss_costs=[1]).acceptance.threshold is None
    for goal in ({"precision": 0.8}, {"miss_rate": 0.1}):
        with pytest.raises(hr.InputError, match="whose labels are all known"):
            hr.diagnose(model, [only_hidden], **goal)


@pytest.mark.parametrize(
    "rule, costs", [("complete", "plain"), ("leaf", "plain"), ("f1", "plain"), ("one_path", "both"), ("hirom", "both")]
)
def test_a_precision_holds_under_the_models_own_rule_and_costs(rule, costs, tmp_path):
    model_with(rule=rule, **COSTS[costs]).save(tmp_path / "m")
    held = write(tmp_path / "held.csv", *drawn(1_500, 0))
    hirom(
        "diagnose", tmp_path / "m", held, "--precision", 0.85, "--miss_costs", 1, "--save", "--out", tmp_path / "r.html"
    )

    saved = hr.load(tmp_path / "m")
    x, target = drawn(5_000, 1)
    records = hr.answer(saved, x.exp().numpy())
    is_right = [
        record["labels"] == truth for record, truth in zip(records, H.names_of(target, True)) if record["accepted"]
    ]
    assert saved.rule == rule and len(is_right) > 500 and np.mean(is_right) >= 0.85


def test_a_precision_holds_by_weight_where_the_heavy_rows_are_overrated():
    rng = np.random.default_rng(0)
    failures, shares = 0, []
    for _ in range(200):
        sure, is_heavy = rng.uniform(0.5, 1, 3_000), rng.random(3_000) < 0.1
        is_right = torch.from_numpy(rng.random(3_000) < np.where(is_heavy, sure**2, sure))
        answers = Answers(torch.from_numpy(sure), torch.zeros(3_000, 1).long(), torch.zeros(3_000, 1))
        found = choose_acceptance(answers, is_right, is_right[:, None], 0.8, 0.9, 1.0, "hirom", 1 + 8.0 * is_heavy)

        accepted = np.linspace(found.threshold or 1, 1, 100)
        failures += (accepted + accepted**2).mean() / 2 < 0.8  # half of the weight is on each kind
        shares.append(found.share)

    assert failures <= 25 and np.mean(shares) > 0.3


@pytest.mark.parametrize("costs", COSTS)
@pytest.mark.parametrize("rule", ["one_path", "complete"])
def test_evaluate_diagnose_and_compare_give_the_same_scores(costs, rule):
    x, target = drawn(400, 0, spread=0.3)
    rng = torch.Generator().manual_seed(0)
    known = (torch.rand(target.shape, generator=rng) < 0.95) | ~H.leaves
    model = model_with(rule=rule, **COSTS[costs])
    hr.calibrate(model, [drawn(400, 1, spread=0.3)])
    batches = [hr.Batch(x, target & known, torch.rand(400, generator=rng) ** 2, known=known)]

    diagnosis = hr.diagnose(model, batches, miss_costs=[5])
    assert diagnosis.rule == rule
    adopt(model, diagnosis)
    scores, compared = hr.evaluate(model, batches), hr.compare(model, model, batches)["old"]
    table = diagnosis.rules[diagnosis.rules["miss_cost"] == diagnosis.miss_cost].set_index("rule")

    for name in ("hmc_loss", "precision", "recall", "micro_f1", "labels_per_row"):
        assert table.at[rule, name] == pytest.approx(scores[name], rel=1e-5), name
        assert table.at["blind", name] == pytest.approx(scores["baseline"][name], rel=1e-5), name
    assert table.at[rule, "written_f1"] == pytest.approx(scores["written_f1"])
    assert diagnosis.coverage["precision"].iloc[-1] == pytest.approx(scores["exact_match"])
    assert compared.to_dict() == pytest.approx({name: scores[name] for name in compared.index}, rel=1e-5)


@pytest.mark.parametrize("costs", COSTS)
def test_a_number_of_labels_holds_under_any_costs(costs):
    model = model_with(**COSTS[costs])
    x, target = drawn(500, 0, spread=0.3)
    adopt(model, hr.diagnose(model, [(x, target)], mean_labels=3, miss_costs=[1]))
    assert float(model.decode(model(x)).sum(1).float().mean()) == pytest.approx(3, abs=0.02)


def tagged(rows, seed):
    """One of a row's three labels leaves no trace in its words, so no scorer can propose it."""
    words = np.array(made_up_words(np.random.default_rng(0), 400))
    leaves = np.random.default_rng(seed).integers(0, 400, (rows, 3))
    labels = ["|".join(f"m{leaf % 60} > l{leaf}" for leaf in own) for own in leaves]
    return pd.DataFrame({"text": [" ".join(words[own[:2]]) for own in leaves], "labels": labels})


@pytest.mark.slow
def test_goals_reach_past_a_rows_candidates():
    model = hr.fit(tagged(1_500, 1), backbone="tree", encoder="none")
    held = tagged(300, 2)
    target = model.hierarchy.encode([own.split("|") for own in held["labels"]])
    probs = model.predict_probs(held)

    pred = model.decode(probs, hr.diagnose(model, hr.make_rows(held), miss_rate=0.02, miss_costs=[1]).miss_cost)
    assert 0.015 < float(((target & ~pred).sum(1) / target.sum(1)).mean()) <= 0.02
    pred = model.decode(probs, hr.diagnose(model, hr.make_rows(held), mean_labels=300, miss_costs=[1]).miss_cost)
    assert float(pred.sum(1).float().mean()) == pytest.approx(300, abs=10)
