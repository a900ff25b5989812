"""A fast form never ignores what it does not know."""

from typing import Literal, get_args

import pytest
import torch
from models import VOCAB, assert_near, pack, sentences, small_model
from torch import nn

from ablations import TranslationModule, load_config
from ablations.config.schema import LAYER_KEYS, DecodeConfig, ModelConfig, TrainConfig
from ablations.model import fast, transformer
from ablations.model.beam_search import beam_search
from ablations.model.loss import label_smoothed_loss, token_nll
from ablations.training.datamodule import Batch


class LaterModelConfig(ModelConfig):
    temperature: float = 1.0
    positions: Literal["sinusoidal", "xpos"] = "sinusoidal"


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
    [({}, False), ({"temperature": 2}, True), ({"positions": "xpos"}, True)],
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


# Each key of the model and of the loss, with whatever else it needs to have an effect.
SETTINGS = [
    *({"layers": 2}, {"d_model": 16}, {"d_ff": 8}, {"heads": 2}, {"d_k": 3}, {"d_v": 3}),
    *({"window": 3}, {"output_gain": 2}, {"qk_norm": True}, {"bias": False}, {"kv_heads": 2}),
    *({"encoder_layers": 2}, {"decoder_layers": 2}, {"norm_type": "rms"}),
    {"positions": "relative", "max_relative": 2},
    *({"encoder_layer": kind, key: 6} for kind, keys in LAYER_KEYS.items() for key in keys),
    {"feed_forward": "power_relu:PowerReLU"},
    {"norm_type": "dynamic_tanh:DynamicTanh"},
    {"attention": "soft_cap:SoftCap", "extra.cap": 1},
    {"train.label_smoothing": 0.3},
    {"train.loss": "z_loss:ZLoss", "extra.z_weight": 1},
    *(
        {"window": 3, key: choice}
        for key, field in ModelConfig.model_fields.items()
        for choice in get_args(field.annotation)
        if isinstance(choice, str) and choice != field.default
    ),
]
# Dropout has tests of its own, since each form draws other masks. The rest act outside the model.
ELSEWHERE = {"dropout", "attention_dropout", "extra", "steps", "batch_tokens", "warmup", "lr_scale"}
ELSEWHERE |= {"cooldown", "clip_norm", "weight_decay", "precision", "eval_every", "average_last"}
ELSEWHERE |= {"optimizer", "beta1", "beta2", "eps", "peak_lr", "schedule"}


def test_every_key_is_tried_below():
    tried = {key.rpartition(".")[2] for settings in SETTINGS for key in settings}
    assert {*ModelConfig.model_fields, *TrainConfig.model_fields} - tried == ELSEWHERE


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_a_key_has_the_same_effect_with_and_without_the_fast_forms(
    kernels, own_parts, monkeypatch, settings
):
    short, long = pack(sentences(9, 2), 16), pack(sentences(140))

    def results(changes, fast="1"):
        monkeypatch.setenv("ABLATIONS_FAST", fast)
        changes = {"layers": 1, "d_model": 24, "heads": 4, "norm": "post"} | changes
        dotted = {key if "." in key else f"model.{key}": value for key, value in changes.items()}
        torch.manual_seed(0)
        module = TranslationModule(load_config("toy", dotted)).eval()
        losses = [module.loss(Batch(rows, rows, 1, 1.0)) for rows in (short, long)]
        gradients = torch.autograd.grad(sum(losses), list(module.parameters()))
        found = beam_search(module.model, short, DecodeConfig(max_extra=0))
        return [*losses, torch.cat([each.flatten() for each in gradients])], found

    (ours, translations), (plain, plain_translations) = results(settings), results(settings, "0")
    assert_near(ours, plain, 1e-4)
    assert translations == plain_translations
    without_it = results(dict(list(settings.items())[:-1]))[0]
    assert ours[:2] != without_it[:2]


def test_the_settings_that_cause_it_are_named():
    config = LaterModelConfig(heads=2, norm="pre", positions="xpos", temperature=3)
    assert fast.unknown_settings(config) == ["positions", "temperature"]


@pytest.mark.parametrize("key", ["norm_type", "encoder_layer", "feed_forward", "attention"])
def test_a_new_choice_of_a_part_is_unknown_and_a_plug_in_is_not(key):
    assert fast.unknown_settings(ModelConfig().model_copy(update={key: "new"})) == [key]
    assert fast.knows(ModelConfig().model_copy(update={key: "module:Class"}))


@pytest.mark.parametrize("patched", ["instance", "class", "subclass"])
def test_code_that_replaces_a_method_is_not_skipped(kernels, monkeypatch, patched):
    class Sharper(transformer.Transformer):
        def logits(self, states):
            return 3 * super().logits(states)

    def nll(is_patched, switch):
        with monkeypatch.context() as patch:
            patch.setenv("ABLATIONS_FAST", switch)
            if is_patched and patched == "class":
                patch.setattr(transformer.FeedForward, "forward", lambda self, x: x)
            torch.manual_seed(0)
            kind = Sharper if is_patched and patched == "subclass" else transformer.Transformer
            model = kind(ModelConfig(layers=1, d_model=16, d_ff=16, heads=2), VOCAB).eval()
            if is_patched and patched == "instance":
                model.decoder[0].feed_forward.forward = lambda x: x
            return token_nll(model, model(rows, rows), rows.ids).sum().item()

    rows = pack(sentences(5, 3))
    assert nll(True, "1") == pytest.approx(nll(True, "0"), rel=1e-5)
    assert nll(True, "1") != pytest.approx(nll(False, "1"), rel=1e-3)
