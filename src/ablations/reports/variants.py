"""A study's records, grouped into variants, and the variant or run that a user names."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ablations.config.changes import apply_changes, parse_overrides, read_changes
from ablations.config.identity import (
    TUNING_SEED,
    short_key,
    variant_changes,
    variant_name,
    variant_of,
)
from ablations.config.schema import DEFAULTS, Config
from ablations.config.yaml_files import SWEEPS
from ablations.errors import UserError, suggest
from ablations.metrics import BLEU, Metric, Scores, reference_count, reference_lengths
from ablations.reports.rescoring import Rescorer
from ablations.store.evaluations import SPLITS, Evaluations
from ablations.store.records import Base, Failure, Grid, GridRow, Outcome, Record, Study
from ablations.store.settling import read_rules
from ablations.store.staleness import current

# A variant is overfitted if it was best within this share of its steps, and ended this much worse.
OVERFIT_STEPS, OVERFIT_RISE = 0.8, 0.01
_SWEEP_ORDER = {name: index for index, name in enumerate(SWEEPS)}
_SHORTEST_ID = 4

log = logging.getLogger(__name__)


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

    rows = [_variant(base, base_config, (), group="base")]
    planned: dict[Config, set[int]] = defaultdict(set)
    last = len(_SWEEP_ORDER)
    for grid in sorted(study.grids(), key=lambda g: (_SWEEP_ORDER.get(g.name, last), g.name)):
        source = str(study.results / "sweeps" / f"{grid.name}.json")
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
        own = _variant(base, row.config, outcomes.get(row.config, ()))
        seeds = frozenset(planned.get(row.config, ()))
        looks = rules[row.config].looks if row.config in rules else ()
        return replace(
            row, records=own.records, failures=own.failures, planned_seeds=seeds, looks=looks
        )

    unlisted = [_variant(base, config, (), group="other") for config in outcomes.keys() - listed]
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
            rows.append(_variant(base, config, (), **said))


def _variant(base: Base, config: Config, outcomes: Sequence[Outcome], **more: Any) -> Variant:
    return Variant(
        variant_name(base.config, config),
        config,
        variant_changes(base.config, config),
        records=[outcome for outcome in outcomes if isinstance(outcome, Record)],
        failures=[outcome for outcome in outcomes if isinstance(outcome, Failure)],
        **more,
    )


def with_scores(
    study: Study, variants: Sequence[Variant], split: str, metric: Metric = BLEU
) -> list[Variant]:
    """Return the variants with their scores on dev, test, or a set that `evaluate` was given.

    Runs that lack `metric` are scored in it now.
    """
    read, rescorer = _score_reader(study, split), Rescorer(study, split, metric)
    # The test set is in no id, so a record may hold the scores of an earlier one.
    test_set = study.base().config.data.test or _commonest(
        record.config.data.test for variant in variants for record in variant.records
    )

    def scored(variant: Variant) -> Variant:
        records = [r for r in variant.records if split != "test" or r.config.data.test == test_set]
        found = [(record, scores) for record in records if (scores := read(record))]
        if not found:
            return variant
        usual = _commonest(_set_of(scores) for _, scores in found)
        runs, kept = zip(*(each for each in found if _set_of(each[1]) == usual), strict=True)
        kept = tuple(map(rescorer.complete, runs, kept))
        return replace(
            variant,
            runs=runs,
            scores=_stack([scores.metrics for scores in kept]),
            sentences=_stack([scores.sentences for scores in kept]),
            signatures=frozenset(scores.signature for scores in kept),
        )

    variants = [scored(variant) for variant in variants]
    rescorer.check_all_scored()
    return variants


def studies_scored_on(studies: Sequence[Study], split: str) -> list[Study]:
    """Return those of the studies that have scores on the set, and refuse a set that none has."""
    if split == "dev":
        return list(studies)
    if split == "test":
        found = [s for s in studies if any("test_bleu" in r.metrics for r in s.records().values())]
        problem = "no run has test scores; repeat the sweep with data.test=true to add them"
    else:
        sets = {study: Evaluations.names(study.results) for study in studies}
        found = [study for study in studies if split in sets[study]]
        problem = f'unknown split "{split}"; {suggest(split, set(SPLITS).union(*sets.values()))}'
    if not found:
        raise UserError(problem)
    return found


def _score_reader(study: Study, split: str) -> Callable[[Record], Scores | None]:
    def of_split(values: Mapping[str, Any]) -> dict[str, Any]:
        prefix = f"{split}_"
        return {key.removeprefix(prefix): values[key] for key in values if key.startswith(prefix)}

    def from_record(record: Record) -> Scores | None:
        if not (metrics := of_split(record.metrics)):
            return None
        sentences = of_split(study.sentences(record.id))
        # The record has the dev set's signature, and the test set may have other references.
        signature = re.sub(r"^nrefs:\d+", f"nrefs:{reference_count(sentences)}", record.signature)
        return _checked(Scores(metrics, sentences, signature), study.sentences_path(record.id))

    if split in SPLITS:
        return from_record
    studies_scored_on([study], split)  # refuses an unknown set
    store = Evaluations(study.results, split)
    evaluations = store.read()

    def from_evaluation(record: Record) -> Scores | None:
        if (found := evaluations.get(record.id)) is None:
            return None
        scores = Scores(found.metrics, store.sentences(record.id), found.signature)
        return _checked(scores, store.folder / f"{record.id}.npz")

    return from_evaluation


def _checked(scores: Scores, path: Path) -> Scores:
    """A score is shown beside an interval from its sentences, so the two must be of one run."""
    counts = scores.sentences.get("bleu")
    if counts is None or abs(BLEU.score(counts.sum(axis=0)) - scores.metrics["bleu"]) > 1e-3:
        raise UserError(
            f"{path} does not give the BLEU in {path.stem}.json beside it; restore both from one "
            "copy, or delete both and repeat the command that made them"
        )
    return scores


def _set_of(scores: Scores) -> bytes:
    """Identify a set by the lengths of its references, since results hold no text."""
    return reference_lengths(scores.sentences).astype(np.int64).tobytes()


def _commonest(values: Iterable[Hashable]) -> Hashable:
    counts = Counter(filter(None, values))
    return max(counts, key=counts.__getitem__, default=None)


def _stack(runs: Sequence[Mapping[str, Any]]) -> dict[str, np.ndarray]:
    """Stack the values that every run has, along a new first axis."""
    shared = [name for name in runs[0] if all(name in run for run in runs)]
    return {name: np.stack([run[name] for run in runs]) for name in shared}


class Found(NamedTuple):
    study: Study
    variant: Variant
    record: Record  # the run that was named, or else the variant's first


def find(names: Sequence[str], study: str | None) -> list[Found]:
    """Look up variants (`base`, `heads=4`), runs (`heads=4 seed=2`), and runs' ids or folders.

    They are looked for in `study`, or else in `one_of` the studies that have them all. `other:base`
    names a variant of the study `other`.
    """
    known = {each.name for each in Study.existing()}
    found, unprefixed = {}, []
    for name in names:
        prefix, _, rest = name.partition(":")
        if rest and prefix in known:
            (found[name],) = _find_in_one_study([rest], Study.existing(prefix))
        else:
            unprefixed.append(name)
    if unprefixed:
        found |= zip(unprefixed, _find_in_one_study(unprefixed, Study.existing(study)), strict=True)
    return [found[name] for name in names]


def one_of(studies: Sequence[Study]) -> Study:
    """Return the only study, or the only one trained here: a clone also holds published ones."""
    if len(studies) == 1:
        return studies[0]
    trained = [study for study in studies if study.has_weights()]
    if len(trained) != 1:
        names = ", ".join(study.name for study in studies)
        raise UserError(f"several studies fit; add --study: {names}")
    log.warning('several studies fit; using "%s", which was trained here', trained[0].name)
    return trained[0]


def _find_in_one_study(names: list[str], studies: list[Study]) -> list[Found]:
    matches, problems = {}, []
    for study in studies:
        try:
            finder = _Finder(study)
            matches[study] = [finder.run(name) for name in names]
        except UserError as problem:
            problems.append(str(problem))
    if not matches:
        raise UserError("\n".join(dict.fromkeys(problems)))
    return matches[one_of(list(matches))]


class _Finder:
    """Looks names up among a study's variants that have finished runs, those of searches too."""

    def __init__(self, study: Study) -> None:
        self._study, self._base = study, study.base()
        self._records, self._stale = read_records(study)
        by_config = defaultdict(list)
        for record in self._records:
            by_config[variant_of(record.config)].append(record)
        self._variants = {key: _variant(self._base, key, runs) for key, runs in by_config.items()}
        self._rows = [row for row in gather(study, self._records) if row.records]
        self._variants |= {row.config: row for row in self._rows}

    def run(self, name: str) -> Found:
        start = Path(name).name
        by_id = [r for r in self._records if len(start) >= _SHORTEST_ID and r.id.startswith(start)]
        if len(by_id) > 1:
            raise UserError(f'"{name}" starts the ids of {len(by_id)} runs; give more of it')
        if by_id:
            return Found(self._study, self._variants[variant_of(by_id[0].config)], by_id[0])
        seeds = [word for word in name.split() if word.startswith("seed=")]
        settings = [word for word in name.split() if word not in seeds]
        variant = self._variant(" ".join(settings) or "base")
        records = {f"seed={record.config.seed}": record for record in variant.records}
        seed = seeds[0] if seeds else next(iter(records))
        if seed not in records:
            raise UserError(f"{variant.name} has no run with {seed}; it has {', '.join(records)}")
        return Found(self._study, variant, records[seed])

    def _variant(self, name: str) -> Variant:
        named = {variant.name: variant for variant in self._variants.values()}
        if name in named:
            return named[name]
        labelled = {row.config: row for row in self._rows if row.label == name}
        if len(labelled) > 1:
            others = " or ".join(f'"{row.name}"' for row in labelled.values())
            raise UserError(f'several rows have the label "{name}"; say {others}')
        if labelled:
            return next(iter(labelled.values()))
        if "=" in name and (variant := self._variants.get(self._config(name))):
            return variant
        in_sweep = [variant for variant in self._variants.values() if variant.sweep == name]
        if len(in_sweep) == 1:  # such as big
            return in_sweep[0]
        advice = suggest(name, list(named)[:40]) if named else "it has no finished run at all"
        if self._stale:
            advice += f" ({self._stale} record(s) are stale, since their code or data has changed)"
        raise UserError(f'the study "{self._study.name}" has no finished run of "{name}"; {advice}')

    def _config(self, overrides: str) -> Config:
        def with_full_key(word: str) -> str:
            key, _, value = word.partition("=")
            keys = [full for full in DEFAULTS if full.endswith(f".{key}")]
            keys = keys or [f"extra.{key}"] * any(key in c.extra.root for c in self._variants)
            return f"{keys[0]}={value}" if len(keys) == 1 else word

        changes = parse_overrides(map(with_full_key, overrides.replace(",", " ").split()))
        return variant_of(apply_changes(self._base.config, changes))
