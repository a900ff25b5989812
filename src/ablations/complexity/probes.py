"""The probes that Table 1 applies to one layer: operations, depth, path length, time and memory.

The layers are the ones that train.
"""

import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.functional import jvp
from torch.autograd.profiler import profile, record_function
from torch.utils._python_dispatch import TorchDispatchMode

from ablations.config.schema import LAYER_KEYS, ModelConfig
from ablations.model.mixers.classic import Recurrent, State
from ablations.model.mixers.efficient import Banded
from ablations.model.packing import AttentionPattern, Layout
from ablations.model.transformer import EncoderLayer
from ablations.store.measurements import Cost

HEADS = 4
LAYERS = ("attention", "restricted", *(name for name in LAYER_KEYS if name != "attention"))


class Width(NamedTuple):
    """The key that is a layer's r or k."""

    key: str
    usual: int  # for counts and timings
    others: tuple[int, ...]
    narrow: int  # for paths, which would be too short to show an order at the usual width


_WINDOWS = 65, (33, 129, 257)
_KERNEL = Width("kernel", 3, (5, 9, 17), 3)
WIDTHS = {
    "restricted": Width("window", *_WINDOWS, 9),
    "conv": _KERNEL,
    "conv_dilated": _KERNEL,
    "linformer": Width("rank", 64, (16, 32, 128), 8),
    "reformer": Width("chunk", 32, (16, 64, 128), 2),
    "longformer": Width("span", *_WINDOWS, 9),
}


def usual_width(layer: str) -> int | None:
    return WIDTHS[layer].usual if layer in WIDTHS else None


def build(layer: str, d: int, width: int | None, *, fused: bool, depth: int = 1) -> EncoderLayer:
    """Build a layer with d_ff = 4·d. At a `depth` of 1, a dilated convolution has gaps."""
    config = ModelConfig.model_validate(
        {"d_model": d, "d_ff": 4 * d, "heads": HEADS, "dropout": 0.0}
        | {"norm": "pre", "encoder_layer": layer if layer in LAYER_KEYS else "attention"}
        | ({WIDTHS[layer].key: width} if width else {})
    )
    built = EncoderLayer(config, depth)
    if layer == "restricted" and not fused:  # the plain form would compute n×n scores and mask them
        built.self_attention = Banded(config, AttentionPattern.of(width, causal=False))
    built.self_attention.fast = fused and layer != "scores"  # type: ignore[assignment]
    for residual in built.residuals:
        residual.fast = False  # type: ignore[assignment]  # a fused sub-layer would hide its work
    return built


# Operations and sequential steps

_aten = torch.ops.aten
_LEFT_FACTOR: dict[object, int] = {
    _aten.mm.default: 0,
    _aten.bmm.default: 0,
    _aten.addmm.default: 1,
    _aten.baddbmm.default: 1,
}


class OperationCounter(TorchDispatchMode):
    """Counts two operations for each multiply-add in a matrix product.

    torch's `FlopCounterMode` gives the same, but is slow over a recurrence's many small steps.
    """

    operations = 0

    def __torch_dispatch__(
        self, operation: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        out = operation(*args, **(kwargs or {}))
        if (left := _LEFT_FACTOR.get(operation)) is not None:
            self.operations += 2 * out.numel() * args[left].shape[-1]
        return out


class Work(NamedTuple):
    mixing: int
    whole: int
    depth: int


def count(layer: EncoderLayer, n: int, d: int) -> Work:
    """Count one forward pass. Fused kernels hide their work, so the layer must not use any."""
    mixer: Any = layer.self_attention
    counter, in_mixing = OperationCounter(), []
    assert not mixer.fast
    mix = mixer.mix

    def counted_mix(*inputs: Any) -> Tensor:
        before = counter.operations
        out = mix(*inputs)
        in_mixing.append(counter.operations - before)
        return out

    mixer.mix = counted_mix
    try:
        with counter, torch.enable_grad():
            out = layer(torch.randn(n, d, requires_grad=True), Layout.of([n]))
    finally:
        del mixer.mix
    return Work(sum(in_mixing), counter.operations, graph_depth(out))


def graph_depth(out: Tensor) -> int:
    """Return the length of the longest chain of operations that led to `out`."""
    depths: dict[Any, int] = {}
    waiting: list[Any] = [out.grad_fn]
    while waiting:  # not recursive, as a recurrence's graph is thousands deep
        inputs = [node for node, _ in waiting[-1].next_functions if node is not None]
        if unknown := [node for node in inputs if node not in depths]:
            waiting += unknown
        else:
            depths[waiting.pop()] = max((depths[node] + 1 for node in inputs), default=0)
    return depths[out.grad_fn]


# Path length


def path_length(layer_at: Callable[[int], EncoderLayer], n: int, d: int) -> int:
    """Return the stacked layers, or a recurrence's steps, from the first input to the last output.

    `layer_at(depth)` gives an unfused layer. What is passed on is whether a position depends on the
    first input, never how strongly: through many layers a gradient underflows to 0.
    """
    layout, reached = Layout.of([n]), torch.arange(n) == 0
    for depth in itertools.count():
        layer = layer_at(depth).eval().requires_grad_(False)
        if isinstance(layer.self_attention, Recurrent):
            return _steps(layer.self_attention, layout, d)
        # A new perturbation at each position reached so far. A masked key has a weight of 0.
        tangent = torch.randn(n, d) * reached[:, None]
        reached = jvp(partial(layer, source=layout), torch.randn(n, d), tangent)[1].any(dim=1)
        if reached[-1] or depth > 4 * n:
            break
    if not reached[-1]:
        raise ValueError("the first input never reaches the last output")
    return depth + 1


def _steps(mixer: Recurrent, layout: Layout, d: int) -> int:
    """Count the steps that carry a NaN, which never fades, and which no masked product spreads."""
    carried, step = Counter[Any](), mixer.step

    def watched_step(network: Any, x: Tensor, state: State) -> State:
        state = step(network, x, state)
        carried[network] += bool(state[0].isnan().any())
        return state

    x = torch.randn(layout.longest, d)
    x[0] = torch.nan
    mixer.step = watched_step  # type: ignore[method-assign]
    if not mixer(x, layout)[-1].isnan().any():
        raise ValueError("the first input never reaches the last output")
    return max(carried.values())


# Time and memory

# A quick pass is noisy, so it gets extra repeats until it has taken this long.
_LEAST_SECONDS, _MOST_EXTRA = 0.05, 15


def cost(
    mixer: Any, n: int, d: int, device: torch.device, repeats: int, *, memory: bool = True
) -> Cost:
    """Measure the time and memory of a layer's mixing, forward and backward."""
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
    forwards: list[float] = []
    backwards: list[float] = []
    while len(forwards) < repeats + (
        _MOST_EXTRA if sum(forwards + backwards) < _LEAST_SECONDS else 0
    ):
        start, out, middle = now(), forward(), now()
        backward(out)
        backwards.append(round(now() - middle, 7))
        forwards.append(round(middle - start, 7))
        del out
    return Cost(forward=forwards, backward=backwards, forward_bytes=held[0], peak_bytes=held[1])


def peak_bytes(
    forward: Callable[[], Tensor], backward: Callable[[Tensor], None], device: torch.device
) -> tuple[int, int]:
    """Return the most that torch's allocator gave out during `forward`, and during both passes."""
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
        with record_function("backward"), _allocations_alone():
            backward(out)
        del out
    events = profiler.kineto_results.events()
    turn = next(event.start_ns() for event in events if event.name() == "backward")
    changes = [(event.start_ns(), event.nbytes()) for event in events if event.name() == "[memory]"]
    changes.sort(key=lambda change: change[0])
    held = [0, *itertools.accumulate(size for _, size in changes)]
    return max(held[: 1 + sum(moment < turn for moment, _ in changes)]), max(held)


@contextmanager
def _allocations_alone() -> Iterator[None]:
    """Record no operations, since that would take ten times as long as a GRU does to run."""
    torch.autograd._enable_record_function(False)
    try:
        yield
    finally:
        torch.autograd._enable_record_function(True)
