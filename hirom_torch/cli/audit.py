"""`hirom audit`, which takes the options of `hirom fit`."""

from functools import partial

import pandas as pd
from jsonargparse import Namespace

from .._util.files import refuse_overwriting
from ..auditing import FOLDS, audit_rows
from ..data.images import thumbnails
from ..data.options import as_list
from ..data.writers import TABLES, check_output, write_records
from ..evaluation.suspects import SUSPECT
from ..fit_sequence import once_among_processes
from ..fitting.arguments import trainer_run
from ..fitting.labels import Source
from ..fitting.settings import Settings
from ..hierarchy.label_text import short_titles
from ..inputs import kind_of
from ..inputs.fit_rows import TrainingRows
from ..pages.page import Page, Picture
from ..recipe import Recipe, Run
from .fit import arguments_of
from .fit_options import plain_parser

FEWEST_SHOWN = 10
SHOWN_ROWS = 100


def run(arguments: list[str]) -> None:
    options = _parse(arguments[1:])
    check_output(options.out, (*TABLES, ".html"))
    refuse_overwriting(options.out, [*as_list(options.data.train), options.data.hierarchy, options.data.labels])

    work = partial(_write_audit, options)
    once_among_processes(work, *arguments_of(options), trainer_run({}, None), options.seed_everything)


def _write_audit(options: Namespace, rows: Source, settings: Settings, run: Run) -> None:
    table = audit_rows(rows, settings, run, options.folds)

    suspects = int((table["score"] > SUSPECT).sum())
    finding = f"{suspects:,} of {len(table):,} rows are suspects, with a score above {SUSPECT}."
    if options.out.lower().endswith(".html"):
        assert isinstance(rows, TrainingRows)
        table = table[: min(SHOWN_ROWS, max(FEWEST_SHOWN, suspects))]
        _write_page(table, rows, options.out, finding)
    else:
        fields = dict.fromkeys(table, list[str]) | {"id": str, "score": float, "excerpt": str}
        records = table.round(6).to_dict("records")
        write_records(options.out, records, {name: fields[name] for name in table}, options.data.label_separator)

    print(f"Wrote {len(table):,} rows to {options.out}, the most suspect first. {finding}")


def _write_page(table: pd.DataFrame, rows: TrainingRows, out: str, finding: str) -> None:
    """The table's index holds the numbers of the rows."""
    advice = "A model that never saw them would change their labels. It errs too, so check each, from the top."
    page = Page("Labels that may be wrong", finding, advice)
    title_of = dict(zip(rows.hierarchy.names, short_titles(rows.hierarchy)))
    headings = {"labels": "labelled", "add": "add", "remove": "remove"}
    shown = table[list(headings)].map(lambda labels: "; ".join(title_of[label] for label in labels))
    shown = shown.rename(columns=headings)

    schema = rows.train.schema
    if kind_of(schema).reads_images(schema):
        lines = shown.apply(lambda own: [f"{name.capitalize()}: {text}" for name, text in own.items() if text], axis=1)
        captions = {row: "\n".join([f"Row {table.at[row, 'id']}", *own]) for row, own in lines.items()}
        page.gallery([Picture(caption, thumbnails(rows.train.take([row]).inputs)) for row, caption in captions.items()])

    page.table(table.filter(["id", "score", "excerpt"]).join(shown))
    page.write(out)


def _parse(arguments: list[str]) -> Namespace:
    parser = plain_parser("audit", description="List the training rows whose labels are probably wrong.")
    formats = "A .csv, .tsv, .xlsx, .jsonl or .parquet file, or an .html page."
    parser.add_argument("--out", type=str, required=True, help=formats)
    parser.add_argument("--folds", type=int, default=FOLDS, help="Into how many parts the rows are divided.")
    parser.add_class_arguments(Recipe, "model", skip={"backbone"}, fail_untyped=False)
    parser.add_argument("--model.backbone", type=str | None, help="As in hirom fit.")
    return parser.parse_args(arguments)
