"""A table as Markdown, LaTeX and CSV. Users' names stay text in each."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from ablations.reports.latex import to_latex
from ablations.reports.table import Table
from ablations.store.files import write_text


def save(table: Table, folder: Path, stem: str) -> list[Path]:
    """Writes `<stem>.csv`, `.md` and `.tex`."""
    texts = {"csv": to_csv(table.frame), "md": to_markdown(table), "tex": to_latex(table)}
    files = {folder / f"{stem}.{suffix}": text for suffix, text in texts.items()}
    for path, text in files.items():
        write_text(path, text, durable=False)  # it can be made again from the records
    return list(files)


def for_split(stem: str, split: str) -> str:
    return stem if split == "dev" else f"{stem}-{split}"


def to_csv(frame: pd.DataFrame) -> str:
    def as_text(value: Any) -> Any:
        """A spreadsheet would run a name that starts like a formula."""
        is_formula = isinstance(value, str) and value.startswith(tuple("=+-@\t\r"))
        return f"'{value}" if is_formula else value

    frame = frame.rename(columns=as_text)
    words = [name for name in frame.columns if not pd.api.types.is_numeric_dtype(frame[name])]
    frame[words] = frame[words].astype(object).map(as_text)
    return frame.to_csv(index=False, float_format="%.10g", lineterminator="\n")


def to_markdown(table: Table) -> str:
    def line(cells: Sequence[str]) -> str:
        return f"| {' | '.join(map(_escape_markdown, cells))} |"

    rule = [":--" if name in table.words else "--:" for name in table.header]
    grid = "\n".join(map(line, (table.header, rule, *table.rows)))
    title, *notes = map(_paragraph, (table.title, *table.warnings, *table.notes))
    return "\n\n".join([title, grid, *notes]) + "\n"


def _escape_markdown(text: str) -> str:
    text = " ".join(text.split())
    return re.sub(r"([\\`*|<>&~$]|(?<![^\W_])_|_(?![^\W_])|\](?=\())", r"\\\1", text)


def _paragraph(text: str) -> str:
    """What starts a line could also make it a heading or a list."""
    return re.sub(r"^(?=[#+=-])|^(\d+)(?=[.)] )", r"\1\\", _escape_markdown(text))
