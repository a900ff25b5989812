"""Verdicts on a study's rows against its base, and what is known of a row that gets none."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from decimal import ROUND_UP, Context
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import pandas as pd
from scipy.special import ndtr, ndtri

from ablations.stats.corrections import dunnett, effective_looks, row_level
from ablations.stats.intervals import ALPHA, Difference, Noise, Sample, contrast, differences

MIN_SEEDS = 3
POWER = 0.8  # the chance of a verdict that "likely" stands for
_UNLIMITED_SEEDS = 1_000_000

COLUMNS = {
    **dict.fromkeys(["delta", "delta_low", "delta_high", "p", "p_adj"], "float64"),
    **{"verdict": "object", "seeds_needed": "Int64", "to_settle": "object"},
    **{"remark": "object", "detectable": "float64"},
}
# What `to_settle` says where it names no number of seeds that was computed.
TOO_FEW_SEEDS = f"at least {MIN_SEEDS} seeds"
SET_TOO_SMALL = "set too small"
NO_DIVERGENCE = "training that does not diverge"

Key = TypeVar("Key", bound=Hashable)


class Row(NamedTuple):
    """A variant to judge."""

    sample: Sample | None
    family: Hashable = None  # false alarms are limited within each family
    looks: Sequence[int] = ()  # the numbers of seeds at which it may stop, if it is being settled
    against: Hashable = None  # the key of the row that it is judged against, if that is not base


class Contrast(NamedTuple):
    """A sum of rows' scores, with weights that add up to 0."""

    weights: Mapping[Any, float]
    # Rows that share a setting may share their luck, so the rows' variances can understate an
    # effect's. They are a safe guide only to the interaction of a whole 2×2 square.
    is_a_square: bool = False


class _Comparison(NamedTuple):
    difference: Difference
    seeds: int
    diverged: tuple[bool, bool]


@dataclass(frozen=True)
class Judgement:
    """A row's difference from base, and what follows from it."""

    difference: Difference
    p: float | None
    p_adj: float | None
    seeds: int  # of the side that has fewer
    family_size: int
    family_level: float  # the p-value that a verdict takes while no other row has one
    level: float  # and as the other rows stand
    margin: float | None
    higher_is_better: bool
    diverged: tuple[bool, bool]  # in base, and in the variant

    @property
    def verdict(self) -> str:
        """Return "same", "better", "worse" or "unclear"."""
        return "unclear" if self.seeds < MIN_SEEDS or self.is_biased else self._tested

    @property
    def is_biased(self) -> bool:
        """Return whether a side has lost seeds to divergence and the test is not against it.

        The seeds that did not diverge flatter their side.
        """
        in_base, in_variant = self.diverged
        return (in_base and self._tested != "better") or (in_variant and self._tested != "worse")

    @cached_property
    def _tested(self) -> str:
        """Too small to matter beats significant. Two one-sided tests are a 90% interval."""
        delta, noise, *_ = self.difference
        if noise is None or self.p_adj is None:
            return "unclear"
        if self.margin is not None and abs(delta) + noise.half_width(2 * ALPHA) <= self.margin:
            return "same"
        if self.p_adj < ALPHA:
            return "better" if (delta > 0) == self.higher_is_better else "worse"
        return "unclear"

    def interval(self) -> tuple[float, float] | tuple[None, None]:
        delta, noise, *_ = self.difference
        return (delta - noise.half_width(), delta + noise.half_width()) if noise else (None, None)

    def detectable(self) -> float | None:
        """Return the smallest true difference that is likely to be found significant."""
        if not (noise := self.difference.noise):
            return None
        return noise.half_width(self.family_level) + float(ndtri(POWER)) * math.sqrt(noise.variance)

    def chance_of_verdict(self, seeds: int) -> float:
        """Return the chance of a verdict once each side has this many seeds.

        New seeds move the estimate, and the items stay the same.
        """
        delta, now, *_ = self.difference
        if now is None:
            return 0.0
        then = now.with_seeds(seeds)
        drift = math.sqrt(max(now.seeds_variance - then.seeds_variance, 1e-300))

        def within(bound: float) -> float:
            return float(ndtr((bound - delta) / drift) - ndtr((-bound - delta) / drift))

        same, different = self._bounds(then)
        return 1 - max(0.0, within(different) - within(max(same, 0.0)))

    def seeds_needed(self) -> int | None:
        """Return the fewest seeds a side that would likely end in a verdict, or None if none would.

        This takes the measured difference and noise for the true ones.
        """

        def settles(noise: Noise) -> bool:
            size = abs(self.difference.delta)
            drift = float(ndtri(POWER)) * math.sqrt(noise.seeds_variance)
            same, different = self._bounds(noise)
            return size + drift <= same or size - drift > different

        return self._fewest_seeds(settles, self.seeds)

    def seeds_for_same(self) -> int | None:
        """Return the fewest seeds a side that would likely call this row the same, if it were."""

        def settles(noise: Noise) -> bool:
            drift = float(ndtri((1 + POWER) / 2)) * math.sqrt(noise.variance)
            return drift <= self._bounds(noise)[0]

        return self._fewest_seeds(settles, self.seeds - 1)

    def remark(self) -> str | None:
        """Say what an unclear row rules out, and why it is unclear if its interval does not."""
        low, high = self.interval()
        if self.verdict != "unclear" or low is None or high is None:
            return None
        if self.seeds < MIN_SEEDS:
            return f"only {self.seeds} seeds"
        if self.is_biased:
            return "some seeds diverged"
        ends = {"worse": -low, "better": high}
        if not self.higher_is_better:
            ends = {"worse": high, "better": -low}
        bounds = " or ".join(f"{_round_up(end)} {way}" for way, end in ends.items() if end > 0)
        if low > 0 or high < 0:
            return f"at most {bounds}; may be chance in {self.family_size} rows"
        return f"at most {bounds}" if bounds else "identical scores"

    def columns(self) -> dict[str, Any]:
        """Return the row of `COLUMNS`."""
        seeds, to_settle = None, None
        if self.seeds < MIN_SEEDS:
            seeds, to_settle = MIN_SEEDS, TOO_FEW_SEEDS
        elif self.is_biased:
            to_settle = NO_DIVERGENCE
        elif self.verdict == "unclear" and self.difference.noise:
            seeds = self.seeds_needed()
            to_settle = f"{seeds} seeds" if seeds else SET_TOO_SMALL
        tested = self.difference.delta, *self.interval(), self.p, self.p_adj, self.verdict
        values = *tested, seeds, to_settle, self.remark(), self.detectable()
        return dict(zip(COLUMNS, values, strict=True))

    def _fewest_seeds(self, settles: Callable[[Noise], bool], too_few: int) -> int | None:
        def is_enough(seeds: int) -> bool:
            assert self.difference.noise is not None
            return settles(self.difference.noise.with_seeds(seeds))

        if not is_enough(_UNLIMITED_SEEDS):
            return None
        while not is_enough(2 * too_few):
            too_few *= 2
        return bisect_left(range(2 * too_few), True, lo=too_few + 1, key=is_enough)

    def _bounds(self, noise: Noise) -> tuple[float, float]:
        """Return the difference below which a row is the same, and that above which it differs."""
        same = -math.inf if self.margin is None else self.margin - noise.half_width(2 * ALPHA)
        return same, noise.half_width(self.level)


def judge(
    base: Sample, rows: Mapping[Key, Row], *, margin: float | None, higher_is_better: bool
) -> dict[Key, Judgement]:
    """Judge each row that has a sample. Without a `margin`, none is the same as base.

    A row without a p-value counts as p = 1, so an unfinished family is judged no more leniently
    than the finished one will be.
    """
    samples: dict[Any, Sample] = {None: base}
    samples |= {key: row.sample for key, row in rows.items() if row.sample is not None}
    compared = {}
    for against in {row.against for row in rows.values()} & {*samples}:
        reference, keys = samples[against], [key for key in samples if key != against]
        wanted = {n for n, key in enumerate(keys) if key in rows and rows[key].against == against}
        found = differences(reference, [samples[key] for key in keys], wanted)
        for key, difference in ((keys[n], found[n]) for n in wanted):
            seeds = _seeds_compared(reference, samples[key], difference)
            diverged = reference.diverged, samples[key].diverged
            compared[key] = _Comparison(difference, seeds, diverged)
    return _correct(rows, compared, margin, higher_is_better)


def judge_contrasts(
    rows: Mapping[Key, Row],
    contrasts: Sequence[Contrast],
    *,
    margin: float | None,
    higher_is_better: bool,
) -> dict[int, Judgement]:
    """Judge weighted sums of rows as one family, each over the seeds that all its rows have."""
    family, compared = {}, {}
    for index, (weights, is_a_square) in enumerate(contrasts):
        looks = {look for key in weights for look in rows[key].looks}
        family[index] = Row(
            None, looks=sorted(looks) if any(rows[k].looks[1:] for k in weights) else ()
        )
        samples = [sample for key in weights if (sample := rows[key].sample)]
        if len(samples) < len(weights):
            continue
        if seeds := [seed for seed in samples[0].seeds if all(seed in s.seeds for s in samples)]:
            shared = [sample.only(seeds) for sample in samples]
            found = contrast(shared, [*weights.values()], pooled=is_a_square)
            sides = {w > 0 for w, s in zip(weights.values(), samples, strict=True) if s.diverged}
            compared[index] = _Comparison(found, len(seeds), (False in sides, True in sides))
    return _correct(family, compared, margin, higher_is_better)


def _correct(
    rows: Mapping[Key, Row],
    compared: Mapping[Key, _Comparison],
    margin: float | None,
    higher_is_better: bool,
) -> dict[Key, Judgement]:
    """Allow for each family's many rows and looks."""
    judged = {}
    for family in dict.fromkeys(row.family for row in rows.values()):
        keys = [key for key, row in rows.items() if row.family == family]
        found = {
            key: _with_looks(compared[key].difference, rows[key].looks, len(keys))
            for key in keys
            if key in compared
        }
        # Rows of any other reference count as independent, which only makes the test stricter.
        ((shared, _),) = Counter(rows[key].against for key in keys).most_common(1)
        p_values, shares = dict.fromkeys(keys, 1.0), dict.fromkeys(keys, 0.0)
        for key, (delta, noise, share, _) in found.items():
            if noise:
                p_values[key] = noise.p_value(delta)
                shares[key] = share if rows[key].against == shared else 0.0
        adjusted = dict(zip(keys, dunnett([*p_values.values()], [*shares.values()]), strict=True))
        family_level = row_level(ALPHA, [*shares.values()])
        level = row_level(ALPHA, [shares[key] for key in keys if adjusted[key] >= ALPHA])
        for key, difference in found.items():
            judged[key] = Judgement(
                difference=difference,
                p=p_values[key] if difference.noise else None,
                p_adj=float(adjusted[key]) if difference.noise else None,
                seeds=compared[key].seeds,
                family_size=len(keys),
                family_level=family_level,
                level=level,
                margin=margin,
                higher_is_better=higher_is_better,
                diverged=compared[key].diverged,
            )
    return judged


def to_frame(judged: Mapping[Key, Judgement], keys: Iterable[Key]) -> pd.DataFrame:
    """Return a row of `COLUMNS` under each key, which is empty where there is no judgement."""
    rows = {key: judged[key].columns() if key in judged else {} for key in keys}
    return pd.DataFrame([*rows.values()], index=[*rows], columns=[*COLUMNS]).astype(COLUMNS)


def _with_looks(found: Difference, looks: Sequence[int], family_size: int) -> Difference:
    """Widen the difference's interval so that it holds at all the looks at once."""
    if found.noise is None or len(looks) < 2:
        return found
    noise = found.noise
    variances = [noise.run_variances.sum() / seeds + noise.items_variance for seeds in looks]
    strictest = ALPHA / family_size / len(looks)
    factor = effective_looks(variances, strictest, noise.df)
    return found._replace(noise=noise._replace(looks=factor))


def _seeds_compared(base: Sample, variant: Sample, found: Difference) -> int:
    if found.leaves_out_seeds:
        return len(base.shared_seeds(variant))
    return min(len(base.seeds), len(variant.seeds))


def _round_up(bound: float) -> str:
    return f"{float(Context(prec=2, rounding=ROUND_UP).create_decimal(f'{bound:.12g}')):g}"
