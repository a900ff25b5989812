"""What `train.precision: auto` means. It follows from flags and shapes, never from timing."""

import logging
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Literal

import torch

from ablations.config.schema import Config
from ablations.errors import UserError
from ablations.store.checkpoints import load_resume_state, load_weights
from ablations.store.files import read_folder
from ablations.store.jobs import begun_jobs
from ablations.store.records import Record, Study

Precision = Literal["fp32", "bf16"]

_NARROWEST_FOR_BF16, _SMALLEST_PRODUCT_FOR_BF16 = 128, 2**23
"""A product's size is tokens × d_model². With AMX, bf16 gained at 128 wide and lost at 64."""

log = logging.getLogger(__name__)


def choose_precision(config: Config, device: torch.device, study: Study | None = None) -> Precision:
    """Give every run of a study the same answer, so that its rows can be compared.

    That is the precision of its runs so far, or else the one that is faster for its base.
    """
    if config.train.precision != "auto":
        return config.train.precision
    usual = None
    if study and study.exists():
        if so_far := Counter(_of_records(study)) or Counter(_of_checkpoints(study)):
            usual = "bf16" if so_far["bf16"] > so_far["fp32"] else "fp32"
        config = study.base().config
    switch, is_faster = os.environ.get("ABLATIONS_BF16"), _bf16_is_faster(config, device)
    wants_bf16 = switch == "1" or (switch != "0" and (usual == "bf16" if usual else is_faster))
    chosen: Precision = "bf16" if wants_bf16 and has_bf16(device) else "fp32"
    if usual and chosen != usual:
        log.warning("it trains in %s, and the study's earlier runs did so in %s", chosen, usual)
    elif usual == "fp32" and not switch and is_faster and has_bf16(device):
        log.warning("it keeps to the study's fp32; a new --study would be faster here, in bf16")
    return chosen


def has_bf16(device: torch.device) -> bool:
    """Return whether the hardware has bf16. Emulated, it is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    flags = torch.cpu.get_capabilities()
    return bool(flags.get("avx512_bf16") or flags.get("amx_bf16"))


def _bf16_is_faster(config: Config, device: torch.device) -> bool:
    """On a CPU, small products gain less than the casts around them cost."""
    width, tokens = config.model.d_model, config.train.batch_tokens
    is_large = width >= _NARROWEST_FOR_BF16 and tokens * width**2 >= _SMALLEST_PRODUCT_FOR_BF16
    return is_large or device.type != "cpu"


def _of_records(study: Study) -> Iterator[str]:
    """Yield what `auto` meant for each of the study's finished runs."""
    base = study.base()
    for record in read_folder(study.results / "records", Record):
        is_auto = record.config.train.precision == "auto"
        if is_auto and base.counts(record) and "precision" in record.provenance:
            yield record.provenance["precision"]


def _of_checkpoints(study: Study) -> Iterator[str]:
    """Yield what `auto` meant for each run that has begun, since it will carry on in that."""
    fingerprint = study.base().fingerprint
    for job in begun_jobs(study):
        if (job.config.train.precision, job.fingerprint) != ("auto", fingerprint):
            continue
        with suppress(OSError, ValueError, UserError):  # another run's trouble is not this one's
            if state := load_resume_state(job.checkpoint, learning_rate=lambda _: 0.0):
                yield state["callbacks"]["Resumable"]["hardware"]["precision"]
            elif weights := load_weights(job.weights):
                yield weights.provenance["precision"]
