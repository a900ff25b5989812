"""The parts of `make gpu-check`. The same lines run on a GPU, and small on the CPU to rehearse.

They need no corpus: the sentences are synthetic. A process that has used CUDA cannot fork, so
each measurement is made in a process of its own.
"""

import math
import multiprocessing
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir, redirect_stdout
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple, TypeVar
from unittest.mock import patch

import pytest
import pytorch_lightning as pl
import torch
from rich.console import Console
from torch._dynamo.utils import calculate_time_spent

from ablations import RunFailed, load_config
from ablations.config.schema import Config
from ablations.data.prepared import prepare
from ablations.launch.options import Options
from ablations.sweeps import coordinator, requests
from ablations.sweeps.states import raise_failures
from ablations.training.fit import fit
from ablations.training.hardware import Hardware
from ablations.training.placement import usable_cores
from benchmarks import plain_loop
from benchmarks.measuring import judge, matmul_rate, operations_a_token, show
from benchmarks.workload import Workload, synthetic, timing_corpus

T = TypeVar("T")

_TESTS = Path(__file__).parents[1] / "tests"
_WMT_LENGTH, _LISTED_KERNELS = 29, 15
_KERNELS = {
    "attention": ("fmha", "flash"),
    "matrix products": ("gemm", "nvjet", "cutlass", "aten::mm", "aten::addmm"),
    "compiled code": ("triton",),
    "norms": ("layer_norm", "layernorm", "gammabeta"),
    "copies and casts": ("index", "gather", "scatter", "copy", "memcpy"),
}
"""A kernel is of the first kind that has a part of its name."""
_OWN_MICROSECONDS = {"cuda": "self_device_time_total", "cpu": "self_cpu_time_total"}


class Size(NamedTuple):
    device: str
    test_workers: int
    large_model: dict[str, Any]
    """These are changes to `paper`."""
    pairs: int
    warmup_steps: int
    timed_steps: int
    """They are a multiple of the warm-up's."""
    profiled_steps: int
    matrix_side: int
    small_run: dict[str, Any]
    """These are changes to `toy`."""
    runs_at_once: Sequence[int]


_MODEL_S = {"model.d_model": 128, "model.d_ff": 512, "train.batch_tokens": 1000}
_TINY = {"model.layers": 1, "model.d_model": 16, "model.d_ff": 16, "train.batch_tokens": 100}
FULL = Size(
    device="cuda",
    test_workers=4,
    large_model={},
    pairs=300_000,
    warmup_steps=50,
    timed_steps=150,
    profiled_steps=15,
    matrix_side=8192,
    small_run=_MODEL_S | {"train.steps": 900, "model.norm": "post", "model.output_gain": 0.5},
    runs_at_once=sorted({min(runs, usable_cores()) for runs in (1, 4, 16)}),
)
REHEARSAL = Size(
    device="cpu",
    test_workers=0,
    large_model=_TINY | {"data.vocab_size": 100},
    pairs=200,
    warmup_steps=2,
    timed_steps=4,
    profiled_steps=1,
    matrix_side=128,
    small_run=_TINY | {"train.steps": 2, "decode.beam": 1, "decode.max_extra": 0},
    runs_at_once=[2],
)


def forked(function: Callable[..., T], *arguments: Any) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def describe_machine(size: Size) -> str:
    hardware = _set_up(size)[1]
    host = f"{usable_cores()} core(s); torch {torch.__version__}"
    return f"{hardware.name} in {hardware.precision}; {host}"


def tests(size: Size) -> None:
    """Run the tests that need CUDA. On the CPU they are collected and skipped."""
    paths = sorted(_TESTS.rglob("test_*.py"))
    files = [str(path) for path in paths if "mark.gpu" in path.read_text("utf-8")]
    options = ["-m", "gpu", f"--numprocesses={size.test_workers}", "--dist=loadgroup"]
    tally = _Tally()
    with redirect_stdout(sys.stderr):
        status = pytest.main([*files, *options], plugins=[tally])
    show("CUDA tests", ", ".join(f"{count} {outcome}" for outcome, count in tally.counts.items()))
    if status:
        raise RunFailed(f"pytest ended with status {int(status)}")
    if size.device != "cpu" and not tally.counts["passed"]:
        raise RunFailed("every test was skipped")


class _Tally:
    """A plug-in for pytest that writes each failure at once, in case the time runs out."""

    def __init__(self) -> None:
        self.counts, self._figures = Counter(passed=0), sys.stdout

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self.counts[report.outcome] += 1
        if report.failed:
            print(
                f"  failed: {report.nodeid}\n{report.longreprtext}", file=self._figures, flush=True
            )


def eager(size: Size) -> None:
    """Train the paper's model beside the plain loop."""
    _compare(size, compiled=False)


def compiled(size: Size) -> None:
    """Do the same with the layers of both compiled."""
    _compare(size, compiled=True)


def _compare(size: Size, *, compiled: bool) -> None:
    form = "compiled" if compiled else "eager"
    ours, operations = forked(_our_rate, size, compiled)
    judge(f"ours, {form}", ours, " target tokens/s", least=700_000)
    limit = forked(_matmul_rate, size)
    share = f"{ours * operations / limit:.0%} of {limit / 1e12:.3g} TFLOP/s"
    show(f"ours, {form}, share of the matmul rate", share)
    plain = forked(_plain_rate, size, compiled)
    show(f"plain loop, {form}", f"{plain:,.0f} target tokens/s")
    judge(f"ours against the plain loop, both {form}", ours / plain, "×", least=1.5)


def _set_up(size: Size) -> tuple[Config, Hardware]:
    hardware = Hardware.set_up(load_config("paper", size.large_model), size.device, 1)
    steps = {"train.steps": size.warmup_steps + size.timed_steps}
    settings = {"train.precision": hardware.precision, "train.eval_every": size.warmup_steps}
    return load_config("paper", size.large_model | steps | settings), hardware


def _workload(size: Size, config: Config) -> Workload:
    sides = synthetic(size.pairs, config.data.vocab_size, _WMT_LENGTH)
    return Workload(config, *sides, size.warmup_steps, size.timed_steps, size.device)


def _train(work: Workload, hardware: Hardware, *callbacks: pl.Callback) -> list[dict[str, float]]:
    corpus = timing_corpus(work.source, work.target)
    never_saving = patch("ablations.training.callbacks.SAVE_EVERY_SECONDS", math.inf)
    with tempfile.TemporaryDirectory() as folder, never_saving:
        checkpoint = Path(folder, "resume.ckpt")
        return fit(work.config, corpus, hardware, checkpoint, callbacks=callbacks).curve


def _our_rate(size: Size, compiled: bool) -> tuple[float, float]:
    """Return the target tokens a second after the warm-up, and the operations for each."""
    config, hardware = _set_up(size)
    work = _workload(size, config)
    first, *_, last = _train(work, hardware._replace(compiled=compiled))
    if compiled:
        show("ours, compiling", f"{calculate_time_spent()['total_wall_time']:.0f} s")
    show(
        f"ours, {'compiled' if compiled else 'eager'}, peak memory",
        f"{last['peak_memory_mb']:,.0f} MB",
    )
    rate = (last["tokens"] - first["tokens"]) / (last["seconds"] - first["seconds"])
    return rate, operations_a_token(config, len(work.source.ids) / len(work.target.ids))


def _matmul_rate(size: Size) -> float:
    """Return the operations a second in a large random product."""
    return matmul_rate(size.device, _set_up(size)[1].precision, 1, size.matrix_side)


class _CompiledPlainTransformer(plain_loop.PlainTransformer):
    """Like ours it is compiled layer by layer, as the whole would take minutes."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        for layers in (self.stacks.encoder.layers, self.stacks.decoder.layers):
            for index, layer in enumerate(layers):
                layers[index] = torch.compile(layer, dynamic=True)


def _plain_rate(size: Size, compiled: bool) -> float:
    model = _CompiledPlainTransformer if compiled else plain_loop.PlainTransformer
    work = _workload(size, _set_up(size)[0])
    with patch.object(plain_loop, "PlainTransformer", model):
        if compiled:  # any batch may bring a shape to compile for, and this loop would time that
            plain_loop.tokens_per_second(work)
        return plain_loop.tokens_per_second(work)


def profile(size: Size) -> None:
    """Divide a step's time on the device among kinds of kernel. For the rest, the device waits."""
    for compiled in (False, True):
        forked(_profile, size, compiled)


def _profile(size: Size, compiled: bool) -> None:
    config, hardware = _set_up(size)
    profiled, steps = _Profiled(size), size.profiled_steps
    work = _workload(size, config).changed({"train.steps": size.warmup_steps + steps})
    _train(work, hardware._replace(compiled=compiled), profiled)
    events = profiled.profiler.key_averages()
    own = {event: getattr(event, _OWN_MICROSECONDS[size.device]) for event in events}
    milliseconds = Counter({event: us / 1e3 / steps for event, us in own.items() if us})
    kinds: Counter[str] = Counter()
    for event, ms in milliseconds.items():
        name = event.key.lower()
        matches = (kind for kind, parts in _KERNELS.items() if any(part in name for part in parts))
        kinds[next(matches, "the rest")] += ms
    form = "compiled" if compiled else "eager"
    launches = sum(event.count for event in milliseconds) / steps
    show(f"a step, {form}", f"{kinds.total():.1f} ms on the device, in {launches:,.0f} kernels")
    show("  of which", ", ".join(f"{kind} {ms:.1f}" for kind, ms in kinds.most_common()))
    for event, ms in milliseconds.most_common(_LISTED_KERNELS):
        print(f"  {ms:6.1f} ms {event.count / steps:5.0f}× {event.key[:160]}", flush=True)


class _Profiled(pl.Callback):
    """Profiles the steps after the warm-up."""

    def __init__(self, size: Size) -> None:
        activity = getattr(torch.profiler.ProfilerActivity, size.device.upper())
        self.profiler, self._warmup_steps = (
            torch.profiler.profile(activities=[activity]),
            size.warmup_steps,
        )

    def on_train_batch_start(self, trainer: pl.Trainer, *_: object) -> None:
        if trainer.global_step == self._warmup_steps:  # the validation has waited for the device
            self.profiler.start()

    def on_train_batch_end(self, trainer: pl.Trainer, *_: object) -> None:
        if trainer.global_step == trainer.max_steps:
            self.profiler.stop()


def sharing(size: Size) -> None:
    """Train short runs with `multi30k`'s layers on the `toy` corpus, more and more at once."""
    config = load_config("toy", size.small_run)
    prepare(config.data)
    for runs in size.runs_at_once:
        seeds = {"method": "grid", "parameters": {"seed": {"values": [*range(1, runs + 1)]}}}
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            plan, start = requests.sweeps([seeds], config, [], "shared", None), time.perf_counter()
            options = Options(jobs=runs, accelerator=size.device)
            coordinator.run_sweep(plan, Console(stderr=True), options)
            seconds = time.perf_counter() - start
            raise_failures(plan)
            rate = fmean(record.metrics["tokens_per_s"] for record in plan.study.records().values())
        show(
            f"small runs, {runs} at once",
            f"{rate:,.0f} target tokens/s each, {runs * rate:,.0f} in all; "
            f"{runs * 3600 / seconds:,.0f} runs an hour of {config.train.steps} steps, with "
            "start-up and scoring",
        )
