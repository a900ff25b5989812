"""Where a run trains, and how much fits there. None of this is in its id, or imports torch."""

from typing import Literal, NamedTuple

import joblib
from pydantic import BaseModel, ConfigDict

from ablations.config.schema import Config

Accelerator = Literal["cpu", "cuda"]


class Slot(BaseModel):
    """What one run may use on one machine."""

    model_config = ConfigDict(frozen=True)

    accelerator: Accelerator
    threads: int = 1
    """Each rank has this many."""
    devices: int = 1
    gpus: str = ""
    """This becomes its CUDA_VISIBLE_DEVICES."""
    gpu_memory: int | None = None
    """The smallest GPU has this many bytes, if the command could see it."""
    memory: int | None = None
    """Each rank has this many bytes on a CPU, where the system kills a process that takes more."""
    micro_tokens: int | None = None

    def first_micro_tokens(self, config: Config, world: int) -> int | None:
        """Return the target tokens of a micro-batch, or None if a rank's whole batch fits."""
        if self.micro_tokens or not self.memory:
            return self.micro_tokens
        if working_bytes(config, config.train.batch_tokens // world) <= self.memory:
            return None
        fit = (self.memory - working_bytes(config, 0)) // _bytes_a_token(config)
        return max(256, 1 << max(fit, 1).bit_length() - 1)


class Rank(NamedTuple):
    """One of the processes that train a run together."""

    local: int = 0
    devices: int = 1
    """This counts the devices of one node."""
    node: int = 0
    nodes: int = 1
    rendezvous: str = ""
    """The ranks find each other through this file."""

    @property
    def number(self) -> int:
        return self.node * self.devices + self.local

    @property
    def world(self) -> int:
        return self.nodes * self.devices


def usable_cores() -> int:
    """Return the physical cores, or fewer under an affinity mask or a container's CPU quota."""
    return joblib.cpu_count(only_physical_cores=True)


def rough_size(config: Config) -> int:
    """Return about the number of parameters, without the seconds that importing torch takes."""
    model = config.model
    attention = (model.heads + (model.kv_heads or model.heads)) * sum(model.head_sizes)
    feed_forward, (encoder, decoder) = (2 + model.is_gated) * model.d_ff, model.depths
    layers = (encoder + 2 * decoder) * attention + (encoder + decoder) * feed_forward
    tables = {"all": 1, "decoder": 2, "none": 3}[model.tie]
    return model.d_model * (tables * config.data.vocab_size + layers)


def rough_work(config: Config) -> int:
    """Return a number that is proportional to the operations that training takes."""
    return rough_size(config) * config.train.steps * config.train.batch_tokens


def working_bytes(config: Config, tokens: int) -> int:
    """Estimate the weights, gradients, Adam's moments and one micro-batch's activations."""
    return 24 * rough_size(config) + tokens * _bytes_a_token(config)


def _bytes_a_token(config: Config) -> int:
    model = config.model
    inner = (4 if model.is_gated else 1) * model.d_ff
    logits = 12 * config.data.vocab_size if config.train.loss else 0  # a plug-in holds them whole
    return 4 * sum(model.depths) * (14 * model.d_model + inner) + logits
