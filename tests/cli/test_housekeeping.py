"""Renaming, moving and tidying studies that were really trained."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import services
from commands import finish, run, start, step_reached, until, write_tiny

from ablations.store.records import Study
from ablations.sweeps.storage import journal_of, open_journal

SWEEP = ["sweep", "mine", "--config=tiny", "--seeds=1"]

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("workdir")]


def leet_runs(study):
    command = [sys.executable, "-m", "wandb", "leet", "runs", f"runs/{study}/wandb"]
    return json.loads(subprocess.check_output(command))["runs"]


def dangling_links():
    return [path for path in Path("runs").rglob("*") if not path.exists()]


def test_a_study_that_was_stopped_renamed_and_moved_carries_on(monkeypatch, wandb_server):
    write_tiny("{decode.beam: {values: [1, 2]}}", folder=Path("here"))
    monkeypatch.chdir("here")
    sweep = start(*SWEEP, "train.steps=600", "--study=s")
    until(step_reached, sweep)
    assert len(leet_runs("s")) == 1
    assert "is running" in run("remove", "beam=1", "--yes", status=2)[1]
    sweep.terminate()
    finish(sweep, 130)

    for folder in ("results", "runs"):
        Path(folder, "s").rename(Path(folder, "t"))
    shutil.copytree(".", "../there", symlinks=True)  # as `mv` does between disks
    monkeypatch.chdir("../there")
    shutil.rmtree("../here")
    run(*SWEEP, "train.steps=600", "--study=t")
    assert any("resuming at step" in log.read_text() for log in Path().glob("runs/t/*/log"))
    storage = open_journal(journal_of(Study("t")))
    assert [trial.state.name for trial in storage.get_all_trials(0)] == ["COMPLETE"] * 2

    for folder in ("results", "runs"):
        Path(folder, "t").rename(Path(folder, "final"))
    assert "to train" not in run(*SWEEP, "train.steps=600", "--study=final")[1]
    assert "<h1>final</h1>" in Path("results/final/report.html").read_text("utf-8")
    assert [path.name for path in Path().glob("r*/[!.]*")] == ["final"] * 2
    assert not dangling_links()
    logged = sorted(Path().glob("runs/final/wandb/offline-run-*"))
    upload = [sys.executable, "-m", "wandb", "sync", "--yes", *logged]
    subprocess.run(upload, env=os.environ | wandb_server.variables(), check=True)
    assert sum(name == "results.zip" for _, name in wandb_server.files) == 2


def test_no_table_keeps_a_removed_row_and_removed_weights_are_not_trained_again():
    write_tiny("{model.heads: {values: [1, 4]}}")
    sweep = [*SWEEP, "data.test=true", "--study=s"]
    run(*sweep)
    Path("news.tsv").write_text("A dog runs.\tEin Hund rennt.\n")
    run("evaluate", "news.tsv", "--variant=heads=1")
    run("tables", "--split=test")
    before = len(leet_runs("s"))
    assert "test set" not in run("remove", "heads=1", "--yes")[0]
    texts = [path for path in Path("results/s").rglob("*.*") if path.suffix in (".csv", ".html")]
    assert Path("results/s/table3-test.csv") in texts
    assert not [path for path in texts if "heads=1" in path.read_text("utf-8")]
    assert not list(Path("results/s").rglob("*news*"))
    assert (len(leet_runs("s")), dangling_links()) == (before - 1, [])

    run("remove", "base", "--weights-only", "--yes")
    write_tiny("{model.heads: {value: 4}}")
    assert "to train" not in run(*sweep)[1]
    write_tiny("{decode.beam: {value: 1}}")
    for command in (sweep, ["translate", "base"]):
        assert "removed with `ablations remove --weights-only`" in run(*command, status=2)[1]


@pytest.mark.slurm
@pytest.mark.xdist_group("slurm")
def test_a_run_that_waits_in_slurms_queue_is_not_removed(no_wandb):
    write_tiny("{model.heads: {value: 1}}")
    with services.slurm():
        run(*SWEEP, "--study=s", "--executor=slurm", "--slurm=begin=now+1hour", "--detach")
        assert "is with Slurm, as the job" in run("remove", "heads=1", "--yes", status=2)[1]
        elsewhere = os.environ | {"PATH": ""}
        assert "login node" in run("remove", "heads=1", "--yes", status=2, env=elsewhere)[1]
        services.cancel_all()
        run("remove", "heads=1", "--yes")
    assert len(list(Path().glob("runs/s/*/job.json"))) == 1
