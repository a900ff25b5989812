"""Attention of your own: `model.attention: soft_cap:SoftCap`."""

from typing import Any

import torch
from torch import Tensor, nn


class SoftCap(nn.Module):
    """Equation 1, with its scores kept within ±`extra.cap`."""

    def __init__(self, config: Any, cap: float = 30) -> None:
        super().__init__()
        self.cap = cap

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
        scores = q @ k.mT / q.shape[-1] ** 0.5
        scores = self.cap * (scores / self.cap).tanh()
        return scores.masked_fill(~mask, -torch.inf).softmax(dim=-1) @ v
