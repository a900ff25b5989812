"""Scoring a model on a dev or test set. This is always in fp32, whatever training used."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from sacrebleu.metrics import BLEU, CHRF

from ablations.config.schema import DecodeConfig
from ablations.data.batching import Sentences, scoring_batches
from ablations.data.held_out import HeldOut
from ablations.data.subwords import Subwords
from ablations.model.beam_search import beam_search
from ablations.model.loss import token_nll
from ablations.model.packing import Packed
from ablations.model.transformer import Transformer
from ablations.store.files import write_text
from ablations.training.datamodule import Batch
from ablations.training.hardware import is_out_of_memory


class Scores(NamedTuple):
    hypotheses: list[str]
    metrics: dict[str, float]
    sentences: dict[str, np.ndarray]
    """Enough about each sentence to rebuild BLEU and perplexity, and none of its text."""
    signature: str


def score(
    model: Transformer, held_out: HeldOut, subwords: Subwords, decode: DecodeConfig
) -> Scores:
    hypotheses = [subwords.decode(ids) for ids in translate(model, held_out.source, decode)]
    bleu, nll = BLEU(tokenize=held_out.tokenizer), sentence_nll(model, held_out)
    sentences = {
        "bleu": bleu_statistics(hypotheses, held_out.references, held_out.tokenizer),
        "nll": nll.astype(np.float32),
        "tokens": held_out.target.lengths.astype(np.int32),
        "source_words": np.array([len(line.split()) for line in held_out.source_lines], np.int32),
    }
    metrics = {
        "bleu": bleu.corpus_score(hypotheses, [held_out.references]).score,
        "chrf": CHRF().corpus_score(hypotheses, [held_out.references]).score,
        "ppl": perplexity(nll, held_out),
    }
    return Scores(hypotheses, metrics, sentences, str(bleu.get_signature()))


def save_texts(folder: Path, name: str, held_out: HeldOut, scores: Scores) -> None:
    """`<name>.src`, `.hyp` and `.ref`, a sentence a line."""
    texts = {"src": held_out.source_lines, "ref": held_out.references, "hyp": scores.hypotheses}
    for suffix, lines in texts.items():
        write_text(folder / f"{name}.{suffix}", "".join(f"{line}\n" for line in lines))


def bleu_statistics(
    hypotheses: list[str], references: list[str], tokenizer: str = "13a"
) -> np.ndarray:
    """(sentences, 10): the two lengths, then matches and totals of 1- to 4-grams."""
    # The effective order only quiets a warning; the counts are the same.
    bleu = BLEU(tokenize=tokenizer, effective_order=True)
    scores = (bleu.sentence_score(h, [r]) for h, r in zip(hypotheses, references, strict=True))
    return np.array([[s.sys_len, s.ref_len, *s.counts, *s.totals] for s in scores], np.int32)


def translate(model: Transformer, source: Sentences, decode: DecodeConfig) -> list[list[int]]:
    """One translation for each source, however long. That of a blank one is blank."""
    translations: list[list[int]] = [[] for _ in source.lengths]
    with _evaluating(model) as (device, batch_tokens):

        def search(indices: np.ndarray) -> None:
            found = beam_search(model, Packed.of(*source.take(indices)).to(device), decode)
            for index, ids in zip(indices, found, strict=True):
                translations[index] = ids

        batches = scoring_batches(source.lengths, max(4 * batch_tokens // decode.beam, 1))
        batches = [some for batch in batches if len(some := batch[source.lengths[batch] > 1])]
        _one_to_a_thread(
            _halving(search), batches[::-1], 1 if device.type == "cuda" else torch.get_num_threads()
        )
    return translations


def _one_to_a_thread(
    work: Callable[[np.ndarray], None], batches: list[np.ndarray], threads: int
) -> None:
    """A search step is too small for threads to share, so each takes whole batches."""
    before = torch.get_num_threads()
    try:
        with ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,)) as pool:
            list(pool.map(work, batches))
    finally:
        torch.set_num_threads(before)


def sentence_nll(model: Transformer, held_out: HeldOut) -> np.ndarray:
    """Each reference's negative log-likelihood, EOS included, without label smoothing."""
    nll = np.zeros(len(held_out.references))
    with _evaluating(model) as (device, batch_tokens):

        def measure(indices: np.ndarray) -> None:
            batch = Batch.of(held_out.source, held_out.target, indices)
            source, target, _ = batch.to(device)
            losses = token_nll(model, model(source, target), target.ids)
            nll[indices] = np.bincount(batch.target.layout.sentence, losses.cpu())

        lengths = held_out.target.lengths
        for indices in scoring_batches(lengths, batch_tokens, held_out.source.lengths):
            _halving(measure)(indices)
    return nll


def _halving(work: Callable[[np.ndarray], None]) -> Callable[[np.ndarray], None]:
    """`work`, on each half of a batch that does not fit in memory."""

    def attempt(indices: np.ndarray) -> None:
        try:
            return work(indices)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error) or len(indices) == 1:
                raise
        for half in np.array_split(indices, 2):
            attempt(half)

    return attempt


def perplexity(nll: np.ndarray, held_out: HeldOut) -> float:
    """Per piece."""
    with np.errstate(over="ignore"):
        return float(np.exp(nll.sum() / held_out.target.lengths.sum()))


@contextmanager
def _evaluating(model: Transformer) -> Iterator[tuple[torch.device, int]]:
    """Turns off dropout, gradients and compilation; gives the device and its tokens a batch."""
    device, was_training = model.embedding.weight.device, model.training
    model.eval()
    try:
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            yield device, 16384 if device.type == "cuda" else 4096
    finally:
        model.train(was_training)
