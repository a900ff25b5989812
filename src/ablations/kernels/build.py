"""Compiling the kernels on first use, for this very processor, and calling them."""

import ctypes
import hashlib
import logging
import os
import shlex
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from ablations.store.files import cache_folder

_SOURCES = Path(__file__).parent
_STORAGE = {torch.float32: "-DFP32", torch.bfloat16: "-DBF16"}
_FLAGS = ["-O3", "-shared", "-fPIC", "-fno-math-errno", "-fno-trapping-math", "-ffp-contract=fast"]
# Best first. Apple's compiler has no OpenMP threads, and not every compiler knows "native".
_TUNINGS = [["-march=native", "-fopenmp"], ["-march=native", "-fopenmp-simd"], ["-fopenmp-simd"]]

log = logging.getLogger(__name__)


def usable(x: Tensor) -> bool:
    """Whether the kernels can take `x`. `ABLATIONS_KERNELS=0` turns them off."""
    return (
        x.device.type == "cpu"
        and x.dtype in _STORAGE
        and os.environ.get("ABLATIONS_KERNELS") != "0"
        and _library(x.dtype) is not None
    )


def call(name: str, storage: torch.dtype, *arguments: Tensor | int | float) -> None:
    """Call a kernel: tensors go as pointers, ints as int64 and floats as doubles."""
    getattr(_library(storage), name)(*map(_to_c, arguments))


def _to_c(argument: Tensor | int | float) -> object:
    if isinstance(argument, Tensor):
        assert argument.is_contiguous()
        return ctypes.c_void_p(argument.data_ptr())
    return ctypes.c_int64(argument) if isinstance(argument, int) else ctypes.c_double(argument)


@cache
def _library(storage: torch.dtype) -> ctypes.CDLL | None:
    compiler = shlex.split(os.environ.get("CC") or "cc")
    for tuning in _TUNINGS:
        try:
            return ctypes.CDLL(str(_build([*compiler, *_FLAGS, *tuning, _STORAGE[storage]])))
        except (OSError, subprocess.CalledProcessError) as error:
            failure = error
    log.warning("The C kernels could not be built, so slower torch code runs: %s", failure)
    return None


def _build(command: list[str]) -> Path:
    # The compiler's macros name its version and the instruction set, so unlike machines can
    # share one cache.
    macros = subprocess.run(
        [*command, "-dM", "-E", "-x", "c", os.devnull], capture_output=True, check=True
    ).stdout
    texts = [path.read_bytes() for path in sorted(_SOURCES.glob("*.[ch]"))]
    key = hashlib.sha256(b"".join([shlex.join(command).encode(), macros, *texts])).hexdigest()
    library = cache_folder().resolve() / "kernels" / f"{key[:16]}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
            built = Path(scratch, library.name)
            sources = map(str, sorted(_SOURCES.glob("*.c")))
            subprocess.run(
                [*command, *sources, "-lm", "-o", built], capture_output=True, check=True
            )
            built.replace(library)
    return library
