"""Equation 1 on a batch of equal blocks, as written and in torch's fused kernel.

Shapes: Q is (B, h, L, d_k), K (B, h, L', d_k) and V (B, h, L', d_v). `visible` broadcasts to
(B, h, L, L'), is True where a query may look, and leaves no query without a key. `rate` is that of
dropout on the weights.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from ablations.model.residual import dropout


def explicit(Q: Tensor, K: Tensor, V: Tensor, visible: Tensor, rate: float) -> Tensor:
    hidden = torch.where(visible, 0.0, -torch.inf)
    scores = (Q * Q.shape[-1] ** -0.5) @ K.mT + hidden
    return dropout(scores.softmax(-1), rate) @ V


def fused(Q: Tensor, K: Tensor, V: Tensor, visible: Tensor, rate: float) -> Tensor:
    d_k, d_v = Q.shape[-1], V.shape[-1]
    if Q.is_cuda:
        Q, K, V = aligned(Q, K, V)
    else:  # the CPU's kernel wants heads of one size. Zeros change no product
        Q, K, V = (_widened(x, max(d_k, d_v)) for x in (Q, K, V))
    return F.scaled_dot_product_attention(Q, K, V, visible, rate, scale=d_k**-0.5)[..., :d_v]


def aligned(Q: Tensor, K: Tensor, V: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """CUDA's kernels want each head's size, and its place in memory, to be multiples of 8.

    K and V are views of the same rows, so an odd size in one puts the other out of line too.
    """
    if Q.shape[-1] % 8 or V.shape[-1] % 8:
        Q, K, V = (
            torch.cat([x, x.new_zeros(*x.shape[:-1], -x.shape[-1] % 8)], dim=-1) for x in (Q, K, V)
        )
    return Q, K, V


def split_heads(q: Tensor, kv: Tensor, heads: int) -> tuple[Tensor, Tensor, Tensor]:
    """Q, K and V, from (B, L, h·d_k) and (B, L', h·d_k + h·d_v)."""
    k, v = kv.split([q.shape[-1], kv.shape[-1] - q.shape[-1]], dim=-1)
    Q, K, V = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in (q, k, v))
    return Q, K, V


def join_heads(out: Tensor) -> Tensor:
    """(B, h, L, d_v) to (B, L, h·d_v)."""
    return out.transpose(1, 2).flatten(2)


def at_least_fp32(x: Tensor) -> Tensor:
    """For use with autocast off: small bf16 products are slow on a CPU."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _widened(x: Tensor, width: int) -> Tensor:
    return x if x.shape[-1] == width else F.pad(x, (0, width - x.shape[-1]))
