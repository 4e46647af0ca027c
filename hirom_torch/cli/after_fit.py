"""`validate`, `test`, `diagnose` and `predict` with the options of a fit, on its finished model or on a checkpoint."""

import json
import re
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .._util.devices import evaluating, to_device
from .._util.processes import is_first_process
from .._util.progress import log
from ..batch import Batch, inputs_of, labelled_batch
from ..data.options import ReadOptions
from ..data.writers import check_output, write_records
from ..errors import InputError
from ..evaluation.scoring import without_seen
from ..fitting.arguments import read_arguments
from ..fitting.plan import device_of
from ..inference.files import predict_file
from ..inference.predictor import Predictor
from ..inputs.fit_rows import TrainingRows, divide
from ..inputs.reading import read_data
from ..inputs.reading.training_rows import reading_options, sources_of
from ..model import HierarchicalClassifier
from ..recipe import Run
from ..storage import load
from .evaluate import scores_by_options
from .fit import arguments_of, checkpoint_of
from .fit_options import PREDICTIONS, REPORT, Parsed, parse
from .shared import importing_from_here, print_table

PAGE_AS_OUT = r"(?i)--out( .*\.html?$|=.*\.html? )"


@importing_from_here()
def run(arguments: list[str]) -> None:
    command = arguments[0]
    if command == "diagnose":  # --out is the page without a config, and the model's folder in one
        pairs = zip(arguments, [*arguments[1:], ""])
        arguments = [
            re.sub("^--out", "--report", own) if re.match(PAGE_AS_OUT, f"{own} {value}") else own
            for own, value in pairs
        ]
    parsed = parse(command, arguments[1:])
    if not is_first_process():
        return

    model = _model(parsed).to(device_of(Run(trainer=parsed.trainer)))
    if command == "predict":
        _predict(model, parsed)
    elif command == "diagnose":
        _diagnose(model, parsed)
    elif command == "test":
        _report(scores_by_options(model, _test_rows(model, parsed), parsed.options), "test", parsed)
    else:
        _report(_validation_scores(model, parsed), "val", parsed)


def _model(parsed: Parsed) -> HierarchicalClassifier:
    backbone = parsed.options.model.backbone
    own = backbone if isinstance(backbone, torch.nn.Module) else None
    checkpoint = checkpoint_of(parsed.options)
    if checkpoint is None:
        return load(parsed.options.out, own)

    from ..training import checkpoints  # Lightning is slow to import

    model = checkpoints.model_in(checkpoints.read(checkpoint, True), own)
    log.info(
        "A checkpoint decodes at the miss cost %.3g, uncalibrated. The finished model in --out is calibrated "
        "and has a miss cost of its own, so its scores differ.",
        model.miss_cost,
    )
    return model.eval()


def _own_batches(model: HierarchicalClassifier, parsed: Parsed, stage: str) -> Any:
    from ..training.data import OwnData

    seed = parsed.options.seed_everything if model.provenance.seed is None else model.provenance.seed
    return OwnData(parsed.options.data, seed, model.hierarchy).batches(stage)


def _test_rows(model: HierarchicalClassifier, parsed: Parsed) -> Any:
    if parsed.has_own_data:
        return _own_batches(model, parsed, "test")

    data = parsed.options.data
    *_, source = sources_of(data.train, data.val, data.test, data.dataset)
    if not source:
        raise InputError("name the test data with --data.test FILE")

    given = ReadOptions(**{field.name: data[field.name] for field in fields(ReadOptions)})
    return read_data(source, reading_options(given, model.schema), model.schema)


def _validation_scores(model: HierarchicalClassifier, parsed: Parsed) -> dict[str, Any]:
    options = parsed.options.clone()
    options.include_seen = True  # the model was calibrated on these rows
    if parsed.has_own_data:
        return scores_by_options(model, _own_batches(model, parsed, "val"), options)

    rows, _ = read_arguments(*arguments_of(options), Run(), options.seed_everything)
    assert isinstance(rows, TrainingRows)
    if not model.hierarchy.has_same_labels(rows.hierarchy):
        raise InputError(f"the model in {options.ckpt_path or options.out} has other labels than this data")
    if rows.val:
        return scores_by_options(model, without_seen(model, rows.val, counts_calibration=False)[0], options)

    if not model.relearns_held_out_rows:
        assert model.preprocessor is not None
        seed = rows.seed if model.provenance.seed is None else model.provenance.seed
        _, held, folds = divide(replace(rows, seed=seed).grouped(model.preprocessor), model.head.members)
        size = Predictor(model, needs_all=True).batch_size
        batches = (_held_out_batch(model, rows, part, folds) for part in np.split(held, range(size, len(held), size)))
        return scores_by_options(model, batches, options)

    # Scorers go on to learn from the rows that they held out, so only the fit's own scores are honest.
    if "validation" not in model.settings:
        raise InputError("this model's fit held out no rows; name some with --data.val FILE")
    return model.settings["validation"]


def _held_out_batch(model: HierarchicalClassifier, rows: TrainingRows, picks: np.ndarray, folds: Any) -> Batch:
    assert model.preprocessor is not None
    inputs = model.preprocessor.of_inputs(rows.train.take(picks).inputs)
    batch = labelled_batch(inputs, picks, rows.target, rows.train.weights, rows.unknown)
    return batch._replace(fold=None if folds is None else torch.from_numpy(folds[picks]))


def _report(scores: dict[str, Any], stage: str, parsed: Parsed) -> None:
    numbers = {name: value for name, value in scores.items() if isinstance(value, int | float)}
    baseline = scores.get("baseline") or {}
    if parsed.options.json:
        print(json.dumps(scores, indent=2))
    elif parsed.options.verbose:
        table = [[f"{stage}_{name}", value, baseline.get(name)] for name, value in numbers.items()]
        print_table(["", "model", "feature-blind baseline"], table)

    Run(trainer=parsed.trainer).log({f"{stage}_{name}": value for name, value in numbers.items()})


def _diagnose(model: HierarchicalClassifier, parsed: Parsed) -> None:
    from .diagnose import diagnose_by_options  # plots are slow to import

    options = parsed.options
    if options.save and checkpoint_of(options):
        raise InputError("save stores a choice in the finished model under --out, so it takes no checkpoint")

    report = Path(options.report or Path(options.out) / REPORT)
    report.parent.mkdir(parents=True, exist_ok=True)
    diagnose_by_options(model, _test_rows(model, parsed), options, options.out, report, "its test rows")


def _predict(model: HierarchicalClassifier, parsed: Parsed) -> None:
    options = parsed.options
    out = Path(options.predictions or Path(options.out) / PREDICTIONS)
    check_output(out)

    if parsed.has_own_data:
        count = _predict_batches(model, _own_batches(model, parsed, "predict"), out)
    elif source := options.data.predict or options.data.test:
        count = predict_file(model, source, out)
    else:
        raise InputError("name the rows to label with --data.predict FILE")
    print(f"Wrote {count:,} rows to {out}")


def _predict_batches(model: HierarchicalClassifier, batches: Any, out: Path) -> int:
    with evaluating(model):
        inputs = (to_device(inputs_of(batch, len(model.hierarchy)), model.device) for batch in batches)
        sets = torch.cat([model.decode(model(x)).cpu() for x in inputs])

    answers = model.hierarchy.names_of(sets, most_specific=True)
    records = ({"id": str(number), "labels": labels} for number, labels in enumerate(answers, 1))
    write_records(out, records, {"id": str, "labels": list[str]}, "|")
    return len(answers)
