"""Reformer's LSH attention: a position attends to those that hash to the same bucket.

Shapes: T rows, h heads, R rounds of hashing; G chunks of c positions.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from ablations.config.schema import ModelConfig
from ablations.model.dot_product import at_least_fp32
from ablations.model.groups import HIDDEN, Blocks, Groups, Part, merge
from ablations.model.mixers.attention import Attention
from ablations.model.packing import Layout
from ablations.model.residual import dropout
from ablations.model.rotary import rotate

_BITS = 24
"""Of a hash, at most."""


class Reformer(Attention):
    """Positions are sorted by bucket and cut into chunks; each sees its chunk and the one before.

    One softmax spans the keys that any round finds. A position sees itself only if it finds none.
    """

    planes: Tensor
    """(h, R, bits, d_k): those for evaluation. Training draws new ones for every batch."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config, own_keys=False)
        self.chunk = config.chunk
        shape = config.heads, config.hashes, _BITS, config.head_sizes[0]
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
        own_q, k, v = (x.unflatten(1, (self.heads, -1)) for x in (q, k, v))
        own_q, own_kv = own_q.flatten(0, 1), torch.cat([k, v], dim=-1).flatten(0, 1)
        parts = [Part.of(own_q, own_kv, groups, 1, self.rate) for groups in rounds]
        one = torch.ones_like(parts[0].top)
        itself = Part(one * HIDDEN / 2, one, dropout(one, self.rate) * v.flatten(0, 1))
        return merge([*parts, itself]).view(len(q), -1).to(q.dtype)

    @torch.no_grad()
    def _buckets(self, q: Tensor, layout: Layout) -> Tensor:
        """(R, h, T). A bit is the side of a random plane; a sentence has up to 2n/c buckets."""
        planes = torch.randn_like(self.planes) if self.training else self.planes
        bits = min(max((2 * layout.longest // self.chunk).bit_length() - 1, 1), _BITS)
        with torch.autocast(q.device.type, enabled=False):
            by_head = q.to(planes.dtype).unflatten(1, (self.heads, -1))
            sides = torch.einsum("thd,hrbd->rhtb", by_head, planes[:, :, :bits]) > 0
        worth = 2 ** torch.arange(bits, device=q.device)
        used = 2 * worth <= (2 * layout.lengths // self.chunk)[layout.sentence, None]
        return (sides * (worth * used)).sum(-1)

    def _rounds(self, buckets: Tensor, layout: Layout) -> Iterator[Groups]:
        """Each round's h·G groups, without the pairs that an earlier round has found."""
        c, (heads, total) = min(self.chunk, layout.longest), buckets.shape[1:]
        row, head = (torch.arange(n, device=buckets.device) for n in (total, heads))
        sentence = torch.where(row < layout.starts[-1], layout.sentence, len(layout.starts))
        orders = (sentence * 2**_BITS + buckets).argsort(stable=True)  # filler stays last
        ranks = torch.empty_like(orders).scatter_(-1, orders, row.expand_as(orders))
        # A query finds a key if its tag is the key's, or one more.
        tags = buckets * (layout.longest + 1) + layout.position[ranks] // c
        blocks = Blocks.of(layout, c, 0, c)
        chunks = blocks.groups(layout, blocks.i[:, :, None] != blocks.j[:, None])
        for number, (order, rank) in enumerate(zip(orders, ranks, strict=True)):
            i, j = order[:, chunks.queries], order[:, chunks.keys]  # (h, G, c) and (h, G, 2c)
            visible = chunks.visible & _finds(tags[number], i, j)
            for earlier in tags[:number]:
                visible &= ~_finds(earlier, i, j)
            i, j = ((rows * heads + head[:, None, None]).flatten(0, 1) for rows in (i, j))
            slot = chunks.slot[rank] + head[:, None] * chunks.queries.numel()
            yield Groups(i, j, visible.flatten(0, 1), slot.T.flatten())


def _finds(tags: Tensor, i: Tensor, j: Tensor) -> Tensor:
    """(h, G, c, 2c)."""
    query, key = (tags.gather(1, rows.flatten(1)).view_as(rows) for rows in (i, j))
    query, key = query[..., None], key[:, :, None]
    return (query == key) | (query == key + 1)
