"""Work on a corpus that takes a while: it shows its progress, and only one command does it."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TypeVar

from filelock import FileLock, Timeout
from rich import progress
from rich.console import Console

_QUIET_SECONDS = 1

Chunk = TypeVar("Chunk", bound=Sized)


@contextmanager
def showing(
    task: str, total: int | None, *, in_bytes: bool = False
) -> Iterator[Callable[[int], None]]:
    """Give a function to call with the amount done so far. Quick work shows nothing."""
    console = Console(stderr=True, force_jupyter=False)
    amount = [progress.DownloadColumn(), progress.TransferSpeedColumn()]
    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        *(amount if in_bytes else [progress.TextColumn("{task.completed:,} pairs")]),
        progress.TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
    )
    row, due = bar.add_task(task, total=total), time.monotonic() + _QUIET_SECONDS
    with ExitStack() as stack:

        def update(done: int) -> None:
            nonlocal due
            bar.update(row, completed=done)
            if time.monotonic() >= due:
                due = float("inf")
                if console.is_terminal:
                    stack.enter_context(bar)
                else:
                    say(task)

        yield update


def counting(chunks: Iterable[Chunk], task: str, total: int | None = None) -> Iterator[Chunk]:
    done = 0
    with showing(task, total) as update:
        for chunk in chunks:
            yield chunk
            update(done := done + len(chunk))


def say(task: str) -> None:
    print(f"{task}...", file=sys.stderr, flush=True)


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
