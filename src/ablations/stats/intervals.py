"""The difference of two mean scores, with an interval for the choice of seeds and of items.

An item is one example of the set that the runs were scored on. Shapes: S seeds, N items.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri, stdtr, stdtrit

ALPHA = 0.05
SEED_VARIANCE_CONFIDENCE = 0.8  # keeps false alarms near ALPHA at three seeds


class Sample(NamedTuple):
    """The runs of one system, all scored on the same items."""

    scores: np.ndarray  # (S,)
    influence: np.ndarray  # (S, N): how far one more copy of an item moves a score; rows sum to 0
    diverged: bool = False  # whether further seeds diverged, and so have no score


class Noise(NamedTuple):
    """The noise in a difference, from base's seeds, the variant's seeds and the items."""

    variances: np.ndarray  # (3,): what each adds to the variance of the difference
    counts: np.ndarray  # (3,)
    interactions: np.ndarray  # (2,): each side's seed × item variance
    hidden: float = 0.0  # what the items' variance gains as the seeds become infinitely many

    def with_seeds(self, seeds: int) -> "Noise":
        """Return the noise to expect once each side has at least this many seeds."""
        counts = np.maximum(self.counts, [seeds, seeds, 0])
        revealed = self.hidden * (1 - self.counts[:2].max() / counts[:2].max())
        variances = self.variances * self.counts / counts + np.array([0, 0, revealed])
        return Noise(variances, counts, self.interactions * (self.counts / counts)[:2])


class Difference(NamedTuple):
    """The variant's mean minus base's, with its 95% interval and two-sided p-value.

    All but `delta` are None when the noise cannot be estimated: a side has a single seed, there is
    a single item, or a score is not finite.
    """

    delta: float
    low: float | None = None
    high: float | None = None
    p: float | None = None
    noise: Noise | None = None


@np.errstate(over="ignore", invalid="ignore")  # a score that is not finite gets no interval
def difference(base: Sample, variant: Sample, *, paired: bool = False) -> Difference:
    """Test `variant` against `base`. If `paired`, their runs correspond one to one, in order."""
    shapes = base.influence.shape, variant.influence.shape
    if shapes[0][1] != shapes[1][1] or 0 in (*shapes[0], *shapes[1]):
        raise ValueError(f"the samples have the shapes {shapes}; each needs runs on the same items")
    if paired:  # one sample of differences, set against a side that has no noise
        variant = Sample(variant.scores - base.scores, variant.influence - base.influence)
        base = Sample(np.zeros_like(base.scores), np.zeros_like(base.influence))
    before, after = float(base.scores.mean()), float(variant.scores.mean())
    # Means of the same scores can differ by rounding, which zero variance would make significant.
    is_rounding = math.isfinite(before) and math.isclose(before, after, rel_tol=1e-12)
    delta = 0.0 if is_rounding else after - before
    counts = np.array([len(base.scores), len(variant.scores), base.influence.shape[1]])
    if counts.min() < 2:
        return Difference(delta)
    return t_test(delta, _noise(base, variant, counts))


def t_test(delta: float, noise: Noise) -> Difference:
    """Return `delta` with the interval and p-value that Student's t gives it under `noise`."""
    error = math.sqrt(noise.variances.sum())
    # Seeds can agree by luck, but the noise is never less than that of the items alone.
    floor = math.sqrt(noise.variances[2] + noise.interactions.sum())
    if not math.isfinite(error + floor):
        return Difference(delta)
    estimates = [(floor, noise.counts[2] - 1)] if floor else []
    if error:
        shares = noise.variances / noise.variances.sum()
        estimates.append((error, _degrees_of_freedom(shares, noise.counts - 1)))
    if not estimates:
        return Difference(delta, delta, delta, float(delta == 0), noise)
    half_width = max(float(stdtrit(df, 1 - ALPHA / 2)) * size for size, df in estimates)
    p = max(2 * float(stdtr(df, -abs(delta) / size)) for size, df in estimates)
    return Difference(delta, delta - half_width, delta + half_width, p, noise)


def _noise(base: Sample, variant: Sample, counts: np.ndarray) -> Noise:
    """Split the variance of the difference among base's seeds, the variant's seeds and the items.

    The seed × item interaction is in the spread of both the seeds and the items, so it is
    subtracted from the second. What two runs of one seed have in common is in the first alone, so
    subtracting it keeps the sum right, but counts some of the items' noise as the seeds'. More
    seeds do not shrink that part.
    """
    sides = (base, variant)
    n = base.influence.shape[1]
    seeds = [side.scores.var(ddof=1) / len(side.scores) for side in sides]
    items = n * (variant.influence.mean(axis=0) - base.influence.mean(axis=0)).var(ddof=1)
    spreads = np.array([side.influence.var(axis=0, ddof=1).sum() for side in sides])
    interactions = spreads / counts[:2] * n / (n - 1)
    matched = [side.influence[: counts[:2].min()] for side in sides]
    before, after = (each - each.mean(axis=0) for each in matched)
    covariance = (before * after).sum() / (len(before) - 1)
    common = 2 * covariance / counts[:2].max() * n / (n - 1)
    now = max(0.0, items - interactions.sum())
    in_the_limit = max(0.0, items - interactions.sum() + common)
    return Noise(np.array([*seeds, now]), counts, interactions, in_the_limit - now)


def _degrees_of_freedom(variances: np.ndarray, df: np.ndarray) -> float:
    """Apply Satterthwaite's formula, at its lowest if either seed variance was underestimated.

    Seeds that agree by luck would otherwise both shrink the error and raise the degrees of freedom.
    """
    upper = df / chdtri(df, SEED_VARIANCE_CONFIDENCE)
    cases = variances * np.array([[1, 1, 1], [upper[0], 1, 1], [1, upper[1], 1]])
    return float((cases.sum(axis=1) ** 2 / (cases**2 / df).sum(axis=1)).min())
