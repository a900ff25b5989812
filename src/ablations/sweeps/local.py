"""Running jobs on this machine, each in processes of its own."""

import contextlib
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Sequence

from ablations.store.jobs import Job
from ablations.training.crew import ENVIRONMENT, describe, kill_tree
from ablations.training.placement import Slot
from ablations.training.worker import STOP_SECONDS


class _Worker:
    def __init__(self, slot: Slot) -> None:
        environment = dict(os.environ) | ENVIRONMENT
        environment |= {"CUDA_VISIBLE_DEVICES": slot.gpus, "OMP_NUM_THREADS": str(slot.threads)}
        environment.pop("WANDB_SERVICE", None)  # through ours, a killed run would look finished
        # -P keeps a user's own random.py, say, from shadowing the library's.
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "ablations.training.worker", slot.model_dump_json()],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            env=environment,
            start_new_session=True,  # Ctrl-C goes to the coordinator alone
        )
        assert self.process.stdin and self.process.stdout
        self._orders, self._answers = self.process.stdin, self.process.stdout

    def fileno(self) -> int:
        return self._answers.fileno()

    def send(self, line: str) -> None:
        with contextlib.suppress(BrokenPipeError):  # `answer` will tell
            self._orders.write(f"{line}\n".encode())

    def answer(self) -> str:
        """How its job ended; nothing if the worker itself has died."""
        return self._answers.readline().decode().strip()

    def ask_to_end(self) -> None:
        self._orders.close()

    def kill(self) -> None:
        if self.process.poll() is None:
            kill_tree(self.process.pid)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self._orders.close()
        self._answers.close()


class LocalExecutor:
    def __init__(self, slots: Sequence[Slot]) -> None:
        self.width, self._slots = len(slots), slots
        devices = f"{slots[0].devices} × " if slots[0].devices > 1 else ""
        self.place = f"{devices}{slots[0].accelerator}"
        self._jobs: dict[int, Job] = {}
        """By slot."""
        self._workers: dict[int, _Worker] = {}

    @property
    def running(self) -> list[Job]:
        return list(self._jobs.values())

    def can_start(self, job: Job) -> bool:
        return not job.is_locked()

    def start(self, job: Job) -> None:
        job.begin()
        index = min(set(range(self.width)) - set(self._jobs))
        if index not in self._workers:
            self._workers[index] = _Worker(self._slots[index])
        self._workers[index].send(job.model_dump_json())
        self._jobs[index] = job

    def stop(self, job: Job) -> None:
        self._workers[next(i for i, busy in self._jobs.items() if busy == job)].send("")

    def wait(self, seconds: float) -> list[tuple[Job, str]]:
        busy = {self._workers[index]: index for index in self._jobs}
        ended = []
        for worker in select.select(list(busy), [], [], seconds)[0]:
            if not (ending := worker.answer()):
                self._workers.pop(busy[worker]).kill()
                ending = describe(worker.process.returncode, "its worker")
            ended.append((self._jobs.pop(busy[worker]), ending))
        return ended

    def close(self) -> None:
        """Give the runs a few seconds to save themselves, and leave no process behind."""
        deadline = time.monotonic() + STOP_SECONDS
        try:
            for worker in self._workers.values():
                worker.ask_to_end()
            for worker in self._workers.values():
                with contextlib.suppress(subprocess.TimeoutExpired):
                    worker.process.wait(max(0, deadline - time.monotonic()))
        finally:  # also after a second Ctrl-C
            for worker in self._workers.values():
                worker.kill()
