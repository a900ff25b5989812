import pytest
import torch
from studies import planned

from ablations import UserError, load_config
from ablations.launch.options import Options
from ablations.launch.ranks import launch
from ablations.launch.slots import choose_slots, divide_machine
from ablations.training.hardware import choose_device
from ablations.training.placement import Rank, working_bytes

CARDS = dict.fromkeys(["1", "3", "4", "GPU-a", "7"], 80 * 2**30)


@pytest.fixture(autouse=True)
def _no_limit_on_threads(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)


def slots(config, gpus=CARDS, memory=2**40, **options):
    return divide_machine([load_config(config)] * 30, Options(**options), 32, memory, gpus)


def test_runs_on_several_gpus_get_disjoint_ones_out_of_those_allowed():
    assert [slot.gpus for slot in slots("toy", devices=2)] == ["1,3", "4,GPU-a"]
    assert [slot.gpus for slot in slots("paper")] == list(CARDS)
    for options in ({"devices": 6}, {"devices": 2, "jobs": 3}):
        with pytest.raises(UserError, match="need 6, but 5 can be used"):
            slots("toy", **options)


def test_small_runs_share_a_card_only_once_each_card_has_one():
    assert [slot.gpus for slot in slots("toy")] == list(CARDS) * 4


def test_ranks_on_a_cpu_share_its_cores():
    assert [(s.devices, s.threads) for s in slots("toy", {}, devices=4, jobs=2)] == [(4, 4)] * 2


@pytest.mark.parametrize(
    ("options", "jobs"), [({}, 8), ({"devices": 2}, 4), ({"jobs": 3}, 3), ({"jobs": 30}, 30)]
)
def test_runs_get_the_threads_asked_for_and_fill_the_cores(options, jobs):
    assert [slot.threads for slot in slots("toy", {}, threads=4, **options)] == [4] * jobs


def test_omp_num_threads_limits_the_default_but_not_the_option(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert slots("toy", {}, jobs=2)[0].threads == 3
    assert slots("toy", {}, jobs=16)[0].threads == 2
    assert slots("toy", {}, jobs=2, threads=5)[0].threads == 5


def test_a_limit_on_cpus_holds_for_runs_and_for_the_commands_own_work(monkeypatch):
    """joblib reads this variable along with the affinity mask and the quotas of cgroups."""
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")
    (slot,) = choose_slots([load_config("toy")] * 4, Options(accelerator="cpu"))
    torch.set_num_threads(2)
    choose_device("cpu")
    assert (slot.threads, torch.get_num_threads()) == (1, 1)


@pytest.mark.parametrize("threads", [0, 1.5, "2", 10**6])
def test_threads_must_be_a_count(threads):
    with pytest.raises(UserError, match="threads cannot be"):
        Options(threads=threads)


@pytest.mark.parametrize(("gpus", "place"), [({}, "this machine"), (CARDS, "a GPU has 85.9 GB")])
def test_any_run_that_is_too_large_ends_before_it_starts(workdir, gpus, place):
    (job, *_) = planned("d_k", overrides=["model.d_model=65536", "model.layers=900"]).jobs
    assert f"GB to train, but {place}" in launch(job, slots("toy", gpus)[0], Rank(), watch=None)


def test_a_batch_too_large_for_a_laptop_is_taken_in_micro_batches():
    (slot,), paper = slots("paper", {}, memory=8 * 2**30), load_config("paper")
    tokens = slot.first_micro_tokens(paper, 1)
    assert working_bytes(paper, tokens) < slot.memory < working_bytes(paper, 2 * tokens)
    assert slot.first_micro_tokens(load_config("multi30k"), 1) is None
