"""The commands that train runs, and keep track of them.

Each imports its work once it is chosen, so that `--help` waits for neither pandas nor torch.
"""

import os
import sys
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from ablations.cli.options import (
    CONFIG_HELP,
    STUDY_HELP,
    Accelerator,
    Config,
    EveryStudy,
    Json,
    Margin,
    MetricName,
    Retry,
    StudyName,
)
from ablations.cli.studies import show_runs
from ablations.errors import RunFailed, UserError
from ablations.launch.options import BackendName, ExecutorName, Options

if TYPE_CHECKING:
    from ablations.sweeps.planning import Plan
    from ablations.sweeps.settling import Forecast

app = typer.Typer()

Devices = Annotated[
    int | None, Option(min=1, help="GPUs for each run; on a CPU, processes. Default: 1.")
]
Threads = Annotated[
    int | None,
    Option(min=1, help="CPU threads a device. Default: its share of the cores, or 1 for a GPU."),
]
MicroTokens = Annotated[
    int | None, Option(min=1, help="The target tokens of a micro-batch. Default: what fits.")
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
Logger = Annotated[
    list[str] | None,
    Option(metavar="NAME", help="Also log to csv, tensorboard or module:Class; may be repeated."),
]
Detach = Annotated[bool, Option("--detach", help="Slurm: submit the runs and exit.")]


@app.command()
def sweep(
    arguments: Annotated[list[str], Argument(metavar="SWEEP... [KEY=VALUE...]")],
    config: Config = None,
    study: StudyName = None,
    seeds: Annotated[int | None, Option(min=1, help="Run seeds 1 to N. Default: 3.")] = None,
    settle: Annotated[
        bool, Option("--settle", help="Then add seeds to the rows that more can still settle.")
    ] = False,
    max_seeds: Annotated[
        int | None, Option(metavar="N", help="The most that --settle gives a row. Default: 12.")
    ] = None,
    budget: Annotated[
        str | None, Option(metavar="TIME", help="--settle adds no seeds that end later, as in 2h.")
    ] = None,
    metric: MetricName = "bleu",
    margin: Margin = None,
    jobs: Annotated[int | None, Option(min=1, help="Runs at once. Default: what fits.")] = None,
    devices: Devices = None,
    threads: Threads = None,
    accelerator: Accelerator = "auto",
    micro_tokens: MicroTokens = None,
    backend: Annotated[BackendName, Option(help="Who hands out the points.")] = "optuna",
    storage: Annotated[
        str | None, Option(metavar="URL", help="Optuna's database. Default: a file in runs/.")
    ] = None,
    sampler: Annotated[
        str | None, Option(metavar="MODULE:CLASS", help="Optuna's sampler for a search.")
    ] = None,
    pruner: Annotated[
        str | None, Option(metavar="MODULE:CLASS", help="Optuna's pruner for a search.")
    ] = None,
    logger: Logger = None,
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
    from ablations import api
    from ablations.cli import output
    from ablations.config.changes import split_arguments
    from ablations.reports.metric_choice import choose_metric
    from ablations.sweeps import requests, states

    options = api.build_options(
        logger=logger,
        sampler=sampler,
        pruner=pruner,
        jobs=jobs,
        devices=devices,
        threads=threads,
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
    names, overrides = split_arguments(arguments)
    plan = requests.sweeps(
        names,
        config,
        overrides,
        study,
        seeds,
        needs_data=not dry_run,
        storage=None if dry_run else storage,
    )
    chosen = choose_metric(metric, margin)
    settling = api.plan_settling(plan, options, chosen, max_seeds, budget, settle=settle)
    if dry_run:
        _show_dry_run(plan, options, settling.forecast() if settling else None, as_json=json)
        return
    api.check_metric(plan, chosen)
    show_table = partial(output.show_table, plan.study, chosen, stderr=json)
    try:
        progress = output.console(stderr=True)
        plan, left = api.run_everything(plan, options, settling, progress, show_table)
    except KeyboardInterrupt:
        if plan.study.exists():
            show_table(searches=True)
        print("Stopped. The same command carries on from here.", file=sys.stderr)
        raise
    except RunFailed:  # a search has lost its storage, or a run of `tune` has crashed
        show_table(searches=True)
        raise
    if not detach:
        try:
            output.conclude(plan.study, list(plan.sweeps), chosen, left, stderr=json)
        except OSError:  # a full disk may have cost a run too, which matters more than the report
            states.raise_failures(plan)
            raise
    elif left:
        output.console(stderr=json).print(*left, sep="\n")
    if json:
        output.show_json({"study": plan.study.name, "runs": states.describe(states.all_jobs(plan))})
    states.raise_failures(plan)


@app.command()
def train(
    overrides: Annotated[list[str] | None, Argument(metavar="[KEY=VALUE...]")] = None,
    config: Config = None,
    study: StudyName = None,
    devices: Devices = None,
    threads: Threads = None,
    accelerator: Accelerator = "auto",
    micro_tokens: MicroTokens = None,
    logger: Logger = None,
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
    from ablations import api
    from ablations.cli import output
    from ablations.config.changes import parse_overrides
    from ablations.sweeps import requests

    options = api.build_options(
        logger=logger,
        devices=devices,
        threads=threads,
        accelerator=accelerator,
        micro_tokens=micro_tokens,
        retry=retry,
        executor=executor,
        slurm=_sbatch(slurm, partition=partition, time=time, nodes=nodes),
        detach=detach,
    )
    plan = requests.one_run(config, parse_overrides(overrides or []), study)
    api.run_sweep(plan, options, output.console(stderr=True))
    _show_record(plan, as_json=json)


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
    from ablations import api
    from ablations.cli import output
    from ablations.sweeps import files, requests

    options, console = Options(devices=devices, retry=retry), output.console(stderr=True)
    plan = requests.one_run(config, files.parse_point(point), study, is_point=True)
    if "WANDB_SWEEP_ID" in os.environ:
        from ablations.sweeps.wandb_agent import run_point

        plan = run_point(plan, files.point_values(point), console, options)
    else:
        api.run_sweep(plan, options, console)
    _show_record(plan, as_json=False)


@app.command()
def pull(
    project: Annotated[
        str | None,
        Argument(metavar="[[ENTITY/]PROJECT]", help="Default: WANDB_PROJECT, or ablations."),
    ] = None,
    study: EveryStudy = None,
) -> None:
    """Fetch records from a W&B project, for agents that share no disk."""
    from ablations.cli import output
    from ablations.store.records import Study
    from ablations.tracking import remote, service

    project = project or service.project()
    new: dict[str, int] = {}
    for each in [*study] if study else [None]:
        if not (pulled := remote.pull(project, each)):
            wanted = f'the study "{each}"' if each else "any study"
            raise UserError(f'the W&B project "{project}" has no run of {wanted}; name another')
        new = pulled | new
    for name, count in new.items():
        print(f'Study "{name}": {count} new record(s).')
        if Study(name).exists():
            output.show_table(Study(name), searches=True)


def _sbatch(pairs: list[str] | None, **named: Any) -> dict[str, Any]:
    parts = (pair.partition("=") for pair in pairs or ())
    given = {key: value if equals else True for key, equals, value in parts}
    return given | {key: value for key, value in named.items() if value is not None}


def _show_record(plan: "Plan", *, as_json: bool) -> None:
    from ablations.cli import output
    from ablations.store.records import Record
    from ablations.sweeps.states import raise_failures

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


def _show_dry_run(
    plan: "Plan", options: Options, settling: "Forecast | None", *, as_json: bool
) -> None:
    import rich.filesize

    from ablations.cli import output
    from ablations.sweeps.estimates import estimate
    from ablations.sweeps.progress import duration
    from ablations.sweeps.states import all_jobs, describe

    runs, cost = describe(all_jobs(plan), with_other_studies=True), estimate(plan, options)
    if as_json:
        content = {"study": plan.study.name, "runs": runs, "estimate": cost and cost._asdict()}
        output.show_json(content | ({"settle": settling._asdict()} if settling else {}))
        return
    show_runs(plan.study.name, runs)
    for search in plan.searches:
        each = len(search.seeds) or 1
        print(f'The search "{search.name}" draws {search.extent}, of {each} run(s) each.')
    if plan.awaits_tuning:
        print(
            f"`tune` trains the {len(plan.tuning)} runs with seed {plan.tuning[0].config.seed} "
            "first. The other runs then get the values that it chooses."
        )
    if cost:
        disk = rich.filesize.decimal(cost.disk_bytes)
        print(
            f"Estimate for {cost.runs} run(s), {cost.at_once} at a time: about "
            f"{duration(cost.seconds)} and {disk} of disk. The time is from {cost.basis}."
        )
    if settling:
        output.console().print(settling.describe(), width=100)
