"""When to stop adding seeds: the looks of a group-sequential design, and which rows go on."""

import math
from collections.abc import Sequence

from ablations.stats.verdicts import MIN_SEEDS, Judgement

MAX_SEEDS = 12
LEAST_CHANCE = 0.3
"""A row gets no more seeds once a verdict by the last look is less likely than this."""
_GROWTH = 1.5


def plan_looks(first: int, most: int) -> list[int]:
    """Return the numbers of seeds at which a row is judged, such as 3, 5, 8 and 12."""
    looks = [max(first, MIN_SEEDS)]
    while looks[-1] < most:
        looks.append(min(most, math.ceil(_GROWTH * looks[-1])))
    return looks


def goes_on(judgement: Judgement, most: int) -> bool:
    """Return whether the row is unclear, and up to `most` seeds can still settle it."""
    if judgement.verdict != "unclear" or judgement.is_biased or judgement.seeds >= most:
        return False
    return judgement.seeds < MIN_SEEDS or judgement.chance_of_verdict(most) >= LEAST_CHANCE


def next_look(looks: Sequence[int], seeds: int) -> int:
    return min(look for look in looks if look > seeds)


def base_seeds(seeds: Sequence[int], most: int) -> int:
    """Return base's seeds beside rows with these. Its luck is in all k, so it deserves √k times."""
    return min(most, max(*seeds, round(sum(seeds) / math.sqrt(len(seeds)))))
