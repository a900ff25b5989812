"""A study's scores and verdicts on one set of sentences, which every table and plot shows."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from ablations.metrics import BLEU, METRICS, Metric
from ablations.reports.formatting import Row, decimals_for, rows_of
from ablations.reports.frame import build_frame, columns_of, in_column_order, varied_keys
from ablations.reports.run_scores import with_scores
from ablations.reports.variants import Variant, gather, read_records
from ablations.store.records import Base, Record, Study

_BLANK_SHARE_TO_WARN_OF = 0.01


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
        frame = build_frame(self.study, variants, self.metrics, self.split, sets=())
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
        frame = build_frame(self.study, variants, self.metrics, self.split, self.dev_sets)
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
        return in_column_order(self.metrics)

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
        return varied_keys(variants)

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
    frame = build_frame(study, variants, metrics, split, _dev_sets(base, split))
    return Results(study, base, split, metrics, records, stale, variants, frame)


def shared_metrics(variants: Sequence[Variant], first: Metric) -> list[Metric]:
    """Return `first`, and the usual metrics for which every run has per-sentence statistics."""
    scored = [variant.sentences for variant in variants if variant.runs]
    others = [metric for name, metric in METRICS.items() if name != first.name]
    return [first, *(metric for metric in others if all(map(metric.is_in, scored)))]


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


def _on_part(variant: Variant, index: int, metrics: Sequence[Metric]) -> Variant:
    if "set" not in variant.sentences:  # its sentences are of another dev set
        return replace(variant, runs=(), scores={}, sentences={})
    kept = np.flatnonzero(variant.sentences["set"][0] == index)
    return replace(
        variant,
        scores={metric.name: metric.score_subset(variant.sentences, kept) for metric in metrics},
        sentences={name: values[:, kept] for name, values in variant.sentences.items()},
    )


def _dev_sets(base: Base, split: str) -> Sequence[str]:
    sets = base.config.data.dev_sets or ()
    return sets if split == "dev" and len(sets) > 1 else ()


def _rows_by_sweep(variants: Sequence[Variant]) -> dict[str, list[int]]:
    rows = defaultdict(list)
    for row, variant in enumerate(variants[1:], 1):
        rows[variant.sweep].append(row)
    return dict(rows)
