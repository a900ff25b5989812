"""Sweep files, in W&B's format."""

import itertools
import json
import logging
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic_core import to_jsonable_python

from ablations.config.changes import Change
from ablations.config.identity import digest
from ablations.config.schema import SECTIONS
from ablations.config.yaml_files import BUNDLES, find_yaml, place_of, read_mapping
from ablations.errors import UserError, closest, suggest
from ablations.metrics import plain_name
from ablations.store.files import is_plain_name
from ablations.sweeps import designs
from ablations.sweeps.parameters import Parameter, changes_of, is_number, read_parameters

MAX_POINTS = 10_000

_METHODS = ("grid", "random", "bayes")
_READ_HERE = ("method", "parameters", "metric", "early_terminate", "run_cap", *designs.KEYS)
# Whoever writes a key with one of these words asks another question than the sweep would answer.
_WAYS_OUT = {
    r"base|baselines?|controls?|config|extends|defaults?|fixed|overrides?": (
        "choose the base with --config or with key=value arguments"
    ),
    r"against|reference|compare|ablate|match|tuning": (
        'a "design" says what each row is judged against, and "match" and "tune" make it fair'
    ),
    r"include|exclude|conditions?|constraints?": (
        'list the rows that you want under "changes", or as the values of one parameter'
    ),
    r"seeds|margin|settle": "that is an option of the command, such as --seeds 5",
}
_ONLY_FOR_WANDB = (
    *("program", "command", "name", "description", "project", "entity", "metrics"),
    *("controller", "job", "image_uri", "scheduler", "apiVersion", "kind"),
)
_CURVES = ("dev/ppl", "train/loss")
_FINAL = ("dev/bleu", "dev/chrf", "train/seconds", "tokens_per_s", "peak_memory_mb", "params")
_METRIC = {
    "name": (*_CURVES, *_FINAL),
    "goal": ("minimize", "maximize"),
    "impute": ("worst", "best", "latest"),
    "impute_while_running": ("false", "worst", "best", "latest"),
}

log = logging.getLogger(__name__)


class Goal(NamedTuple):
    metric: str
    """It is named as in a record, such as `dev_bleu`."""
    maximize: bool
    target: float | None = None
    impute: str = "worst"
    impute_while_running: str = "false"

    def is_reached(self, score: float) -> bool:
        if self.target is None:
            return False
        return score >= self.target if self.maximize else score <= self.target

    @property
    def watched(self) -> "Goal":
        """Early stopping goes by this goal, as a score that exists only at the end is no guide."""
        return self if self.metric.replace("_", "/") in _CURVES else Goal("dev_ppl", False)


DEFAULT_GOAL = Goal("dev_bleu", True)


class Hyperband(NamedTuple):
    """A sweep's `early_terminate`. A rung counts the times that the metric has been logged."""

    rungs: tuple[int, ...]
    eta: float
    strict: bool


@dataclass(frozen=True)
class Sweep:
    name: str
    content: Mapping[Any, Any]
    method: Literal["grid", "random", "bayes"]
    parameters: list[Parameter]
    goal: Goal
    hyperband: Hyperband | None
    run_cap: int | None
    design: designs.Design

    @property
    def is_search(self) -> bool:
        """Stopping runs early would bias a comparison, so a grid that does is a search too."""
        return self.method != "grid" or self.hyperband is not None

    @property
    def axes(self) -> dict[str, dict[str, Any]]:
        return {parameter.key: parameter.axis for parameter in self.parameters}

    @property
    def draws(self) -> list[dict[str, Any]]:
        """A grid draws every combination, in W&B's order."""
        keys = [parameter.key for parameter in self.parameters]
        grid = itertools.product(*(parameter.draws for parameter in self.parameters))
        return [dict(zip(keys, each, strict=True)) for each in itertools.islice(grid, self.run_cap)]

    @property
    def points(self) -> list[list[Change]]:
        """Each of a grid's points is a list of changes to the base."""
        return [self.changes(self.point(drawn)) for drawn in self.draws]

    def point(self, drawn: Mapping[str, Any]) -> dict[str, Any]:
        return {each.key: each.value(drawn[each.key]) for each in self.parameters}

    def changes(self, point: Mapping[str, Any]) -> list[Change]:
        return [change for each in self.parameters for change in each.changes(point[each.key])]


SweepSource = str | Path | Mapping[str, Any]
"""A sweep is given by its name, its path, or its content."""


def read_sweeps(sources: Iterable[SweepSource]) -> list[Sweep]:
    paths: dict[str, Path] = {}
    sweeps: dict[str, Sweep] = {}
    for source in sources:
        if isinstance(source, Mapping):
            sweep = _parse_mapping(source)
            if sweeps.setdefault(sweep.name, sweep).content != sweep.content:
                raise UserError(f'two sweeps are both "{sweep.name}"; give each its own "name"')
            continue
        for name in BUNDLES.get(str(source), [source]):
            path = find_yaml(name, "sweep", aliases=BUNDLES)
            if path.stem not in sweeps:
                paths[path.stem] = path
                sweeps[path.stem] = parse_sweep(path.stem, read_mapping(path), str(path))
            elif not (path.stem in paths and paths[path.stem].samefile(path)):
                other = paths.get(path.stem, "a dict")
                raise UserError(f'{path} and {other} are both "{path.stem}"; rename one')
    return list(sweeps.values())


def _parse_mapping(given: Mapping[str, Any]) -> Sweep:
    """Parse a dict. Without a `name` it is named for its parameters, so a higher cap extends it."""

    def plain(value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic | range):
            return np.asarray(value).tolist()
        raise UserError(
            f"a sweep cannot hold {value!r}; write it as in a sweep file, such as "
            '{"min": 0.0, "max": 0.3} or {"values": [1, 4]}'
        )

    content = to_jsonable_python(given, fallback=plain)
    asked = [content[key] for key in designs.KEYS if key in content]
    name = content.get("name") or f"sweep-{digest([content.get('parameters'), *asked], 6)}"
    if not isinstance(name, str) or not is_plain_name(name) or len(name.encode()) > 100:
        raise UserError(f'"{name}" cannot name a sweep; use a file name such as my-sweep')
    return parse_sweep(name, content, f'the sweep "{name}"')


def parse_sweep(name: str, content: Mapping[Any, Any], source: str) -> Sweep:
    _check_keys(content, source)
    design = designs.read_design(content, source)
    if (method := content.get("method", "grid" if design.kind else None)) not in _METHODS:
        place, advice = place_of(source, content, "method"), suggest(str(method), _METHODS)
        problem = 'the sweep has no "method"' if method is None else f'unknown method "{method}"'
        raise UserError(f"{place}: {problem}; {advice}")
    _check_design(design, content, source)
    parameters = [] if design.kind else [*read_parameters(content, source, grid=method == "grid")]
    cap = content.get("run_cap")
    if cap is not None and not (is_number(cap) and cap >= 1 and cap % 1 == 0):
        place = place_of(source, content, "run_cap")
        raise UserError(f'{place}: "run_cap" needs a whole number from 1 up')
    if method == "grid" and (size := math.prod(map(_size, parameters))) > MAX_POINTS:
        raise UserError(f"{source}: {size:,} points are over the limit of {MAX_POINTS:,}; split it")
    hyperband = _read_hyperband(content, source) if content.get("early_terminate") else None
    metric, goal = content.get("metric"), DEFAULT_GOAL
    if hyperband or method == "bayes" or ((method == "random" or design.tune) and metric):
        goal = _read_goal(content, source)
    elif isinstance(metric, Mapping) and "target" in metric:
        try:
            goal = _read_goal(content, source)
        except UserError as error:  # a grid can do without its metric
            log.warning("%s; the target is ignored", error)
    return Sweep(name, content, method, parameters, goal, hyperband, cap and int(cap), design)


def parse_point(text: str) -> list[Change]:
    """Return the changes in one point of a sweep, which a W&B agent passes as JSON."""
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
    """W&B lets stray keys pass, so real files have them. One that may matter is refused."""
    for key in content:
        if key in (*_READ_HERE, *_ONLY_FOR_WANDB):
            continue
        place = place_of(source, content, key)
        for words, way_out in _WAYS_OUT.items():
            if re.search(rf"(^|[_ -])({words})($|[_ -])", str(key).lower()):
                raise UserError(f'{place}: a sweep has no "{key}"; {way_out}')
        if closest(str(key), _READ_HERE, likeness=0.7) or {*content} & {*designs.KEYS}:
            raise UserError(f'{place}: unknown key "{key}"; {suggest(str(key), _READ_HERE)}')
        if str(key).partition(".")[0] in ("seed", *SECTIONS):
            raise UserError(f'{place}: unknown key "{key}"; indent it under "parameters"')
        log.warning('%s: unknown key "%s" is ignored', place, key)


def _check_design(design: designs.Design, content: Mapping[Any, Any], source: str) -> None:
    """Refuse a key beside which a design, `match` or `tune` would not act as written."""
    if design.is_plain:
        return
    given = next(key for key in designs.KEYS if key in content)
    clashing = ["early_terminate", *["parameters", "run_cap"] * bool(design.kind)]
    clashing += ["method"] * (content.get("method", "grid") != "grid")
    for key in (key for key in clashing if content.get(key)):
        raise UserError(
            f'{place_of(source, content, key)}: "{given}" makes a grid of its own that is trained '
            f'in full, so it does not go with this "{key}"; drop one of the two'
        )
    if isinstance(content.get("metric"), str):
        place = place_of(source, content, "metric")
        raise UserError(f"{place}: choose the metric that rows are judged in with --metric")
    for change in (change for change in design.changes if change.key == "seed"):
        raise UserError(f"{change.place}: every row gets the same seeds; use --seeds N")


def _read_goal(content: Mapping[Any, Any], source: str) -> Goal:
    block = _block(
        content, source, "metric", [*_METRIC, "target"], "{name: dev/bleu, goal: maximize}"
    )
    words = {"name": "", "goal": "minimize", "impute": "worst", "impute_while_running": "false"}
    words |= {key: str(block[key]).lower() for key in _METRIC if key in block}
    spellings = words["name"].replace("_", "/", 1), f"dev/{plain_name(words['name'])}"
    words["name"] = next((name for name in spellings if name in _METRIC["name"]), words["name"])
    for key, choices in _METRIC.items():
        if words[key] not in choices:
            place, advice = place_of(source, block, key), suggest(words[key], choices)
            raise UserError(f'{place}: the metric\'s {key} cannot be "{words[key]}"; {advice}')
    if "goal" not in block and words["name"] in ("dev/bleu", "dev/chrf"):
        raise UserError(
            f"{place_of(source, block, 'name')}: W&B's default is to minimize, which would seek "
            'the worst translations; add "goal: maximize"'
        )
    if not is_number(block.get("target", 0)):
        raise UserError(f'{place_of(source, block, "target")}: "target" needs a number')
    name, goal, *impute = words.values()
    return Goal(name.replace("/", "_"), goal == "maximize", block.get("target"), *impute)


def _read_hyperband(content: Mapping[Any, Any], source: str) -> Hyperband:
    known = ("type", "min_iter", "max_iter", "s", "eta", "strict")
    block = _block(content, source, "early_terminate", known, "{type: hyperband, min_iter: 2}")

    def check(key: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise UserError(f'{place_of(source, block, key)}: "early_terminate" needs {wanted}')

    check("type", block.get("type") == "hyperband", '"type: hyperband"')
    eta, strict = block.get("eta", 3), block.get("strict", True)
    check("eta", is_number(eta) and eta > 1, 'an "eta" above 1')
    check("strict", isinstance(strict, bool), 'true or false for "strict"')
    for key in ("max_iter", "s") if "max_iter" in block else ("min_iter",):
        value = block.get(key, 0)
        check(key, is_number(value) and value >= 1, '"min_iter", or "max_iter" and "s", from 1 up')
    # Exponents are capped where rungs lie far beyond any run's length, or below 1.
    most = min(1000, int(math.log(2**40, eta)) + 1)
    if "max_iter" in block:
        rungs = [block["max_iter"] / eta**k for k in range(1, min(int(block["s"]), most) + 1)]
    else:
        rungs = [block["min_iter"] * eta**k for k in range(most)]
    return Hyperband(tuple(sorted({int(rung) for rung in rungs if rung >= 1})), eta, strict)


def _block(
    content: Mapping[Any, Any], source: str, name: str, known: Sequence[str], example: str
) -> Mapping[Any, Any]:
    if not isinstance(block := content.get(name), Mapping):
        raise UserError(f"{place_of(source, content, name)}: this sweep needs `{name}: {example}`")
    for key in block:
        if key not in known:
            place = place_of(source, block, key)
            raise UserError(f'{place}: unknown key "{key}"; {suggest(str(key), known)}')
    return block
