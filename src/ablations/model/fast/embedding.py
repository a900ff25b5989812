"""The scaled embeddings, their sinusoids and their dropout, as one step of autograd on a CPU."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from ablations.model.fast import kernels
from ablations.model.fast.modules import Dropout, Mask, is_stock, plain_model


def embed(model: Any, table: Any, ids: Tensor, position: Tensor, longest: int) -> Tensor | None:
    """Return what `Transformer.embed` makes of `table(ids)`, or None."""
    if not (is_stock(table, nn.Embedding) and is_stock(model.dropout, Dropout)):
        return None
    weight, positions = table.weight, model.config.positions
    if not (kernels.usable(weight) and weight.dtype == torch.float32) or positions == "learned":
        return None
    if table.padding_idx is not None or table.max_norm or table.scale_grad_by_freq or table.sparse:
        return None
    added = None
    if positions == "sinusoidal":
        length = 1 << (longest - 1).bit_length()
        added = _table(plain_model().sinusoids, length, weight.shape[1]).index_select(0, position)
    return _Embed.apply(weight, ids.long().contiguous(), added, model.dropout.active_p)


@cache
@torch.inference_mode(False)
def _table(sinusoids: Callable[..., Tensor], length: int, d_model: int) -> Tensor:
    return sinusoids(length, d_model, torch.device("cpu"))


class _Embed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor, added: Tensor | None, p: float) -> Tensor:
        ctx.shape, ctx.scale = weight.shape, math.sqrt(weight.shape[1])
        x = weight.index_select(0, ids).mul_(ctx.scale)
        if added is not None:
            x += added
        ctx.mask = Mask.draw(x, p) if p else (None, 0)
        ctx.save_for_backward(ids)
        if p:
            kernels.call("drop", x.dtype, x, x, None, *ctx.mask, x.numel())
        return x

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        dweight, (ids,) = dout.new_zeros(ctx.shape), ctx.saved_tensors
        tensors = dweight, dout.contiguous(), ids
        kernels.call("embed_backward", dout.dtype, *tensors, *dout.shape, ctx.scale, *ctx.mask)
        return dweight, None, None, None
