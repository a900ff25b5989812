"""The LightningModule: the paper's loss and optimiser around the plain model."""

import logging
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor

from ablations.config.schema import Config
from ablations.model.loss import label_smoothed_loss
from ablations.model.transformer import Transformer
from ablations.training.datamodule import Batch, Share
from ablations.training.hardware import generator, is_out_of_memory
from ablations.training.schedule import learning_rate

log = logging.getLogger(__name__)


class Translator(pl.LightningModule):
    def __init__(self, config: Config, *, steps_done: int = 0, compiled: bool = False) -> None:
        super().__init__()
        self.config, self.steps_done, self.compiled = config, steps_done, compiled
        self.micro_tokens: int | None = None
        """The most target tokens in one pass. Gradients add up over the passes of a step."""
        self.automatic_optimization = False  # the number of passes changes, also between ranks
        torch.manual_seed(config.seed)
        self.model = Transformer(config.model, config.data.vocab_size)
        if compiled:  # layer by layer, so that a stack's layers share one compilation
            for layer in (*self.model.encoder, *self.model.decoder):
                layer.compile(dynamic=True)

    @property
    def step(self) -> int:
        """Steps taken, including those before the run was resumed."""
        return self.steps_done + self.global_step

    def rate(self, step: int) -> float:
        return learning_rate(step, self.config.model.d_model, self.config.train)

    def loss(self, batch: Batch) -> Tensor:
        """Label-smoothed, and summed over the real target tokens."""
        states = self.model(batch.source, batch.target)
        return label_smoothed_loss(
            self.model, states, batch.target.ids, self.config.train, self.compiled
        )

    def training_step(self, share: Share, batch_idx: int) -> Tensor:
        """One step of the optimiser. Gives the loss of a token, over all the ranks."""
        loss = self._gradients_within_memory(share)
        if self.trainer.world_size > 1:
            # DDP averages the gradients during this pass, which adds nothing to them. In a real
            # pass, running out of memory would leave the other ranks halfway through an exchange.
            trained = (weight for weight in self.parameters() if weight.requires_grad)
            self.manual_backward(0 * torch.stack([weight.sum() for weight in trained]).sum())
            loss = self.trainer.strategy.reduce(loss)
        if most := self.config.train.clip_norm:
            torch.nn.utils.clip_grad_norm_(self.parameters(), most)
        adam: Any = self.optimizers()
        for group in adam.param_groups:
            group["lr"] = self.rate(self.step + 1)
        adam.step()
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """Section 5.3."""
        groups = [{"params": list(self.parameters()), "weight_decay": 0.0}]
        if decay := self.config.train.weight_decay:  # not of biases and gains
            groups = [
                {"params": [w for w in self.parameters() if w.ndim > 1], "weight_decay": decay},
                {"params": [w for w in self.parameters() if w.ndim <= 1], "weight_decay": 0.0},
            ]
        return torch.optim.AdamW(groups, betas=(0.9, 0.98), eps=1e-9, fused=True)

    def _gradients_within_memory(self, share: Share) -> Tensor:
        """If memory runs out, the step begins again with passes of half the size."""
        random = generator(self.device).get_state()
        while True:
            try:
                return self._gradients(share)
            except (RuntimeError, MemoryError) as error:
                parts = share.parts(self.micro_tokens)
                if not is_out_of_memory(error) or len(parts) == len(share.indices):
                    raise
            self.micro_tokens = max(1, share.own_tokens // (2 * len(parts)))
            log.warning("out of memory; going on with %d tokens a pass", self.micro_tokens)
            generator(self.device).set_state(random)

    def _gradients(self, share: Share) -> Tensor:
        self.model.zero_grad()
        losses = []
        for indices in share.parts(self.micro_tokens):
            loss = self.loss(share.batch(indices)) / share.divisor
            with torch.autocast(self.device.type, enabled=False):
                loss.backward()
            losses.append(loss.detach())
        return torch.stack(losses).sum()
