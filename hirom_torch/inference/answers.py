"""A model's answers as records, one a row, which files and the server share."""

import warnings
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._util.checks import check_count
from ..costs import PerLabel, confusions_of, per_label, prices
from ..data.rows import take
from ..decoding.acceptance import Acceptance, Answers
from ..decoding.predictions import Labels, Predictions
from ..errors import InputError, InputWarning
from ..familiarity import HOW_TO_GET_IT, UNFAMILIAR
from ..inputs import kind_of
from ..model import HierarchicalClassifier
from .predictor import Predictor, accept

Record = dict[str, Any]
Columns = dict[str, list[Any]]
Likely = list[list[tuple[int, float]]]

DOUBT = ""  # the field of a record's `Doubt`, which is never written
MOST_PARTS = 5
LEAST_SHARE = 0.1  # of the strongest part's effect


class Doubt(NamedTuple):
    """How little a row is worth checking.

    With one path a row, `margin` is how far its best `label` is ahead of the second, in probability. With several, two
    likely labels may both be true, so it is minus the answer's expected loss, and there is no `label`.
    """

    margin: float
    label: int | None = None


def answer(
    model: HierarchicalClassifier,
    raw: Any,
    *,
    top_k: int | None = None,
    explain: bool = False,
    only: Labels = None,
    exclude: Labels = None,
    miss_cost: PerLabel | str | None = None,
    max_labels: int | None = None,
    rule: str | None = None,
    min_familiarity: float | None = None,
) -> list[Record]:
    """All that `hirom predict` writes about a row, for rows in memory.

    Args:
        model: A fitted model.
        raw: What `model.predict` takes: texts, images, an array, a DataFrame or dictionaries.
        top_k: How many ranked labels to add.
        explain: Whether to add the words or columns that spoke for the answer.
        only: Branches to answer from.
        exclude: Branches never to answer from.
        miss_cost: As in `model.decode`.
        max_labels: As in `model.decode`.
        rule: As in `model.decode`.
        min_familiarity: Rows below it get no label.

    Returns:
        For each row `labels` and `probabilities`. A model from `fit` adds `familiarity`, the share of held-out
        training rows that looked stranger, and one with an `acceptance` adds `accepted` and `safe_label`. On request
        `ranked`, `ranked_probabilities` and `explanation` follow, and display names where labels are codes.

    >>> record = hr.answer(model, ["green tea"], explain=True)[0]
    >>> record["labels"], record["explanation"]
    (['Drinks > Tea'], ['tea'])
    """
    decoding: dict[str, Any] = {"miss_cost": miss_cost, "max_labels": max_labels, "rule": rule}
    answerer = Answerer(model, top_k, explain, only, exclude, min_familiarity, **decoding)
    return answerer(accept(model, raw))


def checked_min_familiarity(model: HierarchicalClassifier, value: float | None) -> float:
    if value is not None and not 0 <= value <= 1:
        raise InputError(f"min_familiarity must lie between 0 and 1, such as {UNFAMILIAR}; found {value}")
    if value and model.familiarity is None:
        raise InputError(f"min_familiarity needs a model that has familiarity, and this one has none. {HOW_TO_GET_IT}")
    return value or 0.0


class Answerer:
    """Checks the arguments of `answer` once, and then answers any number of rows.

    Attributes:
        fields: The type of each field that a record has.
    """

    def __init__(
        self,
        model: HierarchicalClassifier,
        top_k: int | None = None,
        explain: bool = False,
        only: Labels = None,
        exclude: Labels = None,
        min_familiarity: float | None = None,
        with_doubt: bool = False,
        **decoding: Any,
    ) -> None:
        self.model = model
        self.top_k = min(check_count(top_k or 0, "top_k"), len(model.hierarchy))
        self.explain = explain
        self.min_familiarity = checked_min_familiarity(model, min_familiarity)

        self.predictor = Predictor(model, k=max(self.top_k, 1 + with_doubt), only=only, exclude=exclude, **decoding)
        self.decoding = self.predictor.decoding
        self.acceptance = self._acceptance()

        fields: dict[str, Any] = {"labels": list[str], "probabilities": list[float], "names": list[str]}
        if model.familiarity:
            fields |= {"familiarity": float}
        if self.acceptance:
            fields |= {"accepted": bool, "safe_label": str, "safe_name": str}
        if self.top_k:
            fields |= {"ranked": list[str], "ranked_probabilities": list[float], "ranked_names": list[str]}
        if explain:
            fields |= {"explanation": list[str]}
        self.fields = {name: kind for name, kind in fields.items() if model.hierarchy.has_titles or "name" not in name}
        self.keys = [*self.fields, *[DOUBT] * with_doubt]

    def __call__(self, inputs: Any) -> list[Record]:
        """For inputs as a reader returns them."""
        records: list[Record] = []
        for predictions in self.predictor.in_batches(inputs, with_familiarity=True):
            columns = self._columns(predictions, inputs, first_row=len(records))
            records += (dict(zip(self.keys, row)) for row in zip(*(columns[name] for name in self.keys)))
        return records

    def _acceptance(self) -> Acceptance | None:
        acceptance = self.model.acceptance
        if acceptance is None:
            return None

        given = {name: value for name, value in self.decoding.items() if value is not None and name != "time_limit"}
        guaranteed = (
            per_label(self.model.label_miss_costs, "miss_cost", self.model.hierarchy, acceptance.miss_cost)
            if self.model.label_miss_costs
            else acceptance.miss_cost
        )
        is_plain = given.keys() == {"miss_cost", "rule"} and not self.predictor.branches
        if is_plain and given["rule"] == acceptance.rule and np.all(np.asarray(given["miss_cost"] == guaranteed)):
            return acceptance

        message = (
            f"accepted and safe_label are left out: their guarantee holds only for the rule {acceptance.rule} at miss "
            f"cost {acceptance.miss_cost:.4g}, with no further limits"
        )
        warnings.warn(message, InputWarning, stacklevel=4)
        return None

    def _columns(self, predictions: Predictions, inputs: Any, first_row: int) -> Columns:
        pred = predictions.decode(**self.decoding)
        if self.min_familiarity:
            pred &= torch.from_numpy(predictions.familiarity >= self.min_familiarity)[:, None]  # type: ignore[operator]
        chosen = [sorted(row, key=lambda pair: -pair[1]) for row in predictions.chosen(pred)]
        columns = self._named(chosen, "labels", "probabilities", "names")

        if predictions.familiarity is not None:
            columns["familiarity"] = (np.floor(predictions.familiarity * 1e4 + 1e-9) / 1e4).tolist()
        if self.acceptance:
            columns |= self._accepted(self.acceptance, predictions, pred, chosen)
        if self.top_k:
            columns |= self._named(predictions.ranked(self.top_k), "ranked", "ranked_probabilities", "ranked_names")
        if DOUBT in self.keys:
            columns[DOUBT] = self._doubts(predictions, pred)
        if self.explain:
            columns["explanation"] = [
                explanation(self.model, take(inputs, slice(row, row + 1)), [label for label, _ in labels])
                for row, labels in enumerate(chosen, first_row)
            ]
        return columns

    def _doubts(self, predictions: Predictions, pred: Tensor) -> list[Doubt]:
        hierarchy = self.model.hierarchy
        if hierarchy.is_exclusive:
            best = [[*row, (-1, 0.0), (-1, 0.0)] for row in predictions.ranked(2)]
            return [Doubt(first[1] - second[1], first[0]) for first, second, *_ in best]

        marginals = predictions.marginals
        price = prices(hierarchy, pred.device, self.decoding["miss_cost"], self.decoding.get("costs"))
        miss, false_alarm = map(predictions.at_candidates, price)
        risks = torch.where(pred, false_alarm * (1 - marginals), miss * marginals).sum(1)
        if confusions := confusions_of(hierarchy, pred.device, self.decoding.get("confusion_costs")):
            risks += confusions.charged(pred, marginals)
        return [Doubt(-risk) for risk in risks.tolist()]

    def _named(self, rows: Likely, labels: str, probabilities: str, titles: str) -> Columns:
        hierarchy = self.model.hierarchy
        columns: Columns = {labels: [[hierarchy.names[label] for label, _ in row] for row in rows]}
        columns[probabilities] = [[float(f"{probability:.6g}") for _, probability in row] for row in rows]
        if hierarchy.has_titles:
            columns[titles] = [[hierarchy.titles[label] for label, _ in row] for row in rows]
        return columns

    def _accepted(self, acceptance: Acceptance, predictions: Predictions, pred: Tensor, chosen: Likely) -> Columns:
        """An accepted answer is its own safe label."""
        hierarchy = self.model.hierarchy
        answers = Answers.of(predictions, pred)
        if predictions.familiarity is not None:
            answers = answers.only(predictions.familiarity >= max(UNFAMILIAR, self.min_familiarity))

        accepted, ancestors = acceptance.apply(answers)
        own = [row[0][0] if row else -1 for row in chosen]
        safe = [label if is_accepted else ancestor for is_accepted, label, ancestor in zip(accepted, own, ancestors)]

        return {
            "accepted": accepted,
            "safe_label": [hierarchy.names[label] if label >= 0 else None for label in safe],
            "safe_name": [hierarchy.titles[label] if label >= 0 else None for label in safe],
        }


def explanation(model: HierarchicalClassifier, row: Any, labels: list[int]) -> list[str]:
    """The parts of one row without which the log-odds of `labels` fall the most, strongest first."""
    if model.schema is None:
        raise InputError("explain needs a model that knows its words or columns, such as one from fit")

    parts, variants = kind_of(model.schema).without_each_part(row, model.schema)
    if not parts or not labels:
        return []

    effects = _log_odds(model, row, labels) - _log_odds(model, variants, labels)
    strongest, indices = effects.topk(min(MOST_PARTS, len(parts)))
    counts = (strongest > 0) & (strongest >= LEAST_SHARE * strongest[0])
    return [parts[index] for index in indices[counts].tolist()]


def _log_odds(model: HierarchicalClassifier, inputs: Any, labels: list[int]) -> Tensor:
    marginals = [
        predictions.at(predictions.marginals, torch.tensor(labels).expand(len(predictions.marginals), -1))
        for predictions in Predictor(model, 1.0, "hirom").in_batches(inputs)
    ]
    return torch.cat(marginals).double().logit(eps=1e-9).sum(1)
