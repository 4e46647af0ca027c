"""One named batch of labelled rows, and how other forms of a batch become one."""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from ._util.checks import as_tensor, check_range, check_sets
from .errors import InputError, InputWarning, some
from .hierarchy import Hierarchy
from .hierarchy.counts import check_sparse_closed

INPUT_KEYS = ("inputs", "input", "x", "image", "images", "pixel_values", "features")
TARGET_KEYS = ("target", "targets", "labels", "label", "y")


class Batch(NamedTuple):
    """Rows to train on or to score.

    A pair `(inputs, target)` serves as well, and so does a dictionary with these names, which a `DataLoader` can
    collate from single rows. There the target may also be `labels` or `y`, and the inputs `x`, `image` or the tensors
    that a tokenizer gives.

    Attributes:
        inputs: What the backbone takes.
        target: Closed label sets of shape (rows, labels), dense or sparse.
        weights: Each row's weight in the loss, of shape (rows,).
        fold: For each row, the ensemble member that does not learn from it, and alone predicts it in validation.

    >>> batch = hr.Batch(torch.randn(1, 8), target, weights=torch.tensor([2.0]))
    >>> hr.evaluate(hr.HierarchicalClassifier(hr.MLP(8), h), [batch])["rows"]
    1
    """

    inputs: Any
    target: Any
    weights: Tensor | None = None
    fold: Tensor | None = None


class Precomputed(NamedTuple):
    """A backbone's output. Given in place of the input, it skips the backbone.

    For held-out rows, `row` has their numbers, and `group` a number that near copies share.
    """

    features: Any
    row: Tensor | None = None
    group: Tensor | None = None


def as_batch(batch: Any, labels: int) -> Batch:
    """A checked `Batch` with a dense bool target."""
    inputs, target, weights, fold = _named(batch)
    target = check_target(target, labels)

    if weights is not None:
        weights = check_weights(weights, target)
    if fold is not None:
        fold = _one_per_row(fold, "fold", target)

    return Batch(inputs, target, weights, fold)


def as_sparse_batch(batch: Any, hierarchy: Hierarchy) -> Batch:
    """A checked `Batch` without its weights, whose target is a CSR array. A sparse one is never made dense."""
    inputs, target, _, fold = _named(batch)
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
    return Batch(
        inputs, target, fold=None if fold is None else _one_per_row(fold, "fold", torch.empty(target.shape[0], 0))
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
        return Batch(_inputs_in(batch, target_key), batch[target_key], batch.get("weights"), batch.get("fold"))

    if not isinstance(batch, tuple | list) or len(batch) < 2:
        raise InputError(f"a batch must be (inputs, target) or an hr.Batch; found {type(batch).__name__}")

    if len(batch) > 2:
        message = "a batch's items after (inputs, target) are ignored; give weights or a fold by name, in an hr.Batch"
        warnings.warn(message, InputWarning, stacklevel=1)
    return Batch(batch[0], batch[1])


def _inputs_in(batch: Mapping[str, Any], target_key: str | None) -> Any:
    """The entry that is named so; or all other tensors, as a tokenizer gives them."""
    if key := _first_key(batch, INPUT_KEYS):
        return batch[key]

    others = {name: value for name, value in batch.items() if name not in (target_key, "weights", "fold")}
    tensors = {name: value for name, value in others.items() if isinstance(value, Tensor)}
    return next(iter(tensors.values())) if len(tensors) == 1 else tensors


def _first_key(batch: Mapping[str, Any], keys: tuple[str, ...]) -> str | None:
    return next((key for key in keys if key in batch), None)


def check_target(target: Any, labels: int) -> Tensor:
    if scipy.sparse.issparse(target):
        target = target.toarray()
    elif isinstance(target, Tensor):
        target = target.to_dense()

    return check_sets(target, "target", labels)


def check_weights(weights: Any, target: Tensor) -> Tensor:
    weights = _one_per_row(weights, "weights", target).float()
    return check_range(weights, "weights", 0, torch.finfo(weights.dtype).max, "be finite and not negative")


def _one_per_row(values: Any, name: str, target: Tensor) -> Tensor:
    tensor = as_tensor(values, name)
    if tensor.shape != target.shape[:-1]:
        raise InputError(f"{name} must have shape {tuple(target.shape[:-1])}, one per row; found {tuple(tensor.shape)}")
    return tensor.to(target.device)


def sparse_target(target: scipy.sparse.csr_array) -> Tensor:
    """The form in which targets travel: it costs memory for the true labels only."""
    places = torch.from_numpy(np.stack(target.nonzero())).long()
    ones = torch.ones(places.shape[1], dtype=torch.bool)
    return torch.sparse_coo_tensor(places, ones, target.shape, check_invariants=False)
