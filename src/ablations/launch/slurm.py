"""Running jobs on a Slurm cluster, through submitit.

A job's name says which run it is, so the queue alone shows what has been submitted. Its state comes
from squeue: submitit asks sacct, which many clusters lack.
"""

import logging
import math
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from ablations.config.identity import digest
from ablations.errors import UserError, require, suggest
from ablations.launch import slurm_job
from ablations.launch.options import Options
from ablations.launch.ranks import FORKING_ENVIRONMENT, TAKEN
from ablations.store.jobs import Job
from ablations.store.records import Record, Study
from ablations.training.placement import Slot

DEFAULT_MINUTES = 240
_RESERVED_OPTIONS = {
    *("job-name", "ntasks", "ntasks-per-node", "signal", "array"),
    *("output", "no-requeue", "chdir", "clusters", "cluster"),
}
_OF_AN_ALLOCATION = (
    "SLURM_",
    "SLURMD_",
    "SBATCH_",
    "SRUN_",
    "SALLOC_",
    "SUBMITIT_",
    "CUDA_VISIBLE",
)
_OF_THE_CLUSTER = ("SLURM_CONF", "SLURM_JWT")
_SECONDS_FOR_FILES = 90
"""A network file system may show a finished job's record only so much later."""
_SHORTEST_PAUSE, _LONGEST_PAUSE = 1, 30
_HOPELESS = ("Partition", "BadConstraints", "Invalid", "JobHeld", "launch failed")

log = logging.getLogger(__name__)


class SlurmExecutor:
    def __init__(self, study: Study, width: int, options: Options) -> None:
        """Whatever Slurm would refuse is refused here."""
        require("submitit", "submitit", "--executor slurm")
        if not all(map(shutil.which, ("sbatch", "squeue", "srun"))):
            raise UserError("--executor slurm: sbatch is not on the PATH; run this on a login node")
        self._study, self._prefix = study, f"ablations-{digest(str(study.runs.resolve()), 6)}-"
        self._slot, self._sbatch = _resources(options)
        self.width, self._extensions = width, options.extensions
        self.place = f"Slurm ({self._slot.accelerator})"
        self._jobs: dict[str, Job] = {}
        self._unsent: list[Job] = []
        self._cancelled: set[str] = set()
        self._gone: dict[str, tuple[str, float]] = {}
        """This says how each job left the queue, and until when to wait for its files."""
        self._queue = self._read_queue()
        """This maps our run ids to Slurm's job ids."""
        self._pause, self._next_look = float(_SHORTEST_PAUSE), 0.0
        if not self._queue:  # or a limit on queued jobs could keep us from attaching
            _test_submission(self._sbatch)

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

        with self._study.lock():  # another command may be submitting the same runs
            self._queue = self._read_queue()
            while self._unsent:
                job = self._unsent.pop(0)
                if job.id in self._queue or job.is_locked() or isinstance(job.outcome(), Record):
                    continue
                job.begin(self._extensions)
                executor = submitit.SlurmExecutor(
                    job.folder / "slurm", python=f"{shlex.quote(sys.executable)} -P"
                )
                executor.update_parameters(**self._parameters(job))
                arguments = job.model_dump_json(), self._slot.model_dump_json()
                try:
                    with _outside_the_allocation():
                        submitted = executor.submit(slurm_job.run_node, *arguments)
                    self._queue[job.id] = submitted.job_id
                except submitit.core.utils.FailedJobError as error:
                    problem = " ".join(str(error).split())
                    raise UserError(
                        f"{problem}; if that is a limit on jobs, lower --jobs"
                    ) from None
        self._pause = _SHORTEST_PAUSE

    def _parameters(self, job: Job) -> dict[str, Any]:
        sbatch = dict(self._sbatch)
        minutes = sbatch.pop("time")
        # srun does not inherit the job's CPUs in every version of Slurm.
        cpus = [f"--{key}={sbatch[key]}" for key in ("cpus-per-task",) if key in sbatch]
        return {
            "job_name": self._prefix + job.id,
            "time": minutes,
            "nodes": sbatch.pop("nodes"),
            "ntasks_per_node": 1,
            "signal_delay_s": min(slurm_job.NOTICE_SECONDS, 20 * minutes),
            "stderr_to_stdout": True,
            "wckey": None,
            "setup": [f"export {name}={value}" for name, value in FORKING_ENVIRONMENT.items()],
            "srun_args": ["--kill-on-bad-exit", *cpus],
            "additional_parameters": sbatch | {"requeue": True},
        }

    def _read_queue(self) -> dict[str, str]:
        lines = _slurm(
            "squeue", "--noheader", "--all", f"--user={os.getuid()}", "--format=%i|%r|%j"
        )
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
            state = _slurm(
                "squeue", "--noheader", "--states=all", "--format=%T", "--jobs", slurm_id
            )
            ending += f" as {state.strip()}"
        attempt, cause = slurm_job.last_ending(job)
        return f"{ending}: {cause}" if attempt.startswith(f"{slurm_id}.") else ending


def _resources(options: Options) -> tuple[Slot, dict[str, Any]]:
    """Return what a run gets on each of its nodes, and the options of sbatch that ask for it."""
    sbatch = {str(key).lstrip("-").replace("_", "-"): v for key, v in options.slurm.items()}
    for key, value in sbatch.items():
        if key in _RESERVED_OPTIONS:
            raise UserError(f"--slurm {key}: runs are found and followed through this; drop it")
        if not re.fullmatch(r"[a-z][a-z-]+", key) or not str(value).isprintable():
            raise UserError(f"--slurm {key}: expected an option of sbatch, such as account=lab")
    if not str(sbatch.setdefault("nodes", 1)).isdigit() or not (nodes := int(str(sbatch["nodes"]))):
        raise UserError(f"--nodes cannot be {sbatch['nodes']}; use 1 or more")
    each, left_over = divmod(options.devices or nodes, nodes)
    if left_over:
        raise UserError(
            f"--devices counts all of a run's devices, so {options.devices} cannot be shared "
            f"among {nodes} nodes; use a multiple of {nodes}"
        )
    cuda = _has_gpus(sbatch) if options.accelerator == "auto" else options.accelerator != "cpu"
    if cuda and not {"gres", "gpus", "gpus-per-node"} & sbatch.keys():
        sbatch["gres"] = f"gpu:{each}"
    if options.threads and (keys := {"cpus-per-task", "cpus-per-gpu"} & sbatch.keys()):
        raise UserError(f"--threads and --slurm {min(keys)} both set a run's CPUs; drop one")
    if "cpus-per-gpu" not in sbatch:  # Slurm refuses the two together
        sbatch.setdefault("cpus-per-task", each * (options.threads or (2 if cuda else 1)))
    for key in ("account", "qos"):  # these say who pays, so they outlast an allocation
        if value := os.environ.get(f"SBATCH_{key.upper()}"):
            sbatch.setdefault(key, value)
    sbatch |= {"nodes": nodes, "time": _minutes(str(sbatch.get("time", DEFAULT_MINUTES)))}
    accelerator: Any = "cuda" if cuda else "cpu"
    return Slot(accelerator=accelerator, devices=each, micro_tokens=options.micro_tokens), sbatch


@contextmanager
def _outside_the_allocation() -> Iterator[None]:
    """Hide the variables of a job that this command runs in, which would override a new job's.

    submitit's `clean_env` would also hide those that find the cluster.
    """
    names = [name for name in os.environ if name.startswith(_OF_AN_ALLOCATION)]
    names = [name for name in names if not name.startswith(_OF_THE_CLUSTER)]
    hidden = {name: os.environ.pop(name) for name in names} if "SLURM_JOB_ID" in names else {}
    try:
        yield
    finally:
        os.environ.update(hidden)


def _test_submission(sbatch: Mapping[str, object]) -> None:
    flags = (f"--{key}" if value is True else f"--{key}={value}" for key, value in sbatch.items())
    try:
        with _outside_the_allocation():
            _slurm("sbatch", "--test-only", "--wrap=true", *flags)
    except UserError as error:
        # It also says this when nodes are down, which a real job would wait for.
        where = [f"--partition={sbatch['partition']}"] if "partition" in sbatch else []
        states = _slurm("sinfo", "--noheader", "--format=%t", *where).split()
        if "not available" not in str(error) or {"idle", "mix", "alloc"} >= set(states):
            raise


def _has_gpus(sbatch: Mapping[str, object]) -> bool:
    """Return whether the partition has GPUs. The machine that submits seldom has any."""
    lines = [line.split() for line in _slurm("sinfo", "--noheader", "--format=%P %G").splitlines()]
    if "partition" not in sbatch:
        return any("gpu" in gres for name, gres in lines if name.endswith("*"))
    chosen, known = str(sbatch["partition"]).split(","), {name.rstrip("*") for name, _ in lines}
    for name in set(chosen) - known:
        raise UserError(f'unknown partition "{name}"; {suggest(name, known)}')
    return any("gpu" in gres for name, gres in lines if name.rstrip("*") in chosen)


def _minutes(text: str) -> int:
    """Read any of Slurm's ways of writing a time."""
    if match := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text):
        parts = [int(part) for part in match[2].split(":")]
        units = (60, 1, 1 / 60) if match[1] or len(parts) == 3 else (1, 1 / 60)
        total = 1440 * int(match[1] or 0) + sum(n * u for n, u in zip(parts, units, strict=False))
        if total:
            return math.ceil(total)
    raise UserError(f'--time cannot be "{text}"; give minutes, H:MM:SS or D-H')


def _slurm(*command: str) -> str:
    # A user's own defaults for squeue would hide jobs, which would then be submitted again.
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SINFO_"))}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    if done.returncode:
        problem = " ".join(done.stderr.split())
        raise UserError(
            f"{command[0]} failed ({problem}); check the cluster, and the Slurm options"
        )
    return done.stdout
