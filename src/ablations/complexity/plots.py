"""Table 1's measurements on log-log axes, where an exponent is a slope."""

import statistics
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from ablations.complexity import fit
from ablations.complexity.fit import STATED, label
from ablations.reports.figures import COLOURS, GREY, MARKERS, Plot, panels
from ablations.store.measurements import Measurements

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_LENGTH = "sentence length n"


def plots(found: Measurements) -> list[Plot]:
    return [
        Plot(
            "table1-counts",
            "Operations, graph depth and path length, counted from what each layer executes. Solid "
            "lines are the paper's four rows. Layers with equal counts lie on top of each other.",
            (9.5, 6.2),
            partial(_counts, found),
        ),
        Plot(
            "table1-cost",
            f"Time and memory of the mixing on {found.machine.name}: medians of the repeats, "
            "and in a band, where there is one, their range. A line that ends early does "
            "not fit in memory beyond its end.",
            (9.5, 6.2),
            partial(_costs, found),
        ),
        Plot(
            "table1-crossover",
            "Self-attention's cost over a bidirectional LSTM's. The paper puts the crossing at "
            "n = d, up to a constant factor.",
            (7.5, 3.2),
            partial(_crossover, found),
        ),
    ]


def _counts(found: Measurements, figure: "Figure") -> None:
    in_n, in_d, in_width, whole, depth, path = panels(figure, 6, 3)
    for layer in fit.layers(found):
        style = _style(layer)
        by_n, by_d, by_width = (fit.series(found.counts, layer, x) for x in ("n", "d", "width"))
        lengths, paths = [c.n for c in by_n], fit.series(found.paths, layer, "n")
        in_n.plot(lengths, [c.mixing / 1e6 for c in by_n], **style)
        in_d.plot([c.d for c in by_d], [c.mixing / 1e6 for c in by_d], **style)
        in_width.plot([c.width or 0 for c in by_width], [c.mixing / 1e6 for c in by_width], **style)
        whole.plot(lengths, [c.whole / 1e6 for c in by_n], **style)
        depth.plot(lengths, [c.depth for c in by_n], **style)
        path.plot([p.n for p in paths], [statistics.fmean(p.hops) for p in paths], **style)
    n, d = fit.series(found.counts, "attention", "d")[0].n, by_n[0].d
    millions = "million operations"
    _log_log(in_n, f"Mixing, at d = {d}", _LENGTH, millions)
    _log_log(in_d, f"Mixing, at n = {n}", "width d", millions)
    _log_log(in_width, f"Mixing, at n = {lengths[-1]:,} and d = {d}", "r or k", millions)
    _log_log(whole, f"Whole layer, at d = {d}", _LENGTH, millions)
    _log_log(depth, "Sequential operations", _LENGTH, "depth of the graph")
    _log_log(path, "First input to last output", _LENGTH, "layers, or recurrent steps")
    figure.legend(handles=in_n.lines, loc="outside lower center", ncols=5, handlelength=3)


def _costs(found: Measurements, figure: "Figure") -> None:
    forward, backward, held, peak = panels(figure, 4, 2)
    for layer in ("scores", *fit.layers(found)):
        style, costs = _style(layer), fit.costs_of(found, layer)
        lengths = [n for n, _ in costs]
        for axes, name in ((forward, "forward"), (backward, "backward")):
            times = [[1e3 * each for each in getattr(cost, name)] for _, cost in costs]
            axes.plot(lengths, list(map(statistics.median, times)), **style)
            low, high = list(map(min, times)), list(map(max, times))
            axes.fill_between(lengths, low, high, color=style["color"], alpha=0.15, linewidth=0)
        for axes, name in ((held, "forward_bytes"), (peak, "peak_bytes")):
            megabytes = {n: size / 1e6 for n, cost in costs if (size := getattr(cost, name))}
            axes.plot(list(megabytes), list(megabytes.values()), **style)
    _log_log(forward, "Time, forward", _LENGTH, "ms")
    _log_log(backward, "Time, backward", _LENGTH, "ms")
    _log_log(held, "Peak memory, forward", _LENGTH, "MB")
    _log_log(peak, "Peak memory, forward and backward", _LENGTH, "MB")
    figure.legend(handles=forward.lines, loc="outside right center", handlelength=3)


def _crossover(found: Measurements, figure: "Figure") -> None:
    count, clock = panels(figure, 2, 2, sharex=True, sharey=True)
    for index, (d, each) in enumerate(fit.crossovers(found).items()):
        for axes, way in ((count, "count"), (clock, "clock")):
            xs, ys = [n / d for n, _ in each[way].ratios], [y for _, y in each[way].ratios]
            axes.plot(xs, ys, marker=MARKERS[index % len(MARKERS)], mfc="none", label=f"d = {d}")
    for axes, title in ((count, "By count"), (clock, "By clock")):
        _log_log(axes, title, "n / d", "attention / LSTM" if axes is count else "")
        axes.axhline(1, color=GREY, linewidth=1)
        axes.axvline(1, color=GREY, linewidth=1, linestyle=":", label="the paper's n = d")
    count.xaxis.set_major_formatter(lambda x, _: f"1/{1 / x:g}" if 0 < x < 1 else f"{x:g}")
    figure.legend(handles=count.get_legend_handles_labels()[0], loc="outside right center")


def _style(layer: str) -> dict[str, Any]:
    if layer == "scores":
        return _style("attention") | {"label": label(layer), "linestyle": ":", "marker": "x"}
    index = list(STATED).index(layer)
    look = {} if STATED[layer].in_paper else {"linestyle": "--", "linewidth": 1, "mfc": "none"}
    colour, marker = COLOURS[index % len(COLOURS)], MARKERS[index % len(MARKERS)]
    return {"label": layer, "color": colour, "marker": marker} | look


def _log_log(axes: "Axes", title: str, x: str, y: str) -> None:
    """Make the axes logarithmic, with plain numbers and no minor ticks, which are slow to draw."""
    from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

    axes.set(title=title, xlabel=x, ylabel=y)
    if not any(len(line.get_xydata()) for line in axes.lines):  # type: ignore[arg-type]
        return
    axes.set_xscale("log", base=2)
    axes.set_yscale("log")
    low, high = axes.get_ylim()
    steps: Sequence[float] = (1, 2, 5) if high < 300 * low else (1,)
    axes.xaxis.set_major_locator(LogLocator(2, numticks=8))
    axes.yaxis.set_major_locator(LogLocator(10, steps))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
        axis.set_minor_locator(NullLocator())
