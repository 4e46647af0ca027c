"""Near copies and named groups flatter no score."""

import re

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import hirom_torch as hr
from hirom_torch.data.copies import join_bursts

from .. import samples, shop
from ..samples import hirom

pytestmark = pytest.mark.filterwarnings("ignore")


def with_copies(rows):
    return pd.concat([rows, shop.edited(rows, 1), shop.edited(rows, 2)], ignore_index=True)


@pytest.fixture(scope="module")
def on_copies(tmp_path_factory):
    folder = tmp_path_factory.mktemp("copies")
    with_copies(shop.offers(600, 0)).to_csv(folder / "train.csv", index=False)
    return folder, hirom("fit", "--data.train", folder / "train.csv", "--out", folder / "model")


def test_the_closing_score_holds_on_new_rows(on_copies):
    folder, (_, printed, said) = on_copies
    model = hr.load(folder / "model")
    assert "groups of equal or nearly equal rows" in said
    assert re.search(r"near copy in training, the accuracy is (1\.0|0\.9)", printed)
    assert abs(shop.closing_score(model) - shop.first_is_right(model, shop.offers(2_000, 1))) < 0.08  # leaked: 0.25


def test_seen_rows_count_in_no_score_and_no_guarantee(on_copies):
    folder, _ = on_copies
    model = hr.load(folder / "model")
    new, seen = shop.offers(200, 1), shop.offers(600, 0)

    mixed = hr.evaluate(model, hr.make_rows(pd.concat([new, seen[:100]])))
    assert (mixed["rows"], mixed["seen_rows"]) == (200, 100)
    assert mixed["accuracy"] == hr.evaluate(model, hr.make_rows(new))["accuracy"]

    assert hr.evaluate(model, hr.make_rows(shop.edited(seen, 3)))["rows"] == 600

    for rows in (seen[1:], with_copies(seen)):
        rows.to_csv(folder / "again.csv", index=False)
        for command in (["diagnose", "--precision", 0.95, "--out", folder / "r.html"], ["evaluate"]):
            assert (
                "too few are left"
                in hirom(command[0], folder / "model", folder / "again.csv", *command[1:], fails=True).error
            )


def random_inputs(kind, rng, folder):
    """Three near copies of each of 60 rows."""
    if kind == "table":
        return rng.normal(size=(60, 12)).repeat(3, axis=0) + rng.normal(0, 0.001, (180, 12)), {"epochs": 5}
    if kind == "sparse":
        return scipy.sparse.csr_array(
            (rng.random((60, 900)) < 0.03).repeat(3, axis=0) ^ (rng.random((180, 900)) < 0.001), dtype=float
        ), {}
    if kind == "sequence":
        letters = rng.choice(list("ACDEFGHIKLMNPQRSTVWY"), (60, 150)).repeat(3, axis=0)
        letters[np.arange(180), rng.integers(150, size=180)] = "A"
        return pd.DataFrame({"sequence": map("".join, letters)}), {}
    if kind == "image":
        pixels = rng.integers(20, 230, (60, 4, 4, 3)).repeat(8, axis=1).repeat(8, axis=2).repeat(3, axis=0)
        noisy = (pixels + rng.integers(-3, 4, pixels.shape)).astype(np.uint8)
        return list(noisy), {"backbone": "timm/test_resnet", "pretrained": False, "image_size": 32, "freeze": True}

    texts = [" ".join(samples.made_up_words(rng, 10)) for _ in range(60)]
    return [f"{text} {end}" for text in texts for end in "abc"], {
        "backbone": "ngram",
        "members": 5,
        "hidden": [16],
    } if kind == "network" else {}


@pytest.mark.parametrize("kind", ["text", "network", "table", "sparse", "sequence", "image"])
def test_random_labels_on_near_copies_score_no_better_than_chance(kind, tmp_path):
    rng = np.random.default_rng(0)
    inputs, options = random_inputs(kind, rng, tmp_path)
    assert shop.closing_score(hr.fit(inputs, rng.choice(list("ABCDEF"), 60).repeat(3).tolist(), **options)) < 0.45


def recordings(groups, seed):
    """Each recording has its own sound and a random label."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(groups, 6)).repeat(8, axis=0) + rng.normal(0, 0.25, (8 * groups, 6))
    rows = pd.DataFrame(x, columns=list("abcdef")).assign(labels=rng.choice(list("ABCD"), groups).repeat(8))
    return rows.assign(tape=(np.arange(groups) + 1_000 * seed).repeat(8))


def test_named_groups_are_held_out_whole_and_are_no_feature():
    rows = recordings(50, 0)
    by_column = hr.fit(rows, group_column="tape", scorers=["forest"])
    by_list = hr.fit(rows.drop(columns="tape"), groups=rows["tape"], scorers=["forest"])
    ungrouped = hr.fit(rows.drop(columns="tape"), scorers=["forest"])

    assert list(by_column.schema.columns) == list("abcdef")
    assert shop.closing_score(by_column) == shop.closing_score(by_list) < 0.5 < 0.8 < shop.closing_score(ungrouped)

    same_tapes = recordings(50, 1).assign(tape=lambda own: own["tape"].where(own.index >= 80, 3))
    assert hr.evaluate(by_column, hr.make_rows(same_tapes, schema=by_column.schema))["rows"] == 400
    assert len(by_column.predict(rows.drop(columns="tape"))) == len(rows)


def test_mistakes_about_groups_get_one_message():
    rows = recordings(5, 0)
    for options, message in [({"group_column": "tap"}, "no column 'tap'"), ({"groups": [1, 2]}, "each of the 40 rows")]:
        with pytest.raises(hr.InputError, match=message):
            hr.fit(rows, **options)
    with pytest.raises(hr.InputError, match="one group"):
        hr.fit(rows.assign(tape=1), group_column="tape")


@pytest.mark.slow
def test_an_audit_finds_wrong_rows_that_have_copies():
    rows = shop.offers(300, 0)
    clear = rows.index[
        [leaf[0] == own for leaf, own in zip(hr.fit(shop.offers(600, 5)).predict(rows, rule="leaf"), rows["labels"])]
    ]
    rows = rows.loc[clear].reset_index(drop=True)
    rows.loc[:9, "labels"] = [shop.LEAVES[shop.LEAVES.index(label) - 7] for label in rows["labels"][:10]]

    suspects = hr.audit(with_copies(rows), folds=3)
    assert ((suspects["id"][:30].astype(int) - 1) % len(rows) < 10).mean() > 0.7  # by chance: 0.04


def test_a_burst_is_joined_but_never_a_whole_label():
    rng = np.random.default_rng(0)
    scenes = np.concatenate([rng.normal(size=(8, 200)).repeat(5, axis=0), rng.normal(size=(1, 200)).repeat(12, axis=0)])
    photos = scenes + rng.normal(0, 0.5, scenes.shape)
    terminals = scipy.sparse.csr_array(np.eye(3, dtype=bool)[[0] * 20 + [1] * 20 + [2] * 12])

    groups = join_bursts(np.arange(52), photos / np.linalg.norm(photos, axis=1, keepdims=True), terminals)
    assert groups[:40].tolist() == np.arange(0, 40, 5).repeat(5).tolist()
    assert 1 < np.bincount(groups[40:]).max() <= 6


def test_distinct_photos_of_like_scenes_are_no_burst():
    """Each kind of scene comes with several sets of labels, so photos with other labels are as close."""
    rng = np.random.default_rng(0)
    photos = rng.normal(size=(5, 200)).repeat(40, axis=0) + rng.normal(0, 0.7, (200, 200))
    terminals = scipy.sparse.csr_array(np.hstack([np.eye(5).repeat(40, axis=0), rng.random((200, 2)) < 0.5]) > 0)

    groups = join_bursts(np.arange(200), photos / np.linalg.norm(photos, axis=1, keepdims=True), terminals)
    assert groups.tolist() == list(range(200))
