"""Whether bf16 costs any quality: three seeds of `quick` in each precision."""

import contextlib
import itertools
import multiprocessing
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ablations import load_config
from ablations.data.prepared import prepare
from ablations.metrics import BLEU, Scores
from ablations.stats.intervals import Sample, differences
from ablations.training.finished import module_of
from ablations.training.fit import fit
from ablations.training.hardware import Hardware, has_bf16
from ablations.training.scoring import score
from benchmarks.cpu_training import THREADS
from benchmarks.measuring import show

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class _EmulatedBf16(TorchDispatchMode):
    """Multiplies as bf16 hardware does: bf16 inputs, fp32 sums, a bf16 result.

    Without such hardware torch's own bf16 products are about ten times slower than this.
    """

    def __torch_dispatch__(
        self, operation: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        product = operation in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
        if product and args[0].dtype == torch.bfloat16:
            return operation(*(x.float() for x in args), **(kwargs or {})).bfloat16()
        return operation(*args, **(kwargs or {}))


def compare(_: int) -> None:
    prepare(load_config("quick").data)
    runs = list(itertools.product(["bf16", "fp32"], [1, 2, 3]))
    with multiprocessing.get_context("spawn").Pool(min(THREADS, len(runs))) as pool:
        scores = pool.starmap(_train, runs, chunksize=1)
    bf16, fp32 = scores[:3], scores[3:]
    bf16_name = "bf16" if has_bf16(torch.device(DEVICE)) else "bf16 (emulated)"
    for name, seeds in (("fp32", fp32), (bf16_name, bf16)):
        bleu, ppl = (np.array([run.metrics[key] for run in seeds]) for key in ("bleu", "ppl"))
        figures = [f"{x.mean():.2f} ± {x.std(ddof=1):.2f}" for x in (bleu, ppl)]
        show(f"quick, {name}, three seeds", "BLEU {}, perplexity {}".format(*figures))
    counts = (np.stack([run.sentences["bleu"] for run in seeds]) for seeds in (fp32, bf16))
    base, variant = (Sample(range(len(each)), *BLEU.linearise({"bleu": each})) for each in counts)
    ((delta, noise, *_),) = differences(base, [variant])
    assert noise is not None
    interval = f"{delta:+.2f} ± {noise.half_width():.2f}"
    show("quick, bf16 against fp32, BLEU with its 95% interval", interval)


def _train(precision: str, seed: int) -> Scores:
    config = load_config("quick", {"train.precision": precision, "seed": seed})
    hardware, data = Hardware.set_up(config, DEVICE, 1), prepare(config.data)
    emulate = precision == "bf16" and not has_bf16(hardware.device)
    dev, mode = data.held_out["dev"], _EmulatedBf16() if emulate else contextlib.nullcontext()
    with tempfile.TemporaryDirectory() as folder, mode:
        weights = fit(config, data, hardware, Path(folder, "resume.ckpt"))
    return score(module_of(weights).model.to(DEVICE), dev, data.subwords, config.decode)[1]
