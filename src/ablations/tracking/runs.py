"""A run's page in Weights & Biases. Records are the truth, so trouble here never fails a run."""

import logging
import os
import shlex
import uuid
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import wandb

from ablations.store import archives
from ablations.store.files import write_text
from ablations.store.jobs import Job
from ablations.store.records import Failure, Record, Study, logged_name
from ablations.tracking import offline
from ablations.tracking.service import ARCHIVE, finish_run, never_failing, start_run, within

STOPPED = "it was stopped from W&B"
"""This is the cause of the failure, of the kind `pruned`, that the Stop button leaves."""

_SAMPLES, _TABLE_SECONDS = 10, 3
_INTERRUPTED = 255
"""W&B's client ends a run with this code after SIGINT."""

log = logging.getLogger(__name__)


class WandbRun:
    def __init__(self, job: Job, *, replay: bool = False) -> None:
        self._job, self.run = job, None
        self._id_file = job.folder / "wandb.id"
        """A resumed run carries on its page under this id. An agent chooses its own."""
        has_agent = "WANDB_SWEEP_ID" in os.environ
        tags = [job.study, *job.sweeps, *["replay"] * replay]
        with never_failing():
            job.folder.mkdir(parents=True, exist_ok=True)
            self.run = start_run(
                job.folder,
                None if has_agent else self._new_id,
                name=job.name[:128],
                # A replay repeats a seed that its variant's group has already.
                group=None if replay else f"{job.study}: {job.variant}"[:128],
                job_type="replay" if replay else "train",
                tags=[tag[:64] for tag in tags],
                config={"study": job.study, "variant": job.variant, "run_id": job.id}
                | {"resolved": job.config.model_dump(mode="json")},
                resume="allow",
                id=None if has_agent else self._lasting_id(),
            )
            if self.run and self.run.offline:
                offline.link(Study(job.study).runs, Path(self.run.dir).parent)

    def _lasting_id(self) -> str:
        return self._id_file.read_text() if self._id_file.exists() else self._new_id()

    def _new_id(self) -> str:
        write_text(self._id_file, run_id := uuid.uuid4().hex[:12])
        return run_id

    def log(self, values: Mapping[str, Any], step: int | None) -> None:
        if self.run:
            with never_failing():
                self.run.log(dict(values), step=step)

    def log_samples(
        self, sources: Sequence[str], translations: Sequence[str], references: Sequence[str]
    ) -> None:
        """Log a few sentences from all over the dev set, the same ones in every run."""
        if self.run:
            with never_failing():
                rows: list[Any] = [*map(list, zip(sources, translations, references, strict=True))]
                rows = rows[:: max(1, len(rows) // _SAMPLES)][:_SAMPLES]
                table = wandb.Table(["source", "translation", "reference"], rows)
                # Unlike numbers, a table makes the client wait for the server.
                send = partial(self.run.log, {"dev/samples": table}, commit=False)
                within(_TABLE_SECONDS, send)

    def finish(self, outcome: Record | Failure | None) -> None:
        """End the run, as a failed one unless it has a record or only pauses."""
        if not (run := self.run):
            return
        only_pauses = outcome is None and self._job.pause_mark.exists()
        exit_code = 0 if isinstance(outcome, Record) or only_pauses else 1
        folder, is_online = os.path.relpath(Path(run.dir).parent), not run.offline
        with never_failing():
            if was_stopped(outcome):  # a page that is marked as stopped would stop the run again
                exit_code = _INTERRUPTED
                self._id_file.unlink(missing_ok=True)
            if isinstance(outcome, Record):
                run.log(outcome.logged_metrics())
            elif outcome:
                run.summary["failure"] = f"{outcome.kind}: {outcome.cause}"
            if outcome:
                path, study = Path(run.dir, ARCHIVE), Study(self._job.study)
                path.write_bytes(archives.pack(study, [outcome.id], self._job.sweeps))
                run.save(path, base_path=path.parent, policy="now")
        if not finish_run(run, exit_code) and is_online:
            command = shlex.join(["wandb", "sync", "--include-online", folder])
            log.warning("W&B may lack the end of a run. To upload it: %s", command)


def was_stopped(outcome: Record | Failure | None) -> bool:
    return isinstance(outcome, Failure) and outcome.cause == STOPPED


def replay(job: Job, outcome: Record | Failure) -> None:
    """Log a run that ended earlier, for a W&B agent that has asked for it."""
    page = WandbRun(job, replay=True)
    for point in outcome.curve if isinstance(outcome, Record) else ():
        values = {logged_name(name): value for name, value in point.items()}
        page.log(values, int(values.pop("step")))
    page.finish(outcome)
