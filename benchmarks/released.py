"""This checkout beside the last release, by turns, through the commands that both have.

In `compare` both use the release's configs, so that they do the same work. In `quick` and `sweep`
each uses its own, as its users do.
"""

import io
import json
import os
import shutil
import statistics
import subprocess
import sys
import tarfile
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pandas as pd

import ablations
from ablations import load_config
from ablations.data.prepared import dev_set_of, prepare
from ablations.store.records import Record
from benchmarks.measuring import judge, show
from benchmarks.whole_runs import command, records, working_seconds

RELEASE = "513854d137e55f9acada5b38ff2714897ddc2474"
ROOT = Path(__file__).parents[1]

_NO_DECODING = ["decode.beam=1", "decode.max_extra=0"]
_TINY = ["--config=toy", "train.steps=5", *_NO_DECODING]
_ONE_CORE = {"LOKY_MAX_CPU_COUNT": "1"}

Figures = dict[str, float]


def compare(rounds: int) -> None:
    """A ratio is the median over pairs of turns, since speed drifts less within a pair."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or only one side might have its bytecode
    for name in ("multi30k", "toy"):
        prepare(load_config(name).data)
    with tempfile.TemporaryDirectory() as scratch:
        sources = {"released": _unpack_release(Path(scratch, "release")), "now": ROOT / "src"}
        configs, trained = Path(scratch, "release/configs"), Path(scratch, "trained")
        for source in sources.values():  # the first run builds the kernels and the bytecode
            _turn(_lone_overhead, source, configs)
        shutil.copytree(configs, trained / "configs")
        _train(sources["released"], trained, "--config=quick")
        for measure in (
            partial(_training, "multi30k", 100),
            partial(_training, "quick", 150),
            partial(_training, "toy", 200),
            partial(_decoding, trained),
            _lone_overhead,
            _sweep_overhead,
        ):
            figures: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
            for turn in range(rounds):
                for side in sorted(sources, reverse=turn % 2 == 1):
                    for name, value in _turn(measure, sources[side], configs).items():
                        figures[name][side].append(value)
                        print(f"  {side}, {name}: {value:,.2f}", file=sys.stderr)
            for name, sides in figures.items():
                target = {"least": 0.95} if name.endswith("a second") else {"most": 1.05}
                _show_ratio(name, sides["released"], sides["now"], **target)


def quick(rounds: int) -> None:
    """Train `quick` on one core to its last step, since steps get faster as units fall silent."""
    rates: dict[str, list[float]] = {"released": [], "now": []}
    with _both_ready() as sources:
        for turn in range(rounds):
            for side in sorted(sources, reverse=turn % 2 == 1):
                with tempfile.TemporaryDirectory() as folder:
                    settings = "--config=quick", *_NO_DECODING
                    _, metrics = _train(sources[side], Path(folder), *settings, **_ONE_CORE)
                rates[side].append(metrics["tokens_per_s"])
                print(f"  {side}: {rates[side][-1]:,.0f}", file=sys.stderr)
    _show_ratio("training quick on one core, tokens a second", *rates.values(), least=1.6)


def sweep(_: int) -> None:
    """Time all of `make sweep SWEEP=heads` once on each side, and judge base's BLEU."""
    seconds, bases, heads = {}, {}, load_config("quick").model.heads
    with _both_ready() as sources:
        for side, source in sources.items():
            with tempfile.TemporaryDirectory() as folder:
                arguments = "sweep", "heads", "--accelerator=cpu", "--study=s"
                seconds[side], _table = command(folder, *arguments, PYTHONPATH=str(source))
                bases[side] = [r for r in records(folder, "s") if r.config.model.heads == heads]
    _show_ratio("sweep heads, seconds", [seconds["released"]], [seconds["now"]], most=0.7)
    _judge_bleu(bases)


def _judge_bleu(bases: dict[str, list[Record]]) -> None:
    """Compare on `val`, which was the release's whole dev set."""
    rows = [
        (side, run.config.seed, run.metrics.get("dev_bleu_val", run.metrics["dev_bleu"]))
        for side, runs in bases.items()
        for run in runs
    ]
    scores = pd.DataFrame(rows, columns=["variant", "seed", "score"])
    released, now = ablations.judge(scores, "released", margin=0.5).itertuples()
    for side in (released, now):
        show(f"quick base, BLEU on val, {side.variant}", f"{side.score:.2f} ± {side.score_sd:.2f}")
    interval = f"{now.delta:+.2f} [{now.delta_low:+.2f}, {now.delta_high:+.2f}], {now.verdict}"
    outcome = "MISSED" if now.verdict in ("better", "worse") else "met"
    show("  against the release", f"{interval}; target within seed noise: {outcome}")


@contextmanager
def _both_ready() -> Iterator[dict[str, Path]]:
    """Yield both sides' sources, once each has its corpus, kernels and bytecode."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    prepare(load_config("quick").data)
    with tempfile.TemporaryDirectory() as scratch:
        sources = {"released": _unpack_release(Path(scratch, "release")), "now": ROOT / "src"}
        for source in sources.values():
            with tempfile.TemporaryDirectory() as folder:
                _train(source, Path(folder), "--config=quick", "train.steps=5", *_NO_DECODING)
        yield sources


def _show_ratio(name: str, released: list[float], now: list[float], **target: float) -> None:
    ratios = [new / old for old, new in zip(released, now, strict=True)]
    medians = f"released {statistics.median(released):,.2f}, now {statistics.median(now):,.2f}"
    show(name, f"{medians}; ratios from {min(ratios):.2f} to {max(ratios):.2f}")
    judge("  against the release", statistics.median(ratios), "×", **target)


def _unpack_release(folder: Path) -> Path:
    git = ["git", "archive", RELEASE, "src", "configs", "sweeps"]
    with tarfile.open(fileobj=io.BytesIO(subprocess.check_output(git, cwd=ROOT))) as files:
        files.extractall(folder, filter="data")
    return folder / "src"


def _turn(measure: Callable[[Path, Path], Figures], source: Path, configs: Path) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(configs, Path(folder, "configs"))
        return measure(source, Path(folder))


def _train(source: Path, folder: Path, *arguments: str, **variables: str) -> tuple[float, Figures]:
    """Return the seconds that `ablations train` takes, and its record's metrics."""
    arguments = "train", *arguments, "--accelerator=cpu", "--json"
    seconds, output = command(folder, *arguments, PYTHONPATH=str(source), **variables)
    return seconds, json.loads(output)["metrics"]


def _training(config: str, steps: int, source: Path, folder: Path) -> Figures:
    _, metrics = _train(source, folder, f"--config={config}", f"train.steps={steps}", *_NO_DECODING)
    return {
        f"training {config}, tokens a second": metrics["tokens_per_s"],
        f"training {config}, peak memory in MB": metrics["peak_memory_mb"],
    }


def _decoding(trained: Path, source: Path, folder: Path) -> Figures:
    """A variant that differs only in its decoding is scored from the weights in `trained`."""
    shutil.copytree(trained, folder, dirs_exist_ok=True)
    _, metrics = _train(source, folder, "--config=quick", "decode.alpha=0.61")
    sentences = len(dev_set_of(load_config("quick", {"data.dev_sets": None}).data).references)
    return {"scoring with beam 4, sentences a second": sentences / metrics["score_seconds"]}


def _lone_overhead(source: Path, folder: Path) -> Figures:
    seconds, metrics = _train(source, folder, *_TINY)
    return {"overhead of a lone run, seconds": seconds - working_seconds(metrics)}


def _sweep_overhead(source: Path, folder: Path) -> Figures:
    sweep = "sweep", "heads", *_TINY, "--accelerator=cpu", "--jobs=1", "--study=s"
    seconds, done = command(folder, *sweep, PYTHONPATH=str(source))[0], records(folder, "s")
    working = sum(working_seconds(record.metrics) for record in done)
    return {"overhead of a sweep's run, seconds": (seconds - working) / len(done)}
