"""Simulated BLEU statistics with known noise, for testing intervals and verdicts."""

import numpy as np

from ablations.metrics import BLEU
from ablations.stats.intervals import Sample, difference


def bleu_difference(base, variant, **options):
    samples = (Sample(*BLEU.linearise({"bleu": counts})) for counts in (base, variant))
    return difference(*samples, **options)


def simulated_counts(rng, seeds, lengths, quality, seed_sd, sentence_sd, interaction_sd, length_sd):
    """Return counts whose four precisions are all `quality` percent, plus noise in BLEU points."""
    n = len(lengths)
    percent = (
        quality
        + rng.normal(0, seed_sd, (seeds, 1))
        + rng.normal(0, sentence_sd * n**0.5, n)
        + rng.normal(0, interaction_sd * n**0.5, (seeds, n))
    )
    counts = np.empty((seeds, n, 10), dtype=np.int64)
    counts[..., 0] = lengths * (1 + rng.normal(0, length_sd * n**0.5, n))
    counts[..., 1] = lengths
    counts[..., 6:] = counts[..., :1]
    counts[..., 2:6] = np.rint(counts[..., 0] * percent / 100)[..., None]
    return counts


def simulate(trials, seeds, seed_sd=(0, 0), sentence_sd=0, interaction_sd=0, length_sd=0, gain=0):
    """Return rows of (delta, low, high, p), each from new seeds and a new dev set."""
    rng = np.random.default_rng(0)
    rows = []
    for _ in range(trials):
        lengths = rng.integers(5_000, 15_000, 100)  # Long, so that rounding adds no noise.
        base, variant = (
            simulated_counts(rng, s, lengths, quality, sd, sentence_sd, interaction_sd, length_sd)
            for s, quality, sd in zip(seeds, (40, 40 + gain), seed_sd, strict=True)
        )
        found = bleu_difference(base, variant)
        rows.append([found.delta, found.low, found.high, found.p])
    return np.array(rows).T
