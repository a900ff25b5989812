"""The commands that train."""

import os
import sys
from collections.abc import Sequence
from functools import partial

from ablations.cli import listing, output
from ablations.config.changes import parse_overrides, split_arguments
from ablations.errors import RunFailed
from ablations.store.records import Record
from ablations.sweeps import requests
from ablations.sweeps.backends import carry_out
from ablations.sweeps.files import parse_point, point_values
from ablations.sweeps.options import Options
from ablations.sweeps.planning import Plan
from ablations.sweeps.states import all_jobs, describe, raise_failures


def sweep(
    arguments: Sequence[str],
    config: str | None,
    study: str | None,
    seeds: int | None,
    options: Options,
    *,
    dry_run: bool,
    as_json: bool,
) -> None:
    names, overrides = split_arguments(arguments)
    plan = requests.sweeps(names, config, overrides, study, seeds, needs_data=not dry_run)
    if dry_run:
        listing.dry_run(plan, options, as_json=as_json)
        return
    show_table = partial(output.show_table, plan.study, stderr=as_json)
    try:
        carry_out(plan, output.console(stderr=True), options, after_round=show_table)
    except KeyboardInterrupt:
        if plan.study.exists():
            show_table(searches=True)
        print("Stopped. The same command carries on from here.", file=sys.stderr)
        raise
    except RunFailed:  # a search has lost its storage
        show_table(searches=True)
        raise
    if not options.detach:
        output.conclude(plan.study, list(plan.sweeps), stderr=as_json)
    if as_json:
        output.show_json({"study": plan.study.name, "runs": describe(all_jobs(plan))})
    raise_failures(plan)


def train(
    overrides: Sequence[str],
    config: str | None,
    study: str | None,
    options: Options,
    *,
    as_json: bool,
) -> None:
    plan = requests.one_run(config, parse_overrides(overrides), study)
    carry_out(plan, output.console(stderr=True), options)
    _show_record(plan, as_json=as_json)


def trial(point: str, config: str | None, study: str | None, options: Options) -> None:
    plan = requests.one_run(config, parse_point(point), study)
    if "WANDB_SWEEP_ID" in os.environ:
        from ablations.sweeps.agents_trial import run_point

        run_point(plan, point_values(point), output.console(stderr=True), options)
    else:
        carry_out(plan, output.console(stderr=True), options)
    _show_record(plan, as_json=False)


def _show_record(plan: Plan, *, as_json: bool) -> None:
    raise_failures(plan)
    output.mention_offline_runs(plan.study)
    (job,) = plan.jobs
    if not isinstance(record := job.outcome(), Record):
        return  # it was left with Slurm
    if as_json:
        output.show_json(record.model_dump(mode="json"))
    else:
        scores = record.metrics
        print(
            f"{job.name} on {job.config.data.label()}: dev BLEU {scores['dev_bleu']:.2f}, "
            f"chrF {scores['dev_chrf']:.2f}, perplexity {scores['dev_ppl']:.2f}; "
            f"files are in {job.folder}"
        )
