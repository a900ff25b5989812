"""`make soak`: a `toy` sweep that is killed at random must end exactly like one that is not."""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import chdir, suppress
from pathlib import Path

import psutil
import torch

from ablations.store.records import Record, Study

_SCORES = ("dev_bleu", "dev_chrf", "dev_ppl")
_BLOWS = [
    ("coordinator", signal.SIGINT),
    ("coordinator", signal.SIGTERM),
    ("coordinator", signal.SIGKILL),
    ("worker", signal.SIGKILL),
    ("run", signal.SIGKILL),
    ("everything", signal.SIGKILL),
]


def main() -> None:
    parser = argparse.ArgumentParser("make soak ARGS=", description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0, help="of the choice of victims and times")
    options, more = parser.parse_known_args()  # the rest goes to the sweep, such as --devices=2
    command = [sys.executable, "-m", "ablations", "sweep", "heads", "--config=toy", "--seeds=2"]
    command += ["--accelerator=cpu", *more]
    # Each has a folder of its own, or the second would take its runs from the first.
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        start = time.monotonic()
        subprocess.run([*command, "--study=clean"], check=True, capture_output=True)
        clean = _results(Study("clean"))
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        # On average the sweep gets a little less than its share of the time between two kills.
        longest = 1.5 * (time.monotonic() - start) / options.kills
        blows = _soak([*command, "--study=soaked"], options.kills, longest, options.seed)
        subprocess.run([*command, "--study=soaked"], check=True, capture_output=True)
        soaked = Study("soaked")
        print(*(f"{count:3} × {blow}" for blow, count in sorted(blows.items())), sep="\n")
        resumed = sum(log.read_text().count("resuming") for log in soaked.runs.glob("*/log"))
        print(f"{len(clean)} runs; {resumed} times one resumed from a checkpoint.")
        if problems := _differences(clean, soaked):
            sys.exit("\n".join(["The soaked sweep is not like the clean one:", *problems]))
        print("Scores, curves and weights are those of the clean sweep, bit for bit.")


def _soak(command: list[str], kills: int, longest: float, seed: int) -> Counter[str]:
    chance, blows, sweep = random.Random(seed), Counter[str](), None
    while blows.total() < kills:
        if sweep is None or sweep.poll() is not None:
            sweep = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        # Most blows should fall on training, not on imports.
        while sweep.poll() is None and not _victims(sweep.pid)["run"] and chance.random() > 0.01:
            time.sleep(0.1)
        time.sleep(chance.uniform(0, longest))
        if sweep.poll() == 0:
            sys.exit(f"The sweep was done after {blows.total()} kills; try another --seed.")
        (kind, number), family = chance.choice(_BLOWS), _victims(sweep.pid)
        if not family[kind]:
            continue
        for victim in family[kind] if kind == "everything" else [chance.choice(family[kind])]:
            with suppress(psutil.NoSuchProcess):
                victim.send_signal(number)
        blows[f"{number.name} to {kind}"] += 1
        if kind in ("coordinator", "everything"):
            sweep.wait()
            _check_that_all_end(family["everything"])
    if sweep:
        sweep.wait()
    return blows


def _victims(pid: int) -> dict[str, list[psutil.Process]]:
    with suppress(psutil.NoSuchProcess):
        coordinator = psutil.Process(pid)
        workers = coordinator.children()
        return {
            "coordinator": [coordinator],
            "worker": workers,
            "run": [run for worker in workers for run in worker.children()],
            "everything": [coordinator, *coordinator.children(recursive=True)],
        }
    return {kind: [] for kind, _ in _BLOWS}


def _check_that_all_end(processes: list[psutil.Process]) -> None:
    def is_alive(process: psutil.Process) -> bool:
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        return False

    deadline = time.monotonic() + 20
    while left := [process for process in processes if is_alive(process)]:
        if time.monotonic() > deadline:
            sys.exit(f"Left behind: {left}")
        time.sleep(0.1)


def _results(study: Study) -> dict[str, object]:
    def result(record: Record) -> object:
        weights = torch.load(study.weights(record.id))["state_dict"]
        curve = [(point["train_loss"], point["dev_ppl"]) for point in record.curve]
        scores = [record.metrics[name] for name in _SCORES]
        return scores, curve, [weight.numpy().tobytes() for weight in weights.values()]

    return {run_id: result(record) for run_id, record in study.records().items()}


def _differences(clean: dict[str, object], soaked: Study) -> list[str]:
    found = _results(soaked)
    problems = [f"{run_id} differs" for run_id in clean if clean[run_id] != found.get(run_id)]
    litter = (path for pattern in ("resume.ckpt", "*.ckpt.*") for path in Path().rglob(pattern))
    return problems + [f"{path} was left" for path in (*litter, *soaked.results.glob("failures/*"))]


if __name__ == "__main__":
    os.environ["WANDB_MODE"] = "offline"
    main()
