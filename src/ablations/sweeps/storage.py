"""Optuna's storage, a journal in the study's folder or a database, and the grids' view in it."""

import json
import logging
import re
import time
import uuid
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import optuna
from filelock import FileLock
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.storages import BaseStorage, RDBStorage
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from ablations.config.identity import digest, format_value, run_id
from ablations.errors import UserError, require
from ablations.store.files import write_text
from ablations.store.jobs import Job
from ablations.store.records import Failure, Record, Study
from ablations.sweeps.files import DEFAULT_GOAL
from ablations.sweeps.planning import Plan

_TRIES = 4

T = TypeVar("T")

log = logging.getLogger(__name__)


def journal_of(study: Study) -> Path:
    return study.runs / "optuna.journal"


def open_journal(path: Path) -> BaseStorage:
    # Optuna's own lock outlives a killed holder, and stalls the next command for 30 s.
    lock: Any = FileLock(f"{path}.flock")
    return JournalStorage(JournalFileBackend(str(path), lock))


def forget_runs(study: Study, run_ids: Collection[str]) -> None:
    """Take the runs' trials out of the journal.

    Optuna deletes only whole studies, so each study that has such a trial is made anew without it.
    """
    if not run_ids or not (journal := journal_of(study)).exists():
        return
    _silence_optuna()
    with _lock_of(study):
        storage = _open_or_replace(journal)
        for name in optuna.get_all_study_names(storage):
            old = optuna.load_study(study_name=name, storage=storage)
            trials, direction = old.trials, old.direction
            kept = [trial for trial in trials if _runs_of(trial).isdisjoint(run_ids)]
            if len(kept) == len(trials):
                continue
            optuna.delete_study(study_name=name, storage=storage)
            # Earlier releases marked a draw that counts with its number, which is about to change.
            kept = [t for t in kept if t.user_attrs.pop("turn", None) in (None, t.number)]
            if kept:
                new = optuna.create_study(storage=storage, study_name=name, direction=direction)
                new.add_trials(kept)


def _runs_of(trial: FrozenTrial) -> set[str]:
    """A search's trial stands for a run with each seed, and a grid's for one run."""
    attrs = trial.user_attrs
    return (
        set(json.loads(attrs["trial"])["runs"]) if "trial" in attrs else {attrs.get("run_id", "")}
    )


def _lock_of(study: Study) -> FileLock:
    return FileLock(study.runs / "optuna.lock")


def _silence_optuna() -> None:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)


def _open_or_replace(journal: Path) -> BaseStorage:
    with suppress(ValueError, KeyError):
        storage = open_journal(journal)
        if journal.read_bytes()[-1:] in (b"", b"\n"):
            return storage
    log.warning("%s is damaged, and is made again from the records", journal)
    journal.replace(journal.with_suffix(".damaged"))
    return open_journal(journal)


def require_driver(url: str) -> None:
    if url.startswith("postgresql+psycopg:"):
        require("psycopg", "psycopg[binary]", "--storage with PostgreSQL")


class AskAndTellStudy(optuna.Study):
    was_stopped = False

    def stop(self) -> None:
        """A sampler that has no more points calls this, which Optuna allows only in `optimize`."""
        self.was_stopped = True


class Storage:
    def __init__(self, plan: Plan, url: str | None) -> None:
        """A URL that does not work is refused here, and nothing is written under the study."""
        _silence_optuna()
        self._runs, self._journal = plan.study.runs, journal_of(plan.study)
        self.is_shared = url is not None
        self.name = _without_password(url) if url else str(self._journal)
        self.lock = _lock_of(plan.study)
        """This keeps out the other commands that see this disk."""
        self.backend: Any = self._connect(url) if url else None
        # A database may serve many studies, of which some share a name but not a base.
        base = run_id(plan.base.config, plan.base.fingerprint)[:6]
        self._prefix = f"{plan.study.name}-{base}/" if url else ""

    def has_the_study(self) -> bool:
        """Return whether some machine has begun the plan's study in this database."""
        names = optuna.get_all_study_names(self.backend)
        return any(name.startswith(self._prefix) for name in names)

    @cached_property
    def home(self) -> str:
        """This tells the trials of this disk from those of other machines."""
        path = self._runs / "home"
        with self.lock:
            if not path.exists():
                write_text(path, uuid.uuid4().hex)
        return f"{path.read_text()}-{path.stat().st_ino}"  # a copy of the folder is another disk

    def load_study(self, name: str, *, maximize: bool) -> AskAndTellStudy:
        """Load the study, which is created if it is new."""
        with self.lock:
            self.backend = self.backend or _open_or_replace(self._journal)
        name = self._prefix + name
        direction = StudyDirection.MAXIMIZE if maximize else StudyDirection.MINIMIZE
        _retrying(
            lambda: optuna.create_study(
                storage=self.backend, study_name=name, direction=direction, load_if_exists=True
            )
        )
        return AskAndTellStudy(name, self.backend)

    def save_archive(self, key: str, archive: bytes) -> None:
        """Keep a trial's results for other machines. `user_attrs` hold only 64 kB on MySQL."""
        table, key = self._archives, digest([self._prefix, key], 32)
        with self.backend.engine.begin() as connection:
            connection.execute(table.delete().where(table.c.trial == key))
            connection.execute(table.insert().values(trial=key, archive=archive))

    def load_archive(self, key: str) -> bytes | None:
        table, key = self._archives, digest([self._prefix, key], 32)
        with self.backend.engine.connect() as connection:
            row = connection.execute(table.select().where(table.c.trial == key)).first()
        return row.archive if row else None

    def explain(self, error: Exception) -> str:
        first_line = _without_password(str(error).partition("\n")[0])
        return f"{self.name}: {first_line}"

    @cached_property
    def _archives(self) -> Any:
        from sqlalchemy import Column, LargeBinary, MetaData, String, Table

        table = Table(
            "ablations_archives",
            MetaData(),
            Column("trial", String(32), primary_key=True),
            Column("archive", LargeBinary(2**32 - 1)),
        )
        _retrying(lambda: table.create(self.backend.engine, checkfirst=True))
        return table

    def _connect(self, url: str) -> RDBStorage:
        require_driver(url)
        try:
            # A connection idles for a whole run, and the server may have dropped it by then.
            return _retrying(lambda: RDBStorage(url, engine_kwargs={"pool_pre_ping": True}))
        except Exception as error:
            example = "postgresql+psycopg://user@host/database"
            raise UserError(
                f"--storage {self.explain(error)}; give a URL that works, such as {example}"
            ) from None


class GridViews:
    """Each grid as an Optuna study, with a trial for each run.

    The plan lists a grid's runs itself, so that each is trained once. These studies are only a view
    of the records, and trouble with them never stops a sweep.
    """

    def __init__(self, plan: Plan, storage: Storage) -> None:
        self._storage, self._grids = storage, dict[str, _GridView]()
        with self._guarded():
            for name in (grid.name for grid in plan.grids):
                jobs = [job for job in plan.jobs if name in job.sweeps]
                self._grids[name] = _GridView(storage, name, jobs)

    def start(self, job: Job) -> None:
        with self._guarded():
            for name in self._grids.keys() & job.sweeps:
                self._grids[name].start(job)

    def end(self, job: Job, outcome: Record | Failure) -> None:
        with self._guarded():
            for name in self._grids.keys() & job.sweeps:
                self._grids[name].end(job, outcome)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            with self._storage.lock:
                yield
        except Exception as error:
            self._grids.clear()
            log.warning("%s; the next sweep will bring it up to date", self._storage.explain(error))


class _GridView:
    def __init__(self, storage: Storage, name: str, jobs: Sequence[Job]) -> None:
        settings = [job.config.flat() for job in jobs]
        keys = dict.fromkeys(key for flat in settings for key in flat)
        values = {key: {format_value(flat.get(key)) for flat in settings} for key in keys}
        choices = {k: sorted(each) for k, each in values.items() if len(each) > 1 and k != "seed"}
        self._space: dict[str, BaseDistribution] = {
            key: CategoricalDistribution(each) for key, each in choices.items()
        }
        self._space["seed"] = IntDistribution(0, max(job.config.seed for job in jobs))
        self._home, self._is_shared = storage.home, storage.is_shared
        # Optuna refuses changed choices, so an edited sweep file gets a study of its own.
        self._study = storage.load_study(f"{name}-{digest(choices, 6)}", maximize=True)
        complete = self._study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])
        entered = {trial.user_attrs.get("run_id") for trial in complete}
        for job in jobs:
            if job.id not in entered and isinstance(record := job.outcome(), Record):
                self.end(job, record)

    def start(self, job: Job) -> None:
        """A resumed run carries on in the trial that it left open."""
        if self._open_trial(job) is None:
            self._add(job, TrialState.RUNNING)

    def end(self, job: Job, outcome: Record | Failure) -> None:
        score = outcome.metrics[DEFAULT_GOAL.metric] if isinstance(outcome, Record) else None
        state = TrialState.FAIL if score is None else TrialState.COMPLETE
        if (number := self._open_trial(job)) is None:
            self._add(job, state, score)
        else:
            self._study.tell(number, score, state, skip_if_finished=True)

    def _open_trial(self, job: Job) -> int | None:
        for trial in self._study.get_trials(deepcopy=False, states=[TrialState.RUNNING]):
            # A journal's trials are all this disk's, also after the study has moved to another.
            is_ours = not self._is_shared or trial.user_attrs.get("home") == self._home
            if is_ours and trial.user_attrs.get("run_id") == job.id:
                return trial.number
        return None

    def _add(self, job: Job, state: TrialState, score: float | None = None) -> None:
        flat = job.config.flat()
        params = {key: format_value(flat.get(key)) for key in self._space} | {
            "seed": job.config.seed
        }
        attrs = {"run_id": job.id, "variant": job.variant, "home": self._home}
        self._study.add_trial(
            optuna.trial.create_trial(
                state=state, value=score, params=params, distributions=self._space, user_attrs=attrs
            )
        )


def _retrying(step: Callable[[], T]) -> T:
    """Machines that start together all make the tables and the study, and all but one fail."""
    for _ in range(_TRIES - 1):
        try:
            return step()
        except Exception as error:
            if not re.search("already exists|duplicate|unique|locked|alembic", str(error), re.I):
                raise
            time.sleep(0.5)
    return step()


def _without_password(text: str) -> str:
    return re.sub(r"(?<=password=)[^&\s]+", "***", re.sub(r"(://[^:/@\s]*):\S*@", r"\1:***@", text))
