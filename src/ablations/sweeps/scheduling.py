"""Keeping every slot busy to the end of a grid. No run's numbers depend on any of this."""

from collections.abc import Sequence

from ablations.store.jobs import Job
from ablations.training.placement import rough_work

_LEAST_SECONDS_SAVED = 15
"""A pause saves about the time that the paused run has left, and costs a second or two."""
_LONGEST_STEP = 0.5
"""In seconds. A slower run might still be evaluating when its time to save itself is up."""


def longest_first(jobs: Sequence[Job]) -> list[Job]:
    """Reorder the last seed's runs, so that no long one starts as the others are ending."""
    seed = max((job.config.seed for job in jobs), default=None)
    earlier = [job for job in jobs if job.config.seed != seed]
    last = [job for job in jobs if job.config.seed == seed]
    return earlier + sorted(last, key=lambda job: -rough_work(job.config))


def run_to_pause(running: Sequence[Job], waiting: Sequence[Job]) -> Job | None:
    """Return the run that should give its slot to the first waiting one, if any should.

    That is so once the waiting run has a slot's whole share of the work that is left. Three equal
    runs then take two slots one and a half times as long as one run does, not twice as long.
    """
    left = {job.weights_id: _work_left(job) for job in (*waiting, *running)}
    if left[waiting[0].weights_id] < sum(left.values()) / len(running):
        return None
    job = min(running, key=lambda job: left[job.weights_id])
    if job.config.plugins or not (point := job.progress()):  # a plug-in may not resume exactly
        return None
    a_step = point["seconds"] / point["step"]
    seconds_left = a_step * (job.config.train.steps - point["step"])
    return job if seconds_left >= _LEAST_SECONDS_SAVED and a_step <= _LONGEST_STEP else None


def _work_left(job: Job) -> float:
    if job.weights.exists():
        return 0
    return rough_work(job.config) * (1 - job.progress().get("step", 0) / job.config.train.steps)
