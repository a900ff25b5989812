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
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from ablations.model.packing import AttentionPattern, Layout
from ablations.store.files import cache_folder, is_intact, write_checksum

_SOURCES = Path(__file__).parent
_STORAGE = {torch.float32: "-DFP32", torch.bfloat16: "-DBF16"}
_FLAGS = ["-O3", "-shared", "-fPIC", "-fno-math-errno", "-fno-trapping-math", "-ffp-contract=fast"]
_FLAGS += ["-fno-semantic-interposition"]  # a kernel calls ours, not another library's of that name
# Best first. Apple's compiler has no OpenMP threads, and not every compiler knows "native".
_TUNINGS = [["-march=native", "-fopenmp"], ["-march=native", "-fopenmp-simd"], ["-fopenmp-simd"]]

NARROW = 256
"""The widest model whose matrix products run in C."""

log = logging.getLogger(__name__)


def usable(x: Tensor) -> bool:
    """Return whether the kernels can take `x`. `ABLATIONS_KERNELS=0` stops them."""
    return (
        x.device.type == "cpu"
        and x.dtype in _STORAGE
        and os.environ.get("ABLATIONS_KERNELS") != "0"
        and _library(x.dtype) is not None
    )


def multiplies(x: Tensor, weight: Tensor | None = None) -> bool:
    """Return whether the products of `linear.c` suit x, which is (tokens, d_model), and x Wᵀ.

    Wider models gain nothing over a BLAS library. The tiles are sized for the registers of x86.
    """
    return (
        usable(x)
        and x.dtype == torch.float32
        and x.ndim == 2
        and x.shape[1] <= NARROW
        and (weight is None or (weight.dtype == x.dtype and weight.shape[1:] == x.shape[1:]))
        and not torch.is_autocast_enabled("cpu")
        and not torch.compiler.is_compiling()
        and not is_in_torch_dispatch_mode()  # which may be counting the products
        and _has_wide_vectors()
    )


@cache
def _has_wide_vectors() -> bool:
    return torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def call(name: str, storage: torch.dtype, *arguments: object) -> None:
    """Call a kernel: tensors go as pointers, ints as int64, and floats as doubles."""
    if getattr(_library(storage), name)(*map(_to_c, arguments)):
        raise MemoryError(f"the C kernel {name} is out of memory")


def _to_c(argument: object) -> object:
    if isinstance(argument, int):
        return ctypes.c_int64(argument)
    if isinstance(argument, Tensor):
        assert argument.is_contiguous()
        return ctypes.c_void_p(argument.data_ptr())
    return ctypes.c_double(argument) if isinstance(argument, float) else argument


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
    if not is_intact(library):  # loading one that is cut off would kill the process
        library.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
            built = Path(scratch, library.name)
            # As one unit they are built in half the time, since the headers are read once.
            sources = [word for path in sorted(_SOURCES.glob("*.c")) for word in ("-include", path)]
            arguments = [*command, *sources, "-x", "c", os.devnull, "-lm", "-o", built]
            subprocess.run(arguments, capture_output=True, check=True)
            write_checksum(built)
            built.replace(library)
            Path(f"{built}.crc32").replace(f"{library}.crc32")
    return library


def attention(
    q: Tensor, kv: Tensor, queries: Layout, keys: Layout, heads: int, pattern: AttentionPattern
) -> Tensor:
    """Compute equation 1 straight from the packed rows, with no padding and no copies."""
    d_k, d_v = q.shape[1] // heads, (kv.shape[1] - q.shape[1]) // heads
    longest = max(queries.longest, keys.longest)
    sizes = len(q), len(kv), len(queries.starts) - 1, heads, d_k, d_v
    shape = [*sizes, *pattern.limits(longest), longest]
    return _Attention.apply(q, kv, queries.starts, keys.starts, shape)


class _Attention(torch.autograd.Function):
    """`shape` holds the fields of `Shape` in kernels.h, and the starts are int32."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, kv: Tensor, q_starts: Tensor, kv_starts: Tensor, shape: list[int]
    ) -> Tensor:
        inputs = q.contiguous(), kv.contiguous(), q_starts, kv_starts, torch.tensor(shape)
        ctx.save_for_backward(*inputs)
        out = q.new_empty(len(q), kv.shape[1] - q.shape[1])
        call("attention_forward", q.dtype, out, *inputs)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        q, kv, *_ = inputs = ctx.saved_tensors
        dq, dkv = torch.empty_like(q), torch.empty_like(kv)
        call("attention_backward", q.dtype, dq, dkv, dout.contiguous(), *inputs)
        return dq, dkv, None, None, None


def attention_to_rows(q: Tensor, kv: Tensor, rows: Tensor, heads: int) -> Tensor:
    """Let query i attend to `kv[rows[i]]`, in float32 and without a gradient."""
    out = q.new_empty(len(q), kv.shape[1] - q.shape[1])
    sizes = len(q), len(kv), len(q), heads, q.shape[1] // heads, out.shape[1] // heads
    shape = torch.tensor([*sizes, 0, 0, rows.shape[1]])
    call("attention_to_rows", q.dtype, out, q, kv, rows, None, None, 0, shape)
    return out


def draw_seed() -> int:
    """Draw what decides the mask of one `AddNorm`."""
    return int(torch.randint(2**62, ()))


class AddNorm(torch.autograd.Function):
    """Norm(x + Dropout(y)) in one kernel. Everything but `y` is float32.

    It is LayerNorm if `centred`, and otherwise RMSNorm. `y` and `bias` may be None.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        y: Tensor | None,
        gain: Tensor,
        bias: Tensor | None,
        eps: float,
        p: float,
        centred: bool,
    ) -> Tensor:
        x, y = x.contiguous(), None if y is None else y.contiguous()
        ctx.storage = x.dtype if y is None else y.dtype
        ctx.options = int(centred), float(p), draw_seed() if p else 0
        out, normal, inverse_sd = torch.empty_like(x), torch.empty_like(x), x.new_empty(len(x))
        tensors = out, normal, inverse_sd, x, y, gain, bias
        call("add_norm_forward", ctx.storage, *tensors, *x.shape, eps, *ctx.options)
        ctx.save_for_backward(normal, inverse_sd, gain)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        dout, (_, needs_dy, _, needs_dbias, *_) = dout.contiguous(), ctx.needs_input_grad
        normal, inverse_sd, gain = ctx.saved_tensors
        dx = torch.empty_like(dout)
        dy = torch.empty_like(dout, dtype=ctx.storage) if needs_dy else None
        dgain, dbias = torch.empty_like(gain), torch.empty_like(gain) if needs_dbias else None
        tensors = dx, dy, dgain, dbias, dout, normal, inverse_sd, gain
        call("add_norm_backward", ctx.storage, *tensors, *dout.shape, *ctx.options)
        return dx, dy, dgain, dbias, None, None, None


def rotate(q: Tensor, kv: Tensor, position: Tensor, heads: int) -> tuple[Tensor, Tensor]:
    """Apply rotary positions to q, and to the keys in kv."""
    table = rotations(int(position.max()) + 1, heads, q.shape[1] // heads)
    return _Rotate.apply(q, kv, position, *table)


def rotations(positions: int, heads: int, d_k: int) -> tuple[Tensor, int]:
    """Return `_rotations` for at least so many positions."""
    return _rotations(1 << (positions - 1).bit_length(), heads, d_k)


@cache
@torch.inference_mode(False)
def _rotations(length: int, heads: int, d_k: int) -> tuple[Tensor, int]:
    """Return (length, 3, h·d_k), and how far apart a pair's two numbers are.

    A column of the result is a sum over itself and the columns that far before and after it. The
    table has the three weights.
    """
    pairs = d_k // 2
    angles = torch.arange(length)[:, None] * 10000 ** (-torch.arange(pairs) / pairs)
    table = torch.zeros(length, 3, d_k)
    table[:, 0] = torch.cat([angles.cos(), angles.cos(), torch.ones(length, d_k % 2)], dim=1)
    table[:, 1, pairs : 2 * pairs], table[:, 2, :pairs] = angles.sin(), -angles.sin()
    return table.repeat(1, 1, heads), pairs


class _Rotate(torch.autograd.Function):
    """The gradient of a rotation is the rotation back."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, kv: Tensor, position: Tensor, table: Tensor, pairs: int
    ) -> tuple[Tensor, ...]:
        ctx.rotation = position.contiguous(), table, table.shape[2], pairs
        return tuple(_Rotate.turn(ctx, x, 1.0) for x in (q, kv))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dq: Tensor, dkv: Tensor) -> tuple[Tensor | None, ...]:
        return *(_Rotate.turn(ctx, x, -1.0) for x in (dq, dkv)), None, None, None

    @staticmethod
    def turn(ctx: Any, x: Tensor, direction: float) -> Tensor:
        out = x.new_empty(x.shape)
        call("rotate", x.dtype, out, x.contiguous(), *x.shape, *ctx.rotation, direction)
        return out


def cross_entropy(
    logits: Tensor, labels: Tensor, ignored: int, smoothing: float
) -> tuple[Tensor, Tensor]:
    """Return each row's loss, and the gradient, which takes the place of `logits`."""
    losses = torch.empty(len(logits), dtype=torch.float32)
    call("cross_entropy", logits.dtype, losses, logits, labels, *logits.shape, ignored, smoothing)
    return losses, logits


def projected_loss(
    x: Tensor, weight: Tensor, labels: Tensor, chunk: int, ignored: int, smoothing: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the summed loss of the logits x Wᵀ, and the gradients of x and W."""
    x, weight, labels = x.contiguous(), weight.contiguous(), labels.contiguous()
    losses, dx, dweight = x.new_empty(len(x)), torch.empty_like(x), torch.empty_like(weight)
    tensors = losses, dx, dweight, x, weight, labels
    call("projected_loss", x.dtype, *tensors, len(x), *weight.shape, chunk, ignored, smoothing)
    return losses.sum(), dx, dweight


def top_logits(logits: Tensor, first: int, k: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return each row's log-sum-exp, and its k best logits and their ids from `first` on."""
    log_totals = torch.empty(len(logits), dtype=torch.float32)
    values = torch.empty(len(logits), k, dtype=torch.float32)
    ids = torch.empty(len(logits), k, dtype=torch.int64)
    call("top_logits", logits.dtype, log_totals, values, ids, logits, *logits.shape, first, k)
    return log_totals, values, ids


def projected_top(x: Tensor, weight: Tensor, first: int, k: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return `top_logits` of x Wᵀ."""
    top = x.new_empty(len(x)), x.new_empty(len(x), k), torch.empty(len(x), k, dtype=torch.int64)
    inputs = x.contiguous(), weight.contiguous(), len(x), *weight.shape, first, k
    call("projected_top", x.dtype, *top, *inputs)
    return top
