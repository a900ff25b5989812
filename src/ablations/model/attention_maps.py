"""The attention weights that a model uses on one sentence pair."""

from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from ablations.model.attend import Reach, attend
from ablations.model.layers import DecoderLayer
from ablations.model.mixers.attention import Attention
from ablations.model.packing import Packed
from ablations.model.transformer import Transformer


@torch.no_grad()
def attention_maps(model: Transformer, source: Packed, target: Packed) -> dict[str, list[Tensor]]:
    """For `encoder`, `decoder` and `cross`, each layer's (heads, queries, keys), on the CPU.

    Target query t is the one that predicts piece t; decoder key t is piece t − 1, and key 0 is BOS.
    `encoder` is left out for a layer type that does not weigh positions against each other.
    """
    if len(source.layout.starts) != 2 or len(target.layout.starts) != 2:
        raise ValueError("attention maps are for one sentence pair")
    maps: dict[str, list[Tensor]] = {}
    memory: list[Tensor] = []

    def keep(kind: str, heads: int, out: Tensor) -> None:
        queries = (source if kind == "encoder" else target).layout.longest
        keys = (target if kind == "decoder" else source).layout.longest
        weights = out.unflatten(1, (heads, -1))[:queries, :, :keys].transpose(0, 1)
        maps.setdefault(kind, []).append(weights.float().cpu())

    def on_self_attention(kind: str, attention: Attention, inputs: tuple[Tensor]) -> None:
        layout = (source if kind == "encoder" else target).layout
        q, kv = attention.project(inputs[0], layout.position)
        kv = _with_one_hot_values(q, kv, attention.heads)
        keep(kind, attention.heads, attention.mix(q, kv, layout))

    def on_cross_query(heads: int, _: nn.Module, inputs: tuple[Tensor], q: Tensor) -> None:
        kv = _with_one_hot_values(q, memory.pop(), heads)
        keep("cross", heads, attend(q, kv, target.layout, source.layout, heads, Reach()))

    hooks = [
        module.register_forward_pre_hook(partial(on_self_attention, kind))
        for kind, stack in (("encoder", model.encoder), ("decoder", model.decoder))
        for module in (layer.self_attention for layer in stack)
        if isinstance(module, Attention) and module.weighs_positions
    ]
    for cross in (cast(DecoderLayer, layer).cross_attention for layer in model.decoder):
        hooks.append(cross.key_value.register_forward_hook(lambda _, x, kv: memory.append(kv)))
        hooks.append(cross.query.register_forward_hook(partial(on_cross_query, cross.heads)))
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
    """With these values, the output of any form of attention is its own weights."""
    one_hot = torch.eye(len(kv), device=kv.device, dtype=kv.dtype)
    return torch.cat([kv[:, : q.shape[1]], one_hot.repeat(1, heads)], dim=1)
