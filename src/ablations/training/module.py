"""The LightningModule: the paper's loss and optimiser around the plain model."""

import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch import Tensor

from ablations.config.schema import Config
from ablations.model.loss import smoothed_loss
from ablations.model.transformer import Transformer
from ablations.training.datamodule import Batch
from ablations.training.schedule import learning_rate


class Translator(pl.LightningModule):
    def __init__(self, config: Config, *, steps_done: int = 0, compiled: bool = False) -> None:
        super().__init__()
        self.config, self.steps_done, self.compiled = config, steps_done, compiled
        torch.manual_seed(config.seed)
        self.model = Transformer(config.model, config.data.vocab_size)
        if compiled:  # layer by layer, so that a stack's layers share one compilation
            for layer in (*self.model.encoder, *self.model.decoder):
                layer.compile(dynamic=True)

    @property
    def step(self) -> int:
        """Steps taken, including those before the run was resumed."""
        return self.steps_done + self.global_step

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        """The label-smoothed loss of a real target token."""
        states = self.model(batch.source, batch.target)
        weight, smoothing = self.model.embedding.weight, self.config.train.label_smoothing
        loss = smoothed_loss(states, weight, batch.target.ids, smoothing, compiled=self.compiled)
        return loss / batch.tokens

    def configure_optimizers(self) -> OptimizerLRScheduler:
        """Section 5.3."""
        groups = [{"params": list(self.parameters()), "weight_decay": 0.0}]
        if decay := self.config.train.weight_decay:  # not of biases and gains
            groups = [
                {"params": [w for w in self.parameters() if w.ndim > 1], "weight_decay": decay},
                {"params": [w for w in self.parameters() if w.ndim <= 1], "weight_decay": 0.0},
            ]
        adam = torch.optim.AdamW(groups, lr=1.0, betas=(0.9, 0.98), eps=1e-9, fused=True)
        first = self.steps_done + 1
        schedule = torch.optim.lr_scheduler.LambdaLR(adam, lambda done: self.rate(first + done))
        return {"optimizer": adam, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        if most := self.config.train.clip_norm:
            torch.nn.utils.clip_grad_norm_(self.parameters(), most)

    def rate(self, step: int) -> float:
        return learning_rate(step, self.config.model.d_model, self.config.train)
