"""A run's frozen instructions, and the files in its folder. This imports no torch."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout
from pydantic import BaseModel, ConfigDict

from ablations.config.identity import RECIPE
from ablations.config.schema import Config
from ablations.store.files import write_text
from ablations.store.records import Failure, Record, Study


class Job(BaseModel):
    model_config = ConfigDict(frozen=True)

    study: str
    id: str
    weights_id: str
    """The run whose folder holds the weights; they are shared if only `decode.*` differs."""
    variant: str
    sweeps: tuple[str, ...]
    config: Config
    fingerprint: str

    @property
    def name(self) -> str:
        return f"{self.variant} seed={self.config.seed}"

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
        """What the run resumes from, until it has its weights."""
        return self.weights.with_name("resume.ckpt")

    def link_shared_weights(self) -> None:
        with suppress(OSError):  # they are the run's own, or the file system has no links
            (self.folder / self.weights.name).symlink_to(
                Path("..", self.weights_id, self.weights.name)
            )

    def lock(self) -> FileLock:
        """Held while the weights are trained or scored. The system frees it if its holder dies."""
        return FileLock(self.weights.with_name("lock"))

    def is_locked(self) -> bool:
        if not self.weights.parent.exists():
            return False
        try:
            with self.lock().acquire(blocking=False):
                return False
        except Timeout:
            return True
        except PermissionError:  # a study that we may only read
            return False

    def outcome(self) -> Record | Failure | None:
        """A record counts only if it has the test scores that the config asks for."""
        study, test = Study(self.study), self.config.data.test
        record = study.record(self.id)
        if record and (
            not test or (record.config.data.test == test and "test_bleu" in record.metrics)
        ):
            return record
        return study.failure(self.id)

    def identity(self) -> dict[str, Any]:
        """The fields that a record and a failure share."""
        return {
            "id": self.id,
            "config": self.config,
            "fingerprint": self.fingerprint,
            "recipe": RECIPE,
        }

    def fail(
        self, kind: Literal["diverged", "crashed", "pruned"], cause: str, step: int | None = None
    ) -> Failure:
        step = int(self.progress().get("step", 0)) if step is None else step
        failure = Failure(**self.identity(), kind=kind, step=step, cause=cause)
        Study(self.study).save_failure(failure)
        return failure

    def begin(self) -> None:
        """Forget how an earlier try ended, and leave word of the run for `status`."""
        Study(self.study).forget_failure(self.id)
        for name in ("progress.json", "warnings"):
            (self.folder / name).unlink(missing_ok=True)
        write_text(self.folder / "job.json", self.model_dump_json(), durable=False)

    def progress(self) -> dict[str, float]:
        """The latest point of the run's training, if it has got that far."""
        try:
            return json.loads((self.folder / "progress.json").read_bytes())
        except (FileNotFoundError, ValueError):
            return {}

    def history(self) -> list[dict[str, float]]:
        """Every point so far. Those that a resumed run repeats count once."""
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
        """What the run wants its user to know."""
        return self._lines("warnings")

    def warn(self, message: str) -> None:
        self._append("warnings", " ".join(message.split()))

    def tidy(self) -> None:
        """Remove the files that a killed process left half written. Hold the lock."""
        study = Study(self.study)
        halves = [*self.weights.parent.glob(".*.ckpt.*.partial"), *self.folder.glob(".*.partial")]
        for path in (*halves, *study.results.glob(f"*/.{self.id}.*.partial")):
            if not path.name.startswith(".job.json"):  # a coordinator writes that, without the lock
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
