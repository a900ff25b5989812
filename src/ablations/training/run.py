"""One job in, one record out."""

import logging
import time
from collections.abc import Callable

import numpy as np

from ablations.config.identity import digest
from ablations.data.prepared import Prepared, prepare
from ablations.files import write_text
from ablations.records import Record, Study, without_test
from ablations.tracking.runs import Tracker
from ablations.training.callbacks import Diverged, Point
from ablations.training.checkpoints import Trained, load_weights, save_weights
from ablations.training.evaluation import score
from ablations.training.fit import fit
from ablations.training.hardware import Hardware
from ablations.training.job import Accelerator, Job
from ablations.training.resuming import Stopped

log = logging.getLogger(__name__)


def run(job: Job, accelerator: Accelerator, threads: int) -> None:
    """Leaves a record or a failure, unless stopped. It needs a process of its own.

    Raises `filelock.Timeout` if another command is at work on the same weights.
    """
    with job.lock().acquire(blocking=False):
        if isinstance(job.outcome(), Record):
            return  # another command got there first
        tracker = Tracker(job.folder, job.study, job.variant, job.sweeps, job.id, job.config)

        def report(point: Point) -> None:
            log.info(" ".join(f"{name}={value:.6g}" for name, value in point.items()))
            job.save_progress(point)
            tracker.log(point)

        record = None
        try:
            hardware = Hardware.set_up(job.config, accelerator, threads)
            record = _train_and_score(job, hardware, report)
        except Stopped as stop:
            log.info("%s", stop)
        except Diverged as error:
            job.checkpoint.unlink(missing_ok=True)
            log.error("diverged at step %d: %s", error.step, error)
            job.fail("diverged", str(error), error.step)
        except Exception as error:
            log.exception("crashed")
            job.fail("crashed", _without_paths(error))
        finally:
            tracker.finish(without_test(record.metrics) if record else None)


def _train_and_score(job: Job, hardware: Hardware, report: Callable[[Point], None]) -> Record:
    data = prepare(job.config.data)
    trained = load_weights(job.weights, hardware.device)
    if trained is None:
        dev = data.held_out["dev"]
        trained = fit(job.config, data.source, data.target, dev, hardware, report, job.checkpoint)
        save_weights(job.weights, job.config, trained)
    job.checkpoint.unlink(missing_ok=True)
    job.link_shared_weights()
    return _score(job, trained, data, hardware)


def _score(job: Job, trained: Trained, data: Prepared, hardware: Hardware) -> Record:
    start = time.perf_counter()
    metrics: dict[str, float] = {}
    sentences: dict[str, np.ndarray] = {}
    for split, held_out in data.held_out.items():
        scores = score(trained.model, held_out, data.subwords, job.config.decode)
        for suffix, lines in (("hyp", scores.hypotheses), ("ref", held_out.references)):
            write_text(job.folder / f"{split}.{suffix}", "".join(f"{line}\n" for line in lines))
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
