"""Running the real command on a model that trains in a second."""

import contextlib
import json
import subprocess
import sys
import time
from pathlib import Path

import psutil
import torch

TINY = """\
extends: toy
model: {layers: 1, d_model: 32, d_ff: 32}
train: {steps: 40, batch_tokens: 200, warmup: 10, lr_scale: 0.4, eval_every: 20}
decode: {beam: 2, max_extra: 2}
"""
ABLATIONS = [sys.executable, "-m", "ablations"]


def write_tiny(parameters="{model.heads: {value: 8}}", rest="method: grid", folder=Path()):
    """Write configs/tiny.yaml, and the sweep sweeps/mine.yaml."""
    for kind, name, text in (
        ("configs", "tiny", TINY),
        ("sweeps", "mine", f"{rest}\nparameters: {parameters}\n"),
    ):
        (folder / kind).mkdir(parents=True, exist_ok=True)
        (folder / kind / f"{name}.yaml").write_text(text)


def start(*arguments, **more):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([*ABLATIONS, *arguments], text=True, **pipes, **more)


def finish(process, status=0):
    """Wait for the process, and return its stdout and stderr."""
    try:
        out, err = process.communicate(timeout=240)
    finally:
        process.kill()
    assert process.returncode == status, err
    assert "Traceback" not in err
    return out, err


def run(*arguments, status=0, **more):
    return finish(start(*arguments, **more), status)


def until(condition, process=None, seconds=150):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert not process or process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def step_reached():
    """Return the furthest step that any run of the study "s" has reached."""
    steps = [0]
    for path in Path().glob("runs/s/*/progress.json"):
        with contextlib.suppress(FileNotFoundError):
            steps.append(json.loads(path.read_text())["step"])
    return max(steps)


def family(process):
    return psutil.Process(process.pid).children(recursive=True)


def assert_all_end(processes):
    def is_alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    try:
        until(lambda: not any(map(is_alive, processes)), seconds=30)
    finally:
        for process in filter(is_alive, processes):
            process.kill()


def keep_to_itself(study):
    """Keep other studies from taking this one's runs, so that they train their own."""
    Path("results", study, "study.json").unlink()


def weights(study):
    """Return each run's final weights, by its id."""
    paths = Path("runs", study).glob("*/weights.ckpt")
    states = {path.parent.name: torch.load(path)["state_dict"].values() for path in paths}
    return {run_id: [x.numpy().tobytes() for x in state] for run_id, state in states.items()}
