"""Sentences that lie end to end, so that no work is spent on padding, and their attention masks.

Shapes: T tokens in all, B sentences, L the longest of them, h heads.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional as F

from ablations.config.tokens import PAD


class Layout(NamedTuple):
    """Where the sentences lie in a (T, ...) tensor.

    Rows after the last sentence are filler, which rounds T to one of a few sizes. Nothing attends
    to them and the loss ignores them.
    """

    starts: Tensor
    """(B + 1,) int32: each sentence's first row, then the row after the last sentence."""
    sentence: Tensor
    """(T,): the sentence that each row belongs to."""
    position: Tensor
    """(T,): each row's position in its sentence."""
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
        return self.starts.diff().long()

    def token_mask(self) -> Tensor:
        """Return (B, L), which is True at tokens and False at padding."""
        return torch.arange(self.longest, device=self.starts.device) < self.starts.diff()[:, None]

    def pad(self, x: Tensor) -> Tensor:
        """Turn (T, width) into (B, L, width). The padding holds arbitrary rows of `x`."""
        rows = self.starts[:-1, None] + torch.arange(self.longest, device=x.device)
        return take(x, rows.clamp(max=len(x) - 1))

    def unpad(self, padded: Tensor) -> Tensor:
        """Turn (B, L, width) into (T, width)."""
        return padded.flatten(0, 1).index_select(0, self.sentence * self.longest + self.position)


class KeyRows(NamedTuple):
    """A layout for cached keys, which lie scattered: each sentence lists its L rows."""

    rows: Tensor
    """(B, L)."""

    @property
    def longest(self) -> int:
        return self.rows.shape[1]

    def token_mask(self) -> Tensor:
        return torch.ones_like(self.rows, dtype=torch.bool)

    def pad(self, x: Tensor) -> Tensor:
        return take(x, self.rows)


class Packed(NamedTuple):
    """The token ids of some sentences."""

    ids: Tensor
    layout: Layout

    @staticmethod
    def of(ids: ArrayLike, lengths: ArrayLike, multiple: int = 1) -> "Packed":
        """Pack ids that already lie end to end, and round T up to a `multiple`."""
        layout = Layout.of(lengths, multiple)
        filled = np.full(len(layout.position), PAD, dtype=np.int64)
        filled[: int(layout.starts[-1])] = ids
        return Packed(torch.from_numpy(filled), layout)

    def to(self, device: torch.device) -> "Packed":
        return Packed(self.ids.to(device, non_blocking=True), self.layout.to(device))


class AttentionPattern(NamedTuple):
    """Position i sees the positions from i − before to i + after. None is no limit."""

    before: int | None = None
    after: int | None = None

    @staticmethod
    def of(window: int | None, *, causal: bool) -> "AttentionPattern":
        before, after = (window // 2, (window - 1) // 2) if window else (None, None)
        return AttentionPattern(before, 0 if causal else after)

    def limits(self, length: int) -> tuple[int, int]:
        """Return `before` and `after` as numbers that are at most `length`."""
        before, after = (length if side is None else min(side, length) for side in self)
        return before, after

    def mask(self, keys: Layout | KeyRows) -> Tensor:
        """Return a mask that broadcasts to (B, h, L, L), and is True where a query may look."""
        is_token = keys.token_mask()[:, None, None, :]
        if self == UNRESTRICTED:
            return is_token
        before, after = self.limits(keys.longest)
        positions = torch.arange(keys.longest, device=is_token.device)
        ahead = positions - positions[:, None]
        # A padded query may have only padding in its window, and a row without keys would be NaN.
        return (is_token & (ahead >= -before) & (ahead <= after)) | (ahead == 0)


UNRESTRICTED = AttentionPattern()


def split_heads(q: Tensor, kv: Tensor, heads: int) -> tuple[Tensor, Tensor, Tensor]:
    """Turn (B, L, h·d_k) and (B, L', h·d_k + h·d_v) into Q, K and V, each (B, h, length, d)."""
    k, v = kv.split([q.shape[-1], kv.shape[-1] - q.shape[-1]], dim=-1)
    Q, K, V = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in (q, k, v))
    return Q, K, V


def join_heads(out: Tensor) -> Tensor:
    """Turn (B, h, L, d_v) into (B, L, h·d_v)."""
    return out.transpose(1, 2).flatten(2)


def take(x: Tensor, rows: Tensor) -> Tensor:
    """Return `x[rows]`, with a faster gradient."""
    return x.index_select(0, rows.flatten()).unflatten(0, rows.shape)


def take_repeated(x: Tensor, rows: Tensor) -> Tensor:
    """Return `x[rows]` for rows that repeat, whose gradients `take` adds in any order on CUDA."""
    return F.embedding(rows, x) if x.is_cuda else take(x, rows)
