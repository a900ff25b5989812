"""Restricted attention at r = 65 and d = 512, against torch's dense fused attention."""

import multiprocessing
import time
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from ablations.config.schema import ModelConfig
from ablations.model import fast
from ablations.model.packing import AttentionPattern, Layout
from ablations.model.transformer import EncoderLayer
from ablations.training.hardware import Hardware
from benchmarks.cpu_training import THREADS
from benchmarks.measuring import alternate, judge, show

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
WINDOW, D_MODEL, HEADS = 65, 512, 8


def restricted(rounds: int) -> None:
    torch.set_num_threads(THREADS)
    n = 8192
    for passes, backward in (("forward", False), ("forward and backward", True)):
        programs = {
            "restricted": _rate(_ours(n), n, backward),
            "dense": _rate(_dense(n), n, backward),
        }
        rates = alternate(programs, rounds)
        for name, rate in rates.items():
            show(f"n = {n:,}, {passes}, {name}, tokens a second", rate)
        ratio = rates["restricted"].median / rates["dense"].median
        judge(f"n = {n:,}, {passes}, restricted against dense", ratio, "×", least=10)
    for name, whole in (("attention", False), ("a whole layer", True)):
        with multiprocessing.get_context("spawn").Pool(1) as pool:  # a peak belongs to a process
            gigabytes = pool.apply(_peak_gb, (65_536, whole))
        judge(f"n = 65,536, {name}, both passes, peak memory", gigabytes, " GB", most=4)


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, device=DEVICE, requires_grad=True)


def _ours(n: int) -> Callable[[], Tensor]:
    q, kv, layout = _random(n, D_MODEL), _random(n, 2 * D_MODEL), Layout.of([n]).to(DEVICE)
    pattern = AttentionPattern.of(WINDOW, causal=False)
    return lambda: fast.attention(q, kv, layout, layout, HEADS, pattern, fast.Dropout(0.0))


def _dense(n: int) -> Callable[[], Tensor]:
    """Run dense attention at its best: with no mask, and heads that are already apart."""
    Q, K, V = (_random(1, HEADS, n, D_MODEL // HEADS) for _ in range(3))
    return lambda: F.scaled_dot_product_attention(Q, K, V)


def _run(operation: Callable[[], Tensor], backward: bool) -> None:
    with torch.set_grad_enabled(backward):
        out = operation()
    if backward:
        out.backward(torch.ones_like(out))
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()


def _rate(operation: Callable[[], Tensor], n: int, backward: bool) -> Callable[[], float]:
    def tokens_a_second() -> float:
        start, calls = time.perf_counter(), 0
        while (seconds := time.perf_counter() - start) < 0.5:
            _run(operation, backward)
            calls += 1
        return calls * n / seconds

    _run(operation, backward)  # to warm up
    return tokens_a_second


def _peak_gb(n: int, whole_layer: bool) -> float:
    """Return the peak memory. On a CPU it is the whole process's, with the inputs and torch."""
    torch.set_num_threads(THREADS)
    if whole_layer:
        layer = EncoderLayer(ModelConfig(d_model=D_MODEL, heads=HEADS, window=WINDOW)).to(DEVICE)
        _run(lambda: layer(_random(n, D_MODEL), Layout.of([n]).to(DEVICE)), backward=True)
    else:
        _run(_ours(n), backward=True)
    return Hardware(DEVICE, "fp32").peak_memory_mb() * 2**20 / 1e9
