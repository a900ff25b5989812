"""Sweep files, in W&B's format."""

import itertools
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ablations.config.changes import Change, read_changes
from ablations.config.schema import DEFAULTS, SECTIONS
from ablations.config.yaml_files import find_yaml, place_of, read_mapping
from ablations.errors import UserError, suggest
from ablations.reports.paper import GROUPS

MAX_POINTS = 10_000

_BUNDLES = {"table3": [*GROUPS], "all": [*GROUPS, "window"]}
_READ_HERE = ("method", "parameters")
_ONLY_FOR_WANDB = (
    *("program", "command", "metric", "name", "description", "project", "entity"),
    *("controller", "job", "image_uri", "scheduler", "apiVersion", "kind"),
)
_UNSUPPORTED = ("early_terminate", "run_cap", "metrics")


class Sweep(NamedTuple):
    name: str
    points: list[list[Change]]


def read_sweeps(names: Iterable[str | Path]) -> list[Sweep]:
    paths: dict[str, Path] = {}
    for name in (part for given in names for part in _BUNDLES.get(str(given), [given])):
        path = find_yaml(name, "sweep", aliases=_BUNDLES)
        if not paths.setdefault(path.stem, path).samefile(path):
            raise UserError(f'{path} and {paths[path.stem]} are both "{path.stem}"; rename one')
    return [_read_sweep(path) for path in paths.values()]


def parse_point(text: str) -> list[Change]:
    """The changes in one point of a sweep, which a W&B agent passes as JSON."""
    try:
        point = json.loads(text)
    except ValueError:
        point = None
    if not isinstance(point, dict):
        raise UserError(f'expected a JSON object, such as {{"model.heads": 4}}, but got: {text}')
    place = "the trial's JSON"
    return [change for key, value in point.items() for change in _changes(key, value, place, place)]


def _read_sweep(path: Path) -> Sweep:
    content, source = read_mapping(path), str(path)
    for key in content:
        place = place_of(source, content, key)
        if key in _UNSUPPORTED:
            raise UserError(f'{place}: this release does not support "{key}"; remove it')
        if key not in (known := (*_READ_HERE, *_ONLY_FOR_WANDB)):
            raise UserError(f'{place}: unknown key "{key}"; {suggest(str(key), known)}')
    if content.get("method") != "grid":
        place = place_of(source, content, "method")
        raise UserError(f'{place}: this release runs grids alone; write "method: grid"')
    axes = list(_axes(content, source, ""))
    if (size := math.prod(map(len, axes))) > MAX_POINTS:
        raise UserError(f"{path}: {size:,} points are over the limit of {MAX_POINTS:,}; split it")
    points = [[*itertools.chain(*choices)] for choices in itertools.product(*axes)]
    return Sweep(path.stem, points)


def _axes(holder: Mapping[Any, Any], source: str, prefix: str) -> Iterator[list[list[Change]]]:
    """For each parameter, the changes that each of its values makes."""
    parameters = holder.get("parameters")
    if not isinstance(parameters, Mapping) or not parameters:
        place = place_of(source, holder, "parameters")
        raise UserError(
            f'{place}: "parameters" needs a key, as in `model.heads: {{values: [1, 4]}}`'
        )
    for name in sorted(parameters, key=str):  # W&B's order
        key, spec, place = f"{prefix}{name}", parameters[name], place_of(source, parameters, name)
        if isinstance(spec, Mapping) and list(spec) == ["parameters"]:
            yield from _axes(spec, source, f"{key}.")
        else:
            yield [_changes(key, value, place, source) for value in _values(key, spec, place)]


def _values(key: str, spec: Any, place: str) -> list[Any]:
    if isinstance(spec, Mapping):
        keys = set(spec)
        if spec.get("distribution") in ("categorical", "constant"):
            keys.remove("distribution")
        if keys == {"value"}:
            return [spec["value"]]
        if keys == {"values"} and isinstance(spec["values"], list) and spec["values"]:
            return list(spec["values"])
    raise UserError(f'{place}: "{key}" needs either `values: [a, b]` or `value: a`')


def _changes(key: str, value: Any, place: str, source: str) -> list[Change]:
    """What one parameter's value changes. A mapping holds keys that change together."""
    if isinstance(value, Mapping) and key not in DEFAULTS:
        return read_changes(value, source, f"{key}." if key in SECTIONS else "")
    return read_changes({key: value}, place)
