"""Growing and pruning in one pass."""

from dataclasses import dataclass

import numpy as np

from . import splits
from .nodes import Node, Rule, follow, set_heights
from .splits import LEFT, NOWHERE, RIGHT

TIE = 1e-10  # of the node's weight. rpart has no tolerance, and lets rounding noise settle its ties


@dataclass
class Grower:
    """One tree's data and settings. See `splits` for the layout of `x`."""

    x: np.ndarray
    y: np.ndarray
    levels: np.ndarray
    cost_fp: float
    cost_fn: float
    gini: bool
    minsplit: int
    minbucket: int
    cp: float
    maxdepth: int
    maxsurrogate: int

    def grow(self, order: np.ndarray) -> tuple[Node, np.ndarray]:
        """The root, and the node at which each row of `x` ends."""
        root = self._node(1, order[0])
        self._alpha, self._sides = self.cp * root.dev, np.zeros(len(self.y), np.int8)
        self._per_weight = order.shape[1] / self._weight(root)
        self._ends = np.zeros(len(self.y), np.int64)
        self._build(root, order, root.dev)
        root.complexity = root.strength / root.dev if root.dev else self.cp
        for node in root.walk():
            for child in node.children:
                child.complexity = min(node.complexity, child.strength / root.dev)
        set_heights(root)
        return root, self._ends

    def _node(self, number: int, rows: np.ndarray) -> Node:
        n1 = int(self.y[rows].sum())
        if_absent, if_present = n1 * self.cost_fn, (len(rows) - n1) * self.cost_fp
        return Node(number, len(rows) - n1, n1, int(if_absent > if_present), min(if_absent, if_present))

    def _weight(self, node: Node) -> float:
        return node.n0 * self.cost_fp + node.n1 * self.cost_fn

    def _build(self, node: Node, order: np.ndarray, allowance: float) -> tuple[float, int]:
        """Returns the subtree's cost and number of splits, as its parent is to count them.

        This is rpart's procedure, which is not textbook cost-complexity pruning: the allowance stops growth
        that could not survive, and a weak child is counted as a leaf while keeping its subtree.
        """
        rows, cost, alpha = order[0], node.dev, self._alpha
        node.strength, self._ends[rows] = alpha, node.number
        if len(rows) < self.minsplit or min(cost, allowance) <= alpha or node.depth == self.maxdepth:
            return cost, 0
        split = self._best_split(node, order)
        if split is None:
            return cost, 0
        rules, orders = self._divide(split, order)
        children = left, right = [self._node(2 * node.number + i, orders[i][0]) for i in (0, 1)]
        summaries = [self._build(left, orders[0], min(cost, allowance) - alpha)]
        estimate = max((cost - summaries[0][0]) / (summaries[0][1] + 1), cost - left.dev)
        summaries.append(self._build(right, orders[1], min(allowance, estimate) - alpha))

        def saving() -> float:
            return (cost - summaries[0][0] - summaries[1][0]) / (summaries[0][1] + summaries[1][1] + 1)

        for i in (0, 1) if left.strength < right.strength else (1, 0):
            if saving() <= children[i].strength:
                break
            summaries[i] = children[i].dev, 0
        node.strength = saving()
        if node.strength <= alpha:
            self._ends[rows] = node.number
            return cost, 0
        node.rules, node.children = rules, children
        return summaries[0][0] + summaries[1][0], summaries[0][1] + summaries[1][1] + 1

    def _best_split(self, node: Node, order: np.ndarray) -> Rule | None:
        costs, tolerance = np.array([self.cost_fp, self.cost_fn]), TIE * self._weight(node)
        gains = splits.split_gains(self.x, self.y, order, self.levels, costs, self.minbucket, self.gini)
        tied = np.flatnonzero((gains >= gains.max() - tolerance) & (gains > tolerance))
        if not len(tied):
            return None
        column, index = divmod(int(tied[0]), order.shape[1])
        merits = {"improve": float(gains[column, index] * self._per_weight), "n_tied": len(tied)}
        values, rows = self.x[column], order[column]
        # The left child is the group with the smaller share of presences.
        if self.levels[column]:
            ranked = splits.level_counts(values, self.y, rows, self.levels[column])[1]
            sides = np.full(self.levels[column], NOWHERE, np.int8)
            sides[ranked[: index + 1]], sides[ranked[index + 1 :]] = RIGHT, LEFT
            return Rule(column, level_sides=sides, merits=merits)
        present = self.y[rows[~np.isnan(values[rows])]]
        low_goes_left = bool(present[: index + 1].mean() < present[index + 1 :].mean())
        return Rule(column, _midpoint(values, rows, index), low_goes_left, merits=merits)

    def _divide(self, split: Rule, order: np.ndarray) -> tuple[list[Rule], list[np.ndarray]]:
        rows, sides = order[0], self._sides
        sides[rows] = split.sides(self.x[split.column, rows])
        left, right = (int((sides[rows] == side).sum()) for side in (LEFT, RIGHT))
        others = [column for column in range(len(order)) if column != split.column and self.maxsurrogate]
        scored = [self._surrogate(column, order[column]) for column in others]
        rules = [split]
        for score, rule in sorted(scored, key=lambda pair: -pair[0])[: self.maxsurrogate]:
            if score > max(left, right):
                rule.merits["agreement"] = score / (left + right)
                rules.append(rule)
        lacking = rows[sides[rows] == NOWHERE]
        if len(lacking):
            sides[lacking] = follow(rules[1:], self.x, lacking, int(np.sign(right - left)))
        return rules, [splits.rows_on_side(order, sides, s, int((sides[rows] == s).sum())) for s in (LEFT, RIGHT)]

    def _surrogate(self, column: int, rows: np.ndarray) -> tuple[int, Rule]:
        values, sides = self.x[column], self._sides
        if not self.levels[column]:
            score, index, low_goes_left = splits.numeric_surrogate(values, rows, sides)
            return score, Rule(column, _midpoint(values, rows, index), low_goes_left)
        rows = rows[~np.isnan(values[rows])]
        left, right = (
            np.bincount(values[rows[sides[rows] == side]].astype(int), minlength=self.levels[column])
            for side in (LEFT, RIGHT)
        )
        if_even = LEFT if left.sum() > right.sum() else RIGHT
        level_sides = np.where(left == right, if_even * (left > 0), np.sign(right - left)).astype(np.int8)
        # rpart drops a categorical surrogate that makes fewer than two mistakes.
        score = int(np.maximum(left, right).sum()) if np.minimum(left, right).sum() >= 2 else 0
        return score, Rule(column, level_sides=level_sides)


def _midpoint(values: np.ndarray, rows: np.ndarray, index: int) -> float:
    low, high = values[rows[index]], values[rows[index + 1]]
    middle = low / 2 + high / 2
    return float(middle if middle > low else high)  # between neighbouring floats there is no middle
