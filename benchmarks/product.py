"""The product's own training path: Lightning, with the progress file and W&B logging on."""

import os
import tempfile
import time
from contextlib import chdir

import numpy as np

from ablations.store.jobs import Job
from ablations.tracking.runs import WandbRun
from ablations.training.fit import fit
from ablations.training.hardware import Hardware
from ablations.training.run import WandbRunLogger
from benchmarks.workload import Workload, timing_corpus


def tokens_per_second(work: Workload) -> float:
    """Count real target tokens by the wall clock. The few dev evaluations are of one sentence."""
    os.environ |= {"WANDB_MODE": "offline", "WANDB_SILENT": "true"} | work.environment
    hardware = Hardware.set_up(work.config, work.device, work.threads)
    short = {"steps": work.warmup_steps + work.steps, "eval_every": work.warmup_steps}
    config = work.changed({"train": short}).config
    seen = {}
    names = dict.fromkeys(("study", "id", "weights_id", "variant", "fingerprint"), "bench")
    job = Job(**names, sweeps=(), config=config)

    def report(point: dict[str, float]) -> None:
        job.save_progress(point)
        seen[point["step"]] = np.array([point["tokens"], time.perf_counter()])

    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        wandb_run, corpus = WandbRun(job), timing_corpus(work.source, work.target)
        fit(config, corpus, hardware, job.checkpoint, report, loggers=[WandbRunLogger(wandb_run)])
        wandb_run.finish(None)
    tokens, seconds = seen[config.train.steps] - seen[work.warmup_steps]
    return tokens / seconds
