"""The time and memory of a layer's mixing, in the form that trains."""

import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.profiler import profile, record_function

from ablations.model.packing import Layout
from ablations.store.measurements import Cost

_LEAST_SECONDS, _MOST_EXTRA = 0.05, 15
"""A quick pass is noisy, so it gets extra repeats until it has taken this long."""


def cost(
    mixer: Any, n: int, d: int, device: torch.device, repeats: int, *, memory: bool = True
) -> Cost:
    layout = Layout.of([n]).to(device)
    with torch.no_grad():
        inputs = mixer.to(device).project(torch.randn(n, d, device=device), layout.position)
    leaves = [x.requires_grad_() for x in inputs] + list(mixer.parameters())
    d_out = torch.randn(n, d, device=device)

    def forward() -> Tensor:
        return mixer.mix(*inputs, layout)

    def backward(out: Tensor) -> None:
        torch.autograd.grad(out, leaves, d_out, allow_unused=True)

    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    # The first pass warms up, and is not timed.
    held: tuple[int | None, int | None] = None, None
    if device.type == "cuda" or not memory:  # cuBLAS takes its lasting workspace at its first use
        backward(forward())
    if memory:
        held = peak_bytes(forward, backward, device)
    there: list[float] = []
    back: list[float] = []
    while len(there) < repeats + (_MOST_EXTRA if sum(there + back) < _LEAST_SECONDS else 0):
        start, out, middle = now(), forward(), now()
        backward(out)
        back.append(round(now() - middle, 7))
        there.append(round(middle - start, 7))
        del out
    return Cost(forward=there, backward=back, forward_bytes=held[0], peak_bytes=held[1])


def peak_bytes(
    forward: Callable[[], Tensor], backward: Callable[[Tensor], None], device: torch.device
) -> tuple[int, int]:
    """The most that torch's allocator gave out during `forward`, and during both passes."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        out = forward()
        in_forward = torch.cuda.max_memory_allocated(device) - before
        backward(out)
        return in_forward, torch.cuda.max_memory_allocated(device) - before
    with profile(profile_memory=True) as profiler:
        with _allocations_alone():
            out = forward()
        with record_function("turning back"), _allocations_alone():
            backward(out)
        del out
    events = profiler.kineto_results.events()
    turn = next(event.start_ns() for event in events if event.name() == "turning back")
    changes = [(event.start_ns(), event.nbytes()) for event in events if event.name() == "[memory]"]
    changes.sort(key=lambda change: change[0])
    held = [0, *itertools.accumulate(size for _, size in changes)]
    return max(held[: 1 + sum(moment < turn for moment, _ in changes)]), max(held)


@contextmanager
def _allocations_alone() -> Iterator[None]:
    """To record each operation too would take ten times as long as a GRU does to run."""
    torch.autograd._enable_record_function(False)
    try:
        yield
    finally:
        torch.autograd._enable_record_function(True)
