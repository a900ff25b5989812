"""Where a run goes: to processes on this machine, or to a Slurm job."""

from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:  # `--help` imports this package for its options
    from ablations.store.jobs import Job


class Executor(Protocol):
    """What the coordinator asks of a place where runs train."""

    width: int
    """The number of runs that it takes at once."""
    place: str

    @property
    def running(self) -> list["Job"]: ...

    def can_start(self, job: "Job") -> bool:
        """Return False if another command is at work on the job's weights."""

    def start(self, job: "Job") -> None: ...

    def stop(self, job: "Job") -> None:
        """Ask the run to save itself and end."""

    def wait(self, seconds: float) -> list[tuple["Job", str]]:
        """Return the jobs that have ended, each with the cause in case it left no outcome."""

    def close(self) -> None: ...
