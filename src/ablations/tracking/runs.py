"""A run's page in Weights & Biases. Records are the truth, so trouble here never fails a run."""

import os
import uuid
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import wandb

from ablations.config.schema import Config
from ablations.store import archives
from ablations.store.files import write_text
from ablations.store.records import Failure, Record, Study, without_test
from ablations.tracking.service import finish_run, never_failing, start_run, within

PARCEL = "results.zip"
"""The file of a W&B run from which `pull` restores its record."""

_SAMPLES, _TABLE_SECONDS = 10, 3


class Tracker:
    def __init__(
        self,
        folder: Path,
        study: str,
        variant: str,
        sweeps: Iterable[str],
        run_id: str,
        config: Config,
        *,
        replay: bool = False,
    ) -> None:
        self._study, self._sweeps, self._run = study, tuple(sweeps), None
        tags = [study, *self._sweeps, *["replay"] * replay]
        with never_failing():
            self._run = start_run(
                folder,
                name=f"{variant} seed={config.seed}"[:128],
                # A replay repeats a seed that its variant's group has already.
                group=None if replay else f"{study}: {variant}"[:128],
                job_type="replay" if replay else "train",
                tags=[tag[:64] for tag in tags],
                config={"study": study, "variant": variant, "run_id": run_id}
                | {"resolved": config.model_dump(mode="json")},
                **({} if "WANDB_SWEEP_ID" in os.environ else _same_page_as_before(folder)),
            )

    def log(self, point: Mapping[str, float]) -> None:
        if self._run:
            with never_failing():
                values = _slashed(point)
                self._run.log(values, step=int(values.pop("step")))

    def log_samples(
        self, sources: Sequence[str], translations: Sequence[str], references: Sequence[str]
    ) -> None:
        """Spread over the dev set, and the same sentences in every run."""
        if self._run:
            with never_failing():
                rows: list[Any] = [*map(list, zip(sources, translations, references, strict=True))]
                rows = rows[:: max(1, len(rows) // _SAMPLES)][:_SAMPLES]
                table = wandb.Table(["source", "translation", "reference"], rows)
                # Unlike numbers, a table makes the client wait for the server.
                within(_TABLE_SECONDS, partial(self._run.log, {"dev/samples": table}, commit=False))

    def finish(self, outcome: Record | Failure | None) -> None:
        """End the run, as a failed one unless there is a record."""
        if not self._run:
            return
        with never_failing():
            if isinstance(outcome, Record):
                self._run.log(_slashed(without_test(outcome.metrics)))
            elif outcome:
                self._run.summary["failure"] = f"{outcome.kind}: {outcome.cause}"
            if outcome:
                path = Path(self._run.dir, PARCEL)
                path.write_bytes(archives.pack(Study(self._study), [outcome.id], self._sweeps))
                self._run.save(path, base_path=path.parent, policy="now")
        finish_run(self._run, 0 if isinstance(outcome, Record) else 1)


def _same_page_as_before(folder: Path) -> dict[str, str]:
    """A resumed run carries on in the W&B run that it began. An agent chooses its own."""
    path = folder / "wandb.id"
    if not path.exists():
        write_text(path, uuid.uuid4().hex[:12])
    return {"id": path.read_text(), "resume": "allow"}


def logged_name(name: str) -> str:
    """`dev_bleu` becomes `dev/bleu`, by which W&B groups its panels."""
    return name.replace("_", "/", 1) if name.startswith(("train_", "dev_", "test_")) else name


def _slashed(values: Mapping[str, float]) -> dict[str, float]:
    return {logged_name(name): value for name, value in values.items()}
