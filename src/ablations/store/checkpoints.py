"""A run's two kinds of checkpoint: its final weights, and the state that it resumes from."""

import io
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ablations.config.identity import weights_id
from ablations.config.schema import Config
from ablations.errors import UserError
from ablations.store.files import atomic_write, check_format, is_valid_zip

WEIGHTS_FORMAT, RESUME_FORMAT = 1, 3

log = logging.getLogger(__name__)


class Weights(NamedTuple):
    """A finished model with what its training measured, so that it can be scored again."""

    config: Config
    state_dict: dict[str, Tensor]
    curve: list[dict[str, int | float]]
    provenance: dict[str, Any]


def save_weights(path: Path, weights: Weights) -> None:
    _save(path, weights._asdict() | {"config": weights.config.model_dump()}, WEIGHTS_FORMAT)


def load_weights(path: Path, wanted: Config | None = None) -> Weights | None:
    """Return None if the file is missing or damaged. Refuse one of another run than `wanted`."""
    if (content := _load(path, WEIGHTS_FORMAT)) is None:
        return None
    config = Config.model_validate(content["config"])
    _check_owner(path, config, wanted)
    return Weights(config, content["state_dict"], content["curve"], content["provenance"])


def _check_owner(path: Path, config: Config, wanted: Config | None) -> None:
    """Runs that differ only in their decoding share their weights."""
    if wanted and weights_id(Config(), config, "") != weights_id(Config(), wanted, ""):
        raise UserError(f"{path} holds another run's weights; restore the right ones, or delete it")


def save_resume_state(path: Path, checkpoint: dict[str, Any]) -> None:
    _save(path, checkpoint, RESUME_FORMAT)


def load_resume_state(
    path: Path, learning_rate: Callable[[int], float], wanted: Config | None = None
) -> dict[str, Any] | None:
    """Return a Lightning checkpoint, or None if the file is missing or damaged.

    Formats before 3 have no scheduler, and `learning_rate(step)` gives them one.
    """
    if (state := _load(path, RESUME_FORMAT)) is None:
        return None
    if config := state.get("hyper_parameters", {}).get("config"):
        _check_owner(path, Config.model_validate(config), wanted)
    if state["format"] == 1:  # it had one rank, and one micro-batch a step
        state["ranks"] = [{"random": state["random"], "micro_tokens": None}]
    return _as_lightning_checkpoint(state, learning_rate) if state["format"] < 3 else state


def _as_lightning_checkpoint(
    state: dict[str, Any], learning_rate: Callable[[int], float]
) -> dict[str, Any]:
    step, (weights, optimizer, curve, average) = state["step"], state["parts"]
    for group in optimizer["param_groups"]:
        group["lr"] = learning_rate(step + 1)
    micro_tokens = min(
        filter(None, (rank["micro_tokens"] for rank in state["ranks"])), default=None
    )
    resumable = {
        "random_states": [rank["random"] for rank in state["ranks"]],
        "hardware": state["hardware"] | {"micro_tokens": micro_tokens},
    }
    return {
        "pytorch-lightning_version": "2.6.0",
        "global_step": step,
        "state_dict": weights,
        "optimizer_states": [optimizer],
        "lr_schedulers": [{"last_epoch": step, "_step_count": step + 1, "lr_lambdas": []}],
        "callbacks": {"LearningCurve": curve, "AverageLast": average, "Resumable": resumable},
        "user_callbacks": {},
        "unlogged_losses": [loss.item() for loss in curve["losses"]],
        "vocabulary": None,
    }


def _save(path: Path, content: dict[str, Any], version: int) -> None:
    buffer = io.BytesIO()  # torch reports a full disk as an obscure RuntimeError
    torch.save(content | {"format": version}, buffer)
    with atomic_write(path) as file:
        file.write(buffer.getbuffer())


def _load(path: Path, newest: int) -> dict[str, Any] | None:
    if not path.exists():
        return None
    if not is_valid_zip(path):  # torch itself does not check the checksums
        log.warning("%s is damaged and is left out", path)
        return None
    content = torch.load(path, map_location="cpu", weights_only=True)
    check_format(path, content["format"], newest)
    return content
