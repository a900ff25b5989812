"""The table of verdicts on a CSV file of scores, which any program may have made."""

import csv
import re
from pathlib import Path

import pandas as pd

from ablations.config.text import read_lines
from ablations.errors import UserError
from ablations.reports import formatting
from ablations.reports.writers import Table
from ablations.stats import frames

_HEADER = re.compile(r"(^|[,;\t|])\W*variant\W*([,;\t|]|$)", re.IGNORECASE)


def judge_file(path: Path, base: str, margin: float | None, *, lower_is_better: bool) -> Table:
    scores = _read(path)
    try:
        frame = frames.judge_in_full(scores, base, margin, lower_is_better)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    style = {"decimals": formatting.decimals_for(frame["score"])}
    rows = [row | style for row in formatting.rows_of(frame)]
    cells = {
        "variant": [row["variant"] for row in rows],
        "n": [str(row["seeds"]) for row in rows],
        "score": [formatting.score(row) for row in rows],
        "Δ [95%]": [formatting.difference(row) for row in rows],
        "p_adj": [formatting.p_value(row["p_adj"]) for row in rows],
        "verdict": [formatting.verdict(row) for row in rows],
    }
    noise = "seed noise and the choice of items" if "item" in scores else "seed noise"
    same = (
        "No row is same without --margin."
        if margin is None
        else f"Same: the 90% interval lies within ±{margin:g}."
    )
    return Table(
        f"Differences from {base} in {path}",
        frame[frames.COLUMNS.split()],
        pd.DataFrame(cells),
        text_columns=("variant", "verdict"),
        notes=[f"Intervals are for {noise}. {same}", *formatting.detectable(rows)],
    )


def _read(path: Path) -> pd.DataFrame:
    """Return the fields as text, by the number of their line. Empty rows are left out."""
    lines = list(read_lines(path))
    headers = (n for n, line in enumerate(lines) if _HEADER.search(line))
    start = next(headers, 0)
    delimiter = max(",;\t|", key="".join(lines[start : start + 1]).count)
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    rows = {}
    try:
        header = [name.strip().lower() for name in next(reader, [])]
        for row in reader:
            rows[start + reader.line_num] = [field.strip() for field in row]
    except csv.Error as error:
        raise UserError(f"{path}:{start + reader.line_num}: {error}; check its quotes") from None
    for line, row in rows.items():
        if any(row[len(header) :]):
            raise UserError(
                f"{path}:{line}: there are more fields than the header names; write numbers as "
                f'1.5, and put quotes around a name with "{delimiter}" in it'
            )
    fields = {line: dict(enumerate(row)) for line, row in rows.items() if any(row)}
    frame = pd.DataFrame.from_dict(fields, orient="index").reindex(columns=range(len(header)))
    return frame.mask(frame == "").set_axis(header, axis="columns").rename_axis("line")
