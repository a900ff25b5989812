"""Which of a corpus's pairs a run trains on. It takes only their lengths to tell."""

from typing import NamedTuple

import numpy as np

from ablations.config.schema import DataConfig
from ablations.errors import UserError

_KEYS = {
    "too_long": "data.max_length",
    "length_ratio": "data.max_ratio",
    "train_fraction": "data.train_fraction",
}


class Selection(NamedTuple):
    kept: np.ndarray
    dropped: dict[str, int]
    """Each pair counts under the first reason that holds."""


def select(source: np.ndarray, target: np.ndarray, data: DataConfig) -> Selection:
    """Select the training pairs from their lengths, which are in pieces and include EOS."""
    shorter, longer = np.minimum(source, target), np.maximum(source, target)
    kept, dropped = np.ones(len(source), bool), {}

    def drop(reason: str, where: np.ndarray | bool) -> None:
        dropped[reason] = int((kept & where).sum())
        kept[where] = False

    drop("empty_side", shorter == 1)
    drop("too_long", longer > data.max_length)
    drop("length_ratio", data.max_ratio is not None and longer - 1 > data.max_ratio * (shorter - 1))
    drop("train_fraction", data.train_fraction < 1 and _beyond(data.train_fraction, len(kept)))
    if not kept.any():
        reason = max(_KEYS, key=dropped.__getitem__)
        raise UserError(f'all {len(kept):,} training pairs are dropped; raise "{_KEYS[reason]}"')
    return Selection(kept, dropped)


def _beyond(fraction: float, pairs: int) -> np.ndarray:
    """Mark the pairs beyond a fraction, alike for every seed. A larger fraction holds a smaller."""
    return np.random.RandomState(1).permutation(pairs) >= round(fraction * pairs)
