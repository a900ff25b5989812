"""A table as people read it, apart from any format."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd


@dataclass(frozen=True)
class Table:
    """Every string is plain text; each format escapes it."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    frame: pd.DataFrame
    """The unrounded numbers, which are what the CSV holds."""
    notes: Sequence[str] = ()
    words: Collection[str] = ()
    """The headers of columns that hold words. These are set left and may wrap; numbers never do."""
    groups: Sequence[str] = ()
    """One for each row. A rule is drawn where it changes."""
    keys: int = 1
    """How many leading columns name a row. A table that is cut in two repeats them."""
    warnings: Sequence[str] = ()
    """Notes that a reader must not miss."""
    narrow: "Table | None" = None
    """A form with fewer columns, for the terminal."""
    continued: "Table | None" = None
    """Further columns, which the terminal prints below."""
    paged: "Table | None" = None
    """A form with fewer columns, for LaTeX and the report."""
    spans: Mapping[int, range] = field(default_factory=dict)
    """For a row, columns whose first cell runs across the others, which are empty."""

    def starts_group(self, row: int) -> bool:
        return 0 < row < len(self.groups) and self.groups[row] != self.groups[row - 1]


def cell(template: str, *values: Any) -> str:
    """`template` filled with `values`; empty if one of them is missing."""
    return "" if any(map(pd.isna, values)) else template.format(*values)
