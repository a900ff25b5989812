"""Which layers are measured at which sizes, and the process in which they are timed."""

import multiprocessing
import os
import re
import resource
import signal
import statistics
import sys
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple, Self

import psutil
import torch

from ablations.complexity import probes
from ablations.complexity.probes import LAYERS, WIDTHS, count, path_length, usual_width
from ablations.model.numerics import set_numerics
from ablations.store.measurements import Cost, Count, Machine, Measurements, PathLength, Timing

_PATH_D = 16
_PATH_TRIALS = {"reformer": 9}  # its paths depend on the input and on chance


class Sizes(NamedTuple):
    d: int = 256  # while n varies
    # d varies at the second of these lengths, and r or k at the last.
    counted_n: tuple[int, ...] = (128, 256, 512, 1024)
    counted_d: tuple[int, ...] = (64, 128, 256, 512)
    path_n: tuple[int, ...] = (16, 32, 64, 128, 256, 512)
    crossover_d: tuple[int, ...] = (64, 128, 256, 512)
    shortest: int = 256
    longest: int = 4096  # timed lengths double from `shortest` up to this
    repeats: int = 3


def measure(
    sizes: Sizes,
    device: torch.device,
    hardware: str,
    memory_bytes: int | None = None,
    say: Callable[[str], object] = lambda _: None,
) -> Measurements:
    """Measure every layer type, and tell `say` of the progress. Only timings use `device`."""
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
        heads=probes.HEADS,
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
    work = count(probes.build(layer, d, width, fused=False), n, d)
    return Count(layer=layer, series=series, n=n, d=d, width=width, **work._asdict())


def paths_of(layer: str, sizes: Sizes) -> Iterator[PathLength]:
    def path(series: Any, n: int, width: int | None) -> PathLength:
        torch.default_generator.manual_seed(0)
        hops = [
            path_length(
                lambda depth: probes.build(layer, _PATH_D, width, fused=False, depth=depth),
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


def timings_of(layer: str, sizes: Sizes, stopwatch: "Stopwatch") -> Iterator[Timing]:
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


def _timed_crossover(d: int, sizes: Sizes, stopwatch: "Stopwatch") -> Iterator[Timing]:
    """Time both layers at doubling lengths, until attention is slower by more than noise."""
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


# oneDNN does not say why it could not make a primitive.
_NO_MEMORY = re.compile(r"alloc|out of memory|could not (create|execute) a primitive", re.I)
_REFUSED = os.EX_TEMPFAIL  # the exit code after an allocation has failed


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info()[0]
    return psutil.virtual_memory().available


class Stopwatch:
    """Times layers in a process of its own, so that running out of memory ends one timing."""

    def __init__(self, device: torch.device, memory_bytes: int, repeats: int) -> None:
        self._settings = device, torch.get_num_threads(), memory_bytes, repeats
        self._start()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self.process: BaseProcess = context.Process(target=_serve, args=(theirs, *self._settings))
        self.process.start()
        theirs.close()

    def cost(self, layer: str, n: int, d: int, *, memory: bool = True) -> Cost | None:
        """Return the layer's cost at this size, or None if it does not fit in memory."""
        try:
            self._pipe.send((layer, n, d, memory))
            return self._pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join()
        # The system kills a process that takes too much; a library that is refused may abort.
        if self.process.exitcode not in (_REFUSED, -signal.SIGKILL, -signal.SIGABRT):
            raise RuntimeError(f"timing {layer} at n = {n} ended with {self.process.exitcode}")
        self._pipe.close()
        self._start()
        return None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.join()
        self._pipe.close()


def _serve(pipe: Connection, device: torch.device, threads: int, room: int, repeats: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to handle
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler reports each start and stop
    set_numerics(threads)

    def cost(layer: str, n: int, d: int, memory: bool) -> Cost:
        torch.manual_seed(0)
        mixer = probes.build(layer, d, usual_width(layer), fused=True).self_attention
        return probes.cost(mixer, n, d, device, repeats, memory=memory)

    cost("attention", 256, 64, memory=True)  # threads and libraries start outside the limit
    _limit_memory(device, room)
    while True:
        try:
            pipe.send(cost(*pipe.recv()))
        except (EOFError, ConnectionError):
            return
        except (MemoryError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and not _NO_MEMORY.search(str(error)):
                raise
            os._exit(_REFUSED)  # what the failure left behind would spoil later measurements


def _limit_memory(device: torch.device, room: int) -> None:
    """Make an allocation fail, where it would otherwise swap or crowd out other processes."""
    if device.type == "cuda":
        torch.cuda.set_per_process_memory_fraction(min(1.0, room / torch.cuda.mem_get_info()[1]))
    elif sys.platform == "linux":
        limit = min(psutil.Process().memory_info().data + room, sys.maxsize)
        soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
        if soft == resource.RLIM_INFINITY or limit < soft:
            resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))
