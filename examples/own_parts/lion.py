"""An optimiser of your own: `train.optimizer: lion:Lion`."""

from typing import Any

import torch


class Lion(torch.optim.Optimizer):
    """It steps by the sign of a mix of the gradient and its running mean."""

    def __init__(self, parameters: Any, lr: float, momentum: float = 0.99) -> None:
        super().__init__(parameters, {"lr": lr, "momentum": momentum})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:
        for group in self.param_groups:
            for weight in group["params"]:
                mean = self.state[weight].setdefault("mean", torch.zeros_like(weight))
                weight -= group["lr"] * mean.lerp(weight.grad, 0.1).sign()
                mean.lerp_(weight.grad, 1 - group["momentum"])
