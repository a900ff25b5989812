"""Exponents, path classes and crossover lengths, fitted to the raw measurements."""

import itertools
import math
import statistics
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ablations.store.measurements import Cost, Count, Measurements, PathLength, Timing


class Stated(NamedTuple):
    """The orders that a layer type's measurements are set against."""

    in_paper: bool  # else they follow from the layer's definition
    operations: str
    n: float  # the exponent of n in `operations`
    d: float  # the exponent of d
    width: str | None  # "r" or "k", whose exponent is always 1
    sequential: str
    path: str
    memory_n: float = 1


STATED = {
    "attention": Stated(True, "n²·d", 2, 1, None, "1", "1"),
    "lstm": Stated(True, "n·d²", 1, 2, None, "n", "n"),
    "conv_dilated": Stated(True, "k·n·d²", 1, 2, "k", "1", "log n"),
    "restricted": Stated(True, "r·n·d", 1, 1, "r", "1", "n/r"),
    "gru": Stated(False, "n·d²", 1, 2, None, "n", "n"),
    "conv": Stated(False, "k·n·d²", 1, 2, "k", "1", "n/k"),
    "linformer": Stated(False, "k·n·d", 1, 1, "k", "1", "1"),
    "reformer": Stated(False, "r·n·d", 1, 1, "r", "1", "log n"),
    "longformer": Stated(False, "r·n·d", 1, 1, "r", "1", "1"),
    "sparse": Stated(False, "n·√n·d", 1.5, 1, None, "1", "1", memory_n=1.5),
}

TOLERANCE = 0.15  # how far an exponent may lie from the stated one, and still agree with it
_TIMED_POINTS = 4  # timed exponents are fitted to the longest lengths; overhead rules short ones

Point = TypeVar("Point", Count, PathLength, Timing)


def label(layer: str) -> str:
    return "attention, n×n scores" if layer == "scores" else layer


def series(points: Iterable[Point], layer: str, name: str) -> list[Point]:
    return [point for point in points if (point.layer, point.series) == (layer, name)]


def layers(found: Measurements) -> list[str]:
    """Return the layer types that were measured, which lack any that were added since."""
    return [layer for layer in STATED if series(found.counts, layer, "n")]


def exponent(points: Iterable[tuple[Any, Any]]) -> float | None:
    """Return the least-squares slope on log-log axes, or None without two points."""
    logs = [(math.log(x), math.log(y)) for x, y in points if x and y]
    if len({x for x, _ in logs}) < 2:
        return None
    xs, ys = zip(*logs, strict=True)
    return round(statistics.linear_regression(xs, ys).slope, 4) + 0.0


def seconds(cost: Cost) -> list[float]:
    """Return the time of the forward and the backward pass together, in each repeat."""
    return [sum(passes) for passes in zip(cost.forward, cost.backward, strict=True)]


def costs_of(found: Measurements, layer: str) -> list[tuple[int, Cost]]:
    """Return the layer's cost at each length that fitted in memory."""
    return [(each.n, each.cost) for each in series(found.timings, layer, "n") if each.cost]


def timed_exponents(found: Measurements, layer: str) -> dict[str, float | None]:
    costs = costs_of(found, layer)
    times = [(n, statistics.median(seconds(cost))) for n, cost in costs]
    peaks = [(n, cost.peak_bytes) for n, cost in costs if cost.peak_bytes]
    return {
        "time_exp_n": exponent(times[-_TIMED_POINTS:]),
        "memory_exp_n": exponent(peaks[-_TIMED_POINTS:]),
    }


def path_class(
    by_n: Sequence[tuple[int, float]], wider: float | None = None, width: str | None = None
) -> str:
    """Classify the growth of (n, path length). `wider` is the last path at twice the `width`."""
    hops, slope = [each for _, each in by_n], exponent(by_n) or 0.0
    # A mean of trials wavers, but a whole layer more is growth: Reformer's gains about one.
    if max(hops) - min(hops) <= 0.5:
        return "1"
    if slope < 0.4:
        return "log n"
    if slope < 1 - TOLERANCE:
        return "√n"
    return f"n/{width}" if wider and wider < 0.6 * hops[-1] else "n"


def row(found: Measurements, layer: str) -> dict[str, Any]:
    """Return one layer's row of `table1.csv`."""
    stated = STATED[layer]
    by_n, by_d, by_width = (series(found.counts, layer, name) for name in ("n", "d", "width"))
    paths = [(path.n, statistics.fmean(path.hops)) for path in series(found.paths, layer, "n")]
    wider = [statistics.fmean(path.hops) for path in series(found.paths, layer, "width")]
    in_width = exponent((c.width, c.mixing) for c in by_width)
    fitted: dict[str, Any] = {
        "layer": layer,
        "stated_by": "paper" if stated.in_paper else "definition",
        "stated_flops": f"O({stated.operations})",
        "stated_sequential": f"O({stated.sequential})",
        "stated_path": f"O({stated.path})",
        "flops_exp_n": exponent((c.n, c.mixing) for c in by_n),
        "flops_exp_d": exponent((c.d, c.mixing) for c in by_d),
        "flops_exp_r": in_width if stated.width == "r" else None,
        "flops_exp_k": in_width if stated.width == "k" else None,
        "whole_exp_n": exponent((c.n, c.whole) for c in by_n),
        "whole_exp_d": exponent((c.d, c.whole) for c in by_d),
        "whole_exp_width": exponent((c.width, c.whole) for c in by_width),
        "sequential_exp_n": exponent((c.n, c.depth) for c in by_n),
        "sequential_depth": by_n[-1].depth,
        "path_exp_n": exponent(paths),
        "path_length": round(paths[-1][1], 2),
        "path_class": path_class(paths, next(iter(wider), None), stated.width),
        **timed_exponents(found, layer),
    }
    scores = timed_exponents(found, "scores" if layer == "attention" else "")
    fitted |= {f"scores_{name}": value for name, value in scores.items()}
    counted = [(fitted["flops_exp_n"], stated.n), (fitted["flops_exp_d"], stated.d)]
    return fitted | {
        "flops_agrees": _agree(*counted, *([(in_width, 1)] if stated.width else [])),
        "whole_agrees": _is_mixing_plus_projections([*by_n, *by_d, *by_width], stated),
        "sequential_agrees": _agree((fitted["sequential_exp_n"], int(stated.sequential == "n"))),
        "path_agrees": fitted["path_class"] == stated.path,
        "time_agrees": _agree((fitted["time_exp_n"], stated.n)),
        "memory_agrees": _agree((fitted["memory_exp_n"], stated.memory_n)),
    }


def _agree(*pairs: tuple[float | None, float]) -> bool | None:
    errors = [abs(ours - stated) for ours, stated in pairs if ours is not None]
    return round(max(errors), 4) <= TOLERANCE if len(errors) == len(pairs) else None


def _is_mixing_plus_projections(counts: Sequence[Count], stated: Stated) -> bool:
    """Return whether some a·(the stated order) + b·n·d², a, b ≥ 0, is within 5% of each count."""
    terms = np.array(
        [
            [(c.width or 1) * c.n**stated.n * c.d**stated.d / c.whole, c.n * c.d**2 / c.whole]
            for c in counts
        ]
    )
    factors = np.linalg.lstsq(terms, np.ones(len(terms)), rcond=1e-9)[0].clip(min=0)
    return bool(np.abs(terms @ factors - 1).max() <= 0.05)


class Crossover(NamedTuple):
    """Attention's cost over recurrence's, against n, and where that passes 1 for good."""

    ratios: list[tuple[int, float]]

    @property
    def n(self) -> float | None:
        """Return the crossing, interpolated linearly, or None if it lies outside the lengths."""
        for (a, low), (b, high) in reversed(list(itertools.pairwise(self.ratios))):
            if high <= 1:
                break
            if low <= 1:
                return round(a + (b - a) * (1 - low) / (high - low), 1)
        return None

    @property
    def above(self) -> int | None:
        """Return the longest length tried, if attention is still the cheaper there."""
        return self.ratios[-1][0] if self.ratios and self.ratios[-1][1] <= 1 else None

    @property
    def below(self) -> int | None:
        """Return the shortest length tried, if attention costs more throughout."""
        costs_more = self.ratios and all(ratio > 1 for _, ratio in self.ratios)
        return self.ratios[0][0] if costs_more else None


def crossovers(found: Measurements) -> dict[int, dict[str, Crossover]]:
    """Return each d's crossover by the mixing's count, by the whole layer's, and by the clock."""
    rivals = "attention", "lstm"
    counted = list(zip(*(series(found.counts, x, "crossover") for x in rivals), strict=True))
    timed = list(zip(*(series(found.timings, x, "crossover") for x in rivals), strict=True))
    return {
        d: {
            "count": Crossover([(a.n, a.mixing / b.mixing) for a, b in counted if a.d == d]),
            "whole": Crossover([(a.n, a.whole / b.whole) for a, b in counted if a.d == d]),
            "clock": Crossover(
                [
                    (a.n, statistics.median(seconds(a.cost)) / statistics.median(seconds(b.cost)))
                    for a, b in timed
                    if a.d == d and a.cost and b.cost
                ]
            ),
        }
        for d in sorted({a.d for a, _ in counted})
    }
