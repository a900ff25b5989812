"""What the commands that are training a study's runs tell `dashboard` and `remove`."""

import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from ablations.store.files import Damaged, Stored, is_held, read_json, write_text
from ablations.store.jobs import Job
from ablations.store.records import Study

_PREFIX = ".command-"


class Activity(Stored):
    """`runs/<study>/.command-<key>.json`, which counts while the lock beside it is held."""

    sweeps: list[str]
    running: list[str]
    """These runs have been handed out, though they may still be starting or in Slurm's queue."""
    progress: str
    """This says how many runs are done and how much time is left, as the terminal does."""


@contextmanager
def announcing(
    study: Study, sweeps: Iterable[str]
) -> Iterator[Callable[[Iterable[Job], str], None]]:
    """Yield a function that publishes the command's running jobs and its line of progress."""
    for left_behind in study.runs.glob(f"{_PREFIX}*.json"):
        if not is_held(_lock_of(left_behind)):
            _remove(left_behind)
    path, names = study.runs / f"{_PREFIX}{uuid.uuid4().hex[:8]}.json", sorted(set(sweeps))
    published = None

    def announce(running: Iterable[Job], progress: str) -> None:
        nonlocal published
        activity = Activity(sweeps=names, running=[job.id for job in running], progress=progress)
        if activity != published:
            with suppress(OSError):  # a full disk is left to be noticed by the runs
                write_text(path, activity.model_dump_json(), durable=False)
                published = activity

    try:
        with _lock_of(path):
            announce([], "starting")
            yield announce
    finally:
        _remove(path)


def activities(study: Study) -> list[Activity]:
    """Return what each command that is at work on the study last published."""
    found = []
    for path in sorted(study.runs.glob(f"{_PREFIX}*.json")):
        with suppress(FileNotFoundError, Damaged):
            if is_held(_lock_of(path)):
                found.append(read_json(path, Activity))
    return found


def _lock_of(path: Path) -> FileLock:
    return FileLock(path.with_suffix(".lock"))


def _remove(path: Path) -> None:
    for each in (path, path.with_suffix(".lock")):
        with suppress(OSError):
            each.unlink()
