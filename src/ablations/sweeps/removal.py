"""Taking a variant, its weights or the stale runs out of a study.

A removal is first listed, and then carried out. The files that name a variant go last, so the same
command completes a removal that was interrupted.
"""

import shutil
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from filelock import Timeout

from ablations.config.changes import apply_changes, read_changes
from ablations.config.identity import (
    RECIPE,
    TUNING_SEED,
    variant_changes,
    variant_name,
    variant_of,
    weights_id,
)
from ablations.config.schema import Config
from ablations.errors import UserError
from ablations.launch.queued import queued
from ablations.store.activity import activities
from ablations.store.files import is_held, write_text
from ablations.store.jobs import Job, begun_jobs
from ablations.store.records import Grid, GridRow, Outcome, Record, Study, Trial
from ablations.store.settling import forget_rule
from ablations.store.staleness import current, current_base
from ablations.sweeps.states import stored_jobs
from ablations.tracking import offline

_OF_THE_WEIGHTS = ("weights.ckpt", "weights.removed", "resume.ckpt", "micro_tokens")
_LOCK_SECONDS = 1
"""Whoever asks if a run is going holds its lock for a moment."""


class Run(NamedTuple):
    id: str
    weights_id: str
    name: str
    config: Config
    is_begun: bool
    is_finished: bool
    is_stale: bool


@dataclass(frozen=True)
class Removal:
    study: Study
    files: dict[Run, list[Path]]
    """Each run's files and folders, in the order in which they go."""
    notes: list[str] = field(default_factory=list)
    """These say what else changes, and what stays."""
    weights_only: bool = False
    variant: Config | None = None
    trials: list[Trial] = field(default_factory=list)
    grids: list[Grid] = field(default_factory=list)
    """These are the sweeps that list the variant, as they will be without it."""

    @property
    def paths(self) -> list[Path]:
        return [path for paths in self.files.values() for path in paths]

    @property
    def is_empty(self) -> bool:
        return not (self.files or self.trials or self.grids)


def of_variant(study: Study, variant: Config) -> Removal:
    """List every run of the variant, and its place in the study's sweeps and searches."""
    contents = _Contents(study)
    name = variant_name(contents.base, variant)
    grids = [grid for grid in study.grids() if variant in contents.variants_of(grid)]
    contents.refuse_a_base(variant, grids)
    going = [run for run in contents.runs if contents.is_run_of(variant, run)]
    trials = contents.trials_with(going)
    contents.refuse_runs_in_progress(going)
    sweeps = {*(grid.name for grid in grids), *(trial.search for trial in trials)}
    if busy := sorted(sweeps & {name for each in activities(study) for name in each.sweeps}):
        raise UserError(
            f'the sweep "{busy[0]}" is running, and {name} is part of it; wait for it or stop it'
        )
    notes = contents.notes_on_shared_weights(going)
    changed = [contents.without(variant, grid, notes) for grid in grids]
    if sweeps:
        names = ", ".join(f'"{name}"' for name in sorted(sweeps))
        notes.append(f"It leaves {names}. Repeating a sweep that still has it brings it back.")
    files = contents.files_of(going)
    return Removal(study, files, notes, variant=variant, trials=trials, grids=changed)


def of_weights(study: Study, variant: Config) -> Removal:
    """List the weights of the variant's finished runs, and the links to them."""
    contents = _Contents(study)
    own = [run for run in contents.runs if contents.is_run_of(variant, run)]
    contents.refuse_runs_in_progress(own)
    going = {r.weights_id for r in own if r.is_finished and study.weights(r.weights_id).exists()}
    users = [run for run in contents.runs if run.weights_id in going]
    others = [run for run in users if run not in own]
    for run in others:
        other = variant_name(contents.base, run.config)
        if run.is_finished and run.id == run.weights_id:
            raise UserError(
                f"{variant_name(contents.base, variant)} only decodes otherwise than {other}, and "
                f'has no weights of its own; name "{other}" to remove those of both'
            )
        if not run.is_finished and run.id != run.weights_id:
            raise UserError(
                f"{run.name} is still to be scored with these weights; finish its sweep, or "
                f'remove "{other}" first'
            )
    files = {run: [study.weights(run.id)] * study.weights(run.id).is_symlink() for run in users}
    for run in _last_users(users):
        files[run].append(study.weights(run.weights_id))
    notes = ["The runs stay finished and keep their scores, but can no longer translate."]
    return Removal(study, {r: p for r, p in files.items() if p}, notes, weights_only=True)


def of_stale_runs(study: Study) -> Removal:
    """List the runs of another recipe version, of other data or of a plug-in's earlier code."""
    contents = _Contents(study)
    stale = [run for run in contents.runs if run.is_stale]
    if stale and activities(study):  # its view in Optuna's journal would be deleted under it
        raise UserError(f'a command is at work on "{study.name}"; wait for it or stop it')
    busy = contents.in_progress(stale)
    going = [run for run in stale if run not in busy]
    notes = [f"{run.name} stays, since it is {why}." for run, why in busy.items()]
    notes += contents.notes_on_shared_weights(going)
    return Removal(study, contents.files_of(going), notes, trials=contents.trials_with(going))


def delete(removal: Removal) -> None:
    """Delete what the removal lists. Hold the study's lock, from before it was listed."""
    study, run_ids = removal.study, {run.id for run in removal.files}
    if not removal.weights_only:  # or the journal would restore a search's trials
        from ablations.sweeps.storage import forget_runs

        forget_runs(study, run_ids | {run for trial in removal.trials for run in trial.runs})
    try:
        for shared, runs in groupby(removal.files, key=lambda run: run.weights_id):
            with study.weights_lock(shared).acquire(timeout=_LOCK_SECONDS):
                if removal.weights_only:
                    write_text(study.removed_weights(shared), "")
                _unlink(path for run in runs for path in removal.files[run])
            _remove_if_unused(study, shared)
    except Timeout:
        raise UserError("one of the runs has just begun; stop it, and repeat this") from None
    finally:
        offline.remove_dangling_links(study.runs)
    if removal.variant:
        forget_rule(study, removal.variant)
    _unlink(map(study.trial_path, removal.trials))
    for grid in removal.grids:
        if any(grid.variants):
            study.save_grid(grid)
        else:  # only base is left
            study.grid_path(grid.name).unlink()


class _Contents:
    """Every run that a study has or plans, whether it is current or stale."""

    def __init__(self, study: Study) -> None:
        self._study, self.base = study, study.base().config
        outcomes: list[Outcome] = [*study.failures().values(), *study.records().values()]
        base, begun = current_base(study, outcomes), begun_jobs(study)
        self._planned = stored_jobs(study)
        counted = {each.id for each in current(study, outcomes)} | {j.id for j in self._planned}
        counted -= {each.id for each in outcomes if not base.counts(each)}
        started: dict[str, Job | Outcome] = {job.id: job for job in begun}
        started |= {outcome.id: outcome for outcome in outcomes}
        known = {job.id: job for job in self._planned} | started
        runs = [
            Run(
                id=run_id,
                weights_id=self._weights_id(each),
                name=f"{variant_name(self.base, each.config)} seed={each.config.seed}",
                config=each.config,
                is_finished=isinstance(each, Record),
                is_begun=run_id in started,
                is_stale=run_id not in counted,
            )
            for run_id, each in known.items()
        ]
        # The runs that share weights are neighbours, and the one whose folder holds them is last.
        self.runs = sorted(runs, key=lambda r: (r.config.seed, r.weights_id, r.id == r.weights_id))

    def _weights_id(self, run: Job | Outcome) -> str:
        if isinstance(run, Job):
            return run.weights_id
        if run.recipe == RECIPE:
            return weights_id(self.base, run.config, run.fingerprint, run.code)
        return self._study.weights(run.id).resolve().parent.name

    def variant(self, changes: dict[str, object]) -> Config:
        return variant_of(apply_changes(self.base, read_changes(changes, str(self._study.results))))

    def variants_of(self, grid: Grid) -> list[Config]:
        return [*map(self.variant, grid.variants)]

    def is_run_of(self, variant: Config, run: Run) -> bool:
        """A run that `tune` chose among belongs to a variant if no other row was tuned on it."""
        if run.config.seed == TUNING_SEED:
            tuned = {row for row, keys in self._tuned_rows if self._agree(row, run.config, keys)}
            if tuned:
                return tuned == {variant}
        return variant_of(run.config) == variant

    @cached_property
    def _tuned_rows(self) -> list[tuple[Config, list[str]]]:
        grids = [grid for grid in self._study.grids() if grid.tuned]
        return [(self.variant(row.changes), grid.tuned) for grid in grids for row in grid.rows]

    def _agree(self, one: Config, other: Config, apart_from: Collection[str]) -> bool:
        first, second = (variant_changes(self.base, each) for each in (one, other))
        return all(first.get(k) == second.get(k) for k in first | second if k not in apart_from)

    def trials_with(self, runs: Sequence[Run]) -> list[Trial]:
        run_ids = {run.id for run in runs}
        return [trial for trial in self._study.trials() if run_ids.intersection(trial.runs)]

    def files_of(self, going: Sequence[Run]) -> dict[Run, list[Path]]:
        """Weights stay as long as a run that has begun still uses them."""
        study, run_ids = self._study, {run.id for run in going}
        needed = {run.weights_id for run in self.runs if run.is_begun and run.id not in run_ids}
        scores = [*study.results.glob("evaluations/*/"), *study.results.glob("scores/*/*/")]
        folders = [*scores, study.results / "failures", study.results / "records"]
        last, files = _last_users(going), {}
        for run in going:
            paths = _entries(study.runs / run.id)
            if run.id in needed:
                paths = [path for path in paths if path.name not in _OF_THE_WEIGHTS]
            if run in last and run.weights_id not in (*needed, run.id):
                paths += _entries(study.runs / run.weights_id)
            stored = (f / f"{run.id}.{kind}" for f in folders for kind in ("json", "npz"))
            files[run] = [*paths, *filter(Path.exists, stored)]
        return files

    def notes_on_shared_weights(self, going: Sequence[Run]) -> list[str]:
        run_ids = {run.id for run in going}
        users = {
            variant_name(self.base, run.config)
            for run in self.runs
            if run.is_begun and run.id not in run_ids and run.weights_id in run_ids
            if not self._study.removed_weights(run.weights_id).exists()
        }
        return [f"The weights stay, for {', '.join(sorted(users))}."] if users else []

    def in_progress(self, runs: Sequence[Run]) -> dict[Run, str]:
        """Return the runs whose weights are being worked on or waited for, each with how."""
        study, shared = self._study, {run.weights_id for run in runs}
        users = {run.id: run.weights_id for run in self.runs if run.weights_id in shared}
        handed_out = {run_id for each in activities(study) for run_id in each.running}
        how = {users[run_id]: "running" for run_id in handed_out & users.keys()}
        how |= {each: "running" for each in shared if is_held(study.weights_lock(each))}
        for run_id, slurm_id in queued(study, users).items():
            how[users[run_id]] = f"with Slurm, as the job {slurm_id}"
        return {run: how[run.weights_id] for run in runs if run.weights_id in how}

    def refuse_runs_in_progress(self, runs: Sequence[Run]) -> None:
        for run, how in self.in_progress(runs).items():
            raise UserError(f"{run.name} is {how}, so nothing is removed; wait for it or stop it")

    def refuse_a_base(self, variant: Config, grids: Sequence[Grid]) -> None:
        """Without their base, the other rows would have no verdicts."""
        judged = set[Config]()
        if variant == variant_of(self.base):
            searched = {run_id for trial in self._study.trials() for run_id in trial.runs}
            judged |= {variant_of(job.config) for job in self._planned if job.id not in searched}
        for grid in grids:
            if variant in (variant_of(self.base), self._base_of(grid)):
                judged.update(self.variants_of(grid))
        if judged := judged - {variant, variant_of(self.base)}:
            raise UserError(
                f"{len(judged)} other variant(s) are judged against "
                f"{variant_name(self.base, variant)}; remove those first, or add --weights-only. "
                f"To end the whole study, delete {self._study.results} and {self._study.runs}"
            )

    def _base_of(self, grid: Grid) -> Config:
        return self.variant(next((row.changes for row in grid.rows if row.is_tuned_base), {}))

    def without(self, variant: Config, grid: Grid, notes: list[str]) -> Grid:
        """Return the grid without the variant, and add to `notes` what that does to other rows.

        A design's label tells how a row differs from its reference, so it goes with that reference.
        """
        rows, places = list[GridRow](), dict[int | None, int | None]({None: None})
        base, base_place = self._base_of(grid), 0 if grid.tuned else None
        for index, row in enumerate(grid.rows):
            config, is_orphan = self.variant(row.changes), row.against not in places
            if config == variant or (is_orphan and config == base):
                continue
            update: dict[str, object] = {"against": places.get(row.against, base_place)}
            if is_orphan:
                update["label"] = None
                notes.append(
                    f'The row "{row.label}" was judged against it. It becomes '
                    f"{variant_name(self.base, config)}, judged against base."
                )
            places[index] = len(rows)
            rows.append(row.model_copy(update=update))
        design = grid.design
        if design == "factorial":
            design = None
            notes.append(f'"{grid.name}" loses its main effects, which take every combination.')
        variants = [changes for changes in grid.variants if self.variant(changes) != variant]
        return grid.model_copy(update={"variants": variants, "rows": rows, "design": design})


def _last_users(runs: Iterable[Run]) -> set[Run]:
    return set({run.weights_id: run for run in runs}.values())


def _entries(folder: Path) -> list[Path]:
    """Return what a run's folder holds besides its lock. The job, which names it, comes last."""
    paths = (path for path in folder.glob("*") if path.name != "lock")
    return sorted(paths, key=lambda path: (path.name == "job.json", path))


def _unlink(paths: Iterable[Path]) -> None:
    """Delete files and folders, and the folders that this leaves empty."""
    for path in paths:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
        with suppress(OSError):
            if path.parent.name not in ("records", "failures"):  # other runs write to these
                path.parent.rmdir()


def _remove_if_unused(study: Study, run_id: str) -> None:
    if not _entries(study.runs / run_id):
        shutil.rmtree(study.runs / run_id, ignore_errors=True)
