"""Scaled dot-product attention (equation 1) over packed sentences, in several equal forms.

Shapes: `q` is (T, h·d_k); `kv` is (T', h·d_k + h·d_v), keys first; the result is (T, h·d_v).
Masks are True where a query may look. `rate` is that of dropout on the weights.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ablations.kernels import build, ops
from ablations.model import dot_product
from ablations.model.dot_product import at_least_fp32, join_heads, split_heads
from ablations.model.groups import Blocks, attend_in_groups
from ablations.model.packing import Layout

SHORT = 128
"""Up to this length, holding the scores beats torch's fused kernel on a CPU; a window is a mask."""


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
    q: Tensor,
    kv: Tensor,
    queries: Layout,
    keys: Layout,
    heads: int,
    reach: Reach,
    rate: float = 0.0,
) -> Tensor:
    """Choose a form by device and shape."""
    longest = max(queries.longest, keys.longest)
    # A band's blocks hold half as many keys again as the band itself.
    if longest > max(SHORT, 1.5 * sum(reach.within(longest))):
        return attend_banded(q, kv, queries, heads, reach, rate)
    if q.is_cuda or longest > SHORT:
        return attend_fused(q, kv, queries, keys, heads, reach, rate)
    if build.usable(q) and not rate:
        return attend_in_c(q, kv, queries, keys, heads, reach)
    return attend_explicit(q, kv, queries, keys, heads, reach, rate)


def attend_explicit(
    q: Tensor,
    kv: Tensor,
    queries: Layout,
    keys: Layout,
    heads: int,
    reach: Reach,
    rate: float = 0.0,
) -> Tensor:
    """The equation as written, on the padded grid."""
    with torch.autocast(q.device.type, enabled=False):
        Q, K, V = _on_grid(at_least_fp32(q), at_least_fp32(kv), queries, keys, heads)
        out = dot_product.explicit(Q, K, V, _visible(keys, reach), rate)
        return queries.from_grid(join_heads(out)).to(q.dtype)


def attend_fused(
    q: Tensor,
    kv: Tensor,
    queries: Layout,
    keys: Layout,
    heads: int,
    reach: Reach,
    rate: float = 0.0,
) -> Tensor:
    """torch's fused kernel on the padded grid."""
    Q, K, V = _on_grid(q, kv, queries, keys, heads)
    out = dot_product.fused(Q, K, V, _visible(keys, reach), rate)
    return queries.from_grid(join_heads(out))


def attend_banded(
    q: Tensor,
    kv: Tensor,
    layout: Layout,
    heads: int,
    reach: Reach,
    rate: float = 0.0,
    *,
    fused: bool = True,
) -> Tensor:
    """Restricted self-attention (section 4) in O(r·n·d) time and memory."""
    before, after = reach.within(layout.longest)
    blocks = Blocks.of(layout, before, after)
    groups = blocks.groups(layout, blocks.within(before, after))
    return attend_in_groups(q, kv, groups, heads, rate, fused=fused)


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


def _on_grid(
    q: Tensor, kv: Tensor, queries: Layout, keys: Layout, heads: int
) -> tuple[Tensor, Tensor, Tensor]:
    return split_heads(queries.to_grid(q), keys.to_grid(kv), heads)


def _visible(keys: Layout, reach: Reach) -> Tensor:
    """A mask that broadcasts to (B, h, L, L')."""
    visible = keys.present()[:, None, None, :]
    if reach == Reach():
        return visible
    before, after = reach.within(keys.longest)
    positions = torch.arange(keys.longest, device=visible.device)
    ahead = positions - positions[:, None]
    # A padded query may have only padding in its window, and a row without keys would be NaN.
    return (visible & (ahead >= -before) & (ahead <= after)) | (ahead == 0)
