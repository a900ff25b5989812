"""A feed-forward block of your own: `model.feed_forward: power_relu:PowerReLU`."""

from typing import Any

from torch import Tensor, nn


class PowerReLU(nn.Module):
    """Equation 2 with its ReLU raised to a power, which `extra.power` sets."""

    def __init__(self, config: Any, power: float = 2) -> None:
        super().__init__()
        self.inner = nn.Linear(config.d_model, config.d_ff)
        self.out = nn.Linear(config.d_ff, config.d_model)
        self.power = power

    def forward(self, x: Tensor) -> Tensor:
        return self.out(self.inner(x).relu() ** self.power)
