"""Batches of sentences of similar length, sized in real tokens (section 5.1)."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np


@dataclass(frozen=True)
class Sentences:
    """The piece ids of many sentences, end to end."""

    ids: np.ndarray
    lengths: np.ndarray

    @staticmethod
    def of(sentences: Sequence[Sequence[int]]) -> "Sentences":
        ids = np.fromiter(itertools.chain.from_iterable(sentences), dtype=np.int32)
        return Sentences(ids, np.array([len(sentence) for sentence in sentences], dtype=np.int64))

    @cached_property
    def _starts(self) -> np.ndarray:
        return self.lengths.cumsum() - self.lengths

    def take(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The ids and lengths of the chosen sentences."""
        lengths = self.lengths[indices]
        shifts = self._starts[indices] - (lengths.cumsum() - lengths)
        return self.ids[np.arange(lengths.sum()) + shifts.repeat(lengths)], lengths


def cut(order: np.ndarray, lengths: np.ndarray, batch_tokens: int) -> list[np.ndarray]:
    """Cut the indices `order` into the fewest parts that average at most `batch_tokens` tokens.

    The parts are equal to within a sentence, so there is no small last batch with a noisy step.
    """
    ends = lengths[order].cumsum()
    parts = -(-ends[-1] // batch_tokens)
    part_of = (ends - 1) * parts // ends[-1]
    return np.split(order, np.flatnonzero(np.diff(part_of)) + 1)


def training_batches(
    source_lengths: np.ndarray, target_lengths: np.ndarray, batch_tokens: int, seed: int
) -> Iterator[np.ndarray]:
    """The sentence indices of every step, without end. The order depends on the seed alone."""
    longer_side = np.maximum(source_lengths, target_lengths)
    for epoch in itertools.count():
        # numpy promises that this generator's stream, unlike its successor's, never changes.
        random = np.random.RandomState([seed, epoch])
        order = random.permutation(len(longer_side))
        order = order[longer_side[order].argsort(kind="stable")]
        batches = cut(order, target_lengths, batch_tokens)
        for index in random.permutation(len(batches)):
            yield batches[index]


def scoring_batches(lengths: np.ndarray, batch_tokens: int) -> list[np.ndarray]:
    """Every sentence once, shortest first."""
    return cut(lengths.argsort(kind="stable"), lengths, batch_tokens)
