"""The learning rate."""

from ablations.config.schema import TrainConfig


def learning_rate(step: int, d_model: int, train: TrainConfig) -> float:
    """Linear warm-up, then inverse square root decay (equation 3). Steps count from 1.

    During the cooldown this is scaled by a line that reaches zero just after the last step.
    """
    rate = train.lr_scale * d_model**-0.5 * min(step**-0.5, step * max(train.warmup, 1) ** -1.5)
    if train.cooldown:
        rate *= min(1.0, (train.steps - step + 1) / (train.cooldown * train.steps))
    return rate
