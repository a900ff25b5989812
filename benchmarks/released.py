"""This checkout beside the last release, by turns, through the commands that both have."""

import io
import json
import shutil
import statistics
import subprocess
import sys
import tarfile
import tempfile
from collections import defaultdict
from pathlib import Path

from ablations import load_config
from ablations.data.prepared import dev_set_of, prepare
from benchmarks.measuring import judge, show
from benchmarks.whole_runs import command, records, working_seconds

RELEASE = "513854d137e55f9acada5b38ff2714897ddc2474"
ROOT = Path(__file__).parents[1]

_CPU = "--accelerator=cpu"
_NO_DECODING = ["decode.beam=1", "decode.max_extra=0", "data.test=false"]
_HIGHER_IS_BETTER = "a second"


def compare(rounds: int) -> None:
    for name in ("multi30k", "toy"):
        prepare(load_config(name).data)
    with tempfile.TemporaryDirectory() as scratch:
        sources = {"released": _unpack_release(Path(scratch, "release")), "now": ROOT / "src"}
        trained = Path(scratch, "trained")
        trained.mkdir()
        command(trained, "train", "--config=quick", _CPU, PYTHONPATH=str(sources["released"]))
        _measure(sources["now"], trained)  # this builds the kernels, and is not counted
        figures = {name: defaultdict(list) for name in sources}
        for turn in range(rounds):
            for name in sorted(sources, reverse=turn % 2 == 1):
                for measure, value in _measure(sources[name], trained).items():
                    figures[name][measure].append(value)
                    print(f"  {name}, {measure}: {value:,.2f}", file=sys.stderr)
    for measure in figures["now"]:
        then, now = (statistics.median(figures[name][measure]) for name in sources)
        show(measure, f"released {then:,.2f}, now {now:,.2f}")
        target = {"least": 0.95} if _HIGHER_IS_BETTER in measure else {"most": 1.05}
        judge(f"{measure}, against the release", now / then, "×", **target)


def _unpack_release(folder: Path) -> Path:
    archive = subprocess.check_output(
        ["git", "archive", RELEASE, "src", "configs", "sweeps"], cwd=ROOT
    )
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    return folder / "src"


def _measure(source: Path, trained: Path) -> dict[str, float]:
    """Take one turn. `trained` has a finished `quick` run, whose weights are decoded again."""
    figures = {}
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(trained, folder, dirs_exist_ok=True)

        def train(*arguments: str) -> tuple[float, dict[str, float]]:
            seconds, output = command(
                folder, "train", *arguments, _CPU, "--json", PYTHONPATH=str(source)
            )
            return seconds, json.loads(output)["metrics"]

        for config, steps in (("multi30k", 150), ("quick", 200), ("toy", 450)):
            metrics = train(f"--config={config}", f"train.steps={steps}", *_NO_DECODING)[1]
            figures[f"training {config}, tokens a second"] = metrics["tokens_per_s"]
            if config == "multi30k":
                figures["multi30k, peak memory in MB"] = metrics["peak_memory_mb"]
        metrics = train("--config=quick", "decode.alpha=0.61")[1]
        figures["scoring with beam 4, sentences a second"] = (
            len(dev_set_of(load_config("quick").data).references) / metrics["score_seconds"]
        )
        tiny = ["--config=toy", "train.steps=5", *_NO_DECODING]
        seconds, metrics = train(*tiny)
        figures["overhead of a lone run, seconds"] = seconds - working_seconds(metrics)
        sweep = ["sweep", "heads", *tiny, _CPU, "--jobs=1", "--study=s"]
        seconds, done = command(folder, *sweep, PYTHONPATH=str(source))[0], records(folder, "s")
        working = sum(working_seconds(record.metrics) for record in done)
        figures["overhead of a sweep's run, seconds"] = (seconds - working) / len(done)
    return figures
