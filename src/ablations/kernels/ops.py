"""The C kernels as torch operations. Ask `build.usable` first."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ablations.kernels.build import call


class Attention(torch.autograd.Function):
    """attention.c. `shape` holds the fields of its `Shape`; starts are int32."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, kv: Tensor, q_starts: Tensor, kv_starts: Tensor, shape: list[int]
    ) -> Tensor:
        inputs = q.contiguous(), kv.contiguous(), q_starts, kv_starts, torch.tensor(shape)
        ctx.save_for_backward(*inputs)
        out = _blank(q, kv.shape[1] - q.shape[1], q_starts)
        call("attention_forward", q.dtype, out, *inputs)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        q, kv, q_starts, kv_starts, _ = inputs = ctx.saved_tensors
        dq, dkv = _blank(q, q.shape[1], q_starts), _blank(kv, kv.shape[1], kv_starts)
        call("attention_backward", q.dtype, dq, dkv, dout.contiguous(), *inputs)
        return dq, dkv, None, None, None


def _blank(rows: Tensor, width: int, starts: Tensor) -> Tensor:
    """An output with zeros in the filler rows, which the kernel does not write."""
    out = rows.new_empty(len(rows), width)
    out[int(starts[-1]) :] = 0
    return out


def attention_to_rows(q: Tensor, kv: Tensor, rows: Tensor, heads: int) -> Tensor:
    """lookup.c, in float32."""
    out = q.new_empty(len(q), kv.shape[1] - q.shape[1])
    sizes = heads, q.shape[1] // heads, out.shape[1] // heads
    call("attention_to_rows", q.dtype, out, q, kv, rows, *rows.shape, *sizes)
    return out


class AddNorm(torch.autograd.Function):
    """add_norm.c. Everything but `y` is float32."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, y: Tensor, gain: Tensor, bias: Tensor, eps: float, rate: float
    ) -> Tensor:
        x, y = x.contiguous(), y.contiguous()
        ctx.storage = y.dtype
        ctx.dropout = float(rate), int(torch.randint(2**62, ())) if rate else 0
        out, normal, inverse_sd = torch.empty_like(x), torch.empty_like(x), x.new_empty(len(x))
        tensors = out, normal, inverse_sd, x, y, gain, bias
        call("add_norm_forward", y.dtype, *tensors, *x.shape, eps, *ctx.dropout)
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
        call("add_norm_backward", ctx.storage, *tensors, rows, width, len(partial), *ctx.dropout)
        dgain, dbias = partial.sum(0)
        return dx, dy, dgain, dbias, None, None


def cross_entropy(
    logits: Tensor, labels: Tensor, ignored: int, smoothing: float
) -> tuple[Tensor, Tensor]:
    """Each row's loss, and the gradient, which takes the place of `logits`."""
    losses = torch.empty(len(logits), dtype=torch.float32)
    call("cross_entropy", logits.dtype, losses, logits, labels, *logits.shape, ignored, smoothing)
    return losses, logits


def top_logits(logits: Tensor, first: int, k: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's log-sum-exp, and the values and ids of its k best columns from `first` on."""
    log_totals = torch.empty(len(logits), dtype=torch.float32)
    values = torch.empty(len(logits), k, dtype=torch.float32)
    ids = torch.empty(len(logits), k, dtype=torch.int64)
    call("top_logits", logits.dtype, log_totals, values, ids, logits, *logits.shape, first, k)
    return log_totals, values, ids
