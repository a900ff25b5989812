"""Optuna's storage: a journal file in the study's folder, or whatever `--storage` names."""

import logging
import re
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import optuna
from filelock import FileLock
from optuna.storages import BaseStorage, RDBStorage
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from ablations.config.identity import run_id
from ablations.errors import UserError, require
from ablations.store.files import write_text
from ablations.store.records import Study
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


def require_driver(url: str) -> None:
    if url.startswith("postgresql+psycopg:"):
        require("psycopg", "psycopg[binary]", "--storage with PostgreSQL")


class Storage:
    def __init__(self, plan: Plan, url: str | None) -> None:
        """A URL that does not work is refused here, and nothing is written."""
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._runs, self._journal = plan.study.runs, journal_of(plan.study)
        self.is_shared = url is not None
        self.name = _without_password(url) if url else str(self._journal)
        self.lock = FileLock(self._runs / "optuna.lock")
        """Keeps out the other commands that see this disk."""
        self._storage = self._connect(url) if url else None
        # A database may serve many studies, of which some share a name but not a base.
        base = run_id(plan.base.config, plan.base.fingerprint)[:6]
        self._prefix = f"{plan.study.name}-{base}/" if url else ""

    @property
    def home(self) -> str:
        """Tells this disk's trials from those of other machines."""
        path = self._runs / "home"
        with self.lock:
            if not path.exists():
                write_text(path, uuid.uuid4().hex)
            return (
                f"{path.read_text()}-{path.stat().st_ino}"  # a copy of the folder is another disk
            )

    def study(self, name: str, *, maximize: bool) -> "Trials":
        with self.lock:
            storage = self._storage = self._storage or self._open_journal()
        name = self._prefix + name
        direction = StudyDirection.MAXIMIZE if maximize else StudyDirection.MINIMIZE
        _patiently(
            lambda: optuna.create_study(
                storage=storage, study_name=name, direction=direction, load_if_exists=True
            )
        )
        return Trials(storage, storage.get_study_id_from_name(name))

    def explain(self, error: Exception) -> str:
        return f"{self.name}: {_without_password(str(error).partition(chr(10))[0])}"

    def _connect(self, url: str) -> BaseStorage:
        require_driver(url)
        try:
            # A connection idles for a whole run, and the server may have dropped it by then.
            return _patiently(lambda: RDBStorage(url, engine_kwargs={"pool_pre_ping": True}))
        except Exception as error:
            example = "postgresql+psycopg://user@host/database"
            raise UserError(
                f"--storage {self.explain(error)}; give a URL that works, such as {example}"
            ) from None

    def _open_journal(self) -> BaseStorage:
        try:
            storage = open_journal(self._journal)
            if self._journal.read_bytes()[-1:] in (b"", b"\n"):
                return storage
        except (ValueError, KeyError):
            pass
        log.warning("%s is damaged, and is made again from the records", self._journal)
        self._journal.replace(self._journal.with_suffix(".damaged"))
        return open_journal(self._journal)


class Trials:
    """One Optuna study. Trials are added whole, so a kill never leaves half of one."""

    def __init__(self, storage: BaseStorage, study_id: int) -> None:
        self._storage, self._id = storage, study_id

    def all(self) -> list[FrozenTrial]:
        return self._storage.get_all_trials(self._id, deepcopy=False)

    def add(self, state: TrialState = TrialState.RUNNING, **fields: Any) -> int:
        trial = optuna.trial.create_trial(state=state, **fields)
        return self._storage.get_trial_number_from_id(
            self._storage.create_new_trial(self._id, trial)
        )

    def report(self, number: int, step: int, value: float) -> None:
        self._storage.set_trial_intermediate_value(self._trial_id(number), step, value)

    def close(
        self, number: int, state: TrialState, value: float | None = None, **notes: Any
    ) -> None:
        """Nothing happens if another command has closed it."""
        trial_id = self._trial_id(number)
        with suppress(optuna.exceptions.UpdateFinishedTrialError):
            for key, note in notes.items():
                self._storage.set_trial_user_attr(trial_id, key, note)
            self._storage.set_trial_state_values(
                trial_id, state, None if value is None else [value]
            )

    def _trial_id(self, number: int) -> int:
        return self._storage.get_trial_id_from_study_id_trial_number(self._id, number)


def _patiently(step: Callable[[], T]) -> T:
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
