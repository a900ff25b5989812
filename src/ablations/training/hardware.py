"""What a run is made with. Choices follow from the hardware's flags, never from timing."""

import ctypes
import os
import platform
import resource
import shutil
import subprocess
import sys
from datetime import UTC, datetime
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ablations.config.schema import Config, ModelConfig
from ablations.config.sources import read_code
from ablations.model import fast
from ablations.model.numerics import set_numerics
from ablations.store.records import Study
from ablations.training.cards import may_use_gpus
from ablations.training.placement import Rank, usable_cores
from ablations.training.precision import Precision, choose_precision, has_bf16

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_ALONE = Rank()
_PACKAGES = ("ablations", "torch", "pytorch-lightning", "numpy", "sentencepiece", "sacrebleu")


class Hardware(NamedTuple):
    device: torch.device
    precision: Precision
    threads: int = 1
    compiled: bool = False
    rank: Rank = _ALONE
    micro_tokens: int | None = None

    @staticmethod
    def set_up(
        config: Config,
        accelerator: str,
        threads: int,
        rank: Rank = _ALONE,
        study: Study | None = None,
    ) -> "Hardware":
        """Prepare this process for one run. On a cluster, no command has checked its cards yet."""
        set_numerics(threads)
        _keep_freed_memory()
        device = torch.device("cpu")
        if may_use_gpus(accelerator):
            device = torch.device("cuda", rank.local)
            torch.cuda.set_device(device)
        precision = choose_precision(config, device, study)
        return Hardware(device, precision, threads, _compiles(device), rank)

    def build_kernels(self, config: Config) -> None:
        """Build the C kernels now, since their first use would be timed as the run's cost."""
        if fast.knows(config.model) or fast.knows(config.train):
            for dtype in (torch.float32, *[torch.bfloat16] * (self.precision == "bf16")):
                fast.kernels.usable(torch.empty(0, dtype=dtype, device=self.device))

    @property
    def name(self) -> str:
        if self.device.type == "cuda":
            return torch.cuda.get_device_name(self.device)
        cpu = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
        return f"{cpu} ({torch.backends.cpu.get_cpu_capability()})"

    def peak_memory_mb(self) -> float:
        """Return the peak of the GPU if there is one, and otherwise of this process."""
        if self.device.type == "cuda":
            return round(torch.cuda.max_memory_allocated(self.device) / 2**20, 1)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return round(peak / (2**20 if sys.platform == "darwin" else 2**10), 1)


def choose_device(accelerator: str) -> torch.device:
    """Choose for work in the command's own process, and set torch up as for a run."""
    set_numerics(min(torch.get_num_threads(), usable_cores()))  # torch knows of no quotas
    return torch.device("cuda" if may_use_gpus(accelerator) else "cpu")


def dropout_generator(device: torch.device) -> torch.Generator:
    if device.type == "cuda":
        return torch.cuda.default_generators[device.index or 0]
    return torch.default_generator


def is_out_of_memory(error: BaseException) -> bool:
    signs = ("can't allocate memory", "bad_alloc", "ALLOC_FAILED", "out of memory")
    known = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return known or any(sign in str(error) for sign in signs)


def _compiles(device: torch.device) -> bool:
    """Compile on request, where Triton can work. On a CPU, compiled code is slower."""
    return (
        os.environ.get("ABLATIONS_COMPILE") == "1"
        and device.type == "cuda"
        and has_bf16(device)
        and find_spec("triton") is not None
        and shutil.which(os.environ.get("CC", "gcc")) is not None
    )


def _keep_freed_memory() -> None:
    """glibc returns large blocks to the system, and every step would fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def provenance(model: ModelConfig, hardware: Hardware) -> dict[str, Any]:
    """Describe what a run was made with. Records get published, so name no user, host or path."""
    has_kernels = fast.knows(model) and fast.kernels.usable(torch.empty(0, device=hardware.device))
    layer = {}
    if "encoder_layer" in model.plugins:
        code = read_code(model.encoder_layer)
        layer = {"layer_source": code and code.file}
    return layer | {
        "versions": {"python": platform.python_version()} | {p: version(p) for p in _PACKAGES},
        "commit": _commit(),
        "hardware": hardware.name,
        "precision": hardware.precision,
        "devices": hardware.rank.world,
        "micro_tokens": hardware.micro_tokens,
        "threads": hardware.threads,
        "c_kernels": has_kernels,
        "compiled": hardware.compiled,
        "finished": datetime.now(UTC).isoformat(timespec="seconds"),
    }


def _commit() -> str | None:
    """Return the commit of the checkout that this package runs from, if it does."""
    root = Path(__file__).parents[3]
    if not (root / ".git").exists():
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
    try:
        return subprocess.check_output(command, cwd=root, text=True).strip()
    except (OSError, subprocess.CalledProcessError):
        return None
