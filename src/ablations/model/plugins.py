"""A user's own modules in the model. Each wrapper gives one the shapes that the manual promises."""

from typing import Any

import torch
from torch import Tensor, nn

from ablations.config import plugins
from ablations.config.schema import ModelConfig
from ablations.errors import UserError
from ablations.model.packing import Layout


class Plugin(nn.Module):
    """This holds the module that a dotted key names, as `layer`."""

    def __init__(self, config: ModelConfig, key: str) -> None:
        super().__init__()
        self.key, self.reference = key, config.plugins[key.partition(".")[2]]
        self.layer = plugins.build(config, key, nn.Module, config.resolved())
        if any(map(nn.parameter.is_lazy, self.layer.parameters())):
            raise self.refusal("it has a lazy module; give that its sizes")

    def refusal(self, problem: str) -> UserError:
        return plugins.refusal(self.reference, problem, f'"{self.key}"')

    def checked(self, out: Any, shape: torch.Size | tuple[int, ...]) -> Tensor:
        """Refuse another shape, which might broadcast, or let a kernel read past its end."""
        if not isinstance(out, Tensor) or out.shape != shape:
            found = tuple(out.shape) if isinstance(out, Tensor) else f"a {type(out).__name__}"
            raise self.refusal(f"it returned {found}; return one tensor of shape {tuple(shape)}")
        return out


class Mixer(Plugin):
    """A layer type, which is called as `layer(x, mask)` on a padded batch.

    `x` and the result are (batch, length, d_model); `mask` is (batch, length) and True at tokens;
    `x` is 0 at padding.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config, "model.encoder_layer")

    def forward(self, x: Tensor, layout: Layout) -> Tensor:
        mask = layout.token_mask()
        padded = layout.pad(x).masked_fill(~mask[..., None], 0)
        return layout.unpad(self.checked(self.layer(padded, mask), padded.shape)).to(x.dtype)


class PositionWise(Plugin):
    """A feed-forward block or a norm, which is called on (tokens, d_model)."""

    def forward(self, x: Tensor) -> Tensor:
        return self.checked(self.layer(x), x.shape).to(x.dtype)


class Attention(Plugin):
    """Equation 1. The mask is (batch, heads, queries, keys), and True where a query may look."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config, "model.attention")

    def forward(self, Q: Tensor, K: Tensor, V: Tensor, mask: Tensor) -> Tensor:
        out = self.layer(Q, K, V, mask.expand(*Q.shape[:3], K.shape[2]))
        return self.checked(out, (*Q.shape[:3], V.shape[3]))
