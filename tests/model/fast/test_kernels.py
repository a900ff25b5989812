import os
import subprocess
import sys

import pytest
import torch
from models import pack, sentences, small_model

from ablations.model.fast.kernels import AddNorm, attention, top_logits
from ablations.model.packing import UNRESTRICTED


def test_without_a_compiler_torch_code_runs_and_says_so():
    script = (
        "import torch; from ablations.model.fast import projected_loss as loss;"
        "print(loss(torch.zeros(2, 3), torch.zeros(8, 3), torch.tensor([4, 5]), 0).item())"
    )
    environment = os.environ | {"CC": "no-such-compiler"}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert float(done.stdout) == pytest.approx(2 * torch.tensor(8.0).log().item())
    assert b"could not be built" in done.stderr


@pytest.mark.parametrize(("vocab", "k"), [(7, 4), (64, 1), (1003, 5)])
def test_top_logits_equals_topk_and_logsumexp(kernels, vocab, k):
    logits = 5 * torch.randn(20, vocab)
    log_totals, values, ids = top_logits(logits, 3, k)
    right = logits[:, 3:].topk(k)
    torch.testing.assert_close(log_totals, logits.logsumexp(-1))
    assert torch.equal(values, right.values)
    assert torch.equal(ids, right.indices + 3)


def test_threads_do_not_change_what_a_kernel_gives(kernels):
    layout = pack(sentences(*range(1, 30))).layout
    inputs = [torch.randn(435, 16), torch.randn(435, 32), *torch.randn(2, 16)]

    def run(threads):
        torch.set_num_threads(threads)
        torch.manual_seed(3)
        q, kv, gain, bias = leaves = [x.clone().requires_grad_() for x in inputs]
        y = attention(q, kv, layout, layout, 4, UNRESTRICTED)
        out = AddNorm.apply(q, y, gain, bias, 1e-5, 0.1, True)
        return [out, *torch.autograd.grad(out, leaves, inputs[0])]

    several, one = run(3), run(1)
    assert all(map(torch.equal, several, one))


def test_a_model_in_another_precision_takes_the_torch_path():
    model, rows = small_model(), pack(sentences(5, 3))
    single = model(rows, rows)
    torch.testing.assert_close(model.double()(rows, rows).float(), single, atol=1e-4, rtol=0)


def test_a_kernel_without_memory_raises_and_the_process_lives_on(kernels):
    """The scratch space grows with the square of `longest`, which here asks for petabytes."""
    layout, q, kv = pack(sentences(3)).layout, torch.randn(3, 4), torch.randn(3, 8)
    with pytest.raises(MemoryError, match="attention_forward"):
        attention(q, kv, layout._replace(longest=2**25), layout, 1, UNRESTRICTED)
    assert attention(q, kv, layout, layout, 1, UNRESTRICTED).isfinite().all()
