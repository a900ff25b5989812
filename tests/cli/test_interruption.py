"""Nothing is lost, however a command or a run ends."""

import json
import re
import resource
import signal
from pathlib import Path

import psutil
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
    weights,
    write_tiny,
)

from ablations.store.records import Study

SWEEP = ["sweep", "mine", "--config=tiny", "--study=s", "--seeds=1", "--accelerator=cpu"]
ENDLESS = [*SWEEP, "train.batch_tokens=50", "train.steps=1000000", "train.eval_every=1000000"]


@pytest.fixture(autouse=True)
def _tiny(workdir):
    write_tiny()


def start_and_reach(step, command=ENDLESS):
    """Start a sweep and wait until it is past `step`. Return it, its processes and that step."""
    for old in Path().glob("runs/s/*/progress.json"):
        old.unlink()
    sweep = start(*command)
    seen = until(lambda: (found := step_reached()) > step and found, sweep)
    return sweep, family(sweep), seen


def ranks(sweep):
    return sorted(psutil.Process(sweep.pid).children()[0].children(), key=lambda rank: rank.pid)


@pytest.mark.slow
def test_a_run_outlives_each_way_of_ending_its_command(no_wandb):
    sweep, processes, reached = start_and_reach(200)
    assert "running at step" in run("status")[0]
    sweep.terminate()
    table, messages = finish(sweep, 130)
    assert "1 missing" in table
    assert "The same command carries on" in messages
    assert_all_end(processes)

    sweep, processes, resumed_at = start_and_reach(0)
    assert resumed_at > reached
    sweep.kill()
    sweep.communicate()
    assert_all_end(processes)

    sweep, processes, resumed_again_at = start_and_reach(0)
    assert resumed_again_at > resumed_at
    ranks(sweep)[0].kill()
    table, messages = finish(sweep, 1)
    assert "1 crashed" in table
    assert "its process was killed" in messages
    assert_all_end(processes)
    assert list(Path().glob("runs/s/*/resume.ckpt"))
    (failed,) = json.loads(run("status", "--json")[0])["runs"]
    assert (failed["state"], Path(failed["log"]).exists()) == ("failed", True)


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_dies_ends_its_run(victim):
    sweep, processes, _ = start_and_reach(0, [*ENDLESS, "--devices=2"])
    ranks(sweep)[victim].kill()
    assert f"its rank {victim} was killed" in finish(sweep, 1)[1]
    assert_all_end(processes)


@pytest.mark.slow
def test_two_ranks_leave_one_record_and_one_wandb_run_however_often_they_are_stopped():
    command = [*SWEEP, "train.steps=200", "train.eval_every=100", "--devices=2"]
    sweep, processes, _ = start_and_reach(0, command)
    sweep.send_signal(signal.SIGINT)
    finish(sweep, 130)
    assert_all_end(processes)
    (checkpoint,) = Path().glob("runs/s/*/resume.ckpt")
    checkpoint.with_name(".resume.ckpt.1234.partial").write_text("left by a kill")
    run(*command)
    keep_to_itself("s")
    run(*command, "--study=whole")
    assert weights("s") == weights("whole")
    (record,) = Study("s").records().values()
    assert record.provenance["devices"] == 2
    assert len(Study("s").sentences(record.id)["dev_nll"]) == 400
    assert len({path.name for path in Path().glob("runs/s/*/wandb/*run-*/*.wandb")}) == 1
    assert [path.name for path in checkpoint.parent.glob("*ckpt*")] == ["weights.ckpt"]


@pytest.mark.slow
def test_a_disk_that_takes_no_more_and_a_cut_off_checkpoint_are_named_and_harm_nothing(no_wandb):
    run(*SWEEP)
    before = {path: path.read_bytes() for path in Path().glob("results/s/records/*")}
    write_tiny("{model.d_ff: {value: 4096}}")

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))

    assert re.search("File too large: .*weights.ckpt", run(*SWEEP, status=1, preexec_fn=limit)[1])
    assert not list(Path().rglob("*.partial"))
    (failure,) = Study("s").failures().values()
    Path("runs/s", failure.id, "resume.ckpt").write_bytes(b"PK\x03\x04 cut off")
    assert "resume.ckpt is damaged" in run(*SWEEP)[1]
    assert len(Study("s").records()) == 2
    assert {path: path.read_bytes() for path in before} == before
