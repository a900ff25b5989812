"""One job in, one record out."""

import logging
import sys
import time
from collections.abc import Callable

import numpy as np

from ablations.config.identity import digest
from ablations.data.prepared import Prepared, prepare
from ablations.store.files import is_valid_zip
from ablations.store.jobs import Job
from ablations.store.records import Failure, Record, Study
from ablations.tracking.runs import Tracker
from ablations.training.callbacks import Diverged, Point
from ablations.training.checkpoints import Trained, load_weights, save_weights
from ablations.training.evaluation import save_texts, score
from ablations.training.fit import fit
from ablations.training.hardware import Hardware
from ablations.training.placement import Rank, Slot
from ablations.training.resuming import Stopped

_ECHO_SECONDS = 3
_LOCK_SECONDS = 1
"""Whoever asks if a run is going holds its lock for a moment."""

log = logging.getLogger(__name__)


def run(job: Job, slot: Slot, rank: Rank) -> None:
    """Rank 0. Leaves a record or a failure, unless stopped. It needs a process of its own.

    Raises `filelock.Timeout` if another command is at work on the same weights.
    """
    with job.lock().acquire(timeout=_LOCK_SECONDS):
        if isinstance(job.outcome(), Record):
            return  # another command got there first
        job.tidy()
        tracker = Tracker(job.folder, job.study, job.variant, job.sweeps, job.id, job.config)

        def report(point: Point) -> None:
            log.info(" ".join(f"{name}={value:.6g}" for name, value in point.items()))
            job.save_progress(point)
            tracker.log(point)

        outcome: Record | Failure | None = None
        try:
            outcome = _train_and_score(job, _hardware(job, slot, rank), report, tracker)
        except Stopped as stop:
            log.info("%s", stop)
        except Diverged as error:
            job.checkpoint.unlink(missing_ok=True)
            log.error("diverged at step %d: %s", error.step, error)
            outcome = job.fail("diverged", str(error), error.step)
        except Exception as error:
            outcome = _crashed(job, rank, error)
        finally:
            tracker.finish(outcome)


def assist(job: Job, slot: Slot, rank: Rank) -> None:
    """Any other rank. It only adds its gradients."""
    if is_valid_zip(job.weights):
        return  # rank 0 has only to score them
    try:
        data, hardware = prepare(job.config.data), _hardware(job, slot, rank)
        dev = data.held_out["dev"]
        fit(job.config, data.source, data.target, dev, hardware, lambda _: None, job.checkpoint)
    except (Stopped, Diverged):
        pass
    except Exception as error:
        _crashed(job, rank, error)
        sys.exit(1)


def _crashed(job: Job, rank: Rank, error: Exception) -> Failure:
    log.exception("crashed")
    if rank.world > 1:  # if a peer's death is the real cause, this process is ended meanwhile
        time.sleep(_ECHO_SECONDS)
    who = f"rank {rank.number}: " if rank.number else ""
    return job.fail("crashed", who + _without_paths(error))


def _hardware(job: Job, slot: Slot, rank: Rank) -> Hardware:
    hardware = Hardware.set_up(job.config, slot.accelerator, slot.threads, rank)
    return hardware._replace(micro_tokens=slot.first_micro_tokens(job.config, rank.world))


def _train_and_score(
    job: Job, hardware: Hardware, report: Callable[[Point], None], tracker: Tracker
) -> Record:
    data = prepare(job.config.data)
    trained = load_weights(job.weights, hardware.device)
    if trained is None:
        dev = data.held_out["dev"]
        trained = fit(job.config, data.source, data.target, dev, hardware, report, job.checkpoint)
        save_weights(job.weights, job.config, trained)
    job.checkpoint.unlink(missing_ok=True)
    job.link_shared_weights()
    return _score(job, trained, data, hardware, tracker)


def _score(
    job: Job, trained: Trained, data: Prepared, hardware: Hardware, tracker: Tracker
) -> Record:
    start = time.perf_counter()
    metrics: dict[str, float] = {}
    sentences: dict[str, np.ndarray] = {}
    for split, held_out in data.held_out.items():
        scores = score(trained.model, held_out, data.subwords, job.config.decode)
        save_texts(job.folder, split, held_out, scores)
        if split == "dev":
            tracker.log_samples(held_out.source_lines, scores.hypotheses, held_out.references)
        metrics |= {f"{split}_{name}": value for name, value in scores.metrics.items()}
        sentences |= {f"{split}_{name}": array for name, array in scores.sentences.items()}
    end = trained.curve[-1]
    metrics |= {
        "params": sum(weight.numel() for weight in trained.model.parameters()),
        "tokens_per_s": round(end["tokens"] / end["seconds"], 1),
        "train_seconds": end["seconds"],
        "score_seconds": round(time.perf_counter() - start, 3),
        "peak_memory_mb": max(end["peak_memory_mb"], hardware.peak_memory_mb()),
    }
    record = Record(
        **job.identity(),
        metrics=metrics,
        vocabulary=digest(data.subwords.pieces()),
        signature=scores.signature,
        curve=trained.curve,
        provenance=trained.provenance,
    )
    Study(job.study).save_record(record, sentences)
    return record


def _without_paths(error: Exception) -> str:
    """The error in one line, fit to publish; the log has the rest."""
    words = str(error).partition("\n")[0].split()
    short = [
        word.rpartition("/")[2] if word.lstrip("'\"").startswith("/") else word for word in words
    ]
    return f"{type(error).__name__}: {' '.join(short)}"[:300]
