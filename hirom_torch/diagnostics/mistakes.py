"""Where a model's answers go wrong, row by row: what can be accepted, and what to mend first."""

from itertools import compress, product

import numpy as np
import pandas as pd
import scipy.sparse
import torch
import torch.nn.functional as F
from torch import Tensor

from ..decoding.acceptance import Answers
from ..evaluation.ranking import DEEPEST_RANK, RankAccumulator
from ..evaluation.scoring import PredictedRows
from ..familiarity import UNFAMILIAR
from ..hierarchy.counts import labels_by_row, most_specific
from ..hierarchy.label_text import distinct_titles, short_titles
from ..metrics.accumulator import where_known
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

Pairs = dict[tuple[int, int], list[int]]  # a true label and the one given in its place, with their rows


class Mistakes:
    """The answers to all rows at one miss cost, checked against the truth.

    Attributes:
        pred: The answers, where the truth is known, and `given` their most specific labels.
        is_right: Judges the whole answer, and `is_true` each label of its lineage.
        stops_early: Whether the answer is empty, or any of its paths ends above a leaf.
        missed: The most specific true labels that the answer lacks, and `false` its own that are not true.
        is_written: The labels at which rows end, here or in training.
    """

    def __init__(self, scored: PredictedRows, miss_cost: float | Tensor, rule: str) -> None:
        self.scored, self.truth = scored, scored.truth
        self.hierarchy = hierarchy = scored.model.hierarchy
        self.ranks = RankAccumulator(self.truth)
        parts, sets = [], []
        for predictions, _, target, known, rows, _ in scored:
            self.ranks.add(predictions, rows)
            pred = predictions.decode(miss_cost=miss_cost, rule=rule)
            confidence, lineage, marginals = Answers.of(predictions, pred)
            padding = (0, hierarchy.depth - lineage.shape[1])
            lineage = F.pad(lineage, padding, value=-1)
            parts.append((confidence, lineage, F.pad(marginals, padding), predictions.at(target, lineage)))
            sets.append((predictions.as_sets(pred), predictions.as_sets(where_known(pred, known))))

        *columns, self.is_true = map(torch.cat, zip(*parts))
        self.answers = Answers(*columns)
        if scored.familiarity is not None:
            self.answers = self.answers.only(scored.familiarity >= UNFAMILIAR)

        whole, self.pred = (scipy.sparse.vstack(own, "csr") for own in zip(*sets))
        self.is_right = torch.from_numpy(self.truth.wholly_right(self.pred))
        self.stops_early = (most_specific(whole, hierarchy) @ ~hierarchy.leaves.numpy()) | (np.diff(whole.indptr) == 0)
        self.given = most_specific(self.pred, hierarchy)
        self.missed, self.false = self.truth.terminals > self.pred, self.given > scored.target

        self.has_several_labels = not scored.model.exclusive and bool((self.truth.sizes > 1).any())
        self.is_written = hierarchy.leaves.numpy() | (_per_label(self.truth.terminals) > 0)
        self.is_written[[hierarchy.index(name) for name in hierarchy.row_terminals if name]] = True
        self.titles, self.short_titles = (np.array(own(hierarchy), object) for own in (distinct_titles, short_titles))
        self.training_rows = scored.model.label_counts[0].cpu().numpy()

    def as_written(self) -> dict[str, float]:
        """For a mean row that is not coarse, as `Diagnosis.written`."""
        weights = self.truth.weights * self.truth.is_fine
        counts = dict(zip(("right", "given", "true"), self.truth.written_counts(self.pred)))
        counts["too_broad"] = self.given @ (1.0 - self.is_written)
        return {name: float(np.average(own, weights=weights)) for name, own in counts.items() if weights.any()}

    def suggestions(self) -> pd.DataFrame:
        """How many of a mean row's most specific labels lie among its first ranked ones."""
        counts = range(1, min(DEEPEST_RANK, len(self.hierarchy)) + 1)
        found = [self.truth.mean(self.truth.of_fine_rows(self.ranks.found_among(count))) for count in counts]
        return pd.DataFrame({"top_k": counts, "found": np.array(found, float)})

    def coverage(self) -> pd.DataFrame:
        """How often the surest rows are wholly right, for each hundredth of the rows."""
        order = self.answers.confidence.argsort(descending=True, stable=True).numpy()
        order = order[self.truth.weights[order] > 0]
        right, rows = ((self.truth.weights * own)[order].cumsum() for own in (self.is_right.numpy(), 1))
        last = np.unique(np.ceil(np.linspace(0.01, 1, 100) * len(order)).astype(int)) - 1
        return pd.DataFrame({"share": (last + 1) / len(order), "precision": right[last] / rows[last]})

    def weakest_branches(self) -> pd.DataFrame:
        """At the highest level that has several. Where rows have several labels, a branch answers for its own alone."""
        target, true = self.truth.target, self.truth.terminals
        rows, depths = _per_label(target), self.hierarchy.depths.numpy()
        per_level = np.bincount(depths[rows > 0], minlength=2)
        branches = np.flatnonzero((depths == np.minimum(per_level, FEWEST_BRANCHES).argmax()) & (rows > 0))

        if self.has_several_labels:
            counts = np.stack([_per_label(sets) for sets in (true.multiply(self.given), true, self.given)])
            used = np.flatnonzero(counts.any(0))
            right, *totals = (counts[:, used] @ self.hierarchy.close(used[:, None].tolist()))[:, branches]
            shares = dict(zip(("labels found", "labels right"), right / np.where(totals, totals, np.nan)))
            tried = np.mean(totals, axis=0)
        else:
            right, tried = (self.is_right.numpy().astype(float) @ target)[branches], rows[branches]
            shares = {"wholly right": right / tried}

        found = _per_label(target.multiply(self.pred))[branches] / rows[branches]
        table = pd.DataFrame({"branch": self.titles[branches], "rows": rows[branches], **shares, "branch found": found})
        usual = right.sum() / max(1, tried.sum())
        order = np.argsort((right + PRIOR_ROWS * usual) / (tried + PRIOR_ROWS), kind="stable")
        return table.iloc[order[(right < tried)[order]][:LISTED]].reset_index(drop=True)

    def worst_labels(self) -> tuple[pd.DataFrame, list[Picture]]:
        """Where rows have several labels, the most specific ones that a reviewer would add or remove most often."""
        mistakes = (_per_label(self.missed) + _per_label(self.false)) * self.is_written * self.has_several_labels
        labels = np.argsort(-mistakes, kind="stable")[: min(LISTED, np.count_nonzero(mistakes))]

        counts = {"rows": self.truth.target, "missed": self.missed, "wrongly given": self.false}
        columns = {name: _per_label(sets)[labels] for name, sets in counts.items()}
        pictures = []
        for label in labels[:SHOWN_IMAGES]:
            pictures += self._pictures("Missed:", label, self.missed)
            pictures += self._pictures("Wrongly given:", label, self.false)
        return pd.DataFrame({"label": self.short_titles[labels], **columns}), pictures

    def confusions(self) -> tuple[pd.DataFrame, list[Picture]]:
        """Pairs of a true label that was missed and one that was given in its place, with examples.

        The pictures show rows that were mistaken, and rows that do have the label they were given.
        """
        listed, pictures = [], []
        for (true, false), rows in list(self._confused_pairs().items())[:LISTED]:
            listed.append((self.titles[true], self.titles[false], len(rows), row_captions(self.scored, rows[:2])))
            caption = f"{self.short_titles[true]}, taken for {self.short_titles[false]}"
            mistaken = pictures_of(self.scored, caption, rows[:SHOWN_IMAGES])
            pictures += [picture._replace(starts_line=True) for picture in mistaken]
            pictures += self._pictures("Really", false, self.truth.target)
        return pd.DataFrame(listed, columns=["true label", "taken for", "rows", "examples"]), pictures

    def needing_rows(self) -> pd.DataFrame:
        """Labels with few training rows, by how often they were missed."""
        trained, rows, missed = self.training_rows, _per_label(self.truth.terminals), _per_label(self.missed)
        table = pd.DataFrame({"label": self.titles, "training rows": trained, "rows here": rows, "missed": missed})
        table = table[(trained < FEW_ROWS) & (missed > 0) & bool(self.scored.model.training_rows)]
        return table.sort_values(["missed", "training rows"], ascending=[False, True], ignore_index=True).head(LISTED)

    def by_familiarity(self) -> pd.DataFrame:
        """How the familiar rows fare, the unfamiliar ones, and those with a label that had no training row."""
        if self.scored.familiarity is None:
            return pd.DataFrame()

        is_strange = self.scored.familiarity < UNFAMILIAR
        is_new = (self.truth.target @ (self.training_rows == 0)) | (self.truth.lacking > 0)
        kinds = {"familiar": ~is_strange, "unfamiliar": is_strange, "with a label that had no rows": is_new}
        shares = pd.DataFrame({"unfamiliar": is_strange, "wholly right": self.is_right.numpy()})
        shares["stopped above a leaf"], shares["with no wrong label"] = self.stops_early, self.false.sum(1) == 0
        return pd.DataFrame(
            {"rows that are": kind, "rows": own.sum(), **shares[own].mean()} for kind, own in kinds.items() if own.any()
        )

    def least_familiar(self) -> tuple[pd.DataFrame, list[Picture]]:
        scored = self.scored
        if scored.familiarity is None or not (count := (scored.familiarity < UNFAMILIAR).sum()):
            return pd.DataFrame(), []

        rows = np.argsort(scored.familiarity, kind="stable")[: min(LISTED, count)].tolist()
        table = pd.DataFrame({"row": [row_captions(scored, [row]) for row in rows]})
        table["familiarity"] = scored.familiarity[rows]
        for name, sets in [("true labels", self.truth.terminals), ("answer", self.given)]:
            table[name] = ["; ".join(self.short_titles[labels]) for labels in labels_by_row(sets[rows])]

        captions = {row: f"Row {scored.ids[row]}\nAnswer: {answer}" for row, answer in zip(rows, table["answer"])}
        return table, [picture for row in rows for picture in pictures_of(scored, captions[row], [row])]

    def _pictures(self, caption: str, label: int, sets: scipy.sparse.csr_array) -> list[Picture]:
        rows = sets[:, [label]].nonzero()[0][:SHOWN_IMAGES]
        return pictures_of(self.scored, f"{caption} {self.short_titles[label]}", rows)

    def _confused_pairs(self) -> Pairs:
        """The commonest first."""
        is_written = self.is_written | (not self.has_several_labels)
        pairs: Pairs = {}
        for row, (missed, given) in enumerate(zip(labels_by_row(self.missed), labels_by_row(self.false))):
            for pair in product(missed[:PAIRED_LABELS], [own for own in given if is_written[own]][:PAIRED_LABELS]):
                pairs.setdefault(pair, []).append(row)

        pairs = dict(sorted(pairs.items(), key=lambda pair: -len(pair[1])))
        if not pairs or not self.has_several_labels:
            return pairs

        # The labels of one topic go wrong together in many pairs, so each is listed with its commonest partner alone.
        listed: Pairs = {}
        for true, false in compress(pairs, self._are_related(pairs)):
            if len(listed) < LISTED and all(true != one and false != other for one, other in listed):
                listed[true, false] = pairs[true, false]
        return listed

    def _are_related(self, pairs: Pairs) -> list[bool]:
        """A row with several labels can miss one and get another for unrelated reasons."""
        from scipy.stats import hypergeom

        true, false, together = np.array([(*pair, len(rows)) for pair, rows in pairs.items()]).T
        false_alarms = _per_label(self.false)[false]
        could_be_false = len(self.scored) - _per_label(self.truth.target)[false]
        draws = np.minimum(_per_label(self.missed)[true], could_be_false)
        chances = hypergeom.sf(together - 1, could_be_false, false_alarms, draws) * (together >= FEWEST_TOGETHER).sum()
        is_tested = (together >= FEWEST_TOGETHER) & (together * could_be_false >= 2 * draws * false_alarms)

        def are_siblings(*labels: int) -> bool:
            one, other = (self.hierarchy.parents(self.hierarchy.names[label]) for label in labels)
            return not {*one}.isdisjoint(other)

        are_rare = is_tested & (chances < CHANCE)
        return [is_rare or (len(pairs[pair]) > 1 and are_siblings(*pair)) for pair, is_rare in zip(pairs, are_rare)]


def _per_label(sets: scipy.sparse.sparray) -> np.ndarray:
    return np.bincount(sets.nonzero()[1], minlength=sets.shape[1])
