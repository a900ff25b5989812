"""The orders that the measurements are set against.

The four rows marked so are the paper's Table 1. The others follow from the layers' definitions.
"""

from typing import NamedTuple


class Stated(NamedTuple):
    in_paper: bool
    operations: str
    n: float
    d: float
    """With `n`, the exponents in `operations`. That of r or k is always 1."""
    width: str | None
    sequential: str
    path: str
    memory_n: float = 1


STATED = {
    "attention": Stated(True, "n²·d", 2, 1, None, "1", "1"),
    "lstm": Stated(True, "n·d²", 1, 2, None, "n", "n"),
    "conv_dilated": Stated(True, "k·n·d²", 1, 2, "k", "1", "log n"),
    "restricted": Stated(True, "r·n·d", 1, 1, "r", "1", "n/r"),
    "gru": Stated(False, "n·d²", 1, 2, None, "n", "n"),
    "conv": Stated(False, "k·n·d²", 1, 2, "k", "1", "n/k"),
    "linformer": Stated(False, "k·n·d", 1, 1, "k", "1", "1"),
    "reformer": Stated(False, "r·n·d", 1, 1, "r", "1", "log n"),
    "longformer": Stated(False, "r·n·d", 1, 1, "r", "1", "1"),
    "sparse": Stated(False, "n·√n·d", 1.5, 1, None, "1", "1", memory_n=1.5),
}

TOLERANCE = 0.15
"""How far an exponent may lie from the stated one, and still agree with it."""


def label(layer: str) -> str:
    return "attention, n×n scores" if layer == "scores" else layer
