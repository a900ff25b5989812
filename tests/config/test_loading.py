import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ablations import UserError, load_config
from ablations.config.changes import apply_changes, parse_overrides
from ablations.config.schema import DEFAULTS, Config
from ablations.config.yaml_files import find_yaml, read_mapping

MINE = "extends: toy\nmodel:\n  heads: 4\ntrain:\n  lr_scale: 1e-1\n"


def changed(*arguments, base="quick"):
    return apply_changes(load_config(base), parse_overrides(arguments))


def test_the_paper_config_lists_every_key_at_its_default():
    content = read_mapping(find_yaml("paper", "config"))
    listed = {f"{name}.{key}" for name in content if name != "seed" for key in content[name]}
    assert listed | {"seed"} == set(DEFAULTS)
    assert load_config("paper") == Config()


def test_nulls_resolve_after_the_changes():
    assert changed("model.heads=1").model.head_sizes == (64, 64)
    assert changed("model.d_k=x1/4").model.head_sizes == (2, 8)
    assert changed("model.heads=3", "model.d_k=5", "model.d_v=7").model.head_sizes == (5, 7)


def test_ratios_are_exact_and_refer_to_the_base():
    config = changed("model.dropout=x3", "model.d_model=x2", "model.d_k=x1", "model.d_ff=x0.5")
    assert (config.model.dropout, config.model.d_ff) == (0.3, 128)
    assert config.model.head_sizes == (8, 16)


@pytest.mark.parametrize(
    "saved",
    [
        MINE.replace("\n", "\r\n").encode(),
        MINE.encode("utf-8-sig"),
        MINE.encode("utf-16"),
        MINE.strip().encode(),
        b"extends: toy\nmodel.heads: 4.0\ntrain.lr_scale: .1\ndecode:\n",
    ],
)
def test_a_file_means_the_same_however_it_was_saved(workdir, saved):
    (workdir / "mine.yaml").write_bytes(saved)
    assert load_config("mine.yaml") == changed("model.heads=4", "train.lr_scale=0.1", base="toy")


def test_a_local_config_comes_first_and_may_extend_its_namesake(workdir):
    (workdir / "configs").mkdir()
    (workdir / "configs/toy.yaml").write_text(MINE)
    assert load_config("toy").model.heads == 4
    assert load_config("toy").data.corpus == "toy"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model:\n  head: 4", ':2: unknown key "model.head"; did you mean "model.heads"?'),
        ("train:\n  dropout: 0", ':2: unknown key "train.dropout"; did you mean "model.dropout"?'),
        ("modle:\n  heads: 4", ':1: unknown key "modle"; did you mean "model"?'),
        ("\nmodel:\n  dropout: 1.5", ':3: "model.dropout" cannot be 1.5; it should be less than 1'),
        ("model:\n  heads: 7", ':2: "model.heads" (7) does not divide "model.d_model" (512)'),
        ("model:\n  heads: true", ':2: "model.heads" cannot be true'),
        ("model:\n  heads: 2.5", ':2: "model.heads" cannot be 2.5'),
        ("model:\n  window: 0", ':2: "model.window" cannot be 0'),
        ("train:\n  lr_scale: .nan", ':2: "train.lr_scale" cannot be NaN'),
        ("model:\n  positions: learnt", ':2: "model.positions" cannot be "learnt"; did you mean'),
        ("model:\n  window: x2", ':2: "model.window" cannot be x2 of the base\'s null'),
        ("model:\n  layers: x1/4", ':2: "model.layers" cannot be x1/4 of the base\'s 6, which is'),
        ("train:\n  average_last: 99", ':2: "train.average_last" is 99, but 100000 steps leave 67'),
        ("train:\n  lr: 1", ':2: unknown key "train.lr"; did you mean "train.lr_scale"?'),
        (
            "model.window: none",
            ':1: "model.window" cannot be "none"; it should be a valid integer, or null',
        ),
        ("model: 3", ':1: "model" is a section'),
        ("model.heads: 2\nmodel:\n  heads: 4", ':3: "model.heads" is also set at mine.yaml:1'),
        ("seed: 1\nseed: 2", ":2: not valid YAML"),
        ("model:\n\theads: 4", ":2: not valid YAML"),
        ("extends: quik", ':1: unknown config "quik"; did you mean "quick"?'),
        ("", ":1: expected lines of `key: value`"),
    ],
)
def test_a_mistake_is_refused_with_its_line(workdir, text, message):
    (workdir / "mine.yaml").write_text(text)
    with pytest.raises(UserError, match=re.escape(f"mine.yaml{message}")):
        load_config("mine.yaml")


def test_configs_may_not_extend_each_other(workdir):
    (workdir / "a.yaml").write_text("extends: b.yaml")
    (workdir / "b.yaml").write_text("extends: a")
    with pytest.raises(UserError, match="extends this file too"):
        load_config("a.yaml")


@given(st.sampled_from(sorted(DEFAULTS)), st.text("x01/.-e[]{}:,'!&*? nul", max_size=8) | st.text())
def test_any_override_is_applied_or_refused_by_name(key, text):
    try:
        config = apply_changes(Config(), parse_overrides([f"{key}={text}"]))
    except UserError as error:
        assert key in str(error)
    else:
        assert all(config.flat()[other] == DEFAULTS[other] for other in DEFAULTS if other != key)


@pytest.mark.parametrize(
    ("key", "advice"),
    [
        ("train.optimiser", 'did you mean "train.optimizer"'),
        ("model.label_smoothing", 'did you mean "train.label_smoothing"'),
        ("train.lr", 'did you mean "train.lr_scale"'),
        ("train.momentum", "the keys of train are steps, batch_tokens"),
        ("model.experts", "the keys of model are layers, d_model"),
        ("gpus", "a key begins with its section"),
        ("extra.my-key", "as the plug-in's constructor does"),
    ],
)
def test_an_unknown_key_gets_a_suggestion_only_when_one_is_close(key, advice):
    with pytest.raises(UserError, match=advice):
        load_config("toy", {key: 1})
