"""Doing a piece of work once, though several commands and runs ask for it together."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from ablations.data.progress import say


@contextmanager
def exclusive(path: Path, work: str) -> Iterator[None]:
    """Hold this lock while `path` is made. The system frees it if its holder dies."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(f"{path}.lock")
    try:
        lock.acquire(timeout=2)
    except Timeout:
        say(f"Waiting for another command that is {work}")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
