"""Cross-entropy over the target pieces: label-smoothed for training, and plain for perplexity."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ablations.config.schema import TrainConfig
from ablations.config.tokens import PAD
from ablations.model import fast
from ablations.model.transformer import Transformer


def label_smoothed_loss(
    model: Transformer, states: Tensor, labels: Tensor, train: TrainConfig, compiled: bool = False
) -> Tensor:
    """Return the loss of section 5.4, summed over the labels that are not PAD."""
    smoothing = train.label_smoothing
    if model.fast and fast.knows(train):
        return fast.projected_loss(states, model.output_weight, labels, smoothing, compiled)
    logits = model.logits(states)
    return F.cross_entropy(
        logits, labels, ignore_index=PAD, label_smoothing=smoothing, reduction="sum"
    )


@torch.no_grad()
def token_nll(model: Transformer, states: Tensor, labels: Tensor) -> Tensor:
    """Return each label's negative log-likelihood, unsmoothed. It is 0 at PAD."""
    weight = model.output_weight
    if model.fast and (top := fast.top_logits(states, weight, first=0, k=0)):
        return (top[0] - (states * weight[labels]).sum(-1)).masked_fill(labels == PAD, 0)
    size = fast.logits_chunk(weight)
    chunks = zip(states.split(size), labels.split(size), strict=True)
    return torch.cat(
        [F.cross_entropy(model.logits(x), y, ignore_index=PAD, reduction="none") for x, y in chunks]
    )
