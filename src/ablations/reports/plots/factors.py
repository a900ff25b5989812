"""BLEU against each factor that a sweep varies."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ablations.reports import cells
from ablations.reports.factors import Factor, cross, single
from ablations.reports.figures import COLOURS, GREY, INK, Plot, panels
from ablations.reports.plots import labels
from ablations.reports.results import Results

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_COLUMNS, _MOST_TICKS = 4, 12


class _Panel(NamedTuple):
    factor: Factor
    curves: dict[str, list[int | None]]
    """For each curve, by its name, the row at each of the factor's levels."""


def plot(results: Results) -> Plot | None:
    found = [
        panel
        for sweep, rows in results.sweeps().items()
        if sweep and any(results.scored[row].runs for row in rows)
        if (panel := _panel(results, rows))
    ]
    if not (shown := found[: labels.MOST_PANELS]):
        return None

    def draw(figure: "Figure") -> None:
        for axes, panel in zip(panels(figure, len(shown), _COLUMNS), shown, strict=True):
            _draw(axes, results, panel)
        figure.supylabel("BLEU", fontsize=9)
        labels.headline(figure, "BLEU by factor", results)

    caption = (
        "Each factor's curve: the mean over seeds, with a small dot for each seed. The ring and "
        "the dashed line are base. Values are spaced evenly, and each panel has its own scale."
    )
    caption += labels.first_of(len(shown), len(found), "sweeps") + labels.caveats(results.lines)
    return Plot("factors", caption, labels.grid_size(len(shown), _COLUMNS, 2.1), draw)


def _panel(results: Results, rows: list[int]) -> _Panel | None:
    if one := single(results, rows):
        return _Panel(one[0], {"": [*one[1]]})
    if two := cross(results, rows):
        names = [f"{two.across.name}={label}" for label in two.across.labels()]
        columns = map(list, zip(*two.rows, strict=True))
        return _Panel(two.down, dict(zip(names, columns, strict=True)))
    return None


def _draw(axes: "Axes", results: Results, panel: _Panel) -> None:
    lines, ticks = results.lines, [labels.short(text, 14) for text in panel.factor.labels()]
    ordered = not any(isinstance(value, str) for level in panel.factor.levels for value in level)
    for (name, rows), colour in zip(panel.curves.items(), COLOURS, strict=False):
        means = np.full(len(rows), np.nan)
        for x, row in enumerate(rows):
            if row is not None and lines[row]["note"] and not ticks[x].endswith(cells.MARK):
                ticks[x] += cells.MARK
            if row is not None and len(seeds := results.scored[row].scores("bleu")):
                means[x] = seeds.mean()
                axes.plot([x] * len(seeds), seeds, ".", color=colour, alpha=0.45, markersize=4)
        axes.plot(means, "o-" if ordered else "o", color=colour, label=labels.short(name, 22))
        if 0 in rows:
            x = rows.index(0)
            axes.plot(x, means[x], "o", color=INK, fillstyle="none", markersize=9)
    if lines[0]["bleu"] is not None:
        axes.axhline(lines[0]["bleu"], color=GREY, linestyle="--", linewidth=0.8)
    every = -(-len(ticks) // _MOST_TICKS)
    slanted: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    crowded = max(map(len, ticks)) * len(ticks) > 26
    axes.set_xticks(range(0, len(ticks), every), ticks[::every], **(slanted if crowded else {}))
    axes.set(xlim=(-0.4, len(ticks) - 0.6), title=labels.short(panel.factor.name, 26))
    axes.locator_params(axis="y", nbins=4)
    if len(panel.curves) > 1:
        axes.legend(fontsize=7)
