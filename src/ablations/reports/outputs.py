"""The files under `results/<study>/`: tables, plots, and a report that needs no other file."""

import base64
import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import pandas as pd

from ablations.config.identity import format_value, variant_name, varied_keys
from ablations.config.sources import read_code
from ablations.metrics import BLEU, Metric
from ablations.reports import formatting, plots, search, variants
from ablations.reports.effects import effects
from ablations.reports.figures import Plot, save_plot
from ablations.reports.findings import findings
from ablations.reports.results import Results, tabulate
from ablations.reports.table3 import dev_sets_table, differences_table, pivots, table3
from ablations.reports.writers import Table, save, to_html
from ablations.stats import intervals, verdicts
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


class Section(NamedTuple):
    """A part of the report. One that has nothing to show or say is left out."""

    name: str
    tables: Sequence[Table] = ()
    pictures: Pictures | None = None
    text: str = ""


# Gives a study's section on Table 1, and draws its plots again if told to.
Table1Section = Callable[[Study, bool], Section]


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
        save(table, study.results, for_split(stem, split))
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
        sections += [
            Section("Findings", [tables.findings]),
            Section("Table 3", [tables.table3, *tables.pivots.values()]),
            Section("Effects", [*tables.effects.values()]),
            Section("Dev sets", [tables.dev_sets] if tables.dev_sets else []),
            Section("Plots", pictures=pictures),
            Section("Differences", [tables.differences] if results.variants[1:] else []),
        ]
    sections.append(Section("Searches", list(tables.searches.values())))
    if split == "dev":
        sections.append(table1(study, not unless_current))
    page = render(
        "report.html",
        stamp=stamp,
        results=results,
        sections=[each for each in sections if each.tables or each.pictures or each.text],
        same=formatting.same(*results.metrics),
        provenance=_provenance(results),
        base=_base_settings(results),
        failures=_failures(results),
        intervals=intervals,
        verdicts=verdicts,
        variants=variants,
    )
    write_text(report_path(study, split), page, durable=False)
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


def render(template: str, **values: Any) -> str:
    """Fill one of the HTML templates, escaping every value."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("ablations.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["to_html"] = to_html
    environment.filters["base64"] = lambda path: base64.b64encode(path.read_bytes()).decode()
    return environment.get_template(template).render(values)


def _provenance(results: Results) -> dict[str, str]:
    """Return what the study's runs were made with, in words."""

    def counted(values: Iterable[object]) -> str:
        counts = Counter(str(value) for value in values if value is not None)
        if len(counts) == 1:
            return next(iter(counts))
        return "; ".join(f"{value} ({count} runs)" for value, count in sorted(counts.items()))

    records = results.records
    made = [record.provenance for record in records]
    cost = formatting.duration(sum(record.device_seconds for record in records))
    days = sorted({each["finished"][:10] for each in made if "finished" in each})
    versions = {pair for each in made for pair in each.get("versions", {}).items()}
    facts = {
        "Data": f"{results.data}; fingerprint {results.base.fingerprint}",
        "Recipe version": str(results.base.recipe),
        "Finished runs": f"{len(records)}; training time × devices: {cost}",
        "Stale records, left out": str(results.stale or ""),
        "Finished on": " to ".join(dict.fromkeys(days[:1] + days[-1:])),
        **{
            name.capitalize(): counted(each.get(name) for each in made)
            for name in ("hardware", "precision", "threads", "commit")
        },
        "Devices a run": counted(record.devices for record in records),
        "Versions": ", ".join(f"{name} {version}" for name, version in sorted(versions)),
        "sacreBLEU": counted(record.signature for record in records),
    }
    return {name: words for name, words in facts.items() if words}


def _base_settings(results: Results) -> dict[str, str]:
    """Return a line for each section of base's config."""
    sections = results.variants[0].config.model_dump(
        exclude={"seed": True, "data": {"test"}}, exclude_none=True
    )
    return {
        section: "  ".join(f"{key}={format_value(value)}" for key, value in values.items())
        for section, values in sections.items()
        if values
    }


def _failures(results: Results) -> Table | None:
    failures = {failure.id: failure for each in results.variants for failure in each.failures}
    if not failures:
        return None
    base = results.base.config
    frame = pd.DataFrame(
        [
            (variant_name(base, f.config), f.config.seed, f.id, f.kind, f.step, f.cause)
            for f in failures.values()
        ],
        columns=["variant", "seed", "run", "ending", "step", "cause"],
    )
    text_columns = ("variant", "run", "ending", "cause")
    return Table("Runs that did not finish", frame, frame.astype(str), text_columns)


def _hash_of_inputs(study: Study) -> str:
    """Hash everything that the report is made from."""
    paths = [*study.results.rglob("[!.]*.json"), *SHARED_TABLE1.glob("*.json")]
    paths = [path for path in paths if study.results / "evaluations" not in path.parents]
    code = [read_code(name) for name in sorted(study.base().plugins)]
    digest = hashlib.sha256(f"{version('ablations')}{code or ''}".encode())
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
