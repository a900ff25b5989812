"""The Python interface. Studies live in `results/` and `runs/` under the working directory."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from rich.console import Console

from ablations.conclusion import conclude
from ablations.config.changes import apply_changes, read_changes
from ablations.config.identity import variant_name
from ablations.config.loading import read_config
from ablations.config.schema import Config
from ablations.reports import table1 as complexity
from ablations.reports.judging import BLEU_MARGIN
from ablations.reports.results import tabulate
from ablations.reports.table3 import check_split
from ablations.reports.variants import gather
from ablations.store.records import Record, Study, without_test
from ablations.sweeps import requests
from ablations.sweeps.backends import carry_out
from ablations.sweeps.options import Options
from ablations.sweeps.states import raise_failures


def load_config(config: str | Path = "quick", overrides: Mapping[str, Any] | None = None) -> Config:
    """A config by name or path, with overrides such as `{"model.heads": 4}`."""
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
) -> dict[str, Any]:
    """Train one variant of `config`, unless it is done, and return its record."""
    options = Options(
        devices=devices,
        accelerator=accelerator,
        micro_tokens=micro_tokens,
        executor=executor,
        slurm=slurm or {},
        retry=retry,
    )
    plan = requests.one_run(config, read_changes(overrides or {}, "overrides"), study)
    carry_out(plan, Console(stderr=True), options)
    raise_failures(plan)
    record = plan.jobs[0].outcome()
    assert isinstance(record, Record)
    return record.model_dump()


def sweep(
    sweeps: str | Path | Sequence[str | Path],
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
) -> pd.DataFrame:
    """Train what the sweeps lack, then write and return the study's table, failures marked.

    If all the sweeps are searches, the table is that of the first one's trials.
    """
    options = Options(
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
    names = [sweeps] if isinstance(sweeps, str | Path) else sweeps
    plan = requests.sweeps(names, config, read_changes(overrides or {}, "overrides"), study, seeds)
    carry_out(plan, Console(stderr=True), options)
    tables = conclude(plan.study, list(plan.sweeps))[0]
    return (
        tables.table3 if plan.grids else tables.searches[f"{plan.searches[0].name}-trials"]
    ).frame


def table3(
    study: str = "quick", *, split: str = "dev", margin: float = BLEU_MARGIN
) -> pd.DataFrame:
    """A row a variant, with the columns of `table3.csv`. Within `margin` BLEU is the same."""
    return tabulate(Study.existing(study)[0], split, margin).frame


def table1(study: str | None = None) -> pd.DataFrame:
    """A row a layer type, with the columns of `table1.csv`. By default, from results/complexity."""
    return complexity.frame(study)


def load_results(study: str = "quick", *, split: str = "dev") -> pd.DataFrame:
    """A row a finished run: id, variant, settings under their dotted keys, and metrics.

    Test scores are there only with `split="test"`.
    """
    check_split(split)
    gathered = gather(Study.existing(study)[0])
    return pd.DataFrame(
        {"id": record.id, "variant": variant_name(gathered.base.config, record.config)}
        | record.config.flat()
        | (record.metrics if split == "test" else without_test(record.metrics))
        for record in gathered.records
    )
