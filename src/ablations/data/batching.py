"""Batches of sentences of similar length, sized in real tokens (section 5.1)."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ablations.config.tokens import MAX_PIECES


@dataclass(frozen=True)
class Sentences:
    """The piece ids of many sentences, end to end."""

    ids: np.ndarray
    lengths: np.ndarray
    starts: np.ndarray | None = None
    """This says where each sentence begins in `ids`, if some that lie there are left out."""

    @staticmethod
    def of(sentences: Sequence[Sequence[int]]) -> "Sentences":
        ids = np.fromiter(itertools.chain.from_iterable(sentences), dtype=np.int32)
        return Sentences(ids, np.array([len(sentence) for sentence in sentences], dtype=np.int64))

    @cached_property
    def _starts(self) -> np.ndarray:
        return self.lengths.cumsum() - self.lengths if self.starts is None else self.starts

    def only(self, kept: np.ndarray) -> "Sentences":
        """Return the sentences at which `kept` is true. The ids are shared, not copied."""
        return self if kept.all() else Sentences(self.ids, self.lengths[kept], self._starts[kept])

    def take(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the ids and lengths of the chosen sentences."""
        lengths = self.lengths[indices]
        shifts = self._starts[indices] - (lengths.cumsum() - lengths)
        return self.ids[np.arange(lengths.sum()) + shifts.repeat(lengths)], lengths


class Joined(Sentences):
    """Each `k` sentences in a row as one, with one EOS. The last may hold fewer."""

    def __init__(self, parts: Sentences, k: int) -> None:
        firsts = np.arange(0, len(parts.lengths), k)
        super().__init__(parts.ids, np.add.reduceat(parts.lengths - 1, firsts) + 1)
        self._parts, self._k = parts, min(k, len(parts.lengths))

    def take(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        members = np.asarray(indices)[:, None] * self._k + np.arange(self._k)
        exists = members < len(self._parts.lengths)
        ids, lengths = self._parts.take(members[exists])
        inner_ends = np.delete(lengths.cumsum() - 1, exists.sum(1).cumsum() - 1)
        return np.delete(ids, inner_ends), self.lengths[indices]


def split_evenly(order: np.ndarray, lengths: np.ndarray, parts: int) -> list[np.ndarray]:
    """Split the indices `order` into parts whose tokens are equal to within a sentence.

    There are fewer than `parts` if a sentence is longer than a part.
    """
    ends = lengths[order].cumsum()
    part_of = (ends - 1) * parts // ends[-1]
    return np.split(order, np.flatnonzero(np.diff(part_of)) + 1)


def cut(order: np.ndarray, lengths: np.ndarray, batch_tokens: int) -> list[np.ndarray]:
    """Cut the indices `order` into the fewest batches that average at most `batch_tokens` tokens.

    They are of one size, so there is no small last batch with a noisy step.
    """
    return split_evenly(order, lengths, -(-lengths[order].sum() // batch_tokens))


def training_batches(
    source_lengths: np.ndarray, target_lengths: np.ndarray, batch_tokens: int, seed: int
) -> Iterator[np.ndarray]:
    """Yield the sentence indices of every step, without end. The seed alone decides the order."""
    longer_side = np.maximum(source_lengths, target_lengths)
    for epoch in itertools.count():
        # numpy promises that this generator's stream, unlike its successor's, never changes.
        random = np.random.RandomState([seed, epoch])
        order = random.permutation(len(longer_side))
        order = order[longer_side[order].argsort(kind="stable")]
        batches = cut(order, target_lengths, batch_tokens)
        for index in random.permutation(len(batches)):
            yield batches[index]


def scoring_batches(
    lengths: np.ndarray, batch_tokens: int, other_lengths: np.ndarray | None = None
) -> list[np.ndarray]:
    """Batch every sentence once, shortest first. `other_lengths` are those of the other side.

    An unusually long one goes only with its like, as attention may pad a batch to its longest.
    """
    longer = lengths if other_lengths is None else np.maximum(lengths, other_lengths)
    octave = np.ceil(np.log2(longer / MAX_PIECES)).clip(min=0)
    order = lengths.argsort(kind="stable")
    return [
        batch
        for n in np.unique(octave)
        for batch in cut(order[octave[order] == n], longer if n else lengths, batch_tokens)
    ]
