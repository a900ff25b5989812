"""Attention that skips work: a few queries at a time, against only the keys that they may need.

Shapes: T packed rows; G groups, each of c queries and m keys of one sentence. The cost is G·c·m,
and no n×n matrix exists. `q`, `kv` and the result are as in `attend`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ablations.model import dot_product, slices
from ablations.model.dot_product import at_least_fp32, join_heads, split_heads
from ablations.model.packing import Layout, take, take_shared
from ablations.model.residual import dropout

HIDDEN = -1e30
"""A score whose weight is zero; finite, so that a query with no key in one part makes no NaN."""


class Groups(NamedTuple):
    queries: Tensor
    """(G, c) rows."""
    keys: Tensor
    """(G, m) rows."""
    visible: Tensor
    """(G, c, m): True where a query may look."""
    slot: Tensor
    """(T,) where each row stands among the G·c queries."""

    @staticmethod
    def at(
        layout: Layout, sentence: Tensor, i: Tensor, j: Tensor, visible: Tensor, slot: Tensor
    ) -> "Groups":
        """From positions `i` and `j` in each group's `sentence`. Keys outside it are hidden."""
        start, n = layout.starts[sentence, None], layout.lengths[sentence, None]
        inside = (j >= 0) & (j < n)
        queries, keys = (start + x.clamp(min=0).minimum(n - 1) for x in (i, j))
        return Groups(queries, keys, visible & inside[:, None], slot)

    def gather(self, q: Tensor, kv: Tensor, heads: int) -> tuple[Tensor, Tensor, Tensor]:
        return split_heads(take_shared(q, self.queries), take_shared(kv, self.keys), heads)

    def to_rows(self, out: Tensor) -> Tensor:
        """(G, h, c, width) to (T, h·width)."""
        return join_heads(out).flatten(0, 1).index_select(0, self.slot)


class Blocks(NamedTuple):
    """Each sentence cut into runs of c positions, with the keys from just before to just after."""

    sentence: Tensor
    """(G,)."""
    i: Tensor
    """(G, c) the queries' positions. A last block is filled up with the last position."""
    j: Tensor
    """(G, m) the keys' positions, which may lie outside the sentence."""
    slot: Tensor

    @staticmethod
    def of(layout: Layout, before: int, after: int, size: int | None = None) -> "Blocks":
        device = layout.starts.device
        if size is None:  # half the band: a third of the scores is wasted, but products are fast
            step = 64 if device.type == "cuda" else 8
            size = step * max(1, -(-(before + after) // (2 * step)))
        sentence, number, first = numbered(-(-layout.lengths // size))
        start = number[:, None] * size
        i = (start + torch.arange(size, device=device)).minimum(layout.lengths[sentence, None] - 1)
        j = start + torch.arange(-before, size + after, device=device)
        return Blocks(sentence, i, j, first[layout.sentence] * size + layout.position)

    def within(self, before: int | Tensor, after: int | Tensor) -> Tensor:
        """(G, c, m): whether key j lies from i − before to i + after."""
        i, j = self.i[:, :, None], self.j[:, None]
        return (j >= i - before) & (j <= i + after)

    def groups(self, layout: Layout, visible: Tensor) -> Groups:
        return Groups.at(layout, self.sentence, self.i, self.j, visible, self.slot)


def numbered(counts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For `counts[b]` groups in sentence b: each one's sentence and number, and each b's first."""
    sentence, first = torch.repeat_interleave(counts), counts.cumsum(0) - counts
    return sentence, torch.arange(len(sentence), device=counts.device) - first[sentence], first


def attend_in_groups(
    q: Tensor, kv: Tensor, groups: Groups, heads: int, rate: float, *, fused: bool
) -> Tensor:
    """Where each query finds all of its keys, and at least one, in its group."""
    visible = groups.visible[:, None]
    if fused and not rate and slices.worthwhile(kv, groups.keys):
        out = slices.SlicedAttention.apply(q, kv, groups.queries, groups.keys, visible, heads)
        return take(out.flatten(0, 1), groups.slot)
    if fused:
        return groups.to_rows(dot_product.fused(*groups.gather(q, kv, heads), visible, rate))
    with torch.autocast(q.device.type, enabled=False):
        Q, K, V = groups.gather(at_least_fp32(q), at_least_fp32(kv), heads)
        return groups.to_rows(dot_product.explicit(Q, K, V, visible, rate)).to(q.dtype)


class Part(NamedTuple):
    """A softmax over some of each query's keys, not yet divided by its sum."""

    top: Tensor
    """(T, h) the highest score."""
    total: Tensor
    """(T, h) the sum of exp(score − top)."""
    values: Tensor
    """(T, h·d_v) the values, weighted by exp(score − top)."""

    @staticmethod
    def of(q: Tensor, kv: Tensor, groups: Groups, heads: int, rate: float) -> "Part":
        with torch.autocast(q.device.type, enabled=False):
            scaled = at_least_fp32(q) * (q.shape[1] // heads) ** -0.5
            Q, K, V = groups.gather(scaled, at_least_fp32(kv), heads)
            scores = Q @ K.mT + torch.where(groups.visible, 0.0, HIDDEN)[:, None]
            top = scores.detach().amax(-1, keepdim=True)
            weights = (scores - top).exp()
            sums = top, weights.sum(-1, keepdim=True), dropout(weights, rate) @ V
        return Part(*map(groups.to_rows, sums))


def merge(parts: Sequence[Part]) -> Tensor:
    """One softmax over the keys of all the parts, which must not share any."""
    tops = torch.stack([part.top for part in parts])
    scales = (tops - tops.amax(0)).exp()
    shares = scales / (scales * torch.stack([part.total for part in parts])).sum(0)
    first, *others = (
        part.values.unflatten(1, (share.shape[1], -1)) * share[..., None]
        for part, share in zip(parts, shares, strict=True)
    )
    return sum(others, first).flatten(1)
