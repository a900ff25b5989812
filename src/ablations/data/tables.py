"""Pairs from tables: CSV, TSV and their kin, as programs write them, and Excel's workbooks."""

import csv
import logging
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from operator import itemgetter
from typing import IO, Any

from ablations.config.schema import DataConfig
from ablations.config.text import MAX_LINE, File, read_lines
from ablations.data import columns, headers
from ablations.data.headers import MOST_TITLES, Row
from ablations.errors import UserError

_HEAD, _MOST_LINES_A_ROW = 200, 100
# The csv module refuses a carriage return inside a line. No decoded text holds this stand-in.
_RETURN = "\ud800"
_QUOTED = r'"(?:[^"]|"")*+"'
_CELL = rf'(?:{_QUOTED}|[^"\t\n]*+)'
_WRITTEN_ROW = re.compile(rf"{_CELL}(?:\t{_CELL})*+")

log = logging.getLogger(__name__)


def read_table(path: File, data: DataConfig) -> Iterator[Sequence[str]]:
    start = list(islice(read_lines(path, data.encoding), _HEAD))
    if not "".join(start).strip():
        return iter(())
    delimiter = data.delimiter or _delimiter(path, start, data)
    quoted = data.quoted
    if quoted is None:
        quoted = delimiter != "\t" or _uses_quotes(read_lines(path, data.encoding))
    rows = _rows(path, read_lines(path, data.encoding), delimiter, quoted)
    return _chosen_cells(str(path), rows, data, "tab" if delimiter == "\t" else f'"{delimiter}"')


def read_workbook(path: File, file: IO[bytes], data: DataConfig) -> Iterator[Sequence[str]]:
    """Read the sheets whose headers name the two sides, or else the first that has a table."""
    import openpyxl
    from openpyxl.cell.cell import ERROR_CODES
    from openpyxl.utils.escape import unescape

    def rows(sheet: Any) -> Iterator[Row]:
        sheet.reset_dimensions()  # some programs state them wrongly
        for line, values in enumerate(sheet.values, 1):
            cells = [
                "" if value in (None, *ERROR_CODES) else unescape(str(value)) for value in values
            ]
            while cells and not cells[-1].strip():
                cells.pop()
            if cells:
                yield line, cells

    with warnings.catch_warnings(action="ignore"):  # of styles, which are not read
        sheets = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
    tops = {
        sheet: list(islice(rows(sheet), MOST_TITLES))
        for sheet in sheets
        if sheet.sheet_state == "visible"
    }
    tops = {sheet: top for sheet, top in tops.items() if any(len(row) > 1 for _, row in top)}
    named = [x for x, top in tops.items() if any(columns.by_name(row, data) for _, row in top)]
    for sheet in tops:
        if sheet in (named or [*tops][:1]):
            yield from _chosen_cells(f"{path}[{sheet.title}]", rows(sheet), data, None)
        else:
            log.warning('%s: the sheet "%s" has no header, and is left out', path, sheet.title)


def _chosen_cells(
    path: str, rows: Iterator[Row], data: DataConfig, sign: str | None
) -> Iterator[Sequence[str]]:
    """`sign` names the delimiter. A workbook has none, so its rows cannot have slipped."""
    line, names, head = headers.split_off(path, list(islice(rows, _HEAD)), data)
    if not head:
        return
    chosen = columns.choose(names, [cells for _, cells in head], data, f"{path}:{line}")
    width = len(names) if names else Counter(len(cells) for _, cells in head).most_common(1)[0][0]
    needed, take = max(chosen) + 1, itemgetter(*chosen)
    # A row wider than its header may have slipped, so that the names no longer hold.
    by_number = columns.numbers(data)
    for line, cells in chain(head, rows):
        if not sign:
            if cells != names:
                yield take(cells + [""] * needed)
        elif len(cells) < needed:
            if "".join(cells).strip():
                raise UserError(
                    f"{path}:{line}: {len(cells)} column(s) where {needed} are needed; "
                    f'add the missing {sign}, or check "data.delimiter" and "data.quoted"'
                )
        elif len(cells) > width and not by_number and "".join(cells[width:]).strip():
            raise UserError(
                f"{path}:{line}: {len(cells)} columns where other rows have {width}; if a sentence "
                f'holds a {sign}, quote it; to ignore the rest of a row, set "data.columns" to two '
                "numbers"
            )
        elif cells != names:  # files joined by `cat` repeat their header
            yield take(cells)


def _rows(path: File, lines: Iterable[str], delimiter: str, quoted: bool) -> Iterator[Row]:
    """Yield all but blank lines. A line that has its delimiters is a row, even with empty cells."""
    as_they_are = enumerate((line.split(delimiter) for line in lines), 1)
    rows = _unquoted(path, lines, delimiter) if quoted else as_they_are
    return ((line, cells) for line, cells in rows if len(cells) > 1 or "".join(cells).strip())


def _unquoted(path: File, lines: Iterable[str], delimiter: str) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    hidden = (line.rstrip(" ").replace("\r", _RETURN) + "\n" for line in lines)
    reader, line = csv.reader(hidden, delimiter=delimiter, skipinitialspace=True, strict=True), 1
    try:
        for cells in reader:
            yield line, [cell.replace(_RETURN, "\r") for cell in cells]
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{path}:{line}: a quoted cell does not end as it should ({error}); double the quotes "
            'inside it, or if quotes are just text in this file, set "data.quoted" to false'
        ) from None


def _delimiter(path: File, start: list[str], data: DataConfig) -> str:
    """Choose the delimiter that reveals a header, or else cuts most rows into as many cells."""
    scores = {}
    for delimiter in "\t,;|":
        rows: list[list[str]] = []
        with suppress(UserError):  # the wrong one, or the sample ends inside a cell
            for _, cells in _rows(path, start, delimiter, quoted=delimiter != "\t"):
                rows.append(cells)
        if any(columns.by_name(cells, data) for cells in rows[:MOST_TITLES]):
            return delimiter
        widths = Counter(len(cells) for cells in rows if len(cells) > 1)
        agreeing = widths.total() if delimiter == "\t" else max(widths.values(), default=0)
        scores[delimiter] = agreeing / sum(bool(line.strip()) for line in start)
    best = [delimiter for delimiter, score in scores.items() if score == max(scores.values())]
    if scores["\t"] >= 0.5:
        return "\t"
    if scores[best[0]] < 0.5:
        raise UserError(
            f"{path}:1: expected a pair on each line, parted by a tab, comma or semicolon; set "
            '"data.delimiter", or give two aligned files together, as in [a.en, a.de]'
        )
    if len(best) > 1:
        raise UserError(
            f'{path}:1: either "{best[0]}" or "{best[1]}" could part its columns; '
            'set "data.delimiter"'
        )
    return best[0]


def _uses_quotes(lines: Iterator[str]) -> bool:
    """Return whether a CSV writer made this TSV file. In most, a quote is part of its sentence.

    A writer leaves no quote outside a quoted cell, and quotes either every cell or those that need
    it. So one stray quote settles the matter, wherever it is.
    """
    needed, bare_rows, quoted_rows = False, 0, 0
    for line in lines:
        if '"' not in line:
            bare_rows += "\t" in line.strip()
            continue
        row = [line]
        while sum(x.count('"') for x in row) % 2 and len(row) < _MOST_LINES_A_ROW:
            row.append(next(lines, ""))
        text = "\n".join(row).rstrip(" ")
        if not _WRITTEN_ROW.fullmatch(text):
            return False
        outside = re.sub(_QUOTED, "", text)
        if all(x.count("\t") >= max(outside.count("\t"), 1) for x in row) and (
            len(row) > 1 or "\t" not in outside
        ):
            return False  # whole rows, between a quote that opens and another that closes
        needed |= any(re.search('["\t\n\r]', cell[1:-1]) for cell in re.findall(_QUOTED, text))
        is_bare = re.search(r"[^\W\d]", outside) is not None
        bare_rows, quoted_rows = bare_rows + is_bare, quoted_rows + (not is_bare)
    return needed or (quoted_rows > bare_rows and bare_rows <= 1)  # the header may be bare
