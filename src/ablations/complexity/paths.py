"""How far a signal travels from a sentence's first input to its last output.

What is passed on is whether a position depends on the first input, never how strongly: through
many layers or steps a gradient underflows to 0, and the path would seem to be cut.
"""

import itertools
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.functional import jvp

from ablations.model.mixers.classic import Recurrent, State
from ablations.model.packing import Layout
from ablations.model.transformer import EncoderLayer


def path_length(layer_at: Callable[[int], EncoderLayer], n: int, d: int) -> int:
    """In stacked layers, or in steps for a recurrence. `layer_at(depth)` gives an unfused layer."""
    layout, reached = Layout.of([n]), torch.arange(n) == 0
    for depth in itertools.count():
        layer = layer_at(depth).eval().requires_grad_(False)
        if isinstance(layer.self_attention, Recurrent):
            return _steps(layer.self_attention, layout, d)
        # A fresh push at each position reached so far. A hidden key has a weight of exactly 0.
        push = torch.randn(n, d) * reached[:, None]
        reached = jvp(partial(layer, source=layout), torch.randn(n, d), push)[1].any(dim=1)
        if reached[-1] or depth > 4 * n:
            break
    if not reached[-1]:
        raise ValueError("the first input never reaches the last output")
    return depth + 1


def _steps(mixer: Recurrent, layout: Layout, d: int) -> int:
    """A NaN never fades, and a recurrence has no masked products that would spread it falsely."""
    carried, step = Counter[Any](), mixer.step

    def watched_step(network: Any, x: Tensor, state: State) -> State:
        state = step(network, x, state)
        carried[network] += bool(state[0].isnan().any())
        return state

    x = torch.randn(layout.longest, d)
    x[0] = torch.nan
    mixer.step = watched_step  # type: ignore[method-assign]
    if not mixer(x, layout)[-1].isnan().any():
        raise ValueError("the first input never reaches the last output")
    return max(carried.values())
