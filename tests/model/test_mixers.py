"""Each layer type against a plain form, written from its definition for one sentence."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from models import assert_near, value_and_gradients
from torch import nn
from torch.nn import functional as F

from ablations.config.schema import LAYER_KEYS, ModelConfig
from ablations.config.tokens import MAX_PIECES
from ablations.model.fast import fused_attention
from ablations.model.packing import Layout
from ablations.model.transformer import EncoderLayer

ATTENTIONS = ["attention", "linformer", "reformer", "longformer", "sparse"]


def encoder_mixer(config, depth=0):
    return EncoderLayer(config, depth).self_attention


def turned(x):
    """Apply rotary positions to (n, h, d_k), as a product of complex numbers."""
    pairs = x.shape[-1] // 2
    angles = torch.arange(len(x))[:, None, None] * 10000 ** (-torch.arange(pairs).double() / pairs)
    z = torch.complex(x[..., :pairs], x[..., pairs : 2 * pairs]) * torch.exp(1j * angles)
    return torch.cat([z.real, z.imag, x[..., 2 * pairs :]], dim=-1)


def in_window(i, j, r):
    return (j >= i - r // 2) & (j <= i + math.ceil(r / 2) - 1)


def found_by_hashing(layer, config, Q):
    n, c = len(Q), config.chunk
    bits = max(0, math.floor(math.log2(2 * n / c)))
    visible = torch.zeros(config.heads, n, n, dtype=torch.bool)
    for head, rounds in enumerate(layer.planes):
        for planes in rounds:
            sides = (Q[:, head] @ planes[:bits].T > 0).tolist()
            bucket = torch.tensor([sum(s << bit for bit, s in enumerate(row)) for row in sides])
            order = sorted(range(n), key=bucket.tolist().__getitem__)
            chunk = torch.tensor([order.index(i) // c for i in range(n)])
            behind = chunk[:, None] - chunk
            visible[head] |= (bucket[:, None] == bucket) & (behind >= 0) & (behind <= 1)
    itself = torch.eye(n, dtype=torch.bool)
    visible &= ~itself
    return visible | (itself & ~visible.any(-1, keepdim=True))


def plain_attention(layer, config, x):
    n, kind, (d_k, d_v) = len(x), config.encoder_layer, config.head_sizes
    i, j = torch.arange(n)[:, None], torch.arange(n)
    Q = layer.query(x).view(n, -1, d_k)
    if kind == "reformer":
        K, V = Q / (Q.square().mean(-1, keepdim=True) + 1e-6).sqrt(), layer.value(x)
    else:
        K, V = layer.key_value(x).tensor_split([config.heads * d_k], dim=1)
    K, V = K.reshape(n, -1, d_k), V.reshape(n, -1, d_v)
    if config.positions == "rotary":
        Q, K = turned(Q), turned(K)
    visible = torch.tensor(True)
    if kind == "linformer":
        E = layer.mixtures[j % MAX_PIECES] * math.sqrt(config.d_model / n)
        K, V = (torch.einsum("jr,jhd->rhd", E, each) for each in (K, V))
    elif kind == "reformer":
        visible = found_by_hashing(layer, config, Q)
    elif kind == "longformer":
        g = config.global_tokens
        visible = in_window(i, j, config.span) | (i < g) | (j < g)
    elif kind == "sparse":
        stride = config.stride or math.ceil(math.sqrt(n))
        visible = ((i - j).abs() < stride) | ((i - j) % stride == 0)
    elif config.window:
        visible = in_window(i, j, config.window)
    scores = torch.einsum("ihd,jhd->hij", Q, K) / math.sqrt(d_k)
    weights = scores.masked_fill(~visible, -torch.inf).softmax(-1)
    return torch.einsum("hij,jhd->ihd", weights, V).flatten(1)


def plain_recurrence(layer, config, x):
    """Run torch's own bidirectional network, which has no padding to mind here."""
    kind = {"lstm": nn.LSTM, "gru": nn.GRU}[config.encoder_layer]
    network = kind(config.d_model, math.ceil(config.d_model / 2), bidirectional=True).double()
    weights = dict(layer.rightwards.named_parameters())
    weights |= {f"{name}_reverse": weight for name, weight in layer.leftwards.named_parameters()}
    return torch.func.functional_call(network, weights, x, strict=True)[0]


def plain_convolution(layer, config, x, depth):
    k, d = config.kernel, config.d_model
    gap = max(2, math.ceil(k / 2)) ** depth if config.encoder_layer == "conv_dilated" else 1
    padded = F.pad(x.T, (k // 2 * gap, (math.ceil(k / 2) - 1) * gap))
    filters = layer.taps.weight.view(d, k, d).mT
    return F.conv1d(padded, filters, layer.taps.bias, dilation=gap).T.relu()


def by_definition(layer, config, x, depth):
    if config.encoder_layer in ATTENTIONS:
        return layer.out(plain_attention(layer, config, x))
    if config.encoder_layer in ("lstm", "gru"):
        return layer.out(plain_recurrence(layer, config, x))
    return layer.out(plain_convolution(layer, config, x, depth))


def small(kind, **changes):
    sizes = {"d_model": 7, "heads": 2, "d_k": 5, "d_v": 3}
    return ModelConfig(encoder_layer=kind, **sizes | changes)


def check(config, lengths, *, depth=0, fused=True, device="cpu"):
    """Compare the outputs and every gradient with the definition's. Filler rows are huge."""
    layer, layout = encoder_mixer(config, depth).eval(), Layout.of(lengths, 8)
    layer.fast, real = fused, sum(lengths)
    x = torch.randn(len(layout.position), config.d_model)
    x[real:] = 1e3

    def run(function, x):
        leaf = x.clone().requires_grad_()
        out = function(leaf)
        mix = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
        return [out, *torch.autograd.grad(out, [leaf, *layer.parameters()], mix)]

    layer.to(device)
    for network in layer.modules():  # cuDNN has no gradient in eval mode
        if isinstance(network, nn.RNNBase):
            network.train()
    ours = run(lambda x: layer(x, layout.to(device))[:real], x.to(device))
    ours = [each.detach().clone() for each in ours]
    layer.cpu().double()
    right = run(
        lambda x: torch.cat(
            [by_definition(layer, config, rows, depth) for rows in x[:real].split(lengths)]
        ),
        x.double(),
    )
    assert_near(ours, right, 5e-4 if device == "cpu" else 5e-3)


@pytest.mark.parametrize("kind", LAYER_KEYS)
@settings(max_examples=25)
@given(
    lengths=st.lists(st.integers(1, 30), min_size=1, max_size=4),
    keys=st.fixed_dictionaries(
        {key: st.integers(1, 9) for key in ("kernel", "rank", "chunk", "span")}
        | {key: st.integers(1, 3) for key in ("hashes", "global_tokens")}
        | {key: st.none() | st.integers(1, 12) for key in ("stride", "window")}
        | {"positions": st.sampled_from(["sinusoidal", "rotary"])}
    ),
    depth=st.integers(0, 3),
    fused=st.booleans(),
)
def test_each_type_equals_its_definition(kind, lengths, keys, depth, fused):
    torch.manual_seed(0)
    check(small(kind, **keys), lengths, depth=depth, fused=fused)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("kind", LAYER_KEYS)
def test_a_sentence_may_be_longer_than_any_in_training(kind, fused):
    check(small(kind, window=6, positions="rotary"), [3, MAX_PIECES + 9], depth=2, fused=fused)


def test_longformer_gives_the_same_in_slices(monkeypatch):
    monkeypatch.setitem(fused_attention.WORTH_SLICING, "cpu", 0)
    monkeypatch.setitem(fused_attention.SLICE, "cpu", 1000)
    check(small("longformer", global_tokens=3), [2, 140, 11])


@pytest.mark.parametrize("kind", ["reformer", "longformer", "sparse", "attention"])
def test_settings_far_beyond_the_sentence_cost_nothing(kind):
    huge = dict.fromkeys(("window", "chunk", "span", "global_tokens", "stride"), 2**31 - 1)
    check(small(kind, **huge), [9, 140])


def test_a_dilation_far_beyond_the_sentence_leaves_the_centre_tap():
    layer, x = encoder_mixer(small("conv_dilated"), depth=80), torch.randn(5, 7)
    alone = torch.cat([layer(row[None], Layout.of([1])) for row in x])
    torch.testing.assert_close(layer(x, Layout.of([5])), alone)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", LAYER_KEYS)
def test_cuda_equals_the_definition(kind):
    for lengths in ([30, 1, 17], [3, 300]):
        check(small(kind, window=6, positions="rotary"), lengths, depth=1, device="cuda")


@pytest.mark.parametrize("kind", ["reformer", "longformer", "sparse"])
def test_the_defaults_hide_much_of_a_short_sentence(kind):
    layer, layout = encoder_mixer(small(kind, heads=1)).eval(), Layout.of([14])
    jacobian = torch.autograd.functional.jacobian(lambda x: layer(x, layout), torch.randn(14, 7))
    assert 0.2 < jacobian.abs().sum((1, 3)).bool().float().mean() < 0.7


def test_reformer_hashes_anew_in_training_alone():
    layer, x, layout = encoder_mixer(small("reformer")), torch.randn(20, 7), Layout.of([20])
    assert not torch.equal(layer(x, layout), layer(x, layout))
    loaded = encoder_mixer(small("reformer"))
    loaded.load_state_dict(layer.state_dict())
    assert torch.equal(layer.eval()(x, layout), loaded.eval()(x, layout))


@pytest.mark.parametrize(("n", "window"), [(20, None), (20, 5), (130, None), (130, 5)])
@pytest.mark.parametrize("kind", ["attention", "reformer", "longformer", "sparse"])
def test_attention_dropout_drops_single_weights_and_scales_up_the_rest(kind, n, window):
    layer = encoder_mixer(small(kind, heads=4, window=window, attention_dropout=0.25))
    q, kv = layer.project(torch.randn(n, 7), torch.arange(n))
    one_hot = torch.cat([kv[:, :20], torch.eye(n).repeat(1, 4)], dim=1)

    def weights(p):
        layer.dropout.p = p
        torch.manual_seed(1)  # for the same hashes
        return layer.mix(q, one_hot, Layout.of([n]))

    dropped, whole = weights(0.25), weights(0.0)
    kept = dropped > 0
    torch.testing.assert_close(dropped[kept], whole[kept] / 0.75, rtol=1e-3, atol=1e-6)
    assert kept[whole > 0].float().mean().item() == pytest.approx(0.75, abs=0.07)


def test_linformer_drops_the_weight_of_a_mixture():
    layer = encoder_mixer(small("linformer", rank=1, attention_dropout=0.25))
    layout = Layout.of([200])
    inputs = layer.project(torch.randn(200, 7), layout.position)
    ratios = layer.mix(*inputs, layout) / layer.eval().mix(*inputs, layout)
    assert set(ratios.mul(3).round().flatten().tolist()) == {0, 4}
    assert (ratios == 0).float().mean().item() == pytest.approx(0.25, abs=0.07)


@pytest.mark.parametrize("window", [None, 4])
def test_rotary_attention_knows_distances_but_not_places(window):
    layer = encoder_mixer(small("attention", positions="rotary", window=window))
    x, layout = torch.randn(9, 7), Layout.of([9])

    def at(position):
        return value_and_gradients(lambda x: layer.mix(*layer.project(x, position), layout), x)

    assert_near(at(layout.position + 1000), at(layout.position), 1e-3)
    assert not torch.allclose(at(2 * layout.position)[0], at(layout.position)[0], atol=1e-2)
