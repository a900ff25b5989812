import math
import os
import signal
from functools import partial

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from ablations.complexity import probes
from ablations.complexity.measure import Stopwatch
from ablations.complexity.probes import cost, count, graph_depth, path_length, peak_bytes
from ablations.model.packing import Layout

CPU = torch.device("cpu")


def unfused(layer, d, width=None, depth=1):
    return probes.build(layer, d, width, fused=False, depth=depth)


@pytest.mark.parametrize("layer", probes.LAYERS)
def test_the_count_equals_torchs_own(layer):
    built = unfused(layer, 16, probes.usual_width(layer))
    with FlopCounterMode(display=False) as counter:
        built(torch.randn(40, 16), Layout.of([40]))
    assert count(built, 40, 16).whole == counter.get_total_flops()


def test_counts_equal_the_arithmetic():
    n, d = 48, 16
    attention = count(unfused("attention", d), n, d)
    assert (attention.mixing, attention.whole) == (4 * n * n * d, 4 * n * n * d + 24 * n * d * d)
    assert count(unfused("lstm", d), n, d).mixing == 12 * n * d * d
    assert count(unfused("conv", d, 5), n, d).mixing == 2 * 5 * n * d * d


def test_depth_is_the_longest_chain():
    x = torch.ones(1, requires_grad=True)
    long = x
    for _ in range(5000):
        long = long * long
    assert graph_depth(x.sin() + long + x) == 5002


@pytest.mark.parametrize("n", [2, 17, 32, 33])
def test_paths_equal_the_arithmetic(n):
    def path(layer, width=None):
        return path_length(partial(unfused, layer, 16, width), n, 16)

    assert path("attention") == path("linformer", 2) == path("longformer", 3) == 1
    assert path("lstm") == path("gru") == n
    assert path("restricted", 9) == path("conv", 9) == math.ceil((n - 1) / 4)
    assert path("conv_dilated", 3) == math.ceil(math.log2(n))
    assert path("conv_dilated", 5) == math.ceil(math.log(n, 3))


def test_a_path_is_found_where_the_gradient_has_vanished():
    layer, x = unfused("lstm", 16), torch.randn(512, 16, requires_grad=True)
    layer(x, Layout.of([512]))[-1].sum().backward()
    assert not x.grad[0].any()
    assert path_length(lambda _: layer, 512, 16) == 512


def test_a_layer_that_does_not_mix_has_no_path():
    with pytest.raises(ValueError, match="never reaches"):
        path_length(partial(unfused, "restricted", 16, 1), 3, 16)


def test_peak_memory_counts_what_is_held_at_once():
    def megabytes(size):
        return torch.empty(size * 10**6, dtype=torch.uint8)

    def forward():
        megabytes(3)
        return megabytes(2)

    assert peak_bytes(forward, lambda _: megabytes(5), CPU) == (3 * 10**6, 7 * 10**6)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_only_the_plain_form_holds_the_scores(device):
    plain, fused = (
        cost(
            probes.build(name, 32, None, fused=True).self_attention,
            1024,
            32,
            torch.device(device),
            2,
        )
        for name in ("scores", "attention")
    )
    assert fused.peak_bytes < probes.HEADS * 1024**2 * 4 < plain.forward_bytes < plain.peak_bytes
    assert len(plain.forward) == len(plain.backward) >= 2


@pytest.mark.slow
def test_a_size_that_is_refused_or_killed_does_not_end_the_timings():
    with Stopwatch(CPU, 10**8, 1) as stopwatch:
        assert stopwatch.cost("scores", 4096, 16) is None
        assert stopwatch.cost("restricted", 4096, 16).peak_bytes > 0
        os.kill(stopwatch.process.pid, signal.SIGKILL)
        assert stopwatch.cost("attention", 256, 16) is None
        assert stopwatch.cost("attention", 256, 16).peak_bytes > 0
    assert not stopwatch.process.is_alive()
