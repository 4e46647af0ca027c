"""Which encoder a model keeps: none, a frozen one or a fine-tuned one."""

import logging

import lightning.pytorch as pl
import numpy as np
import pandas as pd
import pytest
import torch
from fastapi.testclient import TestClient

import hirom_torch as hr
from hirom_torch.fit_sequence import plan_fit
from hirom_torch.fitting import plan as choosing
from hirom_torch.fitting.arguments import read_arguments
from hirom_torch.recipe import Run
from hirom_torch.scorers import fit as encoders
from hirom_torch.serving import make_app

from .. import samples, shop
from ..samples import hirom
from ..training.test_processes import torchrun

pytestmark = pytest.mark.filterwarnings("ignore")

TUNING = {"epochs": 12, "backbone_lr": 0.005, "lr": 0.02}
SYNONYMS = np.array(samples.made_up_words(np.random.default_rng(5), 900)).reshape(3, -1)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    """It knows which words mean the same."""
    import transformers

    folder = tmp_path_factory.mktemp("bert")
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *SYNONYMS.ravel().tolist(), *samples.WORDS]
    transformers.BertTokenizer({word: number for number, word in enumerate(vocabulary)}).save_pretrained(folder)

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    network = transformers.BertModel(transformers.BertConfig(vocab_size=len(vocabulary), **sizes))
    network.embeddings.word_embeddings.weight.data[5:905] += torch.randn(3, 32).repeat_interleave(300, 0)
    network.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def at_hand(bert, monkeypatch, caplog):
    """It stands in for the default encoder."""
    monkeypatch.setattr("hirom_torch.inputs.tokens.fetched", lambda name: bert)
    monkeypatch.setattr(logging.getLogger("hirom_torch"), "propagate", True)
    caplog.set_level(logging.INFO, "hirom_torch")


def by_meaning(rows, seed):
    """Hardly any word comes twice."""
    rng = np.random.default_rng(seed)
    meanings = rng.choice(3, rows)
    return pd.DataFrame({"text": [rng.choice(SYNONYMS[own]) for own in meanings], "labels": meanings.astype(str)})


def by_pairs(rows, seed):
    """The label is whether two words mean the same, which no linear model of words or of their mean can tell."""
    first, second = by_meaning(rows, seed), by_meaning(rows, seed + 100)
    is_same = first["labels"] == second["labels"]
    return pd.DataFrame({"text": first["text"] + " " + second["text"], "labels": np.where(is_same, "like", "unlike")})


def test_the_default_encoder_stays_only_for_a_clear_gain(at_hand, tmp_path):
    model = hr.fit(by_meaning(150, 0), out=tmp_path)
    assert shop.first_is_right(hr.load(tmp_path), by_meaning(200, 1)) > 0.95
    assert model.settings["encoder"] == encoders.SENTENCE_ENCODER
    assert shop.first_is_right(hr.fit(by_meaning(150, 0), encoder="none"), by_meaning(200, 1)) < 0.6

    without = hr.fit(shop.offers(400, 0))
    assert without.backbone.encoder is None and "regression" in without.settings["scorer_accuracy"]
    assert without.state_dict().keys() == hr.fit(shop.offers(400, 0), encoder="none").state_dict().keys()


def test_one_line_says_why_no_encoder_is_tried(at_hand, caplog, monkeypatch):
    def reason(rows):
        caplog.clear()
        assert hr.fit(rows).backbone.encoder is None
        [line] = [message for message in caplog.messages if "encoder" in message]
        assert "--model.encoder" in line
        return line

    assert "nothing to gain" in reason(shop.offers(600, 0, leaves=4, noise=0))
    thai = shop.offers(200, 0)
    thai["text"] = thai["text"].str.translate({code: code - ord("a") + 0xE01 for code in range(ord("a"), ord("z"))})
    assert "cannot read these texts" in reason(thai)

    monkeypatch.setattr(encoders, "CHARACTERS_A_MINUTE", 200)
    assert "over a minute" in reason(by_meaning(150, 0))


@pytest.mark.parametrize(
    "is_quick, pairs, is_tried", [(True, 10**6, True), (False, 10**6, False), (True, 10**3, False)]
)
def test_a_quick_cpu_tries_more_text_unless_the_labels_take_the_time(is_quick, pairs, is_tried, at_hand, monkeypatch):
    monkeypatch.setattr(encoders, "CHARACTERS_A_MINUTE", 1_000)
    monkeypatch.setattr(encoders, "PAIRS_A_MINUTE", pairs)
    monkeypatch.setattr(encoders, "is_faster_in", lambda dtype: is_quick)
    assert (hr.fit(by_meaning(150, 0)).backbone.encoder is not None) == is_tried


def test_a_fit_goes_on_where_the_encoder_cannot_be_fetched(tmp_path):
    by_meaning(150, 0).to_csv(tmp_path / "rows.csv", index=False)
    options = ["fit", "--data.train", tmp_path / "rows.csv", "--out", tmp_path / "model"]

    assert hirom(*options).err.count("No sentence encoder is tried: cannot load") == 1
    assert "encoder" not in hirom(*options, "--model.encoder", "none").err
    assert "cannot load" in hirom(*options, "--model.scorers", "[fine_tuned, linear]", fails=True).error


@pytest.fixture(scope="module")
def tuned(bert, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    by_pairs(500, 0).to_csv(folder / "rows.csv", index=False)
    options = [part for name, value in TUNING.items() for part in (f"--model.{name}", value)]
    options += ["--model.encoder", bert, "--model.scorers", "[fine_tuned, linear, regression]"]
    return folder, options, hirom("fit", "--data.train", folder / "rows.csv", "--out", folder / "model", *options)


def test_held_out_rows_choose_the_tuned_encoder_where_it_gains(tuned, bert):
    folder, _, result = tuned
    assert [line.split()[::2] for line in result.out.splitlines() if "fine_tuned" in line] == [["fine_tuned", "kept"]]
    assert shop.first_is_right(hr.load(folder / "model"), by_pairs(200, 1)) > 0.9

    ruined = hr.fit(by_meaning(150, 0), backbone=bert, scorers=["fine_tuned", "regression"], backbone_lr=5.0, epochs=2)
    assert ruined.settings["scorers"] == ["regression"] and "fine_tuned" in ruined.settings["scorer_accuracy"]
    assert shop.first_is_right(ruined, by_meaning(200, 1)) > 0.95


def test_a_tuned_model_explains_serves_and_updates(tuned):
    model = hr.load(tuned[0] / "model")
    text = f"{SYNONYMS[0, 0]} {SYNONYMS[1, 0]}"
    reply = TestClient(make_app(model)).post("/predict", json={"rows": [{"text": text}], "explain": True})
    [row] = reply.json()["rows"]
    assert row["labels"] == ["unlike"] and {*row["explanation"]} <= {*text.split()} and row["explanation"]

    new = pd.DataFrame(
        {"text": [f"{one} {other}" for one in samples.WORDS for other in samples.WORDS], "labels": "tea"}
    )
    for rows in (new, pd.concat([by_pairs(500, 0), new])):
        updated = hr.fit(rows, init_from=model)
        assert updated.predict(["oolong oolong"]) == [["tea"]] and "validation" not in updated.settings
        assert shop.first_is_right(updated, by_pairs(200, 1)) > 0.9


class Interrupt(pl.Callback):
    def on_train_epoch_start(self, trainer, task):
        if trainer.current_epoch == 5:
            raise KeyboardInterrupt


def test_fine_tuning_resumes_to_the_same_model(tuned, tmp_path):
    folder, options, _ = tuned
    command = ["fit", "--data.train", folder / "rows.csv", "--out", tmp_path, *options, "--checkpoint_seconds", 0]
    assert hirom(*command, "--trainer.callbacks", f"{__name__}.Interrupt", fails=True).status == 130
    assert "Resuming" in hirom(*command, "--resume").err

    texts = by_pairs(20, 1)["text"].tolist()
    found, expected = (hr.load(own).predict_probs(texts) for own in (tmp_path, folder / "model"))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_two_processes_fine_tune_among_the_scorers(tuned, tmp_path):
    folder, options, _ = tuned
    torchrun("-m", "hirom_torch", "fit", "--data.train", folder / "rows.csv", "--out", tmp_path, *options)
    model = hr.load(tmp_path)
    assert "fine_tuned" in model.settings["scorers"] and shop.first_is_right(model, by_pairs(200, 1)) > 0.9


@pytest.mark.parametrize(
    "options, is_one_network, is_tuned",
    [
        ({}, False, True),
        ({"backbone": "some/encoder"}, False, True),
        ({"encoder": "some/encoder"}, False, True),
        ({"encoder": "none"}, False, False),
        ({"scorers": ["linear", "regression"]}, False, False),
        ({"backbone": "some/encoder", "freeze": True}, False, False),
        ({"backbone": "some/encoder", "freeze": False}, True, True),
        ({"backbone": "some/encoder", "lora_rank": 4}, True, True),
        ({"backbone": "some/encoder", "head": "flat"}, True, True),
        ({"backbone": "ngram"}, True, False),
    ],
)
def test_cuda_only_adds_a_candidate_unless_one_network_is_asked_for(options, is_one_network, is_tuned, monkeypatch):
    monkeypatch.setattr(choosing, "device_of", lambda run: torch.device("cuda"))
    _, plan, _ = plan_fit(*read_arguments(shop.offers(50, 0), None, options, Run()), Run())

    assert isinstance(plan, choosing.NetworkPlan) == is_one_network
    assert (plan.recipe.freeze is False if is_one_network else plan.tries_tuning) == is_tuned


def test_the_loggers_get_the_settings_that_were_used(tmp_path):
    import yaml

    samples.table().to_csv(tmp_path / "rows.csv", index=False)
    options = ["--model.backbone", "mlp", "--trainer.max_epochs", 1]
    hirom("fit", "--data.train", tmp_path / "rows.csv", "--out", tmp_path / "model", *options)

    logged, config = (
        yaml.safe_load(next(tmp_path.rglob(name)).read_text()) for name in ("hparams.yaml", "config.yaml")
    )
    assert logged["lr"] == config["model"]["lr"] == hr.load(tmp_path / "model").settings["lr"] == 0.008
