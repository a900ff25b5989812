"""A fast form never ignores what it does not know."""

from typing import Literal

import pytest
import torch
from models import VOCAB, assert_near, pack, sentences, small_model
from torch import nn

from ablations.config.schema import DecodeConfig, ModelConfig, TrainConfig
from ablations.model import fast, transformer
from ablations.model.beam_search import beam_search
from ablations.model.loss import label_smoothed_loss


class LaterModelConfig(ModelConfig):
    temperature: float = 1.0
    positions: Literal["sinusoidal", "alibi"] = "sinusoidal"


class LaterTrainConfig(TrainConfig):
    z_loss: float = 0.0


class DoubledNorm(nn.LayerNorm):
    def forward(self, x):
        return 2 * super().forward(x)


def hooked_norm(width):
    norm = nn.LayerNorm(width)
    norm.register_forward_hook(lambda _, x, y: 2 * y)
    return norm


@pytest.mark.parametrize(
    "norm", [nn.RMSNorm, DoubledNorm, hooked_norm, lambda width: nn.LayerNorm(width, bias=False)]
)
def test_another_norm_is_used_and_not_the_kernels_own(kernels, norm):
    residual = small_model().encoder[0].residuals[0]
    residual.norm, (x, y) = norm(24), 1 + torch.randn(2, 9, 24)
    assert_near([residual(x, lambda _: y)], [residual.norm(x + y)], 1e-6)


@pytest.mark.parametrize(
    ("settings", "is_plain"),
    [({}, False), ({"temperature": 2}, True), ({"positions": "alibi"}, True)],
)
def test_a_new_key_or_choice_reaches_equation_1_in_training_and_in_beam_search(
    kernels, monkeypatch, settings, is_plain
):
    equation, calls = transformer.scaled_dot_product_attention, []
    monkeypatch.setattr(
        transformer, "scaled_dot_product_attention", lambda *a: calls.append(1) or equation(*a)
    )
    config = LaterModelConfig(layers=1, d_model=8, d_ff=8, heads=2, **settings)
    model, rows = transformer.Transformer(config, VOCAB).eval(), pack(sentences(4, 140))
    model(rows, rows)
    assert len(calls) == 3 * is_plain
    beam_search(model, pack(sentences(1)), DecodeConfig(max_extra=0))
    assert len(calls) == 6 * is_plain


@pytest.mark.parametrize(("settings", "is_plain"), [({}, False), ({"z_loss": 1}, True)])
def test_a_new_training_key_reaches_the_plain_loss(monkeypatch, settings, is_plain):
    model, rows = small_model(), pack(sentences(4))
    monkeypatch.setattr(model, "logits", lambda states: torch.zeros(len(states), VOCAB))
    loss = label_smoothed_loss(model, model(rows, rows), rows.ids, LaterTrainConfig(**settings))
    assert torch.isclose(loss, 4 * torch.tensor(VOCAB).log()) == is_plain


def test_the_settings_that_cause_it_are_named():
    config = LaterModelConfig(heads=2, norm="pre", positions="alibi", temperature=3)
    assert fast.unknown_settings(config) == ["positions", "temperature"]
