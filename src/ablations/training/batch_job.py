"""What a Slurm job does on each of its nodes: train, and when told to leave, save and requeue."""

import os
import signal
import subprocess
from contextlib import closing, suppress

from ablations.store.jobs import Job
from ablations.store.records import Study
from ablations.training.crew import TAKEN, Crew, import_libraries
from ablations.training.placement import Rank, Slot

NOTICE_SECONDS = 120
"""How long before its time limit a job asks to be told."""
_ENDING = "ending"


def last_ending(job: Job) -> tuple[str, str]:
    """Which try of the job ended last, and why. The other nodes, and the coordinator, ask."""
    with suppress(FileNotFoundError):
        attempt, _, cause = (job.folder / _ENDING).read_text().partition(" ")
        return attempt, cause
    return "", ""


def serve(job_json: str, slot_json: str) -> None:
    signals: set[int] = set()
    for number in (signal.SIGTERM, signal.SIGUSR2):  # in place of submitit's handlers
        signal.signal(number, lambda number, _: signals.add(number))
    job, slot = Job.model_validate_json(job_json), Slot.model_validate_json(slot_json)
    threads = max(1, int(os.environ.get("SLURM_CPUS_PER_TASK", 1)) // slot.devices)
    slot = slot.model_copy(update={"threads": threads})
    os.environ["OMP_NUM_THREADS"] = str(threads)
    slurm_id = os.environ["SLURM_JOB_ID"]
    attempt = f"{slurm_id}.{os.environ.get('SLURM_RESTART_COUNT', 0)}"
    node, nodes = (int(os.environ[name]) for name in ("SLURM_NODEID", "SLURM_JOB_NUM_NODES"))
    meeting = job.folder.resolve() / f"meeting-{attempt}"
    if not node:  # of the try before Slurm requeued this job
        Study(job.study).forget_failure(job.id)
    ending = _train(job, slot, Rank(0, slot.devices, node, nodes, str(meeting)), attempt, signals)
    if node:
        return
    meeting.unlink(missing_ok=True)
    if job.outcome() or ending == TAKEN:
        return
    if signals:
        _requeue(slurm_id)
    else:  # no coordinator may be there to say so
        job.fail("crashed", ending)


def _train(job: Job, slot: Slot, first: Rank, attempt: str, signals: set[int]) -> str:
    """Until this node's ranks end, another node's do, or Slurm says so. Gives the reason."""

    def heard() -> str | None:
        whose, cause = last_ending(job)
        return cause if whose == attempt else None

    def must_leave() -> bool:
        # A job that got nowhere is left to its time limit, or it would requeue for ever.
        has_notice = bool(signals) and not first.node and job.progress() != before
        return signal.SIGTERM in signals or has_notice

    import_libraries()
    before = job.progress()
    with closing(Crew(job, slot, first)) as crew:
        while not (ending := crew.ending() or heard()):
            if must_leave():
                crew.stop(NOTICE_SECONDS / 2)
                ending = "Slurm stopped it"
                break
            crew.wait(1)
        # The other nodes' ranks end when training does, while rank 0 goes on to score.
        if not heard() and not (first.node and (signals or crew.succeeded())):
            (job.folder / _ENDING).write_text(f"{attempt} {ending}")
    return ending


def _requeue(slurm_id: str) -> None:
    """Not a job that Slurm is already ending: that one is cancelled, or requeued for us."""
    state = subprocess.check_output(["squeue", "--noheader", "--format=%T", "--jobs", slurm_id])
    if state.strip() == b"RUNNING":
        subprocess.run(["scontrol", "requeue", slurm_id], check=True)
