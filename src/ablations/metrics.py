"""A metric is a few statistics of each sentence, and a score computed from their sum.

Every metric in `METRICS` is stored with a run, and gets an interval and a verdict in the tables.
Shapes: S seeds, N sentences, K statistics. sacreBLEU and scipy are imported where they are used,
since every command imports this module.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

Arrays = Mapping[str, np.ndarray]

# The columns of a sentence's BLEU statistics: two lengths, then two counts of 1- to 4-grams.
_HYPOTHESIS, _REFERENCE, _MATCHES, _TOTALS = 0, 1, slice(2, 6), slice(6, 10)


class Predictions(NamedTuple):
    """What a model made of a dev or test set, with one entry for each sentence."""

    sources: Sequence[str]
    hypotheses: Sequence[str]
    references: Sequence[str]
    nll: np.ndarray  # the reference's negative log-likelihood, summed over its pieces
    tokens: np.ndarray  # the number of those pieces
    tokenizer: str = "13a"  # sacreBLEU's


@dataclass(frozen=True, kw_only=True)
class Metric:
    name: str  # in records and CSV columns
    label: str  # in a table's heading
    long_name: str  # in a sentence
    arrays: tuple[str, ...]  # the names under which its statistics are stored
    measure: Callable[[Predictions], Sequence[np.ndarray]]  # gives those arrays: (N,) or (N, k)
    score: Callable[[np.ndarray], np.ndarray]  # from sums (..., K) to scores (...)
    higher_is_better: bool
    margin: float  # a smaller difference does not matter
    margin_is_relative: bool = False  # to base's score
    teacher_forced: bool = False  # then it depends on the vocabulary, and not on decoding
    influence: Callable[[np.ndarray], np.ndarray] | None = None  # a closed form; see `linearise`

    def statistics(self, arrays: Arrays) -> np.ndarray:
        """Return the statistics (S, N, K) from the stored arrays of S runs, stacked."""
        return np.dstack([arrays[name] for name in self.arrays])

    def score_subset(self, arrays: Arrays, sentences: np.ndarray) -> np.ndarray:
        """Return the runs' scores (S,) on the sentences that a mask or indices select."""
        return self.score(self.statistics(arrays)[:, sentences].sum(axis=1))

    def linearise(self, arrays: Arrays) -> tuple[np.ndarray, np.ndarray]:
        """Return the runs' scores (S,), and each sentence's influence on them (S, N).

        The influence is how far one more copy of the sentence would move the score.
        """
        statistics = self.statistics(arrays)
        sums = statistics.sum(axis=1)
        with np.errstate(over="ignore", invalid="ignore"):  # a diverged run's score is not finite
            if self.influence:
                return self.score(sums), self.influence(statistics)
            moved = self.score(sums[:, None] + statistics)
            return self.score(sums), moved - moved.mean(axis=1, keepdims=True)


def bleu_statistics(predictions: Predictions) -> tuple[np.ndarray]:
    """Return the lengths and n-gram counts (N, 10) that sacreBLEU finds in each sentence."""
    import sacrebleu

    # The effective order only quiets a warning; the counts are the same.
    bleu = sacrebleu.BLEU(tokenize=predictions.tokenizer, effective_order=True)
    pairs = zip(predictions.hypotheses, predictions.references, strict=True)
    scores = (bleu.sentence_score(hypothesis, [reference]) for hypothesis, reference in pairs)
    return (np.array([[s.sys_len, s.ref_len, *s.counts, *s.totals] for s in scores], np.int32),)


def sentence_bleu(counts: np.ndarray) -> np.ndarray:
    """Return BLEU with exp smoothing, leaving out the n-gram orders that the text is too short for.

    This is how sacreBLEU scores a single sentence.
    """
    present, matched = counts[..., _TOTALS] > 0, counts[..., _MATCHES] > 0
    matches = np.where(matched, counts[..., _MATCHES], 0.5 ** np.cumsum(~matched, axis=-1))
    logs = np.log(matches / np.maximum(counts[..., _TOTALS], 1)) * present
    log_precision = logs.sum(axis=-1) / np.maximum(present.sum(axis=-1), 1)
    ratio = counts[..., _REFERENCE] / np.maximum(counts[..., _HYPOTHESIS], 1)
    return 100 * matched.any(axis=-1) * np.exp(np.minimum(0, 1 - ratio) + log_precision)


def corpus_bleu(sums: np.ndarray) -> np.ndarray:
    """Return BLEU as sacreBLEU scores a corpus, which gets 0 if it has no 4-gram."""
    return sentence_bleu(sums) * sums[..., _TOTALS].all(axis=-1)


def _bleu_influence(counts: np.ndarray) -> np.ndarray:
    from scipy.special import ndtr

    sums = counts.sum(axis=1, keepdims=True)
    divisors = np.maximum(sums, 1)  # a zero is either smoothed below, or makes the score 0
    share = counts / divisors
    # A smoothed order has a constant numerator, which is an equal share for every sentence.
    match_share = np.where(sums[..., _MATCHES] > 0, share[..., _MATCHES], 1 / counts.shape[1])
    precision = (match_share - share[..., _TOTALS]).mean(axis=-1)
    ratio = divisors[..., _REFERENCE] / divisors[..., _HYPOTHESIS]
    length = ratio * (share[..., _HYPOTHESIS] - share[..., _REFERENCE])
    # The brevity penalty has a kink at ratio 1, so its slope is weighted by the chance that
    # another dev set would fall on the penalised side.
    ratio_error = np.linalg.norm(length, axis=1, keepdims=True)
    penalised = ndtr((ratio - 1) / np.maximum(ratio_error, 1e-12))
    return corpus_bleu(sums) * (precision + penalised * length)


def perplexity(nll: np.ndarray, tokens: np.ndarray) -> float:
    """Return the perplexity per piece, from each sentence's `nll` and number of pieces."""
    return float(_perplexity(np.array([nll.sum(), tokens.sum()])))


def _perplexity(sums: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return np.exp(sums[..., 0] / sums[..., 1])


def _perplexity_influence(statistics: np.ndarray) -> np.ndarray:
    nll, tokens = statistics[..., 0], statistics[..., 1]
    all_tokens = tokens.sum(axis=1, keepdims=True)
    per_token = nll.sum(axis=1, keepdims=True) / all_tokens
    return np.exp(per_token) * (nll - per_token * tokens) / all_tokens


BLEU = Metric(
    name="bleu",
    label="BLEU",
    long_name="BLEU",
    arrays=("bleu",),
    measure=bleu_statistics,
    score=corpus_bleu,
    higher_is_better=True,
    margin=0.5,
    influence=_bleu_influence,
)
PERPLEXITY = Metric(
    name="ppl",
    label="PPL",
    long_name="perplexity",
    arrays=("nll", "tokens"),
    measure=lambda predictions: (predictions.nll, predictions.tokens.astype(np.int32)),
    score=_perplexity,
    higher_is_better=False,
    margin=0.02,
    margin_is_relative=True,
    teacher_forced=True,
    influence=_perplexity_influence,
)
METRICS = {metric.name: metric for metric in (BLEU, PERPLEXITY)}


class Scores(NamedTuple):
    """What a record keeps of a scored set. None of it is text from the set."""

    metrics: dict[str, float]
    sentences: dict[str, np.ndarray]
    signature: str  # sacreBLEU's


def score_predictions(predictions: Predictions) -> Scores:
    """Return every metric's score and per-sentence statistics, and chrF."""
    import sacrebleu

    # The scores that sacreBLEU signs for are its own, to the last digit.
    corpus = predictions.hypotheses, [predictions.references]
    bleu = sacrebleu.BLEU(tokenize=predictions.tokenizer)
    scores = {
        "bleu": bleu.corpus_score(*corpus).score,
        "chrf": sacrebleu.CHRF().corpus_score(*corpus).score,
    }
    sentences = {}
    for metric in METRICS.values():
        measured = metric.measure(predictions)
        sums = np.hstack([array.sum(axis=0) for array in measured])
        scores.setdefault(metric.name, float(metric.score(sums)))
        for name, array in zip(metric.arrays, measured, strict=True):
            sentences[name] = array.astype(np.float32) if array.dtype == np.float64 else array
    sentences["source_words"] = np.array([len(s.split()) for s in predictions.sources], np.int32)
    return Scores(scores, sentences, str(bleu.get_signature()))


def reference_lengths(arrays: Arrays) -> np.ndarray:
    """Return each reference's length in words, from the stored arrays."""
    return arrays["bleu"][..., _REFERENCE]


def is_blank(arrays: Arrays) -> np.ndarray:
    """Return which translations are blank although their sources are not."""
    return (arrays["bleu"][..., _HYPOTHESIS] == 0) & (arrays.get("source_words", 1) > 0)
