"""An update inherits what the earlier model was told, and says what changed."""

from pathlib import Path

import pytest

import hirom_torch as hr

from .. import samples, shop
from ..samples import hirom

pytestmark = pytest.mark.filterwarnings("ignore")

KINDS = {"scorers": {}, "network": {"backbone": "ngram", "members": 2, "epochs": 3}}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inheriting")
    for name, rows, seed in [("train", 200, 0), ("held", 300, 1), ("few", 20, 2)]:
        shop.offers(rows, seed).to_csv(folder / f"{name}.csv", index=False)
    return folder


def update(files, source, out, rows, *options, fails=False):
    train = files / "few.csv" if rows == "few" else f"[{files / 'train.csv'}, {files / 'few.csv'}]"
    return hirom("fit", "--data.train", train, "--init_from", source, "--out", out, *options, fails=fails)


@pytest.mark.parametrize("rows", ["few", "all"])
@pytest.mark.parametrize("kind", KINDS)
def test_what_a_fit_was_told_lasts_through_two_updates(kind, rows, files, tmp_path):
    told = {"miss_cost": 20, "unknown_below": True, "calibrate": False, "exclusive": False}
    first = hr.fit(files / "train.csv", out=tmp_path / "0", **told, **KINDS[kind])
    for number in (1, 2):
        said = update(files, tmp_path / str(number - 1), tmp_path / str(number), rows).err

    model = hr.load(tmp_path / "2")
    assert (model.miss_cost, model.unknown_below, model.exclusive) == (20, True, False)
    assert model.settings["told"] == first.settings["told"] and (model.slope == 1).all()
    assert model.settings.get("backbone") == KINDS[kind].get("backbone")
    assert "Kept from the earlier model" in said and "miss_cost 20" in said

    said = update(
        files, tmp_path / "2", tmp_path / "3", rows, "--model.miss_cost", "balanced", "--data.unknown_below", "false"
    ).err
    model = hr.load(tmp_path / "3")
    assert model.miss_cost == model.miss_costs["balanced"] and not model.unknown_below
    assert "miss_cost from 20 to" in said and "unknown_below from True" in said


@pytest.mark.parametrize("rows", ["few", "all"])
def test_what_diagnose_saved_lasts(rows, files, tmp_path):
    hr.fit(files / "train.csv", out=tmp_path / "0")
    hirom("diagnose", tmp_path / "0", files / "held.csv", "--miss_rate", 0.02, "--save", "--out", tmp_path / "a.html")
    saved = hr.load(tmp_path / "0")

    said = update(files, tmp_path / "0", tmp_path / "1", rows).err
    update(files, tmp_path / "1", tmp_path / "2", rows)
    for model in (hr.load(tmp_path / "1"), hr.load(tmp_path / "2")):
        assert (model.miss_cost, model.rule) == (saved.miss_cost, saved.rule)
    assert saved.miss_cost != saved.miss_costs["best_f1"] and "--miss_rate 0.02 --save" in said


def test_a_rule_and_a_miss_cost_that_a_program_set_last_and_others_are_found_anew(files):
    model = hr.fit(files / "train.csv")
    noisy = shop.offers(200, 3).assign(labels=shop.offers(200, 4)["labels"])
    noisy.to_csv(files / "noisy.csv", index=False)
    train = [str(files / "train.csv"), str(files / "noisy.csv")]

    new = hr.fit(train, init_from=model, exclusive=False)
    assert new.miss_cost == new.miss_costs["best_f1"] != model.miss_cost and new.rule == "non_empty"

    model.rule, model.miss_cost = "leaf", 4.5
    new = hr.fit(files / "few.csv", init_from=hr.fit(train, init_from=model))
    assert (new.rule, new.miss_cost) == ("leaf", 4.5)


def test_a_released_model_passes_on_what_it_was_told():
    earlier = hr.load(Path(__file__).parents[1] / "released_models/c12ea56/linear")
    earlier.rule, earlier.miss_cost = "top_down", 21.0
    new = hr.fit(samples.table(12, 3).assign(labels=["beagle", "bird"] * 6), init_from=earlier)
    assert (new.unknown_below, new.rule, new.miss_cost) == (True, "top_down", 21)


def test_an_update_keeps_its_encoder_in_its_settings_and_refuses_another_network(files, tmp_path):
    bert = str(samples.write_transformer(tmp_path / "bert"))
    model = hr.fit(samples.texts(60), encoder=bert)
    assert hr.fit(samples.texts(10, 1), init_from=model, encoder=bert).settings["encoder"] == bert
    assert hr.fit(samples.texts(10, 1), init_from=model).settings["encoder"] == bert

    for option in ({"encoder": "none"}, {"backbone": "ngram"}, {"hidden": [3]}):
        with pytest.raises(hr.InputError, match=f"keeps the earlier model's {next(iter(option))}"):
            hr.fit(samples.texts(10, 1), init_from=model, **option)


def test_the_trainers_limit_changes_no_choice_of_scorer(files):
    plain, limited = (hr.fit(files / "train.csv", trainer=trainer) for trainer in ({}, {"max_epochs": 3}))
    assert limited.settings["scorer_accuracy"] == plain.settings["scorer_accuracy"]


def test_a_rule_that_does_not_exist_is_refused_at_once():
    model = hr.HierarchicalClassifier(hr.Linear(2), hr.Hierarchy(["a"]))
    with pytest.raises(hr.InputError, match="rule must be one of .*found 'compleet'"):
        model.rule = "compleet"
    assert model.rule == "hirom"


@pytest.mark.parametrize("kind", KINDS)
def test_many_new_rows_calibrate_an_update_and_a_few_leave_that_alone(kind):
    model = hr.fit(shop.offers(200, 0), **KINDS[kind])
    assert "validation" not in hr.fit(shop.offers(100, 1), init_from=model).settings

    noisy = shop.offers(1_500, 2)
    noisy.loc[::2, "labels"] = shop.offers(750, 3)["labels"].to_numpy()
    new = hr.fit(noisy[:900], init_from=model)
    scores = hr.evaluate(new, hr.make_rows(noisy[900:]))

    assert new.settings["validation"]["rows"] == pytest.approx(180, abs=10)
    assert scores["confidence"] == pytest.approx(scores["precision_at_1"], abs=0.12)
    assert new.training_rows >= (1_100 if kind == "scorers" else 850)


def test_rates_go_with_their_optimizer_and_epochs_with_their_limit(files, tmp_path):
    network = ["--model.backbone", "ngram", "--model.members", 1, "--data.train", files / "few.csv"]
    hirom("fit", *network, "--model.lr", 0.02, "--model.epochs", 1, "--trainer.max_epochs", 3, "--out", tmp_path / "0")

    own = ["--optimizer", "SGD", "--optimizer.lr", 0.3, "--model.weight_decay", 0.1, "--trainer.max_epochs", 2]
    update(files, tmp_path / "0", tmp_path / "1", "few", *own)
    assert "To go on with the earlier optimizer" in update(files, tmp_path / "1", tmp_path / "2", "few").err

    first, second = (hr.load(tmp_path / name).settings for name in "01")
    assert (first["epochs"], second["epochs"]) == (1, 2) and second["told"] == {}


def test_coarse_rows_alone_leave_the_leaves_as_sure_as_they_were():
    model = hr.fit(shop.offers(400, 0), scorers=["linear"], unknown_below=True)
    coarse = shop.offers(800, 1)
    new = hr.fit(coarse.assign(labels=coarse["labels"].str.split(" > ").str[0]), init_from=model)

    before, after = (hr.evaluate(own, hr.make_rows(shop.offers(500, 2))) for own in (model, new))
    for name in ("accuracy", "confidence", "exact_match"):
        assert after[name] > before[name] - 0.03
