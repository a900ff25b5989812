"""Saving a run as it trains, and carrying on from there as if it had never stopped."""

import logging
import signal
import time
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch

from ablations.config.identity import digest
from ablations.training import checkpoints
from ablations.training.distributed import Peers
from ablations.training.hardware import Hardware, generator

SAVE_EVERY_SECONDS = 30
_MOST_TIME_SAVING = 0.02

log = logging.getLogger(__name__)


class Stopped(Exception):
    """The run was asked to end, and has saved itself."""


class Resumable(pl.Callback):
    """Goes after the callbacks whose state it keeps.

    Lightning's own checkpoints lack the random state and the place in the data, and it writes none
    on SIGTERM.
    """

    def __init__(self, path: Path, hardware: Hardware, peers: Peers) -> None:
        self.path, self._peers, self._saved = path, peers, checkpoints.load_state(path)
        self.steps_done: int = self._saved["step"] if self._saved else 0
        self.hardware = hardware._replace(**self._saved["hardware"]) if self._saved else hardware
        """With the precision and threads that the run began with."""
        self._stopping = False

    def on_train_start(self, trainer: pl.Trainer, module: Any) -> None:
        signal.signal(signal.SIGTERM, self._stop_soon)  # in place of Lightning's handler
        self._next_save = time.monotonic() + SAVE_EVERY_SECONDS

    def on_train_batch_start(self, trainer: pl.Trainer, module: Any, *_: Any) -> None:
        # Not sooner, as starting the data loader draws a random number.
        if trainer.global_step:
            return
        saved, self._saved, rank = self._saved, None, self.hardware.rank
        if rank.number:  # all ranks start from the same weights, but must not drop the same units
            torch.manual_seed(int(digest([module.config.seed, rank.number, self.steps_done]), 16))
        module.micro_tokens = self.hardware.micro_tokens
        if not saved:
            return
        log.info("resuming at step %d", self.steps_done)
        for part, state in zip(_parts(trainer), saved["parts"], strict=True):
            part.load_state_dict(state)
        for own in saved["ranks"][rank.number : rank.number + 1]:
            sizes = own["micro_tokens"], module.micro_tokens  # a smaller one is asked for to fit
            module.micro_tokens = min(filter(None, sizes), default=None)
            if module.device.type in own["random"]:
                generator(module.device).set_state(own["random"][module.device.type])

    def on_train_batch_end(self, trainer: pl.Trainer, module: Any, *_: Any) -> None:
        start = time.monotonic()
        stopping, due = self._peers.any(self._stopping, start >= self._next_save)
        if module.step == module.config.train.steps or not (stopping or due):
            return
        random = {module.device.type: generator(module.device).get_state()}
        ranks = self._peers.gather({"random": random, "micro_tokens": module.micro_tokens})
        if trainer.is_global_zero:
            kept = {"precision": self.hardware.precision, "threads": self.hardware.threads}
            parts = [part.state_dict() for part in _parts(trainer)]
            state = {"step": module.step, "parts": parts, "ranks": ranks, "hardware": kept}
            checkpoints.save_state(self.path, state)
        self._peers.any(True)  # wait for the save
        if stopping:
            raise Stopped(f"stopped and saved at step {module.step}")
        pause = (time.monotonic() - start) / _MOST_TIME_SAVING
        self._next_save = time.monotonic() + max(SAVE_EVERY_SECONDS, pause)

    def _stop_soon(self, *_: object) -> None:
        self._stopping = True


def _parts(trainer: Any) -> list[Any]:
    stateful = [callback for callback in trainer.callbacks if callback.state_dict()]
    return [trainer.lightning_module, *trainer.optimizers, *stateful]
