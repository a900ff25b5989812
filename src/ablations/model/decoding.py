"""Running the decoder one position at a time, with cached keys and values.

Shapes: N live hypotheses, grouped by sentence; t cached positions.
"""

from functools import partial
from typing import cast

import torch
from torch import Tensor

from ablations.model.layers import DecoderLayer
from ablations.model.packing import Layout, Packed
from ablations.model.transformer import Transformer


class CachedDecoder:
    def __init__(self, model: Transformer, source: Packed) -> None:
        self.model, self.source = model, source.layout
        self.layers = cast(list[DecoderLayer], list(model.decoder))
        memory = model.encode(source)
        self.source_kv = [layer.cross_attention.key_value(memory) for layer in self.layers]
        sentences = len(self.source.starts) - 1
        self.target_kv = [kv.new_empty(sentences, 0, kv.shape[1]) for kv in self.source_kv]
        """(N, t, width) a layer. With a window, t stays within it."""
        self.sentence = torch.arange(sentences, device=memory.device)
        """(N,) the sentence that each hypothesis translates."""
        self.position = 0

    def step(self, parents: Tensor, ids: Tensor) -> Tensor:
        """Extend the hypotheses `parents` by `ids`, and return the logits of what follows.

        At first there is one empty hypothesis a sentence. `parents` keeps sentences in order.
        """
        device, count = ids.device, len(ids)
        self.sentence = self.sentence[parents]
        per_sentence = self.sentence.bincount(minlength=len(self.source.starts) - 1)
        by_sentence = Layout.of(per_sentence.cpu().numpy()).to(device)
        past, _ = self.layers[0].self_attention.reach.within(self.position)
        newest, so_far = (Layout.of([length] * count).to(device) for length in (1, past + 1))

        def read_target(x: Tensor, depth: int) -> Tensor:
            attention, old = self.layers[depth].self_attention, self.target_kv[depth]
            kv = self.target_kv[depth] = old.new_empty(count, past + 1, old.shape[2])
            torch.index_select(old[:, old.shape[1] - past :], 0, parents, out=kv[:, :past])
            kv[:, past] = attention.key_value(x)
            return attention.read(x, newest, kv.flatten(0, 1), so_far)

        x = self.model.embed(ids, torch.full_like(ids, self.position), self.position + 1)
        for depth, (layer, kv) in enumerate(zip(self.layers, self.source_kv, strict=True)):
            read_source = partial(
                layer.cross_attention.read, queries=by_sentence, kv=kv, keys=self.source
            )
            x = layer.stack(x, partial(read_target, depth=depth), read_source)
        self.position += 1
        return self.model.logits(self.model.decoder_norm(x))
