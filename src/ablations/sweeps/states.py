"""Where each run of a plan stands."""

from functools import cache
from typing import Any, Literal

from ablations.config.schema import ModelConfig
from ablations.errors import RunFailed
from ablations.records import Failure, Record
from ablations.sweeps.planning import Plan
from ablations.training.job import Job

State = Literal["done", "running", "failed", "waiting"]


def is_settled(job: Job, *, retry: bool) -> bool:
    """Whether a run needs no start. One that diverged would do so again, so it needs `retry`."""
    outcome = job.outcome()
    if isinstance(outcome, Failure):
        return outcome.kind == "diverged" and not retry
    return outcome is not None


def unfinished(plan: Plan, *, retry: bool) -> list[Job]:
    return [job for job in plan.jobs if not is_settled(job, retry=retry)]


def raise_failures(plan: Plan) -> None:
    lines = []
    for job in plan.jobs:
        if isinstance(failure := job.outcome(), Failure):
            way_out = "the same command tries it again"
            if failure.kind == "diverged":
                way_out = "lower train.lr_scale, or try it again with --retry"
            lines.append(
                f"{job.name} {failure.kind} at step {failure.step}: {failure.cause}; "
                f"see {job.log}; {way_out}"
            )
    if lines:
        raise RunFailed("\n  ".join([f"{len(lines)} run(s) failed:", *lines]))


def describe(plan: Plan) -> list[dict[str, Any]]:
    """Each run's id, variant, resolved config, parameter count and state."""
    runs = []
    for job in plan.jobs:
        outcome = job.outcome()
        state: State = "running" if job.is_locked() else "failed" if outcome else "waiting"
        if isinstance(outcome, Record):
            state, params = "done", outcome.metrics["params"]
        else:
            params = _parameters(job.config.model, job.config.data.vocab_size)
        run = {"id": job.id, "variant": job.variant, "config": job.config.model_dump()}
        runs.append(run | {"params": params, "state": state})
    return runs


@cache
def _parameters(model: ModelConfig, vocab_size: int) -> int:
    # A finished sweep answers in a second because it never gets here, and so never imports torch.
    from ablations.model.transformer import count_parameters

    return count_parameters(model, vocab_size)
