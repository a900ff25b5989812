"""Where the time goes on one thread, by torch's profiler."""

import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from ablations import load_config
from ablations.data.batching import scoring_batches
from ablations.data.prepared import prepare
from ablations.model.beam_search import beam_search
from ablations.model.packing import Packed
from ablations.store.checkpoints import load_weights
from ablations.training.finished import module_of
from ablations.training.fit import fit
from ablations.training.hardware import Hardware
from benchmarks.measuring import show
from benchmarks.whole_runs import trained_model_s
from benchmarks.workload import isolated, timing_corpus

_KINDS = {
    "matrix products": ("aten::mm", "aten::addmm", "aten::addmm_"),
    "attention": ("_Attention", "_AttentionBackward"),
    "dropout and norms": (
        "AddNorm",
        "AddNormBackward",
        "aten::native_layer_norm",
        "aten::native_layer_norm_backward",
        "aten::random_",
    ),
    "loss": ("_FusedLoss",),
    "copies": ("aten::copy_", "aten::index_select", "aten::index", "aten::cat"),
}


def profile(_: int) -> None:
    for name in ("quick", "toy"):
        isolated(_training, name)
    isolated(_decoding, trained_model_s("pre")[1])


def _training(name: str) -> None:
    config = load_config(name, {"train.steps": 60})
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
    with torch.profiler.profile() as profiler:
        start = time.perf_counter()
        yield
        total = time.perf_counter() - start
    seconds = Counter({e.key: e.self_cpu_time_total / 1e6 for e in profiler.key_averages()})
    shares = {kind: sum(seconds[key] for key in keys) / total for kind, keys in _KINDS.items()}
    shares["the rest"] = 1 - sum(shares.values())
    show(name, ", ".join(f"{kind} {share:.0%}" for kind, share in shares.items() if share))
