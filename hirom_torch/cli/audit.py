"""`hirom audit`, which takes the options of `hirom fit`."""

import pandas as pd
from jsonargparse import Namespace

from .._util.files import refuse_overwriting
from ..auditing import FOLDS, audit_rows
from ..data.images import thumbnails
from ..data.options import as_list
from ..data.rows import Rows
from ..data.writers import SUFFIXES, check_output, write_records
from ..fitting.arguments import trainer_run
from ..inputs import kind_of
from ..pages.page import Page, Picture
from ..recipe import Recipe
from .fit import read_rows
from .fit_options import plain_parser

LIKELY = 0.9
SHOWN_ROWS = 100


def run(arguments: list[str]) -> None:
    options = _parse(arguments[1:])
    check_output(options.out, tuple(suffix for suffix in SUFFIXES if suffix != ".npz") + (".html",))
    refuse_overwriting(options.out, [*as_list(options.data.train), options.data.hierarchy, options.data.labels])

    audit_run = trainer_run({}, None)
    rows, settings = read_rows(options, audit_run)
    table = audit_rows(rows, settings, audit_run, options.folds)

    likely = f"{int((table['score'] > LIKELY).sum()):,} score above {LIKELY}."
    if options.out.lower().endswith(".html"):
        table = table[:SHOWN_ROWS]
        _write_page(table, rows.train, options.out, likely)
    else:
        fields = dict.fromkeys(table, list[str]) | {"id": str, "score": float, "excerpt": str}
        records = table.round(6).to_dict("records")
        write_records(options.out, records, {name: fields[name] for name in table}, options.data.label_separator)

    print(f"Wrote {len(table):,} rows to {options.out}, the most suspect first. {likely}")


def _write_page(table: pd.DataFrame, rows: Rows, out: str, likely: str) -> None:
    """The table's index holds the numbers of the rows."""
    page = Page("Labels that may be wrong", "The most suspect rows come first.", likely)
    given, suggested = (
        table.get(titles, table[names]).map(", ".join)
        for titles, names in [("names", "labels"), ("suggested_names", "suggested")]
    )

    if kind_of(rows.schema).reads_images(rows.schema):
        captions = "Row " + table["id"] + "\nLabelled: " + given + "\nSuggested: " + suggested
        page.gallery([Picture(caption, thumbnails(rows.take([row]).inputs)) for row, caption in captions.items()])

    page.table(table.filter(["id", "score", "excerpt"]).assign(labelled=given, suggested=suggested))
    page.write(out)


def _parse(arguments: list[str]) -> Namespace:
    parser = plain_parser("audit", description="List the training rows whose labels are probably wrong.")
    formats = "A .csv, .tsv, .xlsx, .jsonl or .parquet file, or an .html page."
    parser.add_argument("--out", type=str, required=True, help=formats)
    parser.add_argument("--folds", type=int, default=FOLDS, help="Each takes one fit.")
    parser.add_class_arguments(Recipe, "model", skip={"backbone"}, fail_untyped=False)
    parser.add_argument("--model.backbone", type=str | None, help="As in hirom fit.")
    return parser.parse_args(arguments)
