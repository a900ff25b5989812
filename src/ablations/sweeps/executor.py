"""What the coordinator asks of a place where runs train."""

from typing import Protocol

from ablations.store.jobs import Job


class Executor(Protocol):
    width: int
    """Runs at once."""
    place: str

    @property
    def running(self) -> list[Job]: ...

    def can_start(self, job: Job) -> bool:
        """Not if another command is at work on its weights."""

    def start(self, job: Job) -> None: ...

    def stop(self, job: Job) -> None:
        """Ask it to save itself and end."""

    def wait(self, seconds: float) -> list[tuple[Job, str]]:
        """The jobs that have ended, each with what to say if it left no record or failure."""

    def close(self) -> None: ...
