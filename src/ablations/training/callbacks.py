"""The callbacks of a study's runs: the learning curve, weight averaging, and resuming."""

import logging
import math
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor
from torch._dynamo.utils import calculate_time_spent

from ablations.config.identity import digest
from ablations.config.schema import TrainConfig
from ablations.training.datamodule import Batch
from ablations.training.distributed import ProcessGroup
from ablations.training.hardware import Hardware, dropout_generator

LOG_EVERY = 25
"""The loggers write, and the host waits for a GPU, only once in this many steps."""
SAVE_EVERY_SECONDS = 30
_MOST_TIME_SAVING = 0.02
_COSTS = ("tokens", "seconds", "peak_memory_mb")

Point = dict[str, int | float]

log = logging.getLogger(__name__)


class Diverged(Exception):
    def __init__(self, step: int, cause: str) -> None:
        super().__init__(cause)
        self.step = step


class Stopped(Exception):
    """The run was asked to end, and has saved itself."""


def _training_clock() -> float:
    """Return the seconds on a clock that stands still while `torch.compile` works."""
    return time.perf_counter() - calculate_time_spent()["total_wall_time"]


class LearningCurve(pl.Callback):
    """Reports a point whenever the loggers write. Those with a dev perplexity are the curve.

    It times the training alone, and raises `Diverged` at a loss that is not finite.
    """

    def __init__(
        self, train: TrainConfig, hardware: Hardware, report: Callable[[Point], None]
    ) -> None:
        self.curve: list[Point] = []
        self._eval_steps, self._hardware, self._report = set(train.eval_steps), hardware, report
        self._tokens, self._seconds, self._since = 0, 0.0, _training_clock()
        self._point: Point = {}

    def state_dict(self) -> dict[str, Any]:
        seconds = self._seconds + _training_clock() - self._since
        return {"curve": self.curve, "tokens": self._tokens, "seconds": seconds}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.curve, self._tokens, self._seconds = state["curve"], state["tokens"], state["seconds"]

    def on_train_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self._since = _training_clock()

    def on_train_batch_end(
        self, trainer: pl.Trainer, module: Any, outputs: Any, batch: Batch, batch_idx: int
    ) -> None:
        if (batch_idx + 1) % trainer.accumulate_grad_batches:
            return
        step = trainer.global_step
        self._tokens += batch.step_tokens
        if step % LOG_EVERY and step not in self._eval_steps:
            return
        loss = trainer.callback_metrics["train/loss"].item()  # this waits for a GPU
        self._seconds += _training_clock() - self._since
        if not math.isfinite(loss):
            raise Diverged(step, f"the training loss is {loss}")
        self._point = {"step": step, "tokens": self._tokens, "seconds": round(self._seconds, 3)}
        self._point |= {"train_loss": loss, "train_lr": module.learning_rate(step)}
        if step not in self._eval_steps:
            self._publish(trainer)

    def on_validation_end(self, trainer: pl.Trainer, module: Any) -> None:
        if not trainer.is_last_batch:  # a user's callback is ending the run
            return
        if not math.isfinite(module.dev_ppl):
            raise Diverged(trainer.global_step, f"the dev perplexity is {module.dev_ppl}")
        memory = self._hardware.peak_memory_mb()
        self._point |= {"dev_ppl": module.dev_ppl, "peak_memory_mb": memory}
        self.curve.append(self._point)
        self._publish(trainer)

    def _publish(self, trainer: pl.Trainer) -> None:
        if trainer.is_global_zero:
            costs = {name: value for name, value in self._point.items() if name in _COSTS}
            for logger in trainer.loggers:
                logger.log_metrics(costs, trainer.global_step - 1)  # loggers count steps from 0
            self._report(self._point)
        self._since = _training_clock()

    @contextmanager
    def untimed(self) -> Iterator[None]:
        """Leave what happens between two steps out of the run's cost."""
        start = _training_clock()
        yield
        self._since += _training_clock() - start


class FreeGradients(pl.Callback):
    """Lightning keeps a step's gradients through the next forward pass, when memory is shortest."""

    def on_train_batch_start(
        self, trainer: pl.Trainer, module: pl.LightningModule, batch: Batch, batch_idx: int
    ) -> None:
        if batch_idx % trainer.accumulate_grad_batches == 0:
            trainer.optimizers[0].zero_grad()


class AverageLast(pl.Callback):
    """Leaves the model with the mean of its last checkpoints (section 6.1)."""

    def __init__(self, train: TrainConfig) -> None:
        self._steps = train.eval_steps[-train.average_last :]
        self._total: dict[str, Tensor] = {}

    def state_dict(self) -> dict[str, Any]:
        return {"total": self._total}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._total = state["total"]

    def on_validation_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        if trainer.is_last_batch and trainer.global_step in self._steps:
            for name, weight in module.state_dict().items():
                self._total[name] = self._total.get(name, 0) + weight.cpu()

    def on_train_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        if trainer.global_step == self._steps[-1]:
            module.load_state_dict({name: x / len(self._steps) for name, x in self._total.items()})


class Resumable(pl.Callback):
    """Saves a checkpoint between two steps, every so often and on SIGTERM.

    Lightning itself saves nothing on SIGTERM, and its checkpoints lack the random state. With that
    state, a run carries on as if it had never stopped.
    """

    def __init__(
        self, path: Path, hardware: Hardware, group: ProcessGroup, seed: int, curve: LearningCurve
    ) -> None:
        self._curve = curve
        self._path, self._hardware, self._group, self._seed = path, hardware, group, seed
        self._random_states: list[dict[str, Tensor]] = []
        """Each rank's, by the type of its device."""
        self._stopping = False

    def state_dict(self) -> dict[str, Any]:
        kept = {k: getattr(self._hardware, k) for k in ("precision", "threads", "micro_tokens")}
        return {"random_states": self._random_states, "hardware": kept}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._random_states = state["random_states"]

    def on_load_checkpoint(
        self, trainer: pl.Trainer, module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Start a new epoch at the checkpoint's step.

        Lightning would restore its place in the epoch, which it counts in micro-batches, and the
        run may now have more of those.
        """
        checkpoint.pop("loops", None)
        step, loop = checkpoint["global_step"], trainer.fit_loop.epoch_loop
        loop.automatic_optimization.optim_progress.optimizer.step.total.completed = step
        loop._batches_that_stepped = step
        trainer.fit_loop.epoch_progress.increment_by(step // module.config.train.eval_every)  # type: ignore[union-attr]
        log.info("resuming at step %d", step)

    def on_train_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        signal.signal(signal.SIGTERM, self._stop_soon)  # in place of Lightning's handler
        self._next_save = time.monotonic() + SAVE_EVERY_SECONDS
        rank, device = trainer.global_rank, module.device
        if rank:  # all ranks start from the same weights, but must not drop the same units
            torch.manual_seed(int(digest([self._seed, rank, trainer.global_step]), 16))
        if rank < len(self._random_states) and device.type in self._random_states[rank]:
            dropout_generator(device).set_state(self._random_states[rank][device.type])

    def on_train_batch_start(
        self, trainer: pl.Trainer, module: pl.LightningModule, batch: Batch, batch_idx: int
    ) -> None:
        if batch_idx % trainer.accumulate_grad_batches:
            return
        start = time.monotonic()
        stopping, is_due = self._group.any(self._stopping, start >= self._next_save)
        if not (stopping or is_due):
            return
        device = module.device
        self._random_states = self._group.gather(
            {device.type: dropout_generator(device).get_state()}
        )
        with self._curve.untimed():
            trainer.save_checkpoint(self._path, weights_only=False)
        if stopping:
            raise Stopped(f"stopped and saved at step {trainer.global_step}")
        pause = (time.monotonic() - start) / _MOST_TIME_SAVING
        self._next_save = time.monotonic() + max(SAVE_EVERY_SECONDS, pause)

    def _stop_soon(self, *_: object) -> None:
        self._stopping = True
