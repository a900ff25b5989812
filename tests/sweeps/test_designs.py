"""Designs, `match` and `tune`, with made-up records whose true effects are known."""

import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from commands import run, write_tiny
from studies import add_lifelike, planned

import ablations
from ablations import UserError, api
from ablations.config.identity import TUNING_SEED
from ablations.launch.options import Options
from ablations.metrics import BLEU
from ablations.reports.lookup import find
from ablations.reports.outputs import write_tables
from ablations.store.records import Study
from ablations.sweeps import states
from ablations.sweeps.designs import parameters_of

CHANGES = {
    "RMSNorm": {"model.norm_type": "rms"},
    "SwiGLU": {"model.activation": "swiglu"},
    "RoPE": {"model.positions": "rotary"},
}
TUNE = {"train.lr_scale": ["x1/2", "x1", "x2"]}

pytestmark = pytest.mark.usefixtures("workdir")


def design(kind, **more):
    return {"name": "mine", "design": kind, "changes": CHANGES} | more


def truth(config):
    """SwiGLU gains 2 and RoPE 4, and together 3 more. RMSNorm does nothing."""
    swiglu, rope = config.model.is_gated, config.model.positions == "rotary"
    return 20 + 2 * swiglu + 4 * rope + 3 * swiglu * rope


def train(plan, score=truth, seed_sd=0.15):
    plan.save()
    for job in states.unfinished(plan, retry=False):
        add_lifelike(plan, job, score(job.config), seed_sd=seed_sd, sentences=600)
    return plan


def rows(sweep, score=truth):
    train(planned(sweep), score)
    return ablations.table3("toy")[1:].set_index("label")


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("add_one", {"RMSNorm": ("base", 0), "SwiGLU": ("base", 2), "RoPE": ("base", 4)}),
        ("ladder", {"RMSNorm": ("base", 0), "SwiGLU": ("RMSNorm", 2), "RoPE": ("SwiGLU", 7)}),
        (
            "leave_one_out",
            {
                "all changes": ("base", 9),
                "without RMSNorm": ("all changes", 0),
                "without SwiGLU": ("all changes", -5),
                "without RoPE": ("all changes", -7),
            },
        ),
    ],
)
def test_each_row_is_judged_against_the_right_one(kind, expected):
    table = rows(design(kind))
    assert table.against.to_dict() == {label: against for label, (against, _) in expected.items()}
    scores = ablations.table3("toy").set_index("label").bleu
    for label, (against, gain) in expected.items():
        row = table.loc[label]
        assert row.delta_bleu == pytest.approx(scores[label] - scores[against])
        assert row.delta_bleu == pytest.approx(gain, abs=0.9)
        assert row.delta_low < row.delta_bleu < row.delta_high < row.delta_bleu + 1
        assert row.verdict in (["better" if gain > 0 else "worse"] if gain else ["same", "unclear"])
    assert find([table.index[-1]], "toy")[0].variant.name == table.variant.iloc[-1]


def effects():
    write_tables(Study("toy"))
    return pd.read_csv("results/toy/effects/mine.csv").set_index("effect")


def test_a_factorial_has_every_subset_its_main_effects_and_its_interactions():
    table = rows(design("factorial"))
    assert (len(table), table.index[-1]) == (7, "RMSNorm + SwiGLU + RoPE")
    assert set(table.against) == {"base"}
    found = effects()
    right = {"RMSNorm": 0, "SwiGLU": 3.5, "RoPE": 5.5, "SwiGLU × RoPE": 3}
    right |= {"RMSNorm × SwiGLU": 0, "RMSNorm × RoPE": 0}
    assert found.delta.to_dict() == pytest.approx(right, abs=0.7)
    assert set(found.index[found.verdict == "better"]) == {name for name in right if right[name]}
    scores = ablations.table3("toy").set_index("label").bleu
    has = scores.index.str.contains("RoPE")
    assert found.delta["RoPE"] == pytest.approx(scores[has].mean() - scores[~has].mean())


def test_a_grid_of_two_factors_gets_its_interactions_also_with_matched_parameters():
    parameters = {"model.activation": {"values": ["swiglu", "relu"]}}
    parameters |= {"model.positions": {"values": ["sinusoidal", "none", "rotary"]}}
    match = {"params": "model.d_ff"}
    rows({"name": "mine", "method": "grid", "parameters": parameters, "match": match})
    found = effects()
    with_rotary = found.index.str.contains("sinusoidal → rotary")
    assert all(found.index.str.contains("activation relu → swiglu"))
    assert found.delta.tolist() == pytest.approx(3 * with_rotary, abs=0.7)
    assert (found.delta_low > 0).tolist() == with_rotary.tolist()


@pytest.mark.parametrize("key", ["model.d_ff", "model.d_model"])
def test_match_moves_its_key_only_in_the_rows_that_need_it(key):
    changes = CHANGES | {"narrower": {"model.d_v": 200}}
    sweep = design("add_one", changes=changes, match={"params": key})
    base, *others = (
        job.config
        for job in planned(sweep, seeds=1, overrides=["model.heads=1", "model.d_model=256"]).jobs
    )
    for config in others:
        assert parameters_of(config) == pytest.approx(parameters_of(base), rel=0.01)
    moved = [config.flat()[key] != base.flat()[key] for config in others]
    assert moved == [False, True, False, True]


def test_a_change_may_be_matched_by_itself_and_later_rungs_keep_that():
    jobs = planned("modern_ladder", config="quick", seeds=1).jobs
    assert [job.config.model.d_ff for job in jobs] == [256] * 3 + [170] * 6


@pytest.mark.parametrize("kind", ["ladder", "factorial"])
def test_a_matched_change_keeps_the_size_of_what_it_is_added_to(kind):
    changes = {"wide": {"model.d_model": 128, "model.d_ff": 600}}
    changes["SwiGLU"] = CHANGES["SwiGLU"] | {"match": {"params": "model.d_ff"}}
    both = planned(design(kind, changes=changes), seeds=1).jobs[-1].config.model
    assert (both.d_model, both.d_ff) == (128, pytest.approx(400, abs=1))


@pytest.mark.parametrize(
    "axes",
    [
        {"encoder_layers": [2, 3], "decoder_layers": [2, 3]},
        {"encoder_layers": [1, 2], "decoder_layers": [1, 2]},
        {"layers": [2, 4], "decoder_layers": [1, 2]},
        {"heads": [4, 8], "kv_heads": [2, 4]},
    ],
    ids=str,
)
def test_keys_that_follow_another_get_their_interaction_too(axes):
    parameters = {f"model.{key}": {"values": values} for key, values in axes.items()}
    table = rows({"name": "mine", "method": "grid", "parameters": parameters})
    scores = (
        table.bleu.tolist() if len(table) == 4 else [*table.bleu, ablations.table3("toy").bleu[0]]
    )
    assert abs(effects().delta.item()) == pytest.approx(abs(np.dot(scores, [1, -1, -1, 1])))


def test_a_key_that_has_no_effect_in_any_row_gets_a_warning(caplog):
    changes = {"AdamW": {"train.optimizer": "torch.optim:AdamW", "train.beta2": 0.95}}
    planned(design("add_one", changes=changes | {"beta": {"train.beta2": 0.5}}))
    assert not caplog.text
    planned(design("add_one", changes=changes))
    assert '"train.beta2" has no effect' in caplog.text


def test_a_change_that_base_has_already_gets_no_row(caplog):
    table = rows(design("ladder", changes={"pre": {"model.norm": "pre"}} | CHANGES))
    assert table.against.to_dict() == {"RMSNorm": "base", "SwiGLU": "RMSNorm", "RoPE": "SwiGLU"}
    assert '"pre" changes nothing' in caplog.text


def with_best_rates(config):
    """Base is best at 0.4, RoPE at 0.8, and SwiGLU beyond the range."""
    best = 0.8 if config.model.positions == "rotary" else 3.2 if config.model.is_gated else 0.4
    return truth(config) - 3 * abs(math.log2(config.train.lr_scale / best))


def tuned(sweep, score=with_best_rates):
    plan = planned(sweep)
    assert plan.awaits_tuning
    plan.study.save_base(plan.base)
    for job in plan.tuning:
        if job.config.train.lr_scale > 1 and not job.config.model.is_gated:
            job.fail("diverged", "nan", 1)
        else:
            add_lifelike(plan, job, score(job.config), sentences=600)
    states.raise_failures(plan)
    plan = planned(sweep)
    assert not plan.awaits_tuning
    return train(plan, score)


def test_tune_gives_each_row_and_base_its_best_value_from_runs_that_no_table_has():
    plan = tuned(design("add_one", tune={"train.lr_scale": ["x1/4", "x1/2", "x1", "x2"]}))
    table = ablations.table3("toy").set_index("label")
    rates = {"base": 0.8, "tuned base": 0.4, "RMSNorm": 0.4, "SwiGLU": 1.6, "RoPE": 0.8}
    assert table["train.lr_scale"].to_dict() == rates
    assert table.against.tolist()[1:] == ["base", *["tuned base"] * 3]
    assert table.delta_bleu["RoPE"] == pytest.approx(4, abs=0.7)
    assert table.note.dropna().to_dict() == {"SwiGLU": "lr_scale is at the edge of its range"}
    assert {job.config.seed for job in plan.tuning} == {TUNING_SEED}
    assert (set(table.seeds), set(ablations.load_results("toy").seed)) == ({3}, {1, 2, 3})
    shown = write_tables(plan.study).table3
    assert (
        shown.cells.lr_scale.tolist()
        == shown.for_terminal.cells.lr_scale.str.strip().pipe(lambda c: c[c != ""]).tolist()
    )


def test_a_base_that_is_at_its_best_has_one_row_and_a_plain_grid_may_be_tuned():
    parameters = {"model.activation": {"values": ["relu", "swiglu"]}}
    sweep = {"name": "mine", "method": "grid", "parameters": parameters, "tune": TUNE}
    tuned(sweep, lambda config: 20 + 5 * config.train.lr_scale)
    table = ablations.table3("toy")
    assert table.label.tolist() == ["base", "activation=swiglu lr_scale=1.6"]
    assert table.against[1] == "base"


def test_settling_gives_seeds_to_an_open_rung_and_to_the_one_before_but_not_to_base():
    def score(config):
        return 20 + 5 * config.model.is_gated + 0.7 * (config.model.positions == "rotary")

    sweep = design("ladder", changes={name: CHANGES[name] for name in ("SwiGLU", "RoPE")})
    settling = api.plan_settling(planned(sweep), Options(), BLEU, None, None, settle=True)
    settling.run(*[lambda plan, _=(): train(plan, score, seed_sd=0.4)] * 2)
    table = ablations.table3("toy")
    assert 3 == table.seeds[0] < table.seeds[1] == table.seeds[2]
    assert table.verdict.tolist()[1:] == ["better", "better"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("design: addone\nchanges: {a: {model.heads: 2}}", ':1: .*did you mean "add_one"'),
        ("changes: {a: {model.heads: 2}}", ':1: "changes" need a "design"'),
        ("design: ladder", 'a design needs "changes"'),
        ("design: ladder\nchanges:\n  model.heads: 2", ':3: "model.heads" needs the keys'),
        ("design: ladder\nchanges:\n  base: {model.heads: 2}", ':3: the name "base" is taken'),
        ("design: ladder\nchanges:\n  a: {model.head: 2}", ':3: .*did you mean "model.heads"'),
        ("design: ladder\nchanges:\n  a: {seed: 2}", ":3: every row gets the same seeds"),
        ("design: ladder\nchanges:\n  a: {model.heads: 8}", "base has all these changes"),
        (
            "design: factorial\nchanges:\n  a: {model.heads: 2}\n  b: {model.heads: 4}",
            ":4: .*also set",
        ),
        ("design: ladder\nchanges: {a: {model.heads: 2}}\nGRID", 'with this "parameters"'),
        ("GRID\nbaseline: {model.heads: 4}", ':3: a sweep has no "baseline"; choose the base'),
        ("GRID\nbase_config: big", 'a sweep has no "base_config"'),
        ("GRID\nmatch: {params: model.d_ff}\nnotes: hello", 'unknown key "notes"'),
        ("GRID\nmatch: {params: model.dff}", 'did you mean "model.d_ff"'),
        ("GRID\nmatch: model.d_ff", ':3: "match" names one key'),
        ("GRID\nmatched: {params: model.d_ff}", 'did you mean "match"'),
        ("GRID\nmatch: {params: model.d_ff}", ':3: no "model.d_ff" gives .* the nearest is'),
        ("GRID\nmatch: {params: model.dropout}", '"match" moves a whole number'),
        ("GRID\nmatch: {params: model.layers}", "also set"),
        ("GRID\ntune: {train.lr_scale: 2}", ':3: "tune" needs two or more values'),
        ("GRID\ntune: {model.kernel: [3, 5]}", "make no difference"),
        (
            "method: random\nparameters: {model.heads: {value: 2}}\ntune: {train.warmup: [1, 2]}",
            ':1: .*"method"',
        ),
    ],
)
def test_what_cannot_be_done_as_written_is_refused(text, message):
    grid = "method: grid\nparameters: {model.layers: {value: 9}}"
    Path("mine.yaml").write_text(text.replace("GRID", grid))
    with pytest.raises(UserError, match=message):
        planned("mine.yaml")


def test_names_stay_text():
    rows(design("add_one", changes={"=<b>&_%": CHANGES["RoPE"]}))
    write_tables(Study("toy"))
    assert "'=<b>&_%" in Path("results/toy/table3.csv").read_text("utf-8")
    assert r"\&\_\%" in Path("results/toy/table3.tex").read_text("utf-8")


@pytest.mark.slow
def test_a_tuned_design_is_listed_trained_and_then_has_nothing_left(no_wandb):
    write_tiny()
    Path("sweeps/mine.yaml").write_text(
        "design: add_one\nchanges: {GELU: {model.activation: gelu}}\n"
        "tune: {train.lr_scale: [1e-4, x1]}\nmetric: {name: dev/ppl}\n"
    )
    command = "sweep", "mine", "--config=tiny", "--seeds=1"
    assert "`tune` trains the 4 runs" in run(*command, "--dry-run")[0]
    out, _ = run(*command)
    assert "base and GELU: lr_scale is at the edge of its range" in out
    table = ablations.table3("tiny")
    assert (table["train.lr_scale"].tolist(), table.seeds.tolist()) == ([0.4] * 2, [1] * 2)
    assert len(Study("tiny").records()) == 6
    assert not states.unfinished(planned("mine", config="tiny", seeds=1), retry=False)
