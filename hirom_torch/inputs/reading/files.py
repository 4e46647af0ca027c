"""One entrance to every data reader."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..._util.files import PathLike, extension
from ..._util.progress import log, progress
from ...data import images
from ...data.arff import read_arff
from ...data.frames import format_of
from ...data.libsvm import read_libsvm
from ...data.options import ReadOptions
from ...data.reviews import with_reviews_applied
from ...data.rows import Rows, Schema, concatenate
from ...errors import InputError
from .. import kind_of
from ..base import require_input
from .joining import with_label_file, with_one_row_an_id
from .tables import read_table

Paths = PathLike | Sequence[PathLike]
Reader = Callable[[PathLike, ReadOptions, Schema | None, bool], Iterator[Rows]]

READERS: dict[str, Reader] = {"arff": read_arff, "libsvm": read_libsvm}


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
    chunks = list(progress("Reading", read_chunks(paths, options, schema, labelled), unit=" chunks"))
    if not chunks:
        raise InputError("the list of files is empty")

    rows = concatenate(chunks)
    if not labelled:
        return rows
    return (
        with_label_file(rows, options) if options and options.labels else with_one_row_an_id(with_reviews_applied(rows))
    )


def read_chunks(
    paths: Paths, options: ReadOptions | None = None, schema: Schema | None = None, labelled: bool = True
) -> Iterator[Rows]:
    """The rows of files and image folders, some thousands at a time. The first chunk sets the schema.

    Rows without ids are numbered through all the files, and the images of several folders go by their whole paths.
    """
    options = options or (schema.options.for_other_files() if schema else ReadOptions())
    sources = as_paths(paths)
    rows_read = 0
    numbered = set()

    for path in sources:
        reader = _reader_for(path, options)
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


def _reader_for(path: PathLike, options: ReadOptions) -> Reader:
    form = None if extension(path) in images.EXTENSIONS else format_of(path, options)
    return READERS.get(form, read_table) if form else images.read_image_folder
