from typing import Literal, get_args, get_origin

import pytest

from ablations import load_config
from ablations.config.identity import run_id, variant_name
from ablations.config.schema import DEFAULTS, ModelConfig, TrainConfig
from ablations.data.corpora import fingerprint


def id_of(name, overrides=None):
    config = load_config(name, overrides)
    return run_id(config, fingerprint(config.data))


def test_the_shipped_configs_keep_their_ids():
    """Stored records are found by these. A config that must change needs a revision."""
    assert {name: id_of(name) for name in ("paper", "multi30k", "quick", "toy")} == {
        "paper": "8f4274ced2ce",
        "multi30k": "9d4d8cfbe347",
        "quick": "2aed6726982f",
        "toy": "e8bcc2846409",
    }


def test_spelling_is_not_part_of_an_id():
    same = {"model.d_k": 8, "model.d_v": "x1", "model.heads": 8.0, "data.test": True}
    assert id_of("quick", same) == id_of("quick")
    assert len({id_of("quick", {"model.dropout": zero}) for zero in (0, 0.0, -0.0, "0e0")}) == 1


def test_every_setting_is_part_of_an_id():
    others = {"data.corpus": "toy", "model.window": 3}
    for name, section in (("model", ModelConfig), ("train", TrainConfig)):
        for key, field in section.model_fields.items():
            if get_origin(field.annotation) is Literal:
                others[f"{name}.{key}"] = get_args(field.annotation)[-1]
    others |= {"train.clip_norm": 1, "train.weight_decay": 0.1, "model.attention_dropout": 0.1}
    others |= {"data.max_ratio": 2, "data.train_fraction": 0.5}
    others |= {"data.tokenizer": "char", "data.dev_size": 9, "decode.min_length": 0}
    others |= {"data.dev_sets": "val", "model.qk_norm": True, "model.bias": False}
    others |= {"model.norm_type": "rms", "model.kv_heads": 2, "train.optimizer": "muon"}
    others |= {"train.beta1": 0.5, "train.beta2": 0.5, "train.peak_lr": 0.1}
    others |= dict.fromkeys(("model.feed_forward", "model.attention", "train.loss"), "own:Part")
    fixed = {"data.source", "data.target", "data.test", "model.encoder_layer"}
    # These count only with their layer, or with a user's files; each has tests beside those.
    for section, names in (
        ("model", "window_in kernel rank chunk hashes span global_tokens stride max_relative"),
        ("data", "train dev subwords columns header delimiter quoted encoding check"),
    ):
        fixed |= {f"{section}.{name}" for name in names.split()}
    changes = [{key: others.get(key, "x2")} for key in DEFAULTS.keys() - fixed]
    changes += [{}, {"data.source": "de", "data.target": "en"}]
    assert len({id_of("quick", change) for change in changes}) == len(changes)


@pytest.mark.parametrize(
    ("overrides", "name"),
    [
        ({"seed": 5, "model.d_k": 8}, "base"),
        ({"model.heads": 1}, "heads=1"),
        ({"model.heads": 1, "model.d_k": 8}, "heads=1 d_k=8"),
        ({"model.positions": "none", "decode.beam": 1}, "positions=none beam=1"),
    ],
)
def test_a_variant_is_named_by_what_was_changed(overrides, name):
    assert variant_name(load_config("quick"), load_config("quick", overrides)) == name
