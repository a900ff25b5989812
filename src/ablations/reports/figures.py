"""What all plots share: one style, and files that are the same each time. pyplot is never used."""

import io
import math
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ablations.store.files import atomic_write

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

_DPI, _PALETTE = 130, 96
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
            with atomic_write(path, durable=False) as file:
                file.write(_png(figure) if path.suffix == ".png" else _pdf(figure))
            figure.set_layout_engine(None)  # laying out is half the work, and it is done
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

    rgba, size = FigureCanvasAgg(figure).print_to_buffer()
    pixels = np.frombuffer(rgba, "<u4") & 0xFFFFFF
    colours, counts = np.unique(pixels, return_counts=True)
    palette, nearest = _palette(colours[:, None] >> np.array([0, 8, 16]) & 255, counts)
    entry = np.zeros(2**24, np.uint8)
    entry[colours] = nearest
    image, buffer = Image.frombytes("P", size, entry[pixels].tobytes()), io.BytesIO()
    image.putpalette(palette)
    image.save(buffer, "png")
    return buffer.getvalue()


def _palette(colours: np.ndarray, counts: np.ndarray) -> tuple[list[int], np.ndarray]:
    """Each next entry is the colour that is worst off, so areas of one colour keep it exactly.

    Pillow's own methods tint a light grid and its bands. Also gives each colour's entry.
    """
    palette, nearest = list[int](), np.zeros(len(colours), np.uint8)
    errors = np.full(len(colours), 3 * 256**2)
    for entry in range(min(_PALETTE, len(colours))):
        chosen = colours[(errors * np.sqrt(counts)).argmax()]
        distances = ((colours - chosen) ** 2).sum(axis=1)
        nearest[distances < errors], errors = entry, np.minimum(errors, distances)
        palette += chosen.tolist()
    return palette, nearest


def _pdf(figure: "Figure") -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="pdf", metadata={"CreationDate": None})
    return buffer.getvalue()
