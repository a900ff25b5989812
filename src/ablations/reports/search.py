"""A search's tables: its trials from best to worst, and how much each parameter mattered."""

import math
import warnings
from collections import Counter
from statistics import fmean, stdev
from typing import Any

import pandas as pd

from ablations.config.identity import TUNING_SEED, format_value, variant_of
from ablations.metrics import METRICS
from ablations.reports.formatting import Row, fill
from ablations.reports.writers import Table
from ablations.store.records import Failure, Record, Search, Study
from ablations.store.staleness import current
from ablations.store.trials import TrialResult, distributions, score_of, trial_result, trials_of

SHOWN = 10
_TOP_SHARE = 0.25


def build(study: Study) -> dict[str, Table]:
    """Return the tables of the study's searches, by the stems of their files."""
    if not (searches := study.searches()):
        return {}
    base, tables = study.base(), {}
    everything: list[Record | Failure] = [*study.failures().values(), *study.records().values()]
    outcomes = {outcome.id: outcome for outcome in current(study, everything)}
    base_runs = [
        record
        for record in outcomes.values()
        if isinstance(record, Record) and variant_of(record.config) == variant_of(base.config)
        if record.config.seed != TUNING_SEED
    ]
    for search in searches:
        found = [trial_result(search, trial, outcomes.get) for trial in trials_of(study, search)]
        subject = f'the search "{search.name}" in the study "{study.name}"'
        subject += f", on {base.config.data.label()}"
        tables[f"{search.name}-trials"] = _trials(search, found, base_runs, subject)
        if importances := _importances(search, found, subject):
            tables[f"{search.name}-importances"] = importances
    return tables


def _trials(
    search: Search, found: list[TrialResult], base_runs: list[Record], subject: str
) -> Table:
    sign, metric = -1 if search.maximize else 1, search.metric
    found = sorted(found, key=lambda each: (each.score is None, sign * (each.score or 0)))
    keys = [key for key, axis in search.axes.items() if len(axis.get("choices", "..")) > 1]
    columns = ["trial", "state", *search.axes, "seeds", "score", "score_sd", *METRICS]
    rows = [_row(search, each) for each in found]
    frame = pd.DataFrame(rows, columns=[*columns, "runs", "cause"])
    best: dict[str, list[str]] = {}
    for each, row in zip(found, rows, strict=True):
        # A repeated point is the same runs, and is listed once.
        if each.score is not None and row["runs"] not in best:
            best[row["runs"]] = [
                str(each.trial.number),
                *(_short(each.trial.point[key]) for key in keys),
                str(row["seeds"]),
                fill("{:.4g}", row["score"]) + fill(" ± {:.2g}", row["score_sd"]),
                *(fill("{:.2f}", row[name]) for name in METRICS),
            ]
    header = ["trial", *keys, "n", "score", *(each.label for each in METRICS.values())]
    cells = pd.DataFrame(list(best.values())[:SHOWN], columns=header)
    counts = ", ".join(f"{n} {state}" for state, n in Counter(f.state for f in found).items())
    notes = [
        f"{len(found)} point(s) drawn{counts and ': '}{counts}. The CSV has them all.",
        f"The score is {metric}, to be {'maximized' if search.maximize else 'minimized'}: mean ± "
        "standard deviation over n seeds. The best of many tries is optimistic; confirm it on the "
        "test set, or with new seeds.",
    ]
    if base_runs:
        mean = fmean(score_of(record, metric) for record in base_runs)
        notes.append(f"Base scores {mean:.4g} over {len(base_runs)} seed(s).")
    linked = [key for key in keys if any(isinstance(f.trial.point[key], dict) for f in found)]
    return Table(f"The best trials of {subject}", frame, cells, text_columns=linked, notes=notes)


def _row(search: Search, each: TrialResult) -> Row:
    trial, records = each.trial, each.records
    row: Row = {
        key: format_value(v) if isinstance(v, dict | list) else v for key, v in trial.point.items()
    }
    row |= {"trial": trial.number, "state": each.state, "seeds": len(records), "score": each.score}
    row |= {"runs": " ".join(trial.runs), "cause": trial.cause or None, "score_sd": None}
    if each.score is not None:
        for name in METRICS:
            row[name] = fmean(record.metrics.get(f"dev_{name}", math.nan) for record in records)
        if len(records) > 1:
            row["score_sd"] = stdev(score_of(record, search.metric) for record in records)
    return row


def _short(value: Any) -> str:
    if isinstance(value, dict):
        return " ".join(f"{key}={_short(each)}" for key, each in value.items()) or "base"
    return f"{value:.4g}" if isinstance(value, float) else format_value(value)


def _importances(search: Search, found: list[TrialResult], subject: str) -> Table | None:
    scored = [*{tuple(s.trial.runs): s for s in found if s.score is not None}.values()]
    varied = [key for key in search.axes if len({each.trial.drawn[key] for each in scored}) > 1]
    if not varied or len({each.score for each in scored}) < 2:
        return None
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(direction="maximize" if search.maximize else "minimize")
    space = distributions(search.axes)
    study.add_trials(
        optuna.trial.create_trial(params=each.trial.drawn, distributions=space, value=each.score)
        for each in scored
    )
    with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
        evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=_TOP_SHARE)
        shares = optuna.importance.get_param_importances(study, evaluator=evaluator, params=varied)
    frame = pd.DataFrame(shares.items(), columns=["parameter", "importance"])
    note = (
        f"PED-ANOVA over {len(scored)} distinct points: how far the best quarter of them stands "
        "out from the rest on each axis. The shares sum to 100%, and are rough below 30 points."
    )
    cells = frame.assign(importance=[f"{share:.0%}" for share in shares.values()])
    title = f"What mattered in {subject}"
    return Table(title, frame, cells, text_columns=["parameter"], notes=[note])
