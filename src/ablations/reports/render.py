"""A table as terminal output, Markdown, LaTeX and CSV. Users' names stay text in each."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd
import rich.box
import rich.console
import rich.padding
import rich.table
from rich.text import Text

from ablations.files import write_text
from ablations.records import Study
from ablations.reports.table3 import Table

_LEFT = ("group", "variant", "verdict", "note")
_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
    '"': "''",
    "±": r"$\pm$",
    "Δ": r"$\Delta$",
}


def write_table(study: Study, table: Table, split: str = "dev") -> list[Path]:
    stem = "table3" if split == "dev" else f"table3-{split}"
    texts = {"csv": to_csv(table), "md": to_markdown(table), "tex": to_latex(table)}
    files = {study.results / f"{stem}.{suffix}": text for suffix, text in texts.items()}
    for path, text in files.items():
        write_text(path, text)
    return list(files)


def to_csv(table: Table) -> str:
    def as_text(cell: Any) -> Any:
        """A spreadsheet would run a name that starts like a formula."""
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@")) else cell

    frame = table.frame.assign(
        **{name: table.frame[name].map(as_text) for name in ("group", "sweep")}
    )
    return frame.to_csv(index=False, float_format="%.10g", lineterminator="\n")


def to_terminal(table: Table) -> rich.console.Group:
    header, rows = _grid(table)
    grid = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, padding=0)
    shown = [index for index, name in enumerate(header) if name != "note"]
    for name in (header[index] for index in shown):
        grid.add_column(
            name.replace("paper ", "paper\n"),
            justify="left" if name in _LEFT else "right",
            no_wrap=name not in ("group", "variant"),
            overflow="fold",
        )
    for row in rows:
        grid.add_row(*(Text(row[index]) for index in shown))
    flagged = table.frame.dropna(subset="note")
    marks = [
        f"{', '.join(rows['variant'].unique())}: {note}."
        for note, rows in flagged.groupby("note", sort=False)
    ]
    return rich.console.Group(
        Text(table.title, "bold"),
        rich.padding.Padding(grid, (1, 0), expand=False),
        *(Text(mark, "yellow") for mark in marks),
        *(Text(note, "dim") for note in table.notes),
    )


def to_markdown(table: Table) -> str:
    def escape(text: str) -> str:
        return re.sub(r"([\\`*|<>&~$]|(?<!\w)_|_(?!\w)|\](?=\())", r"\\\1", text)

    header, rows = _grid(table, escape)
    rule = [":--" if name in _LEFT else "--:" for name in header]
    lines = [f"| {' | '.join(row)} |" for row in (header, rule, *rows)]
    return "\n\n".join([escape(table.title), "\n".join(lines), *map(escape, table.notes)]) + "\n"


def to_latex(table: Table) -> str:
    def escape(text: str) -> str:
        text = "".join(_LATEX.get(character, character) for character in text)
        return re.sub(r"(?<![\w-])-(?=\d)", "$-$", text)

    header, rows = _grid(table, escape)
    top, *body = (" & ".join(row) + r" \\" for row in (header, *rows))
    caption = escape(" ".join([f"{table.title}.", *table.notes]))
    lines = [
        r"% Needs \usepackage{booktabs}.",
        r"\begin{table}",
        r"\centering\scriptsize\setlength{\tabcolsep}{3pt}",
        rf"\caption{{{caption}}}",
        rf"\begin{{tabular}}{{{''.join('l' if name in _LEFT else 'r' for name in header)}}}",
        *(r"\toprule", top, r"\midrule", *body, r"\bottomrule"),
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _grid(table: Table, escape: Callable[[str], str] = str) -> tuple[list[str], list[list[str]]]:
    """The header and the cells that people read."""
    rows = [_readable(row) for _, row in table.frame.iterrows()]
    names = [name for name in rows[0] if name != "note" or any(row[name] for row in rows)]
    return [*map(escape, names)], [[escape(row[name]) for name in names] for row in rows]


def _readable(row: "pd.Series[Any]") -> dict[str, str]:
    def cell(template: str, *names: str) -> str:
        values = [row[name] for name in names]
        return "" if any(map(pd.isna, values)) else template.format(*values)

    return {
        "group": row["group"],
        "variant": row["variant"],
        "n": cell("{}", "seeds"),
        "params": "" if pd.isna(row["params"]) else f"{row['params'] / 1e6:.2f}M",
        "PPL": cell("{:.2f}" if row["ppl"] < 1000 else "{:.3g}", "ppl"),
        "BLEU": cell("{:.2f}", "bleu") + cell(" ± {:.2f}", "bleu_sd"),
        "ΔBLEU [95%]": cell("{:+.2f}", "delta_bleu")
        + cell(" [{:+.2f}, {:+.2f}]", "delta_low", "delta_high"),
        "verdict": cell("{}", "verdict"),
        "paper PPL": cell("{:.2f}", "paper_ppl"),
        "paper BLEU": cell("{:.1f}", "paper_bleu"),
        "note": cell("{}", "note"),
    }
