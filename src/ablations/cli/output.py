"""What the commands print. Results go to stdout, progress and advice to stderr."""

import json
import logging
import shutil
import sys
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import rich.table
from rich.console import Console
from rich.text import Text

from ablations.errors import UserError
from ablations.metrics import BLEU, Metric
from ablations.store.records import Study
from ablations.tracking import offline

# The functions import the reports: a run can start half a second sooner without pandas and scipy.
if TYPE_CHECKING:
    from ablations.reports.outputs import Tables
    from ablations.reports.writers import Table

_TABLE_WIDTH = 100

log = logging.getLogger(__name__)


def console(*, stderr: bool = False) -> Console:
    """Return a console that is never narrower than a table: a cut-off number is a wrong number."""
    width = max(shutil.get_terminal_size().columns, _TABLE_WIDTH)
    return Console(stderr=stderr, width=width, markup=False, highlight=False, emoji=False)


def show_json(content: Any) -> None:
    print(json.dumps(content, indent=1))


def print_tables(tables: Iterable["Table"], *, stderr: bool = False, notes: bool = True) -> None:
    from ablations.reports.writers import to_terminal

    for table in tables:
        console(stderr=stderr).print(to_terminal(table, notes=notes), "")


def show_table(
    study: Study, metric: Metric = BLEU, *, searches: bool = False, stderr: bool = False
) -> None:
    """Write the study's tables and print Table 3. This is quick: it draws nothing.

    Without `searches` more is to follow, so the table's notes are kept for the end.
    """
    from ablations.reports.outputs import write_tables

    try:
        tables = write_tables(study, metric=metric, searches=searches)
    except UserError as error:  # a user's metric must not end the training
        if metric is BLEU:
            raise
        log.warning("%s", error)
        tables = write_tables(study, searches=searches)
    base, *others = tables.results.variants
    if study.grids() or others or base.runs:
        print_tables([tables.table3], stderr=stderr, notes=searches)
    print_tables(tables.searches.values(), stderr=stderr)


def show_all(study: Study, split: str, metric: Metric = BLEU) -> None:
    """Write the study's tables, plots and report, and print the tables."""
    from ablations.complexity.tabulate import report_section
    from ablations.reports.outputs import write_report, write_tables

    tables = write_tables(study, split, metric)
    write_report(tables, report_section)
    _print_study(tables, differences=True)
    _say_where(tables)
    _print_summary(tables)


def show_table1(folder: Path, most: int | None = None) -> None:
    """Write Table 1, the tables behind it and its plots, and print the first `most` tables."""
    from ablations.complexity.tabulate import write_table1

    if tables := write_table1(folder):
        print_tables(tables[:most])
        print(f"Written to {folder}/: table1*.{{csv,md,tex}}, plots/\n", file=sys.stderr)


def show_sentences(sentences: Sequence[dict[str, Any]], label: str, translations_path: str) -> None:
    """Print the sentences on which two variants differ most."""
    from ablations.reports.writers import printable

    show = partial(console().print, width=_TABLE_WIDTH)
    if not sentences:
        show(f"No sentence differs in {label}.")
        return
    show(f"Where they differ most, in sentence {label} averaged over seeds:", style="bold")
    for sentence in sentences:
        grid = rich.table.Table.grid(padding=(0, 2))
        grid.add_column(style="dim", width=12)
        grid.add_column(overflow="fold")
        form = ".1f" if label == BLEU.label else ".4g"
        scores = f"A {sentence['a_score']:{form}}, B {sentence['b_score']:{form}}"
        grid.add_row(f"line {sentence['line']}", Text(scores, "bold"))
        labels = {"source": "source", "reference": "reference"}
        labels |= {side: f"{side.upper()}, seed {sentence[f'{side}_seed']}" for side in "ab"}
        for key, heading in labels.items():
            if sentence[key] is not None:
                grid.add_row(heading, Text(printable(sentence[key])))
        show("", grid, sep="\n")
    if any(None in sentence.values() for sentence in sentences):
        show(
            f"\nSome text is missing: results/ holds none. Translations are in {translations_path} "
            "on the machine that made them, and sources need the corpus too.",
            style="yellow",
        )


def conclude(
    study: Study,
    sweeps: Sequence[str],
    metric: Metric = BLEU,
    left: Sequence[str] = (),
    *,
    stderr: bool = False,
) -> None:
    """Write, print and log the results after a sweep. `left` says what it has left undone."""
    from ablations import api

    tables, logged = api.conclude(study, sweeps, metric, show=partial(_print_study, stderr=stderr))
    _say_where(tables)
    for name, address in logged.links().items():
        print(f"{name}: {address}", file=sys.stderr)
    mention_offline_runs(study)
    for line in left:
        console(stderr=stderr).print(line)
    _print_summary(tables, stderr=stderr)


def mention_offline_runs(study: Study) -> None:
    if advice := offline.advice(study.runs):
        print(advice, file=sys.stderr)


def _print_study(tables: "Tables", *, differences: bool = False, stderr: bool = False) -> None:
    """Print those of a study's tables that have something to say."""
    shown = [] if tables.only_searches else [tables.table3]
    if any(row["verdict"] for row in tables.results.rows()):
        if differences:
            shown.append(tables.differences)
        shown += [*tables.pivots.values(), *tables.effects.values()]
        if not tables.findings.cells.empty:
            shown.append(tables.findings)
    print_tables([*shown, *tables.searches.values()], stderr=stderr)


def _print_summary(tables: "Tables", *, stderr: bool = False) -> None:
    """Print what the report's first screen says."""
    from ablations.reports.summary import summary
    from ablations.reports.writers import printable

    if tables.only_searches:
        return
    grid = rich.table.Table.grid(padding=(0, 2))
    grid.add_column(style="bold", no_wrap=True)
    grid.add_column(overflow="fold")
    for topic, sentences in summary(tables.results):
        grid.add_row(topic, Text("\n".join(map(printable, sentences))))
    console(stderr=stderr).print(grid, width=_TABLE_WIDTH)


def _say_where(tables: "Tables") -> None:
    from ablations.reports.outputs import for_split, report_path

    study, split = tables.results.study, tables.results.split
    written = ["table3", "differences", *["findings"] * (not tables.findings.cells.empty)]
    stems = ",".join(for_split(stem, split) for stem in written)
    files = [report_path(study, split).name, f"{{{stems}}}.{{csv,md,tex}}"]
    files += ["dev_sets.*"] * bool(tables.dev_sets)
    files += [f"{for_split('effects', split)}/"] * bool(tables.effects)
    files += [f"{for_split('plots', split)}/", *(f"{stem}.*" for stem in tables.searches)]
    print(f"Written to {study.results}/: {', '.join(files)}\n", file=sys.stderr)
