"""From a base and its sweeps to the list of runs. Planning writes nothing and needs no corpus."""

import logging
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from ablations.config import identity
from ablations.config.changes import Change, apply_changes, read_changes
from ablations.config.loading import read_config
from ablations.config.schema import DEFAULTS, Config
from ablations.config.yaml_files import find_yaml, known_names
from ablations.data.corpora import CORPORA, fingerprint
from ablations.errors import UserError
from ablations.records import Base, Grid, Study
from ablations.reports.paper import GROUPS
from ablations.sweeps.files import Sweep
from ablations.training.job import Job

DEFAULT_SEEDS = 3
_CORPUS_KEYS = ("data.corpus", "data.source", "data.target", "data.test")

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
            _check_base(self.study, self.base.config)
            self.study.save_base(self.base)
            before = {grid.name: grid.variants for grid in self.study.grids()}
            for grid in self.grids:
                if gone := sum(old not in grid.variants for old in before.get(grid.name, [])):
                    message = (
                        'the sweep "%s" no longer lists %d variant(s); their runs are now "other"'
                    )
                    log.warning(message, grid.name, gone)
                self.study.save_grid(grid)


def choose_base(
    config: str | Path | Config, overrides: Sequence[Change], study: str | None
) -> tuple[Study, Config]:
    """The study and its base config, whose seed is still the config's own."""
    if isinstance(config, Config):  # it may have been altered, unchecked, with `model_copy`
        written = apply_changes(Config(), read_changes(config.model_dump(warnings=False), "config"))
        name = _name_of(written)
    else:
        written, name = read_config(config), find_yaml(config, "config").stem
    for change in overrides:
        if change.key == "seed":
            raise UserError(f"{change.place}: a sweep's base has no seed; use --seeds N")
    base = apply_changes(written, overrides)
    if changed := identity.differences(written, base):
        name += f"-{identity.digest(changed, 6)}"
    chosen = Study(name if study is None else study)
    _check_base(chosen, base)
    return chosen, base


def _name_of(config: Config) -> str:
    """That of a config file with the same settings, so that both find the same runs."""
    for name in known_names("config"):
        with suppress(UserError):
            if not identity.differences(read_config(name), config):
                return name
    return f"custom-{identity.digest(identity.differences(Config(), config), 6)}"


def _check_base(study: Study, base: Config) -> None:
    stored = study.base().config if study.exists() else base
    if changed := identity.differences(stored, base):
        old, spell = stored.flat(), identity.spell
        keys = ", ".join(f"{k} was {spell(old[k])}, now {spell(v)}" for k, v in changed.items())
        raise UserError(
            f'{study.results / "study.json"}: the study "{study.name}" has another base ({keys}); '
            "undo that, or start a new study with --study NAME"
        )


def plan_sweeps(study: Study, config: Config, sweeps: Iterable[Sweep], seeds: int | None) -> Plan:
    base, grids = _base(config), []
    members: dict[Config, list[str]] = {}
    for sweep in sweeps:
        own_axis = next((c for point in sweep.points for c in point if c.key == "seed"), None)
        if own_axis and seeds is not None:
            raise UserError(f"{own_axis.place}: this sweep sets the seeds itself; drop --seeds")
        points = [_variant(base.config, point) for point in sweep.points]
        rounds = sorted(
            {p.seed for p in points} if own_axis else range(1, (seeds or DEFAULT_SEEDS) + 1)
        )
        runs = [base.config.resolved().with_seed(seed) for seed in rounds]
        runs += points if own_axis else [p.with_seed(seed) for p in points for seed in rounds]
        for run in dict.fromkeys(runs):
            members.setdefault(run, []).append(sweep.name)
        variants = dict.fromkeys(map(identity.variant_of, runs))
        changes = [identity.variant_changes(base.config, variant) for variant in variants]
        group = GROUPS.get(sweep.name, sweep.name)
        grids.append(Grid(name=sweep.name, group=group, variants=changes, seeds=rounds))
    jobs = [_job(study, base, run, names) for run, names in members.items()]
    return Plan(study, base, grids, sorted(jobs, key=lambda job: job.config.seed))


def plan_run(study: Study, config: Config, changes: Sequence[Change]) -> Plan:
    """One run, as a variant in the study."""
    base = _base(config)
    return Plan(study, base, [], [_job(study, base, _variant(config, changes), [])])


def _base(config: Config) -> Base:
    return Base(
        config=config.with_seed(DEFAULTS["seed"]),
        fingerprint=fingerprint(config.data),
        recipe=identity.RECIPE,
        synthetic=CORPORA[config.data.corpus].synthetic,
    )


def _variant(base: Config, changes: Sequence[Change]) -> Config:
    for change in changes:
        if change.key in _CORPUS_KEYS and change.value != base.flat()[change.key]:
            raise UserError(
                f'{change.place}: all variants of a study share their data, so "{change.key}" '
                "belongs in its config; choose one with --config"
            )
    return apply_changes(base, changes).resolved()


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
