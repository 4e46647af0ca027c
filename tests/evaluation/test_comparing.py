"""Two models on the same rows, and how often the intervals hold the truth."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
import torch

import hirom_torch as hr
from hirom_torch.evaluation.intervals import paired_intervals

from .. import samples, shop
from ..samples import hirom

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compare")
    for seed in (0, 1):
        hr.fit(shop.offers(60, seed), hierarchy=hr.Hierarchy.from_paths(shop.LEAVES), out=folder / f"old_{seed}")
        hr.fit(shop.offers(600, seed), hierarchy=hr.Hierarchy.from_paths(shop.LEAVES), out=folder / f"new_{seed}")
    shop.offers(400, 9).to_csv(folder / "test.csv", index=False)
    return folder


def test_both_are_scored_as_evaluate_scores_them_at_the_old_miss_cost(folder):
    old, new = (hr.load(folder / name) for name in ("new_0", "new_1"))
    old.miss_cost = 7
    rows = hr.read_data(folder / "test.csv")
    rows.weights = np.random.default_rng(0).exponential(1, len(rows))
    table = hr.compare(old, new, rows)

    assert list(table) == ["old", "new", "difference", "low", "high"] and len(table) == 12
    for side, model in [("old", old), ("new", new)]:
        scores = hr.evaluate(model, rows, 7)
        assert table[side].to_dict() == pytest.approx({name: scores[name] for name in table.index})
    assert table.attrs["verdict"].startswith("Neither is clearly better")


def test_the_command_says_which_is_better_and_lists_what_changed(folder, tmp_path):
    rows = pd.read_csv(folder / "test.csv")
    old, new = (hr.load(folder / name) for name in ("old_0", "new_0"))
    answers = [[row[0] for row in own.predict(rows, miss_cost=old.miss_cost)] for own in (old, new)]
    was_right, is_right = (rows["labels"] == own for own in answers)

    files = [folder / "test.csv", "--out", tmp_path / "changed.csv"]
    result = hirom("compare", folder / "old_0", folder / "new_0", *files)
    fixed, broken = (is_right & ~was_right).sum(), (was_right & ~is_right).sum()
    assert result.out.splitlines()[-1].startswith(f"NEW is better by HMC-loss: {fixed} rows fixed, {broken} broken.")

    changed = pd.read_csv(tmp_path / "changed.csv")
    assert changed["id"].tolist() == [row + 1 for row, pair in enumerate(zip(*answers)) if pair[0] != pair[1]]
    assert changed["truth"].tolist() == rows["labels"][changed["id"] - 1].tolist()
    assert changed["new"].tolist() == [answers[1][row - 1] for row in changed["id"]]

    assert "OLD is better" in hirom("compare", folder / "new_0", folder / "old_0", folder / "test.csv").out
    assert "input file" in hirom("compare", folder / "old_0", folder / "new_0", *files[:2], files[0], fails=True).error


def test_changed_rows_show_the_names_of_coded_labels(tmp_path):
    hierarchy = hr.Hierarchy(["01", "02"], titles={"01": "Tea", "02": "Saws"})
    for name, labels in [("old", ["02", "01"]), ("new", ["01", "02"])]:
        hr.fit(["green", "steel"] * 10, labels * 10, hierarchy=hierarchy, scorers=["linear"], out=tmp_path / name)
    (tmp_path / "test.csv").write_text("text,labels\nmore green,01\nmore steel,02\n")

    hirom("compare", *(tmp_path / name for name in ("old", "new", "test.csv")), "--out", tmp_path / "changed.csv")
    first = pd.read_csv(tmp_path / "changed.csv", dtype=str).iloc[0]
    assert first[["new", "old_names", "new_names", "truth_names"]].tolist() == ["01", "Saws", "Tea", "Tea"]


def test_patterns_name_several_seeds(folder):
    found = hirom("compare", folder / "old_*", folder / "new_*", folder / "test.csv", "--json").json()
    alone = [hr.compare(folder / "new_0", folder / f"new_{seed}", folder / "test.csv") for seed in (0, 1)]
    assert found["scores"]["accuracy"]["new"] == pytest.approx(np.mean([own["new"]["accuracy"] for own in alone]))
    assert (
        "no such folder" in hirom("compare", folder / "no_*", folder / "new_*", folder / "test.csv", fails=True).error
    )


def test_a_training_file_is_left_out_for_both(folder):
    rows = hr.make_rows(pd.concat([shop.offers(600, 0), shop.offers(100, 8)]))
    assert hr.compare(folder / "old_1", folder / "new_0", rows).attrs["rows"] == 100


@pytest.mark.parametrize("options", [{}, {"backbone": "tree"}])
def test_other_hierarchies_are_compared_on_their_common_labels(options, tmp_path):
    """The new model splits each label in two, by a coin."""
    rows = shop.offers(600, 0)
    test = shop.offers(300, 9)
    for own in (rows, test):
        own["finer"] = own["labels"] + np.random.default_rng(77).choice([" > 1", " > 2"], len(own))

    old = hr.fit(rows[["text", "labels"]], out=tmp_path / "old", **options)
    hr.fit(rows["text"].tolist(), rows["finer"], out=tmp_path / "new", **options)
    test.assign(labels=test.pop("finer")).to_csv(tmp_path / "test.csv", index=False)

    result = hirom("compare", tmp_path / "old", tmp_path / "new", tmp_path / "test.csv", "--json")
    accuracy = result.json()["scores"]["accuracy"]
    assert "24 and 64 labels" in result.err and "the 24 in common" in result.err
    assert accuracy["old"] == pytest.approx(shop.first_is_right(old, test))
    assert abs(accuracy["difference"]) < 0.06


@pytest.mark.slow
def test_intervals_of_every_score_hold_the_populations_difference():
    torch.manual_seed(0)
    h = hr.Hierarchy.from_paths(samples.PATHS[:4])
    x = torch.randn(100_000, 5)
    source = hr.HierarchicalClassifier(hr.Linear(5), h)
    source.head.weight.data.normal_()
    target = hr.decode((torch.rand(len(x), len(h)) < source(x)).float(), h)

    old, new = (hr.HierarchicalClassifier(hr.Linear(5), h) for _ in range(2))
    for model, noise in [(old, 0.8), (new, 0.4)]:
        model.head.weight.data = source.head.weight + noise * torch.randn_like(source.head.weight)

    truth = pd.Series(hr.evaluate(new, [(x, target)]))
    before = pd.Series(hr.evaluate(old, [(x, target)]))
    tables = [hr.compare(old, new, [batch]) for batch in zip(x.split(400), target.split(400))]
    true_difference = truth[tables[0].index] - before[tables[0].index]

    coverage = pd.concat([(own["low"] <= true_difference) & (true_difference <= own["high"]) for own in tables], axis=1)
    assert coverage.mean(axis=1).between(0.9, 0.99).all(), coverage.mean(axis=1)


class Accuracy(NamedTuple):
    is_right: np.ndarray

    def at(self, weights):
        return {"accuracy": weights @ self.is_right / weights.sum(1)}


@pytest.mark.parametrize("seeds, rows_a_group", [(1, 10), (3, 1)])
def test_intervals_allow_for_groups_and_for_seeds(seeds, rows_a_group):
    rng = np.random.default_rng(0)
    groups = np.arange(300) // rows_a_group
    held = []
    for _ in range(200):
        hardness = rng.random(300)[groups]
        skills = [usual + 0.04 * (seeds > 1) * rng.normal(size=seeds) for usual in (0.6, 0.75)]
        olds, news = ([Accuracy(hardness < skill) for skill in side] for side in skills)

        _, _, _, low, high = paired_intervals(olds, news, np.ones(300), groups).loc["accuracy"]
        held.append(low <= 0.15 <= high)

    assert 0.9 <= np.mean(held) <= 0.995
