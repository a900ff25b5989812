"""A two-factor grid as a table with one factor down and the other across."""

import pandas as pd

from ablations.reports import cells
from ablations.reports.cells import Line
from ablations.reports.factors import Cross, cross
from ablations.reports.results import Results
from ablations.reports.table import Table


def pivots(results: Results) -> dict[str, Table]:
    """By the name of the sweep."""
    crosses = {name: cross(results, rows) for name, rows in results.sweeps().items() if name}
    return {name: _pivot(results, name, each) for name, each in crosses.items() if each}


def _pivot(results: Results, sweep: str, grid: Cross) -> Table:
    lines = results.lines
    points = [[None if row is None else lines[row] for row in across] for across in grid.rows]
    header = [grid.down.name, *(f"{grid.across.name}={label}" for label in grid.across.labels())]
    labelled = list(zip(grid.down.labels(), points, strict=True))
    rows = [[label, *map(_cell, across)] for label, across in labelled]
    frame = pd.DataFrame(
        [[label, *(line and line["bleu"] for line in across)] for label, across in labelled],
        columns=header,
    ).astype(dict.fromkeys(header[1:], "float64"))
    shown = [line for across in points for line in across if line]
    marks = [f"{line['variant']}: {line['note']}" for line in shown if line["note"]]
    frame["data"] = results.data
    frame["note"] = [
        "; ".join(f"{line['variant']}: {line['note']}" for line in across if line and line["note"])
        for across in points
    ]
    fixed = "".join(f", {cells.short_key(k)}={cells.setting(v)}" for k, v in grid.fixed.items())
    return Table(
        f'BLEU in the sweep "{sweep}"{fixed}: {results.where}',
        header,
        rows,
        frame,
        ["Mean ± standard deviation over seeds, and the verdict against base."],
        words=header,
        warnings=results.bleu_warnings(shown) + [f"{cells.MARK} {'; '.join(marks)}."] * bool(marks),
    )


def _cell(line: Line | None) -> str:
    if line is None:
        return ""
    verdict = "base" if line["sweep"] is None else line["verdict"]
    return " ".join(filter(None, [cells.bleu(line), verdict, cells.mark(line)]))
