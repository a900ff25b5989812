"""What the trainers under comparison are given, and how one is measured."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from ablations import load_config
from ablations.config.changes import apply_changes, read_changes
from ablations.config.schema import Config
from ablations.config.tokens import EOS, MAX_PIECES
from ablations.data.batching import Sentences
from ablations.data.held_out import HeldOut
from ablations.data.prepared import Prepared, prepare
from ablations.data.subwords import Subwords

T = TypeVar("T")


@dataclass(frozen=True)
class Workload:
    config: Config
    source: Sentences
    target: Sentences
    warmup_steps: int
    steps: int
    """These are timed, after the warm-up, of which they are a multiple."""
    device: str = "cpu"
    threads: int = 1
    environment: dict[str, str] = field(default_factory=dict)

    def changed(self, settings: dict[str, Any]) -> "Workload":
        return replace(self, config=apply_changes(self.config, read_changes(settings, "benchmark")))


def multi30k() -> tuple[Sentences, Sentences]:
    data = prepare(load_config("multi30k").data)
    return data.source, data.target


def timing_corpus(source: Sentences, target: Sentences) -> Prepared:
    """Return a corpus whose dev set takes no time to evaluate. Its text is never looked at."""
    first_pair = (Sentences(*side.take(np.array([0]))) for side in (source, target))
    subwords = Subwords.learn(["any text"], 12)
    return Prepared(subwords, source, target, {"dev": HeldOut(*first_pair, [""], [""])})


def synthetic(pairs: int, vocab_size: int, mean_length: float) -> tuple[Sentences, Sentences]:
    """Return pairs of Zipf-distributed pieces and log-normal lengths. WMT14's mean is 29."""
    random, spread = np.random.default_rng(0), 0.55
    target = random.lognormal(np.log(mean_length) - spread**2 / 2, spread, pairs)
    sides = []
    for exact in (target * random.lognormal(-0.03, 0.15, pairs), target):
        lengths = exact.round().clip(2, MAX_PIECES).astype(np.int64)
        ids = EOS + ((vocab_size - EOS) ** random.random(lengths.sum())).astype(np.int32)
        ids[lengths.cumsum() - 1] = EOS
        sides.append(Sentences(ids, lengths))
    return sides[0], sides[1]


def isolated(function: Callable[..., T], *arguments: Any) -> T:
    """Call in a new process, so that no measurement inherits another's caches or settings."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
