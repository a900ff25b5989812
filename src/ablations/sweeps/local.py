"""Running jobs on this machine, each in a process of its own."""

import contextlib
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Sequence

from ablations.sweeps.slots import Slot
from ablations.training.job import Job
from ablations.training.worker import STOP_SECONDS, TAKEN


class _Worker:
    def __init__(self, slot: Slot) -> None:
        environment = {"WANDB_ERROR_REPORTING": "false"} | dict(os.environ)
        environment |= {"CUDA_VISIBLE_DEVICES": slot.gpu, "OMP_NUM_THREADS": str(slot.threads)}
        environment["OPENBLAS_NUM_THREADS"] = "1"  # numpy's threads would not survive the fork
        environment["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # nor would CUDA, if a check started it
        # -P keeps a user's own random.py, say, from shadowing the library's.
        command = [sys.executable, "-P", "-m", "ablations.training.worker"]
        self.process = subprocess.Popen(
            [*command, slot.accelerator, str(slot.threads)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            env=environment,
            start_new_session=True,  # Ctrl-C goes to the coordinator alone
        )
        assert self.process.stdin and self.process.stdout
        self._jobs, self._answers = self.process.stdin, self.process.stdout

    def fileno(self) -> int:
        return self._answers.fileno()

    def send(self, job: Job) -> None:
        with contextlib.suppress(BrokenPipeError):  # `answer` will tell
            self._jobs.write(job.model_dump_json().encode() + b"\n")

    def answer(self) -> int | None:
        """The exit code of its job's process, or None if the worker itself has died."""
        line = self._answers.readline()
        return int(line) if line else None

    def ask_to_end(self) -> None:
        self._jobs.close()

    def close(self, patience: float = 0) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(patience)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self._jobs.close()
        self._answers.close()


class LocalExecutor:
    def __init__(self, slots: Sequence[Slot]) -> None:
        self.slots = slots
        self.running: dict[int, Job] = {}
        """By slot."""
        self._workers: dict[int, _Worker] = {}

    def has_room(self) -> bool:
        return len(self.running) < len(self.slots)

    def start(self, job: Job) -> None:
        index = min(set(range(len(self.slots))) - set(self.running))
        if index not in self._workers:
            self._workers[index] = _Worker(self.slots[index])
        self._workers[index].send(job)
        self.running[index] = job

    def wait(self, seconds: float) -> list[tuple[Job, str | None]]:
        """The jobs whose process has ended, and how: None if another command had the job.

        Only a record shows that one succeeded.
        """
        busy = {self._workers[index]: index for index in self.running}
        ended = []
        for worker in select.select(list(busy), [], [], seconds)[0]:
            code = worker.answer()
            if code is None:
                self._workers.pop(busy[worker]).close()
                code = worker.process.returncode
            ended.append((self.running.pop(busy[worker]), None if code == TAKEN else _ending(code)))
        return ended

    def close(self) -> None:
        """Give the runs a few seconds to save themselves, and leave no process behind."""
        deadline = time.monotonic() + STOP_SECONDS
        for worker in self._workers.values():
            worker.ask_to_end()
        for worker in self._workers.values():
            worker.close(max(0, deadline - time.monotonic()))


def _ending(code: int) -> str:
    if code == -signal.SIGKILL:
        return "its process was killed, perhaps for want of memory (try fewer --jobs)"
    if code < 0:
        return f"its process got {signal.Signals(-code).name}"
    return f"its process ended with status {code}" if code else "it was told to stop"
