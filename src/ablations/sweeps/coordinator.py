"""Handing out the runs of a plan until each has a record or a failure."""

from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple

from rich.console import Console

from ablations.data.prepared import prepare
from ablations.errors import UserError
from ablations.sweeps.local import LocalExecutor
from ablations.sweeps.optuna_driver import OptunaDriver
from ablations.sweeps.planning import Plan
from ablations.sweeps.progress import SweepProgress
from ablations.sweeps.slots import choose_slots
from ablations.sweeps.states import is_settled, unfinished
from ablations.training.job import Job

_POLL_SECONDS = 0.5


class Options(NamedTuple):
    """How to run, which never changes a run's id."""

    jobs: int | None = None
    accelerator: str = "auto"
    retry: bool = False


def carry_out(
    plan: Plan,
    console: Console,
    options: Options,
    after_round: Callable[[], None] = lambda: None,
) -> None:
    """Train what is missing. `after_round` is called as each seed but the last is completed."""
    queue = unfinished(plan, retry=options.retry)
    _refuse_to_replace_records(plan, queue)
    for data in dict.fromkeys(job.config.data for job in queue):
        prepare(data)
    configs = [job.config for job in plan.jobs]
    slots = choose_slots(configs, options.jobs, options.accelerator) if queue else []
    # Whatever could be refused has been by now, so a refused command leaves nothing behind.
    plan.save()
    driver = OptunaDriver(plan)
    if not queue:
        return
    console.print(
        f'Study "{plan.study.name}": {len(queue)} of {len(plan.jobs)} runs to train, '
        f"{min(len(slots), len(queue))} at a time on {slots[0].accelerator}.",
        markup=False,
        highlight=False,
    )
    executor, progress = LocalExecutor(slots), SweepProgress(console, queue, len(slots))
    with closing(executor), progress:
        while queue or executor.running:
            while executor.has_room() and (job := _take_next(queue, executor)):
                if is_settled(job, retry=options.retry):  # by another command, meanwhile
                    progress.skip(job)
                    continue
                plan.study.forget_failure(job.id)
                job.forget_progress()
                driver.ask(job)
                executor.start(job)
                progress.start(job)
            round_before = _current_round(queue, executor)
            for job, ending in executor.wait(_POLL_SECONDS):
                if ending is None:
                    driver.tell(job, None)
                    progress.put_back(job)
                    queue.insert(0, job)
                    continue
                outcome = job.outcome() or job.fail("crashed", ending)
                driver.tell(job, outcome)
                progress.end(job, outcome)
            progress.update(executor.running.values())
            if _current_round(queue, executor) not in (round_before, None):
                with progress.paused():
                    after_round()


def _refuse_to_replace_records(plan: Plan, queue: list[Job]) -> None:
    """A queued run that has a record only lacks test scores, which need its weights."""
    for job in queue:
        if plan.study.record(job.id) and not job.weights.exists():
            raise UserError(
                f"{job.weights} is absent, so {job.name} cannot be scored on the test set; restore "
                f"it, or delete {plan.study.results / 'records' / job.id}.json to train it again"
            )


def _take_next(queue: list[Job], executor: LocalExecutor) -> Job | None:
    """The first job whose weights no one is working on, in this command or another."""
    busy = {job.weights_id for job in executor.running.values()}
    for index, job in enumerate(queue):
        if job.weights_id not in busy and not job.is_locked():
            return queue.pop(index)
    return None


def _current_round(queue: list[Job], executor: LocalExecutor) -> int | None:
    return min((job.config.seed for job in (*queue[:1], *executor.running.values())), default=None)
