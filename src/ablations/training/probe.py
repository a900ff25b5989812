"""A few seconds of training on made-up sentences, from which a run's time is estimated."""

import time

import numpy as np
import torch

from ablations.config.schema import Config
from ablations.config.tokens import EOS
from ablations.data.batching import Sentences
from ablations.training.datamodule import Batch
from ablations.training.hardware import Hardware
from ablations.training.module import Translator
from ablations.training.placement import Slot, rough_size

_SECONDS, _LENGTH = 1.0, 20
_LARGEST = {"cpu": 2e9, "cuda": 5e11}
"""Parameters times tokens in a step. Beyond this, time is proportional to both."""


def seconds_for_work(config: Config, slot: Slot) -> float:
    """On one device, for one unit of `rough_work`."""
    largest = _LARGEST[slot.accelerator]
    if rough_size(config) * config.train.batch_tokens > largest:
        config = config.model_copy(update={"model": config.model.model_copy(update={"layers": 1})})
    tokens = min(config.train.batch_tokens, max(256, largest / rough_size(config)))
    count = max(1, int(tokens) // _LENGTH)
    ids = np.random.default_rng(0).integers(EOS, config.data.vocab_size, (count, _LENGTH))
    sentences = Sentences.of(ids.tolist())
    hardware = Hardware.set_up(config, slot.accelerator, slot.threads)
    batch = Batch.of(sentences, sentences, np.arange(count)).to(hardware.device)
    module, seconds = Translator(config).to(hardware.device), list[float]()
    while len(seconds) < 2 or sum(seconds[1:]) < _SECONDS:
        start = time.perf_counter()
        with torch.autocast(slot.accelerator, torch.bfloat16, hardware.precision == "bf16"):
            loss = module.loss(batch)
        loss.backward()
        module.model.embedding.weight.grad.sum().item()  # type: ignore[union-attr]  # waits for a GPU
        module.zero_grad()
        seconds.append(time.perf_counter() - start)
    return float(np.median(seconds[1:])) / (rough_size(config) * batch.tokens)
