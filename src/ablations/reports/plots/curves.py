"""Learning curves, a panel a sweep."""

from typing import TYPE_CHECKING

from ablations.reports.figures import COLOURS, INK, Plot, panels
from ablations.reports.plots import labels
from ablations.reports.results import Results

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_COLUMNS = 3


def plot(results: Results) -> Plot | None:
    if results.split != "dev":
        return None
    drawable = {row for row, scored in enumerate(results.scored) if scored.curves()[0]}
    sweeps = {
        name or "other": shown
        for name, rows in results.sweeps().items()
        if (shown := [row for row in rows if row in drawable])
    } or ({"base": []} if 0 in drawable else {})
    if not (names := list(sweeps)[: labels.MOST_PANELS]):
        return None

    def draw(figure: "Figure") -> None:
        for axes, name in zip(panels(figure, len(names), _COLUMNS), names, strict=True):
            _draw(axes, results, sweeps[name])
            axes.set_title(labels.short(name))
        figure.supxlabel("step", fontsize=9)
        figure.supylabel("dev perplexity", fontsize=9)
        figure.suptitle(labels.short(f"Learning curves, on the dev set of {results.data}", 90))

    caption = "Dev perplexity in training: the mean over seeds, in a band from lowest to highest."
    caption += labels.first_of(len(names), len(sweeps), "sweeps")
    caption += labels.first_of(len(COLOURS), max(map(len, sweeps.values())), "variants of a sweep")
    caption += labels.caveats(results.lines)
    return Plot("curves", caption, labels.grid_size(len(names), _COLUMNS, 2.2), draw)


def _draw(axes: "Axes", results: Results, rows: list[int]) -> None:
    lines = results.lines
    for row, colour in zip([0, *rows], [INK, *COLOURS], strict=False):
        steps, seeds = results.scored[row].curves()
        if not steps:
            continue
        name = labels.variant(lines[row], 24)
        style = ("--" if row == 0 else "-") + "." * (len(steps) < 4)
        axes.plot(steps, seeds.mean(axis=0), style, color=colour, label=name, linewidth=1.1)
        axes.fill_between(steps, seeds.min(axis=0), seeds.max(axis=0), fc=colour, alpha=0.2)
    low, high = axes.dataLim.intervaly
    if high > 3 * low:
        axes.set_yscale("log")
        axes.set_yticks(*labels.log_ticks(low, high))
        axes.minorticks_off()
    else:
        axes.locator_params(axis="y", nbins=4)
    axes.locator_params(axis="x", nbins=4)
    axes.legend(fontsize=7, loc="upper right", labelspacing=0.2, handlelength=1.4)
