"""One entrance to every data reader."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..._util.files import PathLike, extension
from ..._util.progress import log, progress
from ...data import images
from ...data.arff import read_arff
from ...data.frames import format_of
from ...data.libsvm import read_libsvm
from ...data.options import WAYS_TO_LABEL, ReadOptions
from ...data.reviews import with_reviews_applied
from ...data.rows import Rows, Schema, concatenate
from ...errors import InputError
from .. import kind_of
from ..base import require_input
from .joining import with_label_file, with_one_row_an_id
from .tables import read_table

Paths = PathLike | Sequence[PathLike]

READERS = {"arff": read_arff, "libsvm": read_libsvm, "images": images.read_image_folder}
_TEXTS = {"csv", "json", "jsonl", "fasttext", "annif", "fasta", "gaf"}
_TABLES = {*_TEXTS, "xlsx", "parquet"}
OF_LABEL_FILE = (*WAYS_TO_LABEL, "id_column", "ignore_columns", "lists_are_paths", "encoding")

# For each option that not all formats take.
FORMATS_OF = {
    "sheet": {"xlsx"},
    "encoding": {*_TEXTS, "arff", "libsvm"},
    **dict.fromkeys(["delimiter", "quotes"], {"csv"}),
    **dict.fromkeys(["label_names", "first_feature"], {"libsvm"}),
    **dict.fromkeys(["id_column", "ignore_columns", "categorical"], {*_TABLES, "arff"}),
    **dict.fromkeys([*WAYS_TO_LABEL, "lists_are_paths", "decimal", "group_column", "weight_column"], _TABLES),
    **dict.fromkeys(["text_columns", "image_column", "feature_columns", "score_columns"], _TABLES),
}


def read_data(
    paths: Paths, options: ReadOptions | None = None, schema: Schema | None = None, labelled: bool = True
) -> Rows:
    """All rows of one or more files or image folders.

    Args:
        paths: Tables, ARFF, LIBSVM, fastText, Annif or FASTA files, or folders of images, Parquet parts or texts.
        options: How to read them. Default: as the schema's were read.
        schema: What they must hold, such as `model.schema`. Default: whatever the first one turns out to.
        labelled: Whether to read their labels.

    Returns:
        The rows, with their labels as written.

    >>> _ = Path("shop.csv").write_text("text,labels\\nbread knife,Home > Knives|Gifts")
    >>> read_data("shop.csv").labels
    [['Home > Knives', 'Gifts']]
    """
    return all_rows(read_chunks(paths, options, schema, labelled), options, labelled)


def all_rows(chunks: Iterable[Rows], options: ReadOptions | None, labelled: bool = True) -> Rows:
    rows = concatenate(list(progress("Reading", chunks, unit=" chunks")))
    if labelled and options and options.labels:
        return with_label_file(rows, options)
    return with_one_row_an_id(with_reviews_applied(rows)) if labelled else rows


def read_chunks(
    paths: Paths, options: ReadOptions | None = None, schema: Schema | None = None, labelled: bool = True
) -> Iterator[Rows]:
    """The rows of files and image folders, some thousands at a time. The first chunk sets the schema.

    Rows without ids are numbered through all the files, and the images of several folders go by their whole paths.
    """
    options = options or (schema.options.for_other_files() if schema else ReadOptions())
    inherited = schema.options.given if schema else {}
    refuse_unused([name for name, own in options.given.items() if own != inherited.get(name)], paths, options)
    return chunks_in(paths, options, schema, labelled)


def refuse_unused(given: Collection[str], paths: Paths, options: ReadOptions) -> None:
    """An option that only some formats take must apply to one of the files, or to the file of labels."""
    sources = as_paths(paths)
    for name in filter(FORMATS_OF.__contains__, given if sources else ()):
        is_for_labels = options.labels and name in OF_LABEL_FILE
        if not (is_for_labels or any(_format_of(path, options) in FORMATS_OF[name] for path in sources)):
            raise InputError(
                f"{sources[0]} is read as {_format_of(sources[0], options)}, "
                f"and {name} applies only to {', '.join(sorted(FORMATS_OF[name]))}"
            )


def chunks_in(
    paths: Paths, options: ReadOptions, schema: Schema | None = None, labelled: bool = True
) -> Iterator[Rows]:
    """`read_chunks` for options that other files share, and that were checked against all of those."""
    if not (sources := as_paths(paths)):
        raise InputError("the list of files is empty")

    rows_read = 0
    numbered = set()

    for path in sources:
        reader = READERS.get(_format_of(path, options), read_table)
        rows_kept = 0
        for rows in reader(path, options, schema, labelled):
            if schema is None:
                schema = rows.schema
                options = schema.options

            if rows.is_numbered:
                rows = replace(rows, ids=[str(rows_read + int(number)) for number in rows.ids])
            elif reader is images.read_image_folder and len(sources) > 1:
                rows = replace(rows, ids=[images.path_as_id(location) for location in rows.locations])
            rows_read = int(rows.ids[-1]) if rows.is_numbered and len(rows) else rows_read + len(rows)

            numbered.add(rows.is_numbered)
            if len(numbered) > 1 and not labelled:
                raise InputError(f"only some of the files have ids, so ids could repeat; give {path} on its own")

            kind = kind_of(schema)
            lacking = kind.lacks_input(rows.inputs, schema)
            if options.skip_unreadable and lacking.any():
                log.info("%s rows without an image are left out.", f"{lacking.sum():,}")
                rows = rows.take(np.flatnonzero(~lacking))
            else:
                require_input(lacking, rows.locations.__getitem__)

            rows = kind.check(rows, options)
            rows_kept += len(rows)
            if len(rows):
                yield rows

        if not rows_kept:
            raise InputError(f"{path} has no {'readable images' if Path(path).is_dir() else 'rows'}")


def as_paths(paths: Paths) -> Sequence[PathLike]:
    return [paths] if isinstance(paths, str) or not isinstance(paths, Sequence) else paths


def _format_of(path: PathLike, options: ReadOptions) -> str:
    return "images" if extension(path) in images.EXTENSIONS else format_of(path, options) or "images"
