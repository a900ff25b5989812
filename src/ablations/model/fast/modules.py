"""Faster dropout and RMSNorm modules, and the check that a module's own call may be skipped."""

import os
from functools import cache
from inspect import isfunction
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ablations.model.fast import kernels

_METHODS = {"forward", "project", "mix", "attend", "queries", "keys_and_values"}


def is_on() -> bool:
    return os.environ.get("ABLATIONS_FAST") != "0"


def is_stock(module: object, kind: type[nn.Module]) -> bool:
    """Return whether skipping the module's call loses nothing: no subclass, patch or hook."""
    return type(module) is kind and not (
        not _METHODS.isdisjoint(module.__dict__)
        or module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or module._compiled_call_impl
        or nn.modules.module._has_any_global_hook()
    )


@cache
def plain_model() -> Any:
    """Return the module `transformer`, which imports this package."""
    from ablations.model import transformer

    return transformer


def has_patched_methods() -> bool:
    """Return whether other code has replaced a method of one of the model's classes."""
    plain = plain_model()
    kinds = (each for each in vars(plain).values() if isinstance(each, type))
    own = (kind for kind in kinds if kind.__module__ == plain.__name__)
    methods = (each for kind in own for each in vars(kind).values() if isfunction(each))
    return any(method.__globals__ is not vars(plain) for method in methods)


class Mask(NamedTuple):
    """A dropout mask of 16 random bits an element, which takes a third of torch's time to draw."""

    bits: Tensor
    dropped: int
    """This many of the 2¹⁶ values drop their element."""

    @staticmethod
    def draw(x: Tensor, p: float) -> "Mask":
        words = torch.empty((x.numel() + 3) // 4, dtype=torch.int64).random_(-(2**63), None)
        return Mask(words.view(torch.int16), min(round(p * 2**16), 2**16 - 1))

    def factors(self, shape: torch.Size) -> Tensor:
        """Return each element's factor, in fp32: rounded to bf16 it would be biased."""
        keep = self.bits[: shape.numel()].view(shape) >= self.dropped - 2**15
        return keep * (2**16 / (2**16 - self.dropped))


class Dropout(nn.Dropout):
    """On a CPU it draws a `Mask`."""

    @property
    def active_p(self) -> float:
        return self.p if self.training else 0.0

    def forward(self, x: Tensor) -> Tensor:
        if not self.active_p:
            return x
        if x.device.type != "cpu" or not is_on():
            return super().forward(x)
        return x * Mask.draw(x, self.p).factors(x.shape)


class RMSNorm(nn.RMSNorm):
    """On a CPU it is one C kernel, where torch takes six operations."""

    def forward(self, x: Tensor) -> Tensor:
        if not (is_on() and x.dtype == torch.float32 and kernels.usable(x)):
            return super().forward(x)
        rows = x.flatten(0, -2)
        return kernels.AddNorm.apply(rows, None, self.weight, None, self.eps, 0.0, False).view_as(x)


def is_stock_norm(norm: nn.Module) -> bool:
    """Return whether `kernels.Norm` computes what this norm does."""
    return (is_stock(norm, nn.LayerNorm) or is_stock(norm, RMSNorm)) and norm.weight is not None
