"""A few seconds of training on made-up sentences, from which a run's time is estimated."""

import time

import numpy as np
import torch

from ablations.config.schema import Config, ModelConfig
from ablations.config.tokens import EOS
from ablations.model.packing import Packed
from ablations.training.datamodule import Batch
from ablations.training.hardware import Hardware
from ablations.training.module import TranslationModule
from ablations.training.placement import Slot, rough_size

_SECONDS, _LENGTH = 1.0, 20
_LARGEST = {"cpu": 2e9, "cuda": 5e11}
"""Beyond this many parameters times tokens in a step, time is proportional to both."""
_MOST_PARAMETERS = 50_000_000
"""For a model whose one layer is larger, a layer of the paper's stands in."""


def seconds_for_work(config: Config, slot: Slot) -> float:
    """Return the seconds that one device takes for one unit of `rough_work`."""
    largest = _LARGEST[slot.accelerator]
    if rough_size(config) * config.train.batch_tokens > largest:
        shallow = config.model.model_copy(update={"encoder_layers": 1, "decoder_layers": 1})
        config = config.model_copy(update={"model": shallow})
    if rough_size(config) > _MOST_PARAMETERS:
        config = Config(model=ModelConfig(layers=1), train=config.train, extra=config.extra)
    tokens = min(config.train.batch_tokens, max(256, largest / rough_size(config)))
    count = max(1, int(tokens) // _LENGTH)
    ids = np.random.default_rng(0).integers(EOS, config.data.vocab_size, (count, _LENGTH))
    sentences = Packed.of(ids.flatten(), [_LENGTH] * count)
    hardware = Hardware.set_up(config, slot.accelerator, slot.threads)
    batch = Batch(sentences, sentences, ids.size, 1 / ids.size).to(hardware.device)
    module, seconds = TranslationModule(config).to(hardware.device), list[float]()
    while len(seconds) < 2 or sum(seconds[1:]) < _SECONDS:
        start = time.perf_counter()
        with torch.autocast(slot.accelerator, torch.bfloat16, hardware.precision == "bf16"):
            loss = module.loss(batch)
        loss.backward()
        module.model.embedding.weight.grad.sum().item()  # type: ignore[union-attr]  # waits for a GPU
        module.zero_grad()
        seconds.append(time.perf_counter() - start)
    return float(np.median(seconds[1:])) / (rough_size(config) * ids.size)
