"""What came after the paper, each against torch's own module or its equation written out."""

import math

import pytest
import torch
from models import VOCAB, assert_near, pack, sentences, small_model, value_and_gradients
from torch import nn
from torch.nn import functional as F

from ablations import UserError, load_config
from ablations.config.identity import run_id, variant_name
from ablations.config.schema import LAYER_KEYS
from ablations.model.attention_maps import attention_maps
from ablations.model.packing import Layout
from ablations.model.transformer import count_parameters, rotate
from ablations.training.placement import rough_size

LENGTHS = [7, 1, 12]
ATTENTIONS = [
    {"positions": "alibi"},
    {"positions": "alibi", "heads": 3, "window": 4},
    {"positions": "relative", "max_relative": 3, "d_v": 5},
    {"positions": "relative", "window": 5, "kv_heads": 2},
    {"kv_heads": 1},
    {"kv_heads": 2, "d_k": 3, "window": 3},
    {"qk_norm": True},
    {"qk_norm": True, "kv_heads": 2, "positions": "rotary", "bias": False, "d_k": 5},
]


def by_the_equations(attention, config, x, memory, kind):
    """Return one sentence's output and weights, a head and a pair of positions at a time."""
    (d_k, d_v), h, g = config.head_sizes, config.heads, config.kv_heads or config.heads
    is_self, n, m = kind != "cross", len(x), len(memory)
    q, (k, v) = attention.query(x), attention.key_value(memory).split([g * d_k, g * d_v], dim=1)
    q, k, v = q.view(n, h, d_k), k.view(m, g, d_k), v.view(m, g, d_v)
    if config.qk_norm:
        q = F.rms_norm(q, [d_k], attention.query_norm.weight, 1e-5)
        k = F.rms_norm(k, [d_k], attention.key_norm.weight, 1e-5)
    if config.positions == "rotary" and is_self:
        q, k = (rotate(y.flatten(1), torch.arange(n), y.shape[1]).view_as(y) for y in (q, k))
    r, out, weights = config.window or 99, torch.zeros(n, h, d_v), torch.zeros(h, n, m)
    for head in range(h):
        for i in range(n):
            last = i if kind == "decoder" else i + math.ceil(r / 2) - 1
            seen = [j for j in range(m) if not is_self or i - r // 2 <= j <= last]
            keys, values = k[seen, head * g // h], v[seen, head * g // h]
            if config.positions == "relative" and is_self:
                c = config.max_relative
                rows = [max(-c, min(c, j - i)) + c for j in seen]
                keys = keys + attention.own_equation.keys[rows]
                values = values + attention.own_equation.values[rows]
            scores = keys @ q[i, head] / math.sqrt(d_k)
            if config.positions == "alibi" and is_self:
                slope = (2 ** (-8 / h)) ** (head + 1)
                scores = scores - slope * torch.tensor([abs(i - j) for j in seen])
            weights[head, i, seen] = scores.softmax(0).detach()
            out[i, head] = scores.softmax(0) @ values
    return attention.out(out.flatten(1)), weights


def attention_of(model, kind):
    layer = model.encoder[0] if kind == "encoder" else model.decoder[0]
    return layer.cross_attention if kind == "cross" else layer.self_attention


@pytest.mark.parametrize("changes", ATTENTIONS, ids=str)
@pytest.mark.parametrize("kind", ["encoder", "decoder", "cross"])
@pytest.mark.parametrize("each_path", ["c", "plain"], indirect=True)
def test_attention_follows_its_equations_in_output_and_gradient(each_path, kind, changes):
    model, layout = small_model(layers=1, **changes), Layout.of(LENGTHS)
    attention, source = attention_of(model, kind), Layout.of(LENGTHS[::-1])

    def ours(x):
        if kind == "cross":
            return attention(x, layout, x.flip(0), source, None)
        return attention(x, layout)

    def right(x):
        memories = x.flip(0).split(LENGTHS[::-1]) if kind == "cross" else x.split(LENGTHS)
        pairs = zip(x.split(LENGTHS), memories, strict=True)
        return torch.cat([by_the_equations(attention, model.config, *p, kind)[0] for p in pairs])

    x = torch.randn(sum(LENGTHS), 24)
    assert_near(value_and_gradients(ours, x), value_and_gradients(right, x), 1e-4)


@pytest.mark.parametrize("changes", ATTENTIONS, ids=str)
@torch.no_grad()
def test_the_pictures_show_the_weights_of_the_equations(changes):
    model, inputs = small_model(layers=1, **changes), {}
    for kind in ("encoder", "decoder", "cross"):
        attention_of(model, kind).register_forward_hook(
            lambda _, given, out, kind=kind: inputs.update({kind: given})
        )
    for kind, (ours,) in attention_maps(model, pack(sentences(9)), pack(sentences(7))).items():
        x, memory = inputs[kind][0], inputs[kind][2 if kind == "cross" else 0]
        _, right = by_the_equations(attention_of(model, kind), model.config, x, memory, kind)
        torch.testing.assert_close(ours, right, atol=1e-5, rtol=0)


def test_grouped_queries_are_torchs():
    attention, x = small_model(kv_heads=2).encoder[0].self_attention, torch.randn(9, 24)
    parts = attention.query(x), *attention.key_value(x).chunk(2, dim=1)
    Q, K, V = (part.view(1, 9, -1, 6).transpose(1, 2) for part in parts)
    heads = F.scaled_dot_product_attention(Q, K, V, enable_gqa=True)
    right = attention.out(heads.transpose(1, 2).reshape(9, 24))
    assert_near([attention(x, Layout.of([9]))], [right], 1e-5)


@pytest.mark.parametrize("activation", ["gelu", "swiglu", "geglu"])
def test_activations_follow_their_equations(each_path, activation):
    block = small_model(activation=activation).encoder[0].feed_forward
    assert block.out.in_features == 40

    def right(x):
        a, b = block.inner(x).tensor_split([40], dim=1)
        gate = a * (a.sigmoid() if activation == "swiglu" else (1 + (a / 2**0.5).erf()) / 2)
        return block.out(gate if activation == "gelu" else gate * b)

    x = 3 * torch.randn(70, 24)
    assert_near(value_and_gradients(block, x), value_and_gradients(right, x), 1e-5)


@pytest.mark.parametrize("place", ["post", "pre"])
@pytest.mark.parametrize("changes", [{"norm_type": "rms"}, {"bias": False}], ids=str)
def test_norms_are_torchs(each_path, place, changes):
    residual = small_model(norm=place, **changes).encoder[0].residuals[0]
    norm = nn.RMSNorm(24, 1e-5) if "norm_type" in changes else nn.LayerNorm(24, bias=False)
    norm.load_state_dict(residual.norm.state_dict())
    x, mix = 1 + torch.randn(70, 24, requires_grad=True), torch.randn(70, 24)
    ours = residual(x, torch.sin)
    right = norm(x + x.sin()) if place == "post" else x + norm(x).sin()
    assert_near(
        [ours, *torch.autograd.grad(ours, [x, residual.norm.weight], mix)],
        [right, *torch.autograd.grad(right, [x, norm.weight], mix)],
        1e-5,
    )


@pytest.mark.parametrize("layer", LAYER_KEYS)
def test_without_biases_no_layer_type_has_one(each_path, layer):
    model, rows = small_model(bias=False, norm="pre", encoder_layer=layer), pack(sentences(5))
    assert not [name for name, _ in model.named_parameters() if "bias" in name]
    assert model(rows, rows).isfinite().all()


@pytest.mark.parametrize(
    ("tie", "uses"),
    [
        ("all", [{"source", "target", "output"}]),
        ("decoder", [{"target", "output"}, {"source"}]),
        ("none", [{"target"}, {"source"}, {"output"}]),
    ],
)
def test_each_matrix_of_embeddings_serves_what_is_tied_to_it(tie, uses):
    model = small_model(tie=tie)
    logits = model.logits(model(pack([[10, 2]]), pack([[11, 2]])))
    tables = [weight for weight in model.parameters() if weight.shape == (VOCAB, 24)]
    pieces = {"source": 10, "target": 11, "output": 12}
    gradients = torch.autograd.grad(logits[-1, 12], tables)
    assert [{use for use, n in pieces.items() if each[n].any()} for each in gradients] == uses


def test_each_stack_has_its_own_depth():
    model = small_model(encoder_layers=3), small_model(decoder_layers=1)
    assert [(len(each.encoder), len(each.decoder)) for each in model] == [(3, 2), (2, 1)]


def test_the_rough_size_follows_every_factor():
    changes = {"activation": "swiglu", "kv_heads": 2, "tie": "none", "encoder_layers": 9}
    config = load_config("paper", {"model": changes})
    assert rough_size(config) == pytest.approx(count_parameters(config.model, 37000), rel=0.01)


@pytest.mark.parametrize(
    ("written", "same"),
    [
        ({"model.positions": "rope"}, {"model.positions": "rotary"}),
        ({"model.kv_heads": 8, "model.encoder_layers": 3, "model.max_relative": 4}, {}),
        ({"model.kv_heads": "x1/4"}, {"model.kv_heads": 2}),
        ({"model.encoder_layers": 2, "model.decoder_layers": "x2/3"}, {"model.layers": 2}),
        ({"model.layers": 1, "model.encoder_layers": 3}, {"model.decoder_layers": 1}),
        ({"train.peak_lr": 0.01, "train.lr_scale": 2}, {"train.peak_lr": 0.01}),
        ({"train.optimizer": "a:B", "train.beta1": 0.5}, {"train.optimizer": "a:B"}),
        ({"extra.size": 2.0, "extra.other": None}, {"extra.size": 2}),
    ],
)
def test_two_spellings_of_one_model_share_their_id_and_name(written, same):
    base, first, second = (load_config("toy", changes) for changes in ({}, written, same))
    assert run_id(first, "data") == run_id(second, "data")
    assert variant_name(base, first).replace(".0", "") == variant_name(base, second).replace(
        ".0", ""
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"kv_heads": 3}, "does not divide"),
        ({"positions": "alibi", "encoder_layer": "linformer"}, "its own form of equation 1"),
        ({"attention": "a:B", "encoder_layer": "sparse"}, "its own form of equation 1"),
        ({"attention": "a:B", "positions": "relative"}, "stands for all of equation 1"),
        ({"attention": "a:B", "attention_dropout": 0.1}, "stands for all of equation 1"),
        ({"qk_norm": True, "encoder_layer": "reformer"}, "keys are its queries"),
        ({"kv_heads": 2, "encoder_layer": "reformer"}, "keys are its queries"),
        ({"norm_type": "batch"}, "choose from layer, module:Class, rms"),
    ],
)
def test_a_factor_that_would_be_ignored_is_refused_with_the_reason(keys, message):
    with pytest.raises(UserError, match=message):
        load_config("toy", {"model": keys})
