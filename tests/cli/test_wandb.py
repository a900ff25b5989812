"""W&B's real agents, against a stand-in for its server on loopback."""

import json
import os
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from commands import (
    assert_all_end,
    family,
    finish,
    keep_to_itself,
    run,
    start,
    step_reached,
    until,
    write_tiny,
)
from studies import add_record, planned
from wandb_server import points

from ablations import table3
from ablations.launch.options import Options
from ablations.store.records import Study
from ablations.sweeps import requests
from ablations.sweeps.files import parse_point, parse_sweep
from ablations.sweeps.states import is_settled, stored_jobs
from ablations.sweeps.wandb_backend import for_wandb
from ablations.tracking.runs import STOPPED

SWEEP = ["sweep", "mine", "--config=tiny", "--accelerator=cpu"]
HEADS = "{model: {parameters: {heads: {values: [2, 8]}}}, train.lr_scale: {value: 4e-1}}"
AGENTS = 'name: mine\nmethod: grid\ncommand: [ablations, trial, "${args_json}"]'

pytestmark = pytest.mark.usefixtures("workdir")


def trained(server):
    runs = [run for run in server.runs.values() if run["jobType"] in ("train", "replay")]
    return sorted((run["displayName"], "replay" in run["tags"]) for run in runs)


@pytest.mark.slow
def test_the_backend_trains_what_is_missing_replays_the_rest_and_pull_restores_it_all(
    wandb_server, monkeypatch
):
    write_tiny(HEADS)
    run("train", "--config=tiny", "model.heads=2")
    online = os.environ | wandb_server.variables()
    out, _ = run(*SWEEP, "--backend=wandb", "--seeds=2", "--jobs=2", "--json", env=online)
    assert [each["state"] for each in json.loads(out)["runs"]] == ["done"] * 4
    assert trained(wandb_server) == [
        ("base seed=1", False),
        ("base seed=2", False),
        ("heads=2 seed=1", True),
        ("heads=2 seed=2", False),
    ]
    for each in (each for each in wandb_server.runs.values() if each["jobType"] != "summary"):
        record = Study("tiny").record(json.loads(each["config"])["run_id"]["value"])
        assert (each["sweep"], each["exitcode"]) == ("sweep0", 0)
        assert each["history"][-1]["dev/bleu"] == record.metrics["dev_bleu"]
        assert [row["_step"] for row in each["history"] if "train/lr" in row][-1] == 40
    here = table3("tiny")
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert "4 new record(s)" in run("pull", env=online)[0]
    assert table3("tiny").equals(here)
    assert "0 new record(s)" in run("pull", "me/ablations", "--study=tiny", env=online)[0]
    assert 'cannot read the W&B project "other"' in run("pull", "other", env=online, status=2)[1]


@pytest.mark.slow
def test_plain_wandb_sweep_and_agent_give_the_same_table(wandb_server):
    write_tiny(HEADS, AGENTS)
    online = os.environ | wandb_server.variables() | {"ABLATIONS_CONFIG": "tiny"}
    online["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), online["PATH"]])
    for command in (["sweep", "sweeps/mine.yaml"], ["agent", "me/ablations/sweep0"]):
        subprocess.run([sys.executable, "-m", "wandb", *command], env=online, check=True)
    assert trained(wandb_server) == [("base seed=1", False), ("heads=2 seed=1", False)]
    by_agents = table3("tiny")
    keep_to_itself("tiny")
    run(*SWEEP, "--seeds=1", "--study=local")
    columns = ["group", "variant", "seeds", "note"]
    assert by_agents[columns].equals(table3("local")[columns])
    assert by_agents.ppl.tolist() == pytest.approx(table3("local").ppl.tolist(), rel=0.05)


@pytest.mark.slow
def test_settling_adds_seeds_after_the_agents_and_logs_them(wandb_server):
    write_tiny("{model.heads: {value: 2}}")
    online = os.environ | wandb_server.variables()
    run(*SWEEP, "--backend=wandb", "--seeds=1", "--settle", "--max-seeds=3", env=online)
    names = [f"{variant} seed={seed}" for variant in ("base", "heads=2") for seed in (1, 2, 3)]
    assert trained(wandb_server) == [(name, False) for name in names]
    assert table3("tiny").seeds.tolist() == [3, 3]


@pytest.mark.slow
def test_agents_train_a_tuned_design_with_a_plug_in_and_its_free_key(wandb_server, own_parts):
    write_tiny()
    Path("sweeps/mine.yaml").write_text(
        "design: ladder\ntune: {extra.cap: [1e-3, 10]}\nmetric: {name: dev/ppl}\nchanges:\n"
        "  power: {model.feed_forward: power_relu:PowerReLU}\n"
        "  cap: {model.attention: soft_cap:SoftCap}\n"
    )
    online = os.environ | wandb_server.variables()
    run(*SWEEP, "extra.power=1.5", "--backend=wandb", "--seeds=1", "--study=s", env=online)
    table = table3("s")
    assert (table.seeds.tolist(), table.against[2]) == ([1, 1, 1], "power")
    assert table["extra.power"].tolist()[1:] == [1.5, 1.5]
    by_agents = [each["displayName"] for each in wandb_server.runs.values() if each.get("sweep")]
    assert sorted(by_agents) == sorted(f"{name} seed=1" for name in table.variant)


@pytest.mark.slow
def test_a_search_by_agents_gets_its_other_seeds_and_its_table(wandb_server):
    metric = "metric: {name: dev_ppl}"
    write_tiny("{model.heads: {values: [2, 4]}}", f"method: bayes\nrun_cap: 1\n{metric}")
    out, _ = run(*SWEEP, "--backend=wandb", "--seeds=2", env=os.environ | wandb_server.variables())
    assert wandb_server.sweeps["sweep0"]["config"]["metric"]["name"] == "dev/ppl"
    assert trained(wandb_server) == [("heads=2 seed=1", False), ("heads=2 seed=2", False)]
    assert "1 point(s) drawn: 1 complete" in out


@pytest.mark.slow
def test_ctrl_c_saves_an_agents_run_and_optuna_takes_over_if_wandb_is_down(wandb_server):
    write_tiny()
    online = os.environ | wandb_server.variables()
    command = [*SWEEP, "--backend=wandb", "--seeds=1", "--study=s", "train.steps=600"]
    command += ["train.eval_every=600"]
    sweep = start(*command, env=online)
    until(step_reached, sweep)
    processes = family(sweep)
    sweep.send_signal(signal.SIGINT)
    finish(sweep, 130)
    assert_all_end(processes)
    assert list(Path().glob("runs/s/*/resume.ckpt"))
    wandb_server.shutdown()
    wandb_server.server_close()
    _, messages = run(*command, env=online)
    assert "Optuna takes over" in messages
    assert "wandb sync" in messages
    assert len(Study("s").records()) == 1


@pytest.mark.slow
def test_a_point_that_wandb_stops_early_is_pruned_and_not_finished_afterwards(wandb_server):
    stopping = "metric: {name: train/loss}\nearly_terminate: {type: hyperband, min_iter: 1}"
    write_tiny("{train.steps: {value: 1000000}}", f"method: grid\n{stopping}")
    wandb_server.should_stop = lambda _: step_reached() > 50
    command = [*SWEEP, "--backend=wandb", "--study=s"]
    assert "1 pruned" in run(*command, env=os.environ | wandb_server.variables())[0]
    assert [failure.kind for failure in Study("s").failures().values()] == ["pruned"]


@pytest.mark.slow
def test_the_stop_button_saves_a_run_and_the_same_command_carries_it_on(wandb_server):
    write_tiny()
    command = ["train", "--config=tiny", "--study=s", "train.steps=1000000"]
    wandb_server.stop_is_pressed = lambda _: True
    _, messages = run(*command, env=os.environ | wandb_server.variables(), status=1)
    assert "stopped from W&B" in messages
    assert [each["exitcode"] for each in wandb_server.runs.values()] == [255]
    (failure,) = Study("s").failures().values()
    assert (failure.kind, failure.step) == ("pruned", step_reached())
    assert Path("runs/s", failure.id, "resume.ckpt").exists()
    assert not list(Path().rglob("wandb.id"))
    (job,) = stored_jobs(Study("s"))
    assert not is_settled(job, retry=False)


@pytest.mark.slow
def test_the_backend_does_not_finish_a_run_that_its_agent_was_told_to_stop(wandb_server):
    write_tiny()
    wandb_server.should_stop = lambda _: step_reached() > 0
    command = [*SWEEP, "--backend=wandb", "--seeds=1", "--study=s", "train.steps=1000000"]
    run(*command, env=os.environ | wandb_server.variables())
    assert [failure.cause for failure in Study("s").failures().values()] == [STOPPED]


@pytest.mark.slow
def test_a_plain_agent_finds_our_runs_in_a_grid_of_steps_and_empty_mappings(wandb_server):
    steps = "{distribution: q_uniform, min: 0.2, max: 0.35, q: 0.1}"
    write_tiny(f"{{size: {{values: [{{}}]}}, model: {{parameters: {{dropout: {steps}}}}}}}", AGENTS)
    plan = planned("mine", seeds=1)
    plan.save()
    done = {add_record(plan, job).id for job in plan.jobs}
    online = os.environ | wandb_server.variables() | {"ABLATIONS_CONFIG": "toy"}
    online["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), online["PATH"]])
    for command in (["sweep", "sweeps/mine.yaml"], ["agent", "me/ablations/sweep0"]):
        subprocess.run([sys.executable, "-m", "wandb", *command], env=online, check=True)
    handed_out = wandb_server.sweeps["sweep0"]["handed_out"].values()
    assert [args["model"]["value"]["dropout"] for args in handed_out] == [0.2, 0.2 + 0.1]
    assert plan.study.records().keys() == done


@pytest.mark.parametrize(
    "parameters",
    [
        "{size: {values: [{}, {model.heads: 2}]}}",
        "{model: {values: [{}, {heads: 2}]}}",
        "{model.dropout: {distribution: q_uniform, min: 0.1, max: 0.4, q: 0.1}}",
    ],
)
def test_the_backend_gives_wandb_just_our_points_and_none_that_is_empty(parameters):
    write_tiny(parameters)
    plan = planned("mine", seeds=2)
    theirs = [json.dumps(each) for each in points(for_wandb(plan, plan.sweeps["mine"], Options()))]
    assert not any("{}" in point for point in theirs)
    runs = [requests.one_run("toy", parse_point(point), None).jobs[0].id for point in theirs]
    assert sorted(runs) == sorted(job.id for job in plan.jobs)


def test_no_shipped_sweep_has_an_empty_mapping():
    files = sorted(Path(__file__).parents[2].glob("sweeps/*.yaml"))
    assert files
    assert [path.name for path in files if "{}" in path.read_text()] == []


@pytest.mark.parametrize(
    ("method", "low", "theirs", "ours"),
    [
        ("grid", 0.1, 0.1 + 2 * 0.1, 0.3),
        ("grid", 0.05, 0.05 + 0.1, 0.15),
        ("grid", -0.3, -0.3 + 3 * 0.1, 0),
        ("random", 0.05, 7 * 0.1, 0.7),
        ("random", 0.05, 0.123, 0.123),
    ],
)
def test_a_step_that_wandb_took_loses_its_rounding_error(method, low, theirs, ours):
    spec = {"distribution": "q_uniform", "min": low, "max": 0.9, "q": 0.1}
    content = {"method": method, "run_cap": 9, "parameters": {"extra.x": spec}}
    (parameter,) = parse_sweep("mine", content, "mine").parameters
    assert parameter.exact(theirs) == ours


@pytest.mark.slow
def test_a_refused_key_or_project_ends_the_backend_and_pull_with_the_way_out(wandb_server):
    write_tiny()
    wandb_server.forbidden_projects.add("ablations")
    online = os.environ | wandb_server.variables()
    _, messages = run(*SWEEP, "--backend=wandb", env=online, status=2)
    assert "permission denied; set WANDB_ENTITY and WANDB_PROJECT" in messages
    for command in ([*SWEEP, "--backend=wandb"], ["pull"]):
        _, messages = run(*command, env=online | {"WANDB_API_KEY": "b" * 40}, status=2)
        assert "run `wandb login --relogin`" in messages


def test_without_a_login_the_backend_says_how_to_get_one():
    write_tiny()
    assert "run `wandb login`" in run(*SWEEP, "--backend=wandb", status=2)[1]
    assert not Path("results").exists()
