"""The layer types that the paper sets against self-attention: recurrence and convolution.

Shapes: B sentences, H the size of a recurrent state.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ablations.config.schema import ModelConfig
from ablations.model import fast
from ablations.model.packing import Layout, take_repeated
from ablations.model.transformer import projection

State = tuple[Tensor, Tensor]
"""The hidden state and the cell state are each (B, H). A GRU has no use for the second."""


class _Mixer(nn.Module):
    """These layer types mix their input as it is, and project the result."""

    mix: Callable[[Tensor, Layout], Tensor]
    out: nn.Module

    def project(self, x: Tensor, position: Tensor) -> tuple[Tensor]:
        return (x,)

    def forward(self, x: Tensor, layout: Layout) -> Tensor:
        return self.out(self.mix(x, layout))


class Recurrent(_Mixer):
    """A bidirectional LSTM or GRU. Each direction is half as wide as the model."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        kind = nn.LSTM if config.encoder_layer == "lstm" else nn.GRU
        size = -(-config.d_model // 2)
        self.rightwards = kind(config.d_model, size, bias=config.bias, batch_first=True)
        self.leftwards = kind(config.d_model, size, bias=config.bias, batch_first=True)
        self.out = projection(2 * size, config.d_model, gain=config.output_gain, bias=config.bias)
        self.fast = fast.knows(config)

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
        padded = layout.pad(x)
        if self.fast:
            return layout.unpad(network(padded)[0])
        zeros = padded.new_zeros(len(padded), network.hidden_size)
        state, outputs = (zeros, zeros), []
        for inputs in padded.unbind(1):
            state = self.step(network, inputs, state)
            outputs.append(state[0])
        return layout.unpad(torch.stack(outputs, dim=1))

    def step(self, network: Any, x: Tensor, state: State) -> State:
        """Do what torch's `network` does at one position."""
        hidden, cell = state
        from_x = F.linear(x, network.weight_ih_l0, getattr(network, "bias_ih_l0", None))
        from_h = F.linear(hidden, network.weight_hh_l0, getattr(network, "bias_hh_l0", None))
        if isinstance(network, nn.LSTM):
            input_gate, forget_gate, candidate, output_gate = (from_x + from_h).chunk(4, dim=1)
            cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
            return output_gate.sigmoid() * cell.tanh(), cell
        reset_x, update_x, candidate_x = from_x.chunk(3, dim=1)
        reset_h, update_h, candidate_h = from_h.chunk(3, dim=1)
        candidate = (candidate_x + (reset_x + reset_h).sigmoid() * candidate_h).tanh()
        return candidate.lerp(hidden, (update_x + update_h).sigmoid()), cell


class Convolution(_Mixer):
    """A ReLU over k taps, centred as a window is. Taps outside the sentence read zeros."""

    def __init__(self, config: ModelConfig, depth: int) -> None:
        super().__init__()
        self.kernel = k = config.kernel
        # The dilation grows by the taps on one side, the centre included. Growing by k itself
        # leaves holes: from a sentence's first position, some paths would have to pass outside it.
        growth = max(2, (k + 1) // 2) if config.encoder_layer == "conv_dilated" else 1
        self.dilation = growth**depth
        self.taps = projection(k * config.d_model, config.d_model, bias=config.bias)
        self.out = projection(
            config.d_model, config.d_model, gain=config.output_gain, bias=config.bias
        )

    def mix(self, x: Tensor, layout: Layout) -> Tensor:
        offsets = torch.arange(self.kernel, device=x.device) - self.kernel // 2
        j = layout.position[:, None] + offsets * min(self.dilation, layout.longest)
        inside = (j >= 0) & (j < layout.lengths[layout.sentence, None])
        rows = torch.where(inside, layout.starts[layout.sentence, None] + j, len(x))
        return self.taps(take_repeated(F.pad(x, (0, 0, 0, 1)), rows).flatten(1)).relu_()
