import functools
import math
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from lightning_utilities import apply_to_collection
from models import assert_near, pack

from ablations import TranslationDataModule, TranslationModule, load_config
from ablations.config.schema import LAYER_KEYS, TrainConfig
from ablations.data.prepared import prepare
from ablations.model.fast import kernels
from ablations.store.checkpoints import load_resume_state
from ablations.training import callbacks
from ablations.training.callbacks import Stopped
from ablations.training.finished import module_of
from ablations.training.fit import EndedEarly, OutOfMemory, fit
from ablations.training.hardware import Hardware
from ablations.training.optimizers import learning_rate
from ablations.training.scoring import perplexity, sentence_nll, translate

SMALL = {"model.layers": 1, "model.d_model": 32, "model.d_ff": 32, "train.batch_tokens": 100}
SMALL |= {"train.steps": 6, "train.warmup": 3, "train.eval_every": 6, "train.cooldown": 0}
CPU = Hardware(torch.device("cpu"), "fp32")

pytestmark = pytest.mark.usefixtures("workdir")


@pytest.fixture(scope="module")
def data():
    return prepare(load_config("toy").data)


def trained(data, changes=None, hardware=CPU, **more):
    config = load_config("toy", SMALL | (changes or {}))
    found = fit(config, data, hardware, Path("resume.ckpt"), **more)
    return module_of(found).model.to(hardware.device), found.curve


def saved_state():
    return load_resume_state(Path("resume.ckpt"), None)


def seeded_module(config):
    torch.manual_seed(config.seed)
    return TranslationModule(config)


def weights(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters()])


def test_the_schedule_is_equation_3():
    paper = TrainConfig()
    assert learning_rate(4000, 512, paper) == pytest.approx(1 / math.sqrt(512 * 4000))
    assert learning_rate(1000, 512, paper) == pytest.approx(learning_rate(4000, 512, paper) / 4)
    assert learning_rate(16000, 512, paper) == pytest.approx(learning_rate(4000, 512, paper) / 2)


def test_the_cooldown_falls_in_a_line_to_zero():
    plain, cooled = (TrainConfig(steps=10, warmup=2, cooldown=share) for share in (0, 0.4))
    shares = [learning_rate(s, 64, cooled) / learning_rate(s, 64, plain) for s in range(1, 12)]
    assert shares == pytest.approx([1] * 7 + [0.75, 0.5, 0.25, 0])


@pytest.mark.parametrize(("clip", "decay"), [(None, 0), (0.01, 2)])
def test_lightning_takes_the_same_steps_as_a_plain_loop(data, clip, decay):
    changes = {"model.dropout": 0, "train.label_smoothing": 0.2, "train.cooldown": 0.5}
    changes |= {"train.clip_norm": clip, "train.weight_decay": decay}
    config = load_config("toy", SMALL | changes)
    model = seeded_module(config).model
    adam = torch.optim.Adam(model.parameters(), betas=(0.9, 0.98), eps=1e-9)
    batches = TranslationDataModule(config).train_dataloader()
    for step, (source, target, *_) in zip(range(1, 7), batches, strict=True):
        logits = model.logits(model(source, target))
        torch.nn.functional.cross_entropy(logits, target.ids, label_smoothing=0.2).backward()
        lr = adam.param_groups[0]["lr"] = learning_rate(step, 32, config.train)
        norm = torch.cat([weight.grad.flatten() for weight in model.parameters()]).norm()
        for weight in model.parameters():
            weight.grad *= min(1, (clip or math.inf) / norm)
            weight.data *= 1 - lr * decay * (weight.ndim > 1)
        adam.step()
        adam.zero_grad()
    # Matrices only: the keys' bias has no true gradient, and Adam amplifies its rounding noise.
    ours, plain = (
        [w for w in m.parameters() if w.ndim == 2] for m in (trained(data, changes)[0], model)
    )
    assert_near(ours, plain, 2e-3)


def test_a_seed_repeats_exactly_and_two_seeds_differ(data, each_path):
    zero, again, one = (weights(trained(data, {"seed": seed})[0]) for seed in (0, 0, 1))
    assert torch.equal(zero, again)
    assert not torch.allclose(zero, one)


def test_the_result_is_the_mean_of_the_last_checkpoints(data):
    averaged, curve = trained(
        data, {"train.steps": 5, "train.eval_every": 2, "train.average_last": 2}
    )
    last_two = [weights(trained(data, {"train.steps": steps})[0]) for steps in (4, 5)]
    torch.testing.assert_close(weights(averaged), sum(last_two) / 2)
    assert [point["step"] for point in curve] == [2, 4, 5]


def test_perplexity_is_per_piece_and_unsmoothed(data):
    model, curve = trained(data, {"train.label_smoothing": 0.5})
    dev, right = data.held_out["dev"], []
    ours = sentence_nll(model, dev)
    for line, reference in zip(dev.source_lines[:20], dev.references, strict=False):
        source, target = (pack(data.subwords.encode([text])) for text in (line, reference))
        log_p = model.logits(model.eval()(source, target)).log_softmax(-1)
        right.append(-log_p.gather(1, target.ids[:, None]).sum().item())
    assert ours[:20] == pytest.approx(right, rel=1e-5)
    pieces = sum(map(len, data.subwords.encode(dev.references)))
    assert curve[-1]["dev_ppl"] == pytest.approx(math.exp(ours.sum() / pieces))


def test_scoring_that_runs_out_of_memory_takes_smaller_batches(data):
    model, dev = trained(data)[0], data.held_out["dev"]
    decode = load_config("toy", {"decode.max_extra": 0, "decode.beam": 1}).decode
    whole = sentence_nll(model, dev), translate(model, dev.source, decode)

    def small_card(_, inputs):
        if len(inputs[0]) > 1000:
            raise torch.OutOfMemoryError

    model.encoder[0].register_forward_pre_hook(small_card)
    assert sentence_nll(model, dev) == pytest.approx(whole[0], rel=1e-5)
    assert translate(model, dev.source, decode) == whole[1]


def test_a_resumed_run_keeps_its_micro_batches_unless_a_smaller_one_is_asked_for(data):
    def stop(_):
        signal.raise_signal(signal.SIGTERM)

    for asked, used in ((40, 40), (90, 40), (None, 40), (20, 20)):
        with pytest.raises(Stopped):
            changes = {"train.eval_every": 1}
            trained(data, changes, CPU._replace(micro_tokens=asked), report=stop)
        assert saved_state()["callbacks"]["Resumable"]["hardware"]["micro_tokens"] == used


@pytest.mark.parametrize("version", [1, 2])
def test_a_released_checkpoint_carries_on(data, version):
    stored = Path(__file__).parents[1] / f"released/resume-{version}"
    config, points = load_config(stored / "old.yaml"), []
    shutil.copy(stored / "resume.ckpt", "old.ckpt")
    resumed, whole = (
        fit(config, data, CPU, Path(name), points.append) for name in ("old.ckpt", "new.ckpt")
    )
    assert [point["step"] for point in points] == [6, 3, 6]
    assert [p["dev_ppl"] for p in resumed.curve] == pytest.approx(
        [p["dev_ppl"] for p in whole.curve], rel=1e-4
    )


@pytest.fixture
def lose_an_hour(monkeypatch):
    """Return a function that puts the clocks forward."""
    lost, perf_counter, time_ns = [], time.perf_counter, time.time_ns
    monkeypatch.setattr(time, "perf_counter", lambda: perf_counter() + 3600 * len(lost))
    monkeypatch.setattr(time, "time_ns", lambda: time_ns() + 3600 * 10**9 * len(lost))
    return lambda: lost.append(None)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_building_the_kernels_is_no_part_of_a_runs_cost(data, monkeypatch, lose_an_hour, precision):
    library, built = kernels._library, []

    @functools.cache
    def build_slowly(*arguments):
        built.append(lose_an_hour())
        return library(*arguments)

    monkeypatch.setattr(kernels, "_library", build_slowly)
    _, curve = trained(data, hardware=CPU._replace(precision=precision))
    assert built
    assert 0 < curve[-1]["seconds"] < 3600


def test_saving_and_reporting_are_no_part_of_a_runs_cost(data, monkeypatch, lose_an_hour):
    monkeypatch.setattr(callbacks, "SAVE_EVERY_SECONDS", 0)
    monkeypatch.setattr("ablations.training.fit.save_resume_state", lambda *_: lose_an_hour())
    _, curve = trained(data, {"train.eval_every": 3}, report=lambda _: lose_an_hour())
    assert 0 < curve[-1]["seconds"] < 3600


def test_compiling_is_no_part_of_a_runs_cost_but_a_slow_step_is(data, lose_an_hour):
    def compile_slowly(graph, _):
        lose_an_hour()
        return graph.forward

    class SlowStep(pl.Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == 2:
                torch.compile(lambda x: x + 1, backend=compile_slowly)(torch.ones(2))
                lose_an_hour()

    _, curve = trained(data, callbacks=[SlowStep()])
    assert round(curve[-1]["seconds"] / 3600) == 1


def test_bf16_trains_like_fp32(data):
    rough, exact = (trained(data, hardware=CPU._replace(precision=p)) for p in ("bf16", "fp32"))
    assert rough[1][-1]["dev_ppl"] == pytest.approx(exact[1][-1]["dev_ppl"], rel=0.05)
    assert not torch.equal(weights(rough[0]), weights(exact[0]))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_run_that_is_stopped_twice_ends_bit_for_bit_like_one_that_is_not(data, device):
    changes = {"train.steps": 9, "train.eval_every": 3, "train.average_last": 3}
    hardware = Hardware(torch.device(device), "fp32")
    whole, whole_curve = trained(data, changes, hardware)
    for step in (3, 6):
        with pytest.raises(Stopped, match=f"step {step}"):
            trained(data, changes, hardware, report=lambda _: signal.raise_signal(signal.SIGTERM))
    resumed, curve = trained(data, changes, hardware._replace(precision="bf16", threads=2))
    assert torch.equal(weights(resumed), weights(whole))
    for name in ("step", "tokens", "train_loss", "train_lr", "dev_ppl"):
        assert [point[name] for point in curve] == [point[name] for point in whole_curve]


def test_a_crash_resumes_from_the_last_save_and_a_damaged_save_is_left_out(
    data, monkeypatch, caplog
):
    monkeypatch.setattr(callbacks, "SAVE_EVERY_SECONDS", 0)
    monkeypatch.setattr(callbacks, "_MOST_TIME_SAVING", 1e9)
    with pytest.raises(ZeroDivisionError):
        trained(data, report=lambda _: 1 / 0)
    path = Path("resume.ckpt")
    assert saved_state()["global_step"] == 5
    resumed, curve = trained(data)
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    afresh, fresh_curve = trained(data)
    assert "resume.ckpt is damaged" in caplog.text
    assert torch.equal(weights(resumed), weights(afresh))
    assert curve[-1]["train_loss"] == fresh_curve[-1]["train_loss"]


def test_a_run_may_resume_with_other_micro_batches(data):
    changes = {"model.dropout": 0, "train.steps": 8, "train.eval_every": 4, "train.lr_scale": 0.05}
    whole = trained(data, changes)[1]
    with pytest.raises(Stopped, match="step 3"):
        trained(data, changes, callbacks=[StopAt(3)])
    resumed = trained(data, changes, CPU._replace(micro_tokens=25))[1]
    for name in ("step", "tokens", "train_loss", "train_lr", "dev_ppl"):
        assert [p[name] for p in resumed] == pytest.approx([p[name] for p in whole], rel=1e-4)


class StopAt(pl.Callback):
    """Its state holds an object that torch would refuse to load."""

    def __init__(self, step):
        self.step, self.seen = step, []

    def state_dict(self):
        return {"seen": np.array(self.seen)}

    def load_state_dict(self, state):
        self.seen = state["seen"].tolist()

    def on_before_optimizer_step(self, trainer, *_):
        self.seen.append(trainer.global_step + 1)
        if self.seen[-1] == self.step:
            signal.raise_signal(signal.SIGTERM)


def test_a_users_callback_keeps_its_state_over_a_stop_and_may_be_left_out(data):
    with pytest.raises(Stopped):
        trained(data, callbacks=[StopAt(2)])
    with_it = trained(data, callbacks=[again := StopAt(2)])[0]
    assert again.seen == [1, 2, 3, 4, 5, 6]
    assert torch.equal(weights(trained(data)[0]), weights(with_it))


@pytest.mark.parametrize("mid_step", [False, True])
def test_a_run_that_a_callback_ends_early_is_not_taken_for_whole_and_can_go_on(
    data, monkeypatch, mid_step
):
    def stop_after_step_4(trainer, *_):
        trainer.should_stop = trainer.global_step == 4 and not trainer.is_last_batch

    changes, hardware = (
        {"train.eval_every": 2, "train.average_last": 3},
        CPU._replace(micro_tokens=50),
    )
    whole, whole_curve = trained(data, changes, hardware)
    monkeypatch.setattr(callbacks, "SAVE_EVERY_SECONDS", 0)
    monkeypatch.setattr(callbacks, "_MOST_TIME_SAVING", 1e9)
    stopping = pl.callbacks.EarlyStopping("dev/ppl", min_delta=1e9, patience=1)
    if mid_step:
        stopping = pl.callbacks.LambdaCallback(on_train_batch_end=stop_after_step_4)
    with pytest.raises(EndedEarly, match="at step 4 of 6"):
        trained(data, changes, hardware, callbacks=[stopping])
    assert saved_state()["global_step"] == 3 + mid_step
    resumed, curve = trained(data, changes, hardware)
    assert torch.equal(weights(resumed), weights(whole))
    assert [p["train_loss"] for p in curve] == [p["train_loss"] for p in whole_curve]


def test_micro_batches_are_halved_until_they_hold_single_sentences(data):
    class NoMemory(pl.Callback):
        def on_before_backward(self, *_):
            raise torch.OutOfMemoryError

    sizes = [None]
    with pytest.raises(torch.OutOfMemoryError):
        while True:
            try:
                trained(data, hardware=CPU._replace(micro_tokens=sizes[-1]), callbacks=[NoMemory()])
            except OutOfMemory as error:
                sizes.append(error.micro_tokens)
    assert sizes == [None, 50, 25, 13]


@pytest.mark.parametrize(("lr_scale", "cause"), [(1e30, "nan"), (20, "rose from")])
def test_a_run_that_blows_up_says_so(data, lr_scale, cause):
    with pytest.raises(callbacks.Diverged, match=cause):
        trained(data, {"train.lr_scale": lr_scale})


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("precision", "compiled"), [("fp32", False), ("bf16", False), ("bf16", True)]
)
def test_cuda_trains_and_translates_like_the_cpu(data, precision, compiled):
    changes = {"model.dropout": 0, "train.steps": 40, "train.warmup": 100, "train.eval_every": 20}
    on_cpu, cpu_curve = trained(data, changes)
    model, curve = trained(
        data, changes, Hardware(torch.device("cuda"), precision, compiled=compiled)
    )
    for name in ("train_loss", "dev_ppl"):
        assert curve[-1][name] == pytest.approx(cpu_curve[-1][name], rel=0.02)
    dev, decode = data.held_out["dev"], load_config("toy", {"decode.max_extra": 2}).decode
    on_cpu.load_state_dict(model.state_dict())
    assert perplexity(on_cpu, dev) == pytest.approx(curve[-1]["dev_ppl"], rel=1e-4)
    translations = (translate(m, dev.source, decode) for m in (model, on_cpu))
    assert np.mean([a == b for a, b in zip(*translations, strict=True)]) > 0.98


@pytest.mark.gpu
@pytest.mark.parametrize(
    "change",
    [{"model.encoder_layer": kind} for kind in LAYER_KEYS]
    + [{"model.window": 3}, {"model.positions": "learned"}, {"model.attention_dropout": 0.1}],
    ids=str,
)
def test_every_kind_of_model_repeats_exactly_on_cuda(change):
    changes = change | {"train.batch_tokens": 2000, "data.concat": 4}
    data, hardware = (
        prepare(load_config("toy", changes).data),
        Hardware(torch.device("cuda"), "bf16"),
    )
    first, second = (weights(trained(data, changes, hardware)[0]) for _ in range(2))
    assert torch.equal(first, second)


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_a_cuda_step_repeats_exactly_and_never_waits_for_the_device(data, compiled):
    config, cuda = load_config("toy", SMALL), torch.device("cuda", 0)
    results = []
    for sync_mode in ("default", "error"):  # the first pass may wait, to compile
        module = seeded_module(config).cuda()
        if compiled:
            module.compile_layers()
        adam = module.configure_optimizers()["optimizer"]
        batches = TranslationDataModule(config).train_dataloader()
        batches = apply_to_collection(list(batches), torch.Tensor, torch.Tensor.pin_memory)
        torch.cuda.set_sync_debug_mode(sync_mode)
        try:
            for batch in batches:
                with torch.autocast("cuda", torch.bfloat16):
                    loss = module.loss(batch.to(cuda))
                loss.backward()
                adam.step()
                adam.zero_grad()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        results.append(weights(module))
    assert torch.equal(*results)
