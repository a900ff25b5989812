"""The paper's base model on one GPU. It needs no corpus: the sentences are synthetic."""

import os
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from ablations import load_config
from ablations.data.prepared import prepare
from ablations.training.fit import fit
from ablations.training.hardware import Hardware
from benchmarks import plain_loop, product
from benchmarks.measuring import alternate, judge, matmul_rate, operations_a_token, show
from benchmarks.whole_runs import command, records
from benchmarks.workload import Workload, isolated, synthetic, timing_corpus

_KERNELS = {
    "attention": ("fmha", "flash"),
    "matrix products": ("gemm", "nvjet", "cutlass"),
    "compiled code": ("triton",),
    "norms": ("layer_norm", "layernorm", "gammabeta"),
    "copies and casts": ("index", "gather", "scatter", "copy", "memcpy"),
}
"""A kernel is of the first kind that has a part of its name."""


def _workloads() -> tuple[Workload, Workload]:
    """Return the workload uncompiled and compiled."""
    config = load_config("paper", {"train.precision": "bf16"})
    work = Workload(config, *synthetic(300_000, config.data.vocab_size, 29), 50, 150, "cuda")
    return work, replace(work, environment={"ABLATIONS_COMPILE": "1"})


def training(rounds: int) -> None:
    work, compiled = _workloads()
    programs = {
        "ours": partial(isolated, product.tokens_per_second, work),
        "ours, compiled": partial(isolated, product.tokens_per_second, compiled),
        "plain loop": partial(isolated, plain_loop.tokens_per_second, work),
    }
    rates = alternate(programs, min(rounds, 2))
    for name, rate in rates.items():
        show(f"base model, bf16, {name}", f"{rate} target tokens/s")
    operations = operations_a_token(work.config, len(work.source.ids) / len(work.target.ids))
    plain, limit = rates.pop("plain loop").median, isolated(matmul_rate, "cuda", "bf16", 1)
    for name, rate in rates.items():
        judge(
            f"{name}, against the paper's run in an hour", rate.median, " tokens/s", least=700_000
        )
        judge(f"{name}, against the plain loop", rate.median / plain, "×", least=1.5)
        share = f"{rate.median * operations / limit:.0%} of {limit / 1e12:.0f} TFLOP/s"
        show(f"{name}, share of the matmul rate", share)


def profile(_: int) -> None:
    """Time on the card alone. What a step of `training` takes beyond it, the card waits for."""
    for name, work in zip(("ours", "ours, compiled"), _workloads(), strict=True):
        isolated(_profile, name, work)


def _profile(name: str, work: Workload, steps: int = 15) -> None:
    os.environ |= work.environment
    hardware = Hardware.set_up(work.config, work.device, work.threads)
    config = work.changed({"train": {"steps": 2 * steps, "eval_every": steps}}).config
    profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
    switches = iter((profiler.start, profiler.stop))
    with tempfile.TemporaryDirectory() as folder:
        corpus = timing_corpus(work.source, work.target)
        fit(config, corpus, hardware, Path(folder, "resume.ckpt"), lambda _: next(switches)())
    kernels = [event for event in profiler.key_averages() if event.self_device_time_total]
    spent = dict.fromkeys([*_KERNELS, "the rest"], 0.0)
    for kernel in kernels:
        title = kernel.key.lower()
        kinds = (kind for kind, parts in _KERNELS.items() if any(part in title for part in parts))
        spent[next(kinds, "the rest")] += kernel.self_device_time_total / 1e3 / steps
    launches = sum(kernel.count for kernel in kernels) / steps
    show(f"{name}, a step on the card", f"{sum(spent.values()):.1f} ms in {launches:,.0f} kernels")
    show(f"{name}, of which", ", ".join(f"{kind} {ms:.1f}" for kind, ms in spent.items() if ms))
    for kernel in sorted(kernels, key=lambda kernel: -kernel.self_device_time_total)[:20]:
        ms, count = kernel.self_device_time_total / 1e3 / steps, kernel.count / steps
        print(f"  {ms:5.1f} ms {count:4.0f}× {kernel.key[:200]}", file=sys.stderr)


def sharing(_: int) -> None:
    """Count whole `toy` runs an hour, with their scoring and start-up."""
    prepare(load_config("toy").data)
    for name, options in (("one at a time", ["--jobs=1", "--seeds=1"]), ("sharing the card", [])):
        with tempfile.TemporaryDirectory() as folder:
            seconds, _output = command(folder, "sweep", "heads", "--config=toy", *options)
            show(
                f"toy runs, {name}", f"{len(records(folder, 'toy')) * 3600 / seconds:,.0f} an hour"
            )
