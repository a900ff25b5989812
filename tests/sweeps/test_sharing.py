"""Equal ids are one run, so a study takes what another study in its folder has finished."""

import json
import os
import shutil
from pathlib import Path

import pytest
from commands import run
from corpora import TINY
from studies import add_record, planned

import ablations
from ablations.launch.options import Options
from ablations.store.records import Study
from ablations.sweeps import requests
from ablations.sweeps.estimates import estimate
from ablations.sweeps.states import unfinished

BASE = {"method": "grid", "parameters": {"model.heads": {"value": 2}}}

pytestmark = pytest.mark.xdist_group("sharing")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("WANDB_MODE", "disabled")
        Path("tiny.yaml").write_text(TINY)
        ablations.train("tiny.yaml", study="first")
    return folder


@pytest.fixture
def record(trained, workdir, monkeypatch):
    """Copy in the study "first", and return its one record."""
    shutil.copytree(trained, workdir, dirs_exist_ok=True)
    monkeypatch.setenv("WANDB_MODE", "disabled")
    (only,) = Study("first").records().values()
    return only


def left(plan):
    return [job.name for job in unfinished(plan, retry=False)]


@pytest.mark.parametrize("has_links", [True, False])
def test_a_run_is_taken_whole_and_outlives_its_first_study(record, has_links, monkeypatch, caplog):
    def refuse(*_):
        raise PermissionError

    if not has_links:
        monkeypatch.setattr(os, "link", refuse)
    assert ablations.train("tiny.yaml", study="second") == record.model_dump()
    assert 'results of 1 run(s) from the study "first"' in caplog.text
    first, second = Study("first"), Study("second")
    assert second.weights(record.id).samefile(first.weights(record.id)) == has_links
    translations = (first.runs / record.id / "dev.hyp").read_text("utf-8")
    shutil.rmtree(first.runs)
    shutil.rmtree(first.results)
    assert not list(second.runs.glob("*/log"))
    assert (second.runs / record.id / "dev.hyp").read_text("utf-8") == translations
    source = (second.runs / record.id / "dev.src").read_text("utf-8").splitlines()[:3]
    assert ablations.load_model("second").translate(source) == translations.splitlines()[:3]


def test_a_dry_run_counts_it_as_done_and_writes_nothing(record):
    Path("base.yaml").write_text(json.dumps(BASE))
    out, _ = run("sweep", "base.yaml", "--config=tiny.yaml", "--seeds=1", "--dry-run", "--json")
    (listed,) = json.loads(out)["runs"]
    assert (listed["state"], listed["from_study"]) == ("done", "first")
    assert json.loads(out)["estimate"] is None
    assert [path.name for path in Path().glob("r*/*") if path.name[0] != "."] == ["first"] * 2


def test_other_decoding_and_test_scores_come_from_the_other_studys_weights(record):
    config = ablations.load_config("tiny.yaml", {"decode.beam": 2, "data.test": True})
    assert estimate(requests.one_run(config, [], "second"), Options()) is None
    scored = ablations.train(config, study="second")
    assert scored["id"] != record.id
    assert "test_bleu" in scored["metrics"]
    assert scored["curve"] == record.curve  # with its seconds, which no second training repeats

    # The first study's base is a decoding variant here, whose weights lie with this study's base.
    third = ablations.load_config("tiny.yaml", {"decode.beam": 3})
    assert ablations.train(third, {"decode.beam": 1}, study="third") == record.model_dump()
    assert ablations.load_model("third", "beam=1").config.decode.beam == 1


def test_a_record_without_weights_is_taken_only_if_it_has_all_that_is_wanted(record):
    shutil.rmtree("runs")
    assert left(planned(BASE, config="tiny.yaml", seeds=1)) == []
    for override in ("data.test=true", "decode.beam=2"):
        plan = planned(BASE, config="tiny.yaml", overrides=[override], seeds=1)
        plan.save()
        requests.preflight(plan, retry=False)
        assert (left(plan), plan.study.records()) == (["base seed=1"], {})


def test_a_search_takes_the_point_that_it_draws(record):
    search = BASE | {"method": "random", "run_cap": 1}
    table = ablations.sweep(search, "tiny.yaml", study="second", seeds=1)
    assert table.state.tolist() == ["complete"]
    assert Study("second").records() == {record.id: record}


@pytest.fixture
def made_up(workdir):
    plan = planned("heads", study="first", seeds=1)
    plan.save()
    for job in plan.jobs:
        add_record(plan, job)
    (plan := planned("heads", study="second", seeds=1)).study.save_base(plan.base)
    return plan


def test_a_run_that_crashed_here_is_taken(made_up):
    made_up.jobs[0].fail("crashed", "no disk")
    made_up.save()
    assert (made_up.study.failures(), len(made_up.study.records())) == ({}, 5)


def test_a_damaged_record_or_study_is_passed_over(made_up):
    Path("results/first/records", f"{made_up.jobs[1].id}.npz").write_bytes(b"PK")
    Path("results/broken").mkdir()
    Path("results/broken/study.json").write_text("{")
    assert left(made_up) == ["heads=1 seed=1"]
