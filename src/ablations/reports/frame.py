"""The DataFrame of a study, as table3.csv holds it: one row for each variant."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ablations.config.identity import format_value, in_order
from ablations.metrics import BLEU, METRICS, SHIPPED, TER, Metric, is_blank
from ablations.reports.formatting import Row
from ablations.reports.judging import judge_study, to_frame
from ablations.reports.paper import paper_row
from ablations.reports.variants import Variant
from ablations.stats import verdicts
from ablations.store.records import Study

# These settings always have a column. Any other that varies gets one under its dotted key.
_SETTINGS = {
    **{name: f"model.{name}" for name in ("layers", "d_model", "d_ff", "heads", "d_k", "d_v")},
    "dropout": "model.dropout",
    "label_smoothing": "train.label_smoothing",
    "positions": "model.positions",
    "window": "model.window",
    "steps": "train.steps",
}
# Scripts rely on this order. Further columns come after these and the settings.
_COLUMNS = """
    group variant layers d_model d_ff heads d_k d_v dropout label_smoothing positions window steps
    seeds params ppl bleu bleu_sd delta_bleu delta_low delta_high p p_adj verdict delta_ppl
    ppl_verdict paper_ppl paper_bleu ppl_sd chrf train_seconds sweep study data note
    seeds_needed to_settle margin delta_ppl_low delta_ppl_high ppl_p ppl_p_adj ppl_seeds_needed
    ppl_to_settle device_seconds tokens_per_s peak_memory_mb best_step overfitted
    blank_share delta_bleu_no_blanks
"""
_TEXT_COLUMNS = "group variant positions sweep study data note label against"
_INTEGER_COLUMNS = "layers d_model d_ff heads d_k d_v window steps seeds params best_step"
SHARED_SEEDS_ONLY = "the difference is over the seeds that both sides have"


def columns_of(metric: Metric) -> dict[str, str]:
    """Return the CSV column of each thing that is known about a metric, by its general name."""
    name = metric.name
    if name == BLEU.name:  # scripts know its columns without its name
        judged = {general: general for general in verdicts.COLUMNS} | {"delta": "delta_bleu"}
    else:
        judged = {general: f"{name}_{general}" for general in verdicts.COLUMNS}
        judged |= {f"delta{end}": f"delta_{name}{end}" for end in ("", "_low", "_high")}
    return {"score": name, "score_sd": f"{name}_sd", **judged}


def is_free_name(name: str) -> bool:
    """Return whether a user's metric can have this name without taking another's column."""
    taken = {column for each in SHIPPED.values() for column in columns_of(each).values()}
    taken |= {*_COLUMNS.split(), "score", "paper", "decimals", "a", "b", "notes", "sentences"}
    taken |= {"label", "against"}
    return taken.isdisjoint(columns_of(replace(TER, name=name)).values())


def build_frame(
    study: Study,
    variants: Sequence[Variant],
    metrics: Sequence[Metric],
    split: str,
    sets: Sequence[str],
) -> pd.DataFrame:
    """Summarise and judge the variants. Each of the dev `sets` also gets a column of scores."""
    metric = metrics[0]
    frame = pd.DataFrame(
        _summary(variant, variants[variant.against])
        | _scores_by_set(variant, metrics, sets)
        | paper
        for variant, paper in zip(variants, _papers_figures(variants), strict=True)
    )
    frame = frame.assign(
        study=study.name, margin=(metric if metric.name == "bleu" else BLEU).margin
    )
    types = dict.fromkeys(_COLUMNS.split(), "float64") | {"overfitted": "boolean"}
    types |= dict.fromkeys(_INTEGER_COLUMNS.split(), "Int64")
    types |= dict.fromkeys(_TEXT_COLUMNS.split(), "object")
    notes = frame["note"].tolist()
    for each in in_column_order(metrics):
        columns, judged = columns_of(each), judge_study(variants, each)
        frame = frame.join(to_frame(judged, range(len(variants)), split).rename(columns=columns))
        types |= {name: verdicts.COLUMNS.get(key, "float64") for key, name in columns.items()}
        types |= {f"{each.name}_{name}": "float64" for name in sets}
        for row, judgement in judged.items():
            if each is metric and judgement.difference.leaves_out_seeds:
                notes[row] = ", ".join([*pd.Series(notes[row]).dropna(), SHARED_SEEDS_ONLY])
    frame = frame.assign(note=notes).reindex(columns=list(types)).astype(types).infer_objects()

    keys = [key for key in varied_keys(variants) if key not in _SETTINGS.values()]
    for place, key in enumerate(keys, len(_COLUMNS.split())):
        values = [variant.config.flat().get(key) for variant in variants]
        frame.insert(place, key, _setting_column(values))
    return frame


def in_column_order(metrics: Sequence[Metric]) -> list[Metric]:
    """Put the usual metrics first, so that choosing another only adds columns at the end."""
    return sorted(metrics, key=lambda metric: [*METRICS, metric.name].index(metric.name))


def varied_keys(variants: Sequence[Variant]) -> list[str]:
    return in_order({key for variant in variants for key in (*variant.changes, *variant.tuned)})


def _summary(variant: Variant, base: Variant) -> Row:
    """Return a variant's row of the frame, but for its verdicts. `base` is its reference."""
    settings, runs = variant.config.flat(), variant.runs
    notes = variant.caveats(base)
    if variant is not base and len(runs) >= verdicts.MIN_SEEDS:  # its verdict rests on base's seeds
        notes += [f"{missing} in {base.label}" for missing in base.missing_seeds()]
    row: Row = {
        "group": variant.group,
        "sweep": variant.sweep or None,
        "variant": variant.name,
        "label": variant.label,
        "against": None if variant is base else base.label,
        "data": variant.config.data.label(),
        "seeds": len(runs),
        "note": ", ".join(notes) or None,
        **{name: settings[key] for name, key in _SETTINGS.items()},
    }
    if len(set(variant.config.model.depths)) > 1:
        row["layers"] = None
    if not runs:
        return row
    for name, scores in variant.scores.items():
        with np.errstate(over="ignore", invalid="ignore"):
            row |= {name: scores.mean(), f"{name}_sd": scores.std(ddof=1) if runs[1:] else None}
    for name in ("train_seconds", "tokens_per_s", "peak_memory_mb"):
        row[name] = np.mean([run.metrics.get(name, np.nan) for run in runs])
    return row | {
        "params": runs[0].metrics["params"],
        "device_seconds": np.mean([run.device_seconds for run in runs]),
        "best_step": variant.best_step(),
        "overfitted": variant.is_overfitted(),
        "blank_share": is_blank(variant.sentences).mean(),
        "delta_bleu_no_blanks": _delta_without_blanks(variant, base),
    }


def _papers_figures(variants: Sequence[Variant]) -> list[Row]:
    """Return the paper's scores for each row that mirrors one of its own.

    Any base mirrors the paper's, so it gets them only if another row does.
    """
    base = variants[0].config
    rows = [
        None if each.against or each.tuned else paper_row(base, each.config) for each in variants
    ]
    is_mirrored = any(row and row.changes for row in rows)
    return [{"paper_ppl": r.ppl, "paper_bleu": r.bleu} if r and is_mirrored else {} for r in rows]


def _scores_by_set(variant: Variant, metrics: Sequence[Metric], sets: Sequence[str]) -> Row:
    arrays = variant.sentences
    return {
        f"{metric.name}_{name}": metric.score_subset(arrays, arrays["set"][0] == index).mean()
        for metric in metrics
        for index, name in enumerate(sets if "set" in arrays else ())
    }


def _delta_without_blanks(variant: Variant, base: Variant) -> float | None:
    """Return the difference in BLEU on the sentences that no run of either side left blank."""
    if variant is base or not variant.can_be_compared(base):
        return None
    blank = np.vstack([is_blank(base.sentences), is_blank(variant.sentences)])
    kept = np.flatnonzero(~blank.any(axis=0))
    if not kept.size:
        return None
    before, after = (BLEU.score_subset(side.sentences, kept).mean() for side in (base, variant))
    return after - before


def _setting_column(values: list[Any]) -> Any:
    """Keep a setting's type, so that a whole number is not written as 8.0."""
    kinds = {type(value) for value in values if value is not None}
    if kinds == {float}:
        return np.array(values, dtype=float)
    if kinds in ({bool}, {int}):
        return pd.array(values)
    return [None if value is None else format_value(value) for value in values]
