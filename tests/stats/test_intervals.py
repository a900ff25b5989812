"""One variant against base, with no other rows to learn from."""

import numpy as np
import pytest
from scipy.special import stdtrit
from simulations import bleu_difference, lone_difference, simulate, simulated_counts
from translations import OUTPUTS, counts_of, sacrebleu_of

from ablations.metrics import BLEU, PERPLEXITY
from ablations.stats import intervals

pytestmark = pytest.mark.filterwarnings("error")


def perplexity_difference(base, variant, tokens):
    def sample(nll):
        arrays = {"nll": nll, "tokens": np.broadcast_to(tokens, nll.shape)}
        return intervals.Sample(range(len(nll)), *PERPLEXITY.linearise(arrays))

    return lone_difference(sample(base), sample(variant))


def test_bleu_is_averaged_over_seeds_even_untrained_ones():
    difference = bleu_difference(counts_of("short", "empty"), counts_of(*OUTPUTS))
    expected = np.mean([sacrebleu_of(name) for name in OUTPUTS]) - sacrebleu_of("short") / 2
    assert difference.delta == pytest.approx(expected)
    assert difference.low < difference.delta < difference.high
    assert 0 < difference.p < 1


def test_perplexity_is_per_token_then_averaged_over_seeds():
    tokens = np.array([1, 3])
    base, variant = np.log([[16, 1], [2, 128]]), np.log([[5, 125]])
    assert perplexity_difference(base, variant, tokens).delta == pytest.approx(5 - (2 + 4) / 2)


CASES = {
    "3 seeds": {"seeds": (3, 3), "seed_sd": (0.3, 0.3), "sentence_sd": 0.1},
    "5 seeds": {"seeds": (5, 5), "seed_sd": (0.3, 0.3), "sentence_sd": 0.1},
    "3 seeds, unequal": {"seeds": (3, 3), "seed_sd": (0.1, 0.6)},
    "5 seeds, unequal": {"seeds": (5, 5), "seed_sd": (0.1, 0.6)},
    "5 and 3 seeds, unequal": {"seeds": (5, 3), "seed_sd": (0.15, 0.6)},
    "one noisy side": {"seeds": (3, 3), "seed_sd": (0, 0.6), "sentence_sd": 0.08},
    "dev set dominates": {"seeds": (3, 3), "seed_sd": (0.05, 0.05), "sentence_sd": 0.5},
    "interaction dominates": {"seeds": (3, 3), "interaction_sd": 0.5},
    "brevity kink": {"seeds": (3, 3), "seed_sd": (0.02, 0.02), "length_sd": 0.01},
}


@pytest.mark.parametrize("case", CASES)
def test_equal_systems_are_rarely_called_different(case):
    _, low, high, p = simulate(800, **CASES[case])
    assert np.mean(p < 0.05) <= 0.06
    assert np.array_equal(p >= 0.05, (low <= 0) & (high >= 0))  # So coverage is at least 94%.


def test_seeds_that_agree_by_luck_leave_the_interval_as_wide_as_a_sentence_bootstraps():
    rng = np.random.default_rng(0)
    runs = (simulated_counts(rng, 1, np.full(300, 1000), q, 0, 0, 0.3, 0)[0] for q in (40, 40.2))
    # Each seed does well on other sentences, and all have the same score.
    base, variant = (np.array([rng.permutation(run) for _ in range(3)]) for run in runs)
    resampled = [
        np.mean(BLEU.score(variant[:, drawn].sum(axis=1)) - BLEU.score(base[:, drawn].sum(axis=1)))
        for drawn in rng.integers(300, size=(500, 300))
    ]
    found = bleu_difference(base, variant)
    assert 0.95 < (found.high - found.delta) / (1.96 * np.std(resampled)) < 1.2
    assert (found.p < 0.05) == (found.low > 0 or found.high < 0)


@pytest.mark.parametrize("seeds", [3, 5])
def test_one_bleu_point_is_found_and_covered(seeds):
    _, low, high, p = simulate(400, (seeds, seeds), seed_sd=(0.2, 0.2), gain=1.0)
    assert np.mean((low > 0) & (p < 0.05)) >= 0.8
    assert np.mean((low <= 1) & (high >= 1)) >= 0.93


@pytest.mark.parametrize("seeds", [3, 5])
def test_intervals_cover_a_real_difference_when_variances_are_unequal(seeds):
    _, low, high, _ = simulate(800, (seeds, seeds), (0.1, 0.5), sentence_sd=0.1, gain=1.0)
    assert np.mean((low <= 1) & (high >= 1)) >= 0.93


@pytest.mark.parametrize("noise", ["sentence_sd", "interaction_sd"])
def test_noise_is_counted_once(noise):
    delta, low, high, _ = simulate(300, (10, 10), **{noise: 0.5})
    t = stdtrit(99 if noise == "sentence_sd" else 15, 0.975)
    claimed = np.mean(((high - low) / 2 / t) ** 2)
    assert 0.8 < claimed / delta.var() < 1.25  # Counting it twice nearly doubles this.


def test_perplexity_intervals_cover_the_true_difference():
    rng = np.random.default_rng(0)
    covered, deltas, errors = [], [], []
    for _ in range(1000):
        tokens = rng.integers(5, 40, 200)
        shared = rng.normal(0, 0.5, 200)
        base, variant = (
            tokens * (loss + shared + rng.normal(0, 0.2, 200) + rng.normal(0, 0.01, (seeds, 1)))
            for loss, seeds in ((np.log(10), 3), (np.log(11), 5))
        )
        difference = perplexity_difference(base, variant, tokens)
        covered.append(difference.low <= 1 <= difference.high)
        deltas.append(difference.delta)
        errors.append((difference.high - difference.low) / 4)
    assert np.mean(covered) >= 0.93
    assert np.mean(errors) < 1.2 * np.std(deltas)  # Pairing has removed the shared difficulty.


@pytest.mark.parametrize("name", OUTPUTS)
@pytest.mark.parametrize("seeds", [3, 7])
def test_identical_outputs_are_never_significant(name, seeds):
    difference = bleu_difference(counts_of(name).repeat(3, 0), counts_of(name).repeat(seeds, 0))
    assert (difference.delta, difference.p) == (0, 1)


def test_identical_likelihoods_are_never_significant():
    nll = np.random.default_rng(0).uniform(10, 30, (3, 50))
    difference = perplexity_difference(nll, nll[::-1], np.full(50, 10))
    assert (difference.delta, difference.p) == (0, 1)


def test_one_seed_or_one_sentence_gives_no_interval():
    two = counts_of("short", "long")
    for base, variant in [(two[:1], two), (two, two[:1]), (two[:, :1], two[:, :1])]:
        difference = bleu_difference(base, variant)
        assert (difference.low, difference.high, difference.p) == (None, None, None)


@pytest.mark.parametrize("loss", [1e4, np.inf, np.nan])
def test_a_diverged_run_gives_no_interval(loss):
    difference = perplexity_difference(np.ones((3, 4)), np.full((3, 4), loss), np.ones(4))
    assert not np.isfinite(difference.delta)
    assert difference.p is None


def test_different_dev_sets_are_refused():
    counts = counts_of("short", "long")
    with pytest.raises(ValueError, match="shape"):
        bleu_difference(counts, counts[:, :1])
    with pytest.raises(ValueError, match="shape"):
        perplexity_difference(np.ones((3, 4)), np.ones((3, 1)), 1)


def test_pairing_removes_the_noise_that_both_sides_share():
    rng = np.random.default_rng(0)
    lengths = rng.integers(5_000, 15_000, 100)
    base = simulated_counts(rng, 3, lengths, 40, 3, 0, 0, 0)
    variant, gains = base.copy(), np.array([0.9, 1.0, 1.1])
    variant[..., 2:6] += np.rint(lengths * gains[:, None] / 100).astype(int)[..., None]
    paired = bleu_difference(base, variant)
    assert paired.delta == pytest.approx(1.0, abs=0.01)
    assert paired.high - paired.delta == pytest.approx(stdtrit(2, 0.975) * 0.1 / 3**0.5, rel=0.02)
    assert bleu_difference(base, variant[[1, 2, 0]]).p > 0.05 > paired.p
