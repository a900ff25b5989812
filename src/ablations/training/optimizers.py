"""The optimiser and its learning rate: the paper's Adam and equation 3, or what replaces them."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer

from ablations.config import plugins
from ablations.config.schema import TrainConfig

MUON_MOMENTUM = 0.95


def learning_rate(step: int, d_model: int, train: TrainConfig) -> float:
    """Warm up linearly, then follow the schedule. By default that is equation 3.

    Steps count from 1. A cosine, and the line that scales the cooldown, reach zero just after the
    last step.
    """
    warmup = max(train.warmup, 1)
    scale = train.peak_lr * warmup**0.5 if train.peak_lr else train.lr_scale * d_model**-0.5
    match train.schedule:
        case "inverse_sqrt":
            decay = step**-0.5
        case "cosine":
            progress = max(step - warmup, 0) / max(train.steps + 1 - warmup, 1)
            decay = warmup**-0.5 * (1 + math.cos(math.pi * progress)) / 2
        case "constant":
            decay = warmup**-0.5
    lr = scale * min(decay, step * warmup**-1.5)
    if train.cooldown:
        lr *= min(1.0, (train.steps - step + 1) / (train.cooldown * train.steps))
    return lr


def peak_learning_rate(d_model: int, train: TrainConfig) -> float:
    """Return the learning rate at the end of the warm-up, if no cooldown has begun by then."""
    return train.peak_lr or train.lr_scale * (d_model * max(train.warmup, 1)) ** -0.5


def build_optimizer(
    module: nn.Module, d_model: int, train: TrainConfig, *, fused: bool = True
) -> tuple[Optimizer, float]:
    """Return the optimiser, and the learning rate that it was built with, for a schedule to scale.

    Weight decay spares biases and gains.
    """
    weights = list(module.parameters())
    groups = _by_decay(weights, train.weight_decay)
    adam: dict[str, Any] = {"betas": (train.beta1, train.beta2), "eps": train.eps, "fused": fused}
    if train.optimizer == "adam":
        return AdamW(groups, lr=1.0, **adam), 1.0
    if train.optimizer == "muon":
        matrices = dict.fromkeys(m.weight for m in module.modules() if isinstance(m, nn.Linear))
        groups = _by_decay([w for w in weights if w not in matrices], train.weight_decay)
        groups += [{"params": [*matrices], "weight_decay": train.weight_decay, "muon": True}]
        optimizer, lr = Muon(groups, lr=1.0, **adam), 1.0
    else:
        given, lr = groups if train.weight_decay else weights, peak_learning_rate(d_model, train)
        optimizer = plugins.build(train, "train.optimizer", Optimizer, given, lr=lr)
    optimizer.register_step_pre_hook(_run_the_closure)
    return optimizer, lr


def _by_decay(weights: list[Any], decay: float) -> list[dict[str, Any]]:
    if not decay:
        return [{"params": weights, "weight_decay": 0.0}]
    return [
        {"params": [w for w in weights if w.ndim > 1], "weight_decay": decay},
        {"params": [w for w in weights if w.ndim <= 1], "weight_decay": 0.0},
    ]


def _run_the_closure(_: Optimizer, args: Any, kwargs: dict[str, Any]) -> None:
    """Lightning's forward and backward pass come as a closure, which many optimisers ignore."""
    if closure := kwargs.pop("closure", None):
        closure()


class Muon(AdamW):
    """Muon (Jordan et al., 2024) for the groups marked `muon`, and AdamW for the others.

    An update is scaled to the size of Adam's (Liu et al., 2025), so both share one learning rate.
    torch's own Muon works in bf16, which most CPUs emulate slowly, and a matrix at a time.
    """

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if group.get("muon"):
                for weights in _by_shape(w for w in group["params"] if w.grad is not None):
                    self._step_matrices(weights, group["lr"], group["weight_decay"])
        super().step()

    def _step_matrices(self, weights: list[Any], lr: float, decay: float) -> None:
        directions = []
        for weight in weights:
            if not self.state[weight]:  # AdamW wants a step in each state that it loads
                self.state[weight] = {"momentum": torch.zeros_like(weight), "step": torch.zeros(())}
            momentum = self.state[weight]["momentum"].lerp_(weight.grad, 1 - MUON_MOMENTUM)
            directions.append(weight.grad.lerp(momentum, MUON_MOMENTUM))  # Nesterov's
            weight.grad = None  # so that AdamW passes it over
        size = 0.2 * math.sqrt(max(weights[0].shape))
        for weight, update in zip(weights, orthogonalise(torch.stack(directions)), strict=True):
            weight.mul_(1 - lr * decay).sub_(update, alpha=lr * size)


def _by_shape(weights: Iterable[Tensor]) -> Iterable[list[Tensor]]:
    groups = defaultdict(list)
    for weight in weights:
        groups[weight.shape].append(weight)
    return groups.values()


def orthogonalise(matrices: Tensor) -> Tensor:
    """Bring each matrix's singular values near 1, by five Newton-Schulz steps."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    X = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = X @ X.mT
        X = X.baddbmm(gram.baddbmm(gram, gram, beta=-4.7750, alpha=2.0315), X, beta=3.4445)
    return X
