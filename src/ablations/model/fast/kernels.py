"""The C kernels for the CPU as torch operations. Ask `usable` before calling one.

They are compiled on first use, for this very processor.
"""

import ctypes
import hashlib
import logging
import os
import shlex
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ablations.model.packing import AttentionPattern, Layout
from ablations.store.files import cache_folder

_SOURCES = Path(__file__).parent
_STORAGE = {torch.float32: "-DFP32", torch.bfloat16: "-DBF16"}
_FLAGS = ["-O3", "-shared", "-fPIC", "-fno-math-errno", "-fno-trapping-math", "-ffp-contract=fast"]
# Best first. Apple's compiler has no OpenMP threads, and not every compiler knows "native".
_TUNINGS = [["-march=native", "-fopenmp"], ["-march=native", "-fopenmp-simd"], ["-fopenmp-simd"]]

log = logging.getLogger(__name__)


def usable(x: Tensor) -> bool:
    """Return whether the kernels can take `x`. `ABLATIONS_KERNELS=0` stops them."""
    return (
        x.device.type == "cpu"
        and x.dtype in _STORAGE
        and os.environ.get("ABLATIONS_KERNELS") != "0"
        and _library(x.dtype) is not None
    )


def _call(name: str, storage: torch.dtype, *arguments: Tensor | int | float) -> None:
    """Call a kernel: tensors go as pointers, ints as int64 and floats as doubles."""
    if getattr(_library(storage), name)(*map(_to_c, arguments)):
        raise MemoryError(f"the C kernel {name} is out of memory")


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


def attention(
    q: Tensor, kv: Tensor, queries: Layout, keys: Layout, heads: int, pattern: AttentionPattern
) -> Tensor:
    """Compute equation 1 straight from the packed rows, with no padding and no copies."""
    d_k, d_v = q.shape[1] // heads, (kv.shape[1] - q.shape[1]) // heads
    longest = max(queries.longest, keys.longest)
    shape = [len(queries.starts) - 1, heads, d_k, d_v, *pattern.limits(longest), longest]
    return _Attention.apply(q, kv, queries.starts, keys.starts, shape)


class _Attention(torch.autograd.Function):
    """`shape` holds the fields of `Shape` in attention.c, and the starts are int32."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, kv: Tensor, q_starts: Tensor, kv_starts: Tensor, shape: list[int]
    ) -> Tensor:
        inputs = q.contiguous(), kv.contiguous(), q_starts, kv_starts, torch.tensor(shape)
        ctx.save_for_backward(*inputs)
        out = _blank(q, kv.shape[1] - q.shape[1], q_starts)
        _call("attention_forward", q.dtype, out, *inputs)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        q, kv, q_starts, kv_starts, _ = inputs = ctx.saved_tensors
        dq, dkv = _blank(q, q.shape[1], q_starts), _blank(kv, kv.shape[1], kv_starts)
        _call("attention_backward", q.dtype, dq, dkv, dout.contiguous(), *inputs)
        return dq, dkv, None, None, None


def _blank(rows: Tensor, width: int, starts: Tensor) -> Tensor:
    """Return an output with zeros in the filler rows, which the kernel does not write."""
    out = rows.new_empty(len(rows), width)
    out[int(starts[-1]) :] = 0
    return out


def attention_to_rows(q: Tensor, kv: Tensor, rows: Tensor, heads: int) -> Tensor:
    """Let query i attend to `kv[rows[i]]`, in float32 and without a gradient."""
    out = q.new_empty(len(q), kv.shape[1] - q.shape[1])
    sizes = heads, q.shape[1] // heads, out.shape[1] // heads
    _call("attention_to_rows", q.dtype, out, q, kv, rows, *rows.shape, *sizes)
    return out


class AddNorm(torch.autograd.Function):
    """LayerNorm(x + Dropout(y)) in one kernel. Everything but `y` is float32."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, y: Tensor, gain: Tensor, bias: Tensor, eps: float, p: float
    ) -> Tensor:
        x, y = x.contiguous(), y.contiguous()
        ctx.storage = y.dtype
        ctx.dropout = float(p), int(torch.randint(2**62, ())) if p else 0
        out, normal, inverse_sd = torch.empty_like(x), torch.empty_like(x), x.new_empty(len(x))
        tensors = out, normal, inverse_sd, x, y, gain, bias
        _call("add_norm_forward", y.dtype, *tensors, *x.shape, eps, *ctx.dropout)
        ctx.save_for_backward(normal, inverse_sd, gain)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        dout = dout.contiguous()
        rows, width = dout.shape
        dx, dy = torch.empty_like(dout), torch.empty_like(dout, dtype=ctx.storage)
        partial = dout.new_zeros(rows // 64 + 1, 2, width)
        tensors = dx, dy, partial, dout, *ctx.saved_tensors
        _call("add_norm_backward", ctx.storage, *tensors, rows, width, len(partial), *ctx.dropout)
        dgain, dbias = partial.sum(0)
        return dx, dy, dgain, dbias, None, None


def cross_entropy(
    logits: Tensor, labels: Tensor, ignored: int, smoothing: float
) -> tuple[Tensor, Tensor]:
    """Return each row's loss, and the gradient, which takes the place of `logits`."""
    losses = torch.empty(len(logits), dtype=torch.float32)
    _call("cross_entropy", logits.dtype, losses, logits, labels, *logits.shape, ignored, smoothing)
    return losses, logits


def top_logits(logits: Tensor, first: int, k: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return each row's log-sum-exp, and its k best logits and their ids from `first` on."""
    log_totals = torch.empty(len(logits), dtype=torch.float32)
    values = torch.empty(len(logits), k, dtype=torch.float32)
    ids = torch.empty(len(logits), k, dtype=torch.int64)
    _call("top_logits", logits.dtype, log_totals, values, ids, logits, *logits.shape, first, k)
    return log_totals, values, ids
