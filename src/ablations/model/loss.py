"""The output projection and label-smoothed cross-entropy (section 5.4), fused.

The logits are the largest tensor of a step. Taken a chunk of tokens at a time, with the gradients
made at once, they never exist whole.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from ablations.kernels import build, ops
from ablations.model.residual import for_matmul
from ablations.tokens import PAD


def _chunk_size(states: Tensor) -> int:
    """Tokens at a time: few enough for a CPU's cache, enough to keep a GPU busy."""
    return 16384 if states.is_cuda else max(256, 2 * states.shape[1])


def smoothed_loss(states: Tensor, weight: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    """The summed cross-entropy of `states @ weight.T`, over the labels that are not PAD."""
    return _FusedLoss.apply(states, weight, labels, smoothing)


@torch.no_grad()
def token_nll(states: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    """Each token's negative log-likelihood, unsmoothed; 0 at PAD."""
    size = _chunk_size(states)
    chunks = zip(states.split(size), labels.split(size), strict=True)
    return torch.cat(
        [F.cross_entropy(x @ weight.T, y, ignore_index=PAD, reduction="none") for x, y in chunks]
    )


def losses_and_gradient(logits: Tensor, labels: Tensor, smoothing: float) -> tuple[Tensor, Tensor]:
    """Each row's loss, and its gradient: the predicted distribution less the smoothed one."""
    log_p = logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))
    labels, real = labels[:, None], labels != PAD
    losses = (smoothing - 1) * log_p.gather(1, labels)[:, 0] - smoothing * log_p.mean(-1)
    gradient = log_p.exp_().sub_(smoothing / logits.shape[1])
    gradient.scatter_add_(1, labels, gradient.new_full(labels.shape, smoothing - 1))
    return losses * real, gradient.mul_(real[:, None]).to(logits.dtype)


class _FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, states: Tensor, weight: Tensor, labels: Tensor, smoothing: float
    ) -> Tensor:
        d_states, d_weight = torch.empty_like(states), torch.zeros_like(weight)
        total = weight.new_zeros(())
        states, matrix, size = for_matmul(states), for_matmul(weight), _chunk_size(states)
        for x, y, dx in zip(*(t.split(size) for t in (states, labels, d_states)), strict=True):
            logits = x @ matrix.T
            if build.usable(logits):
                losses, d_logits = ops.cross_entropy(logits, y, PAD, float(smoothing))
            else:
                losses, d_logits = losses_and_gradient(logits, y, smoothing)
            total += losses.sum()
            dx.copy_(d_logits @ matrix)
            if x.dtype == d_weight.dtype:
                d_weight.addmm_(d_logits.T, x)
            else:
                d_weight += d_logits.T @ x
        ctx.save_for_backward(d_states, d_weight)
        return total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_total: Tensor) -> tuple[Tensor | None, ...]:
        d_states, d_weight = ctx.saved_tensors
        return d_states * d_total, d_weight * d_total, None, None
