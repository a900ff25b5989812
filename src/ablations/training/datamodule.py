"""The endless stream of training batches, as tensors."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pytorch_lightning as pl
import torch
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from ablations.config.schema import Config
from ablations.data.batching import Sentences, cut, training_batches
from ablations.model.packing import Packed
from ablations.training.hardware import Hardware


class Batch(NamedTuple):
    source: Packed
    target: Packed
    tokens: int
    """Real target tokens."""

    @staticmethod
    def of(source: Sentences, target: Sentences, indices: np.ndarray, multiple: int = 1) -> "Batch":
        return Batch(
            Packed.of(*source.take(indices), multiple),
            Packed.of(*target.take(indices), multiple),
            int(target.lengths[indices].sum()),
        )

    def to(self, device: torch.device) -> "Batch":
        return Batch(self.source.to(device), self.target.to(device), self.tokens)


@dataclass(frozen=True)
class Share:
    """One rank's sentences of a step."""

    data: "Translations"
    indices: np.ndarray
    tokens: int
    """The real target tokens of the whole step."""
    divisor: float
    """Turns summed losses into what, averaged over the ranks, is the loss of a token."""

    @property
    def own_tokens(self) -> int:
        return int(self.data.target.lengths[self.indices].sum())

    def parts(self, micro_tokens: int | None) -> list[np.ndarray]:
        if micro_tokens is None:
            return [self.indices]
        return cut(self.indices, self.data.target.lengths, micro_tokens)

    def batch(self, indices: np.ndarray) -> Batch:
        """On the device."""
        data, hardware = self.data, self.data.hardware
        batch = Batch.of(data.source, data.target, indices, hardware.row_multiple)
        if hardware.device.type == "cuda":
            batch = apply_to_collection(batch, Tensor, Tensor.pin_memory)
        return batch.to(hardware.device)


class Translations(pl.LightningDataModule, IterableDataset[Share]):
    """A step holds the same sentences however many ranks there are."""

    def __init__(
        self,
        config: Config,
        source: Sentences,
        target: Sentences,
        hardware: Hardware,
        steps_done: int = 0,
    ) -> None:
        super().__init__()
        self.config, self.source, self.target = config, source, target
        self.hardware, self.steps_done = hardware, steps_done

    def __iter__(self) -> Iterator[Share]:
        lengths, rank = (self.source.lengths, self.target.lengths), self.hardware.rank
        batches = training_batches(*lengths, self.config.train.batch_tokens, self.config.seed)
        for indices in itertools.islice(batches, self.steps_done, None):
            tokens = int(self.target.lengths[indices].sum())
            if rank.number < len(indices):
                yield Share(self, indices[rank.number :: rank.world], tokens, tokens / rank.world)
            else:  # more ranks than sentences: this one goes through the motions
                yield Share(self, indices[:1], tokens, math.inf)

    def train_dataloader(self) -> DataLoader[Share]:
        # No workers: a batch is a few array operations, and on a GPU the host runs ahead anyway.
        return DataLoader(self, batch_size=None, collate_fn=_as_it_is)

    def transfer_batch_to_device(self, batch: Share, *_: Any, **__: Any) -> Share:
        return batch


def _as_it_is(batch: Any) -> Any:
    return batch
