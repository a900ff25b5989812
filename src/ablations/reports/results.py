"""The numbers behind every table and plot: a row a variant, from records alone."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ablations.config.identity import format_value, varied_keys
from ablations.reports.blanks import blank_cells, blank_warnings
from ablations.reports.cells import Line
from ablations.reports.judging import (
    BLEU_MARGIN,
    SEEDS_FOR_A_VERDICT,
    SMALL_SET,
    Judgement,
    check_margin,
    judge,
)
from ablations.reports.paper import paper_row
from ablations.reports.scored import Scored, score_rows
from ablations.reports.variants import Gathered, gather
from ablations.store.records import Base, Study

SETTINGS = {
    **{name: f"model.{name}" for name in ("layers", "d_model", "d_ff", "heads", "d_k", "d_v")},
    "dropout": "model.dropout",
    "label_smoothing": "train.label_smoothing",
    "positions": "model.positions",
    "window": "model.window",
    "steps": "train.steps",
}
"""Those that always have a column. Any other that varies gets one under its dotted key."""

_COLUMNS = """
    group variant layers d_model d_ff heads d_k d_v dropout label_smoothing positions window steps
    seeds params ppl bleu bleu_sd delta_bleu delta_low delta_high p p_adj verdict delta_ppl
    ppl_verdict paper_ppl paper_bleu ppl_sd chrf train_seconds sweep study data note
    seeds_needed to_settle margin delta_ppl_low delta_ppl_high ppl_p ppl_p_adj ppl_seeds_needed
    ppl_to_settle device_seconds tokens_per_s peak_memory_mb best_step overfitted
    blank_share delta_bleu_no_blanks
"""
_TEXT = "group variant positions verdict ppl_verdict sweep study data note to_settle ppl_to_settle"
_WHOLE = """
    layers d_model d_ff heads d_k d_v window steps seeds params seeds_needed ppl_seeds_needed
    best_step
"""
_JUDGED = {
    "bleu": "delta_bleu delta_low delta_high p p_adj verdict seeds_needed to_settle",
    "ppl": "delta_ppl delta_ppl_low delta_ppl_high ppl_p ppl_p_adj ppl_verdict ppl_seeds_needed "
    "ppl_to_settle",
}


@dataclass(frozen=True)
class Results:
    study: Study
    split: str
    margin: float
    gathered: Gathered
    scored: list[Scored]
    """Base first."""
    frame: pd.DataFrame
    """What `table3.csv` holds, in the order of `scored`."""

    @property
    def data(self) -> str:
        return self.gathered.base.config.data.label()

    @property
    def where(self) -> str:
        return describe_set(self.gathered.base, self.split)

    @cached_property
    def lines(self) -> list[dict[str, Any]]:
        """The frame's rows, with None for what is missing."""
        frame = self.frame.astype(object).where(self.frame.notna(), None)
        return [dict(zip(frame.columns, row, strict=True)) for row in frame.to_numpy()]

    def sweeps(self) -> dict[str, list[int]]:
        """The rows of each sweep, without base. Those of no sweep are under the empty name."""
        return _by_sweep(self.scored)

    def varied(self, rows: list[int] | None = None) -> list[str]:
        """The keys that these rows, or any, change; not those that only follow."""
        scored = self.scored if rows is None else [self.scored[index] for index in rows]
        return _varied(self.gathered.base, scored)

    def data_warnings(self) -> list[str]:
        if self.gathered.base.synthetic:
            return ["The data is synthetic: these scores say nothing about real translation."]
        return []

    def bleu_warnings(self, shown: list[Line]) -> list[str]:
        """For a table that sets these rows' BLEU against base's."""
        blanks = blank_warnings([self.lines[0], *shown]) if shown else []
        return [*self.data_warnings(), *blanks]


def describe_set(base: Base, split: str) -> str:
    if split in ("dev", "test"):
        return f"the {split} set of {base.config.data.label()}"
    return f'the set "{split}", after training on {base.config.data.label()}'


def tabulate(study: Study, split: str = "dev", margin: float = BLEU_MARGIN) -> Results:
    check_margin(margin)
    gathered = gather(study)
    scored = score_rows(study, gathered.rows, split, gathered.base)
    extra = [key for key in _varied(gathered.base, scored) if key not in SETTINGS.values()]
    common = {"study": study.name, "margin": margin}
    cells = [_cells(each, scored[0], extra) | common for each in scored]
    for family in _by_sweep(scored).values():
        for metric in _JUDGED:
            judgements = judge(scored[0], [scored[index] for index in family], metric, margin)
            for index, judgement in zip(family, judgements, strict=True):
                cells[index] |= judged_cells(judgement, metric, split)
    frame = pd.DataFrame(cells, columns=_COLUMNS.split())
    frame = frame.astype({name: "float64" for name in frame if name not in _TEXT.split()})
    frame = frame.astype(dict.fromkeys(_WHOLE.split(), "Int64") | {"overfitted": "boolean"})
    for key in extra:
        frame[key] = _column([each[key] for each in cells])
    return Results(study, split, margin, gathered, scored, frame)


def judged_cells(judgement: Judgement | None, metric: str, split: str) -> dict[str, Any]:
    names = _JUDGED[metric].split()
    if judgement is None:
        return dict.fromkeys(names)
    found, *rest, words = judgement
    if words == SMALL_SET:
        words = f"{'dev' if split == 'dev' else 'test'} {words}"
    return dict(
        zip(names, (found.delta, found.low, found.high, found.p, *rest, words), strict=True)
    )


def _by_sweep(scored: list[Scored]) -> dict[str, list[int]]:
    rows = defaultdict(list)
    for index, each in enumerate(scored[1:], 1):
        rows[each.row.sweep].append(index)
    return dict(rows)


def _varied(base: Base, scored: list[Scored]) -> list[str]:
    return varied_keys(base.config, (each.row.config for each in scored))


def _column(values: list[Any]) -> Any:
    """A setting keeps its type, so that a whole number is not written as 8.0."""
    kinds = {type(value) for value in values if value is not None}
    if len(kinds) == 1 and kinds <= {bool, int, float}:
        return pd.array(values) if kinds != {float} else np.array(values, dtype=float)
    return [None if value is None else format_value(value) for value in values]


def _cells(scored: Scored, base: Scored, extra: list[str]) -> dict[str, Any]:
    row, flat = scored.row, scored.row.config.flat()
    cells: dict[str, Any] = {"group": row.group, "variant": row.name, "sweep": row.sweep or None}
    cells |= {name: flat[key] for name, key in SETTINGS.items()} | {key: flat[key] for key in extra}
    notes = scored.caveats(base)
    if scored is not base and len(scored.runs) >= SEEDS_FOR_A_VERDICT:  # its verdict rests on base
        notes += [f"{gap} in base" for gap in base.gaps()]
    cells |= {"seeds": len(scored.runs), "note": ", ".join(notes) or None}
    cells |= {"data": row.config.data.label()} | blank_cells(scored, base)
    if paper := paper_row(base.row.config, row.config):
        cells |= {"paper_ppl": paper.ppl, "paper_bleu": paper.bleu}
    if metrics := [run.record.metrics for run in scored.runs]:
        cells |= {name: scored.scores(name).mean() for name in ("ppl", "bleu", "chrf")}
        cells |= {"params": metrics[0]["params"], "device_seconds": scored.device_seconds().mean()}
        for name in ("train_seconds", "tokens_per_s", "peak_memory_mb"):
            cells[name] = np.mean([each.get(name, np.nan) for each in metrics])
        cells |= {"best_step": scored.best_step(), "overfitted": scored.is_overfitted()}
    if len(metrics) > 1:
        with np.errstate(over="ignore", invalid="ignore"):
            cells |= {f"{name}_sd": scored.scores(name).std(ddof=1) for name in ("ppl", "bleu")}
    return cells
