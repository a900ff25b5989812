"""A sweep's summary and workspace, with the real client and a stand-in for the server."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from studies import add_record, planned

from ablations.api import conclude
from ablations.cli import output
from ablations.store.records import Study
from ablations.tracking import summary

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("workdir")]

NAME = "it's a=b"
TINY = """\
extends: toy
model: {layers: 1, d_model: 16, d_ff: 16, heads: 2}
train: {steps: 4, batch_tokens: 100, eval_every: 2}
decode: {beam: 1, max_extra: 0}
"""


def command(module, *arguments):
    line, variables = [sys.executable, "-m", module, *arguments], {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(line, capture_output=True, text=True, env=os.environ | variables)
    assert done.returncode == 0, done.stderr
    return done


def finished(*sweeps):
    plan = planned(*sweeps, study=NAME, seeds=1)
    plan.save()
    for job in plan.jobs:
        add_record(plan, job)
    return plan.study


def log_in(server, monkeypatch):
    """Log in to the server, and return the views that get saved there, by their ids."""
    pytest.importorskip("wandb_workspaces")
    views = {}

    def upsert(sent):
        view = sent | {"id": sent.get("id") or f"view{len(views)}"}
        views[view["id"]] = view
        return {"upsertView": {"view": view, "inserted": True}}

    def fetch(sent):
        edges = [{"node": view} for view in views.values() if view["name"] == sent["viewName"]]
        return {"project": {"allViews": {"edges": edges}}}

    server.UpsertView2, server.View = upsert, fetch
    for name, value in server.variables().items():
        monkeypatch.setenv(name, value)
    return views


def keys_in(spec):
    """Return every config and metric key in a saved view, as `config:a.b` or `metric:a`."""
    section = json.loads(spec)["section"]
    (runs,) = section["runSets"]
    keys = [each["key"] for each in runs["filters"]["filters"]] + runs["grouping"]
    names = [f"config:{key['name']}" for key in keys if key["section"] == "config"]
    for part in section["panelBankConfig"]["sections"]:
        for config in (panel["config"] for panel in part["panels"]):
            names += config.get("metrics", []) + [c["accessor"] for c in config.get("columns", [])]
            names += [config[axis] for axis in ("xAxis", "yAxis") if axis in config]
            names += [f"config:{config['groupBy']}"] if "groupBy" in config else []
    return {
        name.replace(".value", "") if "config:" in name else f"metric:{name.split(':')[-1]}"
        for name in names
    }


def dotted(nested, prefix=""):
    for key, value in nested.items():
        yield from dotted(value, f"{prefix}{key}.") if isinstance(value, dict) else [prefix + key]


def test_every_key_of_the_workspace_is_one_that_runs_log(wandb_server, monkeypatch):
    views = log_in(wandb_server, monkeypatch)
    Path("tiny.yaml").write_text(TINY)
    Path("mine.yaml").write_text(
        "method: grid\nparameters: {model.d_ff: {value: x2}, model.norm: {value: post}}"
    )
    done = command("ablations", "sweep", "mine.yaml", "--config=tiny.yaml", "--seeds=1")
    (view,) = views.values()
    assert re.search(rf"W&B workspace: {wandb_server.url}/me/ablations\?nw=\w+", done.stderr)
    assert "offline" not in done.stderr

    used = keys_in(view["spec"])
    assert {"config:resolved.model.d_ff", "config:resolved.model.norm", "metric:dev/bleu"} < used
    by_job = {"train": [], "summary": []}
    for run in wandb_server.runs.values():
        by_job[run["jobType"]].append(run)
    assert len(by_job["train"]) == 2
    for run in by_job["train"]:
        config = {key: each["value"] for key, each in json.loads(run["config"]).items()}
        logged = {f"config:{key}" for key in dotted(config)}
        assert used <= logged | {f"metric:{key}" for row in run["history"] for key in row}
    ((logged,),) = (run["history"] for run in by_job["summary"])
    assert logged["table3"]["nrows"] == 2
    assert logged["plots/differences"]["_type"] == "image-file"


def test_without_an_account_the_advice_browses_and_uploads_every_run(
    wandb_server, capsys, monkeypatch
):
    Path("tiny.yaml").write_text(TINY)
    for name in ("d_ff", "layers"):
        Path(f"{name}.yaml").write_text(
            f"method: grid\nparameters: {{model.{name}: {{value: x2}}}}"
        )
    options = "--config=tiny.yaml", "--seeds=1", f"--study={NAME}"
    advice = command("ablations", "sweep", "d_ff.yaml", "layers.yaml", *options).stderr
    names = ["base seed=1", "d_ff=32 seed=1", "layers=2 seed=1", "summary: d_ff layers"]

    def shell(line):
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        variables = os.environ | wandb_server.variables() | {"PATH": path, "NETRC": "netrc"}
        return subprocess.check_output(
            line, shell=True, stdin=subprocess.DEVNULL, env=variables, timeout=120
        )

    browse = re.search("wandb leet .*", advice)[0].replace("leet", "leet runs", 1)
    assert sorted(run["name"] for run in json.loads(shell(browse))["runs"]) == names
    shell(re.search("wandb login .*", advice)[0])
    runs = wandb_server.runs.values()
    assert sorted(run["displayName"] for run in runs) == names
    assert sum("dev/bleu" in row for run in runs for row in run["history"]) == 3
    for sweep in ("d_ff", "layers"):
        (found,) = (run for run in runs if {"summary", sweep} <= {*run["tags"]})
        (logged,) = found["history"]
        for key in ("table3", "plots/differences"):
            assert wandb_server.files[found["name"], logged[key]["path"]]
        table = json.loads(wandb_server.files[found["name"], logged["table3"]["path"]])
        assert sweep in [row[table["columns"].index("sweep")] for row in table["data"]]

    monkeypatch.setattr(summary, "_carry_out", lambda _: pytest.fail("logged again"))
    output.conclude(Study(NAME), ["d_ff", "layers"])
    assert "offline" not in capsys.readouterr().err


def test_a_later_login_gets_the_workspace_and_a_new_factor_keeps_its_link(
    wandb_server, monkeypatch
):
    monkeypatch.setattr("ablations.reports.plots.plots", lambda _: [])
    study = finished("positions")
    assert conclude(study, ["positions"])[1].links() == {}
    views = log_in(wandb_server, monkeypatch)
    link = conclude(study, ["positions"])[1].workspace_url
    assert (len(views), wandb_server.runs) == (1, {})
    assert conclude(finished("d_ff"), ["d_ff"])[1].workspace_url == link is not None
    (view,) = views.values()
    assert "config:resolved.model.d_ff" in keys_in(view["spec"])
    filters = json.loads(view["spec"])["section"]["runSets"][0]["filters"]["filters"]
    assert [(each["key"]["name"], each["value"]) for each in filters] == [
        ("study", NAME),
        ("jobType", "train"),
    ]


def test_a_server_that_hangs_leaves_the_summary_offline(wandb_server, monkeypatch, caplog):
    monkeypatch.setattr("ablations.reports.plots.plots", lambda _: [])
    log_in(wandb_server, monkeypatch)
    wandb_server.hanging, study = True, finished("positions")
    assert conclude(study, ["positions"])[1].links() == {}
    assert "does not answer" in caplog.text
    assert len(list(study.runs.glob("wandb/offline-run-*"))) == 1


def test_a_summary_counts_as_logged_only_once_it_is_uploaded(wandb_server, monkeypatch, caplog):
    monkeypatch.setattr("ablations.reports.plots.plots", lambda _: [])
    log_in(wandb_server, monkeypatch)
    study, create_files = finished("positions"), wandb_server.CreateRunFiles

    def hang(sent):
        wandb_server.hanging = True
        return create_files(sent)

    wandb_server.CreateRunFiles = hang
    logged = conclude(study, ["positions"])[1]
    assert (logged.summaries, logged.summary_url) == ((), None)
    assert "repeat the command" in caplog.text
    wandb_server.CreateRunFiles, wandb_server.hanging = create_files, False
    name = conclude(study, ["positions"])[1].summary_url.rpartition("/")[2]
    (row,) = wandb_server.runs[name]["history"]
    assert wandb_server.files[name, row["table3"]["path"]]
