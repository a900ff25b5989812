"""Dev and test sets. They are never filtered: every line is translated and scored."""

import logging
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise, zip_longest
from pathlib import Path
from typing import NamedTuple

from ablations.config.schema import DataConfig
from ablations.data.batching import Sentences
from ablations.data.languages import check_tokenizer, tokenizer_for
from ablations.data.pairs import Pair, read_files
from ablations.data.subwords import Subwords
from ablations.errors import UserError

MAX_SCORED_PIECES = 16_384
"""Attention over a longer line could exhaust the memory, and only after training."""

log = logging.getLogger(__name__)


class HeldOut(NamedTuple):
    source: Sentences
    target: Sentences
    source_lines: list[str]
    references: list[str]
    """These are as they were read, and never pass through the vocabulary."""
    tokenizer: str = "13a"
    """This is sacreBLEU's tokeniser for the target language."""
    sets: tuple[tuple[str, int], ...] = ()
    """If it is made of named sets, these are their names and numbers of lines, in order."""
    more_references: tuple[list[str], ...] = ()
    """These are the second references, the third, and so on. Perplexity is of the first."""


def held_out_of(
    pairs: Sequence[Pair],
    subwords: Subwords,
    data: DataConfig,
    name: str,
    sets: Mapping[str, int] | None = None,
) -> HeldOut:
    """Encode the pairs, joined within each set as `data.concat` says. `name` is for messages."""
    sets = sets or {}
    bounds = pairwise([0, *accumulate(sets.values() or [len(pairs)])])
    spans = [
        slice(n, min(n + data.concat, end))
        for start, end in bounds
        for n in range(start, end, data.concat)
    ]
    rows = [(source, *target.split("\n")) for source, target in pairs]
    lines, references, *more = (
        [" ".join(filter(None, side[span])) for span in spans] for side in zip_longest(*rows)
    )
    if fewer := sum(len(row) < 2 + len(more) for row in rows if row[1]):
        log.warning(
            "%s: %d sentence(s) have fewer than %d references. sacreBLEU takes a missing one for "
            "an empty sentence, which weakens the brevity penalty and raises TER",
            *(name, fewer, 1 + len(more)),
        )
    check_tokenizer(data, references, name)
    source, target = (encode_lines(side, subwords, name) for side in (lines, references))
    sizes = tuple((each, -(-size // data.concat)) for each, size in sets.items())
    return HeldOut(source, target, lines, references, tokenizer_for(data), sizes, tuple(more))


def read_held_out(files: Sequence[str | Path], subwords: Subwords, data: DataConfig) -> HeldOut:
    """Read another test set for a run on `data`: one file of pairs, or aligned files."""
    return held_out_of(list(read_files([files], data, check=True)), subwords, data, str(files[0]))


def encode_lines(lines: Sequence[str], subwords: Subwords, name: str) -> Sentences:
    """Encode lines to translate or to score."""
    sentences = subwords.sentences(lines)
    if lines and (longest := sentences.lengths.max()) > MAX_SCORED_PIECES:
        raise UserError(
            f"{name}: sentence {sentences.lengths.argmax() + 1} has {longest:,} pieces, over the "
            f'limit of {MAX_SCORED_PIECES:,}; split it, or lower "data.concat" if that is set'
        )
    return sentences
