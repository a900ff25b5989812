"""Groups of a few queries with only the keys that they may need, so that no n×n matrix exists.

Shapes: T packed rows; G groups, each of c queries and m keys of one sentence. Attention within
them costs G·c·m.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ablations.model.packing import (
    AttentionPattern,
    Layout,
    join_heads,
    split_heads,
    take_repeated,
)


class Groups(NamedTuple):
    queries: Tensor
    """(G, c): the queries' rows."""
    keys: Tensor
    """(G, m): the keys' rows."""
    mask: Tensor
    """(G, c, m): True where a query may look."""
    slot: Tensor
    """(T,): where each row stands among the G·c queries."""

    @staticmethod
    def at(
        layout: Layout, sentence: Tensor, i: Tensor, j: Tensor, mask: Tensor, slot: Tensor
    ) -> "Groups":
        """Group the positions `i` and `j` of each group's `sentence`, and mask keys outside it."""
        start, n = layout.starts[sentence, None], layout.lengths[sentence, None]
        inside = (j >= 0) & (j < n)
        queries, keys = (start + x.clamp(min=0).minimum(n - 1) for x in (i, j))
        return Groups(queries, keys, mask & inside[:, None], slot)

    @staticmethod
    def band(layout: Layout, pattern: AttentionPattern) -> "Groups":
        """Group for restricted self-attention (section 4), in O(r·n·d) time and memory."""
        before, after = pattern.limits(layout.longest)
        blocks = Blocks.of(layout, before, after)
        return blocks.groups(layout, blocks.within(before, after))

    def gather(self, q: Tensor, kv: Tensor, heads: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return Q, K and V, with a group in the place of a sentence."""
        return split_heads(take_repeated(q, self.queries), take_repeated(kv, self.keys), heads)

    def scatter(self, out: Tensor) -> Tensor:
        """Turn (G, h, c, width) into (T, h·width)."""
        return join_heads(out).flatten(0, 1).index_select(0, self.slot)


class Blocks(NamedTuple):
    """Each sentence cut into blocks of c positions, with the keys around each block."""

    sentence: Tensor
    """(G,): the sentence that each block belongs to."""
    i: Tensor
    """(G, c): the queries' positions. A last block is filled up with the last position."""
    j: Tensor
    """(G, m): the keys' positions, which may lie outside the sentence."""
    slot: Tensor

    @staticmethod
    def of(layout: Layout, before: int, after: int, size: int | None = None) -> "Blocks":
        device = layout.starts.device
        if size is None:  # half the band: a third of the scores is wasted, but products are fast
            step = 64 if device.type == "cuda" else 8
            size = step * max(1, -(-(before + after) // (2 * step)))
        sentence, number, first = number_groups(-(-layout.lengths // size))
        start = number[:, None] * size
        i = (start + torch.arange(size, device=device)).minimum(layout.lengths[sentence, None] - 1)
        j = start + torch.arange(-before, size + after, device=device)
        return Blocks(sentence, i, j, first[layout.sentence] * size + layout.position)

    def within(self, before: int | Tensor, after: int | Tensor) -> Tensor:
        """Return (G, c, m), which is True where key j lies from i − before to i + after."""
        i, j = self.i[:, :, None], self.j[:, None]
        return (j >= i - before) & (j <= i + after)

    def groups(self, layout: Layout, mask: Tensor) -> Groups:
        return Groups.at(layout, self.sentence, self.i, self.j, mask, self.slot)


def number_groups(counts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each group's sentence and number there, and each sentence's first group.

    Sentence b has `counts[b]` groups.
    """
    sentence, first = torch.repeat_interleave(counts), counts.cumsum(0) - counts
    return sentence, torch.arange(len(sentence), device=counts.device) - first[sentence], first
