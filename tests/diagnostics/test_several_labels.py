"""The report, the review sheet and the audit, where rows have several labels."""

import numpy as np
import openpyxl
import pandas as pd
import pytest

import hirom_torch as hr
from hirom_torch import auditing
from hirom_torch.data.writers import SHEET_COLUMNS, write_records

from ..samples import hirom

pytestmark = pytest.mark.filterwarnings("ignore")

LONG = "A branch with a very long name, as thesauri have them"
LEAVES = [f"{top} > {name}" for top, names in [(LONG, "abc"), ("Sea", "def"), ("Sky", "ghi")] for name in names]
H = hr.Hierarchy.from_paths(LEAVES)


def given_scores(scores):
    """A model that says just these marginals, for the leaves and for their parents."""
    parents = np.maximum(scores.reshape(-1, 3, 3).max(2), 0.01)
    return hr.from_scores(H, H.names, "sigmoid"), pd.DataFrame(np.hstack([parents, scores]), columns=H.names)


def named(sets):
    return [[LEAVES[label] for label in np.flatnonzero(row)] for row in sets]


def diagnosed(truth, answers):
    model, scores = given_scores(np.where(answers, 0.9, 0.01))
    return hr.diagnose(model, hr.make_rows(scores, named(truth)), precision=0.5, miss_costs=[1])


def test_only_related_mistakes_are_paired():
    rng = np.random.default_rng(0)
    truth = rng.random((600, 9)) < 0.4
    answers = truth.copy()
    answers[:, [0, 3, 6]] ^= rng.random((600, 3)) < 0.4  # common, and unrelated
    assert diagnosed(truth, answers).confusions.empty

    swapped = np.flatnonzero(truth[:, 1] & ~truth[:, 8])[:12]
    answers[swapped, 1], answers[swapped, 8] = False, True
    assert diagnosed(truth, answers).confusions.iloc[:, :3].to_numpy().tolist() == [[LEAVES[1], LEAVES[8], 12]]


def test_a_branch_answers_for_its_own_labels_and_names_are_not_cut(tmp_path):
    truth = np.tile(np.isin(np.arange(9), [0, 3, 4]), (100, 1))
    answers = truth.copy()
    answers[:30, 4], answers[20:40, 5] = False, True
    found = diagnosed(truth, answers)

    assert found.worst_labels.to_numpy().tolist() == [["e", 100, 30, 0], ["f", 0, 0, 20]]
    assert LEAVES[0] not in set(found.branches["branch"]), "its rows go wrong in another branch"
    assert found.written == pytest.approx({"true": 3, "given": 2.9, "right": 2.7, "too_broad": 0})
    assert found.suggestions["found"].iloc[[0, -1]].tolist() == pytest.approx([1, 3])

    ticks = [label.get_text() for label in found.plot_labels().axes[0].get_yticklabels()]
    assert {"a", LONG} <= set(ticks) and not any("…" in tick for tick in ticks)
    found.write_report(tmp_path / "r.html")
    assert "would add 0.3 labels a row and remove 0.2" in (tmp_path / "r.html").read_text("utf-8")


def test_an_answer_stops_above_a_leaf_if_any_of_its_paths_does():
    rng = np.random.default_rng(0)
    model, scores = given_scores(np.where(np.arange(9) == 0, 0.9, 0.01) + rng.random((200, 9)) / 100)
    labels = [[LEAVES[0], LEAVES[3]]] * 200
    model.familiarity = hr.calibrate(given_scores(np.ones((1, 9)))[0], hr.make_rows(scores, labels)).familiarity

    scores.loc[:29, "Sea"] = 0.8
    table = hr.diagnose(model, hr.make_rows(scores, labels), precision=0.5, miss_costs=[1]).familiarity
    table = table[table["rows that are"].str.endswith("familiar")]
    assert table["stopped above a leaf"] @ table["rows"] == pytest.approx(30)


@pytest.mark.parametrize("costs", [{}, {"miss_cost": {LEAVES[0]: 20.0}, "confusion_costs": {(LEAVES[1], "Sea"): 3}}])
def test_a_review_sheet_is_ordered_by_expected_loss(costs, tmp_path):
    model, scores = given_scores(np.random.default_rng(0).beta(0.3, 0.5, (80, 9)).clip(0.01, 0.99))
    for name, value in costs.items():
        setattr(model, name, value)
    scores.to_csv(tmp_path / "new.csv", index=False)
    hr.predict_file(model, tmp_path / "new.csv", tmp_path / "review.xlsx", keep_columns=True)

    probs = model.predict_probs(scores)
    pred, marginals = model.decode(probs), model.marginals(probs)
    price = model.resolve_miss_cost(None)
    risks = [float(hr.risk(*own, model.hierarchy, price)) for own in zip(pred[:, None], marginals[:, None])]

    header, *lines = openpyxl.load_workbook(tmp_path / "review.xlsx").active.rows
    assert [int(line[0].value) - 1 for line in lines] == np.argsort(risks)[::-1].tolist()
    cells = [line[[cell.value for cell in header].index("labels")] for line in lines]
    assert all(cell.alignment.wrap_text for cell in cells if "|" in (cell.value or ""))


def test_a_sheet_with_more_columns_than_excel_holds_is_refused(tmp_path):
    with pytest.raises(hr.InputError, match="16,384 columns"):
        write_records(tmp_path / "a.xlsx", [], dict.fromkeys(map(str, range(SHEET_COLUMNS + 1)), str), "|")
    assert not list(tmp_path.iterdir())


def with_planted_mistakes():
    """The last three labels are mostly noise, so a model doubts some label of nearly every row."""
    rng = np.random.default_rng(0)
    truth = rng.random((500, 9)) < 0.35
    x = truth + rng.normal(size=truth.shape) * np.where(np.arange(9) < 6, 0.15, 1.5)

    given = truth.copy()
    planted = {row: row % 6 for row in range(0, 24 * 7, 7)}
    given[[*planted], [*planted.values()]] ^= True
    return pd.DataFrame(x, columns=list("ABCDEFGHI")), given, planted


def test_an_audit_names_the_labels_to_add_and_to_remove_in_one_fit(monkeypatch):
    x, given, planted = with_planted_mistakes()
    monkeypatch.setattr(auditing, "fit_rows", None)
    table = hr.audit(x, named(given), hierarchy=H, scorers=["forest"]).set_index("id")

    suspects = table[table["score"] > 0.5]
    right = 0
    for row, label in planted.items():
        change = "remove" if given[row, label] else "add"
        right += LEAVES[label] in table.at[str(row + 1), change]
    assert right >= len(planted) / 2 and len(suspects) <= 40

    for row in table.itertuples():
        assert set(row.suggested) == set(row.labels) - set(row.remove) | set(row.add)
        assert bool(row.add or row.remove) == (row.score > 0.5)


def test_an_audits_page_shows_the_suspects_by_their_own_names(tmp_path):
    x, given, _ = with_planted_mistakes()
    x.assign(labels=["|".join(own) for own in named(given)]).to_csv(tmp_path / "a.csv", index=False)
    options = ["--data.train", tmp_path / "a.csv", "--model.scorers", "[forest]", "--folds", 3]
    assert "of 500 rows are suspects" in hirom("audit", *options, "--out", tmp_path / "a.html").out

    page = (tmp_path / "a.html").read_text("utf-8")
    assert ">remove<" in page and "Sea &gt;" not in page


@pytest.mark.parametrize("options", [{"scorers": ["forest"]}, {"backbone": "linear", "epochs": 20, "lr": 0.1}])
def test_an_audit_of_one_path_keeps_a_row_with_a_second(options):
    leaves = np.arange(450) % 9
    x = np.eye(9)[leaves] + np.random.default_rng(0).normal(0, 0.1, (450, 9))
    labels = named(np.eye(9)[leaves])
    labels[0] = [LEAVES[0], LEAVES[5]]

    table = hr.audit(x, labels, folds=2, **options)
    assert len(table) == 450 and table.loc[0, ["id", "remove"]].tolist() == ["1", [LEAVES[5]]]


def test_an_audit_leaves_no_row_without_a_label_where_all_have_one():
    x, given, _ = with_planted_mistakes()
    given[~given.any(1), 8] = True
    x.iloc[1], given[1] = 0, np.arange(9) == 0

    row = hr.audit(x, named(given), hierarchy=H, scorers=["forest"], folds=3).set_index("id").loc["2"]
    assert row["remove"] == [LEAVES[0]] and row["suggested"]
