"""The samplers and the pruner that a sweep file's `method` and `early_terminate` stand for."""

import copy
from collections.abc import Sequence
from typing import Any

import optuna
from optuna.pruners import BasePruner
from optuna.samplers import BaseSampler, PartialFixedSampler, RandomSampler, TPESampler
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from ablations.config import plugins
from ablations.config.identity import digest
from ablations.errors import UserError
from ablations.store.records import Trial
from ablations.sweeps.files import Goal, Hyperband, Sweep


def sampler_for(sweep: Sweep, past: Sequence[Trial], number: int) -> BaseSampler | None:
    """Return the sampler of the search's trial `number`, or None once a grid is used up.

    Each trial has a seed of its own. So a search draws the same points however often it is stopped,
    and two machines do not draw alike.
    """
    if sweep.method == "grid":  # Optuna's grid samplers repeat points under parallel workers
        used = {digest(trial.drawn) for trial in past}
        unused = next((drawn for drawn in sweep.draws if digest(drawn) not in used), None)
        return None if unused is None else PartialFixedSampler(unused, RandomSampler())
    seed = int(digest([sweep.axes, number], 8), 16)
    if sweep.method == "random":
        return RandomSampler(seed)
    return ImputingTPESampler(sweep.goal, min(10, max(3, (sweep.run_cap or 30) // 3)), seed)


class View:
    """Stands for one of Optuna's objects, with some of its methods replaced."""

    def __init__(self, original: Any, **methods: Any) -> None:
        vars(self).update(methods, _original=original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


class ImputingTPESampler(TPESampler):
    """TPE overlooks failed trials, and would draw them again. This gives them scores, as W&B does.

    Pruned trials are treated likewise. So are running ones, which keeps parallel trials apart.
    """

    def __init__(self, goal: Goal, n_startup_trials: int, seed: int) -> None:
        super().__init__(n_startup_trials=n_startup_trials, seed=seed)
        self._goal, self._scores_needed = goal, n_startup_trials

    def sample_relative(self, study: optuna.Study, *args: Any) -> dict[str, Any]:
        return super().sample_relative(self._with_imputed_scores(study), *args)

    def sample_independent(self, study: optuna.Study, *args: Any) -> Any:
        return super().sample_independent(self._with_imputed_scores(study), *args)

    def _with_imputed_scores(self, study: optuna.Study) -> Any:
        """Return a view of the study in which every trial is complete. Nothing is stored."""
        goal, trials = self._goal, [*latest_trials(study.get_trials(deepcopy=False)).values()]
        scores = [trial.values[0] for trial in trials if trial.state == TrialState.COMPLETE]
        scores.sort(reverse=goal.maximize)

        def completed(trial: FrozenTrial) -> FrozenTrial:
            if trial.state != TrialState.COMPLETE:
                rule = goal.impute if trial.state.is_finished() else goal.impute_while_running
                trial = copy.copy(trial)
                trial.state, trial.value = TrialState.COMPLETE, scores[0 if rule == "best" else -1]
            return trial

        shown = [*map(completed, trials)] if len(scores) >= self._scores_needed else []
        return View(study, _get_trials=lambda *_, **__: shown)


class WandbHyperbandPruner(BasePruner):
    """W&B's rule: at its last rung, a trial worse than the best 1/eta of those there is stopped.

    Unlike Optuna's HyperbandPruner it has one bracket. A step counts the values reported so far.
    """

    def __init__(self, settings: Hyperband) -> None:
        self._settings = settings

    def prune(self, study: optuna.Study, trial: FrozenTrial) -> bool:
        rungs, eta, strict = self._settings
        rung = max((rung for rung in rungs if rung in trial.intermediate_values), default=None)
        if rung is None:
            return False
        sign = -1 if study.direction == StudyDirection.MAXIMIZE else 1  # so that low is good
        trials = latest_trials(study.get_trials(deepcopy=False)).values()
        curves = (each.intermediate_values for each in trials)
        at_rung = sorted(sign * curve[rung] for curve in curves if rung in curve)
        own = {step: sign * value for step, value in trial.intermediate_values.items()}
        return (own[rung] if strict else min(own.values())) > at_rung[int(len(at_rung) / eta)]


def latest_trials(trials: Sequence[FrozenTrial]) -> dict[str, FrozenTrial]:
    """Return Optuna's trial for each of our trials' keys. One that was tried again has several.

    A draw that was interrupted or lost a race has no key, or in earlier releases another's turn.
    """
    return {
        trial.user_attrs["key"]: trial
        for trial in trials
        if "key" in trial.user_attrs and trial.user_attrs.get("turn") in (None, trial.number)
    }


def users_own(given: Any, option: str) -> Any:
    """Return the `sampler` or `pruner` that a user gave, as an object or as `module:Class`."""
    base = {"sampler": BaseSampler, "pruner": BasePruner}[option]
    if isinstance(given, str):
        if ":" not in given:
            example = f"optuna.{option}s:{'Random' if option == 'sampler' else 'Median'}"
            problem = f"name it as module:Class, such as {example}{option.title()}"
            raise plugins.refusal(given, problem, f"--{option}")
        kind = plugins.load_subclass(given, f"--{option}", base)
        try:
            return kind()
        except Exception as error:
            problem = f"it is built without arguments, which raised {plugins.explain(error, given)}"
            advice = "give them in a subclass, or pass the object to `ablations.sweep`"
            raise plugins.refusal(given, f"{problem}; {advice}", f"--{option}") from None
    if given is not None and not isinstance(given, base):
        raise UserError(f"{option}: {given!r} is no instance of Optuna's {base.__name__}")
    return given
