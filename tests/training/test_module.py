import itertools
from functools import partial

import torch
from models import assert_near
from torch._dynamo.testing import CompileCounterWithBackend

from ablations import load_config
from ablations.data.prepared import prepare
from ablations.model.fast import fused_attention
from ablations.training.datamodule import Translations
from ablations.training.hardware import Hardware
from ablations.training.module import Translator


def test_compiled_steps_equal_eager_ones_and_few_graphs_serve_every_shape(monkeypatch):
    """The CUDA path's code, traced on the CPU."""
    counter = CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counter, fullgraph=True))
    monkeypatch.setattr(fused_attention, "SHORT", 0)
    monkeypatch.setenv("ABLATIONS_KERNELS", "0")
    config = load_config("toy", {"model.layers": 2, "model.dropout": 0, "model.norm": "post"})
    data = prepare(config.data)
    modules = Translator(config, compiled=True), Translator(config)
    batches = Translations(config, data.source, data.target, Hardware(torch.device("cpu"), "fp32"))
    for share in itertools.islice(batches, 8):
        losses = [module.loss(share.batch(share.indices)) / share.divisor for module in modules]
        results = (
            [loss, *torch.autograd.grad(loss, list(module.parameters()))]
            for loss, module in zip(losses, modules, strict=True)
        )
        assert_near(*results, 1e-3)
    assert 3 <= counter.frame_count <= 6
