"""A study's variants as the statistics need them: samples, references, families and looks."""

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace

import pandas as pd

from ablations.config.schema import Config
from ablations.metrics import Metric
from ablations.reports.run_scores import with_scores
from ablations.reports.variants import Variant, gather
from ablations.stats import verdicts
from ablations.stats.intervals import Sample
from ablations.store.records import Study
from ablations.store.settling import Rule


def judge_study(variants: Sequence[Variant], metric: Metric) -> dict[int, verdicts.Judgement]:
    """Judge each row against its reference. False alarms are limited for each sweep."""
    return judge(variants, {row: each.sweep for row, each in enumerate(variants) if row}, metric)


def judge(
    variants: Sequence[Variant], families: Mapping[int, Hashable], metric: Metric
) -> dict[int, verdicts.Judgement]:
    """Judge those rows of `families` that can be compared with the first variant, which is base."""
    base = variants[0]
    if not base.runs:
        return {}
    rows = {
        row: row_to_judge(variants[row], base, metric)._replace(family=family)
        for row, family in families.items()
    }
    margin, higher_is_better = margin_of(metric, base), metric.higher_is_better
    return verdicts.judge(
        _sample(base, metric), rows, margin=margin, higher_is_better=higher_is_better
    )


def row_to_judge(variant: Variant, base: Variant, metric: Metric) -> verdicts.Row:
    against = variant.against or None
    has_other_unit = metric.teacher_forced and not variant.has_same_pieces(base)
    if has_other_unit or not variant.can_be_compared(base):
        return verdicts.Row(None, against=against)
    # Seeds that were added by hand to a settled row make one more look.
    looks = {*variant.looks, max(len(variant.runs), verdicts.MIN_SEEDS)}
    return verdicts.Row(_sample(variant, metric), looks=sorted(looks), against=against)


def margin_of(metric: Metric, base: Variant) -> float | None:
    if metric.margin and metric.margin_is_relative:
        return metric.margin * base.scores[metric.name].mean()
    return metric.margin


def _sample(variant: Variant, metric: Metric) -> Sample:
    seeds = [run.config.seed for run in variant.runs]
    return Sample(seeds, *metric.linearise(variant.sentences), variant.has_diverged())


def look(
    study: Study, sweeps: Collection[str], metric: Metric, rules: Mapping[Config, Rule]
) -> tuple[dict[Config, verdicts.Judgement], dict[Config, Config]]:
    """Judge the sweeps' variants as their table would under these rules of `--settle`.

    Also return what each is judged against. A variant that two of the sweeps list is unclear if it
    is so in either.
    """
    variants = [
        replace(each, looks=rules[each.config].looks) if each.config in rules else each
        for each in with_scores(study, gather(study), "dev", metric)
    ]
    judged = judge_study(variants, metric)
    rows = [row for row in judged if variants[row].sweep in sweeps]
    rows.sort(key=lambda row: judged[row].verdict == "unclear")
    references = {variants[row].config: variants[variants[row].against].config for row in rows}
    return {variants[row].config: judged[row] for row in rows}, references


def to_frame(
    judged: Mapping[int, verdicts.Judgement], rows: Iterable[int], split: str
) -> pd.DataFrame:
    frame = verdicts.to_frame(judged, rows)
    too_small = f"{'dev' if split == 'dev' else 'test'} {verdicts.SET_TOO_SMALL}"
    frame.loc[frame["to_settle"] == verdicts.SET_TOO_SMALL, "to_settle"] = too_small
    return frame
