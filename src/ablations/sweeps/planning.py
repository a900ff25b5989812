"""From a base and its sweeps to the list of runs. `results/` is untouched until `Plan.save`."""

import json
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from filelock import FileLock

from ablations.config import identity
from ablations.config.changes import Change
from ablations.config.schema import Config
from ablations.config.yaml_files import GROUPS
from ablations.errors import UserError
from ablations.store.jobs import Job
from ablations.store.records import Base, Grid, Search, Study, Trial
from ablations.sweeps.bases import base_of, check_base, variant
from ablations.sweeps.files import Sweep
from ablations.sweeps.sampling import examples

DEFAULT_SEEDS = 3

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    study: Study
    base: Base
    jobs: list[Job]
    """Each run of the grids once, all of one seed before the next."""
    grids: list[Grid] = field(default_factory=list)
    searches: list[Search] = field(default_factory=list)
    """Their runs are not known until they are drawn."""
    sweeps: dict[str, Sweep] = field(default_factory=dict)

    def save(self) -> None:
        self.study.runs.mkdir(parents=True, exist_ok=True)
        with self.lock():
            check_base(self.study, self.base.config)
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

    def lock(self) -> FileLock:
        """Another command may be starting the study too."""
        return FileLock(self.study.runs / "study.lock")


def plan_sweeps(study: Study, config: Config, sweeps: Iterable[Sweep], seeds: int | None) -> Plan:
    base, grids, searches, by_name = base_of(config), [], [], {s.name: s for s in sweeps}
    members: dict[Config, list[str]] = {}
    for sweep in by_name.values():
        own_axis = seed_axis(sweep)
        if own_axis and seeds is not None:
            raise UserError(f"{own_axis}: this sweep sets the seeds itself; drop --seeds")
        rounds = [] if own_axis else [*range(1, (seeds or DEFAULT_SEEDS) + 1)]
        if sweep.is_search:
            examples(sweep, base.config)  # refuses what cannot be drawn
            searches.append(search_of(base, sweep, rounds))
            continue
        grid, runs = grid_of(base, sweep, rounds)
        grids.append(grid)
        for run in runs:
            members.setdefault(run, []).append(sweep.name)
    jobs = [job_of(study, base, run, names) for run, names in members.items()]
    return Plan(study, base, sorted(jobs, key=lambda j: j.config.seed), grids, searches, by_name)


def plan_run(study: Study, config: Config, changes: Sequence[Change]) -> Plan:
    """One run, as a variant in the study."""
    base = base_of(config)
    return Plan(study, base, [job_of(study, base, variant(config, changes), [])])


def seed_axis(sweep: Sweep) -> str | None:
    """Where the sweep sets the seed, if it does."""
    for parameter in sweep.parameters:
        listed = [parameter.value(choice) for choice in parameter.axis.get("choices", ())]
        changes = (change for value in listed or [0] for change in parameter.changes(value))
        if place := next((change.place for change in changes if change.key == "seed"), None):
            return place
    return None


def grid_of(base: Base, sweep: Sweep, seeds: list[int]) -> tuple[Grid, list[Config]]:
    """With its runs, base's among them. Without `seeds`, each point brings its own."""
    points = [variant(base.config, point) for point in sweep.points]
    rounds = seeds or sorted({point.seed for point in points})
    runs = [base.config.resolved().with_seed(seed) for seed in rounds]
    runs += [point.with_seed(seed) for point in points for seed in seeds or [point.seed]]
    variants = dict.fromkeys(map(identity.variant_of, runs))
    changes = [identity.variant_changes(base.config, each) for each in variants]
    group = GROUPS.get(sweep.name, sweep.name)
    grid = Grid(name=sweep.name, group=group, variants=changes, seeds=rounds)
    return grid, list(dict.fromkeys(runs))


def search_of(base: Base, sweep: Sweep, seeds: list[int]) -> Search:
    asked = [
        sweep.method,
        {p.key: p.spec for p in sweep.parameters},
        sweep.goal[:2],
        sweep.ladder,
        seeds,
    ]
    version = [_plain(asked), identity.run_id(base.config, base.fingerprint)]
    return Search(
        name=sweep.name,
        method=sweep.method,
        version=identity.digest(version, 6),
        metric=sweep.goal.metric,
        maximize=sweep.goal.maximize,
        seeds=seeds,
        run_cap=sweep.run_cap,
        axes=sweep.axes,
    )


def new_trial(
    plan: Plan,
    sweep: Sweep,
    search: Search,
    point: Mapping[str, Any],
    drawn: dict[str, Any],
    number: int,
    key: str,
) -> tuple[Trial, list[Job]]:
    fields: dict[str, Any] = {}
    try:
        jobs = trial_jobs(plan, sweep, search, point)
    except UserError as error:  # such as heads that do not divide the width that was drawn
        jobs, fields = [], {"dropped": "invalid", "cause": str(error).partition(": ")[2]}
    fields |= {"search": search.name, "version": search.version, "key": key, "number": number}
    return Trial(**fields, point=_plain(point), drawn=drawn, runs=[job.id for job in jobs]), jobs


def trial_jobs(plan: Plan, sweep: Sweep, search: Search, point: Mapping[str, Any]) -> list[Job]:
    config = variant(plan.base.config, sweep.changes(point))
    runs = (config.with_seed(seed) for seed in search.seeds or [config.seed])
    return [job_of(plan.study, plan.base, run, [sweep.name]) for run in runs]


def job_of(study: Study, base: Base, config: Config, sweeps: Iterable[str]) -> Job:
    return Job(
        study=study.name,
        id=identity.run_id(config, base.fingerprint),
        weights_id=identity.weights_id(base.config, config, base.fingerprint),
        variant=identity.variant_name(base.config, config),
        sweeps=tuple(sweeps),
        config=config,
        fingerprint=base.fingerprint,
    )


def _plain(content: Any) -> Any:
    return json.loads(json.dumps(content, default=str))
