import pytest
import torch
from models import assert_near, value_and_gradients
from torch.nn import functional as F

from ablations.kernels.ops import AddNorm
from ablations.model.residual import dropout


def kernel_mask(rows, width, rate, seed):
    """Where the kernel keeps `y`, read off the gradient."""
    x, y = torch.randn(2, rows, width)
    torch.manual_seed(seed)
    gain, bias = torch.ones(width), torch.zeros(width)
    return value_and_gradients(lambda y: AddNorm.apply(x, y, gain, bias, 1e-5, rate), y)[1] != 0


def torch_mask(rows, width, rate, seed):
    torch.manual_seed(seed)
    return dropout(torch.ones(rows, width), rate) != 0


@pytest.mark.parametrize("rate", [0.1, 0.3])
@pytest.mark.parametrize("draw", [torch_mask, kernel_mask])
def test_masks_have_the_rate_and_no_pattern(request, draw, rate):
    if draw is kernel_mask:
        request.getfixturevalue("kernels")
    mask, other = (draw(4001, 63, rate, seed).float() for seed in (1, 2))
    assert torch.equal(mask, draw(4001, 63, rate, 1).float())
    assert mask.mean().item() == pytest.approx(1 - rate, abs=0.004)
    assert (mask.mean(0) - (1 - rate)).abs().max() < 0.035
    for neighbour in (other, mask.roll(1, 0), mask.roll(1, 1), mask.roll(4, 1)):
        assert torch.corrcoef(torch.stack([mask.flatten(), neighbour.flatten()]))[0, 1].abs() < 0.01


def test_dropout_scales_what_it_keeps():
    out, gradient = value_and_gradients(lambda x: dropout(x, 0.25), torch.ones(999))
    assert out.unique().tolist() == pytest.approx([0, 4 / 3])
    assert torch.equal(gradient != 0, out != 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rate", [0.0, 0.3])
@pytest.mark.parametrize(("rows", "width"), [(1, 5), (131, 64), (70, 27)])
def test_fused_add_norm_equals_its_three_steps(kernels, dtype, rate, rows, width):
    mask = kernel_mask(rows, width, rate, seed=5)
    inputs = torch.randn(rows, width), torch.randn(rows, width).to(dtype), *torch.randn(2, width)
    torch.manual_seed(5)
    ours = value_and_gradients(lambda *inputs: AddNorm.apply(*inputs, 1e-5, rate), *inputs)
    plain = value_and_gradients(
        lambda x, y, gain, bias: F.layer_norm(x + y * mask / (1 - rate), [width], gain, bias),
        *(x.double() for x in inputs),
    )
    assert_near(ours, plain, 1e-5 if dtype == torch.float32 else 4e-3)
