"""What follows a sweep's last run: its tables, plots and report, and their summary in W&B."""

from collections.abc import Callable, Sequence

from ablations.records import Study
from ablations.reports.outputs import Tables, write_report, write_tables
from ablations.tracking import summary


def conclude(
    study: Study, sweeps: Sequence[str], with_tables: Callable[[Tables], None] = lambda _: None
) -> tuple[Tables, summary.Logged]:
    """Prints nothing. `with_tables` gets the tables before the slower work begins."""
    tables = write_tables(study)
    with_tables(tables)
    write_report(tables, unless_current=True)
    return tables, summary.Logged()
