"""Pairs from delimited text: CSV, TSV and their kin, as programs and spreadsheets write them."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice, pairwise
from pathlib import Path

from ablations.config.schema import DataConfig
from ablations.data import columns
from ablations.errors import UserError
from ablations.text import MAX_LINE, read_lines

Row = tuple[int, list[str]]
"""The line that it begins on, and its cells."""

_HEAD, _MOST_TITLES, _MOST_LINES_A_ROW = 200, 20, 100
# The csv module refuses a carriage return inside a line. No decoded text holds this stand-in.
_RETURN = "\ud800"
_QUOTED = r'"(?:[^"]|"")*+"'
_CELL = rf'(?:{_QUOTED}|[^"\t\n]*+)'
_WRITTEN_ROW = re.compile(rf"{_CELL}(?:\t{_CELL})*+")


def read_table(path: Path, data: DataConfig) -> Iterator[tuple[str, str]]:
    start = list(islice(read_lines(path, data.encoding), _HEAD))
    if not "".join(start).strip():
        return
    delimiter = data.delimiter or _delimiter(path, start, data)
    quoted = data.quoted
    if quoted is None:
        quoted = delimiter != "\t" or _uses_quotes(read_lines(path, data.encoding))
    rows = _rows(path, read_lines(path, data.encoding), delimiter, quoted)
    line, names, head = _split_off_header(list(islice(rows, _HEAD)), data)
    if not head:
        return
    source, target = columns.choose(names, [cells for _, cells in head], data, f"{path}:{line}")
    width = len(names) if names else Counter(len(cells) for _, cells in head).most_common(1)[0][0]
    needed, sign = max(source, target) + 1, "tab" if delimiter == "\t" else f'"{delimiter}"'
    for line, cells in chain(head, rows):
        if len(cells) < needed:
            if "".join(cells).strip():
                raise UserError(
                    f"{path}:{line}: {len(cells)} column(s) where {needed} are needed; "
                    f'add the missing {sign}, or check "data.delimiter" and "data.quoted"'
                )
        elif len(cells) > width and not data.columns and "".join(cells[width:]).strip():
            raise UserError(
                f"{path}:{line}: {len(cells)} columns where other rows have {width}; if a sentence "
                f'holds a {sign}, quote it; to ignore the rest of a row, set "data.columns"'
            )
        elif cells != names:  # files joined by `cat` repeat their header
            yield cells[source], cells[target]


def _rows(path: Path, lines: Iterable[str], delimiter: str, quoted: bool) -> Iterator[Row]:
    """All but blank lines. A line that has its delimiters is a row, though its cells be empty."""
    rows = _unquoted(path, lines, delimiter) if quoted else _as_they_are(lines, delimiter)
    return ((line, cells) for line, cells in rows if len(cells) > 1 or "".join(cells).strip())


def _as_they_are(lines: Iterable[str], delimiter: str) -> Iterator[Row]:
    return enumerate((line.split(delimiter) for line in lines), 1)


def _unquoted(path: Path, lines: Iterable[str], delimiter: str) -> Iterator[Row]:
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


def _delimiter(path: Path, start: list[str], data: DataConfig) -> str:
    """The one that reveals a header, or else cuts most rows into the same number of cells."""
    scores = {}
    for delimiter in "\t,;|":
        rows: list[list[str]] = []
        with suppress(UserError):  # the wrong one, or the sample ends inside a cell
            for _, cells in _rows(path, start, delimiter, quoted=delimiter != "\t"):
                rows.append(cells)
        if any(columns.by_name(cells, data) for cells in rows[:_MOST_TITLES]):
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
    """Whether a CSV writer made this TSV file. In most, a quote is just a part of its sentence.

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


def _split_off_header(head: list[Row], data: DataConfig) -> tuple[int, list[str] | None, list[Row]]:
    """The line on which the table begins, its column names if any, and its first rows."""
    full = [n for n, (_, cells) in enumerate(head[:_MOST_TITLES]) if _filled(cells) > 1]
    if data.header is not False:
        # Further down, "source, target" is more likely a pair than a header.
        headers = [n for n in full[:4] if columns.by_name(head[n][1], data)]
        headers += [n for n in full[:1] if data.header or columns.is_header(head[n][1])]
        for n in headers:
            if data.header or not _recurs(head[n][1], head[n + 1 : n + 2]):
                return head[n][0], head[n][1], head[n + 1 :]
    first = _after_titles(head[: full[0] + 1]) if full else 0
    return (head[first][0] if head else 1), None, head[first:]


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _recurs(cells: list[str], below: list[Row]) -> bool:
    """Some tables name the language in every row: `eng, Go., deu, Geh.`"""
    return any(
        row != cells and any(a == b and a[:1].isalpha() for a, b in zip(cells, row, strict=False))
        for _, row in below
    )


def _after_titles(top: list[Row]) -> int:
    """Where the pairs begin, among the rows up to the first full one.

    A title that a spreadsheet has padded looks like a pair with an empty side. It is known by the
    empty row below it.
    """
    first = 0
    for n, ((line, cells), (next_line, _)) in enumerate(pairwise(top)):
        is_gap = not _filled(cells) or next_line > line + 1
        if is_gap or len(cells) == 1 or cells[0] == "sep=":
            first = n + 1
    return first
