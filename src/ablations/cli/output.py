"""What the commands print. Results go to stdout, progress and advice to stderr."""

import json
import shlex
import shutil
import sys
from collections.abc import Sequence
from typing import Any

from rich.console import Console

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


def conclude(study: Study, sweeps: Sequence[str], *, stderr: bool = False) -> None:
    """What follows the last run of a sweep command."""
    show_table(study, stderr=stderr)
    mention_offline_runs(study)


def mention_offline_runs(study: Study) -> None:
    pattern = "*/wandb/offline-run-*"
    if any(study.runs.glob(pattern)):
        folder = shlex.quote(str(study.runs))
        print(f"W&B logged offline. To upload: wandb sync {folder}/{pattern}", file=sys.stderr)
