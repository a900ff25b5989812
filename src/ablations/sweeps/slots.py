"""How many runs go at once, and on which cores and GPUs."""

import ctypes
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import joblib
import psutil

from ablations.config.schema import Config
from ablations.errors import UserError, suggest
from ablations.training.job import Accelerator

ACCELERATORS = ("auto", "cpu", "cuda", "gpu")
_PROCESS_BYTES = {"cpu": 0.6e9, "cuda": 2e9}
"""Host memory for the libraries alone."""
_CUDA_CONTEXT_BYTES = 0.8e9
_RUNS_A_CARD = 4
"""A small run leaves a GPU idle while Python launches its kernels; others can fill the gaps."""


class Slot(NamedTuple):
    accelerator: Accelerator
    threads: int
    gpu: str = ""
    """Its entry for CUDA_VISIBLE_DEVICES."""


def choose_slots(configs: Sequence[Config], jobs: int | None, accelerator: str) -> list[Slot]:
    """`configs` are all the plan's runs, done or not, so a rerun gets the same threads."""
    if accelerator not in ACCELERATORS:
        raise UserError(
            f'unknown accelerator "{accelerator}"; {suggest(accelerator, ACCELERATORS)}'
        )
    cores = joblib.cpu_count(only_physical_cores=True)
    gpus = {} if accelerator == "cpu" else _gpus()
    if accelerator in ("cuda", "gpu") and not gpus:
        raise UserError("--accelerator cuda: torch finds no GPU here; use --accelerator cpu")
    if jobs is None:
        need = max(map(_working_bytes, configs))
        host_need = _PROCESS_BYTES["cuda"] if gpus else _PROCESS_BYTES["cpu"] + need
        jobs = min(cores, int(0.8 * _host_bytes() / host_need))
        if gpus:
            # A run large enough to need much of a card's memory also keeps it busy.
            fit = int(0.25 * min(gpus.values()) / (need + _CUDA_CONTEXT_BYTES))
            jobs = min(jobs, len(gpus) * max(1, min(fit, _RUNS_A_CARD)))
    jobs = max(1, min(jobs, len(configs)))
    if gpus:
        return [Slot("cuda", 1, list(gpus)[index % len(gpus)]) for index in range(jobs)]
    return [Slot("cpu", max(1, cores // jobs))] * jobs


def _host_bytes() -> int:
    """The machine's memory, or less inside a container or a cluster job."""
    limits = [psutil.virtual_memory().total]
    with suppress(OSError):
        group = Path(Path("/proc/self/cgroup").read_text().rpartition("::/")[2].strip())
        for level in (group, *group.parents):
            with suppress(OSError, ValueError):  # no such file, or "max"
                limits.append(int(Path("/sys/fs/cgroup", level, "memory.max").read_text()))
    return min(limits)


def _gpus() -> dict[str, int]:
    """The memory of each GPU that we may use, by its entry in CUDA_VISIBLE_DEVICES."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return {}  # no driver, so no need to wait for torch
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    allowed = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [name.strip() for name in allowed.split(",")] if allowed else [*map(str, range(count))]
    return {names[i]: torch.cuda.get_device_properties(i).total_memory for i in range(count)}


def rough_size(config: Config) -> int:
    """About the number of parameters, without the seconds that importing torch takes."""
    model = config.model
    layer = 6 * model.heads * sum(model.head_sizes) + 4 * model.d_ff
    return model.d_model * (config.data.vocab_size + model.layers * layer)


def _working_bytes(config: Config) -> int:
    """Roughly: weights, gradients and Adam's moments, and the activations kept for a step."""
    model = config.model
    floats_a_token = model.layers * (28 * model.d_model + 2 * model.d_ff)
    return 4 * (6 * rough_size(config) + config.train.batch_tokens * floats_a_token)
