"""Single rows as a report shows them: their captions, their thumbnails, and their labels."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from ..data.images import thumbnails
from ..data.rows import Rows, excerpts, take
from ..evaluation.scoring import PredictedBatch, PredictedRows
from ..inputs import kind_of
from ..pages.page import Picture


def row_captions(scored: PredictedRows, rows: list[int]) -> str:
    source = scored.labelled.source
    texts = excerpts(take(source.inputs, np.array(rows))) if isinstance(source, Rows) else [""] * len(rows)
    if isinstance(source, Rows) and source.schema.kind == "image":
        texts = [Path(text).name for text in texts]
    ids = [scored.ids[row] for row in rows]
    return "\n".join(f"Row {own}" + f": {text}" * (text not in ("", Path(own).name)) for own, text in zip(ids, texts))


def pictures_of(scored: PredictedRows, caption: str, rows: Sequence[int] | np.ndarray) -> list[Picture]:
    """One picture, or none if these rows have no images."""
    source = scored.labelled.source
    if not isinstance(source, Rows) or not kind_of(source.schema).reads_images(source.schema):
        return []

    found = thumbnails(take(source.inputs, np.array(rows, int)))
    return [Picture(caption, found)] if found else []


def telling_rows(sample: list[PredictedBatch], decoding: dict[str, Any], miss_cost: float) -> list[int]:
    """The indices in the sample of a good, a typical and a bad row."""
    losses = []
    for batch in sample:
        pred = batch.decode(**decoding)
        mistakes = miss_cost * (batch.target & ~pred) + (pred & ~batch.target)
        losses.append((mistakes * batch.predictions.at_candidates(batch.predictions.hierarchy.costs)).sum(1))

    order = torch.cat(losses).argsort(stable=True)
    has_labels = torch.cat([batch.target.any(1) for batch in sample])
    if has_labels.any():
        order = order[has_labels[order]]
    return list(dict.fromkeys(int(order[int(share * len(order))]) for share in (0.1, 0.5, 0.95)))


def label_tables(scored: PredictedRows, rows: list[int], decoding: dict[str, Any]) -> dict[str, pd.DataFrame]:
    """By each row's id, its true and predicted labels."""
    tables = {}
    for batch in scored:
        for row in {*rows}.intersection(range(batch.rows.start, batch.rows.stop)):
            cells = (batch.predictions.labels, batch.marginals, batch.decode(**decoding), batch.target)
            labels, marginals, pred, truth = (own[row - batch.rows.start].numpy() for own in cells)
            shown = sorted(np.flatnonzero(pred | truth), key=labels.__getitem__)
            names = [scored.model.hierarchy.names[label] for label in labels[shown]]
            outcomes = ["hit" if pred[i] and truth[i] else "miss" if truth[i] else "false alarm" for i in shown]

            tables[row] = table = pd.DataFrame({"label": names, "marginal": marginals[shown], "outcome": outcomes})
            table.attrs["caption"] = row_captions(scored, [row])
    return {scored.ids[row]: tables[row] for row in rows}
