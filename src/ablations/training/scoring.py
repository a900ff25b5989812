"""Scoring a model on a dev or test set. This is always in fp32, whatever training used."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from ablations import metrics
from ablations.config.schema import DecodeConfig
from ablations.data.batching import Sentences, scoring_batches
from ablations.data.held_out import HeldOut
from ablations.data.subwords import Subwords
from ablations.model.beam_search import beam_search
from ablations.model.loss import token_nll
from ablations.model.packing import Packed
from ablations.model.transformer import Transformer
from ablations.store.files import write_text
from ablations.training.hardware import is_out_of_memory


def score(
    model: Transformer, held_out: HeldOut, subwords: Subwords, decode: DecodeConfig
) -> tuple[list[str], metrics.Scores]:
    """Return the translations of a set, and their scores."""
    hypotheses = [subwords.decode(ids) for ids in translate(model, held_out.source, decode)]
    predictions = metrics.Predictions(
        sources=held_out.source_lines,
        hypotheses=hypotheses,
        references=held_out.references,
        nll=sentence_nll(model, held_out),
        tokens=held_out.target.lengths,
        tokenizer=held_out.tokenizer,
        more_references=held_out.more_references,
    )
    return hypotheses, metrics.score_predictions(predictions, dict(held_out.sets))


def save_texts(folder: Path, name: str, held_out: HeldOut, hypotheses: list[str]) -> None:
    """Write `<name>.src`, `.hyp` and `.ref`, a sentence a line. Tabs part its references."""
    references = map("\t".join, zip(held_out.references, *held_out.more_references, strict=True))
    texts = {"src": held_out.source_lines, "ref": list(references), "hyp": hypotheses}
    for suffix, lines in texts.items():
        write_text(folder / f"{name}.{suffix}", "".join(f"{line}\n" for line in lines))


def translate(model: Transformer, source: Sentences, decode: DecodeConfig) -> list[list[int]]:
    """Return a translation for each source, however long. That of a blank one is blank."""
    if not len(source.lengths):
        return []
    translations: list[list[int]] = [[] for _ in source.lengths]
    device = model.embedding.weight.device
    with evaluating(model):

        def search(indices: np.ndarray) -> None:
            found = beam_search(model, Packed.of(*source.take(indices)).to(device), decode)
            for index, ids in zip(indices, found, strict=True):
                translations[index] = ids

        # A search ends with many steps of few hypotheses, which larger batches share.
        scale = 8 if device.type == "cpu" and model.config.d_model <= 64 else 4
        tokens = max(scale * scoring_tokens(device) // decode.beam, 1)
        batches = scoring_batches(source.lengths, tokens)
        batches = [some for batch in batches if len(some := batch[source.lengths[batch] > 1])]
        threads = 1 if device.type == "cuda" else torch.get_num_threads()
        _run_in_threads(_halving(search), batches[::-1], threads)
    return translations


def _run_in_threads(
    work: Callable[[np.ndarray], None], batches: list[np.ndarray], threads: int
) -> None:
    """A search step is too small for threads to share, so each takes whole batches."""
    before = torch.get_num_threads()
    if before == threads == 1:  # another thread would not reuse the memory that training freed
        for batch in batches:
            work(batch)
        return
    try:
        with ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,)) as pool:
            list(pool.map(work, batches))
    finally:
        torch.set_num_threads(before)


def sentence_nll(model: Transformer, held_out: HeldOut) -> np.ndarray:
    """Return each reference's negative log-likelihood, EOS included, without label smoothing."""
    nll = np.zeros(len(held_out.references))
    device = model.embedding.weight.device
    with evaluating(model):

        def measure(indices: np.ndarray) -> None:
            source = Packed.of(*held_out.source.take(indices)).to(device)
            target = Packed.of(*held_out.target.take(indices)).to(device)
            losses = token_nll(model, model(source, target), target.ids)
            nll[indices] = np.bincount(target.layout.sentence.cpu(), losses.cpu())

        lengths = held_out.target.lengths
        for indices in scoring_batches(lengths, scoring_tokens(device), held_out.source.lengths):
            _halving(measure)(indices)
    return nll


def _halving(work: Callable[[np.ndarray], None]) -> Callable[[np.ndarray], None]:
    """Wrap `work`, so that it takes each half of a batch that does not fit in memory."""

    def attempt(indices: np.ndarray) -> None:
        try:
            return work(indices)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error) or len(indices) == 1:
                raise
        for half in np.array_split(indices, 2):
            attempt(half)

    return attempt


def perplexity(model: Transformer, held_out: HeldOut) -> float:
    return metrics.perplexity(sentence_nll(model, held_out), held_out.target.lengths)


def scoring_tokens(device: torch.device) -> int:
    """Return the size of a batch that needs no gradient."""
    return 16384 if device.type == "cuda" else 4096


@contextmanager
def evaluating(model: Transformer) -> Iterator[None]:
    """Turn off dropout, gradients, mixed precision and compilation."""
    in_fp32 = torch.autocast(model.embedding.weight.device.type, enabled=False)
    was_training = model.training
    model.eval()
    try:
        with torch.no_grad(), in_fp32, torch.compiler.set_stance("force_eager"):
            yield
    finally:
        model.train(was_training)
