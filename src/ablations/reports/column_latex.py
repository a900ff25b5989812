"""A table as LaTeX that fits a column of a two-column paper, or else its page, with booktabs alone.

Without graphicx nothing can be scaled, so the table has a font size of its own, and its width is
estimated here. Widths are in points, and are those of Computer Modern, which is wider than Times.
"""

import logging
import math
import re
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

from ablations.reports.writers import Table, escape_latex

_COLUMN, _PAGE = 219, 455  # in the ACL's style, which has the narrowest of the common ones
_HEIGHT, _LINE, _CAPTION = 520, 11, 80  # the last is the area of a character
_GAP, _MARK, _NAMES = 6, 9, 48  # names wrap, but not to less than this
_SMALL = 0.88  # the width of a deviation or an interval, against the text's
_CHARACTERS = dict.fromkeys(" .,:;[]il|'", 2.5) | dict.fromkeys("+-±=%Δ", 6.7)
_CHARACTERS |= dict.fromkeys("mwMW", 8.8)
_NUMBER_AND_DETAIL = re.compile(r"(\S+) (± \S+|\[\S+, \S+\])")

log = logging.getLogger(__name__)


class _Cell(NamedTuple):
    text: str
    detail: str = ""  # a score's deviation or a difference's interval, which is set smaller
    mark: str = ""  # of a verdict

    def lines(self, *, is_stacked: bool) -> list[str]:
        """Return its LaTeX: one line, or two with the detail below."""
        text, detail = escape_latex(self.text), escape_latex(self.detail)
        detail = detail and rf"\detail{{{detail}}}"
        mark = rf"\verdict{{{escape_latex(self.mark)}}}" if self.mark else ""
        if is_stacked:
            return [text + mark, detail]
        return [r"\,".join(filter(None, [text, detail])) + mark]

    def width(self, *, is_stacked: bool) -> float:
        text, detail = _width(self.text) + _MARK * bool(self.mark), _SMALL * _width(self.detail)
        return max(text, detail) if is_stacked else text + 1.5 + detail


class _Column(NamedTuple):
    span: str
    heading: str
    align: str
    cells: list[_Cell]


def to_column_latex(table: Table) -> str:
    """Return the narrowest float that has room, with the title and the warnings as its caption."""
    names, columns = table.cells.iloc[:, 0].tolist(), _columns(table)
    caption = " ".join([table.title, *table.warnings])
    room, is_stacked, left = _layout([table.header[0], *names], columns, caption)
    wraps = max(map(_width, names)) > left
    align = f"p{{{left:.0f}pt}}" if wraps else "l"
    align += "".join(column.align for column in columns)
    header = _line(map(escape_latex, [table.header[0], *(each.heading for each in columns)]))
    lines = [r"\toprule", *_spans(["", *(each.span for each in columns)]), header, r"\midrule"]
    for row, name in enumerate(names):
        lines += [r"\addlinespace"] * (row in table.group_starts())
        first = rf"\raggedright {_breakable(name, left)}" if wraps else escape_latex(name)
        first = "{}" * first.startswith("(") + first  # or a rule above would take it for its own
        cells = (column.cells[row].lines(is_stacked=is_stacked) for column in columns)
        lines += map(_line, zip([first, ""], *cells, strict=False))
    environment = "table" if room == _COLUMN else "table*"
    caption = escape_latex(caption).replace(r"\textbar{}", r"$|$\allowbreak{}")  # in a signature
    lines = [
        r"% Needs \usepackage{booktabs}.",
        rf"\begin{{{environment}}}[t]",
        r"\centering",
        rf"{{\fontsize{{8}}{{10}}\selectfont\setlength{{\tabcolsep}}{{{_GAP // 2}pt}}%",
        r"\def\detail#1{{\fontsize{6}{7}\selectfont#1}}%",
        rf"\def\verdict#1{{\makebox[{_MARK}pt][r]{{#1}}}}%",
        rf"\begin{{tabular}}{{@{{}}{align}@{{}}}}",
        *lines,
        r"\bottomrule",
        r"\end{tabular}}",
        rf"\sloppy\caption{{{caption}}}",
        rf"\end{{{environment}}}",
    ]
    return "\n".join(lines) + "\n"


def _layout(names: list[str], columns: list[_Column], caption: str) -> tuple[int, bool, float]:
    """Return the float's width, whether details go below their numbers, and the names' width."""
    widths = list(map(_width, names))
    for room in (_COLUMN, _PAGE):
        heights = {}
        for is_stacked in (False, True):
            left = room - _width_of(columns, is_stacked=is_stacked)
            if left >= min(_NAMES, max(widths)):
                lines = sum(math.ceil(width / left) + is_stacked for width in widths)
                heights[room, is_stacked, left] = _LINE * lines + _CAPTION * len(caption) / room
        if heights and min(heights.values()) <= _HEIGHT:
            break
    else:
        log.warning("the table is larger than a page; choose fewer rows, columns or metrics")
    return min(heights, key=heights.__getitem__, default=(_PAGE, True, _NAMES))


def _columns(table: Table) -> list[_Column]:
    """Return the columns after the names. One without a heading marks the column before it."""
    columns: list[_Column] = []
    for span, heading, *texts in [*zip(table.spans, table.header, *table.rows, strict=True)][1:]:
        if heading:
            align = "l" if heading in table.text_columns else "r"
            columns.append(
                _Column(span, heading.removesuffix(" [95%]"), align, [*map(_cell, texts)])
            )
        else:
            cells = columns[-1].cells
            cells[:] = [cell._replace(mark=mark) for cell, mark in zip(cells, texts, strict=True)]
    return columns


def _cell(text: str) -> _Cell:
    found = _NUMBER_AND_DETAIL.fullmatch(text)
    return _Cell(found[1], found[2].replace("± ", "±")) if found else _Cell(text)


def _line(cells: Iterable[str]) -> str:
    return " & ".join(cells) + r" \\"


def _spans(spans: Sequence[str]) -> list[str]:
    """Return the line of headings that stand over several columns, and the rules below them."""
    cells, rules, start = [], "", 1
    for span, columns in groupby(spans):
        count = len(list(columns))
        cells.append(rf"\multicolumn{{{count}}}{{c}}{{{escape_latex(span)}}}")
        rules += rf"\cmidrule(l){{{start}-{start + count - 1}}}" * bool(span)
        start += count
    return [_line(cells), rules] if any(spans) else []


def _breakable(name: str, room: float) -> str:
    """Let a name wrap after each `=` and `_`, and anywhere in a piece that is wider than a line."""

    def word(text: str) -> str:
        pieces = re.findall(r"[^=_]+[=_]?|[=_]", text)
        pieces = [part for each in pieces for part in (each if _width(each) > room else [each])]
        return r"\allowbreak{}".join(map(escape_latex, pieces))

    return " ".join(map(word, name.split()))


def _width_of(columns: Sequence[_Column], *, is_stacked: bool) -> float:
    def width(column: _Column) -> float:
        cells = (cell.width(is_stacked=is_stacked) for cell in column.cells)
        return _GAP + max(_width(column.heading), *cells)

    spans = groupby(columns, key=lambda column: column.span)
    return sum(max(_GAP + _width(span), sum(map(width, own))) for span, own in spans)


def _width(text: str) -> float:
    def width(character: str) -> float:
        if character in _CHARACTERS:
            return _CHARACTERS[character]
        if character.isascii():
            return 6.4 if character.isupper() else 4.25 if character.isdigit() else 4.5
        return 40 if "U+" in escape_latex(character) else 6.7  # pdflatex spells out what it lacks

    return sum(map(width, text))
