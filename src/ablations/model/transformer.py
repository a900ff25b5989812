"""The Transformer: section 3 of "Attention Is All You Need", from top to bottom.

Two things differ from the usual code.

A batch is not padded. Its sentences lie end to end, so activations are (tokens, d_model), and a
`Layout` says where each sentence starts. Only attention needs to know, and pads for itself.

A call to `fast` offers a step to a faster form of the lines below it and of all that they call, up
to a whole `Stack`. Those lines run whenever `fast` declines, as it does for any config key, choice
or module that it does not know. So put an edit behind a new key, or try it with ABLATIONS_FAST=0.

What came after the paper stands beside the part that it replaces, behind its key.

Shapes: T tokens, B sentences, L and L' the longest query and key sentences, h heads.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from ablations.config.schema import ModelConfig
from ablations.config.tokens import BOS, MAX_PIECES
from ablations.errors import UserError
from ablations.model import fast, plugins
from ablations.model.cache import KeyValueCache
from ablations.model.numerics import at_least_fp32, to_matmul_dtype
from ablations.model.packing import (
    UNRESTRICTED,
    AttentionPattern,
    KeyRows,
    Layout,
    Packed,
    join_heads,
    split_heads,
)
from ablations.model.relative_positions import Alibi, ShawAttention

# 3.1 Encoder and decoder stacks


def build_norm(config: ModelConfig) -> nn.Module:
    """Build a normalisation. Every one in the model comes from here."""
    match config.norm_type:
        case "layer":
            return nn.LayerNorm(config.d_model, bias=config.bias)
        case "rms":
            return fast.RMSNorm(config.d_model, eps=1e-5)
    return plugins.PositionWise(config, "model.norm_type")


class Residual(nn.Module):
    """LayerNorm(x + Dropout(Sublayer(x))), or x + Dropout(Sublayer(LayerNorm(x))) with pre-norm.

    The residual stream `x` stays in fp32 when the sub-layers run in bf16.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.norm = build_norm(config)
        self.dropout = fast.Dropout(config.dropout)
        self.pre_norm = config.norm == "pre"
        self.fast = fast.knows(config)

    def forward(self, x: Tensor, sublayer: Callable[..., Tensor], *inputs: object) -> Tensor:
        if self.fast and (out := fast.sublayer(self, x, sublayer, *inputs)) is not None:
            return out
        if self.pre_norm:
            return x + self.dropout(sublayer(to_matmul_dtype(self.norm(x)), *inputs))
        y = sublayer(to_matmul_dtype(x), *inputs)
        if self.fast and (out := fast.add_and_norm(x, y, self.dropout, self.norm)) is not None:
            return out
        return self.norm(x + self.dropout(y))


class EncoderLayer(nn.Module):
    """Self-attention, then a feed-forward network. `depth` counts the layers below this one."""

    def __init__(self, config: ModelConfig, depth: int = 0) -> None:
        super().__init__()
        if config.encoder_layer == "attention":
            pattern = AttentionPattern.of(config.window_of("encoder"), causal=False)
            self.self_attention: nn.Module = SelfAttention(config, pattern)
        else:
            from ablations.model.mixers import build_mixer  # the mixers build on this file

            self.self_attention = build_mixer(config, depth)
        self.feed_forward = build_feed_forward(config)
        self.residuals = nn.ModuleList(Residual(config) for _ in range(2))

    def forward(self, x: Tensor, source: Layout) -> Tensor:
        x = self.residuals[0](x, self.self_attention, source)
        return self.residuals[1](x, self.feed_forward)


class DecoderLayer(nn.Module):
    """Causal self-attention, attention over the encoder's output, then a feed-forward network."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        pattern = AttentionPattern.of(config.window_of("decoder"), causal=True)
        self.self_attention = SelfAttention(config, pattern)
        self.cross_attention = CrossAttention(config)
        self.feed_forward = build_feed_forward(config)
        self.residuals = nn.ModuleList(Residual(config) for _ in range(3))

    def forward(
        self, x: Tensor, target: Layout, memory: Tensor, source: Layout, cache: KeyValueCache | None
    ) -> Tensor:
        x = self.residuals[0](x, self.self_attention, target, cache)
        x = self.residuals[1](x, self.cross_attention, target, memory, source, cache)
        return self.residuals[2](x, self.feed_forward)


class Stack(nn.ModuleList):
    """Layers, each of which takes the output of the one below."""

    def forward(self, x: Tensor, *inputs: object) -> Tensor:
        if (out := fast.stack(self, x, *inputs)) is not None:
            return out
        for layer in self:
            x = layer(x, *inputs)
        return x


# 3.2.1 Scaled dot-product attention


def scaled_dot_product_attention(
    Q: Tensor, K: Tensor, V: Tensor, mask: Tensor, dropout: nn.Module
) -> Tensor:
    """Equation 1: Attention(Q, K, V) = softmax(Q Kᵀ / √d_k) V.

    Q is (B, h, L, d_k), K is (B, h, L', d_k) and V is (B, h, L', d_v). The mask broadcasts to
    (B, h, L, L'), and is True where a query may look.
    """
    d_k = Q.shape[-1]
    scores = (Q / math.sqrt(d_k)) @ K.mT + torch.where(mask, 0.0, -torch.inf)
    return dropout(scores.softmax(dim=-1)) @ V


# 3.2.2 Multi-head attention


def projection(inputs: int, *outputs: int, gain: float = 1.0, bias: bool = True) -> nn.Linear:
    """Build one or more Xavier-uniform projections in one matrix, each at its own scale."""
    linear = nn.Linear(inputs, sum(outputs), bias)
    for matrix in linear.weight.detach().split(list(outputs)):
        nn.init.xavier_uniform_(matrix, gain)
    if bias:
        nn.init.zeros_(linear.bias)
    return linear


class MultiHeadAttention(nn.Module):
    """The projections W^Q, W^K, W^V and W^O, and equation 1 for all the heads at once.

    Keys and values share a matrix and a tensor, `kv`, so that beam search caches them together.
    A layer type whose keys are its queries asks for `values_only`.
    """

    def __init__(self, config: ModelConfig, *, values_only: bool = False) -> None:
        super().__init__()
        h, (d_k, d_v) = config.heads, config.head_sizes
        self.heads, self.kv_heads, self.head_sizes = h, config.kv_heads or h, (d_k, d_v)
        # This is the scale that one Xavier matrix for all three gives, as in torch's own layers.
        # With a gain of 1, short post-norm runs learn far more slowly.
        from_x = partial(projection, config.d_model, gain=2**-0.5, bias=config.bias)
        self.query = from_x(h * d_k)
        if values_only:
            self.value = from_x(h * d_v)
        else:
            self.key_value = from_x(self.kv_heads * d_k, self.kv_heads * d_v)
        self.out = projection(h * d_v, config.d_model, gain=config.output_gain, bias=config.bias)
        self.qk_norm = config.qk_norm
        if self.qk_norm:
            self.query_norm, self.key_norm = (fast.RMSNorm(d_k, eps=1e-5) for _ in range(2))
        self.dropout = fast.Dropout(config.attention_dropout)
        # A module that is called as (Q, K, V, mask) may take the place of equation 1.
        self.own_equation: nn.Module | None = (
            plugins.Attention(config) if config.attention else None
        )
        self.fast = fast.knows(config)

    def queries(self, x: Tensor) -> Tensor:
        """Return q, which is (T, h·d_k)."""
        q = self.query(x)
        if self.qk_norm:
            return self.query_norm(at_least_fp32(q).unflatten(1, (self.heads, -1))).to(q).flatten(1)
        return q

    def keys_and_values(self, x: Tensor) -> Tensor:
        """Return kv, which is (T, h·d_k + h·d_v). With grouped queries, neighbours share a head."""
        kv = self.key_value(x)
        if not self.qk_norm and self.kv_heads == self.heads:
            return kv
        widths = [self.kv_heads * size for size in self.head_sizes]
        k, v = (part.unflatten(1, (self.kv_heads, 1, -1)) for part in kv.split(widths, dim=1))
        if self.qk_norm:
            k = self.key_norm(at_least_fp32(k)).to(v)
        group = self.heads // self.kv_heads
        return torch.cat([part.expand(-1, -1, group, -1).flatten(1) for part in (k, v)], dim=1)

    def attend(
        self,
        q: Tensor,
        kv: Tensor,
        queries: Layout,
        keys: Layout | KeyRows,
        pattern: AttentionPattern = UNRESTRICTED,
    ) -> Tensor:
        """Return Concat(head_1, …, head_h), from q (T, h·d_k) and kv (T', h·d_k + h·d_v)."""
        if self.fast and self.own_equation is None:
            out = fast.attention(q, kv, queries, keys, self.heads, pattern, self.dropout)
            if out is not None:
                return out
        with torch.autocast(q.device.type, enabled=False):  # small bf16 products are slow
            padded = queries.pad(at_least_fp32(q)), keys.pad(at_least_fp32(kv))
            Q, K, V = split_heads(*padded, self.heads)
            if self.own_equation is None:
                heads = scaled_dot_product_attention(Q, K, V, pattern.mask(keys), self.dropout)
            else:
                heads = self.own_equation(Q, K, V, pattern.mask(keys))
        return queries.unpad(join_heads(heads)).to(q.dtype)


# 3.2.3 Applications of attention in our model


class SelfAttention(MultiHeadAttention):
    """Each position attends to the positions of its own sentence that `pattern` allows."""

    def __init__(
        self,
        config: ModelConfig,
        pattern: AttentionPattern = UNRESTRICTED,
        *,
        values_only: bool = False,
    ) -> None:
        super().__init__(config, values_only=values_only)
        self.pattern = pattern
        self.rotary = config.positions == "rotary"
        if config.positions == "alibi":
            self.own_equation = Alibi(config)
        elif config.positions == "relative":
            self.own_equation = ShawAttention(config)

    def project(self, x: Tensor, position: Tensor) -> tuple[Tensor, Tensor]:
        q, kv = self.queries(x), self.keys_and_values(x)
        if not self.rotary:
            return q, kv
        if self.fast and (turned := fast.rotate(q, kv, position, self.heads)):
            return turned
        k, v = kv.tensor_split([q.shape[1]], dim=1)
        q, k = rotate(q, position, self.heads), rotate(k, position, self.heads)
        return q, torch.cat([k, v], dim=1)

    def mix(self, q: Tensor, kv: Tensor, layout: Layout) -> Tensor:
        """Exchange information between positions. Cheaper kinds of attention override this."""
        return self.attend(q, kv, layout, layout, self.pattern)

    def forward(self, x: Tensor, layout: Layout, cache: KeyValueCache | None = None) -> Tensor:
        if cache is None:
            return self.out(self.mix(*self.project(x, layout.position), layout))
        q, kv = self.project(x, cache.position)
        return self.out(self.attend(q, cache.append(self, kv), cache.queries, cache.keys))


class CrossAttention(MultiHeadAttention):
    """Each target position attends to the encoder's output, `memory`, for its source sentence."""

    def forward(
        self, x: Tensor, target: Layout, memory: Tensor, source: Layout, cache: KeyValueCache | None
    ) -> Tensor:
        kv = cache.once(self.keys_and_values, memory) if cache else self.keys_and_values(memory)
        return self.out(self.attend(self.queries(x), kv, target, source))


# 3.3 Position-wise feed-forward networks


class Gate(nn.Module):
    """A gated linear unit (Shazeer, 2020): half of its input, activated, times the other half."""

    def __init__(self, activation: nn.Module) -> None:
        super().__init__()
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        gate, value = x.chunk(2, dim=-1)
        return self.activation(gate) * value


ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": lambda: nn.ReLU(inplace=True),
    "gelu": nn.GELU,
    "swiglu": lambda: Gate(nn.SiLU()),
    "geglu": lambda: Gate(nn.GELU()),
}


def build_feed_forward(config: ModelConfig) -> nn.Module:
    if config.feed_forward:
        return plugins.PositionWise(config, "model.feed_forward")
    return FeedForward(config)


class FeedForward(nn.Module):
    """Equation 2: FFN(x) = max(0, x W_1 + b_1) W_2 + b_2."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        d_model, d_ff = config.d_model, config.d_ff
        self.inner = projection(d_model, *[d_ff] * (1 + config.is_gated), bias=config.bias)
        self.activation = ACTIVATIONS[config.activation]()
        self.out = projection(d_ff, d_model, gain=config.output_gain, bias=config.bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.out(self.activation(self.inner(x)))


# 3.4 Embeddings and softmax


def embedding_table(rows: int, d_model: int) -> nn.Embedding:
    """Build a table whose rows have unit variance once they are multiplied by √d_model."""
    table = nn.Embedding(rows, d_model)
    nn.init.normal_(table.weight, std=d_model**-0.5)
    return table


# 3.5 Positional encoding


def sinusoids(length: int, d_model: int, device: torch.device) -> Tensor:
    """Return (length, d_model), with sines in the even columns and cosines in the odd ones."""
    frequencies = 10000 ** (-torch.arange(0, d_model, 2, device=device) / d_model)
    angles = torch.arange(length, device=device)[:, None] * frequencies
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)[:, :d_model]


def rotate(x: Tensor, position: Tensor, heads: int) -> Tensor:
    """Apply rotary positions (Su et al., 2021) to queries or keys, which are (T, h·d_k).

    Pair i is a head's numbers i and i + pairs, and is rotated by position / 10000^(i / pairs).
    With an odd d_k, the last number stays as it is.
    """
    by_head = at_least_fp32(x).unflatten(1, (heads, -1))
    pairs, odd = divmod(by_head.shape[-1], 2)
    frequencies = 10000 ** (-torch.arange(pairs, device=x.device, dtype=by_head.dtype) / pairs)
    angles = position[:, None, None] * frequencies
    cos, sin = angles.cos(), angles.sin()
    a, b, rest = by_head.split([pairs, pairs, odd], dim=-1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos, rest], dim=-1).flatten(1).to(x.dtype)


# Figure 1


class Transformer(nn.Module):
    """The whole model. One matrix embeds both languages and makes the logits (section 3.4).

    Untied, `embedding` is the target's alone.
    """

    def __init__(self, config: ModelConfig, vocab_size: int) -> None:
        super().__init__()
        self.config = config
        self.embedding = embedding_table(vocab_size, config.d_model)
        self.dropout = fast.Dropout(config.dropout)
        encoder_layers, decoder_layers = config.depths
        self.encoder = Stack(EncoderLayer(config, depth) for depth in range(encoder_layers))
        self.decoder = Stack(DecoderLayer(config) for _ in range(decoder_layers))
        self.encoder_norm = build_norm(config) if config.norm == "pre" else nn.Identity()
        self.decoder_norm = build_norm(config) if config.norm == "pre" else nn.Identity()
        if config.positions == "learned":
            self.positions = embedding_table(MAX_PIECES, config.d_model)
        if config.tie != "all":
            self.source_embedding = embedding_table(vocab_size, config.d_model)
        if config.tie == "none":
            self.output_embedding = embedding_table(vocab_size, config.d_model)
        self.fast = fast.knows(config) and type(self) is Transformer

    @property
    def output_weight(self) -> Tensor:
        """This (vocabulary, d_model) matrix makes the logits."""
        return (self.output_embedding if self.config.tie == "none" else self.embedding).weight

    def embed(self, ids: Tensor, position: Tensor, longest: int, *, source: bool = False) -> Tensor:
        """Return the embeddings plus their positions, which all lie below `longest`."""
        table = self.source_embedding if source and self.config.tie != "all" else self.embedding
        if self.fast and (out := fast.embed(self, table, ids, position, longest)) is not None:
            return out
        x = table(ids)
        if self.config.positions == "learned":  # positions beyond the table share its last row
            x = x + self.positions(position.clamp(max=MAX_PIECES - 1))
        x = x * math.sqrt(self.config.d_model)
        if self.config.positions == "sinusoidal":
            x = x + sinusoids(longest, self.config.d_model, x.device).index_select(0, position)
        return self.dropout(x)

    def encode(self, source: Packed) -> Tensor:
        x = self.embed(source.ids, source.layout.position, source.layout.longest, source=True)
        return to_matmul_dtype(self.encoder_norm(self.encoder(x, source.layout)))

    def decode(
        self, x: Tensor, target: Layout, memory: Tensor, source: Layout, cache: KeyValueCache | None
    ) -> Tensor:
        return self.decoder_norm(self.decoder(x, target, memory, source, cache))

    def forward(self, source: Packed, target: Packed) -> Tensor:
        """Return (T, d_model). Row t has seen the target before t, and predicts piece t."""
        memory, layout = self.encode(source), target.layout
        shifted_right = torch.where(layout.position == 0, BOS, target.ids.roll(1))
        x = self.embed(shifted_right, layout.position, layout.longest)
        return self.decode(x, layout, memory, source.layout, cache=None)

    def logits(self, states: Tensor) -> Tensor:
        return states @ self.output_weight.T


def count_parameters(config: ModelConfig, vocab_size: int) -> int:
    """Count them without allocating them, in one layer of each stack."""

    def size(module: nn.Module) -> int:
        return sum(weight.numel() for weight in module.parameters())

    shallow = config.model_copy(update={"encoder_layers": 1, "decoder_layers": 1})
    try:
        with torch.device("meta"):
            model = Transformer(shallow, vocab_size)
    except UserError:  # a plug-in may need real tensors
        with torch.random.fork_rng(devices=[]):
            model = Transformer(shallow, vocab_size)
    stacks = zip((model.encoder, model.decoder), config.depths, strict=True)
    return size(model) + sum((layers - 1) * size(stack) for stack, layers in stacks)
