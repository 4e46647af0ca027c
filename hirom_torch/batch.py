"""One named batch of labelled rows, and how other forms of a batch become one."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import torch
from torch import Tensor
from torch.utils.data._utils.collate import default_collate, default_collate_fn_map

from ._util.checks import as_tensor, can_look_at, check_range, check_same_shape, check_sets, check_width
from .errors import InputError, some
from .functional import SOFT_ROUNDING
from .hierarchy import Hierarchy
from .hierarchy.counts import check_sparse_closed

INPUT_KEYS = ("inputs", "input", "x", "image", "images", "pixel_values", "features")
TARGET_KEYS = ("target", "targets", "labels", "label", "y")
WEIGHT_KEYS = ("weights", "weight", "sample_weight")


class Batch(NamedTuple):
    """Rows to train on or to score.

    A pair `(inputs, target)` serves as well, perhaps with the weights third. So does a dictionary with these names,
    which a `DataLoader` can collate from single rows. There the target may also be `labels` or `y`, the weights
    `sample_weight`, and the inputs `x`, `image` or the tensors that a tokenizer gives.

    Attributes:
        inputs: What the backbone takes.
        target: Closed label sets of shape (rows, labels), dense or sparse. In training, also means of them.
        weights: Each row's weight in the loss and in the scores, of shape (rows,).
        fold: For each row, the ensemble member that does not learn from it, and alone predicts it in validation.
        known: Of the target's shape. Cells where it is False teach nothing, and count in no score.

    >>> batch = hr.Batch(torch.randn(1, 8), target, weights=torch.tensor([2.0]))
    >>> hr.evaluate(hr.HierarchicalClassifier(hr.MLP(8), h), [batch])["rows"]
    1
    """

    inputs: Any
    target: Any
    weights: Tensor | None = None
    fold: Tensor | None = None
    known: Tensor | None = None


def _collate(rows: list[Batch], **_: Any) -> Batch:
    return Batch._make(None if part[0] is None else default_collate(list(part)) for part in zip(*rows))


default_collate_fn_map[Batch] = _collate  # the default refuses a field that is None


class Precomputed(NamedTuple):
    """A backbone's output. Given in place of the input, it skips the backbone.

    For held-out rows, `row` has their numbers, and `group` a number that rows share which were held out together.
    """

    features: Any
    row: Tensor | None = None
    group: Tensor | None = None


def as_batch(batch: Any, labels: int, can_be_soft: bool = False) -> Batch:
    """A checked `Batch` with a dense target."""
    batch = _named(batch)
    target = check_target(batch.target, labels, can_be_soft and batch.known is None)
    return _with_checked_extras(batch._replace(target=target), target)


def as_sparse_batch(batch: Any, hierarchy: Hierarchy) -> Batch:
    """A checked `Batch` whose target is a CSR array. A sparse one is never made dense."""
    batch = _named(batch)
    target = batch.target
    if isinstance(target, Tensor) and target.is_sparse and target.ndim == 2:
        entries = target.cpu().coalesce()
        target = scipy.sparse.coo_array((entries.values().numpy(), tuple(entries.indices().numpy())), target.shape)

    is_checked = scipy.sparse.issparse(target) and target.dtype == bool and target.shape[1:] == (len(hierarchy),)
    if not is_checked:
        target = check_target(target, len(hierarchy)).cpu().numpy()
    if target.ndim != 2:
        raise InputError(f"a batch's target must have shape (rows, labels); found {target.shape}")

    target = scipy.sparse.csr_array(target)
    check_sparse_closed(target, hierarchy)
    return _with_checked_extras(batch._replace(target=target), torch.empty(()).expand(target.shape))


def _with_checked_extras(batch: Batch, like_target: Tensor) -> Batch:
    _, _, weights, fold, known = batch
    return batch._replace(
        weights=None if weights is None else check_weights(weights, like_target),
        fold=None if fold is None else _one_per_row(fold, "fold", like_target),
        known=None if known is None else check_known(known, like_target),
    )


def inputs_of(batch: Any, labels: int) -> Any:
    """From a batch that may or may not have a target."""
    if isinstance(batch, Mapping):
        return _inputs_in(batch, _first_key(batch, TARGET_KEYS))
    if isinstance(batch, list | Batch):
        return batch[0]
    if type(batch) is not tuple:
        return batch

    # A tuple can also be one input of several tensors, such as token ids and their mask.
    first, second, *_ = (*batch, None)
    is_mask = isinstance(first, Tensor) and isinstance(second, Tensor) and first.dtype == second.dtype == torch.int64
    has_target = getattr(second, "shape", ())[1:] == (labels,) and not (is_mask and first.shape == second.shape)
    return first if has_target or second is None else batch


def _named(batch: Any) -> Batch:
    if isinstance(batch, tuple) and {"inputs", "target"} <= set(getattr(batch, "_fields", ())):
        batch = batch._asdict()  # type: ignore[attr-defined]

    if isinstance(batch, Mapping):
        target_key = _first_key(batch, TARGET_KEYS)
        if target_key is None or len(batch) < 2:
            raise InputError(f"a batch that is a dictionary needs 'inputs' and 'target'; found {some(batch)}")

        weights = batch.get(_first_key(batch, WEIGHT_KEYS))
        return Batch(_inputs_in(batch, target_key), batch[target_key], weights, batch.get("fold"), batch.get("known"))

    if not isinstance(batch, tuple | list) or len(batch) < 2:
        raise InputError(f"a batch must be (inputs, target) or an hr.Batch; found {type(batch).__name__}")

    # Texts, such as ids or paths, cannot be meant for the loss.
    inputs, target, *others = batch
    numbers: list[Any] = [item for item in others if isinstance(item, Tensor | np.ndarray)]
    if len(numbers) > 1 or not all(item.ndim == 1 and "float" in str(item.dtype) for item in numbers):
        raise InputError(
            "after (inputs, target) a batch may hold only each row's weight, as floats. Give a dictionary or an "
            "hr.Batch with weights, fold or known by name; a dictionary's other entries are passed over"
        )
    return Batch(inputs, target, *numbers)


def _inputs_in(batch: Mapping[str, Any], target_key: str | None) -> Any:
    """The entry that is named so; or all other tensors, as a tokenizer gives them."""
    if key := _first_key(batch, INPUT_KEYS):
        return batch[key]

    others = {name: value for name, value in batch.items() if name not in (target_key, *WEIGHT_KEYS, "fold", "known")}
    tensors = {name: value for name, value in others.items() if isinstance(value, Tensor)}
    return next(iter(tensors.values())) if len(tensors) == 1 else tensors


def _first_key(batch: Mapping[str, Any], keys: tuple[str, ...]) -> str | None:
    return next((key for key in keys if key in batch), None)


def check_target(target: Any, labels: int, can_be_soft: bool = False) -> Tensor:
    """Label sets are bool. A soft target is a weighted mean of them, and stays floats."""
    if scipy.sparse.issparse(target):
        target = target.toarray()
    elif isinstance(target, Tensor):
        target = target.to_dense()

    if isinstance(target, Tensor) and target.ndim == 1 and len(target) != labels and not target.is_floating_point():
        raise InputError(
            f"target must have shape (rows, {labels}), one column per label; found {tuple(target.shape)}. "
            "For class numbers, take the rows of hierarchy.encode(class_names) at those numbers"
        )

    target = check_width(target, "target", labels)
    if can_be_soft and target.is_floating_point() and not (can_look_at(target) and (target == target.bool()).all()):
        return check_range(target.float(), "target", 0, 1 + SOFT_ROUNDING, "lie in [0, 1]")
    return check_sets(target, "target", labels)


def check_known(known: Any, target: Tensor) -> Tensor:
    known = check_sets(known, "known", target.shape[-1])
    check_same_shape(target=target, known=known)
    return known.to(target.device)


def both_known(one: Tensor | None, other: Tensor | None) -> Tensor | None:
    """None stands for everywhere."""
    return other if one is None else one if other is None else one & other


def check_weights(weights: Any, target: Tensor) -> Tensor:
    weights = _one_per_row(weights, "weights", target).float()
    return check_range(weights, "weights", 0, torch.finfo(weights.dtype).max, "be finite and not negative")


def as_evidence(weights: Tensor) -> Tensor:
    """The weights of held-out rows, scaled to add up to the number of equal rows that would say as much (Kish, 1965).

    No single row may outweigh all the others, since it is right or wrong by chance (Ionides, 2008).
    """
    weights = weights.clamp(max=weights.mean() * len(weights) ** 0.5)
    return weights * weights.sum() / weights.square().sum().clamp(min=torch.finfo(weights.dtype).tiny)


def evidence_of(batches: Sequence[Batch]) -> Sequence[Tensor]:
    """`as_evidence` over all the batches, for each of them."""
    weights = [torch.ones(own.target.shape[0]) if own.weights is None else own.weights.cpu() for own in batches]
    return as_evidence(torch.cat(weights)).split(list(map(len, weights)))


def _one_per_row(values: Any, name: str, target: Tensor) -> Tensor:
    tensor = as_tensor(values, name)
    if tensor.shape != target.shape[:-1]:
        raise InputError(f"{name} must have shape {tuple(target.shape[:-1])}, one per row; found {tuple(tensor.shape)}")
    return tensor.to(target.device)


def labelled_batch(inputs: Any, rows: Any, target: Any, weights: np.ndarray | None, unknown: Any) -> Batch:
    """For some rows of a CSR target, of their weights, and of a CSR array of the cells that are not known."""
    return Batch(
        inputs,
        target[rows],
        None if weights is None else torch.from_numpy(weights[rows]).float(),
        known=None if unknown is None else torch.from_numpy(~unknown[rows].toarray()),
    )


def sparse_target(target: scipy.sparse.csr_array) -> Tensor:
    """The form in which targets travel: it costs memory for the true labels only."""
    indices = torch.from_numpy(np.stack(target.nonzero())).long()
    ones = torch.ones(indices.shape[1], dtype=torch.bool)
    return torch.sparse_coo_tensor(indices, ones, target.shape, check_invariants=False)
