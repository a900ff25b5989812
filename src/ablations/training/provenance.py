"""What a run was made with. Records get published, so this holds no user, host or path."""

import platform
import subprocess
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from ablations.config.plugins import source_digest
from ablations.config.schema import ModelConfig
from ablations.model import fast
from ablations.training.hardware import Hardware

_PACKAGES = ("ablations", "torch", "pytorch-lightning", "numpy", "sentencepiece", "sacrebleu")


def provenance(model: ModelConfig, hardware: Hardware) -> dict[str, Any]:
    layer = {"layer_source": source_digest(model.encoder_layer)} if model.has_plugin else {}
    return layer | {
        "versions": {"python": platform.python_version()} | {p: version(p) for p in _PACKAGES},
        "commit": _commit(),
        "hardware": hardware.name,
        "precision": hardware.precision,
        "devices": hardware.rank.world,
        "micro_tokens": hardware.micro_tokens,
        "threads": hardware.threads,
        "c_kernels": fast.knows(model)
        and fast.kernels.usable(torch.empty(0, device=hardware.device)),
        "compiled": hardware.compiled,
        "finished": datetime.now(UTC).isoformat(timespec="seconds"),
    }


def _commit() -> str | None:
    """Of the checkout that this package runs from, if it does."""
    root = Path(__file__).parents[3]
    if not (root / ".git").exists():
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
    try:
        return subprocess.check_output(command, cwd=root, text=True).strip()
    except (OSError, subprocess.CalledProcessError):
        return None
