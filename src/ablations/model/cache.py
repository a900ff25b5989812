"""The keys and values that beam search keeps from step to step.

Shapes: N live hypotheses, and the t positions that each one's newest token can see.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from ablations.model.packing import AttentionPattern, KeyRows, Layout


class KeyValueCache:
    """Each self-attention has a table of keys and values, and a hypothesis is a list of its rows.

    Reordering a beam therefore copies only those lists.
    """

    position: Tensor
    """(N,): the position of the newest tokens."""
    queries: Layout
    """Each hypothesis has one query."""

    def __init__(self, hypotheses: int, pattern: AttentionPattern, device: torch.device) -> None:
        self.keys = KeyRows(torch.empty(hypotheses, 0, dtype=torch.int64, device=device))
        self.tables: dict[nn.Module, Tensor] = {}
        self.length = 0
        self._pattern = pattern
        self._capacity = 0
        self.newest = slice(0, 0)
        self._projected: dict[Callable[[Tensor], Tensor], Tensor] = {}

    def advance(self, parents: Tensor) -> None:
        """Give each new hypothesis the rows of its parent that it can see, and one to fill."""
        visible, _ = self._pattern.limits(self.length)
        rows = self.keys.rows[parents, self.keys.longest - visible :]
        used, count = self.newest.stop, len(parents)
        if used + count > self._capacity:  # move to new tables, without the dead rows
            live, rows = rows.unique(return_inverse=True)
            used = len(live)
            self._capacity = 2 * used + 16 * count
            for attention, old in self.tables.items():
                self.tables[attention] = old.new_empty(self._capacity, old.shape[1])
                torch.index_select(old, 0, live, out=self.tables[attention][:used])
        self.newest = slice(used, used + count)
        new_rows = torch.arange(used, used + count, device=rows.device)
        self.keys = KeyRows(torch.cat([rows, new_rows[:, None]], dim=1))
        self.queries = Layout.of(np.ones(count)).to(rows.device)
        self.position = torch.full_like(parents, self.length)
        self.length += 1

    def append(self, attention: nn.Module, kv: Tensor) -> Tensor:
        """Store the newest tokens' keys and values, and return the table that `keys` refers to."""
        table = self.table(attention, kv.shape[1], kv)
        table[self.newest] = kv
        return table

    def table(self, attention: nn.Module, width: int, like: Tensor) -> Tensor:
        """Return an attention's table, which has rows for the newest tokens."""
        if attention not in self.tables:
            self.tables[attention] = like.new_empty(self._capacity, width)
        return self.tables[attention]

    def once(self, projection: Callable[[Tensor], Tensor], memory: Tensor) -> Tensor:
        """Return `projection(memory)`, which is the same at every step."""
        if projection not in self._projected:
            self._projected[projection] = projection(memory)
        return self._projected[projection]
