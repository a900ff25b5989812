import resource
import sys
from pathlib import Path

import psutil
import pytest
import pytorch_lightning as pl
import torch
from ranks import train

import ablations
from ablations import load_config

# So low a learning rate leaves the weights as they are, so later gradients can be compared too.
SMALL = {"model.layers": 1, "model.d_model": 32, "model.d_ff": 32, "model.dropout": 0}
SMALL |= {"train.steps": 3, "train.batch_tokens": 150, "train.lr_scale": 1e-12}
SMALL |= {"train.precision": "fp32"}

pytestmark = [pytest.mark.usefixtures("workdir"), pytest.mark.xdist_group("ranks")]


def assert_same_training(ranks, alone):
    for rank in ranks:
        for ours, right in zip(rank["gradients"], alone["gradients"], strict=True):
            assert (ours - right).norm() < 1e-4 * right.norm()
    for name in ("tokens", "train_loss", "dev_ppl"):
        assert ranks[0]["curve"][-1][name] == pytest.approx(alone["curve"][-1][name], rel=1e-5)
    assert ranks[0]["provenance"]["devices"] == len(ranks)


def test_ranks_and_accumulation_give_the_gradients_of_one_batch():
    config = load_config("toy", SMALL | {"train.clip_norm": 0.5})
    (alone,) = train(config)
    for world, micro_tokens in ((2, None), (1, 40), (2, 25)):
        assert_same_training(train(config, world, micro_tokens=micro_tokens), alone)


def test_unclipped_gradients_have_the_same_scale_even_with_more_ranks_than_sentences():
    config = load_config("toy", SMALL | {"train.batch_tokens": 30})
    assert_same_training(train(config, 3), *train(config))


def test_gradients_are_exchanged_once_a_step_while_the_last_backward_pass_still_runs():
    config = load_config("toy", SMALL | {"model.d_ff": 8192, "train.steps": 1})
    first, _ = train(config, 2, micro_tokens=40, watch_exchanges=True)
    weights = len(first["weights"])  # each gets a gradient from each of two micro-batches
    assert weights < first["exchanges"][0] < first["exchanges"][-1] == 2 * weights


class RunShortOfMemory(pl.Callback):
    """Starves rank 0 of memory for a whole batch and rank 1 for a half, and saves the gradients."""

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.usual = resource.getrlimit(resource.RLIMIT_DATA)
        if trainer.accumulate_grad_batches == trainer.global_rank + 1:
            spare = 30 * 2**20  # a hidden layer of half a batch needs twice this
            limit = psutil.Process().memory_info().data + spare
            resource.setrlimit(resource.RLIMIT_DATA, (limit, self.usual[1]))

    def on_exception(self, *_):
        """Near its limit, the C library may abort the process."""
        resource.setrlimit(resource.RLIMIT_DATA, self.usual)

    def on_before_optimizer_step(self, trainer, module, optimizer):
        gradient = torch.cat([weight.grad.flatten() for weight in module.parameters()])
        torch.save(gradient, f"gradient{trainer.global_rank}")


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on memory")
@pytest.mark.slow
def test_a_run_that_is_out_of_memory_goes_on_with_smaller_micro_batches(caplog):
    changes = {"model.d_ff": 8192, "train.batch_tokens": 8000, "train.steps": 1}
    config = load_config("toy", SMALL | changes | {"decode.beam": 1, "decode.max_extra": 0})
    record = ablations.train(config, devices=2, accelerator="cpu", callbacks=[RunShortOfMemory()])
    assert record["provenance"]["micro_tokens"] == 1000
    for tokens in (2000, 1000):
        assert f"out of memory; going on with {tokens} tokens a micro-batch" in caplog.text
    assert not list(Path().glob("results/*/failures/*"))
    ranks = [record | {"gradients": [torch.load(f"gradient{n}")]} for n in range(2)]
    assert_same_training(ranks, *train(config))


def test_a_signal_to_one_rank_saves_them_all_and_they_carry_on_bit_for_bit():
    changes = {"model.dropout": 0.3, "train.lr_scale": 1, "train.steps": 6}
    config = load_config("toy", SMALL | changes)
    whole = train(config, 3, micro_tokens=30)
    assert [len(rank["gradients"]) for rank in train(config, 3, micro_tokens=30, stop_at=3)] == [
        3
    ] * 3
    for resumed in train(config, 3):
        assert len(resumed["gradients"]) == 3
        torch.testing.assert_close(resumed["weights"], whole[0]["weights"], rtol=0, atol=0)


TODAYS = {"model.activation": "swiglu", "model.norm_type": "rms", "model.qk_norm": True}
TODAYS |= {"model.kv_heads": 2, "model.tie": "none", "model.bias": False, "model.window": 5}
TODAYS |= {"model.positions": "relative", "model.encoder_layers": 2, "train.optimizer": "muon"}
OTHERS = {"model.activation": "geglu", "model.positions": "alibi", "model.tie": "decoder"}
OTHERS |= {"train.schedule": "cosine", "train.peak_lr": 0.01, "train.beta2": 0.9}
OWN = {"model.feed_forward": "power_relu:PowerReLU", "model.attention": "soft_cap:SoftCap"}
OWN |= {"model.norm_type": "dynamic_tanh:DynamicTanh", "train.loss": "z_loss:ZLoss"}
OWN |= {"train.optimizer": "lion:Lion", "extra.cap": 5}


@pytest.mark.parametrize(
    "changes", [TODAYS, *(pytest.param(each, marks=pytest.mark.slow) for each in (OTHERS, OWN))]
)
def test_factors_and_plug_ins_train_on_two_ranks_as_on_one_and_resume_exactly(own_parts, changes):
    config = load_config("toy", SMALL | {"train.lr_scale": 1, "train.steps": 4} | changes)
    (alone,), whole = train(config), train(config, 2)
    assert whole[0]["curve"][-1]["dev_ppl"] == pytest.approx(
        alone["curve"][-1]["dev_ppl"], rel=1e-3
    )
    train(config, 2, stop_at=2)
    for resumed in train(config, 2):
        assert len(resumed["gradients"]) == 2
        torch.testing.assert_close(resumed["weights"], whole[0]["weights"], rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs")
def test_two_gpus_give_the_gradients_of_one():
    config = load_config("toy", SMALL)
    assert_same_training(train(config, 2, "cuda", micro_tokens=25), *train(config, 1, "cuda"))
