"""Simulated scores and BLEU statistics with known noise, for testing intervals and verdicts."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ablations.metrics import BLEU
from ablations.stats import sequential, verdicts
from ablations.stats.intervals import Sample

ITEMS = 200


class World(NamedTuple):
    """The truth about a study. Deviations are of a run's score."""

    effects: Sequence[float]  # each variant's true difference from base
    seed_sd: float | np.ndarray  # one for all, or base's and then each variant's
    luck_sd: float = 0  # what all runs of a seed share
    item_sd: float = 0  # what all runs of a row share, from the choice of items
    families: Sequence[str] = ()

    def draw(self, rng, seeds):
        """Return base's runs and then each variant's. With items, a seed's noise is on those."""
        means = np.array([0, *self.effects])[:, None] + rng.normal(0, self.luck_sd, seeds)
        deviations = np.broadcast_to(self.seed_sd, len(means))[:, None]
        if not self.item_sd:
            return [Sample(range(seeds), runs) for runs in rng.normal(means, deviations)]
        noise = rng.normal(0, self.item_sd, (len(means), 1, ITEMS))
        noise = noise + rng.normal(0, deviations[..., None] / 2**0.5, (*means.shape, ITEMS))
        items = rng.normal(means, deviations / 2**0.5)[..., None] + noise * ITEMS**0.5
        return [sample_of(runs) for runs in items]

    def judge(self, samples, seeds, margin, looks=()):
        base, *others = (s.only(range(n)) for s, n in zip(samples, seeds, strict=True))
        families = self.families or [None] * len(others)
        rows = [verdicts.Row(*each, looks) for each in zip(others, families, strict=True)]
        judged = verdicts.judge(
            base, dict(enumerate(rows, 1)), margin=margin, higher_is_better=True
        )
        return Outcome(dict(sorted(judged.items())), sum(seeds))


class Outcome(NamedTuple):
    judged: dict[int, verdicts.Judgement]
    runs: int

    @property
    def verdicts(self):
        return sum(each.verdict != "unclear" for each in self.judged.values())


def fixed(world, rng, margin, seeds=3):
    samples = world.draw(rng, seeds)
    return world.judge(samples, [seeds] * len(samples), margin)


def settled(world, rng, margin, most=sequential.MAX_SEEDS):
    """Add seeds as `--settle` does."""
    samples, looks = world.draw(rng, most), sequential.plan_looks(3, most)
    seeds = dict.fromkeys(range(len(samples)), 3)
    while True:
        outcome = world.judge(samples, seeds.values(), margin, looks)
        going_on = [row for row, each in outcome.judged.items() if sequential.goes_on(each, most)]
        if not (added := {row: sequential.next_look(looks, seeds[row]) for row in going_on}):
            return outcome
        seeds |= added | {0: max(seeds[0], sequential.base_seeds([*added.values()], most))}


def sample_of(items):
    """Return runs (S, N) whose score is the mean over the items."""
    scores = items.mean(axis=1)
    return Sample(range(len(items)), scores, (items - scores[:, None]) / items.shape[1])


class Found(NamedTuple):
    delta: float
    low: float | None
    high: float | None
    p: float | None


def lone_difference(base, variant):
    (found,) = verdicts.judge(
        base, {1: verdicts.Row(variant)}, margin=None, higher_is_better=True
    ).values()
    return Found(found.difference.delta, *found.interval(), found.p)


def bleu_sample(counts):
    return Sample(range(len(counts)), *BLEU.linearise({"bleu": counts}))


def bleu_difference(base, variant):
    return lone_difference(bleu_sample(base), bleu_sample(variant))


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
        rows.append(bleu_difference(base, variant))
    return np.array(rows).T
