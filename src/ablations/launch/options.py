"""How and where runs are carried out. None of this is in a run's id."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, Literal, get_args

from ablations.errors import UserError, suggest

AcceleratorName = Literal["auto", "cpu", "cuda", "gpu"]
BackendName = Literal["optuna", "wandb"]
ExecutorName = Literal["local", "slurm"]

_CHOICES = {"accelerator": AcceleratorName, "backend": BackendName, "executor": ExecutorName}
_LARGEST = {"jobs": 10**5, "devices": 4096, "threads": 1024, "micro_tokens": 10**9}


@dataclass(frozen=True, kw_only=True)
class Options:
    jobs: int | None = None
    devices: int | None = None
    threads: int | None = None
    accelerator: str = "auto"
    micro_tokens: int | None = None
    retry: bool = False
    fail_fast: bool = False
    backend: str = "optuna"
    storage: str | None = None
    executor: str = "local"
    slurm: Mapping[str, object] = field(default_factory=dict)
    """These are options of sbatch, by their long names."""
    detach: bool = False
    sampler: Any = None
    pruner: Any = None
    extensions: bytes = b""
    """The user's callbacks and loggers, from `extensions.pack`."""

    def __post_init__(self) -> None:
        for name, kind in _CHOICES.items():
            if (value := getattr(self, name)) not in (choices := get_args(kind)):
                raise UserError(f'unknown {name} "{value}"; {suggest(str(value), choices)}')
        for name, most in _LARGEST.items():
            value = getattr(self, name)
            if value is not None and not (isinstance(value, Integral) and 1 <= int(value) <= most):
                raise UserError(f"{name} cannot be {value!r}; use 1 or more, up to {most:,}")
        if self.executor != "slurm" and (given := [*self.slurm, *["detach"] * self.detach]):
            raise UserError(
                f'"{given[0]}" is a setting for Slurm; add --executor slurm, or drop it'
            )
        if self.backend == "wandb" and (self.sampler or self.pruner):
            raise UserError(
                "with --backend wandb, W&B's server draws and stops the points, so Optuna's "
                "sampler and pruner would do nothing; drop --backend, and the runs still log to W&B"
            )
        if self.backend == "wandb" and self.executor == "slurm":
            raise UserError(
                "W&B's agents run where they are started, so --backend wandb cannot use "
                "--executor slurm; drop --backend, and the runs still log to W&B"
            )
