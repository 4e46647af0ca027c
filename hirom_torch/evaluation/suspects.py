"""Which given labels to doubt, from the predictions of models that never saw those rows."""

from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd
import scipy.sparse
import torch

from ..hierarchy import Hierarchy
from ..hierarchy.counts import labels_by_row, most_specific
from .scoring import PredictedRows

Judged = tuple[np.ndarray, PredictedRows]
"""Some rows' numbers, and the predictions about them."""

SUSPECT = 0.5
RIVALS = 5  # of each row, the likeliest labels that it lacks
MISTAKE_ODDS = 0.1  # that a label was wrongly given or left out, before the model is asked
FURTHER_CHANGE = 0.2  # the score from which a suspect's other doubtful labels are named too
LEAST_PROBABILITY = 0.01  # below it, a true label and a false one look alike


def find_suspects(
    parts: Iterable[Judged], target: scipy.sparse.csr_array, hierarchy: Hierarchy, exclusive: bool
) -> pd.DataFrame:
    """For each row its most specific `labels`, the `suggested` ones, a `score`, and those to `add` and to `remove`."""
    found = [tables for numbers, scored in parts for tables in _beliefs(numbers, scored)]
    rows, given, rivals = (pd.concat(tables, ignore_index=True) for tables in zip(*found))
    rows = rows.set_index("row").sort_index()

    def lists(table: pd.DataFrame) -> list[list[int]]:
        own = table.groupby("row")["label"].agg(sorted).to_dict()
        return [own.get(row, []) for row in rows.index]

    def by_row(table: pd.DataFrame, values: pd.Series) -> pd.Series:
        return values.groupby(table["row"]).max().reindex(rows.index, fill_value=0)

    labels = labels_by_row(most_specific(target, hierarchy))
    against = _odds_against(given, len(rows))
    if exclusive:
        # By their odds: a model that has learned from wrong labels never quite rules the given one out.
        rival, odds = by_row(rivals, rivals["specific"]), by_row(given, against)
        scores = np.maximum(_as_score(odds * rival / (1 - rival + 1e-9)), rival).to_numpy(copy=True)
        scores[[len(own) > 1 for own in labels]] = 1  # a stray second path, which the fit left out
        suggested = [[label] for label in rows["first"]]
        add, remove = (
            [sorted({*ones} - {*others}) if score > SUSPECT else [] for ones, others, score in zip(*pair, scores)]
            for pair in [(suggested, labels), (labels, suggested)]
        )
    else:
        # With several labels a row, a likely label that is not given is common, so the odds must be high.
        in_favour = rivals["specific"] / (1 - rivals["marginal"]).clip(lower=1e-9)
        changes = [
            own.assign(score=_as_score(MISTAKE_ODDS * odds)) for own, odds in [(rivals, in_favour), (given, against)]
        ]
        to_add, to_remove = (by_row(own, own["score"]).to_numpy() for own in changes)
        scores = 1 - (1 - to_add) * (1 - to_remove)  # a swapped label shows on both sides
        add, remove = (lists(own[(own["score"] > FURTHER_CHANGE) & (scores[own["row"]] > SUSPECT)]) for own in changes)
        if all(labels):  # then no row is left without one
            likeliest = lists(rivals.sort_values("specific").drop_duplicates("row", keep="last"))
            add = [
                more or (best if less == own else []) for own, less, more, best in zip(labels, remove, add, likeliest)
            ]
        changed = hierarchy.close([[*{*own} - {*less}, *more] for own, less, more in zip(labels, remove, add)])
        suggested = labels_by_row(most_specific(changed, hierarchy))
    return pd.DataFrame({"labels": labels, "suggested": suggested, "score": scores, "add": add, "remove": remove})


def _beliefs(numbers: np.ndarray, scored: PredictedRows) -> Iterator[tuple[pd.DataFrame, ...]]:
    """For each batch: its rows, their most specific given labels, and their rivals."""
    for predictions, marginals, target, known, rows, _ in scored:
        # Without `unknown_below`, a label that stops too early is a mistake too.
        is_other = ~target if known is None else ~target & known
        specific = predictions.specific.clamp(0, 1) * is_other
        likeliest = specific.topk(min(RIVALS, specific.shape[1])).indices
        is_rival = torch.zeros_like(target).scatter_(1, likeliest, True) & (specific > 0)

        columns = {"label": predictions.labels, "marginal": marginals.double(), "specific": specific.double()}
        columns["row"] = torch.as_tensor(numbers[rows])[:, None].expand_as(target)
        given, rivals = (
            pd.DataFrame({name: own[mask] for name, own in columns.items()})
            for mask in (predictions.sets_at_candidates(scored.truth.terminals[rows]), is_rival)
        )
        yield pd.DataFrame({"row": numbers[rows], "first": predictions.first()[:, 0]}), given, rivals


def _odds_against(given: pd.DataFrame, rows: int) -> pd.Series:
    """A low probability speaks against a label only as far as the model finds that label in its other rows."""
    by_label = given.groupby("label")["marginal"]
    count = by_label.transform("size")
    usual = (by_label.transform("sum") - given["marginal"] + count / rows) / count

    marginal = given["marginal"].clip(lower=LEAST_PROBABILITY)
    return usual**2 * (1 - marginal) / marginal


def _as_score(odds: pd.Series) -> pd.Series:
    return odds / (1 + odds)
