"""A run's two kinds of checkpoint: its final weights, and the state that it resumes from."""

import io
import logging
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ablations.config.schema import Config
from ablations.model.transformer import Transformer
from ablations.store.files import atomic_write, check_format, is_valid_zip

WEIGHTS_FORMAT, RESUME_FORMAT = 1, 2

log = logging.getLogger(__name__)


class Trained(NamedTuple):
    """A finished model with what its training measured, so that it can be scored again."""

    model: Transformer
    curve: list[dict[str, int | float]]
    provenance: dict[str, Any]


def save_weights(path: Path, config: Config, trained: Trained) -> None:
    weights = {name: x.cpu() for name, x in trained.model.state_dict().items()}
    content = {"curve": trained.curve, "provenance": trained.provenance}
    _save(path, content | {"config": config.model_dump(), "state_dict": weights}, WEIGHTS_FORMAT)


def load_weights(path: Path, device: torch.device) -> Trained | None:
    if (content := _load(path, WEIGHTS_FORMAT)) is None:
        return None
    config = Config.model_validate(content["config"])
    model = Transformer(config.model, config.data.vocab_size)
    model.load_state_dict(content["state_dict"])
    return Trained(model.to(device), content["curve"], content["provenance"])


def save_state(path: Path, state: dict[str, Any]) -> None:
    _save(path, state, RESUME_FORMAT)


def load_state(path: Path) -> dict[str, Any] | None:
    state = _load(path, RESUME_FORMAT)
    if state and state["format"] == 1:  # one rank, and one pass a step
        state["ranks"] = [{"random": state.pop("random"), "micro_tokens": None}]
    return state


def _save(path: Path, content: dict[str, Any], version: int) -> None:
    buffer = io.BytesIO()  # torch reports a full disk as an obscure RuntimeError
    torch.save(content | {"format": version}, buffer)
    with atomic_write(path) as file:
        file.write(buffer.getbuffer())


def _load(path: Path, newest: int) -> dict[str, Any] | None:
    """None if the file is missing or damaged."""
    if not path.exists():
        return None
    if not is_valid_zip(path):  # torch itself does not check the checksums
        log.warning("%s is damaged and is left out", path)
        return None
    content = torch.load(path, map_location="cpu", weights_only=True)
    check_format(path, content["format"], newest)
    return content
