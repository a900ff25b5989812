"""Each row's difference from base with its interval, beside the paper's."""

from typing import TYPE_CHECKING, Any

from ablations.reports.cells import Line
from ablations.reports.figures import COLOURS, GREY, INK, Plot
from ablations.reports.judging import PPL_MARGIN
from ablations.reports.plots import labels
from ablations.reports.results import Results

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_ROWS = 60
_PAPERS = "the paper's"
_VERDICTS = {
    "better": (COLOURS[2], "^"),
    "worse": (COLOURS[1], "v"),
    "same": (COLOURS[0], "s"),
    "unclear": (GREY, "o"),
}


def plot(results: Results) -> Plot | None:
    base, *others = results.lines
    compared = [line for line in others if line["verdict"]]
    if not (lines := compared[:_MOST_ROWS]):
        return None

    def draw(figure: "Figure") -> None:
        left, right = figure.subplots(1, 2)
        _bleu(left, base, lines)
        _ppl(right, base, lines)
        for axes, margin in ((left, results.margin), (right, 100 * PPL_MARGIN)):
            axes.axvspan(-margin, margin, color=COLOURS[0], alpha=0.08, linewidth=0)
            axes.axvline(0, color=GREY, linewidth=0.8)
            axes.set(ylim=(len(lines) - 0.5, -0.5), yticks=[])
            for y in range(1, len(lines)):
                if lines[y]["group"] != lines[y - 1]["group"]:
                    axes.axhline(y - 0.5, color="#d5d5d5", linewidth=0.6)
        left.set_yticks(range(len(lines)), [labels.variant(line, 48) for line in lines])
        left.tick_params(axis="y", length=0)
        left.grid(axis="y", visible=False)
        legend: dict[str, Any] = {}
        for axes in (left, right):
            handles, names = axes.get_legend_handles_labels()
            legend |= dict(zip(names, handles, strict=True))
        legend = {name: legend[name] for name in (*_VERDICTS, _PAPERS) if name in legend}
        figure.legend(legend.values(), legend, loc="outside lower center", ncols=5)
        labels.headline(figure, "Differences from base", results)

    caption = (
        "Differences from base with 95% intervals, coloured by verdict. The shaded band is the "
        "margin for same."
    )
    if any(line["paper_bleu"] for line in lines):
        caption += " Diamonds are the paper's differences, from one run a row on WMT14."
    caption += labels.first_of(len(lines), len(compared), "rows") + labels.caveats(lines)
    return Plot("differences", caption, (labels.WIDTH, 1.5 + 0.2 * len(lines)), draw)


def _bleu(axes: "Axes", base: Line, lines: list[Line]) -> None:
    names = ("delta_bleu", "delta_low", "delta_high", "verdict")
    _intervals(axes, [[line[name] for name in names] for line in lines], 1)
    papers = [line["paper_bleu"] and line["paper_bleu"] - base["paper_bleu"] for line in lines]
    _papers(axes, papers)
    axes.set_xlabel("ΔBLEU (higher is better)")


def _ppl(axes: "Axes", base: Line, lines: list[Line]) -> None:
    """As a share of base's, since the paper's perplexities are over other pieces."""
    names = ("delta_ppl", "delta_ppl_low", "delta_ppl_high", "ppl_verdict")
    _intervals(axes, [[line[name] for name in names] for line in lines], 100 / base["ppl"])
    ratios = [line["paper_ppl"] and line["paper_ppl"] / base["paper_ppl"] for line in lines]
    _papers(axes, [ratio and 100 * (ratio - 1) for ratio in ratios])
    axes.set_xlabel("Δ perplexity, % of base's (lower is better)")


def _intervals(axes: "Axes", rows: list[list], scale: float) -> None:
    for verdict, (colour, marker) in _VERDICTS.items():
        ours = {y: row for y, row in enumerate(rows) if row[3] == verdict and row[0] is not None}
        for y, (_, low, high, _) in ours.items():
            if low is not None:
                axes.plot([low * scale, high * scale], [y, y], color=colour)
        if ours:
            deltas = [row[0] * scale for row in ours.values()]
            axes.plot(deltas, list(ours), marker, color=colour, label=verdict)


def _papers(axes: "Axes", deltas: list[float | None]) -> None:
    if known := {y: delta for y, delta in enumerate(deltas) if delta is not None}:
        style: dict[str, Any] = {"color": INK, "fillstyle": "none", "markeredgewidth": 0.8}
        axes.plot([*known.values()], [*known], "D", label=_PAPERS, **style)
