"""Table 3 and its tests in a terminal's 100 columns."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from rich.cells import cell_len

from ablations.reports import cells
from ablations.reports.cells import Line
from ablations.reports.table import Table
from ablations.reports.terminal import fits

Columns = dict[str, list[str]]

_GROUP_WIDTH = len("base")
_ONLY_BELOW = ("cost", "ΔBLEU [95%]", "needs")
"""What leaves the first grid when the settings need its room."""


class Layout(NamedTuple):
    settings: Columns
    across: Collection[int]
    """The rows that name their change in place of the settings, as the paper's (E) does."""


def with_settings(
    table: Table, lines: Sequence[Line], layouts: Sequence[Layout], scores: Columns
) -> Table:
    """The first layout that fits in one grid, else in two. If none does, variants are named."""
    return next(filter(fits, _forms(table, lines, layouts, scores)), named(table, lines, scores))


def named(table: Table, lines: Sequence[Line], columns: Columns) -> Table:
    """A variant's name stands for its settings, under a line for its group."""
    rows = []
    for index, (line, group) in enumerate(zip(lines, _new_groups(lines), strict=True)):
        if index and group:
            rows.append([_heading(group), *[""] * len(columns)])
        rows.append([_name(line), *_tight(columns, index)])
    return replace(table, header=["variant", *columns], rows=rows, keys=1)


def _forms(
    table: Table, lines: Sequence[Line], layouts: Sequence[Layout], scores: Columns
) -> Iterator[Table]:
    above = {name: column for name, column in scores.items() if name not in _ONLY_BELOW}
    below = {name: column for name, column in scores.items() if name in (*_ONLY_BELOW, "verdict")}
    for columns, rest in ((scores, None), (above, named(table, lines, below) if below else None)):
        for layout in layouts:
            yield replace(_laid_out(table, lines, layout, columns), continued=rest)


def _laid_out(table: Table, lines: Sequence[Line], layout: Layout, columns: Columns) -> Table:
    """Group and settings make one column of aligned text, as a terminal's cells cannot span."""
    settings = {name: column for name, column in layout.settings.items() if any(column[1:])}
    widths = [max(map(cell_len, [name, *column])) for name, column in settings.items()]

    def aligned(texts: Collection[str]) -> str:
        padded = (" " * (w - cell_len(text)) + text for text, w in zip(texts, widths, strict=True))
        return " ".join(padded)

    rows = []
    for index, (line, group) in enumerate(zip(lines, _new_groups(lines), strict=True)):
        if cell_len(group) > _GROUP_WIDTH:
            rows.append([_heading(group), *[""] * len(columns)])
            group = ""
        own = [column[index] for column in settings.values()]
        text = _name(line) if index in layout.across else aligned(own)
        rows.append([f"{group:{_GROUP_WIDTH}} {text}".rstrip(), *_tight(columns, index)])
    heading = f"{'':{_GROUP_WIDTH}} {aligned(settings)}"
    rows[0][0] = rows[0][0].ljust(len(heading))  # so that the heading is never wrapped
    return replace(table, header=[heading, *columns], rows=rows, words=[heading, *table.words])


def _new_groups(lines: Sequence[Line]) -> list[str]:
    """Each row's group, or nothing if it is that of the row above."""
    groups = [*map(cells.group, lines)]
    return [group * (group != last) for last, group in zip(["", *groups], groups, strict=False)]


def _heading(group: str) -> str:
    return group if group.startswith("(") else f"{group}:"


def _name(line: Line) -> str:
    is_layer = line["sweep"] == "layer_types"
    return line["variant"].replace("encoder_layer=", "") if is_layer else line["variant"]


def _tight(columns: Columns, row: int) -> list[str]:
    return [column[row].replace(", ", ",") for column in columns.values()]
