"""Where a model's answers go wrong, row by row: what can be accepted, and what to mend first."""

from itertools import compress, product
from typing import NamedTuple, TypeAlias

import numpy as np
import pandas as pd
import scipy.sparse
import torch
import torch.nn.functional as F
from torch import Tensor

from ..decoding.acceptance import Answers
from ..evaluation.ranking import DEEPEST_RANK, RankAccumulator, written_counts
from ..evaluation.scoring import PredictedRows, wholly_right
from ..familiarity import UNFAMILIAR
from ..hierarchy import Hierarchy
from ..hierarchy.counts import labels_by_row, most_specific
from ..hierarchy.label_text import distinct_titles, short_titles
from ..pages.page import Picture
from .examples import pictures_of, row_captions

LISTED = 10
FEWEST_BRANCHES = 5
PRIOR_ROWS = 5  # of average quality, so that one bad row does not make a branch the weakest
FEW_ROWS = 20
SHOWN_IMAGES = 4
PAIRED_LABELS = 10  # of one row's misses, and of its false alarms
FEWEST_TOGETHER = 3  # rows in which two labels that are no siblings go wrong, to count as confused
CHANCE = 0.1  # that any of those pairs would be as common if the mistakes were unrelated

Sets: TypeAlias = scipy.sparse.csr_array
Pair = tuple[tuple[int, int], list[int]]


class CheckedAnswers(NamedTuple):
    """For all rows.

    Attributes:
        pred: The answers, where the truth is known.
        is_right: Judges the whole answer, and `is_true` each label of its lineage.
        stops_early: Whether the answer is empty, or any of its paths ends above a leaf.
        missed: The most specific true labels that the answer lacks.
        false: The answer's most specific labels that are not true.
        ranks: Of the most specific true labels.
    """

    answers: Answers
    pred: Sets
    is_right: Tensor
    is_true: Tensor
    stops_early: np.ndarray
    missed: Sets
    false: Sets
    ranks: RankAccumulator


def judge(scored: PredictedRows, miss_cost: float | Tensor, rule: str) -> CheckedAnswers:
    hierarchy = scored.model.hierarchy
    parts = []
    sets = []
    ranks = scored.rank_accumulator()
    for rows, _, (predictions, _, target, known) in scored.with_weights():
        ranks.add(scored.rankable(predictions.specific, predictions, rows), predictions.columns)
        pred = predictions.decode(miss_cost=miss_cost, rule=rule)
        confidence, lineage, marginals = Answers.of(predictions, pred)
        sets.append((predictions.as_sets(pred), predictions.as_sets(pred if known is None else pred & known)))

        padding = (0, hierarchy.depth - lineage.shape[1])
        is_true = predictions.at(target, lineage)
        parts.append(
            (confidence, F.pad(lineage, padding, value=-1), F.pad(marginals, padding), F.pad(is_true, padding))
        )

    confidence, lineage, marginals, is_true = map(torch.cat, zip(*parts))
    answers = Answers(confidence, lineage, marginals)
    if scored.familiarity is not None:
        answers = answers.only(scored.familiarity >= UNFAMILIAR)

    whole, given = (scipy.sparse.vstack(own, "csr") for own in zip(*sets))
    is_right = torch.from_numpy(wholly_right(given, scored.target, scored.labelled.unknown_per_row))
    stops_early = (most_specific(whole, hierarchy) @ ~hierarchy.leaves.numpy()) | (np.diff(whole.indptr) == 0)
    missed, false = most_specific(scored.target, hierarchy) > given, most_specific(given, hierarchy) > scored.target
    return CheckedAnswers(answers, given, is_right, is_true, stops_early, missed, false, ranks)


def has_several_labels(scored: PredictedRows) -> bool:
    return not scored.model.exclusive and bool((most_specific(scored.target, scored.model.hierarchy).sum(1) > 1).any())


def as_written(scored: PredictedRows, judged: CheckedAnswers) -> dict[str, float]:
    """For a mean row that is not coarse, as `Diagnosis.written`."""
    weights = judged.ranks.weights * judged.ranks.is_fine
    counts = dict(zip(("right", "given", "true"), written_counts(judged.pred, judged.ranks)))
    counts["too_broad"] = most_specific(judged.pred, scored.model.hierarchy) @ (1.0 - _are_written(scored))
    return {name: float(np.average(own, weights=weights)) for name, own in counts.items() if weights.any()}


def _are_written(scored: PredictedRows) -> np.ndarray:
    """The labels at which rows end, here or in training."""
    hierarchy = scored.model.hierarchy
    mask = hierarchy.leaves.numpy() | (_per_label(most_specific(scored.target, hierarchy)) > 0)
    mask[[hierarchy.index(name) for name in hierarchy.row_terminals if name]] = True
    return mask


def suggestions(judged: CheckedAnswers) -> pd.DataFrame:
    """How many of a mean row's most specific labels lie among its first ranked ones."""
    ranks = judged.ranks
    counts = np.arange(1, min(DEEPEST_RANK, len(ranks.hierarchy)) + 1)
    found = [ranks.mean(ranks.found_among(count)) for count in counts.tolist()]
    return pd.DataFrame({"top_k": counts, "found": np.array(found, float)})


def coverage(judged: CheckedAnswers, weights: np.ndarray) -> pd.DataFrame:
    """How often the surest rows are wholly right, for each hundredth of the rows."""
    order = judged.answers.confidence.argsort(descending=True, stable=True).numpy()
    order = order[weights[order] > 0]
    right, rows = ((weights * own)[order].cumsum() for own in (judged.is_right.numpy(), 1))
    last = np.unique(np.ceil(np.linspace(0.01, 1, 100) * len(order)).astype(int)) - 1
    return pd.DataFrame({"share": (last + 1) / len(order), "precision": right[last] / rows[last]})


def weakest_branches(scored: PredictedRows, judged: CheckedAnswers) -> pd.DataFrame:
    """At the highest level that has several. Where rows have several labels, a branch answers for its own alone."""
    hierarchy = scored.model.hierarchy
    rows = _per_label(scored.target)
    depths = hierarchy.depths.numpy()
    per_level = np.bincount(depths[rows > 0], minlength=2)
    branches = np.flatnonzero((depths == np.minimum(per_level, FEWEST_BRANCHES).argmax()) & (rows > 0))

    if has_several_labels(scored):
        true, given = (most_specific(sets, hierarchy) for sets in (scored.target, judged.pred))
        counts = np.stack([_per_label(sets) for sets in (true.multiply(given), true, given)])
        used = np.flatnonzero(counts.any(0))
        hits, true_labels, given_labels = (counts[:, used] @ hierarchy.close(used[:, None].tolist()))[:, branches]
        shares = {"labels found": _share(hits, true_labels), "labels right": _share(hits, given_labels)}
        right, tried = hits, (true_labels + given_labels) / 2
    else:
        right, tried = (judged.is_right.numpy().astype(float) @ scored.target)[branches], rows[branches]
        shares = {"wholly right": right / tried}

    names = np.array(distinct_titles(hierarchy), object)[branches]
    found = _per_label(scored.target.multiply(judged.pred))[branches] / rows[branches]
    table = pd.DataFrame({"branch": names, "rows": rows[branches], **shares, "branch found": found})
    order = np.argsort((right + PRIOR_ROWS * right.sum() / max(1, tried.sum())) / (tried + PRIOR_ROWS), kind="stable")
    return table.iloc[order[(right < tried)[order]][:LISTED]].reset_index(drop=True)


def worst_labels(scored: PredictedRows, judged: CheckedAnswers) -> tuple[pd.DataFrame, list[Picture]]:
    """Where rows have several labels, the most specific ones that a reviewer would add or remove most often."""
    hierarchy = scored.model.hierarchy
    missed, false = judged.missed.tocsc(), judged.false.tocsc()
    mistakes = (_per_label(missed) + _per_label(false)) * _are_written(scored) * has_several_labels(scored)
    labels = np.argsort(-mistakes, kind="stable")[: min(LISTED, np.count_nonzero(mistakes))]

    titles = short_titles(hierarchy)
    counts = {"rows": scored.target, "missed": missed, "wrongly given": false}
    columns = {name: _per_label(sets)[labels] for name, sets in counts.items()}
    pictures = [
        picture
        for label in labels[:SHOWN_IMAGES]
        for caption, sets in [("Missed", missed), ("Wrongly given", false)]
        for picture in pictures_of(scored, f"{caption}: {titles[label]}", sets[:, [label]].indices[:SHOWN_IMAGES])
    ]
    return pd.DataFrame({"label": [titles[label] for label in labels], **columns}), pictures


def confusions(scored: PredictedRows, judged: CheckedAnswers) -> tuple[pd.DataFrame, list[Picture]]:
    """Pairs of a true label that was missed and one that was given in its place, with examples.

    The pictures show rows that were mistaken, and rows that do have the label they were given.
    """
    titles, short = distinct_titles(scored.model.hierarchy), short_titles(scored.model.hierarchy)
    by_label = scored.target.tocsc()
    listed = []
    pictures = []
    for (true, false), rows in _confused_pairs(scored, judged):
        listed.append((titles[true], titles[false], len(rows), row_captions(scored, rows[:2])))
        pictures += pictures_of(scored, f"{short[true]}, taken for {short[false]}", rows[:SHOWN_IMAGES])
        pictures += pictures_of(scored, f"Really {short[false]}", by_label[:, [false]].indices[:SHOWN_IMAGES])
    return pd.DataFrame(listed, columns=["true label", "taken for", "rows", "examples"]), pictures


def _confused_pairs(scored: PredictedRows, judged: CheckedAnswers) -> list[Pair]:
    """The commonest, each with its rows."""
    is_written = _are_written(scored) | (not has_several_labels(scored))
    rows_of: dict[tuple[int, int], list[int]] = {}
    for row, (missed, given) in enumerate(zip(labels_by_row(judged.missed), labels_by_row(judged.false))):
        for pair in product(missed[:PAIRED_LABELS], [label for label in given if is_written[label]][:PAIRED_LABELS]):
            rows_of.setdefault(pair, []).append(row)

    pairs = sorted(rows_of.items(), key=lambda pair: -len(pair[1]))
    if not pairs or not has_several_labels(scored):
        return pairs[:LISTED]

    # The labels of one topic go wrong together in many pairs, so each is listed with its commonest partner alone.
    listed: dict[tuple[int, int], list[int]] = {}
    for (true, false), rows in compress(pairs, _are_related(pairs, scored, judged)):
        if len(listed) < LISTED and all(true != one and false != other for one, other in listed):
            listed[true, false] = rows
    return list(listed.items())


def _are_related(pairs: list[Pair], scored: PredictedRows, judged: CheckedAnswers) -> list[bool]:
    """A row with several labels can miss one and get another for unrelated reasons."""
    from scipy.stats import hypergeom

    true, false, together = np.array([(*pair, len(rows)) for pair, rows in pairs]).T
    misses, false_alarms = (_per_label(sets) for sets in (judged.missed, judged.false))
    could_be_false = len(scored) - _per_label(scored.target)[false]
    draws = np.minimum(misses[true], could_be_false)
    chances = hypergeom.sf(together - 1, could_be_false, false_alarms[false], draws)
    is_tested = (together >= FEWEST_TOGETHER) & (together * could_be_false >= 2 * draws * false_alarms[false])

    hierarchy = scored.model.hierarchy
    return [
        is_rare or (len(rows) > 1 and _are_siblings(*pair, hierarchy))
        for (pair, rows), is_rare in zip(pairs, is_tested & (chances * (together >= FEWEST_TOGETHER).sum() < CHANCE))
    ]


def _are_siblings(one: int, other: int, hierarchy: Hierarchy) -> bool:
    return not {*hierarchy.parents(hierarchy.names[one])}.isdisjoint(hierarchy.parents(hierarchy.names[other]))


def needing_rows(scored: PredictedRows, judged: CheckedAnswers) -> pd.DataFrame:
    """Labels with few training rows, by how often they were missed."""
    hierarchy = scored.model.hierarchy
    rows, missed = _per_label(most_specific(scored.target, hierarchy)), _per_label(judged.missed)
    trained = scored.model.label_counts[0].cpu().numpy()

    titles = distinct_titles(hierarchy)
    table = pd.DataFrame({"label": titles, "training rows": trained, "rows here": rows, "missed": missed})
    table = table[(trained < FEW_ROWS) & (missed > 0) & bool(scored.model.training_rows)]
    return table.sort_values(["missed", "training rows"], ascending=[False, True], ignore_index=True).head(LISTED)


def by_familiarity(scored: PredictedRows, judged: CheckedAnswers) -> pd.DataFrame:
    """How the familiar rows fare, the unfamiliar ones, and those with a label that had no training row."""
    if scored.familiarity is None:
        return pd.DataFrame()

    has_no_rows = scored.model.label_counts[0].cpu().numpy() == 0
    kinds = {
        "familiar": scored.familiarity >= UNFAMILIAR,
        "unfamiliar": scored.familiarity < UNFAMILIAR,
        "with a label that had no rows": (scored.target @ has_no_rows) | (scored.labelled.unknown_per_row > 0),
    }
    columns = {
        "unfamiliar": kinds["unfamiliar"],
        "wholly right": judged.is_right.numpy(),
        "stopped above a leaf": judged.stops_early,
        "with no wrong label": judged.false.sum(1) == 0,
    }
    return pd.DataFrame(
        {"rows that are": kind, "rows": int(mask.sum()), **{name: own[mask].mean() for name, own in columns.items()}}
        for kind, mask in kinds.items()
        if mask.any()
    )


def least_familiar(scored: PredictedRows, judged: CheckedAnswers) -> tuple[pd.DataFrame, list[Picture]]:
    if scored.familiarity is None or not (scored.familiarity < UNFAMILIAR).any():
        return pd.DataFrame(), []

    hierarchy = scored.model.hierarchy
    rows = np.argsort(scored.familiarity, kind="stable")[:LISTED]
    rows = rows[scored.familiarity[rows] < UNFAMILIAR]
    titles = short_titles(hierarchy)
    true, answers = (
        ["; ".join(titles[label] for label in labels) for labels in labels_by_row(most_specific(sets[rows], hierarchy))]
        for sets in (scored.target, judged.pred)
    )

    examples = [row_captions(scored, [row]) for row in rows.tolist()]
    table = pd.DataFrame(
        {"row": examples, "familiarity": scored.familiarity[rows], "true labels": true, "answer": answers}
    )
    captions = (f"Row {scored.ids[row]}\nAnswer: {answer}" for row, answer in zip(rows, answers))
    return table, [picture for row, caption in zip(rows, captions) for picture in pictures_of(scored, caption, [row])]


def _per_label(sets: scipy.sparse.sparray) -> np.ndarray:
    return np.bincount(sets.nonzero()[1], minlength=sets.shape[1])


def _share(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return part / np.where(whole > 0, whole, np.nan)
