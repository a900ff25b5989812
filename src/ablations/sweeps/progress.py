"""Live progress: a bar a run on a terminal, and plain lines in a log."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn

from ablations.launch import Executor
from ablations.store.jobs import Job
from ablations.store.records import Failure, Record
from ablations.sweeps.planning import Plan
from ablations.training.placement import rough_work

_SECONDS_BETWEEN_LINES = 30
_MOST_SHOWN = 16

log = logging.getLogger(__name__)


class SweepProgress:
    """A search's runs join the total as they are drawn."""

    def __init__(
        self, console: Console, plan: Plan, jobs: Sequence[Job], executor: Executor
    ) -> None:
        self._console, self._executor, self._total = console, executor, len(jobs)
        self._left = {job.id: job for job in jobs}
        self._trained = {job.weights_id for job in jobs if job.weights.exists()}
        self._started: dict[str, float] = {}
        self._seconds_before_pause: dict[str, float] = {}
        self._warned: set[str] = set()
        self._work_done = self._seconds_spent = 0.0
        self._last_line = time.monotonic()
        self._is_searching = bool(plan.searches)
        parts = [f"{len(jobs)} of {len(plan.jobs)} runs to train"] * bool(plan.jobs)
        parts += [f'"{search.name}" draws {search.extent}' for search in plan.searches]
        width = executor.width if plan.searches else min(executor.width, len(jobs))
        parts.append(f"{width} at a time on {executor.place}")
        self._say(f'Study "{plan.study.name}": {", ".join(parts)}.')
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
        self._total += job.id not in self._left
        self._left[job.id], self._started[job.id] = job, time.monotonic()
        self._tasks[job.id] = self._bars.add_task(job.name, total=job.config.train.steps, note="")

    def put_back(self, job: Job) -> None:
        self._bars.remove_task(self._tasks.pop(job.id))

    def pause(self, job: Job) -> None:
        self._seconds_before_pause[job.id] = time.monotonic() - self._started.pop(job.id)
        self._pass_on_warnings(job)
        self.put_back(job)
        self._say(f"{job.name} pauses, so that the last runs end together.")

    def skip(self, job: Job) -> None:
        self._left.pop(job.id, None)

    def end(self, job: Job, outcome: Record | Failure) -> None:
        seconds = time.monotonic() - self._started.pop(job.id)
        seconds += self._seconds_before_pause.pop(job.id, 0)
        self._pass_on_warnings(job)
        self.put_back(job)
        self.skip(job)
        if isinstance(outcome, Record):
            self._trained.add(job.weights_id)
            if seconds > outcome.metrics["train_seconds"]:  # else it reused weights
                self._work_done += rough_work(job.config)
                self._seconds_spent += seconds
            scores = outcome.metrics
            result = f"BLEU {scores['dev_bleu']:.2f}, perplexity {scores['dev_ppl']:.4g}"
        else:
            result = f"{outcome.kind} at step {outcome.step}"
        done = self._total - len(self._left)
        self._say(f"[{done}/{self._total}] {job.name}: {result} ({duration(seconds)})")

    def update(self) -> str:
        """Redraw the bars, and return the line on all the runs."""
        shown = self._executor.running[:_MOST_SHOWN]
        points = {job.id: job.progress() for job in shown}
        notes = {run_id: _note(self._left[run_id], point) for run_id, point in points.items()}
        for job in shown:
            self._pass_on_warnings(job)
        for run_id, task in self._tasks.items():
            step, note = points.get(run_id, {}).get("step", 0), notes.get(run_id, "")
            self._bars.update(task, completed=step, note=note, visible=run_id in points)
        done = self._total - len(self._left)
        paused = {
            i: self._left[i].progress() for i in self._seconds_before_pause if i in self._left
        }
        whole = f"{done}/{self._total} done, {self._time_left(paused | points)}"
        self._bars.update(self._whole, total=self._total, completed=done, note=whole, refresh=True)
        due = time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES
        if due and not self._console.is_terminal:
            self._say("; ".join([whole, *(f"{self._left[i].name} {n}" for i, n in notes.items())]))
            self._last_line = time.monotonic()
        return whole

    def _time_left(self, points: dict[str, dict[str, float]]) -> str:
        """Scale the pace so far by the size of each set of weights that is still to be trained."""
        untrained = (job for job in self._left.values() if job.weights_id not in self._trained)
        work_left = {job.weights_id: float(rough_work(job.config)) for job in untrained}
        work, seconds = self._work_done, self._seconds_spent
        for run_id, point in points.items():
            job = self._left[run_id]
            if job.weights_id in work_left:
                done = rough_work(job.config) * point.get("step", 0) / job.config.train.steps
                work_left[job.weights_id] -= done
                work, seconds = work + done, seconds + point.get("seconds", 0)
        if not work or not work_left or self._is_searching:
            return "time left unknown"
        left = work_left.values()
        longest = max(sum(left) / self._executor.width, *left)
        return f"about {duration(longest * seconds / work)} left"

    def _pass_on_warnings(self, job: Job) -> None:
        for message in job.warnings():
            if message not in self._warned:
                self._warned.add(message)
                log.warning("%s: %s", job.name, message)

    def _say(self, line: str) -> None:
        self._console.print(line, markup=False, highlight=False, soft_wrap=True)


def _note(job: Job, point: dict[str, float]) -> str:
    if not point:
        return "starting"
    if point["step"] == job.config.train.steps:
        return "scoring"
    return f"step {point['step']}/{job.config.train.steps}, loss {point['train_loss']:.2f}"


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    if seconds > 100 * 3600:
        return f"{seconds / 86400:,.0f} days"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
