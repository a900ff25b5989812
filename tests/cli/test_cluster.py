"""A real Slurm and a real PostgreSQL."""

import json
import os
from pathlib import Path

import optuna
import psutil
import pytest
import pytorch_lightning as pl
import services
import torch
from commands import finish, keep_to_itself, run, start, step_reached, until, weights, write_tiny
from services import ask

import ablations
from ablations.store.records import Study

SWEEP = ["sweep", "mine", "--config=tiny", "--seeds=1"]
ON_SLURM = [*SWEEP, "--executor=slurm", "--study=s"]
LONG = ["train.steps=2000", "train.eval_every=500", "train.batch_tokens=50"]

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("workdir", "no_wandb")]


def on_slurm(test):
    return pytest.mark.slurm(pytest.mark.xdist_group("slurm")(test))


@pytest.fixture(scope="module")
def cluster():
    with services.slurm():
        yield


@pytest.fixture
def slurm(cluster):
    write_tiny()
    yield
    services.cancel_all()


def queue(fields="%i"):
    return ask("squeue", "--noheader", f"--format={fields}").splitlines()


def stops():
    return sum(log.read_text().count("stopped and saved") for log in Path().glob("runs/s/*/log"))


@on_slurm
def test_a_job_outlives_its_coordinator_a_time_limit_and_pre_emption(slurm):
    run(
        *SWEEP,
        *LONG,
        "--study=whole",
        "--accelerator=cpu",
        env=os.environ | {"LOKY_MAX_CPU_COUNT": "1"},
    )
    keep_to_itself("whole")
    sweep = start(*ON_SLURM, *LONG, "--time=1:30:00", "--partition=main", "--slurm=comment=a b")
    until(step_reached, sweep)
    ((job, minutes, comment),) = (line.split("|") for line in queue("%i|%l|%k"))
    assert (minutes, comment) == ("1:30:00", "a b")
    ask("scancel", "--signal=USR2", job)  # the notice that Slurm gives before a time limit
    until(lambda: queue("%T") == ["PENDING"])
    assert stops() == 1
    sweep.terminate()
    assert f"scancel {job}" in finish(sweep, 130)[1]

    attached, reached = [start(*ON_SLURM, *LONG) for _ in "ab"], step_reached()
    until(lambda: step_reached() > reached + 50, attached[0])
    urgent = ["--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null"]
    assert ask("sbatch", *urgent, "--wrap=true")
    for each in attached:
        finish(each)
    assert stops() == 2
    assert [path.name for path in Path().glob("runs/s/*/slurm/[0-9]*.sh")] == [
        f"{job}_submission.sh"
    ]
    assert weights("s") == weights("whole")


@on_slurm
def test_a_run_spans_nodes_and_a_cancelled_job_is_named(slurm):
    run(*ON_SLURM, "--nodes=2", "--devices=4")
    (record,) = Study("s").records().values()
    assert record.provenance["devices"] == 4
    write_tiny("{train.steps: {value: 1000000}}")
    sweep = start(*ON_SLURM)
    until(lambda: step_reached() > 40, sweep)
    ask("scancel", *queue())
    assert "its Slurm job ended as CANCELLED" in finish(sweep, 1)[1]
    assert (queue(), stops()) == ([], 1)


@on_slurm
def test_each_detached_command_submits_the_next_round_of_settling(slurm):
    write_tiny("{model.heads: {value: 2}}")
    for records in (2, 6, 6):
        out, _ = run(*ON_SLURM, "--settle", "--max-seeds=3", "--detach", "--json")
        until(lambda: not queue())
        assert len(json.loads(out)["runs"]) == len(Study("s").records()) == records


@on_slurm
def test_detached_commands_tune_a_plug_in_and_then_train_its_row(slurm, own_parts):
    write_tiny(
        '{train.loss: {value: "z_loss:ZLoss"}}', "method: grid\ntune: {extra.z_weight: [1e-3, 9]}"
    )
    for records in (2, 4):
        run(*ON_SLURM, "--detach")
        until(lambda: not queue())
        assert len(Study("s").records()) == records
    assert ablations.table3("s")["extra.z_weight"][1] == 1e-3


@on_slurm
def test_jobs_that_are_submitted_from_an_allocation_inherit_none_of_it(slurm):
    inside = {"SLURM_JOB_ID": "999", "SLURM_MEM_PER_NODE": "999999999", "SLURM_CPUS_PER_TASK": "64"}
    inside |= {"SBATCH_PARTITION": "gpu", "SBATCH_JOB_NAME": "outer", "SLURM_NTASKS": "8"}
    run(*ON_SLURM, env=os.environ | inside)
    (record,) = Study("s").records().values()
    assert record.provenance["threads"] == 1


@on_slurm
def test_cpus_per_gpu_replaces_our_own_request(slurm):
    run(*ON_SLURM, "--partition=gpu", "--slurm=cpus-per-gpu=2", "--detach")
    (script,) = (path.read_text() for path in Path().glob("runs/s/*/slurm/[0-9]*.sh"))
    assert "--cpus-per-gpu=2" in script
    assert "cpus-per-task" not in script


class NoMemoryOnTheSecondNode(pl.Callback):
    def on_before_backward(self, trainer, *_):
        if (trainer.node_rank, trainer.global_step, trainer.accumulate_grad_batches) == (1, 5, 1):
            raise torch.OutOfMemoryError


@on_slurm
def test_all_nodes_start_again_when_one_runs_out_of_memory(slurm):
    options = {"executor": "slurm", "slurm": {"nodes": 2}}
    record = ablations.train("tiny", callbacks=[NoMemoryOnTheSecondNode()], **options)
    assert (record["provenance"]["devices"], record["provenance"]["micro_tokens"]) == (2, 50)
    assert not Study("tiny").failures()


@on_slurm
def test_a_run_that_is_killed_with_no_coordinator_there_is_shown_as_failed(slurm):
    run(*ON_SLURM, "train.steps=1000000", "--detach")
    until(step_reached)
    (log,) = Path.cwd().glob("runs/s/*/log")
    (rank,) = (
        process
        for process in psutil.process_iter(["cmdline"])
        if str(log.with_name("slurm")) in (process.info["cmdline"] or ())
        and str(log) in (file.path for file in process.open_files())
    )
    rank.kill()
    until(lambda: not queue())
    assert "its process was killed" in run("status")[0]


@on_slurm
def test_a_gpu_partition_is_asked_for_gpus_once_however_often_the_command_is_given(slurm):
    for _ in range(2):
        out, _ = run(*ON_SLURM, "--partition=gpu", "--devices=2", "--detach", "--json")
        assert [each["state"] for each in json.loads(out)["runs"]] == ["waiting"]
        (asked,) = queue("%P %b %C")
        assert asked.replace("gres:", "").replace("gres/", "") == "gpu gpu:2 4"


@on_slurm
@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--partition=mian", 'unknown partition "mian"; did you mean "main"?'),
        ("--time=4h", '--time cannot be "4h"'),
        ("--devices=64", "sbatch failed"),
        ("--slurm=acount=lab", "unrecognized option"),
    ],
)
def test_what_slurm_would_refuse_is_refused_at_once(slurm, option, message):
    assert message in run(*ON_SLURM, "--partition=main", option, "--detach", status=2)[1]
    assert not Path("results").exists()


@pytest.mark.postgresql
def test_machines_that_start_together_share_one_search_through_postgresql(workdir):
    search = "method: bayes\nrun_cap: 6\nmetric: {name: dev/ppl}"
    machines = [workdir / name for name in "abc"]
    for machine in machines:
        write_tiny("{train.lr_scale: {min: 0.1, max: 0.6}}", search, machine)
    with services.postgres() as url:
        command = [*SWEEP, f"--storage={url}", "--jobs=1", "--accelerator=cpu"]
        for process in [start(*command, cwd=machine) for machine in machines]:
            finish(process)
        for machine in machines:  # for what was still running elsewhere
            run(*command, cwd=machine)
        trials = optuna.load_study(study_name=None, storage=url).get_trials()
    rates = {trial.params["train.lr_scale"] for trial in trials if trial.state.name == "COMPLETE"}
    assert len(rates) == len(list(workdir.glob("*/runs/tiny/*/weights.ckpt"))) == 6
    tables = {(machine / "results/tiny/mine-trials.csv").read_text() for machine in machines}
    assert [table.count(",complete,") for table in tables] == [6]
