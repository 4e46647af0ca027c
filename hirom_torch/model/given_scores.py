"""A model whose input is another classifier's scores."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from ..backbones import Linear
from ..data.options import ReadOptions
from ..data.rows import Schema
from ..errors import InputError
from ..heads.given import GivenSigmoids, GivenSoftmax
from ..hierarchy import Hierarchy
from ..inputs.scores import SCORE_KINDS, ScoresPreprocessor, labels_of_columns
from .classifier import HierarchicalClassifier


def from_scores(
    hierarchy: Hierarchy,
    columns: Sequence[str] | Mapping[Any, str],
    kind: str = "softmax",
    *,
    exclusive: bool | None = None,
    miss_cost: float = 1.0,
) -> HierarchicalClassifier:
    """Turn any classifier's outputs into consistent answers of least expected cost.

    With labelled rows, `hr.calibrate` corrects its probabilities. It saves, serves and exports like any other model.

    Args:
        hierarchy: The labels.
        columns: The label of each of the classifier's outputs, in their order, such as its `classes_`. They may share
            a prefix, such as `p_`. Or a dictionary to each label from its column's name, or from its output's
            number, as a model's `id2label` is.
        kind: `softmax` for probabilities that add up to 1, `sigmoid` for a probability for each label, or `logits`.
        exclusive: For `logits`, whether they go under a softmax. Default: true.
        miss_cost: What `decode` uses unless told otherwise.

    Returns:
        A model that predicts from an array, a tensor, a DataFrame or a file of those scores.

    >>> flat = hr.from_scores(h, ["animal > dog", "animal > cat", "plant"])
    >>> flat.predict([[0.3, 0.3, 0.4], [0.8, 0.1, 0.1]])
    [['animal'], ['animal > dog']]
    """
    if kind not in SCORE_KINDS:
        raise InputError(f"the scores' kind must be {', '.join(SCORE_KINDS)}; found {kind!r}")
    if isinstance(columns, str) or not len(columns):
        raise InputError("columns must name the label of each score")

    if isinstance(columns, Mapping) and all(str(key).isdecimal() for key in columns):
        columns = {key: columns[key] for key in sorted(columns, key=int)}

    is_softmax = kind == "softmax" or (kind == "logits" and exclusive is not False)
    if not is_softmax and not hierarchy.conditioning:
        hierarchy = hierarchy.conditioned_on(hierarchy.close([]))

    names = list(map(str, columns))
    head = partial(GivenSoftmax if is_softmax else GivenSigmoids, labels=labels_of_columns(columns, hierarchy))
    preprocessor = ScoresPreprocessor(names, kind)

    model = HierarchicalClassifier(
        Linear(len(names)), hierarchy, preprocessor=preprocessor, head=head, miss_cost=miss_cost
    )
    model.schema = Schema("scores", dict.fromkeys(names, "number"), ReadOptions(score_kind=kind))
    model.rule = "hirom"
    return model.eval()
