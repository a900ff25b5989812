"""Training one model with a Lightning Trainer."""

import logging
import warnings
from collections.abc import Callable

import pytorch_lightning as pl
from pytorch_lightning.plugins.environments import LightningEnvironment

from ablations.config.schema import Config
from ablations.data.batching import Sentences
from ablations.data.prepared import HeldOut
from ablations.model.transformer import Transformer
from ablations.training.callbacks import AverageLast, Monitor, Point
from ablations.training.datamodule import Translations
from ablations.training.hardware import Hardware
from ablations.training.module import Translator


def fit(
    config: Config,
    source: Sentences,
    target: Sentences,
    dev: HeldOut,
    hardware: Hardware,
    report: Callable[[Point], None],
) -> tuple[Transformer, list[Point]]:
    """The trained model and its learning curve. Raises `Diverged`."""
    logging.getLogger("pytorch_lightning").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", ".*(does not have many workers|GPU available|LeafSpec).*")
    module = Translator(config, compiled=hardware.compiled)
    monitor = Monitor(config.train, dev, hardware, report)
    trainer = pl.Trainer(
        accelerator=hardware.device.type,
        devices=1,
        precision="bf16-mixed" if hardware.precision == "bf16" else "32-true",
        max_steps=config.train.steps,
        callbacks=[monitor, AverageLast(config.train)],
        # Otherwise, inside a Slurm job, Lightning takes this run for one rank of many.
        plugins=[LightningEnvironment()],
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    pinned = hardware.device.type == "cuda"
    data = Translations(config, source, target, hardware.row_multiple, pinned)
    trainer.fit(module, datamodule=data)
    return module.model.to(hardware.device), monitor.curve
