"""A run's frozen instructions, and the files in its folder under `runs/`."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock
from pydantic import BaseModel, ConfigDict

from ablations.config.identity import RECIPE
from ablations.config.schema import Config
from ablations.errors import UserError
from ablations.store.files import atomic_write, is_held, write_text
from ablations.store.records import Failure, Record, Study


def file_name_of(run_name: str) -> str:
    return re.sub(r"[^\w=.+-]", "_", run_name)[:150]


class Job(BaseModel):
    model_config = ConfigDict(frozen=True)

    study: str
    id: str
    weights_id: str
    """This run's folder holds the weights, which are shared if only `decode.*` differs."""
    variant: str
    sweeps: tuple[str, ...]
    config: Config
    fingerprint: str
    code: dict[str, str] = {}

    def __hash__(self) -> int:
        return hash((self.study, self.id))

    @property
    def name(self) -> str:
        return f"{self.variant} seed={self.config.seed}"

    @property
    def file_name(self) -> str:
        return file_name_of(self.name)

    @property
    def folder(self) -> Path:
        return Study(self.study).runs / self.id

    @property
    def log(self) -> Path:
        return self.folder / "log"

    @property
    def weights(self) -> Path:
        return Study(self.study).weights(self.weights_id)

    @property
    def checkpoint(self) -> Path:
        """The run resumes from this file, until it has its weights."""
        return self.weights.with_name("resume.ckpt")

    @property
    def extensions(self) -> Path:
        """This file holds the user's callbacks and loggers, if the run was begun with any."""
        return self.folder / "extensions.pickle"

    def micro_tokens_limit(self) -> int | None:
        """Return the size of micro-batch that the run went down to when it ran out of memory."""
        with suppress(FileNotFoundError, ValueError):
            return int(self.checkpoint.with_name("micro_tokens").read_text())
        return None

    def limit_micro_tokens(self, tokens: int) -> None:
        write_text(self.checkpoint.with_name("micro_tokens"), str(tokens))

    def remove_resume_state(self) -> None:
        self.checkpoint.unlink(missing_ok=True)
        self.checkpoint.with_name("micro_tokens").unlink(missing_ok=True)

    def link_shared_weights(self) -> None:
        with suppress(OSError):  # they are the run's own, or the file system has no links
            (self.folder / self.weights.name).symlink_to(
                Path("..", self.weights_id, self.weights.name)
            )

    def lock(self) -> FileLock:
        return Study(self.study).weights_lock(self.weights_id)

    def is_locked(self) -> bool:
        return is_held(self.lock())

    def outcome(self) -> Record | Failure | None:
        """Return how the run ended."""
        study = Study(self.study)
        record = study.record(self.id)
        return record if record and self.is_answered_by(record) else study.failure(self.id)

    def is_answered_by(self, record: Record) -> bool:
        """Return whether the run's record has the test scores that are wanted, if any are."""
        test = self.config.data.test
        return not test or (record.config.data.test == test and "test_bleu" in record.metrics)

    def identity(self) -> dict[str, Any]:
        """Return the fields that a record and a failure share."""
        return {
            "id": self.id,
            "config": self.config,
            "fingerprint": self.fingerprint,
            "recipe": RECIPE,
            "code": self.code,
        }

    def fail(
        self, kind: Literal["diverged", "crashed", "pruned"], cause: str, step: int | None = None
    ) -> Failure:
        step = int(self.progress().get("step", 0)) if step is None else step
        failure = Failure(**self.identity(), kind=kind, step=step, cause=cause)
        Study(self.study).save_failure(failure)
        return failure

    def refuse_removed_weights(self) -> None:
        """A finished run is not trained again just because another run needs its weights."""
        study = Study(self.study)
        is_removed = study.removed_weights(self.weights_id).exists() and not self.weights.exists()
        if is_removed and study.record(self.weights_id):
            raise UserError(
                f"{self.name} needs {self.weights}, which was removed with `ablations remove "
                f"--weights-only`; delete {study.results / 'records' / self.weights_id}.json to "
                "train it again"
            )

    @property
    def pause_mark(self) -> Path:
        """This file says that the run has only made way for others, and is about to go on."""
        return self.folder / "paused"

    def begin(self, extensions: bytes = b"") -> None:
        """Forget how an earlier attempt ended, and store the job for `status` and for its ranks."""
        self.refuse_removed_weights()
        Study(self.study).forget_failure(self.id)
        for name in ("progress.json", "warnings", self.extensions.name, self.pause_mark.name):
            (self.folder / name).unlink(missing_ok=True)
        write_text(self.folder / "job.json", self.model_dump_json(), durable=False)
        if extensions:
            with atomic_write(self.extensions) as file:
                file.write(extensions)

    def progress(self) -> dict[str, float]:
        """Return the latest point of the run's training, if it has got that far."""
        try:
            return json.loads((self.folder / "progress.json").read_bytes())
        except (FileNotFoundError, ValueError):
            return {}

    def history(self) -> list[dict[str, float]]:
        """Return every point so far. Those that a resumed run repeats count once."""
        points = {}
        for line in self._lines("history.jsonl"):
            with suppress(ValueError):  # cut off
                point = json.loads(line)
                points[point["step"]] = point
        return [points[step] for step in sorted(points)]

    def save_progress(self, point: dict[str, float]) -> None:
        write_text(self.folder / "progress.json", json.dumps(point), durable=False)
        self._append("history.jsonl", json.dumps(point))

    def warnings(self) -> list[str]:
        """Return what the run wants its user to know."""
        return self._lines("warnings")

    def warn(self, message: str) -> None:
        self._append("warnings", " ".join(message.split()))

    def remove_partial_files(self) -> None:
        """Remove the files that a killed process left half written. Hold the lock."""
        study = Study(self.study)
        halves = [*self.weights.parent.glob(".*.ckpt.*.partial"), *self.folder.glob(".*.partial")]
        for path in (*halves, *study.results.glob(f"*/.{self.id}.*.partial")):
            # A coordinator writes these two, without the lock.
            if not path.name.startswith((".job.json", f".{self.extensions.name}")):
                path.unlink(missing_ok=True)

    def _lines(self, name: str) -> list[str]:
        try:
            return [*filter(None, (self.folder / name).read_text("utf-8", "replace").split("\n"))]
        except FileNotFoundError:
            return []

    def _append(self, name: str, line: str) -> None:
        """These files are for show, so a full disk is left to be noticed elsewhere."""
        with suppress(OSError), (self.folder / name).open("a", encoding="utf-8") as file:
            file.write(f"\n{line}")  # the break goes first, in case the last line was cut off


def begun_job(study: Study, run_id: str) -> Job | None:
    """Return the job as it was last begun, under the name that its study has now."""
    with suppress(FileNotFoundError, ValueError):
        job = Job.model_validate_json((study.runs / run_id / "job.json").read_bytes())
        return job.model_copy(update={"study": study.name})
    return None


def begun_jobs(study: Study) -> list[Job]:
    paths = sorted(study.runs.glob("*/job.json"))
    return [job for path in paths if (job := begun_job(study, path.parent.name))]
