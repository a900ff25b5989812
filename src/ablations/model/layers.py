"""The encoder and decoder layers (sections 3.1 to 3.3). Activations are (tokens, d_model)."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn

from ablations.config.schema import ModelConfig
from ablations.model.attend import Reach
from ablations.model.mixers.attention import MultiHeadAttention
from ablations.model.mixers.base import projection
from ablations.model.mixers.choice import encoder_mixer
from ablations.model.packing import Layout
from ablations.model.residual import Residual

Sublayer = Callable[[Tensor], Tensor]


class FeedForward(nn.Module):
    """Equation 2."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.inner = projection(config.d_model, config.d_ff)
        self.out = projection(config.d_ff, config.d_model, gain=config.output_gain)

    def forward(self, x: Tensor) -> Tensor:
        return self.out(self.inner(x).relu_())


class EncoderLayer(nn.Module):
    """`depth` is the number of layers below this one."""

    def __init__(self, config: ModelConfig, depth: int = 0) -> None:
        super().__init__()
        self.self_attention = encoder_mixer(config, depth)
        """Or the layer type that takes its place."""
        self.feed_forward = FeedForward(config)
        self.residuals = nn.ModuleList(Residual(config) for _ in range(2))

    def forward(self, x: Tensor, source: Layout) -> Tensor:
        x = self.residuals[0](x, partial(self.self_attention, layout=source))
        return self.residuals[1](x, self.feed_forward)


class DecoderLayer(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        reach = Reach.of(config.window_of("decoder"), causal=True)
        self.self_attention = MultiHeadAttention(config, reach)
        self.cross_attention = MultiHeadAttention(config, Reach())
        self.feed_forward = FeedForward(config)
        self.residuals = nn.ModuleList(Residual(config) for _ in range(3))

    def forward(self, x: Tensor, target: Layout, memory: Tensor, source: Layout) -> Tensor:
        kv = self.cross_attention.key_value(memory)
        return self.stack(
            x,
            partial(self.self_attention, layout=target),
            partial(self.cross_attention.read, queries=target, kv=kv, keys=source),
        )

    def stack(self, x: Tensor, read_target: Sublayer, read_source: Sublayer) -> Tensor:
        """The three sub-layers. Decoding passes attentions that use its cache."""
        x = self.residuals[0](x, read_target)
        x = self.residuals[1](x, read_source)
        return self.residuals[2](x, self.feed_forward)
