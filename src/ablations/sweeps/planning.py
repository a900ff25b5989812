"""From a base and its sweeps to the list of runs. Planning writes nothing and needs no corpus."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from filelock import FileLock

from ablations.config import identity
from ablations.config.changes import Change
from ablations.config.schema import Config
from ablations.errors import UserError
from ablations.records import Base, Grid, Study
from ablations.reports.paper import GROUPS
from ablations.sweeps.bases import base_of, check_base, variant
from ablations.sweeps.files import Sweep
from ablations.training.job import Job

DEFAULT_SEEDS = 3

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    study: Study
    base: Base
    grids: list[Grid]
    jobs: list[Job]
    """Each run once, all of one seed before the next."""

    def save(self) -> None:
        self.study.runs.mkdir(parents=True, exist_ok=True)
        with FileLock(self.study.runs / "study.lock"):  # another command may be starting it too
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


def plan_sweeps(study: Study, config: Config, sweeps: Iterable[Sweep], seeds: int | None) -> Plan:
    base, grids = base_of(config), []
    members: dict[Config, list[str]] = {}
    for sweep in sweeps:
        own_axis = next((c for point in sweep.points for c in point if c.key == "seed"), None)
        if own_axis and seeds is not None:
            raise UserError(f"{own_axis.place}: this sweep sets the seeds itself; drop --seeds")
        points = [variant(base.config, point) for point in sweep.points]
        rounds = sorted(
            {p.seed for p in points} if own_axis else range(1, (seeds or DEFAULT_SEEDS) + 1)
        )
        runs = [base.config.resolved().with_seed(seed) for seed in rounds]
        runs += points if own_axis else [p.with_seed(seed) for p in points for seed in rounds]
        for run in dict.fromkeys(runs):
            members.setdefault(run, []).append(sweep.name)
        variants = dict.fromkeys(map(identity.variant_of, runs))
        changes = [identity.variant_changes(base.config, each) for each in variants]
        group = GROUPS.get(sweep.name, sweep.name)
        grids.append(Grid(name=sweep.name, group=group, variants=changes, seeds=rounds))
    jobs = [_job(study, base, run, names) for run, names in members.items()]
    return Plan(study, base, grids, sorted(jobs, key=lambda job: job.config.seed))


def plan_run(study: Study, config: Config, changes: Sequence[Change]) -> Plan:
    """One run, as a variant in the study."""
    base = base_of(config)
    return Plan(study, base, [], [_job(study, base, variant(config, changes), [])])


def _job(study: Study, base: Base, config: Config, sweeps: Iterable[str]) -> Job:
    trained = config.model_copy(update={"decode": base.config.decode})
    return Job(
        study=study.name,
        id=identity.run_id(config, base.fingerprint),
        weights_id=identity.run_id(trained, base.fingerprint),
        variant=identity.variant_name(base.config, config),
        sweeps=tuple(sweeps),
        config=config,
        fingerprint=base.fingerprint,
    )
