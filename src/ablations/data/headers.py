"""Where a table's pairs begin: below its titles and its header, if it has any."""

import logging
from itertools import pairwise
from typing import NoReturn

from ablations.config.schema import DataConfig
from ablations.data import columns
from ablations.errors import UserError

Row = tuple[int, list[str]]
"""A row is the line that it begins on, and its cells."""

MOST_TITLES = 20
_MOST_FULL_TITLES = 3

log = logging.getLogger(__name__)


def split_off(
    path: str, head: list[Row], data: DataConfig
) -> tuple[int, list[str] | None, list[Row]]:
    """Return the line on which the table begins, its column names if any, and its first rows."""
    full = [n for n, (_, cells) in enumerate(head[:MOST_TITLES]) if _filled(cells) > 1]
    if (n := _header(path, head, full, data)) is not None:
        (line, names), rows = head[n], head[n + 1 :]
        return line, _with_row_names(names, rows), rows
    rows = head[_after_titles(head[: full[0] + 1]) if full else 0 :]
    if full and data.header is None:
        _question_top(path, rows)
    return (rows[0][0] if rows else 1), None, rows


def _header(path: str, head: list[Row], full: list[int], data: DataConfig) -> int | None:
    # The setting holds for all of a config's files, and may have been meant for another.
    if data.header is False:
        for line, cells in (head[n] for n in full[:1] if columns.by_name(head[n][1], data)):
            log.warning('%s:%d: "data.header" makes a pair of %s', path, line, columns.shown(cells))
        return None
    # Further down, "source, target" is more likely a pair than a header.
    named = [n for n in full[: _MOST_FULL_TITLES + 1] if columns.by_name(head[n][1], data)]
    for n in named + [n for n in full[:1] if data.header or columns.is_header(head[n][1], data)]:
        line, cells = head[n]
        if data.header:
            if _is_sentences(cells):
                log.warning('%s:%d: "data.header" skips this row, which has sentences', path, line)
            return n
        if _is_tagged_pair(cells, head[n + 1 : n + 2]):
            continue
        if any(_is_sentences(above) for _, above in head[:n]):
            raise UserError(
                f"{path}:{line}: this row is like a header, but has sentences above it; set "
                '"data.header" to true if the pairs begin below it, or to false if it is a pair'
            )
        return n
    return None


def _with_row_names(names: list[str], rows: list[Row]) -> list[str]:
    """R numbers the rows in a first column that its header leaves out."""
    numbered = all(len(cells) == len(names) + 1 and cells[0].isdigit() for _, cells in rows)
    return ["", *names] if numbered else names


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _is_sentences(cells: list[str]) -> bool:
    return sum(not columns.is_bare(cell) for cell in cells) > 1


def _is_tagged_pair(cells: list[str], below: list[Row]) -> bool:
    """Some tables name the languages beside the sentences: `eng, Go., deu, Geh.`"""
    return sum(" " in x.strip() and x.rstrip().endswith(".") for x in cells) > 1 or any(
        row != cells and any(a == b and a[:1].isalpha() for a, b in zip(cells, row, strict=False))
        for _, row in below
    )


def _gaps(rows: list[Row]) -> list[int]:
    """Return the rows that are empty, or have a blank line below them."""
    return [
        n
        for n, ((line, cells), (next_line, _)) in enumerate(pairwise(rows))
        if not _filled(cells) or next_line > line + 1 + "".join(cells).count("\n")
    ]


def _after_titles(top: list[Row]) -> int:
    """Return where the pairs begin, among the rows up to the first full one.

    A title that a spreadsheet has padded looks like a pair with an empty side. It is known by the
    empty row below it.
    """
    short = [n for n, (_, cells) in enumerate(top[:-1]) if len(cells) == 1 or cells[0] == "sep="]
    return max([*short, *_gaps(top)], default=-1) + 1


def _question_top(path: str, rows: list[Row]) -> None:
    """A first row that is unlike those below it may be a title or a header in words of its own."""
    (line, cells), below = rows[0], [cells for _, cells in rows[1:] if _filled(cells)]
    if _filled(cells) == 1 and cells[0].strip():
        _refuse_title(path, line, "a pair with an empty side")
    gaps = _gaps(rows)
    # Several gaps part documents.
    if gaps and gaps[-1] <= _MOST_FULL_TITLES and sum(map(_is_sentences, below)) > len(below) / 2:
        top = (cell for _, above in rows[: gaps[-1] + 1] for cell in above)
        if all(map(columns.is_bare, top)):
            _refuse_title(path, line, "a pair above an empty row")
    phrases = sum(any(len(cell.split()) > 1 for cell in row) for row in below)
    if all(len(x.split()) < 2 and columns.is_bare(x) for x in cells) and phrases > 0.9 * len(below):
        log.warning(
            '%s:%d: reading %s as a pair; set "data.header" to say whether it names the columns',
            *(path, line, columns.shown(cells)),
        )


def _refuse_title(path: str, line: int, otherwise: str) -> NoReturn:
    raise UserError(
        f"{path}:{line}: this row is either a title or {otherwise}; delete it if it is a title, "
        'or set "data.header" to false if it is a pair'
    )
