"""What all plots share: one style, files that are the same each time, and their labels.

matplotlib is imported only when a plot is drawn, so that printing a table does not wait for it.
"""

import math
import textwrap
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ablations.reports.formatting import truncate
from ablations.store.files import atomic_write

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# The first six are Okabe and Ito's, which colour-blind readers can tell apart.
COLOURS = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00"),
    *("#56b4e9", "#6a3d9a", "#8c564b", "#999933", "#17406b"),
)
MARKERS = "osD^vPX<>h"
INK, GREY = "#222222", "#8a8a8a"

_DPI = 130
_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titley": 1.0,  # left to itself, matplotlib measures every axis again to place a title
    "grid.color": "#ececec",
    "xtick.labelsize": 8,
    "ytick.labelsize": 8,
    "legend.fontsize": 8,
    "legend.frameon": False,
    "lines.linewidth": 1.4,
    "lines.markersize": 4.5,
    "figure.titlesize": 10,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
}


class Plot(NamedTuple):
    """A plot that is not drawn yet."""

    name: str  # the stem of its files
    caption: str
    size: tuple[float, float]  # width and height in inches
    draw: Callable[["Figure"], None]


def save_plot(plot: Plot, folder: Path) -> list[Path]:
    """Draw the plot, and write `<name>.png` for screens and `<name>.pdf` for papers."""
    import matplotlib.style
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure
    from matplotlib.rcsetup import cycler
    from PIL import Image

    style = _STYLE | {"axes.prop_cycle": cycler(color=COLOURS)}
    png, pdf = folder / f"{plot.name}.png", folder / f"{plot.name}.pdf"
    with matplotlib.style.context(style, after_reset=True), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # users' text, in any script
        figure = Figure(figsize=plot.size, dpi=_DPI, layout="constrained")
        plot.draw(figure)
        pixels, size = FigureCanvasAgg(figure).print_to_buffer()
        figure.set_layout_engine(None)  # laying out is half the work, and it is done
        with atomic_write(pdf, durable=False) as file:
            figure.savefig(file, format="pdf", metadata={"CreationDate": None})
    # A palette makes the file a third of the size, and results get committed.
    image = Image.frombytes("RGBA", size, pixels).convert("RGB")
    with atomic_write(png, durable=False) as file:
        image.quantize(method=Image.Quantize.FASTOCTREE).save(file, "png")
    return [png, pdf]


def panels(figure: "Figure", count: int, columns: int, **shared: Any) -> list["Axes"]:
    """Add `count` axes to the figure, in rows of `columns`."""
    columns = min(columns, count)
    axes = list(figure.subplots(math.ceil(count / columns), columns, squeeze=False, **shared).flat)
    for unused in axes[count:]:
        unused.remove()
    return axes[:count]


def literal(text: str) -> str:
    """Escape a user's text: `$` would start a formula, and a leading `_` hide a legend entry."""
    return ("\u200b" if text.startswith("_") else "") + text.replace("$", r"\$")


def shorten(text: str, letters: int = 34) -> str:
    """Return a user's text as a label of at most this many letters."""
    return literal(truncate(text, letters))


def set_title(figure: "Figure", title: str) -> None:
    figure.suptitle(literal(textwrap.fill(title, int(figure.get_figwidth() * 12))))


def log_ticks(low: float, high: float) -> tuple[list[float], list[str]]:
    """Return a few round values and their labels. matplotlib's own log ticks are many, and slow."""
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    steps = (1, 1.5, 2, 3, 5, 7) if high < 8 * low else (1, 2, 5) if high < 200 * low else (1,)
    ticks = [s * 10.0**power for power in powers for s in steps if low <= s * 10.0**power <= high]
    ticks = ticks[:: 1 + len(ticks) // 8]
    return ticks, [f"{tick:,g}" for tick in ticks]


_ATTENTION_TITLES = {
    "encoder": "Encoder self-attention",
    "decoder": "Decoder self-attention",
    "cross": "Encoder-decoder attention",
}
_HEADS_A_ROW = 8
_INCHES_A_PIECE, _LARGEST_PANEL = 0.115, 3.5


def attention_plots(
    maps: Mapping[str, Sequence[np.ndarray]], source: Sequence[str], target: Sequence[str], run: str
) -> list[Plot]:
    """Return a plot of each kind of attention in one sentence, from (heads, queries, keys) a layer.

    The decoder's row t is the step that predicts piece t, and has read the pieces before it.
    """
    read = ["<s>", *target[:-1]]
    pieces = {"encoder": (source, source), "decoder": (target, read), "cross": (target, source)}
    return [
        _attention_plot(kind, maps[kind], *pieces[kind], run) for kind in pieces if maps.get(kind)
    ]


def _attention_plot(
    kind: str, layers: Sequence[np.ndarray], queries: Sequence[str], keys: Sequence[str], run: str
) -> Plot:
    title, heads = _ATTENTION_TITLES[kind], len(layers[0])
    columns = min(heads, _HEADS_A_ROW)
    rows_a_layer = math.ceil(heads / columns)
    rows = len(layers) * rows_a_layer
    piece = min(_INCHES_A_PIECE, _LARGEST_PANEL / max(len(queries), len(keys)))
    width, height = max(piece * len(keys), 1.0), max(piece * len(queries), 1.0)

    def draw(figure: "Figure") -> None:
        grid = figure.subplots(rows, columns, squeeze=False)
        for axes in grid.flat:
            axes.set(xticks=[], yticks=[], frame_on=False)
        for layer, weights in enumerate(layers):
            for head, axes in enumerate(grid[layer * rows_a_layer :].flat[:heads]):
                image = axes.imshow(weights[head], cmap="Blues", vmin=0, vmax=1, aspect="auto")
                axes.set_frame_on(True)
                axes.spines[:].set(visible=True, color=GREY, linewidth=0.5)
                axes.grid(visible=False)
                axes.tick_params(length=0)
                axes.set_title(f"layer {layer + 1}, head {head + 1}", size=7.5, pad=3)
        size = min(7, 62 * piece)
        for axes in grid[:, 0]:
            axes.set_yticks(range(len(queries)), [*map(literal, queries)], size=size)
        for axes in grid[-1]:
            axes.set_xticks(range(len(keys)), [*map(literal, keys)], size=size, rotation=90)
        figure.colorbar(image, ax=grid, shrink=min(1, 2 / rows), aspect=30, pad=0.01)
        figure.suptitle(f"{title}\n{shorten(run, 70)}")

    caption = f"{title} by head. A row's weights over the columns sum to 1."
    size = max(columns * (width + 0.1) + 1.6, 4.5), rows * (height + 0.3) + 1.4
    return Plot(kind, caption, size, draw)
