"""The product's own training path: Lightning, with the progress file and W&B logging on."""

import os
import tempfile
import time
from pathlib import Path

import numpy as np

from ablations.store.files import write_text
from ablations.tracking.runs import Tracker
from ablations.training.fit import fit
from ablations.training.hardware import Hardware
from benchmarks.workload import Workload, first_pair


def tokens_per_second(work: Workload) -> float:
    """Real target tokens, by the wall clock. Its few dev evaluations are of one sentence."""
    os.environ |= {"WANDB_MODE": "offline", "WANDB_SILENT": "true"} | work.environment
    hardware = Hardware.set_up(work.config, work.device, work.threads)
    short = {"steps": work.warmup_steps + work.steps, "eval_every": work.warmup_steps}
    config = work.changed({"train": short}).config
    seen = {}
    with tempfile.TemporaryDirectory() as folder:
        tracker = Tracker(Path(folder), "bench", "base", [], "bench", config)

        def report(point: dict[str, float]) -> None:
            write_text(Path(folder, "progress.json"), str(point), durable=False)
            tracker.log(point)
            seen[point["step"]] = np.array([point["tokens"], time.perf_counter()])

        dev, checkpoint = first_pair(work.source, work.target), Path(folder, "resume.ckpt")
        fit(config, work.source, work.target, dev, hardware, report, checkpoint)
        tracker.finish(None)
    tokens, seconds = seen[config.train.steps] - seen[work.warmup_steps]
    return tokens / seconds
