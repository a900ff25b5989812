"""One job in, one record out."""

import logging
import signal
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from pytorch_lightning.loggers import Logger

from ablations.config.sources import check_code
from ablations.data.prepared import Prepared, prepare
from ablations.store.checkpoints import Weights, load_weights, save_weights
from ablations.store.files import is_valid_zip
from ablations.store.jobs import Job
from ablations.store.records import Failure, Record, Study
from ablations.tracking.runs import STOPPED, WandbRun
from ablations.training import extensions
from ablations.training.callbacks import Diverged, Point, Stopped
from ablations.training.finished import module_of
from ablations.training.fit import EndedEarly, OutOfMemory, fit
from ablations.training.hardware import Hardware
from ablations.training.placement import Rank, Slot
from ablations.training.scoring import save_texts, score

_PEER_SECONDS = 3
"""If another rank's death is the real cause of a crash, this rank is ended within this time."""
_LOCK_SECONDS = 1
"""Whoever asks if a run is going holds its lock for a moment."""

log = logging.getLogger(__name__)


class WandbRunLogger(Logger):
    """Lightning's own `WandbLogger` may prompt, wait for a dead server, or fail the run."""

    name, version = "wandb", 0

    def __init__(self, wandb_run: WandbRun) -> None:
        super().__init__()
        self._wandb_run, self.experiment = wandb_run, wandb_run.run

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """The W&B run was started with its whole config."""

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Lightning counts steps from 0, where a record and W&B count the steps taken."""
        values = {name: value for name, value in metrics.items() if name != "epoch"}
        self._wandb_run.log(values, None if step is None else step + 1)


def run_rank_zero(job: Job, slot: Slot, rank: Rank) -> None:
    """Train and score, and leave a record or a failure unless stopped. It needs its own process.

    It raises `filelock.Timeout` if another command is at work on the same weights.
    """
    with job.lock().acquire(timeout=_LOCK_SECONDS):
        if isinstance(job.outcome(), Record):
            return  # another command got there first
        job.remove_partial_files()
        stop_button = threading.Event()  # W&B's client passes it on as SIGINT
        signal.signal(signal.SIGINT, lambda *_: stop_button.set())
        wandb_run = WandbRun(job)
        outcome: Record | Failure | None = None
        try:
            outcome = _train_and_score(job, _set_up(job, slot, rank), wandb_run, stop_button)
        except Stopped as stop:
            log.info("%s", stop)
            if stop_button.is_set():
                log.warning("%s, and has saved itself; the same command carries it on", STOPPED)
                outcome = job.fail("pruned", STOPPED)
        except Diverged as error:
            job.remove_resume_state()
            log.error("diverged at step %d: %s", error.step, error)
            outcome = job.fail("diverged", str(error), error.step)
        except Exception as error:
            outcome = _crashed(job, rank, error)
        finally:
            wandb_run.finish(outcome)


def run_other_rank(job: Job, slot: Slot, rank: Rank) -> None:
    """Train beside rank 0, which alone scores and writes."""
    if is_valid_zip(job.weights):
        return
    try:
        check_code(job.config, job.code)
        callbacks, loggers = extensions.load(job)
        corpus, hardware = prepare(job.config.data), _set_up(job, slot, rank)
        fit(job.config, corpus, hardware, job.checkpoint, callbacks=callbacks, loggers=loggers)
    except (Stopped, Diverged, EndedEarly):  # rank 0 meets the same, and reports it
        pass
    except Exception as error:
        _crashed(job, rank, error)
        sys.exit(1)


def _set_up(job: Job, slot: Slot, rank: Rank) -> Hardware:
    sizes = slot.first_micro_tokens(job.config, rank.world), job.micro_tokens_limit()
    hardware = Hardware.set_up(job.config, slot.accelerator, slot.threads, rank, Study(job.study))
    return hardware._replace(micro_tokens=min(filter(None, sizes), default=None))


def _crashed(job: Job, rank: Rank, error: Exception) -> Failure:
    if isinstance(error, OutOfMemory):  # the launcher sees the new limit, and starts the ranks anew
        log.warning("%s", error)
        job.limit_micro_tokens(error.micro_tokens)
        sys.exit(1)
    log.exception("crashed")
    if rank.world > 1:
        time.sleep(_PEER_SECONDS)
    who = f"rank {rank.number}: " if rank.number else ""
    return job.fail("crashed", who + _without_paths(error))


def _train_and_score(
    job: Job, hardware: Hardware, wandb_run: WandbRun, stop_button: threading.Event
) -> Record:
    def report(point: Point) -> None:
        log.info(" ".join(f"{name}={value:.6g}" for name, value in point.items()))
        job.save_progress(point)
        if stop_button.is_set():  # only during training does this signal save the run
            signal.raise_signal(signal.SIGTERM)

    check_code(job.config, job.code)
    corpus = prepare(job.config.data)
    callbacks, loggers = extensions.load(job)
    if (weights := load_weights(job.weights, job.config)) is None:
        everyone = [*loggers, WandbRunLogger(wandb_run)]
        weights = fit(job.config, corpus, hardware, job.checkpoint, report, callbacks, everyone)
        save_weights(job.weights, weights)
    job.remove_resume_state()
    job.link_shared_weights()
    record = _score(job, weights, corpus, hardware, wandb_run)
    _log_final_scores(record, loggers)
    return record


def _score(
    job: Job, weights: Weights, corpus: Prepared, hardware: Hardware, wandb_run: WandbRun
) -> Record:
    model = module_of(weights).model.to(hardware.device)
    hardware._replace(precision="fp32").build_kernels(job.config)
    start = time.perf_counter()
    metrics: dict[str, float] = {}
    sentences: dict[str, np.ndarray] = {}
    for split, held_out in corpus.held_out.items():
        hypotheses, scores = score(model, held_out, corpus.subwords, job.config.decode)
        save_texts(job.folder, split, held_out, hypotheses)
        if split == "dev":
            wandb_run.log_samples(held_out.source_lines, hypotheses, held_out.references)
        metrics |= {f"{split}_{name}": value for name, value in scores.metrics.items()}
        sentences |= {f"{split}_{name}": array for name, array in scores.sentences.items()}
    end = weights.curve[-1]
    metrics |= {
        "params": sum(weight.numel() for weight in model.parameters()),
        "tokens_per_s": round(end["tokens"] / end["seconds"], 1),
        "train_seconds": end["seconds"],
        "score_seconds": round(time.perf_counter() - start, 3),
        "peak_memory_mb": max(end["peak_memory_mb"], hardware.peak_memory_mb()),
    }
    record = Record(
        **job.identity(),
        metrics=metrics,
        vocabulary=corpus.subwords.digest,
        signature=scores.signature,
        curve=weights.curve,
        provenance=weights.provenance,
    )
    Study(job.study).save_record(record, sentences)
    return record


def _log_final_scores(record: Record, loggers: Sequence[Logger]) -> None:
    for logger in loggers:
        try:
            logger.log_metrics(record.logged_metrics(), record.config.train.steps - 1)
            logger.finalize("success")
        except Exception as error:
            log.warning("%s did not take the final scores: %r", type(logger).__name__, error)


def _without_paths(error: Exception) -> str:
    """Return the error in one line that is fit to publish. The log has the rest."""
    words = str(error).partition("\n")[0].split()
    short = [
        word.rpartition("/")[2] if word.lstrip("'\"").startswith("/") else word for word in words
    ]
    return f"{type(error).__name__}: {' '.join(short)}"[:300]
