"""Attempts to read a table's rows back from a default model's folder, and from its export."""

import itertools
import json

import numpy as np
import onnx
import pandas as pd
import pytest
import safetensors.numpy
import scipy.sparse
import torch

import hirom_torch as hr
from hirom_torch.data.provenance import is_among
from hirom_torch.inputs.fit_rows import digests_of

pytestmark = pytest.mark.filterwarnings("ignore")

RANGES = {"age": (18, 90), "height": (150, 200), "weight": (45, 130), "pulse": (50, 120), "sugar": (70, 200)}
FOREST = ("roots", "branches", "column", "threshold", "votes.starts", "votes.entry_columns")


def patients(count, seed=0, ranges=RANGES):
    """Whole numbers, and diagnoses that follow thresholds. The first 20 patients also have one of their own."""
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame({name: rng.integers(low, high, count) for name, (low, high) in ranges.items()})
    rules = {f"{name} > {name}{cut}": rows[name] > cut for name in rows for cut in rows[name].quantile([0.3, 0.6, 0.8])}
    labels = [[rule for rule, holds in rules.items() if holds[row]] for row in range(count)]
    return rows.assign(labels=["|".join(own + [f"rare > case{row}"] * (row < 20)) for row, own in enumerate(labels)])


def saved_tensors(folder):
    return safetensors.numpy.load_file(next(folder.glob("*.safetensors")))


def forest_in(tensors):
    return [next(own for name, own in tensors.items() if name.endswith(f"forest.{part}")) for part in FOREST]


def leaves_of(forest, width):
    """The lower and the upper corner of each leaf's box, and the labels that it votes for."""
    roots, branches, column, threshold, starts, voted = forest
    low, high = np.full((len(column), width), -np.inf), np.full((len(column), width), np.inf)
    is_leaf = branches[::2] == np.arange(len(column))
    for split in np.flatnonzero(~is_leaf):  # a split comes before its branches
        left, right = branches[2 * split : 2 * split + 2]
        low[[left, right]], high[[left, right]] = low[split], high[split]
        high[left, column[split]] = low[right, column[split]] = threshold[split]

    votes = scipy.sparse.csr_array((np.ones(len(voted), bool), voted, starts)).toarray()
    return low[is_leaf], high[is_leaf], votes[is_leaf]


def as_the_forest_sees(model, rows):
    features = model.backbone.features(model.backbone.views(model.prepare(rows)))
    return features.table.numpy(), features.standardized.numpy()


def read_back(model, forest, ranges):
    """Intersects the boxes of the leaves that vote for the same labels, and of those that vote for one label.
    A box that leaves one whole number in every column is a guess."""
    low, high, votes = leaves_of(forest, len(ranges))
    steps = pd.DataFrame({name: np.arange(200).clip(*bounds) for name, bounds in ranges.items()})
    seen_steps, _ = as_the_forest_sees(model, steps)

    sets = np.unique(votes, axis=0, return_inverse=True)[1].ravel()
    guesses = set()
    for members in itertools.chain((sets == number for number in np.unique(sets)), votes.T[votes.any(0)]):
        fits = (seen_steps > low[members].max(0)) & (seen_steps <= high[members].min(0))
        values = [set(steps[name][own]) for name, own in zip(ranges, fits.T)]
        guesses |= set(itertools.product(*values)) if all(len(own) == 1 for own in values) else set()
    return guesses


def as_set(rows):
    return set(rows.drop(columns="labels").itertuples(index=False, name=None))


@pytest.fixture(scope="module")
def rows():
    return patients(300)


@pytest.fixture(scope="module")
def folder(rows, tmp_path_factory):
    """A third of the rows come several times."""
    folder = tmp_path_factory.mktemp("patients") / "model"
    hr.fit(pd.concat([rows, *[rows[::3]] * 3]), out=folder, epochs=2)
    return folder


def test_no_row_comes_back_from_the_folder(rows, folder):
    assert not read_back(hr.load(folder), forest_in(saved_tensors(folder)), RANGES) & as_set(rows)


@pytest.mark.slow
def test_no_row_comes_back_from_the_export(rows, folder, tmp_path):
    model = hr.load(folder)
    description = json.loads(hr.export(model, tmp_path / "model.onnx").read_text())
    tensors = {
        own.name: onnx.numpy_helper.to_array(own) for own in onnx.load(tmp_path / "model.onnx").graph.initializer
    }

    assert not read_back(model, forest_in(tensors), RANGES) & as_set(rows)
    assert not as_set(pd.DataFrame(description["examples"]["rows"]).assign(labels="")) & as_set(rows)
    assert not any("provenance" in name or "centres" in name for name in tensors)


@pytest.mark.parametrize("width", [5, 30])
def test_a_label_of_its_own_does_not_show_a_row_of_few_values(width):
    """The grid is no coarser than such columns. A mean of rows may be one of them by chance."""
    ranges = dict.fromkeys(["a", *(f"b{column}" for column in range(1, width))], (0, 6))
    rows = patients(200, ranges=ranges)
    rows["labels"] = [f"case{row}" if row < 40 else f"usual{value}" for row, value in enumerate(rows["a"] // 2)]

    model = hr.fit(rows[10:], scorers=["forest"])
    for own in (model, hr.fit(rows[:10], init_from=model)):
        forest = forest_in({name: tensor.numpy() for name, tensor in own.state_dict().items()})
        assert len(read_back(own, forest, ranges) & as_set(rows[:40])) <= 3


def test_the_sizes_of_the_leaves_do_not_show_which_rows_there_were():
    """Each size is an equation about all possible rows, and proportional fitting solves them together."""
    ranges = dict.fromkeys("abcdef", (0, 5))
    rows = patients(200, ranges=ranges)
    model = hr.fit(rows, scorers=["forest"])
    forest = model.backbone.scorers["forest"]

    possible = pd.DataFrame(itertools.product(range(5), repeat=6), columns=list(ranges))
    leaves = forest._leaves(torch.from_numpy(as_the_forest_sees(model, possible)[0])).numpy().T.copy()
    sizes, counts = forest.leaf_rows.numpy(), np.ones(len(possible))
    for leaf in [*leaves] * 10:
        counts *= sizes[leaf] / np.bincount(leaf, counts)[leaf].clip(min=1e-30)

    likeliest = possible.iloc[np.argsort(-counts)[: len(rows)]].assign(labels="")
    assert len(as_set(likeliest) & as_set(rows)) < 0.1 * len(rows)


def test_in_a_wide_table_every_leaf_holds_three_distinct_rows_and_splits_lie_on_a_grid():
    rows = patients(150, ranges=dict.fromkeys("abcdefghijklmnopqrst", (0, 1_000)))
    model = hr.fit(pd.concat([rows, rows[::3]]), scorers=["forest"])
    low, high, _ = leaves_of(forest_in({name: own.numpy() for name, own in model.state_dict().items()}), 20)

    assert sum(((row > low) & (row <= high)).all(1) for row in as_the_forest_sees(model, rows)[0]).min() >= 3
    assert max(len(np.unique(cuts[np.isfinite(cuts)])) for cuts in high.T) < 16


def test_no_centre_is_a_row(rows, folder):
    _, points = as_the_forest_sees(hr.load(folder), rows)
    centres = saved_tensors(folder)["familiarity.centres"]
    assert len(centres) > 10 and np.abs(centres[:, None] - points).max(2).min() > 0.01


def test_no_centre_for_an_update_is_a_row():
    rows = patients(60)
    model = hr.fit(pd.concat([rows] * 10), backbone="linear", epochs=1)
    centres, points = model.rehearsal[:, :-1], model.features(model.prepare(rows)).detach().numpy()
    assert len(centres) > 3 and np.abs(centres[:, None] - points).max(2).min() > 0.01


def test_trying_every_possible_row_against_the_digests_finds_mostly_others():
    ranges = {"age": (18, 90), "height": (150, 200), "weight": (45, 100)}
    rows = patients(100, ranges=ranges)
    model = hr.fit(rows, scorers=["forest"])

    possible = pd.DataFrame(itertools.product(*(range(*own) for own in ranges.values())), columns=list(ranges))
    digests = digests_of(hr.make_rows(possible.assign(labels=""), schema=model.schema), model.provenance.salt)
    matches = as_set(possible[is_among(digests, model.provenance.learned)].assign(labels=""))
    assert matches > as_set(rows) and len(matches) > 5 * len(rows)

    with pytest.raises(hr.InputError, match="too few are left"):
        hr.evaluate(model, hr.make_rows(rows))
    assert hr.evaluate(model, hr.make_rows(patients(500, 1, ranges)))["rows"] == 500
