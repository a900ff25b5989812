"""Rotary positions: queries and keys are turned, so that their product depends on distance."""

import torch
from torch import Tensor

from ablations.model.dot_product import at_least_fp32


def rotate(x: Tensor, position: Tensor, heads: int) -> Tensor:
    """Turn pair i of each head in (T, h·d_k) by position / 10000^(i / pairs).

    Pair i is the head's numbers i and i + pairs. With an odd d_k, the last number stays as it is.
    """
    by_head = at_least_fp32(x).unflatten(1, (heads, -1))
    pairs, odd = divmod(by_head.shape[-1], 2)
    rates = 10000 ** (-torch.arange(pairs, device=x.device, dtype=by_head.dtype) / pairs)
    angles = position[:, None, None] * rates
    cos, sin = angles.cos(), angles.sin()
    a, b, rest = by_head.split([pairs, pairs, odd], dim=-1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos, rest], dim=-1).flatten(1).to(x.dtype)
