import pytest
import torch
from models import assert_near, value_and_gradients
from torch.nn import functional as F

from ablations.model.fast import Dropout
from ablations.model.fast.kernels import AddNorm


def kernel_mask(rows, width, p, seed):
    """Return where the kernel keeps `y`, read off the gradient."""
    x, y = torch.randn(2, rows, width)
    torch.manual_seed(seed)
    gain, bias = torch.ones(width), torch.zeros(width)
    return value_and_gradients(lambda y: AddNorm.apply(x, y, gain, bias, 1e-5, p, True), y)[1] != 0


def torch_mask(rows, width, p, seed):
    torch.manual_seed(seed)
    return Dropout(p)(torch.ones(rows, width)) != 0


@pytest.mark.parametrize("p", [0.1, 0.3])
@pytest.mark.parametrize("draw", [torch_mask, kernel_mask])
def test_masks_drop_their_share_and_have_no_pattern(request, draw, p):
    if draw is kernel_mask:
        request.getfixturevalue("kernels")
    mask, other = (draw(4001, 63, p, seed).float() for seed in (1, 2))
    assert torch.equal(mask, draw(4001, 63, p, 1).float())
    assert mask.mean().item() == pytest.approx(1 - p, abs=0.004)
    assert (mask.mean(0) - (1 - p)).abs().max() < 0.035
    for neighbour in (other, mask.roll(1, 0), mask.roll(1, 1), mask.roll(4, 1)):
        assert torch.corrcoef(torch.stack([mask.flatten(), neighbour.flatten()]))[0, 1].abs() < 0.01


def test_dropout_scales_what_it_keeps():
    out, gradient = value_and_gradients(Dropout(0.25), torch.ones(999))
    assert out.unique().tolist() == pytest.approx([0, 4 / 3])
    assert torch.equal(gradient != 0, out != 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("p", [0.0, 0.3])
@pytest.mark.parametrize(("rows", "width"), [(1, 5), (131, 64), (70, 27)])
def test_fused_add_norm_equals_its_three_steps(kernels, dtype, p, rows, width):
    mask = kernel_mask(rows, width, p, seed=5)
    inputs = torch.randn(rows, width), torch.randn(rows, width).to(dtype), *torch.randn(2, width)
    torch.manual_seed(5)
    ours = value_and_gradients(lambda *inputs: AddNorm.apply(*inputs, 1e-5, p, True), *inputs)
    plain = value_and_gradients(
        lambda x, y, gain, bias: F.layer_norm(x + y * mask / (1 - p), [width], gain, bias),
        *(x.double() for x in inputs),
    )
    assert_near(ours, plain, 1e-5 if dtype == torch.float32 else 4e-3)
