"""From a command's options to those of sbatch, checked against the cluster."""

import math
import os
import re
import subprocess
from collections.abc import Mapping
from typing import Any

from ablations.errors import UserError, suggest
from ablations.sweeps.options import Options
from ablations.training.placement import Slot

DEFAULT_MINUTES = 240
_OURS = {
    *("job-name", "ntasks", "ntasks-per-node", "signal", "array"),
    *("output", "no-requeue", "chdir", "clusters", "cluster"),
}


def resources(options: Options) -> tuple[Slot, dict[str, Any]]:
    """What a run gets on each of its nodes, and the options of sbatch that ask for it."""
    sbatch = {str(key).lstrip("-").replace("_", "-"): v for key, v in options.slurm.items()}
    for key, value in sbatch.items():
        if key in _OURS:
            raise UserError(f"--slurm {key}: runs are found and followed through this; drop it")
        if not re.fullmatch(r"[a-z][a-z-]+", key) or not str(value).isprintable():
            raise UserError(f"--slurm {key}: expected an option of sbatch, such as account=lab")
    if not str(sbatch.setdefault("nodes", 1)).isdigit() or not (nodes := int(str(sbatch["nodes"]))):
        raise UserError(f"--nodes cannot be {sbatch['nodes']}; use 1 or more")
    each, left_over = divmod(options.devices or nodes, nodes)
    if left_over:
        raise UserError(
            f"--devices counts all of a run's devices, so {options.devices} cannot be shared "
            f"among {nodes} nodes; use a multiple of {nodes}"
        )
    cuda = _has_gpus(sbatch) if options.accelerator == "auto" else options.accelerator != "cpu"
    if cuda and not {"gres", "gpus", "gpus-per-node"} & sbatch.keys():
        sbatch["gres"] = f"gpu:{each}"
    sbatch.setdefault("cpus-per-task", each * (2 if cuda else 1))
    sbatch |= {"nodes": nodes, "time": _minutes(str(sbatch.get("time", DEFAULT_MINUTES)))}
    accelerator: Any = "cuda" if cuda else "cpu"
    return Slot(accelerator=accelerator, devices=each, micro_tokens=options.micro_tokens), sbatch


def rehearse(sbatch: Mapping[str, object]) -> None:
    flags = (f"--{key}" if value is True else f"--{key}={value}" for key, value in sbatch.items())
    try:
        ask("sbatch", "--test-only", "--wrap=true", *flags)
    except UserError as error:
        # It also says this when nodes are down, which a real job would wait for.
        where = [f"--partition={sbatch['partition']}"] if "partition" in sbatch else []
        states = ask("sinfo", "--noheader", "--format=%t", *where).split()
        if "not available" not in str(error) or {"idle", "mix", "alloc"} >= set(states):
            raise


def _has_gpus(sbatch: Mapping[str, object]) -> bool:
    """In the partition: the machine that submits seldom has any."""
    lines = [line.split() for line in ask("sinfo", "--noheader", "--format=%P %G").splitlines()]
    if "partition" not in sbatch:
        return any("gpu" in gres for name, gres in lines if name.endswith("*"))
    chosen, known = str(sbatch["partition"]).split(","), {name.rstrip("*") for name, _ in lines}
    for name in set(chosen) - known:
        raise UserError(f'unknown partition "{name}"; {suggest(name, known)}')
    return any("gpu" in gres for name, gres in lines if name.rstrip("*") in chosen)


def _minutes(text: str) -> int:
    """From Slurm's ways of writing a time."""
    if match := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text):
        parts = [int(part) for part in match[2].split(":")]
        units = (60, 1, 1 / 60) if match[1] or len(parts) == 3 else (1, 1 / 60)
        total = 1440 * int(match[1] or 0) + sum(n * u for n, u in zip(parts, units, strict=False))
        if total:
            return math.ceil(total)
    raise UserError(f'--time cannot be "{text}"; give minutes, H:MM:SS or D-H')


def ask(*command: str) -> str:
    # A user's own defaults for squeue would hide jobs, which would then be submitted again.
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SINFO_"))}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    if done.returncode:
        problem = " ".join(done.stderr.split())
        raise UserError(
            f"{command[0]} failed ({problem}); check the cluster, and the Slurm options"
        )
    return done.stdout
