"""What a Slurm job does on each of its nodes: train, and when told to leave, save and requeue."""

import os
import signal
import subprocess
from contextlib import suppress
from functools import partial
from pathlib import Path

from ablations.launch.ranks import STOPPED, TAKEN, Ranks, import_libraries, launch
from ablations.store.jobs import Job
from ablations.store.records import Study
from ablations.training.placement import Rank, Slot

NOTICE_SECONDS = 120
"""A job asks to be told this long before its time limit."""
_ENDING = "ending"


def last_ending(job: Job) -> tuple[str, str]:
    """Return which attempt at the job ended last, and why."""
    with suppress(FileNotFoundError):
        attempt, _, cause = (job.folder / _ENDING).read_text("utf-8").partition(" ")
        return attempt, cause
    return "", ""


def run_node(job_json: str, slot_json: str) -> None:
    signals: set[int] = set()
    for number in (signal.SIGTERM, signal.SIGUSR2):  # in place of submitit's handlers
        signal.signal(number, lambda number, _: signals.add(number))
    job, slot = Job.model_validate_json(job_json), Slot.model_validate_json(slot_json)
    a_device = int(os.environ.get("SLURM_CPUS_PER_TASK", 0)) // slot.devices
    threads = a_device or int(os.environ.get("SLURM_CPUS_PER_GPU", 1))
    slot = slot.model_copy(update={"threads": threads})
    os.environ["OMP_NUM_THREADS"] = str(threads)
    slurm_id = os.environ["SLURM_JOB_ID"]
    attempt = f"{slurm_id}.{os.environ.get('SLURM_RESTART_COUNT', 0)}"
    node, nodes = (int(os.environ[name]) for name in ("SLURM_NODEID", "SLURM_JOB_NUM_NODES"))
    if not node:  # it would be from before Slurm requeued this job
        Study(job.study).forget_failure(job.id)
    import_libraries()
    first = Rank(0, slot.devices, node, nodes, str(job.folder.resolve() / f"rendezvous-{attempt}"))
    ending = launch(job, slot, first, partial(_watch, job, signals))
    if node:
        return
    for path in job.folder.glob("rendezvous-*"):
        path.unlink(missing_ok=True)
    if job.outcome() or ending == TAKEN:
        return
    if signals:
        _requeue(slurm_id)
    else:  # no coordinator may be there to say so
        job.fail("crashed", ending)


def _watch(job: Job, signals: set[int], ranks: Ranks) -> str:
    """Wait until this node's ranks end, another node's do, or Slurm says so. Return the reason."""
    node, progress_before = ranks.first.node, job.progress()
    attempt = Path(ranks.first.rendezvous).name.removeprefix("rendezvous-")

    def ending_elsewhere() -> str | None:
        whose, cause = last_ending(job)
        return cause if whose == attempt else None

    def must_leave() -> bool:
        # A job that got nowhere is left to its time limit, or it would requeue for ever.
        has_notice = bool(signals) and not node and job.progress() != progress_before
        return signal.SIGTERM in signals or has_notice

    while not (ending := ranks.ending() or ending_elsewhere()):
        if must_leave():
            ranks.stop(NOTICE_SECONDS / 2)
            ending = STOPPED
            break
        ranks.wait(1)
    # The other nodes' ranks end when training does, while rank 0 goes on to score.
    if not ending_elsewhere() and not (node and (signals or ranks.succeeded())):
        (job.folder / _ENDING).write_text(f"{attempt} {ending}", "utf-8")
    return ending


def _requeue(slurm_id: str) -> None:
    """Requeue the job, unless Slurm is ending it: then it is cancelled, or requeued for us."""
    state = subprocess.check_output(["squeue", "--noheader", "--format=%T", "--jobs", slurm_id])
    if state.strip() == b"RUNNING":
        subprocess.run(["scontrol", "requeue", slurm_id], check=True)
