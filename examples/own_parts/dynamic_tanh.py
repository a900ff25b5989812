"""A norm of your own: `model.norm_type: dynamic_tanh:DynamicTanh`."""

from typing import Any

import torch
from torch import Tensor, nn


class DynamicTanh(nn.Module):
    """It squashes each number by itself, and so takes no mean and no variance."""

    def __init__(self, config: Any, slope: float = 0.5) -> None:
        super().__init__()
        self.slope = nn.Parameter(torch.tensor(float(slope)))
        self.gain = nn.Parameter(torch.full((config.d_model,), 1 / slope))

    def forward(self, x: Tensor) -> Tensor:
        return self.gain * (self.slope * x).tanh()
