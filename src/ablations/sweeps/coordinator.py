"""Handing out the runs of a plan until each has a record or a failure."""

import logging
from collections.abc import Callable, Collection
from contextlib import closing
from dataclasses import dataclass, field, replace

from rich.console import Console

from ablations.errors import RunFailed
from ablations.launch import Executor
from ablations.launch.local import LocalExecutor
from ablations.launch.options import Options
from ablations.launch.ranks import STOPPED, TAKEN
from ablations.launch.slots import choose_slots
from ablations.launch.slurm import SlurmExecutor
from ablations.store import sharing
from ablations.store.activity import announcing
from ablations.store.jobs import Job
from ablations.store.records import Failure, Record
from ablations.store.trials import score_of
from ablations.sweeps.planning import Plan, plan_sweeps
from ablations.sweeps.progress import SweepProgress
from ablations.sweeps.requests import preflight
from ablations.sweeps.scheduling import longest_first, run_to_pause
from ablations.sweeps.search import OPEN_AT_ONCE, SearchDriver
from ablations.sweeps.states import all_configs, is_settled, unfinished
from ablations.sweeps.storage import GridViews, Storage

_MOST_HELD_UP = 16
"""No points are drawn while more runs than this wait for weights that others are training."""

log = logging.getLogger(__name__)


def tune(plan: Plan, console: Console, options: Options) -> Plan:
    """Train the runs that `tune` chooses among, and plan anew with the best of them.

    If one crashes or is left with Slurm, the new plan still awaits its tuning.
    """
    if not plan.tuning:
        return plan
    preflight(plan, retry=options.retry)
    tuning = Plan(plan.study, plan.base, plan.tuning)
    run_sweep(tuning, console, replace(options, sampler=None, pruner=None))
    return plan_sweeps(plan.study, plan.base, plan.sweeps.values(), plan.seeds)


def run_sweep(
    plan: Plan,
    console: Console,
    options: Options,
    after_round: Callable[[], None] = lambda: None,
    tried: Collection[str] = (),
) -> set[str]:
    """Train what is missing, but for the runs already `tried`, and return the ids of what was.

    `after_round` is called as each seed of the grids but the last is completed.
    """
    if (options.sampler or options.pruner) and not plan.searches:
        log.warning("a grid trains each of its points in full, so it uses no sampler or pruner")
    queue = [job for job in unfinished(plan, retry=options.retry) if job.id not in tried]
    executor: Executor | None = None
    may_pause = False
    if options.executor == "slurm" and (queue or plan.searches):
        drawn = sum(OPEN_AT_ONCE * max(1, len(search.seeds)) for search in plan.searches)
        executor = SlurmExecutor(plan.study, options.jobs or len(plan.jobs) + drawn, options)
    elif queue or plan.searches:
        to_train = [job.config for job in queue if not job.weights.exists()]
        slots = choose_slots(all_configs(plan), options, to_train)
        executor = LocalExecutor(slots, options.extensions)
        # Under a `target`, the order decides which runs are trained at all.
        if len(slots) > 1 and all(sweep.goal.target is None for sweep in plan.sweeps.values()):
            queue = longest_first(queue)
            # Only on a CPU, and without a user's callbacks, is a run sure to resume exactly.
            may_pause = slots[0].accelerator == "cpu" and not (options.extensions or plan.searches)
    storage = Storage(plan, options.storage)
    preflight(plan, retry=options.retry)
    plan.save()
    grids = GridViews(plan, storage)
    if executor is None:
        return set()
    searches = [SearchDriver(plan, search, storage, options) for search in plan.searches]
    with (
        announcing(plan.study, [*plan.sweeps, *(n for j in queue for n in j.sweeps)]) as announce,
        closing(executor),
        SweepProgress(console, plan, queue, executor) as progress,
    ):
        coordinator = _Coordinator(
            plan, options, queue, executor, grids, searches, progress, set(tried), may_pause
        )
        coordinator.run(after_round, announce)
    if troubles := [search.trouble for search in searches if search.trouble]:
        raise RunFailed(f"{troubles[0]}; fix that, and the same command carries on")
    return coordinator.ended - set(tried)


@dataclass
class _Coordinator:
    plan: Plan
    options: Options
    queue: list[Job]
    """These are the grids' runs that have not started."""
    executor: Executor
    grids: GridViews
    searches: list[SearchDriver]
    progress: SweepProgress
    ended: set[str]
    may_pause: bool
    pausing: Job | None = None
    """This run has been asked to make way, and is saving itself."""
    paused: set[str] = field(default_factory=set)
    """No run is paused twice."""
    pruned: set[str] = field(default_factory=set)
    giving_up: bool = False

    def run(self, after_round: Callable[[], None], announce: Callable[..., None]) -> None:
        self._drop_reached_grids()
        self._take_over()
        watching = any(search.pruner for search in self.searches)
        while not self.giving_up and (self._fill() or self._take_over()):
            paused = (job for job in self.queue if job.id in self.paused)
            announce([*self.executor.running, *paused], self.progress.update())
            round_before = self._round()
            for job, ending in self.executor.wait(0.1 if watching else 0.5):
                self._end(job, ending)
            if self.options.detach:
                if left := len(self._waiting()):
                    log.warning("%d run(s) are not submitted yet; repeat the command later", left)
                return
            self._review()
            self._make_way()
            if self._round() not in (round_before, None):
                if not self.giving_up:
                    self._fill()  # so that no slot waits for the table
                with self.progress.paused():
                    after_round()
        for job in self.executor.running:  # after a failure, under --fail-fast
            self.executor.stop(job)

    def _waiting(self) -> list[Job]:
        drawn = [job for search in self.searches for job in search.wanted(self.ended)]
        running = {job.id for job in self.executor.running}
        return [job for job in (*self.queue, *drawn) if job.id not in running]

    def _fill(self) -> bool:
        """Start what there is room for. Return False if there is nothing to do or to wait for."""
        while len(self.executor.running) < self.executor.width:
            waiting, busy = self._waiting(), {job.weights_id for job in self.executor.running}
            free = (j for j in waiting if j.weights_id not in busy and self.executor.can_start(j))
            if job := next(free, None):
                self._start(job)
            elif len(waiting) > _MOST_HELD_UP or not any(s.draw() for s in self.searches):
                return bool(waiting or self.executor.running)
            else:
                self._review()  # the new point may have its records already
        return True

    def _take_over(self) -> bool:
        for search in self.searches:
            search.take_over(self.ended)
        return bool(self._waiting())

    def _start(self, job: Job) -> None:
        self.queue = [other for other in self.queue if other.id != job.id]
        sharing.take([job])
        if is_settled(job, retry=self.options.retry):  # by another command or study
            self.progress.skip(job)
            return
        self.grids.start(job)
        self.executor.start(job)
        self.progress.start(job)

    def _end(self, job: Job, ending: str) -> None:
        outcome = job.outcome()
        if job == self.pausing:
            self.pausing = None
            if outcome:  # it ended before it could pause
                job.pause_mark.unlink(missing_ok=True)
            if outcome is None and ending == STOPPED:
                self.progress.pause(job)
                self.queue.append(job)
                return
        if outcome is None and job.id in self.pruned:
            job.remove_resume_state()
            outcome = job.fail("pruned", "it fell behind the search's other runs")
        if outcome is None and ending == TAKEN:
            self.progress.put_back(job)
            self.queue[:0] = [planned for planned in self.plan.jobs if planned.id == job.id]
            return
        outcome = outcome or job.fail("crashed", ending)
        self.ended.add(job.id)
        self.grids.end(job, outcome)
        self.progress.end(job, outcome)
        if isinstance(outcome, Failure) and outcome.kind != "pruned":
            self.giving_up |= self.options.fail_fast
        self._drop_reached_grids()

    def _review(self) -> None:
        running = {job.id: job for job in self.executor.running}
        for search in self.searches:
            for run_id in search.review(running, self.ended):
                wanted = (job for other in self.searches for job in other.wanted(self.ended))
                if run_id not in {job.id for job in (*self.plan.jobs, *wanted)}:
                    self.pruned.add(run_id)
                    self.executor.stop(running[run_id])

    def _make_way(self) -> None:
        """Pause a run if the last ones would otherwise train beside idle slots."""
        running, width = self.executor.running, self.executor.width
        if not self.may_pause or self.pausing or not 0 < len(self.queue) < len(running) == width:
            return
        job = run_to_pause(running, self.queue)
        if job and job.id not in self.paused and self.executor.can_start(self.queue[0]):
            self.pausing = job
            self.paused.add(job.id)
            job.pause_mark.touch()
            self.executor.stop(job)

    def _drop_reached_grids(self) -> None:
        """Once a run has reached its sweep's `target`, the sweep starts no others."""
        goals = {n: s.goal for n, s in self.plan.sweeps.items() if s.goal.target is not None}
        reached = {
            name
            for job in self.plan.jobs
            for name in goals.keys() & job.sweeps
            if isinstance(record := job.outcome(), Record)
            and goals[name].is_reached(score_of(record, goals[name].metric))
        }
        for job in [job for job in self.queue if job.sweeps and reached >= set(job.sweeps)]:
            log.warning('the sweep "%s" has reached its target, and ends early', job.sweeps[0])
            self.queue.remove(job)
            self.progress.skip(job)

    def _round(self) -> int | None:
        grids = {grid.name for grid in self.plan.grids}
        running = (job for job in self.executor.running if grids.intersection(job.sweeps))
        waiting = self.queue[: self.executor.width]  # these include any that are paused
        return min((job.config.seed for job in (*waiting, *running)), default=None)
