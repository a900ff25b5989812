"""What a user waits for: real commands, by the wall clock."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import pandas as pd

from ablations import load_config
from ablations.data.prepared import prepare
from ablations.store.records import Record, Study
from benchmarks.measuring import judge, show

KEPT = Path("runs/bench/trained")
"""Model S takes minutes to train, so it is kept. Delete this folder to train it again."""


def command(folder: str | Path, *arguments: str, **variables: str) -> tuple[float, str]:
    """Return the seconds that an `ablations` command takes, and its stdout."""
    environment, start = os.environ | {"WANDB_MODE": "offline"} | variables, time.perf_counter()
    line = [sys.executable, "-m", "ablations", *arguments]
    output = subprocess.check_output(line, cwd=folder, env=environment, text=True)
    return time.perf_counter() - start, output


def records(folder: str | Path, study: str) -> list[Record]:
    with chdir(folder):
        return list(Study(study).records().values())


def trained_model_s(norm: str) -> tuple[Record, Path]:
    """Return a whole `multi30k` run and its weights. Eole can only load the pre-norm form."""
    prepare(load_config("multi30k").data)  # here, where a relative ABLATIONS_MIRROR holds
    KEPT.mkdir(parents=True, exist_ok=True)
    (KEPT / "norm.yaml").write_text("method: grid\nparameters: {model.norm: {value: pre}}\n")
    command(KEPT, "sweep", "norm.yaml", "--config=multi30k", "--seeds=1", "--accelerator=cpu")
    record = next(r for r in records(KEPT, "multi30k") if r.config.model.norm == norm)
    return record, KEPT / "runs/multi30k" / record.id / "weights.ckpt"


def memory(_: int) -> None:
    record, _weights = trained_model_s("post")
    judge("multi30k base, BLEU on val", record.metrics["dev_bleu_val"], "", least=32)
    show("multi30k base, training", f"{record.metrics['train_seconds']:.0f} s")
    judge("multi30k base, peak memory", record.metrics["peak_memory_mb"], " MB", most=0.8 * 1024)
    peaks = ", ".join(f"{point['peak_memory_mb']:.0f}" for point in record.curve)
    show("multi30k base, peak memory at each evaluation", f"{peaks} MB")


def overhead(rounds: int) -> None:
    """`ablations train` pays for its imports alone; a sweep's runs share theirs."""
    prepare(load_config("toy").data)
    tiny = ["--config=toy", "train.steps=5", "decode.max_extra=0", "--accelerator=cpu"]
    alone, shared, again, helps = [], [], [], []
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as folder:
            seconds, output = command(folder, "train", *tiny, "--json")
            alone.append(seconds - working_seconds(json.loads(output)["metrics"]))
            sweep = ["sweep", "heads", *tiny, "--jobs=1", "--study=s"]
            seconds, done = command(folder, *sweep)[0], records(folder, "s")
            shared.append((seconds - sum(working_seconds(r.metrics) for r in done)) / len(done))
            again.append(command(folder, *sweep)[0])
            helps.append(command(folder, "--help")[0])
    outside = "time outside training and scoring"
    judge(f"{outside}, a run of a sweep", statistics.median(shared), " s", most=5)
    judge(f"{outside}, a lone `ablations train`", statistics.median(alone), " s", most=5)
    judge("a finished sweep, run again", statistics.median(again), " s", most=5)
    judge("ablations --help", statistics.median(helps), " s", most=0.5)


def quick_sweep(_: int) -> None:
    table = _heads_sweep("quick", minutes=8)
    judge("quick base, BLEU on val", table.bleu_val[0], "", least=21)


def toy_sweep(_: int) -> None:
    _heads_sweep("toy", minutes=3)


def _heads_sweep(config: str, minutes: float) -> pd.DataFrame:
    prepare(load_config(config).data)
    with tempfile.TemporaryDirectory() as folder:
        start = time.time()
        seconds, _ = command(folder, "sweep", "heads", f"--config={config}", "--accelerator=cpu")
        results = Path(folder, "results", config)
        first_round = [r for r in records(folder, config) if r.config.seed == 1]
        first = max((results / "records" / f"{r.id}.json").stat().st_mtime for r in first_round)
        print((results / "table3.md").read_text())
        judge(f"sweep heads on {config}, first table", (first - start) / 60, " min", most=6)
        judge(f"sweep heads on {config}, in all", seconds / 60, " min", most=minutes)
        return pd.read_csv(results / "table3.csv")


def working_seconds(metrics: dict[str, float]) -> float:
    return metrics["train_seconds"] + metrics["score_seconds"]
