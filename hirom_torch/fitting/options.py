"""The options of `fit` and `audit`, spelled out for editors and type checkers."""

from typing import Any, TypedDict

from torch import nn

from .._util.files import PathLike
from ..hierarchy import Hierarchy
from ..model import HierarchicalClassifier

Names = list[str] | str | None


class FitOptions(TypedDict, total=False):
    # As in read_training_rows.
    val: Any
    test: Names
    predict: Names
    stream: bool
    dataset: str | None
    hierarchy: Hierarchy | PathLike | None
    hierarchy_options: dict[str, Any] | None
    unknown_below: bool
    val_fraction: float
    batch_size: int | None
    workers: int | None
    empty_labels: str | None
    label_map: PathLike | dict[str, str] | None

    init_from: HierarchicalClassifier | PathLike | None

    # As in ReadOptions.
    label_column: Names
    level_columns: list[str] | None
    label_columns: Names
    text_columns: Names
    feature_columns: Names
    image_column: Names
    id_column: str | None
    group_column: str | None
    ignore_columns: Names
    categorical: Names
    label_separator: str
    path_separator: str
    label_names: Names
    lists_are_paths: bool
    literal_labels: bool | None
    unlisted_rows: str | None
    weight_column: str | None
    score_columns: Names
    score_kind: str
    first_feature: int | None
    format: str | None
    delimiter: str | None
    decimal: str | None
    quotes: bool
    encoding: str
    sheet: str | None
    skip_unreadable: bool

    # As in Recipe.
    backbone: str | nn.Module | None
    encoder: str | None
    scorers: list[str] | None
    pretrained: bool
    freeze: bool | None
    head: str | None
    exclusive: bool | None
    marginals: str
    hidden: list[int] | None
    members: int | None
    dropout: float | None
    input_dropout: float | None
    input_noise: float | None
    epochs: int | None
    patience: int
    lr: float | None
    backbone_lr: float | None
    weight_decay: float | None
    embedding_eps: float | None
    marginal_weight: float | None
    brier_weight: float | None
    calibrate: bool
    miss_cost: float | str
    image_size: int | None
    augment: bool
    max_tokens: int | None
    pooling: str | None
    prefix: str | None
    lora_rank: int | None
    tokenizer: str | None
    width: int | None
    label_costs: PathLike | None
