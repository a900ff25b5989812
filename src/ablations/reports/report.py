"""A study's report: one page that opens with the answer, and needs no other file."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import pandas as pd

from ablations.config.identity import format_value, variant_name
from ablations.reports import charts, formatting, variants
from ablations.reports.charts import Charts, Figure
from ablations.reports.rescoring import MissingTranslations
from ablations.reports.results import Results, tabulate
from ablations.reports.summary import Statement, summary
from ablations.reports.table3 import rows_table
from ablations.reports.writers import Table, render
from ablations.stats import intervals, verdicts


class Section(NamedTuple):
    """A part of the report. One that has nothing to show or say is left out."""

    name: str
    tables: Sequence[Table] = ()
    charts: Sequence[Charts] = ()
    text: str = ""


class View(NamedTuple):
    """What the report shows for one set and one metric, of those that its reader can choose."""

    set: str
    metric: str
    summary: Sequence[Statement]
    differences: Figure | None
    tables: Sequence[Table]
    charts: Sequence[Charts]


def page(results: Results, sections: Sequence[Section], stamp: str, *, has_rows: bool) -> str:
    """Return the report: each view of the results, if they have rows, and then the sections."""
    from plotly.offline import get_plotlyjs

    views = list(_views(results)) if has_rows else []
    return render(
        "report.html",
        stamp=stamp,
        results=results,
        views=views,
        warnings=results.warnings(results.rows()),
        sections=[each for each in sections if each.tables or each.charts or each.text],
        has_test=any("test_bleu" in record.metrics for record in results.records),
        same=formatting.same(*results.metrics),
        provenance=_provenance(results),
        base=_base_settings(results),
        failures=_failures(results),
        plotly=get_plotlyjs(),
        intervals=intervals,
        verdicts=verdicts,
        variants=variants,
    )


def _views(results: Results) -> Iterator[View]:
    """Yield the views, the results' own first. A test set is among them only on request."""
    sets = {results.split: results}
    if results.split != "dev":
        with suppress(MissingTranslations):
            sets["dev"] = tabulate(results.study, "dev", results.metric)
    if dev := sets.get("dev"):
        sets |= {f"dev: {name}": dev.on_part(name) for name in dev.dev_sets}
    for name, scored in sets.items():
        for each in (scored.led_by(metric) for metric in scored.metrics):
            tables = [rows_table(each, each.main_rows, "Each model")]
            if each.redecoded:
                tables.append(
                    rows_table(each, [*each.redecoded], "The same models, decoded otherwise")
                )
            yield View(
                name,
                each.metric.label,
                summary(each),
                charts.differences(each),
                tables,
                charts.of_scores(each),
            )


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
