"""Running the decoder one position at a time, with cached keys and values.

Shapes: N live hypotheses, grouped by sentence; t positions that the newest one can see.
"""

from functools import partial
from typing import cast

import torch
from torch import Tensor

from ablations.model.attend import attend_to_rows
from ablations.model.layers import DecoderLayer
from ablations.model.packing import Layout, Packed
from ablations.model.transformer import Transformer


class _Cache:
    """The keys and values of earlier positions, in a table a layer.

    A hypothesis is a list of rows, so reordering a beam copies only those lists.
    """

    def __init__(self, like: list[Tensor], hypotheses: int) -> None:
        self.tables = [kv[:0] for kv in like]
        self.rows = torch.empty(hypotheses, 0, dtype=torch.int64, device=like[0].device)
        """(N, t)."""
        self.newest = slice(0, 0)

    def extend(self, parents: Tensor, past: int) -> None:
        """Give each hypothesis the last `past` rows of its parent, and a new one to fill."""
        rows, used, count = (
            self.rows[parents, self.rows.shape[1] - past :],
            self.newest.stop,
            len(parents),
        )
        if used + count > len(self.tables[0]):  # move on to new tables, without the dead rows
            live, rows = rows.unique(return_inverse=True)
            used = len(live)
            for depth, old in enumerate(self.tables):
                self.tables[depth] = old.new_empty(2 * used + 16 * count, old.shape[1])
                torch.index_select(old, 0, live, out=self.tables[depth][:used])
        self.newest = slice(used, used + count)
        new = torch.arange(used, used + count, device=rows.device)
        self.rows = torch.cat([rows, new[:, None]], dim=1)


class CachedDecoder:
    def __init__(self, model: Transformer, source: Packed) -> None:
        self.model, self.source = model, source.layout
        self.layers = cast(list[DecoderLayer], list(model.decoder))
        memory = model.encode(source)
        self.source_kv = [layer.cross_attention.key_value(memory) for layer in self.layers]
        self.sentence = torch.arange(len(self.source.starts) - 1, device=memory.device)
        """(N,) the sentence that each hypothesis translates."""
        self.cache, self.position = _Cache(self.source_kv, len(self.sentence)), 0

    def step(self, parents: Tensor, ids: Tensor) -> Tensor:
        """Extend the hypotheses `parents` by `ids`, and return their last states.

        At first there is one empty hypothesis a sentence. `parents` keeps sentences in order.
        """
        self.sentence = self.sentence[parents]
        per_sentence = self.sentence.bincount(minlength=len(self.source.starts) - 1)
        queries = Layout.of(per_sentence.cpu().numpy()).to(ids.device)
        self.cache.extend(parents, self.layers[0].self_attention.reach.within(self.position)[0])
        position = torch.full_like(ids, self.position)
        x = self.model.embed(ids, position, self.position + 1)
        for depth, (layer, kv) in enumerate(zip(self.layers, self.source_kv, strict=True)):
            read_source = partial(
                layer.cross_attention.read, queries=queries, kv=kv, keys=self.source
            )
            x = layer.stack(x, partial(self._read_target, depth, position), read_source)
        self.position += 1
        return self.model.decoder_norm(x)

    def _read_target(self, depth: int, position: Tensor, x: Tensor) -> Tensor:
        attention, table = self.layers[depth].self_attention, self.cache.tables[depth]
        q, table[self.cache.newest] = attention.project(x, position)
        return attention.out(attend_to_rows(q, table, self.cache.rows, attention.heads))
