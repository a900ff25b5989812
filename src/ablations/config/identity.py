"""What makes two runs the same run, and what to call them."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

from ablations.config.paths import READING_KEYS, SPLITS
from ablations.config.schema import DEFAULTS, Config

RECIPE = 1
"""Raise this when a change to the code alters what a config means."""


# The fingerprint stands for the pairs, and a test set only adds scores to a run.
_NOT_IN_AN_ID = {f"data.{name}" for name in ("corpus", "dev_sets", *SPLITS, *READING_KEYS)}


def digest(content: Any, length: int = 12) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:length]


def run_id(config: Config, fingerprint: str) -> str:
    settings = {
        key: value
        for key, value in config.resolved().flat().items()
        if value != DEFAULTS[key] and key not in _NOT_IN_AN_ID
    }
    return digest({"settings": settings, "data": fingerprint, "recipe": RECIPE})


def variant_of(config: Config) -> Config:
    """Return the one config that stands for all the seeds and spellings of a variant."""
    data = config.data.model_copy(update={"test": DEFAULTS["data.test"]})
    return config.resolved().model_copy(update={"seed": DEFAULTS["seed"], "data": data})


def differences(base: Config, config: Config) -> dict[str, Any]:
    """Return the settings that are not as in `base`, apart from the seed and the test set."""
    old = base.flat()
    changed = {key: new for key, new in config.flat().items() if new != old[key]}
    return {key: new for key, new in changed.items() if key not in ("seed", "data.test")}


def variant_changes(base: Config, config: Config) -> dict[str, Any]:
    """Return the fewest changes that turn `base` into `config`. d_k and d_v may follow others."""
    changes = differences(base, config.resolved())
    for name in config.model.needless_changes(base.model):
        del changes[f"model.{name}"]
    per_head, remainder = divmod(config.model.d_model, config.model.heads)
    for name in ("d_k", "d_v"):
        follows = getattr(base.model, name) is None and not remainder
        if follows and changes[f"model.{name}"] == per_head:
            del changes[f"model.{name}"]
    return changes


def varied_keys(base: Config, configs: Iterable[Config]) -> list[str]:
    """Return the keys that any of the configs changes, in the schema's order."""
    keys = {key for config in configs for key in variant_changes(base, config)}
    return [key for key in base.flat() if key in keys]


def weights_id(base: Config, config: Config, fingerprint: str) -> str:
    """Runs that differ only in their decoding share the weights of the one that decodes as base."""
    return run_id(config.model_copy(update={"decode": base.decode}), fingerprint)


def variant_name(base: Config, config: Config) -> str:
    """Name a variant by its changes, such as `heads=4`, or `base` if it has none."""
    changes = variant_changes(base, config)
    words = [f"{key.rpartition('.')[2]}={format_value(value)}" for key, value in changes.items()]
    return " ".join(words) or "base"


def format_value(value: Any) -> str:
    """Format a setting as it would be written in a config file."""
    return value if isinstance(value, str) else json.dumps(value)
