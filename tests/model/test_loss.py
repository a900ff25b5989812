import pytest
import torch
from models import assert_near, small_model, value_and_gradients
from torch.nn import functional as F

from ablations.config.tokens import PAD
from ablations.model.fast import projected_loss
from ablations.model.loss import token_nll


def inputs(tokens, vocab):
    labels = torch.randint(vocab, (tokens,))
    labels[::7] = PAD
    return torch.randn(tokens, 12), torch.randn(vocab, 12), labels


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize(("tokens", "vocab"), [(3, 5), (600, 131), (256, 64)])
def test_fused_loss_equals_cross_entropy(each_path, smoothing, tokens, vocab):
    states, weight, labels = inputs(tokens, vocab)
    options = {"ignore_index": PAD, "label_smoothing": smoothing, "reduction": "sum"}
    ours = value_and_gradients(lambda x, w: projected_loss(x, w, labels, smoothing), states, weight)
    plain = value_and_gradients(
        lambda x, w: F.cross_entropy(x @ w.T, labels, **options), states.double(), weight.double()
    )
    assert_near(ours, plain, 1e-5)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("bf16", [False, True])
def test_a_diverged_state_shows_in_the_loss(each_path, poison, bf16):
    states, weight, labels = inputs(20, 50)
    states[1, 0], labels[1] = poison, 5
    with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
        assert not projected_loss(states, weight, labels, 0.1).isfinite()


def test_nll_is_unsmoothed():
    states, weight, labels = inputs(600, 31)
    right = -(states @ weight.T).log_softmax(-1)[range(600), labels] * (labels != PAD)
    model = small_model(31, d_model=12)
    model.embedding.weight.data = weight
    torch.testing.assert_close(token_nll(model, states, labels), right)
