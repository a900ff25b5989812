"""Sparse attention: the positions nearer than a stride l, plus every l-th one."""

import math

import torch
from torch import Tensor

from ablations.config.schema import ModelConfig
from ablations.model.groups import Blocks, Groups, Part, merge, numbered
from ablations.model.mixers.attention import Attention
from ablations.model.packing import Layout


class Sparse(Attention):
    """One softmax spans both patterns. Unless it is set, l is ⌈√n⌉, which costs O(n·√n·d)."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.stride = config.stride

    def mix(self, q: Tensor, kv: Tensor, layout: Layout) -> Tensor:
        n, longest = layout.lengths, layout.longest
        strides = n.clamp(max=self.stride) if self.stride else n.double().sqrt().ceil().long()
        widest = min(self.stride, longest) if self.stride else math.ceil(longest**0.5)
        most_taps = -(-longest // self.stride) if self.stride else widest
        patterns = _local(layout, strides, widest), _strided(layout, strides, most_taps)
        parts = [Part.of(q, kv, groups, self.heads, self.rate) for groups in patterns]
        return merge(parts).to(q.dtype)


def _local(layout: Layout, strides: Tensor, widest: int) -> Groups:
    blocks = Blocks.of(layout, widest - 1, widest - 1)
    reach = strides[blocks.sentence, None, None] - 1
    return blocks.groups(layout, blocks.within(reach, reach))


def _strided(layout: Layout, strides: Tensor, size: int) -> Groups:
    """A group for each remainder of position / l. A position's own key is in the local pattern."""
    sentence, remainder, first = numbered(strides)
    steps = torch.arange(size, device=strides.device)
    members = remainder[:, None] + steps * strides[sentence, None]
    stride, position = strides[layout.sentence], layout.position
    slot = (first[layout.sentence] + position % stride) * size + position // stride
    return Groups.at(layout, sentence, members, members, steps != steps[:, None], slot)
