"""Sweep files, in W&B's format."""

import itertools
import json
import logging
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal

from ablations.config.changes import Change
from ablations.config.schema import SECTIONS
from ablations.config.yaml_files import GROUPS, SWEEPS, find_yaml, place_of, read_mapping
from ablations.errors import UserError, suggest
from ablations.sweeps.goals import DEFAULT_GOAL, Goal, Ladder, read_goal, read_ladder
from ablations.sweeps.parameters import Parameter, changes_of, is_number, read_parameters

MAX_POINTS = 10_000

_BUNDLES = {"table3": [*GROUPS], "all": [*SWEEPS]}
_METHODS = ("grid", "random", "bayes")
_READ_HERE = ("method", "parameters", "metric", "early_terminate", "run_cap")
_ONLY_FOR_WANDB = (
    *("program", "command", "name", "description", "project", "entity", "metrics"),
    *("controller", "job", "image_uri", "scheduler", "apiVersion", "kind"),
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sweep:
    name: str
    content: Mapping[Any, Any]
    method: Literal["grid", "random", "bayes"]
    parameters: list[Parameter]
    goal: Goal
    ladder: Ladder | None
    run_cap: int | None

    @property
    def is_search(self) -> bool:
        """Stopping runs early would bias a comparison, so a grid that does is a search too."""
        return self.method != "grid" or self.ladder is not None

    @property
    def axes(self) -> dict[str, dict[str, Any]]:
        return {parameter.key: parameter.axis for parameter in self.parameters}

    @property
    def draws(self) -> list[dict[str, Any]]:
        """A grid's, in W&B's order."""
        keys = [parameter.key for parameter in self.parameters]
        grid = itertools.product(*(parameter.draws for parameter in self.parameters))
        return [dict(zip(keys, each, strict=True)) for each in itertools.islice(grid, self.run_cap)]

    @property
    def points(self) -> list[list[Change]]:
        """A grid's."""
        return [self.changes(self.point(drawn)) for drawn in self.draws]

    def point(self, drawn: Mapping[str, Any]) -> dict[str, Any]:
        return {each.key: each.value(drawn[each.key]) for each in self.parameters}

    def changes(self, point: Mapping[str, Any]) -> list[Change]:
        return [change for each in self.parameters for change in each.changes(point[each.key])]


def read_sweeps(names: Iterable[str | Path]) -> list[Sweep]:
    paths: dict[str, Path] = {}
    for name in (part for given in names for part in _BUNDLES.get(str(given), [given])):
        path = find_yaml(name, "sweep", aliases=_BUNDLES)
        if not paths.setdefault(path.stem, path).samefile(path):
            raise UserError(f'{path} and {paths[path.stem]} are both "{path.stem}"; rename one')
    return [parse_sweep(name, read_mapping(path), str(path)) for name, path in paths.items()]


def parse_sweep(name: str, content: Mapping[Any, Any], source: str) -> Sweep:
    _check_keys(content, source)
    if (method := content.get("method")) not in _METHODS:
        place, advice = place_of(source, content, "method"), suggest(str(method), _METHODS)
        problem = 'the sweep has no "method"' if method is None else f'unknown method "{method}"'
        raise UserError(f"{place}: {problem}; {advice}")
    parameters = list(read_parameters(content, source, grid=method == "grid"))
    cap = content.get("run_cap")
    if cap is not None and not (is_number(cap) and cap >= 1 and cap % 1 == 0):
        place = place_of(source, content, "run_cap")
        raise UserError(f'{place}: "run_cap" needs a whole number from 1 up')
    if method == "grid" and (size := math.prod(map(_size, parameters))) > MAX_POINTS:
        raise UserError(f"{source}: {size:,} points are over the limit of {MAX_POINTS:,}; split it")
    ladder = read_ladder(content, source) if content.get("early_terminate") else None
    metric, goal = content.get("metric"), DEFAULT_GOAL
    if ladder or method == "bayes" or (method == "random" and metric):
        goal = read_goal(content, source)
    elif isinstance(metric, Mapping) and "target" in metric:
        try:
            goal = read_goal(content, source)
        except UserError as error:  # a grid can do without its metric
            log.warning("%s; the target is ignored", error)
    return Sweep(name, content, method, parameters, goal, ladder, cap and int(cap))


def parse_point(text: str) -> list[Change]:
    """The changes in one point of a sweep, which a W&B agent passes as JSON."""
    place = "the trial's JSON"
    pairs = point_values(text).items()
    return [change for key, value in pairs for change in changes_of(key, value, place, place)]


def point_values(text: str) -> dict[str, Any]:
    try:
        point = json.loads(text)
    except (ValueError, RecursionError):
        point = None
    if not isinstance(point, dict):
        raise UserError(f'expected a JSON object, such as {{"model.heads": 4}}, but got: {text}')
    return point


def _size(parameter: Parameter) -> int:
    axis = parameter.axis
    return len(axis["choices"]) if "choices" in axis else axis["high"] - axis["low"] + 1


def _check_keys(content: Mapping[Any, Any], source: str) -> None:
    """W&B lets stray keys pass, so real files have them. Only a likely slip is refused."""
    for key in content:
        if key in (*_READ_HERE, *_ONLY_FOR_WANDB):
            continue
        place = place_of(source, content, key)
        if get_close_matches(str(key), _READ_HERE, cutoff=0.7):
            raise UserError(f'{place}: unknown key "{key}"; {suggest(str(key), _READ_HERE)}')
        if str(key).partition(".")[0] in ("seed", *SECTIONS):
            raise UserError(f'{place}: unknown key "{key}"; indent it under "parameters"')
        log.warning('%s: unknown key "%s" is ignored', place, key)
