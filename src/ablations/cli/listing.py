"""Lists of runs, and where each stands."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, get_args

import rich.box
import rich.filesize
import rich.table
from rich.text import Text

from ablations.cli import output
from ablations.store.records import Study
from ablations.sweeps.estimates import estimate
from ablations.sweeps.options import Options
from ablations.sweeps.planning import Plan
from ablations.sweeps.progress import duration
from ablations.sweeps.states import State, all_jobs, describe, failure_lines
from ablations.sweeps.stored_runs import stored_jobs


def dry_run(plan: Plan, options: Options, *, as_json: bool) -> None:
    runs, cost = describe(all_jobs(plan)), estimate(plan, options)
    if as_json:
        output.show_json(
            {"study": plan.study.name, "runs": runs, "estimate": cost and cost._asdict()}
        )
        return
    _show_runs(plan.study, runs)
    for search in plan.searches:
        each = len(search.seeds) or 1
        print(f'The search "{search.name}" draws {search.extent}, of {each} run(s) each.')
    if cost:
        disk = rich.filesize.decimal(cost.disk_bytes)
        print(
            f"Estimate for {cost.runs} run(s), {cost.at_once} at a time: about "
            f"{duration(cost.seconds)} and {disk} of disk. The time is from {cost.basis}."
        )


def status(name: str | None, *, as_json: bool) -> None:
    everything = []
    for study in Study.existing(name):
        jobs = stored_jobs(study)
        runs = describe(jobs, count_parameters=as_json)
        everything += [run | {"study": study.name} for run in runs]
        if not as_json:
            _show_runs(study, runs)
            failed = (j for j, run in zip(jobs, runs, strict=True) if run["state"] == "failed")
            print(*(f"{line}\n" for line in failure_lines(failed)), sep="", end="")
    if as_json:
        output.show_json({"runs": everything})


def _show_runs(study: Study, runs: Sequence[dict[str, Any]]) -> None:
    grid = rich.table.Table("id", "variant", box=rich.box.SIMPLE_HEAD, pad_edge=False)
    for name in ("seed", "params"):
        grid.add_column(name, justify="right")
    grid.add_column("state")
    for run in runs:
        config, state = run["config"], run["state"]
        if "step" in run:
            state += f" at step {run['step']}/{config['train']['steps']}"
        params = "" if run["params"] is None else f"{run['params']:,}"
        grid.add_row(*map(Text, (run["id"], run["variant"], str(config["seed"]), params, state)))
    if runs:
        output.console().print(grid)
    counts = Counter(run["state"] for run in runs)
    states = ", ".join(f"{counts[state]} {state}" for state in get_args(State) if counts[state])
    variants = len({run["variant"] for run in runs})
    print(
        f'Study "{study.name}": {len(runs)} runs of {variants} variants{states and "; "}{states}.'
    )
