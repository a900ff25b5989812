"""The files under `results/<study>/`: tables, plots, and a report that needs no other file."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from ablations.config.identity import varied_keys
from ablations.config.sources import read_code
from ablations.metrics import BLEU, Metric
from ablations.reports import charts, plots, search
from ablations.reports.effects import effects
from ablations.reports.figures import Plot, save_plot
from ablations.reports.findings import findings
from ablations.reports.report import Section, page
from ablations.reports.results import Results, tabulate
from ablations.reports.table3 import (
    beside_the_paper,
    dev_sets_table,
    differences_table,
    pivots,
    table3,
)
from ablations.reports.writers import Table, save
from ablations.store.files import write_text
from ablations.store.records import Study
from ablations.tracking import summary

SHARED_TABLE1 = Study("complexity").results  # for measurements that belong to no study

Pictures = dict[Path, str]  # the caption of each PNG


class Tables(NamedTuple):
    """Every table of a study, on one set of sentences."""

    results: Results
    table3: Table
    differences: Table
    findings: Table
    pivots: dict[str, Table]
    effects: dict[str, Table]
    searches: dict[str, Table]
    dev_sets: Table | None = None

    @property
    def only_searches(self) -> bool:
        """Return whether the study has searches, and nothing for Table 3 to compare."""
        return bool(self.searches) and len(self.results.variants) == 1


# Gives a study's section on Table 1, and draws its plots again if told to.
Table1Section = Callable[[Results, bool], Section]


def for_split(stem: str, split: str) -> str:
    return stem if split == "dev" else f"{stem}-{split}"


def report_path(study: Study, split: str = "dev") -> Path:
    return study.results / f"{for_split('report', split)}.html"


def write_tables(
    study: Study, split: str = "dev", metric: Metric = BLEU, *, searches: bool = True
) -> Tables:
    """Write the study's tables. This is quick: it draws nothing."""
    results = tabulate(study, split, metric)
    main = {
        "table3": table3(results),
        "differences": differences_table(results),
        "findings": findings(results),
    }
    if by_set := dev_sets_table(results):
        main["dev_sets"] = by_set
    searched = search.build(study) if searches and split == "dev" else {}
    for stem, table in (main | searched).items():
        paths = save(table, study.results, for_split(stem, split))
        if stem == "findings" and table.cells.empty:  # scripts may still look for the CSV
            _remove(path for path in paths if path.suffix != ".csv")
    pivoted, found = pivots(results), effects(results)
    for kind, tables in (("pivots", pivoted), ("effects", found)):
        folder = study.results / for_split(kind, split)
        written = {path for sweep, table in tables.items() for path in save(table, folder, sweep)}
        _remove({p for end in ("csv", "md", "tex") for p in folder.glob(f"*.{end}")} - written)
    return Tables(results, **main, pivots=pivoted, effects=found, searches=searched)


def write_plots(planned: Sequence[Plot], folder: Path, *, redraw: bool = True) -> Pictures:
    """Write the plots, or without `redraw` only those that are missing."""
    pictures = {}
    for plot in planned:
        png = folder / f"{plot.name}.png"
        if redraw or not png.exists():
            save_plot(plot, folder)
        pictures[png] = plot.caption
    return pictures


def write_report(
    tables: Tables, table1: Table1Section, *, unless_current: bool = False
) -> Pictures:
    """Write the study's plots and its report, and return the plots."""
    results = tables.results
    study, split = results.study, results.split
    folder, planned = study.results / for_split("plots", split), plots.plots(results)
    stamp = f"{_hash_of_inputs(study)} {results.metric.key} margin={results.metric.margin}"
    if unless_current and _has_stamp(report_path(study, split), f'{stamp}"'):
        return write_plots(planned, folder, redraw=False)
    pictures = write_plots(planned, folder)
    gone = set(plots.NAMES) - {plot.name for plot in planned}
    _remove(folder / f"{name}.{suffix}" for name in gone for suffix in ("png", "pdf"))

    sections = []
    if not tables.only_searches:
        papers = [tables.findings, beside_the_paper(results)] if results.mirrors_the_paper else []
        sections += [
            Section("Effects", [*tables.pivots.values(), *tables.effects.values()]),
            Section("The paper", [table for table in papers if not table.cells.empty]),
            Section("Training", charts=charts.curves(results)),
        ]
    sections.append(Section("Searches", list(tables.searches.values())))
    if split == "dev":
        sections.append(table1(results, not unless_current))
    text = page(results, sections, stamp, has_rows=not tables.only_searches)
    write_text(report_path(study, split), text, durable=False)
    return pictures


def is_current(study: Study) -> bool:
    """Return whether the report was made from the records as they are now, in any metric."""
    return _has_stamp(report_path(study), _hash_of_inputs(study))


def summary_content(tables: Tables, pictures: Pictures, sweeps: Sequence[str]) -> summary.Content:
    """Return the tables and plots as W&B's summary of the sweeps takes them."""
    results = tables.results
    named = {"table3": tables.table3, "findings": tables.findings, **tables.searches}
    named |= {f"pivots/{sweep}": table for sweep, table in tables.pivots.items()}
    named |= {f"effects/{sweep}": table for sweep, table in tables.effects.items()}
    configs = [record.config for record in results.records]
    settings = [config.flat() for config in configs]
    return summary.Content(
        study=results.study.name,
        sweeps=sorted(sweeps),
        data=results.data,
        tables={name: t.frame.to_json(orient="split", index=False) for name, t in named.items()},
        plots={str(png): caption for png, caption in pictures.items()},
        factors={
            key: all(type(values.get(key)) in (int, float) for values in settings)
            for key in varied_keys(results.base.config, configs)
        },
    )


def _hash_of_inputs(study: Study) -> str:
    """Hash everything that the report is made from."""
    paths = [*study.results.rglob("[!.]*.json"), *SHARED_TABLE1.glob("*.json")]
    paths = [path for path in paths if study.results / "evaluations" not in path.parents]
    code = [read_code(name) for name in sorted(study.base().plugins)]
    digest = hashlib.sha256(f"{version('ablations')}{study.name}{code or ''}".encode())
    for path in sorted(paths):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _has_stamp(report: Path, stamp: str) -> bool:
    try:
        with report.open("rb") as file:
            return f'name="made-from" content="{stamp}'.encode() in file.read(400)
    except FileNotFoundError:
        return False


def _remove(paths: Iterable[Path]) -> None:
    """Delete what an earlier state of the study left, which would pass for a result of this one."""
    for path in paths:
        path.unlink(missing_ok=True)
