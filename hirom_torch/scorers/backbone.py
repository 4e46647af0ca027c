"""The backbone of a model on fixed features: its scorers, side by side."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._util.devices import full_precision
from .._util.jit import kernel
from ..backbones import MultiView, Views
from ..hierarchy import Hierarchy
from ..hierarchy.passes import LabelGraph
from .base import Features, Scorer
from .nodes import Nodes, Scores

ROWS_SCALE = 4.0  # brings the logarithm of a node's rows to the size of a score


class Scorers(MultiView):
    """Returns `Scores`.

    Args:
        candidates: With many labels, how many endings each scorer proposes for a row. None scores every label.
        table_views: How many versions of the table precede the plain one, for the members of a network.
        options: Those of `MultiView`.

    Attributes:
        row_counts: The training rows of each node.
        commonest: The ending with the most, which is a candidate in every row.
    """

    members = 3  # of the head
    row_counts: Tensor
    commonest: Tensor

    def __init__(
        self,
        hierarchy: Hierarchy,
        encoder: Any = None,
        candidates: int | None = None,
        table_views: int = 0,
        has_words: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(encoder, **options)
        self.config |= {"candidates": candidates, "table_views": table_views, "has_words": has_words}
        self.nodes = Nodes(hierarchy)
        self.graph = LabelGraph(hierarchy) if candidates else None
        self.scorers: Any = nn.ModuleDict()
        self.out_features = len(self.nodes)

        self.register_buffer("row_counts", torch.zeros(len(self.nodes), dtype=torch.int64))
        self.register_buffer("commonest", self.nodes.is_ending.long().argmax())

    @property
    def sources(self) -> int:
        return sum(len(scorer.priors) for scorer in self.scorers.values())

    @property
    def familiar_sources(self) -> list[int]:
        """The places of the scores that fall for a row unlike any in training."""
        owned = [(scorer, source) for scorer in self.scorers.values() for source in range(len(scorer.priors))]
        return [place for place, (scorer, source) in enumerate(owned) if source == scorer.familiar_source]

    @property
    def scores_every_label(self) -> bool:
        return not all(scorer.lists_cells for scorer in self.scorers.values())

    def use(self, scorers: dict[str, Scorer], row_counts: np.ndarray) -> None:
        self.scorers = nn.ModuleDict(scorers)
        self.row_counts = torch.from_numpy(row_counts)
        self.commonest = ((self.row_counts + 1) * self.nodes.is_ending[:-1]).argmax()

    def features(self, views: Views) -> Features:
        dense = self.dense(views)
        if not self.dense_width:
            return Features(views.bags, dense, words=views.words)

        standardized = self.standardized(views)
        table = views.table
        if table is not None and self.config["table_views"]:
            plain_width = table.shape[1] // (self.config["table_views"] + 1)
            table = table[:, -plain_width:]
            standardized = standardized[:, :-plain_width]

        embedding = dense[:, : self.embedding_width] if self.embedding_width else None
        return Features(views.bags, dense, standardized, embedding, table, views.words)

    def forward(self, x: Any) -> Scores:
        return self.of_all_nodes(self.features(self.views(x)))

    def listed(self, x: Any) -> Scores:
        return self.of_candidates(self.features(self.views(x)))

    def likeliest(self, x: Any, k: int) -> tuple[Tensor, Tensor]:
        """By the first scorer alone, also beyond the candidates. Inner labels at which no row ended come last."""
        probabilities, labels = next(iter(self.scorers.values())).likeliest(self.features(self.views(x)), k)
        endings = self.nodes.ending[labels]
        return probabilities * ((endings == labels) | (self.row_counts[endings] > 0)), labels

    def of_all_nodes(self, features: Features) -> Scores:
        with full_precision(features.dense.device):
            scores = [scorer(features).float() for scorer in self.scorers.values()]

        rows = _as_score(self.row_counts).expand(features.dense.shape[0], 1, -1)
        values = torch.cat([*scores, rows], dim=1)
        if self.graph is None:
            return Scores(values, points=features.standardized)

        proposed = torch.arange(len(self.nodes), device=values.device) == self.commonest
        for scorer, own in zip(self.scorers.values(), scores):
            proposed = proposed | ((own != 0).any(1) if scorer.lists_cells else self._best_endings(own))

        labels = len(self.nodes.hierarchy)
        by_label = proposed[:, :labels] | proposed.index_select(1, self.nodes.ending)
        with_ancestors = self.graph.sum_below(by_label.float()) > 0
        return Scores(
            values, is_listed=torch.cat([with_ancestors, proposed[:, labels:]], dim=1), points=features.standardized
        )

    def of_candidates(self, features: Features) -> Scores:
        """The same for the listed nodes alone, on a CPU."""
        count = len(self.nodes)
        rows = len(features.dense)
        scores = [
            scorer.cells(features) if scorer.lists_cells else scorer(features) for scorer in self.scorers.values()
        ]
        cells = [self._best_endings(own).nonzero().T if isinstance(own, Tensor) else own for own in scores]

        proposed = [np.arange(rows) * count + int(self.commonest), *(_keys(own[0], own[1], count) for own in cells)]
        lineages = self.nodes.lineages
        nodes, above = _with_ancestors(
            np.sort(np.concatenate(proposed)), rows, lineages.indptr, lineages.indices, self.nodes.parent.numpy()
        )

        listed = torch.from_numpy(nodes)
        places = listed.clamp(max=count - 1)
        values = [*_in_places(scores, listed, places, count), _as_score(self.row_counts[places])[:, None]]
        return Scores(torch.cat(values, dim=1), listed, torch.from_numpy(above), listed < count, features.standardized)

    def _best_endings(self, scores: Tensor) -> Tensor:
        """Those that tie with the first to be left out are left out too, so that no order of labels decides."""
        totals = scores.sum(1) * self.nodes.is_ending[:-1]
        best = totals.topk(min(self.config["candidates"] + 1, len(self.nodes))).values
        return totals > best[:, -1:].clamp(min=0)


def _as_score(row_counts: Tensor) -> Tensor:
    return (row_counts + 1.0).log().float() / ROWS_SCALE


def _keys(rows: Tensor, nodes: Tensor, count: int) -> np.ndarray:
    return rows.numpy() * count + nodes.numpy()


def _in_places(scores: list[Any], listed: Tensor, places: Tensor, count: int) -> Iterable[Tensor]:
    listed_keys = _keys(torch.arange(len(listed))[:, None], listed, count + 1).ravel()
    for own in scores:
        if isinstance(own, Tensor):
            yield own.gather(2, places[:, None].expand(-1, own.shape[1], -1))
            continue

        values = np.zeros((listed.numel(), own.values.shape[1]), np.float32)
        values[listed_keys.searchsorted(_keys(own.rows, own.nodes, count + 1))] = own.values.numpy()
        yield torch.from_numpy(values.reshape(*listed.shape, -1)).mT


@kernel
def _with_ancestors(
    keys: np.ndarray, rows: int, starts: np.ndarray, lineages: np.ndarray, parent: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """From the sorted keys of the proposed cells to `Scores.nodes` and `Scores.above`."""
    count = len(starts) - 1
    bounds = np.searchsorted(keys, np.arange(rows + 1) * count)

    listed = []
    for row in range(rows):
        found = [-1][:0]
        for node in keys[bounds[row] : bounds[row + 1]] - row * count:
            for ancestor in lineages[starts[node] : starts[node + 1]]:
                found.append(ancestor)
        listed.append(np.unique(np.array(found)))

    width = max([len(own) for own in listed])
    nodes = np.full((rows, width), count)
    above = np.full((rows, width), width)
    for row, own in enumerate(listed):
        nodes[row, : len(own)] = own
        above[row, : len(own)] = np.where(parent[own] < count, np.searchsorted(own, parent[own]), width)

    return nodes, above
