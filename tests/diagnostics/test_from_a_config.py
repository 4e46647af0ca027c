"""A diagnosis of the model that a config fitted, and of a loader."""

import pytest
import yaml
from torch.utils.data import DataLoader, TensorDataset

import hirom_torch as hr

from .. import shop
from ..own_code import HIERARCHY, Network, points
from ..samples import hirom


def test_a_config_of_files_is_diagnosed_on_its_test_rows(tmp_path):
    shop.offers(200, 0).to_csv(tmp_path / "train.csv", index=False)
    shop.offers(200, 1).to_csv(tmp_path / "test.csv", index=False)
    data = {name: str(tmp_path / f"{name}.csv") for name in ("train", "test")}
    config = {"out": str(tmp_path / "m"), "data": data, "model": {"scorers": ["linear"]}}
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(config))
    hirom("fit", "--config", tmp_path / "c.yaml")

    goal = ["--miss_rate", 0.1, "--miss_costs", "[1, 5]", "--json"]
    direct = hirom("diagnose", tmp_path / "m", data["test"], *goal, "--out", tmp_path / "r.html").json()
    assert hirom("diagnose", "--config", tmp_path / "c.yaml", *goal, "--save").json() == direct
    assert hr.load(tmp_path / "m").miss_cost == direct["miss_cost"]
    assert "The weakest branches" in (tmp_path / "m/logs/report.html").read_text("utf-8")


def test_a_data_module_is_diagnosed_and_the_choice_is_saved(tmp_path):
    config = {
        "out": str(tmp_path / "m"),
        "data": {"class_path": "tests.own_code.Points", "init_args": {"rows": 150}},
        "model": {"backbone": {"class_path": "tests.own_code.Network", "init_args": {"width": 12}}},
        "trainer": {"max_epochs": 2},
    }
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(config))
    given = ["--config", tmp_path / "c.yaml"]
    hirom("fit", *given)

    hirom("diagnose", *given, "--mean_labels", 2, "--save", "--out", tmp_path / "r.html")
    assert hirom("test", *given, "--json").json()["labels_per_row"] == pytest.approx(2, abs=0.01)
    assert "on its test rows" in (tmp_path / "r.html").read_text("utf-8")


def test_a_diagnosis_of_a_loader_writes_its_report(tmp_path):
    model = hr.HierarchicalClassifier(Network(12), HIERARCHY)
    diagnosis = hr.diagnose(model, DataLoader(TensorDataset(*points(90, 0)), 32, shuffle=True), miss_costs=[1])
    diagnosis.write_report(tmp_path / "report.html")
    assert "Of all 90 rows" in (tmp_path / "report.html").read_text("utf-8")

    with pytest.raises(hr.InputError, match="must end in .html"):
        diagnosis.write_report(tmp_path / "rows.csv")
