"""Sentences of unequal length, laid end to end so that no work is spent on padding.

Shapes: T tokens in all, B sentences, L the longest of them.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional as F

from ablations.config.tokens import PAD


def take(x: Tensor, rows: Tensor) -> Tensor:
    """`x[rows]`, with a faster gradient."""
    return x.index_select(0, rows.flatten()).unflatten(0, rows.shape)


def take_shared(x: Tensor, rows: Tensor) -> Tensor:
    """`take`, where a row may get several gradients: CUDA would add them in any order."""
    return F.embedding(rows, x) if x.is_cuda else take(x, rows)


class Layout(NamedTuple):
    """Where the sentences lie in a (T, ...) tensor.

    Rows after the last sentence are filler, which rounds T to one of a few sizes. Nothing attends
    to them and the loss ignores them.
    """

    starts: Tensor
    """(B + 1,) int32: each sentence's first row, then the row after the last sentence."""
    sentence: Tensor
    """(T,) the sentence that a row belongs to."""
    position: Tensor
    """(T,) its position there."""
    longest: int

    @staticmethod
    def of(lengths: ArrayLike, multiple: int = 1) -> "Layout":
        lengths = np.asarray(lengths, dtype=np.int64)
        starts = np.concatenate([[0], lengths.cumsum()])
        real = starts[-1]
        sentence, position = np.zeros((2, real + -real % multiple), dtype=np.int64)
        sentence[:real] = np.repeat(np.arange(len(lengths)), lengths)
        position[:real] = np.arange(real) - starts[sentence[:real]]
        tensors = map(torch.from_numpy, (starts.astype(np.int32), sentence, position))
        return Layout(*tensors, int(lengths.max()))  # type: ignore[call-arg,arg-type]

    def to(self, device: torch.device) -> "Layout":
        starts, sentence, position = (x.to(device, non_blocking=True) for x in self[:3])
        return self._replace(starts=starts, sentence=sentence, position=position)

    @property
    def lengths(self) -> Tensor:
        """(B,)."""
        return self.starts.diff().long()

    def present(self) -> Tensor:
        """(B, L): True at tokens, False at padding."""
        return torch.arange(self.longest, device=self.starts.device) < self.starts.diff()[:, None]

    def to_grid(self, x: Tensor) -> Tensor:
        """(T, width) to (B, L, width). The padding holds arbitrary rows of `x`."""
        rows = self.starts[:-1, None] + torch.arange(self.longest, device=x.device)
        return take(x, rows.clamp(max=len(x) - 1))

    def from_grid(self, grid: Tensor) -> Tensor:
        """(B, L, width) to (T, width)."""
        return grid.flatten(0, 1).index_select(0, self.sentence * self.longest + self.position)


class Packed(NamedTuple):
    """The token ids of some sentences."""

    ids: Tensor
    layout: Layout

    @staticmethod
    def of(ids: ArrayLike, lengths: ArrayLike, multiple: int = 1) -> "Packed":
        """From ids that already lie end to end. T is rounded up to a `multiple`."""
        layout = Layout.of(lengths, multiple)
        filled = np.full(len(layout.position), PAD, dtype=np.int64)
        filled[: int(layout.starts[-1])] = ids
        return Packed(torch.from_numpy(filled), layout)

    def to(self, device: torch.device) -> "Packed":
        return Packed(self.ids.to(device, non_blocking=True), self.layout.to(device))
