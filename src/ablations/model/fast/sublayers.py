"""Whole sub-layers, up to a stack of them, as one step of autograd and one C call each way.

A narrow model would otherwise spend a quarter of its time in Python and autograd. This file reads
the modules' weights and settings, and `sublayers.c` does what their `forward` methods do.
"""

import ctypes
from ctypes import c_double, c_int64, c_void_p
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from ablations.model.cache import KeyValueCache
from ablations.model.fast import fused_attention, kernels
from ablations.model.fast.modules import Dropout, Mask, is_stock, is_stock_norm, plain_model
from ablations.model.packing import UNRESTRICTED, Layout

_FEED_FORWARD, _SELF_ATTENTION, _CROSS_ATTENTION = range(3)
_RELU, _GELU, _SILU = range(3)


def _fields(*groups: tuple[Any, str]) -> list[tuple[str, Any]]:
    return [(name, kind) for kind, names in groups for name in names.split()]


class _Sublayer(ctypes.Structure):
    _fields_ = _fields(
        (c_int64, "kind pre_norm centred"),
        (c_double, "eps p"),
        (c_int64, "seed dropped in_width out_width activation heads before after"),
        (c_void_p, "mask rotations cached"),
    )


class _Batch(ctypes.Structure):
    _fields_ = _fields(
        (c_int64, "rows d_model sentences longest memory_rows step keys newest"),
        (c_void_p, "starts sentence position memory memory_starts key_rows"),
    )


def stack(layers: nn.ModuleList, x: Tensor, *inputs: Any) -> Tensor | None:
    """Return what encoder or decoder layers make of x, one after another, or None."""
    if not kernels.multiplies(x):
        return None
    plain = plain_model()
    parts: list[tuple[Any, Any]] = []
    for layer in layers:
        if is_stock(layer, plain.EncoderLayer):
            names = ["self_attention", "feed_forward"]
        elif is_stock(layer, plain.DecoderLayer):
            names = ["self_attention", "cross_attention", "feed_forward"]
        else:
            return None
        modules: Any = layer._modules  # `getattr` on a module is slow
        parts += zip(modules["residuals"], map(modules.get, names), strict=True)
    if not all(is_stock(residual, plain.Residual) and residual.fast for residual, _ in parts):
        return None
    return _run(parts, x, *inputs)


def sublayer(residual: nn.Module, x: Tensor, module: Any, *inputs: Any) -> Tensor | None:
    """Return what a `Residual` makes of x and `module(x, *inputs)`, or None."""
    if not kernels.multiplies(x):
        return None
    if len(inputs) == 2:  # a self-attention's layout and cache
        inputs = inputs[0], None, None, inputs[1]
    return _run([(residual, module)], x, *inputs)


def _run(parts: list[tuple[Any, Any]], x: Tensor, *inputs: Any) -> Tensor | None:
    call = _Call(x.contiguous(), *inputs)
    if not (call.is_possible() and all(call.add(*part) for part in parts)):
        return None
    call.draw_dropout()
    if torch.is_grad_enabled():
        return _Sublayers.apply(call, call.x, call.memory, *call.weights)
    return call.forward(keeps=False)[0]


class _Sublayers(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: "_Call", *tensors: Any) -> Tensor:
        out, room = call.forward(keeps=True)
        ctx.call = call
        ctx.save_for_backward(room, *tensors)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.call.backward(dout, *ctx.saved_tensors)


@dataclass(frozen=True)
class _MemoryRoom:
    """Makes room for a cross-attention's keys and values, which a search's first step fills."""

    module: Any

    def __call__(self, memory: Tensor) -> Tensor:
        return memory.new_empty(len(memory), self.module.key_value.out_features)


class _Call:
    """Sub-layers and their inputs, as the C code takes them."""

    def __init__(
        self,
        x: Tensor,
        layout: Layout | None = None,
        memory: Tensor | None = None,
        source: Layout | None = None,
        cache: KeyValueCache | None = None,
    ) -> None:
        self.x, self.layout, self.memory, self.source, self.cache = x, layout, memory, source, cache
        self.longest = max((each.longest for each in (layout, source) if each), default=0)
        self.sublayers: list[_Sublayer] = []
        self.weights: list[Tensor | None] = []
        """Eight for each sub-layer, in the order of `Weights` in the C code."""
        self._pointed_to: list[Tensor] = []

    def is_possible(self) -> bool:
        memory = self.memory
        if memory is not None and not (kernels.multiplies(memory) and memory.is_contiguous()):
            return False
        if self.layout and len(self.layout.position) != len(self.x):
            return False
        if any(each.starts.dtype != torch.int32 for each in (self.layout, self.source) if each):
            return False
        if self.cache:  # the C code lays a cache out in its own way, so every step must agree
            return not torch.is_grad_enabled()
        return self.longest <= fused_attention.SHORT

    def add(self, residual: Any, module: Any) -> bool:
        """Append a sub-layer, unless the C code would compute something else than its modules."""
        plain, norm, dropout = (
            plain_model(),
            residual._modules["norm"],
            residual._modules["dropout"],
        )
        if not (is_stock_norm(norm) and is_stock(dropout, Dropout)):
            return False
        centred = type(norm) is nn.LayerNorm
        new = _Sublayer(0, residual.pre_norm, centred, norm.eps, dropout.active_p)
        if is_feed_forward := is_stock(module, plain.FeedForward):
            names = ["inner", "out"]
        elif self._set_attention(new, module):
            names = ["query", "out", "key_value"]
        else:
            return False
        weights = [norm._parameters["weight"], norm._parameters.get("bias")]
        for projection in map(module._modules.get, names):
            if not is_stock(projection, nn.Linear):
                return False
            weights += projection._parameters["weight"], projection._parameters["bias"]
        new.in_width, new.out_width = weights[2].shape[0], weights[4].shape[1]
        if is_feed_forward and not _set_activation(new, module.activation):
            return False
        if not self._fit(new, weights):
            return False
        self.sublayers.append(new)
        self.weights += weights + [None] * (8 - len(weights))
        return True

    def _fit(self, new: _Sublayer, weights: list[Any]) -> bool:
        """Return whether the weights lie in memory as the C code will read them."""
        d_model, inner, outer = self.x.shape[1], new.in_width, new.out_width
        shapes = [(d_model,), (d_model,), (inner, d_model), (inner,), (d_model, outer), (d_model,)]
        shapes += (inner + outer, d_model), (inner + outer,)
        return all(
            w is None or (w.shape == shape and w.dtype == torch.float32 and w.is_contiguous())
            for w, shape in zip(weights, shapes, strict=False)
        )

    def _set_attention(self, new: _Sublayer, module: Any) -> bool:
        is_self = is_stock(module, plain_model().SelfAttention)
        if not (is_self or is_stock(module, plain_model().CrossAttention)):
            return False
        dropout, cache = module._modules["dropout"], self.cache
        if not (module.fast and is_stock(dropout, Dropout)) or dropout.active_p:
            return False
        if module.own_equation is not None or module.qk_norm or module.kv_heads != module.heads:
            return False
        new.kind, new.heads = _SELF_ATTENTION if is_self else _CROSS_ATTENTION, module.heads
        new.before, new.after = (module.pattern if is_self else UNRESTRICTED).limits(self.longest)
        if is_self and module.rotary:
            positions = cache.length if cache else self.longest
            table, _ = kernels.rotations(positions, module.heads, module.head_sizes[0])
            new.rotations = self._address(table)
        if cache and is_self:
            width = module.heads * sum(module.head_sizes)
            new.cached = self._address(cache.table(module, width, self.x))
        elif cache and self.memory is not None:
            new.cached = self._address(cache.once(_MemoryRoom(module), self.memory))
        return True

    def draw_dropout(self) -> None:
        """Draw the numbers that the sub-layers would draw one by one."""
        for each in self.sublayers:
            if each.p and each.pre_norm:
                bits, each.dropped = Mask.draw(self.x, each.p)
                each.mask = self._address(bits)
            elif each.p:
                each.seed = kernels.draw_seed()

    def forward(self, *, keeps: bool) -> tuple[Tensor, Tensor]:
        """Return the result, and the room with what `backward` needs if it `keeps` that."""
        x, out = self.x, torch.empty_like(self.x)
        room, description = self._room(keeps), self._describe(self.memory, self.weights)
        kernels.call("sublayers_forward", x.dtype, out, room, x, *description, int(keeps))
        return out, room

    def backward(self, dout: Tensor, room: Tensor, x: Tensor, *tensors: Any) -> list[Any]:
        """Return the gradients of x, of the memory and of the weights."""
        memory, *weights = tensors
        dx = dout.clone(memory_format=torch.contiguous_format)
        dmemory = None if memory is None else torch.zeros_like(memory)
        dweights = [None if each is None else torch.empty_like(each) for each in weights]
        outputs = dx, dmemory, _addresses(dweights), self._room(keeps=False)
        description = self._describe(memory, weights)
        kernels.call("sublayers_backward", x.dtype, *outputs, room, x, *description)
        return [dx, dmemory, *dweights]

    def _room(self, keeps: bool) -> Tensor:
        sublayers, _, count, batch = self._describe(self.memory, [])
        size = c_int64()
        arguments = ctypes.byref(size), sublayers, count, batch, int(keeps)
        kernels.call("sublayers_room", self.x.dtype, *arguments)
        return self.x.new_empty(size.value)

    def _describe(self, memory: Tensor | None, weights: list[Any]) -> tuple[Any, Any, int, Any]:
        batch, layout, cache = _Batch(*self.x.shape), self.layout, self.cache
        if layout:
            batch.sentences, batch.longest = layout.starts.shape[0] - 1, self.longest
            batch.starts, batch.sentence = layout.starts.data_ptr(), layout.sentence.data_ptr()
            batch.position = (cache or layout).position.data_ptr()
        if self.source and memory is not None:
            batch.memory, batch.memory_rows = memory.data_ptr(), memory.shape[0]
            batch.memory_starts = self.source.starts.data_ptr()
        if cache:
            batch.key_rows, batch.keys = cache.keys.rows.data_ptr(), cache.keys.longest
            batch.step, batch.newest = cache.length - 1, cache.newest.start
        count = len(self.sublayers)
        return (_Sublayer * count)(*self.sublayers), _addresses(weights), count, ctypes.byref(batch)

    def _address(self, tensor: Tensor) -> int:
        self._pointed_to.append(tensor)
        return tensor.data_ptr()


def _set_activation(new: _Sublayer, activation: Any) -> bool:
    is_gated = is_stock(activation, plain_model().Gate)
    if new.in_width != new.out_width * (1 + is_gated):
        return False
    if is_stock(activation, nn.ReLU):
        return True
    if is_gated:
        activation = activation.activation
    is_gelu = is_stock(activation, nn.GELU) and activation.approximate == "none"
    new.activation = _GELU if is_gelu else _SILU
    return is_gelu or is_stock(activation, nn.SiLU)


def _addresses(tensors: list[Any]) -> Any:
    return (c_void_p * len(tensors))(*[None if x is None else x.data_ptr() for x in tensors])
