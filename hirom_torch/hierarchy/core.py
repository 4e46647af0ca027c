"""The immutable `Hierarchy`: names, edges, ancestors and costs."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from .._util import limits
from ..errors import InputError, at, some, suggest
from .lookup import PATH_SEPARATOR, Lookup, declared_by_edges, declared_by_paths, in_order
from .structure import Structure, build_structure, find_depths, share_costs, sparse_rows

if TYPE_CHECKING:
    import networkx

BY_IDENTITY: WeakValueDictionary[int, "Hierarchy"] = WeakValueDictionary()  # for code that can be given only numbers


class Hierarchy:
    """Labels in a tree, a forest or a DAG, below an implicit root that has no column.

    `names` gives the column order of every tensor: level by level, and within a level as first mentioned.

    Args:
        names: Every label.
        edges: (parent, child) names.
        titles: Display names, for labels whose names are ids.
        aliases: Other ids that data may use, each mapped to a name.
        conditioning: For each label that has several parents, the one that its probability is conditional on;
            see `conditioned_on`. Default: all of them, so that a marginal is the product over all ancestors.
        synonyms: Other names of some labels. Text models learn from them, and data cannot use them as labels.
        descriptions: What some labels mean, in a sentence or more.
        exclusive: Whether a row has one path at most, so that siblings exclude each other.
        obsolete: Retired ids, each with the labels that replace it, for messages about data that uses them.
        elsewhere: Ids of a namespace that was left out. Data that uses them is read without them.
        costs: The costs of some labels, in place of their shares of the root's.
        confusion_costs: For some pairs of a true label and an answered one, what that costs besides.
        row_terminals: The inner labels at which training rows end, and an empty name if some rows have no label.
            The rule `complete` ends only there and at leaves. Default: not known, so only the empty set counts.

    Hierarchies are equal if they have the same names, edges, costs and rule for marginals, and so decode alike.

    >>> h = Hierarchy.from_edges([("animal", "dog"), ("pet", "dog")])
    >>> h
    Hierarchy(3 labels, DAG, depth 2)
    >>> target = h.encode([["dog"], []])
    >>> h.names_of(target), h.names_of(target, most_specific=True)
    ([['animal', 'pet', 'dog'], []], [['dog'], []])
    """

    def __init__(
        self,
        names: Iterable[str],
        edges: Iterable[Sequence[str]] = (),
        titles: Mapping[str, str] | None = None,
        aliases: Mapping[str, str] | None = None,
        conditioning: Mapping[str, str] | None = None,
        *,
        synonyms: Mapping[str, Sequence[str]] | None = None,
        descriptions: Mapping[str, str] | None = None,
        exclusive: bool = False,
        obsolete: Mapping[str, Sequence[str]] | None = None,
        elsewhere: Iterable[str] = (),
        costs: Mapping[str, float] | None = None,
        confusion_costs: Mapping[tuple[str, str], float] | Iterable[Sequence[Any]] = (),
        row_terminals: Iterable[str] = ("",),
    ) -> None:
        BY_IDENTITY[id(self)] = self
        given = list(dict.fromkeys(in_order(names)))
        if not given:
            raise InputError("the hierarchy has no labels")
        limits.check("the number of labels", len(given), limits.LABELS)
        if not all(isinstance(name, str) and name.strip() for name in given):
            raise InputError("every label needs a name that is text and not empty")

        number = {name: i for i, name in enumerate(given)}
        try:
            codes = np.fromiter((number[parent] * len(given) + number[child] for parent, child in edges), int)
        except KeyError as error:
            raise InputError(f"an edge mentions {error}, which is not among the names") from None

        pairs = np.stack(np.divmod(np.unique(codes), len(given)), axis=1)
        depths = find_depths(given, pairs)
        order = np.argsort(depths, kind="stable")
        self._names = tuple(given[i] for i in order.tolist())
        self._structure = build_structure(np.argsort(order)[pairs], depths[order])

        self._titles = {name: t for name, t in (titles or {}).items() if name in number and t and t != name}
        self._aliases = {alias: name for alias, name in (aliases or {}).items() if name in number}
        self._synonyms = {name: list(_as_labels(s)) for name, s in (synonyms or {}).items() if name in number and s}
        self._descriptions = {name: text for name, text in (descriptions or {}).items() if name in number and text}
        self.obsolete = {name: list(successors) for name, successors in (obsolete or {}).items()}
        self.elsewhere = frozenset(elsewhere)
        self.own_costs = {name: float(cost) for name, cost in (costs or {}).items() if name in number}
        confusions: Any = confusion_costs  # a mapping, or the triples that JSON can hold
        confusions = confusions if isinstance(confusions, Mapping) else {(a, b): cost for a, b, cost in confusions}
        self.confusion_costs = {pair: float(cost) for pair, cost in confusions.items() if number.keys() >= {*pair}}
        self.row_terminals = tuple(name for name in dict.fromkeys(row_terminals) if not name or name in number)

        # Exclusive parents are far from independent, so their product would be wrong. Any one of them will do.
        self._exclusive = bool(exclusive)
        if not self.is_tree and (conditioning is not None or exclusive):
            chosen = self._structure.main_parent if conditioning is None else self._chosen_parents(conditioning)
            self._structure = self._structure._replace(conditioning_parent=chosen)

    def _chosen_parents(self, conditioning: Mapping[str, str]) -> np.ndarray:
        chosen = self._structure.main_parent.copy()
        for label in self._structure.joins:
            name = self.names[label]
            parents = {self.names[parent]: parent for parent in self._structure.parents_of(label)}
            if conditioning.get(name) not in parents:
                raise InputError(f"conditioning must give {name!r} one of its parents, {some(parents)}")
            chosen[label] = parents[conditioning[name]]

        return chosen

    @classmethod
    def from_edges(
        cls,
        edges: Iterable[Sequence[Any]],
        titles: Mapping[str, str] | None = None,
        aliases: Mapping[str, str] | None = None,
        *,
        synonyms: Mapping[str, Sequence[str]] | None = None,
        descriptions: Mapping[str, str] | None = None,
    ) -> "Hierarchy":
        """Build from (parent, child) pairs. A parent of None only declares the child.

        A sole top label called `root`, in any letter case, is taken for the implicit root.
        """
        names, pairs = declared_by_edges(edges)
        return cls(names, pairs, titles, aliases, synonyms=synonyms, descriptions=descriptions)

    @classmethod
    def from_paths(
        cls,
        paths: Iterable[str | Sequence[str]],
        separator: str = PATH_SEPARATOR,
        aliases: Mapping[str, str] | None = None,
    ) -> "Hierarchy":
        """Build a tree whose labels are named by their paths.

        >>> Hierarchy.from_paths(["Home>Knives", ["Sport", "Knives"]]).names
        ('Home', 'Sport', 'Home > Knives', 'Sport > Knives')
        """
        names, edges, aliases = declared_by_paths(paths, separator, aliases)
        return cls(names, edges, aliases=aliases)

    @classmethod
    def from_networkx(cls, graph: "networkx.DiGraph") -> "Hierarchy":
        """Build from a directed graph whose edges run from parent to child."""
        if not graph.is_directed():
            raise InputError("the graph must be directed, with edges from parent to child")
        if len({str(node) for node in graph}) < len(graph):
            raise InputError("two nodes of the graph have the same name once written as text")
        return cls.from_edges([*((None, node) for node in graph), *graph.edges()])

    def to_networkx(self) -> "networkx.DiGraph":
        import networkx

        return networkx.DiGraph({name: self.children(name) for name in self.names})

    def to_dict(self) -> dict[str, Any]:
        """Plain data from which `Hierarchy(**data)` rebuilds this hierarchy."""
        edges = [list(edge) for edge in self.edges]
        data = {"names": list(self.names), "edges": edges, "titles": dict(self._titles), "aliases": dict(self._aliases)}
        optional = {
            "conditioning": self.conditioning,
            "synonyms": {name: list(others) for name, others in self._synonyms.items()},
            "descriptions": dict(self._descriptions),
            "exclusive": self._exclusive,
            "obsolete": dict(self.obsolete),
            "elsewhere": sorted(self.elsewhere),
            "costs": dict(self.own_costs),
            "confusion_costs": [[*pair, cost] for pair, cost in self.confusion_costs.items()],
        }
        data |= {} if self.row_terminals == ("",) else {"row_terminals": list(self.row_terminals)}
        return data | {key: value for key, value in optional.items() if value}

    def replace(self, **changes: Any) -> "Hierarchy":
        """A copy with other values for some of the constructor's arguments."""
        return Hierarchy(**self.to_dict() | changes)

    def conditioned_on(self, target: Tensor | np.ndarray | scipy.sparse.sparray | None) -> "Hierarchy":
        """The same labels, each conditional on one parent: the one that the fewest rows have.

        The product over all ancestors takes a label's parents for independent, and comes out too low where
        they go together. Multiplying along one chain of parents assumes nothing. On a tree the two agree.

        Args:
            target: Closed training targets of shape (rows, labels). None gives the product over all ancestors.

        >>> h = Hierarchy.from_edges([("animal", "dog"), ("pet", "dog")])
        >>> h.conditioned_on(h.encode([["dog"], ["animal"]])).conditioning
        {'dog': 'pet'}
        """
        if target is not None and (target.ndim != 2 or target.shape[1] != len(self)):
            raise InputError(f"target must have shape (rows, {len(self)}); found {tuple(target.shape)}")
        if self.is_tree:
            return self
        if target is None:
            return self.replace(conditioning=None)

        # Among equals the deepest wins, since it may imply the others.
        structure, rows_with = self._structure, target.sum(0).tolist()
        rarest = {label: min(structure.parents_of(label)[::-1], key=rows_with.__getitem__) for label in structure.joins}
        return self.replace(conditioning={self.names[label]: self.names[parent] for label, parent in rarest.items()})

    @property
    def conditioning(self) -> dict[str, str] | None:
        """The conditioning parent of each label that has several; None under the product over all ancestors."""
        if not self._structure.is_conditioned:
            return None
        parents = self._structure.conditioning_parent
        return {self.names[label]: self.names[parents[label]] for label in self._structure.joins}

    @property
    def names(self) -> tuple[str, ...]:
        return self._names

    @cached_property
    def titles(self) -> tuple[str, ...]:
        """What reports call each label: its display name if it has one."""
        return tuple(self._titles.get(name, name) for name in self.names)

    @property
    def has_titles(self) -> bool:
        return bool(self._titles)

    @cached_property
    def synonyms(self) -> tuple[tuple[str, ...], ...]:
        return tuple(tuple(self._synonyms.get(name, ())) for name in self.names)

    @cached_property
    def descriptions(self) -> tuple[str, ...]:
        """Empty for a label that has none."""
        return tuple(self._descriptions.get(name, "") for name in self.names)

    @property
    def is_exclusive(self) -> bool:
        return self._exclusive

    @property
    def edges(self) -> tuple[tuple[str, str], ...]:
        """(parent, child) names, without the root's edges."""
        children = np.repeat(np.arange(len(self)), np.diff(self._structure.parent_start))
        pairs = zip(self._structure.parents.tolist(), children.tolist())
        return tuple((self.names[parent], self.names[child]) for parent, child in pairs)

    @property
    def costs(self) -> Tensor:
        """Each label's own cost, or else its share of the root's cost of 1, in float64."""
        return torch.tensor(self.cost_array)

    @property
    def depths(self) -> Tensor:
        """Each label's level by its longest path, from 1 at the top."""
        return torch.from_numpy(np.repeat(np.arange(self.depth) + 1, np.diff(self._structure.level_start)))

    @property
    def depth(self) -> int:
        return len(self._structure.level_start) - 1

    @property
    def leaves(self) -> Tensor:
        """A mask of the labels that have no children."""
        return torch.from_numpy(np.diff(self._structure.child_start) == 0)

    @property
    def is_tree(self) -> bool:
        """Whether no label has several parents. A forest is a tree below the root."""
        return len(self._structure.parents) == len(self) - int(self._structure.level_start[1])

    @property
    def has_exact_chain_rule(self) -> bool:
        """False only for the product over all ancestors of a DAG, which takes a label's parents for independent."""
        return self.is_tree or self._structure.is_conditioned

    @property
    def structure(self) -> Structure:
        """Integer arrays for algorithms, which must not write to them."""
        return self._structure

    def has_same_labels(self, other: "Hierarchy") -> bool:
        """Whether the names and edges agree, whatever the rule for marginals."""
        ours, theirs = ((own.parent_start, own.parents) for own in (self._structure, other._structure))
        return self.names == other.names and all(map(np.array_equal, ours, theirs))

    def find(self, label: object) -> int | None:
        """The column of a label given by name, other id, display name or path; None if there is none."""
        return self._lookup.find(str(label))

    def index(self, label: object) -> int:
        """Like `find`, but an unknown label is an error."""
        if (column := self.find(label)) is not None:
            return column
        if (name := str(label)) in self.obsolete:
            remedy = f"use {some(self.obsolete[name])} in its place" if self.obsolete[name] else "nothing replaces it"
            raise InputError(f"the label {name!r} is obsolete; {remedy}")
        known = [*self.names, *self._titles.values()]
        raise InputError(f"the label {name!r} is not in the hierarchy{suggest(name, known)}")

    def parents(self, label: str) -> list[str]:
        return [self.names[i] for i in self._structure.parents_of(self.index(label))]

    def children(self, label: str) -> list[str]:
        return [self.names[i] for i in self._structure.children_of(self.index(label))]

    def ancestors(self, label: str) -> list[str]:
        return [self.names[i] for i in self._structure.lineage([self.index(label)])[:-1]]

    def subset(self, names: Iterable[str]) -> "Hierarchy":
        """Those labels and their ancestors, with costs shared afresh."""
        kept = self._structure.lineage(self.index(name) for name in _as_labels(names))
        edges = [(self.names[parent], self.names[i]) for i in kept for parent in self._structure.parents_of(i)]
        return self.replace(names=[self.names[i] for i in kept], edges=edges)

    def encode(self, rows: Iterable[Iterable[str]]) -> Tensor:
        """Turn each row's label names into a bool row, with their ancestors filled in."""
        if isinstance(rows, str):
            raise InputError(f"expected one list of labels per row, as in [[{rows!r}]]")
        columns = []
        for number, row in enumerate(rows):
            with at(f"row {number}"):
                columns.append([self.index(label) for label in _as_labels(row)])
        return torch.from_numpy(self.close(columns).toarray())

    def close(self, rows: Sequence[Sequence[int]]) -> scipy.sparse.csr_array:
        """Turn each row's columns into a sparse bool row, with their ancestors filled in."""
        picks = sparse_rows(rows, len(self))
        used = np.unique(picks.indices)
        lineages = sparse_rows([self._structure.lineage([label]) for label in used.tolist()], len(self))
        return (picks[:, used] @ lineages).sorted_indices()

    def names_of(self, pred: Tensor | np.ndarray, most_specific: bool = False) -> list[Any]:
        """The names in each row's set, nested like `pred`; with `most_specific`, without their ancestors."""
        sets = torch.as_tensor(pred).detach().cpu()
        if sets.ndim == 0 or sets.shape[-1] != len(self) or not ((sets == 0) | (sets == 1)).all():
            found = f"{sets.dtype} values of shape {tuple(sets.shape)}"
            raise InputError(f"pred must be label sets of shape (..., {len(self)}); found {found}")

        def named(row: np.ndarray) -> list[Any]:
            if row.ndim > 1:
                return list(map(named, row))
            columns = np.flatnonzero(row).tolist()
            implied = {parent for i in columns for parent in self._structure.parents_of(i)} if most_specific else ()
            return [self.names[i] for i in columns if i not in implied]

        return named(sets.bool().numpy())

    @cached_property
    def cost_array(self) -> np.ndarray:
        """`costs` without a copy, for algorithms, which must not write to it."""
        costs = share_costs(self._structure)
        costs[[self.index(name) for name in self.own_costs]] = list(self.own_costs.values())
        return costs

    @cached_property
    def _lookup(self) -> Lookup:
        return Lookup(self.names, self._titles, self._aliases, self._structure.parents_of)

    def __len__(self) -> int:
        return len(self._names)

    def __contains__(self, label: object) -> bool:
        return self.find(label) is not None

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Hierarchy)
            and self.has_same_labels(other)
            and (self._exclusive, self.own_costs) == (other._exclusive, other.own_costs)
            and self.confusion_costs == other.confusion_costs
            and np.array_equal(self._structure.conditioning_parent, other._structure.conditioning_parent)
        )

    def __hash__(self) -> int:
        return hash((len(self), len(self._structure.parents), self._structure.is_conditioned, self._exclusive))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        BY_IDENTITY[id(self)] = self

    def __deepcopy__(self, memo: dict[int, Any]) -> "Hierarchy":
        return self

    def __repr__(self) -> str:
        shape = f"{len(self):,} labels, {'tree' if self.is_tree else 'DAG'}, depth {self.depth}"
        rule = ", conditioning parents" * self._structure.is_conditioned + ", exclusive" * self._exclusive
        return f"Hierarchy({shape}{rule}{', own costs' * bool(self.own_costs or self.confusion_costs)})"


def _as_labels(row: Iterable[str]) -> Iterable[str]:
    return [row] if isinstance(row, str) or not isinstance(row, Iterable) else row
