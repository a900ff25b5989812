"""The Transformer of "Attention Is All You Need" (figure 1), on packed sentences."""

import torch
from torch import Tensor, nn

from ablations.config.schema import ModelConfig
from ablations.config.tokens import BOS, MAX_PIECES
from ablations.model.layers import DecoderLayer, EncoderLayer
from ablations.model.packing import Packed
from ablations.model.residual import dropout, for_matmul


def sinusoids(length: int, d_model: int, device: torch.device) -> Tensor:
    """(length, d_model): sines in the even columns, cosines in the odd ones (section 3.5)."""
    rates = 10000 ** (-torch.arange(0, d_model, 2, device=device) / d_model)
    angles = torch.arange(length, device=device)[:, None] * rates
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)[:, :d_model]


def _embedding(rows: int, d_model: int) -> nn.Embedding:
    table = nn.Embedding(rows, d_model)
    nn.init.normal_(table.weight, std=d_model**-0.5)
    return table


class Transformer(nn.Module):
    """One matrix, `embedding.weight`, embeds both languages and makes the logits (section 3.4)."""

    def __init__(self, config: ModelConfig, vocab_size: int) -> None:
        super().__init__()
        self.config = config
        self.embedding = _embedding(vocab_size, config.d_model)
        self.encoder = nn.ModuleList(EncoderLayer(config, depth) for depth in range(config.layers))
        self.decoder = nn.ModuleList(DecoderLayer(config) for _ in range(config.layers))
        last_norm = nn.LayerNorm if config.norm == "pre" else nn.Identity
        self.encoder_norm, self.decoder_norm = last_norm(config.d_model), last_norm(config.d_model)
        if config.positions == "learned":
            self.positions = _embedding(MAX_PIECES, config.d_model)

    def embed(self, ids: Tensor, position: Tensor, longest: int) -> Tensor:
        """Embeddings plus positions, which all lie below `longest`."""
        x = self.embedding(ids)
        if self.config.positions == "learned":
            # Positions beyond the table share its last row.
            x = x + self.positions(position.clamp(max=MAX_PIECES - 1))
        x = x * self.config.d_model**0.5
        if self.config.positions == "sinusoidal":
            x = x + sinusoids(longest, self.config.d_model, x.device).index_select(0, position)
        return dropout(x, self.config.dropout if self.training else 0.0)

    def encode(self, source: Packed) -> Tensor:
        x = self.embed(source.ids, source.layout.position, source.layout.longest)
        for layer in self.encoder:
            x = layer(x, source.layout)
        return for_matmul(self.encoder_norm(x))

    def forward(self, source: Packed, target: Packed) -> Tensor:
        """(target tokens, d_model): row t has seen the target before t, and predicts token t."""
        memory, layout = self.encode(source), target.layout
        shifted = torch.where(layout.position == 0, BOS, target.ids.roll(1))
        x = self.embed(shifted, layout.position, layout.longest)
        for layer in self.decoder:
            x = layer(x, layout, memory, source.layout)
        return self.decoder_norm(x)

    def logits(self, states: Tensor) -> Tensor:
        return states @ self.embedding.weight.T


def count_parameters(config: ModelConfig, vocab_size: int) -> int:
    """Without allocating them, unless a user's own layer may need real tensors to be built."""
    with torch.device("cpu" if config.has_plugin else "meta"), torch.random.fork_rng(devices=[]):
        return sum(weight.numel() for weight in Transformer(config, vocab_size).parameters())
