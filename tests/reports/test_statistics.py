"""Run with -s to print the simulated rates that docs/statistics.md quotes."""

import numpy as np
import pytest
from sacrebleu import BLEU
from scipy.special import stdtrit

from ablations.reports import statistics
from ablations.reports.statistics import (
    Difference,
    bleu_difference,
    holm,
    perplexity_difference,
    seeds_to_settle,
    verdict,
)

pytestmark = pytest.mark.filterwarnings("error")

REFERENCES = [
    "A man in a blue shirt is standing on a ladder.",
    "Two young children are playing in the park with a dog.",
    "The woman sells fruit at the market.",
]
OUTPUTS = {
    "perfect": REFERENCES,
    "short": ["A man in a shirt is standing.", "Two children are playing in a park.", ""],
    "long": [f"{line} And that is all there is." for line in REFERENCES],
    "smoothed": ["ladder a on man shirt", "dog with park young Two", "fruit market woman The"],
    "no 4-grams": ["A man in", "Two young", "The"],
    "no matches": ["x x x x x", "y y y y", "z"],
    "empty": ["", "", ""],
}


def counts_of(*names):
    """One seed for each named output."""
    bleu = BLEU(effective_order=True)
    scores = [
        [bleu.sentence_score(h, [r]) for h, r in zip(OUTPUTS[name], REFERENCES, strict=True)]
        for name in names
    ]
    return np.array([[[s.sys_len, s.ref_len, *s.counts, *s.totals] for s in row] for row in scores])


def sacrebleu_of(name):
    return BLEU().corpus_score(OUTPUTS[name], [REFERENCES]).score


def simulated_counts(rng, seeds, lengths, quality, seed_sd, sentence_sd, interaction_sd, length_sd):
    """Counts whose four precisions are all `quality` percent, plus noise in BLEU points."""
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
    """Rows of (delta, low, high, p), each from new seeds and a new dev set."""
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


@pytest.mark.parametrize("name", OUTPUTS)
def test_bleu_equals_sacrebleu(name):
    difference = bleu_difference(counts_of("empty"), counts_of(name))
    assert difference.delta == pytest.approx(sacrebleu_of(name), abs=1e-9)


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


@pytest.mark.parametrize("length_ratio", [0.7, 1.3])
def test_bleu_influence_is_the_effect_of_one_more_copy_of_a_sentence(length_ratio):
    rng = np.random.default_rng(0)
    counts = rng.integers(10, 30, (1, 2000, 10))
    counts[..., 0] = counts[..., 0] * length_ratio
    counts[..., 2:6] //= 3
    scores, influence = statistics._bleu(counts)
    moved = [statistics._bleu(np.hstack([counts, counts[:, [i]]])).scores[0] for i in range(10)]
    assert influence[0, :10] == pytest.approx(moved - scores, rel=0.01, abs=1e-5)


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
    print(f"\n{case}: {np.mean(p < 0.05):.1%} false alarms")
    assert np.mean(p < 0.05) <= 0.06
    assert np.array_equal(p >= 0.05, (low <= 0) & (high >= 0))  # So coverage is at least 94%.


def test_seeds_that_agree_by_luck_leave_the_interval_as_wide_as_a_sentence_bootstraps():
    rng = np.random.default_rng(0)
    runs = (simulated_counts(rng, 1, np.full(300, 1000), q, 0, 0, 0.3, 0)[0] for q in (40, 40.2))
    # Each seed does well on other sentences, and all have the same score.
    base, variant = (np.array([rng.permutation(run) for _ in range(3)]) for run in runs)
    resampled = [
        (statistics.corpus_bleu(variant[:, drawn]) - statistics.corpus_bleu(base[:, drawn])).mean()
        for drawn in rng.integers(300, size=(500, 300))
    ]
    found = bleu_difference(base, variant)
    assert found.high - found.delta == pytest.approx(1.96 * np.std(resampled), rel=0.15)
    assert (found.p < 0.05) == (found.low > 0 or found.high < 0)


@pytest.mark.parametrize("seeds", [3, 5])
def test_one_bleu_point_is_found_and_covered(seeds):
    _, low, high, p = simulate(400, (seeds, seeds), seed_sd=(0.2, 0.2), gain=1.0)
    print(f"\n{seeds} seeds: found {np.mean(p < 0.05):.0%}, at p < 0.01 {np.mean(p < 0.01):.0%}")
    assert np.mean((low > 0) & (p < 0.05)) >= 0.8
    assert np.mean((low <= 1) & (high >= 1)) >= 0.93


@pytest.mark.parametrize("seeds", [3, 5])
def test_intervals_cover_a_real_difference_when_variances_are_unequal(seeds):
    _, low, high, _ = simulate(800, (seeds, seeds), (0.1, 0.5), sentence_sd=0.1, gain=1.0)
    print(f"\n{seeds} seeds, unequal: {np.mean((low <= 1) & (high >= 1)):.1%} covered")
    assert np.mean((low <= 1) & (high >= 1)) >= 0.93


def as_measured(delta, seed_sd, sentence_sd=0):
    """A difference from three seeds a side whose estimates happen to be the truth."""
    variances = np.array([seed_sd**2 / 3, seed_sd**2 / 3, sentence_sd**2])
    noise = statistics.Noise(variances, np.array([3, 3, 100]), np.zeros(2))
    return statistics._tested(delta, noise)


@pytest.mark.parametrize("gain", [0.1, 0.8])
def test_the_seeds_that_a_row_is_said_to_need_usually_settle_it_and_half_as_many_do_not(gain):
    def settled(seeds):
        rows = simulate(200, (seeds, seeds), seed_sd=(0.5, 0.5), gain=gain).T
        verdicts = [verdict(Difference(*row), row[3], 0.5, higher_is_better=True) for row in rows]
        return np.mean(np.array(verdicts) != "unclear")

    needed = seeds_to_settle(as_measured(gain, 0.5), 0.5, float)
    print(f"\n{gain} BLEU: {needed} seeds settle {settled(needed):.0%}")
    assert settled(needed) >= 0.75 > settled(needed // 2)


def test_no_number_of_seeds_makes_up_for_a_small_dev_set():
    assert seeds_to_settle(as_measured(0.4, 0.3, sentence_sd=0.3), 0.5, float) is None
    assert seeds_to_settle(as_measured(0.4, 0.3, sentence_sd=0.3), 1.5, float) is not None


@pytest.mark.parametrize("seeds", [(3, 3), (5, 3)])
def test_runs_that_are_alike_by_seed_do_not_make_a_small_dev_set_look_large_enough(seeds):
    """The sentences alone give ±0.6 BLEU, so no number of seeds would show a gain of 0.4."""
    rng, lengths = np.random.default_rng(0), np.full(2000, 10**9)

    def noise(sd, *shape):
        return rng.normal(0, sd * len(lengths) ** 0.5 * 10**7, (*shape, len(lengths), 1))

    sides = [simulated_counts(rng, s, lengths, 40, 0, 0, 0, 0).astype(float) for s in seeds]
    common, sentences = noise(0.4, max(seeds)), noise(0.3)
    for side, gain in zip(sides, (0, sentences - sentences.mean() + 0.4 * 10**7), strict=True):
        side[..., 2:6] += common[: len(side)] - common[: len(side)].mean() + gain
    found = bleu_difference(*sides)
    assert found.delta == pytest.approx(0.4, abs=0.01)
    assert (found.noise.variances[2] + found.noise.hidden) ** 0.5 == pytest.approx(0.3, rel=0.1)
    assert seeds_to_settle(found, 0.5, float) is None


def test_a_larger_family_needs_more_seeds():
    alone, one_of_ten = (
        seeds_to_settle(as_measured(0.8, 0.5), 0.5, lambda p, n=n: n * p) for n in (1, 10)
    )
    assert 3 < alone < one_of_ten


def test_sentence_bleu_equals_sacrebleu():
    expected = [
        [
            BLEU(effective_order=True).sentence_score(h, [r]).score
            for h, r in zip(lines, REFERENCES, strict=True)
        ]
        for lines in OUTPUTS.values()
    ]
    assert statistics.sentence_bleu(counts_of(*OUTPUTS)) == pytest.approx(np.array(expected))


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
        perplexity_difference(np.ones((3, 4)), np.ones((3, 4)), np.ones(1))


def test_holm_steps_down_and_keeps_the_order():
    assert holm([0.04, 0.01, 0.03, 0.005]) == pytest.approx([0.06, 0.03, 0.06, 0.02])
    assert holm([0.9, 0.6]) == [1, 1]
    assert holm([]) == []


@pytest.mark.parametrize(
    ("difference", "p_adj", "higher_is_better", "expected"),
    [
        (Difference(0.3, 0.1, 0.5, 0.001), 0.001, True, "same"),
        (Difference(1.0, 0.4, 1.6, 0.01), 0.04, True, "better"),
        (Difference(1.0, 0.4, 1.6, 0.01), 0.04, False, "worse"),
        (Difference(-1.0, -1.6, -0.4, 0.01), 0.04, True, "worse"),
        (Difference(-1.0, -1.6, -0.4, 0.01), 0.04, False, "better"),
        (Difference(1.0, 0.4, 1.6, 0.01), 0.05, True, "unclear"),
        (Difference(0.0, -0.6, 0.6, 1.0), 1.0, True, "unclear"),
        (Difference(0.0, None, None, None), 0.0, True, "unclear"),
    ],
)
def test_verdict(difference, p_adj, higher_is_better, expected):
    assert verdict(difference, p_adj, 0.5, higher_is_better=higher_is_better) == expected


def test_pairing_removes_the_noise_that_both_sides_share():
    rng = np.random.default_rng(0)
    lengths = rng.integers(5_000, 15_000, 100)
    base = simulated_counts(rng, 3, lengths, 40, 3, 0, 0, 0)
    variant, gains = base.copy(), np.array([0.9, 1.0, 1.1])
    variant[..., 2:6] += np.rint(lengths * gains[:, None] / 100).astype(int)[..., None]
    paired = bleu_difference(base, variant, paired=True)
    assert paired.delta == pytest.approx(1.0, abs=0.01)
    assert paired.high - paired.delta == pytest.approx(stdtrit(2, 0.975) * 0.1 / 3**0.5, rel=0.02)
    assert bleu_difference(base, variant).p > 0.05 > paired.p
