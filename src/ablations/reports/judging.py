"""From the runs of a sweep's variants to a verdict on each."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from ablations.errors import UserError
from ablations.reports import statistics
from ablations.reports.scored import Scored
from ablations.reports.statistics import Difference

SEEDS_FOR_A_VERDICT = 3
BLEU_MARGIN = 0.5
PPL_MARGIN = 0.02
"""As a share of base's perplexity."""
SMALL_SET = "set too small"
NO_DIVERGENCE = "training that does not diverge"


class Judgement(NamedTuple):
    difference: Difference
    p_adj: float | None
    verdict: str
    seeds_needed: int | None = None
    to_settle: str | None = None
    """For an unclear verdict, what it would take, in words."""


def check_margin(margin: float) -> None:
    if not (math.isfinite(margin) and margin >= 0):
        raise UserError(f"the margin cannot be {margin}; give BLEU points, such as {BLEU_MARGIN}")


def judge(
    base: Scored, family: Sequence[Scored], metric: str, bleu_margin: float
) -> list[Judgement | None]:
    """Each variant against base in `bleu` or `ppl`; None where there is nothing to compare.

    Holm's correction is over `family`. A variant that has no p-value yet counts as one with p = 1,
    so an unfinished sweep is not judged more leniently than the finished one will be.
    """
    if not base.runs:
        return [None] * len(family)
    margin = bleu_margin if metric == "bleu" else PPL_MARGIN * base.scores("ppl").mean()
    found = [_difference(base, variant, metric) for variant in family]
    p_values = [1.0 if each is None or each.p is None else each.p for each in found]
    adjusted = statistics.holm(p_values)

    def adjust(index: int, p: float) -> float:
        return statistics.holm([*p_values[:index], p, *p_values[index + 1 :]])[index]

    def judgement(index: int, difference: Difference) -> Judgement:
        p_adj = None if difference.p is None else adjusted[index]
        if min(len(base.runs), len(family[index].runs)) < SEEDS_FOR_A_VERDICT:
            words = f"at least {SEEDS_FOR_A_VERDICT} seeds"
            return Judgement(difference, p_adj, "unclear", SEEDS_FOR_A_VERDICT, words)
        verdict = statistics.verdict(
            difference, adjusted[index], margin, higher_is_better=metric == "bleu"
        )
        if not _stands(verdict, base, family[index]):
            return Judgement(difference, p_adj, "unclear", None, NO_DIVERGENCE)
        if verdict != "unclear" or difference.noise is None:
            return Judgement(difference, p_adj, verdict)
        seeds = statistics.seeds_to_settle(difference, margin, partial(adjust, index))
        return Judgement(
            difference, p_adj, verdict, seeds, f"{seeds} seeds" if seeds else SMALL_SET
        )

    return [judgement(index, each) if each else None for index, each in enumerate(found)]


def _stands(verdict: str, base: Scored, variant: Scored) -> bool:
    """The seeds that did not diverge flatter their side, so only a verdict against it stands."""
    if base.same_weights(variant):
        return True
    sides = {"better": base, "worse": variant}
    return all(verdict == against for against, side in sides.items() if side.has_diverged())


def _difference(base: Scored, variant: Scored, metric: str) -> Difference | None:
    if not (variant.runs and variant.same_sentences(base)):
        return None
    paired = base.same_weights(variant)
    if metric == "bleu":
        sides = base.sentences("bleu"), variant.sentences("bleu")
        return statistics.bleu_difference(*sides, paired=paired)
    if paired:
        return Difference(0.0, 0.0, 0.0, 1.0)
    if not base.same_pieces(variant):
        return None
    sides = base.sentences("nll"), variant.sentences("nll")
    return statistics.perplexity_difference(*sides, base.sentences("tokens")[0])
