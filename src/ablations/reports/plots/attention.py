"""What each head attends to in one sentence."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ablations.reports.figures import GREY, Plot, literal
from ablations.reports.plots import labels

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_TITLES = {
    "encoder": "Encoder self-attention",
    "decoder": "Decoder self-attention",
    "cross": "Encoder-decoder attention",
}
_HEADS_A_ROW = 8
_INCHES_A_PIECE, _LARGEST_PANEL = 0.115, 3.5


def plots(
    maps: Mapping[str, Sequence[np.ndarray]],
    source: Sequence[str],
    target: Sequence[str],
    run: str,
) -> list[Plot]:
    """One for each kind of attention. `maps` has (heads, queries, keys) for each layer.

    The decoder's row t is the step that predicts piece t, and has read the pieces before it.
    """
    read = ["<s>", *target[:-1]]
    pieces = {"encoder": (source, source), "decoder": (target, read), "cross": (target, source)}
    return [
        _plot(kind, layers, *pieces[kind], run)
        for kind in _TITLES
        if (layers := dict(enumerate(maps.get(kind, ()), 1)))
    ]


def _plot(
    kind: str, layers: dict[int, np.ndarray], queries: Sequence[str], keys: Sequence[str], run: str
) -> Plot:
    heads = len(next(iter(layers.values())))
    columns = min(heads, _HEADS_A_ROW)
    rows_a_layer = -(-heads // columns)
    rows = len(layers) * rows_a_layer
    piece = min(_INCHES_A_PIECE, _LARGEST_PANEL / max(len(queries), len(keys)))
    width, height = max(piece * len(keys), 1.0), max(piece * len(queries), 1.0)

    def draw(figure: "Figure") -> None:
        grid = figure.subplots(rows, columns, squeeze=False)
        for axes in grid.flat:
            axes.set(xticks=[], yticks=[], frame_on=False)
        for index, (layer, weights) in enumerate(layers.items()):
            for head, axes in enumerate(grid[index * rows_a_layer :].flat[:heads]):
                image = axes.imshow(weights[head], cmap="Blues", vmin=0, vmax=1, aspect="auto")
                _frame(axes, f"layer {layer}, head {head + 1}")
        size = min(7, 62 * piece)
        for axes in grid[:, 0]:
            axes.set_yticks(range(len(queries)), [*map(literal, queries)], size=size)
        for axes in grid[-1]:
            axes.set_xticks(range(len(keys)), [*map(literal, keys)], size=size, rotation=90)
        figure.colorbar(image, ax=grid, shrink=min(1, 2 / rows), aspect=30, pad=0.01)
        figure.suptitle(f"{_TITLES[kind]}\n{labels.short(run, 70)}")

    caption = f"{_TITLES[kind]} by head. A row's weights over the columns sum to 1."
    size = max(columns * (width + 0.1) + 1.6, 4.5), rows * (height + 0.3) + 1.4
    return Plot(kind, caption, size, draw)


def _frame(axes: "Axes", title: str) -> None:
    axes.set_frame_on(True)
    axes.spines[:].set(visible=True, color=GREY, linewidth=0.5)
    axes.grid(visible=False)
    axes.tick_params(length=0)
    axes.set_title(title, size=7.5, pad=3)
