"""BLEU against the cost of training."""

from typing import TYPE_CHECKING, Any

from ablations.reports import cells
from ablations.reports.cells import Line
from ablations.reports.figures import COLOURS, GREY, INK, MARKERS, Plot
from ablations.reports.plots import labels
from ablations.reports.results import Results
from ablations.reports.scored import mixed_facts

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_GROUPS, _MOST_NUMBERED = 16, 12


def plot(results: Results) -> Plot | None:
    base = results.scored[0]
    lines: list[Line] = [
        line | {"mixed": mixed_facts(scored, base)}
        for line, scored in zip(results.lines, results.scored, strict=True)
        if line["device_seconds"] and scored.same_sentences(base)
    ]
    if len(lines) < 2:
        return None
    xlabel = "training time × devices, in seconds"
    if mixed := " or ".join(dict.fromkeys(fact for line in lines for fact in line["mixed"])):
        xlabel += f"\nHollow: mixed {mixed}, so the cost does not compare with base's"
    groups: dict[str, list[Line]] = {}
    for line in lines:
        name = cells.group(line)
        fits = name in groups or len(groups) < _MOST_GROUPS
        groups.setdefault(name if fits else "other", []).append(line)

    def draw(figure: "Figure") -> None:
        axes = figure.subplots()
        for index, (name, members) in enumerate(groups.items()):
            colour, marker = COLOURS[index % len(COLOURS) - 1], MARKERS[index % len(MARKERS) - 1]
            style: dict[str, Any] = {"color": colour, "fmt": marker, "elinewidth": 0.7}
            if name == "base":
                style |= {"color": INK, "fmt": "*", "markersize": 11, "zorder": 3}
            axes.errorbar(
                [line["device_seconds"] for line in members],
                [line["bleu"] for line in members],
                [line["bleu_sd"] or 0 for line in members],
                **style,
                label=labels.short(name, 24),
            )
            _hollow_out(axes, [line for line in members if line["mixed"]], style)
        columns = len(groups) if len("".join(groups)) < 60 and len(groups) < 11 else 5
        figure.legend(loc="outside lower center", ncols=columns, columnspacing=1)
        if alike := [line for line in lines if not line["mixed"]]:
            _frontier(axes, alike)
        costs = [line["device_seconds"] for line in lines]
        if max(costs) > 4 * min(costs):
            axes.set_xscale("log")
            axes.set_xticks(*labels.log_ticks(*axes.get_xlim()))
            axes.minorticks_off()
        else:  # from zero, so that the clock's noise does not look like a difference
            axes.set_xlim(0, 1.1 * max(costs))
        axes.set(xlabel=xlabel, ylabel="BLEU")
        labels.headline(figure, "BLEU against training cost", results)

    caption = (
        "BLEU (mean ± standard deviation over seeds) against a run's training time × its devices. "
        "The numbered variants have the best mean at their cost or below; this is no test. "
        "Time depends on the hardware and on what else ran."
    )
    return Plot("cost", caption + labels.caveats(lines), (labels.WIDTH, 4.4), draw)


def _hollow_out(axes: "Axes", lines: list[Line], style: dict[str, Any]) -> None:
    look = {"color": style["color"], "markersize": style.get("markersize"), "zorder": 4}
    for line in lines:
        axes.plot(line["device_seconds"], line["bleu"], style["fmt"], mfc="white", **look)


def _frontier(axes: "Axes", lines: list[Line]) -> None:
    best: list[Line] = []
    for line in sorted(lines, key=lambda line: (line["device_seconds"], -line["bleu"])):
        if not best or line["bleu"] > best[-1]["bleu"]:
            best.append(line)
    points = [(line["device_seconds"], line["bleu"]) for line in best]
    axes.step(*zip(*points, strict=True), where="post", color=GREY, linewidth=0.7, zorder=1)
    key = []
    for number, line in enumerate(best[-_MOST_NUMBERED:], 1):
        point = line["device_seconds"], line["bleu"]
        axes.annotate(str(number), point, (-5, 3), textcoords="offset points", ha="right", size=8)
        key.append(f"{number}  {labels.variant(line)}")
    axes.text(1.02, 1, "\n".join(key), transform=axes.transAxes, va="top", size=8, linespacing=1.5)
