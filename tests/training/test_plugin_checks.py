"""A user's own parts: the examples work, and faulty ones are refused before any training."""

import shutil
import sys
from pathlib import Path

import pytest
import torch
from commands import write_tiny
from models import assert_near, pack, sentences, small_model

import ablations
from ablations.config.schema import DecodeConfig
from ablations.model.attention_maps import attention_maps
from ablations.model.beam_search import beam_search
from ablations.model.packing import Layout
from ablations.model.transformer import count_parameters
from ablations.training.datamodule import Batch
from ablations.training.plugin_checks import check_plugins

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_layer"
REFERENCE = "my_layers:GatedMean"


@pytest.fixture
def module(workdir, monkeypatch):
    """Copy the example into a working directory that is not on the path."""
    shutil.copytree(EXAMPLE, workdir, dirs_exist_ok=True, ignore=lambda *_: ["__pycache__"])
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    return workdir / "my_layers.py"


def check(reference=REFERENCE, key="model.encoder_layer"):
    check_plugins(ablations.load_config("toy", {"model.d_model": 16, key: reference}))


def test_the_example_gets_each_sentence_as_if_it_were_alone(module):
    path, state = list(sys.path), torch.get_rng_state()
    check()
    assert sys.path == path
    assert torch.equal(torch.get_rng_state(), state)
    model = small_model(encoder_layer=REFERENCE)
    mixer, x, lengths = model.encoder[0].self_attention, torch.randn(16, 24), [2, 7, 4]
    own = mixer.layer
    right = [own.gate(rows).sigmoid() * own.value(rows.mean(0)) for rows in x[:13].split(lengths)]
    assert_near([mixer(x, Layout.of(lengths, 16))[:13]], [torch.cat(right)], 1e-5)
    assert count_parameters(model.config, 29) == sum(w.numel() for w in model.parameters())
    with torch.autocast("cpu", torch.bfloat16):
        assert model.encode(pack(sentences(3, 5), 64)).isfinite().all()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("class GatedMean", "class GatedMeans", 'has no "GatedMean"; did you mean "GatedMeans"'),
        ("from typing", "from not_there", r"ModuleNotFoundError at my_layers.py:3 .*not_there"),
        ("class GatedMean(", "class GatedMean((", r"SyntaxError .*my_layers.py, line"),
        ("from typing", "raise SystemExit(3)\nfrom typing", "SystemExit at my_layers.py:3"),
        ("(nn.Module)", "", "subclass of torch's Module"),
        ("self, config: Any", "self", r"TypeError .* built as GatedMean\(config\)"),
        ("(config.d_model,", "(config.width,", "AttributeError at my_layers.py:14"),
        ("self.gate(x).sigmoid() * ", "", r"returned \(3, 1, 16\); .* shape \(3, 12, 16\)"),
        ("self.value(mean)", "self.value(mean), None", "returned a tuple"),
        ("Linear(config.d_model, ", "LazyLinear(", "has a lazy module"),
        ("x: Tensor, mask: Tensor", "x", r"TypeError .* called as layer\(x, mask\)"),
        ("self.value(mean)", "mean", '"value.weight" gets no gradient'),
        ("/ mask.sum(dim=1)[:, None, None]", "/ x.shape[1]", "depends on its padding"),
        ("/ mask.sum(dim=1)", "/ (~mask).sum(dim=1)", "not finite"),
        ("self.value(mean)", "self.value(mean) / self.training", "in eval mode, .* not finite"),
    ],
)
def test_a_faulty_layer_is_refused_with_its_cause(module, old, new, message):
    assert old in module.read_text()
    module.write_text(module.read_text().replace(old, new))
    with pytest.raises(ablations.UserError, match=f'cannot be "{REFERENCE}": .*{message}'):
        check()


@pytest.mark.parametrize("name", ["my_layer", "my.layers"])
def test_a_missing_module_is_named(module, name):
    with pytest.raises(ablations.UserError, match=f'there is no module "{name}"; install it'):
        check(f"{name}:GatedMean")


PARTS = {
    "power_relu": ("power_relu:PowerReLU", "model.feed_forward"),
    "dynamic_tanh": ("dynamic_tanh:DynamicTanh", "model.norm_type"),
    "soft_cap": ("soft_cap:SoftCap", "model.attention"),
    "z_loss": ("z_loss:ZLoss", "train.loss"),
    "lion": ("lion:Lion", "train.optimizer"),
}
MASKED = "scores.masked_fill(~mask, -torch.inf)"


@pytest.mark.parametrize("name", PARTS)
def test_each_example_passes(own_parts, name):
    check(*PARTS[name])


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("power_relu", "self.out(self.inner(x)", "(self.inner(x)", r"returned \(18, 128\)"),
        ("power_relu", "self.inner(x)", "self.inner(x + x.roll(1, 0))", "depends on other tokens"),
        ("power_relu", "self.inner(x)", "self.inner(x.relu_())", "changes x in place"),
        ("power_relu", ".relu() ** self.power", ".log()", "not finite"),
        ("power_relu", "power: float = 2", "power", r"built as PowerReLU\(config\)"),
        ("dynamic_tanh", "self.slope * x", "x", '"slope" gets no gradient'),
        ("dynamic_tanh", "self.slope * x", "self.slope * x / x.std()", "depends on other tokens"),
        ("soft_cap", MASKED, "scores", "looks at padding"),
        ("soft_cap", MASKED, "(scores * mask)", "looks at padding"),
        ("soft_cap", "~mask", "~mask[:, :, -1:]", "looks at the future"),
        ("soft_cap", "~mask", "~(mask[:, :, -1:] if self.training else mask)", "at the future"),
        ("soft_cap", "~mask", "mask", "not finite"),
        ("soft_cap", "q @ k.mT", "(q + q.mean(2, True)) @ k.mT", "looks at padding"),
        ("soft_cap", "q @ k.mT", "q @ k.mT * torch.arange(q.shape[2])[:, None]", "its position"),
        ("soft_cap", "q.shape[-1] ** 0.5", "k.shape[2] ** 0.5", "padded length"),
        ("z_loss", 'reduction="sum"', 'reduction="mean"', "twice the tokens"),
        ("z_loss", 'reduction="sum"', 'reduction="none"', "must return one number"),
        ("z_loss", "targets: Tensor", "", r"called as loss\(logits, targets\)"),
        ("lion", "(torch.optim.Optimizer)", "", "subclass of torch's Optimizer"),
        ("lion", 'group["lr"]', 'self.defaults["lr"]', "ignores the schedule"),
        ("lion", "weight -=", "_ =", "leaves the weights as they were"),
        ("lion", '{"lr": lr,', '{"lr": lr, "kind": Lion,', "could not resume"),
    ],
)
def test_a_faulty_part_is_refused_with_its_cause(own_parts, name, old, new, message):
    path, (reference, key) = Path(f"{name}.py"), PARTS[name]
    assert old in path.read_text("utf-8")
    path.write_text(path.read_text("utf-8").replace(old, new), "utf-8")
    with pytest.raises(ablations.UserError, match=f'"{key}" cannot be "{reference}": .*{message}'):
        check(reference, key)


def test_an_optimiser_that_would_ignore_weight_decay_is_refused(own_parts):
    changes = {"train.optimizer": "lion:Lion", "train.weight_decay": 0.1}
    with pytest.raises(ablations.UserError, match=r'would ignore "train.weight_decay"'):
        check_plugins(ablations.load_config("toy", changes))


def test_plug_ins_that_restate_the_paper_give_its_loss_and_translations(own_parts):
    same = {"model.attention": "soft_cap:SoftCap", "extra.cap": 1e4}
    same |= {"train.loss": "z_loss:ZLoss", "extra.z_weight": 0}
    plain, own = (
        ablations.TranslationModule(ablations.load_config("toy", {"model.window": 5} | changes))
        for changes in ({}, same)
    )
    own.load_state_dict(plain.state_dict())
    source, target = pack(sentences(3, 9), 16), pack(sentences(8, 2), 16)
    batch, decode = Batch(source, target, 10, 0.1), DecodeConfig(max_extra=3)
    assert_near([own.eval().loss(batch)], [plain.eval().loss(batch)], 1e-5)
    assert beam_search(own.model, source, decode) == beam_search(plain.model, source, decode)
    assert_near(
        *(
            attention_maps(m.model, pack([[5, 6, 2]]), pack([[7, 2]]))["cross"]
            for m in (own, plain)
        ),
        1e-4,
    )


@pytest.mark.slow
def test_the_example_of_each_part_is_swept(own_parts, no_wandb):
    write_tiny()
    table = ablations.sweep("own_parts.yaml", "tiny", seeds=1)
    assert table.ppl.nunique() == 6
    assert table.ppl.max() < 500  # guessing gives 1,000


@pytest.mark.slow
def test_the_example_is_swept_against_base_and_its_table_outlives_the_module(module, no_wandb):
    short = {"train.steps": 4, "model.layers": 1, "decode.beam": 1, "decode.max_extra": 0}
    swept = ablations.sweep("own_layer.yaml", "toy", short, study="mine", seeds=1, jobs=1)
    assert swept.variant.tolist() == ["base", f"encoder_layer={REFERENCE}"]
    assert swept.ppl.notna().all()
    assert swept.params[0] - swept.params[1] == 2 * (64 * 64 + 64)
    module.unlink()
    sys.modules.pop("my_layers", None)
    assert ablations.table3("mine").ppl.tolist() == swept.ppl.tolist()
