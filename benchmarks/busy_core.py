"""A run on all the cores, idle and beside a busy process, with OpenMP's own spinning and with ours.

OpenMP reads its settings once, so each has a process of its own. They train a few steps by turns.
"""

import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from unittest.mock import patch

import pytorch_lightning as pl

from ablations import load_config
from ablations.data.prepared import prepare
from ablations.launch.openmp import BRIEF_SPINNING
from ablations.training.fit import fit
from ablations.training.hardware import Hardware
from ablations.training.placement import usable_cores
from benchmarks.measuring import judge, show
from benchmarks.workload import timing_corpus

_STEPS_A_TURN = 3

Turns = dict[str, list[float]]


def busy_core(rounds: int) -> None:
    if (cores := usable_cores()) == 1:
        show("busy-core", "it needs two cores or more")
        return
    prepare(load_config("quick").data)
    with _run({}) as default, _run(BRIEF_SPINNING) as ours:
        runs = {"OpenMP's default": default, "ours": ours}
        idle = _take_turns(runs, 30 * rounds)
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy_process:
            try:
                busy = _take_turns(runs, rounds)
            finally:
                busy_process.kill()
    for name in runs:
        alone, beside = (1000 * statistics.median(turns[name]) for turns in (idle, busy))
        steps = f"{alone:,.1f} ms idle, {beside:,.1f} ms beside a busy process"
        show(f"a quick step with {cores} threads, {name}", steps)
    ratios = (new / old for old, new in zip(*idle.values(), strict=True))
    judge("idle, our time against the default's", statistics.median(ratios), "×", most=1.05)
    slowing = statistics.median(busy["ours"]) / statistics.median(idle["ours"])
    in_proportion = cores / (cores - 1)
    show("busy, our time against idle", f"{slowing:.2f}×; a core less is {in_proportion:.2f}×")


def _take_turns(runs: Mapping[str, Connection], count: int) -> Turns:
    """Return the seconds a step in each turn."""
    turns: Turns = {name: [] for name in runs}
    for _ in range(count):
        for name, run in runs.items():
            time.sleep(0.03)  # until the other run's threads have stopped spinning
            run.send(None)
            turns[name].append(run.recv() / _STEPS_A_TURN)
    return turns


@contextmanager
def _run(variables: Mapping[str, str]) -> Iterator[Connection]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_train, args=(theirs,))
    others = {k: v for k, v in os.environ.items() if k not in ("OMP_WAIT_POLICY", *BRIEF_SPINNING)}
    with patch.dict(os.environ, others | dict(variables), clear=True):
        process.start()
    theirs.close()
    try:
        ours.recv()  # it has warmed up
        yield ours
    finally:
        ours.close()
        process.join()


def _train(pipe: Connection) -> None:
    config = load_config("quick", {"train.steps": 10**6, "train.eval_every": 10**6})
    hardware, data = Hardware.set_up(config, "cpu", usable_cores()), prepare(config.data)
    corpus = timing_corpus(data.source, data.target)
    with tempfile.TemporaryDirectory() as folder, suppress(EOFError):  # the last turn is over
        fit(config, corpus, hardware, Path(folder, "resume.ckpt"), callbacks=[_AwaitTurn(pipe)])


class _AwaitTurn(pl.Callback):
    def __init__(self, pipe: Connection) -> None:
        self._pipe, self._start = pipe, time.perf_counter()

    def on_train_batch_end(self, trainer: pl.Trainer, *_: object) -> None:
        if trainer.global_step % _STEPS_A_TURN == 0:
            self._pipe.send(time.perf_counter() - self._start)
            self._pipe.recv()
            self._start = time.perf_counter()
