"""Commands that train runs, and keep track of them."""

from typing import Annotated, Any

import typer
from typer import Argument, Option

from ablations.cli.options import (
    CONFIG_HELP,
    STUDY_HELP,
    Accelerator,
    Config,
    EveryStudy,
    Json,
    Retry,
    Study,
)
from ablations.sweeps.options import BackendName, ExecutorName, Options

app = typer.Typer()

Devices = Annotated[
    int | None, Option(min=1, help="GPUs for each run; on a CPU, processes. Default: 1.")
]
MicroTokens = Annotated[
    int | None, Option(min=1, help="The most target tokens in one pass. Default: what fits.")
]
Executor = Annotated[ExecutorName, Option(help="Train here, or on a cluster.")]
Partition = Annotated[str | None, Option(metavar="NAME", help="Slurm: the partition.")]
Time = Annotated[
    str | None,
    Option(
        "--time",
        metavar="TIME",
        help="Slurm: minutes or H:MM:SS, after which a run saves and requeues. Default: 4 hours.",
    ),
]
Nodes = Annotated[int | None, Option(min=1, help="Slurm: nodes for each run. Default: 1.")]
Sbatch = Annotated[
    list[str] | None,
    Option(metavar="KEY=VALUE", help="Slurm: any other option of sbatch, such as mem=32G."),
]
Detach = Annotated[bool, Option("--detach", help="Slurm: submit the runs and exit.")]


@app.command()
def sweep(
    arguments: Annotated[list[str], Argument(metavar="SWEEP... [KEY=VALUE...]")],
    config: Config = None,
    study: Study = None,
    seeds: Annotated[int | None, Option(min=1, help="Run seeds 1 to N. Default: 3.")] = None,
    jobs: Annotated[int | None, Option(min=1, help="Runs at once. Default: what fits.")] = None,
    devices: Devices = None,
    accelerator: Accelerator = "auto",
    micro_tokens: MicroTokens = None,
    backend: Annotated[BackendName, Option(help="Who hands out the points.")] = "optuna",
    storage: Annotated[
        str | None, Option(metavar="URL", help="Optuna's database. Default: a file in runs/.")
    ] = None,
    executor: Executor = "local",
    partition: Partition = None,
    time: Time = None,
    nodes: Nodes = None,
    slurm: Sbatch = None,
    detach: Detach = False,
    retry: Retry = False,
    fail_fast: Annotated[bool, Option("--fail-fast", help="Stop when a run fails.")] = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="List the runs, and estimate time and disk.")
    ] = False,
    json: Json = False,
) -> None:
    """Train what is missing, then print and write the table.

    A SWEEP is a name or a path; table3 is every sweep behind the paper's table, and all adds
    window and layer_types. KEY=VALUE changes the base, which makes a study of its own.
    """
    from ablations.cli import training

    options = Options(
        jobs=jobs,
        devices=devices,
        accelerator=accelerator,
        micro_tokens=micro_tokens,
        retry=retry,
        fail_fast=fail_fast,
        backend=backend,
        storage=storage,
        executor=executor,
        slurm=_sbatch(slurm, partition=partition, time=time, nodes=nodes),
        detach=detach,
    )
    training.sweep(arguments, config, study, seeds, options, dry_run=dry_run, as_json=json)


@app.command()
def train(
    overrides: Annotated[list[str] | None, Argument(metavar="[KEY=VALUE...]")] = None,
    config: Config = None,
    study: Study = None,
    devices: Devices = None,
    accelerator: Accelerator = "auto",
    micro_tokens: MicroTokens = None,
    executor: Executor = "local",
    partition: Partition = None,
    time: Time = None,
    nodes: Nodes = None,
    slurm: Sbatch = None,
    detach: Detach = False,
    retry: Retry = False,
    json: Json = False,
) -> None:
    """Train one run, as a variant in the config's study."""
    from ablations.cli import training

    options = Options(
        devices=devices,
        accelerator=accelerator,
        micro_tokens=micro_tokens,
        retry=retry,
        executor=executor,
        slurm=_sbatch(slurm, partition=partition, time=time, nodes=nodes),
        detach=detach,
    )
    training.train(overrides or [], config, study, options, as_json=json)


@app.command()
def trial(
    point: Annotated[str, Argument(metavar="JSON")],
    config: Annotated[str | None, Option(envvar="ABLATIONS_CONFIG", help=CONFIG_HELP)] = None,
    study: Annotated[str | None, Option(envvar="ABLATIONS_STUDY", help=STUDY_HELP)] = None,
    devices: Annotated[
        int | None, Option(min=1, envvar="ABLATIONS_DEVICES", help="GPUs for the run.")
    ] = None,
    retry: Retry = False,
) -> None:
    """Train one point of a sweep, as a W&B agent passes it."""
    from ablations.cli import training

    training.trial(point, config, study, Options(devices=devices, retry=retry))


@app.command()
def status(
    study: EveryStudy = None,
    json: Json = False,
) -> None:
    """Show which runs are done, running, failed and waiting."""
    from ablations.cli import listing

    listing.status(study, as_json=json)


@app.command()
def pull(
    project: Annotated[
        str | None,
        Argument(metavar="[[ENTITY/]PROJECT]", help="Default: WANDB_PROJECT, or ablations."),
    ] = None,
    study: EveryStudy = None,
) -> None:
    """Fetch records from a W&B project, for agents that share no disk."""
    from ablations.cli import pulling

    pulling.pull(project, study)


def _sbatch(pairs: list[str] | None, **named: Any) -> dict[str, Any]:
    parts = (pair.partition("=") for pair in pairs or ())
    given = {key: value if equals else True for key, equals, value in parts}
    return given | {key: value for key, value in named.items() if value is not None}
