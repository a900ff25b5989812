"""Whether torch can use this machine's NVIDIA cards, and if not, the command that fixes that."""

import ctypes
import logging
import os
import shlex
import subprocess
import sys
from contextlib import suppress
from typing import NamedTuple

from ablations.errors import UserError

_FIRST_DRIVER_FOR_CUDA_13, _FIRST_CAPABILITY_FOR_CUDA_13 = 580, 7.5
_TOO_NEW_FOR_CUDA_12_6 = 10
_WHEELS = "https://download.pytorch.org/whl"

log = logging.getLogger(__name__)


class Card(NamedTuple):
    name: str
    driver: int
    capability: float | None
    """An old driver does not report it."""


def may_use_gpus(accelerator: str) -> bool:
    """Return False if the CPU is to be used, with a warning if that leaves a card idle."""
    if accelerator == "cpu":
        return False
    trouble = _trouble_with_cards()
    if trouble is None and _torch_has_a_gpu():
        return True
    if accelerator != "auto":
        cause = trouble or "torch finds no GPU here; use --accelerator cpu"
        raise UserError(f"--accelerator cuda: {cause}")
    if trouble:
        log.warning("using the CPU: %s", trouble)
    return False


def _torch_has_a_gpu() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False  # no driver, so no need to wait for torch
    import torch

    return torch.cuda.is_available()


def _trouble_with_cards() -> str | None:
    """Return why torch cannot use this machine's cards, if it has some that are not hidden."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not (cards := _cards()):
        return None
    import torch

    build = torch.__version__, torch.version.cuda, torch.cuda.is_available()
    troubles = [trouble_with(card, *build) for card in dict.fromkeys(cards)]
    if all(troubles):
        return troubles[0]
    for trouble in filter(None, troubles):
        log.warning("unless CUDA_VISIBLE_DEVICES hides a card, its runs will crash: %s", trouble)
    return None


def trouble_with(
    card: Card, torch_version: str, cuda: str | None, is_available: bool
) -> str | None:
    """`cuda` is the version that torch was built for."""
    has_old_driver = card.driver < _FIRST_DRIVER_FOR_CUDA_13
    is_old = (card.capability or _FIRST_CAPABILITY_FOR_CUDA_13) < _FIRST_CAPABILITY_FOR_CUDA_13
    is_cuda_13 = cuda is not None and int(cuda.partition(".")[0]) >= 13
    is_new = (card.capability or 0) >= _TOO_NEW_FOR_CUDA_12_6
    if cuda is None:
        cause = "it is a build for the CPU alone"
    elif is_cuda_13 and is_old:
        cause = f"its CUDA {cuda} has dropped cards of that age"
    elif is_new and cuda == "12.6":
        cause = f"its CUDA {cuda} is older than that card"
    elif is_available:
        return None
    elif is_cuda_13 and has_old_driver:
        cause = f"its CUDA {cuda} needs driver {_FIRST_DRIVER_FOR_CUDA_13}, not {card.driver}"
    else:
        check = shlex.join([sys.executable, "-c", "import torch; torch.cuda.init()"])
        return f"torch cannot use this machine's {card.name}; to see why, run: {check}"
    index = f"{_WHEELS}/{'cu126' if (has_old_driver or is_old) and not is_new else 'cu130'}"
    pip = [sys.executable, "-m", "pip", "install", "--force-reinstall"]
    command = shlex.join([*pip, f"torch=={torch_version.partition('+')[0]}", "--index-url", index])
    first = f"update the driver to {_FIRST_DRIVER_FOR_CUDA_13} and " * (is_new and has_old_driver)
    return (
        f"torch cannot use this machine's {card.name}, since {cause}; to fix that, {first}run: "
        f"{command}"
    )


def _cards() -> list[Card]:
    for fields in ("name,driver_version,compute_cap", "name,driver_version"):
        command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
        with suppress(OSError, subprocess.SubprocessError, ValueError):
            listed = subprocess.run(command, capture_output=True, check=True, timeout=30).stdout
            return [
                Card(name, int(driver.partition(".")[0]), float(rest[0]) if rest else None)
                for name, driver, *rest in (x.split(", ") for x in listed.decode().splitlines())
            ]
    return []
