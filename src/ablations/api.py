"""The Python interface. Studies live in `results/` and `runs/` under the working directory.

The reports and torch are imported where they are used, so that a run does not wait for them.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console

from ablations.config.changes import apply_changes, read_changes, read_config
from ablations.config.schema import Config
from ablations.errors import UserError
from ablations.launch.options import Options
from ablations.metrics import BLEU, Metric
from ablations.reports.metric_choice import choose_metric, try_out
from ablations.store.records import Record, Study
from ablations.sweeps import coordinator, requests
from ablations.sweeps.algorithms import users_own
from ablations.sweeps.files import SweepSource
from ablations.sweeps.planning import Plan
from ablations.sweeps.states import raise_failures
from ablations.tracking import summary
from ablations.training import extensions

if TYPE_CHECKING:
    import pandas as pd
    from optuna.pruners import BasePruner
    from optuna.samplers import BaseSampler
    from pytorch_lightning import Callback
    from pytorch_lightning.loggers import Logger

    from ablations.reports.outputs import Tables
    from ablations.reports.writers import Table
    from ablations.sweeps.settling import Settling
    from ablations.training.module import TranslationModule

log = logging.getLogger(__name__)


def load_config(config: str | Path = "quick", overrides: Mapping[str, Any] | None = None) -> Config:
    """Load a config by name or path, with overrides such as `{"model.heads": 4}`."""
    return apply_changes(read_config(config), read_changes(overrides or {}, "overrides"))


def train(
    config: str | Path | Config | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    study: str | None = None,
    devices: int | None = None,
    threads: int | None = None,
    accelerator: str = "auto",
    micro_tokens: int | None = None,
    executor: str = "local",
    slurm: Mapping[str, object] | None = None,
    retry: bool = False,
    callbacks: "Sequence[Callback] | None" = None,
    logger: "Logger | str | Sequence[Logger | str] | None" = None,
) -> dict[str, Any]:
    """Train one variant of `config`, unless it is done, and return its record.

    The run has a process of its own, which gets copies of the `callbacks` and of the `logger`.
    """
    options = build_options(
        callbacks=callbacks,
        logger=logger,
        devices=devices,
        threads=threads,
        accelerator=accelerator,
        micro_tokens=micro_tokens,
        executor=executor,
        slurm=slurm or {},
        retry=retry,
    )
    plan = requests.one_run(config, read_changes(overrides or {}, "overrides"), study)
    run_sweep(plan, options, Console(stderr=True))
    raise_failures(plan)
    record = plan.jobs[0].outcome()
    assert isinstance(record, Record)
    return record.model_dump()


def sweep(
    sweeps: SweepSource | Sequence[SweepSource],
    config: str | Path | Config | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    study: str | None = None,
    seeds: int | None = None,
    jobs: int | None = None,
    devices: int | None = None,
    threads: int | None = None,
    accelerator: str = "auto",
    micro_tokens: int | None = None,
    backend: str = "optuna",
    storage: str | None = None,
    executor: str = "local",
    slurm: Mapping[str, object] | None = None,
    retry: bool = False,
    fail_fast: bool = False,
    callbacks: "Sequence[Callback] | None" = None,
    logger: "Logger | str | Sequence[Logger | str] | None" = None,
    sampler: "BaseSampler | str | None" = None,
    pruner: "BasePruner | str | None" = None,
    metric: str = "bleu",
    margin: float | None = None,
    settle: bool = False,
    max_seeds: int | None = None,
    budget: str | None = None,
) -> "pd.DataFrame":
    """Train what the sweeps lack, then write and return the study's table, failures marked.

    A sweep is a name, a path, or a dict in the format of a sweep file. If all the sweeps are
    searches, the table is that of the first one's trials. With `settle`, unclear rows get further
    seeds, up to `max_seeds` and within a `budget` of time such as "2h".
    """
    options = build_options(
        callbacks=callbacks,
        logger=logger,
        sampler=sampler,
        pruner=pruner,
        jobs=jobs,
        devices=devices,
        threads=threads,
        accelerator=accelerator,
        micro_tokens=micro_tokens,
        backend=backend,
        storage=storage,
        executor=executor,
        slurm=slurm or {},
        retry=retry,
        fail_fast=fail_fast,
    )
    names = [sweeps] if isinstance(sweeps, str | Path | Mapping) else sweeps
    changes = read_changes(overrides or {}, "overrides")
    plan = requests.sweeps(names, config, changes, study, seeds, storage=storage)
    chosen, console = choose_metric(metric, margin), Console(stderr=True)
    settling = plan_settling(plan, options, chosen, max_seeds, budget, settle=settle)
    check_metric(plan, chosen)
    plan, left = run_everything(plan, options, settling, console)
    for line in left:
        console.print(line, markup=False)
    tables = conclude(plan.study, list(plan.sweeps), chosen)[0]
    return (
        tables.table3 if plan.grids else tables.searches[f"{plan.searches[0].name}-trials"]
    ).frame


def load_model(study: str, variant: str = "base", seed: int | None = None) -> "TranslationModule":
    """Return a finished run's module, on the CPU and in eval mode.

    `variant` is named as in the table, or is a run's id. The default seed is its lowest.
    """
    from ablations.reports.lookup import find
    from ablations.training.finished import load_module

    (found,) = find([variant if seed is None else f"{variant} seed={seed}"], study)
    return load_module(found.study, found.record)


def table3(
    study: str = "quick", *, split: str = "dev", metric: str = "bleu", margin: float | None = None
) -> "pd.DataFrame":
    """Return the rows and columns of `table3.csv`. `margin` replaces that of `metric`."""
    from ablations.reports.results import tabulate

    return tabulate(Study.existing(study)[0], split, choose_metric(metric, margin)).frame


def table1(study: str | None = None) -> "pd.DataFrame":
    """Return the rows and columns of `table1.csv`, by default from results/complexity."""
    from ablations.complexity.tabulate import frame

    return frame(study)


def table(
    studies: str | Sequence[str] | Mapping[str, str],
    sweep: str | Sequence[str] | None = None,
    metrics: str | Sequence[str] = ("bleu",),
    columns: str | Sequence[str] | None = None,
    against: str | None = None,
    labels: Mapping[str, str] | None = None,
    *,
    split: str = "dev",
    margin: float | None = None,
    output: str | Path | None = None,
) -> "pd.DataFrame":
    """Return the numbers of `ablations table`, and write the table to `output` if it is given.

    `studies` is a name, or a mapping from heading to name. `labels` maps variants to row names.
    """
    from ablations.reports import own_table, selection

    write = own_table.writer_for(Path(output)) if output else None
    chosen = selection.studies_named(studies, sweep)
    made = own_table.own_table(chosen, sweep, metrics, columns, against, labels, split, margin)
    if write:
        write(made)
    return _numbers_of(made)


def compare(
    a: str,
    b: str,
    study: str | None = None,
    *,
    split: str = "dev",
    metric: str = "bleu",
    margin: float | None = None,
) -> "pd.DataFrame":
    """Test variant `b` against `a`, and return a row for each metric."""
    from ablations.reports import comparison

    chosen = choose_metric(metric, margin)
    made = comparison.comparison(*comparison.find_pair(a, b, study, split, chosen), split, chosen)
    return _numbers_of(made)


def load_results(study: str = "quick", level: str = "run", *, split: str = "dev") -> "pd.DataFrame":
    """Return a tidy frame with a row for each finished `run`, each `step` of its learning curve, or
    each `sentence` that it translated. Test scores are there only with `split="test"`.
    """
    from ablations.reports.tidy import tidy

    return tidy(Study.existing(study)[0], level, split)


def _numbers_of(made: "Table") -> "pd.DataFrame":
    """A DataFrame has no footnotes, so log what its reader must not miss."""
    for warning in made.warnings:
        log.warning("%s", warning)
    return made.frame


def build_options(
    callbacks: Any = None, logger: Any = None, sampler: Any = None, pruner: Any = None, **rest: Any
) -> Options:
    """Check the keywords of `train` and `sweep`, or a command's options, before any work."""
    return Options(
        extensions=extensions.pack(callbacks, logger),
        sampler=users_own(sampler, "sampler"),
        pruner=users_own(pruner, "pruner"),
        **rest,
    )


def run_sweep(
    plan: Plan, options: Options, console: Console, after_round: Callable[[], None] = lambda: None
) -> None:
    """Train what the plan lacks, with the back end that the options name."""
    if options.backend == "wandb":
        from ablations.sweeps import wandb_backend  # a second of imports

        wandb_backend.run_sweep(plan, console, options, after_round)
    else:
        coordinator.run_sweep(plan, console, options, after_round)


def check_metric(plan: Plan, metric: Metric) -> None:
    """Refuse, before any training, a metric in which the study's table could not be made."""
    if metric.code:
        try_out(metric, plan.base.config.data)
    if metric.name not in ("bleu", "ppl") and plan.study.exists():
        from ablations.reports.run_scores import with_scores
        from ablations.reports.variants import gather

        with_scores(plan.study, gather(plan.study), "dev", metric)


def plan_settling(
    plan: Plan,
    options: Options,
    metric: Metric,
    max_seeds: int | None,
    budget: str | None,
    *,
    settle: bool,
) -> "Settling | None":
    """Check the options of `--settle`, and return None without it."""
    if not settle:
        if max_seeds is not None or budget is not None:
            raise UserError(
                "--max-seeds and --budget are limits for --settle; add it, or drop them"
            )
        return None
    from ablations.reports.judging import look
    from ablations.sweeps.settling import Settling

    return Settling.of(
        plan, options, partial(look, plan.study, plan.sweeps, metric), max_seeds, budget
    )


def run_everything(
    plan: Plan,
    options: Options,
    settling: "Settling | None",
    console: Console,
    after_round: Callable[[], None] = lambda: None,
) -> tuple[Plan, list[str]]:
    """Tune, train and settle. Return the plan with all its runs, and a line on each row left."""
    plan = coordinator.tune(plan, console, options)
    if plan.awaits_tuning:
        raise_failures(plan)
        return plan, ["Once the runs of `tune` have ended, the same command trains the rows."]
    if not settling:
        run_sweep(plan, options, console, after_round)
        return plan, []

    def train_more(plan: Plan, failed: set[str]) -> None:
        # W&B's server cannot add points to a grid, so these are handed out here on either back end.
        after_round()
        coordinator.run_sweep(plan, console, options, tried=failed)

    plan, left = replace(settling, plan=plan).run(
        lambda plan: run_sweep(plan, options, console, after_round), train_more
    )
    from ablations.reports.variants import gather

    labels = {row.name: row.label for row in gather(plan.study) if row.sweep in plan.sweeps}
    return plan, [f"{labels.get(row, row)} is left unclear: {why}." for row, why in left.items()]


def conclude(
    study: Study,
    sweeps: Sequence[str],
    metric: Metric = BLEU,
    show: Callable[["Tables"], None] = lambda _: None,
) -> tuple["Tables", summary.Logged]:
    """Write the tables, plots and report after a sweep's last run, and log their summary to W&B.

    `show` gets the tables before the slower work begins.
    """
    from ablations.complexity.tabulate import report_section
    from ablations.reports import outputs

    tables = outputs.write_tables(study, metric=metric)
    show(tables)
    pictures = outputs.write_report(tables, report_section, unless_current=True)
    if not tables.results.records:
        return tables, summary.Logged()
    return tables, summary.log_once(study.runs, outputs.summary_content(tables, pictures, sweeps))
