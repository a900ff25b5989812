"""Writing a study's tables, plots and report under `results/<study>/`."""

import hashlib
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from ablations.reports import page, plots, search, table1
from ablations.reports.figures import Plot, save_plot
from ablations.reports.findings import findings
from ablations.reports.judging import BLEU_MARGIN
from ablations.reports.page import Picture, Section
from ablations.reports.pivots import pivots
from ablations.reports.render import for_split, save
from ablations.reports.results import Results, tabulate
from ablations.reports.table import Table
from ablations.reports.table3 import table3, tests_table
from ablations.store.files import write_text
from ablations.store.records import Study

_SHARED_TABLE1 = table1.folder_of(None)


class Tables(NamedTuple):
    results: Results
    table3: Table
    tests: Table
    findings: Table
    pivots: dict[str, Table]
    searches: dict[str, Table]

    @property
    def only_searches(self) -> bool:
        """Then Table 3 has nothing to compare."""
        return bool(self.searches) and len(self.results.scored) == 1

    @property
    def report(self) -> Path:
        return report_path(self.results.study, self.results.split)


def report_path(study: Study, split: str = "dev") -> Path:
    return study.results / f"{for_split('report', split)}.html"


def write_tables(
    study: Study, split: str = "dev", margin: float = BLEU_MARGIN, *, searches: bool = True
) -> Tables:
    """The quick part: no plots."""
    results = tabulate(study, split, margin)
    searched = search.build(study) if searches and split == "dev" else {}
    tables = Tables(
        results, table3(results), tests_table(results), findings(results), pivots(results), searched
    )
    main = {"table3": tables.table3, "differences": tables.tests, "findings": tables.findings}
    for stem, table in (main | searched).items():
        save(table, study.results, for_split(stem, split))
    folder = study.results / for_split("pivots", split)
    kept = [path for sweep, table in tables.pivots.items() for path in save(table, folder, sweep)]
    _remove({p for suffix in ("csv", "md", "tex") for p in folder.glob(f"*.{suffix}")} - {*kept})
    return tables


def write_report(tables: Tables, *, unless_current: bool = False) -> list[Picture]:
    """Draws the plots and writes the page; returns the study's own plots."""
    results = tables.results
    study, folder = results.study, results.study.results / for_split("plots", results.split)
    stamp, planned = f"{_inputs(study)} margin={results.margin}", plots.plots(results)
    if unless_current and _is_stamped(tables.report, f'{stamp}"'):
        return _pictures(planned, folder, redraw=False)
    pictures = _pictures(planned, folder, redraw=True)
    gone = {*plots.NAMES} - {plot.name for plot in planned}
    _remove(folder / f"{name}.{suffix}" for name in gone for suffix in ("png", "pdf"))
    compared = [
        Section("Findings", [tables.findings]),
        Section("Table 3", [tables.table3, *tables.pivots.values()]),
        Section("Plots", pictures=pictures),
        Section("Differences", [tables.tests] if len(results.scored) > 1 else []),
    ]
    sections = [] if tables.only_searches else compared
    sections.append(Section("Searches", [*tables.searches.values()]))
    if results.split == "dev":
        sections.append(_table1_section(study, redraw=not unless_current))
    write_text(tables.report, page.report(results, sections, stamp), durable=False)
    return pictures


def is_current(study: Study) -> bool:
    """Whether the report was made from the records as they are now, with whatever margin."""
    return _is_stamped(report_path(study), _inputs(study))


def write_table1(folder: Path, *, redraw: bool = True) -> Section | None:
    """From the measurements in `folder`, if it has any."""
    if (built := table1.build(folder)) is None:
        return None
    tables, planned = built
    for stem, table in tables.items():
        save(table, folder, stem)
    return Section("Table 1", [*tables.values()], _pictures(planned, folder / "plots", redraw))


def _table1_section(study: Study, *, redraw: bool) -> Section:
    advice = "Not measured yet. Run make complexity, and then make tables."
    return (
        write_table1(study.results, redraw=redraw)
        or write_table1(_SHARED_TABLE1, redraw=False)
        or Section("Table 1", instead=advice)
    )


def _pictures(planned: list[Plot], folder: Path, redraw: bool) -> list[Picture]:
    pictures = [Picture(folder / f"{plot.name}.png", plot.caption) for plot in planned]
    for plot, picture in zip(planned, pictures, strict=True):
        if redraw or not picture.png.exists():
            save_plot(plot, folder)
    return pictures


def _inputs(study: Study) -> str:
    """A hash of all that the report is made from."""
    paths = [*study.results.rglob("[!.]*.json"), *_SHARED_TABLE1.glob("*.json")]
    paths = [path for path in paths if study.results / "evaluations" not in path.parents]
    digest = hashlib.sha256(version("ablations").encode())
    for path in sorted(paths):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _is_stamped(report: Path, stamp: str) -> bool:
    try:
        with report.open("rb") as file:
            return f'name="made-from" content="{stamp}'.encode() in file.read(400)
    except FileNotFoundError:
        return False


def _remove(paths: Iterable[Path]) -> None:
    """What an earlier state of the study left would pass for a result of this one."""
    for path in paths:
        path.unlink(missing_ok=True)
