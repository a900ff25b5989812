"""Operations and sequential steps, counted from what a layer executes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ablations.model.packing import Layout
from ablations.model.transformer import EncoderLayer

_aten = torch.ops.aten
_LEFT_FACTOR: dict[object, int] = {
    _aten.mm.default: 0,
    _aten.bmm.default: 0,
    _aten.addmm.default: 1,
    _aten.baddbmm.default: 1,
}


class Counter(TorchDispatchMode):
    """Two operations for each multiply-add in a matrix product.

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
    """One forward pass. Fused kernels hide their work, so the layer must not use any."""
    mixer: Any = layer.self_attention
    counter, in_mixing = Counter(), []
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
    """The longest chain of operations that led to `out`, each of which needed the one before."""
    depths: dict[Any, int] = {}
    waiting: list[Any] = [out.grad_fn]
    while waiting:  # not recursive, as a recurrence's graph is thousands deep
        inputs = [node for node, _ in waiting[-1].next_functions if node is not None]
        if unknown := [node for node in inputs if node not in depths]:
            waiting += unknown
        else:
            depths[waiting.pop()] = max((depths[node] + 1 for node in inputs), default=0)
    return depths[out.grad_fn]
