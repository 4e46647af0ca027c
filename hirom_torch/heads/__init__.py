"""Heads: from a backbone's features to each label's conditional probability.

A new head is a subclass of `Head`, and a line in `HEADS`.
"""

from collections.abc import Callable

from ..errors import InputError, suggest
from ..hierarchy import Hierarchy
from .base import Head, HeldOut, LinearHead, MarginalHead
from .baselines import FlatHead, FlatSoftmaxHead, MaxConstraintHead
from .sigmoid import SigmoidHead
from .softmax import SoftmaxHead

__all__ = [
    "HEADS",
    "Head",
    "HeadChoice",
    "HeldOut",
    "LinearHead",
    "MarginalHead",
    "SigmoidHead",
    "SoftmaxHead",
    "make_head",
]

# A closed table, so that opening a model never imports or calls something that the folder names.
HEADS: dict[str, type[Head]] = {
    "sigmoid": SigmoidHead,
    "softmax": SoftmaxHead,
    "flat": FlatHead,
    "flat_softmax": FlatSoftmaxHead,
    "max_constraint": MaxConstraintHead,
}

HeadChoice = str | Head | Callable[[Hierarchy, int, int], Head]
"""A name in `HEADS`, a head, or what makes one from (hierarchy, width, members), as a head's class does."""


def head_class(name: str) -> type[Head]:
    if name not in HEADS:
        raise InputError(f"there is no head {name!r} in hirom_torch.heads.HEADS{suggest(name, HEADS)}")
    return HEADS[name]


def make_head(choice: HeadChoice, hierarchy: Hierarchy, width: int, members: int) -> Head:
    if isinstance(choice, str):
        choice = head_class(choice)

    head = choice if isinstance(choice, Head) else choice(hierarchy, width, members)
    if not isinstance(head, Head):
        raise InputError(f"head must be a name or a hirom_torch.heads.Head; found {type(head).__name__}")
    if not head.hierarchy.has_same_labels(hierarchy):
        raise InputError("the head was made for another hierarchy")
    return head
