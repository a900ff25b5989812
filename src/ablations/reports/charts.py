"""The report's charts, which show their values on hover.

Each is a figure in Plotly's JSON schema, written as plain dicts: a report holds hundreds of them,
and Plotly's classes take a tenth of a second to check one. The tests have them checked.
"""

import html
from collections.abc import Iterator, Sequence
from itertools import chain, cycle, pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ablations.reports import formatting, plots
from ablations.reports.figures import COLOURS, GREY, INK, Plot, log_ticks
from ablations.reports.formatting import Row, fill, truncate
from ablations.reports.judging import margin_of
from ablations.reports.results import Results

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Figure = dict[str, Any]

_SYMBOLS = {"^": "triangle-up", "v": "triangle-down", "s": "square", "o": "circle"}
_DASHES = {"--": "dash", ":": "dot"}
_ROW_HEIGHT, _LONGEST_NAME = 18, 32


class Charts(NamedTuple):
    """Panels that stand side by side under one caption."""

    caption: str
    figures: Sequence[Figure]
    are_wide: bool = False


def differences(results: Results) -> Figure | None:
    """Chart each row's difference with its interval, beside the paper's."""
    metric, every = results.metric, results.rows()
    if not (rows := [every[row] for row in results.main_rows if every[row]["delta"] is not None]):
        return None
    traces = []
    for verdict, (colour, marker) in plots.VERDICT_STYLES.items():
        own = {y: row for y, row in enumerate(rows) if row["verdict"] == verdict}
        above, below = (
            [abs(row[end] - row["delta"]) if row[end] is not None else 0 for row in own.values()]
            for end in ("delta_high", "delta_low")
        )
        trace = _dots(verdict, [row["delta"] for row in own.values()], list(own), colour)
        trace["marker"] |= {"symbol": _SYMBOLS[marker], "size": 9}
        trace["error_x"] = {"array": above, "arrayminus": below, "color": colour, "width": 0}
        traces += [trace | {"hovertext": [*map(_describe, own.values())]}] * bool(own)
    # Perplexities over other pieces have another scale, so the paper's differences would mislead.
    papers = {y: row["paper"] - every[0]["paper"] for y, row in enumerate(rows) if row["paper"]}
    if papers and not metric.teacher_forced:
        trace = _dots("the paper's", list(papers.values()), list(papers), INK)
        trace["marker"] |= {"symbol": "diamond-open"}
        traces.append(trace | {"hovertext": [f"The paper's: {x:+.1f}" for x in papers.values()]})

    direction = "higher" if metric.higher_is_better else "lower"
    figure = _figure(traces, "", f"Δ{metric.label} with 95% interval ({direction} is better)", "")
    layout = figure["layout"]
    layout |= {"height": 100 + _ROW_HEIGHT * max(len(rows), 8), "showlegend": True}
    layout["legend"] = {"orientation": "h", "x": 0.5, "xanchor": "center", "yref": "container"}
    layout["legend"] |= {"y": 1, "yanchor": "top"}
    layout["xaxis"] |= {"side": "top", "zeroline": True, "zerolinecolor": GREY}
    layout["yaxis"] |= {"range": [len(rows) - 0.5, -0.5], "showgrid": False}
    layout["yaxis"] |= _ticks([formatting.name(row) for row in rows])
    rule = {
        "type": "line",
        "xref": "paper",
        "x0": 0,
        "x1": 1,
        "line": {"color": "#ddd", "width": 1},
    }
    layout["shapes"] = [
        rule | {"y0": y + 0.5, "y1": y + 0.5}
        for y, (above_, below_) in enumerate(pairwise(rows))
        if above_["group"] != below_["group"]
    ]
    if margin := margin_of(metric, results.variants[0]):
        named = {"name": "margin", "showlegend": True}
        band = named | {
            "type": "rect",
            "yref": "paper",
            "y0": 0,
            "y1": 1,
            "x0": -margin,
            "x1": margin,
        }
        layout["shapes"].append(
            band | {"fillcolor": COLOURS[0], "opacity": 0.08, "line": {"width": 0}}
        )
    return figure


def of_scores(results: Results) -> list[Charts]:
    """Return the charts that follow the metric and the set."""
    label = results.metric.label
    found = [
        Charts(
            f"{label} against each factor: the mean, and a small dot for each seed. The dashed "
            "line is base, and each panel has its own scale.",
            [_factor(results, *panel) for panel in plots.factor_panels(results)],
        ),
        Charts(
            f"{label} (mean ± standard deviation) against a run's training time × its devices. A "
            "hollow row ran with other hardware, precision or threads than base.",
            _cost(results),
        ),
        Charts(
            f"{label} of the sentences in each range of source lengths, for each window.",
            _lengths(results),
        ),
    ]
    return [charts for charts in found if charts.figures]


def curves(results: Results) -> list[Charts]:
    figures, rows = [], results.rows()
    for sweep, indices in plots.curve_panels(results).items():
        traces = []
        for index, colour in zip([0, *indices], _colours(), strict=False):
            steps, seeds = results.variants[index].curves()
            if steps:
                traces.append(
                    _line(formatting.name(rows[index]), steps, seeds.mean(axis=0), colour)
                )
        figures.append(_figure(traces, sweep, "step", "dev perplexity"))
        _make_logarithmic(figures[-1], "y")
        figures[-1]["layout"]["legend"] |= {"x": 1, "xanchor": "right", "bgcolor": "rgba(0,0,0,0)"}
    caption = "Dev perplexity in training: the mean over seeds."
    return [Charts(caption, figures)] if figures else []


def from_log_log(plot: Plot) -> Charts:
    """Return the lines of a plot whose axes are logarithmic, as matplotlib would draw them."""
    import matplotlib.figure
    from matplotlib.colors import to_hex

    def panel(axes: "Axes") -> Figure:
        traces = []
        for line in (line for line in axes.lines if line.get_transform() is axes.transData):
            xs, ys = np.asarray(line.get_xydata()).T
            traces.append(_line(str(line.get_label()), xs, ys, to_hex(line.get_color())))
            traces[-1]["line"]["dash"] = _DASHES.get(str(line.get_linestyle()), "solid")
        figure = _figure(traces, axes.get_title(), axes.get_xlabel(), axes.get_ylabel())
        figure["layout"]["height"] = 330
        _make_logarithmic(figure, "x")
        _make_logarithmic(figure, "y")
        return figure

    plot.draw(drawn := matplotlib.figure.Figure())
    return Charts(plot.caption, [panel(axes) for axes in drawn.axes], are_wide=True)


def _factor(results: Results, factor: plots.Factor, lines: plots.Curves) -> Figure:
    rows, traces = results.rows(), []
    for (name, indices), colour in zip(lines.items(), cycle(COLOURS)):
        scored = {x: row for x, row in enumerate(indices) if row is not None and rows[row]["seeds"]}
        means = _line(name, list(scored), [rows[row]["score"] for row in scored.values()], colour)
        means |= {"hoverinfo": "text", "hovertext": [_describe(rows[r]) for r in scored.values()]}
        runs = [
            (x, score, f"seed {run.config.seed}: {score:.4g}")
            for x, row in scored.items()
            for variant in [results.variants[row]]
            for run, score in zip(variant.runs, variant.scores[results.metric.name], strict=True)
        ]
        seeds = _dots(name, [run[0] for run in runs], [run[1] for run in runs], colour)
        seeds["marker"] |= {"size": 4, "opacity": 0.5}
        traces.append(seeds | {"hovertext": [run[2] for run in runs], "showlegend": False})
        traces.append(means if factor.is_ordered else means | {"mode": "markers"})
    figure = _figure(traces, factor.name, "", results.metric.label)
    figure["layout"]["xaxis"] |= _ticks(factor.labels()) | {
        "range": [-0.5, len(factor.levels) - 0.5]
    }
    figure["layout"]["showlegend"] = len(lines) > 1
    if (base := rows[0]["score"]) is not None:
        level = {"type": "line", "xref": "paper", "x0": 0, "x1": 1, "y0": base, "y1": base}
        figure["layout"]["shapes"] = [level | {"line": {"color": GREY, "dash": "dash", "width": 1}}]
    return figure


def _cost(results: Results) -> list[Figure]:
    groups, traces = plots.cost_groups(results), []
    for (group, rows), colour in zip(groups.items(), _colours(), strict=False):
        costs, scores = ([row[name] for row in rows] for name in ("device_seconds", "score"))
        trace = _dots(group, costs, scores, colour)
        trace["marker"]["symbol"] = ["circle-open" if row["mixed"] else "circle" for row in rows]
        trace["error_y"] = {"array": [row["score_sd"] or 0 for row in rows], "color": colour}
        trace["error_y"] |= {"width": 0, "thickness": 1}
        texts = [f"{_describe(r)}<br>cost {formatting.duration(r['device_seconds'])}" for r in rows]
        traces.append(trace | {"hovertext": texts})
    figure = _figure(traces, "", "training time × devices, in seconds", results.metric.label)
    figure["layout"] |= {"height": 400}
    figure["layout"]["xaxis"] |= {"rangemode": "tozero"}  # or the clock's noise would look large
    return [figure] if groups else []


def _lengths(results: Results) -> list[Figure]:
    if not (windows := plots.window_rows(results)):
        return []
    bins, traces = plots.length_bins(results.variants[0].sentences["source_words"][0]), []
    for index, colour in zip([0, *windows], _colours(), strict=False):
        variant = results.variants[index]
        scores = plots.scores_by_length(variant, results.metric, bins).mean(axis=0)
        traces.append(_line(variant.label, list(bins), scores, colour))
    figure = _figure(traces, "", "source words", results.metric.label)
    figure["layout"]["xaxis"] |= {"type": "category"}
    return [figure]


def _colours() -> Iterator[str]:
    """Base is black. Colours may repeat, since a line says its name on hover."""
    return chain([INK], cycle(COLOURS))


def _describe(row: Row) -> str:
    lines = [
        formatting.name(row),
        f"{formatting.score(row)} over {row['seeds']} seed(s)",
        formatting.difference(row),
        formatting.verdict(row),
        fill("needs: {}", row["to_settle"]),
        row["note"],
    ]
    return "<br>".join(map(literal, filter(None, lines)))


def _dots(name: str, xs: Sequence[float], ys: Sequence[float], colour: str) -> Figure:
    trace = {"type": "scatter", "mode": "markers", "name": literal(name), "hoverinfo": "text"}
    return trace | {"x": _plain(xs), "y": _plain(ys), "marker": {"color": colour, "size": 7}}


def _line(name: str, xs: Any, ys: Any, colour: str) -> Figure:
    style = {"line": {"color": colour, "width": 1.5}, "marker": {"color": colour, "size": 5}}
    return _dots(name, xs, ys, colour) | style | {"mode": "lines+markers", "hoverinfo": "x+y+name"}


def _figure(traces: list[Figure], title: str, x: str, y: str) -> Figure:
    def axis(name: str) -> Figure:
        style = {"automargin": True, "gridcolor": "#ececec", "zeroline": False}
        return style | {"title": {"text": literal(name), "standoff": 6}}

    layout = {
        "title": {"text": literal(title), "font": {"size": 13}},
        "height": 290,
        "margin": {"l": 10, "r": 10, "t": 32, "b": 10},
        "font": {"family": "system-ui, sans-serif", "size": 12},
        "legend": {"font": {"size": 11}},
        "hovermode": "closest",
        "hoverlabel": {"namelength": -1},
    }
    return {"data": traces, "layout": layout | {"xaxis": axis(x), "yaxis": axis(y)}}


def _make_logarithmic(figure: Figure, axis: str) -> None:
    """Label the ticks in full, where Plotly would write 200 as 2."""
    if values := [value for trace in figure["data"] for value in trace[axis] if value]:
        ticks, labels = log_ticks(min(values), max(values))
        figure["layout"][f"{axis}axis"] |= {"type": "log", "tickvals": ticks, "ticktext": labels}


def _ticks(names: Sequence[str]) -> Figure:
    short = [literal(truncate(name, _LONGEST_NAME)) for name in names]
    return {"tickvals": list(range(len(names))), "ticktext": short}


def literal(text: str) -> str:
    """Escape a user's text. Plotly reads tags in it, and knows no entity for a quotation mark."""
    return html.escape(text, quote=False)


def _plain(values: Any) -> list[Any]:
    """Return values that JSON can hold, with no more digits than anyone reads."""
    return [
        (float(f"{value:.6g}") if np.isfinite(value) else None)
        if isinstance(value, float)
        else value
        for value in np.asarray(values).tolist()
    ]
