"""Table 1 and its plots, from stored measurements alone."""

from pathlib import Path

import pandas as pd

from ablations.errors import UserError
from ablations.reports.figures import Plot
from ablations.reports.table import Table
from ablations.reports.table1 import plots, tables
from ablations.reports.table1.scores import scores_in
from ablations.store import measurements
from ablations.store.records import RESULTS, Study

_DEFAULT = "complexity"
"""The folder under `results/` for measurements that belong to no study."""


def folder_of(study: str | None) -> Path:
    return Study(_DEFAULT if study is None else study).results


def folders() -> list[Path]:
    """Those that hold measurements."""
    return sorted(path.parent for path in RESULTS.glob(f"*/{measurements.FILE}"))


def build(folder: Path) -> tuple[dict[str, Table], list[Plot]] | None:
    """The tables by file stem, and the plots. None if `folder` holds no measurements."""
    if (found := measurements.load(folder)) is None:
        return None
    by_stem = {
        "table1": tables.orders(found, scores_in(folder)),
        "table1-cost": tables.costs(found),
        "table1-crossover": tables.crossovers(found),
    }
    return by_stem, plots.all_of(found)


def frame(study: str | None = None) -> pd.DataFrame:
    """The columns of `table1.csv`: of a study, or else of `results/complexity/`.

    With no study named, measurements that are the only ones serve wherever they lie.
    """
    folder, others = folder_of(study), folders()
    if study is None and len(others) == 1:
        (folder,) = others
    if built := build(folder):
        return built[0]["table1"].frame
    option = "" if folder.name == _DEFAULT else " with this --study"
    instead = f", or choose from {', '.join(other.name for other in others)}" if others else ""
    raise UserError(f"{folder} has no measurements; run `ablations complexity`{option}{instead}")
