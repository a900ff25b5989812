"""How long a user waits after Ctrl-C, and for a W&B server that does not answer."""

import os
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.measuring import judge

_COMMAND = [sys.executable, "-m", "ablations"]
_QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


def delays(rounds: int) -> None:
    stops = [_seconds_to_stop() for _ in range(rounds)]
    judge("From Ctrl-C to the exit of a toy sweep, at worst", max(stops), " s", most=10)
    with socket.create_server(("127.0.0.1", 0)) as silent:  # it takes calls and never answers
        address = f"http://127.0.0.1:{silent.getsockname()[1]}"
        online = {"WANDB_MODE": "online", "WANDB_BASE_URL": address, "WANDB_API_KEY": "a" * 40}
        offline = {"WANDB_MODE": "offline"}
        extra = [_seconds_to_train(online) - _seconds_to_train(offline) for _ in range(rounds)]
    judge("A run's delay by a silent W&B server", statistics.median(extra), " s", most=15)


def _seconds_to_stop() -> float:
    command = [*_COMMAND, "sweep", "heads", "--config=toy"]
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"WANDB_MODE": "offline"}
        sweep = subprocess.Popen(command, cwd=folder, env=environment, **_QUIET)
        while sweep.poll() is None and not any(Path(folder).glob("runs/*/*/progress.json")):
            time.sleep(0.1)
        start = time.perf_counter()
        sweep.send_signal(signal.SIGINT)
        if sweep.wait() != 130 or not any(Path(folder).glob("runs/*/*/resume.ckpt")):
            raise RuntimeError("the sweep did not stop with a checkpoint")
        return time.perf_counter() - start


def _seconds_to_train(variables: dict[str, str]) -> float:
    command = [*_COMMAND, "train", "--config=toy", "train.steps=2", "decode.max_extra=0"]
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | variables | {"no_proxy": "127.0.0.1"}
        start = time.perf_counter()
        subprocess.run(command, cwd=folder, env=environment, check=True, **_QUIET)
        return time.perf_counter() - start
