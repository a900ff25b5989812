"""One BPE vocabulary for both languages (section 5.1)."""

import io
import logging
import re
from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np
import sentencepiece

from ablations.config import identity
from ablations.config.tokens import BOS, EOS, PAD, UNK
from ablations.data.batching import Sentences
from ablations.errors import UserError

_SPACE = "\u2581"
"""SentencePiece writes a space as this sign."""
_MOST_WORDS, _LONGEST_WORD = 4_000_000, 40
_LONGEST_LINE = 4192
"""SentencePiece learns from no line of more bytes than this."""

log = logging.getLogger(__name__)


def _one_space(text: str) -> str:
    return " ".join(text.split())


class Subwords:
    """Text to piece ids and back. A vocabulary learned here normalises only white space.

    Another's model may number its special pieces otherwise, or lack some. Ours then come first,
    and its other pieces follow in their order.
    """

    def __init__(self, model: bytes) -> None:
        self.model = model
        self._processor = theirs = sentencepiece.SentencePieceProcessor()
        theirs.LoadFromSerializedProto(model)
        special = [theirs.pad_id(), theirs.unk_id(), theirs.bos_id(), theirs.eos_id()]
        self._theirs = special + [n for n in range(len(theirs)) if n not in special]
        self._ours = np.full(len(theirs), UNK, np.int32)
        self._ours[self._theirs[EOS + 1 :]] = np.arange(EOS + 1, len(self._theirs))

    def __len__(self) -> int:
        return len(self._theirs)

    @staticmethod
    def learn(lines: Iterable[str], vocab_size: int) -> "Subwords":
        model, too_long = io.BytesIO(), Counter[bool]()

        def counted(line: str) -> str:
            if line := _one_space(line):
                too_long[len(line.encode()) > _LONGEST_LINE] += 1
            return line

        def lost() -> str:
            share = f"{too_long[True]:,} of {too_long.total():,} lines" if too_long[False] else ""
            return (
                f'"data.train" has {share or "every line"} over the {_LONGEST_LINE:,} bytes from '
                'which a vocabulary is learned; give one sentence a line, or set "data.subwords"'
            )

        try:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=map(counted, lines),
                model_writer=model,
                model_type="bpe",
                vocab_size=vocab_size,
                character_coverage=1.0,
                normalization_rule_name="identity",
                pad_id=PAD,
                unk_id=UNK,
                bos_id=BOS,
                eos_id=EOS,
                minloglevel=2,
            )
        except RuntimeError as error:
            if too_long[True] > too_long[False]:
                raise UserError(lost()) from None
            if most := re.search(r"value <= (\d+)", str(error)):
                limit = f"at most {most[1]}"
            elif least := re.search(r"required_chars\. \d+ vs (\d+)", str(error)):
                limit = f"at least {least[1]}"
            else:
                raise UserError(
                    f'no vocabulary can be learned from "data.train" ({error}); '
                    "check that it has one sentence a line"
                ) from None
            raise UserError(
                f'"data.vocab_size" cannot be {vocab_size} for this corpus; use {limit}'
            ) from None
        if too_long[True] > too_long[False]:
            log.warning("%s", lost())
        return Subwords(model.getvalue())

    def pieces(self) -> list[str]:
        special = ["<pad>", "<unk>", "<s>", "</s>"]
        return special + self._processor.id_to_piece(self._theirs[EOS + 1 :])

    @cached_property
    def digest(self) -> str:
        """This hash of the pieces is what a record names its vocabulary by."""
        return identity.digest(self.pieces())

    def encode(self, lines: Iterable[str]) -> list[list[int]]:
        """Return each line's ids, ending in EOS."""
        found = self._processor.encode([_one_space(line) for line in lines])
        return [[*self._ours[ids].tolist(), EOS] for ids in found]

    def sentences(self, lines: Iterable[str]) -> Sentences:
        return Sentences.of(self.encode(lines))

    def decode(self, ids: Sequence[int]) -> str:
        theirs = [self._theirs[n] for n in ids if n > EOS or n == UNK]
        return _one_space(self._processor.decode(theirs))


class WordByWord(dict[str, bytes]):
    """Encodes a large corpus by splitting each distinct word once.

    Only for a vocabulary learned here, whose pieces never span a space.
    """

    def __init__(self, subwords: Subwords) -> None:
        self._encode = subwords._processor.encode
        self._end = array("i", [EOS]).tobytes()

    def __missing__(self, word: str) -> bytes:
        ids = array("i", self._encode(word)).tobytes()
        if len(self) < _MOST_WORDS and len(word) <= _LONGEST_WORD:
            self[word] = ids
        return ids

    def sentences(self, lines: Iterable[str]) -> Sentences:
        split, join = self.__getitem__, b"".join
        encoded = [
            split(_one_space(line)) if _SPACE in line else join(map(split, line.split()))
            for line in lines
        ]
        ids = np.frombuffer(self._end.join([*encoded, b""]), np.int32)
        return Sentences(ids, np.fromiter(map(len, encoded), np.int64) // ids.itemsize + 1)
