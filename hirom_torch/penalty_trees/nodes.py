"""A fitted tree: its rules, how rows pass through it, and the heights at which it is drawn."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from .splits import LEFT, NOWHERE, RIGHT


class Predictor(NamedTuple):
    name: str
    levels: tuple[str, ...] | None = None  # None for a number


@dataclass
class Rule:
    """A split or a surrogate. `level_sides` is set for a category, and the threshold for a number."""

    column: int
    threshold: float = 0.0
    low_goes_left: bool = True
    level_sides: np.ndarray | None = None
    merits: dict[str, float] = field(default_factory=dict)

    def sides(self, values: np.ndarray) -> np.ndarray:
        sides, known = np.full(len(values), NOWHERE, np.int8), ~np.isnan(values)
        if self.level_sides is not None:
            sides[known] = self.level_sides[values[known].astype(int)]
        else:
            sides[known] = np.where((values[known] < self.threshold) == self.low_goes_left, LEFT, RIGHT)
        return sides

    def levels(self, predictor: Predictor, side: int) -> list[str]:
        assert predictor.levels is not None and self.level_sides is not None
        return [level for level, found in zip(predictor.levels, self.level_sides) if found == side]

    def condition(self, predictors: list[Predictor], side: int) -> str:
        predictor = predictors[self.column]
        if self.level_sides is not None:
            return f"{predictor.name} in {{{', '.join(self.levels(predictor, side))}}}"
        return f"{predictor.name} {'<' if self.low_goes_left == (side == LEFT) else '>='} {self.threshold:.6g}"

    def to_dict(self, predictors: list[Predictor]) -> dict[str, Any]:
        predictor = predictors[self.column]
        test: dict[str, Any] = {"threshold": self.threshold, "left_if": "<" if self.low_goes_left else ">="}
        if self.level_sides is not None:
            test = {"left_levels": self.levels(predictor, LEFT), "right_levels": self.levels(predictor, RIGHT)}
        return {"variable": predictor.name, **test, **self.merits}


@dataclass
class Node:
    """The root is number 1, and node t has the children 2t and 2t + 1. `dev` is its cost as a leaf."""

    number: int
    n0: int
    n1: int
    predicted: int
    dev: float
    strength: float = 0.0
    rules: list[Rule] = field(default_factory=list)  # the split, then its surrogates
    children: list["Node"] = field(default_factory=list)
    complexity: float = 0.0
    height: float = 1.0
    parent_height: float | None = None

    @property
    def depth(self) -> int:
        return self.number.bit_length() - 1

    @property
    def is_pure(self) -> bool:
        return (self.n0 if self.predicted else self.n1) == 0

    @property
    def delta_height(self) -> float | None:
        return None if self.parent_height is None else self.parent_height - self.height

    def walk(self, cp: float = -np.inf) -> Iterator["Node"]:
        """This node, its left subtree, then its right; pruned where the complexity is `cp` or less."""
        yield self
        for child in self.children if self.complexity > cp else []:
            yield from child.walk(cp)

    def leaves(self, cp: float = -np.inf) -> list["Node"]:
        return [node for node in self.walk(cp) if not node.children or node.complexity <= cp]

    def route(self, x: np.ndarray, rows: np.ndarray, cp: float = -np.inf) -> Iterator[tuple["Node", np.ndarray]]:
        """The nodes at which these rows end, each with its rows."""
        if not self.children or self.complexity <= cp:
            yield self, rows
            return
        left, right = self.children
        sides = follow(self.rules, x, rows, int(np.sign(right.n0 + right.n1 - left.n0 - left.n1)))
        if (sides == NOWHERE).any():
            yield self, rows[sides == NOWHERE]
        yield from left.route(x, rows[sides == LEFT], cp)
        yield from right.route(x, rows[sides == RIGHT], cp)

    def to_dict(self, predictors: list[Predictor]) -> dict[str, Any]:
        result = {"node": self.number, "leaf": not self.children, "n": self.n0 + self.n1}
        shown = ("n0", "n1", "predicted", "dev", "complexity", "height", "parent_height", "delta_height")
        result |= {name: getattr(self, name) for name in shown}
        if not self.children:
            return result | {"pure": self.is_pure}
        split, *surrogates = (rule.to_dict(predictors) for rule in self.rules)
        return {**result, "split": split, "surrogates": surrogates}


def follow(rules: list[Rule], x: np.ndarray, rows: np.ndarray, last_resort: int) -> np.ndarray:
    """Each row's side under the first rule that can place it."""
    sides, open_rows = np.full(len(rows), last_resort, np.int8), np.arange(len(rows))
    for rule in rules:
        found = rule.sides(x[rule.column, rows[open_rows]])
        sides[open_rows[found != NOWHERE]] = found[found != NOWHERE]
        open_rows = open_rows[found == NOWHERE]
    return sides


def set_heights(root: Node) -> None:
    """ggdendro's heights: children stand lower by the cost that the split saves, but a visible step at least."""
    splits = [node for node in root.walk() if node.children]
    drops = {node.number: node.dev - sum(child.dev for child in node.children) for node in splits}
    provisional = {1: root.dev}
    for node in splits:
        provisional |= {child.number: provisional[node.number] - drops[node.number] for child in node.children}
    depth = max(node.depth for node in root.walk())
    floor = 0.3 * (max(provisional.values()) - min(provisional.values())) / max(depth, 1)
    for node in splits:
        is_last = not any(child.children for child in node.children)
        step = drops[node.number] if is_last else max(drops[node.number], floor)
        for child in node.children:
            child.height, child.parent_height = node.height - step / root.dev, node.height
