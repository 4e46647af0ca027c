"""A model's answers as records, one a row, which files and the server share."""

import warnings
from typing import Any

from torch import Tensor

from .._util.checks import check_count
from ..costs import PerLabel
from ..data.rows import take
from ..decoding.acceptance import LEAST_RIVAL, Acceptance, Answers
from ..decoding.branches import Branches, Labels
from ..decoding.predictions import Predictions
from ..errors import InputWarning
from ..model import HierarchicalClassifier, Predictor
from . import explaining

Record = dict[str, Any]
Columns = dict[str, list[Any]]
Likely = list[list[tuple[int, float]]]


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

    Returns:
        For each row `labels` and `probabilities`; on request `ranked`, `ranked_probabilities` and `explanation`;
        `accepted` and `safe_label` if the model has an `acceptance`; and display names where labels are codes.

    >>> record = hr.answer(model, ["green tea"], explain=True)[0]
    >>> record["labels"], record["explanation"]
    (['Drinks > Tea'], ['tea'])
    """
    answerer = Answerer(model, top_k, explain, only, exclude, miss_cost=miss_cost, max_labels=max_labels, rule=rule)
    return answerer(model.accept(raw))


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
        **decoding: Any,
    ) -> None:
        self.model = model
        self.top_k = min(check_count(top_k or 0, "top_k"), len(model.hierarchy))
        self.explain = explain
        self.branches = Branches.of(model.hierarchy, only, exclude)

        needs = {"k": max(self.top_k, 1), "min_marginal": LEAST_RIVAL if model.acceptance else 1.0}
        self.predictor = Predictor(model, branches=self.branches, **needs, **decoding)
        self.decoding = self.predictor.decoding
        self.acceptance = self._acceptance()

        fields: dict[str, Any] = {"labels": list[str], "probabilities": list[float], "names": list[str]}
        if self.acceptance:
            fields |= {"accepted": bool, "safe_label": str, "safe_name": str}
        if self.top_k:
            fields |= {"ranked": list[str], "ranked_probabilities": list[float], "ranked_names": list[str]}
        if explain:
            fields |= {"explanation": list[str]}
        self.fields = {name: kind for name, kind in fields.items() if model.hierarchy.has_titles or "name" not in name}

    def __call__(self, inputs: Any) -> list[Record]:
        """For inputs as a reader returns them."""
        records: list[Record] = []
        for predictions in self.predictor.in_batches(inputs):
            columns = self._columns(predictions, inputs, first_row=len(records))
            records += (dict(zip(self.fields, row)) for row in zip(*(columns[name] for name in self.fields)))
        return records

    def _acceptance(self) -> Acceptance | None:
        acceptance = self.model.acceptance
        if acceptance is None:
            return None

        given = {name: value for name, value in self.decoding.items() if value is not None and name != "time_limit"}
        is_plain = given.keys() == {"miss_cost", "rule"} and isinstance(given["miss_cost"], float) and not self.branches
        if is_plain and (given["miss_cost"], given["rule"]) == (acceptance.miss_cost, acceptance.rule):
            return acceptance

        message = (
            f"accepted and safe_label are left out: their guarantee holds only for the rule {acceptance.rule} at miss "
            f"cost {acceptance.miss_cost:.4g}, with no further limits"
        )
        warnings.warn(message, InputWarning, stacklevel=4)
        return None

    def _columns(self, predictions: Predictions, inputs: Any, first_row: int) -> Columns:
        pred = predictions.decode(**self.decoding)
        chosen = [sorted(row, key=lambda pair: -pair[1]) for row in predictions.chosen(pred)]
        columns = self._named(chosen, "labels", "probabilities", "names")

        if self.acceptance:
            columns |= self._accepted(self.acceptance, predictions, pred, chosen)
        if self.top_k:
            columns |= self._named(predictions.ranked(self.top_k), "ranked", "ranked_probabilities", "ranked_names")
        if self.explain:
            columns["explanation"] = [
                explaining.explain(self.model, take(inputs, slice(row, row + 1)), [label for label, _ in labels])
                for row, labels in enumerate(chosen, first_row)
            ]
        return columns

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
        accepted, ancestors = acceptance.apply(Answers.of(predictions, pred))
        own = [row[0][0] if row else -1 for row in chosen]
        safe = [label if is_accepted else ancestor for is_accepted, label, ancestor in zip(accepted, own, ancestors)]

        return {
            "accepted": accepted,
            "safe_label": [hierarchy.names[label] if label >= 0 else None for label in safe],
            "safe_name": [hierarchy.titles[label] if label >= 0 else None for label in safe],
        }
