"""What all plots share: one style, and files that are the same each time. pyplot is never used."""

import io
import math
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ablations.files import replacing

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

COLOURS = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00"),
    *("#56b4e9", "#6a3d9a", "#8c564b", "#999933", "#17406b"),
)
"""Starts with Okabe and Ito's, which colour-blind readers can tell apart."""
MARKERS = "osD^vPX<>h"
INK, GREY = "#222222", "#8a8a8a"

_DPI = 150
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
    name: str
    """The stem of its files."""
    caption: str
    size: tuple[float, float]
    """Width and height in inches."""
    draw: Callable[["Figure"], None]


def save_plot(plot: Plot, folder: Path, formats: tuple[str, ...] = ("png", "pdf")) -> list[Path]:
    """Draws it, and writes `<name>.png` for screens and `<name>.pdf` for papers."""
    # Not at the top: the table after a round of seeds must not wait for matplotlib.
    import matplotlib.style
    from matplotlib.figure import Figure
    from matplotlib.rcsetup import cycler

    style = _STYLE | {"axes.prop_cycle": cycler(color=COLOURS)}
    paths = [folder / f"{plot.name}.{suffix}" for suffix in formats]
    with matplotlib.style.context(style, after_reset=True), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # users' text, in any script
        figure = Figure(figsize=plot.size, dpi=_DPI, layout="constrained")
        plot.draw(figure)
        for path in paths:
            with replacing(path, durable=False) as file:
                file.write(_png(figure) if path.suffix == ".png" else _pdf(figure))
            figure.set_layout_engine("none")  # laying out is half the work, and it is done
    return paths


def literal(text: str) -> str:
    """Users' text as a label: `$` would start a formula, and a leading `_` hide a legend entry."""
    return ("\u200b" if text.startswith("_") else "") + text.replace("$", r"\$")


def panels(figure: "Figure", count: int, columns: int, **shared: Any) -> list["Axes"]:
    """`count` axes, in rows of `columns`."""
    columns = min(columns, count)
    axes = list(figure.subplots(math.ceil(count / columns), columns, squeeze=False, **shared).flat)
    for unused in axes[count:]:
        unused.remove()
    return axes[:count]


def _png(figure: "Figure") -> bytes:
    """With a palette, which makes it a third of the size: results get committed."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from PIL import Image

    pixels, size = FigureCanvasAgg(figure).print_to_buffer()
    image = Image.frombytes("RGBA", size, pixels).convert("RGB")
    buffer = io.BytesIO()
    image.quantize(256, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE).save(buffer, "png")
    return buffer.getvalue()


def _pdf(figure: "Figure") -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="pdf", metadata={"CreationDate": None})
    return buffer.getvalue()
