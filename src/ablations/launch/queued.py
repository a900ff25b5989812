"""Which runs Slurm still has, for commands that submit none."""

import os
import subprocess
from collections.abc import Iterable

from ablations.errors import UserError
from ablations.store.records import Study


def queued(study: Study, run_ids: Iterable[str]) -> dict[str, str]:
    """Return Slurm's job id for each of the runs that it has, whoever submitted it."""
    submitted = {
        (path.name.partition("_")[0], run_id)
        for run_id in run_ids
        for path in (study.runs / run_id / "slurm").glob("[0-9]*_*")
    }
    if not submitted:
        return {}
    # A user's own defaults for squeue would hide jobs.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("SQUEUE_")}
    command = "squeue", "--noheader", "--all", "--format=%i %j"
    try:
        lines = subprocess.check_output(command, text=True, env=environment, stderr=subprocess.PIPE)
    except (OSError, subprocess.CalledProcessError):
        for _, run_id in sorted(submitted):
            if study.outcome(run_id) is None:
                raise UserError(
                    f"the run {run_id} was left with Slurm, and squeue does not answer here; "
                    f"repeat this on a login node, or delete {study.runs / run_id / 'slurm'} if "
                    "its job has ended"
                ) from None
        return {}
    # A job's name ends in its run's id.
    jobs = {(line.partition(" ")[0], line.rpartition("-")[2]) for line in lines.splitlines()}
    return {run_id: slurm_id for slurm_id, run_id in submitted & jobs}
