"""Running jobs on this machine, with a worker process for each slot.

A worker imports the libraries once. For each job, a line of JSON on its stdin, it forks fresh
ranks and answers with a line that says how they ended. An empty line stops the run. So does the end
of stdin, and then the worker ends too.
"""

import contextlib
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence

from ablations.launch import ranks
from ablations.store.jobs import Job
from ablations.training.placement import Rank, Slot

STOP_SECONDS = 6
"""A run has this long to save itself."""


class _Worker:
    def __init__(self, slot: Slot) -> None:
        environment = dict(os.environ) | ranks.FORKING_ENVIRONMENT
        environment |= {"CUDA_VISIBLE_DEVICES": slot.gpus, "OMP_NUM_THREADS": str(slot.threads)}
        environment.pop("WANDB_SERVICE", None)  # through ours, a killed run would look finished
        # -P keeps a user's own random.py, say, from shadowing the library's.
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, slot.model_dump_json()],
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
        """Return how its job ended, or nothing if the worker itself has died."""
        return self._answers.readline().decode().strip()

    def ask_to_end(self) -> None:
        self._orders.close()

    def kill(self) -> None:
        if self.process.poll() is None:
            ranks.kill_tree(self.process.pid)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self._orders.close()
        self._answers.close()


class LocalExecutor:
    def __init__(self, slots: Sequence[Slot], extensions: bytes) -> None:
        self.width, self._slots, self._extensions = len(slots), slots, extensions
        devices = f"{slots[0].devices} × " if slots[0].devices > 1 else ""
        self.place = f"{devices}{slots[0].accelerator}"
        self._jobs: dict[int, Job] = {}
        """These and the workers are kept by the index of their slot."""
        self._workers: dict[int, _Worker] = {}

    @property
    def running(self) -> list[Job]:
        return list(self._jobs.values())

    def can_start(self, job: Job) -> bool:
        return not job.is_locked()

    def start(self, job: Job) -> None:
        job.begin(self._extensions)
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
                ending = ranks.describe_exit(worker.process.returncode, "its worker")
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


def _work(slot: Slot) -> None:
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1, encoding="utf-8")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    ranks.import_libraries()
    orders = os.fdopen(sys.stdin.fileno(), "rb", buffering=0)  # a buffer would hide a stop

    def watch(running: ranks.Ranks) -> str:
        while not (ending := running.ending()):
            if orders.fileno() in running.wait(None, orders.fileno()):
                running.stop(STOP_SECONDS)
                return ranks.STOPPED
        return ending

    for line in orders:
        if line.strip():  # an empty one was meant for a run that has ended by itself
            with tempfile.TemporaryDirectory() as folder:
                first = Rank(devices=slot.devices, rendezvous=f"{folder}/rendezvous")
                print(ranks.launch(Job.model_validate_json(line), slot, first, watch), file=answers)


if __name__ == "__main__":
    with contextlib.suppress(BrokenPipeError):  # the coordinator was killed
        _work(Slot.model_validate_json(sys.argv[1]))
    os._exit(0)  # nothing is left to clean up, and unloading torch takes a second
