"""Whole sub-layers in C equal the modules that they stand in for."""

import pytest
import torch
from models import assert_near, pack, sentences, small_model
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from ablations.config.schema import DecodeConfig, TrainConfig
from ablations.model import fast
from ablations.model.beam_search import beam_search
from ablations.model.fast import kernels as c_kernels
from ablations.model.loss import label_smoothed_loss

VARIANTS = [
    {},
    {"d_model": 64, "heads": 16, "d_ff": 300},
    {"d_model": 27, "heads": 3, "d_v": 5, "d_ff": 21, "bias": False, "tie": "none"},
    {"norm": "pre", "norm_type": "rms", "activation": "swiglu", "positions": "rotary", "d_ff": 21},
    {"activation": "gelu", "window": 4, "heads": 16, "d_k": 9, "d_v": 2},
    {"activation": "geglu", "norm": "pre", "positions": "alibi"},
]


@pytest.fixture
def calls(kernels, monkeypatch):
    """Return the names of the kernels that get called."""
    if not c_kernels.multiplies(torch.empty(1, 1)):
        pytest.skip("the products in C are for x86")
    names, call = [], c_kernels.call
    monkeypatch.setattr(c_kernels, "call", lambda *args: names.append(args[0]) or call(*args))
    return names


def model_with(silenced, **changes):
    """A negative bias leaves few of the ReLU's units active, as training does."""
    model = small_model(**changes).train()
    for layer in (*model.encoder, *model.decoder):
        if silenced and layer.feed_forward.inner.bias is not None:
            layer.feed_forward.inner.bias.data -= 0.8
    return model


def loss_and_gradients(model, source, target):
    torch.manual_seed(1)
    loss = label_smoothed_loss(model, model(source, target), target.ids, TrainConfig())
    return [loss, *torch.autograd.grad(loss, list(model.parameters()))]


def batch():
    return pack(sentences(*range(1, 26)), 8), pack(sentences(*range(26, 1, -1)), 8)


@pytest.mark.parametrize("silenced", [False, True])
@pytest.mark.parametrize("changes", VARIANTS, ids=str)
def test_they_equal_the_plain_model_in_double_precision(calls, changes, silenced):
    model, inputs = model_with(silenced, dropout=0, **changes), batch()
    ours = loss_and_gradients(model, *inputs)
    assert {"sublayers_backward", "projected_loss", "embed_backward"} <= set(calls)
    calls.clear()
    assert_near(ours, loss_and_gradients(model.double(), *inputs), 1e-4)
    assert not calls


@pytest.mark.parametrize("norm", ["post", "pre"])
def test_they_drop_the_same_units_as_the_modules(calls, monkeypatch, norm):
    model, inputs = model_with(False, dropout=0.3, norm=norm), batch()
    ours, state = loss_and_gradients(model, *inputs), torch.get_rng_state()
    assert calls.count("sublayers_forward") == 2
    for form in ("stack", "sublayer", "embed"):
        monkeypatch.setattr(fast, form, lambda *_: None)
    assert_near(ours, loss_and_gradients(model, *inputs), 1e-4)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("silenced", [False, True])
def test_threads_do_not_change_a_gradient(calls, silenced):
    model, inputs = model_with(silenced, **VARIANTS[1]), batch()
    torch.set_num_threads(3)
    several = loss_and_gradients(model, *inputs)
    torch.set_num_threads(1)
    assert all(map(torch.equal, several, loss_and_gradients(model, *inputs)))


def test_a_graph_that_is_kept_gives_the_same_gradients_twice(calls):
    model = model_with(True)
    total, weights = model(*batch()).square().sum(), list(model.parameters())
    first, second = (torch.autograd.grad(total, weights, retain_graph=True) for _ in range(2))
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize("silenced", [False, True])
def test_a_diverged_unit_shows_in_the_loss(calls, silenced):
    model = model_with(silenced)
    model.decoder[0].feed_forward.inner.bias.data[3] = torch.nan
    assert loss_and_gradients(model, *batch())[0].isnan()


def test_a_hook_on_any_module_is_called(calls):
    model, rows, seen = small_model(layers=1), pack(sentences(3)), []
    for name, module in model.named_modules():
        if type(module) is not nn.ModuleList:
            with module.register_forward_hook(lambda *_, name=name: seen.append(name)):
                model(rows, rows)
            assert name in seen


def test_a_count_of_operations_sees_the_products(calls):
    states, weight, labels = torch.randn(5, 8), torch.randn(7, 8), torch.full((5,), 4)
    with FlopCounterMode(display=False) as counter:
        fast.projected_loss(states, weight, labels, 0.1)
    assert counter.get_total_flops() >= 2 * 5 * 7 * 8


def test_a_module_of_another_size_is_not_read_past_its_end(calls):
    model, rows = small_model(layers=1), pack(sentences(3))
    model.encoder[0].feed_forward.inner = nn.Linear(8, 40)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        model(rows, rows)


@pytest.mark.parametrize("changes", [{"d_k": 8}, {"d_k": 3, "d_v": 6, "positions": "rotary"}])
def test_a_cache_of_interleaved_heads_gives_the_plain_translations(calls, changes):
    model, source = small_model(heads=8, output_gain=4, **changes), pack(sentences(9, 2, 140))
    decode = DecodeConfig(max_extra=2)
    assert beam_search(model, source, decode) == beam_search(model.double(), source, decode)


@pytest.mark.parametrize(("rows", "vocab", "k"), [(1, 7, 4), (37, 64, 0), (70, 1003, 5)])
def test_the_best_logits_equal_those_of_the_whole_product(calls, rows, vocab, k):
    states, weight = torch.randn(rows, 12), 3 * torch.randn(vocab, 12)
    log_totals, values, ids = fast.top_logits(states, weight, 3, k)
    right = (states @ weight.T)[:, 3:].topk(k)
    torch.testing.assert_close(log_totals, (states @ weight.T).logsumexp(-1))
    torch.testing.assert_close(values, right.values)
    assert torch.equal(ids, right.indices + 3)
