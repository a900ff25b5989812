"""Self-attention that costs less than O(n²·d): Linformer, Longformer, sparse and Reformer.

Shapes: T rows and h heads; G groups of c queries, as in `groups`; R rounds of hashing.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ablations.config.schema import ModelConfig
from ablations.config.tokens import MAX_PIECES
from ablations.model import fast
from ablations.model.groups import Blocks, Groups, number_groups
from ablations.model.numerics import at_least_fp32
from ablations.model.packing import AttentionPattern, Layout
from ablations.model.transformer import SelfAttention, rotate, scaled_dot_product_attention

_MASKED = -1e30
"""This score has no weight. It is finite, so that a query with no key in a group makes no NaN."""
_HASH_BITS = 24


class Linformer(SelfAttention):
    """Attention to a few learned mixtures of the keys and values, in O(rank·n·d).

    One (positions, rank) matrix serves all heads, and keys as well as values.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        # It is drawn small and scaled up like the embeddings, so that it learns as fast as they do.
        self.scale = config.d_model**0.5
        self.mixtures = nn.Parameter(torch.randn(MAX_PIECES, config.rank) / self.scale)

    def mix(self, q: Tensor, kv: Tensor, layout: Layout) -> Tensor:
        # Positions beyond the table go round it again; 1/√n keeps the sums of one size.
        rows = torch.arange(layout.longest, device=q.device) % MAX_PIECES
        weights = layout.token_mask() * self.scale / layout.lengths[:, None].sqrt()
        mixed = (self.mixtures.index_select(0, rows) * weights[..., None]).mT @ layout.pad(kv)
        keys = Layout.of([mixed.shape[1]] * len(mixed)).to(q.device)
        return self.attend(q, mixed.flatten(0, 1), layout, keys)


class Banded(SelfAttention):
    """A window in O(r·n·d), computed only along its band, as `fast` does for long sentences."""

    def mix(self, q: Tensor, kv: Tensor, layout: Layout) -> Tensor:
        return self.attend_in_groups(q, kv, Groups.band(layout, self.pattern), layout.longest)

    def attend_in_groups(self, q: Tensor, kv: Tensor, groups: Groups, longest: int) -> Tensor:
        """Attend where each query finds all of its keys, and at least one, in its group."""
        if self.fast:
            out = fast.grouped_attention(q, kv, groups, longest, self.heads, self.dropout)
            if out is not None:
                return out
        with torch.autocast(q.device.type, enabled=False):
            Q, K, V = groups.gather(at_least_fp32(q), at_least_fp32(kv), self.heads)
            heads = scaled_dot_product_attention(Q, K, V, groups.mask[:, None], self.dropout)
        return groups.scatter(heads).to(q.dtype)


class Longformer(Banded):
    """A sliding window, plus a few global positions that see all and are seen by all.

    The global positions are a sentence's first ones, and use the same projections.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config, AttentionPattern.of(config.span, causal=False))
        self.global_tokens = config.global_tokens

    def mix(self, q: Tensor, kv: Tensor, layout: Layout) -> Tensor:
        count = min(self.global_tokens, layout.longest)
        near = self.attend_in_groups(q, kv, self._local(layout, count), layout.longest)
        everywhere = self.attend_in_groups(q, kv, self._global(layout, count), layout.longest)
        return torch.where(layout.position[:, None] < count, everywhere, near)

    def _local(self, layout: Layout, count: int) -> Groups:
        """Group every position with the global ones, and with the others in its window."""
        before, after = self.pattern.limits(layout.longest)
        blocks = Blocks.of(layout, before, after)
        in_window = blocks.within(before, after) & (blocks.j[:, None] >= count)
        first = torch.arange(count, device=in_window.device).expand(len(blocks.j), -1)
        mask = torch.cat([in_window.new_ones(*blocks.i.shape, count), in_window], dim=-1)
        return blocks._replace(j=torch.cat([first, blocks.j], dim=1)).groups(layout, mask)

    def _global(self, layout: Layout, count: int) -> Groups:
        """Group each sentence's global positions with all of its positions."""
        device = layout.starts.device
        sentence = torch.arange(len(layout.starts) - 1, device=device)
        j = torch.arange(layout.longest, device=device)[None]
        mask = torch.ones(1, count, layout.longest, dtype=torch.bool, device=device)
        slot = layout.sentence * count + layout.position.clamp(max=count - 1)
        return Groups.at(layout, sentence, j[:, :count], j, mask, slot)


class PartialSoftmax(NamedTuple):
    """Equation 1 over some of each query's keys, before the softmax is divided by its sum."""

    top: Tensor
    """(T, h): the highest score."""
    total: Tensor
    """(T, h): the sum of exp(score − top)."""
    values: Tensor
    """(T, h·d_v): the values, weighted by exp(score − top)."""

    @staticmethod
    def of(
        q: Tensor, kv: Tensor, groups: Groups, heads: int, dropout: nn.Module
    ) -> "PartialSoftmax":
        with torch.autocast(q.device.type, enabled=False):
            scaled = at_least_fp32(q) * (q.shape[1] // heads) ** -0.5
            Q, K, V = groups.gather(scaled, at_least_fp32(kv), heads)
            scores = Q @ K.mT + torch.where(groups.mask, 0.0, _MASKED)[:, None]
            top = scores.detach().amax(-1, keepdim=True)
            weights = (scores - top).exp()
            sums = top, weights.sum(-1, keepdim=True), dropout(weights) @ V
        return PartialSoftmax(*map(groups.scatter, sums))


def merge_softmaxes(parts: Sequence[PartialSoftmax]) -> Tensor:
    """Return attention with one softmax over the keys of all the parts, which share none."""
    tops = torch.stack([part.top for part in parts])
    scales = (tops - tops.amax(0)).exp()
    weights = scales / (scales * torch.stack([part.total for part in parts])).sum(0)
    first, *others = (
        part.values.unflatten(1, (weight.shape[1], -1)) * weight[..., None]
        for part, weight in zip(parts, weights, strict=True)
    )
    return sum(others, first).flatten(1)


class Sparse(SelfAttention):
    """One softmax over the positions nearer than a stride l, and over every l-th one.

    Unless it is set, l is ⌈√n⌉, which costs O(n·√n·d).
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.stride = config.stride

    def mix(self, q: Tensor, kv: Tensor, layout: Layout) -> Tensor:
        n, longest = layout.lengths, layout.longest
        strides = n.clamp(max=self.stride) if self.stride else n.double().sqrt().ceil().long()
        widest = min(self.stride, longest) if self.stride else math.ceil(longest**0.5)
        most_taps = -(-longest // self.stride) if self.stride else widest
        patterns = self._local(layout, strides, widest), self._strided(layout, strides, most_taps)
        parts = [PartialSoftmax.of(q, kv, groups, self.heads, self.dropout) for groups in patterns]
        return merge_softmaxes(parts).to(q.dtype)

    def _local(self, layout: Layout, strides: Tensor, widest: int) -> Groups:
        blocks = Blocks.of(layout, widest - 1, widest - 1)
        distance = strides[blocks.sentence, None, None] - 1
        return blocks.groups(layout, blocks.within(distance, distance))

    def _strided(self, layout: Layout, strides: Tensor, size: int) -> Groups:
        """Group positions by their remainder modulo l. A position's own key is a local one."""
        sentence, remainder, first = number_groups(strides)
        steps = torch.arange(size, device=strides.device)
        members = remainder[:, None] + steps * strides[sentence, None]
        stride, position = strides[layout.sentence], layout.position
        slot = (first[layout.sentence] + position % stride) * size + position // stride
        return Groups.at(layout, sentence, members, members, steps != steps[:, None], slot)


class Reformer(SelfAttention):
    """LSH attention: a position attends to those that hash to the same bucket.

    Positions are sorted by bucket and cut into chunks, and each sees its chunk and the one before.
    One softmax spans the keys that any round finds. A position sees itself only if it finds none.
    """

    planes: Tensor
    """(h, R, bits, d_k): the planes for evaluation. Training draws new ones for every batch."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config, values_only=True)
        self.chunk = config.chunk
        shape = config.heads, config.hashes, _HASH_BITS, config.head_sizes[0]
        self.register_buffer("planes", torch.randn(shape))

    def project(self, x: Tensor, position: Tensor) -> tuple[Tensor, Tensor]:
        """A key is its query at a fixed length, so that the two fall in one bucket."""
        q = rotate(self.query(x), position, self.heads) if self.rotary else self.query(x)
        by_head = at_least_fp32(q).unflatten(1, (self.heads, -1))
        k = by_head * (by_head.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
        return q, torch.cat([k.flatten(1).to(q.dtype), self.value(x)], dim=1)

    def mix(self, q: Tensor, kv: Tensor, layout: Layout) -> Tensor:
        rounds = self._rounds(self._buckets(q, layout), layout)
        # Each head sorts in its own way, so each gets rows of its own: row t·h + head.
        k, v = kv.tensor_split([q.shape[1]], dim=1)
        head_q, k, v = (x.unflatten(1, (self.heads, -1)) for x in (q, k, v))
        head_q, head_kv = head_q.flatten(0, 1), torch.cat([k, v], dim=-1).flatten(0, 1)
        parts = [PartialSoftmax.of(head_q, head_kv, groups, 1, self.dropout) for groups in rounds]
        one = torch.ones_like(parts[0].top)
        itself = PartialSoftmax(one * _MASKED / 2, one, self.dropout(one) * v.flatten(0, 1))
        return merge_softmaxes([*parts, itself]).view(len(q), -1).to(q.dtype)

    @torch.no_grad()
    def _buckets(self, q: Tensor, layout: Layout) -> Tensor:
        """Return (R, h, T). A sentence has up to 2n/c buckets, and a bit is a side of a plane."""
        planes = torch.randn_like(self.planes) if self.training else self.planes
        bits = min(max((2 * layout.longest // self.chunk).bit_length() - 1, 1), _HASH_BITS)
        with torch.autocast(q.device.type, enabled=False):
            by_head = q.to(planes.dtype).unflatten(1, (self.heads, -1))
            sides = torch.einsum("thd,hrbd->rhtb", by_head, planes[:, :, :bits]) > 0
        bit_values = 2 ** torch.arange(bits, device=q.device)
        used = 2 * bit_values <= (2 * layout.lengths // self.chunk)[layout.sentence, None]
        return (sides * (bit_values * used)).sum(-1)

    def _rounds(self, buckets: Tensor, layout: Layout) -> Iterator[Groups]:
        """Yield each round's h·G groups, without the pairs that an earlier round has found."""
        c, (heads, total) = min(self.chunk, layout.longest), buckets.shape[1:]
        row, head = (torch.arange(n, device=buckets.device) for n in (total, heads))
        sentence = torch.where(row < layout.starts[-1], layout.sentence, len(layout.starts))
        orders = (sentence * 2**_HASH_BITS + buckets).argsort(stable=True)  # filler stays last
        ranks = torch.empty_like(orders).scatter_(-1, orders, row.expand_as(orders))
        tags = buckets * (layout.longest + 1) + layout.position[ranks] // c
        blocks = Blocks.of(layout, c, 0, c)
        chunks = blocks.groups(layout, blocks.i[:, :, None] != blocks.j[:, None])
        for number, (order, rank) in enumerate(zip(orders, ranks, strict=True)):
            i, j = order[:, chunks.queries], order[:, chunks.keys]  # (h, G, c) and (h, G, 2c)
            mask = chunks.mask & _finds(tags[number], i, j)
            for earlier in tags[:number]:
                mask &= ~_finds(earlier, i, j)
            i, j = ((rows * heads + head[:, None, None]).flatten(0, 1) for rows in (i, j))
            slot = chunks.slot[rank] + head[:, None] * chunks.queries.numel()
            yield Groups(i, j, mask.flatten(0, 1), slot.T.flatten())


def _finds(tags: Tensor, i: Tensor, j: Tensor) -> Tensor:
    """Return (h, G, c, 2c), which is True where a query's tag is the key's, or one more."""
    query, key = (tags.gather(1, rows.flatten(1)).view_as(rows) for rows in (i, j))
    query, key = query[..., None], key[:, :, None]
    return (query == key) | (query == key + 1)
