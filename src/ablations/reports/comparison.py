"""Any two variants side by side: their difference, and the sentences where they differ most."""

import json
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ablations.errors import UserError
from ablations.metrics import BLEU, Metric, is_blank, sentence_bleu
from ablations.reports import formatting
from ablations.reports.frame import SHARED_SEEDS_ONLY
from ablations.reports.judging import judge, to_frame
from ablations.reports.lookup import Found, find
from ablations.reports.rescoring import read_lines, sources_and_references, text_path
from ablations.reports.results import blank_warnings, describe_set, shared_metrics
from ablations.reports.run_scores import with_scores
from ablations.reports.variants import Variant, gather
from ablations.reports.writers import Table
from ablations.stats.verdicts import MIN_SEEDS


def find_pair(
    a: str, b: str, study: str | None, split: str, metric: Metric = BLEU
) -> tuple[Found, Found]:
    """Return the two named variants with their scores, and refuse two that cannot be compared."""
    pair = find([a, b], study)
    spans_studies = pair[0].study.name != pair[1].study.name

    def scored(found: Found) -> Found:
        (variant,) = with_scores(found.study, [found.variant], split, metric)
        if not variant.runs:
            way = "repeat the sweep with data.test=true" if split == "test" else "evaluate it first"
            raise UserError(f'{variant.name} has no scores on "{split}"; {way}')
        prefix = f"{found.study.name}:" * spans_studies
        named = replace(variant, name=prefix + variant.name, own_label=prefix + variant.label)
        return found._replace(variant=named)

    first, second = map(scored, pair)
    test_sets = {side.variant.runs[0].config.data.test for side in (first, second)}
    same_test_set = split != "test" or len(test_sets) == 1
    if not (first.variant.can_be_compared(second.variant) and same_test_set):
        raise UserError(
            f"{first.variant.name} and {second.variant.name} were scored on different sentences, "
            "so their difference would mean nothing; choose variants that share a dev or test set"
        )
    return first, second


def comparison(first: Found, second: Found, split: str, chosen: Metric = BLEU) -> Table:
    """Return a row for each metric, which tests the second variant against the first."""
    a, b = first.variant, second.variant
    b = replace(b, looks=[*a.looks, *b.looks], against=0)
    others = _other_rows(first, second, split, chosen)
    metrics = shared_metrics([a, b], chosen)
    rows, cells, leaves_out_seeds = [], [], False
    for metric in metrics:
        # The study's other rows only help to tell how noisy a run is. Each is a family of its own.
        variants = [a, b, *(other for other in others if metric.is_in(other.sentences))]
        judged = judge(variants, {row: row for row in range(1, len(variants))}, metric)
        leaves_out_seeds |= (
            metric is chosen and 1 in judged and judged[1].difference.leaves_out_seeds
        )
        (row,) = formatting.rows_of(to_frame(judged, [1], split))
        scores = pd.Series(a.scores[metric.name]), pd.Series(b.scores[metric.name])
        row |= {"decimals": formatting.decimals_for(scores[0])} if metric.code else {}
        rows.append(row | {"metric": metric.name, "a": scores[0].mean(), "b": scores[1].mean()})
        cells.append(
            {
                "": metric.label,
                "A": _mean_and_deviation(scores[0], row),
                "B": _mean_and_deviation(scores[1], row),
                "B − A [95%]": formatting.difference(row),
                "p": formatting.p_value(row["p"]),
                "B is": formatting.verdict(row),
                "to settle": row["to_settle"] or "",
            }
        )
    frame = pd.DataFrame(rows).rename(columns={"delta_low": "low", "delta_high": "high"})

    caveats = [(side.name, side.caveats(a)) for side in (a, b)]
    warnings = [f"{name}: {', '.join(notes)}." for name, notes in caveats if notes]
    warnings += [f"{SHARED_SEEDS_ONLY.capitalize()}."] * leaves_out_seeds
    warnings += blank_warnings(
        [{"variant": side.name, "blank_share": is_blank(side.sentences).mean()} for side in (a, b)]
    )
    note = (
        f"{formatting.same(*metrics, reference='A')} "
        f"A verdict needs {MIN_SEEDS} seeds. p is for this pair alone, and too small if "
        "the pair was picked from many for its scores."
    )
    return Table(
        f"A: {a.label} (n = {len(a.runs)}) and B: {b.label} (n = {len(b.runs)}), "
        f"on {describe_set(first.study.base(), split)}",
        frame[["metric", "a", "b", "delta", "low", "high", "p", "verdict", "to_settle", "remark"]],
        pd.DataFrame(cells),
        text_columns=("", "B is", "to settle"),
        warnings=warnings,
        notes=[note, *formatting.detectable(rows[:1], chosen.label)],
    )


def _other_rows(first: Found, second: Found, split: str, metric: Metric) -> list[Variant]:
    """Return the other variants of the study that both are in, if they are in one."""
    if first.study.name != second.study.name:
        return []
    pair = first.variant.config, second.variant.config
    others = [replace(row, against=0) for row in gather(first.study) if row.config not in pair]
    return with_scores(first.study, others, split, metric)


def as_json(a: Found, b: Found, table: Table) -> dict[str, Any]:
    """Return a comparison as plain values: the names, each metric's row and the warnings."""
    metrics = json.loads(table.frame.set_index("metric").to_json(orient="index"))
    return {"a": a.variant.name, "b": b.variant.name, **metrics, "notes": table.warnings}


def differing_sentences(
    a: Found, b: Found, split: str, count: int, metric: Metric = BLEU
) -> list[dict[str, Any]]:
    """Return the sentences whose mean score over seeds differs most, the longer first among equals.

    Each side shows the translation of the seed that is nearest to its mean. Results hold no text,
    so that is None unless `runs/` or the prepared corpus is at hand.
    """
    sides, size = {"a": a, "b": b}, a.variant.sentences["tokens"].shape[1]
    bleu = {k: sentence_bleu(BLEU.statistics(side.variant.sentences)) for k, side in sides.items()}
    scores = bleu
    if metric.name != BLEU.name:
        scores = {k: metric.score(metric.statistics(s.variant.sentences)) for k, s in sides.items()}
    means = {key: each.mean(axis=0) for key, each in scores.items()}
    gap = np.abs(means["b"] - means["a"]).round(6)
    order = np.lexsort((-a.variant.sentences["tokens"][0], -gap))[:count]
    if not (lines := order[gap[order] > 0].tolist()):
        return []
    sources, references = sources_and_references(a.study, a.variant.runs[0], split, size)
    sentences = []
    for line in lines:
        sentence = {
            "line": line + 1,
            **{f"{key}_bleu": bleu[key][:, line].mean() for key in sides},
            **{f"{key}_score": means[key][line] for key in sides},
            "source": sources and sources[line],
            "reference": references and references[line],
        }
        for key, side in sides.items():
            run = side.variant.runs[np.abs(scores[key][:, line] - means[key][line]).argmin()]
            translations = read_lines(text_path(side.study, run, split, "hyp"), size)
            sentence |= {key: translations and translations[line], f"{key}_seed": run.config.seed}
        sentences.append(sentence)
    return sentences


def _mean_and_deviation(scores: pd.Series, row: formatting.Row) -> str:
    deviation = scores.std() if len(scores) > 1 else None
    return formatting.score(row | {"score": scores.mean(), "score_sd": deviation})
