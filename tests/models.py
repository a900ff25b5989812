"""Small models and inputs for tests."""

import torch

from ablations.config.schema import ModelConfig
from ablations.config.tokens import EOS
from ablations.model.packing import Packed
from ablations.model.transformer import Transformer

VOCAB = 29


def small_model(vocab=VOCAB, **changes):
    """Return a model in eval mode, whose biases and gains are not at their trivial start."""
    config = ModelConfig(**{"layers": 2, "d_model": 24, "d_ff": 40, "heads": 4} | changes)
    model = Transformer(config, vocab).eval()
    for weight in model.parameters():
        if weight.ndim == 1:
            weight.data += 0.1 * torch.randn_like(weight)
    return model


def sentences(*lengths, vocab=VOCAB):
    return [[*torch.randint(EOS + 1, vocab, (n - 1,)).tolist(), EOS] for n in lengths]


def pack(rows, multiple=1):
    return Packed.of([piece for row in rows for piece in row], list(map(len, rows)), multiple)


def value_and_gradients(function, *inputs):
    """Return the output, and the gradients of a fixed random mix of it."""
    leaves = [x.detach().clone().requires_grad_() for x in inputs]
    out = function(*leaves)
    mix = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(out)
    return [out.detach(), *torch.autograd.grad(out, leaves, mix)]


def assert_near(actual, expected, tolerance):
    """Each tensor is within `tolerance` of its partner, relative to the partner's size."""
    for index, (ours, right) in enumerate(zip(actual, expected, strict=True)):
        ours, right = ours.double().cpu(), right.double().cpu()
        assert ours.shape == right.shape
        error = (ours - right).norm() / (right.norm() + 1e-2 * right.numel() ** 0.5)
        assert error < tolerance, f"tensor {index} is off by {error:.2g}"
