"""A table in 100 columns. Words wrap, and a number is never cut."""

import re
from collections.abc import Iterator

import rich.box
import rich.console
import rich.constrain
import rich.table
from rich.cells import cell_len
from rich.text import Text

from ablations.reports.table import Table

WIDTH = 100
_NARROWEST_WORDS = 10


def to_terminal(table: Table, *, notes: bool = True) -> rich.console.Group:
    table = table.narrow or table
    parts = [table, table.continued] if table.continued else [table]
    grids = [_grid(part, columns) for part in parts for columns in _parts(part)]
    return rich.console.Group(
        _wrapped(table.title, "bold"),
        *(part for grid in grids for part in (Text(), grid)),
        Text(),
        *(_wrapped(warning, "yellow") for warning in table.warnings),
        *(_wrapped(note, "dim") for note in table.notes if notes),
    )


def fits(table: Table) -> bool:
    """In one grid, with no cell wrapped."""
    return sum(_full_width(table, column) + 1 for column in range(len(table.header))) <= WIDTH + 1


def printable(text: str) -> str:
    """Control characters in users' text would be commands to the terminal."""
    return "".join(" " if c < " " or "\x7f" <= c <= "\x9f" else c for c in text)


def _wrapped(text: str, style: str) -> rich.console.RenderableType:
    return rich.constrain.Constrain(Text(printable(text), style), WIDTH)


def _full_width(table: Table, column: int) -> int:
    """That of the widest cell, or of the heading's longest word."""
    texts = [*table.header[column].split(), *(row[column] for row in table.rows)]
    return max([1, *map(cell_len, texts)])


def _least_width(table: Table, column: int) -> int:
    full = _full_width(table, column)
    return min(full, _NARROWEST_WORDS) if table.header[column] in table.words else min(full, 60)


def _parts(table: Table) -> Iterator[list[int]]:
    """The columns of each of the grids that the table is cut into; nearly always there is one."""
    least = [_least_width(table, column) + 1 for column in range(len(table.header))]
    part = list(range(table.keys))
    for column in range(table.keys, len(table.header)):
        if len(part) > table.keys and sum(least[c] for c in (*part, column)) > WIDTH + 1:
            yield part
            part = list(range(table.keys))
        part.append(column)
    yield part


def _grid(table: Table, columns: list[int]) -> rich.table.Table:
    widths = {column: _full_width(table, column) for column in columns}
    least = {column: _least_width(table, column) for column in columns}
    gap = 2 if sum(widths.values()) + 2 * (len(columns) - 1) <= WIDTH else 1
    while (spare := WIDTH - sum(widths.values()) - gap * (len(columns) - 1)) < 0:
        wrappable = [column for column in columns if widths[column] > least[column]]
        widths[max(wrappable or columns, key=widths.__getitem__)] -= 1
    unwrapped = {c: max(widths[c], cell_len(table.header[c])) for c in columns}
    if sum(unwrapped.values()) - sum(widths.values()) <= spare:  # every heading in one line
        widths = unwrapped
    grid = rich.table.Table(
        box=rich.box.SIMPLE_HEAD, show_edge=False, padding=(0, gap - 1, 0, 0), pad_edge=False
    )
    for column in columns:
        name = table.header[column]
        grid.add_column(
            Text(printable(name)),
            justify="left" if name in table.words else "right",
            width=widths[column],
            overflow="fold",
        )
    for row in table.rows:
        grid.add_row(*(Text(_hanging(printable(row[c]), widths[c])) for c in columns))
    return grid


def _hanging(text: str, width: int) -> str:
    """Wrapped so that further lines, being indented, cannot be taken for rows."""
    if cell_len(text) <= width:
        return text
    lines = [""]
    for word in text.split():
        # A setting that is too long for a line breaks before its value, not within it.
        parts = re.split("(?<==)", word) if cell_len(word) >= width else [word]
        for part in (f" {parts[0]}", *parts[1:]):
            if lines[-1] and cell_len(lines[-1] + part) > width:
                lines.append(f" {part.lstrip()}")
            else:
                lines[-1] = lines[-1] + part if lines[-1] else part.lstrip()
    return "\n".join(lines)
