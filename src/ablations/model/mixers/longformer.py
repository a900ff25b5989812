"""Longformer: a sliding window, plus a few global positions that see all and are seen by all."""

import torch
from torch import Tensor

from ablations.config.schema import ModelConfig
from ablations.model.attend import SHORT, Reach
from ablations.model.groups import Blocks, Groups, attend_in_groups
from ablations.model.mixers.attention import Attention
from ablations.model.packing import Layout


class Longformer(Attention):
    """The global positions are a sentence's first ones, and use the same projections."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.reach, self.global_tokens = Reach.of(config.span, causal=False), config.global_tokens

    def mix(self, q: Tensor, kv: Tensor, layout: Layout) -> Tensor:
        count = min(self.global_tokens, layout.longest)
        fused = self.fused and (q.is_cuda or layout.longest > SHORT)
        near, everywhere = (
            attend_in_groups(q, kv, groups, self.heads, self.rate, fused=fused)
            for groups in (self._local(layout, count), self._global(layout, count))
        )
        return torch.where(layout.position[:, None] < count, everywhere, near)

    def _local(self, layout: Layout, count: int) -> Groups:
        """Every position against the global ones, and against the others in its window."""
        before, after = self.reach.within(layout.longest)
        blocks = Blocks.of(layout, before, after)
        in_window = blocks.within(before, after) & (blocks.j[:, None] >= count)
        first = torch.arange(count, device=in_window.device).expand(len(blocks.j), -1)
        visible = torch.cat([in_window.new_ones(*blocks.i.shape, count), in_window], dim=-1)
        return blocks._replace(j=torch.cat([first, blocks.j], dim=1)).groups(layout, visible)

    def _global(self, layout: Layout, count: int) -> Groups:
        """The global positions against all, one group a sentence."""
        device = layout.starts.device
        sentence = torch.arange(len(layout.starts) - 1, device=device)
        j = torch.arange(layout.longest, device=device)[None]
        visible = torch.ones(1, count, layout.longest, dtype=torch.bool, device=device)
        slot = layout.sentence * count + layout.position.clamp(max=count - 1)
        return Groups.at(layout, sentence, j[:, :count], j, visible, slot)
