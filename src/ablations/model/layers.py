"""The encoder and decoder layers (sections 3.1 to 3.3). Activations are (tokens, d_model)."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn

from ablations.config.schema import ModelConfig
from ablations.model.attend import Reach, attend
from ablations.model.packing import Layout
from ablations.model.residual import Residual

Sublayer = Callable[[Tensor], Tensor]


# What one Xavier-uniform matrix for queries, keys and values gives each of them at base, as in
# torch's own layers. With a gain of 1, short post-norm runs learn far more slowly.
_QKV_GAIN = 2**-0.5


def _projection(inputs: int, *outputs: int, gain: float = 1.0) -> nn.Linear:
    """One or more Xavier-uniform projections in one matrix; none affects another's scale."""
    linear = nn.Linear(inputs, sum(outputs))
    for matrix in linear.weight.detach().split(list(outputs)):
        nn.init.xavier_uniform_(matrix, gain)
    nn.init.zeros_(linear.bias)
    return linear


class MultiHeadAttention(nn.Module):
    """Section 3.2.2. Keys and values are projected apart from the queries, to be cached."""

    def __init__(self, config: ModelConfig, reach: Reach) -> None:
        super().__init__()
        h, (d_k, d_v) = config.heads, config.head_sizes
        self.heads, self.reach = h, reach
        self.query = _projection(config.d_model, h * d_k, gain=_QKV_GAIN)
        self.key_value = _projection(config.d_model, h * d_k, h * d_v, gain=_QKV_GAIN)
        self.out = _projection(h * d_v, config.d_model, gain=config.output_gain)

    def forward(self, x: Tensor, layout: Layout) -> Tensor:
        """Self-attention."""
        q, kv = self.query(x), self.key_value(x)
        return self.out(attend(q, kv, layout, layout, self.heads, self.reach))

    def read(self, x: Tensor, queries: Layout, kv: Tensor, keys: Layout) -> Tensor:
        """Attention over all of the keys and values `kv`, which are already projected."""
        return self.out(attend(self.query(x), kv, queries, keys, self.heads, Reach()))


class FeedForward(nn.Module):
    """Equation 2."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.inner = _projection(config.d_model, config.d_ff)
        self.out = _projection(config.d_ff, config.d_model, gain=config.output_gain)

    def forward(self, x: Tensor) -> Tensor:
        return self.out(self.inner(x).relu_())


class EncoderLayer(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.self_attention = MultiHeadAttention(config, Reach.of(config.window, causal=False))
        self.feed_forward = FeedForward(config)
        self.residuals = nn.ModuleList(Residual(config) for _ in range(2))

    def forward(self, x: Tensor, source: Layout) -> Tensor:
        x = self.residuals[0](x, partial(self.self_attention, layout=source))
        return self.residuals[1](x, self.feed_forward)


class DecoderLayer(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.self_attention = MultiHeadAttention(config, Reach.of(config.window, causal=True))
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
