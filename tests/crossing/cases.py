"""Which modes each case switches on."""

import itertools
from typing import NamedTuple

LEARNERS = ("scorers", "network", "loaders")  # the first two read files, and loaders feed a network

# A network sees all of `many_labels`, and scorers see only their candidates. Texts stand against a table.
MODES = ("dag", "several_paths", "many_labels", "coarse", "unknown_cells", "weights", "label_costs", "confusions")
MODES += ("update", "texts")
ROWS = 6


class Case(NamedTuple):
    learner: str
    modes: frozenset

    def __contains__(self, mode):
        assert mode in MODES
        return mode in self.modes

    def __str__(self):
        return "-".join([self.learner, *(mode for mode in MODES if mode in self)])

    @property
    def has_label_columns(self):
        """Only so can a file mark cells as unknown. With many labels, masks go beside the file."""
        return "unknown_cells" in self and "many_labels" not in self and self.learner != "loaders"

    @property
    def seed(self):
        return sum(1 << number for number, mode in enumerate(MODES) if mode in self)


def modes_of(learner):
    return [mode for mode in MODES if (learner, mode) != ("loaders", "texts")]


def covering(learner):
    """Six cases with all four settings of every two modes (Kleitman and Spencer, 1973).

    Each mode is on in three of the last five cases, and no two in the same three. Each learner shifts and inverts
    these columns in its own way, so that together they also meet most triples.
    """
    turn = LEARNERS.index(learner)
    columns = list(itertools.combinations(range(1, ROWS), 3))
    columns = columns[3 * turn :] + columns[: 3 * turn]

    for row in range(ROWS):
        is_on = [(row in column) != (number % 3 == turn) for number, column in enumerate(columns)]
        yield Case(learner, frozenset(itertools.compress(modes_of(learner), is_on)))


# The label tree is the scorer of large data, which proposes far fewer candidates.
LABEL_TREES = [
    Case("label_tree", frozenset({"many_labels", "texts", *modes}))
    for modes in [("dag", "several_paths", "weights", "label_costs"), ("coarse", "confusions", "update")]
]
CASES = [case for learner in LEARNERS for case in covering(learner)] + LABEL_TREES
