"""Live progress: a bar a run on a terminal, and plain lines in a log."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn

from ablations.records import Failure, Record
from ablations.sweeps.slots import rough_size
from ablations.training.job import Job

_SECONDS_BETWEEN_LINES = 30


class SweepProgress:
    def __init__(self, console: Console, jobs: Sequence[Job], slots: int) -> None:
        self._console, self._slots, self._total = console, slots, len(jobs)
        self._left = {job.id: job for job in jobs}
        self._started: dict[str, float] = {}
        self._work_done = self._seconds_spent = 0.0
        self._last_line = time.monotonic()
        self._bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(24),
            TextColumn("{task.fields[note]}", markup=False),
            console=console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            disable=not console.is_terminal,
        )
        self._whole = self._bars.add_task("all runs", total=len(jobs), note="")
        self._tasks: dict[str, TaskID] = {}

    def __enter__(self) -> Self:
        self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._bars.stop()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Take the bars down, so that others can print."""
        self.__exit__()
        yield
        self.__enter__()

    def start(self, job: Job) -> None:
        self._started[job.id] = time.monotonic()
        self._tasks[job.id] = self._bars.add_task(job.name, total=job.config.train.steps, note="")

    def put_back(self, job: Job) -> None:
        self._bars.remove_task(self._tasks.pop(job.id))

    def skip(self, job: Job) -> None:
        del self._left[job.id]

    def end(self, job: Job, outcome: Record | Failure) -> None:
        seconds = time.monotonic() - self._started.pop(job.id)
        self.put_back(job)
        self.skip(job)
        if isinstance(outcome, Record):
            if seconds > outcome.metrics["train_seconds"]:  # else it reused weights
                self._work_done += _work(job)
                self._seconds_spent += seconds
            scores = outcome.metrics
            result = f"BLEU {scores['dev_bleu']:.2f}, perplexity {scores['dev_ppl']:.4g}"
        else:
            result = f"{outcome.kind} at step {outcome.step}"
        done = self._total - len(self._left)
        self._say(f"[{done}/{self._total}] {job.name}: {result} ({_duration(seconds)})")

    def update(self, running: Iterable[Job]) -> None:
        points = {job.id: job.progress() for job in running}
        notes = {run_id: _note(self._left[run_id], point) for run_id, point in points.items()}
        for run_id, note in notes.items():
            self._bars.update(
                self._tasks[run_id], completed=points[run_id].get("step", 0), note=note
            )
        done = self._total - len(self._left)
        whole = f"{done}/{self._total} done, {self._time_left(points)}"
        self._bars.update(self._whole, completed=done, note=whole, refresh=True)
        due = time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES
        if due and not self._console.is_terminal:
            self._say("; ".join([whole, *(f"{self._left[i].name} {n}" for i, n in notes.items())]))
            self._last_line = time.monotonic()

    def _time_left(self, points: dict[str, dict[str, float]]) -> str:
        """Scales the pace so far by each run's size."""
        shares = {i: p.get("step", 0) / self._left[i].config.train.steps for i, p in points.items()}
        work = self._work_done + sum(share * _work(self._left[i]) for i, share in shares.items())
        seconds = self._seconds_spent + sum(point.get("seconds", 0) for point in points.values())
        if not work or not self._left:
            return "time left unknown"
        left = [(1 - shares.get(i, 0)) * _work(job) for i, job in self._left.items()]
        return f"about {_duration(max(sum(left) / self._slots, *left) * seconds / work)} left"

    def _say(self, line: str) -> None:
        self._console.print(line, markup=False, highlight=False, soft_wrap=True)


def _work(job: Job) -> float:
    return rough_size(job.config) * job.config.train.steps * job.config.train.batch_tokens


def _note(job: Job, point: dict[str, float]) -> str:
    if not point:
        return "starting"
    if point["step"] == job.config.train.steps:
        return "scoring"
    return f"step {point['step']}/{job.config.train.steps}, loss {point['train_loss']:.2f}"


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
