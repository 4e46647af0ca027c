"""The backbone of a model on fixed features: its scorers, side by side."""

from collections.abc import Iterable
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from .._util.devices import full_precision, map_tensors, to_device
from .._util.fixed import Fixed
from .._util.jit import kernel
from ..backbones import MultiView, Views
from ..errors import InputError
from ..familiarity import Familiarity
from ..hierarchy import Hierarchy, Structure
from .base import Features, Scorer
from .nodes import Nodes, Scores
from .table import SCORERS

ROWS_SCALE = 4.0  # brings the logarithm of a node's rows to the size of a score


class Scorers(MultiView, Fixed):
    """Returns `Scores`. The scorers stay on the host, where their kernels are, and only the encoder moves.

    Args:
        candidates: With many labels, how many terminals each scorer proposes for a row. None scores every label.
        table_views: How many versions of the table precede the plain one, for the members of a network.
        options: Those of `MultiView`.

    Attributes:
        row_counts: The training rows of each node.
        commonest: The terminal with the most, which is a candidate in every row.
    """

    members = 3  # of the head
    scorers: Any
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
        self.out_features = len(self.nodes)
        self.use({}, np.zeros(len(self.nodes), np.int64))

    @classmethod
    def of_saved(cls, hierarchy: Hierarchy, configs: dict[str, dict[str, Any]], **options: Any) -> Self:
        """With these scorers, whose weights have yet to be loaded."""
        backbone = cls(hierarchy, **options)
        for name, config in configs.items():
            if name not in SCORERS:
                raise InputError(f"it has your own scorer {name!r}: add that to hirom_torch.scorers.SCORERS")
            backbone.scorers[name] = SCORERS[name](backbone.nodes, **config)
        return backbone

    @property
    def sources(self) -> int:
        return sum(len(scorer.priors) for scorer in self.scorers.values())

    @property
    def familiar_sources(self) -> list[int]:
        """The indices of the scores that fall for a row unlike any in training."""
        owned = [(scorer, source) for scorer in self.scorers.values() for source in range(len(scorer.priors))]
        return [index for index, (scorer, source) in enumerate(owned) if source == scorer.familiar_source]

    @property
    def blank_familiarity(self) -> Familiarity:
        return Familiarity(self.familiar_sources, is_angular=self.encoder is not None, ranges={})

    @property
    def scores_every_label(self) -> bool:
        return not all(scorer.gives_entries for scorer in self.scorers.values())

    def use(self, scorers: dict[str, Scorer], row_counts: np.ndarray) -> None:
        self.scorers = nn.ModuleDict(scorers)
        self.keep(row_counts=row_counts)
        self.keep(commonest=((self.row_counts + 1) * self.nodes.is_terminal[:-1]).argmax())

    def _apply(self, *args: Any, **options: Any) -> Self:
        if self.encoder is not None:
            self.encoder._apply(*args, **options)
        return self

    def embedded(self, x: Any) -> Tensor:
        return _on_host(super().embedded(to_device(x, next(self.encoder.parameters()).device)))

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
        return Features(views.bags, dense, standardized, embedding, table, views.words, views.embedding)

    def forward(self, x: Any) -> Scores:
        """Of all nodes, in tensor operations. Those that are no candidates are masked."""
        features = self.features(self.views(map_tensors(_on_host, x)))
        with full_precision(features.dense.device):
            scores = [scorer(features) for scorer in self.scorers.values()]

        is_candidate = self._are_candidates(scores) if self.config["candidates"] else None
        return self._of_all_nodes(scores, features)._replace(is_candidate=is_candidate)

    def score_candidates(self, x: Any) -> Scores:
        """The same for the candidates alone."""
        return self.of_candidates(self.features(self.views(x)))

    def likeliest(self, x: Any, k: int) -> tuple[Tensor, Tensor]:
        """By the first scorer alone, also beyond the candidates. Inner labels at which no row ended come last."""
        first = next(iter(self.scorers.values()))
        return first.likeliest(self.features(self.views(x)), k, self.nodes.can_end)

    def of_candidates(self, features: Features) -> Scores:
        if not self.config["candidates"]:
            return self._of_all_nodes([scorer(features) for scorer in self.scorers.values()], features)

        count = len(self.nodes)
        scorers = self.scorers.values()
        scores = [scorer.entries(features) if scorer.gives_entries else scorer(features) for scorer in scorers]
        entries = [self._best_terminals(own).nonzero().T if isinstance(own, Tensor) else own for own in scores]
        nodes = self._with_ancestors(len(features.dense), [(own[0].numpy(), own[1].numpy()) for own in entries])

        indices = nodes.clamp(max=count - 1)
        values = [*_at_indices(scores, nodes, indices, count), _as_score(self.row_counts[indices])[:, None]]
        return Scores(torch.cat(values, dim=1), nodes, nodes < count, features.standardized)

    def _of_all_nodes(self, scores: list[Tensor], features: Features) -> Scores:
        rows = _as_score(self.row_counts).expand(features.dense.shape[0], 1, -1)
        return Scores(torch.cat([*scores, rows], dim=1).float(), points=features.standardized)

    def _are_candidates(self, scores: list[Tensor]) -> Tensor:
        proposed = torch.arange(len(self.nodes)) == self.commonest
        for scorer, own in zip(self.scorers.values(), scores):
            proposed = proposed | ((own != 0).any(1) if scorer.gives_entries else self._best_terminals(own))

        labels = len(self.nodes.hierarchy)
        by_label = proposed[:, :labels] | proposed.index_select(1, self.nodes.terminal)
        return torch.cat([self.nodes.graph.fill(by_label), proposed[:, labels:]], dim=1)

    def _best_terminals(self, scores: Tensor) -> Tensor:
        """Those that tie with the first to be left out are left out too, so that no order of labels decides."""
        totals = scores.sum(1) * self.nodes.is_terminal[:-1]
        best = totals.topk(min(self.config["candidates"] + 1, len(self.nodes)), sorted=False).values
        return totals > best.amin(1, keepdim=True).clamp(min=0)

    def _with_ancestors(self, rows: int, proposals: list[tuple[np.ndarray, np.ndarray]]) -> Tensor:
        """From rows and the nodes that are proposed for them to `Scores.nodes`."""
        count = len(self.nodes)
        keys = [np.arange(rows) * count + int(self.commonest), *(row * count + node for row, node in proposals)]
        row, node = np.divmod(np.sort(np.concatenate(keys)), count)

        closed = _closed_keys(row, node, self.nodes.label.numpy(), self.nodes.hierarchy.structure)
        row, node = np.divmod(np.sort(closed), count)
        indices = np.arange(len(row)) - row.searchsorted(np.arange(rows))[row]

        nodes = np.full((rows, indices.max(initial=0) + 1), count)
        nodes[row, indices] = node
        return torch.from_numpy(nodes)


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", torch.float32 if tensor.is_floating_point() else None)


def _as_score(row_counts: Tensor) -> Tensor:
    return (row_counts + 1.0).log() / ROWS_SCALE


def _at_indices(scores: list[Any], nodes: Tensor, indices: Tensor, count: int) -> Iterable[Tensor]:
    keys = (np.arange(len(nodes))[:, None] * (count + 1) + nodes.numpy()).ravel()
    for own in scores:
        if isinstance(own, Tensor):
            yield own.gather(2, indices[:, None].expand(-1, own.shape[1], -1))
            continue

        values = np.zeros((nodes.numel(), own.values.shape[1]), np.float32)
        values[keys.searchsorted(own.rows.numpy() * (count + 1) + own.nodes.numpy())] = own.values.numpy()
        yield torch.from_numpy(values.reshape(*nodes.shape, -1)).mT


@kernel
def _closed_keys(rows: np.ndarray, nodes: np.ndarray, label_of: np.ndarray, graph: Structure) -> np.ndarray:
    """Each proposed node and each of its ancestors once, as its row times the number of nodes plus its own number."""
    count = len(label_of) - 1
    has_row = np.zeros(count, np.int32)  # the last row, from 1, that has the node,
    has_lineage = np.zeros(count, np.int32)  # and that has all its ancestors too

    found = [0][:0]
    for proposal in range(len(rows)):
        row = rows[proposal]
        node = nodes[proposal]
        while node >= 0 and has_lineage[node] <= row:
            has_lineage[node] = row + 1
            label = label_of[node]
            for edge in range(graph.extra_start[label], graph.extra_start[label + 1] + 1):
                own = graph.extras[edge] if edge < graph.extra_start[label + 1] else node
                if has_row[own] <= row:
                    has_row[own] = row + 1
                    found.append(row * count + own)
            node = graph.main_parent[node] if node == label else label

    keys = np.empty(len(found), np.int64)
    for index in range(len(found)):
        keys[index] = found[index]
    return keys
