import shutil
from pathlib import Path

import pytest
import torch
from studies import add_record, planned

from ablations import load_config
from ablations.store.checkpoints import Weights, save_weights
from ablations.store.records import Study
from ablations.training.hardware import Hardware
from ablations.training.precision import choose_precision

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _with_amx(workdir, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": True})


def saved_plan(config, sweep="d_model"):
    (plan := planned(sweep, config=config)).save()
    return plan


def precisions(plan):
    return {choose_precision(job.config, CPU, plan.study) for job in plan.jobs}


@pytest.mark.parametrize(
    ("config", "changes", "used"),
    [
        ("toy", {}, "fp32"),
        ("quick", {}, "fp32"),
        ("quick", {"train.batch_tokens": 25_000}, "fp32"),
        ("multi30k", {}, "bf16"),
        ("multi30k", {"train.batch_tokens": 100}, "fp32"),
        ("paper", {}, "bf16"),
    ],
)
def test_auto_takes_a_cpus_bf16_only_for_large_products(config, changes, used):
    assert Hardware.set_up(load_config(config, changes), "cpu", 1).precision == used


@pytest.mark.parametrize(
    ("config", "written", "switch", "used"),
    [
        ("paper", "auto", "0", "fp32"),
        ("toy", "auto", "1", "bf16"),
        ("toy", "bf16", "0", "bf16"),
        ("paper", "fp32", "1", "fp32"),
    ],
)
def test_the_switch_overrules_auto_alone(monkeypatch, config, written, switch, used):
    monkeypatch.setenv("ABLATIONS_BF16", switch)
    assert choose_precision(load_config(config, {"train.precision": written}), CPU) == used


@pytest.mark.parametrize(("config", "used"), [("quick", "fp32"), ("multi30k", "bf16")])
def test_wider_and_narrower_rows_take_bases_precision(config, used):
    assert precisions(saved_plan(config)) == {used}


@pytest.mark.parametrize(("config", "begun_in"), [("quick", "bf16"), ("multi30k", "fp32")])
def test_a_study_carries_on_in_the_precision_of_its_records(config, begun_in, monkeypatch, caplog):
    plan = saved_plan(config)
    add_record(plan, plan.jobs[0], provenance={"precision": begun_in})
    assert precisions(plan) == {begun_in}
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    assert precisions(plan) == {"fp32"}
    assert ("earlier runs did so in bf16" in caplog.text) == (begun_in == "bf16")


def test_a_row_with_a_precision_of_its_own_does_not_decide_for_the_others():
    sweep = {"method": "grid", "parameters": {"train.precision": {"value": "bf16"}}}
    plan = saved_plan("quick", sweep)
    add_record(plan, plan.jobs[1], provenance={"precision": "bf16"})
    assert choose_precision(plan.jobs[0].config, CPU, plan.study) == "fp32"


def test_a_study_that_was_stopped_while_scoring_its_first_run_carries_on_likewise():
    plan = saved_plan("quick")
    (job := plan.jobs[0]).begin()
    save_weights(job.weights, Weights(job.config, {}, [], {"precision": "bf16"}))
    assert precisions(plan) == {"bf16"}
    for folder in ("results", "runs"):
        Path(folder, "quick").rename(Path(folder, "renamed"))
    assert choose_precision(job.config, CPU, Study("renamed")) == "bf16"


def test_a_released_study_with_only_a_checkpoint_carries_on_likewise():
    shutil.copytree(Path(__file__).parents[1] / "released/stopped-ranks-1", ".", dirs_exist_ok=True)
    for path in (*Path().glob("runs/old/*/job.json"), Path("results/old/study.json")):
        path.write_text(path.read_text().replace('"fp32"', '"auto"'))
    study, (path,) = Study("old"), Path().glob("runs/old/*/resume.ckpt")
    state = torch.load(path)
    for begun_in in ("fp32", "bf16"):
        state["hardware"]["precision"] = begun_in
        torch.save(state, path)
        assert choose_precision(study.base().config, CPU, study) == begun_in
