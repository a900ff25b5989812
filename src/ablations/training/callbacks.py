"""What happens between steps: the learning curve, the divergence check and weight averaging."""

import math
import time
from collections.abc import Callable
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor

from ablations.config.schema import TrainConfig
from ablations.data.held_out import HeldOut
from ablations.training.datamodule import Share
from ablations.training.evaluation import perplexity, sentence_nll
from ablations.training.hardware import Hardware

LOG_EVERY = 25
"""Steps between two looks at the loss. Only these make the host wait for a GPU."""

Point = dict[str, int | float]


class Diverged(Exception):
    def __init__(self, step: int, cause: str) -> None:
        super().__init__(cause)
        self.step = step


class Monitor(pl.Callback):
    """Reports a point every few steps. Those with a dev perplexity make the learning curve."""

    def __init__(
        self, train: TrainConfig, dev: HeldOut, hardware: Hardware, report: Callable[[Point], None]
    ) -> None:
        self.hardware = hardware
        self.dev, self.report, self.eval_steps = dev, report, set(train.eval_steps)
        self.curve: list[Point] = []
        self.tokens, self.seconds = 0, 0.0
        self._losses: list[Tensor] = []

    def state_dict(self) -> dict[str, Any]:
        seconds = self.seconds + time.perf_counter() - self._since
        return {
            "curve": self.curve,
            "tokens": self.tokens,
            "seconds": seconds,
            "losses": self._losses,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.curve, self.tokens, self.seconds = state["curve"], state["tokens"], state["seconds"]
        self._losses = [loss.to(self.hardware.device) for loss in state["losses"]]

    def on_train_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self._since = time.perf_counter()

    def on_train_batch_end(
        self, trainer: pl.Trainer, module: Any, outputs: Any, batch: Share, batch_idx: int
    ) -> None:
        step = module.step
        self._losses.append(outputs["loss"])
        self.tokens += batch.tokens
        if step % LOG_EVERY and step not in self.eval_steps:
            return
        loss = torch.stack(self._losses).mean().item()
        self._losses.clear()
        self.seconds += time.perf_counter() - self._since
        if not math.isfinite(loss):
            raise Diverged(step, f"the training loss is {loss}")
        point: Point = {"step": step, "tokens": self.tokens, "seconds": round(self.seconds, 3)}
        point |= {"train_loss": loss, "train_lr": module.rate(step)}
        if step in self.eval_steps and trainer.is_global_zero:  # so each sentence counts once
            point["dev_ppl"] = perplexity(sentence_nll(module.model, self.dev), self.dev)
            if not math.isfinite(point["dev_ppl"]):
                raise Diverged(step, f"the dev perplexity is {point['dev_ppl']}")
            point["peak_memory_mb"] = self.hardware.peak_memory_mb()
            self.curve.append(point)
        self._since = time.perf_counter()
        self.report(point)


class AverageLast(pl.Callback):
    """Leaves the model with the mean of its last checkpoints (section 6.1)."""

    def __init__(self, train: TrainConfig) -> None:
        self.steps = train.eval_steps[-train.average_last :]
        self.total: dict[str, Tensor] = {}

    def state_dict(self) -> dict[str, Any]:
        return {"total": self.total}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.total = state["total"]

    def on_train_batch_end(self, trainer: pl.Trainer, module: Any, *_: Any) -> None:
        if module.step not in self.steps:
            return
        for name, weight in module.state_dict().items():
            self.total[name] = self.total.get(name, 0) + weight.cpu()
        if module.step == self.steps[-1]:
            module.load_state_dict({name: x / len(self.steps) for name, x in self.total.items()})
