"""Where each run of a plan or of a stored study stands."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, Literal

from ablations.config.changes import apply_changes, read_changes
from ablations.config.schema import Config
from ablations.errors import RunFailed, UserError
from ablations.store import sharing
from ablations.store.jobs import Job, begun_jobs
from ablations.store.records import Failure, Outcome, Record, Study
from ablations.store.settling import read_rules
from ablations.store.staleness import current, current_base
from ablations.store.trials import trials_of
from ablations.sweeps.bases import variant
from ablations.sweeps.designs import parameters_of
from ablations.sweeps.parameters import changes_of
from ablations.sweeps.planning import Plan, examples, job_of, trial_jobs

State = Literal["done", "running", "failed", "pruned", "waiting"]


def is_settled(job: Job, *, retry: bool) -> bool:
    """Return whether a run needs no start. One that diverged is started only with `retry`."""
    outcome = job.outcome()
    if isinstance(outcome, Failure):
        return outcome.kind == "diverged" and not retry
    return outcome is not None


def unfinished(plan: Plan, *, retry: bool) -> list[Job]:
    """Return the grids' runs that still need a start, which one that another study has does not."""
    jobs = [job for job in plan.jobs if not is_settled(job, retry=retry)]
    done = {run_id for run_id, offer in sharing.offers(jobs).items() if offer.record}
    return [job for job in jobs if job.id not in done]


def drawn_jobs(plan: Plan) -> list[Job]:
    """Return the runs of the searches' points. A pruned point has only its first."""
    jobs = []
    for search in plan.searches:
        for trial in trials_of(plan.study, search):
            if trial.dropped != "invalid":
                seeds = trial_jobs(plan, search, trial.point)
                jobs += seeds[:1] if trial.dropped else seeds
    return jobs


def all_jobs(plan: Plan) -> list[Job]:
    return list({job.id: job for job in (*plan.tuning, *plan.jobs, *drawn_jobs(plan))}.values())


def stored_jobs(study: Study) -> list[Job]:
    """Return the runs of a study's sweeps, those begun alone, and those copied in."""
    outcomes: list[Outcome] = [*study.records().values(), *study.failures().values()]
    base, source = current_base(study, outcomes), str(study.results)
    configs: list[Config] = []
    for grid in study.grids():
        variants = [
            apply_changes(base.config, read_changes(each, source)) for each in grid.variants
        ]
        configs += [row.with_seed(seed) for seed in grid.seeds for row in variants]
    for row, rule in read_rules(study).items():
        own = row.model_copy(
            update={"data": row.data.model_copy(update={"test": base.config.data.test})}
        )
        configs += [own.with_seed(seed) for seed in range(1, rule.seeds + 1)]
    for search in study.searches():
        for trial in (trial for trial in trials_of(study, search) if not trial.dropped):
            changes = (changes_of(key, value, source, source) for key, value in trial.point.items())
            with suppress(UserError):
                point = variant(base.written, [c for some in changes for c in some])
                configs += [point.with_seed(seed) for seed in search.seeds or [point.seed]]
    begun = begun_jobs(study)
    is_current = (
        j for j in begun if (j.fingerprint, j.code) == (base.fingerprint, base.code_of(j.config))
    )
    configs += [job.config for job in is_current]
    configs += [outcome.config for outcome in current(study, outcomes)]
    jobs: dict[str, Job] = {}
    for config in dict.fromkeys(configs):
        job = job_of(study, base, config.resolved(), [])
        jobs.setdefault(job.id, job)
    return list(jobs.values())


def all_configs(plan: Plan) -> list[Config]:
    """Return the grids' configs, done or not, and a sample of what the searches may draw."""
    return [*(job.config for job in plan.jobs), *_examples(plan)]


def configs_to_train(plan: Plan, *, retry: bool) -> list[Config]:
    """Return the configs to check. Of a search's corpora, only base's is sure to be needed."""
    kinds = {tuple(config.plugins.items()): config for config in _examples(plan)}
    drawn = [config.model_copy(update={"data": plan.base.config.data}) for config in kinds.values()]
    return [*(job.config for job in unfinished(plan, retry=retry)), *drawn]


def _examples(plan: Plan) -> list[Config]:
    sweeps = (plan.sweeps[search.name] for search in plan.searches)
    return [config for sweep in sweeps for config in examples(sweep, plan.base.written)]


def failure_lines(jobs: Iterable[Job]) -> list[str]:
    lines = []
    for job in jobs:
        if isinstance(failure := job.outcome(), Failure) and failure.kind != "pruned":
            way_out = "the same command tries it again"
            if failure.kind == "diverged":
                way_out = "lower train.lr_scale, or try it again with --retry"
            log = job.log if job.log.exists() else job.folder
            lines.append(
                f"{job.name} {failure.kind} at step {failure.step}: {failure.cause}; "
                f"see {log}; {way_out}"
            )
    return lines


def raise_failures(plan: Plan) -> None:
    """A value that `tune` tried may well diverge, which only rules it out."""
    ruled_out = {job.id for job in plan.tuning if is_settled(job, retry=False)}
    if lines := failure_lines(job for job in all_jobs(plan) if job.id not in ruled_out):
        raise RunFailed("\n  ".join([f"{len(lines)} run(s) failed:", *lines]))
    for job in () if plan.sweeps else plan.jobs:  # a sweep can do without a run that was stopped
        if isinstance(failure := job.outcome(), Failure):
            raise RunFailed(f"{job.name} has no scores, as {failure.cause} at step {failure.step}")


def state_of(job: Job, outcome: Record | Failure | None) -> State:
    if isinstance(outcome, Record):
        return "done"
    if job.is_locked() and (job.id == job.weights_id or job.folder.exists()):
        return "running"
    if outcome:
        return "pruned" if outcome.kind == "pruned" else "failed"
    return "waiting"


def describe(
    jobs: Sequence[Job], *, count_parameters: bool = True, with_other_studies: bool = False
) -> list[dict[str, Any]]:
    """Return each run's id, variant, resolved config, parameter count and state."""
    runs, offers = [], sharing.offers(jobs if with_other_studies else ())
    for job in jobs:
        offer = offers.get(job.id)
        outcome = (offer and offer.record) or job.outcome()
        run: dict[str, Any] = {
            "id": job.id,
            "variant": job.variant,
            "config": job.config.model_dump(mode="json"),
        }
        run |= {"params": None, "state": state_of(job, outcome)}
        if isinstance(outcome, Record):
            run["params"] = outcome.metrics["params"]
        elif count_parameters:
            with suppress(UserError):  # a plug-in whose module is not here
                run["params"] = parameters_of(job.config)
        if offer:
            run["from_study"] = offer.study.name
        if isinstance(outcome, Failure):
            run |= {"step": outcome.step, "cause": outcome.cause, "log": str(job.log)}
        elif outcome is None and (point := job.progress()):
            run["step"] = point["step"]
        runs.append(run)
    return runs
