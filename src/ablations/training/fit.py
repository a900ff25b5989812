"""Training one model with a Lightning Trainer."""

import logging
import math
import pickle
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import Checkpoint, ProgressBar
from pytorch_lightning.loggers import Logger
from pytorch_lightning.plugins.io import TorchCheckpointIO

from ablations.config.schema import Config
from ablations.data.prepared import Prepared
from ablations.model import fast
from ablations.store.checkpoints import Weights, load_resume_state, save_resume_state
from ablations.training.callbacks import (
    LOG_EVERY,
    AverageLast,
    Diverged,
    FreeGradients,
    LearningCurve,
    Point,
    Resumable,
)
from ablations.training.datamodule import TranslationDataModule
from ablations.training.distributed import ForkedEnvironment, ProcessGroup
from ablations.training.hardware import Hardware, is_out_of_memory, provenance
from ablations.training.module import TranslationModule
from ablations.training.optimizers import learning_rate
from ablations.training.scoring import perplexity

_FEWEST_MICRO_TOKENS = 8
"""A micro-batch of this size is a single sentence, which cannot be split."""
_HARMLESS = "does not have many workers|GPU available|LeafSpec|`srun` command|recommended to use"

log = logging.getLogger(__name__)


class OutOfMemory(Exception):
    """The run should start again from its checkpoint, with micro-batches of `micro_tokens`."""

    def __init__(self, micro_tokens: int) -> None:
        super().__init__(f"out of memory; going on with {micro_tokens} tokens a micro-batch")
        self.micro_tokens = micro_tokens


class EndedEarly(Exception):
    """A user's callback stopped the training. Its record would pass for that of a whole run."""


def fit(
    config: Config,
    corpus: Prepared,
    hardware: Hardware,
    checkpoint: Path,
    report: Callable[[Point], None] = lambda _: None,
    callbacks: Sequence[pl.Callback] = (),
    loggers: Sequence[Logger] = (),
) -> Weights:
    """Train from `checkpoint` if it exists, and keep it fresh. Every rank calls this.

    It raises `Diverged`, `EndedEarly`, `OutOfMemory`, or on SIGTERM `Stopped`.
    """
    logging.getLogger("pytorch_lightning").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", f".*({_HARMLESS})")
    group, rank, train = ProcessGroup(hardware), hardware.rank, config.train
    resume_file = _ResumeFile(checkpoint, config, callbacks)
    hardware = resume_file.keep_settings(hardware)
    torch.set_num_threads(hardware.threads)
    hardware.build_kernels(config)
    rank_tokens = train.batch_tokens / rank.world
    micro_batches = math.ceil(rank_tokens / (hardware.micro_tokens or rank_tokens))

    module, data = _seeded_module(config), TranslationDataModule(config)
    module.subwords, data.corpus = corpus.subwords, corpus
    if hardware.compiled:
        module.compile_layers()
    _warn_of_plain_forms(config)
    curve = LearningCurve(train, hardware, report)
    resumable = Resumable(checkpoint, hardware, group, config.seed, curve)
    trainer = pl.Trainer(
        accelerator=hardware.device.type,
        devices=rank.devices,
        num_nodes=rank.nodes,
        strategy=group.strategy(),
        precision="bf16-mixed" if hardware.precision == "bf16" else "32-true",
        max_steps=train.steps,
        accumulate_grad_batches=micro_batches,
        num_sanity_val_steps=0,
        # The curve starts its clock again after an evaluation, so averaging comes before it.
        callbacks=[resumable, AverageLast(train), curve, FreeGradients(), *callbacks],
        logger=list(loggers) or False,
        log_every_n_steps=LOG_EVERY,
        plugins=[ForkedEnvironment(rank), resume_file],
        default_root_dir=checkpoint.parent,
        enable_checkpointing=any(isinstance(each, Checkpoint) for each in callbacks),
        enable_progress_bar=any(isinstance(each, ProgressBar) for each in callbacks),
        enable_model_summary=False,
    )
    assert trainer.world_size == rank.world
    try:
        trainer.fit(module, datamodule=data, ckpt_path=checkpoint if resume_file.state else None)
    except (RuntimeError, MemoryError) as error:
        half = math.ceil(rank_tokens / micro_batches / 2)
        if is_out_of_memory(error) and half >= _FEWEST_MICRO_TOKENS:
            raise OutOfMemory(half) from error
        raise
    if trainer.global_step < train.steps:
        raise EndedEarly(
            f"a callback ended the run at step {trainer.global_step} of {train.steps}; repeat it "
            'without that callback, or lower "train.steps"'
        )
    group.close()
    if trainer.is_global_zero:
        _check_it_did_not_blow_up(config, corpus, hardware, curve.curve[-1]["dev_ppl"])
    state_dict = dict(module.model.cpu().state_dict())
    return Weights(config, state_dict, curve.curve, provenance(config.model, hardware))


def _seeded_module(config: Config) -> TranslationModule:
    torch.manual_seed(config.seed)
    module = TranslationModule(config)
    torch.empty((), dtype=torch.int64).random_()  # recipe 1 skips a number before the first mask
    return module


def _warn_of_plain_forms(config: Config) -> None:
    if keys := [*fast.unknown_settings(config.model), *fast.unknown_settings(config.train)]:
        log.warning(
            "the fast forms do not know %s, so plain ones run, and the run's time does not compare "
            "with base's; see model/fast/__init__.py",
            ", ".join(f'"{key}"' for key in keys),
        )


def _check_it_did_not_blow_up(
    config: Config, corpus: Prepared, hardware: Hardware, ppl: float
) -> None:
    """A run can diverge and stay finite: it ends far worse than guessing, and than it began."""
    if ppl > 10 * config.data.vocab_size:
        dev, untrained = corpus.held_out["dev"], _seeded_module(config).model.to(hardware.device)
        at_first = perplexity(untrained, dev)
        if ppl > 10 * at_first:
            cause = f"the dev perplexity rose from {at_first:.3g} to {ppl:.3g}"
            raise Diverged(config.train.steps, cause)


class _ResumeFile(TorchCheckpointIO):
    """Reads and writes the run's own checkpoint: atomically, and with a format version.

    The state of a user's callback may hold any object, which torch would refuse to load. So it is
    pickled apart, and unpickled only for a run that is given that callback again.
    """

    def __init__(self, path: Path, config: Config, callbacks: Sequence[pl.Callback]) -> None:
        self._path, self._user_keys = path, {callback.state_key for callback in callbacks}
        schedule = partial(learning_rate, d_model=config.model.d_model, train=config.train)
        self.state = load_resume_state(path, schedule, config)

    def keep_settings(self, hardware: Hardware) -> Hardware:
        """Keep the precision, threads and micro-batches of a resumed run, unless asked for less."""
        if self.state is None:
            return hardware
        kept = self.state["callbacks"]["Resumable"]["hardware"]
        smallest = min(filter(None, (kept["micro_tokens"], hardware.micro_tokens)), default=None)
        return hardware._replace(**kept | {"micro_tokens": smallest})

    def load_checkpoint(self, *_: Any, **__: Any) -> dict[str, Any]:
        state, self.state = self.state, None
        assert state
        for key in self._user_keys & state["user_callbacks"].keys():
            state["callbacks"][key] = pickle.loads(state["user_callbacks"][key])
        return state

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        if Path(path) != self._path:  # a user's ModelCheckpoint
            return super().save_checkpoint(checkpoint, path, storage_options)
        states = checkpoint["callbacks"]
        theirs = {
            key: cloudpickle.dumps(states.pop(key)) for key in self._user_keys & states.keys()
        }
        save_resume_state(self._path, checkpoint | {"user_callbacks": theirs})
