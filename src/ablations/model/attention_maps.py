"""The attention weights that a model uses on one sentence pair."""

from functools import partial

import torch
from torch import Tensor

from ablations.model.mixers.efficient import Linformer
from ablations.model.packing import Layout, Packed
from ablations.model.transformer import CrossAttention, SelfAttention, Transformer


@torch.no_grad()
def attention_maps(model: Transformer, source: Packed, target: Packed) -> dict[str, list[Tensor]]:
    """Return each layer's (heads, queries, keys) for `encoder`, `decoder` and `cross`, on the CPU.

    Target query t is the one that predicts piece t; decoder key t is piece t − 1, and key 0 is BOS.
    `encoder` is left out for a layer type that does not weigh positions against each other.
    """
    if len(source.layout.starts) != 2 or len(target.layout.starts) != 2:
        raise ValueError("attention maps are for one sentence pair")
    maps: dict[str, list[Tensor]] = {}

    def keep(kind: str, out: Tensor, heads: int, queries: Layout, keys: Layout) -> None:
        weights = out.unflatten(1, (heads, -1))[: queries.longest, :, : keys.longest]
        maps.setdefault(kind, []).append(weights.transpose(0, 1).float().cpu())

    def on_self_attention(kind: str, attention: SelfAttention, inputs: tuple[Tensor, ...]) -> None:
        layout = (source if kind == "encoder" else target).layout
        q, kv = attention.project(inputs[0], layout.position)
        out = attention.mix(q, _with_one_hot_values(q, kv, attention.heads), layout)
        keep(kind, out, attention.heads, layout, layout)

    def on_cross_attention(attention: CrossAttention, inputs: tuple[Tensor, ...]) -> None:
        x, _, memory, *_ = inputs
        q, kv = attention.query(x), attention.key_value(memory)
        kv = _with_one_hot_values(q, kv, attention.heads)
        out = attention.attend(q, kv, target.layout, source.layout)
        keep("cross", out, attention.heads, target.layout, source.layout)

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


def _with_one_hot_values(q: Tensor, kv: Tensor, heads: int) -> Tensor:
    """Replace the values, so that the output of any form of attention is its own weights."""
    one_hot = torch.eye(len(kv), device=kv.device, dtype=kv.dtype)
    return torch.cat([kv[:, : q.shape[1]], one_hot.repeat(1, heads)], dim=1)
