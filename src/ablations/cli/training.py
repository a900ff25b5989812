"""The commands that train."""

import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from ablations.cli import listing, output
from ablations.config.changes import Change, parse_overrides
from ablations.records import Record
from ablations.sweeps import requests
from ablations.sweeps.coordinator import Options, carry_out
from ablations.sweeps.files import parse_point
from ablations.sweeps.states import describe, raise_failures

__all__ = ["Options", "parse_overrides", "parse_point", "sweep", "train"]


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
    names = [word for word in arguments if "=" not in word or Path(word).is_file()]
    overrides = parse_overrides(word for word in arguments if word not in names)
    plan = requests.sweeps(names, config, overrides, study, seeds, needs_data=not dry_run)
    if not dry_run:
        show_table = partial(output.show_table, plan.study, stderr=as_json)
        try:
            carry_out(plan, output.console(stderr=True), options, after_round=show_table)
        except KeyboardInterrupt:
            if plan.study.exists():
                show_table()
            print("Stopped. The same command carries on from here.", file=sys.stderr)
            raise
        output.conclude(plan.study, [grid.name for grid in plan.grids], stderr=as_json)
    if as_json:
        output.show_json({"study": plan.study.name, "runs": describe(plan)})
    elif dry_run:
        listing.show_runs(plan.study, describe(plan))
    if not dry_run:
        raise_failures(plan)


def train(
    changes: Sequence[Change],
    config: str | None,
    study: str | None,
    options: Options,
    *,
    as_json: bool,
) -> None:
    plan = requests.one_run(config, changes, study)
    carry_out(plan, output.console(stderr=True), options)
    raise_failures(plan)
    output.mention_offline_runs(plan.study)
    (job,) = plan.jobs
    record = job.outcome()
    assert isinstance(record, Record)
    if as_json:
        output.show_json(record.model_dump())
    else:
        scores, label = record.metrics, " on synthetic data" if plan.base.synthetic else ""
        print(
            f"{job.name}{label}: dev BLEU {scores['dev_bleu']:.2f}, chrF {scores['dev_chrf']:.2f}, "
            f"perplexity {scores['dev_ppl']:.2f}; files are in {job.folder}"
        )
