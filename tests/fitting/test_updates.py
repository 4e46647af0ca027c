"""An update keeps what the model knew, and a review sheet teaches only what a person vouched for."""

from functools import partial

import openpyxl
import pandas as pd
import pytest

import hirom_torch as hr

from .. import shop
from ..samples import hirom

pytestmark = pytest.mark.filterwarnings("ignore")

TEST = shop.offers(1_000, 1, 19)
KINDS = {"scorers": {}, "tree": {"backbone": "tree"}, "network": {"backbone": "ngram", "members": 2}}


@pytest.mark.parametrize("kind", KINDS)
def test_only_new_rows_are_learned_and_nothing_is_lost(kind):
    model = hr.fit(shop.offers(800, 0, 19), **KINDS[kind])
    before = shop.first_is_right(model, TEST)

    for rows in (10, 100):
        assert shop.first_is_right(hr.fit(shop.offers(rows, 2, 19), init_from=model), TEST) > before - 0.015

    with_new_label = hr.fit(shop.offers(20, 3, [19]), init_from=model)
    assert shop.first_is_right(with_new_label, TEST) > before - 0.03
    assert shop.first_is_right(with_new_label, shop.offers(100, 4, [19])) > (0.3 if kind == "network" else 0.7)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("review")
    shop.offers(400, 0).to_csv(folder / "train.csv", index=False)
    hr.fit(folder / "train.csv", out=folder / "model")
    return folder


def sheet_for(rows, folder, name="sheet.xlsx"):
    rows[["text"]].to_csv(folder / "new.csv", index=False)
    hirom("predict", folder / "model", folder / "new.csv", "--out", folder / name, "--keep_columns")
    return folder / name


def refit(folder, *files, fails=False):
    train = f"[{', '.join(map(str, files))}]"
    return hirom("fit", "--data.train", train, "--init_from", folder / "model", "--out", folder / "next", fails=fails)


@pytest.mark.parametrize("name", ["sheet.xlsx", "sheet.csv"])
def test_only_changed_and_checked_rows_are_learned(folder, name):
    sheet = sheet_for(shop.offers(50, 5), folder, name)
    assert "none of the review sheet's 50 rows" in refit(folder, sheet, fails=True).error

    table = (pd.read_csv if name.endswith("csv") else partial(pd.read_excel, engine="openpyxl"))(sheet, dtype=str)
    table.loc[0, "labels"] = next(leaf for leaf in shop.LEAVES if leaf != table.loc[0, "labels"])
    table.loc[[1, 2], "checked"] = ["x", "TRUE"]
    table.loc[3, "checked"] = "no"
    (table.to_csv if name.endswith("csv") else table.to_excel)(sheet, index=False)

    assert "3 rows were changed, checked or accepted, and 47" in refit(folder, folder / "train.csv", sheet).err
    assert hr.load(folder / "next").training_rows == 403


def test_a_correction_replaces_the_training_row(folder):
    train = shop.offers(400, 0)
    other = next(
        leaf
        for leaf in shop.LEAVES
        if leaf != train["labels"][0] and [leaf] != hr.load(folder / "model").predict(train[:1])[0]
    )
    book = openpyxl.load_workbook(sheet := sheet_for(train[:1], folder))
    header, row = book.active.rows
    row[[cell.value for cell in header].index("labels")].value = other
    book.save(sheet)

    rows = hr.read_data([folder / "train.csv", sheet])
    assert len(rows) == 400 and [
        labels for text, labels in zip(rows.inputs, rows.labels) if text == train["text"][0]
    ] == [[other]]


def test_the_sheet_starts_with_the_rows_most_worth_checking(folder):
    rows = shop.offers(60, 5)
    rows.loc[50:, "text"] = [f"{one} {other}" for one, other in zip(shop.OWN_WORDS[:10, 0], shop.OWN_WORDS[10:, 0])]
    first = pd.read_excel(sheet_for(rows, folder), engine="openpyxl")["id"][:20]
    assert (first > 50).sum() >= 7  # by chance: 3


def test_dropped_thresholds_are_named_with_the_command_that_renews_them(folder, tmp_path):
    model = hr.load(folder / "model")
    model.acceptance = hr.diagnose(model, hr.make_rows(shop.offers(400, 7)), precision=0.6).acceptance
    model.save(tmp_path / "model")

    assert "hirom diagnose" in refit(tmp_path, folder / "train.csv").err
    assert hr.load(tmp_path / "next").acceptance is None


def test_an_update_keeps_its_encoder(folder, tmp_path):
    given = ["--data.train", folder / "train.csv", "--init_from", folder / "model", "--model.encoder", "none"]
    hirom("fit", *given, "--out", tmp_path / "next")
    assert (
        "keeps the earlier model's encoder" in hirom("fit", *given[:-1], "other", "--out", tmp_path, fails=True).error
    )
