"""The processes of one run on one machine: a rank for each device, forked from this one."""

import ctypes
import gc
import logging
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import closing, suppress
from importlib import import_module
from multiprocessing.connection import wait
from typing import Any

import psutil
from filelock import Timeout

from ablations.launch.openmp import limit_spinning
from ablations.launch.slots import why_too_large
from ablations.store.jobs import Job
from ablations.store.records import Study
from ablations.training.placement import Rank, Slot

# Any other ending of a run is a sentence that says what went wrong.
TAKEN = "another command is at work on its weights"
STOPPED = "it was told to stop"

FORKING_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",  # numpy's threads would not survive the fork
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # nor would CUDA, if a check started it
}
"""The process that forks needs these from its start."""

_PR_SET_PDEATHSIG = 1


def import_libraries() -> None:
    limit_spinning()
    # Imports leave no garbage, so looking for it only costs a second. Frozen, their objects are
    # not touched, and so not copied, in each fork.
    gc.disable()
    for module in ("ablations.training.run", "torch._dynamo"):  # every optimiser imports the second
        import_module(module)
    gc.freeze()
    gc.enable()


def launch(job: Job, slot: Slot, first: Rank, watch: Callable[["Ranks"], str]) -> str:
    """Start this machine's ranks, and return the ending that `watch` waits for.

    A rank that runs out of memory lowers the job's limit on micro-batches and exits. Its peers may
    be halfway through an exchange of gradients, so they all start again from the checkpoint.
    """
    # A command checks its grids beforehand, but not a search's draws or a cluster's nodes.
    if not job.weights.exists() and (reason := why_too_large(job.config, slot)):
        return reason
    while True:
        limit = job.micro_tokens_limit()
        fresh = first._replace(rendezvous=f"{first.rendezvous}.{limit or 0}")
        with closing(Ranks(job, slot, fresh)) as ranks:
            ending = watch(ranks)
        if ending in (STOPPED, TAKEN) or job.micro_tokens_limit() in (None, limit):
            return ending
        Study(job.study).forget_failure(job.id)  # a peer may have taken the exit for a crash


class Ranks:
    def __init__(self, job: Job, slot: Slot, first: Rank) -> None:
        # macOS's system libraries do not survive a fork.
        context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
        ranks = [first._replace(local=local) for local in range(slot.devices)]
        self.first = first
        self._processes = {
            rank.number: context.Process(target=_run_rank, args=(job, slot, rank)) for rank in ranks
        }
        for process in self._processes.values():
            process.start()

    def wait(self, seconds: float | None, *others: int) -> list[Any]:
        """Wait until a rank ends, or one of the `others` can be read."""
        alive = [p.sentinel for p in self._processes.values() if p.exitcode is None]
        return wait([*alive, *others], 0 if self.ending() else seconds)

    def ending(self) -> str | None:
        """Return why the run is over, if it is. Only a record shows that it succeeded."""
        codes = {number: process.exitcode for number, process in self._processes.items()}
        if codes.get(0) == os.EX_TEMPFAIL:
            return TAKEN
        # When one rank is killed, the others fail in its wake; the cause is the signal.
        for number, code in sorted(codes.items(), key=lambda item: item[1] or 0):
            if code:
                return describe_exit(
                    code, f"its rank {number}" if self.first.world > 1 else "its process"
                )
        return STOPPED if codes.get(0) == 0 or self.succeeded() else None

    def succeeded(self) -> bool:
        return all(process.exitcode == 0 for process in self._processes.values())

    def stop(self, patience: float) -> None:
        """Ask the run to save itself, and wait for that."""
        deadline = time.monotonic() + patience
        for process in self._processes.values():
            process.terminate()
        while not self.ending() and time.monotonic() < deadline:
            self.wait(deadline - time.monotonic())

    def close(self) -> None:
        """Leave no process behind, as a rank whose peer is gone would wait for ever."""
        for process in self._processes.values():
            if process.exitcode is None:
                kill_tree(process.pid)
            process.join()


def describe_exit(code: int, who: str) -> str:
    if code == -signal.SIGKILL:
        return f"{who} was killed, perhaps for lack of memory (try fewer --jobs, or --micro-tokens)"
    if code < 0:
        return f"{who} got {signal.Signals(-code).name}"
    return f"{who} ended with status {code}"


def kill_tree(pid: int) -> None:
    """Kill a process with its descendants, since W&B's helpers leave its process group."""
    with suppress(psutil.Error):
        parent = psutil.Process(pid)
        for process in (parent, *parent.children(recursive=True)):
            with suppress(psutil.Error):
                process.kill()


def _run_rank(job: Job, slot: Slot, rank: Rank) -> None:
    from ablations.training.run import run_other_rank, run_rank_zero

    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if sys.platform == "linux":  # get that signal when the parent dies
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM))
    job.folder.mkdir(parents=True, exist_ok=True)
    with job.log.open("ab") as log, open(os.devnull) as nothing:  # noqa: PTH123
        for stream, number in ((nothing, 0), (log, 1), (log, 2)):
            os.dup2(stream.fileno(), number)
    who = f"rank {rank.number}: " if rank.number else ""
    logging.basicConfig(format=f"%(asctime)s {who}%(message)s", force=True)
    logging.getLogger("ablations").setLevel(logging.INFO)
    logging.getLogger("ablations").addHandler(_Warnings(job))
    try:
        (run_other_rank if rank.number else run_rank_zero)(job, slot, rank)
    except Timeout:
        sys.exit(os.EX_TEMPFAIL)


class _Warnings(logging.Handler):
    """Passes warnings on to the coordinator, as no one reads the log of a run that succeeds."""

    def __init__(self, job: Job) -> None:
        super().__init__()
        self._job = job

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno == logging.WARNING:
            self._job.warn(record.getMessage())
