"""The peer that a careful user would write: `nn.Transformer` in a bare loop.

It gets the product's length-sorted batches, fused Adam and flushed denormals, and does none of the
work that the paper's model lacks: no final norms, and no dropout on attention or activations.
"""

import time

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ablations.config.schema import Config
from ablations.config.tokens import BOS, MAX_PIECES, PAD
from ablations.data.batching import Sentences, training_batches
from ablations.model.numerics import set_numerics
from ablations.model.transformer import sinusoids
from ablations.training.optimizers import learning_rate
from benchmarks.workload import Workload


class PlainTransformer(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        m = config.model
        self.embedding = nn.Embedding(config.data.vocab_size, m.d_model)
        nn.init.normal_(self.embedding.weight, std=m.d_model**-0.5)
        self.positions = nn.Buffer(sinusoids(MAX_PIECES, m.d_model, torch.device("cpu")))
        self.dropout = nn.Dropout(m.dropout)
        self.stacks = nn.Transformer(
            m.d_model, m.heads, m.layers, m.layers, m.d_ff, m.dropout, batch_first=True
        )
        self.stacks.encoder.norm = self.stacks.decoder.norm = None
        for module in list(self.stacks.modules()):
            if isinstance(module, nn.MultiheadAttention):
                module.dropout = 0.0
            elif isinstance(module, nn.TransformerEncoderLayer | nn.TransformerDecoderLayer):
                module.dropout = nn.Identity()

    def embed(self, ids: Tensor) -> Tensor:
        x = self.embedding(ids) * self.embedding.embedding_dim**0.5
        return self.dropout(x + self.positions[: ids.shape[1]])

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        shifted = F.pad(target[:, :-1], (1, 0), value=BOS)
        states = self.stacks(
            self.embed(source),
            self.embed(shifted),
            tgt_mask=nn.Transformer.generate_square_subsequent_mask(target.shape[1], target.device),
            tgt_is_causal=True,
            src_key_padding_mask=source == PAD,
            memory_key_padding_mask=source == PAD,
        )
        return states @ self.embedding.weight.T


def tokens_per_second(work: Workload) -> float:
    set_numerics(work.threads)
    config, train = work.config, work.config.train
    model = PlainTransformer(config).to(work.device)
    adam = torch.optim.Adam(model.parameters(), betas=(0.9, 0.98), eps=1e-9, fused=True)
    batches = training_batches(
        work.source.lengths, work.target.lengths, train.batch_tokens, config.seed
    )
    tokens, start = 0, 0.0
    for step in range(1, work.warmup_steps + work.steps + 1):
        indices = next(batches)
        source, target = (
            _padded(side, indices, work.device) for side in (work.source, work.target)
        )
        real = int(work.target.lengths[indices].sum())
        with torch.autocast(work.device, torch.bfloat16, enabled=train.precision == "bf16"):
            loss = F.cross_entropy(
                model(source, target).flatten(0, 1),
                target.flatten(),
                ignore_index=PAD,
                label_smoothing=train.label_smoothing,
            )
        loss.backward()
        adam.param_groups[0]["lr"] = learning_rate(step, config.model.d_model, train)
        adam.step()
        adam.zero_grad()
        tokens += real
        if step == work.warmup_steps:
            loss.item()  # waits for a GPU
            tokens, start = 0, time.perf_counter()
    assert loss.isfinite()
    return tokens / (time.perf_counter() - start)


def _padded(side: Sentences, indices: np.ndarray, device: str) -> Tensor:
    ids, lengths = side.take(indices)
    grid = np.full((len(lengths), lengths.max()), PAD)
    grid[np.arange(grid.shape[1]) < lengths[:, None]] = ids
    tensor = torch.from_numpy(grid)
    return tensor.pin_memory().to(device, non_blocking=True) if device == "cuda" else tensor
