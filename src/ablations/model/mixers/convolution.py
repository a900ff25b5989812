"""Convolution of width k, contiguous or dilated."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ablations.config.schema import ModelConfig
from ablations.model.mixers.base import Mixer, projection
from ablations.model.packing import Layout, take_shared


class Convolution(Mixer):
    """A ReLU over k taps, centred as a window is. Taps outside the sentence read zeros."""

    def __init__(self, config: ModelConfig, depth: int) -> None:
        super().__init__()
        self.kernel = k = config.kernel
        # The dilation grows by the taps on one side, the centre included. Growing by k itself
        # leaves holes: from a sentence's first position, some paths would have to pass outside it.
        growth = max(2, (k + 1) // 2) if config.encoder_layer == "conv_dilated" else 1
        self.dilation = growth**depth
        self.taps = projection(k * config.d_model, config.d_model)
        self.out = projection(config.d_model, config.d_model, gain=config.output_gain)

    def mix(self, x: Tensor, layout: Layout) -> Tensor:
        offsets = torch.arange(self.kernel, device=x.device) - self.kernel // 2
        j = layout.position[:, None] + offsets * min(self.dilation, layout.longest)
        inside = (j >= 0) & (j < layout.lengths[layout.sentence, None])
        rows = torch.where(inside, layout.starts[layout.sentence, None] + j, len(x))
        return self.taps(take_shared(F.pad(x, (0, 0, 0, 1)), rows).flatten(1)).relu_()
