"""A layer type of your own. In this folder, run: ablations sweep own_layer.yaml --config toy"""

from typing import Any

from torch import Tensor, nn


class GatedMean(nn.Module):
    """In place of self-attention, each position takes what it wants from its sentence's mean."""

    def __init__(self, config: Any) -> None:
        """`config` is the `model` section: config.d_model, config.heads and so on."""
        super().__init__()
        self.gate = nn.Linear(config.d_model, config.d_model)
        self.value = nn.Linear(config.d_model, config.d_model)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        """`x` is (batch, length, d_model), and 0 at padding; `mask` is True at tokens."""
        mean = x.sum(dim=1, keepdim=True) / mask.sum(dim=1)[:, None, None]
        return self.gate(x).sigmoid() * self.value(mean)
