"""Running jobs on a Slurm cluster, through submitit.

A job's name says which run it is, so the queue alone shows what has been submitted. Its state comes
from squeue: submitit asks sacct, which many clusters lack.
"""

import logging
import os
import shlex
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from typing import Any

from ablations.config.identity import digest
from ablations.errors import UserError, require
from ablations.store.jobs import Job
from ablations.store.records import Record
from ablations.sweeps.options import Options
from ablations.sweeps.planning import Plan
from ablations.sweeps.sbatch import ask, rehearse, resources
from ablations.sweeps.search_driver import OPEN_AT_ONCE
from ablations.training import batch_job
from ablations.training.crew import ENVIRONMENT, TAKEN

_SECONDS_FOR_FILES = 90
"""A network file system may show a finished job's record only so much later."""
_SHORTEST_PAUSE, _LONGEST_PAUSE = 1, 30
_HOPELESS = ("Partition", "BadConstraints", "Invalid", "JobHeld", "launch failed")

log = logging.getLogger(__name__)


class SlurmExecutor:
    def __init__(self, plan: Plan, options: Options) -> None:
        """Whatever Slurm would refuse is refused here."""
        require("submitit", "submitit", "--executor slurm")
        if not all(map(shutil.which, ("sbatch", "squeue", "srun"))):
            raise UserError("--executor slurm: sbatch is not on the PATH; run this on a login node")
        self._plan, self._prefix = plan, f"ablations-{digest(str(plan.study.runs.resolve()), 6)}-"
        self._slot, self._sbatch = resources(options)
        drawn = sum(OPEN_AT_ONCE * max(1, len(search.seeds)) for search in plan.searches)
        self.width = options.jobs or len(plan.jobs) + drawn
        self.place = f"Slurm ({self._slot.accelerator})"
        self._jobs: dict[str, Job] = {}
        self._unsent: list[Job] = []
        self._cancelled: set[str] = set()
        self._gone: dict[str, tuple[str, float]] = {}
        """For jobs that have left the queue: how, and until when to wait for their files."""
        self._queue = self._read_queue()
        """Slurm's ids, by ours."""
        self._pause, self._next_look = float(_SHORTEST_PAUSE), 0.0
        if not self._queue:  # or a limit on queued jobs could keep us from attaching
            rehearse(self._sbatch)

    @property
    def running(self) -> list[Job]:
        return list(self._jobs.values())

    def can_start(self, job: Job) -> bool:
        return job.id in self._queue or not job.is_locked()

    def start(self, job: Job) -> None:
        self._jobs[job.id] = job
        self._unsent.append(job)

    def stop(self, job: Job) -> None:
        if job in self._unsent:
            self._unsent.remove(job)
        elif job.id in self._queue:
            subprocess.run(["scancel", self._queue[job.id]], check=False)
            self._cancelled.add(job.id)

    def wait(self, seconds: float) -> list[tuple[Job, str]]:
        if self._unsent:
            self._submit()
            return []
        time.sleep(seconds)
        if time.monotonic() < self._next_look:
            return []
        before = self._queue
        try:
            self._queue = self._read_queue()
        except UserError as error:  # a busy controller; the jobs are still there
            log.warning("%s", error)
        now, ended = time.monotonic(), []
        for job in [job for job in self.running if job.id not in self._queue]:
            if job.id not in self._gone:
                ending = self._ending(job, before.get(job.id, ""))
                self._gone[job.id] = ending, now + _SECONDS_FOR_FILES * ("COMPLETED" in ending)
            if job.outcome() or now >= self._gone[job.id][1]:
                ended.append((self._jobs.pop(job.id), self._gone.pop(job.id)[0]))
        self._pause = _SHORTEST_PAUSE if ended else min(_LONGEST_PAUSE, 1.1 * self._pause)
        self._next_look = now + self._pause
        return ended

    def close(self) -> None:
        staying = (self._jobs.keys() & self._queue.keys()) - self._cancelled
        if ids := sorted(self._queue[run_id] for run_id in staying):
            log.warning(
                "%d job(s) stay with Slurm, and the same command attaches to them again. "
                "To stop them: scancel %s",
                len(ids),
                " ".join(ids),
            )

    def _submit(self) -> None:
        import submitit

        with self._plan.lock():  # another command may be submitting the same runs
            self._queue = self._read_queue()
            while self._unsent:
                job = self._unsent.pop(0)
                if job.id in self._queue or job.is_locked() or isinstance(job.outcome(), Record):
                    continue
                job.begin()
                executor = submitit.SlurmExecutor(
                    job.folder / "slurm", python=f"{shlex.quote(sys.executable)} -P"
                )
                executor.update_parameters(**self._parameters(job))
                arguments = job.model_dump_json(), self._slot.model_dump_json()
                try:
                    self._queue[job.id] = executor.submit(batch_job.serve, *arguments).job_id
                except submitit.core.utils.FailedJobError as error:
                    problem = " ".join(str(error).split())
                    raise UserError(
                        f"{problem}; if that is a limit on jobs, lower --jobs"
                    ) from None
        self._pause = _SHORTEST_PAUSE

    def _parameters(self, job: Job) -> dict[str, Any]:
        sbatch = dict(self._sbatch)
        minutes = sbatch.pop("time")
        return {
            "job_name": self._prefix + job.id,
            "time": minutes,
            "nodes": sbatch.pop("nodes"),
            "ntasks_per_node": 1,
            "signal_delay_s": min(batch_job.NOTICE_SECONDS, 20 * minutes),
            "stderr_to_stdout": True,
            "wckey": None,
            "setup": [f"export {name}={value}" for name, value in ENVIRONMENT.items()],
            # srun does not inherit the job's CPUs in every version of Slurm.
            "srun_args": ["--kill-on-bad-exit", f"--cpus-per-task={sbatch['cpus-per-task']}"],
            "additional_parameters": sbatch | {"requeue": True},
        }

    def _read_queue(self) -> dict[str, str]:
        lines = ask("squeue", "--noheader", "--all", f"--user={os.getuid()}", "--format=%i|%r|%j")
        queue = {}
        for slurm_id, reason, name in (line.split("|", 2) for line in lines.splitlines()):
            if name.startswith(self._prefix):
                queue[name.removeprefix(self._prefix)] = slurm_id
                if reason.startswith(_HOPELESS):
                    log.warning("Slurm may never start a job that waits for %s; see squeue", reason)
        return queue

    def _ending(self, job: Job, slurm_id: str) -> str:
        if job.outcome() or job.is_locked():
            return TAKEN  # if it has not ended, another command has it
        ending = "its Slurm job ended"
        with suppress(UserError):  # Slurm forgets a job after some minutes
            state = ask("squeue", "--noheader", "--states=all", "--format=%T", "--jobs", slurm_id)
            ending += f" as {state.strip()}"
        attempt, cause = batch_job.last_ending(job)
        return f"{ending}: {cause}" if attempt.startswith(f"{slurm_id}.") else ending
