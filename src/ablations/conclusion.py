"""What follows a sweep's last run: its tables, plots and report, and their summary in W&B."""

from collections.abc import Callable, Sequence

from ablations.config.identity import varied_keys
from ablations.reports.outputs import Tables, write_report, write_tables
from ablations.store.records import Study
from ablations.tracking import summary


def conclude(
    study: Study, sweeps: Sequence[str], with_tables: Callable[[Tables], None] = lambda _: None
) -> tuple[Tables, summary.Logged]:
    """Prints nothing. `with_tables` gets the tables before the slower work begins."""
    tables = write_tables(study)
    with_tables(tables)
    pictures = write_report(tables, unless_current=True)
    results = tables.results
    if not results.gathered.records:
        return tables, summary.Logged()
    named = {"table3": tables.table3, "findings": tables.findings, **tables.searches}
    named |= {f"pivots/{sweep}": table for sweep, table in tables.pivots.items()}
    content = summary.Content(
        study=study.name,
        sweeps=sorted(sweeps),
        data=results.data,
        tables={
            name: table.frame.to_json(orient="split", index=False) for name, table in named.items()
        },
        plots={str(picture.png): picture.caption for picture in pictures},
        factors=_factors(tables),
    )
    return tables, summary.log_once(study.runs, content)


def _factors(tables: Tables) -> dict[str, bool]:
    """The keys that the finished runs vary, and whether each is a number in all of them."""
    base, records = tables.results.gathered.base.config, tables.results.gathered.records
    settings = [record.config.flat() for record in records]
    return {
        key: all(type(flat[key]) in (int, float) for flat in settings)
        for key in varied_keys(base, (record.config for record in records))
    }
