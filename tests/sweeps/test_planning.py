import json
import re
from pathlib import Path

import pytest
from studies import planned as plan
from wandb.sdk.launch.sweeps.utils import load_sweep_config

from ablations import UserError, load_config
from ablations.reports.paper import paper_row
from ablations.sweeps import requests
from ablations.sweeps.files import parse_point, read_sweeps
from ablations.sweeps.states import describe

pytestmark = pytest.mark.usefixtures("workdir")

# N, d_model, d_ff, h, d_k, d_v, P_drop, label smoothing, positions, steps: PPL, BLEU, parameters
TABLE_3 = """\
6 512 2048 8 64 64 0.1 0.1 sinusoidal 100000: 4.92 25.8 65
6 512 2048 1 512 512 0.1 0.1 sinusoidal 100000: 5.29 24.9
6 512 2048 4 128 128 0.1 0.1 sinusoidal 100000: 5.00 25.5
6 512 2048 16 32 32 0.1 0.1 sinusoidal 100000: 4.91 25.8
6 512 2048 32 16 16 0.1 0.1 sinusoidal 100000: 5.01 25.4
6 512 2048 8 16 64 0.1 0.1 sinusoidal 100000: 5.16 25.1 58
6 512 2048 8 32 64 0.1 0.1 sinusoidal 100000: 5.01 25.4 60
2 512 2048 8 64 64 0.1 0.1 sinusoidal 100000: 6.11 23.7 36
4 512 2048 8 64 64 0.1 0.1 sinusoidal 100000: 5.19 25.3 50
8 512 2048 8 64 64 0.1 0.1 sinusoidal 100000: 4.88 25.5 80
6 256 2048 8 32 32 0.1 0.1 sinusoidal 100000: 5.75 24.5 28
6 1024 2048 8 128 128 0.1 0.1 sinusoidal 100000: 4.66 26.0 168
6 512 1024 8 64 64 0.1 0.1 sinusoidal 100000: 5.12 25.4 53
6 512 4096 8 64 64 0.1 0.1 sinusoidal 100000: 4.75 26.2 90
6 512 2048 8 64 64 0.0 0.1 sinusoidal 100000: 5.77 24.6
6 512 2048 8 64 64 0.2 0.1 sinusoidal 100000: 4.95 25.5
6 512 2048 8 64 64 0.1 0.0 sinusoidal 100000: 4.67 25.3
6 512 2048 8 64 64 0.1 0.2 sinusoidal 100000: 5.47 25.7
6 512 2048 8 64 64 0.1 0.1 learned 100000: 4.92 25.7
6 1024 4096 16 64 64 0.3 0.1 sinusoidal 300000: 4.33 26.4"""


def write_sweep(parameters):
    Path("mine.yaml").write_text(f"method: grid\nparameters:\n{parameters}")
    return "mine.yaml"


def test_table3_on_paper_is_the_papers_twenty_rows():
    planned = plan("table3", config="paper", overrides=["data.vocab_size=40960"], seeds=1)
    runs = describe(planned.jobs)
    assert runs[0]["params"] == 65_110_016
    for job, run, line in zip(planned.jobs, runs, TABLE_3.splitlines(), strict=True):
        m, t = job.config.model, job.config.train
        settings, figures = line.split(": ")
        ours = m.layers, m.d_model, m.d_ff, m.heads, m.d_k, m.d_v, m.dropout, t.label_smoothing
        assert " ".join(map(str, [*ours, m.positions, t.steps])) == settings
        row = paper_row(planned.base.config, job.config)
        found = [row.ppl, row.bleu, round(run["params"] / 1e6)]
        assert found[: len(figures.split())] == list(map(float, figures.split()))


@pytest.mark.parametrize("config", ["multi30k", "quick", "toy"])
def test_every_sweep_fits_the_small_configs_and_mirrors_the_paper(config):
    planned = plan("all", config=config, seeds=1)
    rows = [paper_row(planned.base.config, job.config) for job in planned.jobs]
    assert [row.ppl for row in rows[:20]] == [float(t.split()[10]) for t in TABLE_3.splitlines()]
    assert [job.config.model.window for job in planned.jobs[20:24]] == [3, 5, 9, 17]
    assert len({job.config.model.encoder_layer for job in planned.jobs[24:]}) == 8
    assert rows[20:] == [None] * 12


@pytest.mark.parametrize(
    ("base", "variant"),
    [
        ({"model.heads": 4}, {"model.heads": 1}),
        ({"model.dropout": 0.3}, {"model.layers": 1, "model.dropout": 0.3}),
        ({}, {"model.heads": 1, "model.d_k": 8}),
        ({}, {"model.heads": 1, "train.lr_scale": "x2"}),
        ({}, {"model.positions": "none"}),
    ],
)
def test_the_papers_figures_stay_away_from_unlike_rows(base, variant):
    assert paper_row(load_config("quick", base), load_config("quick", variant)) is None


def test_base_is_planned_once_and_seeds_go_round_by_round():
    jobs = plan("heads", write_sweep("  model.norm: {value: post}")).jobs
    names = ["base", "heads=1", "heads=4", "heads=16", "heads=32", "norm=post"]
    assert [job.name for job in jobs] == [f"{n} seed={s}" for s in (1, 2, 3) for n in names]
    assert jobs[0].sweeps == ("heads", "mine")


def test_nested_dotted_and_linked_parameters_are_one_thing():
    spellings = [
        "  model.heads: {values: [2]}\n  model.d_ff: {value: 64.0}",
        "  model:\n    parameters:\n      heads: {value: 2}\n      d_ff: {values: [64, 6.4e1]}",
        "  model: {values: [{heads: 2, d_ff: 64}]}",
        "  shape: {values: [{model.heads: 2, model: {d_ff: 64}}]}",
    ]
    for parameters in spellings:
        jobs = plan(write_sweep(parameters), seeds=1).jobs
        assert [job.variant for job in jobs] == ["base", "d_ff=64 heads=2"]


def test_a_sweep_may_bring_its_own_seeds():
    mine = write_sweep("  seed: {values: [7, 0]}\n  model.heads: {value: 2}")
    names = ["base seed=0", "heads=2 seed=0", "base seed=7", "heads=2 seed=7"]
    assert [job.name for job in plan(mine).jobs] == names
    with pytest.raises(UserError, match=r"mine.yaml:3: .* drop --seeds"):
        plan(mine, seeds=2)


def test_learned_positions_that_are_too_few_for_the_corpus_are_mentioned(caplog):
    for name, concat, warns in (("heads", 20, 0), ("positions", 2, 0), ("positions", 20, 1)):
        requests.preflight(plan(name, overrides=[f"data.concat={concat}"]), retry=False)
        assert caplog.text.count("run past the 256 learned positions") == warns


def test_overrides_make_a_study_and_a_name_keeps_its_base():
    assert (
        plan("heads").study.name == plan("heads", overrides=["model.heads=8"]).study.name == "toy"
    )
    assert re.fullmatch(r"toy-\w{6}", plan("heads", overrides=["train.steps=9"]).study.name)
    rival = plan("heads", study="mine", overrides=["train.steps=8"])
    plan("heads", study="mine").save()
    with pytest.raises(UserError, match="another base"):
        rival.save()
    with pytest.raises(UserError, match=r"train.steps was \d+, now 9.*--study"):
        plan("heads", study="mine", overrides=["train.steps=9"])


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        (
            "  model.head:\n    values: [1]",
            ':3: unknown key "model.head"; did you mean "model.heads"',
        ),
        ("  model.heads:\n    values: [1, 5]", ':3: "model.heads" (5) does not divide'),
        ("  model.heads: [1, 4]", ':3: "model.heads" needs either `values: [a, b]`'),
        ("  model.heads: {values: []}", ':3: "model.heads" needs either'),
        ("  size:\n    values:\n    - model.dff: 9", ':5: unknown key "model.dff"'),
        ("  data.corpus: {value: multi30k}", ":3: all variants of a study share their data"),
        ("  seed: {value: 1}\nmetrik: {}", ':4: unknown key "metrik"; did you mean "metric"?'),
        ("", ':2: "parameters" needs a key'),
    ],
)
def test_a_mistake_is_refused_with_its_line(parameters, message):
    with pytest.raises(UserError, match=re.escape(f"mine.yaml{message}")):
        plan(write_sweep(parameters))


SHIPPED = sorted(Path(__file__).parents[2].glob("sweeps/*.yaml"))


@pytest.mark.parametrize(
    "path", [path for path in SHIPPED if "design:" not in path.read_text()], ids=lambda p: p.stem
)
def test_wandb_reads_a_shipped_sweep_as_we_do(path):
    theirs = load_sweep_config(str(path))
    assert theirs["command"] == ["ablations", "trial", "${args_json}"]
    assert theirs["name"] == path.stem
    if theirs["method"] != "grid":
        assert plan(path).searches[0].axes.keys() == theirs["parameters"].keys()
        return
    ((key, spec),) = theirs["parameters"].items()
    points = [parse_point(json.dumps({key: value})) for value in spec["values"]]
    ours = read_sweeps([path])[0].points
    assert [[c[:2] for c in point] for point in points] == [
        [c[:2] for c in point] for point in ours
    ]
    variants = [requests.one_run("toy", point, None).jobs[0].variant for point in points]
    assert variants.count("base") == 1
