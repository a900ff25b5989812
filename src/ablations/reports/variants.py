"""A study's records, grouped into variants, which are the rows of its tables."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ablations.config.changes import apply_changes, read_changes
from ablations.config.identity import (
    TUNING_SEED,
    short_key,
    variant_changes,
    variant_name,
    variant_of,
)
from ablations.config.schema import Config
from ablations.config.yaml_files import SWEEPS
from ablations.metrics import reference_lengths
from ablations.store.records import Base, Failure, Grid, GridRow, Outcome, Record, Study
from ablations.store.settling import read_rules
from ablations.store.staleness import current

# A variant is overfitted if it was best within this share of its steps, and ended this much worse.
OVERFIT_STEPS, OVERFIT_RISE = 0.8, 0.01
_SWEEP_ORDER = {name: index for index, name in enumerate(SWEEPS)}


@dataclass(frozen=True, eq=False)
class Variant:
    """The runs that differ only in their seed. They make one row of Table 3."""

    name: str
    config: Config
    changes: dict[str, Any]  # the fewest that turn base into it
    group: str = ""
    sweep: str = ""
    records: Sequence[Record] = ()  # in the order of their seeds
    failures: Sequence[Failure] = ()
    planned_seeds: frozenset[int] = frozenset()
    looks: Sequence[int] = ()  # the numbers of seeds at which `--settle` may have stopped it
    # The rest of what its sweep says of it.
    own_label: str | None = None
    against: int = 0  # the row that it is judged against
    design: str | None = None
    factors: Sequence[str] = ()  # the names of its design's changes that it has
    is_tuned_base: bool = False
    matched: Sequence[str] = ()  # the keys that its sweep's `match` may have moved
    tuned: Sequence[str] = ()
    at_edge: Sequence[str] = ()  # the tuned keys that are at the edge of their range
    # `with_scores` fills in the rest, for one set of sentences.
    runs: Sequence[Record] = ()  # the records that were scored on it
    scores: Mapping[str, np.ndarray] = field(default_factory=dict)  # (seeds,) for each metric
    sentences: Mapping[str, np.ndarray] = field(default_factory=dict)  # (seeds, sentences, ...)
    signatures: frozenset[str] = frozenset()

    @property
    def label(self) -> str:
        return self.own_label or self.name

    def curves(self) -> tuple[list[int], np.ndarray]:
        """Return the steps at which every seed has a dev perplexity, and those (seeds, steps)."""
        curves = [
            {int(point["step"]): point["dev_ppl"] for point in run.curve if "dev_ppl" in point}
            for run in self.runs
        ]
        steps = sorted(set.intersection(*map(set, curves))) if curves else []
        return steps, np.array([[curve[step] for step in steps] for curve in curves])

    def best_step(self) -> int | None:
        steps, curves = self.curves()
        return steps[curves.mean(axis=0).argmin()] if steps else None

    def is_overfitted(self) -> bool:
        steps, curves = self.curves()
        if not steps:
            return False
        mean = curves.mean(axis=0)
        was_best_early = steps[mean.argmin()] <= OVERFIT_STEPS * self.config.train.steps
        return bool(was_best_early and mean[-1] >= (1 + OVERFIT_RISE) * mean.min())

    def has_diverged(self) -> bool:
        return any(failure.kind == "diverged" for failure in self.failures)

    def can_be_compared(self, other: "Variant") -> bool:
        """Return whether both variants have scores, and on the same sentences."""
        if not (self.runs and other.runs):
            return False
        ours, theirs = (reference_lengths(each.sentences)[0] for each in (self, other))
        return np.array_equal(ours, theirs)

    def has_same_pieces(self, other: "Variant") -> bool:
        return len({run.vocabulary for run in (*self.runs, *other.runs)}) <= 1

    def missing_seeds(self) -> list[str]:
        """Describe the seeds that the scores lack, as in `["1 diverged", "2 missing"]`."""
        counts: Counter[str] = Counter(sorted(failure.kind for failure in self.failures))
        tried = {outcome.config.seed for outcome in (*self.records, *self.failures)}
        counts["missing"] = len(self.planned_seeds - tried)
        counts["not scored on this set"] = len(self.records) - len(self.runs)
        return [f"{count} {what}" for what, count in counts.items() if count]

    def caveats(self, base: "Variant") -> list[str]:
        """Return what a reader must know before trusting the scores, or their change from base."""
        notes = self.missing_seeds()
        if self.runs:
            notes += [f"mixed {fact}" for fact in mixed_provenance(self, base) if fact != "threads"]
            if base.runs and not self.can_be_compared(base):
                notes.append("scored on other sentences")
            elif not self.has_same_pieces(base):
                notes.append("perplexity is over other pieces")
        if self.is_overfitted():
            notes.append("overfitted")
        return notes + [f"{short_key(key)} is at the edge of its range" for key in self.at_edge]


def mixed_provenance(*variants: Variant) -> list[str]:
    """Return what differs among the variants' runs that changes their training time."""
    runs = [run for variant in variants for run in variant.runs]
    facts = "hardware", "precision", "threads"
    return [fact for fact in facts if len({run.provenance.get(fact) for run in runs}) > 1]


def read_records(study: Study) -> tuple[list[Record], int]:
    """Return the study's current records by seed, and the number of stale ones left out.

    The runs that `tune` chose among are neither: the chosen ones would flatter their rows.
    """
    records = [r for r in study.records().values() if r.config.seed != TUNING_SEED]
    counted = sorted(current(study, records), key=lambda record: (record.config.seed, record.id))
    return counted, len(records) - len(counted)


def gather(study: Study, records: Sequence[Record] | None = None) -> list[Variant]:
    """Return the rows of Table 3: base, each sweep's variants, then those that no sweep lists.

    A caller that has the result of `read_records` can pass its `records` in.
    """
    base = study.base()
    records = read_records(study)[0] if records is None else records
    base_config = variant_of(base.config)

    rows = [variant_with(base, base_config, (), group="base")]
    planned: dict[Config, set[int]] = defaultdict(set)
    last = len(_SWEEP_ORDER)
    for grid in sorted(study.grids(), key=lambda g: (_SWEEP_ORDER.get(g.name, last), g.name)):
        source = str(study.grid_path(grid.name))
        _add_rows(rows, base, grid, source)
        for row in (rows[0], *(row for row in rows if row.sweep == grid.name)):
            planned[row.config].update(grid.seeds)
    listed, rules = {base_config, *planned}, read_rules(study)
    for config, rule in rules.items():
        planned[config].update(range(1, rule.seeds + 1))

    failed = [f for f in study.failures().values() if f.config.seed != TUNING_SEED]
    failures = [each for each in current(study, [*records, *failed]) if isinstance(each, Failure)]
    # A search keeps what did well on the dev set, so its runs are no fair sample of anything.
    searched = {run_id for trial in study.trials() for run_id in trial.runs}
    outcomes: dict[Config, list[Outcome]] = defaultdict(list)
    for outcome in (*records, *failures):
        config = variant_of(outcome.config)
        is_planned = config == base_config or outcome.config.seed in planned.get(config, ())
        if is_planned or outcome.id not in searched:
            outcomes[config].append(outcome)

    def with_runs(row: Variant) -> Variant:
        own = outcomes.get(row.config, ())
        seeds = frozenset(planned.get(row.config, ()))
        looks = rules[row.config].looks if row.config in rules else ()
        return replace(row, **_by_kind(own), planned_seeds=seeds, looks=looks)

    unlisted = [
        variant_with(base, config, (), group="other") for config in outcomes.keys() - listed
    ]
    return [*map(with_runs, [*rows, *sorted(unlisted, key=lambda variant: variant.name)])]


def _add_rows(rows: list[Variant], base: Base, grid: Grid, source: str) -> None:
    """Add a grid's rows to the table's. One that is base, and is judged against base, has none."""
    described = [row.changes for row in grid.rows]
    plain = [GridRow(changes=changes) for changes in grid.variants if changes not in described]
    places: list[int] = []
    for row in (*grid.rows, *plain):
        config = variant_of(apply_changes(base.config, read_changes(row.changes, source)))
        against = 0 if row.against is None else places[row.against]
        is_in_design = grid.design and not row.is_tuned_base and row in grid.rows
        if config == rows[against].config and not is_in_design:
            places.append(against)
            rows[against] = replace(rows[against], at_edge=row.at_edge or rows[against].at_edge)
        else:
            said = row.model_dump(include={"factors", "is_tuned_base", "at_edge"})
            said |= grid.model_dump(include={"group", "design", "matched", "tuned"})
            said |= {"sweep": grid.name, "own_label": row.label, "against": against}
            places.append(len(rows))
            rows.append(variant_with(base, config, (), **said))


def variant_with(base: Base, config: Config, outcomes: Sequence[Outcome], **more: Any) -> Variant:
    name, changes = variant_name(base.config, config), variant_changes(base.config, config)
    return Variant(name, config, changes, **_by_kind(outcomes), **more)


def _by_kind(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    return {
        "records": [outcome for outcome in outcomes if isinstance(outcome, Record)],
        "failures": [outcome for outcome in outcomes if isinstance(outcome, Failure)],
    }
