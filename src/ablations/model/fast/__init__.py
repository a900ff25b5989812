"""Faster forms of parts of the model: fused, chunked and in C. Tests hold each to its plain form.

`knows` is the one switch. A fast form replaces several lines of the model, so it would silently
ignore whatever is added to them. It is therefore used only for a config whose every setting is
listed here, and declines modules other than the ones that it was written for.

`ABLATIONS_FAST=0` turns them all off.
"""

import os
from typing import Any

import torch
from torch import Tensor, nn

from ablations.config.schema import ModelConfig, TrainConfig
from ablations.model.fast import fused_attention, kernels
from ablations.model.fast.fused_loss import logits_chunk, projected_loss
from ablations.model.groups import Groups
from ablations.model.packing import AttentionPattern, KeyRows, Layout

__all__ = ["logits_chunk", "projected_loss"]

# Add a key or a choice here once you have checked that it changes none of equation 1, the residual
# connection, the logits and the loss, or once the fast forms follow it.
_KNOWN_KEYS = {
    *("layers", "d_model", "d_ff", "heads", "d_k", "d_v", "dropout", "attention_dropout"),
    *("window", "output_gain", "encoder_layer"),
    *("kernel", "rank", "chunk", "hashes", "span", "global_tokens", "stride"),
    *("steps", "batch_tokens", "warmup", "lr_scale", "cooldown", "label_smoothing"),
    *("clip_norm", "weight_decay", "precision", "eval_every", "average_last"),
    *("qk_norm", "bias", "kv_heads", "max_relative", "encoder_layers", "decoder_layers"),
    *("optimizer", "beta1", "beta2", "eps", "peak_lr", "schedule"),
    # Each of these puts a module of its own in a part's place, which is then called as it is.
    *("norm_type", "feed_forward", "attention", "loss"),
}
_KNOWN_CHOICES = {
    "positions": ("sinusoidal", "learned", "rotary", "alibi", "relative", "none"),
    "activation": ("relu", "gelu", "swiglu", "geglu"),
    "tie": ("all", "decoder", "none"),
    "window_in": ("both", "encoder", "decoder"),
    "norm": ("post", "pre"),
}


def knows(section: ModelConfig | TrainConfig) -> bool:
    """Return whether the fast forms may stand in for the plain ones under these settings."""
    return _is_on() and not unknown_settings(section)


def unknown_settings(section: ModelConfig | TrainConfig) -> list[str]:
    """Return the keys that are not at their defaults, and that the fast forms do not know."""
    return [
        key
        for key, value in section.model_dump(exclude_defaults=True).items()
        if key not in _KNOWN_KEYS and value not in _KNOWN_CHOICES.get(key, ())
    ]


def _is_on() -> bool:
    return os.environ.get("ABLATIONS_FAST") != "0"


class Dropout(nn.Dropout):
    """On a CPU it draws 16 random bits an element, which takes a third of torch's time."""

    @property
    def active_p(self) -> float:
        return self.p if self.training else 0.0

    def forward(self, x: Tensor) -> Tensor:
        if not self.active_p:
            return x
        if x.device.type != "cpu" or not _is_on():
            return super().forward(x)
        dropped = min(round(self.p * 2**16), 2**16 - 1)
        words = torch.empty((x.numel() + 3) // 4, dtype=torch.int64).random_(-(2**63), None)
        keep = words.view(torch.int16)[: x.numel()].view(x.shape) >= dropped - 2**15
        # The scale stays in fp32: rounded to bf16 it would be biased.
        return x * (keep * (2**16 / (2**16 - dropped)))


class RMSNorm(nn.RMSNorm):
    """On a CPU it is one C kernel, where torch takes six operations."""

    def forward(self, x: Tensor) -> Tensor:
        if not (_is_on() and x.dtype == torch.float32 and kernels.usable(x)):
            return super().forward(x)
        rows = x.flatten(0, -2)
        return kernels.AddNorm.apply(rows, None, self.weight, None, self.eps, 0.0, False).view_as(x)


def add_and_norm(x: Tensor, y: Tensor, dropout: Dropout, norm: Any) -> Tensor | None:
    """Return `norm(x + dropout(y))` from one C kernel, or None."""
    is_centred = _is_stock(norm, nn.LayerNorm)
    if not ((is_centred or _is_stock(norm, RMSNorm)) and _is_stock(dropout, Dropout)):
        return None
    if norm.weight is None or x.dtype != torch.float32 or not kernels.usable(y):
        return None
    bias = norm.bias if is_centred else None
    return kernels.AddNorm.apply(x, y, norm.weight, bias, norm.eps, dropout.active_p, is_centred)


def rotate(q: Tensor, kv: Tensor, position: Tensor, heads: int) -> tuple[Tensor, Tensor] | None:
    """Return q and kv with rotary positions in the queries and keys, from a C kernel; or None."""
    return kernels.rotate(q, kv, position, heads) if kernels.usable(q) else None


def attention(
    q: Tensor,
    kv: Tensor,
    queries: Layout,
    keys: Layout | KeyRows,
    heads: int,
    pattern: AttentionPattern,
    dropout: Dropout,
) -> Tensor | None:
    """Return multi-head attention in the form that suits the device and the shapes, or None."""
    if not _is_stock(dropout, Dropout):
        return None
    longest, p = max(queries.longest, keys.longest), dropout.active_p
    if isinstance(keys, KeyRows) and q.dtype == torch.float32 and kernels.usable(q) and not p:
        return kernels.attention_to_rows(q, kv, keys.rows, heads)
    # A band's blocks hold half as many keys again as the band itself.
    if longest > max(fused_attention.SHORT, 1.5 * sum(pattern.limits(longest))):
        return fused_attention.in_groups(q, kv, Groups.band(queries, pattern), heads, p)
    if fused_attention.pays(q, longest):
        return fused_attention.padded(q, kv, queries, keys, heads, pattern, p)
    if isinstance(keys, Layout) and kernels.usable(q) and not p:
        return kernels.attention(q, kv, queries, keys, heads, pattern)
    return None


def grouped_attention(
    q: Tensor, kv: Tensor, groups: Groups, longest: int, heads: int, dropout: Dropout
) -> Tensor | None:
    """Return attention within `groups` from torch's fused kernel, or None."""
    if not (_is_stock(dropout, Dropout) and fused_attention.pays(q, longest)):
        return None
    return fused_attention.in_groups(q, kv, groups, heads, dropout.active_p)


def top_logits(logits: Tensor, first: int, k: int) -> tuple[Tensor, Tensor, Tensor] | None:
    """Return each row's log-sum-exp, and its k best logits and ids from `first` on; or None."""
    return kernels.top_logits(logits, first, k) if kernels.usable(logits) else None


def compile_layers(model: Any) -> None:
    """Compile layer by layer, so that the layers of a stack share one compilation."""
    for layer in (*model.encoder, *model.decoder):
        layer.compile(dynamic=True)


def _is_stock(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Return whether skipping the module's own call loses nothing: no subclass, and no hook."""
    return type(module) is kind and not (module._forward_hooks or module._forward_pre_hooks)
