"""A table, and its writers: CSV, Markdown, LaTeX, HTML and the terminal.

Every string in a table is plain text, which may be a user's. Each writer escapes it.
"""

import html
import re
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import zip_longest
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd
import rich.box
import rich.table
from pandas.io.formats.style import Styler
from rich.cells import cell_len
from rich.console import Group, RenderableType
from rich.constrain import Constrain
from rich.text import Text

from ablations.store.files import write_text


@dataclass(frozen=True)
class Table:
    title: str
    frame: pd.DataFrame  # the unrounded numbers, which the CSV holds
    cells: pd.DataFrame  # the strings that people read
    text_columns: Collection[str] = ()  # these are set left and may wrap; numbers never do
    groups: Sequence[str] = ()  # one for each row; a rule is drawn where it changes
    warnings: Sequence[str] = ()  # what a reader must not miss
    notes: Sequence[str] = ()
    for_terminal: "Table | None" = None  # a shorter form
    spans: Sequence[str] = ()  # for each column, a heading that it shares with its neighbours

    @property
    def header(self) -> list[str]:
        return list(self.cells.columns)

    @property
    def full_header(self) -> list[str]:
        """Return the headings for a format that has one line for them."""
        pairs = zip_longest(self.spans, self.header, fillvalue="")
        return [f"{span} {name}" if span and name else name for span, name in pairs]

    @property
    def rows(self) -> list[list[str]]:
        return self.cells.to_numpy().tolist()

    def group_starts(self) -> list[int]:
        """Return the rows that are in another group than the row above."""
        groups = self.groups
        return [row for row in range(1, len(groups)) if groups[row] != groups[row - 1]]


def save(table: Table, folder: Path, stem: str) -> list[Path]:
    """Write `<stem>.csv`, `.md` and `.tex`, and return their paths."""
    texts = {"csv": to_csv(table.frame), "md": to_markdown(table), "tex": to_latex(table)}
    files = {folder / f"{stem}.{suffix}": text for suffix, text in texts.items()}
    for path, text in files.items():
        write_text(path, text, durable=False)  # it can be made again from the records
    return list(files)


def _styler(cells: pd.DataFrame, headings: Sequence[str]) -> Styler:
    """Style cells whose columns are numbered, since users' headings need not be unique."""

    def heading(column: Any) -> str:
        return headings[column]

    return Styler(cells, cell_ids=False).hide().format(str).format_index(heading, axis="columns")


# CSV and Markdown


def to_csv(frame: pd.DataFrame) -> str:
    def as_text(value: Any) -> Any:
        """Quote a name that starts like a formula, which a spreadsheet would run."""
        is_formula = isinstance(value, str) and value.startswith(tuple("=+-@\t\r"))
        return f"'{value}" if is_formula else value

    frame = frame.rename(columns=as_text)
    text = [name for name in frame.columns if not pd.api.types.is_numeric_dtype(frame[name])]
    frame[text] = frame[text].astype(object).map(as_text)
    return frame.to_csv(index=False, float_format="%.10g", lineterminator="\n")


def to_markdown(table: Table) -> str:
    def line(cells: Sequence[str]) -> str:
        return f"| {' | '.join(map(_escape_markdown, cells))} |"

    def paragraph(text: str) -> str:
        """Also escape what would make the line a heading or a list."""
        return re.sub(r"^(?=[#+=-])|^(\d+)(?=[.)] )", r"\1\\", _escape_markdown(text))

    rule = [":--" if name in table.text_columns else "--:" for name in table.header]
    grid = "\n".join(map(line, (table.full_header, rule, *table.rows)))
    title, *notes = map(paragraph, (table.title, *table.warnings, *table.notes))
    return "\n\n".join([title, grid, *notes]) + "\n"


def _escape_markdown(text: str) -> str:
    text = " ".join(text.split())
    return re.sub(r"([\\`*|<>&~$]|(?<![^\W_])_|_(?![^\W_])|\](?=\())", r"\\\1", text)


# The terminal

TERMINAL_WIDTH = 100
_NARROWEST_TEXT, _LONGEST_WORD = 24, 40  # text wraps to the first; a word folds at the second


def to_terminal(table: Table, *, notes: bool = True) -> Group:
    """Return the table in 100 columns, in several grids if that is what keeps its numbers whole."""

    def paragraph(text: str, style: str) -> RenderableType:
        return Constrain(Text(printable(text), style), TERMINAL_WIDTH)

    table = table.for_terminal or table
    parts = [paragraph(table.title, "bold"), Text()]
    for columns in split_columns(table, TERMINAL_WIDTH):
        parts += [Constrain(_grid(table, columns), TERMINAL_WIDTH), Text()]
    parts += [paragraph(warning, "yellow") for warning in table.warnings]
    parts += [paragraph(note, "dim") for note in table.notes if notes]
    return Group(*parts)


def printable(text: str) -> str:
    """Replace control characters, which a terminal would take for commands."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text)


def split_columns(table: Table, width: int) -> list[list[int]]:
    """Divide the columns into parts that fit in `width` characters. Each names its rows."""
    needed = [least + 1 for least, _ in _widths(table)]
    key = table.header.index("variant") if "variant" in table.header[:2] else 0
    parts = [list(range(key + 1))]
    for column in range(key + 1, len(needed)):
        if parts[-1][-1] != key and sum(needed[c] for c in (*parts[-1], column)) > width + 1:
            parts.append([key])
        parts[-1].append(column)
    return parts


def _widths(table: Table) -> list[tuple[int, int]]:
    """Return the least and the natural width of each column. A heading wraps between words."""
    natural, wraps, longest_word = [], [], _NARROWEST_TEXT
    columns = zip(table.header, table.full_header, table.cells.to_numpy().T, strict=True)
    for own_name, name, cells in columns:
        natural.append(max(map(cell_len, [" ", *name.split(), *cells])))
        wraps.append(own_name in table.text_columns or natural[-1] > _LONGEST_WORD)
        if wraps[-1]:
            longest_word = max(longest_word, *map(cell_len, " ".join([name, *cells]).split(" ")))
    # rich narrows the widest columns first, so all that wrap end up equally wide.
    text = min(longest_word, _LONGEST_WORD)
    return [(min(w, text) if wrap else w, w) for w, wrap in zip(natural, wraps, strict=True)]


def _grid(table: Table, columns: list[int]) -> rich.table.Table:
    header, widths = table.full_header, _widths(table)
    unwrapped = sum(max(widths[column][1], cell_len(header[column])) + 2 for column in columns)
    has_room = unwrapped <= TERMINAL_WIDTH
    padding = (0, int(has_room), 0, 0)
    grid = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, padding=padding)
    for column in columns:
        least, natural = widths[column]
        grid.add_column(
            Text(printable(header[column])),
            justify="left" if table.header[column] in table.text_columns else "right",
            width=natural if least == natural and not has_room else None,
            overflow="fold",
        )
    for row in table.rows:
        grid.add_row(*(Text(printable(row[column])) for column in columns))
    return grid


# LaTeX

_MOST_ROWS_IN_A_FLOAT = 44
_LONGEST_LINE = 42  # in characters; a longer cell is set as a paragraph
_LANDSCAPE_WIDTH = 180  # the characters that a page holds on its side, with its margins
_SMALL = r"\scriptsize\setlength{\tabcolsep}{3pt}"

_MATH_SYMBOLS = {
    **{"±": "pm", "×": "times", "·": "cdot", "≈": "approx", "≤": "leq", "≥": "geq", "→": "to"},
    **{"Δ": "Delta", "α": "alpha", "ε": "epsilon", "ρ": "rho", "µ": "mu", "μ": "mu"},
    **{"√": "surd", "∞": "infty", "†": "dagger", "≠": "neq"},
    **{"▲": "bigtriangleup", "▼": "bigtriangledown"},
}
_LATEX_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"$\\{name}$" for character, name in _MATH_SYMBOLS.items()},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"},
    **{"`": r"\textasciigrave{}", "“": "``", '"': "''", "…": r"\dots{}"},
    **{"²": "$^2$", "³": "$^3$", "−": "$-$", "–": "--"},
}
_PDFLATEX_LETTERS = set("ÀÁÂÃÄÅÆÇÈÉÊËÌÍÎÏÑÒÓÔÕÖØÙÚÛÜÝßàáâãäåæçèéêëìíîïñòóôõöøùúûüýÿČčŁłŒœŘřŠšŽž")
_PAPERS_HEADINGS = {
    **{"N": "$N$", "h": "$h$", "d_k": "$d_k$", "d_v": "$d_v$"},
    **{"d_model": r"$d_\mathrm{model}$", "d_ff": r"$d_\mathrm{ff}$"},
    **{"P_drop": r"$P_\mathrm{drop}$", "ε_ls": r"$\epsilon_\mathrm{ls}$"},
}


def to_latex(table: Table) -> str:
    """Return a float, or a longtable on landscape pages if the rows would not fit on one page."""
    caption = f"{escape_latex(table.title)}."
    notes = [rf"{escape_latex(note)}\par" for note in (*table.warnings, *table.notes)]
    if len(table.cells) <= _MOST_ROWS_IN_A_FLOAT:
        lines = [
            r"% Needs \usepackage{booktabs}; with graphicx, a wide table shrinks to fit the page.",
            r"\begin{table}",
            rf"\caption{{{caption}}}",
            rf"\smallskip\centering{_SMALL}",
            rf"\sbox0{{{_tabular(table, range(len(table.header)))}}}",
            r"\ifdim\wd0>\linewidth\ifdefined\resizebox",
            r"\sbox0{\resizebox{\linewidth}{!}{\usebox0}}\fi\fi",
            r"\usebox0\par\smallskip\raggedright",
            *notes,
            r"\end{table}",
        ]
    else:
        parts = split_columns(table, _LANDSCAPE_WIDTH)
        lines = [
            r"% Needs \usepackage{booktabs,longtable,pdflscape}, and a page of one column.",
            rf"\begin{{landscape}}{_SMALL}",
            r"\setlength{\LTleft}{0pt plus 1fill minus 1fill}\setlength{\LTright}{\LTleft}",
            *(_tabular(table, part, environment="longtable", caption=caption) for part in parts),
            r"\raggedright",
            *notes,
            r"\end{landscape}",
        ]
    return "\n".join(lines) + "\n"


def _tabular(table: Table, columns: Sequence[int], **options: Any) -> str:
    cells = pd.DataFrame(table.cells.to_numpy()).map(_latex_cell)
    starts = table.group_starts()
    if table.header[0] == "group":  # a group is named once
        cells.loc[cells.index[1:].difference(starts), 0] = ""
    # Without the braces, a longtable's \midrule would take a label such as (A) for its argument.
    cells.loc[starts, 0] = "\\midrule\n{}" + cells.loc[starts, 0]
    align = ["l" if name in table.text_columns else "r" for name in table.header]
    styler = _styler(cells[list(columns)], list(map(_latex_heading, table.header, align)))
    column_format = "".join(align[column] for column in columns)
    return styler.to_latex(column_format=column_format, hrules=True, **options).rstrip()


def _latex_heading(name: str, align: str) -> str:
    """Break a long heading before its last word, so that it does not widen a column of numbers."""
    top, _, bottom = name.rpartition(" ")
    if top and len(name) > 8 and align == "r":
        return rf"\shortstack[r]{{{escape_latex(top)}\\{escape_latex(bottom)}}}"
    return _PAPERS_HEADINGS.get(name) or escape_latex(name)


def _latex_cell(text: str) -> str:
    if len(text) <= _LONGEST_LINE:
        return escape_latex(text)
    return rf"\parbox[t]{{20em}}{{\raggedright {escape_latex(text)}\strut}}"


def escape_latex(text: str) -> str:
    """Escape more than Styler does, which leaves `<`, `|` and letters that pdflatex stops at."""

    def escape(character: str) -> str:
        if character in _LATEX_ESCAPES:
            return _LATEX_ESCAPES[character]
        if " " <= character <= "~" or character in _PDFLATEX_LETTERS:
            return character
        code = f"(U+{ord(character):04X})"
        is_control = character <= "\x9f"
        return code if is_control else rf"\ifdefined\Umathchar {character}\else{code}\fi{{}}"

    text = unicodedata.normalize("NFC", " ".join(text.split()))
    text = re.sub(r'(?<!\S)"(?=\S)', "“", text)
    text = re.sub(r"(?<![\w-])-(?=\d)", "−", text)
    return "".join(map(escape, text))


# HTML

_LONGEST_UNWRAPPED = 16
_PAGE_WIDTH = 150  # the characters that a table has room for in a window of 1,280 pixels


def to_html(table: Table) -> str:
    """Return a `<table>` for the style sheet, or several if its numbers would not fit the page."""
    cells, headings = pd.DataFrame(table.cells.to_numpy()).map(html.escape), table.full_header
    classes = cells.map(lambda text: "long " * (len(text) > _LONGEST_UNWRAPPED))
    classes.loc[table.group_starts()] += "first "
    for column, name in enumerate(table.header):
        kind = "text" if name in table.text_columns else "number"
        classes[column] += kind
        headings[column] = f'<button class="{kind}">{html.escape(headings[column])}</button>'
        if name.endswith(("verdict", "finding")):
            cells[column] = cells[column].map(_badge)
    return "".join(
        _styler(cells[part], headings).set_td_classes(classes[part]).to_html(table_uuid="table")
        for part in split_columns(table, _PAGE_WIDTH)
    ).replace(' id="T_table"', "")


def render(template: str, **values: Any) -> str:
    """Fill one of the HTML templates, escaping every value."""
    return _templates().get_template(template).render(values)


@cache
def _templates() -> jinja2.Environment:
    """It keeps the compiled templates, which the live page fills every two seconds."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("ablations.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["to_html"] = to_html
    return environment


def _badge(text: str) -> str:
    word, _, remark = text.partition(":")
    return f'<span class="badge" data-is="{word}">{word}</span>{remark}' if text else ""
