"""Each row's difference from base, with an interval for the choice of seeds and of items.

An item is one example of the set that the runs were scored on. Shapes: S seeds, N items.
"""

import math
from collections.abc import Container, Hashable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import stdtr, stdtrit

from ablations.stats import variances

ALPHA = 0.05
_TINY = 1e-30  # a smaller p-value is given as 0
TWIN_CORRELATION = 0.8
"""Two rows are twins if, seed by seed, they are this alike in which items they do well on."""


class Sample(NamedTuple):
    """The runs of one system, all scored on the same items."""

    seeds: Sequence[Hashable]
    scores: np.ndarray  # (S,)
    # (S, N): how far one more copy of an item moves a score. Rows sum to 0. None without items.
    influence: np.ndarray | None = None
    diverged: bool = False  # whether further seeds diverged, and so have no score

    def only(self, seeds: Sequence[Hashable]) -> "Sample":
        places = [self.seeds.index(seed) for seed in seeds]
        influence = None if self.influence is None else self.influence[places]
        return Sample(seeds, self.scores[places], influence, self.diverged)

    def shared_seeds(self, other: "Sample") -> list[Hashable]:
        return [seed for seed in self.seeds if seed in other.seeds]


class Noise(NamedTuple):
    """The noise in a difference. Pairs are base's, then the variant's."""

    run_variances: np.ndarray  # (2,)
    seeds: np.ndarray  # (2,)
    df: float  # of the seeds' variance
    items_variance: float = 0.0
    interaction: float = 0.0  # the part of the seeds' variance that is seed × item
    items: int = 2
    looks: float = 1.0  # what a p-value is multiplied by, for being looked at repeatedly

    @property
    def seeds_variance(self) -> float:
        return float((self.run_variances / self.seeds).sum())

    @property
    def variance(self) -> float:
        return self.seeds_variance + self.items_variance

    def half_width(self, level: float = ALPHA) -> float:
        """Return the half-width of the interval that misses with this probability."""
        return self._half_width(level / self.looks / 2)

    def p_value(self, delta: float) -> float:
        """Return the two-sided p-value of `delta`, against a true difference of 0."""
        error = math.sqrt(max(self.variance, self.items_variance + self.interaction))
        if not (error and delta):
            return float(delta == 0)
        # The tail is where the interval just reaches 0: between those of the two parts' df.
        tails = [
            max(float(stdtr(df, -abs(delta) / error)), _TINY) for df in (self.df, self.items - 1)
        ]
        ends = math.log(min(tails)) - 1, math.log(min(2 * max(tails), 0.5))

        def overshoot(log_tail: float) -> float:
            return self._half_width(math.exp(log_tail)) / abs(delta) - 1

        tail = math.exp(brentq(overshoot, *ends, xtol=1e-9)) if overshoot(ends[0]) > 0 else 0
        return min(1.0, 2 * self.looks * tail)

    def with_seeds(self, seeds: int) -> "Noise":
        """Return the noise to expect once each side has at least this many seeds."""
        counts = np.maximum(self.seeds, seeds)
        interaction = self.interaction * (1 / counts).sum() / (1 / self.seeds).sum()
        df = self.df + counts.min() - self.seeds.min()
        return self._replace(seeds=counts, df=df, interaction=interaction)

    def _half_width(self, tail: float) -> float:
        """Give each part its own t (Banerjee, 1961). Pooled df are too bold with three seeds.

        Seeds can agree by luck, but the noise is never less than that of the items alone.
        """
        seeds_t, items_t = (float(stdtrit(df, tail)) for df in (self.df, self.items - 1))
        items = items_t**2 * self.items_variance
        return math.sqrt(
            items + max(seeds_t**2 * self.seeds_variance, items_t**2 * self.interaction)
        )


class Difference(NamedTuple):
    """The variant's mean score minus base's.

    It has no noise if a side has a single seed, there is a single item, or a score is not finite.
    """

    delta: float
    noise: Noise | None = None
    base_share: float = 0.0  # of the variance: base's own luck, which is in the other rows too
    leaves_out_seeds: bool = False  # whether it is over only the seeds that both sides have


@np.errstate(over="ignore", invalid="ignore")  # a score that is not finite gets no interval
def differences(
    base: Sample, variants: Sequence[Sample], wanted: Container[int] | None = None
) -> list[Difference]:
    """Return each variant's difference from base. Together, they show how noisy a run is.

    A twin of base, and a row that is far noisier than the others, is compared with base alone.
    Only the `wanted` rows, by default all, get their noise.
    """
    samples = [base, *variants]
    if len({np.asarray(sample.influence).shape[1:] for sample in samples}) > 1:
        raise ValueError("the samples' shapes differ; each needs runs on the same items")
    found = [Difference(_delta(base, variant)) for variant in variants]
    usable = [row for row, variant in enumerate(variants) if _has_noise(base, variant)]
    if usable:
        study = _Study([base, *(variants[row] for row in usable)])
        for place, row in enumerate(usable, 1):
            if wanted is None or row in wanted:
                found[row] = study.difference(place)
    return found


@np.errstate(over="ignore", invalid="ignore")
def contrast(samples: Sequence[Sample], weights: Sequence[float], *, pooled: bool) -> Difference:
    """Return a sum of the samples' scores, with weights that add up to 0. They have the same seeds.

    Its noise is its own from seed to seed. If `pooled`, that is drawn towards what the rows'
    variances imply, but never below it.
    """
    scales = np.asarray(weights, float)
    minus, plus = (_weighted_sum(samples, np.maximum(sign * scales, 0)) for sign in (-1, 1))
    (found,) = differences(minus, [plus])
    if not (pooled and found.noise) or _first_twins(samples) != list(range(len(samples))):
        return found
    pool = variances.pool(np.array([sample.scores for sample in samples]), paired=True)
    if not pool.members.all():
        return found
    own, own_df = found.noise.run_variances.sum(), found.noise.df
    prior = scales**2 @ pool.variances
    prior_df = min(variances.MOST_PRIOR_DF, pool.df - own_df)
    variance = max(prior, (own_df * own + prior_df * prior) / (own_df + prior_df))
    noise = found.noise._replace(run_variances=np.full(2, variance / 2), df=own_df + prior_df)
    return Difference(found.delta, noise)


def _weighted_sum(samples: Sequence[Sample], weights: np.ndarray) -> Sample:
    scores = weights @ np.array([sample.scores for sample in samples])
    if samples[0].influence is None:
        return Sample(samples[0].seeds, scores)
    influence = np.tensordot(weights, np.array([sample.influence for sample in samples]), 1)
    return Sample(samples[0].seeds, scores, influence)


class _Study:
    """Base, which is row 0, and the rows that have several finite scores."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        self._samples = samples
        seeds = list(dict.fromkeys(seed for sample in samples for seed in sample.seeds))
        self._scores = np.full((len(samples), len(seeds)), np.nan)
        for scores, sample in zip(self._scores, samples, strict=True):
            scores[[seeds.index(seed) for seed in sample.seeds]] = sample.scores
        # Twins are hardly more evidence than one of them is, so a pool holds only one of them.
        self._first_twin = _first_twins(samples)
        self._distinct = tuple(row for row, first in enumerate(self._first_twin) if first == row)
        self._can_pair = [len(samples[0].shared_seeds(sample)) >= 2 for sample in samples]
        self._pairable = tuple(row for row in self._distinct if self._can_pair[row])
        self._is_lucky = variances.has_shared_luck(self._scores_of(self._pairable))
        self._pool = cache(self._new_pool)

    def difference(self, row: int) -> Difference:
        base, variant, first = self._samples[0], self._samples[row], self._first_twin[row]
        shared = base.shared_seeds(variant)
        has_others = len(shared) < max(len(base.seeds), len(variant.seeds))
        # Seeds that one side lacks add precision, unless the luck that they bring outweighs it.
        paired = self._can_pair[row] and (not has_others or self._is_lucky or first == 0)
        if paired:
            base, variant = base.only(shared), variant.only(shared)
        counts = np.array([len(base.seeds), len(variant.seeds)])

        rows = self._pairable if paired else self._distinct
        if not paired and self._is_lucky:  # the rows that share base's seeds only repeat its luck
            rows = (0, *(other for other in rows if not self._can_pair[other]))
        place = rows.index(first) if first in rows else 0
        if place:
            pool = self._pool((*rows[:place], row, *rows[place + 1 :]), paired)
        is_alone = not (place and pool.members[0] and pool.members[place])
        if is_alone:
            pool, place = self._pool((0, row), paired), 1
        run_variances = pool.variances[[0, place]]
        noise = Noise(run_variances, counts, pool.df_of(place, counts), *_item_noise(base, variant))
        if not math.isfinite(noise.variance + noise.interaction):
            return Difference(_delta(base, variant))
        base_variance = 0 if is_alone else run_variances[0] / len(self._samples[0].seeds)
        share = base_variance / noise.variance if base_variance else 0.0
        return Difference(_delta(base, variant), noise, share, paired and has_others)

    def _new_pool(self, rows: tuple[int, ...], paired: bool) -> variances.Pool:
        return variances.pool(self._scores_of(rows), paired=paired)

    def _scores_of(self, rows: tuple[int, ...]) -> np.ndarray:
        scores = self._scores[list(rows)]
        return scores[:, ~np.isnan(scores).all(axis=0)]


def _has_noise(*sides: Sample) -> bool:
    return all(
        len(side.seeds) >= 2
        and np.isfinite(side.scores**2).all()
        and (side.influence is None or side.influence.shape[1] >= 2)
        for side in sides
    )


def _delta(base: Sample, variant: Sample) -> float:
    before, after = float(base.scores.mean()), float(variant.scores.mean())
    # Means of the same scores can differ by rounding, which zero variance would make significant.
    is_rounding = math.isfinite(before) and math.isclose(before, after, rel_tol=1e-12)
    return 0.0 if is_rounding else after - before


def _first_twins(samples: Sequence[Sample]) -> list[int]:
    """Return for each row the first that is its twin, which may be itself.

    Twins are the same trained models, or nearly: they differ in decoding, or late in training.
    """
    firsts = list(range(len(samples)))
    if samples[0].influence is None:
        return firsts
    patterns = np.array([np.subtract(*np.asarray(sample.influence)[:2]) for sample in samples])
    patterns /= np.linalg.norm(patterns, axis=1, keepdims=True)
    correlations = patterns @ patterns.T
    for row in range(len(samples)):
        twins = (first for first in firsts[:row] if correlations[row, first] > TWIN_CORRELATION)
        firsts[row] = next(twins, row)
    return firsts


def _item_noise(base: Sample, variant: Sample) -> tuple[float, float, int]:
    """Return the variance that the choice of items adds, the interaction's, and the items' number.

    A paired bootstrap of the items would find the sum of the two variances. The seed × item
    interaction is in the seeds' variance already, and so is kept apart.
    """
    if base.influence is None or variant.influence is None:
        return 0.0, 0.0, 2
    items = base.influence.shape[1]

    def variance_of_mean(influence: np.ndarray) -> float:
        return influence.var(axis=0, ddof=1).sum() / len(influence) * items / (items - 1)

    bootstrap = items * (variant.influence.mean(axis=0) - base.influence.mean(axis=0)).var(ddof=1)
    interaction = variance_of_mean(base.influence) + variance_of_mean(variant.influence)
    if len(shared := base.shared_seeds(variant)) >= 2:
        before, after = (np.asarray(side.only(shared).influence) for side in (base, variant))
        in_common = sum(map(variance_of_mean, (before, after))) - variance_of_mean(after - before)
        overlap = len(shared) ** 2 / len(base.seeds) / len(variant.seeds)
        interaction = max(0.0, interaction - overlap * in_common)
    return max(0.0, bootstrap - interaction), interaction, items
