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

from ablations import table3
from ablations.store.records import Study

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
    assert sorted(by_agents) == sorted(f"{name} seed=1" for name in table.variant[1:])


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


def test_without_a_login_the_backend_says_how_to_get_one():
    write_tiny()
    assert "run `wandb login`" in run(*SWEEP, "--backend=wandb", status=2)[1]
    assert not Path("results").exists()
