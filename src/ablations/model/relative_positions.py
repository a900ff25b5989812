"""Forms of equation 1 that know how far a key is from its query: ALiBi, and Shaw's.

Each is called as (Q, K, V, mask), in the shapes of `scaled_dot_product_attention`.
"""

import math

import torch
from torch import Tensor, nn

from ablations.config.schema import ModelConfig
from ablations.model import fast


def offsets(Q: Tensor, K: Tensor) -> Tensor:
    """Return (L, L'): key j's position minus query i's.

    The last query stands at the last key, which also holds for the one query of a cached step.
    """
    keys = torch.arange(K.shape[-2], device=K.device)
    return keys - keys[-Q.shape[-2] :, None]


class Alibi(nn.Module):
    """Attention with linear biases (Press et al., 2022): head m subtracts |i − j| / 2^(8m/h)."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.dropout = fast.Dropout(config.attention_dropout)

    def forward(self, Q: Tensor, K: Tensor, V: Tensor, mask: Tensor) -> Tensor:
        heads, d_k = Q.shape[1], Q.shape[-1]
        slopes = 2 ** (-8 * torch.arange(1, heads + 1).to(Q) / heads)
        bias = torch.where(mask, -slopes[:, None, None] * offsets(Q, K).abs(), -torch.inf)
        scores = (Q / math.sqrt(d_k)) @ K.mT + bias
        return self.dropout(scores.softmax(dim=-1)) @ V


class ShawAttention(nn.Module):
    """Relative positions (Shaw et al., 2018): each clipped offset adds to the key and the value.

    A layer's heads share its two tables.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.limit = config.max_relative
        self.keys, self.values = (
            nn.Parameter(nn.init.xavier_uniform_(torch.empty(2 * self.limit + 1, size)))
            for size in config.head_sizes
        )
        self.dropout = fast.Dropout(config.attention_dropout)

    def forward(self, Q: Tensor, K: Tensor, V: Tensor, mask: Tensor) -> Tensor:
        rows = offsets(Q, K).clamp(-self.limit, self.limit) + self.limit
        a_K, a_V = (nn.functional.embedding(rows, table) for table in (self.keys, self.values))
        Q = Q / math.sqrt(Q.shape[-1])
        scores = Q @ K.mT + torch.einsum("bhid,ijd->bhij", Q, a_K)
        weights = self.dropout((scores + torch.where(mask, 0.0, -torch.inf)).softmax(dim=-1))
        return weights @ V + torch.einsum("bhij,ijd->bhid", weights, a_V)
