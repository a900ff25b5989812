"""A study's five plots. Their words must stand alone once a plot is pasted into a paper."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from ablations.metrics import Metric
from ablations.reports import formatting
from ablations.reports.factors import Factor, crossing, single_factor
from ablations.reports.figures import (
    COLOURS,
    GREY,
    INK,
    MARKERS,
    Plot,
    log_ticks,
    panels,
    set_title,
    shorten,
)
from ablations.reports.formatting import MARK, Row
from ablations.reports.results import Results
from ablations.reports.variants import Variant, mixed_provenance

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

NAMES = ("differences", "factors", "curves", "cost", "lengths")
_WIDTH = 9.0
_MOST_ROWS, _MOST_PANELS, _MOST_TICKS, _MOST_GROUPS, _MOST_NUMBERED = 60, 12, 12, 16, 12
_LENGTH_BINS = 5
_PAPERS = "the paper's"
VERDICT_STYLES = {
    "better": (COLOURS[2], "^"),
    "worse": (COLOURS[1], "v"),
    "same": (COLOURS[0], "s"),
    "unclear": (GREY, "o"),
}

Curves = Mapping[str, Sequence[int | None]]  # for each named curve, the row at each level


def plots(results: Results) -> list[Plot]:
    """Return the plots that the study has something to show in. This is quick: it draws nothing."""
    return [
        plot for make in (differences, factors, curves, cost, lengths) if (plot := make(results))
    ]


def differences(results: Results) -> Plot | None:
    """Plot each row's difference from base with its interval, beside the paper's."""
    rows = results.rows()
    compared = [index for index in results.main_rows if rows[index]["verdict"]]
    if not (indices := compared[:_MOST_ROWS]):
        return None
    shown = [rows[index] for index in indices]

    def draw(figure: "Figure") -> None:
        legend: dict[str, Any] = {}
        grid = panels(figure, len(results.metrics), len(results.metrics))
        for axes, metric in zip(grid, results.metrics, strict=True):
            of_metric = results.rows(metric)
            _draw_differences(axes, metric, of_metric[0], [of_metric[index] for index in indices])
            handles, names = axes.get_legend_handles_labels()
            legend |= zip(names, handles, strict=True)
        grid[0].set_yticks(range(len(shown)), [_label(row, 48) for row in shown])
        grid[0].tick_params(axis="y", length=0)
        grid[0].grid(axis="y", visible=False)
        names = [name for name in (*VERDICT_STYLES, _PAPERS) if name in legend]
        figure.legend([legend[name] for name in names], names, loc="outside lower center", ncols=5)
        set_title(figure, f"{results.differences_title}, on {results.set_description}")

    caption = (
        f"{results.differences_title} with 95% intervals, coloured by verdict. The shaded band is "
        "the margin for same."
    )
    if any(row["paper"] for row in shown):
        caption += " Diamonds are the paper's differences, from one run a row on WMT14."
    caption += _truncation(len(shown), len(compared), "rows") + _marks(shown)
    return Plot("differences", caption, (_WIDTH, 1.5 + 0.2 * len(shown)), draw)


def _draw_differences(axes: "Axes", metric: Metric, base: Row, rows: list[Row]) -> None:
    """Draw one metric's panel. A metric with a relative margin is drawn in percent of base."""
    is_relative = metric.margin_is_relative
    scale = 100 / base["score"] if is_relative else 1
    for verdict, (colour, marker) in VERDICT_STYLES.items():
        ours = {
            y: r for y, r in enumerate(rows) if r["verdict"] == verdict and r["delta"] is not None
        }
        for y, row in ours.items():
            if row["delta_low"] is not None:
                interval = [scale * row["delta_low"], scale * row["delta_high"]]
                axes.plot(interval, [y, y], color=colour)
                if verdict == "unclear" and interval[0] * interval[1] > 0:
                    why = row["remark"].rpartition("; ")[2]
                    axes.annotate(why, (sum(interval) / 2, y - 0.2), ha="center", size=5.5)
        if ours:
            deltas = [scale * row["delta"] for row in ours.values()]
            axes.plot(deltas, list(ours), marker, color=colour, label=verdict)
    if papers := {y: row["paper"] - base["paper"] for y, row in enumerate(rows) if row["paper"]}:
        scale = 100 / base["paper"] if is_relative else 1
        style: dict[str, Any] = {"color": INK, "fillstyle": "none", "markeredgewidth": 0.8}
        axes.plot([scale * x for x in papers.values()], list(papers), "D", label=_PAPERS, **style)
    if metric.margin is not None:
        margin = 100 * metric.margin if is_relative else metric.margin
        axes.axvspan(-margin, margin, color=COLOURS[0], alpha=0.08, linewidth=0)
    axes.axvline(0, color=GREY, linewidth=0.8)
    for y, (above, below) in enumerate(pairwise(rows)):
        if above["group"] != below["group"]:
            axes.axhline(y + 0.5, color="#d5d5d5", linewidth=0.6)
    what = f"Δ {metric.long_name}, % of base's" if is_relative else f"Δ{metric.label}"
    direction = "higher" if metric.higher_is_better else "lower"
    axes.set(xlabel=f"{what} ({direction} is better)", ylim=(len(rows) - 0.5, -0.5), yticks=[])


def factor_panels(results: Results) -> list[tuple[Factor, Curves]]:
    """Return the factor of each sweep that varies one or two, with the rows at its levels."""
    found: list[tuple[Factor, Curves]] = []
    for sweep, rows in results.sweeps().items():
        is_scored = any(results.variants[row].runs for row in rows)
        if not (sweep and is_scored and {*rows}.isdisjoint(results.redecoded)):
            continue
        if single := single_factor(results, rows):
            found.append((single[0], {"": single[1]}))
        elif grid := crossing(results, rows):
            names = [f"{grid.across.name}={label}" for label in grid.across.labels()]
            found.append((grid.down, dict(zip(names, zip(*grid.rows, strict=True), strict=True))))
    return found


def factors(results: Results) -> Plot | None:
    """Plot the score against each factor that a sweep varies."""
    found = factor_panels(results)
    if not (shown := found[:_MOST_PANELS]):
        return None

    def draw(figure: "Figure") -> None:
        for axes, (factor, lines) in zip(panels(figure, len(shown), 4), shown, strict=True):
            _draw_factor(axes, results, factor, lines)
        figure.supylabel(results.metric.label, fontsize=9)
        set_title(figure, f"{results.metric.label} by factor, on {results.set_description}")

    caption = (
        "Each factor's curve: the mean over seeds, with a small dot for each seed. The ring and "
        "the dashed line are base. Values are spaced evenly, and each panel has its own scale."
    )
    caption += _truncation(len(shown), len(found), "sweeps") + _marks(results.rows())
    return Plot("factors", caption, _grid_size(len(shown), 4, height=2.1), draw)


def _draw_factor(axes: "Axes", results: Results, factor: Factor, lines: Curves) -> None:
    rows, ticks = results.rows(), [shorten(label, 14) for label in factor.labels()]
    for (name, indices), colour in zip(lines.items(), COLOURS, strict=False):
        means = np.full(len(indices), np.nan)
        for x, index in enumerate(indices):
            if index is not None and rows[index]["note"] and not ticks[x].endswith(MARK):
                ticks[x] += MARK
            if index is not None and results.variants[index].runs:
                seeds = results.variants[index].scores[results.metric.name]
                means[x] = seeds.mean()
                axes.plot([x] * len(seeds), seeds, ".", color=colour, alpha=0.45, markersize=4)
        axes.plot(means, "o-" if factor.is_ordered else "o", color=colour, label=shorten(name, 22))
        if 0 in indices:
            x = indices.index(0)
            axes.plot(x, means[x], "o", color=INK, fillstyle="none", markersize=9)
    if rows[0]["score"] is not None:
        axes.axhline(rows[0]["score"], color=GREY, linestyle="--", linewidth=0.8)
    every = math.ceil(len(ticks) / _MOST_TICKS)
    slanted: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    is_crowded = max(map(len, ticks)) * len(ticks) > 26
    axes.set_xticks(range(0, len(ticks), every), ticks[::every], **(slanted if is_crowded else {}))
    axes.set(xlim=(-0.4, len(ticks) - 0.6), title=shorten(factor.name, 26))
    axes.locator_params(axis="y", nbins=4)
    if len(lines) > 1:
        axes.legend(fontsize=7)


def curve_panels(results: Results) -> dict[str, list[int]]:
    """Return each sweep's rows that have a learning curve of their own, and not base's."""
    if results.split != "dev":
        return {}
    base, variants = results.variants[0].config, results.variants

    def is_drawn(row: int) -> bool:
        is_base = variants[row].config.model_copy(update={"decode": base.decode}) == base
        return not is_base and row not in results.redecoded and bool(variants[row].curves()[0])

    return {
        name or "other": shown
        for name, rows in results.sweeps().items()
        if (shown := list(filter(is_drawn, rows)))
    } or ({"base": []} if variants[0].curves()[0] else {})


def curves(results: Results) -> Plot | None:
    """Plot the learning curves, in a panel for each sweep."""
    sweeps = curve_panels(results)
    if not (names := list(sweeps)[:_MOST_PANELS]):
        return None

    def draw(figure: "Figure") -> None:
        for axes, name in zip(panels(figure, len(names), 3), names, strict=True):
            _draw_curves(axes, results, sweeps[name])
            axes.set_title(shorten(name))
        figure.supxlabel("step", fontsize=9)
        figure.supylabel("dev perplexity", fontsize=9)
        set_title(figure, f"Learning curves, on {results.set_description}")

    caption = "Dev perplexity in training: the mean over seeds, in a band from lowest to highest."
    caption += _truncation(len(names), len(sweeps), "sweeps")
    caption += _truncation(len(COLOURS), max(map(len, sweeps.values())), "variants of a sweep")
    caption += _marks(results.rows())
    return Plot("curves", caption, _grid_size(len(names), 3, height=2.2), draw)


def _draw_curves(axes: "Axes", results: Results, indices: list[int]) -> None:
    rows = results.rows()
    for index, colour in zip([0, *indices], [INK, *COLOURS], strict=False):
        steps, seeds = results.variants[index].curves()
        if not steps:
            continue
        style = ("--" if index == 0 else "-") + ("." if len(steps) < 4 else "")
        label = _label(rows[index], 24)
        axes.plot(steps, seeds.mean(axis=0), style, color=colour, label=label, linewidth=1.1)
        axes.fill_between(steps, seeds.min(axis=0), seeds.max(axis=0), fc=colour, alpha=0.2)
    low, high = axes.dataLim.intervaly
    if high > 3 * low:
        axes.set_yscale("log")
        axes.set_yticks(*log_ticks(low, high))
        axes.minorticks_off()
    else:
        axes.locator_params(axis="y", nbins=4)
    axes.locator_params(axis="x", nbins=4)
    axes.legend(fontsize=7, loc="upper right", labelspacing=0.2, handlelength=1.4)


def cost_groups(results: Results) -> dict[str, list[Row]]:
    """Return the rows that have a cost, by group. A row's `mixed` says how it ran unlike base."""
    base, rows = results.variants[0], results.rows()
    groups: dict[str, list[Row]] = {}
    for index in results.main_rows:
        row, variant = rows[index], results.variants[index]
        if row["device_seconds"] and (variant.can_be_compared(base) or not base.runs):
            name = formatting.group(row)
            name = name if name in groups or len(groups) < _MOST_GROUPS else "other"
            groups.setdefault(name, []).append(row | {"mixed": mixed_provenance(variant, base)})
    return groups if sum(map(len, groups.values())) > 1 else {}


def cost(results: Results) -> Plot | None:
    """Plot the score against the cost of training."""
    metric, groups = results.metric, cost_groups(results)
    if not (rows := [row for members in groups.values() for row in members]):
        return None
    xlabel = "training time × devices, in seconds"
    if mixed := " or ".join(dict.fromkeys(fact for row in rows for fact in row["mixed"])):
        xlabel += f"\nHollow: mixed {mixed}, so the cost does not compare with base's"

    def draw(figure: "Figure") -> None:
        axes = figure.subplots()
        for index, (name, members) in enumerate(groups.items()):
            _draw_costs(axes, index, name, members)
        columns = len(groups) if len("".join(groups)) < 60 and len(groups) < 11 else 5
        figure.legend(loc="outside lower center", ncols=columns, columnspacing=1)
        if alike := [row for row in rows if not row["mixed"]]:
            _draw_frontier(axes, metric, alike)
        costs = [row["device_seconds"] for row in rows]
        if max(costs) > 4 * min(costs):
            axes.set_xscale("log")
            axes.set_xticks(*log_ticks(*axes.get_xlim()))
            axes.minorticks_off()
        else:  # from zero, so that the clock's noise does not look like a difference
            axes.set_xlim(0, 1.1 * max(costs))
        axes.set(xlabel=xlabel, ylabel=metric.label)
        set_title(figure, f"{metric.label} against training cost, on {results.set_description}")

    caption = (
        f"{metric.label} (mean ± standard deviation over seeds) against a run's training time × "
        "its devices. The numbered variants have the best mean at their cost or below; this is no "
        "test. Time depends on the hardware and on what else ran."
    )
    return Plot("cost", caption + _marks(rows), (_WIDTH, 4.4), draw)


def _draw_costs(axes: "Axes", index: int, group: str, rows: list[Row]) -> None:
    colour, marker = COLOURS[index % len(COLOURS) - 1], MARKERS[index % len(MARKERS) - 1]
    style: dict[str, Any] = {"color": colour, "marker": marker, "linestyle": "none"}
    if group == "base":
        style |= {"color": INK, "marker": "*", "markersize": 11, "zorder": 3}
    costs, scores = [row["device_seconds"] for row in rows], [row["score"] for row in rows]
    deviations = [row["score_sd"] or 0 for row in rows]
    axes.errorbar(costs, scores, deviations, elinewidth=0.7, label=shorten(group, 24), **style)
    hollow: dict[str, Any] = style | {"markerfacecolor": "white", "zorder": 4}
    for row in rows:
        if row["mixed"]:
            axes.plot(row["device_seconds"], row["score"], **hollow)


def _draw_frontier(axes: "Axes", metric: Metric, rows: list[Row]) -> None:
    """Join and number the rows that score best at their cost or below."""
    sign = 1 if metric.higher_is_better else -1
    best: list[Row] = []
    for row in sorted(rows, key=lambda row: (row["device_seconds"], -sign * row["score"])):
        if not best or sign * row["score"] > sign * best[-1]["score"]:
            best.append(row)
    costs, scores = [row["device_seconds"] for row in best], [row["score"] for row in best]
    axes.step(costs, scores, where="post", color=GREY, linewidth=0.7, zorder=1)
    key = []
    for number, row in enumerate(best[-_MOST_NUMBERED:], 1):
        point = row["device_seconds"], row["score"]
        axes.annotate(str(number), point, (-5, 3), textcoords="offset points", ha="right", size=8)
        key.append(f"{number}  {_label(row)}")
    axes.text(1.02, 1, "\n".join(key), transform=axes.transAxes, va="top", size=8, linespacing=1.5)


def window_rows(results: Results) -> list[int]:
    """Return the rows that differ from base only in their window, if lengths were recorded."""
    base, variants = results.variants[0], results.variants
    return [
        row
        for row in results.main_rows[1:]
        if variants[row].can_be_compared(base) and "source_words" in base.sentences
        if all(key.startswith("model.window") for key in variants[row].changes)
    ]


def lengths(results: Results) -> Plot | None:
    """Plot the score by source length for each window, which should hurt long sentences most."""
    base, rows, metric = results.variants[0], results.rows(), results.metric
    if not (windows := window_rows(results)):
        return None
    bins = length_bins(base.sentences["source_words"][0])

    def draw(figure: "Figure") -> None:
        left, right = figure.subplots(1, 2, sharex=True)
        level = scores_by_length(base, metric, bins).mean(axis=0)
        for index, colour in zip([0, *windows], [INK, *COLOURS], strict=False):
            seeds = scores_by_length(results.variants[index], metric, bins)
            name = _label(rows[index])
            for axes, scores in ((left, seeds), (right, seeds - level)):
                axes.plot(scores.mean(axis=0), "o-" if index else "o--", color=colour, label=name)
                low, high = scores.min(axis=0), scores.max(axis=0)
                axes.fill_between(range(len(bins)), low, high, fc=colour, alpha=0.15)
        left.set_xticks(range(len(bins)), [f"{name}\n({m.sum():,})" for name, m in bins.items()])
        left.set(xlabel="source words (sentences)", ylabel=metric.label)
        right.set(xlabel="source words (sentences)", ylabel=f"Δ{metric.label} from base")
        figure.legend(*left.get_legend_handles_labels(), loc="outside lower center", ncols=6)
        title = f"{metric.label} by source length and window, on {results.set_description}"
        set_title(figure, title)

    caption = (
        f"Corpus {metric.long_name} of the sentences in each range of lengths, for each window: "
        "the mean over seeds, in a band from lowest to highest. The bands leave out the choice of "
        "sentences."
    )
    caption += _truncation(len(COLOURS), len(windows), "windows")
    caption += _marks([rows[index] for index in (0, *windows)])
    return Plot("lengths", caption, (_WIDTH, 3.7), draw)


def length_bins(words: np.ndarray) -> dict[str, np.ndarray]:
    """Return masks of about equal size, by their range of lengths. Equal lengths share a bin."""
    quantiles = np.linspace(0, 1, _LENGTH_BINS + 1)[1:]
    tops = np.unique(np.quantile(words, quantiles, method="lower"))
    masks = [(words > low) & (words <= high) for low, high in pairwise([-1, *tops])]
    ranges = [dict.fromkeys([words[mask].min(), words[mask].max()]) for mask in masks]
    return {"–".join(map(str, ends)): mask for ends, mask in zip(ranges, masks, strict=True)}


def scores_by_length(
    variant: Variant, metric: Metric, bins: Mapping[str, np.ndarray]
) -> np.ndarray:
    """Return each run's score in each bin: (seeds, bins)."""
    return np.column_stack([metric.score_subset(variant.sentences, mask) for mask in bins.values()])


def _label(row: Row, letters: int = 34) -> str:
    return shorten(formatting.name(row).replace("encoder_layer=", ""), letters) + formatting.mark(
        row
    )


def _marks(rows: Sequence[Row]) -> str:
    return f" {MARK} has a note in Table 3." if any(row["note"] for row in rows) else ""


def _truncation(shown: int, count: int, things: str) -> str:
    return f" Only the first {shown} of {count} {things} are shown." if count > shown else ""


def _grid_size(count: int, columns: int, height: float) -> tuple[float, float]:
    """Return the size of a figure with `count` panels, each of this height."""
    width = max(5.5, _WIDTH * min(count, columns) / columns)
    return width, 0.5 + (height + 0.9 if count == 1 else height) * math.ceil(count / columns)
