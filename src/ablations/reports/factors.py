"""The factors that a sweep varies, read off its variants."""

from itertools import combinations
from typing import Any, NamedTuple

from ablations.reports import cells
from ablations.reports.results import Results

_MOST_KEYS = 8
_LEAST_FILLED = 0.75
"""A grid may have holes, where two points are the same variant."""

Level = tuple[Any, ...]


class Factor(NamedTuple):
    keys: tuple[str, ...]
    """Several, if they change together."""
    levels: list[Level]

    @property
    def name(self) -> str:
        return ", ".join(map(cells.short_key, self.keys))

    def labels(self) -> list[str]:
        return [", ".join(map(cells.setting, level)) for level in self.levels]


class Cross(NamedTuple):
    """A sweep as a grid of two factors."""

    down: Factor
    across: Factor
    rows: list[list[int | None]]
    """The row of Table 3 at each point."""
    fixed: dict[str, Any]
    """What every point changes alike."""


def single(results: Results, rows: list[int]) -> tuple[Factor, list[int]] | None:
    """If these rows change one key: its values with base's among them, and the row of each."""
    if len(keys := tuple(results.varied(rows))) != 1:
        return None
    at = {_level(results, row, keys): row for row in (0, *rows)}
    factor = _factor(keys, list(at))
    return factor, [at[level] for level in factor.levels]


def cross(results: Results, rows: list[int]) -> Cross | None:
    varied = results.varied(rows)
    values = {key: [_level(results, row, (key,)) for row in rows] for key in varied}
    keys = [key for key in varied if len(set(values[key])) > 1]
    fixed = {key: values[key][0][0] for key in varied if key not in keys}
    if len(keys) > _MOST_KEYS:
        return None
    found = [
        _crossed(results, rows, tuple(key for key in keys if key not in across), across, fixed)
        for size in range(1, len(keys) // 2 + 1)
        for across in combinations(keys, size)
    ]
    best = max(found, key=lambda c: (_filled(c), -len(c.across.levels)), default=None)
    return best if best and _filled(best) >= _LEAST_FILLED else None


def _crossed(
    results: Results,
    rows: list[int],
    down_keys: tuple[str, ...],
    across_keys: tuple[str, ...],
    fixed: dict[str, Any],
) -> Cross:
    def point(row: int) -> tuple[Level, Level]:
        return _level(results, row, down_keys), _level(results, row, across_keys)

    at = {point(row): row for row in rows}
    down = _factor(down_keys, [first for first, _ in at])
    across = _factor(across_keys, [second for _, second in at])
    if not fixed:  # base is a point too, if it lies on the grid
        at.setdefault(point(0), 0)
    grid = [[at.get((first, second)) for second in across.levels] for first in down.levels]
    return Cross(down, across, grid, fixed)


def _filled(cross: Cross) -> float:
    points = [row is not None for line in cross.rows for row in line]
    return sum(points) / len(points) if sum(points) >= 4 else 0.0


def _level(results: Results, row: int, keys: tuple[str, ...]) -> Level:
    flat = results.scored[row].row.config.flat()
    return tuple(flat[key] if not isinstance(flat[key], list) else str(flat[key]) for key in keys)


def _factor(keys: tuple[str, ...], levels: list[Level]) -> Factor:
    """Numbers rise, with null (no limit) last; words keep their order."""

    def rank(level: Level) -> list[float]:
        return [
            float("inf") if v is None else v if isinstance(v, int | float) else 0 for v in level
        ]

    return Factor(keys, sorted(dict.fromkeys(levels), key=rank))
