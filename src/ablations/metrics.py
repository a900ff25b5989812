"""A metric is a few statistics of each sentence, and a score computed from their sum.

Every metric in `METRICS` is stored with a run. Others are taken from its translations on request.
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
    more_references: Sequence[Sequence[str]] = ()  # the second references, the third, and so on

    @property
    def all_references(self) -> list[Sequence[str]]:
        return [self.references, *self.more_references]


@dataclass(frozen=True, kw_only=True)
class Metric:
    name: str  # in records and CSV columns
    label: str  # in a table's heading
    long_name: str  # in a sentence
    arrays: tuple[str, ...]  # the names under which its statistics are stored
    measure: Callable[[Predictions], Sequence[np.ndarray]]  # gives those arrays: (N,) or (N, k)
    score: Callable[[np.ndarray], np.ndarray]  # from sums (..., K) to scores (...)
    higher_is_better: bool
    margin: float | None  # a smaller difference does not matter
    margin_is_relative: bool = False  # to base's score
    teacher_forced: bool = False  # then it depends on the vocabulary, and not on decoding
    influence: Callable[[np.ndarray], np.ndarray] | None = None  # a closed form; see `linearise`
    code: str = ""  # a user's function, with a hash of its source

    @property
    def key(self) -> str:
        """Return the name of the folder that holds statistics taken after a run has finished."""
        return self.code.replace(":", ".") or self.name

    def is_in(self, arrays: Arrays) -> bool:
        return all(name in arrays for name in self.arrays)

    def measure_run(self, predictions: Predictions) -> tuple[float, dict[str, np.ndarray]]:
        """Return a run's score, and its statistics by the names under which they are stored."""
        arrays = dict(zip(self.arrays, self.measure(predictions), strict=True))
        return self.score_run(arrays), arrays

    def score_run(self, arrays: Arrays, sentences: np.ndarray | slice = slice(None)) -> float:
        """Return one run's score from its arrays, which are (N,) or (N, k)."""
        sums = np.hstack([arrays[name][sentences].sum(axis=0) for name in self.arrays])
        return float(self.score(sums))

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
    rows = zip(predictions.hypotheses, *predictions.all_references, strict=True)
    scores = (bleu.sentence_score(hypothesis, references) for hypothesis, *references in rows)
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


def chrf_statistics(predictions: Predictions) -> tuple[np.ndarray]:
    """Return the hypothesis's, the reference's and the matching character 1- to 6-grams (N, 18)."""
    import sacrebleu

    # sacreBLEU's own significance tests get their statistics from this method.
    extract = sacrebleu.CHRF()._extract_corpus_statistics
    return (np.array(extract(predictions.hypotheses, predictions.all_references), np.int32),)


def chrf(sums: np.ndarray) -> np.ndarray:
    """Return chrF2: the F-score with recall weighted double, over the orders both sides have."""
    hypothesis, reference, matches = (sums[..., start::3] for start in range(3))
    orders = np.maximum(((hypothesis > 0) & (reference > 0)).sum(axis=-1), 1)
    precision = (matches / np.maximum(hypothesis, 1)).sum(axis=-1) / orders
    recall = (matches / np.maximum(reference, 1)).sum(axis=-1) / orders
    return 100 * 5 * precision * recall / np.maximum(4 * precision + recall, 1e-300)


def ter_statistics(predictions: Predictions) -> tuple[np.ndarray]:
    """Return each sentence's number of edits, and its references' mean length (N, 2)."""
    import sacrebleu

    metric = sacrebleu.TER()
    rows = zip(predictions.hypotheses, *predictions.all_references, strict=True)
    scores = (metric.sentence_score(hypothesis, references) for hypothesis, *references in rows)
    kind = np.float64 if predictions.more_references else np.int32
    return (np.array([[s.num_edits, s.ref_length] for s in scores], kind),)


def ter(sums: np.ndarray) -> np.ndarray:
    edits, words = sums[..., 0], sums[..., 1]
    return 100 * np.where(words > 0, edits / np.maximum(words, 1), edits > 0)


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
CHRF = Metric(
    name="chrf",
    label="chrF",
    long_name="chrF",
    arrays=("chrf",),
    measure=chrf_statistics,
    score=chrf,
    higher_is_better=True,
    margin=0.5,
)
TER = Metric(
    name="ter",
    label="TER",
    long_name="TER",
    arrays=("ter",),
    measure=ter_statistics,
    score=ter,
    higher_is_better=False,
    margin=0.5,
)
METRICS = {metric.name: metric for metric in (BLEU, PERPLEXITY, CHRF)}
"""TER is not among them, as it takes longer than the translating does."""
SHIPPED = METRICS | {TER.name: TER}


def signature_for(metric: Metric, of_bleu: str) -> str | None:
    """Return sacreBLEU's signature for a metric, from the one that a run has for its BLEU."""
    import sacrebleu

    if metric.name not in (CHRF.name, TER.name):
        return of_bleu if metric.name == BLEU.name else None
    scorer = sacrebleu.CHRF() if metric.name == CHRF.name else sacrebleu.TER()
    scorer.num_refs = 1
    own, runs = (
        dict(part.partition(":")[::2] for part in str(signature).split("|"))
        for signature in (scorer.get_signature(), of_bleu)
    )
    own |= {key: runs[key] for key in ("nrefs", "version") if key in runs}
    return "|".join(f"{key}:{value}" for key, value in own.items())


def plain_name(name: str) -> str:
    """Return `ppl` for each of its spellings: a log's `dev/ppl`, a record's `dev_ppl`, `PPL`."""
    name = name.lower().removeprefix("dev/").removeprefix("dev_")
    return PERPLEXITY.name if name == PERPLEXITY.long_name else name


class Scores(NamedTuple):
    """What a record keeps of a scored set. None of it is text from the set."""

    metrics: dict[str, float]
    sentences: dict[str, np.ndarray]
    signature: str  # sacreBLEU's


def score_predictions(predictions: Predictions, sets: Mapping[str, int] | None = None) -> Scores:
    """Return every metric's score and per-sentence statistics.

    If the sentences are those of named `sets` of these sizes, each also gets its own scores.
    """
    import sacrebleu

    scores: dict[str, float] = {}
    sentences: dict[str, np.ndarray] = {}
    for metric in METRICS.values():
        scores[metric.name], arrays = metric.measure_run(predictions)
        sentences |= arrays
    # The score that sacreBLEU signs for is its own, to the last digit.
    bleu = sacrebleu.BLEU(tokenize=predictions.tokenizer)
    scores["bleu"] = bleu.corpus_score(predictions.hypotheses, predictions.all_references).score
    if sets:
        sentences["set"] = np.repeat(np.arange(len(sets), dtype=np.int8), [*sets.values()])
        for index, name in enumerate(sets):
            own = sentences["set"] == index
            scores |= {f"{m.name}_{name}": m.score_run(sentences, own) for m in METRICS.values()}
    sentences["nll"] = sentences["nll"].astype(np.float32)
    sentences["source_words"] = word_counts(predictions.sources)
    if predictions.more_references:
        each = map(word_counts, predictions.all_references)
        sentences["reference_words"] = np.column_stack([*each])
    return Scores(scores, sentences, str(bleu.get_signature()))


def word_counts(lines: Sequence[str]) -> np.ndarray:
    return np.array([len(line.split()) for line in lines], np.int32)


def reference_lengths(arrays: Arrays) -> np.ndarray:
    """Return each first reference's length in words, from the stored arrays.

    With several, BLEU's statistics have the length nearest to the translation's, which varies.
    """
    if "reference_words" in arrays:
        return arrays["reference_words"][..., 0]
    return arrays["bleu"][..., _REFERENCE]


def reference_count(arrays: Arrays) -> int:
    return arrays["reference_words"].shape[-1] if "reference_words" in arrays else 1


def is_blank(arrays: Arrays) -> np.ndarray:
    """Return which translations are blank although their sources are not."""
    return (arrays["bleu"][..., _HYPOTHESIS] == 0) & (arrays.get("source_words", 1) > 0)
