import base64
import re
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from sklearn import metrics as sk

import hirom_torch as hr
from hirom_torch.metrics import miss_costs
from hirom_torch.metrics.curves import PrecisionCurve

from .. import oracles, samples, shop
from ..samples import hirom


def drawn(rng, rows):
    marginals = torch.tensor(rng.random((rows, 6)) ** 2)
    return marginals, torch.tensor(rng.random((rows, 6))) < marginals


def test_goals_match_a_search_over_thresholds():
    marginals, target = drawn(np.random.default_rng(0), 80)
    batches, thresholds = list(zip(marginals.split(30), target.split(30))), marginals.flatten().tolist()

    def predicted(miss_cost):
        return marginals > 1 / (1 + miss_cost)

    best = max(sk.f1_score(target.numpy().ravel(), (marginals >= t).numpy().ravel()) for t in thresholds)
    curve = PrecisionCurve(marginals[target].numpy())
    curve.count(marginals.numpy())
    assert sk.f1_score(target, predicted(miss_costs.best_f1_miss_cost(curve)), average="micro") == pytest.approx(best)
    assert predicted(miss_costs.miss_cost_for_size(batches, 2.5, 80)).sum() == 200
    safe = [
        t
        for t in thresholds
        if (((target & (marginals < t)).sum(1) / target.sum(1).clamp(min=1)).sum() + 1) / 81 <= 0.1
    ]
    assert torch.equal(predicted(miss_costs.miss_cost_for_miss_rate(batches, 0.1)), marginals >= max(safe))


def test_the_guarantee_holds_and_is_not_loose():
    rng = np.random.default_rng(0)
    marginals, target = drawn(rng, 20_000)
    costs = [miss_costs.miss_cost_for_miss_rate([drawn(rng, 100)], 0.2) for _ in range(200)]
    missed = [((target & (marginals <= 1 / (1 + c))).sum(1) / target.sum(1).clamp(min=1)).mean() for c in costs]
    assert 0.18 < np.mean(missed) <= 0.2


def test_tables_agree_with_direct_counts(fitted):
    folder, test = fitted("table")
    model, rows = hr.load(folder), hr.read_data(test)
    found = hr.diagnose(model, rows, miss_costs=[0.05, 30], batch_size=64, examples=["r3"])
    h, probs = model.hierarchy, model.predict_probs(rows.inputs)
    target = h.encode(rows.labels)
    for row in found.rules[found.rules["rule"].isin(["hirom", "top_down", "h_loss"])].itertuples():
        pred = model.decode(probs, row.miss_cost, rule=row.rule)
        assert row.hmc_loss == pytest.approx(float(hr.hmc_loss(pred, target, h, row.miss_cost)))
        assert row.recall == pytest.approx(sk.recall_score(target, pred, average="micro"))
    pred = model.decode(probs, 30)
    pure, purity = ~(target & ~pred).any(0), found.purity.set_index("miss_cost").loc[30]
    assert purity["iLCPT"] == pytest.approx(float((~pred)[:, pure].sum() / (~target).sum()))
    assert purity["iPrCMT"] == pytest.approx(float((target & ~pred).sum() / (~pred).sum()))
    total = float(hr.hmc_loss(model.decode(probs, found.miss_cost), target, h, found.miss_cost))
    assert [found.levels["hmc_loss"].sum(), found.labels["hmc_loss"].sum()] == pytest.approx([total, total])
    assert found.reliability["observed"] @ found.reliability["cells"] == pytest.approx(int(target.sum()))
    assert set(found.examples["r3"].query("outcome != 'false alarm'")["label"]) == set(h.names_of(target[3]))
    assert isinstance(found.plot_row("r3"), Figure)


def test_a_choice_can_be_saved_but_not_guaranteed_from_training_rows(fitted, tmp_path):
    source, test = fitted("table")
    folder, out = shutil.copytree(source, tmp_path / "model"), tmp_path / "report.html"
    assert "Use a miss cost" in hirom("diagnose", folder, test, "--out", out, "--mean_labels", 3, "--save").out
    assert hirom("evaluate", folder, test, "--json").json()["labels_per_row"] == pytest.approx(3, abs=0.01)
    result = hirom("diagnose", folder, test.with_name("train.csv"), "--out", out, "--miss_rate", 0.1, fails=True)
    assert "never saw" in result.err


def texts_in(report):
    page = report.read_text("utf-8")
    assert "<b>" not in page and "<script" not in page and not re.search(r'(src|href)="(?!data:)', page)
    drawings = [ElementTree.fromstring(base64.b64decode(data)) for data in re.findall(r'base64,([^"]+)', page)]
    return " ".join(text for drawing in drawings for text in drawing.itertext())


def test_users_text_stays_text_in_reports(tmp_path):
    odd = r"<b>x $\oops$ 茶"[1:].replace(">", "")
    frame = samples.table(120).rename(columns={"oolong": f"<b>{odd}"})
    frame = frame.assign(id=f"<b>{odd}", labels=frame["labels"].str.replace("Tea", f"<{odd}"))
    frame = frame.assign(tea=frame["labels"].str.contains("茶"))
    frame[:40].to_csv(tmp_path / "train.csv", index=False)
    frame[40:].to_csv(tmp_path / "in.csv", index=False)
    hirom("fit", "--data.train", tmp_path / "train.csv", "--out", tmp_path / "m", "--model.epochs", 1)
    hirom("diagnose", tmp_path / "m", tmp_path / "in.csv", "--out", tmp_path / "a.html")
    hirom("tree", tmp_path / "in.csv", "--target", "tea", "--predictors", f"<b>{odd}", "--out", tmp_path / "b.html")
    assert f"<{odd}" in texts_in(tmp_path / "a.html") and f"<b>{odd}" in texts_in(tmp_path / "b.html")


def test_a_dag_is_diagnosed_without_h_loss():
    h = hr.Hierarchy.from_edges(oracles.PETS)
    X, y = np.arange(40.0)[:, None], [["beagle"], ["bird"]] * 20
    found = hr.diagnose(hr.HierarchicalClassifier(hr.Linear(1), h), hr.make_rows(X, y))
    assert set(found.rules["rule"]) == {"hirom", "cssa_baseline", "top_down", "leaf"}
    assert all(isinstance(found.plot_row(row), Figure) for row in found.examples)


def test_the_tree_command(tmp_path):
    frame = samples.table(300)
    frame.assign(Tea=np.where(frame["labels"].str.contains("Tea"), "Yes", "no")).drop(columns="labels").to_csv(
        tmp_path / "a.csv", sep=";", decimal=",", index=False
    )
    frame.to_csv(tmp_path / "b.csv", index=False)
    by_column = hirom("tree", tmp_path / "a.csv", "--target", "tea", "--penalties", "[1, 5]", "--json").json()
    assert by_column == hirom("tree", tmp_path / "b.csv", "--label", "Tea", "--penalties", "[1, 5]", "--json").json()
    assert by_column["chosen"] == 1 and by_column["trees"][1]["nodes"][0]["split"]["variable"] == "oolong"
    result = hirom("tree", tmp_path / "a.csv", "--target", "tea", "--predictors", "shop", "--out", tmp_path / "r.html")
    assert result.out.startswith("No penalty can be recommended") and "Penalty 200" in texts_in(tmp_path / "r.html")


def test_a_report_tells_labels_of_one_name_apart_shows_its_rows_and_has_few_curves():
    titles = {"00": "Home", "11": "Garden", "00 > 00": "Other", "11 > 10": "Other"}
    plain = hr.Hierarchy.from_paths(shop.LEAVES)
    model = hr.fit(shop.offers(400, 0), hierarchy=hr.Hierarchy.from_edges(plain.edges, titles=titles))
    rows = shop.offers(300, 1)
    found = hr.diagnose(model, hr.make_rows(rows), examples=["3"])

    assert {"Home", "Home > Other", "Garden > Other"} <= set(found.labels["name"])
    assert "Other" not in {*found.labels["name"], *found.confusions["true label"], *found.confusions["taken for"]}
    assert rows["text"][2][:40] in found.plot_row("3").axes[0].get_title("left")

    curves = [line for line in found.plot_costs().axes[0].lines if line.get_label() != "recommended"]
    assert len(curves) == 4 and curves[0].get_label() == "HIROM, one path"
