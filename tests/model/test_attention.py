import itertools
from functools import partial

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from models import assert_near, value_and_gradients
from torch.utils._python_dispatch import TorchDispatchMode

from ablations.config.schema import ModelConfig
from ablations.model.fast import fused_attention, kernels
from ablations.model.groups import Groups
from ablations.model.mixers.efficient import Banded
from ablations.model.packing import AttentionPattern, Layout, split_heads
from ablations.model.transformer import MultiHeadAttention


def attend(q, kv, queries, keys, heads, pattern, *, plain=False):
    """Attend in the form that the model chooses."""
    attention = MultiHeadAttention(ModelConfig(d_model=heads, heads=heads))
    attention.fast &= not plain
    return attention.attend(q, kv, queries, keys, pattern)


FORMS = {
    "plain": partial(attend, plain=True),
    "fused": fused_attention.padded,
    "c": kernels.attention,
}


def by_definition(q, kv, queries, keys, heads, pattern):
    """Compute equation 1, a sentence at a time."""
    k, v = kv.split([q.shape[1], kv.shape[1] - q.shape[1]], dim=1)
    outs = []
    spans = (itertools.pairwise(layout.starts.tolist()) for layout in (queries, keys))
    for (a, b), (c, d) in zip(*spans, strict=True):
        Q, K, V = (x.unflatten(1, (heads, -1)) for x in (q[a:b], k[c:d], v[c:d]))
        scores = torch.einsum("ihd,jhd->hij", Q, K) / Q.shape[-1] ** 0.5
        ahead = torch.arange(d - c) - torch.arange(b - a)[:, None]
        if pattern.before is not None:
            scores = scores.masked_fill(ahead < -pattern.before, -torch.inf)
        if pattern.after is not None:
            scores = scores.masked_fill(ahead > pattern.after, -torch.inf)
        outs.append(torch.einsum("hij,jhd->ihd", scores.softmax(-1), V).flatten(1))
    return torch.cat(outs)


def check(form, dtype, q_lengths, k_lengths, heads, d_k, d_v, pattern, device="cpu", multiple=8):
    queries, keys = Layout.of(q_lengths, multiple), Layout.of(k_lengths, multiple)
    q = torch.randn(len(queries.position), heads * d_k).to(dtype)
    kv = torch.randn(len(keys.position), heads * (d_k + d_v)).to(dtype)
    shape = {"heads": heads, "pattern": pattern}
    ours = value_and_gradients(
        lambda q, kv: form(q, kv, queries.to(device), keys.to(device), **shape)[: sum(q_lengths)],
        q.to(device),
        kv.to(device),
    )
    plain = partial(by_definition, queries=queries, keys=keys, **shape)
    right = value_and_gradients(plain, q.double(), kv.double())
    assert_near(ours, right, 1e-4 if dtype == torch.float32 else 2e-2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("form", FORMS)
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    lengths=st.lists(st.tuples(st.integers(1, 40), st.integers(1, 40)), min_size=1, max_size=6),
    sizes=st.tuples(st.sampled_from([1, 3, 32]), *[st.sampled_from([1, 2, 4, 5, 8, 16, 33])] * 2),
    kind=st.sampled_from(["encoder", "decoder", "cross"]),
    window=st.none() | st.integers(1, 20),
)
def test_each_form_equals_the_definition(request, form, dtype, lengths, sizes, kind, window):
    if form == "c":
        request.getfixturevalue("kernels")
    form = FORMS[form]
    q_lengths, k_lengths = zip(*lengths, strict=True)
    if kind == "cross":
        check(form, dtype, q_lengths, k_lengths, *sizes, AttentionPattern())
    else:
        pattern = AttentionPattern.of(window, causal=kind == "decoder")
        check(form, dtype, q_lengths, q_lengths, *sizes, pattern)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@given(
    lengths=st.lists(st.integers(1, 70), min_size=1, max_size=4),
    sizes=st.tuples(st.sampled_from([1, 3]), *[st.sampled_from([1, 5, 16])] * 2),
    window=st.integers(1, 80),
    causal=st.booleans(),
    fused=st.booleans(),
)
def test_the_banded_form_equals_the_masked_one(dtype, lengths, sizes, window, causal, fused):
    def banded(q, kv, layout, _, heads, pattern):
        if fused:
            return fused_attention.in_groups(q, kv, Groups.band(layout, pattern), heads)
        return Banded(ModelConfig(d_model=heads, heads=heads), pattern).mix(q, kv, layout)

    check(banded, dtype, lengths, lengths, *sizes, AttentionPattern.of(window, causal=causal))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("size", [1, 3000])
def test_a_long_input_gives_the_same_in_slices(monkeypatch, device, dtype, size):
    monkeypatch.setitem(fused_attention.WORTH_SLICING, device, 0)
    monkeypatch.setitem(fused_attention.SLICE, device, size)
    for causal in (False, True):
        lengths, pattern = [150, 1, 29], AttentionPattern.of(12, causal=causal)
        check(attend, dtype, lengths, lengths, 3, 8, 5, pattern, device)


@pytest.mark.parametrize("causal", [False, True])
def test_a_window_needs_no_tensor_that_grows_faster_than_the_input(causal):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, operation, _, args=(), kwargs=None):
            out = operation(*args, **(kwargs or {}))
            self.size = max(self.size, out.numel() if torch.is_tensor(out) else 0)
            return out

    def largest(n):
        layout, pattern = Layout.of([n]), AttentionPattern.of(9, causal=causal)
        with Largest() as mode:
            value_and_gradients(
                lambda q, kv: attend(q, kv, layout, layout, 2, pattern),
                torch.randn(n, 8),
                torch.randn(n, 16),
            )
        return mode.size

    assert largest(2048) == 4 * largest(512)


@pytest.mark.parametrize("longest", [128, 129])
def test_long_sentences_keep_their_window(each_path, longest):
    check(
        attend,
        torch.float32,
        [longest, 4],
        [longest, 4],
        2,
        4,
        6,
        AttentionPattern.of(5, causal=False),
    )


def test_huge_scores_stay_finite(each_path):
    layout = Layout.of([9, 3])
    q, kv = 1e4 * torch.randn(12, 8), 1e4 * torch.randn(12, 16)
    arguments = q, kv, layout, layout, 2, AttentionPattern.of(3, causal=True)
    assert_near([attend(*arguments)], [by_definition(*arguments)], 1e-4)


@pytest.mark.parametrize("length", [1, 5])
@pytest.mark.parametrize("sizes", [(1, 4, 16), (3, 8, 5), (2, 1, 8), (3, 20, 7), (2, 8, 16)])
def test_heads_of_any_size_are_laid_out_as_cudas_kernels_demand(sizes, length):
    heads, d_k, d_v = sizes
    q, kv = torch.randn(2, length, heads * d_k), torch.randn(2, length, heads * (d_k + d_v))
    before = split_heads(q, kv, heads)
    for x, wide in zip(before, fused_attention.aligned(*before), strict=True):
        assert wide.stride(-1) == 1
        assert not any(n % 8 for n in (wide.shape[-1], wide.storage_offset(), *wide.stride()[:-1]))
        assert torch.equal(wide[..., : x.shape[-1]], x)
        assert not wide[..., x.shape[-1] :].any()


TABLE_3_HEADS = [(8, 64, 64), (1, 512, 512), (4, 128, 128), (16, 32, 32), (32, 16, 16), (8, 16, 64)]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("sizes", [*TABLE_3_HEADS, (32, 2, 2), (8, 4, 16), (1, 4, 16), (3, 20, 7)])
def test_cuda_equals_the_definition(dtype, sizes):
    for lengths in ([30, 1, 17, 29], [150, 3, 64]):
        on_gpu = partial(check, attend, dtype, lengths, device="cuda", multiple=1)
        on_gpu([n + 2 for n in reversed(lengths)], *sizes, AttentionPattern())
        for window, causal in itertools.product([None, 4], [False, True]):
            on_gpu(lengths, *sizes, AttentionPattern.of(window, causal=causal))
