"""The DataFrame behind every table and plot of a study: one row for each variant."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ablations.config.identity import format_value, in_order
from ablations.config.schema import Config
from ablations.metrics import BLEU, METRICS, SHIPPED, TER, Metric, is_blank
from ablations.reports.formatting import Row, decimals_for, rows_of
from ablations.reports.paper import paper_row
from ablations.reports.run_scores import with_scores
from ablations.reports.variants import Variant, gather, read_records
from ablations.stats import verdicts
from ablations.stats.intervals import Sample
from ablations.store.records import Base, Record, Study
from ablations.store.settling import Rule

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
_BLANK_SHARE_TO_WARN_OF = 0.01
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


@dataclass(frozen=True)
class Results:
    """A study's scores on one set of sentences."""

    study: Study
    base: Base
    split: str
    metrics: Sequence[Metric]  # the first is the one that Table 3 and the plots lead with
    records: Sequence[Record]  # all that are not stale, those of searches too
    stale: int
    variants: Sequence[Variant]  # base comes first
    frame: pd.DataFrame  # what table3.csv holds, in the order of `variants`
    part: str | None = None  # one of the dev sets, if the sentences are only that one's

    @property
    def metric(self) -> Metric:
        return self.metrics[0]

    @property
    def data(self) -> str:
        return self.base.config.data.label()

    @property
    def set_description(self) -> str:
        whole = describe_set(self.base, self.split)
        return f"{self.part}, a part of {whole}" if self.part else whole

    @property
    def differences_title(self) -> str:
        has_others = any(variant.against for variant in self.variants)
        return "Differences from each row's reference" if has_others else "Differences from base"

    @property
    def dev_sets(self) -> Sequence[str]:
        """Return the named sets that the sentences are from, if there are several."""
        return () if self.part else _dev_sets(self.base, self.split)

    @property
    def mirrors_the_paper(self) -> bool:
        return bool(self.frame["paper_bleu"].notna().any())

    def rows(self, metric: Metric | None = None) -> list[Row]:
        """Return the frame's rows, with one metric's columns under their general names.

        Those are `score`, `score_sd`, `paper` and the columns of a verdict. By default, they are
        the first metric's.
        """
        metric = metric or self.metric
        columns = columns_of(metric) | {"paper": f"paper_{metric.name}"}
        style = {"decimals": decimals_for(self.frame[metric.name])} if metric.code else {}
        return [
            row | {general: row.get(name) for general, name in columns.items()} | style
            for row in self._rows
        ]

    @cached_property
    def _rows(self) -> list[Row]:
        pairs = zip(rows_of(self.frame), self.variants, strict=True)
        return [row | {"design": variant.design} for row, variant in pairs]

    def led_by(self, metric: Metric) -> "Results":
        """Return the same results with another of their metrics first."""
        return replace(self, metrics=[metric, *(each for each in self.metrics if each != metric)])

    def on_part(self, name: str) -> "Results":
        """Score and judge the rows again, on one of the dev sets alone."""
        index = self.dev_sets.index(name)
        variants = [_on_part(variant, index, self.metrics) for variant in self.variants]
        frame = _frame(self.study, variants, self.metrics, self.split, sets=())
        return replace(self, variants=variants, frame=frame, part=name)

    def against(self, row: int) -> "Results":
        """Judge every row against this one, which changes places with base."""
        variants, reference = list(self.variants), self.variants[row]
        if row:  # base joins the reference's sweep, so that it is one of that family's tests
            variants[0], variants[row] = reference, replace(variants[0], sweep=reference.sweep)
        variants = [
            replace(each, against=0, looks=[*each.looks, *(reference.looks if row else ())])
            for each in variants
        ]
        frame = _frame(self.study, variants, self.metrics, self.split, self.dev_sets)
        return replace(self, variants=variants, frame=frame)

    def once_each(self, rows: Iterable[int] | None = None) -> list[int]:
        """Return these rows, or all, without those that an earlier sweep lists too."""
        first: dict[Hashable, int] = {}
        for row in range(len(self.variants)) if rows is None else rows:
            variant = self.variants[row]
            reference = self.variants[variant.against].config
            first.setdefault((variant.label, variant.config, reference), row)
        return list(first.values())

    @cached_property
    def redecoded(self) -> dict[int, int]:
        """For each row that only decodes another sweep's models in another way, this has theirs."""
        variants, found = self.variants, {}
        trained = {each.config: row for row, each in enumerate(variants) if row}
        for row in self.once_each():
            as_usual = variants[row].config.model_copy(update={"decode": variants[0].config.decode})
            twin = trained.get(as_usual, row)
            if as_usual != variants[row].config and variants[twin].sweep != variants[row].sweep:
                found[row] = twin
        return found

    @cached_property
    def main_rows(self) -> list[int]:
        """A summary or a plot shows these rows: base, and each other model once."""
        return [row for row in self.once_each() if row not in self.redecoded]

    def in_column_order(self) -> list[Metric]:
        return _in_column_order(self.metrics)

    def sweeps(self) -> dict[str, list[int]]:
        """Return each sweep's rows, without base. Rows of no sweep are under the empty name."""
        return _rows_by_sweep(self.variants)

    def base_and_others(self, rows: Sequence[int]) -> tuple[int, list[int]]:
        """Return a sweep's base, to which `tune` may have given a row, and its other rows."""
        base = next((row for row in rows if self.variants[row].is_tuned_base), 0)
        return base, [row for row in rows if row != base]

    def varied_keys(self, rows: Iterable[int] | None = None) -> list[str]:
        """Return the keys that these rows, or any, change. Keys that only follow are left out."""
        variants = self.variants if rows is None else [self.variants[row] for row in rows]
        return _varied_keys(variants)

    def data_warnings(self) -> list[str]:
        if self.base.synthetic:
            return ["The data is synthetic: these scores say nothing about real translation."]
        return []

    def warnings(self, shown: Sequence[Row]) -> list[str]:
        """Return the warnings for a table that sets these rows' scores against base's."""
        blanks = blank_warnings([self._rows[0], *shown]) if shown else []
        return [*self.data_warnings(), *blanks]


def tabulate(study: Study, split: str = "dev", metric: Metric = BLEU) -> Results:
    """Score and judge every variant of the study, in `metric` and in the usual ones."""
    base = study.base()
    records, stale = read_records(study)
    variants = with_scores(study, gather(study, records), split, metric)
    metrics = shared_metrics(variants, metric)
    frame = _frame(study, variants, metrics, split, _dev_sets(base, split))
    return Results(study, base, split, metrics, records, stale, variants, frame)


def _frame(
    study: Study,
    variants: Sequence[Variant],
    metrics: Sequence[Metric],
    split: str,
    sets: Sequence[str],
) -> pd.DataFrame:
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
    for each in _in_column_order(metrics):
        columns, judged = columns_of(each), judge_study(variants, each)
        frame = frame.join(to_frame(judged, range(len(variants)), split).rename(columns=columns))
        types |= {name: verdicts.COLUMNS.get(key, "float64") for key, name in columns.items()}
        types |= {f"{each.name}_{name}": "float64" for name in sets}
        for row, judgement in judged.items():
            if each is metric and judgement.difference.leaves_out_seeds:
                notes[row] = ", ".join([*pd.Series(notes[row]).dropna(), SHARED_SEEDS_ONLY])
    frame = frame.assign(note=notes).reindex(columns=list(types)).astype(types).infer_objects()

    keys = [key for key in _varied_keys(variants) if key not in _SETTINGS.values()]
    for place, key in enumerate(keys, len(_COLUMNS.split())):
        values = [variant.config.flat().get(key) for variant in variants]
        frame.insert(place, key, _setting_column(values))
    return frame


def shared_metrics(variants: Sequence[Variant], first: Metric) -> list[Metric]:
    """Return `first`, and the usual metrics for which every run has per-sentence statistics."""
    scored = [variant.sentences for variant in variants if variant.runs]
    others = [metric for name, metric in METRICS.items() if name != first.name]
    return [first, *(metric for metric in others if all(map(metric.is_in, scored)))]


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


def describe_set(base: Base, split: str) -> str:
    if split in ("dev", "test"):
        return f"the {split} set of {base.config.data.label()}"
    return f'the set "{split}", after training on {base.config.data.label()}'


def most_blank(rows: Sequence[Row]) -> Row | None:
    """Return the row with the most blank translations, if they are enough to warn of."""
    worst = max(rows, key=lambda row: row["blank_share"] or 0)
    return worst if (worst["blank_share"] or 0) >= _BLANK_SHARE_TO_WARN_OF else None


def blank_warnings(rows: Sequence[Row]) -> list[str]:
    """Warn of blank translations, which can decide a difference. The first row is the reference."""
    if (worst := most_blank(rows)) is None:
        return []
    shown = [worst] if worst is rows[0] or rows[0]["blank_share"] is None else [rows[0], worst]
    shares = ", and up to ".join(f"{row['blank_share']:.1%} in {row['variant']}" for row in shown)
    return [
        f"Blank translations: {shares}. Table 3's CSV has each row's share, and its difference "
        "without them; decode.min_length=1 forbids them."
    ]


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


def _on_part(variant: Variant, index: int, metrics: Sequence[Metric]) -> Variant:
    if "set" not in variant.sentences:  # its sentences are of another dev set
        return replace(variant, runs=(), scores={}, sentences={})
    kept = np.flatnonzero(variant.sentences["set"][0] == index)
    return replace(
        variant,
        scores={metric.name: metric.score_subset(variant.sentences, kept) for metric in metrics},
        sentences={name: values[:, kept] for name, values in variant.sentences.items()},
    )


def _in_column_order(metrics: Sequence[Metric]) -> list[Metric]:
    """Put the usual metrics first, so that choosing another only adds columns at the end."""
    return sorted(metrics, key=lambda metric: [*METRICS, metric.name].index(metric.name))


def _dev_sets(base: Base, split: str) -> Sequence[str]:
    sets = base.config.data.dev_sets or ()
    return sets if split == "dev" and len(sets) > 1 else ()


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


def _rows_by_sweep(variants: Sequence[Variant]) -> dict[str, list[int]]:
    rows = defaultdict(list)
    for row, variant in enumerate(variants[1:], 1):
        rows[variant.sweep].append(row)
    return dict(rows)


def _varied_keys(variants: Sequence[Variant]) -> list[str]:
    return in_order({key for variant in variants for key in (*variant.changes, *variant.tuned)})


def _setting_column(values: list[Any]) -> Any:
    """Keep a setting's type, so that a whole number is not written as 8.0."""
    kinds = {type(value) for value in values if value is not None}
    if kinds == {float}:
        return np.array(values, dtype=float)
    if kinds in ({bool}, {int}):
        return pd.array(values)
    return [None if value is None else format_value(value) for value in values]
