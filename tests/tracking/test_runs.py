"""The real W&B client, against a stand-in for its server on loopback."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import wandb
from wandb_server import serving

from ablations.tracking import service

ONE_RUN = """
import logging, os, sys
from pathlib import Path
from studies import add_record, planned
from ablations.tracking.runs import WandbRun

logging.basicConfig()
plan = planned("heads")
plan.save()
job, step = plan.jobs[2], int(sys.argv[1])
page = WandbRun(job)
page.log({"train/loss": 3.5}, step)
print("started", flush=True)
sys.stdin.read()
page.log_samples(["a <b>"], ["ein"], ["eine"])
page.finish(add_record(plan, job) if step == 50 else None)
os._exit(0)
"""

pytestmark = pytest.mark.usefixtures("workdir")


def track(server, step=50, meanwhile=lambda: None, **variables):
    """Log a run. Return the modes of the runs that the client left on disk, and what it said."""
    paths = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
    variables = server.variables() | {"PYTHONPATH": os.pathsep.join(paths)} | variables
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-c", ONE_RUN, str(step)]
    process = subprocess.Popen(command, env=os.environ | variables, text=True, **pipes)
    process.stdout.readline()
    meanwhile()
    said = process.communicate()[1]
    assert process.returncode == 0, said
    return {path.parent.name.split("-")[0] for path in Path().rglob("*run-*/*.wandb")}, said


def test_a_logged_in_user_logs_online_and_a_resumed_run_keeps_its_page(wandb_server):
    login = f"machine {wandb_server.url[7:]} login user password {'a' * 40}\n"
    Path("netrc").write_text(login)
    for step in (25, 50):
        assert track(wandb_server, step, WANDB_API_KEY="", NETRC="netrc")[0] == {"run"}
    ((name, run),) = wandb_server.runs.items()
    assert (run["displayName"], run["groupName"]) == ("heads=4 seed=1", "toy: heads=4")
    assert run["tags"] == ["toy", "heads"]
    assert json.loads(run["config"])["resolved"]["value"]["model"]["d_k"] == 16
    assert [row["_step"] for row in run["history"] if "train/loss" in row] == [25, 50]
    (record,) = Path().glob("results/toy/records/*.json")
    assert run["history"][-1]["dev/bleu"] == json.loads(record.read_text())["metrics"]["dev_bleu"]
    samples = json.loads(wandb_server.files[name, run["history"][-1]["dev/samples"]["path"]])
    assert samples["data"] == [["a <b>", "ein", "eine"]]


@pytest.mark.parametrize("variables", [{"WANDB_API_KEY": ""}, {"WANDB_MODE": "offline"}])
def test_anyone_else_logs_offline_and_sends_nothing(wandb_server, variables):
    assert track(wandb_server, **variables)[0] == {"offline"}
    assert wandb_server.received == []


@pytest.mark.parametrize(("machine", "found"), [("api.wandb.ai", True), ("example.org", False)])
def test_the_usual_netrc_entry_is_a_login_at_the_default_host(monkeypatch, machine, found):
    Path("netrc").write_text(f"machine {machine} login user password {'a' * 40}\n")
    monkeypatch.setenv("NETRC", "netrc")
    # With these in place of the session's settings, no helper starts and nothing can connect.
    monkeypatch.setattr(wandb, "setup", lambda: SimpleNamespace(settings=wandb.Settings()))
    assert service.is_logged_in() == found


def test_the_server_is_reached_through_the_clients_own_proxy(wandb_server):
    variables = {"WANDB_BASE_URL": "http://127.0.0.1:9", "WANDB_HTTP_PROXY": wandb_server.url}
    code = "from ablations.tracking import service; service.connect()"
    environment = os.environ | wandb_server.variables() | variables
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)
    assert wandb_server.received


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variables", "cause", "way_out"),
    [
        ({"WANDB_API_KEY": "b" * 40}, "refused the login (user is not", "wandb login --relogin"),
        ({"WANDB_API_KEY": "short"}, "refused the login (WANDB_API_KEY", "wandb login --relogin"),
        ({"WANDB_PROJECT": "theirs"}, '"theirs" (permission denied)', "WANDB_PROJECT"),
    ],
)
def test_a_refusal_is_named_and_the_run_goes_offline(wandb_server, variables, cause, way_out):
    wandb_server.forbidden_projects.add("theirs")
    modes, said = track(wandb_server, **variables)
    (warning,) = (line for line in said.splitlines() if line.startswith("WARNING:ablations"))
    assert cause in warning
    assert way_out in warning
    assert "offline" in modes


@pytest.mark.slow
def test_a_run_whose_page_was_deleted_gets_a_new_one(wandb_server):
    track(wandb_server, 25)
    wandb_server.delete(*wandb_server.runs)
    modes, said = track(wandb_server)
    ((name, run),) = wandb_server.runs.items()
    assert (modes, run["exitcode"]) == ({"run"}, 0)
    assert [path.read_text() for path in Path().rglob("wandb.id")] == [name]
    assert "WARNING:ablations" not in said


@pytest.mark.slow
def test_a_slow_upload_is_waited_for(wandb_server):
    wandb_server.upload_seconds = 7
    _, said = track(wandb_server)
    ((name, run),) = wandb_server.runs.items()
    assert (run["exitcode"], (name, service.ARCHIVE) in wandb_server.files) == (0, True)
    assert "wandb sync" not in said


@pytest.mark.slow
@pytest.mark.parametrize("hangs", [False, True])
def test_a_server_that_does_not_answer_sends_the_run_offline(wandb_server, hangs):
    wandb_server.hanging = hangs
    if not hangs:
        wandb_server.shutdown()
        wandb_server.server_close()
    modes, said = track(wandb_server)
    assert modes == {"offline"}
    assert "W&B does not answer" in said


@pytest.mark.slow
def test_a_server_that_fails_as_the_run_starts_sends_it_offline(wandb_server):
    wandb_server.UpsertBucket = lambda _: setattr(wandb_server, "hanging", True)
    modes, said = track(wandb_server)
    (warning,) = (line for line in said.splitlines() if line.startswith("WARNING:ablations"))
    assert "W&B does not answer" in warning
    assert "offline" in modes


@pytest.mark.slow
def test_a_server_that_stops_answering_leaves_the_run_to_be_synced(wandb_server):
    _, said = track(wandb_server, meanwhile=lambda: setattr(wandb_server, "hanging", True))
    command = shlex.split(said.partition("To upload it: ")[2].splitlines()[0])
    with serving() as later:  # the first would still take what it was sent while it hung
        environment = os.environ | later.variables()
        subprocess.run([sys.executable, "-m", *command], env=environment, check=True)
    ((name, run),) = later.runs.items()
    assert (name, service.ARCHIVE) in later.files
    assert "dev/bleu" in run["history"][-1]
    assert run["exitcode"] == 0


@pytest.mark.parametrize(
    ("asked", "sent"), [({}, False), ({"WANDB_ERROR_REPORTING": "true"}, True)]
)
def test_crash_reports_are_off_unless_asked_for(asked, sent):
    others = {name: value for name, value in os.environ.items() if name != "WANDB_ERROR_REPORTING"}
    code = "import ablations.tracking, os; print(os.environ['WANDB_ERROR_REPORTING'] == 'true')"
    assert subprocess.check_output([sys.executable, "-c", code], env=others | asked, text=True) == (
        f"{sent}\n"
    )
