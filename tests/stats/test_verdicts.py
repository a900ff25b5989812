"""These are brief. `python -m benchmarks.calibration` measures the same rates closely."""

import numpy as np
import pytest
from simulations import World, bleu_sample, fixed, sample_of, settled, simulated_counts

from ablations.stats import sequential
from ablations.stats.intervals import Sample
from ablations.stats.verdicts import Contrast, Row, judge, judge_contrasts, to_frame

pytestmark = pytest.mark.filterwarnings("error")


def sample(mean, seeds=3):
    """Return runs whose score is a mean over items, which is nothing like BLEU."""
    return sample_of(np.random.default_rng(int(10 * mean)).normal(mean, 1, (seeds, 400)))


def judged(*deltas, error=0.1, margin=0.5, higher_is_better=True, looks=(), seeds=3):
    """Judge rows whose differences all have this standard error."""
    pattern = np.linspace(-1, 1, seeds)
    pattern *= error * seeds**0.5 / pattern.std(ddof=1)
    rows = {n: Row(Sample(range(seeds), d + pattern), looks=looks) for n, d in enumerate(deltas)}
    base = Sample(range(seeds), np.zeros(seeds))
    return judge(base, rows, margin=margin, higher_is_better=higher_is_better)


def rate(trials, event):
    rng = np.random.default_rng(0)
    return np.mean([event(rng) for _ in range(trials)])


@pytest.mark.parametrize(
    ("delta", "options", "verdict", "remark"),
    [
        (0.3, {"error": 0.01}, "same", None),
        (0.2, {}, "same", None),  # its 90% interval ends at 0.49, and its 95% interval at 0.63
        (0.21, {}, "unclear", "at most 0.23 worse or 0.65 better"),
        (0.21, {"higher_is_better": False}, "unclear", "at most 0.65 worse or 0.23 better"),
        (0.0, {"margin": None}, "unclear", "at most 0.44 worse or 0.44 better"),
        (1.0, {}, "better", None),
        (1.0, {"higher_is_better": False}, "worse", None),
        (-1.0, {}, "worse", None),
        (-1.0, {"higher_is_better": False}, "better", None),
        (1.0, {"error": 0.001, "seeds": 2}, "unclear", "only 2 seeds"),
    ],
)
def test_verdict(delta, options, verdict, remark):
    row = judged(delta, **options)[0]
    assert (row.verdict, row.remark()) == (verdict, remark)


def test_a_row_that_is_unclear_only_for_being_one_of_many_says_so():
    row = judged(-0.5, *[0] * 7)[0]
    assert row.interval()[1] < 0 and row.p < 0.05 < row.p_adj
    assert row.remark() == "at most 0.94 worse; may be chance in 8 rows"


def test_a_family_gets_a_row_each_and_one_without_runs_still_counts_in_the_correction():
    family = {"up": sample(5.3), "close": sample(5.1), "few": sample(1, seeds=2), "absent": None}

    def frame(*names):
        rows = {name: Row(family[name]) for name in names}
        return to_frame(judge(sample(5), rows, margin=0.25, higher_is_better=False), rows)

    found = frame(*family)
    assert found.verdict.dropna().to_dict() == {"up": "worse", "close": "same", "few": "unclear"}
    assert found.delta["up"] == pytest.approx(0.3, abs=0.1)
    assert found.p_adj["up"] > 1.3 * frame("up", "close", "few").p_adj["up"]
    assert found.to_settle.dropna().to_dict() == {"few": "at least 3 seeds"}
    assert found.loc["absent"].isna().all()


@pytest.mark.parametrize("design", [fixed, settled])
@pytest.mark.parametrize(("rows", "luck"), [(2, 1), (5, 0), (5, 1)])
def test_equal_rows_seldom_get_any_verdict(design, rows, luck):
    world = World([0] * (rows - 1), 0.3, luck)
    assert rate(300, lambda rng: design(world, rng, None).verdicts > 0) <= 0.07


def test_looking_again_and_again_without_the_rule_would_raise_the_false_alarms():
    world, looks = World([0], 0.3), sequential.plan_looks(3, 12)

    def ever(rng, rule):
        samples = world.draw(rng, 12)
        return any(world.judge(samples, [n, n], None, rule).verdicts for n in looks)

    assert (
        rate(400, lambda rng: ever(rng, looks)) < 0.07 < 0.1 < rate(400, lambda rng: ever(rng, ()))
    )


@pytest.mark.parametrize("design", [fixed, settled])
def test_a_row_at_the_margin_is_seldom_the_same(design):
    world = World([0.5] * 4, 0.1)

    def same(rng):
        return np.mean([row.verdict == "same" for row in design(world, rng, 0.5).judged.values()])

    assert 0 < rate(200, same) <= 0.06


def test_intervals_cover_when_the_rows_are_unequally_noisy():
    def covered(rng):
        world = World([0] * 9, 4 ** rng.random(10))
        return np.mean([row.p >= 0.05 for row in fixed(world, rng, None).judged.values()])

    assert 0.93 <= rate(1500, covered) < 0.98


def test_the_other_rows_narrow_an_interval_and_shared_luck_does_not_widen_it():
    def half_width(rows, luck):
        world = World([0] * (rows - 1), 0.3, luck)
        return rate(40, lambda rng: fixed(world, rng, None).judged[1].interval()[1])

    assert half_width(12, 5) == pytest.approx(half_width(12, 0))
    assert half_width(12, 0) < 0.7 * half_width(2, 0)


def test_seeds_that_base_alone_has_count_unless_their_luck_outweighs_them():
    def first_row(luck):
        world = World([0] * 6, 0.1, luck)
        samples = world.draw(np.random.default_rng(0), 9)
        row = world.judge(samples, [9, *[3] * 6], None).judged[1].difference
        return row, samples[1].scores[:3].mean(), samples[0].scores

    row, mean, base = first_row(0)
    assert (row.delta, row.leaves_out_seeds) == (pytest.approx(mean - base.mean()), False)
    row, mean, base = first_row(5)
    assert (row.delta, row.leaves_out_seeds) == (pytest.approx(mean - base[:3].mean()), True)
    assert row.noise.half_width() < 0.3


def test_twins_of_a_row_are_no_further_evidence_and_a_twin_of_base_keeps_its_pairing():
    rng = np.random.default_rng(0)
    runs = rng.normal(0, 3, (4, 3, 400))

    def noises(*more):
        base, *others = (sample_of(each) for each in (*runs, *more))
        found = judge(base, dict(enumerate(map(Row, others))), margin=None, higher_is_better=True)
        return [row.difference.noise for row in found.values()]

    alone = noises()
    with_twins = noises(*(runs[row] + rng.normal(0, 0.3, (3, 400)) for row in (1, 1, 1, 0)))
    assert [noise.half_width() for noise in with_twins[:3]] == [n.half_width() for n in alone]
    assert with_twins[3].half_width() == pytest.approx(alone[0].half_width(), rel=0.2)
    assert with_twins[-1].half_width() < 0.2 * alone[0].half_width()


def test_a_difference_of_the_detectable_size_is_found_four_times_in_five():
    null = World([0] * 4, 0.3)
    size = rate(100, lambda rng: fixed(null, rng, None).judged[1].detectable())
    world = World([size, 0, 0, 0], 0.3)
    assert 0.7 < rate(300, lambda rng: fixed(world, rng, None).judged[1].verdict == "better") < 0.9


@pytest.mark.parametrize("gain", [0.1, 0.8])
def test_the_seeds_that_a_row_is_said_to_need_usually_settle_it_and_half_as_many_do_not(gain):
    def share(seeds):
        return rate(200, lambda rng: fixed(World([gain], 0.5), rng, 0.5, seeds).verdicts)

    needed = judged(gain, error=0.5 * (2 / 3) ** 0.5)[0].seeds_needed()
    assert share(needed) >= 0.75 > share(needed // 2)


def test_a_larger_family_and_more_looks_each_need_more_seeds():
    def needed(*others, **options):
        return judged(0.8, *others, error=0.4, **options)[0].seeds_needed()

    assert 3 < needed() < min(needed(*[0] * 9), needed(looks=[3, 5, 8, 12]))


@pytest.mark.parametrize("seeds", [(3, 3), (5, 3)])
def test_no_number_of_seeds_makes_up_for_a_small_dev_set_even_if_runs_are_alike_by_seed(seeds):
    """The sentences alone give ±0.6 BLEU, so no number of seeds would show a gain of 0.4."""
    rng, lengths = np.random.default_rng(0), np.full(2000, 10**9)

    def noise(sd, *shape):
        return rng.normal(0, sd * len(lengths) ** 0.5 * 10**7, (*shape, len(lengths), 1))

    sides = [simulated_counts(rng, s, lengths, 40, 0, 0, 0, 0).astype(float) for s in seeds]
    common, sentences = noise(0.4, max(seeds)), noise(0.3)
    for side, gain in zip(sides, (0, sentences - sentences.mean() + 0.4 * 10**7), strict=True):
        side[..., 2:6] += common[: len(side)] - common[: len(side)].mean() + gain
    base, variant = map(bleu_sample, sides)
    narrow, wide = (
        judge(base, {0: Row(variant)}, margin=margin, higher_is_better=True)[0]
        for margin in (0.5, 1.5)
    )
    assert narrow.difference.delta == pytest.approx(0.4, abs=0.01)
    assert narrow.difference.noise.items_variance**0.5 == pytest.approx(0.3, rel=0.1)
    assert narrow.seeds_needed() is None and wide.seeds_needed() is not None
    assert not sequential.goes_on(narrow, 100)


def test_a_ladder_of_equal_rungs_seldom_has_a_false_alarm():
    def alarm(rng):
        base, *rungs = World([0] * 6, 0.3, luck_sd=0.5).draw(rng, 3)
        rows = {n: Row(rung, against=n - 1 or None) for n, rung in enumerate(rungs, 1)}
        found = judge(base, rows, margin=None, higher_is_better=True)
        return any(each.verdict != "unclear" for each in found.values())

    assert rate(300, alarm) <= 0.05


@pytest.mark.parametrize("kinship", [0, 0.3])
@pytest.mark.parametrize(
    "contrast",
    [
        Contrast({0: -0.5, 1: 0.5, 2: -0.5, 3: 0.5}),
        Contrast({0: 1, 1: -1, 2: -1, 3: 1}, is_a_square=True),
    ],
)
def test_an_effects_interval_covers_its_true_value(contrast, kinship):
    """With `kinship`, the rows that agree in the first factor share half of their noise."""
    means = [0, 1, 2, 5]
    right = np.dot(means, [*contrast.weights.values()])

    def covers(rng):
        samples, shared = World(means[1:], 0.3, 0.5).draw(rng, 3), rng.normal(0, kinship, (2, 3))
        rows = {n: Row(s._replace(scores=s.scores + shared[n % 2])) for n, s in enumerate(samples)}
        found = judge_contrasts(rows, [contrast], margin=None, higher_is_better=True)
        return found[0].interval()[0] < right < found[0].interval()[1]

    assert 0.93 <= rate(600, covers) <= 0.995
