import copy
import math

import pytest
import torch
from models import assert_near
from torch import nn

from ablations.config.schema import TrainConfig
from ablations.training.optimizers import build_optimizer, learning_rate


def rates(steps, **settings):
    train = TrainConfig(steps=99, warmup=10, **settings)
    return [learning_rate(step, 64, train) for step in steps]


def test_a_peak_rate_is_reached_after_the_warm_up_whatever_the_scale():
    found = rates([5, 10, 40], peak_lr=0.004, lr_scale=3)
    assert found == pytest.approx([0.002, 0.004, 0.002])


def test_other_schedules_share_the_warm_up_and_the_peak_of_equation_3():
    half, peak = rates([5, 10])
    assert rates([5, 10, 99], schedule="constant") == pytest.approx([half, peak, peak])
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=peak)
    torchs, right = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 90), []
    for _ in range(90):
        right += torchs.get_last_lr()
        optimizer.step()
        torchs.step()
    assert rates([5, *range(10, 100)], schedule="cosine") == pytest.approx([half, *right])


def changes_after_steps(model, optimizers):
    before, generator = copy.deepcopy(model), torch.Generator().manual_seed(0)
    for _ in range(4):
        for weight in model.parameters():
            weight.grad = torch.randn(weight.shape, generator=generator)
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = 0.01
            optimizer.step()
    return [new - old for new, old in zip(model.parameters(), before.parameters(), strict=True)]


@pytest.mark.parametrize("decay", [0, 2])
def test_muon_is_torchs_on_the_projections_and_adam_on_the_rest(decay):
    sizes = (8, 24), (24, 8), (8, 24), (8, 8)
    ours = nn.ModuleList([nn.Embedding(5, 8), *(nn.Linear(*size) for size in sizes)])
    theirs = copy.deepcopy(ours)
    train = TrainConfig(optimizer="muon", weight_decay=decay, beta1=0.5, beta2=0.7, eps=0.1)
    matrices, biases = zip(*((layer.weight, layer.bias) for layer in theirs[1:]), strict=True)
    adam = {"betas": (0.5, 0.7), "eps": 0.1}
    torchs = [
        torch.optim.Muon(matrices, weight_decay=decay, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([theirs[0].weight], weight_decay=decay, **adam),
        torch.optim.Adam(biases, **adam),
    ]
    found = changes_after_steps(ours, build_optimizer(ours, 8, train)[:1])
    right = changes_after_steps(theirs, torchs)
    assert_near(*([100 * x for x in each] for each in (found, right)), 0.03)  # torch's is in bf16


def test_adams_constants_are_used():
    model = nn.Linear(1, 1, bias=False)
    optimizer, _ = build_optimizer(model, 1, TrainConfig(beta1=0.5, beta2=0.75, eps=0.25))
    model.weight.data.zero_()
    for gradient in (0.0, 2.0):
        model.weight.grad = torch.full((1, 1), gradient)
        optimizer.step()
    mean, square = 0.5 * 2 / (1 - 0.5**2), 0.25 * 4 / (1 - 0.75**2)
    assert model.weight.item() == pytest.approx(-mean / (math.sqrt(square) + 0.25))
