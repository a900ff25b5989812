"""Changes to a config: from config files, sweeps and `key=value` arguments alike."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from ablations.config.paths import FILE_KEYS, anchored
from ablations.config.schema import DEFAULTS, SECTIONS, Config, Conflict, DataConfig
from ablations.config.yaml_files import find_yaml, parse_argument, place_of, read_mapping
from ablations.errors import UserError, closest, suggest

MAX_CHAIN, MAX_EVALUATIONS = 32, 1_000_000

_RATIO = re.compile(r"x(\d{1,9}(?:\.\d{1,9})?)(?:/([1-9]\d{0,8}))?")


def read_config(name: str | Path) -> Config:
    return _read_config_file(find_yaml(name, "config"), ())


def as_config(given: Config | Mapping[str, Any] | str | Path) -> Config:
    """Read a config by name or path, or check an object, which `model_copy` may have altered."""
    if isinstance(given, str | Path):
        return read_config(given)
    content = given.model_dump(warnings=False) if isinstance(given, Config) else given
    return apply_changes(Config(), read_changes(content, "config"))


def _read_config_file(path: Path, children: tuple[Path, ...]) -> Config:
    content = read_mapping(path)
    base = Config()
    if content.get("extends") is not None:
        place = place_of(str(path), content, "extends")
        try:
            parent = find_yaml(str(content["extends"]), "config", near=path)
        except UserError as error:
            raise UserError(f"{place}: {error}") from None
        if parent.resolve() in children:
            raise UserError(f'{place}: {parent} extends this file too; remove one "extends"')
        if len(children) >= MAX_CHAIN:
            raise UserError(f"{place}: over {MAX_CHAIN} configs extend each other; merge some")
        base = _read_config_file(parent, (*children, path.resolve()))
    changes = read_changes(content, str(path))
    return apply_changes(base, [change for change in changes if change.key != "extends"])


class Change(NamedTuple):
    key: str
    value: Any
    place: str
    """This says where it was written, such as `sweeps/heads.yaml:7`."""

    @property
    def folder(self) -> Path:
        """Its relative paths start here: beside its file, or else in the working directory."""
        file, _, line = self.place.rpartition(":")
        return Path(file).parent if line.isdigit() else Path()


def read_changes(mapping: Mapping[Any, Any], source: str, prefix: str = "") -> list[Change]:
    """Return the changes in a mapping whose keys are dotted, nested in sections, or both."""
    changes: list[Change] = []
    for name, value in mapping.items():
        key, place = f"{prefix}{name}", place_of(source, mapping, name)
        if key not in SECTIONS:
            changes.append(Change(key, value, place))
        elif isinstance(value, Mapping):
            changes += read_changes(value, source, f"{key}.")
        elif value is not None:
            example = next((each for each in DEFAULTS if each.startswith(f"{key}.")), f"{key}.size")
            raise UserError(f'{place}: "{key}" is a section; set a key in it, such as "{example}"')
    return changes


def parse_overrides(arguments: Iterable[str]) -> list[Change]:
    """Parse `key=value` arguments, whose values are YAML. The last one for a key wins."""
    changes = {}
    for argument in arguments:
        key, equals, text = argument.partition("=")
        place = f'argument "{argument}"'
        if not equals or not text.strip():
            raise UserError(f"{place}: expected key=value, such as model.heads=4")
        for change in read_changes({key.strip(): parse_argument(text, place)}, place):
            changes[change.key] = change._replace(place=place)
    return list(changes.values())


def split_arguments(arguments: Sequence[str]) -> tuple[list[str], list[Change]]:
    """Separate names and paths from `key=value` changes. A file's name may hold an equals sign."""
    names = [word for word in arguments if "=" not in word or Path(word).is_file()]
    return names, parse_overrides(word for word in arguments if word not in names)


def apply_changes(base: Config, changes: Iterable[Change]) -> Config:
    """Change `base` as it was written; ratios such as `x1/4` refer to its resolved values."""
    nested = base.model_dump()
    resolved = base.resolved().flat() | {
        f"model.{k}": v for k, v in base.model.null_values().items()
    }
    resolved |= {key: value for key, value in base.flat().items() if value is not None}
    made: dict[str, Change] = {}
    for change in changes:
        _check_key(change, made)
        made[change.key] = change
        section, _, name = change.key.rpartition(".")
        (nested[section] if section else nested)[name] = _value(change, resolved.get(change.key))
    nested["data"] |= _implied(base.data, made)
    try:
        config = Config.model_validate(nested)
    except ValidationError as error:
        problem = error.errors()[0]
        change = made[".".join(map(str, problem["loc"][:2]))]
        advice = problem["msg"].removeprefix("Value error, ").replace("Input", "it")
        advice = advice.partition(", unable to")[0]
        if problem["type"] == "literal_error":
            choices = re.findall(r"'([\w:-]+)'", problem["ctx"]["expected"])
            advice = suggest(str(change.value), choices)
        elif DEFAULTS.get(change.key) is None:
            advice += ", or null"
        value = json.dumps(change.value, default=str, ensure_ascii=False)
        raise UserError(f'{change.place}: "{change.key}" cannot be {value}; {advice}') from None
    for keys, message in _conflicts(config):
        culprit = next(change for change in reversed(made.values()) if change.key in keys)
        raise UserError(f"{culprit.place}: {message}")
    return config


def _implied(old: DataConfig, made: Mapping[str, Change]) -> dict[str, Any]:
    """A corpus and the user's files replace each other, and `test: true` keeps the test files."""
    said = {key.removeprefix("data."): change.value for key, change in made.items()}
    implied: dict[str, Any] = {}
    if said.get("train") is not None:
        implied = {"corpus": None}
    elif said.get("corpus") is not None and old.train:
        implied = {"train": None, "dev": None, "test": bool(old.test)}
    other_corpus = said.get("corpus", "multi30k") != "multi30k"
    if other_corpus or said.get("train") is not None or said.get("dev") is not None:
        implied["dev_sets"] = None
    if said.get("dev_sets") is not None:
        implied["dev"] = None
    kept = {"test": old.test} if said.get("test") is True and old.test else {}
    return kept | {name: value for name, value in implied.items() if name not in said}


def _check_key(change: Change, made: Mapping[str, Change]) -> None:
    section, _, name = change.key.partition(".")
    if change.key not in DEFAULTS and not (section == "extra" and name.isidentifier()):
        raise UserError(f'{change.place}: unknown key "{change.key}"; {_advice(change.key)}')
    if change.key in made:
        first = made[change.key].place
        raise UserError(f'{change.place}: "{change.key}" is also set at {first}; keep one of them')


def _advice(unknown: str) -> str:
    """Suggest a key by its name alone, since all keys of a section begin alike."""
    section, _, name = unknown.rpartition(".")
    if section == "extra":
        return "name a free key as the plug-in's constructor does, such as extra.hidden_size"
    keys = {key.rpartition(".")[2]: key for key in DEFAULTS}
    keys |= {word: word for word in (*SECTIONS, "extends") if not section and word != name}
    begun = [known for known in keys if len(name) > 1 and known.startswith(name)]
    if close := min(begun, key=len, default=None) or closest(name, keys):
        return f'did you mean "{keys[close]}"?'
    if names := [known for known, key in keys.items() if key.startswith(f"{section}.")]:
        return f"the keys of {section} are {', '.join(names)}"
    return f"a key begins with its section: {', '.join(SECTIONS)}"


def _value(change: Change, old: Any) -> Any:
    if change.key.removeprefix("data.") in FILE_KEYS:
        return anchored(change.value, change.folder)
    ratio = _RATIO.fullmatch(change.value) if isinstance(change.value, str) else None
    if not ratio:
        return change.value
    start = f'{change.place}: "{change.key}" cannot be {change.value}'
    if type(old) not in (int, float):
        raise UserError(f"{start} of the base's {json.dumps(old)}; give the value itself")
    new = Fraction(str(old)) * Fraction(ratio[1]) / int(ratio[2] or 1)
    if isinstance(old, float):
        return float(new)
    if new.denominator != 1:
        raise UserError(
            f"{start} of the base's {old}, which is {new}; "
            "give a whole number, or a base that the ratio divides"
        )
    return int(new)


def _conflicts(config: Config) -> Iterable[Conflict]:
    train = config.train
    yield from config.data.conflicts()
    yield from config.model.conflicts()
    checkpoints = -(-train.steps // train.eval_every)
    if checkpoints > MAX_EVALUATIONS:
        yield (
            ("train.eval_every", "train.steps"),
            f"{checkpoints:,} evaluations are over the limit of {MAX_EVALUATIONS:,}; "
            'raise "train.eval_every"',
        )
    if train.average_last > checkpoints:
        yield (
            ("train.average_last", "train.eval_every", "train.steps"),
            f'"train.average_last" is {train.average_last}, but {train.steps} steps leave '
            f'{checkpoints} checkpoint(s); lower it or "train.eval_every" ({train.eval_every})',
        )
