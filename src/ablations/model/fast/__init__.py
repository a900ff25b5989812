"""Faster forms of parts of the model: fused, chunked and in C. Tests hold each to its plain form.

`knows` is the one switch. A fast form replaces several lines of the model, so it would silently
ignore whatever is added to them. It is therefore used only for a config whose every setting is
listed here, and declines modules other than the ones that it was written for.

`ABLATIONS_FAST=0` turns them all off.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ablations.config.schema import ModelConfig, TrainConfig
from ablations.model.fast import fused_attention, kernels
from ablations.model.fast.embedding import embed
from ablations.model.fast.fused_loss import logits_chunk, projected_loss
from ablations.model.fast.modules import (
    Dropout,
    RMSNorm,
    has_patched_methods,
    is_on,
    is_stock,
    is_stock_norm,
)
from ablations.model.fast.sublayers import stack, sublayer
from ablations.model.groups import Groups
from ablations.model.packing import AttentionPattern, KeyRows, Layout

__all__ = ["Dropout", "RMSNorm", "embed", "logits_chunk", "projected_loss", "stack", "sublayer"]

# Add a key or a choice here once you have checked that it changes none of the embeddings, the
# layers' `forward` methods, the logits and the loss, or once the fast forms follow it.
_KNOWN_KEYS = {
    *("layers", "d_model", "d_ff", "heads", "d_k", "d_v", "dropout", "attention_dropout"),
    *("window", "output_gain"),
    *("kernel", "rank", "chunk", "hashes", "span", "global_tokens", "stride"),
    *("steps", "batch_tokens", "warmup", "lr_scale", "cooldown", "label_smoothing"),
    *("clip_norm", "weight_decay", "precision", "eval_every", "average_last"),
    *("qk_norm", "bias", "kv_heads", "max_relative", "encoder_layers", "decoder_layers"),
    *("optimizer", "beta1", "beta2", "eps", "peak_lr", "schedule"),
}
_KNOWN_CHOICES = {
    "positions": ("sinusoidal", "learned", "rotary", "alibi", "relative", "none"),
    "activation": ("relu", "gelu", "swiglu", "geglu"),
    "tie": ("all", "decoder", "none"),
    "window_in": ("both", "encoder", "decoder"),
    "norm": ("post", "pre"),
    "norm_type": ("layer", "rms"),
    "encoder_layer": (
        *("attention", "lstm", "gru", "conv", "conv_dilated"),
        *("linformer", "reformer", "longformer", "sparse"),
    ),
}


def knows(section: ModelConfig | TrainConfig) -> bool:
    """Return whether the fast forms may stand in for the plain ones under these settings."""
    is_patched = isinstance(section, ModelConfig) and has_patched_methods()
    return is_on() and not is_patched and not unknown_settings(section)


def unknown_settings(section: ModelConfig | TrainConfig) -> list[str]:
    """Return the keys that are not at their defaults, and that the fast forms do not know."""
    return [
        key
        for key, value in section.model_dump(exclude_defaults=True).items()
        if key not in _KNOWN_KEYS and value not in _KNOWN_CHOICES.get(key, ())
        if key not in section.plugins  # a plug-in takes a part's place, and is called as it is
    ]


def add_and_norm(x: Tensor, y: Tensor, dropout: Dropout, norm: Any) -> Tensor | None:
    """Return `norm(x + dropout(y))` from one C kernel, or None."""
    if not (is_stock_norm(norm) and is_stock(dropout, Dropout)):
        return None
    if x.dtype != torch.float32 or not kernels.usable(y):
        return None
    is_centred = isinstance(norm, nn.LayerNorm)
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
    if not is_stock(dropout, Dropout):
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
    if not (is_stock(dropout, Dropout) and fused_attention.pays(q, longest)):
        return None
    return fused_attention.in_groups(q, kv, groups, heads, dropout.active_p)


def top_logits(
    states: Tensor, weight: Tensor, first: int, k: int
) -> tuple[Tensor, Tensor, Tensor] | None:
    """Return the log-sum-exp of each row of logits, and its k best with their ids; or None.

    The logits are `states @ weight.T`, and the best are chosen from the id `first` on.
    """
    if kernels.multiplies(states, weight):
        return kernels.projected_top(states, weight, first, k)
    return kernels.top_logits(states @ weight.T, first, k) if k and kernels.usable(states) else None


def compile_layers(model: Any) -> None:
    """Compile layer by layer, so that the layers of a stack share one compilation."""
    for layer in (*model.encoder, *model.decoder):
        layer.compile(dynamic=True)
