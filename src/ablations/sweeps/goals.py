"""A sweep's `metric` and `early_terminate`: what it is after, and which runs it gives up on."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ablations.config.yaml_files import place_of
from ablations.errors import UserError, suggest
from ablations.sweeps.parameters import is_number

_CURVES = ("dev/ppl", "train/loss")
_FINAL = ("dev/bleu", "dev/chrf", "train/seconds", "tokens_per_s", "peak_memory_mb", "params")
_METRIC = {
    "name": (*_CURVES, *_FINAL),
    "goal": ("minimize", "maximize"),
    "impute": ("worst", "best", "latest"),
    "impute_while_running": ("false", "worst", "best", "latest"),
}


class Goal(NamedTuple):
    metric: str
    """As a record spells it, such as `dev_bleu`."""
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
        """What early stopping goes by. A score that exists only at the end is no guide."""
        return self if self.metric.replace("_", "/") in _CURVES else Goal("dev_ppl", False)


DEFAULT_GOAL = Goal("dev_bleu", True)


class Ladder(NamedTuple):
    """W&B's hyperband. A rung counts the times that the metric has been logged."""

    rungs: tuple[int, ...]
    eta: float
    strict: bool

    def should_stop(self, own: Sequence[float], others: Iterable[Sequence[float]]) -> bool:
        """Whether a curve has fallen behind at the last rung that it has reached. Low is good."""
        rung = max((rung for rung in self.rungs if rung <= len(own)), default=None)
        if rung is None:
            return False
        field = sorted(curve[rung - 1] for curve in (own, *others) if len(curve) >= rung)
        return (own[rung - 1] if self.strict else min(own)) > field[int(len(field) / self.eta)]


def read_goal(content: Mapping[Any, Any], source: str) -> Goal:
    block = _block(
        content, source, "metric", [*_METRIC, "target"], "{name: dev/bleu, goal: maximize}"
    )
    words = {"name": "", "goal": "minimize", "impute": "worst", "impute_while_running": "false"}
    words |= {key: str(block[key]).lower() for key in _METRIC if key in block}
    if words["name"].replace("_", "/", 1) in _METRIC["name"]:
        words["name"] = words["name"].replace("_", "/", 1)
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


def read_ladder(content: Mapping[Any, Any], source: str) -> Ladder:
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
    return Ladder(tuple(sorted({int(rung) for rung in rungs if rung >= 1})), eta, strict)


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
