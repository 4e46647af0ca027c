"""What must be true of every model, on rows that it has not seen."""

import json
import shutil
from functools import cached_property

import numpy as np
import pytest
import torch
from fastapi.testclient import TestClient

import hirom_torch as hr
from hirom_torch.serving import make_app

from ..samples import hirom
from .judging import SIGMAS, Prices, margin, mean
from .user import HELD_OUT_ROWS, TRAINING_ROWS

FRESH_ROWS = 3_000
DIAGNOSED_ROWS = 1_500
COMPARED_ROWS = 300
MISS_COSTS = (1, 3, 10, 30, 100, 300, 1_000)
MISS_RATE = 0.1
TIE = 1e-4  # of a row's risk, within which rounding may pick another answer


class Checks:
    """Each public method is one check."""

    def __init__(self, user, model):
        self.user = user
        self.world = user.world
        self.case = user.case
        self.model = model
        self.fresh = self.world.draw(FRESH_ROWS)
        self.diagnosed = self.world.draw(DIAGNOSED_ROWS)
        self.few = self.fresh[:COMPARED_ROWS]
        self.raw = user.raw(self.fresh)

    def the_model_is_of_the_kind_asked_for(self):
        assert list(self.model.hierarchy.names) == self.world.names
        assert self.model.exclusive == ("several_paths" not in self.case)
        assert self.model.unknown_below == ("coarse" in self.case)
        if self.case.learner in ("scorers", "label_tree"):
            assert bool(self.model.backbone.config["candidates"]) == ("many_labels" in self.case)

    def confidence_is_near_accuracy(self):
        is_right, confidence = self._first_labels
        weights = self.fresh.weights
        allowed = margin(is_right - confidence, weights, self._calibration_rows)
        assert mean(confidence, weights) == pytest.approx(mean(is_right, weights), abs=allowed)

    def the_closing_line_is_near_the_true_accuracy(self):
        closing, (is_right, _), weights = self.model.settings["validation"], self._first_labels, self.fresh.weights
        allowed = margin(is_right, weights, self._calibration_rows)
        assert closing["precision_at_1"] == pytest.approx(mean(is_right, weights), abs=allowed)

        ends = self.world.most_specific(self.fresh.truth)
        blind = ends[:, (weights @ ends).argmax()]
        # Among nearly equal leaves, the training rows may favour another.
        least = np.sort(weights @ ends)[-4] / weights.sum()
        allowed = margin(blind, weights, self._calibration_rows)
        assert max(least - allowed, 1e-9) < closing["blind_precision_at_1"] < mean(blind, weights) + allowed

    def risk_is_near_the_real_loss(self):
        """A model that is not the true one also errs by a share of the loss, most where rare labels decide it."""
        rows = self.fresh.fully_labelled()

        # An exclusive network has one temperature. Matched to a thousand leaves, it leaves the top levels too timid.
        is_network = self.case.learner in ("network", "loaders")
        least = 1 / 3 if is_network and self.model.exclusive and "many_labels" in self.case else 0
        for miss_cost, share in [(None, 0.1), (self.model.miss_costs["balanced"], 0.25)]:
            prices = self._prices(miss_cost)
            pred = self.model.decode(self._probs, miss_cost).numpy()
            losses, risks = prices.losses(pred, rows.truth), prices.losses(pred, self._marginals)

            loss = mean(losses, rows.weights)
            allowed = margin(losses - risks, rows.weights, self._calibration_rows) + max(share, least) * loss
            assert mean(risks, rows.weights) == pytest.approx(loss, abs=allowed), f"at the miss cost {miss_cost}"

    def the_loss_is_never_above_the_blind_one(self):
        training, rows = self.user.training, self.fresh
        frequencies = (training.weights @ training.written) / (training.weights @ training.is_checked)
        if "coarse" in self.case:  # only rows that reach a level say how often its labels are true
            reach = np.stack([training.written[:, self.world.depth == level].any(1) for level in (1, 2, 3)], 1)
            frequencies /= (training.weights @ reach)[self.world.depth - 1] / training.weights.sum()

        for miss_cost in MISS_COSTS:
            prices = self._prices(miss_cost)
            own = prices.losses(self.model.decode(self._probs, miss_cost, rule="hirom").numpy(), rows.truth)
            blind = prices.losses(np.tile(prices.blind_answer(frequencies), (len(rows), 1)), rows.truth)

            # Where the features help, being level with the baseline would be a fault too.
            allowed = margin(own - blind, rows.weights) * (1 if miss_cost > 10 else -1)
            assert mean(own, rows.weights) <= mean(blind, rows.weights) + allowed, f"at the miss cost {miss_cost}"

    def the_miss_rate_holds_for_the_saved_model(self):
        """Labels with a miss cost of their own keep it, so what they lose comes on top."""
        truth, priced = self.fresh.truth, list(self.world.miss_costs)
        lost = truth & ~self.model.decode(self._probs, rule="hirom").numpy()
        miss_rate = MISS_RATE + float((lost[:, priced].sum(1) / truth.sum(1)).mean())
        try:
            saved = self._diagnosed_and_saved(miss_rate=miss_rate)
        except hr.InputError as error:
            assert "confusions" in self.case and "confusion_costs" in str(error), error
            return

        # It is promised both for a row and for a unit of weight, so the worse of the two must come out near it.
        weightings = [np.ones(FRESH_ROWS), self.fresh.weights]
        missed = (truth & ~self.world.closed(saved.predict(self.raw))).sum(1) / truth.sum(1)
        allowed = margin(missed, self.fresh.weights, self._wholly_known(DIAGNOSED_ROWS))
        assert max(mean(missed, weights) for weights in weightings) == pytest.approx(miss_rate, abs=allowed)

    def accepted_rows_and_safe_labels_are_right_as_often_as_promised(self):
        """The precision is one that the surer rows reach and all rows do not, so that the threshold matters."""
        rows = self.fresh
        records = hr.answer(self.model, self.raw)
        is_right = (self.world.closed(own["labels"] for own in records) == rows.truth).all(1)
        precision = round(float(is_right.mean() + min(is_right.mean() / 4, 0.1)), 3)

        saved = self._diagnosed_and_saved(precision=precision)
        assert (saved.rule, saved.miss_cost) == (self.model.rule, self.model.miss_cost)
        assert [own["labels"] for own in hr.answer(saved, self.raw[:100])] == [own["labels"] for own in records[:100]]

        records = hr.answer(saved, self.raw)
        is_accepted = np.array([own["accepted"] for own in records])
        assert is_accepted.mean() > 0.05
        safe = [
            rows.truth[row, int(own["safe_label"][1:])]
            for row, own in enumerate(records)
            if own["safe_label"] and not own["accepted"]
        ]
        diagnosed = self._wholly_known(DIAGNOSED_ROWS)
        for name, verdicts in {"accepted rows": is_right[is_accepted], "safe labels": safe}.items():
            # The promise itself may fail one time in ten, by a share of the error on the diagnosed rows.
            variance = precision * (1 - precision) * len(verdicts) * (1 + 0.5 * FRESH_ROWS / diagnosed)
            assert np.sum(verdicts) >= precision * len(verdicts) - SIGMAS * np.sqrt(variance), name

    def every_way_to_predict_gives_one_answer(self):
        folder, raw = self.user.folder, self.user.raw(self.few)
        answers = {
            "predict": self.model.predict(raw),
            "answer": [own["labels"] for own in hr.answer(self.model, raw, top_k=3)],
            "a reloaded model": hr.load(folder / "model").predict(raw),
        }

        rows = [{"features": row} for row in raw.tolist()] if self.user.has_loaders else raw.to_dict("records")
        with TestClient(make_app(hr.load(folder / "model"))) as client:
            reply = client.post("/predict", json={"rows": rows})
        answers["the server"] = [own["labels"] for own in reply.json()["rows"]]

        self.few.inputs.to_csv(folder / "new.csv", index=False)
        hirom("predict", folder / "model", folder / "new.csv", "--out", folder / "new.jsonl")
        answers["the command"] = [json.loads(line)["labels"] for line in (folder / "new.jsonl").open()]

        for way, names in answers.items():
            self._assert_as_decoded(self.world.closed(names), way)

    def complete_answers_end_at_leaves_and_agree_too(self):
        """Every true row does, whatever coarse rows and unknown cells make of it."""
        raw = self.user.raw(self.few)
        pred = self.model.decode(self._probs[: len(raw)], rule="complete").numpy()
        assert pred.any(1).all() and (self.world.depth[self.world.most_specific(pred).any(0)] == 3).all()

        answered = self.world.closed(hr.load(self.user.folder / "model").predict(raw, rule="complete"))
        assert (answered != pred).any(1).mean() < 0.01

    def the_export_gives_that_answer_too(self):
        path, raw = self.user.folder / "model.pt2", self.user.raw(self.few)
        if "dag" in self.case and "confusions" in self.case and "several_paths" in self.case:
            with pytest.raises(hr.InputError, match="on a DAG.*confusion_costs"):  # it takes a minimum cut
                hr.export(self.model, path)
            return

        hr.export(self.model, path)
        x = self.model.prepare(raw)
        with torch.no_grad():
            _, marginals, pred = torch.export.load(path).module()(*(x if isinstance(x, tuple) else [x]))
        np.testing.assert_allclose(marginals, self._marginals[: len(raw)], atol=1e-4)
        self._assert_as_decoded(pred.numpy(), "the export")

    def evaluate_and_compare_give_the_true_scores(self):
        rows, model = self.few, self.model
        labelled = self.user.labelled(rows, model)
        scores = hr.evaluate(model, labelled)
        table = hr.compare(model, self.user.folder / "model", labelled)

        for name, value in self._scores(rows, self._decoded, self._prices(None)).items():
            assert scores[name] == pytest.approx(value, rel=0.01), f"{name} of evaluate"
            if name in table.index:
                assert table.loc[name, ["old", "new"]].tolist() == pytest.approx([scores[name]] * 2, rel=1e-4), name
        assert table.loc["accuracy", "new"] == pytest.approx(scores["accuracy"], rel=1e-4)
        assert table.attrs["verdict"].startswith("Neither")

        # Coarse rows and unknown cells leave fewer rows to judge by, and must not shift the score.
        (is_right, _), weights = self._first_labels, self.fresh.weights
        allowed = margin(is_right, weights, self._wholly_known(DIAGNOSED_ROWS))
        accuracy = hr.evaluate(model, self._diagnosed_rows)["accuracy"]
        assert accuracy == pytest.approx(mean(is_right, weights), abs=allowed)

    def diagnose_gives_the_scores_of_evaluate(self):
        """It counts each row once."""
        labelled = self.user.labelled(self.few.unweighted(), self.model)
        diagnosis = hr.diagnose(self.model, labelled, precision=0.5, miss_costs=[30])
        table = diagnosis.rules.set_index(["rule", "miss_cost"])

        own = hr.evaluate(self.model, labelled)
        assert diagnosis.coverage["precision"].iloc[-1] == pytest.approx(own["exact_match"], abs=0.005)

        scores = own if "label_costs" in self.case else hr.evaluate(self.model, labelled, 30)
        miss_cost = self.model.miss_cost if "label_costs" in self.case else 30
        for name in ("hmc_loss", "precision", "recall"):
            assert table.loc[(diagnosis.rule, miss_cost), name] == pytest.approx(scores[name], rel=0.01), name

    def compare_judges_an_update_and_the_earlier_model_by_one_truth(self):
        if not (earlier := self.user.earlier) or self.user.has_loaders:  # a batch's columns are one model's
            return

        rows, is_common = self.few if self.case.has_label_columns else self.few.fully_labelled(), self.world.is_old
        table = hr.compare(earlier, self.model, str(self.user.file(rows)), 2)
        prices = Prices(self.world, 2, among=is_common)
        for side, model in {"old": earlier, "new": self.model}.items():
            pred = self.world.closed(model.predict(rows.inputs, miss_cost=2))
            loss = mean(prices.losses(pred, rows.written, rows.is_known & is_common), rows.weights)
            assert table.loc["hmc_loss", side] == pytest.approx(loss, rel=0.01), side

    @cached_property
    def _probs(self):
        return self.model.predict_probs(self.raw)

    @cached_property
    def _marginals(self):
        return self.model.marginals(self._probs).numpy()

    @cached_property
    def _decoded(self):
        return self.model.decode(self._probs[: len(self.few)]).numpy()

    @cached_property
    def _first_labels(self):
        """Whether each row's first label is one of its most specific, and its stated probability."""
        names, confidence = zip(*(row[0] for row in self.model.rank(self.raw, 1)))
        ends = self.world.most_specific(self.fresh.truth)
        return ends[np.arange(len(ends)), [int(name[1:]) for name in names]] * 1.0, np.array(confidence)

    @cached_property
    def _diagnosed_rows(self):
        return self.user.labelled(self.diagnosed, self.model)

    @property
    def _calibration_rows(self):
        """The fewest that a fit of this kind holds out. An update on files takes a fifth of its rows."""
        if "update" in self.case and not self.user.has_loaders:
            return self._wholly_known(TRAINING_ROWS / 5)
        return self._wholly_known(HELD_OUT_ROWS if self.case.learner in ("network", "loaders") else TRAINING_ROWS / 2)

    def _wholly_known(self, rows):
        return rows * self.fresh.is_known.all(1).mean()

    def _prices(self, miss_cost):
        """None stands for the model's own."""
        return Prices(self.world, miss_cost or self.model.miss_cost, by_label=miss_cost is None)

    def _scores(self, rows, pred, prices):
        hits, answered, true = (
            rows.weights @ (sets & rows.is_known).sum(1) for sets in (pred & rows.written, pred, rows.written)
        )
        return {
            "hmc_loss": mean(prices.losses(pred, rows.written, rows.is_known), rows.weights),
            "risk": mean(prices.losses(pred, self._marginals[: len(rows)], rows.is_known), rows.weights),
            "micro_f1": 2 * hits / (answered + true),
        }

    def _assert_as_decoded(self, pred, way):
        marginals, prices = self._marginals[: len(pred)], self._prices(None)
        assert (pred != self._decoded).any(1).mean() < 0.01, way
        np.testing.assert_allclose(*(prices.losses(own, marginals) for own in (pred, self._decoded)), TIE, err_msg=way)

    def _diagnosed_and_saved(self, **goal):
        [(name, value)] = goal.items()
        folder = self.user.folder / name
        shutil.copytree(self.user.folder / "model", folder, dirs_exist_ok=True)
        if self.case.learner == "label_tree" and "label_costs" in self.case:  # a report takes too long for every case
            rows = self.user.file(self.diagnosed)
            hirom("diagnose", folder, rows, f"--{name}", value, "--save", "--out", folder / "report.html")
            return hr.load(folder)

        model = hr.load(folder)
        diagnosis = hr.diagnose(model, self._diagnosed_rows, miss_costs=[1], **goal)
        model.rule = diagnosis.rule
        if name == "precision":
            model.acceptance = diagnosis.acceptance
        else:
            model.miss_cost = diagnosis.miss_cost
        model.save(folder)
        return hr.load(folder)


NAMES = [name for name in vars(Checks) if not name.startswith("_")]
