"""Linformer: attention to a few learned mixtures of the keys and values, in O(rank·n·d)."""

import torch
from torch import Tensor, nn

from ablations.config.schema import ModelConfig
from ablations.config.tokens import MAX_PIECES
from ablations.model.attend import Reach, attend, attend_explicit
from ablations.model.mixers.attention import Attention
from ablations.model.packing import Layout


class Linformer(Attention):
    """One (positions, rank) matrix serves all heads, and keys as well as values."""

    weighs_positions = False

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        # Drawn small and scaled up like the embeddings, so that it learns as fast as they do.
        self.scale = config.d_model**0.5
        self.mixtures = nn.Parameter(torch.randn(MAX_PIECES, config.rank) / self.scale)

    def mix(self, q: Tensor, kv: Tensor, layout: Layout) -> Tensor:
        # Positions beyond the table go round it again; 1/√n keeps the sums of one size.
        rows = torch.arange(layout.longest, device=q.device) % MAX_PIECES
        shares = layout.present() * self.scale / layout.lengths[:, None].sqrt()
        mixed = (self.mixtures.index_select(0, rows) * shares[..., None]).mT @ layout.to_grid(kv)
        keys = Layout.of([mixed.shape[1]] * len(mixed)).to(q.device)
        form = attend if self.fused else attend_explicit
        return form(q, mixed.flatten(0, 1), layout, keys, self.heads, Reach(), self.rate)
