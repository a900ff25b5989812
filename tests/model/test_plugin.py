import shutil
import sys
from pathlib import Path

import pytest
import torch
from models import assert_near, pack, sentences, small_model

import ablations
from ablations.config.plugins import source_digest
from ablations.config.schema import ModelConfig
from ablations.model.mixers.plugin import check_plugin
from ablations.model.packing import Layout
from ablations.model.transformer import count_parameters

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_layer"
REFERENCE = "my_layers:GatedMean"


@pytest.fixture
def module(workdir, monkeypatch):
    """Copy the example into a working directory that is not on the path."""
    shutil.copytree(EXAMPLE, workdir, dirs_exist_ok=True, ignore=lambda *_: ["__pycache__"])
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    yield workdir / "my_layers.py"
    sys.modules.pop("my_layers", None)


def check(reference=REFERENCE):
    check_plugin(ModelConfig(d_model=16, encoder_layer=reference))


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
        ("self, config: Any", "self", r"TypeError .* made as Layer\(config\)"),
        ("(config.d_model,", "(config.width,", "AttributeError at my_layers.py:14"),
        ("self.gate(x).sigmoid() * ", "", r"given \(3, 12, 16\), it returned \(3, 1, 16\)"),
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
    assert source_digest(f"{name}:GatedMean") is None


def test_the_digest_follows_the_source_without_running_it(module):
    before = source_digest(REFERENCE)
    module.write_bytes(module.read_bytes().replace(b"\n", b"\r\n"))
    assert source_digest(REFERENCE) == before
    module.write_text("raise ValueError")
    assert source_digest(REFERENCE) not in (before, None)


@pytest.mark.slow
def test_the_example_is_swept_against_base_and_its_table_outlives_the_module(module):
    short = {"train.steps": 4, "model.layers": 1, "decode.beam": 1, "decode.max_extra": 0}
    swept = ablations.sweep("own_layer.yaml", "toy", short, study="mine", seeds=1, jobs=1)
    assert swept.variant.tolist() == ["base", f"encoder_layer={REFERENCE}"]
    assert swept.ppl.notna().all()
    assert swept.params[0] - swept.params[1] == 2 * (64 * 64 + 64)
    module.unlink()
    sys.modules.pop("my_layers", None)
    assert ablations.table3("mine").ppl.tolist() == swept.ppl.tolist()
