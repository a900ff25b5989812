"""From a study's base and its sweeps to the list of runs.

`results/` is untouched until `Plan.save`.
"""

import json
import logging
import math
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ablations.config import identity, sources
from ablations.config.changes import Change, read_changes
from ablations.config.schema import Config
from ablations.config.yaml_files import GROUPS
from ablations.errors import UserError
from ablations.store import sharing
from ablations.store.jobs import Job
from ablations.store.records import Base, Failure, Grid, GridRow, Record, Search, Study, Trial
from ablations.store.staleness import current_base
from ablations.store.trials import score_of
from ablations.sweeps import designs
from ablations.sweeps.bases import (
    base_of,
    check_base,
    refuse_unused_extra,
    variant,
    warn_of_ignored_keys,
)
from ablations.sweeps.files import Sweep

DEFAULT_SEEDS, MOST_SEEDS, MOST_RUNS = 3, 1000, 100_000
_TRIES, _EXAMPLES, _SURVEYED = 1000, 32, 200

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    study: Study
    base: Base
    jobs: list[Job]
    """Each run of the grids is listed once, and all of one seed before the next."""
    grids: list[Grid] = field(default_factory=list)
    searches: list[Search] = field(default_factory=list)
    """Their runs are not known until they are drawn."""
    sweeps: dict[str, Sweep] = field(default_factory=dict)
    seeds: int | None = None
    """This is the number that was asked for, if one was."""
    tuning: list[Job] = field(default_factory=list)
    """These are the runs that `tune` chooses among."""
    awaits_tuning: bool = False
    """If so, `jobs` has untuned stand-ins for some rows, and must not be trained."""

    def save(self) -> None:
        self.study.runs.mkdir(parents=True, exist_ok=True)
        with self.study.lock():
            check_base(self.study, self.base.written)
            self.study.save_base(self.base)
            before = {grid.name: grid.variants for grid in self.study.grids()}
            for grid in self.grids:
                if gone := sum(old not in grid.variants for old in before.get(grid.name, [])):
                    message = (
                        'the sweep "%s" no longer lists %d variant(s); their runs are now "other"'
                    )
                    log.warning(message, grid.name, gone)
                self.study.save_grid(grid)
            versions = {search.name: search.version for search in self.study.searches()}
            for search in self.searches:
                if versions.get(search.name, search.version) != search.version:
                    message = 'the search "%s" or its seeds have changed, so it draws afresh'
                    log.warning(message, search.name)
                self.study.save_search(search)
        sharing.take(self.jobs)


def plan_sweeps(study: Study, base: Base, sweeps: Iterable[Sweep], seeds: int | None) -> Plan:
    grids, searches, by_name = [], [], {sweep.name: sweep for sweep in sweeps}
    members: dict[Config, list[str]] = {}
    tuning, awaits_tuning, everything = list[Job](), False, [base.config]
    for sweep in by_name.values():
        own_axis = seed_axis(sweep)
        if own_axis and (seeds is not None or sweep.design.tune):
            culprit = '"tune"' if seeds is None else "--seeds"
            raise UserError(f"{own_axis}: this sweep sets the seeds itself; drop {culprit}")
        rounds = [] if own_axis else [*range(1, (seeds or DEFAULT_SEEDS) + 1)]
        if sweep.is_search:
            configs = examples(sweep, base.written)  # refuses what cannot be drawn
            _warn_if_mostly_invalid(sweep, base.written)
            searches.append(search_of(study, base, sweep, rounds))
        else:
            _refuse_too_many_runs(sweep, len(rounds))
            rows = rows_of(base, sweep)
            warn_of_ignored_keys(base.written, [row.changes for row in rows])
            configs = [row.config for row in rows]
            if sweep.design.tune:
                tried, tuned = _tune(study, base, sweep, rows)
                tuning, awaits_tuning, rows = (
                    tuning + tried,
                    awaits_tuning or not tuned,
                    tuned or rows,
                )
                configs += [job.config for job in tried]
            grid, runs = grid_of(base, sweep, rounds, rows)
            grids.append(grid)
            for run in runs:
                members.setdefault(run, []).append(sweep.name)
        refuse_unused_extra([*_listed_changes(sweep), *sweep.design.changes], configs)
        everything += configs
    refuse_unused_extra(read_changes({"extra": base.extra.root}, "the base"), everything)
    jobs = [job_of(study, base, run, names) for run, names in members.items()]
    jobs, tuning = (
        sorted(jobs, key=lambda job: job.config.seed),
        [*{j.id: j for j in tuning}.values()],
    )
    return Plan(study, base, jobs, grids, searches, by_name, seeds, tuning, awaits_tuning)


def _refuse_too_many_runs(sweep: Sweep, seeds: int) -> None:
    rows = 2 ** len(sweep.design.named) if sweep.design.kind == "factorial" else len(sweep.draws)
    tried = math.prod(map(len, sweep.design.tune.values())) if sweep.design.tune else 0
    if (runs := rows * (seeds + tried)) > MOST_RUNS:
        raise UserError(
            f'the {runs:,} runs of "{sweep.name}" are over the limit of {MOST_RUNS:,}; use fewer '
            "seeds or values"
        )


def _tune(
    study: Study, base: Base, sweep: Sweep, rows: list[designs.Row]
) -> tuple[list[Job], list[designs.Row]]:
    """Return the runs to choose among, and once they have all ended, the rows at their best."""
    choices = designs.tuning_runs(sweep.design, rows, partial(variant, base.written))
    runs = dict.fromkeys(run for each in choices if len(each) > 1 for run in each)
    jobs, scores = [job_of(study, base, run, [sweep.name]) for run in runs], {}
    for job in jobs:
        if isinstance(outcome := job.outcome(), Record):
            score = score_of(outcome, sweep.goal.metric)
            scores[job.config] = score if sweep.goal.maximize else -score
        elif not (isinstance(outcome, Failure) and outcome.kind == "diverged"):
            return jobs, []
    return jobs, designs.tuned_rows(sweep.design, rows, choices, scores)


def plan_run(study: Study, config: Config, changes: Sequence[Change], *, is_point: bool) -> Plan:
    """Plan one run, as a variant in the study. A sweep's point may have free keys to spare."""
    base, run = base_of(config), variant(config, changes)
    if not is_point:
        refuse_unused_extra(changes, [run])
    return Plan(study, base, [job_of(study, base, run, [])])


def seed_axis(sweep: Sweep) -> str | None:
    """Return where the sweep sets the seed, if it does."""
    return next((change.place for change in _listed_changes(sweep) if change.key == "seed"), None)


def _listed_changes(sweep: Sweep) -> Iterator[Change]:
    for parameter in sweep.parameters:
        listed = [parameter.value(choice) for choice in parameter.axis.get("choices", ())]
        yield from (change for value in listed or [0] for change in parameter.changes(value))


def rows_of(base: Base, sweep: Sweep) -> list[designs.Row]:
    return designs.expand(sweep.design, sweep.points, partial(variant, base.written))


def grid_of(
    base: Base, sweep: Sweep, seeds: list[int], rows: Sequence[designs.Row]
) -> tuple[Grid, list[Config]]:
    """Return the grid and its runs, base's among them. Without `seeds`, each row has its own."""
    design, points = sweep.design, [row.config for row in rows]
    rounds = seeds or sorted({point.seed for point in points})
    runs = [base.config.resolved().with_seed(seed) for seed in rounds]
    runs += [point.with_seed(seed) for point in points for seed in seeds or [point.seed]]
    changes_to = partial(identity.variant_changes, base.config)
    grid = Grid(
        name=sweep.name,
        group=GROUPS.get(sweep.name, sweep.name),
        variants=[*map(changes_to, dict.fromkeys(map(identity.variant_of, runs)))],
        seeds=rounds,
        design=design.kind,
        rows=[
            GridRow(**vars(row) | {"changes": changes_to(row.config)})
            for row in (rows if design.kind or design.tune else ())
        ],
        matched=design.matched_keys,
        tuned=[*design.tune],
    )
    # As it is stored, a free key's tuple is a list.
    return Grid.model_validate_json(grid.model_dump_json()), list(dict.fromkeys(runs))


def search_of(study: Study, base: Base, sweep: Sweep, seeds: list[int]) -> Search:
    asked = [
        sweep.method,
        {p.key: p.spec for p in sweep.parameters},
        sweep.goal[:2],
        sweep.hyperband,
        seeds,
    ]
    version = [_plain(asked), identity.run_id(base.config, base.fingerprint)]
    code: dict[str, str] = {}
    for config in examples(sweep, base.written):
        code |= _code_of(study, base, config)
    for record in study.records().values() if code else ():
        if record.lacks_code and base.counts(record):  # a search of the first release carries on
            code.pop(record.config.model.encoder_layer, None)
    return Search(
        name=sweep.name,
        method=sweep.method,
        version=identity.digest([*version, code] if code else version, 6),
        metric=sweep.goal.metric,
        maximize=sweep.goal.maximize,
        seeds=seeds,
        run_cap=sweep.run_cap,
        axes=sweep.axes,
    )


def new_trial(
    plan: Plan,
    search: Search,
    point: Mapping[str, Any],
    drawn: dict[str, Any],
    number: int,
    key: str,
) -> Trial:
    fields: dict[str, Any] = {}
    try:
        jobs = trial_jobs(plan, search, point)
    except UserError as error:  # such as heads that do not divide the width that was drawn
        jobs, fields = [], {"dropped": "invalid", "cause": str(error).partition(": ")[2]}
    fields |= {"search": search.name, "version": search.version, "key": key, "number": number}
    return Trial(**fields, point=_plain(point), drawn=drawn, runs=[job.id for job in jobs])


def trial_jobs(plan: Plan, search: Search, point: Mapping[str, Any]) -> list[Job]:
    sweep = plan.sweeps[search.name]
    config = variant(plan.base.written, sweep.changes(point))
    runs = (config.with_seed(seed) for seed in search.seeds or [config.seed])
    return [job_of(plan.study, plan.base, run, [sweep.name]) for run in runs]


def examples(sweep: Sweep, base: Config) -> list[Config]:
    """Return configs that the search may draw, with each of its listed values in at least one.

    A search that can draw no valid config is refused, and so is a value that is never valid.
    """
    axes, generator = sweep.axes, random.Random(0)

    def example(fixed: dict[str, Any]) -> Config:
        for _ in range(_TRIES - 1):
            with suppress(UserError):
                return variant(
                    base, sweep.changes(sweep.point(_draw_uniformly(axes, generator) | fixed))
                )
        return variant(base, sweep.changes(sweep.point(_draw_uniformly(axes, generator) | fixed)))

    listed = [{key: choice} for key, axis in axes.items() for choice in axis.get("choices", ())]
    return [example(fixed) for fixed in (*listed, *[dict[str, Any]()] * _EXAMPLES)]


def _warn_if_mostly_invalid(sweep: Sweep, base: Config) -> None:
    generator, causes = random.Random(0), []
    for _ in range(_SURVEYED):
        try:
            variant(base, sweep.changes(sweep.point(_draw_uniformly(sweep.axes, generator))))
        except UserError as error:
            causes.append(str(error))
    if len(causes) > _SURVEYED / 2:
        log.warning(
            'about %d%% of the points of "%s" are invalid, and each counts towards "run_cap"; '
            "narrow its parameters. For example, %s",
            *(100 * len(causes) // _SURVEYED, sweep.name, causes[0]),
        )


def _draw_uniformly(
    axes: Mapping[str, Mapping[str, Any]], generator: random.Random
) -> dict[str, Any]:
    """Draw without Optuna, which is too slow for the thousands of tries that this may take."""

    def one(axis: Mapping[str, Any]) -> Any:
        if "choices" in axis:
            return generator.choice(axis["choices"])
        low, high = axis["low"], axis["high"]
        if axis.get("log"):
            return min(high, max(low, math.exp(generator.uniform(math.log(low), math.log(high)))))
        return generator.randint(low, high) if axis.get("whole") else generator.uniform(low, high)

    return {key: one(axis) for key, axis in axes.items()}


def job_of(study: Study, base: Base, config: Config, sweeps: Iterable[str]) -> Job:
    def ids(code: identity.Codes) -> tuple[str, str]:
        weights = identity.weights_id(base.config, config, base.fingerprint, code)
        return identity.run_id(config, base.fingerprint, code), weights

    code = _code_of(study, base, config)
    # The first release left a layer's code out of the id. Its records count while the file matches.
    if code and any(r and base.counts(r) for r in map(study.record, ids({}))):
        code = {}
    run_id, weights_id = ids(code)
    return Job(
        study=study.name,
        id=run_id,
        weights_id=weights_id,
        variant=identity.variant_name(base.config, config),
        sweeps=tuple(sweeps),
        config=config,
        fingerprint=base.fingerprint,
        code=code,
    )


def _code_of(study: Study, base: Base, config: Config) -> dict[str, str]:
    """Return the code of the config's plug-ins. `base` keeps it, so a plan has one state of it."""
    for key, name in config.plugins.items():
        if name in base.plugins:
            continue
        try:
            code = base.plugins[name] = sources.load_code(name, key)
            if key == "model.encoder_layer":
                seen = study.base().first_seen if study.exists() else {}
                base.first_seen[str(code.file)] = seen.get(str(code.file), code.identity)
        except UserError:
            if sources.read_code(name):
                raise
            # Finished runs need no module, and others are refused before they train.
            known = current_base(study, study.records().values()).plugins if study.exists() else {}
            base.plugins.update({name: known[name]} if name in known else {})
    return base.code_of(config)


def _plain(content: Any) -> Any:
    return json.loads(json.dumps(content, default=str))
