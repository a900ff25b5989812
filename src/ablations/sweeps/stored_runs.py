"""Every run that a study knows of, from its stored files alone."""

from contextlib import suppress

from ablations.config.changes import apply_changes, read_changes
from ablations.config.schema import Config
from ablations.errors import UserError
from ablations.store.jobs import Job
from ablations.store.records import Outcome, Study
from ablations.store.trials import trials_of
from ablations.sweeps.parameters import changes_of
from ablations.sweeps.planning import job_of


def stored_jobs(study: Study) -> list[Job]:
    """Those of its sweeps, those that were begun alone, and those that were copied in."""
    base, source = study.base(), str(study.results)
    configs: list[Config] = []
    for grid in study.grids():
        variants = [
            apply_changes(base.config, read_changes(each, source)) for each in grid.variants
        ]
        configs += [variant.with_seed(seed) for seed in grid.seeds for variant in variants]
    for search in study.searches():
        for trial in (trial for trial in trials_of(study, search) if not trial.dropped):
            changes = (changes_of(key, value, source, source) for key, value in trial.point.items())
            with suppress(UserError):
                variant = apply_changes(base.config, [c for some in changes for c in some])
                configs += [variant.with_seed(seed) for seed in search.seeds or [variant.seed]]
    begun = []
    for path in sorted(study.runs.glob("*/job.json")):
        with suppress(ValueError):
            begun.append(Job.model_validate_json(path.read_bytes()))
    others: list[Job | Outcome] = [*begun, *study.records().values(), *study.failures().values()]
    configs += [other.config for other in others if other.fingerprint == base.fingerprint]
    jobs: dict[str, Job] = {}
    for config in dict.fromkeys(configs):
        job = job_of(study, base, config.resolved(), [])
        jobs.setdefault(job.id, job)
    return list(jobs.values())
