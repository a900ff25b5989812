"""Scoring finished runs in a metric that their records lack, from the translations in `runs/`."""

import hashlib
import math
import sys
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path

import numpy as np

from ablations.config.identity import variant_name
from ablations.data.languages import tokenizer_for
from ablations.data.prepared import dev_set_of
from ablations.errors import UserError
from ablations.metrics import (
    BLEU,
    CHRF,
    METRICS,
    Metric,
    Predictions,
    Scores,
    reference_count,
    word_counts,
)
from ablations.store.evaluations import SPLITS
from ablations.store.records import Record, Study
from ablations.store.sentence_scores import SentenceScores


class MissingTranslations(UserError):
    """A metric needs translations that are not on this machine."""


class Rescorer:
    """Completes runs' scores on one set. A run is scored once in `metric`, and that is stored."""

    def __init__(self, study: Study, split: str, metric: Metric) -> None:
        self._study, self._split, self._metric = study, split, metric
        self._problems: dict[str, str] = {}  # by run id

    def complete(self, record: Record, scores: Scores) -> Scores:
        """Add the chosen metric, and any usual one that the run has gained since it finished."""
        for metric in (METRICS | {self._metric.name: self._metric}).values():
            if metric.is_in(scores.sentences):
                continue
            store = SentenceScores(self._study.results, self._split, metric.key)
            if metric is not self._metric and not store.folder.exists():
                continue
            translations = _hash_of_translations(scores)
            arrays = store.read(record.id, translations)
            if not arrays and metric is self._metric and (arrays := self._measure(record, scores)):
                store.save(record.id, translations, arrays)
            if arrays:
                scores = scores._replace(
                    metrics=scores.metrics | {metric.name: metric.score_run(arrays)},
                    sentences=scores.sentences | arrays,
                )
        return scores

    def check_all_scored(self) -> None:
        """Refuse a table in which some seeds would be missing from one metric alone."""
        if not self._problems:
            return
        study, (first, *_) = self._study, self._problems.values()
        again = (
            f"delete their files in {study.results / 'records'} and repeat the sweep, which "
            "trains a run again only if its weights are gone"
            if self._split in SPLITS
            else "delete their .hyp files and repeat `ablations evaluate`"
        )
        raise MissingTranslations(
            f"{self._metric.label} is scored from translations, and {len(self._problems)} run(s) "
            f'of "{study.name}" lack theirs here: {first}. Copy {study.runs}/<id>/'
            f"{self._split}.{{src,hyp,ref}} from the machine that made them, or {again}"
        )

    def _measure(self, record: Record, scores: Scores) -> dict[str, np.ndarray] | None:
        try:
            predictions = _predictions(self._study, record, self._split, scores)
        except MissingTranslations as problem:
            self._problems[record.id] = str(problem)
            return None
        run = f"{variant_name(self._study.base().config, record.config)} seed={record.config.seed}"
        print(f"Scoring {run} in {self._metric.label}", file=sys.stderr)
        try:
            return self._metric.measure_run(predictions)[1]
        except UserError as error:
            path = text_path(self._study, record, self._split, "hyp")
            raise UserError(f"{path}: {error}") from None


def _hash_of_translations(scores: Scores) -> str:
    """Identify a run's translations by their statistics, since results hold no text."""
    digest = hashlib.sha256(scores.sentences[BLEU.name].astype("<i8").tobytes())
    digest.update(f"{scores.metrics[CHRF.name]:.6f}".encode())
    return digest.hexdigest()[:16]


def _predictions(study: Study, record: Record, split: str, scores: Scores) -> Predictions:
    """Return the run's texts, once they have given the very scores that were stored for it."""
    stored, path = scores.sentences, text_path(study, record, split, "hyp")
    size = len(stored["tokens"])
    if not path.exists():
        raise MissingTranslations(f"{path} is absent")
    sources, references = sources_and_references(study, record, split, size)
    if sources is None or references is None:
        absent = text_path(study, record, split, "src" if sources is None else "ref")
        raise MissingTranslations(f"{absent} is absent, or of another set")
    if (hypotheses := read_lines(path, size)) is not None:
        tokenizer = tokenizer_for(record.config.data)
        rows = (line.split("\t", reference_count(stored) - 1) for line in references)
        first, *more = zip_longest(*rows, fillvalue="")
        found = Predictions(
            sources, hypotheses, first, stored["nll"], stored["tokens"], tokenizer, more
        )
        if _gives_the_scores(found, scores):
            return found
    raise MissingTranslations(f"{path.with_suffix('')}.* are not the texts that were scored")


def _gives_the_scores(predictions: Predictions, scores: Scores) -> bool:
    """BLEU's counts check each sentence, and chrF also sees the words that match nothing."""
    stored, words = scores.sentences, word_counts(predictions.sources)
    return (
        np.array_equal(words, stored.get("source_words", words))
        and np.array_equal(BLEU.measure(predictions)[0], stored[BLEU.name])
        and math.isclose(CHRF.measure_run(predictions)[0], scores.metrics[CHRF.name])
    )


def text_path(study: Study, record: Record, split: str, kind: str) -> Path:
    """Return where a run left a set's `src`, `hyp` or `ref`."""
    return study.runs / record.id / f"{split}.{kind}"


def read_lines(path: Path, size: int) -> list[str] | None:
    """Return a file's lines, or None if it is absent or of a set of another size."""
    with suppress(OSError, UnicodeError):
        lines = path.read_bytes().decode().split("\n")[:-1]
        if len(lines) == size:
            return lines
    return None


def sources_and_references(
    study: Study, record: Record, split: str, size: int
) -> tuple[list[str] | None, list[str] | None]:
    """Return the two sides of a set from the run's folder, or else from the corpus.

    A sentence's references are joined by tabs.
    """
    sources, references = (
        read_lines(text_path(study, record, split, kind), size) for kind in ("src", "ref")
    )
    data = record.config.data
    # WMT14 is at hand only where the run was made, and is too large to fetch for a few lines.
    may_fetch = split == "dev" and (references or data.corpus != "wmt14")
    if may_fetch and not (sources and references):
        with suppress(UserError):
            dev = dev_set_of(data)
            if len(dev.references) == size:
                rows = zip(dev.references, *dev.more_references, strict=True)
                return dev.source_lines, list(map("\t".join, rows))
    return sources, references
