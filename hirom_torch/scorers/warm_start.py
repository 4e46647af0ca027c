"""Starting from an earlier model of scorers: they learn new rows, or are fitted afresh if all rows are there."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from ..errors import some
from ..fitting.warm_start import WarmStart
from ..inputs import BackboneChoice, Fitted, NgramPreprocessor, kind_of
from ..inputs.fit_rows import TrainingRows
from ..model import HierarchicalClassifier
from ..recipe import Recipe
from .base import Scorer


class ScorerWarmStart(WarmStart):
    """What new scorers take over.

    Attributes:
        old_feature: After `inputs`, for each new sparse feature the earlier one, or -1.
    """

    rows: TrainingRows

    def __init__(self, model: HierarchicalClassifier, rows: TrainingRows, recipe: Recipe) -> None:
        super().__init__(model, rows)
        self.asked_scorers = recipe.scorers or []
        self.scorers: dict[str, Scorer] = dict(getattr(self.backbone, "scorers", {}))  # format 2 has none
        self.old_feature = np.zeros(0, int)

    @property
    def is_large(self) -> bool:
        return "label_tree" in self.scorers

    @cached_property
    def continues_training(self) -> bool:
        """Whether its weights go on learning. Otherwise the rows are fitted afresh, with its columns and encoder."""
        self.require_rows_if_needed()

        # An encoder that was fine-tuned knows the earlier rows, so none of them could be held out from it.
        return "fine_tuned" in self.scorers or not self.has_all_rows

    @property
    def why_it_needs_its_rows(self) -> str | None:
        if len(self.model.provenance.learned) or not self.model.training_rows:
            return None
        if not self.scorers:
            return "is of an older format"

        schema = self.rows.train.schema
        unasked = set(self._scorers_with_rows) - set(self.asked_scorers)
        if unasked and not kind_of(schema).main_kind(schema).keeps_whole_rows:
            return f"holds a record of each row, which a new one does only if --model.scorers lists {some(unasked)}"
        return None

    @property
    def _scorers_with_rows(self) -> list[str]:
        return [name for name, scorer in self.scorers.items() if scorer.keeps_rows]

    def continued(self, recipe: Recipe) -> Recipe:
        recipe = self.with_paths_as_before(recipe)
        if self._scorers_with_rows and len(self.model.provenance.learned):  # they were asked for then
            recipe = recipe.filled(scorers=list(self.scorers))

        has_text_side = getattr(self.backbone.encoder, "has_text_side", False)  # which is loaded by its name
        backbone = recipe.backbone if has_text_side else None
        return replace(recipe, backbone=backbone, encoder=None, freeze=self.parts.bags is None)

    def inputs(self, rows: TrainingRows, choice: BackboneChoice) -> Fitted:
        """Scorers can take new n-grams, which new labels need."""
        parts = replace(self.parts, words=None)
        bags: Any = parts.bags
        self.old_feature = np.arange(bags.width if bags else 0)

        if isinstance(bags, NgramPreprocessor):
            texts = parts.split(rows.train.inputs).bags
            if self.continues_training:
                bags, self.old_feature = bags.extended(texts, choice.label_texts)
            else:
                is_sequence = bags.of_sequences or rows.train.schema.kind == "sequence"
                bags = (
                    NgramPreprocessor.fit_sequences(texts, choice.vocabulary)
                    if is_sequence
                    else NgramPreprocessor.fit(texts, choice.label_texts, choice.vocabulary)
                )

        return Fitted(replace(parts, bags=bags).simplified(), self.backbone.encoder)
