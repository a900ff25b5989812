"""Training one model with a Lightning Trainer."""

import logging
import warnings
from collections.abc import Callable
from pathlib import Path

import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins.environments import LightningEnvironment

from ablations.config.schema import Config
from ablations.data.batching import Sentences
from ablations.data.prepared import HeldOut
from ablations.training.callbacks import AverageLast, Diverged, Monitor, Point
from ablations.training.checkpoints import Trained
from ablations.training.datamodule import Translations
from ablations.training.evaluation import perplexity, sentence_nll
from ablations.training.hardware import Hardware
from ablations.training.module import Translator
from ablations.training.provenance import provenance
from ablations.training.resuming import Resumable


def fit(
    config: Config,
    source: Sentences,
    target: Sentences,
    dev: HeldOut,
    hardware: Hardware,
    report: Callable[[Point], None],
    checkpoint: Path,
) -> Trained:
    """Resumes from `checkpoint`, and keeps it fresh. Raises `Diverged`, or `Stopped` on SIGTERM."""
    logging.getLogger("pytorch_lightning").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", ".*(does not have many workers|GPU available|LeafSpec).*")
    resumable = Resumable(checkpoint)
    hardware, steps_done = resumable.keeping(hardware), resumable.steps_done
    torch.set_num_threads(hardware.threads)
    module = Translator(config, steps_done=steps_done, compiled=hardware.compiled)
    monitor = Monitor(config.train, dev, hardware, report)
    trainer = pl.Trainer(
        accelerator=hardware.device.type,
        devices=1,
        precision="bf16-mixed" if hardware.precision == "bf16" else "32-true",
        max_steps=config.train.steps - steps_done,
        callbacks=[monitor, AverageLast(config.train), resumable],
        # Otherwise, inside a Slurm job, Lightning takes this run for one rank of many.
        plugins=[LightningEnvironment()],
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    trainer.fit(module, datamodule=Translations(config, source, target, hardware, steps_done))
    _check_it_did_not_blow_up(config, dev, hardware, monitor.curve[-1]["dev_ppl"])
    return Trained(module.model.to(hardware.device), monitor.curve, provenance(hardware))


def _check_it_did_not_blow_up(config: Config, dev: HeldOut, hardware: Hardware, ppl: float) -> None:
    """A run can diverge and stay finite: it ends far worse than guessing, and than it began."""
    if ppl > 10 * config.data.vocab_size:
        untrained = perplexity(sentence_nll(Translator(config).model.to(hardware.device), dev), dev)
        if ppl > 10 * untrained:
            cause = f"the dev perplexity rose from {untrained:.3g} to {ppl:.3g}"
            raise Diverged(config.train.steps, cause)
