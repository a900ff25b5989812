"""`ablations trial` under a W&B agent: one point that it hands out, and its place in the study."""

import json
import logging
import os
import re
import signal
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from rich.console import Console

from ablations.config.identity import digest
from ablations.config.yaml_files import parse_yaml
from ablations.errors import UserError
from ablations.launch.options import Options
from ablations.store.jobs import Job
from ablations.store.records import Record, Trial
from ablations.store.trials import trials_of
from ablations.sweeps.bases import variant
from ablations.sweeps.coordinator import run_sweep
from ablations.sweeps.files import Sweep, parse_point, parse_sweep
from ablations.sweeps.planning import (
    Plan,
    grid_of,
    job_of,
    new_trial,
    rows_of,
    search_of,
    seed_axis,
)
from ablations.tracking import remote
from ablations.tracking.runs import STOPPED, replay, was_stopped

EXTENSIONS_VARIABLE = "ABLATIONS_EXTENSIONS"
"""`--backend wandb` names the file of the user's callbacks and loggers in this."""

log = logging.getLogger(__name__)


class _Terminated(KeyboardInterrupt):
    pass


def run_point(plan: Plan, point: Mapping[str, Any], console: Console, options: Options) -> Plan:
    """Train the point's one run, and return its plan. If it is done already, W&B gets a replay."""
    if path := os.environ.get(EXTENSIONS_VARIABLE):
        options = replace(options, extensions=Path(path).read_bytes())
    trial, sweep = None, _sweep()
    if sweep and not sweep.design.is_plain:
        raise UserError(
            f'W&B hands out the points of "{sweep.name}" without its "match" or "tune"; start it '
            "with `ablations sweep FILE --backend wandb`"
        )
    if sweep:
        job = plan.jobs[0].model_copy(update={"sweeps": (sweep.name,)})
        if not isinstance(job.outcome(), Record) and (exact := _exact(sweep, point)) != point:
            point, config = exact, variant(plan.base.written, parse_point(json.dumps(exact)))
            job = job_of(plan.study, plan.base, config, [sweep.name])
        plan = replace(plan, jobs=[job], sweeps={sweep.name: sweep})
        try:
            trial = _store_sweep(plan, sweep, point)
        except UserError as error:  # another of its points is at fault, and its trial will say so
            log.warning("this run will be listed apart from its sweep: %s", error)
    (job,) = plan.jobs
    agent = os.getppid()
    signal.signal(signal.SIGTERM, _raise_terminated)
    try:
        trained = run_sweep(plan, console, options)
    except _Terminated:
        # An agent stops a run with SIGTERM. So does a cluster, but it ends the agent too.
        if os.getppid() == agent and (not job.outcome() or was_stopped(job.outcome())):
            _note_stop(plan, sweep, trial)
        raise
    if trained and was_stopped(job.outcome()):  # the run heard of it before its agent did
        _note_stop(plan, sweep, trial)
    if trained or not (outcome := job.outcome()):
        return plan
    if has_empty_mapping(point) and not (sweep and sweep.method != "grid"):
        log.warning(
            "this point is done, and is not replayed: W&B drops {} from a run's config, and would "
            "hand the point out again; write base as {model.d_model: x1}"
        )
    else:
        replay(job, outcome)
    return plan


def _note_stop(plan: Plan, sweep: Sweep | None, trial: Trial | None) -> None:
    """Past a rung, a stop is taken for hyperband's. The checkpoint stays, in case that is wrong."""
    (job,), cause = plan.jobs, STOPPED
    if sweep and trial and _is_at_a_rung(sweep, job):
        cause = "W&B stopped it early"
        plan.study.save_trial(trial.model_copy(update={"dropped": "pruned", "cause": cause}))
    job.fail("pruned", cause)


def has_empty_mapping(value: Any) -> bool:
    return isinstance(value, Mapping) and (not value or any(map(has_empty_mapping, value.values())))


def _exact(sweep: Sweep, point: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the point with the numbers that the same sweep has when it is run without W&B."""
    parameters, exact = {each.key: each for each in sweep.parameters}, dict(point)
    for name, value in point.items():
        if parameter := parameters.get(prefix + name):
            exact[name] = parameter.exact(value)
        elif isinstance(value, Mapping):
            exact[name] = _exact(sweep, value, f"{prefix}{name}.")
    return exact


def _raise_terminated(*_: object) -> None:
    raise _Terminated


def _is_at_a_rung(sweep: Sweep, job: Job) -> bool:
    logged = sum(sweep.goal.metric in point for point in job.history())
    rungs = sweep.hyperband.rungs if sweep.hyperband else ()
    return any(rung <= logged for rung in rungs)


def _sweep() -> Sweep | None:
    sweep_id, text = os.environ["WANDB_SWEEP_ID"], remote.agents_sweep()
    if text is None:
        return None
    source = f"the W&B sweep {sweep_id}"
    try:
        content = parse_yaml(text, source)
        name = re.sub(r"[/\\]|^\.", "_", str(content.get("name") or sweep_id))[:100]
        return parse_sweep(name, content, source)
    except UserError as error:
        log.warning("this run will be listed apart from its sweep: %s", error)
        return None


def _store_sweep(plan: Plan, sweep: Sweep, point: Mapping[str, Any]) -> Trial | None:
    """Store the sweep as `ablations sweep` would, so that the tables come out the same."""
    study, seeds = plan.study, [] if seed_axis(sweep) else [plan.jobs[0].config.seed]
    plan.save()
    if not sweep.is_search:
        with study.lock():
            study.extend_grid(grid_of(plan.base, sweep, seeds, rows_of(plan.base, sweep))[0])
        return None
    values = {each.key: _value_at(point, each.key) for each in sweep.parameters}
    drawn = {each.key: each.locate(values[each.key]) for each in sweep.parameters}
    with study.lock():
        # `--backend wandb` has stored the search, and trains each point's other seeds afterwards.
        stored = (s for s in study.searches() if s.name == sweep.name)
        with_seeds = partial(search_of, study, plan.base, sweep)
        same = (s for s in stored if s.version == with_seeds(s.seeds).version)
        search = next(same, with_seeds(seeds))
        trials = trials_of(study, search)
        if sweep.method == "grid" and (old := [t for t in trials if t.drawn == drawn]):
            return old[0]  # a new W&B sweep goes through the grid from its start
        number, key = len(trials), digest(os.environ.get("WANDB_RUN_ID"))
        trial = new_trial(plan, search, values, drawn, number, key)
        study.save_search(search)
        study.save_trial(trial)
    return trial


def _value_at(point: Mapping[str, Any], key: str) -> Any:
    """An agent passes nested parameters as nested objects, and dotted ones flat."""
    for name, value in point.items():
        if name == key:
            return value
        if key.startswith(f"{name}.") and isinstance(value, Mapping) and key not in point:
            return _value_at(value, key.removeprefix(f"{name}."))
    raise UserError(f'the trial\'s JSON lacks "{key}"')
