"""How long tables, plots and the report take. The studies' records are made up."""

import shutil
import statistics
import tempfile
from contextlib import chdir
from pathlib import Path

from ablations.complexity.tabulate import folders
from benchmarks.measuring import judge, show
from benchmarks.whole_runs import command
from tests.studies import FULL_OVERRIDES, full_study

_VAL, _ALL_DEV_SETS = 1014, 3546  # the sentences in Multi30k's sets
_LARGE_GRID = f"""\
method: grid
parameters:
  model.d_ff: {{values: [64, 96, 128, 192, 256, 384, 512, 768, 1024, 2048]}}
  train.lr_scale: {{values: [{", ".join(f"x{n}/10" for n in range(1, 21))}]}}
"""


def tables(rounds: int) -> None:
    """Time the tables command, with Table 1 if `make complexity` has measured it here."""
    measured = [folder.resolve() for folder in folders()[:1]]
    with tempfile.TemporaryDirectory() as folder:
        with chdir(folder):
            plan = full_study("all", config="multi30k", sentences=_ALL_DEV_SETS)
            for source in measured:
                shutil.copy(source / "complexity.json", plan.study.results)
        what = f"a full study ({len(plan.jobs)} records, {'with' if measured else 'no'} Table 1)"
        seconds = statistics.median(command(folder, "tables")[0] for _ in range(rounds))
        judge(f"tables of {what}", seconds, " s", most=20)
        command(folder, "tables", "--split=test")
        size = sum(p.stat().st_size for p in Path(folder, "results").rglob("*") if p.is_file())
        show("its results/, with the test set's tables", f"{size / 1e6:.1f} MB")
    for sentences in (_VAL, _ALL_DEV_SETS):
        with tempfile.TemporaryDirectory() as folder:
            with chdir(folder):
                Path("large.yaml").write_text(_LARGE_GRID)
                plan = full_study("large.yaml", config="multi30k", seeds=5, sentences=sentences)
            what = f"{len(plan.jobs):,} records of {sentences:,} sentences"
            seconds = statistics.median(command(folder, "tables")[0] for _ in range(rounds))
            judge(f"tables of {what}", seconds, " s", most=20)
            overrides = [*FULL_OVERRIDES, "--config=multi30k", "--study=full", "--seeds=5"]
            seconds, *_ = command(folder, "sweep", "large.yaml", *overrides, "--dry-run")
            show("planning them", f"{seconds:.1f} s")
