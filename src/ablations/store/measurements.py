"""`complexity.json`: the raw measurements behind Table 1, and the hardware that gave them.

A `layer` is a value of `model.encoder_layer`, `restricted`, or `scores`: self-attention that holds
its n×n scores. A `width` is the layer's r or k, if it has one.
"""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from ablations.store.files import Damaged, Stored, read_json, write_json

FILE = "complexity.json"


class Count(BaseModel):
    """One forward pass over one sentence."""

    layer: str
    series: Literal["n", "d", "width", "crossover"]
    """This names what is being varied."""
    n: int
    d: int
    width: int | None
    mixing: int
    """This counts the operations in the mixing alone."""
    whole: int
    """This also counts the projections and the feed-forward block."""
    depth: int
    """This is the depth of the whole layer's graph."""


class PathLength(BaseModel):
    layer: str
    series: Literal["n", "width"]
    n: int
    width: int | None
    hops: list[int]
    """Each trial's hops are layers, or a recurrence's steps."""


class Cost(BaseModel):
    """Seconds in each repeat, and the most bytes held beyond the inputs and weights."""

    forward: list[float]
    backward: list[float]
    forward_bytes: int | None
    peak_bytes: int | None
    """Both are None where memory was not recorded."""


class Timing(BaseModel):
    """The mixing alone, on one sentence."""

    layer: str
    series: Literal["n", "crossover"]
    n: int
    d: int
    cost: Cost | None
    """It is None if the layer does not fit in memory."""


class Machine(BaseModel):
    name: str
    threads: int
    memory_bytes: int
    """A measurement was allowed this much."""
    torch: str


class Measurements(Stored):
    machine: Machine
    finished: str
    heads: int
    counts: list[Count]
    paths: list[PathLength]
    timings: list[Timing]


def save(folder: Path, measurements: Measurements) -> None:
    write_json(folder / FILE, measurements)


def load(folder: Path) -> Measurements | None:
    try:
        return read_json(folder / FILE, Measurements)
    except FileNotFoundError:
        return None
    except Damaged:
        raise Damaged(
            f"{folder / FILE} is damaged; restore it, or run `ablations complexity` again"
        ) from None
