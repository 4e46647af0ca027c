"""Label a file of any size, in one process or shared among those that `torchrun` starts."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, islice, repeat
from typing import Any, Unpack

import numpy as np
import torch
import torch.distributed as dist

from .._util import limits
from .._util.batches import batched
from .._util.files import PathLike, refuse_overwriting
from .._util.progress import log, progress
from ..costs import PerLabel
from ..data.options import ReadOptions
from ..data.rows import Rows
from ..data.writers import SHEET_ROWS, DenseRows, KeptColumns, check_output, write_arrays, write_cafa, write_records
from ..decoding.predictions import Labels, Predictions
from ..decoding.rules import RuleOptions
from ..errors import InputError
from ..familiarity import HOW_TO_GET_IT, Drift
from ..inputs.base import report_cut
from ..inputs.reading.files import Paths, as_paths, read_chunks
from ..model import HierarchicalClassifier
from .answers import DOUBT, Answerer, Record, checked_min_familiarity
from .predictor import Predictor, adopt_schema

CAFA_LEAST_SCORE = 0.001
CAFA_MOST_TERMS = 1_500

Answered = tuple[Any, Any]
"""A batch's familiarity, and what is written for it."""

REVIEW_FIELDS: dict[str, Any] = {"checked": str, "predicted": list[str]}
REPEAT_PENALTY = 0.03  # of a margin, for each row above that the model hesitates about in the same way


def predict_file(
    model: HierarchicalClassifier,
    source: Paths,
    out: PathLike,
    options: ReadOptions | None = None,
    batch_size: int | None = None,
    *,
    top_k: int | None = None,
    keep_columns: bool = False,
    explain: bool = False,
    only: Labels = None,
    exclude: Labels = None,
    min_familiarity: float | None = None,
    cafa: bool = False,
    miss_cost: PerLabel | str | None = None,
    max_labels: int | None = None,
    rule: str | None = None,
    **further: Unpack[RuleOptions],
) -> int:
    """Write each row's id and its `hr.answer` to a file, a chunk at a time.

    If `torch.distributed` is initialised, the processes share the batches and the first one writes.

    Args:
        model: Any model. One that does not know its columns yet takes those of these files.
        source: Data files or image folders.
        out: A .csv, .tsv, .xlsx, .jsonl or .parquet file; or .npz, for every label's marginal.
        options: How to read the files. Default: as the training files were read.
        batch_size: Rows to predict at a time.
        top_k: As in `hr.answer`.
        keep_columns: Whether to copy the input's columns, and add `checked` and `predicted` for a review. A column
            whose name is taken gets the prefix `input_`. In an .xlsx file the rows most worth checking come first.
        explain: As in `hr.answer`.
        only: As in `hr.answer`.
        exclude: As in `hr.answer`.
        min_familiarity: As in `hr.answer`.
        cafa: Whether to write CAFA's three columns, protein, term and score, in place of answers.
        miss_cost: As in `model.decode`.
        max_labels: As in `model.decode`.
        rule: As in `model.decode`.
        further: Further options of `hr.decode`.

    Returns:
        The number of rows written.

    >>> _ = Path("new.csv").write_text("text\\ngreen tea")
    >>> hr.predict_file(model, "new.csv", "review.xlsx", top_k=2, keep_columns=True)
    1
    """
    is_dense = not cafa and check_output(out) == ".npz"
    refuse_overwriting(out, as_paths(source))
    if (is_dense or cafa) and (top_k or keep_columns or explain or only or exclude):
        raise InputError(
            "an .npz or CAFA file holds marginals alone, and no ranking; write another format for top_k, "
            "keep_columns, explain, only and exclude"
        )

    if model.schema is None:
        adopt_schema(model, next(read_chunks(source, options, labelled=False)))

    schema = model.schema
    assert schema is not None
    asked: dict[str, Any] = {"miss_cost": miss_cost, "rule": rule, "max_labels": max_labels, **further}
    least = checked_min_familiarity(model, min_familiarity)
    chunks = read_chunks(source, options, schema, labelled=False)

    predict: Callable[[Rows], Answered]
    write: Callable[[Iterator[Any]], None]
    if cafa:
        predictor = Predictor(model, 1.0, "hirom", batch_size=batch_size)
        predict = partial(_as_terms, predictor, least)
        write = partial(write_cafa, out)
    elif is_dense:
        _check_dense_output(model)
        predictor = Predictor(model, batch_size=batch_size, needs_all=True, **asked)
        predict = partial(_as_tensors, predictor, least)
        write = partial(write_arrays, out, hierarchy=model.hierarchy)
    else:
        is_sorted = keep_columns and check_output(out) == ".xlsx"
        answerer = Answerer(model, top_k, explain, only, exclude, least, is_sorted, batch_size=batch_size, **asked)
        predictor = answerer.predictor
        first = next(chunks)
        chunks = chain([first], chunks)

        own_fields = answerer.fields | (REVIEW_FIELDS if keep_columns else {})
        kept = KeptColumns(first, options or schema.options, own_fields) if keep_columns else None
        fields = {"id": str, **dict.fromkeys(kept.new_names.values() if kept else (), str), **own_fields}
        predict = partial(_as_records, answerer, kept)

        def write(batches: Iterator[Any]) -> None:
            records: Iterator[Record] = chain.from_iterable(batches)
            if is_sorted:
                records = most_doubtful_first(records)
            elif first.is_numbered:
                records = _with_blank_rows(records, fields)
            write_records(out, records, fields, schema.options.label_separator)

    batches = (chunk.take(rows) for chunk in chunks for rows in predictor.slices(chunk.inputs))
    return _predict_and_write(model, batches, predict, write)


def _predict_and_write(
    model: HierarchicalClassifier,
    batches: Iterator[Rows],
    predict: Callable[[Rows], Answered],
    write: Callable[[Iterator[Any]], None],
) -> int:
    is_first = not dist.is_initialized() or dist.get_rank() == 0
    familiarity = model.familiarity
    total = Drift()

    def counted(rows: Rows) -> tuple[Drift, Any]:
        values, result = predict(rows)
        drift = Drift.of(familiarity, np.asarray(values), rows.inputs) if familiarity else Drift(len(rows))
        return drift._replace(cut=model.preprocessor.count_cut(rows.inputs) if model.preprocessor else 0), result

    def results() -> Iterator[Any]:
        nonlocal total
        with progress("Predicting", unit=" rows", disable=not is_first) as bar:
            for drift, result in _shared_out(counted, batches):
                total = total.plus(drift)
                bar.update(drift.rows)
                yield result

    if is_first:
        write(results())
    else:
        list(results())

    report_cut(total.cut, total.rows)
    if familiarity:
        total.warn(familiarity)
    elif model.training_rows:
        log.info("This model gives no familiarity. %s", HOW_TO_GET_IT)
    return total.rows


def _as_records(answerer: Answerer, kept: KeptColumns | None, rows: Rows) -> Answered:
    copied = kept.of(rows) if kept else repeat({})
    answers = answerer(rows.inputs)
    answers = list(map(for_review, answers)) if kept else answers

    records = [{"id": row_id, **cells, **record} for row_id, cells, record in zip(rows.ids, copied, answers)]
    return [record.get("familiarity") for record in answers], records


def _with_blank_rows(records: Iterator[Record], fields: dict[str, Any]) -> Iterator[Record]:
    """Rows without ids go by their place, so a blank row of the input gets a blank answer."""
    blank: Record = {name: [] if kind in (list[str], list[float]) else None for name, kind in fields.items()}
    last = 0
    for record in records:
        yield from (blank | {"id": str(number)} for number in range(last + 1, int(record["id"])))
        yield record
        last = int(record["id"])


def _as_tensors(predictor: Predictor, least: float, rows: Rows) -> Answered:
    [predictions] = predictor.in_batches(rows.inputs, with_familiarity=True)
    pred = predictions.decode(**predictor.decoding) & _is_familiar(predictions, least)
    return predictions.familiarity, DenseRows(rows.ids, predictions.marginals, pred, predictions.familiarity)


def _is_familiar(predictions: Predictions, least: float) -> torch.Tensor:
    familiarity = predictions.familiarity
    return torch.tensor(True) if familiarity is None else torch.from_numpy(familiarity >= least)[:, None]


def _as_terms(predictor: Predictor, least: float, rows: Rows) -> Answered:
    [predictions] = predictor.in_batches(rows.inputs, with_familiarity=True)
    is_written = (predictions.marginals >= CAFA_LEAST_SCORE) & _is_familiar(predictions, least)
    names = predictor.model.hierarchy.names

    # Parents come first among equals, so the terms that are kept are a closed set.
    return predictions.familiarity, [
        (row_id, names[label], marginal)
        for row_id, terms in zip(rows.ids, predictions.chosen(is_written, most_specific=False))
        for label, marginal in sorted(terms, key=lambda pair: -pair[1])[:CAFA_MOST_TERMS]
    ]


def _check_dense_output(model: HierarchicalClassifier) -> None:
    if len(model.hierarchy) > limits.NPZ_LABELS:
        raise InputError(
            f"an .npz file would hold {len(model.hierarchy):,} marginals a row, above the limit of "
            f"{limits.NPZ_LABELS:,}; write .parquet, .jsonl or .csv, with top_k for the best labels"
        )


def _shared_out(predict: Callable[[Rows], Any], batches: Iterator[Rows]) -> Iterator[Any]:
    """Every process predicts one batch of each round. The first gets all results in order, and the others none."""
    if not dist.is_initialized():
        yield from map(predict, batches)
        return

    rank = dist.get_rank()
    for one_round in batched(batches, dist.get_world_size()):
        own = predict(one_round[rank]) if rank < len(one_round) else None
        results: list[Any] = [None] * dist.get_world_size()
        dist.gather_object(own, results if rank == 0 else None)
        if rank == 0:
            yield from results[: len(one_round)]


def for_review(record: Record) -> Record:
    """`predicted` keeps the model's answer, so that a change to `labels` shows."""
    return record | {"checked": "", "predicted": record["labels"]}


def most_doubtful_first(records: Iterable[Record]) -> Iterator[Record]:
    """By their `Doubt`, with the accepted rows last.

    A row drops for each row above it that has the same best label, since checking those teaches the same thing.
    """
    rows = sorted(islice(records, SHEET_ROWS + 1), key=lambda record: record[DOUBT].margin)
    met = Counter[int | None]()
    keys = []
    for record in rows:
        margin, label = record.pop(DOUBT)
        keys.append((record.get("accepted", False), margin + REPEAT_PENALTY * met[label]))
        met[label] += label is not None

    return (rows[index] for index in sorted(range(len(rows)), key=keys.__getitem__))
