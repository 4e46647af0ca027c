"""Conditioning parents: everything follows the one rule that a model's hierarchy carries."""

import copy
import pickle

import numpy as np
import pytest
import torch

import hirom_torch as hr
from hirom_torch.hierarchy.counts import count_labels

from .. import oracles
from ..inference.test_export import run_exported
from ..samples import hirom

PETS = hr.Hierarchy.from_edges(oracles.PETS)


def cases(count=40):
    for rng, h in oracles.cases(count, dag=True):
        h = oracles.randomly_conditioned(rng, h)
        q = rng.random(len(h)) ** 0.4
        yield rng, h, q, oracles.conditioned_marginals(q, h)


def risks(sets, marginals, h, miss_cost):
    return np.where(sets, 1 - marginals, miss_cost * marginals) @ oracles.costs(h)


def test_marginals_match_enumeration(device):
    for _, h, q, expected in cases():
        np.testing.assert_allclose(hr.marginals(torch.tensor(q, device=device), h).cpu(), expected, atol=1e-12)


def test_true_conditional_rates_give_back_the_true_marginals():
    """For any joint distribution, however its parents go together. The product over all ancestors fails this."""
    product_errors = []
    for rng, plain in oracles.cases(40, dag=True):
        sets = oracles.closed_sets(plain)
        rows = torch.tensor(sets[rng.choice(len(sets), 300, p=rng.dirichlet(np.full(len(sets), 0.3)))])
        truth = rows.double().mean(0)

        errors = []
        for h in (plain.conditioned_on(rows), plain):
            counts = count_labels(h.close([row.nonzero()[:, 0].tolist() for row in rows]), h)
            rates = counts.positives.double() / counts.eligible.clamp(min=1)
            errors.append(float((hr.marginals(rates, h) - truth).abs().max()))

        assert errors[0] < 1e-12
        product_errors.append(errors[1])

    assert max(product_errors) > 0.05


@pytest.mark.parametrize("options", [{}, {"rule": "cssa"}, {"max_labels": 3}, {"costs": {}}])
def test_least_risk_rules_match_enumeration(options, backend):
    for rng, h, q, marginals in cases():
        miss_cost = float(rng.choice([0.5, 2, 9]))
        pred = hr.decode(torch.tensor(q, device=backend), h, miss_cost, **options).cpu().numpy()

        sets = oracles.closed_sets(h)
        sets = sets[sets.sum(1) <= options.get("max_labels", len(h))]
        found = risks(sets, marginals, h, miss_cost)
        assert oracles.value_of(pred, sets, found) == pytest.approx(found.min())


def test_single_path_rules_match_enumeration():
    for _, h, q, marginals in cases():
        leaves = h.leaves.nonzero()[:, 0].numpy()
        paths = h.encode([[h.names[leaf]] for leaf in leaves]).numpy()
        leaf, path = (hr.decode(torch.tensor(q), h, 3, rule=rule).numpy() for rule in ("leaf", "path"))

        assert oracles.value_of(leaf, paths, marginals[leaves]) == pytest.approx(marginals[leaves].max())
        found = risks(paths, marginals, h, 3)
        assert oracles.value_of(path, paths, found) == pytest.approx(found.min())


def test_expected_f1_matches_enumeration():
    for _, h, q, _ in cases():
        truths, chance = oracles.chain_distribution(q, h)
        sets = oracles.closed_sets(h)
        worth = [oracles.capped(2 * chance / (truths.sum(1) + max(size, 1)) @ truths, h) for size in range(len(h) + 1)]
        values = np.array([worth[row.sum()] @ row if row.any() else chance[0] for row in sets])

        pred = hr.decode(torch.tensor(q), h, rule="f1").numpy()
        assert oracles.value_of(pred, sets, values) == pytest.approx(values.max())


def test_a_label_learns_from_the_rows_that_have_its_conditioning_parent():
    target = PETS.encode([["pet"], ["animal"], ["animal"], ["dog"]])
    h = PETS.conditioned_on(target)
    logits = torch.zeros(4, 5, requires_grad=True)
    hr.masked_loss(logits, target, h).backward()

    assert h.conditioning == {"dog": "pet"}
    assert (logits.grad[:, h.index("dog")] != 0).tolist() == [True, False, False, True]
    with pytest.raises(hr.InputError, match="without its parents"):
        hr.masked_loss(logits[0], torch.tensor([0, 1, 0, 1, 0]), h)


def test_the_rule_travels_with_the_hierarchy_and_is_part_of_its_identity():
    h = PETS.conditioned_on(PETS.encode([["dog"], ["animal"]]))
    probs = torch.tensor([0.9, 0.5, 0.3, 0.8, 0.5])
    copies = [hr.Hierarchy(**h.to_dict()), pickle.loads(pickle.dumps(h)), copy.deepcopy(h), h.subset(h.names)]

    assert h != PETS and h.has_same_labels(PETS) and repr(h) != repr(PETS)
    assert all(one == h and hash(one) == hash(h) for one in copies)
    assert [float(hr.marginals(probs, one)[3]) for one in [PETS, h.conditioned_on(None)]] == pytest.approx([0.36] * 2)
    assert [float(hr.marginals(probs, one)[3]) for one in [h, *copies]] == pytest.approx([0.4] * 5)
    with pytest.raises(hr.InputError, match="'dog' one of its parents"):
        hr.Hierarchy(PETS.names, PETS.edges, conditioning={"dog": "bird"})


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("rule, dogs", [("conditioning_parent", 0.5), ("product", 0.25)])
def test_fit_expects_the_right_number_where_parents_go_together(rule, dogs, tmp_path):
    (tmp_path / "h.csv").write_text("\n".join(map(",".join, [("parent", "child"), *oracles.PETS])))
    (tmp_path / "a.csv").write_text("x,labels\n" + "0,dog\n0,\n1,dog\n1,\n" * 100)
    given = ["--data.train", tmp_path / "a.csv", "--data.hierarchy", tmp_path / "h.csv", "--out", tmp_path / "m"]
    options = ["--model.marginals", rule, "--model.backbone", "linear", "--model.calibrate", False]
    hirom("fit", *given, *options, "--model.epochs", 3)

    model = hr.load(tmp_path / "m")
    probs = model.predict_probs([[0], [1]])
    marginals = hr.marginals(probs, model.hierarchy)
    assert marginals[:, 3].tolist() == pytest.approx([dogs] * 2, abs=0.06)
    assert torch.equal(marginals, model.marginals(probs))
    assert torch.equal(hr.decode(probs, model.hierarchy, 2), model.decode(probs, 2))

    (tmp_path / "b.csv").write_text("x,labels\n" + "0,dog\n1,\n" * 20)
    diagnosis = hr.diagnose(model, hr.read_data(tmp_path / "b.csv"), examples=["1"])
    assert diagnosis.examples["1"].set_index("label")["marginal"]["dog"] == pytest.approx(float(marginals[0, 3]))


@pytest.mark.parametrize("suffix", ["onnx", "pt2"])
def test_the_export_follows_the_rule(suffix, tmp_path):
    rng = np.random.default_rng(1)
    h = oracles.randomly_conditioned(rng, oracles.random_hierarchy(rng, 10, dag=True))
    model = hr.HierarchicalClassifier(torch.nn.Linear(4, 8), h)
    x = 30 * torch.randn(5, 4)

    hr.export(model, tmp_path / f"model.{suffix}", miss_cost=4, example=x)
    probs, marginals, labels = run_exported(tmp_path / f"model.{suffix}", [x])
    expected = np.array([oracles.conditioned_marginals(q.astype(float), h) for q in probs])
    np.testing.assert_allclose(marginals, expected, atol=1e-5)
    assert (labels == (expected > 0.2)).all()
