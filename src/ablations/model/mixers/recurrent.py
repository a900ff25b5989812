"""Bidirectional LSTM and GRU layers. Shapes: B sentences, L the longest, H the state's size."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ablations.config.schema import ModelConfig
from ablations.model.mixers.base import Mixer, projection
from ablations.model.packing import Layout

State = tuple[Tensor, Tensor]
"""The output and the cell, each (B, H). A GRU has no use for the second."""


class Recurrent(Mixer):
    """One network reads from the left and one from the right, each half as wide as the model."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        kind = nn.LSTM if config.encoder_layer == "lstm" else nn.GRU
        size = -(-config.d_model // 2)
        self.rightwards = kind(config.d_model, size, batch_first=True)
        self.leftwards = kind(config.d_model, size, batch_first=True)
        self.out = projection(2 * size, config.d_model, gain=config.output_gain)

    def mix(self, x: Tensor, layout: Layout) -> Tensor:
        # Each sentence is mirrored within its own rows, so both networks meet the padding last.
        mirror = layout.starts[layout.sentence + 1] - 1 - layout.position
        # A state that is rounded to bf16 at every step drifts.
        with torch.autocast(x.device.type, enabled=False):
            exact = x.to(self.rightwards.weight_ih_l0.dtype)  # type: ignore[arg-type]
            right = self._read(self.rightwards, exact, layout)
            left = self._read(self.leftwards, exact.index_select(0, mirror), layout)
            return torch.cat([right, left.index_select(0, mirror)], dim=1)

    def _read(self, network: nn.RNNBase, x: Tensor, layout: Layout) -> Tensor:
        grid = layout.to_grid(x)
        if self.fused:
            return layout.from_grid(network(grid)[0])
        zeros = grid.new_zeros(len(grid), network.hidden_size)
        state, outputs = (zeros, zeros), []
        for inputs in grid.unbind(1):
            state = self.step(network, inputs, state)
            outputs.append(state[0])
        return layout.from_grid(torch.stack(outputs, dim=1))

    def step(self, network: Any, x: Tensor, state: State) -> State:
        """What the fused kernel does at one position."""
        h, cell = state
        from_x = F.linear(x, network.weight_ih_l0, network.bias_ih_l0)
        from_h = F.linear(h, network.weight_hh_l0, network.bias_hh_l0)
        if isinstance(network, nn.LSTM):
            admit, keep, new, show = (from_x + from_h).chunk(4, dim=1)
            cell = keep.sigmoid() * cell + admit.sigmoid() * new.tanh()
            return show.sigmoid() * cell.tanh(), cell
        (reset_x, keep_x, new_x), (reset_h, keep_h, new_h) = from_x.chunk(3, 1), from_h.chunk(3, 1)
        new = (new_x + (reset_x + reset_h).sigmoid() * new_h).tanh()
        return new.lerp(h, (keep_x + keep_h).sigmoid()), cell
