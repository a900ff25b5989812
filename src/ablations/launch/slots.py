"""How many runs go at once, and on which cores and GPUs."""

import ctypes
import itertools
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import joblib
import psutil

from ablations.config.schema import Config
from ablations.errors import UserError
from ablations.launch.options import Options
from ablations.training.placement import NO_GPU, Slot, working_bytes

SLOT_VARIABLE = "ABLATIONS_SLOT"
"""A command hands each of its W&B agents a part of the machine through this."""

_PROCESS_BYTES = {"cpu": 0.6e9, "cuda": 2e9}
"""The libraries alone take this much host memory."""
_CUDA_CONTEXT_BYTES = 0.8e9
_RUNS_A_CARD = 4
"""A small run leaves a GPU idle while Python launches its kernels; others can fill the gaps."""


def choose_slots(configs: Sequence[Config], options: Options) -> list[Slot]:
    """Return a slot for each run that can go at once.

    `configs` are all the plan's runs, done or not, so a rerun gets the same threads.
    """
    if handed := os.environ.get(SLOT_VARIABLE):
        return [Slot.model_validate_json(handed)]
    gpus = {} if options.accelerator == "cpu" else _gpus()
    if options.accelerator in ("cuda", "gpu") and not gpus:
        raise UserError(NO_GPU)
    cores = joblib.cpu_count(only_physical_cores=True)
    return divide_machine(configs, options, cores, _host_bytes(), gpus)


def divide_machine(
    configs: Sequence[Config], options: Options, cores: int, memory: int, gpus: dict[str, int]
) -> list[Slot]:
    devices, jobs, usable = options.devices or 1, options.jobs, 0.8 * memory
    if jobs is None:
        need = max(working_bytes(c, c.train.batch_tokens // devices) for c in configs)
        host_need = _PROCESS_BYTES["cuda"] if gpus else _PROCESS_BYTES["cpu"] + need
        jobs = min(cores, int(usable / host_need)) // devices
        if gpus:
            # A run large enough to need much of a card's memory also keeps it busy.
            fit = int(0.25 * min(gpus.values()) / (need + _CUDA_CONTEXT_BYTES))
            a_card = max(1, min(fit, _RUNS_A_CARD)) if devices == 1 else 1
            jobs = min(jobs, a_card * len(gpus) // devices)
    jobs = max(1, min(jobs, len(configs)))
    slot = Slot(accelerator="cuda", devices=devices, micro_tokens=options.micro_tokens)
    if not gpus:
        ranks = jobs * devices
        room = max(1, int(usable / ranks - _PROCESS_BYTES["cpu"]))
        on_cpu = {"accelerator": "cpu", "threads": max(1, cores // ranks), "memory": room}
        return [slot.model_copy(update=on_cpu)] * jobs
    if devices > 1 and jobs * devices > len(gpus):
        raise UserError(
            f"{jobs} run(s) at once on {devices} GPUs each need {jobs * devices}, but {len(gpus)} "
            "can be used here; lower --jobs or --devices, or widen CUDA_VISIBLE_DEVICES"
        )
    cards = itertools.cycle(gpus)
    chosen = (",".join(itertools.islice(cards, devices)) for _ in range(jobs))
    return [slot.model_copy(update={"gpus": names}) for names in chosen]


def _host_bytes() -> int:
    """Return the machine's memory, or less inside a container or a cluster job."""
    limits = [psutil.virtual_memory().total]
    with suppress(OSError):
        group = Path(Path("/proc/self/cgroup").read_text().rpartition("::/")[2].strip())
        for level in (group, *group.parents):
            with suppress(OSError, ValueError):  # no such file, or "max"
                limits.append(int(Path("/sys/fs/cgroup", level, "memory.max").read_text()))
    return min(limits)


def _gpus() -> dict[str, int]:
    """Return the memory of each GPU that we may use, by its entry in CUDA_VISIBLE_DEVICES."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return {}  # no driver, so no need to wait for torch
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    allowed = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [name.strip() for name in allowed.split(",")] if allowed else [*map(str, range(count))]
    return {names[i]: torch.cuda.get_device_properties(i).total_memory for i in range(count)}
