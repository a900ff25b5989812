"""A finished model's weights, with what its training measured, so it can be scored again."""

import logging
import pickle
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ablations.config.schema import Config
from ablations.errors import UserError
from ablations.files import replacing
from ablations.model.transformer import Transformer

FORMAT = 1

log = logging.getLogger(__name__)


class Trained(NamedTuple):
    model: Transformer
    curve: list[dict[str, int | float]]
    provenance: dict[str, Any]


def save_weights(path: Path, config: Config, trained: Trained) -> None:
    content = trained._asdict() | {"format": FORMAT, "config": config.model_dump()}
    del content["model"]
    content["state_dict"] = {name: x.cpu() for name, x in trained.model.state_dict().items()}
    with replacing(path) as file:
        torch.save(content, file)


def load_weights(path: Path, device: torch.device) -> Trained | None:
    """None if the file is missing or damaged."""
    if not path.exists():
        return None
    try:
        content = torch.load(path, weights_only=True)
    except (RuntimeError, OSError, EOFError, pickle.UnpicklingError):
        log.warning("%s is damaged and is left out", path)
        return None
    if content["format"] > FORMAT:
        raise UserError(f"{path} was written by a later release; upgrade ablations to read it")
    config = Config.model_validate(content["config"])
    model = Transformer(config.model, config.data.vocab_size)
    model.load_state_dict(content["state_dict"])
    return Trained(model.to(device), *(content[field] for field in Trained._fields[1:]))
