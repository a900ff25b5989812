"""Batched beam search with a length penalty (section 6.1).

Shapes: B sentences, N live hypotheses over all of them, K the beam.
"""

import torch
from torch import Tensor

from ablations.config.schema import DecodeConfig
from ablations.config.tokens import BOS, EOS
from ablations.model import fast
from ablations.model.cache import KeyValueCache
from ablations.model.packing import AttentionPattern, Layout, Packed
from ablations.model.transformer import Transformer


class IncrementalDecoder:
    """Runs the model's own decoder one position at a time, with a cache."""

    def __init__(self, model: Transformer, source: Packed) -> None:
        self.model, self.source, self.memory = model, source.layout, model.encode(source)
        self.sentence = torch.arange(len(self.source.starts) - 1, device=source.ids.device)
        """(N,): the sentence that each hypothesis translates."""
        pattern = AttentionPattern.of(model.config.window_of("decoder"), causal=True)
        self.cache = KeyValueCache(len(self.sentence), pattern, source.ids.device)

    def step(self, parents: Tensor, ids: Tensor) -> Tensor:
        """Extend the hypotheses `parents` by `ids`, and return their last states.

        At first there is one empty hypothesis a sentence. `parents` keeps sentences in order.
        """
        self.sentence = self.sentence[parents]
        self.cache.advance(parents)
        # To cross-attention, a sentence's hypotheses are so many queries.
        per_sentence = self.sentence.bincount(minlength=len(self.source.starts) - 1)
        beams = Layout.of(per_sentence.cpu().numpy()).to(ids.device)
        x = self.model.embed(ids, self.cache.position, self.cache.length)
        return self.model.decode(x, beams, self.memory, self.source, self.cache)


def length_penalty(length: Tensor | int, alpha: float) -> Tensor | float:
    """Return what a translation's log-probability is divided by. Its length includes EOS."""
    return ((5 + length) / 6) ** alpha


@torch.inference_mode()
def beam_search(model: Transformer, source: Packed, decode: DecodeConfig) -> list[list[int]]:
    """Return each source's best translation, without EOS. Sources end in EOS.

    A step keeps a sentence's K most probable extensions, and those that end in EOS are finished,
    so a beam of 1 is greedy search. A hypothesis lives until it cannot beat the best finished one
    even under the most favourable length penalty. It cannot end before `min_length` pieces, unless
    it must: at source + `max_extra`.
    """
    decoder, device, beam = IncrementalDecoder(model, source), source.ids.device, decode.beam
    limits = source.layout.lengths + decode.max_extra
    mildest_penalty = length_penalty(limits, decode.alpha)
    sentences = len(limits)
    best: list[list[int]] = [[] for _ in range(sentences)]
    best_scores = torch.full((sentences,), -torch.inf, device=device)

    parents = torch.arange(sentences, device=device)
    slots = torch.zeros_like(parents)  # (N,) each hypothesis's place in its sentence's beam
    prefixes = torch.full((sentences, 1), BOS, device=device)  # (N, length)
    scores = torch.zeros(sentences, device=device)  # (N,) log-probabilities
    while len(parents):
        length = prefixes.shape[1]
        states = decoder.step(parents, prefixes[:, -1])
        sentence = decoder.sentence
        size, must_end = fast.logits_chunk(model.output_weight), limits[sentence] == length
        chunks = zip(states.split(size), must_end.split(size), strict=True)
        first = EOS if length > decode.min_length else EOS + 1
        found = [_extensions(model, x, first, beam, ends) for x, ends in chunks]
        log_p, ids = (torch.cat(parts) for parts in zip(*found, strict=True))

        options = ids.shape[1]
        grid = log_p.new_full((sentences, beam, options), -torch.inf)
        grid[sentence, slots] = scores[:, None] + log_p
        rows = ids.new_zeros(sentences, beam)
        rows[sentence, slots] = torch.arange(len(slots), device=device)
        top_scores, chosen = grid.flatten(1).topk(beam)  # (B, K)
        top_parents = rows.gather(1, chosen // options)
        top_ids = ids[top_parents, chosen % options]

        ended = top_ids == EOS
        final, slot = top_scores.where(ended, -torch.inf).max(1)
        final = final / length_penalty(length, decode.alpha)
        improved = (final > best_scores).nonzero()[:, 0]
        best_scores[improved] = final[improved]
        winners = prefixes[top_parents[improved, slot[improved]], 1:]
        for index, translation in zip(improved.tolist(), winners.tolist(), strict=True):
            best[index] = translation

        hopeful = top_scores > (best_scores * mildest_penalty)[:, None]
        live = (hopeful & ~ended).nonzero(as_tuple=True)
        parents, slots, scores = top_parents[live], live[1], top_scores[live]
        prefixes = torch.cat([prefixes[parents], top_ids[live][:, None]], dim=1)
    return best


def _extensions(
    model: Transformer, states: Tensor, first: int, beam: int, must_end: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the (N, up to K) log-probabilities and ids of the best next pieces from `first` on."""
    options = min(beam, len(model.output_weight) - first)
    if model.fast and (top := fast.top_logits(states, model.output_weight, first, options)):
        log_totals, values, ids = top
    else:
        logits = model.logits(states)
        values, ids = logits[:, first:].topk(options)
        log_totals, ids = logits.logsumexp(-1), ids + first
    if must_end.any():
        values[must_end], ids[must_end] = -torch.inf, EOS
        values[must_end, 0] = model.logits(states[must_end])[:, EOS]
    return (values - log_totals[:, None]).float(), ids
