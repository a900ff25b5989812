"""This checkout beside the last release, by turns, through the commands that both have.

Both use the release's configs, so that they do the same work.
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
from collections.abc import Callable
from functools import partial
from pathlib import Path

from ablations import load_config
from ablations.data.prepared import dev_set_of, prepare
from benchmarks.measuring import judge, show
from benchmarks.whole_runs import command, records, working_seconds

RELEASE = "513854d137e55f9acada5b38ff2714897ddc2474"
ROOT = Path(__file__).parents[1]

_NO_DECODING = ["decode.beam=1", "decode.max_extra=0"]
_TINY = ["--config=toy", "train.steps=5", *_NO_DECODING]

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
                _show_ratio(name, sides["released"], sides["now"])


def _show_ratio(name: str, released: list[float], now: list[float]) -> None:
    ratios = [new / old for old, new in zip(released, now, strict=True)]
    medians = f"released {statistics.median(released):,.2f}, now {statistics.median(now):,.2f}"
    show(name, f"{medians}; ratios from {min(ratios):.2f} to {max(ratios):.2f}")
    target = {"least": 0.95} if name.endswith("a second") else {"most": 1.05}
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


def _train(source: Path, folder: Path, *arguments: str) -> tuple[float, Figures]:
    """Return the seconds that `ablations train` takes, and its record's metrics."""
    arguments = "train", *arguments, "--accelerator=cpu", "--json"
    seconds, output = command(folder, *arguments, PYTHONPATH=str(source))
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
