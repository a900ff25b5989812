"""The words on a plot, which must stand alone once it is pasted into a paper."""

import math
import textwrap
from typing import TYPE_CHECKING

from ablations.reports import cells
from ablations.reports.cells import Line
from ablations.reports.figures import literal
from ablations.reports.results import Results

if TYPE_CHECKING:
    from matplotlib.figure import Figure

WIDTH = 9.0
MOST_PANELS = 12


def headline(figure: "Figure", what: str, results: Results) -> None:
    letters = int(figure.get_figwidth() * 12)
    figure.suptitle(literal(textwrap.fill(f"{what}, on {results.where}", letters)))


def short(text: str, letters: int = 34) -> str:
    return literal(text if len(text) <= letters else f"{text[: letters - 1]}…")


def variant(line: Line, letters: int = 34) -> str:
    name = "big" if line["sweep"] == "big" and line["paper_bleu"] else line["variant"]
    return short(name.replace("encoder_layer=", ""), letters) + cells.mark(line)


def log_ticks(low: float, high: float) -> tuple[list[float], list[str]]:
    """A few round values and their labels. matplotlib's own log ticks are many, and slow."""
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    steps = (1, 1.5, 2, 3, 5, 7) if high < 8 * low else (1, 2, 5) if high < 200 * low else (1,)
    ticks = [s * 10.0**power for power in powers for s in steps if low <= s * 10.0**power <= high]
    ticks = ticks[:: 1 + len(ticks) // 8]
    return ticks, [f"{tick:,g}" for tick in ticks]


def caveats(lines: list[Line]) -> str:
    """The end of a caption."""
    return f" {cells.MARK} has a note in Table 3." * any(map(cells.mark, lines))


def first_of(shown: int, count: int, things: str) -> str:
    return f" Only the first {shown} of {count} {things} are shown." * (count > shown)


def grid_size(count: int, columns: int, height: float) -> tuple[float, float]:
    """Of a figure with `count` panels."""
    width = max(5.5, WIDTH * min(count, columns) / columns)
    return width, 0.5 + (height + 0.9 * (count == 1)) * -(-count // columns)
