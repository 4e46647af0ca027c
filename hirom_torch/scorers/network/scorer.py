"""An ensemble of small networks under masked sigmoids or a softmax, trained in a plain loop."""

import copy
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from ..._util.devices import to_device
from ..._util.progress import progress
from ...backbones import MLP, Linear, SparseMLP, members_of
from ...fitting import presets
from ...fitting.presets import dense_network, sparse_network
from ...fitting.rehearsing import refit_head, rehearsal_of, with_new_rows
from ...heads import SigmoidHead, SoftmaxHead
from ...heads.objective import parameter_groups, warm_up_and_decay
from ...hierarchy.counts import count_labels
from ...inputs.bags import commonest
from ...recipe import Recipe
from ..base import LOG_ODDS_RANGE, Changes, Features, Fold, Prior, Scorer, TrainingSet, as_score
from ..nodes import Nodes
from .sampled import SampledObjective

SAMPLED_ROWS = 3_000
TRIAL_STEPS = 250
SPARSE_FEATURES = 40_000
FEATURES_PER_ROW = 4

SAMPLED_LABELS = 1_500  # with more, a step computes only the logits that the loss looks at
SINGLE_PATH_SHARE = 0.9  # of the rows, from which a softmax learns faster than sigmoids


class Network(Scorer):
    """Each member leaves out other held-out rows, so one fit gives both their scores and the final ensemble."""

    priors = [Prior(LOG_ODDS_RANGE)]
    dense_layers: type[nn.Module] = MLP

    def __init__(self, nodes: Nodes, **config: Any) -> None:
        super().__init__(nodes, **config)
        if "layers" in config:
            self._use(
                (SparseMLP if config["is_sparse"] else self.dense_layers)(**config["layers"]), config["is_softmax"]
            )

    @classmethod
    def suits(cls, training: TrainingSet) -> bool:
        """On bags it takes longer than all other scorers together, and gains under a point."""
        recipe = training.recipe
        return training.bags is None or bool(recipe.network_options()) or "network" in (recipe.scorers or ())

    @classmethod
    def cross_fit(cls, training: TrainingSet, folds: Sequence[Fold]) -> list[Self]:
        recipe = _filled(training)
        left_out = [fold for fold in folds if len(fold.learn) < len(training)]
        steps = (recipe.epochs or 1) * len(training) / _batch_size(training)
        is_trial = training.is_trial and steps > 4 * TRIAL_STEPS and not training.recipe.network_options()
        if is_trial:
            recipe = replace(recipe, epochs=math.ceil(TRIAL_STEPS / steps * (recipe.epochs or 1)), members=1)
        if training.recipe.members is None:
            recipe = replace(recipe, members=max(recipe.members or 1, len(left_out)))
        if (recipe.members or 1) < len(left_out):
            return super().cross_fit(training, folds)

        # Where each member's share of the positions ends.
        reach = max((fold.held.positions.max() + 1e-9 for fold in left_out), default=0.0)
        scorer = cls(training.nodes, reach=float(reach))
        scorer._train_anew(training, recipe)
        scorer.learned_rows = len(training)
        scorer.is_trial = is_trial
        return [scorer] * len(folds)

    def fit(self, training: TrainingSet) -> None:
        self.config["reach"] = 0.0
        self._train_anew(training, _filled(training))

    def updated(self, training: TrainingSet, changes: Changes) -> Self:
        """Only its head learns."""
        scorer = type(self)(training.nodes, reach=0.0)
        scorer._use(copy.deepcopy(self.network), self.config["is_softmax"])
        if self.config["is_sparse"]:
            scorer.keep(
                slots=np.where(changes.features >= 0, self.slots.numpy()[changes.features], -1).astype(np.int32)
            )

        old_label = changes.nodes[: len(training.nodes.hierarchy)]
        counts = count_labels(_label_target(training), scorer.head.hierarchy, training.unknown_below)
        scorer.head.start(counts.positives, counts.eligible)

        with torch.no_grad():
            features = scorer.eval()._hidden(training.features())
        target = torch.from_numpy(_label_target(training).toarray())
        known = training.known_labels()

        refit_head(
            self.head,
            scorer.head,
            old_label,
            self.rehearsal.numpy(),
            features,
            target,
            known,
            torch.from_numpy(training.weights).float(),
        )
        scorer.keep(rehearsal=with_new_rows(self.rehearsal.numpy(), features))
        return scorer

    def forward(self, features: Features) -> Tensor:
        """The head is fitted on single members. A mean of their logits would expect fewer labels than each does."""
        hidden = self._hidden(features)
        if features.positions is not None and self.config["reach"]:
            outputs = self.head(hidden, self._member_without(features.positions))[None]
        else:
            outputs = self.head.member_outputs(hidden)

        marginals = self.head.graph.marginals(self.head.probs(outputs.flatten(0, 1)))
        marginals = marginals.unflatten(0, (outputs.shape[0], -1)).mean(0)

        stop_nodes = self.head.graph.specific(marginals).index_select(1, self.nodes.label[marginals.shape[1] : -1])
        return as_score(torch.cat([marginals, stop_nodes], dim=1))[:, None]

    def _member_without(self, positions: Any) -> Tensor:
        """For rows that every member learns from, the number of members."""
        members = self.network.members
        return (positions * members / max(self.config["reach"], 1e-12)).clamp(max=members).long()

    def _use(self, network: Any, is_softmax: bool) -> None:
        self.config |= {"layers": network.config, "is_sparse": isinstance(network, SparseMLP), "is_softmax": is_softmax}
        self.network = network
        self.head = (SoftmaxHead if is_softmax else SigmoidHead)(
            self.nodes.hierarchy, network.out_features, members_of(network)
        )

    def _hidden(self, features: Features) -> Tensor:
        if features.bags is None:
            return self.network(features.standardized)

        indices, starts, values = features.bags
        slots = self.slots[indices].long()
        return self.network((slots.clamp(min=0), starts, values * (slots >= 0)), features.dense)

    def _train_anew(self, training: TrainingSet, recipe: Recipe) -> None:
        has_one_path = np.diff(training.terminals.indptr) <= 1
        if training.marked_unknown is not None and not self.nodes.hierarchy.is_exclusive:
            has_one_path &= np.diff(training.marked_unknown.indptr) == 0

        is_softmax = has_one_path.mean() >= SINGLE_PATH_SHARE
        if training.bags is None:
            assert training.dense.standardized is not None
            self._use(dense_network(recipe, training.dense.standardized, _views(training)), bool(is_softmax))
        else:
            used = commonest(
                np.bincount(training.bags.indices, minlength=training.bags.shape[1]), _sparse_features(training)
            )
            slots = np.full(training.bags.shape[1], -1, np.int32)
            slots[used] = np.arange(len(used))
            self.keep(slots=slots)
            self._use(sparse_network(recipe, len(used), training.dense.dense.shape[1]), bool(is_softmax))

        counts = count_labels(_label_target(training), self.head.hierarchy, training.unknown_below)
        self.head.start(counts.positives, counts.eligible)
        self._train(training, recipe, counts.positives)

    @torch.enable_grad()
    def _train(self, training: TrainingSet, recipe: Any, positives: Tensor) -> None:
        head = self.head
        device = training.device
        target = _label_target(training)
        # A softmax already compares all labels on every row.
        marginal_weight = training.recipe.marginal_weight if self.config["is_softmax"] else recipe.marginal_weight
        objective = SampledObjective(head, positives, marginal_weight or 0.0, recipe.brier_weight or 0.0).to(device)
        self.train().to(device)

        weights = dict(self.named_parameters())
        by_label = None
        if isinstance(head, SigmoidHead) and head.out_features > SAMPLED_LABELS and device.type == "cpu":
            by_label = weights["head.weight"] = nn.Parameter(head.weight.data.mT.contiguous())

        eps = (recipe.embedding_eps or 1e-8) / head.members  # the loss is a mean over members
        groups = parameter_groups(weights.items(), recipe.lr, recipe.weight_decay, eps)
        optimizer = torch.optim.AdamW(groups, fused=device.type in ("cpu", "cuda") or None)

        batch_size = _batch_size(training)
        schedule = warm_up_and_decay(optimizer, recipe.epochs * math.ceil(len(training) / batch_size))
        folds = self._member_without(torch.from_numpy(training.positions))
        row_weights = torch.from_numpy(training.weights).float()

        for _ in progress("Training the network", range(recipe.epochs), unit=" epochs"):
            for rows in torch.randperm(len(training)).split(batch_size):
                picks = rows.numpy()
                labelled = torch.from_numpy(target[picks].toarray()), training.known_labels(picks)
                batch = training.features(picks), *labelled, row_weights[rows], folds[rows]
                features, own_target, known, own_weights, fold = to_device(batch, device)
                hidden = self._hidden(features)

                if by_label is None:
                    losses = objective(head, head.member_outputs(hidden), own_target, known)
                else:
                    losses = objective.sampled(head, hidden, by_label, own_target, known)

                optimizer.zero_grad()
                head.mean_loss(losses * own_weights, fold=fold).backward()
                optimizer.step()
                schedule.step()

        optimizer.zero_grad()
        if by_label is not None:
            head.weight.data.copy_(by_label.data.mT)
        self.eval().cpu()._keep_rehearsal(training)

    def _keep_rehearsal(self, training: TrainingSet) -> None:
        with torch.no_grad():
            sample = np.random.default_rng(0).permutation(len(training))[:SAMPLED_ROWS]
            self.keep(rehearsal=rehearsal_of(self._hidden(training.features(sample)), len(training)))


class FineTuned(Network):
    """The head under which Lightning has fine-tuned the model's encoder, on the rows that are not held out."""

    dense_layers = Linear

    @classmethod
    def suits(cls, training: TrainingSet) -> bool:
        return training.tuned_head is not None

    @classmethod
    def cross_fit(cls, training: TrainingSet, folds: Sequence[Fold]) -> list[Self]:
        return [cls.fitted(training)]

    def fit(self, training: TrainingSet) -> None:
        assert training.tuned_head is not None
        self.config["reach"] = 0.0
        self._use(Linear(training.tuned_head.width), training.tuned_head.is_exclusive)
        self.head.load_state_dict(training.tuned_head.state_dict())
        self._keep_rehearsal(training)

    def _hidden(self, features: Features) -> Tensor:
        return self.network(features.encoded)


def _label_target(training: TrainingSet) -> Any:
    return training.target[:, : len(training.nodes.hierarchy)]


def _views(training: TrainingSet) -> int:
    features = training.dense
    is_table_alone = features.embedding is None and features.table is not None and features.standardized is not None
    return features.standardized.shape[1] // features.table.shape[1] if is_table_alone else 1  # type: ignore[union-attr]


def _sparse_features(training: TrainingSet) -> int:
    assert training.bags is not None
    return min(training.bags.shape[1], SPARSE_FEATURES, max(1_000, FEATURES_PER_ROW * len(training)))


def _batch_size(training: TrainingSet) -> int:
    return training.batch_size or presets.batch_size_for(len(training), len(training.nodes.hierarchy))


def _filled(training: TrainingSet) -> Recipe:
    recipe = training.recipe
    if (most := training.most_epochs or 0) > 0:
        recipe = replace(recipe, epochs=min(most, recipe.epochs or most))

    labels = len(training.nodes.hierarchy)
    if training.bags is not None:
        return presets.for_sparse(recipe, len(training), _sparse_features(training), labels, _batch_size(training))

    features_of = training.dense
    plain: Any = features_of.table if features_of.embedding is None else features_of.standardized
    return presets.for_dense(recipe, plain.numpy(), _label_target(training), _batch_size(training))
