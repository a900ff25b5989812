import pytest
import torch
from models import pack, sentences, small_model

from ablations.config.schema import LAYER_KEYS
from ablations.model.attention_maps import attention_maps

MAPPED = ("attention", "reformer", "longformer", "sparse")


@pytest.mark.parametrize("kind", LAYER_KEYS)
@torch.no_grad()
def test_the_maps_times_the_values_give_what_each_attention_gave(kind):
    model = small_model(encoder_layer=kind, positions="rotary", window=4, attention_dropout=0.5)
    source, target = pack(sentences(13), 16), pack(sentences(6), 16)
    maps = attention_maps(model.train(), source, target)
    assert model.training
    assert set(maps) == {"decoder", "cross"} | ({"encoder"} if kind in MAPPED else set())

    attentions = {
        "encoder": [layer.self_attention for layer in model.encoder],
        "decoder": [layer.self_attention for layer in model.decoder],
        "cross": [layer.cross_attention for layer in model.decoder],
    }
    values, mixed = {}, {}
    for each in (each for name in maps for each in attentions[name]):
        making_values = getattr(each, "value", None) or each.key_value
        making_values.register_forward_hook(lambda _, x, y, a=each: values.update({a: y[:, -24:]}))
        each.out.register_forward_pre_hook(lambda _, x, a=each: mixed.update({a: x[0]}))
    model.eval()(source, target)
    for name, layers in maps.items():
        queries, keys = {"encoder": (13, 13), "decoder": (6, 6), "cross": (6, 13)}[name]
        for weights, each in zip(layers, attentions[name], strict=True):
            assert weights.shape == (4, queries, keys)
            ours = torch.einsum("hij,jhd->ihd", weights, values[each][:keys].view(keys, 4, 6))
            torch.testing.assert_close(ours.flatten(1), mixed[each][:queries], atol=1e-5, rtol=0)
            torch.testing.assert_close(weights.sum(-1), torch.ones(4, queries))
