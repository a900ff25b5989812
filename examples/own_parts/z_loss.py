"""A loss of your own: `train.loss: z_loss:ZLoss`."""

from typing import Any

from torch import Tensor, nn


class ZLoss(nn.Module):
    """The paper's loss, plus a penalty that keeps the softmax's denominator near 1."""

    def __init__(self, config: Any, z_weight: float = 1e-3) -> None:
        super().__init__()
        self.usual = nn.CrossEntropyLoss(label_smoothing=config.label_smoothing, reduction="sum")
        self.z_weight = z_weight

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        return self.usual(logits, targets) + self.z_weight * logits.logsumexp(-1).square().sum()
