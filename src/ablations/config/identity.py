"""What makes two runs the same run, and what to call them."""

import hashlib
import json
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from ablations.config.paths import READING_KEYS, SPLITS
from ablations.config.schema import DEFAULTS, Config

RECIPE = 1
"""Raise this when a change to the code alters what a config means."""

TUNING_SEED = 999_999_999
"""A sweep's `tune` chooses its values on runs with this seed, which no table reports."""

Codes = Mapping[str, str]
"""This says which code each of a run's plug-ins has, by its `module:Class`."""

_SHORT_NAMES = {key.rpartition(".")[2] for key in DEFAULTS}

# The fingerprint stands for the pairs, and a test set only adds scores to a run.
_NOT_IN_AN_ID = {f"data.{name}" for name in ("corpus", "dev_sets", *SPLITS, *READING_KEYS)}


def digest(content: Any, length: int = 12) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:length]


def run_id(config: Config, fingerprint: str, code: Codes | None = None) -> str:
    settings = {
        key: value if key in DEFAULTS else _as_compared(value)
        for key, value in config.resolved().flat().items()
        if value != DEFAULTS.get(key) and key not in _NOT_IN_AN_ID
    }
    content = {"settings": settings, "data": fingerprint, "recipe": RECIPE}
    return digest(content | {"code": code} if code else content)


def _as_compared(value: Any) -> Any:
    """A free key has no type, and 1 and 1.0 are the same config."""
    if isinstance(value, tuple):
        return list(map(_as_compared, value))
    return int(value) if isinstance(value, int | float) and value % 1 == 0 else value


def variant_of(config: Config) -> Config:
    """Return the one config that stands for all the seeds and spellings of a variant."""
    data = config.data.model_copy(update={"test": DEFAULTS["data.test"]})
    return config.resolved().model_copy(update={"seed": DEFAULTS["seed"], "data": data})


def differences(base: Config, config: Config) -> dict[str, Any]:
    """Return the settings that are not as in `base`, apart from the seed and the test set."""
    old, new = base.flat(), config.flat()
    changed = (key for key in new | old if new.get(key) != old.get(key))
    return {key: new.get(key) for key in changed if key not in ("seed", "data.test")}


def variant_changes(base: Config, config: Config) -> dict[str, Any]:
    """Return the fewest changes that turn `base` into `config`. d_k and d_v may follow others."""
    changes = differences(base, config.resolved())
    for section in ("model", "train"):
        for name in getattr(config, section).needless_changes(getattr(base, section)):
            del changes[f"{section}.{name}"]
    per_head, remainder = divmod(config.model.d_model, config.model.heads)
    for name in ("d_k", "d_v"):
        follows = getattr(base.model, name) is None and not remainder
        if follows and changes[f"model.{name}"] == per_head:
            del changes[f"model.{name}"]
    return changes


def varied_keys(base: Config, configs: Iterable[Config]) -> list[str]:
    """Return the keys that any of the configs changes, in the schema's order."""
    return in_order({key for config in configs for key in variant_changes(base, config)})


def in_order(keys: Collection[str]) -> list[str]:
    """Return the keys in the schema's order, with the free ones last."""
    return [key for key in DEFAULTS if key in keys] + sorted({*keys} - {*DEFAULTS})


def weights_id(base: Config, config: Config, fingerprint: str, code: Codes | None = None) -> str:
    """Runs that differ only in their decoding share the weights of the one that decodes as base."""
    return run_id(config.model_copy(update={"decode": base.decode}), fingerprint, code)


def variant_name(base: Config, config: Config) -> str:
    """Name a variant by its changes, such as `heads=4`, or `base` if it has none."""
    changes = variant_changes(base, config)
    words = [f"{short_key(key)}={format_value(value)}" for key, value in changes.items()]
    return " ".join(words) or "base"


def short_key(key: str) -> str:
    """Return a key without its section, unless it is a free key that would pass for another."""
    name = key.rpartition(".")[2]
    return key if key not in DEFAULTS and name in _SHORT_NAMES else name


def format_value(value: Any) -> str:
    """Format a setting as it would be written in a config file."""
    return value if isinstance(value, str) else json.dumps(value)
