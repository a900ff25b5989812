"""From a study's base and its sweeps to the list of runs.

`results/` is untouched until `Plan.save`.
"""

import json
import logging
import math
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ablations.config import identity
from ablations.config.changes import Change, apply_changes, as_config, read_config
from ablations.config.paths import READING_KEYS
from ablations.config.revisions import REVISIONS, Revision, earlier_forms, undo
from ablations.config.schema import DEFAULTS, Config
from ablations.config.yaml_files import GROUPS, find_yaml, known_names
from ablations.data.corpora import fingerprint
from ablations.data.pinning import pin
from ablations.errors import UserError
from ablations.store import sharing
from ablations.store.jobs import Job
from ablations.store.records import Base, Grid, Search, Study, Trial
from ablations.sweeps.files import Sweep

# Scores can be compared only on the same dev set, counted in the same way.
_SHARED = "corpus train dev dev_sets test source target dev_size tokenizer concat"
_READING_KEYS = {f"data.{name}" for name in READING_KEYS}
_CORPUS_KEYS = {f"data.{name}" for name in _SHARED.split()} | _READING_KEYS


DEFAULT_SEEDS = 3
_TRIES, _EXAMPLES = 1000, 32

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

    def save(self) -> None:
        self.study.runs.mkdir(parents=True, exist_ok=True)
        with self.study.lock():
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
        sharing.take(self.jobs)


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
    """Plan one run, as a variant in the study."""
    base = base_of(config)
    return Plan(study, base, [job_of(study, base, variant(config, changes), [])])


def seed_axis(sweep: Sweep) -> str | None:
    """Return where the sweep sets the seed, if it does."""
    for parameter in sweep.parameters:
        listed = [parameter.value(choice) for choice in parameter.axis.get("choices", ())]
        changes = (change for value in listed or [0] for change in parameter.changes(value))
        if place := next((change.place for change in changes if change.key == "seed"), None):
            return place
    return None


def grid_of(base: Base, sweep: Sweep, seeds: list[int]) -> tuple[Grid, list[Config]]:
    """Return the grid and its runs, base's among them. Without `seeds`, each point has its own."""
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
        sweep.hyperband,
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
    config = variant(plan.base.config, sweep.changes(point))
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


def choose_base(
    config: str | Path | Config, overrides: Sequence[Change], study: str | None
) -> tuple[Study, Config]:
    """Return the study and its base config, with pinned files and still with its own seed."""
    for change in overrides:
        if change.key == "seed":
            raise UserError(f"{change.place}: a sweep's base has no seed; use --seeds N")
    written = as_config(config)
    file = None if isinstance(config, Config) else find_yaml(config, "config")

    def resolve(written: Config, undone: Sequence[Revision] = ()) -> tuple[Study, Config]:
        name = file.stem if file else _name_of(written, undone)
        asked = apply_changes(written, overrides)
        base = pinned(asked, overrides)
        if changed := _changed(written, asked, base):
            name += f"-{identity.digest(changed, 6)}"
        return Study(name if study is None else study), base

    chosen, base = resolve(written)
    if begun := _begun_earlier(written, resolve):
        if changes := _describe_changes(begun[1], base):
            log.warning(
                'the study "%s" keeps the base that it began with (%s); add --study NAME to start '
                "one on today's config",
                begun[0].name,
                changes,
            )
        chosen, base = begun
    check_base(chosen, base)
    if chosen.exists() and chosen.base().fingerprint != fingerprint(base.data):
        log.warning('the data of the study "%s" has changed, so its runs are stale', chosen.name)
    return chosen, base


def _begun_earlier(
    written: Config, resolve: Callable[[Config, Sequence[Revision]], tuple[Study, Config]]
) -> tuple[Study, Config] | None:
    """Return the study and base that the same request gave before a shipped config changed."""
    for count in range(len(REVISIONS)):
        for earlier in earlier_forms(written, REVISIONS[count:]):
            study, base = resolve(earlier, REVISIONS[count:])
            stored = study.base() if study.exists() else None
            if stored and stored.revisions == count and not _describe_changes(stored.config, base):
                return study, base
    return None


def pinned(config: Config, changes: Sequence[Change] = ()) -> Config:
    """Put digests in place of the config's paths. The `changes` to it must have an effect."""
    data = pin(config.data)
    for change in changes:
        if change.key == "data.test" and config.data.test and not data.test:
            raise UserError(f'{change.place}: there is no test set; name its files in "data.test"')
        if change.key == "data.vocab_size" and config.data.vocab_size != data.vocab_size:
            raise UserError(
                f'{change.place}: the model in "data.subwords" has {data.vocab_size} pieces, which '
                'decides "data.vocab_size"; set one of the two'
            )
    return config.model_copy(update={"data": data})


def _changed(old: Config, new: Config, new_pinned: Config) -> dict[str, Any]:
    """Return what a study's name is made from. Files count by their content, not their paths."""
    values = new_pinned.flat()
    return {key: values[key] for key in identity.differences(old, new) if key not in _READING_KEYS}


def _name_of(config: Config, undone: Sequence[Revision]) -> str:
    """Name a config after a file with the same settings, so that both find the same runs."""
    for name in known_names("config"):
        with suppress(UserError):
            if not identity.differences(undo(read_config(name), undone), config):
                return name
    return f"custom-{identity.digest(_changed(Config(), config, pinned(config)), 6)}"


def check_base(study: Study, base: Config) -> None:
    """Refuse another base than the stored one."""
    if study.exists() and (changes := _describe_changes(study.base().config, base)):
        raise UserError(
            f'{study.results / "study.json"}: the study "{study.name}" has another base '
            f"({changes}); undo that, or start a new study with --study NAME"
        )


def _describe_changes(stored: Config, base: Config) -> str:
    """Say how `base` differs from a study's. Other data files only make the old runs stale."""
    free = {"data.train", "data.dev"}
    if stored.data.dev != base.data.dev:
        free.add("data.dev_size")
    old = stored.flat()
    return ", ".join(
        f"{key} was {identity.format_value(old[key])}, now {identity.format_value(new)}"
        for key, new in identity.differences(stored, base).items()
        if key not in free
    )


def base_of(config: Config) -> Base:
    config = pinned(config)
    return Base(
        config=config.with_seed(DEFAULTS["seed"]),
        fingerprint=fingerprint(config.data),
        recipe=identity.RECIPE,
        synthetic=config.data.synthetic,
        revisions=len(REVISIONS),
    )


def variant(base: Config, changes: Sequence[Change]) -> Config:
    for change in changes:
        if change.key in _CORPUS_KEYS and _alters(base, change):
            raise UserError(
                f'{change.place}: all variants of a study share their data, so "{change.key}" '
                "belongs in its config; choose one with --config"
            )
    return pinned(apply_changes(base, changes), changes).resolved()


def _alters(base: Config, change: Change) -> bool:
    with suppress(UserError):
        data = apply_changes(base, [change]).data
        return data != base.data and (change.key in _READING_KEYS or pin(data) != base.data)
    return True
