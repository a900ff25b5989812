"""The LightningModule: the paper's loss and optimiser around the plain model."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from ablations.config import plugins
from ablations.config.changes import as_config
from ablations.config.schema import Config
from ablations.config.tokens import PAD
from ablations.data.held_out import encode_lines
from ablations.data.pinning import pin
from ablations.data.prepared import vocabulary_of
from ablations.data.subwords import Subwords
from ablations.errors import UserError
from ablations.model import fast
from ablations.model.loss import label_smoothed_loss, token_nll
from ablations.model.packing import Packed
from ablations.model.transformer import Transformer
from ablations.training import scoring
from ablations.training.datamodule import Batch, TranslationDataModule, last_step
from ablations.training.optimizers import build_optimizer, learning_rate


class TranslationModule(pl.LightningModule):
    """A Transformer for any `Trainer`. It logs `train/loss`, `train/lr` and `dev/ppl`.

    To train on another objective, override `loss`.
    """

    def __init__(self, config: Config | Mapping[str, Any] | str) -> None:
        super().__init__()
        config = as_config(config)
        # A user's own SentencePiece model decides the size of the vocabulary.
        self.config = config.model_copy(update={"data": pin(config.data)})
        self.save_hyperparameters({"config": self.config.model_dump(mode="json")})
        self.model = Transformer(config.model_with_extra, self.config.data.vocab_size)
        self.own_loss: Any = config.train.loss and plugins.build(
            config.train_with_extra, "train.loss", object, config.train
        )
        self.vocabulary: str | None = None
        """A hash of the pieces that the weights were trained with, if they were loaded."""
        self.dev_ppl = torch.nan
        """The last perplexity, in double precision. `self.log` rounds it to single."""
        self._compiled = False
        self._last_lr = 0.0
        self._micro_batch_losses: list[Tensor] = []
        self._unlogged_losses: list[Tensor] = []
        self._dev_nll = self._dev_tokens = 0.0

    def forward(self, source: Packed, target: Packed) -> Tensor:
        """Return the (target tokens, vocabulary) logits under teacher forcing."""
        return self.model.logits(self.model(source, target))

    def loss(self, batch: Batch) -> Tensor:
        """Return the batch's loss, which averaged over a step's batches is a token's."""
        states, labels = self.model(batch.source, batch.target), batch.target.ids
        if self.own_loss is None:
            train = self.config.train
            total = label_smoothed_loss(self.model, states, labels, train, self._compiled)
        else:
            is_real = labels != PAD
            total = self.own_loss(self.model.logits(states[is_real]).float(), labels[is_real])
        return total * batch.weight

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        loss = self.loss(batch)
        self._micro_batch_losses.append(loss.detach())
        return loss

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        """Log the mean loss over all ranks, and over the steps since the loggers last wrote."""
        if not self._micro_batch_losses:  # a subclass has its own `training_step`, and logs there
            return
        self._last_lr = optimizer.param_groups[0]["lr"]
        step_loss = torch.stack(self._micro_batch_losses).mean()
        self._micro_batch_losses.clear()
        self._unlogged_losses.append(self.trainer.strategy.reduce(step_loss))
        step, interval = self.global_step + 1, self.trainer.log_every_n_steps or 1  # type: ignore[attr-defined]
        # Logging at every step would take a twentieth of a small model's time.
        if step % interval == 0 or self.trainer.is_last_batch or self.trainer.progress_bar_callback:
            self._log_training(ends_interval=step % interval == 0)

    def _log_training(self, *, ends_interval: bool) -> None:
        self.log("train/loss", torch.stack(self._unlogged_losses).mean(), prog_bar=True)
        if ends_interval:
            self.log("train/lr", self._last_lr)
            self._unlogged_losses.clear()

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        with scoring.evaluating(self.model):
            nll = token_nll(self.model, self.model(batch.source, batch.target), batch.target.ids)
        if batch.weight:
            self._dev_nll += nll.cpu().double().sum().item()
            self._dev_tokens += len(batch.target.ids)

    def on_validation_epoch_end(self) -> None:
        totals = torch.tensor([self._dev_nll, self._dev_tokens], dtype=torch.float64)
        self._dev_nll = self._dev_tokens = 0.0
        if self.trainer.world_size > 1:
            totals = self.trainer.strategy.reduce(totals.to(self.device), reduce_op="sum")
        self.dev_ppl = (totals[0] / totals[1]).exp().item()
        self.log("dev/ppl", self.dev_ppl, prog_bar=True, sync_dist=True)
        if self._unlogged_losses and self.trainer.state.fn == "fit":
            self._log_training(ends_interval=True)

    def predict_step(self, batch: Sequence[str], batch_idx: int) -> list[str]:
        return self.translate(batch)

    def translate(self, sentences: Sequence[str]) -> list[str]:
        """Translate by beam search, with the config's `decode` settings."""
        if isinstance(sentences, str):
            raise UserError('translate takes a list of sentences, such as ["A dog runs."]')
        source = encode_lines(list(sentences), self.subwords, "translate")
        translations = scoring.translate(self.model, source, self.config.decode)
        return [self.subwords.decode(ids) for ids in translations]

    @cached_property
    def subwords(self) -> Subwords:
        return vocabulary_of(self.config.data, self.vocabulary)

    def learning_rate(self, step: int) -> float:
        """Return the learning rate. Training beyond `train.steps` delays the cooldown."""
        train = self.config.train
        if (last := last_step(self._trainer, train)) > train.steps:
            train = train.model_copy(update={"steps": last})
        return learning_rate(step, self.config.model.d_model, train)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        """Use the config's optimiser and schedule, which by default are those of section 5.3."""
        # Under fp16's loss scaling, Lightning would leave a fused optimiser's gradients scaled.
        fused = not (self._trainer and getattr(self._trainer.precision_plugin, "scaler", None))
        d_model, train = self.config.model.d_model, self.config.train_with_extra
        optimizer, lr = build_optimizer(self, d_model, train, fused=fused)
        schedule = LambdaLR(optimizer, lambda n: self.learning_rate(n + 1) / lr)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def configure_gradient_clipping(
        self,
        optimizer: Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        """Clip as the Trainer says, or else as `train.clip_norm` does.

        `self.clip_gradients` would refuse the fused optimiser under mixed precision.
        """
        if gradient_clip_val and gradient_clip_algorithm == "value":
            torch.nn.utils.clip_grad_value_(self.parameters(), gradient_clip_val)
        elif max_norm := gradient_clip_val or self.config.train.clip_norm:
            torch.nn.utils.clip_grad_norm_(self.parameters(), max_norm)

    def on_train_start(self) -> None:
        self._check_vocabulary()

    def on_validation_start(self) -> None:
        self._check_vocabulary()

    def _check_vocabulary(self) -> None:
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        if not isinstance(data, TranslationDataModule):
            return
        if data.corpus.subwords.digest != (self.vocabulary or self.subwords.digest):
            raise UserError(
                "the datamodule's vocabulary is not the model's; give both the same config, or "
                "name the model's SentencePiece model in the datamodule's \"data.subwords\""
            )

    def on_train_epoch_end(self) -> None:
        if self.global_step >= last_step(self.trainer, self.config.train):
            self.trainer.should_stop = True

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # A subclass's `save_hyperparameters` would store the object, which torch refuses to load.
        if isinstance(checkpoint["hyper_parameters"].get("config"), Config):
            checkpoint["hyper_parameters"]["config"] = self.config.model_dump(mode="json")
        checkpoint["vocabulary"] = self.vocabulary or self.subwords.digest
        checkpoint["unlogged_losses"] = [loss.item() for loss in self._unlogged_losses]

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.vocabulary = checkpoint["vocabulary"]
        if self._trainer:
            device = self._trainer.strategy.root_device
            self._unlogged_losses = [*torch.tensor(checkpoint["unlogged_losses"], device=device)]

    def compile_layers(self) -> None:
        """Compile each layer, and the loss, with dynamic shapes."""
        fast.compile_layers(self.model)
        self._compiled = True
