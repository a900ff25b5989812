"""The attention weights that a model uses on one sentence pair."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ablations.model.mixers.efficient import Linformer
from ablations.model.packing import Packed
from ablations.model.transformer import (
    CrossAttention,
    MultiHeadAttention,
    SelfAttention,
    Transformer,
)


@torch.no_grad()
def attention_maps(model: Transformer, source: Packed, target: Packed) -> dict[str, list[Tensor]]:
    """Return each layer's (heads, queries, keys) for `encoder`, `decoder` and `cross`, on the CPU.

    Target query t is the one that predicts piece t; decoder key t is piece t − 1, and key 0 is BOS.
    `encoder` is left out for a layer type that does not weigh positions against each other.
    """
    if len(source.layout.starts) != 2 or len(target.layout.starts) != 2:
        raise ValueError("attention maps are for one sentence pair")
    maps: dict[str, list[Tensor]] = {}

    def on_self_attention(kind: str, attention: SelfAttention, inputs: tuple[Tensor, ...]) -> None:
        layout = (source if kind == "encoder" else target).layout
        q, kv = attention.project(inputs[0], layout.position)
        weights = _weights(lambda kv: attention.mix(q, kv, layout), kv, attention)
        maps.setdefault(kind, []).append(weights[:, : layout.longest, : layout.longest])

    def on_cross_attention(attention: CrossAttention, inputs: tuple[Any, ...]) -> None:
        x, queries, memory, keys, _ = inputs
        q, kv = attention.queries(x), attention.keys_and_values(memory)
        weights = _weights(lambda kv: attention.attend(q, kv, queries, keys), kv, attention)
        maps.setdefault("cross", []).append(weights[:, : queries.longest, : keys.longest])

    hooks = []
    for kind, stack in (("encoder", model.encoder), ("decoder", model.decoder)):
        for module in stack.modules():
            if isinstance(module, CrossAttention):
                hooks.append(module.register_forward_pre_hook(on_cross_attention))
            elif isinstance(module, SelfAttention) and not isinstance(module, Linformer):
                hooks.append(module.register_forward_pre_hook(partial(on_self_attention, kind)))
    was_training = model.training
    try:
        with torch.compiler.set_stance("force_eager"):
            model.eval()(source, target)
    finally:
        model.train(was_training)
        for hook in hooks:
            hook.remove()
    return maps


def _weights(
    attend: Callable[[Tensor], Tensor], kv: Tensor, attention: MultiHeadAttention
) -> Tensor:
    """Return (heads, queries, keys): how much of each value reaches each output.

    With one-hot values, the output of any form of attention is its own weights, plus whatever it
    gives for zeros. A head has room for d_v keys at a time.
    """
    heads, (d_k, d_v) = attention.heads, attention.head_sizes

    def output(values: Tensor) -> Tensor:
        replaced = torch.cat([kv[:, : heads * d_k], values.repeat(1, heads)], dim=1)
        return attend(replaced).unflatten(1, (heads, d_v)).float()

    one_hot = torch.eye(len(kv), len(kv) + -len(kv) % d_v).to(kv)
    offset = output(kv.new_zeros(len(kv), d_v))
    weights = torch.cat([output(values) - offset for values in one_hot.split(d_v, dim=1)], dim=-1)
    return weights.transpose(0, 1).cpu()
