"""The LightningDataModule: a corpus as batches of packed sentences."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, IterableDataset

from ablations.config.changes import as_config
from ablations.config.schema import Config, TrainConfig
from ablations.data.batching import Sentences, scoring_batches, split_evenly, training_batches
from ablations.data.prepared import Prepared, prepare
from ablations.errors import UserError
from ablations.model.packing import Packed
from ablations.training.scoring import scoring_tokens


class Batch(NamedTuple):
    """One micro-batch of one rank."""

    source: Packed
    target: Packed
    step_tokens: int
    """The real target tokens of the whole step, over all its micro-batches and ranks."""
    weight: float
    """The factor that makes the mean of a step's summed losses the loss of a token.

    It is 0 for a filler batch, which a rank gets if the step has too few sentences to go round.
    """

    def to(self, device: torch.device) -> "Batch":
        return self._replace(source=self.source.to(device), target=self.target.to(device))


def last_step(trainer: pl.Trainer | None, train: TrainConfig) -> int:
    """Return where the training ends: as the Trainer says, or else as the config does."""
    if trainer is None:
        return train.steps
    return trainer.max_steps if trainer.max_steps > 0 else max(train.steps, trainer.min_steps or 0)


class TranslationDataModule(pl.LightningDataModule):
    """A config's corpus, for any `Trainer`.

    A step has `train.batch_tokens` target tokens, and the same sentences however it is run: they
    are dealt out to the ranks, and then to `accumulate_grad_batches` micro-batches. One of
    Lightning's epochs is `train.eval_every` steps, and ends with a validation.
    """

    def __init__(self, config: Config | Mapping[str, Any] | str) -> None:
        super().__init__()
        self.config = as_config(config)
        self._steps: Iterator[np.ndarray] | None = None
        self._next_step = 0

    @cached_property
    def corpus(self) -> Prepared:
        return prepare(self.config.data)

    def prepare_data(self) -> None:
        self.corpus  # noqa: B018  # this fills the cache, which the other ranks then read

    def setup(self, stage: str) -> None:
        """Refuse the options that Lightning would ignore, as it cannot know an epoch's length."""
        trainer: Any = self.trainer
        if stage != "fit" or trainer is None:
            return
        if trainer.overfit_batches:
            raise UserError('overfit_batches cannot repeat a stream; lower "data.train_fraction"')
        interval = trainer.val_check_interval if trainer.check_val_every_n_epoch else None
        epoch = self.config.train.eval_every * trainer.accumulate_grad_batches
        if isinstance(interval, int) and interval > epoch:
            raise UserError(
                f"val_check_interval is {interval}, but an epoch has {epoch} batches, so nothing "
                'would be validated; set "train.eval_every" instead'
            )

    def train_dataloader(self) -> DataLoader[Batch]:
        return self._loader(self._training_epoch)

    def val_dataloader(self) -> DataLoader[Batch]:
        return self._loader(self._dev_set)

    def predict_dataloader(self) -> DataLoader[str]:
        """Give the dev set's source sentences, as text."""
        return DataLoader(self.corpus.held_out["dev"].source_lines, batch_size=1024)  # type: ignore[arg-type]

    def _training_epoch(self) -> Iterator[Batch]:
        source, target, train = self.corpus.source, self.corpus.target, self.config.train
        trainer = self.trainer
        first = trainer.global_step if trainer else self._next_step
        last = last_step(trainer, train)
        if self._steps is None or first != self._next_step:  # at the start, or after a resume
            order = training_batches(
                source.lengths, target.lengths, train.batch_tokens, self.config.seed
            )
            self._steps, self._next_step = itertools.islice(order, first, None), first
        # oneDNN, which multiplies bf16 on a CPU, builds and keeps a kernel for each shape.
        is_cpu_bf16 = trainer and (self._device.type, trainer.precision) == ("cpu", "bf16-mixed")
        for _ in range(first, min(last, (first // train.eval_every + 1) * train.eval_every)):
            self._next_step += 1
            yield from self._deal(source, target, next(self._steps), 64 if is_cpu_bf16 else 1)

    def _dev_set(self) -> Iterator[Batch]:
        dev = self.corpus.held_out["dev"]
        tokens = scoring_tokens(self._device)
        for indices in scoring_batches(dev.target.lengths, tokens, dev.source.lengths):
            yield from self._deal(dev.source, dev.target, indices)

    def _deal(
        self, source: Sentences, target: Sentences, indices: np.ndarray, multiple: int = 1
    ) -> Iterator[Batch]:
        """Yield this rank's micro-batches of the sentences `indices`. All ranks get as many."""
        rank, world, count = 0, 1, 1
        if trainer := self.trainer:
            rank, world = trainer.global_rank, trainer.world_size
            count = trainer.accumulate_grad_batches
        tokens = int(target.lengths[indices].sum())
        mine = indices[rank::world]
        parts = split_evenly(mine, target.lengths, count) if len(mine) else []
        weights = [world * count / tokens] * len(parts) + [0.0] * (count - len(parts))
        for part, weight in itertools.zip_longest(parts, weights, fillvalue=indices[:1]):
            sides = (Packed.of(*side.take(part), multiple) for side in (source, target))
            yield Batch(*sides, tokens, weight)  # type: ignore[call-arg,arg-type]

    @property
    def _device(self) -> torch.device:
        return self.trainer.strategy.root_device if self.trainer else torch.device("cpu")

    def _loader(self, batches: Callable[[], Iterator[Batch]]) -> DataLoader[Batch]:
        # A batch is a few array operations, so it needs no workers. Without a generator of its
        # own, the loader would draw from the one that dropout uses each time that it starts.
        return DataLoader(
            _Stream(batches),
            batch_size=None,
            collate_fn=_unchanged,
            pin_memory=self._device.type == "cuda",
            generator=torch.Generator(),
        )


def _unchanged(batch: Any) -> Any:
    return batch


class _Stream(IterableDataset[Batch]):
    def __init__(self, batches: Callable[[], Iterator[Batch]]) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[Batch]:
        return self._batches()
