"""How each trial of a search stands, going by its runs' records and failures."""

from collections.abc import Callable, Mapping
from statistics import fmean
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from ablations.store.records import Failure, Record, Search, Study, Trial

if TYPE_CHECKING:
    from optuna.distributions import BaseDistribution

State = Literal["complete", "open", "failed", "pruned", "invalid"]


class TrialResult(NamedTuple):
    trial: Trial
    state: State
    records: list[Record]
    score: float | None
    """The score is the metric's mean over the seeds, once all have it."""


def score_of(record: Record, metric: str) -> float:
    return record.metrics[metric] if metric in record.metrics else record.curve[-1][metric]


def trial_result(
    search: Search, trial: Trial, outcome_of: Callable[[str], Record | Failure | None]
) -> TrialResult:
    outcomes = [outcome_of(run_id) for run_id in trial.runs]
    records = [outcome for outcome in outcomes if isinstance(outcome, Record)]
    if trial.dropped:
        return TrialResult(trial, trial.dropped, records, None)
    if len(records) == len(outcomes):
        return TrialResult(
            trial, "complete", records, fmean(score_of(r, search.metric) for r in records)
        )
    failed = any(isinstance(each, Failure) and each.kind != "pruned" for each in outcomes)
    return TrialResult(trial, "failed" if failed else "open", records, None)


def trials_of(study: Study, search: Search) -> list[Trial]:
    """Return a search's trials in order, without those that an edit of its file has outdated."""
    trials = (t for t in study.trials() if (t.search, t.version) == (search.name, search.version))
    return sorted(trials, key=lambda trial: (trial.number, trial.key))


def distributions(axes: Mapping[str, Mapping[str, Any]]) -> dict[str, "BaseDistribution"]:
    from optuna import distributions as kinds

    def one(axis: Mapping[str, Any]) -> "BaseDistribution":
        if "choices" in axis:
            return kinds.CategoricalDistribution(axis["choices"])
        if axis.get("whole"):
            return kinds.IntDistribution(axis["low"], axis["high"])
        return kinds.FloatDistribution(axis["low"], axis["high"], log=axis.get("log", False))

    return {key: one(axis) for key, axis in axes.items()}
