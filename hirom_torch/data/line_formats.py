"""Formats that say themselves what their records are: fastText, Annif, FASTA, GAF and Label Studio."""

import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._util import limits
from .._util.files import PathLike, text_lines, whole_text
from ..errors import InputError
from .cells import NotLabelled

Records = Iterator[tuple[str, dict[str, Any]]]
"""Each with the place where it stands."""

UNANSWERED = NotLabelled.because("have no annotation")
TIED = NotLabelled.because("have annotations that tie, and none marked as ground_truth")
FASTTEXT_PREFIX = "__label__"
_FASTTEXT_LABEL = re.compile(rf"(?<!\S){FASTTEXT_PREFIX}(\S*?),?(?!\S)")
_URI = re.compile(r"<(\w+:[^\s<>]+)>")
_LIBSVM_LABELS = r"(\d+ \d+ \d+\n)?[-+\d,.]*(,? \d+)*( qid:\d+)?"

# What the start of a file must show, if its extension does not say what it is.
_EVIDENCE = {
    "LIBSVM": rf"\s*{_LIBSVM_LABELS}([ \t]\d+:[-+.\deE]+){{2,}}[ \t]*(#|\n|:?\Z|[ \t]\d+:?\Z)",
    "fastText": rf"\s*(.* )?{FASTTEXT_PREFIX}\S",
    "Annif": rf"(?m)(?!\s*{_URI.pattern}\t)\s*[^\t\n]*\t({_URI.pattern} ?)+$",
    "FASTA": r"(?m)\s*>.*\n[A-Za-z*-]+\s*$",
    "GAF": r"!gaf-version|(!.*\n)*([^\t\n]*\t){4}GO:\d{7}(\t[^\t\n]*){4}",
}


def format_shown(opening: str) -> str | None:
    return next((name for name, evidence in _EVIDENCE.items() if re.match(evidence, opening)), None)


def located_lines(path: PathLike, encoding: str) -> Iterator[tuple[str, str]]:
    """Those that are not blank, each with the place where it stands."""
    lines = enumerate(text_lines(path, encoding), start=1)
    return ((f"{path}, line {number}", line.rstrip("\n")) for number, line in lines if not line.isspace())


def _fasttext(path: PathLike, encoding: str) -> Records:
    for location, line in located_lines(path, encoding):
        labels = _FASTTEXT_LABEL.findall(line)
        yield location, {"text": " ".join(_FASTTEXT_LABEL.sub("", line).split()).removeprefix(", "), "labels": labels}


def _annif(path: PathLike, encoding: str) -> Records:
    """A text, a tab and addresses on each line; or a folder of texts, each beside a file of its subjects."""
    if Path(path).is_dir():
        for file in sorted(Path(path).glob("*.txt")):
            record: dict[str, Any] = {"id": file.stem, "text": whole_text(file, encoding)}
            for beside in filter(Path.exists, (file.with_suffix(".key"), file.with_suffix(".tsv"))):
                record["labels"] = [line.partition("\t")[0] for _, line in located_lines(beside, encoding)]
            yield str(file), record
        return

    for location, line in located_lines(path, encoding):
        text, _, subjects = line.partition("\t")
        if _URI.sub("", subjects).strip():
            raise InputError(
                f"{location}: expected a text, a tab and <addresses>; found {subjects[:40]!r} after the tab"
            )
        yield location, {"text": text, "labels": _URI.findall(subjects)}


def _fasta(path: PathLike, encoding: str) -> Records:
    lines = (own for own in located_lines(path, encoding) if not own[1].startswith(";"))
    start, name, sequence = "", "", io.StringIO()
    for location, line in itertools.chain(lines, [("", ">")]):  # the last sequence ends as the others do
        if line.startswith(">"):
            if start:
                yield start, {"id": name, "sequence": sequence.getvalue()}
            start, sequence = location, io.StringIO()
            name = re.sub(r"^(?:sp|tr)\|([^|]+)\|.*", r"\1", next(iter(line[1:].split()), ""))  # UniProt's accession
        elif start and re.fullmatch(r"[A-Za-z*.-]+", letters := "".join(line.split())):
            sequence.write(letters)
            limits.check(f"{location}: the length of a sequence", sequence.tell(), limits.CELL)
        else:
            raise InputError(f"{location}: expected >name, or letters below one; found {line[:40]!r}")


def _gaf(path: PathLike, encoding: str) -> Records:
    for location, line in located_lines(path, encoding):
        if line.startswith("!"):
            continue

        cells = line.split("\t")
        if len(cells) < 9:
            raise InputError(f"{location}: expected GAF's 15 or more cells, with tabs between them; found {len(cells)}")
        is_denied = "NOT" in cells[3].upper().split("|")
        yield location, {"id": cells[1], "labels": [] if is_denied else [cells[4]]}


READERS = {"fasttext": _fasttext, "annif": _annif, "fasta": _fasta, "gaf": _gaf}


def is_label_studio_task(record: Any) -> bool:
    return isinstance(record, dict) and isinstance(record.get("data"), dict) and "annotations" in record


def as_record(task: dict[str, Any]) -> dict[str, Any]:
    """With the annotation that is marked as the truth, or else the commonest, as `labels`."""
    done = [own for own in _objects(task["annotations"]) if not own.get("was_cancelled")]
    answers = list(map(_answer, [own for own in done if own.get("ground_truth")] or done))
    keys = [frozenset(map(repr, answer)) for answer in answers]
    votes = Counter(keys).most_common(2)

    is_tie = len(votes) > 1 and votes[0][1] == votes[1][1]
    labels = TIED if is_tie else answers[keys.index(votes[0][0])] if votes else UNANSWERED
    return {"id": task.get("id"), **task["data"], "labels": labels}


def _answer(annotation: dict[str, Any]) -> list[Any]:
    """Its taxonomy paths and choices."""
    values = _objects([result.get("value") for result in _objects(annotation.get("result"))])
    lists = [value.get(kind) for value in values for kind in ("taxonomy", "choices")]
    return [label for labels in lists if isinstance(labels, list) for label in labels]


def _objects(items: Any) -> list[dict[str, Any]]:
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []
