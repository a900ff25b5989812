"""A variant's runs with their scores on one set: dev, test, or one that `evaluate` was given."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ablations.config.identity import differences
from ablations.errors import UserError, suggest
from ablations.reports.statistics import REFERENCE
from ablations.reports.variants import Row
from ablations.store.evaluations import SPLITS, Evaluations
from ablations.store.records import Base, Record, Study

OVERFIT_STEPS, OVERFIT_RISE = 0.8, 0.01
"""Overfitted: best within this share of the steps, and this much higher at the end."""


class Run(NamedTuple):
    record: Record
    metrics: dict[str, float]
    """`bleu`, `chrf` and `ppl`."""
    sentences: dict[str, np.ndarray]
    """`bleu`, `nll`, `tokens` and `source_words`."""
    signature: str

    def sentence_set(self) -> bytes:
        """Results hold no text, but the lengths of its references tell one set from another."""
        return self.sentences["bleu"][:, REFERENCE].astype(np.int64).tobytes()


@dataclass(frozen=True)
class Scored:
    row: Row
    runs: Sequence[Run]
    """In the order of their seeds, and all on the same sentences."""

    def scores(self, name: str) -> np.ndarray:
        return np.array([run.metrics[name] for run in self.runs])

    def sentences(self, name: str) -> np.ndarray:
        """(seeds, sentences, ...)."""
        return np.stack([run.sentences[name] for run in self.runs])

    def device_seconds(self) -> np.ndarray:
        return np.array([run.record.device_seconds for run in self.runs])

    def curves(self) -> tuple[list[int], np.ndarray]:
        """The steps at which every seed has a dev perplexity, and those: (seeds, steps)."""
        curves = [
            {int(p["step"]): p["dev_ppl"] for p in run.record.curve if "dev_ppl" in p}
            for run in self.runs
        ]
        steps = sorted(set.intersection(*map(set, curves))) if curves else []
        return steps, np.array([[curve[step] for step in steps] for curve in curves])

    def best_step(self) -> int | None:
        steps, curves = self.curves()
        return steps[curves.mean(axis=0).argmin()] if steps else None

    def is_overfitted(self) -> bool:
        steps, curves = self.curves()
        if not steps:
            return False
        mean = curves.mean(axis=0)
        early = steps[mean.argmin()] <= OVERFIT_STEPS * self.row.config.train.steps
        return bool(early and mean[-1] >= (1 + OVERFIT_RISE) * mean.min())

    def same_sentences(self, other: "Scored") -> bool:
        return len({run.sentence_set() for run in (*self.runs[:1], *other.runs[:1])}) <= 1

    def same_pieces(self, other: "Scored") -> bool:
        return len({run.record.vocabulary for run in (*self.runs, *other.runs)}) <= 1

    def same_weights(self, other: "Scored") -> bool:
        """Equal perplexities, seed by seed, show that no run was trained again in between."""
        changed = differences(self.row.config, other.row.config)
        return (
            all(key.startswith("decode.") for key in changed)
            and len(self.runs) == len(other.runs)
            and np.allclose(self.scores("ppl"), other.scores("ppl"), rtol=1e-6)
        )

    def has_diverged(self) -> bool:
        return any(failure.kind == "diverged" for failure in self.row.runs.failures)

    def gaps(self) -> list[str]:
        """The seeds that its numbers lack, in words."""
        variant = self.row.runs
        counts: Counter[str] = Counter(sorted(failure.kind for failure in variant.failures))
        tried = {outcome.config.seed for outcome in (*variant.records, *variant.failures)}
        counts["missing"] = len(variant.planned_seeds - tried)
        counts["not scored on this set"] = len(variant.records) - len(self.runs)
        return [f"{count} {what}" for what, count in counts.items() if count]

    def caveats(self, base: "Scored") -> list[str]:
        """What a reader must know before trusting the row, or its difference from `base`."""
        notes = self.gaps()
        if self.runs:
            notes += [f"mixed {fact}" for fact in mixed_facts(self, base) if fact != "threads"]
        if self.runs and not self.same_sentences(base):
            notes.append("scored on other sentences")
        elif self.runs and not self.same_pieces(base):
            notes.append("perplexity is over other pieces")
        return notes + ["overfitted"] * self.is_overfitted()


def mixed_facts(*rows: Scored) -> list[str]:
    """What differs among the rows' runs that changes their training time, besides the config."""
    runs = [run for row in rows for run in row.runs]
    facts = "hardware", "precision", "threads"
    return [fact for fact in facts if len({run.record.provenance.get(fact) for run in runs}) > 1]


def score_rows(study: Study, rows: Sequence[Row], split: str, base: Base) -> list[Scored]:
    read = _reader(study, split)
    # The test set is in no id, so a record may hold the scores of an earlier one.
    test_set = base.config.data.test or _commonest(
        record.config.data.test for row in rows for record in row.runs.records
    )
    scored = []
    for row in rows:
        records = [r for r in row.runs.records if split != "test" or r.config.data.test == test_set]
        runs = [run for record in records if (run := read(record))]
        usual = _commonest(run.sentence_set() for run in runs)
        scored.append(Scored(row, [run for run in runs if run.sentence_set() == usual]))
    return scored


def _commonest(values: Iterable[Hashable]) -> Hashable:
    counts = Counter(filter(None, values))
    return max(counts, key=counts.__getitem__, default=None)


def _reader(study: Study, split: str) -> Callable[[Record], Run | None]:
    def own(record: Record) -> Run | None:
        def of_split(values: dict) -> dict:
            prefix = f"{split}_"
            return {k.removeprefix(prefix): v for k, v in values.items() if k.startswith(prefix)}

        if "bleu" not in (metrics := of_split(record.metrics)):
            return None
        return Run(record, metrics, of_split(study.sentences(record.id)), record.signature)

    if split in SPLITS:
        return own
    if split not in (names := Evaluations.names(study.results)):
        raise UserError(f'unknown split "{split}"; {suggest(split, [*SPLITS, *names])}')
    store = Evaluations(study.results, split)
    evaluations = store.read()

    def evaluated(record: Record) -> Run | None:
        if (found := evaluations.get(record.id)) is None:
            return None
        return Run(record, found.metrics, store.sentences(record.id), found.signature)

    return evaluated
