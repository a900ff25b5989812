"""How many runs go at once, and on which cores and GPUs."""

import itertools
import os
import resource
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from ablations.config.schema import Config
from ablations.errors import UserError
from ablations.launch.options import Options
from ablations.training.cards import may_use_gpus
from ablations.training.placement import Slot, rough_size, usable_cores, working_bytes

SLOT_VARIABLE = "ABLATIONS_SLOT"
"""A command hands each of its W&B agents a part of the machine through this."""

_PROCESS_BYTES = {"cpu": 0.6e9, "cuda": 2e9}
"""The libraries alone take this much host memory."""
_CUDA_CONTEXT_BYTES = 0.8e9
_BYTES_A_PARAMETER, _LEAST_PROCESS_BYTES = 16, 100_000_000
_RUNS_A_CARD = 4
"""A small run leaves a GPU idle while Python launches its kernels; others can fill the gaps."""


def choose_slots(
    configs: Sequence[Config], options: Options, to_train: Sequence[Config] = ()
) -> list[Slot]:
    """Return a slot for each run that can go at once.

    `configs` are all the plan's runs, done or not, so a rerun gets the same threads. Those
    `to_train` must fit the machine.
    """
    if handed := os.environ.get(SLOT_VARIABLE):
        return [Slot.model_validate_json(handed)]
    gpus = _gpus() if may_use_gpus(options.accelerator) else {}
    cores, memory = usable_cores(), _host_bytes()
    slots = divide_machine(configs, options, cores, memory, gpus)
    for config in to_train:
        if reason := why_too_large(config, slots[0]):
            raise UserError(reason)
    return slots


def why_too_large(config: Config, slot: Slot) -> str | None:
    """Return the reason if a run's weights, gradients and optimiser alone do not fit here."""
    need, on_cpu = _BYTES_A_PARAMETER * rough_size(config), slot.accelerator == "cpu"
    room, place = (_host_bytes(), "this machine") if on_cpu else (slot.gpu_memory, "a GPU")
    if on_cpu:
        need = slot.devices * (need + _LEAST_PROCESS_BYTES)
    if room is None or need <= room:
        return None
    on = f" on {slot.devices} devices" if slot.devices > 1 and on_cpu else ""
    return (
        f"a model of about {rough_size(config):,} parameters needs {need / 1e9:,.1f} GB to "
        f'train{on}, but {place} has {room / 1e9:,.1f} GB; lower "model.d_model" or '
        f'"model.layers"{on and " or --devices"}, or use a larger machine'
    )


def divide_machine(
    configs: Sequence[Config], options: Options, cores: int, memory: int, gpus: dict[str, int]
) -> list[Slot]:
    devices, jobs, usable = options.devices or 1, options.jobs, 0.8 * memory
    if jobs is None:
        need = max(working_bytes(c, c.train.batch_tokens // devices) for c in configs)
        host_need = _PROCESS_BYTES["cuda"] if gpus else _PROCESS_BYTES["cpu"] + need
        jobs = min(cores // (options.threads or 1), int(usable / host_need)) // devices
        if gpus:
            # A run large enough to need much of a card's memory also keeps it busy.
            fit = int(0.25 * min(gpus.values()) / (need + _CUDA_CONTEXT_BYTES))
            a_card = max(1, min(fit, _RUNS_A_CARD)) if devices == 1 else 1
            jobs = min(jobs, a_card * len(gpus) // devices)
    jobs = max(1, min(jobs, len(configs)))
    threads = options.threads or (1 if gpus else _default_threads(cores // (jobs * devices)))
    slot = Slot(
        accelerator="cuda", threads=threads, devices=devices, micro_tokens=options.micro_tokens
    )
    if not gpus:
        room = max(1, int(usable / (jobs * devices) - _PROCESS_BYTES["cpu"]))
        return [slot.model_copy(update={"accelerator": "cpu", "memory": room})] * jobs
    if devices > 1 and jobs * devices > len(gpus):
        raise UserError(
            f"{jobs} run(s) at once on {devices} GPUs each need {jobs * devices}, but {len(gpus)} "
            "can be used here; lower --jobs or --devices, or widen CUDA_VISIBLE_DEVICES"
        )
    cards = itertools.cycle(gpus)
    chosen = (",".join(itertools.islice(cards, devices)) for _ in range(jobs))
    slot = slot.model_copy(update={"gpu_memory": min(gpus.values())})
    return [slot.model_copy(update={"gpus": names}) for names in chosen]


def _default_threads(share_of_cores: int) -> int:
    """Return a rank's share of the cores, or fewer threads if `OMP_NUM_THREADS` says so."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(share_of_cores, int(asked)) if asked.isdecimal() else share_of_cores)


def _host_bytes() -> int:
    """Return the machine's memory, or less inside a container or a cluster job."""
    limits = [psutil.virtual_memory().total]
    limits += {resource.getrlimit(resource.RLIMIT_AS)[0]} - {resource.RLIM_INFINITY}
    with suppress(OSError):
        group = Path(Path("/proc/self/cgroup").read_text().rpartition("::/")[2].strip())
        for level in (group, *group.parents):
            with suppress(OSError, ValueError):  # no such file, or "max"
                limits.append(int(Path("/sys/fs/cgroup", level, "memory.max").read_text()))
    return min(limits)


def _gpus() -> dict[str, int]:
    """Return the memory of each GPU that we may use, by its entry in CUDA_VISIBLE_DEVICES."""
    import torch

    count = torch.cuda.device_count()
    allowed = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [name.strip() for name in allowed.split(",")] if allowed else [*map(str, range(count))]
    return {names[i]: torch.cuda.get_device_properties(i).total_memory for i in range(count)}
