"""The Python interface. Studies live in `results/` and `runs/` under the working directory.

The reports and torch are imported where they are used, so that a run does not wait for them.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console

from ablations.config.changes import apply_changes, read_changes, read_config
from ablations.config.identity import variant_name
from ablations.config.schema import Config
from ablations.errors import UserError, suggest
from ablations.launch.options import Options
from ablations.metrics import BLEU
from ablations.store.evaluations import SPLITS
from ablations.store.records import Record, Study, without_test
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
    from ablations.training.module import TranslationModule


def load_config(config: str | Path = "quick", overrides: Mapping[str, Any] | None = None) -> Config:
    """Load a config by name or path, with overrides such as `{"model.heads": 4}`."""
    return apply_changes(read_config(config), read_changes(overrides or {}, "overrides"))


def train(
    config: str | Path | Config | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    study: str | None = None,
    devices: int | None = None,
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
) -> "pd.DataFrame":
    """Train what the sweeps lack, then write and return the study's table, failures marked.

    A sweep is a name, a path, or a dict in the format of a sweep file. If all the sweeps are
    searches, the table is that of the first one's trials.
    """
    options = build_options(
        callbacks=callbacks,
        logger=logger,
        sampler=sampler,
        pruner=pruner,
        jobs=jobs,
        devices=devices,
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
    plan = requests.sweeps(names, config, read_changes(overrides or {}, "overrides"), study, seeds)
    run_sweep(plan, options, Console(stderr=True))
    tables = conclude(plan.study, list(plan.sweeps))[0]
    return (
        tables.table3 if plan.grids else tables.searches[f"{plan.searches[0].name}-trials"]
    ).frame


def load_model(study: str, variant: str = "base", seed: int | None = None) -> "TranslationModule":
    """Return a finished run's module, on the CPU and in eval mode.

    `variant` is named as in the table, or is a run's id. The default seed is its lowest.
    """
    from ablations.reports.variants import find
    from ablations.training.finished import load_module

    (found,) = find([variant if seed is None else f"{variant} seed={seed}"], study)
    return load_module(found.study, found.record)


def table3(
    study: str = "quick", *, split: str = "dev", margin: float = BLEU.margin
) -> "pd.DataFrame":
    """Return the rows and columns of `table3.csv`. Within `margin` BLEU is the same."""
    from ablations.reports.results import tabulate

    return tabulate(Study.existing(study)[0], split, margin).frame


def table1(study: str | None = None) -> "pd.DataFrame":
    """Return the rows and columns of `table1.csv`, by default from results/complexity."""
    from ablations.complexity.tabulate import frame

    return frame(study)


def load_results(study: str = "quick", *, split: str = "dev") -> "pd.DataFrame":
    """Return a row for each finished run, with its id, variant, dotted settings and metrics.

    Test scores are there only with `split="test"`.
    """
    import pandas as pd

    from ablations.reports.variants import read_records

    if split not in SPLITS:
        raise UserError(f'unknown split "{split}"; {suggest(split, SPLITS)}')
    found = Study.existing(study)[0]
    base, (records, _) = found.base(), read_records(found)
    return pd.DataFrame(
        {"id": record.id, "variant": variant_name(base.config, record.config)}
        | record.config.flat()
        | (record.metrics if split == "test" else without_test(record.metrics))
        for record in records
    )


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


def conclude(
    study: Study, sweeps: Sequence[str], show: Callable[["Tables"], None] = lambda _: None
) -> tuple["Tables", summary.Logged]:
    """Write the tables, plots and report after a sweep's last run, and log their summary to W&B.

    `show` gets the tables before the slower work begins.
    """
    from ablations.complexity.tabulate import report_section
    from ablations.reports import outputs

    tables = outputs.write_tables(study)
    show(tables)
    pictures = outputs.write_report(tables, report_section, unless_current=True)
    if not tables.results.records:
        return tables, summary.Logged()
    return tables, summary.log_once(study.runs, outputs.summary_content(tables, pictures, sweeps))
