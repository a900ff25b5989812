"""What the commands print. Results go to stdout, progress and advice to stderr."""

import json
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console

from ablations.errors import UserError, suggest
from ablations.store.evaluations import SPLITS, Evaluations
from ablations.store.records import RESULTS, Study
from ablations.tracking import offline

# The functions import the reports: a run can start half a second sooner without pandas and scipy.
if TYPE_CHECKING:
    from ablations.reports.outputs import Tables
    from ablations.reports.table import Table

_TABLE_WIDTH = 100


def console(*, stderr: bool = False) -> Console:
    """Never narrower than a table, as a cut-off number is a wrong number."""
    width = max(shutil.get_terminal_size().columns, _TABLE_WIDTH)
    return Console(stderr=stderr, width=width, markup=False, highlight=False, emoji=False)


def show_json(content: Any) -> None:
    print(json.dumps(content, indent=1))


def show_table(study: Study, *, searches: bool = False, stderr: bool = False) -> None:
    """Write the study's tables and print Table 3. This is quick: it draws nothing.

    Without `searches` more is to follow, so the table's notes are kept for the end.
    """
    from ablations.reports.outputs import write_tables

    tables = write_tables(study, searches=searches)
    if study.grids() or len(tables.results.scored) > 1 or tables.results.scored[0].runs:
        _print([tables.table3], stderr=stderr, notes=searches)
    _print([*tables.searches.values()], stderr=stderr)


def show_all(study: Study, split: str, margin: float | None = None) -> None:
    """Write the study's tables, plots and report, and print the tables."""
    from ablations.reports import judging, outputs

    tables = outputs.write_tables(study, split, judging.BLEU_MARGIN if margin is None else margin)
    outputs.write_report(tables)
    _show(tables, tests=True)
    _say_where(tables)


def show_table1(folder: Path, most: int | None = None) -> None:
    """Write Table 1, the tables behind it and its plots, and print the first `most` tables."""
    from ablations.reports import outputs

    if section := outputs.write_table1(folder):
        _print(section.tables[:most])
        print(f"Written to {folder}/: table1*.{{csv,md,tex}}, plots/\n", file=sys.stderr)


def rebuild(name: str | None, split: str, margin: float) -> None:
    from ablations.reports import judging, table1

    judging.check_margin(margin)
    measured = [folder for folder in table1.folders() if name in (None, folder.name)]
    alone = [folder for folder in measured if split == "dev" and not Study(folder.name).exists()]
    for folder in alone:
        show_table1(folder, most=1)
    if alone and (name or not any(RESULTS.glob("*/study.json"))):
        return
    for study in _scored_on(Study.existing(name), split):
        show_all(study, split, margin)


def conclude(study: Study, sweeps: Sequence[str], *, stderr: bool = False) -> None:
    """What follows the last run of a sweep command."""
    from ablations import conclusion

    tables, logged = conclusion.conclude(study, sweeps, lambda each: _show(each, stderr=stderr))
    _say_where(tables)
    for name, address in logged.links().items():
        print(f"{name}: {address}", file=sys.stderr)
    mention_offline_runs(study)


def mention_offline_runs(study: Study) -> None:
    if advice := offline.advice(study.runs):
        print(advice, file=sys.stderr)


def _scored_on(studies: list[Study], split: str) -> list[Study]:
    evaluated = {study.name: Evaluations.names(study.results) for study in studies}
    if split == "test":
        studies = [
            s for s in studies if any("test_bleu" in r.metrics for r in s.records().values())
        ]
        if not studies:
            raise UserError(
                "no run has test scores; repeat the sweep with data.test=true to add them"
            )
    elif split != "dev":
        studies = [study for study in studies if split in evaluated[study.name]]
        if not studies:
            known = {*SPLITS, *(name for names in evaluated.values() for name in names)}
            raise UserError(f'unknown split "{split}"; {suggest(split, known)}')
    return studies


def _show(tables: "Tables", *, tests: bool = False, stderr: bool = False) -> None:
    shown = [] if tables.only_searches else [tables.table3]
    if tables.results.frame["verdict"].notna().any():
        shown += [tables.tests] * tests + [*tables.pivots.values()]
        if (tables.findings.frame["finding"] != "not run").any():
            shown.append(tables.findings)
    _print([*shown, *tables.searches.values()], stderr=stderr)


def _print(tables: Sequence["Table"], *, stderr: bool = False, notes: bool = True) -> None:
    from ablations.reports.terminal import to_terminal

    for table in tables:
        console(stderr=stderr).print(to_terminal(table, notes=notes), "")


def _say_where(tables: "Tables") -> None:
    from ablations.reports.render import for_split

    folder, split = tables.results.study.results, tables.results.split
    stems = ",".join(for_split(stem, split) for stem in ("table3", "differences", "findings"))
    files = f"{tables.report.name}, {{{stems}}}.{{csv,md,tex}}, {for_split('plots', split)}/"
    files += "".join(f", {stem}.*" for stem in tables.searches)
    print(f"Written to {folder}/: {files}\n", file=sys.stderr)
