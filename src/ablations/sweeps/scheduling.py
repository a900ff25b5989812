"""Keeping every slot busy to the end of a grid. No run's numbers depend on any of this."""

from collections.abc import Sequence

from ablations.store.jobs import Job
from ablations.training.placement import rough_work


def longest_first(jobs: Sequence[Job]) -> list[Job]:
    """Reorder the last seed's runs, so that no long one starts as the others are ending."""
    seed = max((job.config.seed for job in jobs), default=None)
    earlier = [job for job in jobs if job.config.seed != seed]
    last = [job for job in jobs if job.config.seed == seed]
    return earlier + sorted(last, key=lambda job: -rough_work(job.config))
