"""Starting from an earlier model, whose labels may since have been added to, renamed or dropped."""

import copy
import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self, cast

import numpy as np
import scipy.sparse
import torch

from .._util.progress import log
from ..backbones import MLP, Composite, ImageEncoder, Linear, MultiView, SparseMLP, TextEncoder
from ..data.copies import hold_out
from ..data.label_tables import LabelCosts, renamed_path
from ..data.provenance import Provenance, come_again, is_among
from ..data.rows import Review
from ..errors import InputError, at, some
from ..heads import HEADS, LinearHead
from ..hierarchy import Hierarchy
from ..hierarchy.counts import LabelCounts, count_labels
from ..hierarchy.passes import graph_of
from ..inputs import BackboneChoice, CombinedPreprocessor, Fitted
from ..inputs.fit_rows import TrainingRows, digests_of
from ..model import HierarchicalClassifier
from ..recipe import Recipe
from .labels import Source

BASELINES = ("flat", "flat_softmax", "max_constraint")  # other heads follow from whether rows have one path
EARLIER_NETWORK = "as in the earlier model"
OF_THE_LAYERS = ("dropout", "input_dropout", "input_noise")
ENOUGH_LABELS = 100  # of a large hierarchy, whose validation rows never show most
JUDGING_SHARE = 0.2  # of an update's new rows, which calibrate it
FEWEST_JUDGES = 60
MOST_JUDGES = 2_000
MOST_ROWS = 0.98  # the share of the earlier model's rows from which they count as all, so that a few may be mended


class WarmStart:
    """What a new network takes over from an earlier one.

    Attributes:
        rows: Those that it is to learn.
        old_label: For each new label, the earlier model's column, or -1.
    """

    def __init__(self, model: HierarchicalClassifier, rows: Source) -> None:
        if model.schema and model.schema.kind == "scores":
            raise InputError("a model of another classifier's scores learns nothing to go on from; leave init_from out")
        if isinstance(rows, TrainingRows):
            _check_same_input(model, rows)
            rows = _without_guesses_about_its_rows(rows, model.provenance)

        self.model = model
        self.rows = rows
        self.old_label = match_labels(model.hierarchy, rows.hierarchy, rows.label_map)
        self.backbone = _as_multi_view(model.backbone)

        has_encoder = self.backbone.encoder is not None
        self.parts = CombinedPreprocessor()
        if model.preprocessor and (has_encoder or isinstance(rows, TrainingRows)):
            self.parts = CombinedPreprocessor.of(model.preprocessor, has_encoder)

    @cached_property
    def is_seen(self) -> np.ndarray:
        """Which of the rows the earlier model learned from. A loader's rows cannot be told."""
        if not isinstance(self.rows, TrainingRows):
            return np.zeros(self.rows.count, bool)
        seen = self.model.provenance
        return come_again(digests_of(self.rows.train, seen.salt), seen.learned)

    @cached_property
    def has_all_rows(self) -> bool:
        """Only then may anything that it learned be thrown away."""
        learned = self.model.provenance.learned
        earlier_counts = self._earlier_counts
        counts = np.bincount(self.rows.target.indices, minlength=len(earlier_counts))
        if not isinstance(self.rows, TrainingRows):  # a split that is drawn anew moves each count a little
            is_enough = counts >= earlier_counts - 3 * np.sqrt(earlier_counts)
            return bool(is_enough.all() and counts.sum() >= 0.9 * earlier_counts.sum()) or not self.rows.count
        if not len(learned) and self.model.training_rows:  # it knows no single row again
            return bool(self.why_it_needs_its_rows) and bool((counts >= earlier_counts).all())

        has_most = self.is_seen.sum() >= MOST_ROWS * max(len(learned), self.model.training_rows)
        return bool(has_most and (2 * counts >= earlier_counts).all())

    @property
    def why_it_needs_its_rows(self) -> str | None:
        is_blank = self.model.rehearsal is None and self.model.training_rows
        return "keeps nothing to rehearse its rows by" if is_blank else None

    def require_rows_if_needed(self) -> None:
        if self.why_it_needs_its_rows and not self.has_all_rows:
            raise InputError(
                f"the earlier model {self.why_it_needs_its_rows}, so an update needs its "
                f"{self.model.training_rows:,} rows too: give --data.train '[earlier.csv, new.csv]'"
            )

    def can_be_judged_by(self, target: scipy.sparse.csr_array) -> bool:
        """Rows that lack most earlier labels, as those of a few new labels do, cannot calibrate it."""
        earlier_counts = self._earlier_counts * self.rows.hierarchy.leaves.numpy()
        shown = np.unique(target.indices)
        return bool(2 * earlier_counts[shown].sum() >= earlier_counts.sum() or len(shown) >= ENOUGH_LABELS)

    def rows_to_judge_by(self, rows: TrainingRows) -> np.ndarray:
        """Some whole groups that the earlier model never saw, if there are enough. A review sheet's rows were
        picked for being wrong or doubtful, and would make it too timid."""
        is_new = ~np.isin(rows.groups, rows.groups[self.is_seen])
        if rows.train.review is not None or is_new.sum() * JUDGING_SHARE < FEWEST_JUDGES:
            return np.zeros(0, int)

        has_one_row = np.bincount(rows.target.indices, minlength=len(rows.hierarchy)) + self._earlier_counts == 1
        is_needed = None if self.model.relearns_held_out_rows else rows.target @ has_one_row
        positions = hold_out(rows.groups, rows.seed, is_needed)
        held = np.flatnonzero(is_new & (positions < min(JUDGING_SHARE, MOST_JUDGES / is_new.sum())))
        return held if len(held) >= FEWEST_JUDGES / 2 and self.can_be_judged_by(rows.target[held]) else held[:0]

    def without(self, held: np.ndarray) -> Self:
        """For the same rows, less some that it never saw."""
        other = copy.copy(self)
        other.rows = cast(TrainingRows, self.rows).holding_out(held)
        vars(other).update(is_seen=np.delete(self.is_seen, held), has_all_rows=self.has_all_rows)
        return other

    @property
    def _earlier_counts(self) -> np.ndarray:
        return self.model.label_counts[0].numpy()[self.old_label] * (self.old_label >= 0)

    def provenance(self, rows: TrainingRows) -> Provenance:
        seen = self.model.provenance
        return replace(seen, seed=rows.seed, salt=seen.salt if len(seen.learned) + len(seen.calibrated) else rows.salt)

    def with_paths_as_before(self, recipe: Recipe) -> Recipe:
        """A few rows cannot show that none has two paths."""
        return recipe if self.has_all_rows or self.model.exclusive else recipe.filled(exclusive=False)

    def continued(self, recipe: Recipe) -> Recipe:
        """The recipe with the earlier model's architecture. Its layers take the recipe's dropout and noise."""
        self.require_rows_if_needed()
        head = recipe.head or next((name for name in BASELINES if type(self.model.head) is HEADS[name]), None)
        recipe = replace(self.with_paths_as_before(recipe), head=head, encoder=None, members=self.model.head.members)

        network = self.backbone.network
        if not isinstance(network, MLP | SparseMLP | Linear | None):
            return replace(recipe, backbone=network, width=self.model.width)

        config = getattr(network, "config", {})
        recipe = recipe.filled(**{name: config.get(name) for name in OF_THE_LAYERS})
        config |= {name: getattr(recipe, name) for name in OF_THE_LAYERS if name in config}
        return replace(
            recipe,
            backbone="linear" if isinstance(network, Linear) or config.get("linear") else EARLIER_NETWORK,
            hidden=config.get("hidden"),
            freeze=bool(self.backbone.config["is_frozen"]),
        )

    def inputs(self, rows: TrainingRows, choice: BackboneChoice) -> Fitted:
        """Its preprocessor and encoder."""
        return Fitted(self.parts.simplified(), self.backbone.encoder)

    def label_costs(self) -> LabelCosts:
        old = self.model.hierarchy
        costs, miss_costs = (
            {name: cost for old_name, cost in given.items() for name in self._new_names(old_name)}
            for given in (old.own_costs, self.model.label_miss_costs)
        )
        pairs = [(map(self._new_names, pair), cost) for pair, cost in old.confusion_costs.items()]
        confusions: Any = {pair: cost for names, cost in pairs for pair in itertools.product(*names)}
        return LabelCosts(costs, miss_costs, confusions)

    def row_terminals(self) -> list[str]:
        """Those of the earlier rows, unless they are all here."""
        earlier = () if self.has_all_rows else self.model.hierarchy.row_terminals
        return [name for old_name in earlier for name in (self._new_names(old_name) if old_name else [""])]

    def _new_names(self, old_name: str) -> list[str]:
        labels = np.flatnonzero(self.old_label == self.model.hierarchy.index(old_name))
        return [self.rows.hierarchy.names[label] for label in labels]

    def copy_scales(self, backbone: MultiView) -> None:
        for name in ("mean", "std", "table_scale"):
            getattr(backbone, name).copy_(getattr(self.backbone, name))

    def copy_calibration(self, model: HierarchicalClassifier) -> None:
        """It may have learned from any row that could be held out now. New labels get the median."""
        model.miss_costs = self.model.miss_costs | model.miss_costs
        model.blind_share = self.model.blind_share
        if type(self.model.head) is type(model.head) and isinstance(model.head, LinearHead):
            for old, new in [(self.model.slope, model.slope), (self.model.shift, model.shift)]:
                new.copy_(old[self.old_label].where(torch.from_numpy(self.old_label >= 0), old.median()))

    def label_counts(self, hierarchy: Hierarchy) -> LabelCounts:
        """Of the earlier rows and the new ones together."""
        rows = self.rows
        if self.has_all_rows:
            return count_labels(rows.target, hierarchy, rows.unknown_below)

        new = count_labels(rows.target[~self.is_seen], hierarchy, rows.unknown_below)
        # A label that is new, or has other children, has at least the rows of each child.
        positives = graph_of(hierarchy, torch.device("cpu")).max_below(torch.from_numpy(self._earlier_counts))

        parents = torch.tensor(hierarchy.structure.chain_parent).long()
        eligible = torch.where(parents >= 0, positives[parents], self.model.training_rows)
        return LabelCounts(new.positives + positives, new.eligible + eligible, new.known + self.model.training_rows)


def match_labels(old: Hierarchy, new: Hierarchy, label_map: Sequence[tuple[str, str]]) -> np.ndarray:
    """For each new label its old column, or -1. The paths below a renamed path follow it. Reports the changes."""
    with at("the label map's old labels"):
        sources = [old.index(label) for label, _ in label_map]
    with at("the label map's new labels"):
        destinations = [new.index(label) for _, label in label_map]

    renamed = {old.names[source]: new.names[destination] for source, destination in zip(sources, destinations)}
    column_of = {name: column for column, name in enumerate(new.names)}
    pairs = list(zip(sources, destinations))
    for source, name in enumerate(old.names):
        destination = column_of.get(renamed_path(name, renamed), column_of.get(name))
        if name not in renamed and destination is not None:
            pairs.append((source, destination))

    old_label = np.full(len(new), -1)
    for source, destination in pairs:  # of merged labels, one that keeps its name comes last
        old_label[destination] = source

    matched = {source for source, _ in pairs}
    dropped = [title for source, title in enumerate(old.titles) if source not in matched]
    added = [new.titles[label] for label in np.flatnonzero(old_label < 0)]
    if not pairs:
        raise InputError("the earlier model has none of these labels; give a label map with columns old and new")

    log.info("From the earlier model: %s labels kept.", f"{len(new) - len(added):,}")
    moved = [f"{old.titles[source]} -> {new.titles[label]}" for source, label in zip(sources, destinations)]
    for what, labels in [("Renamed", moved), ("Added", added), ("Dropped", dropped)]:
        if labels:
            log.info("%s %s: %s", what, f"{len(labels):,}", some(labels, most=20))
    return old_label


def _check_same_input(model: HierarchicalClassifier, rows: TrainingRows) -> None:
    if model.schema is None or model.preprocessor is None or not getattr(model.preprocessor, "function", True):
        raise InputError(
            "the earlier model takes tensors and reads no files; go on from it with a DataLoader or a DataModule"
        )
    if model.schema.kind != rows.train.schema.kind:
        raise InputError(f"the earlier model takes {model.schema.kind} data, and this is {rows.train.schema.kind} data")
    if not len(rows.train):
        raise InputError("going on from an earlier model takes rows: give --data.train FILE")


def _without_guesses_about_its_rows(rows: TrainingRows, seen: Provenance) -> TrainingRows:
    """An accepted guess must not replace the label that the earlier model learned."""
    if rows.train.review is None:
        return rows

    is_guess = (rows.train.review == Review.ACCEPTED) & is_among(digests_of(rows.train, seen.salt), seen.learned)
    if is_guess.all():
        raise InputError("the earlier model has learned all these rows, and none of them was changed or checked")
    return rows.take(np.flatnonzero(~is_guess))


def has_network(model: HierarchicalClassifier) -> bool:
    """Otherwise it is a model of scorers, or one of their forerunners in an early format."""
    backbone = _as_multi_view(model.backbone)
    return getattr(backbone, "network", None) is not None or not backbone.config["is_frozen"]


def _as_multi_view(backbone: Any) -> Any:
    if isinstance(backbone, MultiView):
        return backbone
    if isinstance(backbone, TextEncoder | ImageEncoder):
        return Composite(backbone, is_frozen=False)
    return Composite(network=None if getattr(backbone, "is_solved", False) else backbone)
