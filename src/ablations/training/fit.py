"""Training one model with a Lightning Trainer."""

import logging
import warnings
from collections.abc import Callable
from pathlib import Path

import pytorch_lightning as pl
import torch

from ablations.config.schema import Config
from ablations.data.batching import Sentences
from ablations.data.held_out import HeldOut
from ablations.training.callbacks import AverageLast, Diverged, Monitor, Point
from ablations.training.checkpoints import Trained
from ablations.training.datamodule import Translations
from ablations.training.distributed import Environment, Peers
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
    """Resumes from `checkpoint`, and keeps it fresh. Raises `Diverged`, or `Stopped` on SIGTERM.

    Every rank calls this. Only rank 0 scores the dev set, and so has a curve.
    """
    logging.getLogger("pytorch_lightning").setLevel(logging.WARNING)
    warnings.filterwarnings(
        "ignore", ".*(does not have many workers|GPU available|LeafSpec|`srun` command).*"
    )
    peers, rank = Peers(hardware), hardware.rank
    resumable = Resumable(checkpoint, hardware, peers)
    hardware, steps_done = resumable.hardware, resumable.steps_done
    torch.set_num_threads(hardware.threads)
    module = Translator(config, steps_done=steps_done, compiled=hardware.compiled)
    monitor = Monitor(config.train, dev, hardware, report)
    trainer = pl.Trainer(
        accelerator=hardware.device.type,
        devices=rank.devices,
        num_nodes=rank.nodes,
        strategy=peers.strategy(),
        use_distributed_sampler=False,
        precision="bf16-mixed" if hardware.precision == "bf16" else "32-true",
        max_steps=config.train.steps - steps_done,
        callbacks=[monitor, AverageLast(config.train), resumable],
        plugins=[Environment(rank)],
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    assert trainer.world_size == rank.world
    trainer.fit(module, datamodule=Translations(config, source, target, hardware, steps_done))
    peers.leave()
    if trainer.is_global_zero:
        _check_it_did_not_blow_up(config, dev, hardware, monitor.curve[-1]["dev_ppl"])
    hardware = hardware._replace(micro_tokens=module.micro_tokens)
    return Trained(
        module.model.to(hardware.device), monitor.curve, provenance(config.model, hardware)
    )


def _check_it_did_not_blow_up(config: Config, dev: HeldOut, hardware: Hardware, ppl: float) -> None:
    """A run can diverge and stay finite: it ends far worse than guessing, and than it began."""
    if ppl > 10 * config.data.vocab_size:
        untrained = perplexity(sentence_nll(Translator(config).model.to(hardware.device), dev), dev)
        if ppl > 10 * untrained:
            cause = f"the dev perplexity rose from {untrained:.3g} to {ppl:.3g}"
            raise Diverged(config.train.steps, cause)
