"""The factors that a sweep varies, read off its variants."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any, NamedTuple

from ablations.config.identity import short_key
from ablations.reports import formatting
from ablations.reports.results import Results

_MOST_KEYS = 8
_LEAST_FILLED = 0.75  # a grid may have holes, where two points are the same variant

Level = tuple[Any, ...]


class Factor(NamedTuple):
    keys: tuple[str, ...]  # several, if they change together
    levels: list[Level]

    @property
    def name(self) -> str:
        return ", ".join(map(short_key, self.keys))

    @property
    def is_ordered(self) -> bool:
        return not any(isinstance(value, str) for level in self.levels for value in level)

    def labels(self) -> list[str]:
        return [", ".join(map(formatting.setting, level)) for level in self.levels]


class Crossing(NamedTuple):
    """A sweep laid out as a grid of two factors."""

    down: Factor
    across: Factor
    rows: list[list[int | None]]  # the row of Table 3 at each point
    fixed: dict[str, Any]  # what every point changes alike

    def share_filled(self) -> float:
        points = [row is not None for line in self.rows for row in line]
        return sum(points) / len(points) if sum(points) >= 4 else 0.0


def single_factor(results: Results, rows: list[int]) -> tuple[Factor, list[int]] | None:
    """Return the one key that these rows change, if so, and the row at each level, base's too."""
    base, rows = results.base_and_others(rows)
    if len(keys := tuple(_factor_keys(results, rows))) != 1:
        return None
    row_at = {level_of(results, row, keys): row for row in (base, *rows)}
    factor = _factor(keys, list(row_at))
    return factor, [row_at[level] for level in factor.levels]


def crossing(results: Results, rows: list[int]) -> Crossing | None:
    """Return the fullest grid of two factors that these rows form, if they form one."""
    base, rows = results.base_and_others(rows)
    varied = _factor_keys(results, rows)
    settings = {
        row: dict(zip(varied, level_of(results, row, varied), strict=True)) for row in (base, *rows)
    }
    keys = [key for key in varied if len({settings[row][key] for row in rows}) > 1]
    fixed = {key: settings[rows[0]][key] for key in varied if key not in keys}
    if len(keys) > _MOST_KEYS:
        return None

    def cross(across_keys: tuple[str, ...]) -> Crossing:
        down_keys = tuple(key for key in keys if key not in across_keys)

        def point(row: int) -> tuple[Level, ...]:
            return tuple(tuple(settings[row][k] for k in axis) for axis in (down_keys, across_keys))

        row_at = {point(row): row for row in rows}
        down = _factor(down_keys, [first for first, _ in row_at])
        across = _factor(across_keys, [second for _, second in row_at])
        if not fixed:  # base is a point too, if it lies on the grid
            row_at.setdefault(point(base), base)
        grid = [[row_at.get((first, second)) for second in across.levels] for first in down.levels]
        return Crossing(down, across, grid, fixed)

    sizes = range(1, len(keys) // 2 + 1)
    grids = [cross(across_keys) for size in sizes for across_keys in combinations(keys, size)]
    best = max(grids, key=lambda g: (g.share_filled(), -len(g.across.levels)), default=None)
    return best if best and best.share_filled() >= _LEAST_FILLED else None


def _factor_keys(results: Results, rows: list[int]) -> list[str]:
    """Return the keys that a plain grid varies. A design has its changes for factors."""
    if not rows or (first := results.variants[rows[0]]).design:
        return []
    return [key for key in results.varied_keys(rows) if key not in (*first.matched, *first.tuned)]


def level_of(results: Results, row: int, keys: Sequence[str]) -> Level:
    """Return a row's values, with lists as text so that every one can be hashed."""
    config = results.variants[row].config
    settings = config.flat()
    for name, null in config.model.null_values().items():
        settings[f"model.{name}"] = settings[f"model.{name}"] or null
    values = map(settings.get, keys)
    return tuple(str(value) if isinstance(value, list) else value for value in values)


def _factor(keys: tuple[str, ...], levels: list[Level]) -> Factor:
    """Sort the levels so that numbers rise, null (no limit) is last, and words keep their order."""

    def rank(value: Any) -> float:
        if value is None:
            return float("inf")
        return value if isinstance(value, int | float) else 0

    return Factor(keys, sorted(dict.fromkeys(levels), key=lambda level: list(map(rank, level))))
