"""A run's page in Weights & Biases. Records are the truth, so trouble here never fails a run."""

import os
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
from ablations.tracking.service import ARCHIVE, finish_run, never_failing, start_run, within

_SAMPLES, _TABLE_SECONDS = 10, 3


class WandbRun:
    def __init__(self, job: Job, *, replay: bool = False) -> None:
        self._job, self.run = job, None
        tags = [job.study, *job.sweeps, *["replay"] * replay]
        with never_failing():
            job.folder.mkdir(parents=True, exist_ok=True)
            self.run = start_run(
                job.folder,
                name=job.name[:128],
                # A replay repeats a seed that its variant's group has already.
                group=None if replay else f"{job.study}: {job.variant}"[:128],
                job_type="replay" if replay else "train",
                tags=[tag[:64] for tag in tags],
                config={"study": job.study, "variant": job.variant, "run_id": job.id}
                | {"resolved": job.config.model_dump(mode="json")},
                resume="allow",
                id=None if "WANDB_SWEEP_ID" in os.environ else _lasting_id(job.folder),
            )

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
        """End the run, as a failed one unless there is a record."""
        if not (run := self.run):
            return
        with never_failing():
            if isinstance(outcome, Record):
                run.log(outcome.logged_metrics())
            elif outcome:
                run.summary["failure"] = f"{outcome.kind}: {outcome.cause}"
            if outcome:
                path, study = Path(run.dir, ARCHIVE), Study(self._job.study)
                path.write_bytes(archives.pack(study, [outcome.id], self._job.sweeps))
                run.save(path, base_path=path.parent, policy="now")
        finish_run(run, 0 if isinstance(outcome, Record) else 1)


def replay(job: Job, outcome: Record | Failure) -> None:
    """Log a run that ended earlier, for a W&B agent that has asked for it."""
    page = WandbRun(job, replay=True)
    for point in outcome.curve if isinstance(outcome, Record) else ():
        values = {logged_name(name): value for name, value in point.items()}
        page.log(values, int(values.pop("step")))
    page.finish(outcome)


def _lasting_id(folder: Path) -> str:
    """Return the id under which a resumed run carries on its page. An agent chooses its own."""
    path = folder / "wandb.id"
    if not path.exists():
        write_text(path, uuid.uuid4().hex[:12])
    return path.read_text()
