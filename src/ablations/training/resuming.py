"""Saving a run as it trains, and carrying on from there as if it had never stopped."""

import signal
import time
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch

from ablations.training import checkpoints
from ablations.training.hardware import Hardware

SAVE_EVERY_SECONDS = 30
_MOST_TIME_SAVING = 0.02


class Stopped(Exception):
    """The run was asked to end, and has saved itself."""


class Resumable(pl.Callback):
    """Goes after the callbacks whose state it keeps.

    Lightning's own checkpoints lack the random state and the place in the data, and it writes none
    on SIGTERM.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._saved = path, checkpoints.load(path)
        self.steps_done: int = self._saved["step"] if self._saved else 0
        self._stopping = False

    def keeping(self, hardware: Hardware) -> Hardware:
        """`hardware`, with the precision and threads that the run began with."""
        if self._saved:
            hardware = hardware._replace(**self._saved["hardware"])
        self._hardware = hardware
        return hardware

    def on_train_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        signal.signal(signal.SIGTERM, self._stop_soon)  # in place of Lightning's handler
        self._next_save = time.monotonic() + SAVE_EVERY_SECONDS

    def on_train_batch_start(self, trainer: pl.Trainer, module: Any, *_: Any) -> None:
        # Not sooner, as starting the data loader draws a random number.
        if saved := self._saved:
            for part, state in zip(_parts(trainer), saved["parts"], strict=True):
                part.load_state_dict(state)
            if module.device.type in saved["random"]:
                _generator(module.device).set_state(saved["random"][module.device.type])
            self._saved = None

    def on_train_batch_end(self, trainer: pl.Trainer, module: Any, *_: Any) -> None:
        start, stopping = time.monotonic(), self._stopping
        if module.step == module.config.train.steps or not (stopping or start >= self._next_save):
            return
        state = {
            "step": module.step,
            "parts": [part.state_dict() for part in _parts(trainer)],
            "random": {module.device.type: _generator(module.device).get_state()},
            "hardware": {"precision": self._hardware.precision, "threads": self._hardware.threads},
        }
        checkpoints.save(self.path, state)
        if stopping:
            raise Stopped(f"stopped and saved at step {module.step}")
        pause = (time.monotonic() - start) / _MOST_TIME_SAVING
        self._next_save = time.monotonic() + max(SAVE_EVERY_SECONDS, pause)

    def _stop_soon(self, *_: object) -> None:
        self._stopping = True


def _parts(trainer: Any) -> list[Any]:
    stateful = [callback for callback in trainer.callbacks if callback.state_dict()]
    return [trainer.lightning_module, *trainer.optimizers, *stateful]


def _generator(device: torch.device) -> torch.Generator:
    if device.type == "cuda":
        return torch.cuda.default_generators[device.index]
    return torch.default_generator
