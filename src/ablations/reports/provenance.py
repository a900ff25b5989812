"""What a study's runs were made with."""

from collections import Counter
from collections.abc import Iterable

import pandas as pd

from ablations.config.identity import format_value, variant_name
from ablations.reports import cells
from ablations.reports.results import Results
from ablations.reports.table import Table


def provenance(results: Results) -> dict[str, str]:
    base, records = results.gathered.base, results.gathered.records
    made = [record.provenance for record in records]
    seconds = sum(record.device_seconds for record in records)
    days = sorted({each["finished"][:10] for each in made if "finished" in each})
    versions = {pair for each in made for pair in each.get("versions", {}).items()}
    facts = {
        "Data": f"{results.data}; fingerprint {base.fingerprint}",
        "Recipe version": str(base.recipe),
        "Finished runs": f"{len(records)}; training time × devices: {cells.duration(seconds)}",
        "Stale records, left out": str(results.gathered.stale or ""),
        "Finished on": " to ".join(dict.fromkeys(days[:1] + days[-1:])),
        **{
            name.capitalize(): _counted(each.get(name) for each in made)
            for name in ("hardware", "precision", "threads", "commit")
        },
        "Devices a run": _counted(record.devices for record in records),
        "Versions": ", ".join(f"{name} {version}" for name, version in sorted(versions)),
        "sacreBLEU": _counted(record.signature for record in records),
    }
    return {name: words for name, words in facts.items() if words}


def base_settings(results: Results) -> dict[str, str]:
    """A line for each section of the config."""
    sections = results.scored[0].row.config.model_dump(
        exclude={"seed": True, "data": {"test"}}, exclude_none=True
    )
    return {
        section: "  ".join(f"{key}={format_value(value)}" for key, value in values.items())
        for section, values in sections.items()
    }


def failures(results: Results) -> Table | None:
    base = results.gathered.base.config
    failed = {f.id: f for row in results.gathered.rows for f in row.runs.failures}
    header = ["variant", "seed", "run", "ending", "step", "cause"]
    rows = [
        [variant_name(base, f.config), str(f.config.seed), f.id, f.kind, str(f.step), f.cause]
        for f in failed.values()
    ]
    frame, words = pd.DataFrame(rows, columns=header), ("variant", "run", "ending", "cause")
    return Table("Runs that did not finish", header, rows, frame, words=words) if rows else None


def _counted(values: Iterable[object]) -> str:
    counts = Counter(str(value) for value in values if value is not None)
    if len(counts) == 1:
        return next(iter(counts))
    return "; ".join(f"{value} ({count} runs)" for value, count in sorted(counts.items()))
