"""The commands that watch over studies, and tidy them.

Each imports its work once it is chosen, so that `--help` waits for neither pandas nor torch.
"""

import threading
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any, get_args

import typer
from typer import Argument, Option

from ablations.cli.options import EveryStudy, Json
from ablations.errors import UserError

app = typer.Typer()


@app.command()
def status(
    study: EveryStudy = None,
    json: Json = False,
) -> None:
    """Show which runs are done, running, failed and waiting, and the disk that they use."""
    from ablations.cli import output
    from ablations.store import disk
    from ablations.store.records import Study
    from ablations.sweeps import states

    everything, usages = [], []
    for each in Study.existing(study):
        jobs = states.stored_jobs(each)
        runs = states.describe(jobs, count_parameters=json)
        for job, run in zip(jobs, runs, strict=True):
            run |= {"study": each.name, "disk_bytes": disk.size_of([job.folder]).bytes}
        everything += runs
        usages.append({"study": each.name} | (usage := disk.usage(each))._asdict())
        if not json:
            show_runs(each.name, runs)
            print(usage.describe(each))
            failed = (job for job, run in zip(jobs, runs, strict=True) if run["state"] == "failed")
            for line in states.failure_lines(failed):
                print(line)
    if json:
        output.show_json({"runs": everything, "studies": usages})


@app.command()
def remove(
    variant: Annotated[str | None, Argument(metavar="[VARIANT]")] = None,
    study: Annotated[
        list[str] | None, Option(metavar="NAME", help="Default: the one that fits.")
    ] = None,
    weights_only: Annotated[
        bool, Option("--weights-only", help="Keep the records, and so the row.")
    ] = False,
    stale: Annotated[
        bool, Option("--stale", help="The runs of earlier data or code, by default in every study.")
    ] = False,
    yes: Annotated[bool, Option("--yes", help="Do not ask.")] = False,
) -> None:
    """Delete a variant, its weights alone, or stale runs, once you have seen what would go.

    VARIANT is named as in the table, such as heads=4, or by its label.
    """
    if stale == bool(variant) or (stale and weights_only):
        raise UserError("name one variant, as in `ablations remove heads=4`, or give --stale alone")
    if variant and len({*(study or ())}) > 1:
        raise UserError("a variant is removed from one study at a time; give --study once")
    from ablations.cli import removing

    if variant:
        removing.remove_variant(
            variant, study[0] if study else None, weights_only=weights_only, yes=yes
        )
    else:
        removing.remove_stale_runs(study, yes=yes)


@app.command()
def dashboard(
    study: EveryStudy = None,
    port: Annotated[
        int | None, Option(min=0, max=65535, help="Default: 8080, or any that is free.")
    ] = None,
    storage: Annotated[
        str | None, Option(metavar="URL", help="An Optuna storage, in place of the journals.")
    ] = None,
) -> None:
    """Serve the live page, the report and Optuna's dashboard on loopback, and point to W&B."""
    from ablations.cli import output
    from ablations.complexity.tabulate import report_section
    from ablations.reports.dashboard import serving
    from ablations.store.records import Study
    from ablations.sweeps.dashboard import optuna_apps

    studies = Study.existing(study)
    with serving(study, port, optuna_apps(studies, storage), report_section) as (address, links):
        print(f"Studies: {address}/")
        for name, addresses in links.items():
            print(f'"{name}"', *(f"  {what}: {url}" for what, url in addresses.items()), sep="\n")
        print("Ctrl-C stops the servers.", flush=True)
        for each in studies:
            output.mention_offline_runs(each)
        with suppress(KeyboardInterrupt):
            threading.Event().wait()


def show_runs(study: str, runs: Sequence[dict[str, Any]]) -> None:
    import rich.box
    import rich.filesize
    import rich.table
    from rich.text import Text

    from ablations.cli import output
    from ablations.sweeps.states import State

    grid = rich.table.Table("id", "variant", box=rich.box.SIMPLE_HEAD, pad_edge=False)
    for name in ("seed", "params"):
        grid.add_column(name, justify="right")
    grid.add_column("state")
    if has_disk := any("disk_bytes" in run for run in runs):
        grid.add_column("disk", justify="right")
    for run in runs:
        config, state = run["config"], run["state"]
        if "step" in run:
            state += f" at step {run['step']}/{config['train']['steps']}"
        if "from_study" in run:
            state += f" in {run['from_study']}" if state == "done" else ", but trained already"
        params = "" if run["params"] is None else f"{run['params']:,}"
        cells = [run["id"], run["variant"], str(config["seed"]), params, state]
        if has_disk:
            cells.append(rich.filesize.decimal(run["disk_bytes"]) if run["disk_bytes"] else "")
        grid.add_row(*map(Text, cells))
    if runs:
        output.console().print(grid)
    counts = Counter(run["state"] for run in runs)
    states = ", ".join(f"{counts[state]} {state}" for state in get_args(State) if counts[state])
    variants = len({run["variant"] for run in runs})
    print(f'Study "{study}": {len(runs)} runs of {variants} variants{states and "; "}{states}.')
