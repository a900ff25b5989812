"""The processes of one run on one machine: a rank for each device, forked from this one."""

import ctypes
import gc
import logging
import multiprocessing
import os
import signal
import sys
import time
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import wait
from typing import Any

import psutil
from filelock import Timeout

from ablations.store.jobs import Job
from ablations.training.placement import Rank, Slot

TAKEN = "taken"
"""The ending of a run whose weights another command is at work on."""

ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",  # numpy's threads would not survive the fork
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # nor would CUDA, if a check started it
}
"""For the process that forks, from its start."""

_PR_SET_PDEATHSIG = 1


def import_libraries() -> None:
    # Imports leave no garbage, so looking for it only costs a second. Frozen, their objects are
    # not touched, and so not copied, in each fork.
    gc.disable()
    for module in ("ablations.training.run", "torch._dynamo"):  # every optimiser imports the second
        import_module(module)
    gc.freeze()
    gc.enable()


class Crew:
    def __init__(self, job: Job, slot: Slot, first: Rank) -> None:
        # macOS's system libraries do not survive a fork.
        context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
        ranks = [first._replace(local=local) for local in range(slot.devices)]
        self._world = first.world
        self._processes = {
            rank.number: context.Process(target=_serve, args=(job, slot, rank)) for rank in ranks
        }
        for process in self._processes.values():
            process.start()

    def wait(self, seconds: float | None, *others: int) -> list[Any]:
        """Until a rank ends, or one of the `others` can be read."""
        alive = [p.sentinel for p in self._processes.values() if p.exitcode is None]
        return wait([*alive, *others], 0 if self.ending() else seconds)

    def ending(self) -> str | None:
        """Why the run is over, if it is. Only a record shows that it succeeded."""
        codes = {number: process.exitcode for number, process in self._processes.items()}
        if codes.get(0) == os.EX_TEMPFAIL:
            return TAKEN
        # When one rank is killed, the others fail in its wake; the cause is the signal.
        for number, code in sorted(codes.items(), key=lambda item: item[1] or 0):
            if code:
                return describe(code, f"its rank {number}" if self._world > 1 else "its process")
        return "it was told to stop" if codes.get(0) == 0 or self.succeeded() else None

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
        """Leave no process behind: a rank whose peer is gone would wait for ever."""
        for process in self._processes.values():
            if process.exitcode is None:
                kill_tree(process.pid)
            process.join()


def describe(code: int, who: str) -> str:
    if code == -signal.SIGKILL:
        return f"{who} was killed, perhaps for want of memory (try fewer --jobs, or --micro-tokens)"
    if code < 0:
        return f"{who} got {signal.Signals(-code).name}"
    return f"{who} ended with status {code}"


def kill_tree(pid: int) -> None:
    """W&B's helpers leave their parent's process group, so killing that would miss them."""
    with suppress(psutil.Error):
        parent = psutil.Process(pid)
        for process in (parent, *parent.children(recursive=True)):
            with suppress(psutil.Error):
                process.kill()


def follow_parent(number: signal.Signals) -> None:
    """Have the system send this process a signal when its parent dies."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(number))


def _serve(job: Job, slot: Slot, rank: Rank) -> None:
    from ablations.training.run import assist, run

    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    follow_parent(signal.SIGTERM)
    job.folder.mkdir(parents=True, exist_ok=True)
    with job.log.open("ab") as log, open(os.devnull) as nothing:  # noqa: PTH123
        for stream, number in ((nothing, 0), (log, 1), (log, 2)):
            os.dup2(stream.fileno(), number)
    who = f"rank {rank.number}: " if rank.number else ""
    logging.basicConfig(format=f"%(asctime)s {who}%(message)s", force=True)
    logging.getLogger("ablations").setLevel(logging.INFO)
    logging.getLogger("ablations").addHandler(_Warnings(job))
    try:
        (assist if rank.number else run)(job, slot, rank)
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
