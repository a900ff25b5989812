"""Variants' scores on one set of sentences, from their records or their evaluations."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ablations.errors import UserError, suggest
from ablations.metrics import BLEU, Metric, Scores, reference_count, reference_lengths
from ablations.reports.rescoring import Rescorer
from ablations.reports.variants import Variant
from ablations.store.evaluations import SPLITS, Evaluations
from ablations.store.records import Record, Study


def with_scores(
    study: Study, variants: Sequence[Variant], split: str, metric: Metric = BLEU
) -> list[Variant]:
    """Return the variants with their scores on dev, test, or a set that `evaluate` was given.

    Runs that lack `metric` are scored in it now.
    """
    read, rescorer = _score_reader(study, split), Rescorer(study, split, metric)
    # The test set is in no id, so a record may hold the scores of an earlier one.
    test_set = study.base().config.data.test or _commonest(
        record.config.data.test for variant in variants for record in variant.records
    )

    def scored(variant: Variant) -> Variant:
        records = [r for r in variant.records if split != "test" or r.config.data.test == test_set]
        found = [(record, scores) for record in records if (scores := read(record))]
        if not found:
            return variant
        usual = _commonest(_set_of(scores) for _, scores in found)
        runs, kept = zip(*(each for each in found if _set_of(each[1]) == usual), strict=True)
        kept = tuple(map(rescorer.complete, runs, kept))
        return replace(
            variant,
            runs=runs,
            scores=_stack([scores.metrics for scores in kept]),
            sentences=_stack([scores.sentences for scores in kept]),
            signatures=frozenset(scores.signature for scores in kept),
        )

    variants = [scored(variant) for variant in variants]
    rescorer.check_all_scored()
    return variants


def studies_scored_on(studies: Sequence[Study], split: str) -> list[Study]:
    """Return those of the studies that have scores on the set, and refuse a set that none has."""
    if split == "dev":
        return list(studies)
    if split == "test":
        found = [s for s in studies if any("test_bleu" in r.metrics for r in s.records().values())]
        problem = "no run has test scores; repeat the sweep with data.test=true to add them"
    else:
        sets = {study: Evaluations.names(study.results) for study in studies}
        found = [study for study in studies if split in sets[study]]
        problem = f'unknown split "{split}"; {suggest(split, set(SPLITS).union(*sets.values()))}'
    if not found:
        raise UserError(problem)
    return found


def _score_reader(study: Study, split: str) -> Callable[[Record], Scores | None]:
    def of_split(values: Mapping[str, Any]) -> dict[str, Any]:
        prefix = f"{split}_"
        return {key.removeprefix(prefix): values[key] for key in values if key.startswith(prefix)}

    def from_record(record: Record) -> Scores | None:
        if not (metrics := of_split(record.metrics)):
            return None
        sentences = of_split(study.sentences(record.id))
        # The record has the dev set's signature, and the test set may have other references.
        signature = re.sub(r"^nrefs:\d+", f"nrefs:{reference_count(sentences)}", record.signature)
        return _checked(Scores(metrics, sentences, signature), study.sentences_path(record.id))

    if split in SPLITS:
        return from_record
    studies_scored_on([study], split)  # refuses an unknown set
    store = Evaluations(study.results, split)
    evaluations = store.read()

    def from_evaluation(record: Record) -> Scores | None:
        if (found := evaluations.get(record.id)) is None:
            return None
        scores = Scores(found.metrics, store.sentences(record.id), found.signature)
        return _checked(scores, store.folder / f"{record.id}.npz")

    return from_evaluation


def _checked(scores: Scores, path: Path) -> Scores:
    """A score is shown beside an interval from its sentences, so the two must be of one run."""
    counts = scores.sentences.get("bleu")
    if counts is None or abs(BLEU.score(counts.sum(axis=0)) - scores.metrics["bleu"]) > 1e-3:
        raise UserError(
            f"{path} does not give the BLEU in {path.stem}.json beside it; restore both from one "
            "copy, or delete both and repeat the command that made them"
        )
    return scores


def _set_of(scores: Scores) -> bytes:
    """Identify a set by the lengths of its references, since results hold no text."""
    return reference_lengths(scores.sentences).astype(np.int64).tobytes()


def _commonest(values: Iterable[Hashable]) -> Hashable:
    counts = Counter(filter(None, values))
    return max(counts, key=counts.__getitem__, default=None)


def _stack(runs: Sequence[Mapping[str, Any]]) -> dict[str, np.ndarray]:
    """Stack the values that every run has, along a new first axis."""
    shared = [name for name in runs[0] if all(name in run for run in runs)]
    return {name: np.stack([run[name] for run in runs]) for name in shared}
