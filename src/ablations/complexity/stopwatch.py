"""Timing in a process of its own, so that running out of memory ends one measurement alone."""

import multiprocessing
import os
import re
import resource
import signal
import sys
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Self

import psutil
import torch

from ablations.complexity import subjects, timing
from ablations.model.numerics import set_numerics
from ablations.store.measurements import Cost

# oneDNN does not say why it could not make a primitive.
_NO_MEMORY = re.compile(r"alloc|out of memory|could not (create|execute) a primitive", re.I)
_REFUSED = os.EX_TEMPFAIL
"""The exit code after an allocation has failed."""


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info()[0]
    return psutil.virtual_memory().available


class Stopwatch:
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
        """None if it does not fit in memory."""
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
        mixer = subjects.build(layer, d, subjects.usual_width(layer), fused=True).self_attention
        return timing.cost(mixer, n, d, device, repeats, memory=memory)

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
