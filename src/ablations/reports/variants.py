"""A study's records, sorted into the rows of its table."""

from collections import defaultdict
from dataclasses import dataclass, field

from ablations.config.changes import apply_changes, read_changes
from ablations.config.identity import variant_name, variant_of
from ablations.config.schema import Config
from ablations.config.yaml_files import SWEEPS
from ablations.store.records import Base, Failure, Outcome, Record, Study

_ORDER = {name: index for index, name in enumerate(SWEEPS)}


@dataclass
class Variant:
    """The runs that differ only in their seed."""

    records: list[Record] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    planned_seeds: set[int] = field(default_factory=set)


@dataclass(frozen=True)
class Row:
    group: str
    sweep: str
    name: str
    config: Config
    runs: Variant


@dataclass(frozen=True)
class Gathered:
    base: Base
    rows: list[Row]
    """Base first. Runs that no sweep lists come last, in the group `other`."""
    stale: int
    """Records from another recipe version or other data, which no row counts."""
    records: list[Record]
    """All that are not stale, also those of searches, which no row counts either."""


def gather(study: Study) -> Gathered:
    base, records = study.base(), study.records()

    variants: dict[Config, Variant] = defaultdict(Variant)

    def row(group: str, sweep: str, config: Config) -> Row:
        return Row(group, sweep, variant_name(base.config, config), config, variants[config])

    rows = [row("base", "", variant_of(base.config))]
    for grid in sorted(study.grids(), key=lambda g: (_ORDER.get(g.name, len(_ORDER)), g.name)):
        source = str(study.results / "sweeps" / f"{grid.name}.json")
        for changes in grid.variants:
            config = variant_of(apply_changes(base.config, read_changes(changes, source)))
            variants[config].planned_seeds.update(grid.seeds)
            if config != rows[0].config:
                rows.append(row(grid.group, grid.name, config))

    # A search keeps what did well on the dev set, so its runs are no fair sample of anything.
    searched = {run_id for trial in study.trials() for run_id in trial.runs}

    def belongs(outcome: Outcome) -> bool:
        if outcome.id not in searched or (config := variant_of(outcome.config)) == rows[0].config:
            return True
        return config in variants and outcome.config.seed in variants[config].planned_seeds

    fresh = sorted(filter(base.counts, records.values()), key=lambda record: record.config.seed)
    for record in filter(belongs, fresh):
        variants[variant_of(record.config)].records.append(record)
    for failure in filter(belongs, filter(base.counts, study.failures().values())):
        if failure.id not in records:
            variants[variant_of(failure.config)].failures.append(failure)
    unlisted = variants.keys() - {listed.config for listed in rows}
    rows += sorted((row("other", "", config) for config in unlisted), key=lambda other: other.name)
    return Gathered(base, rows, len(records) - len(fresh), fresh)
