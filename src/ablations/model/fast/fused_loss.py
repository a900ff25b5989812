"""The output projection and label-smoothed cross-entropy (section 5.4), fused.

The logits are the largest tensor of a step. Taken a chunk of tokens at a time, with the gradients
made at once, they never exist whole.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ablations.config.tokens import PAD
from ablations.model.fast import kernels
from ablations.model.numerics import to_matmul_dtype


def logits_chunk(weight: Tensor) -> int:
    """Return how many tokens' logits fit a CPU's cache, or keep a GPU busy."""
    vocab, d_model = weight.shape
    return max(2**28 // vocab // 256, 1) * 256 if weight.is_cuda else max(256, 2 * d_model)


def projected_loss(
    states: Tensor, weight: Tensor, labels: Tensor, smoothing: float, compiled: bool = False
) -> Tensor:
    """Return the summed cross-entropy of `states @ weight.T`, over the labels that are not PAD."""
    return _FusedLoss.apply(states, weight, labels, smoothing, compiled)


def _losses_and_gradient(logits: Tensor, labels: Tensor, smoothing: float) -> tuple[Tensor, Tensor]:
    """Return each row's loss and gradient: the predicted distribution less the smoothed one."""
    if kernels.usable(logits):
        return kernels.cross_entropy(logits, labels, PAD, float(smoothing))
    labels, real, vocab = labels[:, None], labels != PAD, logits.shape[1]
    if torch.compiler.is_compiling():  # a form that fuses into one kernel, with no fp32 copy
        exact = logits.float()
        log_total = exact.logsumexp(-1, keepdim=True)
        is_label = torch.arange(vocab, device=labels.device) == labels
        wanted = is_label * (1 - smoothing) + smoothing / vocab
        losses = log_total[:, 0] - (wanted * exact).sum(-1)
        gradient = (exact - log_total).exp() - wanted
    else:
        log_p = logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))
        losses = (smoothing - 1) * log_p.gather(1, labels)[:, 0] - smoothing * log_p.mean(-1)
        gradient = log_p.exp_().sub_(smoothing / vocab)
        gradient.scatter_add_(1, labels, gradient.new_full(labels.shape, smoothing - 1))
    return losses * real, gradient.mul_(real[:, None]).to(logits.dtype)


@cache
def _compiled() -> Callable[[Tensor, Tensor, float], tuple[Tensor, Tensor]]:
    return torch.compile(_losses_and_gradient)


class _FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, states: Tensor, weight: Tensor, labels: Tensor, smoothing: float, compiled: bool
    ) -> Tensor:
        size = logits_chunk(weight)
        if kernels.multiplies(states, weight):
            inputs = states, weight, labels, size, PAD, float(smoothing)
            total, *gradients = kernels.projected_loss(*inputs)
            ctx.save_for_backward(*gradients)
            return total
        d_states, d_weight = torch.empty_like(states), torch.zeros_like(weight)
        total, by_rows = weight.new_zeros(()), _compiled() if compiled else _losses_and_gradient
        states, matrix = to_matmul_dtype(states), to_matmul_dtype(weight)
        for x, y, dx in zip(*(t.split(size) for t in (states, labels, d_states)), strict=True):
            losses, d_logits = by_rows(x @ matrix.T, y, smoothing)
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
        return d_states * d_total, d_weight * d_total, None, None, None
