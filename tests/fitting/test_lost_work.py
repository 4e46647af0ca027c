"""An update keeps what the model knew, and a person's label wins over a guess."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import hirom_torch as hr
from hirom_torch.inputs.reading.training_rows import read_training_rows

from .. import samples, shop

pytestmark = pytest.mark.filterwarnings("ignore")

RELEASED = Path(__file__).parents[1] / "released_models/007e403"
KINDS = {
    "scorers": {},
    "tree": {"scorers": ["label_tree", "centroids"]},
    "network": {"backbone": "ngram", "members": 2},
}


def offers(rows, seed, leaves):
    return shop.offers(rows, seed, leaves, noise=0)


@pytest.mark.parametrize("kind", KINDS)
def test_repeated_rows_do_not_pass_for_the_earlier_ones(kind):
    earlier = offers(200, 0, 10)
    model = hr.fit(earlier, **KINDS[kind])

    new = offers(90, 1, range(10, 13))
    updated = hr.fit(pd.concat([new, *[new[:3], earlier[:1]] * 70]), init_from=model)
    assert shop.first_is_right(updated, offers(500, 2, 10)) > shop.first_is_right(model, offers(500, 2, 10)) - 0.15
    assert shop.first_is_right(updated, offers(200, 3, range(10, 13))) > (0.3 if kind == "network" else 0.8)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("missing_rows", [60, 10])
def test_a_label_whose_rows_are_missing_is_kept(kind, missing_rows):
    most = offers(540, 0, 9)
    model = hr.fit(pd.concat([most, offers(missing_rows, 1, [9])]), **KINDS[kind])

    updated = hr.fit(pd.concat([most, offers(300, 2, 9)]), init_from=model)
    assert shop.first_is_right(updated, offers(200, 3, [9])) > shop.first_is_right(model, offers(200, 3, [9])) - 0.15


def test_an_older_model_with_neighbours_takes_more_rows_only_on_request():
    earlier, new = samples.texts(60), samples.texts(10, 1)
    with pytest.raises(hr.InputError, match="holds a record of each row.*earlier.csv"):
        hr.fit(new, init_from=RELEASED / "neighbours")

    assert "neighbours" not in hr.fit(pd.concat([earlier, new]), init_from=RELEASED / "neighbours").backbone.scorers
    assert hr.fit(new, init_from=RELEASED / "neighbours", scorers=["neighbours"]).training_rows == 70
    assert hr.fit(new, init_from=RELEASED / "text").training_rows == 70


@pytest.fixture
def files(tmp_path):
    """Training rows, and a sheet about the first five of their texts and two new ones."""
    train = offers(40, 0, 4)
    train.to_csv(tmp_path / "train.csv", index=False)

    sheet = pd.DataFrame({"text": [*train["text"][:5], "new one", "new two"], "labels": "guess", "predicted": "guess"})
    sheet["accepted"] = [True, True, False, False, True, True, True]
    sheet["checked"] = ["", "no", "x", "", "", "", "no"]
    sheet.loc[3:4, "labels"] = "corrected"
    sheet.to_csv(tmp_path / "sheet.csv", index=False)
    return train, [tmp_path / "train.csv", tmp_path / "sheet.csv"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("order", [1, -1])
def test_a_persons_label_always_wins(files, stream, order):
    train, paths = files
    rows = read_training_rows(paths[::order], val=paths[0], stream=stream).train

    expected = dict(zip(train["text"], train["labels"])) | {"new one": "guess", train["text"][2]: "guess"}
    expected |= dict.fromkeys(train["text"][3:5], "corrected")
    assert sorted(zip(rows.inputs, np.ravel(rows.labels))) == sorted(expected.items())


def test_a_guess_does_not_replace_what_an_earlier_model_learned(files):
    train, paths = files
    model = hr.fit(paths[0])
    pd.read_csv(paths[1]).iloc[[0, 5]].to_csv(paths[1], index=False)

    updated = hr.fit(paths[1], init_from=model)
    assert updated.predict([train["text"][0]]) == [[train["labels"][0]]] and updated.training_rows == 41


def test_other_words_under_checked_are_refused(files):
    _, paths = files
    pd.read_csv(paths[1]).assign(checked=["x", "Wrong", *[""] * 5]).to_csv(paths[1], index=False)
    with pytest.raises(hr.InputError, match=r"sheet.csv.* 3: 'wrong' under checked"):
        hr.read_data(paths)


@pytest.mark.parametrize("stream", [False, True])
def test_other_labels_or_weights_cannot_resume_a_fit(stream, tmp_path, monkeypatch):
    monkeypatch.setattr("hirom_torch.data.stream.SAMPLED_ROWS", 5)
    rows = offers(300, 0, 4).assign(weight=1.0)

    def identity(table):
        table.to_csv(tmp_path / "rows.csv", index=False)
        return read_training_rows(tmp_path / "rows.csv", stream=stream, weight_column="weight").identities

    relabelled, reweighted = rows.copy(), rows.copy()
    relabelled.loc[250, "labels"] = next(leaf for leaf in shop.LEAVES if leaf != rows["labels"][250])
    reweighted.loc[250, "weight"] = 2
    assert identity(rows) == identity(rows) not in (identity(relabelled), identity(reweighted))
