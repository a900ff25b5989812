"""Choosing a search's next point. It follows from the trials so far, so a search repeats."""

import math
import random
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from ablations.config.identity import digest
from ablations.config.schema import Config
from ablations.errors import UserError
from ablations.store.trials import TrialResult, distributions
from ablations.sweeps.bases import variant
from ablations.sweeps.files import Sweep

_TRIES, _EXAMPLES = 1000, 32


def next_number(past: Sequence[TrialResult]) -> int:
    """The lowest that is free, so that a trial which was lost is drawn again."""
    return min(set(range(len(past) + 1)) - {each.trial.number for each in past})


def draw(sweep: Sweep, past: Sequence[TrialResult]) -> dict[str, Any] | None:
    """A place on each parameter's axis. None once a grid is used up."""
    if sweep.method == "grid":
        used = {digest(each.trial.drawn) for each in past}
        return next((drawn for drawn in sweep.draws if digest(drawn) not in used), None)
    axes = sweep.axes
    seed = int(digest([axes, next_number(past)], 8), 16)
    scores = [each.score for each in past if each.score is not None]
    if sweep.method == "random" or len(scores) < min(10, max(3, (sweep.run_cap or 30) // 3)):
        return _evenly(axes, random.Random(seed))
    return _by_tpe(sweep, axes, past, sorted(scores, reverse=sweep.goal.maximize), seed)


def examples(sweep: Sweep, base: Config) -> list[Config]:
    """Configs that the search may draw, with each of its listed values in at least one.

    A search that can draw no valid config is refused, and so is a value that is never valid.
    """
    axes, chance = sweep.axes, random.Random(0)

    def example(fixed: dict[str, Any]) -> Config:
        for _ in range(_TRIES - 1):
            with suppress(UserError):
                return variant(base, sweep.changes(sweep.point(_evenly(axes, chance) | fixed)))
        return variant(base, sweep.changes(sweep.point(_evenly(axes, chance) | fixed)))

    listed = [{key: choice} for key, axis in axes.items() for choice in axis.get("choices", ())]
    return [example(fixed) for fixed in (*listed, *[dict[str, Any]()] * _EXAMPLES)]


def _evenly(axes: Mapping[str, Mapping[str, Any]], chance: random.Random) -> dict[str, Any]:
    def one(axis: Mapping[str, Any]) -> Any:
        if "choices" in axis:
            return chance.choice(axis["choices"])
        low, high = axis["low"], axis["high"]
        if axis.get("log"):
            return min(high, max(low, math.exp(chance.uniform(math.log(low), math.log(high)))))
        return chance.randint(low, high) if axis.get("whole") else chance.uniform(low, high)

    return {key: one(axis) for key, axis in axes.items()}


def _by_tpe(
    sweep: Sweep, axes: dict[str, Any], past: Sequence[TrialResult], ranked: list[float], seed: int
) -> dict[str, Any]:
    """Optuna would overlook failed trials, and draw them again; so it is shown imputed scores."""
    import optuna

    goal, space = sweep.goal, distributions(axes)
    study = optuna.create_study(
        direction="maximize" if goal.maximize else "minimize",
        sampler=optuna.samplers.TPESampler(n_startup_trials=0, seed=seed),
    )
    for trial, state, _, score in past:
        if score is None:
            # Open trials count as bad too, which keeps parallel ones apart.
            rule = goal.impute_while_running if state == "open" else goal.impute
            score = ranked[0] if rule == "best" else ranked[-1]
        study.add_trial(
            optuna.trial.create_trial(params=trial.drawn, distributions=space, value=score)
        )
    return study.ask(space).params
