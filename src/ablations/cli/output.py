"""What the commands print. Results go to stdout, progress and advice to stderr."""

import json
import shutil
import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any

import rich.box
import rich.table
from rich.console import Console
from rich.text import Text

from ablations.errors import UserError
from ablations.records import Study

_TABLE_WIDTH = 100


def console(*, stderr: bool = False) -> Console:
    """Never narrower than a table, as a cut-off number is a wrong number."""
    width = max(shutil.get_terminal_size().columns, _TABLE_WIDTH)
    return Console(stderr=stderr, width=width, markup=False, highlight=False, emoji=False)


def show_json(content: Any) -> None:
    print(json.dumps(content, indent=1))


def show_table(study: Study, split: str = "dev", *, stderr: bool = False) -> None:
    """Write the study's table, and print it."""
    # Not at the top: a run can start half a second sooner without pandas and scipy.
    from ablations.reports.render import to_terminal, write_table
    from ablations.reports.table3 import build_table

    table = build_table(study, split)
    paths = write_table(study, table, split)
    console(stderr=stderr).print(to_terminal(table))
    print(f"Written to {paths[0].with_suffix('')}.{{csv,md,tex}}\n", file=sys.stderr)


def rebuild_tables(name: str | None, split: str) -> None:
    studies = Study.existing(name)
    if split == "test":
        studies = [
            s for s in studies if any("test_bleu" in r.metrics for r in s.records().values())
        ]
        if not studies:
            raise UserError(
                "no run has test scores; repeat the sweep with data.test=true to add them"
            )
    for study in studies:
        show_table(study, split)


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
