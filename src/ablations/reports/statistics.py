"""Differences from base, with intervals that count seed noise and dev-set sampling once each.

docs/statistics.md gives the method. Shapes: S seeds, N sentences.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri, ndtr, ndtri, stdtr, stdtrit

ALPHA = 0.05
SEED_VARIANCE_CONFIDENCE = 0.8  # Keeps false alarms near ALPHA at three seeds.
SETTLING_CHANCE = 0.8
_ENDLESS_SEEDS = 1_000_000

# Columns of a sentence's BLEU counts.
HYPOTHESIS, REFERENCE, MATCHES, TOTALS = 0, 1, slice(2, 6), slice(6, 10)


class Noise(NamedTuple):
    """Of base's seeds, of the variant's seeds and of the choice of sentences."""

    variances: np.ndarray  # (3,): what each adds to the variance of a difference
    counts: np.ndarray  # (3,)
    interactions: np.ndarray  # (2,): what the sentences show that each side's seeds must add
    hidden: float = 0.0  # what the sentences' variance gains as the seeds become endless


@dataclass(frozen=True)
class Difference:
    """Variant minus base, its 95% interval and its two-sided p-value.

    All but `delta` are None when the noise can't be estimated: fewer than two seeds on either
    side, a single sentence, or a score that isn't finite.
    """

    delta: float
    low: float | None
    high: float | None
    p: float | None
    noise: Noise | None = None


class _Linearised(NamedTuple):
    """A corpus metric, and how far one more copy of each sentence would move it."""

    scores: np.ndarray  # (S,)
    influence: np.ndarray  # (S, N); each row sums to zero


def bleu_difference(base: np.ndarray, variant: np.ndarray, *, paired: bool = False) -> Difference:
    """Difference in mean corpus BLEU (0-100), from counts of shape (S, N, 10).

    A sentence's counts are its hypothesis length, reference length, four n-gram matches and four
    n-gram totals. If `paired`, the two sides decode the same trained models, in the same order.
    """
    _check_shapes(base, variant, (*base.shape[1:2], 10))
    before, after = _bleu(base), _bleu(variant)
    if paired:  # one sample of differences, set against a side that has no noise
        after = _Linearised(after.scores - before.scores, after.influence - before.influence)
        before = _Linearised(*map(np.zeros_like, before))
    return _difference(before, after)


def perplexity_difference(base: np.ndarray, variant: np.ndarray, tokens: np.ndarray) -> Difference:
    """Difference in mean perplexity, from summed negative log-likelihoods (S, N) and tokens (N)."""
    _check_shapes(base, variant, (len(tokens),))
    with np.errstate(over="ignore", invalid="ignore"):  # A diverged run gets no interval.
        return _difference(_perplexity(base, tokens), _perplexity(variant, tokens))


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's step-down adjusted p-values, in the order given."""
    order = np.argsort(p_values)
    steps = np.asarray(p_values, dtype=float)[order] * np.arange(len(order), 0, -1)
    return np.minimum(1.0, np.maximum.accumulate(steps))[order.argsort()].tolist()


def verdict(difference: Difference, p_adj: float, margin: float, *, higher_is_better: bool) -> str:
    """One of "same", "better", "worse" and "unclear". Too small to matter beats significant."""
    if difference.low is None or difference.high is None:
        return "unclear"
    if -margin <= difference.low and difference.high <= margin:
        return "same"
    if p_adj < ALPHA:
        return "better" if (difference.delta > 0) == higher_is_better else "worse"
    return "unclear"


def seeds_to_settle(
    difference: Difference, margin: float, adjust: Callable[[float], float]
) -> int | None:
    """The fewest seeds a side that would likely end in a verdict; None if no number would.

    This takes the measured difference and noise for the true ones. `adjust` turns the row's
    p-value into its adjusted one.
    """
    assert difference.noise is not None
    variances, counts, interactions, hidden = difference.noise

    def settles(seeds: int) -> bool:
        more = np.maximum(counts, [seeds, seeds, 0])
        shown = np.array([0, 0, hidden * (1 - counts[:2].max() / more[:2].max())])
        noise = Noise(variances * counts / more + shown, more, interactions * (counts / more)[:2])
        # New seeds move the estimate; the dev set stays the same.
        drift = float(ndtri(SETTLING_CHANCE)) * math.sqrt(noise.variances[:2].sum())
        larger = _tested(abs(difference.delta) + drift, noise)
        smaller = _tested(max(abs(difference.delta) - drift, 0.0), noise)
        assert larger.high is not None and smaller.p is not None
        return larger.high <= margin or adjust(smaller.p) < ALPHA

    if not settles(_ENDLESS_SEEDS):
        return None
    too_few = int(counts[:2].min())
    while not settles(2 * too_few):
        too_few *= 2
    return bisect_left(range(2 * too_few), True, lo=too_few + 1, key=settles)


def corpus_bleu(counts: np.ndarray) -> np.ndarray:
    """(S,), from counts of shape (S, N, 10)."""
    return _bleu(counts.sum(axis=1, keepdims=True)).scores


def sentence_bleu(counts: np.ndarray) -> np.ndarray:
    """(S, N), as sacreBLEU scores one sentence: n-gram orders that it is too short for drop out."""
    present, matched = counts[..., TOTALS] > 0, counts[..., MATCHES] > 0
    matches = np.where(matched, counts[..., MATCHES], 0.5 ** np.cumsum(~matched, axis=-1))
    logs = np.log(matches / np.maximum(counts[..., TOTALS], 1)) * present
    log_precision = logs.sum(axis=-1) / np.maximum(present.sum(axis=-1), 1)
    ratio = counts[..., REFERENCE] / np.maximum(counts[..., HYPOTHESIS], 1)
    return 100 * matched.any(axis=-1) * np.exp(np.minimum(0, 1 - ratio) + log_precision)


def _check_shapes(base: np.ndarray, variant: np.ndarray, per_seed: tuple[int, ...]) -> None:
    if any(side.shape[1:] != per_seed or side.size == 0 for side in (base, variant)):
        raise ValueError(
            f"base has shape {base.shape} and variant {variant.shape}; "
            f"each needs one or more seeds of non-empty shape {per_seed}"
        )


def _bleu(counts: np.ndarray) -> _Linearised:
    """Corpus BLEU as sacreBLEU computes it with exp smoothing."""
    corpus = counts.sum(axis=1, keepdims=True)  # (S, 1, 10)
    matched = corpus[..., MATCHES] > 0
    scorable = matched.any(axis=-1) & corpus[..., TOTALS].all(axis=-1)
    corpus = np.maximum(corpus, 1)  # Zeros are either smoothed below or not scorable.
    matches = np.where(matched, corpus[..., MATCHES], 0.5 ** np.cumsum(~matched, axis=-1))
    log_precision = np.log(matches / corpus[..., TOTALS]).mean(axis=-1)
    ratio = corpus[..., REFERENCE] / corpus[..., HYPOTHESIS]
    scores = 100 * scorable * np.exp(np.minimum(0, 1 - ratio) + log_precision)  # (S, 1)

    share = counts / corpus
    # A smoothed order has a constant numerator, which is an equal share for every sentence.
    match_share = np.where(matched, share[..., MATCHES], 1 / counts.shape[1])
    precision = (match_share - share[..., TOTALS]).mean(axis=-1)
    length = ratio * (share[..., HYPOTHESIS] - share[..., REFERENCE])
    # The brevity penalty has a kink at ratio 1, so its slope is weighted by the chance that
    # another dev set would fall on the penalised side.
    ratio_error = np.linalg.norm(length, axis=1, keepdims=True)
    penalised = ndtr((ratio - 1) / np.maximum(ratio_error, 1e-12))
    return _Linearised(scores[:, 0], scores * (precision + penalised * length))


def _perplexity(nll: np.ndarray, tokens: np.ndarray) -> _Linearised:
    per_token = nll.sum(axis=1, keepdims=True, dtype=np.float64) / tokens.sum()
    scores = np.exp(per_token)
    return _Linearised(scores[:, 0], scores * (nll - per_token * tokens) / tokens.sum())


def _difference(base: _Linearised, variant: _Linearised) -> Difference:
    before, after = float(base.scores.mean()), float(variant.scores.mean())
    # Means of the same scores can differ by rounding, which zero variance would make significant.
    rounding = math.isfinite(before) and math.isclose(before, after, rel_tol=1e-12)
    delta = 0.0 if rounding else after - before
    counts = np.array([len(base.scores), len(variant.scores), base.influence.shape[1]])
    if counts.min() < 2:
        return Difference(delta, None, None, None)
    return _tested(delta, _noise(base, variant, counts))


def _tested(delta: float, noise: Noise) -> Difference:
    error = math.sqrt(noise.variances.sum())
    # Seeds can agree by luck, but the noise is never less than that of the sentences alone.
    least = math.sqrt(noise.variances[2] + noise.interactions.sum())
    if not math.isfinite(error + least):
        return Difference(delta, None, None, None)
    estimates = [(least, noise.counts[2] - 1)] if least else []
    if error:
        shares = noise.variances / noise.variances.sum()
        estimates.append((error, _degrees_of_freedom(shares, noise.counts - 1)))
    if not estimates:
        return Difference(delta, delta, delta, float(delta == 0), noise)
    half_width = max(float(stdtrit(df, 1 - ALPHA / 2)) * size for size, df in estimates)
    p = max(2 * float(stdtr(df, -abs(delta) / size)) for size, df in estimates)
    return Difference(delta, delta - half_width, delta + half_width, p, noise)


def _noise(base: _Linearised, variant: _Linearised, counts: np.ndarray) -> Noise:
    """The variance of delta due to base's seeds, the variant's seeds and the choice of sentences.

    The seed × sentence interaction is in the spread of both the seeds and the sentences, so it
    is subtracted from the second. What two runs of one seed have in common is in the first
    alone, so subtracting it keeps the sum right, but counts some of the sentences' noise as the
    seeds'. More seeds do not shrink that part.
    """
    sides = (base, variant)
    n = base.influence.shape[1]
    seeds = [side.scores.var(ddof=1) / len(side.scores) for side in sides]
    paired = n * (variant.influence.mean(axis=0) - base.influence.mean(axis=0)).var(ddof=1)
    spreads = np.array([side.influence.var(axis=0, ddof=1).sum() for side in sides])
    interactions = spreads / counts[:2] * n / (n - 1)
    matched = [side.influence[: counts[:2].min()] for side in sides]
    before, after = (each - each.mean(axis=0) for each in matched)
    covariance = (before * after).sum() / (len(before) - 1)
    common = 2 * covariance / counts[:2].max() * n / (n - 1)
    now, endless = (max(0.0, paired - interactions.sum() + back) for back in (0, common))
    return Noise(np.array([*seeds, now]), counts, interactions, endless - now)


def _degrees_of_freedom(variances: np.ndarray, df: np.ndarray) -> float:
    """Satterthwaite's formula, at its lowest if either seed variance was underestimated.

    Seeds that agree by luck would otherwise both shrink the error and raise the degrees of freedom.
    """
    upper = df / chdtri(df, SEED_VARIANCE_CONFIDENCE)
    cases = variances * np.array([[1, 1, 1], [upper[0], 1, 1], [1, upper[1], 1]])
    return float((cases.sum(axis=1) ** 2 / (cases**2 / df).sum(axis=1)).min())
