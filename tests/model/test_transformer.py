import math

import pytest
import torch
from models import VOCAB, assert_near, pack, sentences, small_model
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from ablations.config.schema import LAYER_KEYS, TrainConfig
from ablations.config.tokens import BOS, MAX_PIECES, PAD
from ablations.model.loss import label_smoothed_loss
from ablations.model.packing import AttentionPattern
from ablations.model.transformer import count_parameters, sinusoids


def torch_names(layer):
    """Return our layer's weights under the names of torch's own layer, still tied to ours."""
    weights = {}
    for ours, theirs in [("self_attention", "self_attn"), ("cross_attention", "multihead_attn")]:
        if attention := getattr(layer, ours, None):
            for kind in ("weight", "bias"):
                parts = [getattr(attention.query, kind), getattr(attention.key_value, kind)]
                weights[f"{theirs}.in_proj_{kind}"] = torch.cat(parts)
                weights[f"{theirs}.out_proj.{kind}"] = getattr(attention.out, kind)
    modules = {"linear1": layer.feed_forward.inner, "linear2": layer.feed_forward.out}
    modules |= {f"norm{i + 1}": residual.norm for i, residual in enumerate(layer.residuals)}
    for name, module in modules.items():
        weights |= {f"{name}.weight": module.weight, f"{name}.bias": module.bias}
    return weights


def loss_by_torch_layers(model, sources, targets):
    c = model.config
    options = {"dropout": 0.0, "batch_first": True, "norm_first": c.norm == "pre"}
    encoder = nn.TransformerEncoderLayer(c.d_model, c.heads, c.d_ff, **options)
    decoder = nn.TransformerDecoderLayer(c.d_model, c.heads, c.d_ff, **options)
    source, labels, shifted = (
        pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=PAD)
        for rows in (sources, targets, [[BOS, *row[:-1]] for row in targets])
    )
    memory, x = (
        model.embedding(ids) * math.sqrt(c.d_model) + sinusoids(ids.shape[1], c.d_model, "cpu")
        for ids in (source, shifted)
    )
    padding, future = source == PAD, torch.ones(x.shape[1], x.shape[1]).triu(1).bool()
    for layer in model.encoder:
        masks = {"src_key_padding_mask": padding}
        memory = torch.func.functional_call(encoder, torch_names(layer), memory, masks, strict=True)
    memory = model.encoder_norm(memory)
    for layer in model.decoder:
        masks = {"tgt_mask": future, "memory_key_padding_mask": padding}
        x = torch.func.functional_call(decoder, torch_names(layer), (x, memory), masks, strict=True)
    logits = model.decoder_norm(x) @ model.embedding.weight.T
    return F.cross_entropy(
        logits.mT, labels, ignore_index=PAD, label_smoothing=0.1, reduction="sum"
    )


def loss_and_gradients(model, loss):
    return [loss, *torch.autograd.grad(loss, list(model.parameters()))]


def our_loss(model, sources, targets, multiple=1):
    target = pack(targets, multiple)
    states = model(pack(sources, multiple), target)
    return label_smoothed_loss(model, states, target.ids, TrainConfig(label_smoothing=0.1))


@pytest.mark.parametrize("norm", ["post", "pre"])
@pytest.mark.parametrize("heads", [1, 4, 12])
def test_equals_torchs_layers_in_loss_and_gradient(each_path, norm, heads):
    model = small_model(norm=norm, heads=heads)
    sources, targets = sentences(5, 19, 1, 9), sentences(7, 3, 18, 1)
    ours = loss_and_gradients(model, our_loss(model, sources, targets, multiple=16))
    theirs = loss_and_gradients(model, loss_by_torch_layers(model, sources, targets))
    assert_near(ours, theirs, 1e-3)


@pytest.mark.parametrize("norm", ["post", "pre"])
def test_bf16_stays_near_fp32(each_path, norm):
    model = small_model(norm=norm)
    sources, targets = sentences(5, 19, 9), sentences(7, 3, 18)
    with torch.autocast("cpu", torch.bfloat16):
        rough = our_loss(model, sources, targets, multiple=64)
    rough, exact = (
        loss_and_gradients(model, loss) for loss in (rough, our_loss(model, sources, targets))
    )
    assert_near(rough[:1], exact[:1], 5e-3)
    assert_near(*([torch.cat([g.flatten() for g in both[1:]])] for both in (rough, exact)), 0.06)


def test_sinusoids_follow_the_papers_formula():
    table = sinusoids(50, 7, "cpu")
    for position, column in [(0, 0), (0, 1), (3, 2), (49, 5), (17, 6)]:
        angle = position / 10000 ** (column // 2 * 2 / 7)
        right = math.cos(angle) if column % 2 else math.sin(angle)
        assert table[position, column].item() == pytest.approx(right, abs=1e-5)


def influences(function, row):
    """Return (outputs, inputs), which is True where changing an input changes an output."""
    before, columns = function(row), []
    for i, piece in enumerate(row):
        changed = [*row[:i], 4 if piece != 4 else 5, *row[i + 1 :]]
        columns.append((function(changed) != before).any(-1))
    return torch.stack(columns, dim=1)


@pytest.mark.parametrize("window", [None, 1, 2, 3, 4, 9])
def test_a_position_sees_its_window_and_never_the_future(each_path, window):
    model, (row, other) = small_model(layers=1, window=window), sentences(21, 12)
    i, j = torch.arange(21)[:, None], torch.arange(21)
    r = window or 99
    encoder = influences(lambda row: model.encode(pack([row])), row)
    assert torch.equal(encoder, (j >= i - r // 2) & (j <= i + math.ceil(r / 2) - 1))
    decoder = influences(lambda row: model(pack([other]), pack([row])), row)
    assert torch.equal(decoder, (j + 1 >= i - r // 2) & (j + 1 <= i))  # piece j is input j + 1
    assert influences(lambda row: model(pack([row]), pack([other])), row).all()


@pytest.mark.parametrize("window", [None, 3])
def test_a_sentence_sees_neither_its_neighbours_nor_padding(each_path, window):
    model = small_model(window=window, d_k=3, d_v=5)
    sources, targets = sentences(2, 17, 6), sentences(20, 2, 5)
    together = loss_and_gradients(model, our_loss(model, sources, targets, multiple=64))
    alone = sum(our_loss(model, [s], [t]) for s, t in zip(sources, targets, strict=True))
    assert_near(together, loss_and_gradients(model, alone), 1e-3)


@pytest.mark.parametrize("positions", ["sinusoidal", "learned", "none"])
def test_only_positions_tell_the_encoder_about_order(positions):
    model, (row,) = small_model(positions=positions), sentences(8)
    forwards, backwards = model.encode(pack([row])), model.encode(pack([row[::-1]]))
    assert torch.allclose(forwards, backwards.flip(0), atol=1e-5) == (positions == "none")


def test_a_sentence_may_outrun_the_learned_positions():
    model, rows = small_model(positions="learned"), sentences(MAX_PIECES + 9)
    assert model(pack(rows), pack(rows)).isfinite().all()


def test_dropout_acts_in_training_alone(each_path):
    model, rows = small_model(dropout=0.3), pack(sentences(6, 9))
    assert torch.equal(model(rows, rows), model(rows, rows))
    model.train()
    assert not torch.equal(model(rows, rows), model(rows, rows))


def test_parameters_are_counted_without_building_them():
    model = small_model(positions="learned", norm="pre", d_k=2)
    assert count_parameters(model.config, VOCAB) == sum(p.numel() for p in model.parameters())


@pytest.mark.parametrize("place", ["encoder", "decoder"])
def test_a_window_may_restrict_one_stack_alone(place):
    model, (row, other) = small_model(layers=1, window=3, window_in=place), sentences(9, 4)
    encoder = influences(lambda row: model.encode(pack([row])), row)
    decoder = influences(lambda row: model(pack([other]), pack([row])), row)
    assert (encoder[-1, 0], decoder[-1, 0]) == (place != "encoder", place != "decoder")


def test_rotary_positions_act_in_self_attention_alone():
    rotary, plain = small_model(positions="rotary"), small_model(positions="none")
    plain.load_state_dict(rotary.state_dict())
    long, short = pack(sentences(9)), pack(sentences(1))
    assert not torch.allclose(rotary(long, short), plain(long, short), atol=1e-3)
    assert not torch.allclose(rotary(short, long), plain(short, long), atol=1e-3)
    for model in (rotary, plain):  # with a window of 1, only cross-attention has a choice
        for layer in (*model.encoder, *model.decoder):
            layer.self_attention.pattern = AttentionPattern(0, 0)
    torch.testing.assert_close(rotary(long, long), plain(long, long))


@pytest.mark.parametrize("length", [6, 130])
@pytest.mark.parametrize("name", ["encoder.0.self", "decoder.0.self", "decoder.0.cross"])
def test_attention_dropout_acts_in_each_attention_in_training_alone(name, length):
    model = small_model(layers=1, dropout=0, attention_dropout=0.3)
    rows = pack(sentences(length, 3))
    assert torch.equal(model(rows, rows), model(rows, rows))
    model.get_submodule(f"{name}_attention").train()
    assert not torch.equal(model(rows, rows), model(rows, rows))


@pytest.mark.parametrize("lengths", [[1], [5, 19, 2]])
@pytest.mark.parametrize("kind", LAYER_KEYS)
def test_every_weight_of_every_layer_type_gets_a_gradient_in_bf16(kind, lengths):
    """DDP waits for each. The step must also repeat from the generator and the state alone."""
    changes = {"encoder_layer": kind, "positions": "rotary", "attention_dropout": 0.1}
    model, resumed, rows = small_model(**changes), small_model(**changes), sentences(*lengths)
    resumed.load_state_dict(model.state_dict())
    steps = []
    for each in (model, resumed):
        torch.manual_seed(1)
        with torch.autocast("cpu", torch.bfloat16):
            loss = our_loss(each.train(), rows, rows, multiple=64)
        steps.append(loss_and_gradients(each, loss))
    assert all(x.isfinite().all() and torch.equal(x, y) for x, y in zip(*steps, strict=True))
    assert count_parameters(model.config, VOCAB) == sum(p.numel() for p in model.parameters())
    with torch.autocast("cpu", torch.bfloat16):
        rough = our_loss(model.eval(), rows, rows, multiple=64)
    assert_near([rough], [our_loss(model, rows, rows)], 2e-2)
