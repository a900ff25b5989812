"""The endless stream of training batches, as tensors."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, IterableDataset

from ablations.config.schema import Config
from ablations.data.batching import Sentences, training_batches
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


class Translations(pl.LightningDataModule, IterableDataset[Batch]):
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

    def __iter__(self) -> Iterator[Batch]:
        lengths = self.source.lengths, self.target.lengths
        batches = training_batches(*lengths, self.config.train.batch_tokens, self.config.seed)
        for indices in itertools.islice(batches, self.steps_done, None):
            yield Batch.of(self.source, self.target, indices, self.hardware.row_multiple)

    def train_dataloader(self) -> DataLoader[Batch]:
        # No workers: a batch is a few array operations, and on a GPU the host runs ahead anyway.
        pinned = self.hardware.device.type == "cuda"
        return DataLoader(self, batch_size=None, collate_fn=_as_it_is, pin_memory=pinned)

    def transfer_batch_to_device(
        self, batch: Batch, device: torch.device, dataloader_idx: int
    ) -> Batch:
        return batch.to(device)


def _as_it_is(batch: Any) -> Any:
    return batch
