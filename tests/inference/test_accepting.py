"""Accepting rows with a guarantee, reviewing the rest, explaining answers and auditing labels."""

import json
import shutil

import numpy as np
import openpyxl
import pandas as pd
import pytest
import torch

import hirom_torch as hr
from hirom_torch.decoding.acceptance import Answers, choose_acceptance
from hirom_torch.decoding.predictions import Predictions

from .. import samples
from ..samples import hirom

GOODS = {
    "Drinks > Tea": "oolong",
    "Drinks > Coffee": "arabica",
    "Tools > Saws": "blade",
    "Tools > Drills": "chuck",
    "Toys": "teddy",
}


def shop(rows, seed, several=False):
    """A quarter of the rows show only their top category."""
    rng = np.random.default_rng(seed)
    labels = [list(rng.choice(list(GOODS), 1 + (several and rng.random() < 0.3), replace=False)) for _ in range(rows)]
    words = [[GOODS[label] if rng.random() < 0.75 else label.split()[0].lower() for label in row] for row in labels]
    texts = [" ".join([*rng.choice(["new", "big", "red"], 2), *row, *samples.made_up_words(rng, 3)]) for row in words]
    return pd.DataFrame({"text": texts, "price": rng.integers(1, 99, rows), "labels": map("|".join, labels)})


@pytest.fixture(scope="module", params=["softmax", "sigmoid", "tree"])
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    several = request.param != "softmax"
    for seed, part in enumerate(["train", "held", "new"]):
        shop(800, seed, several).to_csv(folder / f"{part}.csv", index=False)

    options = {
        "softmax": {},
        "sigmoid": {"backbone": "ngram", "members": 2, "hidden": [32], "epochs": 15},
        "tree": {"backbone": "tree"},
    }
    hr.fit(folder / "train.csv", out=folder / "model", **options[request.param])
    return folder


def predicted(model, source, out, *options):
    hirom("predict", model, source, "--out", out, *options)
    return pd.read_json(out, lines=True, dtype=False)


@pytest.mark.parametrize("rows", [300, 2_000])
@pytest.mark.parametrize("power", [1, 3], ids=["calibrated", "too sure"])
def test_the_guarantee_holds_in_simulation(rows, power):
    """A row of sureness s is right with probability s ** power, so the true precision is known."""
    rng = np.random.default_rng(0)
    population = rng.beta(5, 0.4, 200_000)
    failures, safe_failures, shares = 0, 0, []
    for _ in range(200):
        confidence = torch.from_numpy(rng.beta(5, 0.4, rows))
        chance = torch.from_numpy(rng.random(rows))
        marginals = torch.stack([confidence, confidence**0.2], dim=1)
        is_true = chance[:, None] < marginals**power
        answers = Answers(confidence, torch.tensor([[1, 0]] * rows), marginals)
        found = choose_acceptance(answers, is_true[:, 0], is_true, 0.95, 0.9, 1.0, "hirom")

        accepted = population >= (found.threshold or 2)
        rest = population[~accepted]
        safe = np.where(rest >= (found.safe_threshold or 2), rest, rest**0.2)
        safe = safe[safe >= (found.safe_threshold or 2)]
        failures += accepted.any() and (population[accepted] ** power).mean() < 0.95
        safe_failures += len(safe) and (safe**power).mean() < 0.95
        shares.append(accepted.mean())

    assert failures <= 25 and safe_failures <= 25
    assert np.mean(shares) > (0.6 if power == 1 else 0.2), "accepting nothing would pass too"


def test_accepted_rows_and_safe_labels_are_right_on_new_rows(folder, tmp_path):
    model = shutil.copytree(folder / "model", tmp_path / "model")
    before = hr.load(model).miss_cost
    result = hirom("diagnose", model, folder / "held.csv", "--precision", 0.9, "--save", "--out", tmp_path / "r.html")
    assert "of rows can be left to the machine, with 90% of them wholly right" in result.out.splitlines()[0]
    assert hr.load(model).miss_cost == before

    answers = predicted(model, folder / "new.csv", tmp_path / "out.jsonl")
    truth = pd.read_csv(folder / "new.csv")["labels"]
    is_right = np.array([set(given) == set(true.split("|")) for given, true in zip(answers["labels"], truth)])
    assert answers["accepted"].mean() > 0.6 and is_right[answers["accepted"]].mean() >= 0.9

    backed_off = answers[~answers["accepted"] & answers["safe_label"].notna()]
    assert len(backed_off) > 20
    assert np.mean([label in truth[row] for row, label in backed_off["safe_label"].items()]) >= 0.9

    page = (tmp_path / "r.html").read_text()
    titles = ["left to the machine", "weakest branches", "most confused", "need more rows", "each miss cost gives"]
    assert sorted(titles, key=page.index) == titles

    other = hirom("predict", model, folder / "new.csv", "--out", tmp_path / "other.csv", "--miss_cost", 77)
    assert "guarantee holds only" in other.err and "accepted" not in pd.read_csv(tmp_path / "other.csv")


def test_a_guarantee_needs_enough_rows_that_fit_never_saw(folder):
    model = hr.load(folder / "model")
    with pytest.raises(hr.InputError, match="at least 67 rows"):  # 0.95 ** 67 is the first power under 0.1 / 3
        hr.diagnose(model, hr.make_rows(shop(66, 5)), precision=0.95)
    with pytest.raises(hr.InputError, match="never saw"):
        hr.diagnose(model, hr.read_data(folder / "train.csv"), precision=0.95)
    with pytest.raises(hr.InputError, match="such as 0.95"):
        hr.diagnose(model, hr.make_rows(shop(66, 5)), precision=95)

    few = hr.diagnose(model, hr.make_rows(shop(70, 5)), precision=0.95)
    assert few.acceptance.threshold is None and 70 < few.acceptance.rows_needed <= 700
    assert set(few.confusions["true label"]) <= set(GOODS) and few.branches["wholly right"].max() < 1


def test_answers_keep_to_the_branches_asked_for(folder, tmp_path):
    out = tmp_path / "out.jsonl"
    options = ["--top_k", 5, "--only", "[Drinks, Toys]", "--exclude", "Drinks > Tea"]
    answers = predicted(folder / "model", folder / "new.csv", out, *options)
    given = {label for column in ("labels", "ranked") for labels in answers[column] for label in labels}
    assert {"Drinks > Coffee", "Toys"} <= given <= {"Drinks", "Drinks > Coffee", "Toys"}

    failed = hirom("predict", folder / "model", folder / "new.csv", "--out", out, "--only", "Drnks", fails=True)
    assert "nearest is 'Drinks'" in failed.err


def test_an_explanation_leads_with_the_word_that_decided(folder):
    [record] = hr.answer(hr.load(folder / "model"), "big red Oolong", explain=True)
    assert record["labels"] == ["Drinks > Tea"] and record["explanation"][0] == "Oolong"


def test_columns_explain_a_table_and_an_image_model_says_that_it_cannot(fitted):
    table = samples.table().drop(columns="labels")
    model = hr.fit(table, np.where(table["oolong"] > 0.5, "Tea", "Other"), epochs=10, members=2)
    row = dict.fromkeys(samples.WORDS, 0.0) | {"oolong": 1.0, "shop": "north"}
    assert hr.answer(model, row, explain=True)[0]["explanation"][0] == "oolong"

    with pytest.raises(hr.InputError, match="image data has neither"):
        hr.answer(hr.load(fitted("frozen_cnn")[0]), np.zeros((8, 8, 3), np.uint8), explain=True)


def test_words_and_columns_explain_a_record_together():
    rows = shop(300, 0)
    rows["price"] += 500 * rows["labels"].str.contains("Coffee")
    model = hr.fit(rows, feature_columns=["price"])
    records = hr.answer(model, [{"text": "red drinks", "price": 550}, {"text": "red teddy", "price": 50}], explain=True)
    assert "price" in records[0]["explanation"] and records[1]["explanation"][0] == "teddy"


@pytest.mark.parametrize("suffix", [".xlsx", ".csv"])
def test_a_corrected_sheet_goes_back_into_fit_and_text_stays_text(suffix, tmp_path):
    rows = shop(60, 0).rename(columns={"labels": "category"})
    model = hr.fit(rows, label_column="category")
    rows = rows.assign(**{"=note": "=1+1", "id": [f"{row:03}" for row in range(60)]})
    rows.loc[0, "text"] = '=HYPERLINK("x") oolong'
    rows.to_csv(tmp_path / "new.csv", index=False)

    sheet = tmp_path / f"review{suffix}"
    hr.predict_file(model, tmp_path / "new.csv", sheet, keep_columns=True, top_k=2, explain=True)
    if suffix == ".csv":
        table = pd.read_csv(sheet, dtype=str)
        assert table.loc[0, "text"].startswith("'=") and table["'=note"][0] == "'=1+1"
        table.loc[0, "labels"] = "Toys"
        table.to_csv(sheet, index=False)
    else:
        book = openpyxl.load_workbook(sheet)
        header, *lines = book.active.rows
        [first] = [line for line in lines if line[0].value == "000"]
        cells = {name.value: cell for name, cell in zip(header, first)}
        assert all(cell.data_type != "f" for cell in (*header, *first))
        assert [cells[name].value for name in ("id", "=note", "text")] == ["000", "=1+1", rows["text"][0]]
        assert cells["input_category"].value == rows["category"][0]
        cells["labels"].value = "Toys"
        book.save(sheet)

    for schema in (None, model.schema):
        again = hr.read_data(sheet, schema=schema)
        assert list(again.schema.columns) == ["text"] and again.labels[list(again.ids).index("000")] == ["Toys"]


def test_a_reviewed_table_is_learned_from_its_own_columns_alone(fitted, tmp_path):
    model, new = fitted("table")
    hirom("predict", model, new, "--out", tmp_path / "review.xlsx", "--keep_columns", "--top_k", 2, "--explain")
    pd.read_excel(tmp_path / "review.xlsx", engine="openpyxl", dtype={"labels": str, "predicted": str}).assign(
        checked="x"
    ).to_excel(tmp_path / "review.xlsx", index=False)
    assert hr.read_data(tmp_path / "review.xlsx").schema.columns == hr.load(model).schema.columns


def test_a_cell_too_long_for_a_sheet_is_refused_and_nothing_is_written(folder, tmp_path):
    pd.DataFrame({"text": ["oolong " * 5_000]}).to_csv(tmp_path / "long.csv", index=False)
    arguments = ["predict", folder / "model", tmp_path / "long.csv", "--out", tmp_path / "out.xlsx", "--keep_columns"]
    assert "32,767 characters" in hirom(*arguments, fails=True).err
    assert [path.name for path in tmp_path.iterdir()] == ["long.csv"]


@pytest.mark.parametrize("several", [False, True])
def test_an_audit_finds_planted_labels_and_suggests_the_true_ones(several, tmp_path):
    rows = shop(300, 0, several)
    planted = rows.index[(rows["labels"] == "Toys") & rows["text"].str.contains("teddy")][:5]
    rows.loc[planted, "labels"] = "Tools > Saws"
    rows.to_csv(tmp_path / "train.csv", index=False)

    hirom("audit", "--data.train", tmp_path / "train.csv", "--out", tmp_path / "s.jsonl", "--folds", 3)
    suspects = [json.loads(line) for line in (tmp_path / "s.jsonl").read_text().splitlines()]

    assert list(suspects[0])[:4] == ["id", "labels", "suggested", "score"] and len(suspects) == 300
    first = {int(row["id"]) - 1: row["suggested"] for row in suspects[:12]}
    assert all(first.get(row) == ["Toys"] for row in planted)
    assert (np.diff([row["score"] for row in suspects]) <= 0).all()


def test_no_label_out_of_thousands_is_not_a_sure_answer():
    h = hr.Hierarchy(map(str, range(2_000)))
    probs = torch.full((2, len(h)), 0.002)
    probs[1, 7] = 0.9

    confidence = Answers.of(Predictions(h, probs=probs), probs > 0.5).confidence
    assert confidence.tolist() == pytest.approx([0, 0.9])
