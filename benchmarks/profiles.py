"""Where the time goes on one thread, by C kernel. `perf` can look inside those."""

import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from ablations import load_config
from ablations.data.batching import scoring_batches
from ablations.data.prepared import prepare
from ablations.model.beam_search import beam_search
from ablations.model.fast import kernels
from ablations.model.packing import Packed
from ablations.store.checkpoints import load_weights
from ablations.training.finished import module_of
from ablations.training.fit import fit
from ablations.training.hardware import Hardware
from benchmarks.measuring import show
from benchmarks.whole_runs import trained_model_s
from benchmarks.workload import isolated, timing_corpus


def profile(_: int) -> None:
    for name in ("quick", "toy"):
        isolated(_training, name)
    isolated(_decoding, trained_model_s("pre")[1])


def _training(name: str) -> None:
    config = load_config(name)
    hardware, data = Hardware.set_up(config, "cpu", 1), prepare(config.data)
    corpus = timing_corpus(data.source, data.target)
    with tempfile.TemporaryDirectory() as folder, _profiled(f"training {name}"):
        fit(config, corpus, hardware, Path(folder, "resume.ckpt"))


def _decoding(weights: Path) -> None:
    config = load_config("multi30k")
    Hardware.set_up(config, "cpu", 1)
    model = module_of(load_weights(weights)).model
    source = prepare(config.data).held_out["dev"].source
    with _profiled("beam 4, model S"):
        for indices in scoring_batches(source.lengths, 4096):
            beam_search(model, Packed.of(*source.take(indices)), config.decode)


@contextmanager
def _profiled(name: str) -> Iterator[None]:
    seconds: Counter[str] = Counter()
    call = kernels.call

    def timed(kernel: str, *arguments: Any) -> None:
        start = time.perf_counter()
        call(kernel, *arguments)
        seconds[kernel] += time.perf_counter() - start

    kernels.usable(torch.empty(0))  # this builds them
    with mock.patch.object(kernels, "call", timed):
        start = time.perf_counter()
        yield
        total = time.perf_counter() - start
    shares = [*seconds.most_common(), ("Python and torch", total - seconds.total())]
    show(name, ", ".join(f"{kind} {t / total:.0%}" for kind, t in shares if t > total / 200))
