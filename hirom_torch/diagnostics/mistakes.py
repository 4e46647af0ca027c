"""Where a model's answers go wrong, row by row: what can be accepted, and what to mend first."""

from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.images import thumbnails
from ..data.rows import Rows, excerpts, take
from ..decoding.acceptance import Answers
from ..evaluation.scoring import PredictedRows
from ..familiarity import UNFAMILIAR
from ..hierarchy.counts import most_specific
from ..hierarchy.label_text import distinct_titles
from ..inputs import kind_of
from ..pages.page import Picture

LISTED = 10
FEWEST_BRANCHES = 5
PRIOR_ROWS = 5  # of average quality, so that one bad row does not make a branch the weakest
FEW_ROWS = 20
SHOWN_IMAGES = 4
PAIRED_LABELS = 5  # of one row's misses, and of its false alarms


class CheckedAnswers(NamedTuple):
    """For all rows: `is_right` judges the whole answer, and `is_true` each label of its lineage."""

    answers: Answers
    pred: scipy.sparse.csr_array
    is_right: Tensor
    is_true: Tensor


def judge(scored: PredictedRows, miss_cost: float | Tensor, rule: str) -> CheckedAnswers:
    hierarchy = scored.model.hierarchy
    parts = []
    chosen: list[list[int]] = []
    for predictions, _, target, known in scored:
        pred = predictions.decode(miss_cost=miss_cost, rule=rule)
        confidence, lineage, marginals = Answers.of(predictions, pred)
        pred = pred if known is None else pred & known
        chosen += ([label for label, _ in row] for row in predictions.chosen(pred))

        padding = (0, hierarchy.depth - lineage.shape[1])
        padded = (
            F.pad(lineage, padding, value=-1),
            F.pad(marginals, padding),
            F.pad(predictions.at(target, lineage), padding),
        )
        parts.append((confidence, *padded, (pred == target).all(1)))

    confidence, lineage, marginals, is_true, is_right = map(torch.cat, zip(*parts))
    is_right &= torch.from_numpy(scored.labelled.unknown_per_row == 0)

    answers = Answers(confidence, lineage, marginals)
    if scored.familiarity is not None:
        answers = answers.only(scored.familiarity >= UNFAMILIAR)
    return CheckedAnswers(answers, hierarchy.close(chosen), is_right, is_true)


def coverage(judged: CheckedAnswers) -> pd.DataFrame:
    """How often the surest rows are wholly right, for each hundredth of the rows."""
    order = judged.answers.confidence.argsort(descending=True, stable=True)
    right_so_far = judged.is_right[order].cumsum(0).numpy()
    counts = np.unique(np.ceil(np.linspace(0.01, 1, 100) * len(order)).astype(int))
    return pd.DataFrame({"share": counts / len(order), "precision": right_so_far[counts - 1] / counts})


def weakest_branches(scored: PredictedRows, judged: CheckedAnswers) -> pd.DataFrame:
    """At the highest level that has several."""
    hierarchy = scored.model.hierarchy
    rows = np.bincount(scored.target.indices, minlength=len(hierarchy))
    depths = hierarchy.depths.numpy()
    per_level = np.bincount(depths[rows > 0], minlength=2)
    branches = np.flatnonzero((depths == np.minimum(per_level, FEWEST_BRANCHES).argmax()) & (rows > 0))

    is_right = judged.is_right.numpy().astype(float)
    right = (is_right @ scored.target)[branches]
    found = np.bincount(scored.target.multiply(judged.pred).nonzero()[1], minlength=len(hierarchy))[branches]
    rows = rows[branches]

    names = np.array(distinct_titles(hierarchy), object)[branches]
    table = pd.DataFrame({"branch": names, "rows": rows, "wholly right": right / rows, "branch found": found / rows})
    order = np.argsort((right + PRIOR_ROWS * is_right.mean()) / (rows + PRIOR_ROWS), kind="stable")
    return table.iloc[order[(right < rows)[order]][:LISTED]].reset_index(drop=True)


def confusions(scored: PredictedRows, judged: CheckedAnswers) -> pd.DataFrame:
    """Pairs of a most specific true label that was missed and one that was given in the same row, with examples."""
    titles = distinct_titles(scored.model.hierarchy)
    listed = [
        (titles[true], titles[false], len(rows), row_captions(scored, rows[:2]))
        for (true, false), rows in _confused_pairs(scored, judged)
    ]
    return pd.DataFrame(listed, columns=["true label", "taken for", "rows", "examples"])


def pictures(scored: PredictedRows, judged: CheckedAnswers) -> dict[str, list[Picture]]:
    """Each confused pair is shown by rows that were mistaken, and by rows that do have the label they were given."""
    source = scored.labelled.source
    if not isinstance(source, Rows) or not kind_of(source.schema).reads_images(source.schema):
        return {}

    def shown(caption: str, rows: Any) -> Picture:
        return Picture(caption, thumbnails(take(source.inputs, np.array(rows[:SHOWN_IMAGES], int))))

    titles = distinct_titles(scored.model.hierarchy)
    by_label = scored.target.tocsc()
    pairs = []
    for (true, false), rows in _confused_pairs(scored, judged):
        pairs.append(shown(f"{titles[true]}, taken for {titles[false]}", rows))
        pairs.append(shown(f"Really {titles[false]}", by_label[:, [false]].indices))

    strangest = zip(_least_familiar_rows(scored), least_familiar(scored, judged).get("answer", ()))
    strange = [shown(f"Row {scored.ids[row]}\nAnswer: {answer}", [row]) for row, answer in strangest]
    return {"confusions": [picture for picture in pairs if picture.thumbnails], "least_familiar": strange}


def _confused_pairs(scored: PredictedRows, judged: CheckedAnswers) -> list[tuple[tuple[int, int], list[int]]]:
    """The commonest, each with its rows."""
    hierarchy = scored.model.hierarchy
    missed = most_specific(scored.target, hierarchy) > judged.pred
    given = most_specific(judged.pred, hierarchy) > scored.target

    rows_of: dict[tuple[int, int], list[int]] = {}
    for row, (true, false) in enumerate(zip(_per_row(missed), _per_row(given))):
        for pair in product(true[:PAIRED_LABELS], false[:PAIRED_LABELS]):
            rows_of.setdefault(pair, []).append(row)

    return sorted(rows_of.items(), key=lambda pair: -len(pair[1]))[:LISTED]


def needing_rows(scored: PredictedRows, judged: CheckedAnswers) -> pd.DataFrame:
    """Labels with few training rows, by how often they were missed."""
    hierarchy = scored.model.hierarchy
    terminals = most_specific(scored.target, hierarchy)
    rows, missed = (
        np.bincount(sets.nonzero()[1], minlength=len(hierarchy)) for sets in (terminals, terminals > judged.pred)
    )
    trained = scored.model.label_counts[0].cpu().numpy()

    titles = distinct_titles(hierarchy)
    table = pd.DataFrame({"label": titles, "training rows": trained, "rows here": rows, "missed": missed})
    table = table[(trained < FEW_ROWS) & (missed > 0) & bool(scored.model.training_rows)]
    return table.sort_values(["missed", "training rows"], ascending=[False, True], ignore_index=True).head(LISTED)


def by_familiarity(scored: PredictedRows, judged: CheckedAnswers) -> pd.DataFrame:
    """How the familiar rows fare, the unfamiliar ones, and those with a label that had no training row."""
    if scored.familiarity is None:
        return pd.DataFrame()

    hierarchy = scored.model.hierarchy
    has_no_rows = scored.model.label_counts[0].cpu().numpy() == 0
    kinds = {
        "familiar": scored.familiarity >= UNFAMILIAR,
        "unfamiliar": scored.familiarity < UNFAMILIAR,
        "with a label that had no rows": (scored.target @ has_no_rows) | (scored.labelled.unknown_per_row > 0),
    }
    columns = {
        "unfamiliar": kinds["unfamiliar"],
        "wholly right": judged.is_right.numpy(),
        "stopped above a leaf": ~(judged.pred @ hierarchy.leaves.numpy()),
        "with no wrong label": (judged.pred > scored.target).sum(1) == 0,
    }
    return pd.DataFrame(
        {"rows that are": kind, "rows": int(mask.sum()), **{name: own[mask].mean() for name, own in columns.items()}}
        for kind, mask in kinds.items()
        if mask.any()
    )


def least_familiar(scored: PredictedRows, judged: CheckedAnswers) -> pd.DataFrame:
    hierarchy = scored.model.hierarchy
    rows = _least_familiar_rows(scored)
    if scored.familiarity is None or not len(rows):
        return pd.DataFrame()

    shown = distinct_titles(hierarchy)

    def titles(sets: scipy.sparse.csr_array) -> list[str]:
        terminals = _per_row(most_specific(sets[rows], hierarchy))
        return [", ".join(shown[label] for label in labels[:PAIRED_LABELS]) for labels in terminals]

    examples = [row_captions(scored, [row]) for row in rows.tolist()]
    columns = {"familiarity": scored.familiarity[rows], "true labels": titles(scored.target)}
    return pd.DataFrame({"row": examples, **columns, "answer": titles(judged.pred)})


def _least_familiar_rows(scored: PredictedRows) -> np.ndarray:
    if scored.familiarity is None:
        return np.zeros(0, int)

    rows = np.argsort(scored.familiarity, kind="stable")[:LISTED]
    return rows[scored.familiarity[rows] < UNFAMILIAR]


def _per_row(sets: scipy.sparse.csr_array) -> list[list[int]]:
    return [labels.tolist() for labels in np.split(sets.indices, sets.indptr[1:-1])]


def row_captions(scored: PredictedRows, rows: list[int]) -> str:
    source = scored.labelled.source
    texts = excerpts(take(source.inputs, np.array(rows))) if isinstance(source, Rows) else [""] * len(rows)
    return "\n".join(f"Row {scored.ids[row]}" + (f": {text}" if text else "") for row, text in zip(rows, texts))
