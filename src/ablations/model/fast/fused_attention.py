"""Equation 1 in torch's fused kernel, on padded sentences or on groups of queries.

Shapes are those of `MultiHeadAttention.attend` and of `groups`. `p` is the dropout probability.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from ablations.model.groups import Groups
from ablations.model.packing import (
    AttentionPattern,
    KeyRows,
    Layout,
    join_heads,
    split_heads,
    take,
)

SHORT = 128
"""Up to this length, holding the scores beats the fused kernel on a CPU, and a window is a mask."""

# These count gathered keys and values, by the type of device.
WORTH_SLICING = {"cpu": 2**23, "cuda": 2**27}
SLICE = {"cpu": 2**20, "cuda": 2**26}


def pays(q: Tensor, longest: int) -> bool:
    return q.is_cuda or longest > SHORT


def padded(
    q: Tensor,
    kv: Tensor,
    queries: Layout,
    keys: Layout | KeyRows,
    heads: int,
    pattern: AttentionPattern,
    p: float = 0.0,
) -> Tensor:
    Q, K, V = split_heads(queries.pad(q), keys.pad(kv), heads)
    return queries.unpad(join_heads(_fused(Q, K, V, pattern.mask(keys), p)))


def in_groups(q: Tensor, kv: Tensor, groups: Groups, heads: int, p: float = 0.0) -> Tensor:
    mask = groups.mask[:, None]
    if not p and groups.keys.numel() * kv.shape[1] > WORTH_SLICING.get(kv.device.type, torch.inf):
        out = _InSlices.apply(q, kv, groups.queries, groups.keys, mask, heads)
        return take(out.flatten(0, 1), groups.slot)
    return groups.scatter(_fused(*groups.gather(q, kv, heads), mask, p))


def _fused(Q: Tensor, K: Tensor, V: Tensor, mask: Tensor, p: float) -> Tensor:
    d_k, d_v = Q.shape[-1], V.shape[-1]
    if Q.is_cuda:
        Q, K, V = aligned(Q, K, V)
    elif d_k != d_v:  # the CPU's kernel wants heads of one size, and zeros change no product
        Q, K, V = (F.pad(x, (0, max(d_k, d_v) - x.shape[-1])) for x in (Q, K, V))
    return F.scaled_dot_product_attention(Q, K, V, mask, p, scale=d_k**-0.5)[..., :d_v]


def aligned(Q: Tensor, K: Tensor, V: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Pad each head, as CUDA's kernels want its size and place in memory to be multiples of 8.

    K and V are views of the same rows, so an odd size in one puts the other out of line too.
    """
    if Q.shape[-1] % 8 or V.shape[-1] % 8:
        Q, K, V = (
            torch.cat([x, x.new_zeros(*x.shape[:-1], -x.shape[-1] % 8)], dim=-1) for x in (Q, K, V)
        )
    return Q, K, V


class _InSlices(torch.autograd.Function):
    """Grouped attention on a long input, a slice of the groups at a time. It gives (G, c, h·d_v).

    Groups share keys, so gathered all at once the keys and values take three times the room. Those
    of a slice stay in the processor's cache, and are gathered again for the gradient. There is no
    dropout, which the backward pass would have to repeat.
    """

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, kv: Tensor, queries: Tensor, keys: Tensor, mask: Tensor, heads: int
    ) -> Tensor:
        ctx.save_for_backward(q, kv, queries, keys, mask)
        ctx.heads = heads
        out = q.new_empty(*queries.shape, kv.shape[1] - q.shape[1])
        for part, part_q, part_kv in _slices(q, kv, queries, keys):
            out[part] = _attend_in_slice(part_q, part_kv, mask[part], heads)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, kv, queries, keys, mask = ctx.saved_tensors
        dq, dkv = torch.zeros_like(q), torch.zeros_like(kv)
        for part, part_q, part_kv in _slices(q, kv, queries, keys):
            leaves = part_q.requires_grad_(), part_kv.requires_grad_()
            with torch.enable_grad():
                out = _attend_in_slice(*leaves, mask[part], ctx.heads)
            part_dq, part_dkv = torch.autograd.grad(out, leaves, d_out[part])
            dq.index_add_(0, queries[part].flatten(), part_dq.flatten(0, 1))
            dkv.index_add_(0, keys[part].flatten(), part_dkv.flatten(0, 1))
        return dq, dkv, None, None, None, None


def _slices(
    q: Tensor, kv: Tensor, queries: Tensor, keys: Tensor
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    size = max(1, SLICE[kv.device.type] // (keys.shape[1] * kv.shape[1]))
    for start in range(0, len(keys), size):
        part = slice(start, start + size)
        yield part, take(q, queries[part]), take(kv, keys[part])


def _attend_in_slice(q: Tensor, kv: Tensor, mask: Tensor, heads: int) -> Tensor:
    with torch.autocast(q.device.type, enabled=False):  # so that forward and backward use one type
        return join_heads(_fused(*split_heads(q, kv, heads), mask, 0.0))
