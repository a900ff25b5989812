"""A study that began with the released configs carries on under the same command."""

import json
import shutil
from pathlib import Path

import pytest
from studies import planned

from ablations import UserError, load_config
from ablations.config.changes import parse_overrides
from ablations.store.records import Study
from ablations.sweeps import requests
from ablations.sweeps.states import unfinished

ROOT = Path(__file__).parents[2]
BEGUN = ROOT / "tests/released/begun-1"
"""The release planned one seed of `heads` for each of `commands.json`, and stored these studies."""
COMMANDS = json.loads((BEGUN / "commands.json").read_text())
KEEPS = "keeps the base that it began with"


@pytest.fixture(autouse=True)
def _begun(workdir):
    shutil.copytree(BEGUN, workdir, dirs_exist_ok=True)


def plan_of(command, **more):
    config = command["config"]
    if "loaded_with" in command:
        config = load_config(config, command["loaded_with"])
    given = {"overrides": command.get("overrides", ()), "study": command.get("named")} | more
    return planned("heads", config=config, seeds=1, **given)


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command["study"])
def test_the_same_command_plans_the_same_runs_every_time(command, caplog):
    for _ in range(2):
        plan = plan_of(command)
        assert (plan.study.name, [job.id for job in plan.jobs]) == (
            command["study"],
            command["ids"],
        )
        plan.save()
    is_as_today = plan_of(command, study="new").base.config == plan.base.config
    assert caplog.text.count(KEEPS) == (0 if is_as_today else 2)


def test_the_message_names_the_change_and_its_way_out_works(caplog):
    old = planned("heads", config="toy")
    assert "(decode.min_length was 0, now 1)" in caplog.text
    assert "--study NAME" in caplog.text
    new = planned("heads", config="toy", study="new")
    assert [plan.base.config.decode.min_length for plan in (old, new)] == [0, 1]


@pytest.mark.parametrize("config", ["quick", load_config("quick")], ids=["name", "object"])
def test_a_lone_run_joins_the_old_study(config):
    (job,) = requests.one_run(config, parse_overrides(["model.heads=4"]), None).jobs
    assert (job.study, job.id) == ("quick", COMMANDS[0]["ids"][2])


def test_a_users_own_edit_is_refused():
    Path("mine.yaml").write_text(f"{Path('mine.yaml').read_text()}\ntrain.steps: 7")
    with pytest.raises(UserError, match=r"another base .*train.steps was 900, now 7"):
        planned("heads", config="mine.yaml")


def test_a_study_begun_today_with_the_old_settings_is_not_taken_for_an_old_one():
    planned("heads", config="toy", overrides=["decode.min_length=0"], study="today").save()
    with pytest.raises(UserError, match="another base"):
        planned("heads", config="toy", study="today")


def test_the_manuals_commands_find_the_published_records():
    for name in ("reference", "reference-fr", "reference-long"):
        unwanted = shutil.ignore_patterns("plots*")
        shutil.copytree(ROOT / "results" / name, Study(name).results, ignore=unwanted)
    for sweeps, name, overrides in (
        (["all", "modern"], "reference", []),
        (["conclusions"], "reference-fr", ["data.target=fr"]),
        (["window"], "reference-long", ["data.concat=4", "data.dev_sets=null"]),
    ):
        plan = planned(*sweeps, config="multi30k", overrides=overrides, study=name)
        assert not unfinished(plan, retry=False)
