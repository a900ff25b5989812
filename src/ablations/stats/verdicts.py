"""Verdicts on a family of variants against one base, and the seeds that an unclear one needs."""

import math
from bisect import bisect_left
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from scipy.special import ndtri

from ablations.stats.intervals import ALPHA, Difference, Sample, difference, t_test

MIN_SEEDS = 3
POWER = 0.8  # the chance of a verdict with the seeds that an unclear row is said to need
_UNLIMITED_SEEDS = 1_000_000

COLUMNS = {
    **dict.fromkeys(["delta", "delta_low", "delta_high", "p", "p_adj"], "float64"),
    **{"verdict": "object", "seeds_needed": "Int64", "to_settle": "object"},
}
# What `to_settle` says where it names no number of seeds that was computed.
TOO_FEW_SEEDS = f"at least {MIN_SEEDS} seeds"
SET_TOO_SMALL = "set too small"
NO_DIVERGENCE = "training that does not diverge"

Key = TypeVar("Key", bound=Hashable)


def judge(
    base: Sample,
    family: Mapping[Key, Sample | None],
    *,
    margin: float,
    higher_is_better: bool,
    paired: Collection[Key] = (),
    identical: Collection[Key] = (),
) -> pd.DataFrame:
    """Return a row of `COLUMNS` for each variant in `family`, under its key.

    Holm's correction is over the family. A variant without a sample has an empty row and counts as
    p = 1, so an unfinished family is judged no more leniently than the finished one will be.
    `paired` names the variants whose runs are base's own models, used in another way, and
    `identical` those of them whose scores are therefore known to equal base's.
    """
    differences = {
        key: Difference(0.0, 0.0, 0.0, 1.0)
        if key in identical
        else difference(base, sample, paired=key in paired)
        for key, sample in family.items()
        if sample is not None
    }
    p_values = dict.fromkeys(family, 1.0)
    p_values |= {key: found.p for key, found in differences.items() if found.p is not None}

    def adjust(key: Key, p: float) -> float:
        return holm([p, *(other for name, other in p_values.items() if name != key)])[0]

    def row(key: Key, sample: Sample) -> dict[str, Any]:
        found = differences[key]
        p_adj = adjust(key, p_values[key])
        said = verdict(found, p_adj, margin, higher_is_better=higher_is_better)
        seeds, to_settle = None, None
        if min(len(base.scores), len(sample.scores)) < MIN_SEEDS:
            said, seeds, to_settle = "unclear", MIN_SEEDS, TOO_FEW_SEEDS
        elif key not in paired and _has_survivorship_bias(said, base, sample):
            said, to_settle = "unclear", NO_DIVERGENCE
        elif said == "unclear" and found.noise is not None:
            seeds = seeds_to_settle(found, margin, partial(adjust, key))
            to_settle = f"{seeds} seeds" if seeds else SET_TOO_SMALL
        tested = found.delta, found.low, found.high, found.p, None if found.p is None else p_adj
        return dict(zip(COLUMNS, (*tested, said, seeds, to_settle), strict=True))

    rows = [{} if sample is None else row(key, sample) for key, sample in family.items()]
    return pd.DataFrame(rows, index=list(family), columns=list(COLUMNS)).astype(COLUMNS)


def holm(p_values: Sequence[float]) -> list[float]:
    """Return Holm's step-down adjusted p-values, in the order given."""
    order = np.argsort(p_values)
    steps = np.asarray(p_values, dtype=float)[order] * np.arange(len(order), 0, -1)
    return np.minimum(1.0, np.maximum.accumulate(steps))[order.argsort()].tolist()


def verdict(found: Difference, p_adj: float, margin: float, *, higher_is_better: bool) -> str:
    """Return "same", "better", "worse" or "unclear". Too small to matter beats significant."""
    if found.low is None or found.high is None:
        return "unclear"
    if -margin <= found.low and found.high <= margin:
        return "same"
    if p_adj < ALPHA:
        return "better" if (found.delta > 0) == higher_is_better else "worse"
    return "unclear"


def seeds_to_settle(
    found: Difference, margin: float, adjust: Callable[[float], float]
) -> int | None:
    """Return the fewest seeds a side that would likely end in a verdict, or None if none would.

    This takes the measured difference and noise for the true ones. `adjust` turns the row's
    p-value into its adjusted one.
    """
    assert found.noise is not None
    measured = found.noise

    def settles(seeds: int) -> bool:
        noise = measured.with_seeds(seeds)
        # New seeds move the estimate; the items stay the same.
        drift = float(ndtri(POWER)) * math.sqrt(noise.variances[:2].sum())
        larger = t_test(abs(found.delta) + drift, noise)
        smaller = t_test(max(abs(found.delta) - drift, 0.0), noise)
        assert larger.high is not None and smaller.p is not None
        return larger.high <= margin or adjust(smaller.p) < ALPHA

    if not settles(_UNLIMITED_SEEDS):
        return None
    too_few = int(measured.counts[:2].min())
    while not settles(2 * too_few):
        too_few *= 2
    return bisect_left(range(2 * too_few), True, lo=too_few + 1, key=settles)


def _has_survivorship_bias(said: str, base: Sample, variant: Sample) -> bool:
    """Return whether a side has lost seeds to divergence and the verdict is not against it.

    The seeds that did not diverge flatter their side.
    """
    return (base.diverged and said != "better") or (variant.diverged and said != "worse")
