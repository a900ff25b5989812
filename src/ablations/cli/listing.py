"""Lists of runs, and where each stands."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import rich.box
import rich.table
from rich.text import Text

from ablations.cli.output import console
from ablations.records import Study


def show_runs(study: Study, runs: Sequence[dict[str, Any]]) -> None:
    grid = rich.table.Table("id", "variant", box=rich.box.SIMPLE_HEAD, pad_edge=False)
    for name in ("seed", "params"):
        grid.add_column(name, justify="right")
    grid.add_column("state")
    for run in runs:
        cells = run["id"], run["variant"], run["config"]["seed"], f"{run['params']:,}", run["state"]
        grid.add_row(*(Text(str(cell)) for cell in cells))
    states = ", ".join(f"{n} {state}" for state, n in Counter(r["state"] for r in runs).items())
    variants = len({run["variant"] for run in runs})
    console().print(
        grid, f'Study "{study.name}": {len(runs)} runs of {variants} variants; {states}.'
    )
