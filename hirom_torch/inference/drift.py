"""Noticing that far more rows of a file are unfamiliar than chance explains, and guessing why."""

import operator
import warnings
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from ..errors import InputWarning, some
from ..familiarity import UNFAMILIAR, Familiarity, texts_in

FAR_MORE = 3  # times the expected share
CHANCE = 1e-4
OF_THE_UNFAMILIAR = 0.3  # the share that a cause must explain


class Drift(NamedTuple):
    """Counts of some rows. `causes` has, for each column or kind of fault, the unfamiliar rows that show it."""

    rows: int = 0
    unfamiliar: int = 0
    causes: Counter[str] = Counter()
    cut: int = 0  # the rows that an encoder read only the start of

    @classmethod
    def of(cls, familiarity: Familiarity, values: np.ndarray, inputs: Any) -> "Drift":
        is_unfamiliar = values < UNFAMILIAR
        causes = Counter(dict(zip(familiarity.ranges, familiarity.far_values(inputs)[is_unfamiliar].sum(0).tolist())))
        if len(familiarity.words):
            causes[_EMPTY] = sum(not text.strip() for text in texts_in(inputs)[is_unfamiliar])
        return cls(len(values), int(is_unfamiliar.sum()), causes)

    def plus(self, other: "Drift") -> "Drift":
        return Drift(*map(operator.add, self, other))

    def warn(self, familiarity: Familiarity) -> None:
        from scipy.special import bdtrc

        is_far_more = self.unfamiliar > FAR_MORE * UNFAMILIAR * self.rows
        if is_far_more and bdtrc(self.unfamiliar - 1, self.rows, UNFAMILIAR) < CHANCE:
            found = f"{self.unfamiliar:,} of {self.rows:,} rows are unfamiliar, where {UNFAMILIAR:.0%} would be usual"
            warnings.warn(f"{found}: {self._likely_cause(familiarity)}", InputWarning, stacklevel=3)

    def _likely_cause(self, familiarity: Familiarity) -> str:
        common = [name for name, count in self.causes.most_common() if count >= OF_THE_UNFAMILIAR * self.unfamiliar]
        if common[:1] == [_EMPTY]:
            return "many have no text. Is it in another column?"
        if columns := [name for name in common if name != _EMPTY]:
            return f"{some(columns, most=3)} has values far outside those of training. Is it in other units?"
        if len(familiarity.words):
            return "their words are unlike those of the training texts. Are they off topic, or in another language?"
        return "they lie far from all training rows. Are they from another source, or are columns swapped or rescaled?"


_EMPTY = ""  # no column has this name
