"""Multi-head attention (section 3.2.2), and what its cheaper relatives share with it."""

import torch
from torch import Tensor

from ablations.config.schema import ModelConfig
from ablations.model.attend import Reach, attend, attend_banded, attend_explicit
from ablations.model.mixers.base import Mixer, projection
from ablations.model.packing import Layout
from ablations.model.rotary import rotate

# What one Xavier-uniform matrix for queries, keys and values gives each of them at base, as in
# torch's own layers. With a gain of 1, short post-norm runs learn far more slowly.
_QKV_GAIN = 2**-0.5


class Attention(Mixer):
    """The projections. Keys and values are projected apart from the queries, to be cached."""

    weighs_positions = True
    """Whether an output is a weighted mean of the positions' own values."""

    def __init__(self, config: ModelConfig, *, own_keys: bool = True) -> None:
        super().__init__()
        h, (d_k, d_v) = config.heads, config.head_sizes
        self.heads, self.rotary = h, config.positions == "rotary"
        self.dropout = config.attention_dropout
        self.query = projection(config.d_model, h * d_k, gain=_QKV_GAIN)
        if own_keys:
            self.key_value = projection(config.d_model, h * d_k, h * d_v, gain=_QKV_GAIN)
        else:
            self.value = projection(config.d_model, h * d_v, gain=_QKV_GAIN)
        self.out = projection(h * d_v, config.d_model, gain=config.output_gain)

    @property
    def rate(self) -> float:
        """Of dropout on the weights, just now."""
        return self.dropout if self.training else 0.0

    def project(self, x: Tensor, position: Tensor) -> tuple[Tensor, Tensor]:
        q, kv = self.query(x), self.key_value(x)
        if not self.rotary:
            return q, kv
        k, v = kv.tensor_split([q.shape[1]], dim=1)
        q, k = (rotate(each, position, self.heads) for each in (q, k))
        return q, torch.cat([k, v], dim=1)


class MultiHeadAttention(Attention):
    """Called, it is self-attention over every position within `reach`."""

    def __init__(self, config: ModelConfig, reach: Reach) -> None:
        super().__init__(config)
        self.reach = reach

    def mix(self, q: Tensor, kv: Tensor, layout: Layout) -> Tensor:
        if self.fused:
            return attend(q, kv, layout, layout, self.heads, self.reach, self.rate)
        if self.reach.before is None:
            return attend_explicit(q, kv, layout, layout, self.heads, self.reach, self.rate)
        return attend_banded(q, kv, layout, self.heads, self.reach, self.rate, fused=False)

    def read(self, x: Tensor, queries: Layout, kv: Tensor, keys: Layout) -> Tensor:
        """Attention over all of the keys and values `kv`, which are already projected."""
        return self.out(attend(self.query(x), kv, queries, keys, self.heads, Reach(), self.rate))
