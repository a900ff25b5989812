"""A study's base: choosing it, checking it against the stored one, and varying it."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ablations.config import identity
from ablations.config.changes import Change, apply_changes, read_changes
from ablations.config.loading import read_config
from ablations.config.schema import DEFAULTS, Config
from ablations.config.yaml_files import find_yaml, known_names
from ablations.data.corpora import CORPORA, fingerprint
from ablations.errors import UserError
from ablations.records import Base, Study

_CORPUS_KEYS = ("data.corpus", "data.source", "data.target", "data.test")


def choose_base(
    config: str | Path | Config, overrides: Sequence[Change], study: str | None
) -> tuple[Study, Config]:
    """The study and its base config, whose seed is still the config's own."""
    if isinstance(config, Config):  # it may have been altered, unchecked, with `model_copy`
        written = apply_changes(Config(), read_changes(config.model_dump(warnings=False), "config"))
        name = _name_of(written)
    else:
        written, name = read_config(config), find_yaml(config, "config").stem
    for change in overrides:
        if change.key == "seed":
            raise UserError(f"{change.place}: a sweep's base has no seed; use --seeds N")
    base = apply_changes(written, overrides)
    if changed := identity.differences(written, base):
        name += f"-{identity.digest(changed, 6)}"
    chosen = Study(name if study is None else study)
    check_base(chosen, base)
    return chosen, base


def _name_of(config: Config) -> str:
    """That of a config file with the same settings, so that both find the same runs."""
    for name in known_names("config"):
        with suppress(UserError):
            if not identity.differences(read_config(name), config):
                return name
    return f"custom-{identity.digest(identity.differences(Config(), config), 6)}"


def check_base(study: Study, base: Config) -> None:
    stored = study.base().config if study.exists() else base
    if changed := identity.differences(stored, base):
        old, spell = stored.flat(), identity.spell
        keys = ", ".join(f"{k} was {spell(old[k])}, now {spell(v)}" for k, v in changed.items())
        raise UserError(
            f'{study.results / "study.json"}: the study "{study.name}" has another base ({keys}); '
            "undo that, or start a new study with --study NAME"
        )


def base_of(config: Config) -> Base:
    return Base(
        config=config.with_seed(DEFAULTS["seed"]),
        fingerprint=fingerprint(config.data),
        recipe=identity.RECIPE,
        synthetic=CORPORA[config.data.corpus].synthetic,
    )


def variant(base: Config, changes: Sequence[Change]) -> Config:
    for change in changes:
        if change.key in _CORPUS_KEYS and change.value != base.flat()[change.key]:
            raise UserError(
                f'{change.place}: all variants of a study share their data, so "{change.key}" '
                "belongs in its config; choose one with --config"
            )
    return apply_changes(base, changes).resolved()
