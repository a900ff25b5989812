"""Dropout, and the residual connection around each sub-layer (sections 3.1 and 5.4)."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ablations.config.schema import ModelConfig
from ablations.kernels import build, ops


def dropout(x: Tensor, rate: float) -> Tensor:
    """`F.dropout`, but a CPU draws 16 random bits an element, which takes a third of the time."""
    if not rate:
        return x
    if x.device.type != "cpu":
        return F.dropout(x, rate)
    dropped = min(round(rate * 2**16), 2**16 - 1)
    words = torch.empty((x.numel() + 3) // 4, dtype=torch.int64).random_(-(2**63), None)
    keep = words.view(torch.int16)[: x.numel()].view(x.shape) >= dropped - 2**15
    # The boost stays in fp32: rounded to bf16 it would be biased.
    return x * (keep * (2**16 / (2**16 - dropped)))


def for_matmul(x: Tensor) -> Tensor:
    """`x` in the type that autocast multiplies in, so that several projections share one cast."""
    device = x.device.type
    return x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x


class Residual(nn.Module):
    """LayerNorm(x + Dropout(Sublayer(x))); with `norm: pre`, x + Dropout(Sublayer(LayerNorm(x))).

    The residual stream `x` stays in fp32 when the sub-layers run in bf16.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(config.d_model)
        self.pre_norm = config.norm == "pre"
        self.rate = config.dropout

    def forward(self, x: Tensor, sublayer: Callable[[Tensor], Tensor]) -> Tensor:
        rate = self.rate if self.training else 0.0
        if self.pre_norm:
            return x + dropout(sublayer(for_matmul(self.norm(x))), rate)
        y = sublayer(for_matmul(x))
        if x.dtype == torch.float32 and build.usable(y):
            return ops.AddNorm.apply(x, y, self.norm.weight, self.norm.bias, self.norm.eps, rate)
        return self.norm(x + dropout(y, rate))
