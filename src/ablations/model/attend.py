"""Scaled dot-product attention (equation 1) over packed sentences, in several equal forms.

Shapes: `q` is (T, h·d_k); `kv` is (T', h·d_k + h·d_v), keys first; the result is (T, h·d_v).
Masks are True where a query may look.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ablations.kernels import build, ops
from ablations.model.packing import Layout

SHORT = 128
"""Up to this length, holding the scores beats torch's fused kernel on a CPU."""


class Reach(NamedTuple):
    """Position i sees the positions from i − before to i + after. None is no limit."""

    before: int | None = None
    after: int | None = None

    @staticmethod
    def of(window: int | None, *, causal: bool) -> "Reach":
        before, after = (window // 2, (window - 1) // 2) if window else (None, None)
        return Reach(before, 0 if causal else after)

    def within(self, length: int) -> tuple[int, int]:
        before, after = (length if side is None else min(side, length) for side in self)
        return before, after


def attend(
    q: Tensor, kv: Tensor, queries: Layout, keys: Layout, heads: int, reach: Reach
) -> Tensor:
    """Choose a form by device and shape."""
    if q.is_cuda or max(queries.longest, keys.longest) > SHORT:
        form = attend_fused
    else:
        form = attend_in_c if build.usable(q) else attend_explicit
    return form(q, kv, queries, keys, heads, reach)


def attend_explicit(
    q: Tensor, kv: Tensor, queries: Layout, keys: Layout, heads: int, reach: Reach
) -> Tensor:
    """The equation as written, in at least fp32: small bf16 products are slow on a CPU."""
    exact = torch.promote_types(q.dtype, torch.float32)
    with torch.autocast(q.device.type, enabled=False):
        Q, K, V = _split_heads(q.to(exact), kv.to(exact), queries, keys, heads)
        hidden = torch.where(_visible(queries, keys, reach), 0.0, -torch.inf)
        scores = (Q * Q.shape[-1] ** -0.5) @ K.mT + hidden
        return _join_heads(scores.softmax(-1) @ V, queries).to(q.dtype)


def attend_fused(
    q: Tensor, kv: Tensor, queries: Layout, keys: Layout, heads: int, reach: Reach
) -> Tensor:
    """torch's fused kernel on the padded grid."""
    Q, K, V = _split_heads(q, kv, queries, keys, heads)
    d_k, d_v, visible = Q.shape[-1], V.shape[-1], _visible(queries, keys, reach)
    # The kernels want heads in multiples of 8, and on a CPU equal ones. Zeros change no product.
    wide_k, wide_v = (d + -d % 8 if q.is_cuda else max(d_k, d_v) for d in (d_k, d_v))
    Q, K, V = _widened(Q, wide_k), _widened(K, wide_k), _widened(V, wide_v)
    out = F.scaled_dot_product_attention(Q, K, V, visible, scale=d_k**-0.5)
    return _join_heads(out[..., :d_v], queries)


def attend_in_c(
    q: Tensor, kv: Tensor, queries: Layout, keys: Layout, heads: int, reach: Reach
) -> Tensor:
    """Straight from the packed rows, with no padding and no copies."""
    d_k, d_v = q.shape[1] // heads, (kv.shape[1] - q.shape[1]) // heads
    longest = max(queries.longest, keys.longest)
    shape = [len(queries.starts) - 1, heads, d_k, d_v, *reach.within(longest), longest]
    return ops.Attention.apply(q, kv, queries.starts, keys.starts, shape)


def attend_to_rows(q: Tensor, kv: Tensor, rows: Tensor, heads: int) -> Tensor:
    """For decoding: query i attends to `kv[rows[i]]`. No gradient flows through the C form."""
    if q.dtype == torch.float32 and build.usable(q):
        return ops.attention_to_rows(q, kv, rows, heads)
    queries, keys = (Layout.of([length] * len(q)).to(q.device) for length in (1, rows.shape[1]))
    return attend(q, kv.index_select(0, rows.flatten()), queries, keys, heads, Reach())


def _split_heads(
    q: Tensor, kv: Tensor, queries: Layout, keys: Layout, heads: int
) -> tuple[Tensor, ...]:
    """Q, K and V as (B, h, L, d)."""
    k, v = keys.to_grid(kv).split([q.shape[1], kv.shape[1] - q.shape[1]], dim=-1)
    return tuple(x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in (queries.to_grid(q), k, v))


def _widened(x: Tensor, width: int) -> Tensor:
    return x if x.shape[-1] == width else F.pad(x, (0, width - x.shape[-1]))


def _join_heads(out: Tensor, queries: Layout) -> Tensor:
    return queries.from_grid(out.transpose(1, 2).flatten(2))


def _visible(queries: Layout, keys: Layout, reach: Reach) -> Tensor:
    """A mask that broadcasts to (B, h, L, L')."""
    visible = keys.present()[:, None, None, :]
    if reach == Reach():
        return visible
    before, after = reach.within(keys.longest)
    positions = torch.arange(keys.longest, device=visible.device)
    ahead = positions - positions[:, None]
    # A padded query may have only padding in its window, and a row without keys would be NaN.
    return (visible & (ahead >= -before) & (ahead <= after)) | (ahead == 0)
