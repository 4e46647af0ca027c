"""Losses, the feature-blind answer and sampling errors, from their definitions. They use nothing of the package."""

import numpy as np
import scipy.sparse
from scipy.optimize import linprog

SIGMAS = 4  # of the few hundred comparisons in the suite, one in a hundred runs on other seeds would fail by chance


class Prices:
    """A world's HMC-loss at one miss cost, which the labels' own replace if they are `by_label`."""

    def __init__(self, world, miss_cost, by_label=False, among=None):
        among = np.ones(len(world.names), bool) if among is None else among
        self.world = world
        self.edges = np.array([edge for edge in world.edges if among[list(edge)].all()])

        costs = (world.depth == 1) / (world.depth == 1).sum()
        children = np.bincount(self.edges[:, 0])
        for parent, child in self.edges:
            costs[child] += costs[parent] / children[parent]
        costs[list(world.own_costs)] = list(world.own_costs.values())

        ratios = np.full(len(costs), float(miss_cost))
        if by_label:
            ratios[list(world.miss_costs)] = list(world.miss_costs.values())
        self.false_alarm = 2 * costs / (1 + ratios)
        self.miss = ratios * self.false_alarm

    def losses(self, pred, truth, is_known=True):
        """Of each row. With marginals for the truth, its risk."""
        pred, truth = pred & is_known, truth * np.float32(1) * is_known
        confused = sum(cost * truth[:, true] * pred[:, said] for (true, said), cost in self.world.confusions.items())
        return (truth * ~pred) @ self.miss + ((1 - truth) * pred) @ self.false_alarm + confused

    def blind_answer(self, frequencies):
        """The closed set of least risk. The linear program of a closure has whole numbers for its solution."""
        gains = frequencies * self.miss - (1 - frequencies) * self.false_alarm
        for (true, said), cost in self.world.confusions.items():
            gains[said] -= cost * frequencies[true]

        count = len(self.edges)
        entries = np.tile([-1, 1], count), (np.arange(count).repeat(2), self.edges.ravel())
        child_minus_parent = scipy.sparse.csr_array(entries, (count, len(gains)))
        return linprog(-gains / self.false_alarm.min(), child_minus_parent, np.zeros(count), bounds=(0, 1)).x > 0.5


def mean(values, weights):
    return float(np.average(values, weights=weights))


def margin(values, weights, *other_rows):
    """By which the weighted mean of `values` may differ by chance from the true one, or from means of other rows."""
    shares = weights / weights.sum()
    variance = (shares**2 * (values - mean(values, weights)) ** 2).sum()
    return SIGMAS * float(np.sqrt(variance * (1 + sum(len(values) / rows for rows in other_rows))))
