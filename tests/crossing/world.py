"""The distribution that a case draws its rows from. It uses nothing of the package."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

WIDTH = 24
MISLEADING = 0.12  # of the rows, whose inputs are those of other labels
COARSE = 0.5
UNCHECKED = 0.4


@dataclass
class Sample:
    """Rows, with the `truth` and with what a user has of it. All sets are closed.

    Attributes:
        written: The true labels that were written down.
        is_checked: False in the cells that are marked as unknown.
        is_known: Also False below the last label of a coarse row.
    """

    inputs: pd.DataFrame
    truth: np.ndarray
    written: np.ndarray
    is_checked: np.ndarray
    is_known: np.ndarray
    weights: np.ndarray

    def __len__(self):
        return len(self.truth)

    def __getitem__(self, rows):
        return Sample(*(part[rows] for part in vars(self).values()))

    def in_parts(self, size):
        return [self[start : start + size] for start in range(0, len(self), size)]

    def unweighted(self):
        return replace(self, weights=np.ones(len(self)))

    def fully_labelled(self):
        everywhere = np.ones_like(self.truth)
        return replace(self, written=self.truth, is_checked=everywhere, is_known=everywhere)


class World:
    """Three levels of labels. A row draws one leaf or several by Zipf's law, and its inputs hint at their ancestors.

    Attributes:
        lineage: For each label, whether each other label is itself or an ancestor.
        is_old: The labels that the model before an update has.
        is_hard: Those that some rows were not checked for.
    """

    def __init__(self, case):
        self.case = case
        self.rng = rng = np.random.default_rng([case.seed, 1])  # a stream that no fit draws from
        # Scorers turn to candidates past 1,000 labels, or later where a row has many.
        top_labels = 30 if case.learner == "scorers" and "several_paths" in case else 15
        branching = [top_labels, 6, 10] if "many_labels" in case else [4, 2, 3]
        sizes = np.cumprod(branching)
        self.depth = np.repeat([1, 2, 3], sizes)
        self.names = [f"n{number}" for number in range(len(self.depth))]
        self.leaves = np.flatnonzero(self.depth == 3)

        self.edges = []
        for level in (1, 2):
            parents = np.flatnonzero(self.depth == level)
            for number, child in enumerate(np.flatnonzero(self.depth == level + 1)):
                own = number // branching[level]
                self.edges.append((parents[own], child))
                if "dag" in case and number % 5 == 1:
                    self.edges.append((parents[(own + rng.integers(1, len(parents))) % len(parents)], child))

        self.lineage = np.eye(len(self.names), dtype=bool)
        for parent, child in self.edges:
            self.lineage[child] |= self.lineage[parent]

        self.by_rate = rng.permutation(self.leaves)
        self.rates = 1 / np.arange(2, len(self.leaves) + 2)
        self.rates /= self.rates.sum()
        self.directions = rng.normal(size=(len(self.names), WIDTH))
        self.words = np.array(
            ["".join(letters) for letters in rng.choice(list("abdeiklmnoprstu"), (len(self.names), 7))]
        )
        self.is_old = ~np.isin(np.arange(len(self.names)), self.by_rate[[2, 6, 9]])
        has_one_parent = np.bincount([child for _, child in self.edges]) == 1
        self.is_hard = np.isin(np.arange(len(self.names)), self.by_rate[:16:2]) & has_one_parent

        common = self.by_rate[:12]
        self.miss_costs = dict.fromkeys(common[::2].tolist(), 3.0) if "label_costs" in case else {}
        self.miss_costs |= {int(up): 3.0 for leaf in self.miss_costs for up in np.flatnonzero(self.lineage[leaf])}
        self.miss_costs = {label: cost for label, cost in self.miss_costs.items() if self.is_old[label]}
        self.own_costs = {int(common[1]): 0.3, int(common[3]): 0.2} if "label_costs" in case else {}
        pairs = common[[[0, 1], [1, 0], [3, 4], [5, 0]]].tolist() if "confusions" in case else []
        self.confusions = {tuple(pair): 0.5 for pair in pairs}

    def draw(self, count, only_old=False):
        rng = self.rng
        truth = self._label_sets(count, only_old)
        shown = np.where(rng.random((count, 1)) < MISLEADING, self._label_sets(count, only_old), truth)
        inputs = self._texts(shown) if "texts" in self.case else self._table(shown)

        # What is missing does not depend on the truth, so the rest can stand for all.
        deepest = rng.choice([1, 2, 3], (count, 1), p=[COARSE / 2, COARSE / 2, 1 - COARSE])
        is_written = self.depth <= (deepest if "coarse" in self.case else np.full_like(deepest, 3))
        is_checked = ~(self.is_hard & (rng.random((count, 1)) < UNCHECKED * ("unknown_cells" in self.case)))

        written = truth & is_written & is_checked
        if "several_paths" not in self.case:  # on a DAG, a coarse row names one of its leaf's ancestors
            written = self.lineage[(self.most_specific(written) * rng.uniform(1, 2, written.shape)).argmax(1)]
        is_known = is_checked & ~(self._below(self.most_specific(written)) & ("coarse" in self.case))

        if self.case.has_label_columns:  # where a 0 also speaks for the labels below
            is_known |= self._below(is_known & ~written)

        # They do depend on the truth, so a model that ignores them is miscalibrated.
        is_heavy = truth[:, self.by_rate[1:12:3]].any(1) & ("weights" in self.case)
        return Sample(inputs, truth, written, is_checked, is_known, np.where(is_heavy, 3.0, 1.0))

    def most_specific(self, sets):
        found = sets.copy()
        for parent, child in self.edges:
            found[:, parent] &= ~sets[:, child]
        return found

    def closed(self, rows):
        """From each row's label names."""
        return np.array([self.lineage[[int(name[1:]) for name in row]].any(0) for row in rows])

    def _below(self, sets):
        found = np.zeros_like(sets)
        for parent, child in self.edges:
            found[:, child] |= sets[:, parent] | found[:, parent]
        return found

    def _label_sets(self, count, only_old):
        rates = self.rates * (self.is_old[self.by_rate] | (not only_old))
        leaves = self.rng.choice(self.by_rate, (count, 3), p=rates / rates.sum())
        sizes = self.rng.choice([1, 2, 3], count, p=[0.45, 0.35, 0.2] if "several_paths" in self.case else [1, 0, 0])
        return np.array([self.lineage[own[:size]].any(0) for own, size in zip(leaves, sizes)])

    def _table(self, sets):
        values = sets.astype(np.float32) @ self.directions + self.rng.normal(0, 2, (len(sets), WIDTH))
        return pd.DataFrame(values.round(3)).add_prefix("x")

    def _texts(self, sets):
        """Each label's word comes up in some of its rows, among other labels' words and words that mean nothing."""
        rng = self.rng
        texts = []
        for row in sets:
            own = self.words[row][rng.random(row.sum()) < 0.6]
            filler = ["".join(letters) for letters in rng.choice(list("cfghjvwxyz"), (2, 6))]
            texts.append(" ".join(rng.permutation([*own, rng.choice(self.words), *filler])))
        return pd.DataFrame({"text": texts})
