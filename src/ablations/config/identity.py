"""What makes two runs the same run, and what to call them."""

import hashlib
import json
from typing import Any

from ablations.config.schema import DEFAULTS, Config

RECIPE = 1
"""Goes up when a change to the code alters what a config means."""


def digest(content: Any, length: int = 12) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:length]


def run_id(config: Config, fingerprint: str) -> str:
    settings = {
        key: value
        for key, value in config.resolved().flat().items()
        if value != DEFAULTS[key] and key != "data.corpus"  # the fingerprint stands for it
    }
    return digest({"settings": settings, "data": fingerprint, "recipe": RECIPE})


def variant_of(config: Config) -> Config:
    """One value for all the seeds and spellings of a variant."""
    return config.resolved().with_seed(DEFAULTS["seed"])


def differences(base: Config, config: Config) -> dict[str, Any]:
    """The settings of `config` that are not as in `base`, seed aside."""
    old = base.flat()
    return {key: new for key, new in config.flat().items() if new != old[key] and key != "seed"}


def variant_changes(base: Config, config: Config) -> dict[str, Any]:
    """The fewest changes that turn `base` into `config`: d_k and d_v may follow by themselves."""
    changes = differences(base, config.resolved())
    share, remainder = divmod(config.model.d_model, config.model.heads)
    for name in ("d_k", "d_v"):
        follows = getattr(base.model, name) is None and not remainder
        if follows and changes[f"model.{name}"] == share:
            del changes[f"model.{name}"]
    return changes


def variant_name(base: Config, config: Config) -> str:
    """Such as `heads=4`, or `base`."""
    changes = variant_changes(base, config)
    words = [f"{key.rpartition('.')[2]}={spell(value)}" for key, value in changes.items()]
    return " ".join(words) or "base"


def spell(value: Any) -> str:
    """A setting as it would be written in a config file."""
    return value if isinstance(value, str) else json.dumps(value)
