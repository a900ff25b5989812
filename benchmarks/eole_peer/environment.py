"""The peers' own virtual environment, and the way to run a task in it."""

import json
import os
import subprocess
import sys
import venv
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
PREFIX = Path("runs/bench/peers")
PEERS = ("eole==0.6.4", "ctranslate2==4.9.4")


def install() -> Path:
    """Create the peers' environment, unless it matches the pins already; return its python."""
    python = PREFIX.absolute() / "bin" / "python"
    requirements = HERE / "requirements.txt"
    installed = PREFIX / "installed.txt"  # Written last, so an interrupted install starts again.
    pins = requirements.read_text() + "\n".join(PEERS)
    if not (python.exists() and installed.exists() and installed.read_text() == pins):
        print(f"Installing Eole and CTranslate2 in {PREFIX}", file=sys.stderr)
        venv.create(PREFIX, clear=True, symlinks=True, with_pip=True)
        pip = [python, "-m", "pip", "install", "--quiet"]
        subprocess.run([*pip, "--requirement", requirements], check=True)
        subprocess.run([*pip, "--no-deps", *PEERS], check=True)
        installed.write_text(pins)
    return python


def run(folder: Path, task: str, *, threads: int, **arguments: Any) -> Any:
    """Call the function `task` of worker.py in a fresh process whose directory is `folder`."""
    job, result, log = (folder / f"{task}.{suffix}" for suffix in ("job", "result", "log"))
    job.write_text(json.dumps(arguments))
    variables = {"OMP_NUM_THREADS": str(threads), "MKL_NUM_THREADS": str(threads)}
    variables |= {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}
    with log.open("w") as output:
        process = subprocess.run(
            [install(), "-I", HERE / "worker.py", task],
            cwd=folder,
            env=os.environ | variables,
            stdout=output,
            stderr=subprocess.STDOUT,
        )
    if process.returncode:
        tail = "\n".join(log.read_text().splitlines()[-15:])
        raise RuntimeError(f"{task} exited with {process.returncode}; {log} ends:\n{tail}")
    return json.loads(result.read_text())
