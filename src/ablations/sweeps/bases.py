"""A study's base: choosing it, keeping to it, and making variants of it."""

import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ablations.config import identity, plugins, sources
from ablations.config.changes import Change, apply_changes, as_config, read_config
from ablations.config.paths import READING_KEYS
from ablations.config.revisions import REVISIONS, Revision, earlier_forms, undo
from ablations.config.schema import DEFAULTS, Config, Extra
from ablations.config.yaml_files import find_yaml, known_names
from ablations.data.corpora import fingerprint
from ablations.data.pinning import pin
from ablations.errors import UserError, closest
from ablations.store.records import Base, Study

# Scores can be compared only on the same dev set, counted in the same way.
_SHARED = "corpus train dev dev_sets test source target dev_size tokenizer concat"
_READING_KEYS = {f"data.{name}" for name in READING_KEYS}
_CORPUS_KEYS = {f"data.{name}" for name in _SHARED.split()} | _READING_KEYS

log = logging.getLogger(__name__)


def choose_base(
    config: str | Path | Config,
    overrides: Sequence[Change],
    study: str | None,
    is_shared: Callable[[Study, Config], bool] = lambda *_: False,
) -> tuple[Study, Config]:
    """Return the study and its base config, with pinned files and still with its own seed.

    `is_shared` says whether other machines have begun a study on a base.
    """
    for change in overrides:
        if change.key == "seed":
            raise UserError(f"{change.place}: a sweep's base has no seed; use --seeds N")
    written = as_config(config)
    file = None if isinstance(config, Config) else find_yaml(config, "config")

    def resolve(written: Config, undone: Sequence[Revision] = ()) -> tuple[Study, Config]:
        name = file.stem if file else _name_of(written, undone)
        asked = apply_changes(written, overrides)
        base = pinned(asked, overrides)
        if changed := _changed(written, asked, base):
            name += f"-{identity.digest(changed, 6)}"
        return Study(name if study is None else study), base

    chosen, base = resolve(written)
    if begun := _begun_earlier(written, resolve, is_shared):
        if changes := _describe_changes(begun[1], base):
            log.warning(
                'the study "%s" keeps the base that it began with (%s); add --study NAME to start '
                "one on today's config",
                begun[0].name,
                changes,
            )
        chosen, base = begun
    check_base(chosen, base)
    if chosen.exists() and chosen.base().fingerprint != fingerprint(base.data):
        log.warning('the data of the study "%s" has changed, so its runs are stale', chosen.name)
    return chosen, base


def _begun_earlier(
    written: Config,
    resolve: Callable[[Config, Sequence[Revision]], tuple[Study, Config]],
    is_shared: Callable[[Study, Config], bool],
) -> tuple[Study, Config] | None:
    """Return the study and base that the same request gave before a shipped config changed."""
    for count in range(len(REVISIONS)):
        for earlier in earlier_forms(written, REVISIONS[count:]):
            study, base = resolve(earlier, REVISIONS[count:])
            stored = study.base() if study.exists() else None
            if stored and _describe_changes(stored.written, base):
                continue
            if (stored and stored.revisions == count) or is_shared(study, base):
                return study, base
    return None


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
    return {
        key: values.get(key) for key in identity.differences(old, new) if key not in _READING_KEYS
    }


def _name_of(config: Config, undone: Sequence[Revision]) -> str:
    """Name a config after a file with the same settings, so that both find the same runs."""
    for name in known_names("config"):
        with suppress(UserError):
            if not identity.differences(undo(read_config(name), undone), config):
                return name
    return f"custom-{identity.digest(_changed(Config(), config, pinned(config)), 6)}"


def check_base(study: Study, base: Config) -> None:
    """Refuse another base than the stored one."""
    if study.exists() and (changes := _describe_changes(study.base().written, base)):
        raise UserError(
            f'{study.results / "study.json"}: the study "{study.name}" has another base '
            f"({changes}); undo that, or start a new study with --study NAME"
        )


def _describe_changes(stored: Config, base: Config) -> str:
    """Say how `base` differs from a study's. Other data files only make the old runs stale."""
    free = {"data.train", "data.dev"}
    if stored.data.dev != base.data.dev:
        free.add("data.dev_size")
    old = stored.flat()
    return ", ".join(
        f"{key} was {identity.format_value(old.get(key))}, now {identity.format_value(new)}"
        for key, new in identity.differences(stored, base).items()
        if key not in free
    )


def base_of(config: Config) -> Base:
    config = pinned(config)
    return Base(
        config=_without_unused_extra(config).with_seed(DEFAULTS["seed"]),
        extra=config.extra,
        fingerprint=fingerprint(config.data),
        recipe=identity.RECIPE,
        synthetic=config.data.synthetic,
        revisions=len(REVISIONS),
    )


def variant(base: Config, changes: Sequence[Change]) -> Config:
    for change in changes:
        if change.key in _CORPUS_KEYS and _alters(base, change):
            raise UserError(
                f'{change.place}: all variants of a study share their data, so "{change.key}" '
                "belongs in its config; choose one with --config"
            )
    return _without_unused_extra(pinned(apply_changes(base, changes), changes)).resolved()


def warn_of_ignored_keys(base: Config, rows: Sequence[Sequence[Change]]) -> None:
    """Warn of a key that the other settings leave without effect in every row that changes it."""
    effective, ignored = set[str](), dict[str, Change]()
    for changes in rows:
        for change in (change for change in changes if change.key not in effective):
            try:
                others = [other for other in changes if other is not change]
                with_it, without = (apply_changes(base, each) for each in (changes, others))
            except UserError:  # the row needs it
                effective.add(change.key)
                continue
            if with_it.resolved() != without.resolved():
                effective.add(change.key)
            elif with_it != without:
                ignored.setdefault(change.key, change)
    for key in ignored.keys() - effective:
        message = '%s: "%s" has no effect beside the other settings, so it makes no row differ'
        log.warning(message, ignored[key].place, key)


def _free_keys(config: Config) -> set[str]:
    """Return the names of the free keys that the config's plug-ins take."""
    kinds = (sources.load_current(name, f'"{key}"') for key, name in config.plugins.items())
    return {name for kind in kinds if isinstance(kind, type) for name in plugins.free_keys(kind)}


def _without_unused_extra(config: Config) -> Config:
    if not config.extra.root:
        return config
    taken = _free_keys(config)
    kept = {name: value for name, value in config.extra.root.items() if name in taken}
    return config.model_copy(update={"extra": Extra(kept)})


def refuse_unused_extra(changes: Iterable[Change], configs: Iterable[Config]) -> None:
    if not (free := [change for change in changes if change.key.startswith("extra.")]):
        return
    distinct = {tuple(config.plugins.items()): config for config in configs}
    taken = sorted(set().union(*map(_free_keys, distinct.values())))
    for key, _, place in free:
        if (name := key.removeprefix("extra.")) not in taken:
            close = closest(name, taken)
            advice = (
                f'did you mean "extra.{close}"?' if close else "add it to one by name, or drop it"
            )
            raise UserError(f'{place}: no plug-in\'s constructor names "{key}"; {advice}')


def _alters(base: Config, change: Change) -> bool:
    with suppress(UserError):
        data = apply_changes(base, [change]).data
        return data != base.data and (change.key in _READING_KEYS or pin(data) != base.data)
    return True
