"""How a model decides by default: its rule, and what its mistakes cost."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from torch import Tensor

from .costs import ConfusionCosts, PerLabel, check_miss_cost, checked_confusion_costs, per_label, warn_of_idle_costs
from .decoding.acceptance import Acceptance
from .decoding.rules import check_rule_name
from .errors import InputError
from .heads import Head
from .hierarchy import Hierarchy


class Priced:
    """The part of `HierarchicalClassifier` that holds these, and checks each as it is set."""

    hierarchy: Hierarchy
    head: Head
    miss_costs: dict[str, float]
    label_miss_costs: dict[str, float]
    acceptance: Acceptance | None

    @property
    def exclusive(self) -> bool:
        return self.hierarchy.is_exclusive

    @property
    def rule(self) -> str:
        return self._rule

    @rule.setter
    def rule(self, name: str) -> None:
        self._rule = check_rule_name(name)

    @property
    def miss_cost(self) -> float:
        return self.miss_cost_under(self.rule)

    @miss_cost.setter
    def miss_cost(self, value: PerLabel | str) -> None:
        found = self.resolve_miss_cost(value)
        if isinstance(found, float):
            self._miss_cost = found
            if value not in ("best_f1", "complete"):  # any other holds for every rule
                self.miss_costs.pop("complete", None)
            return

        self.label_miss_costs = _differing(found, self.miss_cost, self.hierarchy)
        self.acceptance = None

    @property
    def costs(self) -> Tensor:
        return self.hierarchy.costs

    @costs.setter
    def costs(self, value: PerLabel | None) -> None:
        shares = self.hierarchy.replace(costs=None).costs
        found = shares if value is None else per_label(value, "costs", self.hierarchy, shares)
        self.change_hierarchy(costs=_differing(found, shares, self.hierarchy))
        self.warn_of_idle_costs()

    @property
    def confusion_costs(self) -> ConfusionCosts:
        return MappingProxyType(self.hierarchy.confusion_costs)

    @confusion_costs.setter
    def confusion_costs(self, value: ConfusionCosts | None) -> None:
        self.change_hierarchy(confusion_costs=checked_confusion_costs(value or {}, self.hierarchy))

    def change_hierarchy(self, **changes: Any) -> None:
        """Only in what it says about decoding. The thresholds for accepting then no longer hold."""
        self.hierarchy = self.head.hierarchy = self.hierarchy.replace(**changes)
        self.acceptance = None

    def warn_of_idle_costs(self) -> None:
        costs = self.costs if self.hierarchy.own_costs else None
        has_confusions = any(self.confusion_costs.values())
        warn_of_idle_costs(self.rule, self.resolve_miss_cost(None), costs, has_confusions, is_exclusive=self.exclusive)

    def miss_cost_under(self, rule: str) -> float:
        """The default, for the labels that have none of their own."""
        return self.miss_costs.get(rule, self._miss_cost) if rule == "complete" else self._miss_cost

    def resolve_miss_cost(self, miss_cost: PerLabel | str | None, rule: str | None = None) -> float | Tensor:
        if miss_cost is None and not self.label_miss_costs:
            return self.miss_cost_under(rule or self.rule)

        miss_cost = self.label_miss_costs if miss_cost is None else miss_cost

        if isinstance(miss_cost, str):
            if miss_cost not in self.miss_costs:
                names = " or ".join(["a number", *self.miss_costs])
                raise InputError(f"for this model miss_cost must be {names}; found {miss_cost!r}")
            return self.miss_costs[miss_cost]

        for_other_labels = self.miss_cost_under(rule or self.rule) if isinstance(miss_cost, Mapping) else 1
        return check_miss_cost(miss_cost, self.hierarchy, for_other_labels)


def _differing(values: Tensor, usual: Tensor | float, hierarchy: Hierarchy) -> dict[str, float]:
    return {hierarchy.names[label]: float(values[label]) for label in (values != usual).nonzero()[:, 0].tolist()}
