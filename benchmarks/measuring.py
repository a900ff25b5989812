"""Taking rates in turn, since a machine's speed drifts, and setting them beside targets."""

import statistics
import sys
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

from ablations.config.schema import Config


class Rate(NamedTuple):
    samples: list[float]

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    def __str__(self) -> str:
        spread = f" ({min(self.samples):,.0f} to {max(self.samples):,.0f})"
        return f"{self.median:,.0f}" + (spread if len(self.samples) > 1 else "")


def alternate(programs: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, Rate]:
    rates = {name: Rate([]) for name in programs}
    for _ in range(rounds):
        for name, program in programs.items():
            rates[name].samples.append(program())
            print(f"  {name}: {rates[name].samples[-1]:,.0f}", file=sys.stderr)
    return rates


def show(measure: str, value: object) -> None:
    print(f"{measure:<62}{value}", flush=True)


def judge(
    measure: str, value: float, unit: str, *, least: float | None = None, most: float | None = None
) -> None:
    met = (least is None or value >= least) and (most is None or value <= most)
    target = f"≥ {least:,g}" if most is None else f"≤ {most:,g}"
    number = f"{value:,.2f}" if value < 100 else f"{value:,.0f}"
    show(measure, f"{number}{unit}; target {target}{unit}: {'met' if met else 'MISSED'}")


def matmul_rate(device: str, precision: str, threads: int, size: int = 2400) -> float:
    """Return the operations a second in a large random product, at the best of 30 tries."""
    torch.set_num_threads(threads)
    repeats = 10 if device == "cuda" else 1
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    a, b, c = torch.randn(3, size, size, device=device, dtype=dtype)
    seconds = []
    for _ in range(30):
        start = time.perf_counter()
        for _ in range(repeats):
            torch.mm(a, b, out=c)
        c[0, 0].item()  # waits for a GPU
        seconds.append((time.perf_counter() - start) / repeats)
    return 2 * size**3 / min(seconds)


def operations_a_token(config: Config, source_share: float) -> float:
    """Count the weights' work, forward and backward, with `source_share` source tokens to it."""
    m = config.model
    square, feed_forward = m.d_model**2, 2 * m.d_model * m.d_ff
    on_each_side = m.layers * (6 * square + feed_forward)  # cross keys are made from the source
    return 6 * ((1 + source_share) * on_each_side + m.d_model * config.data.vocab_size)
