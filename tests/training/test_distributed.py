import sys

import pytest
import torch
from ranks import train

from ablations import load_config

# So low a rate leaves the weights as they are, and later steps' gradients can be compared too.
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


def test_ranks_and_accumulation_give_the_gradients_of_one_pass():
    config = load_config("toy", SMALL | {"train.clip_norm": 0.5})
    (alone,) = train(config)
    for world, micro_tokens in ((2, None), (1, 40), (2, 25)):
        assert_same_training(train(config, world, micro_tokens=micro_tokens), alone)


def test_unclipped_gradients_have_the_same_scale_even_with_more_ranks_than_sentences():
    config = load_config("toy", SMALL | {"train.batch_tokens": 30})
    assert_same_training(train(config, 3), *train(config))


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on memory")
def test_a_rank_that_runs_out_of_memory_takes_smaller_passes():
    changes = {"model.d_ff": 8192, "train.batch_tokens": 8000, "train.steps": 1}
    config = load_config("toy", SMALL | changes)
    ranks = train(config, 2, spare_bytes=60 * 2**20)  # half of what one hidden layer needs
    assert ranks[0]["provenance"]["micro_tokens"] is None
    assert ranks[1]["provenance"]["micro_tokens"] <= 2100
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


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs")
def test_two_gpus_give_the_gradients_of_one():
    config = load_config("toy", SMALL)
    assert_same_training(train(config, 2, "cuda", micro_tokens=25), *train(config, 1, "cuda"))
