"""A run's page in Weights & Biases. Records are the truth, so trouble here never fails a run."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

import wandb

from ablations.config.schema import Config

_PATIENCE_SECONDS = 6

log = logging.getLogger(__name__)


class Tracker:
    """Online when the user is logged in and W&B answers, otherwise offline. It never prompts."""

    def __init__(
        self,
        folder: Path,
        study: str,
        variant: str,
        sweeps: Iterable[str],
        run_id: str,
        config: Config,
    ) -> None:
        def start(mode: Literal["offline"] | None) -> wandb.Run:
            return wandb.init(
                project=os.environ.get("WANDB_PROJECT", "ablations"),
                name=f"{variant} seed={config.seed}"[:128],
                group=f"{study}: {variant}"[:128],
                job_type="train",
                tags=[tag[:64] for tag in (study, *sweeps)],
                config={"study": study, "run_id": run_id, "resolved": config.model_dump()},
                dir=folder,
                mode=mode,
                settings=wandb.Settings(
                    init_timeout=_PATIENCE_SECONDS,
                    finish_timeout=_PATIENCE_SECONDS,
                    console="off",
                    disable_git=True,
                    x_save_requirements=False,
                ),
            )

        self._run: wandb.Run | None = None
        if os.environ.get("WANDB_MODE") == "disabled":
            return
        # Without a login this raises at once: a run has no terminal, so W&B cannot prompt.
        with _never_failing(), suppress(wandb.errors.UsageError):
            self._run = start(None)
        if self._run is None:
            with _never_failing():
                self._run = start("offline")

    def log(self, point: Mapping[str, float]) -> None:
        if self._run:
            with _never_failing():
                values = _slashed(point)
                self._run.log(values, step=int(values.pop("step")))

    def finish(self, metrics: Mapping[str, float] | None) -> None:
        """End the run, as a failed one if there are no metrics."""
        if self._run:
            with _never_failing():
                self._run.log(_slashed(metrics or {}))
                self._run.finish(exit_code=0 if metrics else 1)
                wandb.teardown()


def _slashed(values: Mapping[str, float]) -> dict[str, float]:
    """`dev_bleu` becomes `dev/bleu`, by which W&B groups its panels."""
    splits = ("train_", "dev_", "test_")
    return {k.replace("_", "/", 1) if k.startswith(splits) else k: v for k, v in values.items()}


@contextmanager
def _never_failing() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.warning("W&B failed, and the run goes on: %s", error)
