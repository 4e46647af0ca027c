"""The choices that reading a file can need."""

import re
from dataclasses import dataclass, replace
from typing import Any

WAYS_TO_LABEL = ("label_column", "level_columns", "label_columns")
SAVED_AS = ("format", "delimiter", "decimal", "quotes", "encoding", "sheet", "skip_unreadable", "labels")


@dataclass(frozen=True)
class ReadOptions:
    """How to read data files. The defaults suit most files.

    Args:
        label_column: The column of labels, or several whose labels all count. Default: labels.
        level_columns: One label column per level, from the top down, in place of label_column.
        text_columns: The columns to read as text. Default: text.
        image_column: The column of image paths, relative to the file, or several. Default: image.
        id_column: The column that is carried to the output. Default: id.
        group_column: Rows that share it are never split between learning and checking. It is never a feature.
        ignore_columns: Columns that are not features.
        categorical: Columns that are categories even where they look like numbers.
        label_separator: What stands between the labels in a cell.
        path_separator: What stands between the levels of a label.
        label_names: For LIBSVM, a file with one name a line, or the names. Default: labels.txt beside it.
        first_feature: For LIBSVM, the number of the first feature. Default: 1, or 0 if training rows use it.
        format: csv, xlsx, parquet, json, jsonl, arff, libsvm, fasttext, annif, fasta or gaf, if the file does not say.
        delimiter: The character between cells, if the header does not show it.
        decimal: The decimal mark, "." or ",", for numbers such as 1,234 that could be read in two ways.
        quotes: False if quotation marks in a delimited file are ordinary characters.
        encoding: The encoding of text files.
        sheet: The worksheet to read. Default: the visible one that has the expected columns.
        skip_unreadable: Leave out images that cannot be read, with a warning, and go on.
        feature_columns: Numbers and categories to use beside the text or image; for a table, the only ones to use.
        label_columns: One 0/1 column for each label, in place of label_column. tag_* stands for all that start so.
        labels: A second file with the rows' labels, joined by id: a table or a GAF file.
        lists_are_paths: Read a list of labels as the levels of one path, from the top down.
        literal_labels: Take labels as written, also where they look like several, or like paths, or like missing,
            or differ only in letter case. False says that such spellings are one label, and that NA or None at the
            end of a path is a missing value.
        unlisted_rows: What a row means that the file of labels lacks: none, if it belongs nowhere, or unlabelled,
            to leave it out. Default: unlabelled, if they are few.
        weight_column: How much each row counts in the fit and in its scores. It is never a feature.
        score_columns: Another classifier's scores, a column for each label. p_* stands for all that start so.
        score_kind: What those scores are: softmax, sigmoid or logits.

    >>> _ = Path("shop.csv").write_text("title,category\\ngreen tea,Drinks/Tea")
    >>> options = hr.ReadOptions(text_columns="title", label_column="category", path_separator="/")
    >>> hr.read_data("shop.csv", options).labels
    [['Drinks > Tea']]
    """

    label_column: list[str] | str | None = None
    level_columns: list[str] | None = None
    text_columns: list[str] | str | None = None
    image_column: list[str] | str | None = None
    id_column: str | None = None
    ignore_columns: list[str] | str | None = None
    categorical: list[str] | str | None = None
    label_separator: str = "|"
    path_separator: str = ">"
    label_names: list[str] | str | None = None
    first_feature: int | None = None
    format: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    quotes: bool = True
    encoding: str = "utf-8-sig"
    sheet: str | None = None
    skip_unreadable: bool = False
    feature_columns: list[str] | str | None = None
    label_columns: list[str] | str | None = None
    labels: str | None = None
    lists_are_paths: bool = False
    literal_labels: bool | None = None
    group_column: str | None = None
    unlisted_rows: str | None = None
    weight_column: str | None = None
    score_columns: list[str] | str | None = None
    score_kind: str = "softmax"

    def for_other_files(self) -> "ReadOptions":
        """Without the choices that describe how one file was saved."""
        return replace(self, **{name: getattr(ReadOptions, name) for name in SAVED_AS})

    def changed_by(self, other: "ReadOptions") -> "ReadOptions":
        """With those of the other's choices that are not the defaults."""
        return self.changed(**other.given)

    def changed(self, **changes: Any) -> "ReadOptions":
        """A way to find the labels takes the place of the other ways."""
        unset: dict[str, Any] = dict.fromkeys(WAYS_TO_LABEL) if changes.keys() & set(WAYS_TO_LABEL) else {}
        return replace(self, **unset | changes)

    @property
    def given(self) -> dict[str, Any]:
        """The choices that are not the defaults."""
        return {name: value for name, value in vars(self).items() if value != getattr(ReadOptions, name)}


def as_list(names: list[str] | str | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or [])


def summary_of(option: str) -> str:
    """What the docstring of `ReadOptions` says about it, for the command line's help."""
    found = re.search(rf"(?s)\n +{option}: (.*?)\n *(\w+:|\n)", ReadOptions.__doc__ or "")
    return " ".join(found[1].split()) if found else ""
