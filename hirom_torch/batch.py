"""One named batch of labelled rows, and how other forms of a batch become one."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import torch
from torch import Tensor
from torch.utils.data._utils.collate import default_collate, default_collate_fn_map

from ._util.devices import map_tensors
from .errors import InputError, some
from .hierarchy import Hierarchy
from .hierarchy.counts import check_sparse_closed
from .targets import IGNORED, as_dense, check_known, check_weights, one_per_row, read_truth, sparse_rows

ENTRIES_OF_POSITIONS = 1 << 21  # in one batch of a map's positions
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
            Or indices of shape (rows,), where -100 is ignored. In a map or a sequence, each position is a row.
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
    For the positions of maps or sequences, `row` says which in the batch each belongs to.
    """

    features: Any
    row: Tensor | None = None
    group: Tensor | None = None


def as_sparse_batch(batch: Any, hierarchy: Hierarchy) -> Batch:
    """A checked `Batch` whose target is a CSR array. A sparse one is never made dense.

    The target has a row for each position that is not ignored. To have inputs that match, use `sparse_batches`.
    """
    return _by_position(named_batch(batch), hierarchy, None)[0]


def sparse_batches(batches: Iterable[Any], hierarchy: Hierarchy, features_of: Callable[[Any], Any]) -> Iterator[Batch]:
    """`as_sparse_batch` for each. The positions of a map or a sequence become `Precomputed` rows.

    Args:
        features_of: From a batch's inputs to what reaches the head.
    """
    gives_rows = False
    for batch in map(named_batch, batches):
        if _is_one_a_row(batch.target, gives_rows):
            yield as_sparse_batch(batch, hierarchy)
            continue

        features = features_of(batch.inputs)
        rows = features.shape[:-1] if isinstance(features, Tensor) else features.values.shape[:1]
        gives_rows = len(rows) == 1
        flat, positions = _by_position(batch, hierarchy, rows)
        if gives_rows and len(positions) == rows[0]:
            yield flat
            continue

        for part in torch.arange(len(positions)).split(max(1, ENTRIES_OF_POSITIONS // len(hierarchy))):
            if len(part):
                places = torch.unravel_index(positions[part], rows)
                inputs = Precomputed(_at(places, features), row=places[0])
                yield Batch(inputs, flat.target[part.numpy()], *_at(part, flat[2:]))


def _is_one_a_row(target: Any, gives_rows: bool) -> bool:
    """Whole numbers in two dimensions may be label sets, or the indices of tokens: only the model's output tells."""
    if scipy.sparse.issparse(target) or getattr(target, "is_sparse", False):
        return True

    target = as_dense(target)
    if target.dtype == torch.bool or target.is_floating_point():
        return target.ndim <= 2
    return IGNORED not in target.long() if target.ndim == 1 else target.ndim == 2 and gives_rows


def _by_position(batch: Batch, hierarchy: Hierarchy, rows: Sequence[int] | None) -> tuple[Batch, Tensor]:
    """With one row for each position that counts, and the numbers of those positions."""
    target = batch.target
    if isinstance(target, Tensor) and target.is_sparse and target.ndim == 2:
        entries = target.cpu().coalesce()
        target = scipy.sparse.coo_array((entries.values().numpy(), tuple(entries.indices().numpy())), target.shape)

    if scipy.sparse.issparse(target) and target.dtype == bool and target.shape[1:] == (len(hierarchy),):
        shape, positions = target.shape[:1], torch.arange(target.shape[0])
        target = scipy.sparse.csr_array(target)
    else:
        truth = read_truth(as_dense(target).cpu(), len(hierarchy), rows)
        shape = truth.rows
        if not shape:
            raise InputError(f"a batch's target must have shape (rows, labels); found {tuple(truth.target.shape)}")

        positions = torch.arange(shape.numel()) if truth.weights is None else truth.weights.flatten().nonzero()[:, 0]
        if truth.has_indices:
            labels, numbers = np.unique(truth.target.flatten()[positions], return_inverse=True)
            target = hierarchy.close(labels[:, None].tolist())[numbers]
        else:
            target = sparse_rows(truth.target)

    check_sparse_closed(target, hierarchy)
    like_target = torch.empty(()).expand(*shape, len(hierarchy))
    extras = (
        None if batch.weights is None else check_weights(batch.weights, like_target),
        None if batch.fold is None else one_per_row(batch.fold, "fold", like_target),
        None if batch.known is None else check_known(batch.known, like_target),
    )
    extras = map_tensors(lambda values: values.flatten(0, len(shape) - 1)[positions], extras)
    return Batch(batch.inputs, target, *extras), positions


def _at(positions: Any, tensors: Any) -> Any:
    return map_tensors(lambda values: values[positions], tensors)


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


def named_batch(batch: Any) -> Batch:
    """From any form that `Batch` lists. Its parts are not checked."""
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


def as_evidence(weights: Tensor) -> Tensor:
    """The weights of held-out rows, scaled to add up to the number of equal rows that would say as much (Kish, 1965).

    No single row may outweigh all the others, since it is right or wrong by chance (Ionides, 2008).
    """
    weights = weights.clamp(max=weights.mean() * len(weights) ** 0.5)
    return weights * weights.sum() / weights.square().sum().clamp(min=torch.finfo(weights.dtype).tiny)


def evidence_of(batches: Sequence[Batch]) -> Sequence[Tensor]:
    """`as_evidence` over all the batches, for each of them."""
    weights = list(map(weights_of, batches))
    return as_evidence(torch.cat(weights)).split(list(map(len, weights)))


def weights_of(batch: Batch) -> Tensor:
    return torch.ones(batch.target.shape[0]) if batch.weights is None else batch.weights.cpu()


def unknown_cells(batch: Batch) -> scipy.sparse.csr_array:
    return scipy.sparse.csr_array(batch.target.shape, dtype=bool) if batch.known is None else sparse_rows(~batch.known)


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
    with warnings.catch_warnings(action="ignore"):  # torch 2.11 asks for the very choice that is made here
        return torch.sparse_coo_tensor(indices, ones, target.shape, check_invariants=False)
