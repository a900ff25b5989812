"""Run with -s to print the simulated rates that docs/statistics.md quotes."""

import numpy as np
import pytest
from simulations import bleu_difference, simulate, simulated_counts

from ablations.stats.intervals import Difference, Noise, Sample, t_test
from ablations.stats.verdicts import holm, judge, seeds_to_settle, verdict

pytestmark = pytest.mark.filterwarnings("error")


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


def sample(mean, seeds=3):
    """Return runs whose score is a mean over items, which is nothing like BLEU."""
    items = np.random.default_rng(int(10 * mean)).normal(mean, 1, (seeds, 400))
    return Sample(items.mean(axis=1), (items - items.mean(axis=1, keepdims=True)) / 400)


def test_a_family_gets_a_row_each_and_one_without_runs_still_counts_in_the_correction():
    family = {"up": sample(9), "close": sample(5.1), "few": sample(1, seeds=2), "absent": None}
    frame = judge(sample(5), family, margin=1, higher_is_better=False)
    assert frame.verdict.dropna().to_dict() == {"up": "worse", "close": "same", "few": "unclear"}
    assert frame.delta["up"] == pytest.approx(4, abs=0.2)
    assert frame.p_adj["up"] == pytest.approx(4 * frame.p["up"], abs=0)
    assert frame.to_settle.dropna().to_dict() == {"few": "at least 3 seeds"}
    assert frame.loc["absent"].isna().all()


def test_scores_known_to_be_identical_differ_by_exactly_nothing_despite_rounding():
    base = sample(5)
    family = {"again": base._replace(scores=base.scores + 1e-7)}
    frame = judge(base, family, margin=0, higher_is_better=True, paired=family, identical=family)
    assert frame.loc["again", ["delta", "p", "verdict"]].tolist() == [0, 1, "same"]


def as_measured(delta, seed_sd, sentence_sd=0):
    """Return a difference from three seeds a side whose estimates happen to be the truth."""
    variances = np.array([seed_sd**2 / 3, seed_sd**2 / 3, sentence_sd**2])
    noise = Noise(variances, np.array([3, 3, 100]), np.zeros(2))
    return t_test(delta, noise)


@pytest.mark.parametrize("gain", [0.1, 0.8])
def test_the_seeds_that_a_row_is_said_to_need_usually_settle_it_and_half_as_many_do_not(gain):
    def settled(seeds):
        rows = simulate(200, (seeds, seeds), seed_sd=(0.5, 0.5), gain=gain).T
        verdicts = [verdict(Difference(*row), row[3], 0.5, higher_is_better=True) for row in rows]
        return np.mean(np.array(verdicts) != "unclear")

    needed = seeds_to_settle(as_measured(gain, 0.5), 0.5, float)
    share = settled(needed)
    print(f"\n{gain} BLEU: {needed} seeds settle {share:.0%}")
    assert share >= 0.75 > settled(needed // 2)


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
