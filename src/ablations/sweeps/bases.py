"""A study's base: choosing it, checking it against the stored one, and varying it."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ablations.config import identity
from ablations.config.changes import Change, apply_changes, read_changes
from ablations.config.loading import read_config
from ablations.config.paths import READING_KEYS
from ablations.config.schema import DEFAULTS, Config
from ablations.config.yaml_files import find_yaml, known_names
from ablations.data.corpora import fingerprint
from ablations.data.pinning import pin
from ablations.errors import UserError
from ablations.store.records import Base, Study

# Scores can be compared only on the same dev set, counted in the same way.
_SHARED = ("corpus", "train", "dev", "test", "source", "target", "dev_size", "tokenizer", "concat")
_READING_KEYS = {f"data.{name}" for name in READING_KEYS}
_CORPUS_KEYS = {f"data.{name}" for name in _SHARED} | _READING_KEYS

log = logging.getLogger(__name__)


def choose_base(
    config: str | Path | Config, overrides: Sequence[Change], study: str | None
) -> tuple[Study, Config]:
    """Return the study and its base config, with pinned files and still with its own seed."""
    if isinstance(config, Config):  # it may have been altered, unchecked, with `model_copy`
        written = apply_changes(Config(), read_changes(config.model_dump(warnings=False), "config"))
        name = _name_of(written)
    else:
        written, name = read_config(config), find_yaml(config, "config").stem
    for change in overrides:
        if change.key == "seed":
            raise UserError(f"{change.place}: a sweep's base has no seed; use --seeds N")
    asked = apply_changes(written, overrides)
    base = pinned(asked, overrides)
    if changed := _changed(written, asked, base):
        name += f"-{identity.digest(changed, 6)}"
    chosen = Study(name if study is None else study)
    check_base(chosen, base)
    if chosen.exists() and chosen.base().fingerprint != fingerprint(base.data):
        log.warning('the data of the study "%s" has changed, so its runs are stale', chosen.name)
    return chosen, base


def pinned(config: Config, changes: Sequence[Change] = ()) -> Config:
    """Put digests in place of the config's paths. The `changes` to it must have an effect."""
    data = pin(config.data)
    for change in changes:
        if change.key == "data.test" and config.data.test and not data.test:
            raise UserError(f'{change.place}: there is no test set; name its files in "data.test"')
        if change.key == "data.vocab_size" and config.data.vocab_size != data.vocab_size:
            raise UserError(
                f'{change.place}: the model in "data.subwords" has {data.vocab_size} pieces, which '
                'decides "data.vocab_size"; set one of the two'
            )
    return config.model_copy(update={"data": data})


def _changed(old: Config, new: Config, new_pinned: Config) -> dict[str, Any]:
    """Return what a study's name is made from. Files count by their content, not their paths."""
    values = new_pinned.flat()
    return {key: values[key] for key in identity.differences(old, new) if key not in _READING_KEYS}


def _name_of(config: Config) -> str:
    """Name a config after a file with the same settings, so that both find the same runs."""
    for name in known_names("config"):
        with suppress(UserError):
            if not identity.differences(read_config(name), config):
                return name
    return f"custom-{identity.digest(_changed(Config(), config, pinned(config)), 6)}"


def check_base(study: Study, base: Config) -> None:
    """Refuse another base than the stored one. Other data files only make the old runs stale."""
    stored = study.base().config if study.exists() else base
    free = {"data.train", "data.dev"}
    if stored.data.dev != base.data.dev:
        free.add("data.dev_size")
    if changed := {k: v for k, v in identity.differences(stored, base).items() if k not in free}:
        old, format_value = stored.flat(), identity.format_value
        keys = ", ".join(
            f"{k} was {format_value(old[k])}, now {format_value(v)}" for k, v in changed.items()
        )
        raise UserError(
            f'{study.results / "study.json"}: the study "{study.name}" has another base ({keys}); '
            "undo that, or start a new study with --study NAME"
        )


def base_of(config: Config) -> Base:
    config = pinned(config)
    return Base(
        config=config.with_seed(DEFAULTS["seed"]),
        fingerprint=fingerprint(config.data),
        recipe=identity.RECIPE,
        synthetic=config.data.synthetic,
    )


def variant(base: Config, changes: Sequence[Change]) -> Config:
    for change in changes:
        if change.key in _CORPUS_KEYS and _alters(base, change):
            raise UserError(
                f'{change.place}: all variants of a study share their data, so "{change.key}" '
                "belongs in its config; choose one with --config"
            )
    return pinned(apply_changes(base, changes), changes).resolved()


def _alters(base: Config, change: Change) -> bool:
    with suppress(UserError):
        data = apply_changes(base, [change]).data
        return data != base.data and (change.key in _READING_KEYS or pin(data) != base.data)
    return True
