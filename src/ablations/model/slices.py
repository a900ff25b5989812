"""Grouped attention on a long input, a slice of the groups at a time.

Groups share keys, so gathered all at once the keys and values take three times the room. A slice's
stay in the cache, and are gathered again for the gradient. Shapes are as in `groups`.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ablations.model import dot_product
from ablations.model.dot_product import join_heads, split_heads
from ablations.model.packing import take

# In gathered numbers, on a CPU and on a GPU.
WORTH_SLICING = {False: 2**23, True: 2**27}
SLICE = {False: 2**20, True: 2**26}


def worthwhile(kv: Tensor, keys: Tensor) -> bool:
    return keys.numel() * kv.shape[1] > WORTH_SLICING[kv.is_cuda]


class SlicedAttention(torch.autograd.Function):
    """Gives (G, c, h·d_v). It has no dropout, which the second pass would have to repeat."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, kv: Tensor, queries: Tensor, keys: Tensor, visible: Tensor, heads: int
    ) -> Tensor:
        ctx.save_for_backward(q, kv, queries, keys, visible)
        ctx.heads = heads
        out = q.new_empty(*queries.shape, kv.shape[1] - q.shape[1])
        for part, own_q, own_kv in _slices(q, kv, queries, keys):
            out[part] = _attend(own_q, own_kv, visible[part], heads)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, kv, queries, keys, visible = ctx.saved_tensors
        dq, dkv = torch.zeros_like(q), torch.zeros_like(kv)
        for part, own_q, own_kv in _slices(q, kv, queries, keys):
            leaves = own_q.requires_grad_(), own_kv.requires_grad_()
            with torch.enable_grad():
                out = _attend(*leaves, visible[part], ctx.heads)
            own_dq, own_dkv = torch.autograd.grad(out, leaves, d_out[part])
            dq.index_add_(0, queries[part].flatten(), own_dq.flatten(0, 1))
            dkv.index_add_(0, keys[part].flatten(), own_dkv.flatten(0, 1))
        return dq, dkv, None, None, None, None


def _slices(
    q: Tensor, kv: Tensor, queries: Tensor, keys: Tensor
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    size = max(1, SLICE[kv.is_cuda] // (keys.shape[1] * kv.shape[1]))
    for start in range(0, len(keys), size):
        part = slice(start, start + size)
        yield part, take(q, queries[part]), take(kv, keys[part])


def _attend(q: Tensor, kv: Tensor, visible: Tensor, heads: int) -> Tensor:
    with torch.autocast(q.device.type, enabled=False):  # so that both passes use one type
        return join_heads(dot_product.fused(*split_heads(q, kv, heads), visible, 0.0))
