"""A sweep's parameters: W&B's distributions, as axes that Optuna can search."""

import json
import math
import sys
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import accumulate
from statistics import NormalDist
from typing import Any

from ablations.config.changes import Change, read_changes
from ablations.config.schema import DEFAULTS, SECTIONS
from ablations.config.yaml_files import place_of
from ablations.errors import UserError, suggest

_RANGES = ("uniform", "log_uniform", "log_uniform_values")
_KEYS: dict[str, dict[str, Any]] = {
    "constant": {"value": ...},
    "categorical": {"values": ...},
    "categorical_w_probabilities": {"values": ..., "probabilities": ...},
    **{
        name: {"min": ..., "max": ...}
        for name in (*_RANGES, "int_uniform", "inv_log_uniform", "inv_log_uniform_values")
    },
    **{name: {"mu": 0, "sigma": 1} for name in ("normal", "log_normal")},
    "beta": {"a": 1, "b": 1},
}
"""These are each distribution's keys, with their defaults."""
_KEYS |= {f"q_{n}": _KEYS[n] | {"q": 1} for n in (*_RANGES, "normal", "log_normal", "beta")}

_QUANTILE = {"low": 1e-9, "high": 1 - 1e-9}
"""Optuna draws evenly, so other distributions are searched by their quantile."""
_LARGEST_EXPONENT = math.log(sys.float_info.max)


@dataclass(frozen=True)
class Parameter:
    key: str
    source: str
    place: str
    spec: dict[str, Any]
    """This is the parameter as written, with its distribution and defaults spelled out."""
    axis: dict[str, Any]
    """The axis offers one of `choices`, or a number from `low` to `high`."""
    value: Callable[[Any], Any]
    """This gives the value that a draw stands for."""

    @property
    def draws(self) -> Sequence[Any]:
        """These are all the draws on an axis of choices or of whole numbers."""
        return self.axis.get("choices") or range(self.axis["low"], self.axis["high"] + 1)

    def locate(self, value: Any) -> Any:
        """Return a draw that stands for a value which W&B has chosen."""
        if "choices" in self.axis:
            return next((each for each in self.draws if self.value(each) == value), self.draws[0])
        low, high = self.axis["low"], self.axis["high"]
        if "values" in self.spec:
            steps = (low + (high - low) * step / 1000 for step in range(1001))
            return next((each for each in steps if self.value(each) == value), low)
        for _ in range(100):  # the others rise along their axis
            middle = (low + high) // 2 if self.axis.get("whole") else (low + high) / 2
            low, high = (middle, high) if self.value(middle) < value else (low, middle)
        return high

    def exact(self, value: Any) -> Any:
        """Undo the rounding error in a step that W&B took: its 0.30000000000000004 is 0.3."""
        if "q" not in self.spec or not is_number(value):
            return value
        is_on_a_grid = self.axis.get("whole")  # a grid steps from min, and a draw from zero
        start = Fraction(str(self.spec["min"] if is_on_a_grid else 0))
        q = Fraction(str(self.spec["q"]))
        steps = (Fraction(value) - start) / q
        return _plain(start + round(steps) * q) if abs(steps - round(steps)) < 1e-6 else value

    def changes(self, value: Any) -> list[Change]:
        return changes_of(self.key, value, self.place, self.source)


def changes_of(key: str, value: Any, place: str, source: str) -> list[Change]:
    """Return what one parameter's value changes. A mapping holds keys that change together."""
    if isinstance(value, Mapping) and key not in DEFAULTS:
        return read_changes(value, source, f"{key}." if key in SECTIONS else "")
    return read_changes({key: value}, place)


def read_parameters(
    holder: Mapping[Any, Any], source: str, *, grid: bool, prefix: str = ""
) -> Iterator[Parameter]:
    parameters = holder.get("parameters")
    if not isinstance(parameters, Mapping) or not parameters:
        place = place_of(source, holder, "parameters")
        raise UserError(
            f'{place}: "parameters" needs a key, as in `model.heads: {{values: [1, 4]}}`'
        )
    for name in sorted(parameters, key=str):  # W&B's order
        key, spec, place = f"{prefix}{name}", parameters[name], place_of(source, parameters, name)
        if isinstance(spec, Mapping) and list(spec) == ["parameters"]:
            yield from read_parameters(spec, source, grid=grid, prefix=f"{key}.")
            continue
        try:
            kind, settings = _complete(spec)
            axis, value = (_on_a_grid if grid else _at_random)(kind, settings)
        except ValueError as error:
            raise UserError(f'{place}: "{key}" {error}') from None
        yield Parameter(key, source, place, settings | {"distribution": kind}, axis, value)


def _complete(spec: Any) -> tuple[str, dict[str, Any]]:
    """Return the distribution's name and keys, or raise ValueError with the rest of a sentence."""
    given = dict(spec) if isinstance(spec, Mapping) else {}
    kind = given.pop("distribution", None) or _implied(given)
    if not isinstance(kind, str) or kind not in _KEYS:
        raise ValueError(f'has the unknown distribution "{kind}"; {suggest(str(kind), _KEYS)}')
    if kind == "categorical" and "probabilities" in given:
        kind = "categorical_w_probabilities"
    for key in given:
        if key not in _KEYS[kind]:
            raise ValueError(f'is {kind}, which has no "{key}"; {suggest(str(key), _KEYS[kind])}')
    settings = _KEYS[kind] | given
    for key, value in settings.items():
        if value is ...:
            raise ValueError(f'is {kind}, which needs "{key}"')
        if key == "values" and not (isinstance(value, list) and value):
            raise ValueError("needs either `values: [a, b]` or `value: a`")
        if key not in ("value", "values", "probabilities") and not is_number(value):
            raise ValueError(f'needs a number for "{key}"; list ratios such as x2 under "values"')
        if key in ("q", "sigma", "a", "b") and value <= 0:
            raise ValueError(f'needs a "{key}" above 0')
    if "min" in settings and settings["min"] >= settings["max"]:
        raise ValueError('needs a "min" below its "max"')
    return kind, settings


def _implied(given: dict[Any, Any]) -> str:
    if "value" in given or "values" in given:
        return "constant" if "value" in given else "categorical"
    if "min" in given or "max" in given:
        whole = all(isinstance(given.get(bound), int) for bound in ("min", "max"))
        return "int_uniform" if whole else "uniform"
    raise ValueError("needs either `values: [a, b]`, `value: a`, or `min` and `max`")


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e300


_Reading = tuple[dict[str, Any], Callable[[Any], Any]]


def _choices(values: Sequence[Any]) -> _Reading:
    by_label = {json.dumps(value, default=str, ensure_ascii=False): value for value in values}
    return {"choices": list(by_label)}, by_label.__getitem__


def _whole(settings: dict[str, Any]) -> _Reading:
    if settings["min"] % 1 or settings["max"] % 1:
        raise ValueError("is int_uniform, which needs whole numbers")
    return {"low": int(settings["min"]), "high": int(settings["max"]), "whole": True}, int


def _on_a_grid(kind: str, settings: dict[str, Any]) -> _Reading:
    if kind in ("constant", "categorical"):
        return _choices(settings.get("values") or [settings["value"]])
    if kind == "int_uniform":
        return _whole(settings)
    if kind == "q_uniform":  # from min, in steps of q, with max left out
        low, high, q = (Fraction(str(settings[key])) for key in ("min", "max", "q"))
        axis = {"low": 0, "high": math.ceil((high - low) / q) - 1, "whole": True}
        return axis, lambda steps: _plain(low + steps * q)
    raise ValueError(
        f'is {kind}, which no grid can list; give it "values", or use "method: random"'
    )


def _at_random(kind: str, settings: dict[str, Any]) -> _Reading:
    if kind.startswith("q_"):
        (axis, exact), q = _at_random(kind[2:], settings), Fraction(str(settings["q"]))
        return axis, lambda drawn: _plain(q * round(exact(drawn) / float(q)))
    if "values" in settings:
        return _weighted(settings["values"], settings.get("probabilities"))
    if kind in ("constant", "int_uniform"):
        return _on_a_grid(kind, settings)
    if kind == "beta":
        from scipy.special import betaincinv

        return _QUANTILE, lambda drawn: float(betaincinv(settings["a"], settings["b"], drawn))
    if kind.endswith("normal"):
        quantile = NormalDist(settings["mu"], settings["sigma"]).inv_cdf
        if kind == "normal":
            return _QUANTILE, quantile
        return _QUANTILE, lambda drawn: math.exp(min(quantile(drawn), _LARGEST_EXPONENT / 2))
    low, high = float(settings["min"]), float(settings["max"])
    if kind.endswith("log_uniform"):
        if max(-low, high) > _LARGEST_EXPONENT:
            raise ValueError(f"is {kind}, whose bounds are exponents; use {kind}_values")
        exponents = (-high, -low) if kind.startswith("inv_") else (low, high)
        low, high = map(math.exp, exponents)
    elif kind != "uniform" and low <= 0:
        raise ValueError(f'is {kind}, which needs a "min" above 0')
    return {"low": low, "high": high, "log": kind != "uniform"}, float


def _weighted(values: list[Any], weights: Any) -> _Reading:
    if weights is None:
        if len((reading := _choices(values))[0]["choices"]) == len(values):
            return reading
        weights = [1 / len(values)] * len(values)  # a value that is listed twice is twice as likely
    if not (
        isinstance(weights, list)
        and len(weights) == len(values)
        and all(is_number(weight) and weight >= 0 for weight in weights)
        and math.isclose(sum(weights), 1, abs_tol=1e-6)
    ):
        raise ValueError('needs "probabilities" that sum to 1, one for each value')
    ends = [end / sum(weights) for end in accumulate(weights)]
    return _QUANTILE, lambda drawn: values[bisect_right(ends, drawn)]


def _plain(number: Fraction) -> int | float:
    """Three times 0.1 is 0.3, and so the same run as a 0.3 that was typed."""
    return int(number) if number.denominator == 1 else float(number)
