"""The keys of layer types and windows: when they count, and what they are called."""

import pytest

from ablations import UserError, load_config
from ablations.config.changes import apply_changes, read_changes
from ablations.config.identity import run_id, variant_changes, variant_name
from ablations.config.schema import LAYER_KEYS, Config

OWN_KEYS = sorted({key for keys in LAYER_KEYS.values() for key in keys})


def changed(base, **keys):
    return apply_changes(base, read_changes({"model": keys}, "test"))


def id_of(**keys):
    return run_id(changed(Config(), **keys), "data")


@pytest.mark.parametrize("layer", [*LAYER_KEYS, "my.layers:Mine"])
def test_a_key_is_in_an_id_only_if_the_layer_reads_it(layer):
    plain = id_of(encoder_layer=layer)
    counted = [key for key in OWN_KEYS if id_of(encoder_layer=layer, **{key: 7}) != plain]
    assert counted == sorted(LAYER_KEYS.get(layer, OWN_KEYS))


def test_windows_that_restrict_the_same_attentions_share_an_id():
    places = "both", "encoder", "decoder"
    assert {id_of(window_in=place) for place in places} == {id_of()}
    assert len({id_of(window=3, window_in=place) for place in places} | {id_of()}) == 4
    both, encoder, decoder = (id_of(encoder_layer="gru", window=3, window_in=p) for p in places)
    assert both == decoder != encoder == id_of(encoder_layer="gru")


@pytest.mark.parametrize(
    ("base", "changes", "name"),
    [
        ({}, {"kernel": 5, "window_in": "encoder"}, "base"),
        ({}, {"encoder_layer": "conv", "kernel": "x2"}, "encoder_layer=conv kernel=6"),
        ({"kernel": 5}, {}, "base"),
        ({"kernel": 5}, {"encoder_layer": "conv", "kernel": "x2"}, "encoder_layer=conv kernel=10"),
        ({"kernel": 5}, {"encoder_layer": "conv", "kernel": 3}, "encoder_layer=conv kernel=3"),
        ({"encoder_layer": "conv", "kernel": 5}, {"encoder_layer": "gru"}, "encoder_layer=gru"),
        ({"window_in": "encoder"}, {"window": 3}, "window=3"),
        ({"window": 3, "window_in": "encoder"}, {"window": None}, "window=null"),
        ({"window": 3, "window_in": "encoder"}, {"encoder_layer": "gru"}, "encoder_layer=gru"),
        (
            {"window": 3, "window_in": "encoder"},
            {"encoder_layer": "gru", "window_in": "decoder"},
            "window_in=both encoder_layer=gru",
        ),
    ],
)
def test_a_variant_is_named_by_the_changes_that_matter(base, changes, name):
    base = changed(Config(), **base)
    variant = changed(base, **changes).resolved()
    assert variant_name(base, variant) == name
    again = apply_changes(base, read_changes(variant_changes(base, variant), "test"))
    assert again.resolved() == variant == variant.resolved()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"encoder_layer": "lsmt"}, 'did you mean "lstm"'),
        ({"encoder_layer": ["lstm", "gru"]}, "cannot be"),
        ({"encoder_layer": "my_layers.Mine"}, "as module:Class"),
        ({"encoder_layer": "my_layers.py:Mine"}, "as module:Class"),
        ({"encoder_layer": "src/my_layers:Mine"}, "as module:Class"),
        ({"encoder_layer": "my_layers:"}, "as module:Class"),
        ({"positions": "rotary", "heads": 64}, "d_k is 1"),
        ({"attention_dropout": 1}, "less than 1"),
    ],
)
def test_bad_values_say_what_to_write(keys, message):
    with pytest.raises(UserError, match=message):
        load_config("toy", {"model": keys})
