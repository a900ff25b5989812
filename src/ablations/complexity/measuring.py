"""Which layers are measured at which sizes."""

import statistics
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from typing import Any, NamedTuple

import torch

from ablations.complexity import subjects
from ablations.complexity.counting import count
from ablations.complexity.paths import path_length
from ablations.complexity.stopwatch import Stopwatch, free_memory
from ablations.complexity.subjects import LAYERS, WIDTHS, usual_width
from ablations.store.measurements import Cost, Count, Machine, Measurements, PathLength, Timing

_PATH_D = 16
_PATH_TRIALS = {"reformer": 9}
"""Its paths depend on the input and on chance."""


class Sizes(NamedTuple):
    d: int = 256
    """While n varies."""
    counted_n: tuple[int, ...] = (128, 256, 512, 1024)
    """d varies at the second of these, and r or k at the last."""
    counted_d: tuple[int, ...] = (64, 128, 256, 512)
    path_n: tuple[int, ...] = (16, 32, 64, 128, 256, 512)
    crossover_d: tuple[int, ...] = (64, 128, 256, 512)
    shortest: int = 256
    longest: int = 4096
    """Timed lengths double from `shortest` up to this."""
    repeats: int = 3


def measure(
    sizes: Sizes,
    device: torch.device,
    hardware: str,
    memory_bytes: int | None = None,
    say: Callable[[str], object] = lambda _: None,
) -> Measurements:
    """Counts and paths are taken on the CPU, and are the same everywhere. `say` gets progress."""
    room = min(memory_bytes or free_memory(device), free_memory(device))
    counts: list[Count] = []
    paths: list[PathLength] = []
    timings: list[Timing] = []
    with torch.random.fork_rng(devices=[]), Stopwatch(device, room, sizes.repeats) as stopwatch:
        for layer in LAYERS:
            say(f"Counting {layer}")
            counts += counts_of(layer, sizes)
            paths += paths_of(layer, sizes)
        for layer in ("scores", *LAYERS):
            say(f"Timing {layer}")
            timings += timings_of(layer, sizes, stopwatch)
        for d in sizes.crossover_d:
            say(f"Setting attention against lstm at d = {d}")
            counts += _counted_crossover(d)
            timings += _timed_crossover(d, sizes, stopwatch)
    threads, version = torch.get_num_threads(), str(torch.__version__)
    return Measurements(
        machine=Machine(name=hardware, threads=threads, memory_bytes=room, torch=version),
        finished=datetime.now(UTC).isoformat(timespec="seconds"),
        heads=subjects.HEADS,
        counts=counts,
        paths=paths,
        timings=timings,
    )


def counts_of(layer: str, sizes: Sizes) -> Iterator[Count]:
    usual = usual_width(layer)
    for n in sizes.counted_n:
        yield _count(layer, "n", n, sizes.d, usual)
    for d in sizes.counted_d:
        yield _count(layer, "d", sizes.counted_n[1], d, usual)
    if usual:
        for width in sorted([usual, *WIDTHS[layer].others]):
            yield _count(layer, "width", sizes.counted_n[-1], sizes.d, width)


def _count(layer: str, series: Any, n: int, d: int, width: int | None) -> Count:
    work = count(subjects.build(layer, d, width, fused=False), n, d)
    return Count(layer=layer, series=series, n=n, d=d, width=width, **work._asdict())


def paths_of(layer: str, sizes: Sizes) -> Iterator[PathLength]:
    def path(series: Any, n: int, width: int | None) -> PathLength:
        torch.default_generator.manual_seed(0)
        hops = [
            path_length(
                lambda depth: subjects.build(layer, _PATH_D, width, fused=False, depth=depth),
                n,
                _PATH_D,
            )
            for _ in range(_PATH_TRIALS.get(layer, 1))
        ]
        return PathLength(layer=layer, series=series, n=n, width=width, hops=hops)

    narrow = WIDTHS[layer].narrow if layer in WIDTHS else None
    for n in sizes.path_n:
        yield path("n", n, narrow)
    if narrow:  # twice the reach to each side, which tells n/r from n
        yield path("width", sizes.path_n[-1], 2 * narrow - narrow % 2)


def timings_of(layer: str, sizes: Sizes, stopwatch: Stopwatch) -> Iterator[Timing]:
    # Recording a GRU's many allocations takes more memory than the GRU, so it is given up first.
    with_memory = [True, False]
    for n in _doubling(sizes.shortest, sizes.longest):
        cost = None
        while with_memory and not (
            cost := stopwatch.cost(layer, n, sizes.d, memory=with_memory[0])
        ):
            del with_memory[0]
        yield Timing(layer=layer, series="n", n=n, d=sizes.d, cost=cost)


def _counted_crossover(d: int) -> Iterator[Count]:
    for n in _doubling(d // 2, 64 * d):
        attention, lstm = (_count(name, "crossover", n, d, None) for name in ("attention", "lstm"))
        yield from (attention, lstm)
        if attention.mixing > lstm.mixing and attention.whole > lstm.whole:
            return


def _timed_crossover(d: int, sizes: Sizes, stopwatch: Stopwatch) -> Iterator[Timing]:
    """Until attention is dearer by more than noise would make it."""
    for n in _doubling(16, sizes.longest):
        costs = {name: stopwatch.cost(name, n, d, memory=False) for name in ("attention", "lstm")}
        for name, cost in costs.items():
            yield Timing(layer=name, series="crossover", n=n, d=d, cost=cost)
        attention, lstm = costs.values()
        if not attention or not lstm or (n > d and _seconds(attention) > 1.3 * _seconds(lstm)):
            return


def _seconds(cost: Cost) -> float:
    return statistics.median(cost.forward) + statistics.median(cost.backward)


def _doubling(first: int, last: int) -> list[int]:
    return [first << times for times in range((last // first).bit_length())]
