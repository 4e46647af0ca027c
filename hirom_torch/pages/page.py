"""A self-contained HTML page. Every text is escaped on its way in."""

import base64
import io
import warnings
from collections.abc import Mapping, Sequence
from html import escape
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import pandas as pd
from matplotlib.figure import Figure

from .._util.files import PathLike, replacing
from ..errors import InputError, decimals


class Picture(NamedTuple):
    """Thumbnails as JPEG files' bytes, under one caption."""

    caption: str
    thumbnails: list[bytes]
    starts_line: bool = False


class Page:
    def __init__(self, title: str, headline: str, *reasons: str) -> None:
        self.title = title
        paragraphs = "".join(f"<p>{escape(reason)}</p>" for reason in reasons)
        self.parts = [f"<h1>{escape(title)}</h1><section><h2>{escape(headline)}</h2>{paragraphs}</section>"]

    def heading(self, text: str) -> None:
        self.parts.append(f"<h2>{escape(text)}</h2>")

    def text(self, text: str) -> None:
        self.parts.append(f"<p>{escape(text)}</p>")

    def details(self, summary: str, text: str) -> None:
        self.parts.append(f"<details><summary>{escape(summary)}</summary><pre>{escape(text)}</pre></details>")

    def glossary(self, terms: Mapping[str, str]) -> None:
        entries = "".join(f"<dt>{escape(term)}</dt><dd>{escape(meaning)}</dd>" for term, meaning in terms.items())
        self.parts.append(f"<dl>{entries}</dl>")

    def table(self, table: pd.DataFrame, marked: Sequence[bool] = ()) -> None:
        styles = [' class="words"' * (not pd.api.types.is_numeric_dtype(column)) for _, column in table.items()]
        rows = ["<tr>" + "".join(f"<th{style}>{escape(name)}</th>" for name, style in zip(table, styles)) + "</tr>"]
        for number, row in enumerate(table.itertuples(index=False)):
            cells = "".join(f"<td{style}>{escape(_cell(value))}</td>" for value, style in zip(row, styles))
            rows.append(f'<tr class="chosen">{cells}</tr>' if marked and marked[number] else f"<tr>{cells}</tr>")
        self.parts.append(f'<div class="wide"><table>{"".join(rows)}</table></div>')

    def figure(self, figure: Figure, description: str) -> None:
        # Text stays text in the SVG, so the browser finds a font for any script.
        with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "hirom"}), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            figure.savefig(drawing := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
        source = base64.b64encode(drawing.getvalue()).decode()
        self.parts.append(f'<img alt="{escape(description)}" src="data:image/svg+xml;base64,{source}">')

    def gallery(self, pictures: Sequence[Picture]) -> None:
        figures = []
        for caption, thumbnails, starts_line in pictures:
            sources = (f"data:image/jpeg;base64,{base64.b64encode(thumbnail).decode()}" for thumbnail in thumbnails)
            images = "".join(f'<img alt="{escape(caption)}" src="{source}">' for source in sources)
            figures.append(
                "<hr>" * starts_line + f"<figure>{images}<figcaption>{escape(caption)}</figcaption></figure>"
            )

        if figures:
            self.parts.append(f'<div class="gallery">{"".join(figures)}</div>')

    def write(self, path: PathLike) -> None:
        check_report_name(path)
        head = (
            '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
            f"<title>{escape(self.title)}</title><style>{Path(__file__).with_name('page.css').read_text()}</style>"
        )
        body = "\n".join(self.parts)
        with replacing(path) as scratch:
            scratch.write_text(
                f'<!DOCTYPE html>\n<html lang="en"><head>{head}</head><body>\n{body}\n</body></html>\n',
                "utf-8",
                "replace",
            )


def check_report_name(path: PathLike) -> None:
    """Also keeps a slip of the keyboard from writing over the data."""
    if Path(path).suffix.lower() not in (".html", ".htm"):
        raise InputError(f"the report's name must end in .html; found {path}")


def percent(share: float) -> str:
    return "none" if pd.isna(share) else f"{share:.1%}".replace(".0%", "%")


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return "–" if pd.isna(value) else decimals(value, 3)
    return f"{value:,}" if isinstance(value, Integral) else str(value)
