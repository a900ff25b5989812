"""Sizes beyond the limits or the machine, and odd terminals, get an answer or one line."""

import json
import os
import resource
import subprocess
from pathlib import Path

import pytest
from commands import ABLATIONS, run
from studies import add_record, planned

import ablations
from ablations import UserError, load_config
from ablations.config.changes import parse_overrides


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.d_model": 1e9}, "less than or equal to 65536"),
        ({"model.layers": 1e6}, "less than or equal to 1000"),
        ({"model.decoder_layers": 1e6}, "less than or equal to 1000"),
        ({"decode.beam": 1e6}, "less than or equal to 4096"),
        ({"train.steps": 2e9, "train.eval_every": 1}, "over the limit of 1,000,000"),
        ({"model.d_model": 65536, "model.layers": 900}, "GB to train, but this machine has"),
    ],
)
def test_too_large_a_size_is_refused_before_anything_is_written(workdir, changes, message):
    with pytest.raises(UserError, match=message):
        ablations.train("toy", changes, accelerator="cpu")
    assert not list(workdir.iterdir())


def test_too_many_runs_are_refused(workdir):
    with pytest.raises(UserError, match="up to 1,000"):
        planned("heads", seeds=10**9)
    with pytest.raises(UserError, match="over the limit of 100,000"):
        planned(
            {"method": "grid", "parameters": {"train.warmup": {"min": 1, "max": 999}}}, seeds=999
        )


@pytest.mark.slow
def test_a_dry_run_counts_a_huge_model_without_building_it(workdir):
    def limit():
        resource.setrlimit(resource.RLIMIT_DATA, (3 * 10**9, 3 * 10**9))

    huge = "model.d_model=8192", "model.layers=1000", "--config=paper", "--accelerator=cpu"
    out, _ = run("sweep", "positions", *huge, "--dry-run", "--json", preexec_fn=limit)
    assert json.loads(out)["runs"][0]["params"] == pytest.approx(8.73e11, rel=0.01)
    assert json.loads(out)["estimate"]["seconds"] > 0


def test_a_search_whose_points_are_mostly_invalid_is_flagged(workdir, caplog):
    planned({"method": "random", "parameters": {"model.heads": {"min": 1, "max": 3}}})
    assert not caplog.text
    planned({"method": "random", "parameters": {"model.heads": {"min": 1, "max": 64}}})
    assert "are invalid" in caplog.text
    assert "does not divide" in caplog.text


@pytest.mark.parametrize("space", ["\xa0", "\u202f", "\u3000"])
def test_a_no_break_space_in_yaml_is_a_space(workdir, space):
    text = "extends: toy\nmodel:\n  layers: 2  # few\ndata: {source: de, target: en} \n"
    Path("plain.yaml").write_text(text, "utf-8")
    Path("pasted.yaml").write_text(text.replace(" ", space), "utf-8")
    assert load_config("pasted.yaml") == load_config("plain.yaml")


def test_a_no_break_space_within_a_name_stays():
    assert parse_overrides(["data.train=corpus\xa0(1).tsv"])[0].value == "corpus\xa0(1).tsv"


def test_an_argument_has_no_comment():
    (change,) = parse_overrides(["data.train=[part #1.en, #1\xa0a.de]"])
    assert change.value == ["part #1.en", "#1\xa0a.de"]


def test_an_ascii_stdout_gets_its_table_and_a_full_one_a_line(workdir):
    (plan := planned("heads", seeds=2)).save()
    for job in plan.jobs:
        add_record(plan, job)
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert "±" in run("compare", "base", "heads=1", env=ascii_only, encoding="utf-8")[0]
    with Path("/dev/full").open("w") as full:
        done = subprocess.run([*ABLATIONS, "status", "--json"], stdout=full, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr.count(b"\n")) == (1, 1)
    assert b"No space left on device" in done.stderr
